"""Every use of DeepSpeed's private API. Check this file against DeepSpeed's source when its version changes."""

import contextlib
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyheads.parallel.grid import Grid, Group

# DeepSpeed warns, as it is imported, about each accelerator that the machine lacks.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)

warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls

import deepspeed  # noqa: E402
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: E402 (else every forked rank imports it in step 1)
from deepspeed.accelerator import get_accelerator  # noqa: E402
from deepspeed.runtime.pipe import schedule  # noqa: E402
from deepspeed.runtime.zero import stage_1_and_2  # noqa: E402

MOMENTS = ("exp_avg", "exp_avg_sq")
GATHERED_BYTES = 2 << 30  # under ZeRO 3, weights up to this size are kept whole during validation
_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter")


def start_deepspeed(grid: Grid) -> None:
    """Join DeepSpeed to the process group that is already there."""
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)  # finding out, or using one, would call a C++ compiler
    if grid.device.type == "cpu":
        get_accelerator().is_fp16_supported = lambda: True  # slow without the instructions, but right
        stage_1_and_2.all_gather_dp_groups = partial(_exchange_weights, grid.data)
    deepspeed.init_distributed()


def _exchange_weights(data: Group, partitioned_param_groups: list[list[Tensor]], **_: Any) -> None:
    """gloo's all-gather goes by way of a second copy of the weights."""
    for partitions in partitioned_param_groups:
        data.fill_([partition.data for partition in partitions])


def sum_tied_gradients_with(engine: Any, tied: list[nn.Parameter], sum_: Callable[[Any, Tensor], Any]) -> None:
    """Replace the pipeline engine's sum of tied gradients, which misses those that accumulate in fp32."""

    def reduce_tied_gradients(_: Any) -> None:
        for parameter in tied:
            # In turn: bf16 under ZeRO 1; fp16 or offload; fp32.
            places = (getattr(parameter, name, None) for name in ("_hp_grad", "grad_accum", "grad"))
            sum_(parameter, next(gradient for gradient in places if gradient is not None))

    engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {schedule.ReduceTiedGrads: reduce_tied_gradients}


def mark_for_norm(parameter: Any, is_split: bool, is_tied_copy: bool) -> None:
    """The gradient norm must count every part of a split parameter, and one copy of any other."""
    parameter.tensor_model_parallel = is_split
    parameter.ds_pipe_replicated = is_tied_copy


class InPlaceZero:
    """ZeRO 1 in fp32 with no copies, which on a CPU take a tenth of a step.

    DeepSpeed copies each gradient three times on its way to Adam, and keeps the weights twice. Here gradients add up
    in one buffer that is laid out as the weights are, and Adam works on this rank's part of both where they lie.
    """

    def __init__(self, engine: Any, data: Group) -> None:
        self._zero = zero = engine.optimizer
        self._data = data
        for master, working in zip(
            zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True
        ):
            master.data = working[data.rank].data
        zero._link_all_hp_params()
        self._buffers = [torch.zeros_like(weights) for weights in zero.bit16_groups_flat]
        zero.reduce_gradients = self._reduce
        zero._update_model_bit16_weights = lambda _: None  # it points each parameter where it points already

    def clear_gradients(self) -> None:
        """Before each step."""
        for buffer, parameters in zip(self._buffers, self._zero.bit16_groups, strict=True):
            buffer.zero_()
            for parameter in parameters:
                parameter.grad = buffer.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())

    def _reduce(self, **_: Any) -> None:
        for number, buffer in enumerate(self._buffers):
            own = self._data.sum_(buffer).view(self._data.size, -1)[self._data.rank]
            if self._data.size > 1:
                own /= self._data.size
            places = (parameter._hp_mapping.hp_fragment_address for parameter in self._zero.params_in_partition[number])
            parts = [own.narrow(0, place.start, place.numel) for place in places]
            self._zero.averaged_gradients[number] = stage_1_and_2.GradPartitionBufferGroup(parts, own)


class OptimizerState:
    """The fp32 weights and Adam's state that this rank holds, whichever of three classes DeepSpeed chose."""

    def __init__(self, engine: Any) -> None:
        self._zero = engine.optimizer
        self._is_stage_3 = engine.zero_optimization_stage() == 3
        self._adam = self._zero.optimizer
        if self._is_stage_3:
            self._partitions = list(self._zero.fp32_partitioned_groups_flat)
        else:
            self._partitions = [group["params"][0] for group in self._adam.param_groups]
        for partition in self._partitions:  # Adam would make these in its first step: too late to load into
            moments = {name: torch.zeros_like(partition) for name in MOMENTS}
            self._adam.state[partition] = {"step": torch.zeros((), device=partition.device), **moments}
        self._first_loss_scale = self.loss_scale

    def share_of(self, parameter: Any) -> tuple[int, list[Tensor]] | None:
        """This rank's offset in the flattened parameter, and views of the weights and both moments from there."""
        if (place := self._locate(parameter)) is None:
            return None
        offset, partition, span = place
        return offset, [
            flat[span] for flat in (partition.data, *(self._adam.state[partition][name] for name in MOMENTS))
        ]

    @contextlib.contextmanager
    def gradient_norms(self, parameters: dict[str, nn.Parameter]) -> Iterator[dict[str, Tensor]]:
        """Of this rank's share of each parameter, as Adam gets them in a step within the block: clipped."""
        places = {name: place for name, parameter in parameters.items() if (place := self._locate(parameter))}
        norms: dict[str, Tensor] = {}

        def measure(adam: Any, *_: Any) -> None:
            stepping = {partition for group in adam.param_groups for partition in group["params"]}
            norms.update({name: flat.grad[span].norm() for name, (_, flat, span) in places.items() if flat in stepping})

        with self._adam.register_step_pre_hook(measure):
            yield norms

    def _locate(self, parameter: Any) -> tuple[int, Any, slice] | None:
        """The offset of this rank's share in the parameter, the flat partition that holds it, and where."""
        if self._is_stage_3:
            index, start, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
            offset = size * dist.get_rank(self._zero.dp_process_group)
            size = max(min(size, parameter.ds_numel - offset), 0)
        elif (mapping := parameter._hp_mapping) is not None:
            index, offset = mapping.param_group_index, mapping.lp_fragment_address.start
            start, size = mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel
        else:
            return None
        return offset, self._partitions[index], slice(start, start + size)

    def update_working_copies(self) -> None:
        """After the fp32 weights were written to. A collective."""
        if not self._is_stage_3:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()
        for index in range(len(self._partitions)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)
        if persistent := self._zero.persistent_parameters:
            persistent[0].all_gather(persistent)

    @property
    def adam_steps(self) -> int:
        return int(self._adam.state[self._partitions[0]]["step"])

    @property
    def loss_scale(self) -> dict[str, float]:
        """Empty unless the precision is fp16."""
        scaler: Any = getattr(self._zero, "loss_scaler", None)
        return {name: getattr(scaler, name) for name in _LOSS_SCALE_FIELDS} if scaler and scaler.dynamic else {}

    def restart(self, adam_steps: int, loss_scale: dict[str, float]) -> None:
        """Set the counters, as saved. With no saved loss scale, that starts afresh."""
        for partition in self._partitions:
            self._adam.state[partition]["step"].fill_(adam_steps)
        if self._first_loss_scale:  # the loop, and not DeepSpeed, decides when overflows are too many
            vars(self._zero.loss_scaler).update(loss_scale or self._first_loss_scale, raise_error_at_min_scale=False)

    @contextlib.contextmanager
    def outside_training(self) -> Iterator[None]:
        """ZeRO 3 prefetches by a trace of the training pass, which other passes must neither use nor spoil."""
        if not self._is_stage_3:
            yield
            return
        coordinator = self._zero.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        sharded = [parameter for group in self._zero.fp16_groups for parameter in group if not parameter.ds_persist]
        fits = sum(parameter.ds_numel * parameter.element_size() for parameter in sharded) <= GATHERED_BYTES
        for parameter in sharded:
            parameter.ds_persist = fits  # once gathered it stays, and is not gathered again for each token
        yield
        for parameter in sharded:
            parameter.ds_persist = False
        self.update_working_copies()

"""NVIDIA GPUs: attention over packed tokens, compiled layers, CUDA graphs and NCCL."""

import logging
import os
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from manyheads.backends import tiles
from manyheads.backends.allocator import use_expandable_segments
from manyheads.backends.exchange import Exchange, Wait, done
from manyheads.backends.fp8 import Fp8Linear
from manyheads.backends.generic import TIMINGS, Backend, GroupSizes, Offsets
from manyheads.backends.gpus import find_gpu, flash_obstacle
from manyheads.backends.graphs import Recorder
from manyheads.config.model import ModelConfig
from manyheads.config.train import Precision
from manyheads.errors import UserError

log = logging.getLogger(__name__)


def compile_for_any_shape(function: Callable) -> Callable:
    """Compile a function once for inputs of all sizes.

    Mixed-order reductions are off: they are chosen by the count of tokens, so with them a layer would compile again.
    """
    return torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})


def _flash_attention(queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
    """Attend by torch's variable-length flash kernel, which treats a window beyond the longest sentence as none.

    With a window of (-1, -1), torch 2.14 would call cuDNN, which makes a new plan for each count of tokens.
    """
    from torch.nn.attention.varlen import varlen_attn

    window = offsets.reach if offsets.window == (-1, -1) else offsets.window
    output: Any = varlen_attn(queries, keys, values, *offsets[:4], window_size=window)
    return output


_PACKED_KERNELS = {"tiles": tiles.attend, "flash": _flash_attention}
_HEAD_START_CYCLES = 40_000_000  # about 20 ms, in which the GPU idles while the host queues the kernels to be timed
_GROUPED_KERNEL_GENERATIONS = (9, 10)  # on others, `grouped_mm` loops, and waits for the device at each call


class CudaBackend(Backend):
    """The backend for one NVIDIA GPU."""

    collectives = "nccl"
    timed_size = 4096

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # These hold until training has tried the others: see `training/routes`.
        self.routes = {"attention": "flash", "expert_products": "grouped", "loss_products": "plain"}

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @cached_property
    def capability(self) -> tuple[int, int]:
        """The GPU's compute capability, such as (9, 0) for an H100."""
        return torch.cuda.get_device_capability(self.device)

    def start_rank(self) -> None:
        use_expandable_segments()
        torch.cuda.set_device(self.device)

    def start_thread(self) -> None:
        """Make this rank's GPU the new thread's device.

        A thread begins on GPU 0, and to pin memory there would open a context on another rank's GPU.
        """
        torch.cuda.set_device(self.device)

    def exchange(self, handle: dist.ProcessGroup) -> Exchange:
        return Nccl(handle)

    def kernel_routes(self, model: ModelConfig, dtype: torch.dtype) -> dict[str, list[str]]:
        routes = {}
        if not self._packing_obstacle(model, dtype):
            routes["attention"] = [*_PACKED_KERNELS, "padded"]
        if model.experts and self._has_grouped_kernel(dtype):
            routes["expert_products"] = ["grouped", "looped"]
        if dtype != torch.float32:
            routes["loss_products"] = ["fp32_output", "plain"]
        return routes

    def precision(self, asked: str, so_far: Precision | None = None) -> Precision:
        if asked == "bf16" and self._fastest_precision(so_far) != "bf16":
            raise UserError(f"{self.name} has no bf16: set the precision to fp16")
        return super().precision(asked, so_far)

    def _fastest_precision(self, so_far: Precision | None) -> Precision:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    def _packing_obstacle(self, model: ModelConfig, dtype: torch.dtype) -> str | None:
        """Return why attention over packed tokens cannot serve this model on this GPU, or None if it can."""
        if self.capability < (8, 0):
            return "it needs an Ampere or later GPU"
        return "it needs bf16 or fp16" if dtype == torch.float32 else flash_obstacle(model)

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        if obstacle := self._packing_obstacle(model, dtype):
            log.info("Using padded attention, not flash attention: %s", obstacle)
            return 0
        return model.max_positions

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
        return _PACKED_KERNELS[self.routes["attention"]](queries, keys, values, offsets)

    def attend_padded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        dropout: float = 0,
        causal: bool = False,
    ) -> Tensor:
        """Attend over padded rows without cuDNN, which plans anew for each shape: ours change at every call."""
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return super().attend_padded(queries, keys, values, mask, dropout, causal)

    def seed_generator(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def fp8_linear(self) -> Fp8Linear:
        if self.capability < (8, 9):
            raise UserError(f"{self.name} has no fp8: set train.fp8=false")
        return Fp8Linear(emulate=False)

    def _has_grouped_kernel(self, dtype: torch.dtype) -> bool:
        """Return whether `grouped_mm` is a single kernel for this type on this GPU."""
        return dtype == torch.bfloat16 and self.capability[0] in _GROUPED_KERNEL_GENERATIONS

    def group_sizes(self, counts: Tensor, x: Tensor) -> GroupSizes:
        if self.routes["expert_products"] == "grouped" and self._has_grouped_kernel(x.dtype) and len(x):
            return counts
        return super().group_sizes(counts, x)

    def grouped_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, sizes: GroupSizes) -> Tensor:
        """Multiply all the groups in one kernel, which reads the counts on the device, or else one by one.

        The kernel needs rows at multiples of 16 bytes.
        """
        if not isinstance(sizes, Tensor) or any(size % 8 for size in (*weight.shape[1:], weight.storage_offset())):
            return super().grouped_linear(x, weight, bias, sizes)
        ends = sizes.cumsum(0)
        y = F.grouped_mm(x, _ZeroGradientIfUnused.apply(weight, sizes).mT, offs=ends.int())
        if bias is None:
            return y
        return y + F.embedding(torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True), bias)

    def add_outer_products_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self.routes["loss_products"] == "fp32_output" and total.dtype != left.dtype:
            torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)  # no 16-bit product is written
        else:
            super().add_outer_products_(total, left, right)

    def square_norms(self, flats: list[Tensor]) -> Tensor:
        """Return each tensor's sum of squares, from one call for all. A GPU sums in a tree, which is exact enough."""
        if flats[0].is_cpu:  # they are offloaded
            return super().square_norms(flats)
        return torch.stack(torch._foreach_norm(flats)).square()

    def transient_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def begin_offload(self, flat: Tensor) -> tuple[Tensor, Wait]:
        return self._begin_copy(flat, torch.empty(flat.shape, dtype=flat.dtype, pin_memory=True))

    def begin_reload(self, flat: Tensor) -> tuple[Tensor, Wait]:
        return self._begin_copy(flat, torch.empty(flat.shape, dtype=flat.dtype, device=self.device))

    def _begin_copy(self, source: Tensor, copy: Tensor) -> tuple[Tensor, Wait]:
        """Fill `copy` on a stream of its own, after the work that is queued so far, which may still use either."""
        self._copying_stream.wait_stream(torch.cuda.current_stream())
        copied = torch.cuda.Event()
        with torch.cuda.stream(self._copying_stream):
            copy.copy_(source, non_blocking=True)
            copied.record()
        return copy, lambda: torch.cuda.current_stream().wait_event(copied)

    @cached_property
    def _copying_stream(self) -> Any:
        return torch.cuda.Stream(self.device)

    def start_compiling(self) -> None:
        try:
            compile_for_any_shape(lambda x: (x + 1).relu())(torch.zeros(8, device=self.device))
        except Exception as error:  # no C compiler, no Python headers, or a GPU too old for Triton
            log.info("The layers run eagerly, because nothing can be compiled here (%s)", type(error).__name__)
            return
        log.info("Compiling the layers, which slows the first steps; train.compile=false turns that off")
        self._compiler = cache(compile_for_any_shape)
        torch._dynamo.config.suppress_errors = True  # what fails to compile runs eagerly, with a warning
        torch._dynamo.config.recompile_limit = 32  # for all kinds of layer: padded rows may or may not need a mask
        torch._dynamo.config.specialize_float = True  # rates and scales are constants
        torch.fx.experimental._config.use_duck_shape = False  # two sizes that are equal once need not stay so

    @cached_property
    def recorder(self) -> Recorder | None:
        return Recorder(self.device)

    def outside_graph(self, action: Callable[[], object]) -> None:
        if self.recorder:
            self.recorder.outside_graph(action)
        else:
            action()

    def now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, stop: Any) -> float:
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    def kernel_seconds_of(self, work: Callable[[], object]) -> float:
        work()  # a first call may compile
        seconds = []
        for _ in range(TIMINGS):
            torch.cuda._sleep(_HEAD_START_CYCLES)
            start = self.now()
            work()
            seconds.append(self.seconds(start, self.now()))
        return min(seconds)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def peak_flops(self, dtype: torch.dtype) -> float:
        gpu = find_gpu(self.name)
        return gpu.teraflops * 1e12 if gpu else 0

    def peak_memory(self) -> float:
        return torch.cuda.max_memory_allocated(self.device) / 2**30


class _ZeroGradientIfUnused(torch.autograd.Function):
    """The identity on a grouped weight, which zeroes the gradient of each group with no rows.

    `grouped_mm` never writes the gradient of a group that has no rows. It may hold NaN, which no product removes.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (counts,) = ctx.saved_tensors
        return grad.masked_fill_(counts[:, None, None] == 0, 0), None


class Nccl(Exchange):
    """The exchanges between GPUs, by NCCL."""

    def all_gather_together_(self, flats: list[Tensor]) -> Wait:
        """Begin to gather all the tensors in one launch."""
        with dist._coalescing_manager(self.handle, async_ops=True) as together:
            for flat in flats:
                dist.all_gather_into_tensor(flat, self.shard(flat), group=self.handle)
        return together.wait


class SharedGpuBackend(CudaBackend):
    """The backend for several ranks on one GPU, to try a layout where there is no second.

    NCCL refuses that, so they use gloo.
    """

    collectives = "gloo"

    def start_rank(self) -> None:
        os.environ["LOCAL_RANK"] = "0"  # DeepSpeed and accelerate take the GPU's number from it
        super().start_rank()

    def exchange(self, handle: dist.ProcessGroup) -> Exchange:
        return _ThroughHost(handle)


class _ThroughHost(Exchange):
    """The exchanges of a GPU's tensors over gloo, by way of copies on the host.

    gloo sums and broadcasts a GPU's tensors by itself, and does the rest for the host's only.
    """

    def send(self, tensor: Tensor, peer: int) -> None:
        super().send(tensor.cpu(), peer)

    def receive_(self, tensor: Tensor, peer: int) -> None:
        received = torch.empty_like(tensor, device="cpu")
        super().receive_(received, peer)
        tensor.copy_(received)

    def begin_send(self, tensor: Tensor, peer: int) -> Wait:
        self.send(tensor, peer)
        return done

    def begin_receive_(self, tensor: Tensor, peer: int) -> Wait:
        self.receive_(tensor, peer)
        return done

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return super().all_to_all(rows.cpu(), sent, received).to(rows.device)

    def reduce_scatter_(self, flat: Tensor) -> Wait:
        copy = flat.cpu()
        wait = super().reduce_scatter_(copy)
        wait()
        self.shard(flat).copy_(self.shard(copy))
        return done

    def all_gather_(self, flat: Tensor) -> Wait:
        copy = flat.cpu()
        wait = super().all_gather_(copy)
        wait()
        flat.copy_(copy)
        return done

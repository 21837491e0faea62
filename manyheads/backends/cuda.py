"""NVIDIA GPUs: flash attention, compiled layers and NCCL."""

import logging
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from manyheads.backends.exchange import Exchange, Wait, done
from manyheads.backends.fp8 import Fp8Linear
from manyheads.backends.generic import Backend, Offsets
from manyheads.backends.gpus import find_gpu, flash_obstacle
from manyheads.config.schema import ModelConfig, Precision
from manyheads.errors import UserError

log = logging.getLogger(__name__)


def compile_for_any_shape(function: Callable) -> Callable:
    """Mixed-order reductions are chosen by the count of tokens, so with them a layer would compile again."""
    return torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})


class CudaBackend(Backend):
    collectives = "nccl"
    timed_size = 4096

    def start_rank(self) -> None:
        torch.cuda.set_device(self.device)

    def precision(self, asked: str, so_far: Precision | None = None) -> Precision:
        if asked == "bf16" and self._fastest_precision(so_far) != "bf16":
            raise UserError(f"{torch.cuda.get_device_name(self.device)} has no bf16: set the precision to fp16")
        return super().precision(asked, so_far)

    def _fastest_precision(self, so_far: Precision | None) -> Precision:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        if torch.cuda.get_device_capability(self.device) < (8, 0):
            obstacle: str | None = "it needs an Ampere or later GPU"
        else:
            obstacle = "it needs bf16 or fp16" if dtype == torch.float32 else flash_obstacle(model)
        if obstacle:
            log.info("Using padded attention, not flash attention: %s", obstacle)
        return 0 if obstacle else model.max_positions

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        output: Any = varlen_attn(queries, keys, values, *offsets[:4], window_size=offsets.window)
        return output

    def attend_padded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        dropout: float = 0,
        causal: bool = False,
    ) -> Tensor:
        """Without cuDNN, which plans anew for each shape: ours change at every call."""
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return super().attend_padded(queries, keys, values, mask, dropout, causal)

    def seed_generator(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def fp8_linear(self) -> Fp8Linear:
        if torch.cuda.get_device_capability(self.device) < (8, 9):
            raise UserError(f"{torch.cuda.get_device_name(self.device)} has no fp8: set train.fp8=false")
        return Fp8Linear(emulate=False)

    def grouped_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor) -> Tensor:
        """One kernel, which reads the counts on the device. It needs bf16, and rows at multiples of 16 bytes."""
        if (
            x.dtype != torch.bfloat16
            or any(size % 8 for size in (*weight.shape[1:], weight.storage_offset()))
            or not len(x)
        ):
            return super().grouped_linear(x, weight, bias, counts)
        y = F.grouped_mm(x, weight.mT, offs=(ends := counts.cumsum(0)).int())
        if bias is None:
            return y
        return y + F.embedding(torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True), bias)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)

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

    def now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, stop: Any) -> float:
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def peak_flops(self, dtype: torch.dtype) -> float:
        gpu = find_gpu(torch.cuda.get_device_name(self.device))
        return gpu.teraflops * 1e12 if gpu else 0

    def peak_memory(self) -> float:
        return torch.cuda.max_memory_allocated(self.device) / 2**30


class SharedGpuBackend(CudaBackend):
    """Several ranks on one GPU, to try a layout where there is no second. NCCL refuses that, so they use gloo."""

    collectives = "gloo"

    def start_rank(self) -> None:
        os.environ["LOCAL_RANK"] = "0"  # DeepSpeed and accelerate take the GPU's number from it
        super().start_rank()

    def exchange(self, handle: Any) -> Exchange:
        return _ThroughHost(handle)


class _ThroughHost(Exchange):
    """gloo sums and broadcasts a GPU's tensors by itself, and does the rest for the host's only."""

    def send(self, tensor: Tensor, peer: int) -> None:
        super().send(tensor.cpu(), peer)

    def receive_(self, tensor: Tensor, peer: int) -> None:
        super().receive_(received := torch.empty_like(tensor, device="cpu"), peer)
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
        super().reduce_scatter_(copy := flat.cpu())()
        self.shard(flat).copy_(self.shard(copy))
        return done

    def all_gather_(self, flat: Tensor) -> Wait:
        super().all_gather_(copy := flat.cpu())()
        flat.copy_(copy)
        return done

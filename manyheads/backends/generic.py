"""The backend in plain torch, which runs on any device. Each of the others overrides what it can do faster."""

import os
import resource
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends import softmax
from manyheads.backends.arrays import to_device
from manyheads.backends.exchange import Exchange
from manyheads.backends.fp8 import Fp8Linear
from manyheads.backends.gpus import LOSS_CHUNK_LOGITS
from manyheads.backends.graphs import Recorder
from manyheads.backends.int8 import Int8Linear
from manyheads.backends.noise import Noise, NoiseSite, hashed_mask, threshold_and_scale, token_keys
from manyheads.config.model import ModelConfig
from manyheads.config.train import Precision
from manyheads.errors import UserError
from manyheads.memory import free_memory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

GATES: dict[str, Callable[[Tensor], Tensor]] = {"swiglu": F.silu, "geglu": lambda x: F.gelu(x, approximate="tanh")}

Product = Callable[[Tensor, Tensor | None], Tensor]  # of tokens and one weight, plus a bias
GroupSizes = Tensor | list[int]  # on the device if a kernel reads them there, and otherwise on the host
GroupedProduct = Callable[[Tensor, Tensor | None, GroupSizes], Tensor]  # the same with a weight for each group

_FAR = 1 << 29  # in tokens. Added to an offset, it still fits in 32 bits
TIMINGS = 3
_NORM_RUN = 4096  # values summed at a time: one fp32 sum over millions of squares loses the small ones


class Offsets(NamedTuple):
    """Where sentences start among packed tokens, and how far a query sees within its own."""

    cu_seqlens_q: Tensor  # int32 [sentences + 1]
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    window: tuple[int, int]  # back and ahead; -1 is all the way

    @property
    def reach(self) -> tuple[int, int]:
        """The window, with a distance beyond any sentence in place of -1."""
        back, ahead = self.window
        return _FAR if back < 0 else back, _FAR if ahead < 0 else ahead


class Backend:
    collectives = "gloo"  # torch.distributed's name for the library that joins the ranks
    loss_chunk_logits = LOSS_CHUNK_LOGITS
    timed_size = 512  # of a square matrix that keeps the device busy
    _compiler: Callable | None = None  # once `start_compiling` has found that it works

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_host = device.type == "cpu"
        self.routes: dict[str, str] = {}  # for each piece of work that can be done in several ways, the way that it is

    @property
    def name(self) -> str:
        """The kind of device, as its maker names it."""
        return self.device.type

    def start_rank(self) -> None:
        """Make this process a rank on this device, before it meets the others."""

    def start_thread(self) -> None:
        """Let a new thread of a rank use this device."""

    def for_decoding(self) -> "Backend":
        """Return the backend for a stored model on this device, which needs no gradients."""
        return self

    def kernel_routes(self, model: ModelConfig, dtype: torch.dtype) -> dict[str, list[str]]:
        """List the values that `routes` may have for kernels: the likely fastest first, and the plain one last."""
        return {}

    def exchange(self, handle: Any) -> Exchange:
        """For a process group. Every member must call this."""
        return Exchange(handle)

    # Precision

    def precision(self, asked: str, so_far: Precision | None = None) -> Precision:
        """Settle `auto`. `so_far` is what a run that resumes has trained in."""
        if asked != "auto" and asked not in DTYPES:
            raise UserError(f"the precision must be auto, fp32, bf16 or fp16, not {asked!r}")
        return self._fastest_precision(so_far) if asked == "auto" else cast(Precision, asked)

    def decoding_dtype(self, asked: str) -> torch.dtype:
        """Return the type of the activations for a precision, which in decoding may also be `int8`."""
        if asked not in ("auto", "int8", *DTYPES):
            raise UserError(f"the precision must be auto, fp32, bf16, fp16 or int8, not {asked!r}")
        if asked == "int8" and not self.on_host:
            raise UserError("the precision int8 is for a CPU: use auto, or set CUDA_VISIBLE_DEVICES to nothing")
        return DTYPES[self.precision("auto" if asked == "int8" else asked)]

    def _fastest_precision(self, so_far: Precision | None) -> Precision:
        return "fp32"

    # Attention

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        """The longest sentence that `attend` takes. The model pads a batch with a longer one into rows."""
        return 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
        """Over packed tokens, [tokens, heads, size]."""
        raise NotImplementedError("plain torch attends over rows only")

    def attend_padded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        dropout: float = 0,
        causal: bool = False,
    ) -> Tensor:
        """Over [rows, heads, width, size], with a mask to add to the scores."""
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, causal)

    def attend_in_rows(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """The same for decoding, with no gradient."""
        return self.attend_padded(queries, keys, values, mask)

    def seed_generator(self, seed: int) -> None:
        """Seed torch's own random numbers on this device."""
        (torch.default_generator.manual_seed if self.on_host else torch.manual_seed)(seed)

    # Products

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[tokens, inputs] and [outputs, inputs] -> [tokens, outputs]"""
        return F.linear(x, weight, bias)

    def add_linear_(self, y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Add `linear(x, weight)` to `y`, in one pass."""
        return y.addmm_(x, weight.T)

    def fp8_linear(self) -> Fp8Linear:
        return Fp8Linear(emulate=True)

    def group_sizes(self, counts: Tensor, x: Tensor) -> GroupSizes:
        """Turn each group's count of the rows of `x` into what `grouped_linear` takes. It may wait for the device."""
        return self.read_counts(counts, len(x))

    def grouped_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, sizes: GroupSizes) -> Tensor:
        """`linear` with [groups, outputs, inputs] and [groups, outputs], each group for its count of tokens in turn."""
        counts = self.read_counts(sizes, len(x)) if isinstance(sizes, Tensor) else sizes
        biases = [None] * len(weight) if bias is None else bias.unbind()
        parts = zip(x.split(counts), weight.unbind(), biases, strict=True)
        return torch.cat([(self.linear if len(part) else F.linear)(part, matrix, own) for part, matrix, own in parts])

    def read_counts(self, counts: Tensor, rows: int) -> Any:
        """As lists, each of about `rows` in all. This waits for the device."""
        return counts.tolist()

    def outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right`, a sum over tokens. It has no gradient."""
        return left.T @ right

    def add_outer_products_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add them to `total`, which may be of a wider type."""
        total += left.T @ right

    def fixed_linear(self, weight: Tensor) -> Product:
        """Return `linear` with a weight that will not change again, and so may be laid out anew."""
        return lambda x, bias: self.linear(x, weight, bias)

    def fixed_grouped_linear(self, weight: Tensor) -> GroupedProduct:
        """Return `grouped_linear` with a weight that will not change again."""
        return lambda x, bias, sizes: self.grouped_linear(x, weight, bias, sizes)

    def int8_linear(self, weight: Tensor) -> Product:
        """Return `linear` with a weight that will not change again, rounded to int8."""
        return Int8Linear(weight)

    def look_up(self, weight: Tensor, ids: Tensor) -> Tensor:
        return F.embedding(ids, weight)

    # Dropout

    def noise(self, seed: int, step: int, offset: int, tokens: int) -> Noise:
        return Noise(seed, step, offset, to_device(token_keys(seed, step, offset, tokens), self.device))

    def dropout(self, x: Tensor, rate: float, noise: Noise, place: NoiseSite, add_to: Tensor | None = None) -> Tensor:
        """[tokens, features] -> the same, plus `add_to` if given."""
        threshold, scale = threshold_and_scale(rate)
        keep = self._mask(x, noise, place, threshold)
        return x * keep * scale if add_to is None else torch.addcmul(add_to, x, keep, value=scale)

    def _mask(self, x: Tensor, noise: Noise, place: NoiseSite, threshold: int) -> Tensor:
        return self.compiled(hashed_mask)(place.key, noise.keys, x.shape[1], threshold)

    # Element-wise work

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
        """In at least fp32: in bf16, torch's CPU kernel stops adding up the weights' gradients after 256 rows."""
        exact = torch.promote_types(x.dtype, torch.float32)
        return F.layer_norm(x.to(exact), x.shape[-1:], weight.to(exact), bias.to(exact), eps).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    def gated(self, x: Tensor, kind: str) -> Tensor:
        """[tokens, 2 d_ff] -> [tokens, d_ff]. Each unit's gate and value are neighbours."""
        gates, values = x.unflatten(-1, (-1, 2)).movedim(-1, 0).contiguous()
        return GATES[kind](gates) * values

    def rotate(self, x: Tensor, sinusoids: Tensor) -> Tensor:
        """Rotary positions: turn each pair of features of [tokens, heads, d_k] by its token's angle for that pair."""
        sin, cos = sinusoids[:, None].unflatten(-1, (-1, 2)).unbind(-1)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)

    def log_sum_exp(self, logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """Of each row's first `classes` logits, in at least fp32; and the largest of them."""
        return self.compiled(softmax.log_sum_exp)(logits, classes)

    def softmax_gradient(
        self, logits: Tensor, classes: int, normalisers: Tensor, scales: Tensor, labels: Tensor, pull: float
    ) -> Tensor:
        """`scale * exp(logit - normaliser)`, less `pull` at each row's label. It may overwrite the logits."""
        return self.compiled(softmax.softmax_gradient)(logits, classes, normalisers, scales, labels, pull)

    def pair_divergence(self, logits: Tensor, normalisers: Tensor, group: softmax.Summing) -> tuple[Tensor, Tensor]:
        """Return KL(p, q) + KL(q, p), summed over each even row p and the row q after it, and its gradient."""
        return self.compiled(softmax.pair_divergence)(logits, normalisers, group)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the k largest values in each row of [rows, columns], largest first, and their columns."""
        values, columns = x.topk(k)
        return values, columns

    def log_softmax(self, logits: Tensor, classes: int, exact: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Return fp32 [rows, classes], with no gradient. It may overwrite the logits.

        `exact` has some columns of each row, and fp32 values that take the place of their logits.
        """
        logits = logits if exact is None else logits.float().scatter_(1, *exact)
        logits[:, classes:] = -torch.inf  # cutting the padding off first would cost a copy
        return logits.log_softmax(-1, dtype=torch.float32)[:, :classes]

    def square_norms(self, flats: list[Tensor]) -> Tensor:
        """Return the sum of the squares of each flat fp32 tensor, [tensors]."""
        return torch.stack([_square_norm(flat) for flat in flats])

    # Compiling and capturing

    def start_compiling(self) -> None:
        """Have `compiled` compile from now on, if that pays on this device."""

    @property
    def compiles(self) -> bool:
        return self._compiler is not None and self.routes.get("layers") != "eager"

    def compiled(self, function: Callable) -> Callable:
        if self._compiler is None or torch.compiler.is_compiling() or not self.compiles:
            return function
        return self._compiler(function)

    @property
    def recorder(self) -> Recorder | None:
        """What captures this device's work as graphs, if it has graphs."""
        return None

    def outside_graph(self, action: Callable[[], object]) -> None:
        """Call `action` now, or during a capture have each replay call it at this point."""
        action()

    # Measuring

    def now(self) -> Any:
        """A mark in the device's queue of work, made without waiting for it."""
        return time.perf_counter()

    def seconds(self, start: Any, stop: Any) -> float:
        """Between two marks. This waits for the device to reach the second."""
        return stop - start

    def synchronize(self) -> None:
        """Wait for the device to finish its queue."""
        if not self.on_host:
            torch.accelerator.synchronize(self.device)

    def seconds_of(self, work: Callable[[], object]) -> float:
        """Time `work`, from the host's first launch to the end of the device's last kernel. It is the best of a few."""
        work()  # a first call may compile or capture
        seconds = []
        for _ in range(TIMINGS):
            self.synchronize()
            start = time.perf_counter()
            work()
            self.synchronize()
            seconds.append(time.perf_counter() - start)
        return min(seconds)

    def kernel_seconds_of(self, work: Callable[[], object]) -> float:
        """Time the kernels of `work` alone, as they would run in a graph, where none waits for its launch."""
        return self.seconds_of(work)

    def peak_flops(self, dtype: torch.dtype) -> float:
        """What `speed/utilisation` is a share of. 0 if it is not known."""
        return self.product_flops(dtype, tries=5)

    def product_flops(self, dtype: torch.dtype, tries: int = 2) -> float:
        """The speed of a large matrix product, at its best."""
        size, seconds = self.timed_size, []
        matrix = torch.ones(size, size, dtype=dtype, device=self.device)
        for _ in range(tries):
            start = self.now()
            self.linear(matrix, matrix)
            self.synchronize()
            seconds.append(self.seconds(start, self.now()))
        return 2 * size**3 / min(seconds)

    def free_memory(self) -> int:
        """The bytes that this rank may still take."""
        return free_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def transient_memory(self) -> int:
        """The bytes by which this rank's peak so far exceeds what it holds now. It is 0 where that is not known."""
        return 0

    def peak_memory(self) -> float:
        """In GiB, since the process began."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


GENERIC = Backend(torch.device("cpu"))


def _square_norm(flat: Tensor) -> Tensor:
    whole = len(flat) - len(flat) % _NORM_RUN
    return flat[:whole].view(-1, _NORM_RUN).norm(dim=1).square().sum() + flat[whole:].square().sum()

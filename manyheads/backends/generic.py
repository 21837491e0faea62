"""The backend in plain torch, which runs on any device. Each of the others overrides what it can do faster."""

import os
import resource
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from manyheads.backends import softmax
from manyheads.backends.arrays import to_device
from manyheads.backends.exchange import Exchange, Wait, done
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
        return (_FAR if back < 0 else back), (_FAR if ahead < 0 else ahead)


class Backend:
    """The operations that differ by device, each in its plain torch form."""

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

    def exchange(self, handle: ProcessGroup) -> Exchange:
        """Return the means to pass tensors within a torch.distributed process group. Every member must call this."""
        return Exchange(handle)

    # Precision

    def precision(self, asked: str, so_far: Precision | None = None) -> Precision:
        """Return the precision to train in: the one asked for, or for `auto` the fastest here. Refuse any other name.

        `so_far` is what a run that resumes has trained in.
        """
        if asked != "auto" and asked not in DTYPES:
            raise UserError(f"the precision must be auto, fp32, bf16 or fp16, not {asked!r}")
        return self._fastest_precision(so_far) if asked == "auto" else cast(Precision, asked)

    def decoding_dtype(self, asked: str) -> torch.dtype:
        """Return the dtype of the activations when decoding in the precision `asked`, and refuse an unknown one.

        `int8` concerns only the matrices, so its activations are those of `auto`. It is refused on a GPU.
        """
        if asked not in ("auto", "int8", *DTYPES):
            raise UserError(f"the precision must be auto, fp32, bf16, fp16 or int8, not {asked!r}")
        if asked == "int8" and not self.on_host:
            raise UserError("the precision int8 is for a CPU: use auto, or set CUDA_VISIBLE_DEVICES to nothing")
        return DTYPES[self.precision("auto" if asked == "int8" else asked)]

    def _fastest_precision(self, so_far: Precision | None) -> Precision:
        """Return what `auto` means on this device, for a run that has trained in `so_far`."""
        return "fp32"

    # Attention

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        """Return the length of the longest sentence that `attend` takes, or 0 if it cannot serve this model.

        The model pads a batch with a longer one into rows.
        """
        return 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
        """Return attention over packed tokens, [tokens, heads, size], each within its own sentence."""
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
        """Return attention over padded rows, [rows, heads, width, size], with a mask to add to the scores."""
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, causal)

    def attend_in_rows(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Do what `attend_padded` does, for decoding, with no gradient."""
        return self.attend_padded(queries, keys, values, mask)

    def seed_generator(self, seed: int) -> None:
        """Seed torch's own random numbers on this device."""
        (torch.default_generator.manual_seed if self.on_host else torch.manual_seed)(seed)

    # Products

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`: [tokens, inputs] and [outputs, inputs] -> [tokens, outputs]."""
        return F.linear(x, weight, bias)

    def add_linear_(self, y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Add `linear(x, weight)` to `y`, in one pass."""
        return y.addmm_(x, weight.T)

    def fp8_linear(self) -> Fp8Linear:
        """Return a `linear` that multiplies in 8 bits, or that emulates this on a device that is no GPU."""
        return Fp8Linear(emulate=True)

    def group_sizes(self, counts: Tensor, x: Tensor) -> GroupSizes:
        """Turn each group's count of the rows of `x` into what `grouped_linear` takes. It may wait for the device."""
        return self.read_counts(counts, len(x))

    def grouped_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, sizes: GroupSizes) -> Tensor:
        """Apply `linear` to consecutive groups of the rows of x, each with its own weight and bias.

        The weight is [groups, outputs, inputs], the bias is [groups, outputs], and `sizes` has each group's count of
        rows.
        """
        counts = self.read_counts(sizes, len(x)) if isinstance(sizes, Tensor) else sizes
        biases = [None] * len(weight) if bias is None else bias.unbind()
        parts = zip(x.split(counts), weight.unbind(), biases, strict=True)
        outputs = []
        for part, matrix, part_bias in parts:
            linear = self.linear if len(part) else F.linear
            outputs.append(linear(part, matrix, part_bias))
        return torch.cat(outputs)

    def read_counts(self, counts: Tensor, rows: int) -> list[Any]:
        """Return a tensor of counts as lists on the host. This waits for the device.

        Each list adds up to about `rows`, from which a fake device makes its counts up.
        """
        return counts.tolist()

    def outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right`, a sum over tokens. It has no gradient."""
        return left.T @ right

    def add_outer_products_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right` to `total`, which may be of a wider type."""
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
        """Return the rows of an embedding matrix that these ids name."""
        return F.embedding(ids, weight)

    # Dropout

    def noise(self, seed: int, step: int, offset: int, tokens: int) -> Noise:
        """Return what dropout's masks follow from, for `tokens` tokens at `offset` in a step's whole batch."""
        return Noise(seed, step, offset, to_device(token_keys(seed, step, offset, tokens), self.device))

    def dropout(self, x: Tensor, rate: float, noise: Noise, place: NoiseSite, add_to: Tensor | None = None) -> Tensor:
        """Return x, [tokens, features], after dropout, plus `add_to` if given.

        The mask follows from `noise` and `place` alone.
        """
        threshold, scale = threshold_and_scale(rate)
        keep = self._mask(x, noise, place, threshold)
        return x * keep * scale if add_to is None else torch.addcmul(add_to, x, keep, value=scale)

    def _mask(self, x: Tensor, noise: Noise, place: NoiseSite, threshold: int) -> Tensor:
        """Return which elements of x dropout keeps: those whose random bits reach the threshold."""
        return self.compiled(hashed_mask)(place.key, noise.keys, x.shape[1], threshold)

    # Element-wise work

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
        """Return the layer norm of x's last axis, computed in at least fp32.

        In bf16, torch's CPU kernel stops adding up the weights' gradients after 256 rows.
        """
        exact = torch.promote_types(x.dtype, torch.float32)
        return F.layer_norm(x.to(exact), x.shape[-1:], weight.to(exact), bias.to(exact), eps).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        """Return x divided by the root mean square of its last axis, times the weight."""
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    def gated(self, x: Tensor, kind: str) -> Tensor:
        """Return each unit's value times its activated gate: [tokens, 2 d_ff] -> [tokens, d_ff].

        Each unit's gate and value are neighbours. `kind` is a key of `GATES`.
        """
        gates, values = x.unflatten(-1, (-1, 2)).movedim(-1, 0).contiguous()
        return GATES[kind](gates) * values

    def rotate(self, x: Tensor, sinusoids: Tensor) -> Tensor:
        """Apply rotary positions: turn each pair of features of [tokens, heads, d_k] by its token's angle for it."""
        sin, cos = sinusoids[:, None].unflatten(-1, (-1, 2)).unbind(-1)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)

    def log_sum_exp(self, logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """Return the log-sum-exp of each row's first `classes` logits, in at least fp32, and the largest of them."""
        return self.compiled(softmax.log_sum_exp)(logits, classes)

    def softmax_gradient(
        self, logits: Tensor, classes: int, normalisers: Tensor, scales: Tensor, labels: Tensor, pull: float
    ) -> Tensor:
        """Return the loss's gradient for the logits, which it may overwrite.

        That is `scale * exp(logit - normaliser)`, less `pull` at each row's label.
        """
        return self.compiled(softmax.softmax_gradient)(logits, classes, normalisers, scales, labels, pull)

    def pair_divergence(self, logits: Tensor, normalisers: Tensor, group: softmax.Summing) -> tuple[Tensor, Tensor]:
        """Return KL(p, q) + KL(q, p), summed over each even row p and the row q after it, and its gradient."""
        return self.compiled(softmax.pair_divergence)(logits, normalisers, group)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the k largest values in each row of [rows, columns], largest first, and their columns."""
        values, columns = x.topk(k)
        return values, columns

    def log_softmax(self, logits: Tensor, classes: int, exact: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Return the log-softmax of each row's first `classes` logits, in fp32 and with no gradient.

        It may overwrite the logits. `exact` has some columns of each row, and fp32 values to use for their logits.
        """
        if exact is not None:
            columns, values = exact
            logits = logits.float().scatter_(1, columns, values)
        logits[:, classes:] = -torch.inf  # cutting the padding off first would cost a copy
        return logits.log_softmax(-1, dtype=torch.float32)[:, :classes]

    def square_norms(self, flats: list[Tensor]) -> Tensor:
        """Return the sum of the squares of each flat fp32 tensor, [tensors]."""
        return torch.stack([_square_norm(flat) for flat in flats])

    # Offloading

    def begin_offload(self, flat: Tensor) -> tuple[Tensor, Wait]:
        """Begin to copy a tensor to the host. Return the copy, and the wait after which the original may be freed."""
        return flat.to("cpu", copy=True), done

    def begin_reload(self, flat: Tensor) -> tuple[Tensor, Wait]:
        """Begin to copy an offloaded tensor back. Return the copy, and the wait after which it may be used."""
        return flat.to(self.device, copy=True), done

    # Compiling and capturing

    def start_compiling(self) -> None:
        """Have `compiled` compile from now on, if that pays on this device."""

    @property
    def compiles(self) -> bool:
        """Whether `compiled` compiles functions at present."""
        return self._compiler is not None and self.routes.get("layers") != "eager"

    def compiled(self, function: Callable) -> Callable:
        """Return the function compiled, or as it is if compiling is off or the compiler is tracing the caller."""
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
        """Return a mark in the device's queue of work, made without waiting for it. `seconds` takes two of them."""
        return time.perf_counter()

    def seconds(self, start: Any, stop: Any) -> float:
        """Return the time between two marks from `now`. This waits for the device to reach the second."""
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
        """Return the operations a second that `speed/utilisation` is a share of, or 0 if that is not known."""
        return self.product_flops(dtype, tries=5)

    def product_flops(self, dtype: torch.dtype, tries: int = 2) -> float:
        """Time a large matrix product, and return the operations a second of the best try."""
        size = self.timed_size
        seconds = []
        matrix = torch.ones(size, size, dtype=dtype, device=self.device)
        for _ in range(tries):
            start = self.now()
            self.linear(matrix, matrix)
            self.synchronize()
            seconds.append(self.seconds(start, self.now()))
        return 2 * size**3 / min(seconds)

    def free_memory(self) -> int:
        """Return the bytes that this rank may still take."""
        return free_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def transient_memory(self) -> int:
        """Return the bytes by which this rank's peak so far exceeds what it holds now, or 0 if that is not known."""
        return 0

    def peak_memory(self) -> float:
        """Return the most memory that this process has held on the device since it began, in GiB."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


GENERIC = Backend(torch.device("cpu"))


def _square_norm(flat: Tensor) -> Tensor:
    """Return the sum of the squares of a flat tensor, added in runs so that the small ones are not lost."""
    whole = len(flat) - len(flat) % _NORM_RUN
    return flat[:whole].view(-1, _NORM_RUN).norm(dim=1).square().sum() + flat[whole:].square().sum()

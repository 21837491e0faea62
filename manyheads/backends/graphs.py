"""CUDA graphs: the kernels that some code launches are captured once, and later launched again by one call.

A graph holds addresses and numbers as they were at its capture. So whatever changes between replays must be in a
tensor that stays where it is.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

Result = TypeVar("Result")


class Pool:
    """Memory that several graphs share. A replay may overwrite whatever another of them has left there."""

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        # cuBLAS keeps a workspace for each stream, which lies in the pool of the first capture on that stream.
        self.stream = torch.cuda.Stream(device)
        self.newest: torch.cuda.CUDAGraph | None = None  # torch frees a pool with its last graph, for good


class Recording:
    """Graphs to replay in turn, with the host's own work between them."""

    def __init__(self) -> None:
        self.parts: list[Callable[[], object]] = []

    def replay(self) -> None:
        """Launch the graphs, and do the host's work between them, in the order that they were recorded."""
        for part in self.parts:
            part()


class _Capture:
    """A recording that is being made."""

    def __init__(self, pool: Pool) -> None:
        self.recording = Recording()
        self._pool = pool

    def begin_graph(self) -> None:
        """Begin to capture the next graph of the recording."""
        self._graph = torch.cuda.CUDAGraph()
        # The threads that build batches and write checkpoints go on using the GPU meanwhile.
        self._graph.capture_begin(pool=self._pool.handle, capture_error_mode="thread_local")

    def end_graph(self) -> None:
        """End the graph that is being captured, and add it to the recording."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()
        self._pool.newest = self._graph
        self.recording.parts.append(self._graph.replay)


class Recorder:
    """The means to capture a GPU's work as graphs. Unlike `torch.cuda.graph`, it does not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._capture: _Capture | None = None

    def new_pool(self) -> Pool:
        """Return a new pool of memory, for graphs on this device to share."""
        return Pool(self._device)

    def make_room(self) -> None:
        """Give back the allocator's spare memory, which it cannot do during a capture. This waits for the device."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()

    def capture(self, work: Callable[[], Result], pool: Pool) -> tuple[Recording, Result]:
        """Record the kernels that `work` launches. None of them runs, so its result has values only after a replay."""
        capture = _Capture(pool)
        # A graph must end in the thread that began it, and autograd's hooks may end one.
        with torch.cuda.stream(pool.stream), torch.autograd.set_multithreading_enabled(False), _without_collection():
            capture.begin_graph()
            self._capture = capture
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):  # it would only say that there was an earlier error
                    capture.end_graph()
                raise
            finally:
                self._capture = None
            capture.end_graph()
        return capture.recording, result

    def outside_graph(self, action: Callable[[], object]) -> None:
        """Call `action` now; or during a capture, cut the graph here and have each replay call it in between.

        The capture itself does not call it.
        """
        if self._capture is None:
            action()
            return
        self._capture.end_graph()
        self._capture.recording.parts.append(action)
        self._capture.begin_graph()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Hold off the garbage collector, since CUDA refuses to destroy an old graph during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

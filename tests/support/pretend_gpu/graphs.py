"""CUDA graphs on the pretend device. A replay runs the captured kernels again, on the addresses and numbers that
they had. `launches.h` records torch's own operators, and `as_kernel` those that are written in Python here."""

from contextlib import contextmanager
from functools import partial, wraps
from itertools import count

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

operators = torch.ops.pretend_gpu
device = None  # the library of `device.cpp`, once it is installed
_pools = count(1)


def install(library):
    global device
    device = library
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph_pool_handle = lambda: next(_pools)
    torch.cuda.is_current_stream_capturing = lambda: bool(device.pretend_is_capturing())


def launches():
    """The count so far of the host's launches: of kernels, copies, exchanges and graphs."""
    return device.pretend_launches()


@contextmanager
def emulating():
    device.pretend_emulate(1)
    try:
        yield
    finally:
        device.pretend_emulate(-1)


class Graph:
    open = None  # the one that is being captured
    replays = 0

    def __init__(self):
        self._parts = []
        self._numbers = []

    def capture_begin(self, pool, capture_error_mode):
        assert capture_error_mode == "thread_local", "another thread's use of the device would end the capture"
        operators.begin_capture(pool)
        Graph.open = self

    def add(self, kernel=None):
        """Keep the operators recorded so far, and after them any kernel of Python's."""
        self._numbers.append(device.pretend_cut())
        self._parts += [partial(operators.replay, self._numbers[-1]), *([kernel] if kernel else [])]

    def capture_end(self):
        operators.end_capture()
        self.add()
        Graph.open = None

    def replay(self):
        assert not device.pretend_is_capturing()
        operators.launch()
        Graph.replays += 1
        with emulating(), torch.no_grad():
            for part in self._parts:
                part()

    def __del__(self):
        for number in self._numbers:
            device.pretend_drop(number)


def as_captured(values):
    return tree_map_only(torch.Tensor, lambda tensor: operators.as_captured(tensor.detach()), values)


def as_kernel(function):
    """Make a function one launch, which a graph can hold. Of its arguments it may write only `out`."""

    @wraps(function)
    def launch(*arguments, **options):
        operators.launch()
        if "out" in options:
            operators.will_write(options["out"])
        with emulating():
            results = function(*arguments, **options)
        if device.pretend_is_recording():
            Graph.open.add(partial(_run_again, function, *as_captured((arguments, options, results))))
        return results

    return launch


def _run_again(function, arguments, options, outputs):
    for output, result in zip(tree_leaves(outputs), tree_leaves(function(*arguments, **options)), strict=True):
        if output is not None:
            output.copy_(result)

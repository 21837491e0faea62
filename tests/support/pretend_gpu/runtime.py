"""`torch.cuda`, as a CUDA build of torch would answer on an H100."""

import time
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import torch
import torch._dynamo

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=232448,
    warp_size=32,
    gcnArchName="",
)


def on_host(tensor):
    """The same memory, as a CPU tensor."""
    return torch.ops.pretend_gpu.on_host(tensor.detach())


def _answering(value=None):
    return lambda *_, **__: value


def _waiting_for(cause):
    return lambda *_: torch.ops.pretend_gpu.host_waits(cause)


class Event:
    def __init__(self, *_, **__):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1e3 * (later.time - self.time)

    wait = _answering()
    query = _answering(True)
    synchronize = _waiting_for("an event")


class Stream:
    numbers = count(1)  # 0 is the default stream
    wait_stream = wait_event = _answering()
    is_capturing = _answering(False)
    synchronize = _waiting_for("a stream")

    def __init__(self, *_, **__):
        self.number = next(self.numbers)


def install(device):
    stream = Stream()
    devices = device.pretend_device_count()
    stream.number = 0

    @contextmanager
    def on_stream(chosen):
        before = device.pretend_exchange_stream((chosen or stream).number)
        try:
            yield
        finally:
            device.pretend_exchange_stream(before)

    def set_device(which):
        index = which if isinstance(which, int) else torch.device(which).index
        assert index < devices, f"invalid device ordinal {index}"
        device.pretend_set_device(index)

    def get_rng_state(*_):
        """Dynamo asks for it whenever it compiles."""
        assert not device.pretend_is_capturing(), "the generator's state cannot be read during a capture"
        return torch.zeros(16, dtype=torch.uint8)

    constants = {
        "is_available": True,
        "device_count": devices,
        "get_device_name": H100.name,
        "get_device_capability": (H100.major, H100.minor),
        "get_device_properties": H100,
        "is_bf16_supported": True,
        "current_stream": stream,
        "default_stream": stream,
        "memory_stats": {},
        "mem_get_info": (H100.total_memory, H100.total_memory),
        **dict.fromkeys(["_exchange_device", "_maybe_exchange_device"], -1),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "_sleep", "empty_cache", "reset_peak_memory_stats", "set_rng_state"]),
    }
    vars(torch.cuda).update(
        {name: _answering(value) for name, value in constants.items()},
        Event=Event,
        Stream=Stream,
        stream=on_stream,
        get_rng_state=get_rng_state,
        current_device=lambda: device.pretend_current_device(),
        set_device=set_device,
        synchronize=_waiting_for("the device"),
        set_sync_debug_mode=lambda mode: device.pretend_forbid_waiting(mode == "error"),
        manual_seed=torch.default_generator.manual_seed,
    )
    vars(torch.accelerator).update(
        is_available=_answering(False),  # or dynamo would look for real streams
        current_accelerator=_answering(torch.device("cuda")),
        current_device_index=lambda: device.pretend_current_device(),
        current_stream=_answering(stream),
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.Tensor.record_stream = _answering()
    torch.cuda.nccl.version = _answering((2, 28, 0))

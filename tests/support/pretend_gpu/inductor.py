"""The real Inductor and the real Triton, up to machine code for an H100 that is built and never launched."""

import re
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

from manyheads.backends import cuda
from support.pretend_gpu.runtime import H100

_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str='cuda'\)", re.DOTALL)


def install():
    """Returns a list that gets, for each graph, its generated code and its kernels' assembly by name."""
    graphs = []
    target = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    triton_helpers.set_driver_to_gpu = lambda: None
    for interface in (CudaInterface, CudaInterface.Worker):
        for name in ("get_device_properties", "current_device", "is_available"):
            setattr(interface, name, staticmethod(getattr(torch.cuda, name)))
    CudaInterface.get_compute_capability = staticmethod(lambda *_: target.arch)
    torch.utils._triton.has_triton.cache_clear()
    config.compile_threads = 1
    config.force_disable_caches = True
    config.use_static_cuda_launcher = False  # it would load each kernel into the driver
    config.shape_padding = False  # it is decided by timing products

    def build(graph):
        code = graph.codegen()[0].value
        graphs.append(
            SimpleNamespace(code=code, kernels={name: _built(name, source) for name, source in _KERNEL.findall(code)})
        )
        graph.cache_key, graph.cache_path, graph.cache_linemap = str(len(graphs)), __file__, []
        return SimpleNamespace(
            call=lambda inputs: _outline(graph.orig_gm, inputs), key=graph.cache_key, __file__=__file__
        )

    GraphLowering.compile_to_module = build
    cuda.compile_for_any_shape = cuda.by_inductor
    return graphs


def _built(name, source):
    """As a compile worker does it, with the first of the block sizes that Inductor would time."""
    kernel = getattr(PyCodeCache.load(source), name)
    return kernel._precompile_config(kernel.configs[0]).kernel


def _outline(module, inputs):
    """Outputs of the right shapes, with no values."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        outputs = module(*(mode.from_tensor(x.detach()) if torch.is_tensor(x) else x for x in inputs))
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if torch.is_tensor(x) else x
        for x in outputs
    ]

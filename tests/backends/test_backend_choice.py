"""Which backend and precision a machine gets, and that nothing else asks."""

import ast
import re

import pytest
import torch
from support.harness import ROOT

from manyheads.backends.choice import choose_backend
from manyheads.backends.cpu import library

pytestmark = pytest.mark.quick


build_kernels = library.load_library.__wrapped__  # with no memory of an earlier build


def test_with_no_compiler_the_cpu_goes_without_its_kernels(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "absent")
    with caplog.at_level("INFO"):
        assert build_kernels() is None
    assert "without the fused CPU kernels" in caplog.text


@pytest.mark.parametrize(
    ("flags", "expected"), [({}, "fp32"), ({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16")]
)
def test_auto_is_bf16_where_the_cpu_has_it(monkeypatch, flags, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "any", **flags})
    assert choose_backend().precision("auto") == expected


def test_only_a_backend_asks_which_device_it_is_on():
    asks = re.compile(r"torch\.cuda|\.is_cuda|\.is_cpu|device\.type ?(==|!=|in |\])|mkldnn|['\"]cuda")
    for path in (ROOT / "manyheads").rglob("*.py"):
        assert "backends" in path.parts or not asks.search(ast.unparse(ast.parse(path.read_text()))), path

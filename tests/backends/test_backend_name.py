"""`MANYHEADS_BACKEND` takes only the names that exist."""

from support.harness import refused


def test_a_backend_that_does_not_exist_is_refused(small, monkeypatch):
    monkeypatch.setenv("MANYHEADS_BACKEND", "tpu")
    assert "MANYHEADS_BACKEND=tpu must be generic" in refused("train", small)

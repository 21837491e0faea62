import functools
import importlib
import os
import sys
from pathlib import Path

# One thread: a pool of them would not survive the forks that start commands and ranks.
os.environ["OMP_NUM_THREADS"] = "1"
GPU = os.environ.get("MANYHEADS_TEST_GPU")  # real or pretend
if GPU == "pretend":
    importlib.import_module("support.pretend_gpu").install()
if GPU != "real":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("support.gpu", "support.harness", "support.layouts", "support.parity", "support.steps")

from support.gpu import SHORT, on_the_cpu  # noqa: E402
from support.harness import ROOT, manyheads  # noqa: E402
from support.projects import write_project  # noqa: E402

sys.path.append(str(ROOT))  # for `examples`

from manyheads.backends.cpu.library import load_library  # noqa: E402
from manyheads.backends.generic import Backend  # noqa: E402
from manyheads.data.corpora.identification import identifier  # noqa: E402
from manyheads.files import cache_folder  # noqa: E402

KERNELS = cache_folder() / "kernels"  # built once, since each test has a cache of its own

Backend.timed_size = 256  # ranks time a product at every log, and tests log every step

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    """What every forked command would otherwise import and build for itself."""
    load_library()
    identifier()
    if not all(item.get_closest_marker("quick") for item in session.items):
        from manyheads.workflow.stages import TRAINING_MODULES

        for module in (
            *TRAINING_MODULES,
            "manyheads.workflow.whole_run",
            "manyheads.inference.streaming",
            "manyheads.metrics.bleu",
        ):
            importlib.import_module(module)


def pytest_addoption(parser):
    parser.addoption("--every-layout", action="store_true", help="Train each task on every layout, not on a share.")


@pytest.fixture
def built_kernels(monkeypatch):
    """For a test that starts Python afresh, and downloads nothing."""
    monkeypatch.setenv("MANYHEADS_CACHE", str(KERNELS.parent))


@pytest.fixture(autouse=True)
def _own_folders(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("slurm"):  # its jobs download nothing, and would each build the kernels
        monkeypatch.setenv("MANYHEADS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project(tmp_path):
    """A config beside its text, with nothing prepared. The test may change all of it."""
    return write_project(tmp_path)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A config whose data is prepared, and shared between tests."""
    config = write_project(tmp_path_factory.mktemp("small"))
    manyheads("prepare", config)
    return config


@pytest.fixture(scope="session")
def unbroken(small, tmp_path_factory):
    """The run folder of `small` with some overrides, trained once without a stop. Do not change it."""
    runs = {}

    def run(*overrides):
        key = (*overrides, os.environ.get("MANYHEADS_BACKEND"))
        if key not in runs:
            folder = tmp_path_factory.mktemp("unbroken")
            manyheads("train", small, f"run_dir={folder}", *overrides)
            runs[key] = folder
        return runs[key]

    return run


@pytest.fixture(scope="session")
def trained(small, tmp_path_factory):
    """A whole run that has learnt to translate a little."""
    run = tmp_path_factory.mktemp("trained")
    settings = "steps=240 micro_batch_tokens=400 batch_tokens=400 log_every=10 validate_every=40 checkpoint_every=20"
    model = (
        "model.norm=pre",
        "model.max_positions=256",
        "model.dropout=0",
        "optimizer.lr=0.03",
        "optimizer.warmup_steps=30",
        "decode.max_extra_tokens=10",
    )
    manyheads("run", small, f"run_dir={run}", *model, *(f"train.{setting}" for setting in settings.split()))
    return run


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """A small random model of a family, as transformers saves it and as a model folder. Do not change them."""

    @functools.cache
    def folders(family):
        from support.their_models import write_model

        folder = tmp_path_factory.mktemp(family)
        write_model(family, folder / "theirs")
        manyheads("import", folder / "theirs", "--output", folder / "ours")
        return folder / "theirs", folder / "ours"

    return folders


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT / Path(os.environ.get("MANYHEADS_TEST_DATA", "../shared/data"))
    if not folder.is_dir():
        pytest.skip(f"no public test data at {folder}: set MANYHEADS_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cpu_run(tmp_path_factory):
    """A config, and its run on the CPU for a GPU to follow."""
    folder = tmp_path_factory.mktemp("reference")
    on_the_cpu("train", config := write_project(folder), *SHORT, f"run_dir={folder}/run")
    return config, folder / "run"

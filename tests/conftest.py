"""What every test shares: the process's settings, and projects and runs that are made once for all workers."""

import gc
import hashlib
import importlib
import os
import re
import shutil
import sys
from pathlib import Path

gc.disable()  # until the tests are collected: imports make many objects and little garbage

# One thread: a pool of them would not survive the forks that start commands and ranks.
os.environ["OMP_NUM_THREADS"] = "1"
# Tests start more ranks than there are cores. Under this policy a thread of gloo's that wakes does not push aside the
# sender whose lock it would then spin on.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
GPU = os.environ.get("MANYHEADS_TEST_GPU")  # real or pretend
if GPU == "pretend":
    importlib.import_module("support.pretend_gpu").install()
if GPU != "real":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))

import pytest  # noqa: E402
from filelock import FileLock  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("support.gpu", "support.harness", "support.layouts", "support.parity", "support.steps")

from support.gpu import SHORT, on_the_cpu  # noqa: E402
from support.harness import ROOT, manyheads, wait_until  # noqa: E402
from support.projects import write_project  # noqa: E402
from support.slurm_cluster import SlurmCluster, why_unavailable  # noqa: E402
from support.toy_tasks import write_task  # noqa: E402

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
    """Make ready what forks would otherwise make for themselves, and keep the collector from going through it."""
    load_library()  # before each test has a cache of its own
    identifier()
    if not all(item.get_closest_marker("quick") for item in session.items):
        from support.preloading import preload_commands

        preload_commands()
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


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
def public_data():
    folder = ROOT / Path(os.environ.get("MANYHEADS_TEST_DATA", "../shared/data"))
    if not folder.is_dir():
        pytest.skip(f"no public test data at {folder}: set MANYHEADS_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Return the folder that `make(folder)` fills. The first worker to ask for a key makes it, and the others wait."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def folder_of(key, make):
        folder = root / f"shared-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
        with FileLock(folder.with_suffix(".lock")):
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                folder.with_suffix(".done").touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def small(made_once):
    """A config whose data is prepared, and shared between tests."""
    return made_once("small", lambda folder: manyheads("prepare", write_project(folder))) / "small.yaml"


@pytest.fixture(scope="session")
def prepared_task(made_once):
    """The config of a task's small project, whose data is prepared, and shared between tests."""

    def config_of(task):
        folder = made_once(("task", task), lambda folder: manyheads("prepare", write_task(folder, task)))
        return folder / "small.yaml"

    return config_of


@pytest.fixture(scope="session")
def unbroken(small, made_once):
    """The run folder of `small` with some overrides, trained once without a stop. Do not change it."""

    def run(*overrides):
        key = ("unbroken", overrides, os.environ.get("MANYHEADS_BACKEND"))
        return made_once(key, lambda folder: manyheads("train", small, f"run_dir={folder}", *overrides))

    return run


@pytest.fixture(scope="session")
def trained(small, made_once):
    """A whole run that has learnt to translate a little. Do not change it."""
    settings = "steps=240 micro_batch_tokens=400 batch_tokens=400 log_every=10 validate_every=40 checkpoint_every=20"
    overrides = (
        "model.norm=pre",
        "model.max_positions=256",
        "model.dropout=0",
        "optimizer.lr=0.03",
        "optimizer.warmup_steps=30",
        "decode.max_extra_tokens=10",
        *(f"train.{setting}" for setting in settings.split()),
    )
    return made_once("trained", lambda folder: manyheads("run", small, f"run_dir={folder}", *overrides))


@pytest.fixture(scope="session")
def imported(made_once):
    """A small random model of a family, as transformers saves it and as a model folder. Do not change them."""

    def folders(family):
        def make(folder):
            from support.their_models import write_model

            write_model(family, folder / "theirs")
            manyheads("import", folder / "theirs", "--output", folder / "ours")

        folder = made_once(("imported", family), make)
        return folder / "theirs", folder / "ours"

    return folders


@pytest.fixture(scope="session")
def language_model(made_once):
    """A small random language model of a family, as transformers saves it and as a model folder. Do not change them."""

    def folders(family, **options):
        def make(folder):
            from support.language_models import write_language_model

            write_language_model(family, folder / "theirs", **options)
            manyheads("import", folder / "theirs", "--output", folder / "ours")

        folder = made_once(("language model", family, options), make)
        return folder / "theirs", folder / "ours"

    return folders


@pytest.fixture(scope="session")
def cpu_run(made_once):
    """A config, and its run on the CPU for a GPU to follow."""

    def make(folder):
        on_the_cpu("train", write_project(folder), *SHORT, f"run_dir={folder}/run")

    folder = made_once("cpu_run", make)
    return folder / "small.yaml", folder / "run"


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("MANYHEADS_REQUIRE_SLURM") else pytest.skip)(reason)
    cluster = SlurmCluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def slurm(_cluster):
    cluster = _cluster
    yield cluster
    cluster.run("scancel", "--user=root", "--signal=KILL")
    wait_until(lambda: not cluster.queue())


@pytest.fixture
def submitted(tmp_path):
    """The folder for a run on `slurm`."""
    yield tmp_path / "run"
    for log in tmp_path.rglob("*.out"):  # pytest shows these if the test has failed
        print(f"==> {log}\n" + re.sub(r"(?m)^(step .*\n)+", r"\1", log.read_text())[-12000:])

"""`make gpu`: the GPU tests, then big against transformers, in ten minutes on one GPU, with a report for a bug.

python benchmarks/gpu_report.py [REPORT]
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).parents[1]
PACKAGES = "import importlib.metadata as m; print(*sorted(f'{d.name}=={d.version}' for d in m.distributions()))"
# Each part's command, and its seconds. What one leaves unused, the next may have.
PARTS = {
    "Machine": ([sys.executable, "-m", "torch.utils.collect_env"], 25),
    "Packages": ([sys.executable, "-c", PACKAGES], 5),
    "Tests": (
        [
            sys.executable,
            "-m",
            "pytest",
            "-v",
            "--tb=short",
            "-n",
            "auto",
            "--maxprocesses=6",
            "tests/integration/test_gpu.py",
        ],
        330,
    ),
    "Speed": ([sys.executable, "benchmarks/speed.py", "--rounds=1", "gpu-big"], 235),
}


def run(command: list[str], deadline: float, report: TextIO) -> str:
    variables = os.environ | {
        "MANYHEADS_TEST_GPU": "real",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    process = subprocess.Popen(command, stdout=report, stderr=report, cwd=ROOT, env=variables, start_new_session=True)
    try:
        return "failed" if process.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        with suppress(ProcessLookupError):  # with its ranks, which would keep the GPU
            os.killpg(process.pid, signal.SIGKILL)


def main(path: Path) -> None:
    deadline, outcomes = time.monotonic(), []
    with path.open("w", buffering=1) as report:
        for name, (command, seconds) in PARTS.items():
            print(f"\n== {name}", file=report)
            start, deadline = time.monotonic(), deadline + seconds
            outcomes.append(run(command, deadline, report))
            for file in (sys.stdout, report):
                print(f"{name}: {outcomes[-1]}, after {time.monotonic() - start:.0f} s", file=file, flush=True)
    print(f"The report is {path}. It names this machine's hardware, software and folders.")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("`make gpu` needs a GPU that torch can use. With none, `make test-cuda` tests on a pretend one.")
    main(Path(sys.argv[1] if sys.argv[1:] else "gpu-report.txt"))

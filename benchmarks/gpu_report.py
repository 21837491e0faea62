"""`make gpu`: the GPU tests, big against transformers and the planner's rates, in ten minutes on one GPU.

python benchmarks/gpu_report.py [REPORT]

It writes a report for a bug, and beside it gpu-rates.json for `manyheads plan --rates`.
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
            "tests/backends/cuda/test_gpu.py",
        ],
        300,
    ),
    "Speed": ([sys.executable, "benchmarks/speed.py", "--rounds=1", "gpu-big", "gpu-base"], 195),
}
RATES_SECONDS = 70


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
    rates = path.absolute().with_name("gpu-rates.json")
    parts = PARTS | {"Rates": ([sys.executable, "benchmarks/gpu_rates.py", str(rates)], RATES_SECONDS)}
    deadline = time.monotonic()
    outcomes = []
    with path.open("w", buffering=1) as report:
        for name, (command, seconds) in parts.items():
            print(f"\n== {name}", file=report)
            start = time.monotonic()
            deadline = deadline + seconds
            outcomes.append(run(command, deadline, report))
            for file in (sys.stdout, report):
                print(f"{name}: {outcomes[-1]}, after {time.monotonic() - start:.0f} s", file=file, flush=True)
    print(f"The report is {path}. It names this machine's hardware, software and folders.")
    if outcomes[-1] == "passed":
        print(f"To plan with this GPU's rates: manyheads plan CONFIG --gpus N --rates {rates}")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("`make gpu` needs a GPU that torch can use. With none, `make test-cuda` tests on a pretend one.")
    main(Path(sys.argv[1] if sys.argv[1:] else "gpu-report.txt"))

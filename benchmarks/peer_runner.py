"""Runs a script of `peers/`. A peer that the tests do not use gets an environment that is laid over ours."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

from manyheads.backends.choice import core_count
from manyheads.files import cache_folder

# Eole's full list would bring gigabytes that training does not use.
PACKAGES = {
    "eflomal": [["eflomal==2.0.0", "fugashi", "unidic-lite"]],
    "trl": [["--no-deps", "trl==1.21.0"], ["datasets", "pandas"]],
    "eole": [
        ["--no-deps", "eole==0.6.4"],
        ["configargparse", "pyonmttok", "rapidfuzz", "six", "pandas", "torch-optimi", "uvicorn", "fastapi", "datasets"],
    ],
}


def python_of(peer: str) -> Path:
    if peer not in PACKAGES:
        return Path(sys.executable)
    folder = cache_folder() / "peers" / peer
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        venv.create(folder, clear=True)
        next(folder.glob("lib/*/site-packages")).joinpath("ours.pth").write_text("\n".join(site.getsitepackages()))
        for packages in PACKAGES[peer]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "ready").touch()
    return python


def run_peer(peer: str, script: str, job: dict, *arguments: object, processes: int = 1) -> dict[str, float]:
    command = [python_of(peer), Path(__file__).parent / "peers" / script, json.dumps(job), *map(str, arguments)]
    shared = {"WORLD_SIZE": processes, "OMP_NUM_THREADS": core_count() // processes, "GLOO_SOCKET_IFNAME": "lo"}
    if peer == "manyheads":  # it starts its own ranks
        shared = {}
    started = [
        subprocess.Popen(
            command,
            env=os.environ | {name: str(value) for name, value in (shared | {"RANK": rank}).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(processes)
    ]
    outputs = [process.communicate()[0] for process in started]
    if any(process.returncode for process in started):
        sys.exit("\n".join(outputs))
    return json.loads(next(line for line in outputs[0].splitlines() if line.startswith('{"speed"')))

"""One rank with a thread for each core, alone and beside one busy process.

python benchmarks/busy.py [ROUNDS]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SETTINGS = "parallel.data=1 train.steps=15 train.log_every=5 train.validate_every=0 train.checkpoint_every=0"


def tokens_a_second(folder: Path) -> float:
    """Train `multi30k` by the real command, and return its speed after the first steps."""
    run = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "manyheads", "train", "multi30k", f"run_dir={run}", f"data.dir={folder / 'data'}"]
    subprocess.run([*command, *SETTINGS.split()], check=True, capture_output=True)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return statistics.harmonic_mean([row["speed/tokens_per_second"] for row in rows][1:])


def beside_a_busy_process(folder: Path) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return tokens_a_second(folder)
        finally:
            busy.kill()


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [(tokens_a_second(Path(scratch)), beside_a_busy_process(Path(scratch))) for _ in range(rounds)]
    quiet, beside = map(statistics.median, zip(*pairs, strict=True))
    share = statistics.median(crowded / alone for alone, crowded in pairs)
    print(f"{quiet:,.0f} tokens a second alone, and {beside:,.0f} beside a busy process: {share:.2f} of the speed")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)

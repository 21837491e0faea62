"""The server's speed with 16 clients that send single sentences, against that of translating the same file.

python benchmarks/serving.py MODEL SOURCES [SENTENCES] [ROUNDS]

Neither time includes loading the model. The clients share the server's cores, and use LibreTranslate's own library.
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from libretranslatepy import LibreTranslateAPI

import manyheads
from manyheads.data.corpora.text import read_lines
from manyheads.ranks.machine import let_waiting_threads_sleep, reuse_freed_memory

CLIENTS = 16


def main(model: str, path: Path, count: int, rounds: int) -> None:
    let_waiting_threads_sleep()  # these two are what the command `translate` does, and the server too
    reuse_freed_memory()
    lines = list(islice(read_lines(path), count))
    command = [sys.executable, "-m", "manyheads"]
    written = subprocess.run([*command, "translate", model], input="\n".join(lines), capture_output=True, text=True)
    translator = manyheads.load(model)
    translator.translate(lines[:CLIENTS])
    with subprocess.Popen([*command, "serve", model, "--port=0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            client = LibreTranslateAPI(server.stderr.readline().split()[-1])

            def ask(line: str) -> str:
                return client.translate(line, *translator.languages())

            ask(lines[0])
            for _ in range(rounds):
                start = time.perf_counter()
                translator.translate(lines)
                middle = time.perf_counter()
                with ThreadPoolExecutor(CLIENTS) as clients:
                    answers = list(clients.map(ask, lines))
                of_file, of_server = len(lines) / (middle - start), len(lines) / (time.perf_counter() - middle)
                equal = sum(map(str.__eq__, answers, written.stdout.splitlines()))
                print(
                    f"file {of_file:.1f} and server {of_server:.1f} sentences/s, a ratio of {of_server / of_file:.2f}; "
                    f"{equal} of {len(lines)} answers equal translate's"
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    defaults = [500, 3]
    numbers = [*map(int, sys.argv[3:]), *defaults[len(sys.argv) - 3 :]]
    main(sys.argv[1], Path(sys.argv[2]), *numbers)

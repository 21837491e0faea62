"""COMET, by its own command. It needs older versions of numpy and transformers than ours, so it cannot be imported."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from shutil import which
from statistics import fmean
from typing import Any

from manyheads.config.score import ScoreConfig
from manyheads.config.section import Section
from manyheads.data.corpora.text import single_spaced
from manyheads.errors import Failure, UserError
from manyheads.metrics.base import Lines, Metric

# One of its libraries imports pkg_resources, which setuptools no longer has.
_INSTALL = "pipx install --python python3.11 unbabel-comet && pipx inject --force unbabel-comet 'setuptools<81'"


class Comet(Metric):
    """COMET's learned rating of translations, times 100. It needs their sources."""

    scores = ("comet",)

    class Settings(Section):
        """Which COMET model to use, and how to run it."""

        model: str = "Unbabel/wmt22-comet-da"  # on the hub, or a checkpoint's path
        command: str = "comet-score"
        gpus: int = 0

    def __init__(self, lang: str, config: ScoreConfig, settings: Any = None) -> None:
        super().__init__(lang, config, settings)
        if not which(settings.command):
            raise UserError(f"COMET needs {settings.command}, in an environment of its own: {_INSTALL}")
        self._known: dict[tuple[str, str, str], float] = {}  # since `compare` asks again for parts of a set

    def fetch(self) -> None:
        """Score one sentence on the CPU. That downloads the model and its encoder's files into the hub's cache."""
        line = ["A test."]
        try:
            self._scores(line, line, line, gpus=0)
        except Failure as failure:
            raise UserError(f"{failure}. To install it: {_INSTALL}") from None

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        if self.sources is None:
            raise UserError("COMET needs the sources: give them as --source")
        rows = list(zip(self.sources, answers, references[0], strict=True))
        new = [row for row in dict.fromkeys(rows) if row not in self._known]
        if new:
            sources, translations, first_references = zip(*new, strict=True)
            scores = self._scores(sources, translations, first_references, self.settings.gpus)
            self._known |= dict(zip(new, scores, strict=True))
        mean = fmean(self._known[row] for row in rows)
        return {"comet": 100 * mean, "signature": f"model:{self.settings.model}|nrefs:1"}

    def by_sentence(self, answers: Lines, references: Lines) -> Sequence[float]:
        """Return each answer's rating, from one run of COMET's command."""
        return [100 * score for score in self._scores(self.sources or (), answers, references, self.settings.gpus)]

    def _scores(self, sources: Lines, translations: Lines, references: Lines, gpus: int) -> list[float]:
        """Run COMET's command on these lines, and return each translation's score."""
        with tempfile.TemporaryDirectory() as scratch:
            command = [self.settings.command, f"--model={self.settings.model}"]
            output = Path(scratch, "scores.json")
            for name, lines in {"sources": sources, "translations": translations, "references": references}.items():
                Path(scratch, name).write_text("".join(f"{single_spaced(line)}\n" for line in lines), encoding="utf-8")
                command += [f"--{name}", f"{scratch}/{name}"]
            command += [f"--gpus={gpus}", f"--to_json={output}", "--quiet"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode or not output.exists():
                last_line = done.stderr.strip().rpartition("\n")[2]
                raise Failure(f"{self.settings.command} failed: {last_line}")
            (rows,) = json.loads(output.read_bytes()).values()
        return [row["COMET"] for row in rows]

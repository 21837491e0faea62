"""Translation, scored by sacreBLEU."""

from collections.abc import Sequence

from manyheads.config.schema import Config, DecodeConfig
from manyheads.data.manifest import HeldOut
from manyheads.evaluation.tasks.base import Prediction, Solver, Verdict
from manyheads.metrics.bleu import score


class Translating(Solver):
    def answer(self, lines: Sequence[str], decode: DecodeConfig, first_line: int = 1) -> list[Prediction]:
        return [Prediction(*best) for (best,) in self.ensemble.translate(lines, decode, 1, first_line)]

    def judge(self, held_out: HeldOut, config: Config) -> Verdict:
        lines = [best.text for best in self.answer(held_out.sources, config.decode)]
        return Verdict(lines, score(lines, held_out.references, held_out.target_lang, config.score))

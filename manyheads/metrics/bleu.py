"""BLEU, chrF and TER, from sacreBLEU."""

import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF, TER

from manyheads.config.schema import ScoreConfig
from manyheads.data.corpora.languages import language_code
from manyheads.errors import UserError
from manyheads.metrics.base import Lines, Metric

RESAMPLES = 1000
_WRITTEN_AS_CHINESE = ("yue", "wuu", "nan", "hak", "gan", "lzh")


def bare_code(lang: str) -> str:
    """sacreBLEU picks its tokeniser by the bare code, and takes `zh-CN` or `zho` for a language with spaces."""
    if re.fullmatch(r"[a-z]{2}-(zh|ja|ko|en)|(zh|ja|ko)-(de|fr|es|ru|cs|it|pt)", lang):  # a pair, as sacreBLEU takes
        lang = lang[3:]
    code = language_code(lang.partition(".")[0]) if lang else ""
    return "zh" if code in _WRITTEN_AS_CHINESE else {"jp": "ja", "cn": "zh"}.get(code, code)


class _FromSacreBleu(Metric):
    def __init__(self, lang: str, config: ScoreConfig, settings: Any = None) -> None:
        super().__init__(lang, config, settings)
        self.metric = self._new(bare_code(lang))

    def _new(self, code: str) -> Any:
        raise NotImplementedError

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        result = self.metric.corpus_score(answers, references, RESAMPLES if self.config.confidence else 1)
        found = {self.scores[0]: result.score, "signature": str(self.metric.get_signature())}
        # sacreBLEU offers the interval rounded, in text, and in no other way.
        return found | ({f"{self.scores[0]}_confidence": float(result._ci)} if self.config.confidence else {})


class Bleu(_FromSacreBleu):
    scores = ("bleu",)

    def _new(self, code: str) -> BLEU:
        try:
            return BLEU(trg_lang=code, force=True)
        except RuntimeError:
            raise UserError(f"BLEU for {self.lang} needs a word segmenter: pip install 'sacrebleu[{code}]'") from None


class Chrf(_FromSacreBleu):
    scores = ("chrf",)

    def _new(self, code: str) -> CHRF:
        return CHRF()


class Ter(_FromSacreBleu):
    scores = lower_is_better = ("ter",)

    def _new(self, code: str) -> TER:
        return TER(normalized=code in ("zh", "ja"), asian_support=code in ("zh", "ja"))

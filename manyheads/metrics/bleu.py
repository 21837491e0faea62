"""BLEU, chrF and TER, from sacreBLEU."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF, TER

from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.languages import language_code
from manyheads.data.corpora.tokenised import is_unspaced
from manyheads.errors import UserError
from manyheads.metrics.base import Lines, Metric
from manyheads.metrics.sentence_chrf import sentence_chrf

RESAMPLES = 1000
_WRITTEN_AS_CHINESE = ("yue", "wuu", "nan", "hak", "gan", "lzh")
_WITHOUT_SPACES = ("th", "lo", "km", "my", "bo", "dz", "shn", "mnw")  # and without a segmenter in sacreBLEU


def bare_code(lang: str) -> str:
    """Return the short code by which sacreBLEU knows a language, or the target of a pair such as `en-zh`.

    sacreBLEU picks its tokeniser by the bare code, and takes `zh-CN` or `zho` for a language with spaces.
    """
    if re.fullmatch(r"[a-z]{2}-(zh|ja|ko|en)|(zh|ja|ko)-(de|fr|es|ru|cs|it|pt)", lang):  # a pair, as sacreBLEU takes
        lang = lang[3:]
    code = language_code(lang.partition(".")[0]) if lang else ""
    return "zh" if code in _WRITTEN_AS_CHINESE else {"jp": "ja", "cn": "zh"}.get(code, code)


def without_gaps(references: Sequence[Lines]) -> list[Any]:
    """Return the references with None for each blank one, as sacreBLEU takes those that some sentences lack.

    A blank would be the nearest in length to any short translation, and so turn off the brevity penalty. A sentence
    that has only blanks keeps them.
    """
    rows = [
        [text if text.strip() else None for text in row] if any(map(str.strip, row)) else row
        for row in zip(*references, strict=True)
    ]
    return list(zip(*rows, strict=True))


class FromSacreBleu(Metric):
    """The base class of the metrics that sacreBLEU computes."""

    def __init__(self, lang: str, config: ScoreConfig, settings: Any = None) -> None:
        super().__init__(lang, config, settings)
        self.metric = self._new(bare_code(lang))
        self._has_seen_references = False

    def _new(self, code: str) -> Any:
        """Return sacreBLEU's metric for the language with this bare code."""
        raise NotImplementedError

    def check_references(self, references: Sequence[Lines]) -> None:
        self._has_seen_references = True

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        if not self._has_seen_references:  # a few sentences of a set must be scored as the whole is
            self.check_references(references)
        resamples = RESAMPLES if self.config.confidence else 1
        result = self.metric.corpus_score(answers, without_gaps(references), resamples)
        name = self.scores[0]
        scores = {name: result.score, "signature": str(self.metric.get_signature())}
        if self.config.confidence:
            # sacreBLEU offers the interval rounded, in text, and in no other way.
            scores[f"{name}_confidence"] = float(result._ci)
        return scores


class Bleu(FromSacreBleu):
    """sacreBLEU's BLEU, with a tokeniser that suits the language."""

    scores = ("bleu",)

    def _new(self, code: str) -> BLEU:
        name = self.config.tokenize or ("char" if code in _WITHOUT_SPACES else None)
        try:
            return BLEU(trg_lang="" if name else code, tokenize=name, force=True)
        except RuntimeError:
            extra = (name or code).partition("-")[0]
            raise UserError(f"BLEU for {self.lang} needs a word segmenter: pip install 'sacrebleu[{extra}]'") from None
        except (OSError, SystemExit) as error:  # sacreBLEU exits if the server's certificate is not trusted
            raise UserError(f"sacreBLEU cannot download its tokeniser {name}: {error}") from None

    def check_references(self, references: Sequence[Lines]) -> None:
        """Go by characters if the references have no spaces, whatever their language was said to be."""
        super().check_references(references)
        if not self.config.tokenize and self.metric.tokenizer_signature == "13a" and is_unspaced(references[0]):
            self.metric = BLEU(tokenize="char", force=True)

    def by_sentence(self, answers: Lines, references: Lines) -> Sequence[float]:
        """Return each answer's smoothed BLEU, over the orders of n-gram that it is long enough to have."""
        metric = copy.copy(self.metric)
        metric.effective_order = True
        return [metric.sentence_score(answer, [right]).score for answer, right in zip(answers, references, strict=True)]


class Chrf(FromSacreBleu):
    """sacreBLEU's chrF, the F-score of character n-grams."""

    scores = ("chrf",)

    def _new(self, code: str) -> CHRF:
        return CHRF()

    def by_sentence(self, answers: Lines, references: Lines) -> Sequence[float]:
        return sentence_chrf(answers, references).tolist()


class Ter(FromSacreBleu):
    """sacreBLEU's TER, the edits that turn a translation into its reference, in per cent of the reference's words."""

    scores = ("ter",)
    lower_is_better = scores

    def _new(self, code: str) -> TER:
        return TER(normalized=code in ("zh", "ja"), asian_support=code in ("zh", "ja"))

    def check_references(self, references: Sequence[Lines]) -> None:
        """Refuse references without spaces between words, unless the language is Chinese or Japanese."""
        super().check_references(references)
        if not self.metric.asian_support and is_unspaced(references[0]):
            raise UserError(
                "TER would take whole phrases for words, since the references have no spaces between them. "
                "It knows Chinese and Japanese: is the language right? For another, leave TER out and use chrF"
            )

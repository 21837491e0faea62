"""What another library makes of an export, held against what we make of the model."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.decode import DecodeConfig
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import EOS, Tokenizer, with_prefix
from manyheads.errors import Failure
from manyheads.interop.families.base import head_of
from manyheads.interop.weights import hf_order
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import load_trained
from manyheads.wording import plural

# The most that the tokens' log-probabilities may differ, as a share of their norm.
TOLERANCES = {"fp32": 2e-4, "fp16": 5e-3, "int8": 8e-2}
_SENTENCES = ["The dog sees a small cat.", "Two people (from Köln) paid 12,50 € for it!"]
_SPACED = "Two  people\u00a0(from Köln)\tpaid."
_GREEDY_TOKENS = 24


class Example(NamedTuple):
    """In the other library's ids. A stack that the model lacks has no input."""

    source: list[int]
    target: list[int]  # the decoder's input
    labels: list[int]  # one for each of the last stack's tokens, or one for them all


class Exported(Protocol):
    """A model in the other library."""

    caveat: str

    def ids(self, text: str, is_target: bool) -> list[int]:
        """Without the tokens around them."""

    def log_probabilities(self, example: Example) -> list[float]: ...

    def greedy(self, source: list[int], opening: list[int], most_tokens: int) -> list[int]: ...


class Check:
    """It keeps our results and lets our model go, so that only one of the two is in memory at a time.

    They are on plain sentences, and on random pieces of the model's own vocabulary, whatever its languages.
    """

    def __init__(self, folder: ModelFolder) -> None:
        card = self._card = folder.card
        some = folder.tokenizer().some_languages
        languages = (card.source_lang or some[0], card.target_lang or some[1])
        model = replace(load_trained([folder], Grid(), "fp32", languages=languages).ensemble, is_quiet=True)
        self._tokenizer, self._order = model.tokenizer, np.array(hf_order(model.tokenizer))
        self._texts = self._some_texts()
        examples, decode = self._examples(), DecodeConfig(beam=1, max_extra_tokens=_GREEDY_TOKENS)
        self._expected = model.label_log_probabilities(examples, decode)
        batches = (model.models[0].batch(MicroBatch(examples.between(n, n + 1))) for n in range(len(examples)))
        outputs = np.arange(len(card.labels)) if card.labels else self._order
        self._given = [
            Example(*(order[ids.numpy()].tolist() for order, ids in sides))
            for batch in batches
            for sides in [((self._order, batch.source.ids), (outputs, batch.target.ids), (outputs, batch.labels))]
        ]
        translates = card.task.cls.command == "translate"
        self._translations = [best.text for (best,) in model.translate(self._texts, decode)] if translates else []

    def _some_texts(self) -> list[str]:
        tokenizer, rng, ordinary = self._tokenizer, np.random.default_rng(0), self._tokenizer.ordinary_ids
        texts = [*_SENTENCES, *(tokenizer.decode(rng.choice(ordinary, length).tolist()) for length in (1, 5, 15, 40))]
        for token in _added_tokens(tokenizer):  # `tokenizer` tries those
            texts = [text.replace(token, " ") for text in texts]
        texts = [with_prefix(self._card.prefix, text) for text in texts]
        lengths = zip(map(len, tokenizer.encode(texts)), map(len, tokenizer.encode_targets(texts)), strict=True)
        return [
            text
            for text, both in zip(texts, lengths, strict=True)
            if 0 < max(both) < self._card.model.max_positions - 2
        ]

    def _examples(self) -> Examples:
        tokenizer, labels, head = self._tokenizer, self._card.labels, head_of(self._card.task)
        texts, frame, rng = tokenizer.encode(self._texts), tokenizer.frame("source"), np.random.default_rng(0)
        if head == "CausalLM":
            return Examples.from_targets(Sentences.from_ids(texts))
        if head == "Seq2SeqLM" and not labels:
            return Examples.from_pairs(list(zip(self._texts, self._texts[::-1], strict=True)), tokenizer)
        if head == "Seq2SeqLM":
            return Examples.from_ids(texts, [rng.integers(EOS + 1, len(labels), len(ids)).tolist() for ids in texts])

        def spans(length: int) -> list[tuple[int, int, int]]:
            bounds = [(0, length)] if head == "SequenceClassification" else [(n, n + 1) for n in range(length)]
            return [(int(rng.integers(len(labels) or len(tokenizer))), *each) for each in bounds]

        return Examples.from_labelled(((ids, spans(len(ids) + frame.size)) for ids in texts), frame)

    def verdict(self, theirs: Exported, precision: str) -> str:
        caveat = self._check_tokenizer(theirs)
        found = np.concatenate([theirs.log_probabilities(example) for example in self._given])
        difference = np.linalg.norm(found - self._expected) / np.linalg.norm(self._expected)
        if not difference <= TOLERANCES[precision]:
            raise Failure(
                f"the exported model's log-probabilities differ from ours by {difference:.1e}, and {precision} allows "
                f"{TOLERANCES[precision]:.0e}, so nothing was exported"
            )
        verdict = f"On {len(found)} outputs its log-probabilities are within {difference:.1e} of ours"
        if precision != "fp32" or not self._translations:
            return f"{verdict}.{caveat}"
        self._check_translations(theirs)
        return f"{verdict}, and its {len(self._texts)} greedy translations are ours.{caveat}"

    def _check_tokenizer(self, theirs: Exported) -> str:
        """Returns a caveat if added tokens are cut differently, since most text has none."""
        ours, card = self._tokenizer, self._card

        def differs(text: str, is_target: bool = False) -> bool:
            (ids,) = (ours.encode_targets if is_target else ours.encode)([text])
            return theirs.ids(text, is_target) != self._order[ids].tolist()

        for tag in dict.fromkeys([*card.tags, *ours.tags]):
            if any(differs(with_prefix(prefix, f"{tag} {_SENTENCES[0]}")) for prefix in {None, card.prefix}):
                raise Failure(
                    f"the exported tokenizer does not read the tag {tag} as ours does, so nothing was exported"
                )
        for text in [*self._texts, _SPACED]:
            if differs(text) or (self._translations and differs(text, is_target=True)):
                raise Failure(f"the exported tokenizer cuts {text!r} differently from ours, so nothing was exported")
        if not (tokens := [token for token in _added_tokens(ours) if differs(f"a {token} b{token}c")]):
            return ""
        return (
            f"\nIts tokenizer treats the spaces around {plural(len(tokens), 'added token')}, such as {tokens[0]}, "
            "differently from ours. Cut a text at each, and encode the parts between them one by one."
        )

    def _check_translations(self, theirs: Exported) -> None:
        tokenizer, ours = self._tokenizer, np.argsort(self._order)
        source, target = tokenizer.frame("source"), tokenizer.frame("target")
        for text, example, translation in zip(self._texts, self._given, self._translations, strict=True):
            most = min(len(example.source) - source.size + _GREEDY_TOKENS, self._card.model.max_positions - target.size)
            written = theirs.greedy(example.source, example.target[: 1 + len(target.before)], most)
            if tokenizer.decode(ours[written].tolist()) != translation:
                raise Failure(f"the exported model translates {text!r} differently from ours, so nothing was exported")


def _added_tokens(tokenizer: Tokenizer) -> list[str]:
    return [token for token in tokenizer.added_tokens if token not in tokenizer.tags]

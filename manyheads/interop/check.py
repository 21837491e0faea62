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
    """One example to give to an exported model.

    It is in the other library's ids. A stack that the model lacks has no input.
    """

    source: list[int]
    target: list[int]  # the decoder's input
    labels: list[int]  # one for each of the last stack's tokens, or one for them all


class Exported(Protocol):
    """An exported model as the other library has loaded it. All ids are that library's."""

    caveat: str

    def ids(self, text: str, is_target: bool) -> list[int]:
        """Return the ids of a source or a target text, without the special tokens around them."""

    def log_probabilities(self, example: Example) -> list[float]:
        """Return the log-probability of each of the example's labels."""

    def greedy(self, source: list[int], opening: list[int], most_tokens: int) -> list[int]:
        """Return the ids of a greedy translation, which writes up to `most_tokens` after the decoder's `opening`."""


class Check:
    """A model's results on some test inputs, to be compared with those of its export.

    It keeps the results and lets the model go, so that only one of the two is in memory at a time. The inputs are plain
    sentences, and random pieces of the model's own vocabulary, whatever its languages.
    """

    def __init__(self, folder: ModelFolder) -> None:
        card = folder.card
        self._card = card
        some = folder.tokenizer().some_languages
        some = ("en", "de") if card.prompt and not any(some) else some
        languages = (card.source_lang or some[0], card.target_lang or some[1])
        model = replace(load_trained([folder], Grid(), "fp32", languages=languages).ensemble, is_quiet=True)
        self._tokenizer = model.tokenizer
        self._order = np.array(hf_order(model.tokenizer))
        self._texts = self._some_texts()
        examples = self._examples()
        decode = DecodeConfig(beam=1, max_extra_tokens=_GREEDY_TOKENS)
        self._expected = model.label_log_probabilities(examples, decode)
        batches = (model.models[0].batch(MicroBatch(examples.between(n, n + 1))) for n in range(len(examples)))
        outputs = np.arange(len(card.labels)) if card.labels else self._order
        self._hf_examples = [
            Example(
                source=self._order[batch.source.ids.numpy()].tolist(),
                target=outputs[batch.target.ids.numpy()].tolist(),
                labels=outputs[batch.labels.numpy()].tolist(),
            )
            for batch in batches
        ]
        translates = card.task.cls.command == "translate"
        self._translations = [best.text for (best,) in model.translate(self._texts, decode)] if translates else []

    def _some_texts(self) -> list[str]:
        """Return the texts to test with: two sentences and some random pieces, less any that the model cannot hold."""
        tokenizer = self._tokenizer
        rng = np.random.default_rng(0)
        ordinary = self._tokenizer.ordinary_ids
        texts = [*_SENTENCES, *(tokenizer.decode(rng.choice(ordinary, length).tolist()) for length in (1, 5, 15, 40))]
        for token in _added_tokens(tokenizer):  # `_check_tokenizer` tries those
            texts = [text.replace(token, " ") for text in texts]
        texts = [with_prefix(self._card.prefix, text) for text in texts]
        texts = [text for text in texts if text.strip()]
        most = self._card.model.positions_a_side - max(tokenizer.frame("source").size, 2)
        lengths = zip(map(len, tokenizer.encode(texts)), map(len, tokenizer.encode_targets(texts)), strict=True)
        return [text for text, both in zip(texts, lengths, strict=True) if 0 < max(both) < most]

    def _examples(self) -> Examples:
        """Return the test texts as examples for the model's kind of head, with made-up targets or labels."""
        tokenizer = self._tokenizer
        labels = self._card.labels
        head = head_of(self._card.task, self._card.model)
        texts = tokenizer.unprompted.encode(self._texts)
        frame = tokenizer.frame("source")
        rng = np.random.default_rng(0)
        if head == "CausalLM":
            return Examples.from_targets(Sentences.from_ids(texts))
        if head == "Seq2SeqLM" and not labels:
            return Examples.from_pairs(list(zip(self._texts, self._texts[::-1], strict=True)), tokenizer)
        if head == "Seq2SeqLM":
            return Examples.from_ids(texts, [rng.integers(EOS + 1, len(labels), len(ids)).tolist() for ids in texts])

        def spans(length: int) -> list[tuple[int, int, int]]:
            bounds = [(0, length)] if head == "SequenceClassification" else [(n, n + 1) for n in range(length)]
            return [(int(rng.integers(len(labels) or len(tokenizer))), start, stop) for start, stop in bounds]

        return Examples.from_labelled(((ids, spans(len(ids) + frame.size)) for ids in texts), frame)

    def verdict(self, exported: Exported, precision: str) -> str:
        """Return a message that says how closely the export agrees with the model. Raise a `Failure` if it does not."""
        caveat = self._check_tokenizer(exported)
        actual = np.concatenate([exported.log_probabilities(example) for example in self._hf_examples])
        difference = np.linalg.norm(actual - self._expected) / np.linalg.norm(self._expected)
        if not difference <= TOLERANCES[precision]:
            raise Failure(
                f"the exported model's log-probabilities differ from ours by {difference:.1e}, and {precision} allows "
                f"{TOLERANCES[precision]:.0e}, so nothing was exported"
            )
        verdict = f"On {len(actual)} outputs its log-probabilities are within {difference:.1e} of ours"
        if precision != "fp32" or not self._translations:
            return f"{verdict}.{caveat}"
        self._check_translations(exported)
        return f"{verdict}, and its {len(self._texts)} greedy translations are ours.{caveat}"

    def _check_tokenizer(self, exported: Exported) -> str:
        """Raise a `Failure` if the exported tokenizer cuts text differently. Return a caveat, or an empty string.

        Added tokens that are cut differently get only the caveat, since most text has none.
        """
        tokenizer = self._tokenizer.unprompted
        card = self._card

        def differs(text: str, is_target: bool = False) -> bool:
            (ids,) = tokenizer.encode_targets([text]) if is_target else tokenizer.encode([text])
            return exported.ids(text, is_target) != self._order[ids].tolist()

        for tag in dict.fromkeys([*card.tags, *tokenizer.tags]):
            if any(differs(with_prefix(prefix, f"{tag} {_SENTENCES[0]}")) for prefix in {None, card.prefix}):
                raise Failure(
                    f"the exported tokenizer does not read the tag {tag} as ours does, so nothing was exported"
                )
        for text in [*self._texts, _SPACED]:
            if differs(text) or (self._translations and differs(text, is_target=True)):
                raise Failure(f"the exported tokenizer cuts {text!r} differently from ours, so nothing was exported")
        tokens = [token for token in _added_tokens(tokenizer) if differs(f"a {token} b{token}c")]
        if not tokens:
            return ""
        return (
            f"\nIts tokenizer treats the spaces around {plural(len(tokens), 'added token')}, such as {tokens[0]}, "
            "differently from ours. Cut a text at each, and encode the parts between them one by one."
        )

    def _check_translations(self, exported: Exported) -> None:
        """Raise a `Failure` unless the export's greedy translation of each test text is the model's."""
        tokenizer = self._tokenizer
        ids_from_hf = np.argsort(self._order)
        source = tokenizer.frame("source")
        target = tokenizer.frame("target")
        model = self._card.model
        for text, example, translation in zip(self._texts, self._hf_examples, self._translations, strict=True):
            (ids,) = tokenizer.encode([text])
            most = min(len(ids) + _GREEDY_TOKENS, model.positions_a_side - target.size)
            opening = [] if model.is_prompted else example.target[: 1 + len(target.before)]
            written = exported.greedy(self._order[[*source.before, *ids, *source.end]].tolist(), opening, most)
            if tokenizer.decode(ids_from_hf[written].tolist()) != translation:
                raise Failure(f"the exported model translates {text!r} differently from ours, so nothing was exported")


def _added_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the tokenizer's added tokens, other than its tags."""
    return [token for token in tokenizer.added_tokens if token not in tokenizer.tags]

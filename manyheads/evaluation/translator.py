"""Text in, text out: N lines for N lines, in order."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.parsing import validate
from manyheads.config.schema import DecodeConfig
from manyheads.data.examples import Sentences
from manyheads.data.tokenizer import Tokenizer
from manyheads.errors import UserError
from manyheads.evaluation.beam import Hypothesis, beam_search
from manyheads.evaluation.loading import load_for_inference
from manyheads.model.inference import Decoding, Inference
from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)


class Translation(NamedTuple):
    text: str
    score: float  # log-probability over the length penalty


class Translator:
    """Translates with a model folder, a checkpoint or a run folder, in this process.

    `device` is CUDA by default if there is one. `settings` are `beam`, `length_penalty`, `max_extra_tokens` and
    `batch_size`, by default the model's own; they can also be given for one call.
    """

    def __init__(
        self, model: str | Path, device: str | torch.device | None = None, precision: str = "auto", **settings: float
    ) -> None:
        folder = ModelFolder.find(Path(model))
        grid = Grid(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
        self._decode = with_settings(folder.card.decode, settings)
        self._translate: Callable[..., list[list[Translation]]] = partial(
            translate_lines, load_for_inference(folder, grid, precision), Tokenizer(folder.tokenizer_file)
        )

    def translate(self, sentences: Iterable[str], **settings: float) -> list[str]:
        """The best translation of each sentence. A blank gives a blank."""
        return [translations[0].text for translations in self.n_best(sentences, 1, **settings)]

    def n_best(self, sentences: Iterable[str], n: int, **settings: float) -> list[list[Translation]]:
        """`n` translations of each sentence with their scores, best first."""
        if isinstance(sentences, str):
            raise TypeError("expected a list of sentences, not one string")
        return self._translate(list(sentences), with_settings(self._decode, settings), n)


def with_settings(decode: DecodeConfig, settings: dict[str, float]) -> DecodeConfig:
    return validate(DecodeConfig, decode.model_dump() | settings, "decoding")


def translate_lines(
    inference: Inference,
    tokenizer: Tokenizer,
    lines: list[str],
    decode: DecodeConfig,
    n_best: int = 1,
    first_line: int = 1,
) -> list[list[Translation]]:
    """Every rank passes the same lines and gets all results; the data ranks share the work."""
    if not 1 <= n_best <= decode.beam:
        raise UserError(f"the n-best list must hold from 1 to {decode.beam} translations (the beam), not {n_best}")
    sources = tokenizer.encode(lines)
    room = inference.model.config.max_positions - 1
    for number, ids in enumerate(sources, first_line):
        if len(ids) > room:
            log.warning("Line %d has %d tokens: only its first %d are translated", number, len(ids), room)
            del ids[room:]

    data = inference.grid.data
    longest_first = sorted((line for line, ids in enumerate(sources) if ids), key=lambda line: -len(sources[line]))
    found: dict[int, list[Hypothesis]] = {}
    for start in range(0, len(longest_first), decode.batch_size * data.size):
        own = longest_first[start : start + decode.batch_size * data.size][data.rank :: data.size]
        # A rank with no sentence decodes an empty one, since ZeRO 3 needs it to take part.
        found.update(
            zip(own, _search(inference, [sources[line] for line in own] or [[]], decode, n_best), strict=False)
        )
    for share in data.gather(found):
        found |= share

    results = []
    for line, ids in enumerate(sources):
        translations = [Translation(tokenizer.decode(ids), score) for ids, score in found.get(line, [])]
        results.append(translations + [Translation("", -torch.inf if ids else 0.0)] * (n_best - len(translations)))
    return results


def _search(
    inference: Inference, sources: list[list[int]], decode: DecodeConfig, n_best: int
) -> list[list[Hypothesis]]:
    limits = [min(len(ids) + decode.max_extra_tokens + 1, inference.model.config.max_positions) for ids in sources]
    decoding = Decoding(inference, Sentences.from_ids(sources))
    hypotheses = beam_search(decoding, limits, decode.beam, decode.length_penalty, n_best, inference.grid.device)
    decoding.finish()
    return hypotheses

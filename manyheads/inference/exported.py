"""Running an export to CTranslate2 as a model of our own, so that text is handled in just the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from manyheads.backends.choice import choose_backend
from manyheads.checkpoint.model_folder import DESCRIPTION_FOLDER, MODEL_FILE, ModelCard, ModelDescription, ModelFolder
from manyheads.config.decode import DecodeConfig
from manyheads.data.tokenizers.base import UNK
from manyheads.decoding.attention import Attended
from manyheads.decoding.beam import Hypothesis
from manyheads.decoding.ensemble import Ensemble, Result
from manyheads.errors import UserError
from manyheads.interop.generation import ctranslate2_options
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import Trained, load_trained, trained_task

_WEIGHTS_FILE = "model.bin"
_COMPUTE_TYPES = {"auto": "default", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "int8": "int8"}


def stored_model(path: Path) -> ModelDescription:
    """Open what `path` names: a model folder, a checkpoint, a run folder, or an export to CTranslate2."""
    if (path / MODEL_FILE).exists() or not (path / _WEIGHTS_FILE).exists():
        return ModelFolder.find(path)
    if not (path / DESCRIPTION_FOLDER / MODEL_FILE).exists():
        raise UserError(f"{path} is for CTranslate2, and lacks the folder {DESCRIPTION_FOLDER}: export the model again")
    return ModelDescription(path / DESCRIPTION_FOLDER)


def load_stored(models: Sequence[ModelDescription], device: str | torch.device | None, precision: str) -> Trained:
    """Load what `stored_model` has opened into this process."""
    folders = [model for model in models if isinstance(model, ModelFolder)]
    backend = choose_backend(device)
    if len(folders) == len(models):
        return load_trained(folders, Grid(backend), precision)
    if len(models) > 1:
        raise UserError("an export to CTranslate2 cannot be part of an ensemble")
    if not find_spec("ctranslate2"):
        raise UserError(f"{models[0].path.parent} needs ctranslate2: pip install ctranslate2")
    import ctranslate2

    card = models[0].card
    task = trained_task(models).between(card.source_lang, card.target_lang)
    place = {"device": backend.device.type, "device_index": backend.device.index or 0}
    try:
        compute_type = _COMPUTE_TYPES[precision]
        engine = ctranslate2.Translator(
            str(models[0].path.parent), compute_type=compute_type, intra_threads=torch.get_num_threads(), **place
        )
    except (KeyError, RuntimeError, ValueError) as error:
        raise UserError(
            f"CTranslate2 cannot load {models[0].path.parent} in the precision {precision}: {error}"
        ) from None
    ids = {piece: id_ for id_, piece in enumerate(task.tokenizer.pieces(range(len(task.tokenizer))))}
    return Trained(task, _Exported([], task.tokenizer, context=card.carried, engine=engine, card=card, ids=ids))


@dataclass(frozen=True, kw_only=True)
class _Exported(Ensemble):
    """An `Ensemble` whose searching, scoring and attention are CTranslate2's."""

    engine: Any
    card: ModelCard
    ids: dict[str, int]  # by piece

    @property
    def _most_positions(self) -> int:
        return self.card.model.max_positions

    def in_batches(
        self, lengths: dict[int, int], decode: DecodeConfig, work: Callable[[list[int]], list[Result]]
    ) -> dict[int, Result]:
        longest_first = sorted(lengths, key=lambda line: -lengths[line])
        batches = [
            longest_first[start : start + decode.batch_size] for start in range(0, len(lengths), decode.batch_size)
        ]
        return {line: result for batch in batches for line, result in zip(batch, work(batch), strict=True)}

    def _pieces(self, sentences: Sequence[list[int]], side: str) -> list[list[str]]:
        """Return each sentence's pieces behind those of its frame. CTranslate2 adds the end token itself."""
        before = self.tokenizer.frame(side).before
        return [self.tokenizer.pieces([*before, *ids]) for ids in sentences]

    def hypotheses(
        self, sources: list[list[int]], lines: list[int], decode: DecodeConfig, n_best: int, limits: Sequence[int] = ()
    ) -> list[list[Hypothesis]]:
        never_written = self.tokenizer.pieces(self.tokenizer.never_written)
        options = ctranslate2_options(self.card.model_copy(update={"decode": decode}), never_written)
        opening = len(self.tokenizer.frame("target").before)
        limits = limits or self.limits(sources, decode)
        options["min_decoding_length"] += opening
        options["max_decoding_length"] = opening + max(limits) - 1
        prefixes = self._pieces([[]] * len(sources), "target") if opening else None
        results = self.engine.translate_batch(
            self._pieces(sources, "source"), prefixes, num_hypotheses=n_best, return_scores=True, **options
        )
        found = []
        for result, limit in zip(results, limits, strict=True):
            hypotheses = []
            for pieces, score in zip(result.hypotheses, result.scores, strict=True):
                length = len(pieces) + 1
                log_probability = score * length ** options["length_penalty"]
                ids = [self.ids.get(piece, UNK) for piece in pieces[opening:][: limit - 1]]
                hypotheses.append(Hypothesis(ids, log_probability / decode.penalty(length)))
            found.append(hypotheses)
        return found

    def log_probabilities(
        self, pairs: Sequence[Sequence[str]], decode: DecodeConfig, first_line: int = 1
    ) -> list[list[float]]:
        sources = self.encode([pair[0] for pair in pairs], first_line)
        targets = self.encode([pair[1] for pair in pairs], first_line, side="target")
        return self._scored(sources, targets, decode)

    def _scored(self, sources: list[list[int]], targets: list[list[int]], decode: DecodeConfig) -> list[list[float]]:
        """Return the log-probability of each token of each target, its end token included."""
        sides = self._pieces(sources, "source"), self._pieces(targets, "target")
        results = self.engine.score_batch(*sides, max_batch_size=decode.batch_size, max_input_length=0)
        opening = len(self.tokenizer.frame("target").before)
        return [result.log_probs[opening:] for result in results]

    def attention(self, sources: list[list[int]], targets: list[list[int]], decode: DecodeConfig) -> list[Attended]:
        """Return what `Ensemble.attention` does, from the one layer that the export has named for it."""
        source_opening, opening = (len(self.tokenizer.frame(side).before) for side in ("source", "target"))
        found = []
        for source, target, values in zip(sources, targets, self._scored(sources, targets, decode), strict=True):
            weights = np.zeros((len(target), len(source)), np.float32)
            if source and target:
                steps = opening + len(target) + 1  # the last token is the input of one more step
                sides = self._pieces([source], "source"), self._pieces([target], "target")
                (result,) = self.engine.translate_batch(
                    *sides,
                    beam_size=1,
                    min_decoding_length=steps,
                    max_decoding_length=steps,
                    max_input_length=0,
                    return_attention=True,
                )
                weights = np.array(result.attention[0], np.float32)[opening + 1 :, source_opening:][:, : len(source)]
            found.append(Attended(weights, np.array(values[: len(target)])))
        return found

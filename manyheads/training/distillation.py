"""Word-level distillation (Kim and Rush, 2016): the model learns a teacher's whole distribution for each label."""

from functools import cached_property
from hashlib import sha256
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from manyheads.checkpoint.fine_tuning import starting_tokenizer
from manyheads.checkpoint.model_folder import ModelFolder, fingerprint_at
from manyheads.checkpoint.retention import is_finished, saved_progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.policy import setting
from manyheads.config.schema import Config
from manyheads.config.section import AbsolutePath, Section
from manyheads.config.train import Precision
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.decoding.restore import load_whole
from manyheads.errors import UserError
from manyheads.model.description import Description, describe
from manyheads.model.losses.base import Loss, Output
from manyheads.model.losses.fused import Mixed, log_normalisers
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import resolved_model


class Distillation(Loss):
    """The loss that mixes the cross-entropy with the KL divergence from a teacher's distribution.

    The last stage runs the whole teacher, under the same tensor split.
    """

    takes_label_weights = False

    class Settings(Section):
        """The keys of `train.loss` for distillation."""

        teacher: AbsolutePath = setting(..., "The model to learn from.", by_content=True)
        weight: Annotated[float, Field(gt=0, le=1)] = 0.5  # the rest is the cross-entropy's

    @cached_property
    def _folder(self) -> ModelFolder:
        return ModelFolder.find(self.settings.teacher)

    @classmethod
    def check(cls, config: Config) -> None:
        if not is_finished(config):  # a run that is done needs no teacher
            cls(config.train, config.train.loss.settings)._check_teacher(config)

    def _check_teacher(self, config: Config) -> None:
        """Refuse a teacher that does not fit this run, has changed since the run began, or is damaged."""
        card = self._folder.card
        data = config.data
        saved = saved_progress(RunFolder(config.run_dir)).values()
        manifest = Manifest.of(config.data_dir) if (config.data_dir / MANIFEST_FILE).exists() else None
        labels = manifest.labels if manifest else data.labels
        languages = (card.source_lang, card.target_lang)
        has_changed = any(progress.teacher != self.fingerprint for progress in saved)
        has_other_languages = all(languages) and not card.tags and languages != (data.source_lang, data.target_lang)
        lacks_tags = card.tags and not all(corpus.tag in card.tags for corpus in data.train)
        has_other_tokenizer = not saved and card.tokenizer_sha256 != (
            manifest.tokenizer_sha256 if manifest else _given_tokenizer(config)
        )
        has_other_prompt = (card.prompt, card.chat) != (data.prompt, data.chat)
        is_too_short = data.longest_source > card.model.positions_a_side
        lacks_context = data.context and (data.context > card.context or data.context_sides != card.context_sides)
        problems = {
            "is not the one that this run has learnt from so far": has_changed,
            f"is for task={card.task}, and this run for task={config.task}": card.task != config.task,
            f"translates from {card.source_lang} to {card.target_lang}": has_other_languages,
            "knows one direction: set data.both_directions=0": data.both_directions,
            f"needs data.prefix={card.prefix!r}": card.prefix and card.prefix != data.prefix,
            f"needs data.prompt={card.prompt!r} and data.chat={card.chat}": has_other_prompt,
            f"needs one of the tags {', '.join(card.tags)} on each corpus": lacks_tags,
            f"needs its own tokenizer: set data.tokenizer={self._folder.tokenizer_file}": has_other_tokenizer,
            f"has other labels: set data.labels={card.labels}": labels and labels != card.labels,
            f"has {card.model.positions_a_side} positions: lower data.max_length to that": is_too_short,
            f"reads data.context={card.context} with context_sides={card.context_sides}, and no more": lacks_context,
        }
        for problem, applies in problems.items():
            if applies:
                raise UserError(f"the teacher {self.settings.teacher} {problem}")
        self._folder.weights.glance()

    @property
    def fingerprint(self) -> str:
        return self._folder.weights.fingerprint

    def teacher(self) -> Description | None:
        """Return the teacher's description, or None once it is gone, which `check` allows only after training."""
        if not fingerprint_at(self.settings.teacher):
            return None
        return describe(self._folder.card.model, self._folder.card.vocab_size)

    def start(self, grid: Grid, precision: Precision) -> None:
        alone = Grid(
            grid.backend, world=grid.gradients, tensor=grid.tensor
        )  # the data ranks share the check of its files
        self._inference = load_whole(self._folder, resolved_model(self._folder), alone, precision)

    def __call__(self, output: Output) -> Tensor:
        model = self._inference.model
        backend = output.vocabulary.backend
        group = output.vocabulary.group
        with torch.no_grad():
            states = model(self._inference.batch(MicroBatch(output.examples)), None, lambda _, x: x)

        def divergence(logits: Tensor, normalisers: Tensor, span: slice) -> tuple[Tensor, Tensor]:
            matrix = model.vocabulary("output")
            teacher_logits = matrix.logits(states[span])
            teacher_normalisers = log_normalisers(matrix, teacher_logits)
            value, gradient = backend.compiled(_from_teacher)(
                logits, normalisers, teacher_logits[:, : matrix.real_rows], teacher_normalisers
            )
            return group.sum_(value), gradient

        mixed = Mixed(divergence, self.settings.weight, 1 - self.settings.weight)
        return output.cross_entropy(self.config.label_smoothing, self.config.z_loss, mixed)


def _given_tokenizer(config: Config) -> str | None:
    """Return the SHA-256 that the config's tokenizer will have once the data is prepared, or None if it names none."""
    start = config.train.init_from
    path = starting_tokenizer(config.train, ModelFolder.find(start)) if start else config.data.tokenizer
    return sha256(config.data.vocab_type.cls.adopt(path)).hexdigest() if path else None


def _from_teacher(
    logits: Tensor, normalisers: Tensor, teacher_logits: Tensor, teacher_normalisers: Tensor
) -> tuple[Tensor, Tensor]:
    """Return KL(q, p), where q is the teacher's distribution, and its gradient for p's logits, which is `p - q`."""
    log_p = logits - normalisers[:, None]
    log_q = teacher_logits - teacher_normalisers[:, None]
    q = log_q.exp()
    return log_q.sub_(log_p).mul_(q).sum(), log_p.exp_().sub_(q)

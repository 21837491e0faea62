"""Scoring files of answers that were written earlier, for `score` and `compare`."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from manyheads.config.corpora import OneFile, Reading
from manyheads.config.reading import validate
from manyheads.config.resolved import DataSpec
from manyheads.config.score import DOCUMENT_BLEU, ScoreConfig
from manyheads.config.seams import METRICS, TASKS
from manyheads.data.corpora.columns import TARGET, Side
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.documents import ids_in, numbered
from manyheads.data.corpora.inputs import Input, find_inputs
from manyheads.data.corpora.references import check_references
from manyheads.data.corpora.rows import check_segments_pair, format_of, read_rows
from manyheads.data.corpora.text import read_lines, single_spaced
from manyheads.data.corpora.tokenised import SCORE_ADVICE, warn_if_tokenised
from manyheads.data.manifest import HeldOut
from manyheads.data.task_data import task_of
from manyheads.errors import UserError
from manyheads.metrics.base import measure
from manyheads.metrics.contest import Contest, System
from manyheads.metrics.document_bleu import document_bleu

Scores = tuple[dict[str, Any], list[str]]  # and the names of those to show


class _Files(TypedDict):
    """The arguments of `read_for_scoring` that say where the references are, and how to read the files."""

    refs: Sequence[Path]
    lang: str
    hyp_column: str | None
    ref_columns: Sequence[str]
    encoding: str | None


def wanted_scores(settings: dict[str, Any], command: str) -> ScoreConfig:
    """Return the scores that a command's options ask for."""
    for name in settings["metrics"]:
        METRICS.load(name)  # so that a wrong name is not reported as a config's key
    return validate(ScoreConfig, settings, command)


def existing_inputs(path: Path) -> list[Input]:
    """Return the files that a path or a pattern names, and refuse it if there are none."""
    files = find_inputs(path)
    if not files:
        raise UserError(f"there is no file {path}")
    return files


def target_texts(files: Sequence[Input], column: str | None, encoding: str | None, lang: str) -> Iterator[str]:
    """Return the lines of these files, or the cells of a column, which is by default that of the target language."""
    reading = validate(Reading, {"encoding": encoding}, "--encoding")
    return (text for file in files for (text,) in read_rows(file, [Side(TARGET, lang, column)], reading))


def read_translations(path: Path, lang: str, column: str | None, encoding: str | None) -> list[str]:
    """Return one system's translations, and warn if they look tokenised."""
    lines = list(target_texts(existing_inputs(path), column, encoding, lang))
    warn_if_tokenised(lines, f"{path}, column {column}," if column else path, SCORE_ADVICE)
    return lines


def read_for_scoring(
    hyps: Sequence[Path],
    refs: Sequence[Path],
    lang: str,
    hyp_column: str | None,
    ref_columns: Sequence[str],
    encoding: str | None,
) -> tuple[list[list[str]], list[list[str]]]:
    """Return the lines of each system and of each reference. Refuse files that do not pair line by line."""
    if not (refs and lang):
        raise UserError(f"translations need {'--lang, their language' if refs else 'a --ref'}")
    reading = validate(Reading, {"encoding": encoding}, "--encoding")
    columns: Sequence[str | None] = [*ref_columns] or [None]
    paths_and_columns = [(path, column) for path in refs for column in columns]
    systems = [read_translations(path, lang, hyp_column, encoding) for path in hyps]
    references = [
        list(target_texts(existing_inputs(path), column, encoding, lang)) for path, column in paths_and_columns
    ]
    texts = [*systems, *references]
    if len(set(map(len, texts))) > 1:
        paths = [*hyps, *(path for path, _ in paths_and_columns)]
        sizes = " but ".join(f"{path} has {len(text)} lines" for path, text in zip(paths, texts, strict=True))
        raise UserError(f"{sizes}: these files must pair line by line")
    for together in zip(*map(find_inputs, [*hyps, *refs]), strict=False):
        check_segments_pair(together, reading)
    names = [f"{path}, column {column}," if column else str(path) for path, column in paths_and_columns]
    check_references(dict(zip(names, references, strict=True)))
    return systems, references


def contest_of_files(
    hyps: Sequence[Path], source: Path | None, wanted: ScoreConfig, **files: Unpack[_Files]
) -> Contest:
    """Return a contest of the systems whose translations are in these files. `files` go to `read_for_scoring`."""
    translations, references = read_for_scoring(hyps, **files)
    systems = [System(str(path), lines) for path, lines in zip(hyps, translations, strict=True)]
    sources = list(read_lines(source, files["encoding"])) if source else None
    return Contest(systems, references, sources, files["lang"], wanted)


def score_translations(
    hyp: Path, source: Path | None, wanted: ScoreConfig, document_ids: Path | None = None, **files: Unpack[_Files]
) -> Scores:
    """Score a file of translations by BLEU, chrF and any `wanted` metrics. `files` go to `read_for_scoring`.

    With a file of `document_ids`, they get document-level BLEU too.
    """
    (hypotheses,), references = read_for_scoring([hyp], **files)
    sources = list(read_lines(source, files["encoding"])) if source else None
    metrics = ("bleu", "chrf")
    scores = measure(metrics, hypotheses, references, files["lang"], wanted, sources)
    if document_ids:
        ids = [each for file in existing_inputs(document_ids) for each in ids_in(file, files["encoding"])]
        if len(ids) < len(hypotheses) or any(ids[len(hypotheses) :]):
            raise UserError(f"{hyp} has {len(hypotheses)} lines, but {document_ids} has {len(ids)}")
        scores |= document_bleu(hypotheses, references, list(numbered(ids)), files["lang"], wanted)
    return scores, [*_names(metrics, wanted), DOCUMENT_BLEU]


def score_answers(task: str, hyp: Path, refs: Sequence[Path], lang: str, reading: dict, wanted: ScoreConfig) -> Scores:
    """Score a file of answers against the references, by the task's own metrics and any `wanted` ones.

    `hyp` has an answer a line, as `predict` writes them, with or without `--scores`.
    """
    if not refs:
        raise UserError(f"--task {task} needs a --ref")
    task_class = TASKS.load(task)
    references = [_right_answers(task, path, reading) for path in refs]
    answers = [re.sub(r"\t-?\d+\.\d{4}$", "", line).strip() for line in read_lines(hyp, reading["encoding"])]
    for path, (right, *_) in zip(refs, references, strict=True):
        if len(answers) < len(right) or any(answers[len(right) :]):
            raise UserError(f"{hyp} has {len(answers)} lines, but {path} has {len(right)} {task_class.nouns.row}s")
    scores = measure(task_class.metrics, answers[: len(right)], [*chain(*references)], lang, wanted)
    return scores, _names(task_class.metrics, wanted)


def _right_answers(task: str, path: Path, reading: dict) -> list[Sequence[str]]:
    """Return a file's right answers, as one sequence for each set of references that it has.

    The file is a corpus of the task; or plain text that has an answer a line, unless that could be CoNLL.
    """
    data = validate(DataSpec, {"task": task, "valid": {"path": path, **reading}}, "score")
    task_data = task_of(data)
    entry = cast(OneFile, data.validation_sets[0])
    first_column = task_data.columns()[0]
    if (
        first_column.content != "words"
        and path.is_file()
        and format_of(Input(path), [Side(first_column)], entry) == "text"
    ):
        lines = list(read_lines(path, entry.encoding))
        if not any("\t" in line.strip() for line in lines):
            return [list(map(single_spaced, "\n".join(lines).rstrip().split("\n")))]
    return task_data.all_references(Corpus("--ref", entry, data).held_out().rows)


def score_text(hyp: Path, encoding: str | None, model: Path | None, wanted: ScoreConfig) -> Scores:
    """Score a file of generated texts for diversity, and for perplexity under `model` if one is given.

    A text a line, as `generate` writes them. The model reads each as a document.
    """
    from manyheads.inference.streaming import unescaped

    texts = [unescaped(line) for line in read_lines(hyp, encoding) if line.strip()]
    metrics = ("diversity",)
    scores = measure(metrics, texts, [], "", wanted)
    names = _names(metrics, wanted)
    if not model:
        return scores, names
    from manyheads.backends.choice import choose_backend
    from manyheads.checkpoint.model_folder import ModelFolder
    from manyheads.parallel.grid import Grid
    from manyheads.tasks.language_modeling import ENDS
    from manyheads.tasks.trained import load_trained

    folder = ModelFolder.find(model)
    if folder.card.task.cls.stacks != ("decoder",):
        raise UserError(f"{folder.path} is a model for {folder.card.task}, and a perplexity needs a language model")
    task, ensemble = load_trained([folder], Grid(choose_backend()), "fp32")
    held_out = HeldOut(rows=[(text, ENDS) for text in texts], target_lang="")
    model_scores = task.score(ensemble, held_out, folder.card.decode, wanted).scores
    return model_scores | {f"{task.scores[0]}_signature": model_scores["signature"]} | scores, [*names, *task.scores]


def _names(metrics: Sequence[str], wanted: ScoreConfig) -> list[str]:
    """Return the names of the scores to show, for these metrics and those that `wanted` adds."""
    return [name for metric in wanted.metrics_beside(metrics) for name in metric.cls.scores]

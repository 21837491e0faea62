"""Text to a data folder: a tokenizer, shuffled shards, the validation set, a report and a manifest."""

import logging
import math
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.corpus import Corpus, evaluation_corpora, training_corpora, validation_corpora
from manyheads.data.examples import Examples, fewer_if_long
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest, quotas
from manyheads.data.prepare.augmentation import augmented
from manyheads.data.prepare.cleaning import Unseen, clean_text, for_training
from manyheads.data.prepare.holding_out import by_languages, hold_out
from manyheads.data.prepare.report import REPORT_FILE, Report
from manyheads.data.prepare.shuffle import Pair, ShuffledPairs
from manyheads.data.task_data import TaskData
from manyheads.data.tokenizers.base import TOKENIZER_FILE, with_prefix
from manyheads.errors import UserError
from manyheads.files import sha256_of_file, sync, write_text
from manyheads.wording import plural, shortened
from manyheads.workers import Workers

log = logging.getLogger(__name__)

_TOKENIZER_SAMPLE_CHARACTERS = 200 << 20
_RATIO_SAMPLE_PAIRS = 2000
_FEWEST_RATIO_PAIRS = 20
_EVEN_ENOUGH = 1.2  # up to this ratio, two sides count as equally long
_SENTENCE_TOKENS = 16  # at a low guess, for the count of sentences in a context
_CHUNK_CHARACTERS = 4 << 20
_TEXT_BYTES_PER_FILE_BYTE = 4  # as if every file were compressed


def build(
    data: DataSpec,
    folder: Path,
    given_tokenizer: bytes | None,
    adds_characters: bool,
    made_from: dict[str, Any],
    workers: Workers,
) -> Manifest:
    """Write all the files of a data folder into `folder`, and return its manifest. Every worker must call this.

    Every worker reads all the text, and cleans and encodes its share. The bytes are the same for any count.
    """
    from manyheads.data.shards import BLOCK_EXAMPLES, set_aside, write_shards  # WebDataset brings in torch: seconds

    corpora = training_corpora(data)
    report = Report()
    scratch = folder / "scratch"
    bare_task = corpora[0].task  # it has no vocabulary
    held_out = [*validation_corpora(data), *evaluation_corpora(data).values()]
    size = workers.once(lambda: sum(corpus.size() for corpus in corpora) * _TEXT_BYTES_PER_FILE_BYTE)
    size *= 1 + math.ceil(data.context * data.context_share / _SENTENCE_TOKENS)
    unseen = workers.once(
        lambda: Unseen((row for corpus in held_out for row in corpus.rows() if data.clean.overlap), bare_task)
    )
    prefixes = [corpus.prefix for corpus in corpora]
    pairs = ShuffledPairs(prefixes, data.clean.duplicates, data.seed, scratch, size, 3 if data.has_preferences else 2)
    workers.once(partial(_check_has_documents, data, corpora))
    workers.once(scratch.mkdir)

    # Read and clean the text, and put it into the shuffle.
    sizes, label_counts = _read_corpora(data, corpora, unseen, pairs, report, workers)
    _check_some_are_left(sizes.total(), _whole_report(report, workers))
    labels = data.labels or bare_task.label_list(label_counts)
    sets = workers.once(lambda: [corpus.held_out(labels) for corpus in held_out])
    held = workers.once(lambda: hold_out(pairs, data.valid) if isinstance(data.valid, int) else [])

    def write_small_files() -> int:
        """Write the validation set and the tokenizer, and return the count of characters added to the latter."""
        if data.valid:
            validation_sets = by_languages(held, corpora) or sets[: len(data.validation_sets)]
            HeldOut.joined(validation_sets).write(folder / VALID_FILE)
        by_corpus = [sizes[number] for number in range(len(corpora))]
        sample = partial(_sample, data, bare_task, pairs, by_corpus, held)
        if not given_tokenizer:
            log.info("Learning %d pieces", data.vocab_size)
        (folder / TOKENIZER_FILE).write_bytes(given_tokenizer or data.vocab_type.cls.learn_for(data, sample))
        added = _add_characters(data, folder / TOKENIZER_FILE, sample()) if adds_characters else 0
        sync(folder / TOKENIZER_FILE)
        return added

    added_characters = workers.once(write_small_files)
    task = bare_task.with_vocabulary(folder / TOKENIZER_FILE, labels, data.max_length)
    _warn_of_split_tags(data, task)
    if data.length_ratio == "auto" and data.clean.max_ratio and bare_task.target_is_text:
        task.usual_ratios = workers.once(
            lambda: _usual_ratios(for_training(pairs, held, bare_task, Report()), corpora, task)
        )

    # Encode the shuffled pairs. Every worker passes over the same ones, so only the first counts those left out.
    report.place = (1,)
    kept = _progress(for_training(pairs, held, bare_task, Report() if workers.rank else report), "Encoding", workers)
    own_chunks = islice(enumerate(_chunks(kept, BLOCK_EXAMPLES)), workers.rank, None, workers.count)
    id_count = max(len(task.tokenizer), len(labels), data.max_length + 1)
    blocks = _blocks(own_chunks, corpora, task, BLOCK_EXAMPLES, report)
    aside = workers.each(lambda: set_aside(blocks, scratch / f"blocks-{workers.rank}", id_count))

    # Gather all workers' blocks into shards.
    in_order = sorted(chain(*aside), key=lambda block: block.chunk)
    written = workers.each(lambda: write_shards(in_order, folder, workers.rank, workers.count))
    shards = sorted(chain(*written), key=lambda shard: (len(shard.name), shard.name))
    report = _whole_report(report, workers)
    workers.once(lambda: shutil.rmtree(scratch))
    _check_some_are_left(report.kept.total(), report)
    _check_has_contexts(data, report, sets)
    report.check_loss(data.max_lost)
    if data.max_lost < 1:
        report.check_no_corpus_is_lost()

    manifest = Manifest(
        made_from=made_from,
        task=data.task.name,
        labels=labels,
        further_arrays=sorted(set(in_order[0].names) - {"lengths", "source", "target"}),
        vocab_size=len(task.tokenizer),
        tokenizer_sha256=sha256_of_file(folder / TOKENIZER_FILE),
        added_characters=added_characters,
        examples=report.kept.total(),
        per_epoch=quotas(data, [report.kept[number] for number in range(len(corpora))]),
        source_tokens=report.tokens[0],
        target_tokens=task.targets_an_epoch(*report.tokens),
        longest=report.longest,
        dropped=report.dropped,
        kept_apart=[entry.fingerprint for entry in sets] if data.clean.overlap else [],
        shards=shards,
    )
    _write_report_and_manifest(folder, manifest, report, corpora, workers)
    return manifest


def _read_corpora(
    data: DataSpec, corpora: list[Corpus], unseen: Unseen, pairs: ShuffledPairs, report: Report, workers: Workers
) -> tuple[Counter[int], Counter[str]]:
    """Add the corpora's clean rows to `pairs`. Return all workers' counts of pairs by corpus, and of each label."""

    def read() -> tuple[Counter[int], Counter[str]]:
        readers = workers.count if data.clean.duplicates else 1  # or the shuffle needs each pair's number among all
        labels = Counter[str]()
        clean = clean_text(corpora, unseen, labels, report, workers.rank, readers) if workers.rank < readers else ()
        return pairs.add(_progress(clean, "Reading", workers), workers.rank), labels

    sizes, label_counts = zip(*workers.each(read), strict=True)
    return sum(sizes, Counter[int]()), sum(label_counts, Counter[str]())


def _whole_report(report: Report, workers: Workers) -> Report:
    """Return the sum of all workers' reports. Every worker must call this."""
    return reduce(Report.take_in, workers.each(lambda: report), Report())


def _write_report_and_manifest(
    folder: Path, manifest: Manifest, report: Report, corpora: list[Corpus], workers: Workers
) -> None:
    """Write the folder's last two files, log a summary, and warn of each corpus that nothing is left of."""
    names = [f"{corpus.key} ({', '.join(corpus.file_names) or 'synthetic'})" for corpus in corpora]
    noun = corpora[0].task.nouns.example
    workers.once(lambda: write_text(folder / REPORT_FILE, report.text(manifest.per_epoch, names)))
    workers.once(lambda: manifest.write(folder / MANIFEST_FILE))
    log.info(
        f"Prepared {manifest.examples:,} {noun}s with {manifest.target_tokens:,} target tokens; {report.summary()}"
    )
    if report.with_context:
        documents = plural(report.documents.total(), "document")
        log.info(f"{report.with_context.total():,} of them carry their context, from {documents}")
    for name, quota in zip(names, manifest.per_epoch, strict=True):
        if not quota:
            log.warning("Nothing is left of %s", name)


def _sample(data: DataSpec, task: TaskData, pairs: ShuffledPairs, sizes: list[int], held: list[Pair]) -> Iterator[str]:
    """Yield the sentences to fit a vocabulary to. They are mixed as training will be, as far as no pair comes twice."""
    shares = quotas(data, sizes)
    room = [-(-data.vocab_sample * share // sum(shares)) for share in shares]
    left = sum(map(min, room, sizes))
    characters = 0
    for corpus, source, target, *_ in for_training(pairs, held, task, Report()):
        if room[corpus]:
            room[corpus] -= 1
            left -= 1
            characters += len(source)
            yield from task.sentences(with_prefix(data.prefix, source), target)
        if not left or characters > _TOKENIZER_SAMPLE_CHARACTERS:
            return


def _add_characters(data: DataSpec, path: Path, sentences: Iterable[str]) -> int:
    """Give the tokenizer at `path` a piece for each character of the sentences that it lacks, and count them."""
    tokenizer = data.vocab_type.build(path, data.task.cls.keeps_spacing)
    if not tokenizer.has_unknown:
        return 0
    seen: set[str] = set()
    for sentence in sentences:
        seen.update(unicodedata.normalize("NFKC", sentence))  # as these tokenizers do before they look a piece up
    characters = sorted(character for character in seen if character.isprintable() and not character.isspace())
    unknown = [characters[place] for place in sorted(tokenizer.unknown_words(characters, are_targets=True))]
    content = tokenizer.with_characters(unknown) if unknown else None
    if not content:  # the report counts whatever stays unknown
        return 0
    path.write_bytes(content)
    log.info("Added %s to the vocabulary: %s", plural(len(unknown), "character"), shortened(" ".join(unknown)))
    return len(unknown)


def _usual_ratios(pairs: Iterable[Pair], corpora: list[Corpus], task: TaskData) -> dict[tuple, float]:
    """Return the median ratio of a target's tokens to its source's, by the pair of languages."""
    samples: dict[tuple, list[tuple[str, str]]] = defaultdict(list)
    language_pairs = {corpus.languages for corpus in corpora}
    for corpus, source, target, *_ in islice(pairs, _RATIO_SAMPLE_PAIRS * len(language_pairs)):
        samples[corpora[corpus].languages].append((source, target))
    ratios = {}
    for languages, rows in samples.items():
        lengths = Examples.from_pairs(rows, task.between(*languages).tokenizer.unprompted).lengths
        ratio = float(np.median(lengths[:, 1] / lengths[:, 0]))
        if len(rows) >= _FEWEST_RATIO_PAIRS and max(ratio, 1 / ratio) > _EVEN_ENOUGH:
            ratios[languages] = ratio
    return ratios


def _warn_of_split_tags(data: DataSpec, task: TaskData) -> None:
    """Warn of each tag that is not one piece, and of a prefix that the tokenizer cannot spell."""
    for tag, ids in zip(data.tags, task.tokenizer.unprompted.encode(data.tags), strict=True):
        if len(ids) != 1:
            log.warning("The tag %s is not one piece of this tokenizer, but %s", tag, task.tokenizer.pieces(ids))
    for words in task.tokenizer.unknown_words([data.prefix or ""]).values():
        log.warning("The tokenizer does not know all of %r, in data.prefix", words[0])


def _chunks(pairs: Iterable[Pair], size: int) -> Iterator[list[Pair]]:
    """Yield the pairs in lists that are each of one corpus, and have `size` pairs, or fewer if their text is long."""
    waiting: dict[int, list[Pair]] = defaultdict(list)
    characters: Counter[int] = Counter()
    for pair in pairs:
        waiting[pair.corpus].append(pair)
        characters[pair.corpus] += len(pair.source) + sum(len(source) for source, _ in pair.earlier)
        if len(waiting[pair.corpus]) == size or characters[pair.corpus] > _CHUNK_CHARACTERS:
            del characters[pair.corpus]
            yield waiting.pop(pair.corpus)
    yield from waiting.values()


def _blocks(
    chunks: Iterable[tuple[int, list[Pair]]], corpora: list[Corpus], task: TaskData, size: int, report: Report
) -> Iterator[tuple[int, int, Examples]]:
    """Augment and encode numbered chunks, count them in `report`, and yield their examples in blocks.

    Each comes with the numbers of its chunk and its corpus. It has fewer than `size` examples if they are long.
    """
    for number, chunk in chunks:
        corpus = chunk[0].corpus
        report.place = (2, number)
        originals = len(chunk)
        chunk = augmented(chunk, corpora[corpus], (task.data.seed, number))
        report.added[corpus] += len(chunk) - originals
        bound = task.between(*corpora[corpus].languages)
        encode = bound.preferences_for_training if task.data.has_preferences else bound.for_training
        examples = encode(chunk, corpora[corpus].prefix, report)
        report.keep(corpus, examples.lengths)
        _note_unknown(chunk, task, report)
        mean_length = examples.lengths.max(axis=1, initial=0).sum() / max(len(examples), 1)
        step = fewer_if_long(size, mean_length)
        for start in range(0, len(examples), step):
            yield number, corpus, examples.between(start, start + step)


def _note_unknown(pairs: list[Pair], task: TaskData, report: Report) -> None:
    """Record in `report` each pair with words that the tokenizer does not know. It is as harmed as its worse side."""
    shares: dict[int, float] = {}
    sources = [pair.source for pair in pairs]
    targets = [pair.target for pair in pairs] if task.target_is_text else []
    for texts, are_targets in ((sources, False), (targets, True)):
        for row, words in task.tokenizer.unknown_words(texts, are_targets).items():
            shares[row] = max(shares.get(row, 0), len(words) / len(texts[row].split()))
    for row in sorted(shares):
        report.harm("unknown", pairs[row], shares[row])


def _check_has_documents(data: DataSpec, corpora: list[Corpus]) -> None:
    if data.context and not any(corpus.documents for corpus in corpora):
        raise UserError(
            "data.context needs a corpus in data.train that says which sentences belong together: give it "
            "`document_column`, `document_ids`, or `documents: paragraphs` if blank lines part its documents"
        )


def _check_has_contexts(data: DataSpec, report: Report, sets: list[HeldOut]) -> None:
    """Refuse `data.context` if no sentence got any, and warn if validation will not show what it gains."""
    if not data.context:
        return
    if not report.with_context:
        raise UserError(
            "with data.context, no sentence of data.train has another before it in its document. The rows of a "
            "document must be neighbours, and each must have its id. Are some ids blank, or is the corpus shuffled?"
        )
    if data.validation_sets and not any(held_out.documents for held_out in sets[: len(data.validation_sets)]):
        log.warning("data.valid does not say which sentences belong together, so it is translated without context")


def _check_some_are_left(count: int, report: Report) -> None:
    if not count:
        raise UserError(f"data.train has nothing to train on: {report.summary()}")


def _progress(pairs: Iterable[Pair], label: str, workers: Workers) -> Iterator[Pair]:
    """Return the same pairs, counted by a progress bar if this is the first worker and it has a terminal."""
    disable = True if workers.rank > 0 else None  # None leaves it to tqdm
    return iter(tqdm(pairs, label, unit=" rows", unit_scale=True, leave=False, disable=disable))

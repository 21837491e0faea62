"""Text to a data folder: a tokenizer, shuffled shards, the validation set, a report and a manifest."""

import logging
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
from manyheads.data.prepare.cleaning import Unseen, clean_text, for_training, hold_out
from manyheads.data.prepare.report import REPORT_FILE, Report
from manyheads.data.prepare.shuffle import Pair, ShuffledPairs
from manyheads.data.task_data import TaskData
from manyheads.data.tokenizers.base import TOKENIZER_FILE, with_prefix
from manyheads.errors import UserError
from manyheads.files import sha256_of_file, sync, write_text
from manyheads.wording import plural, shortened
from manyheads.workers import Workers

log = logging.getLogger(__name__)

_TOKENIZER_SAMPLE_PAIRS = 500_000
_TOKENIZER_SAMPLE_CHARACTERS = 200 << 20
_RATIO_SAMPLE_PAIRS, _FEWEST_RATIO_PAIRS = 2000, 20
_EVEN_ENOUGH = 1.2  # up to this ratio, two sides count as equally long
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
    """Every worker reads all the text, and cleans and encodes its share. The bytes are the same for any count."""
    from manyheads.data.shards import BLOCK_EXAMPLES, set_aside, write_shards  # WebDataset brings in torch: seconds

    corpora, report, scratch = training_corpora(data), Report(), folder / "scratch"
    kind, held_out = corpora[0].task, [*validation_corpora(data), *evaluation_corpora(data).values()]
    size = workers.once(lambda: sum(corpus.size() for corpus in corpora) * _TEXT_BYTES_PER_FILE_BYTE)
    unseen = workers.once(lambda: Unseen((r for corpus in held_out for r in corpus.rows() if data.clean.overlap), kind))
    pairs = ShuffledPairs([corpus.prefix for corpus in corpora], data.clean.duplicates, data.seed, scratch, size)
    workers.once(scratch.mkdir)

    def whole_report() -> Report:
        return reduce(Report.take_in, workers.each(lambda: report), Report())

    def read() -> tuple[Counter[int], Counter[str]]:
        readers = workers.count if data.clean.duplicates else 1  # or the shuffle needs each pair's number among all
        found = Counter[str]()
        clean = clean_text(corpora, unseen, found, report, workers.rank, readers) if workers.rank < readers else ()
        return pairs.add(_progress(clean, "Reading", workers), workers.rank), found

    sizes, found = (sum(counts, Counter[Any]()) for counts in zip(*workers.each(read), strict=True))
    _check_some_are_left(sizes.total(), whole_report())
    labels = data.labels or kind.label_list(found)
    sets = workers.once(lambda: [corpus.held_out(labels) for corpus in held_out])
    held = workers.once(lambda: hold_out(pairs, data.valid) if isinstance(data.valid, int) else [])

    def write_small_files() -> int:
        """Return the count of characters that were added."""
        if data.valid:
            HeldOut.joined(_by_languages(held, corpora) or sets[: len(data.validation_sets)]).write(folder / VALID_FILE)
        by_corpus = [sizes[number] for number in range(len(corpora))]
        sample = partial(_sample, data, kind, pairs, by_corpus, held)
        if not given_tokenizer:
            log.info("Learning %d pieces", data.vocab_size)
        (folder / TOKENIZER_FILE).write_bytes(given_tokenizer or data.vocab_type.cls.learn_for(data, sample))
        added = _add_characters(data, folder / TOKENIZER_FILE, sample()) if adds_characters else 0
        sync(folder / TOKENIZER_FILE)
        return added

    added_characters = workers.once(write_small_files)
    task = kind.with_vocabulary(folder / TOKENIZER_FILE, labels, data.max_length)
    _warn_of_split_tags(data, task)
    if data.length_ratio == "auto" and data.clean.max_ratio and kind.target_is_text:
        task.usual_ratios = workers.once(
            lambda: _usual_ratios(for_training(pairs, held, kind, Report()), corpora, task)
        )
    report.place = (1,)
    kept = _progress(for_training(pairs, held, kind, Report() if workers.rank else report), "Encoding", workers)
    own = islice(enumerate(_chunks(kept, BLOCK_EXAMPLES)), workers.rank, None, workers.count)
    id_count = max(len(task.tokenizer), len(labels), data.max_length + 1)
    blocks = _blocks(own, corpora, task, BLOCK_EXAMPLES, report)
    aside = workers.each(lambda: set_aside(blocks, scratch / f"blocks-{workers.rank}", id_count))
    in_order = sorted(chain(*aside), key=lambda block: block.chunk)
    written = workers.each(lambda: write_shards(in_order, folder, workers.rank, workers.count))
    shards, report = sorted(chain(*written), key=lambda shard: (len(shard.name), shard.name)), whole_report()
    workers.once(lambda: shutil.rmtree(scratch))
    _check_some_are_left(report.kept.total(), report)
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
    names = [f"{corpus.key} ({', '.join(corpus.file_names) or 'synthetic'})" for corpus in corpora]
    workers.once(lambda: write_text(folder / REPORT_FILE, report.text(manifest.per_epoch, names)))
    workers.once(lambda: manifest.write(folder / MANIFEST_FILE))
    log.info(
        f"Prepared {manifest.examples:,} {kind.nouns.example}s with {manifest.target_tokens:,} target tokens; "
        f"{report.summary()}"
    )
    for name, quota in zip(names, manifest.per_epoch, strict=True):
        if not quota:
            log.warning("Nothing is left of %s", name)
    return manifest


def _by_languages(held: list[Pair], corpora: list[Corpus]) -> list[HeldOut]:
    rows: dict[tuple, list[tuple[str, ...]]] = defaultdict(list)
    for corpus, source, target, _ in held:
        rows[corpora[corpus].languages].append((with_prefix(corpora[corpus].prefix, source), target))
    return [
        HeldOut(rows=own, source_lang=first or "", target_lang=second or "") for (first, second), own in rows.items()
    ]


def _sample(data: DataSpec, kind: TaskData, pairs: ShuffledPairs, sizes: list[int], held: list[Pair]) -> Iterator[str]:
    """Yield the sentences to fit a vocabulary to. They are mixed as training will be, as far as no pair comes twice."""
    shares = quotas(data, sizes)
    room = [-(-_TOKENIZER_SAMPLE_PAIRS * share // sum(shares)) for share in shares]
    left, characters = sum(map(min, room, sizes)), 0
    for corpus, source, target, _ in for_training(pairs, held, kind, Report()):
        if room[corpus]:
            room[corpus], left, characters = room[corpus] - 1, left - 1, characters + len(source)
            yield from kind.sentences(with_prefix(data.prefix, source), target)
        if not left or characters > _TOKENIZER_SAMPLE_CHARACTERS:
            return


def _add_characters(data: DataSpec, path: Path, sentences: Iterable[str]) -> int:
    """Give the tokenizer at `path` a piece for each character of the sentences that it lacks, and count them."""
    tokenizer = data.vocab_type.build(path, data.task.cls.keeps_spacing)
    if not tokenizer.has_unknown:
        return 0
    found: set[str] = set()
    for sentence in sentences:
        found.update(unicodedata.normalize("NFKC", sentence))  # as these tokenizers do before they look a piece up
    characters = sorted(character for character in found if character.isprintable() and not character.isspace())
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
    for corpus, source, target, _ in islice(pairs, _RATIO_SAMPLE_PAIRS * len({each.languages for each in corpora})):
        samples[corpora[corpus].languages].append((source, target))
    ratios = {}
    for languages, rows in samples.items():
        lengths = Examples.from_pairs(rows, task.between(*languages).tokenizer).lengths
        ratio = float(np.median(lengths[:, 1] / lengths[:, 0]))
        if len(rows) >= _FEWEST_RATIO_PAIRS and max(ratio, 1 / ratio) > _EVEN_ENOUGH:
            ratios[languages] = ratio
    return ratios


def _warn_of_split_tags(data: DataSpec, task: TaskData) -> None:
    for tag, ids in zip(data.tags, task.tokenizer.encode(data.tags), strict=True):
        if len(ids) != 1:
            log.warning("The tag %s is not one piece of this tokenizer, but %s", tag, task.tokenizer.pieces(ids))
    for words in task.tokenizer.unknown_words([data.prefix or ""]).values():
        log.warning("The tokenizer does not know all of %r, in data.prefix", words[0])


def _chunks(pairs: Iterable[Pair], size: int) -> Iterator[list[Pair]]:
    """Each is of one corpus."""
    waiting: dict[int, list[Pair]] = defaultdict(list)
    characters: Counter[int] = Counter()
    for pair in pairs:
        waiting[pair.corpus].append(pair)
        characters[pair.corpus] += len(pair.source)
        if len(waiting[pair.corpus]) == size or characters[pair.corpus] > _CHUNK_CHARACTERS:
            del characters[pair.corpus]
            yield waiting.pop(pair.corpus)
    yield from waiting.values()


def _blocks(
    chunks: Iterable[tuple[int, list[Pair]]], corpora: list[Corpus], task: TaskData, size: int, report: Report
) -> Iterator[tuple[int, int, Examples]]:
    """Each comes with the numbers of its chunk and its corpus. It has fewer than `size` examples if they are long."""
    for number, chunk in chunks:
        corpus, report.place = chunk[0].corpus, (2, number)
        originals = len(chunk)
        chunk = augmented(chunk, task.data.augment, (task.data.seed, number))
        report.added[corpus] += len(chunk) - originals
        examples = task.between(*corpora[corpus].languages).for_training(chunk, corpora[corpus].prefix, report)
        report.keep(corpus, examples.lengths)
        _note_unknown(chunk, task, report)
        step = fewer_if_long(size, examples.lengths.max(axis=1, initial=0).sum() / max(len(examples), 1))
        for start in range(0, len(examples), step):
            yield number, corpus, examples.between(start, start + step)


def _note_unknown(pairs: list[Pair], task: TaskData, report: Report) -> None:
    """A pair is as harmed as its worse side."""
    shares: dict[int, float] = {}
    sides = [[pair.source for pair in pairs], [pair.target for pair in pairs if task.target_is_text]]
    for are_targets, texts in enumerate(sides):
        for row, words in task.tokenizer.unknown_words(texts, bool(are_targets)).items():
            shares[row] = max(shares.get(row, 0), len(words) / len(texts[row].split()))
    for row in sorted(shares):
        report.harm("unknown", pairs[row], shares[row])


def _check_some_are_left(count: int, report: Report) -> None:
    if not count:
        raise UserError(f"data.train has nothing to train on: {report.summary()}")


def _progress(pairs: Iterable[Pair], label: str, workers: Workers) -> Iterator[Pair]:
    return iter(tqdm(pairs, label, unit=" rows", unit_scale=True, leave=False, disable=workers.rank > 0 or None))

"""Text to a data folder: a tokenizer, shuffled shards, the validation set, a report and a manifest."""

import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from manyheads.config.schema import DataConfig
from manyheads.data.corpora.corpus import Corpus, evaluation_corpora, training_corpora, validation_corpora
from manyheads.data.examples import Examples, fewer_if_long
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest
from manyheads.data.prepare.cleaning import Unseen, clean_text, for_training, hold_out
from manyheads.data.prepare.report import REPORT_FILE, Report
from manyheads.data.prepare.shuffle import Pair, ShuffledPairs
from manyheads.data.task_data import TaskData
from manyheads.data.tokenizers.base import TOKENIZER_FILE, with_prefix
from manyheads.errors import UserError
from manyheads.files import sha256_of_file, sync, write_text

log = logging.getLogger(__name__)

_TOKENIZER_SAMPLE_PAIRS = 500_000
_TOKENIZER_SAMPLE_CHARACTERS = 200 << 20
_CHUNK_CHARACTERS = 4 << 20
_TEXT_BYTES_PER_FILE_BYTE = 4  # as if every file were compressed


def build(data: DataConfig, folder: Path, given_tokenizer: bytes | None, made_from: dict[str, Any]) -> Manifest:
    from manyheads.data.shards import BLOCK_EXAMPLES, write_shards  # WebDataset brings in torch: seconds

    corpora, report = training_corpora(data), Report()
    kind, found = corpora[0].task, Counter[str]()
    held_out = [*validation_corpora(data), *evaluation_corpora(data).values()]
    unseen = Unseen((row for corpus in held_out for row in corpus.rows() if data.clean.overlap), kind)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        pairs = ShuffledPairs(
            _progress(clean_text(corpora, unseen, found, report), "Reading"),
            [corpus.prefix for corpus in corpora],
            data.clean.duplicates,
            data.seed,
            Path(scratch),
            sum(corpus.size() for corpus in corpora) * _TEXT_BYTES_PER_FILE_BYTE,
        )
        _check_some_are_left(sum(pairs.sizes), report)
        labels = data.labels or kind.label_list(found)
        sets = [corpus.held_out(labels) for corpus in held_out]
        held = hold_out(pairs, data.valid) if isinstance(data.valid, int) else []
        if data.valid:
            rows = [(with_prefix(corpora[corpus].prefix, source), target) for corpus, source, target in held]
            (HeldOut(rows=rows, target_lang=data.target_lang or "") if held else sets[0]).write(folder / VALID_FILE)

        (folder / TOKENIZER_FILE).write_bytes(given_tokenizer or _learn(data, kind, pairs, held))
        sync(folder / TOKENIZER_FILE)
        task = kind.with_vocabulary(folder / TOKENIZER_FILE, labels, data.max_length)
        _warn_of_split_tags(data, task)
        kept = _progress(for_training(pairs, held, kind, report), "Encoding")
        id_count = max(len(task.tokenizer), len(labels), data.max_length + 1)
        shards = write_shards(_blocks(kept, corpora, task, BLOCK_EXAMPLES, report), folder, id_count)
    _check_some_are_left(report.kept.total(), report)
    report.check_loss(data.max_lost)
    manifest = Manifest(
        made_from=made_from,
        task=data.task.name,
        labels=labels,
        vocab_size=len(task.tokenizer),
        tokenizer_sha256=sha256_of_file(folder / TOKENIZER_FILE),
        examples=report.kept.total(),
        per_epoch=quotas(data, [report.kept[number] for number in range(len(corpora))]),
        source_tokens=report.tokens[0],
        target_tokens=task.targets_an_epoch(*report.tokens),
        longest=report.longest,
        dropped=report.dropped,
        kept_apart=[entry.fingerprint for entry in sets] if data.clean.overlap else [],
        shards=shards,
    )
    write_text(folder / REPORT_FILE, report.text(manifest.per_epoch))
    manifest.write(folder / MANIFEST_FILE)
    log.info(
        f"Prepared {manifest.examples:,} {kind.unit}s with {manifest.target_tokens:,} target tokens; {report.summary()}"
    )
    for corpus, quota in zip(corpora, manifest.per_epoch, strict=True):
        if not quota:
            log.warning("Nothing is left of %s", corpus.key)
    return manifest


def quotas(data: DataConfig, sizes: Sequence[int]) -> list[int]:
    """Each corpus's pairs in an epoch: as weight x size^(1 / temperature), where weight 1 sees the largest once."""
    largest = max(sizes)
    return [
        max(round(entry.weight * largest * (size / largest) ** (1 / data.temperature)), 1) if size else 0
        for entry, size in zip(data.train, sizes, strict=True)
    ]


def _learn(data: DataConfig, kind: TaskData, pairs: ShuffledPairs, held: list[Pair]) -> bytes:
    """From a sample that is mixed as training will be, as far as it can be with no pair twice."""
    shares = quotas(data, pairs.sizes)
    room = [-(-_TOKENIZER_SAMPLE_PAIRS * share // sum(shares)) for share in shares]

    def sample() -> Iterator[str]:
        left, characters = sum(map(min, room, pairs.sizes)), 0
        for corpus, source, target in for_training(pairs, held, kind, Report()):
            if room[corpus]:
                room[corpus], left, characters = room[corpus] - 1, left - 1, characters + len(source)
                yield from kind.sentences(with_prefix(data.prefix, source), target)
            if not left or characters > _TOKENIZER_SAMPLE_CHARACTERS:
                return

    log.info("Learning %d pieces", data.vocab_size)
    return data.vocab_type.cls.learn(sample(), data.vocab_size, data.tags, kind.keeps_spacing, data.vocab_type.settings)


def _warn_of_split_tags(data: DataConfig, task: TaskData) -> None:
    for tag, ids in zip(data.tags, task.tokenizer.encode(data.tags), strict=True):
        if len(ids) != 1:
            log.warning("The tag %s is not one piece of this tokenizer, but %s", tag, task.tokenizer.pieces(ids))
    for words in task.tokenizer.unknown_words([data.prefix or ""]).values():
        log.warning("The tokenizer does not know all of %r, in data.prefix", words[0])


def _blocks(
    pairs: Iterable[Pair], corpora: list[Corpus], task: TaskData, size: int, report: Report
) -> Iterator[tuple[int, Examples]]:
    """Each is of one corpus, and comes with its number. It has fewer than `size` examples if they are long."""

    def chunks() -> Iterator[list[Pair]]:
        waiting: dict[int, list[Pair]] = defaultdict(list)
        characters: Counter[int] = Counter()
        for pair in pairs:
            waiting[pair.corpus].append(pair)
            characters[pair.corpus] += len(pair.source)
            if len(waiting[pair.corpus]) == size or characters[pair.corpus] > _CHUNK_CHARACTERS:
                del characters[pair.corpus]
                yield waiting.pop(pair.corpus)
        yield from waiting.values()

    for chunk in chunks():
        number = chunk[0].corpus
        examples = task.for_training(chunk, corpora[number].prefix, report)
        report.keep(number, examples.lengths)
        _note_unknown(chunk, task, report)
        step = fewer_if_long(size, examples.lengths.max(axis=1, initial=0).sum() / max(len(examples), 1))
        for start in range(0, len(examples), step):
            yield number, examples.between(start, start + step)


def _note_unknown(pairs: list[Pair], task: TaskData, report: Report) -> None:
    """A pair is as harmed as its worse side."""
    shares: dict[int, float] = {}
    sides = [[pair.source for pair in pairs], [pair.target for pair in pairs if task.target_is_text]]
    for texts in sides:
        for row, words in task.tokenizer.unknown_words(texts).items():
            shares[row] = max(shares.get(row, 0), len(words) / len(texts[row].split()))
    for row in sorted(shares):
        report.harm("unknown", pairs[row], shares[row])


def _check_some_are_left(count: int, report: Report) -> None:
    if not count:
        raise UserError(f"data.train has nothing to train on: {report.summary()}")


def _progress(pairs: Iterable[Pair], label: str) -> Iterator[Pair]:
    return iter(tqdm(pairs, label, unit=" rows", unit_scale=True, leave=False, disable=None))

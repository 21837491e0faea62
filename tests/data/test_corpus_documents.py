"""Which rows of a corpus belong together, and the contexts that preparing makes of that."""

import json
from itertools import groupby
from pathlib import Path

import pytest
from support.harness import manyheads, refused, write_pairs

from manyheads.config.loading import load_config
from manyheads.data import shards
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.manifest import HeldOut, Manifest
from manyheads.data.tokenizers.base import EOS
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.errors import UserError

DOCUMENTS = {"a": [("One.", "Eins."), ("Two.", "Zwei.")], "b": [("Three.", "Drei.")], "c": [("Go.", "Los.")] * 2}
ROWS = [(name, *pair) for name, pairs in DOCUMENTS.items() for pair in pairs]


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def config_of(entry, **data):
    return {"extends": "tiny", "data": {"source_lang": "en", "target_lang": "de", "train": [entry], **data}}


def documents_in(entry, **data):
    (corpus,) = training_corpora(load_config(config_of(entry, **data)).resolved_data)
    if not corpus.documents:
        return None
    rows = [pair for pair in zip(corpus.documents.numbers(), corpus.rows(), strict=True) if any(pair[1])]
    return [[row for _, row in run] for _, run in groupby(rows, lambda pair: pair[0])]


@pytest.fixture
def files():
    write("named.tsv", ["Doc ID\ten\tde", *map("\t".join, ROWS)])
    write("other.csv", ["talk;de;en", *(f"{name};{de};{en}" for name, en, de in ROWS)])
    write("bare.tsv", map("\t".join, ROWS))
    write("rows.jsonl", (json.dumps({"docid": ord(name), "en": en, "de": de}) for name, en, de in ROWS))
    write(
        "gaps.tsv", ["en\tde", *(line for pairs in DOCUMENTS.values() for line in (*map("\t".join, pairs), "", "\t"))]
    )
    write_pairs(Path("plain"), [row[1:] for row in ROWS])
    write("plain.docs", [*(f"news\t{name}" for name, *_ in ROWS), ""])
    write_pairs(Path("gaps"), [pair for pairs in DOCUMENTS.values() for pair in (*pairs, ("", ""))])
    for name, pairs in DOCUMENTS.items():
        write_pairs(Path(f"part-{name}"), pairs)

    def segments(pairs, side):
        return "".join(f'<seg id="{number}">{pair[side]}</seg>' for number, pair in enumerate(pairs, 1))

    whole = (
        f'<doc id="{name}"><src lang="en">{segments(pairs, 0)}</src><ref lang="de">{segments(pairs, 1)}</ref></doc>'
        for name, pairs in DOCUMENTS.items()
    )
    write("wmt.xml", [f"<dataset>{''.join(whole)}</dataset>"])  # on one line
    for side, lang in enumerate(("en", "de")):
        write(
            f"old.{lang}.sgm",
            (f'<doc docid="{name}">{segments(pairs, side)}</doc>' for name, pairs in DOCUMENTS.items()),
        )
        talks = (("<url>x</url>", "<title>y</title>", *(pair[side] for pair in pairs)) for pairs in DOCUMENTS.values())
        write(f"train.tags.{lang}", (line for talk in talks for line in talk))


OWN_IDS = [
    {"path": "named.tsv"},
    {"path": "rows.jsonl"},
    {"path": "wmt.xml"},
    {"source": "old.en.sgm", "target": "old.de.sgm"},
    {"source": "train.tags.en", "target": "train.tags.de"},
]
NAMED = [
    {"path": "other.csv", "document_column": "Talk"},
    {"path": "bare.tsv", "columns": [2, 3], "document_column": 1},
    {"path": "gaps.tsv", "documents": "paragraphs"},
    {"source": "gaps.en", "target": "gaps.de", "documents": "paragraphs"},
    {"source": "plain.en", "target": "plain.de", "document_ids": "plain.docs"},
    {"source": "part-*.en", "target": "part-*.de", "documents": "files"},
]


@pytest.mark.parametrize("entry", [*NAMED, *(entry | {"documents": "ids"} for entry in OWN_IDS)], ids=str)
def test_every_way_to_say_it_gives_the_same_documents(files, entry):
    assert documents_in(entry) == list(DOCUMENTS.values())
    assert documents_in(entry | {"rows": [2, 2]}) == [[("Two.", "Zwei.")]]


@pytest.mark.parametrize("entry", OWN_IDS, ids=str)
def test_ids_in_the_files_count_by_themselves_only_where_there_is_context(files, entry):
    assert documents_in(entry, context=8) == list(DOCUMENTS.values())
    assert documents_in(entry) is None
    assert documents_in(entry | {"documents": "lines"}, context=8) is None


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "other.csv", "documents": "ids"}, "has no ids of documents"),
        ({"path": "other.csv", "document_column": "speech"}, "`document_column` must name one column .* speech"),
        ({"path": "rows.jsonl", "documents": "paragraphs"}, "is for plain text and tables"),
        ({"source": "plain.en", "target": "plain.de", "document_column": "a"}, "is for one table"),
        ({"source": "plain.en", "target": "plain.de", "document_ids": "part-a.en"}, "has none for .*line 3"),
        ({"source": "part-a.en", "target": "part-a.de", "document_ids": "plain.docs"}, "has more than these 2"),
        ({"path": "named.tsv", "documents": "files", "document_column": "a"}, "only one of"),
    ],
)
def test_documents_that_cannot_be_told_are_refused(files, entry, message):
    with pytest.raises(UserError, match=message):
        documents_in(entry)


def prepare(rows, *overrides, run=manyheads, **data):
    write("train.tsv", ["document\ten\tde", *map("\t".join, rows)])
    settings = {"vocab_size": 300, "dir": "data", "context": 64, "context_share": 1, "check_languages": False} | data
    Path("run.yaml").write_text(json.dumps(config_of({"path": "train.tsv"}, **settings)))
    return run("prepare", "run.yaml", *overrides)


def stored_sources():
    """Each source's texts between end tokens, by the first of them."""
    tokenizer = SentencePiece(Path("data/tokenizer.model"))
    found = {}
    for shard in Manifest.of(Path("data")).shards:
        for block in shard.blocks:
            source = shards.read_block(Path("data"), shard.name, block).source
            for start, length in zip(source.starts, source.lengths, strict=True):
                runs = groupby(source.tokens[start : start + length].tolist(), EOS.__eq__)
                first, *context = [tokenizer.decode(list(ids)) for is_end, ids in runs if not is_end]
                found[first] = context
    return found


def numbered_rows(documents=30, length=4):
    return [(f"d{d}", f"text {d} line {n}", f"Text {d} Zeile {n}") for d in range(documents) for n in range(length)]


def test_a_context_has_the_nearest_sentences_and_reaches_across_no_gap():
    rows = numbered_rows()
    rows[5] = ("d1", "text 1 line 1", "")
    write("valid.tsv", ["en\tde", "text 2 line 1\tanders"])
    prepare(rows, "data.valid.path=valid.tsv")
    found = stored_sources()
    assert found["text 0 line 2"] == ["Text 0 Zeile 1", "text 0 line 1", "Text 0 Zeile 0", "text 0 line 0"]
    assert found["text 1 line 0"] == found["text 1 line 2"] == found["text 2 line 2"] == []
    assert found["text 1 line 3"] == ["Text 1 Zeile 2", "text 1 line 2"]


def test_a_context_keeps_to_its_tokens_its_side_and_its_share():
    prepare(numbered_rows(50, 9), context=12, context_sides="source", context_share=0.5)
    found = stored_sources()
    assert 160 < sum(map(bool, found.values())) < 240
    assert not any("Zeile" in text for context in found.values() for text in context)
    tokenizer = SentencePiece(Path("data/tokenizer.model"))
    assert Manifest.of(Path("data")).longest == max(map(len, tokenizer.encode(list(found)))) + 1 + 12


def test_held_out_validation_takes_whole_documents_that_no_context_has():
    rows = numbered_rows()
    rows += [("again", *rows[place][1:]) for place in range(0, len(rows), 4)] + [("again", "the last", "Das letzte")]
    prepare(rows, valid=10, context=250)
    valid = HeldOut.read(Path("data/valid.json"))
    held = [
        [row for row, _ in run] for _, run in groupby(zip(valid.rows, valid.documents, strict=True), lambda x: x[1])
    ]
    whole = [[row[1:] for row in run] for _, run in groupby(rows, lambda row: row[0])]
    assert len(held) == 3 and all(document in whole for document in held)
    seen = {text for source, context in stored_sources().items() for text in (source, *context)}
    assert "the last" in seen and seen.isdisjoint(text for row in valid.rows for text in row)


def test_a_held_out_document_may_be_longer_than_was_asked_and_is_parted_at_its_gaps():
    rows = [(name, en, "" if en.endswith("line 5") else de) for name, en, de in numbered_rows(length=12)]
    prepare(rows, valid=3)
    assert HeldOut.read(Path("data/valid.json")).documents == [0] * 5 + [1] * 6


def test_a_corpus_that_is_one_document_gives_single_pairs_to_validate_on():
    assert "from 1 document" in prepare(numbered_rows(1, 120), valid=3).err
    valid = HeldOut.read(Path("data/valid.json"))
    assert (len(valid.rows), valid.documents) == (3, [])
    message = prepare(numbered_rows(1, 120), "train.best_by=document_bleu", valid=3, run=refused)
    assert "needs a data.valid that says which sentences belong together" in message


def test_context_without_any_neighbours_is_refused():
    assert "is the corpus shuffled?" in prepare(sorted(numbered_rows(), key=lambda row: row[1][-1]), run=refused)
    message = prepare(numbered_rows(), "data.train.0.documents=lines", run=refused)
    assert "needs a corpus in data.train that says which sentences belong together" in message


def test_a_real_iwslt_set_has_its_talks(public_data):
    stem = public_data / "real-files" / "IWSLT17.TED.dev2010.en-de"
    talks = documents_in({"source": f"{stem}.en.xml.gz", "target": f"{stem}.de.xml.gz", "documents": "ids"})
    assert (len(talks), sum(map(len, talks))) == (8, 888)

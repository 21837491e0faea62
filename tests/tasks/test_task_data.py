"""Each task's files as people have them, and the examples that are made of them."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.harness import manyheads, refused, tar
from support.toy_tasks import sentences, tags_of, write_task

from manyheads.config.corpora import Reading
from manyheads.config.loading import load_config
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.rows import read_rows
from manyheads.data.corpora.tagged_words import WORDS
from manyheads.data.loader.order import Order
from manyheads.data.manifest import Manifest
from manyheads.data.prepare import building
from manyheads.data.prepare.data_folder import prepare
from manyheads.data.task_data import task_of
from manyheads.data.tokenizers.base import EOS
from manyheads.errors import UserError
from manyheads.tasks import language_modeling

pytestmark = pytest.mark.quick


def rows(task, name, content, *settings):
    Path(name).write_bytes(content.encode())
    config = load_config("tiny", [f"task={task}", f"data.train.0.path={name}", *settings])
    return list(training_corpora(config.resolved_data)[0].rows())


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", '\ufefftext,category\r\n"Hi, ""you""",1\r\n\r\n"two\nlines",true\r\n', []),
        ("a.csv", 'id;Label;Sentence\n7;1;"Hi, ""you"""\n8;true;two lines', []),
        ("a.tsv", 'Hi, "you"\t1\ntwo lines\ttrue\n', []),
        ("a.tsv", 'x\ty\n1\tHi, "you"\ntrue\ttwo lines\n', ["data.train.0.columns=[y, x]"]),
        ("a.jsonl", '{"text": "Hi, \\"you\\"", "label": 1}\n\n{"label": true, "text": "two\\nlines"}\n', []),
    ],
)
def test_labelled_texts(name, content, settings):
    assert rows("classification", name, content, *settings) == [('Hi, "you"', "1"), ("two lines", "true")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "New\tB\nYork\tI\n\t\n#\tO\n"),
        ("a.txt", "-DOCSTART- -X- O\r\n\r\nNew NNP B\r\nYork  NNP I \r\n\r\n\r\n# # O"),
        ("a.conllu", "# text = x\n1-2\tNY\t_\t_\n1\tNew\t_\tB\n2\tYork\t_\tI\n2.1\tx\t_\t_\n\n1\t#\t_\tO\n"),
        ("a.jsonl", '{"tokens": ["New", "York"], "ner_tags": ["B", "I"]}\n{"tokens": ["#"], "ner_tags": ["O"]}'),
        ("a.csv", "words,tags\nNew York,B I\n#,O\n"),
        ("a.csv", """tokens,tags\n"['New', ""York""]",['B' 'I']\n['#'],['O']\n"""),
        ("a.tsv", "Word\tTag\nNew\tB\nYork\tI\n\n#\tO\n"),
        ("a.txt", "New York\tB I\n\n#\tO\n"),
        ("a.iob2", "# sent_id = 1\nNew _ B\nYork _ I\n\n# id 2\n# _ O\n"),
    ],
)
def test_tagged_sentences(name, content):
    assert rows("tagging", name, content) == [("New York", "B I"), ("#", "O")]


@pytest.mark.parametrize(
    ("content", "symbols"),
    [
        ("( (S\n  (NP-SBJ=2 (NN a))\n  (S (NP (-NONE- *T*-1))) (-LRB- -LRB-)) )", "(S (NP NN ) -LRB- )"),
        ("(ROOT (NN a) (NP (NN -LRB-)))", "(TOP NN (NP NN ) )"),
        ("(TOP (NP (NN a)) (NP (NN -LRB-)))", "(TOP (NP NN ) (NP NN ) )"),
    ],
)
def test_trees(content, symbols):
    assert rows("parsing", "a.txt", content) == [("a -LRB-", symbols)]


@pytest.mark.parametrize(
    ("documents", "expected"),
    [("files", ["a  b\n\tc\n\nd\n"]), ("paragraphs", ["a  b\n\tc\n", "d\n"]), ("lines", ["a  b\n", "\tc\n", "d\n"])],
)
def test_documents_keep_their_spacing(documents, expected):
    settings = (f"data.train.0.documents={documents}", "data.train.0.rows=[2, 5]")
    assert [text for text, _ in rows("language_modeling", "a.txt", "x\na  b\n\tc\n\nd\ny", *settings)] == expected


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("parsing", "a.mrg", "(S (NN a))\n(S (NP (NN a))\n(S (NN b))", "a.mrg, line 2: this tree lacks 1 closing"),
        ("parsing", "a.mrg", "(S (NN a))\n(S\n  (NN a)", "a.mrg, line 2: this tree lacks"),
        ("parsing", "a.mrg", "(S (NN a))\n(S (NN a)))", r"a.mrg, line 2 has a \) too many"),
        ("parsing", "a.mrg", "(S (NN a))\nA sentence.", "a.mrg, line 2 has 'A' outside"),
        ("parsing", "a.mrg", "(S\n (NP the dog))", r"a.mrg, line 2: `\( NP the dog` is neither"),
        ("parsing", "a.mrg", "(S (NN a) b)", "a.mrg, line 1: `b"),
        ("parsing", "a.mrg", "(S (NN a) ())", "a.mrg, line 1"),
        ("parsing", "a.mrg", "(S (NN a) (NP))", "a.mrg, line 1"),
        ("parsing", "a.mrg", "\n( (-NONE- *))", "a.mrg, line 2: this tree has no words"),
        ("tagging", "a.conll", "a\tO\n\nb\tO\nc\n", "a.conll, line 4 has 1 column, where 2"),
        ("tagging", "a.conll", "a\tO\nb\tX\tO\n", "a.conll, line 2 has 3 columns"),
        ("tagging", "a.conll", "a\tO\n\nb\tO\nc\tB\n", "a.conll, line 4: the label 'B' is unknown"),
        ("tagging", "a.jsonl", '\n{"words": ["a", "b"], "tags": ["O"]}', "a.jsonl, line 2 has 2 words but 1 tags"),
        ("classification", "a.csv", 'text,label\n"a\nb",O\nc,B\n', "a.csv, line 4: the label 'B' is unknown"),
        ("classification", "a.csv", "text,label\na,O\nb,c,O\nd,O\n", "a.csv, line 3 has 3 cells"),
        ("classification", "a.csv", "text,kind\na,O\n", "a.csv, line 1: cannot find text and label"),
        ("language_modeling", "a.csv", "id,body\n1,a\n2,b\n", "a.csv, line 1: cannot find text"),
        ("classification", "a.jsonl", '{"text": "a", "label": ["O"]}', "a.jsonl, line 1: label is not text"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(task, name, content, message):
    with pytest.raises(UserError, match=message):
        rows(task, name, content, *["data.labels=[O]"] * (task in ("tagging", "classification")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("task=parse", "task=parse must be one of"),
        ("task=tagging model.encoder_layers=0", "needs model.encoder_layers"),
        ("task=tagging train.best_by=bleu", "must be one of loss, span_f1"),
        ("task=tagging data.prefix=a", "data.prefix is not for task=tagging"),
        ("task=parsing data.train.0.source=a data.train.0.target=b", "reads one file"),
        ("task=classification data.train.0.path=a data.train.0.columns=[a,b,c]", "reads 2 columns"),
        ("model.global_tokens=1", "also set model.window"),
        ("model.labels=3", "data.labels"),
    ],
)
def test_settings_that_do_not_suit_the_task_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", settings.split())


def test_a_few_sentences_of_one_length_are_not_taken_for_conll():
    Path("a.txt").write_text("the dog runs\n\nthe cat sits\n")
    found = read_rows(Input(Path("a.txt")), [Side(WORDS)], Reading(), keep_all=True)
    assert list(found) == [("the dog runs",), ("",), ("the cat sits",)]


def test_a_text_file_in_an_archive_is_a_document():
    Path("a.tar").write_bytes(tar({"a.txt": b"a\n\na\n"}))
    config = load_config("tiny", ["task=language_modeling", "data.train.0.path=a.tar"])
    assert [text for text, _ in training_corpora(config.resolved_data)[0].rows()] == ["a\n\na\n"]


def test_texts_in_the_place_of_labels_are_refused():
    config = write_task(".", "classification")
    assert "labels that come once each" in refused("prepare", config, "data.train.0.columns=[category, text]")


def test_a_tokenizer_from_another_task_keeps_a_language_models_spaces(small):
    tokenizer = (
        task_of(DataSpec(task="language_modeling"))
        .with_vocabulary(small.parent / "data/tokenizer.model", [], 9)
        .tokenizer
    )
    assert tokenizer.decode(tokenizer.encode([text := "if a:\n    b  = 1 \n"])[0]) == text


def test_a_label_that_training_lacks_is_refused_before_training_and_after():
    config = write_task(".", "classification")
    Path("new.csv").write_text("text,label\nthe dog,plain\nthe cat,odd\n")
    assert "new.csv, line 3: the label 'odd'" in refused("prepare", config, "data.test.new.path=new.csv")
    manyheads("prepare", config)
    assert "new.csv, line 3: the label 'odd'" in refused("run", config, "data.test.new.path=new.csv")
    assert "a different task" in refused("prepare", config, "task=masked_language_modeling")


def prepared(task, *settings):
    config = load_config(write_task(".", task), settings)
    manifest = prepare(config.resolved_data, config.data_dir)
    task = task_of(config.resolved_data).with_vocabulary(
        config.data_dir / "tokenizer.model", manifest.labels, config.data.max_length
    )
    return task, Order(config.data_dir, config.seed, config.resolved_data).windows(0)


def split(side):
    return [part.tolist() for part in np.split(side.tokens, side.starts[1:])]


def test_packed_documents_fill_their_contexts_and_lose_nothing():
    task, windows = prepared("language_modeling")
    examples, _ = next(windows)
    assert set(examples.target.lengths[:-1]) == {30}
    tokens = examples.target.tokens
    documents = [
        task.tokenizer.decode(ids[:-1].tolist()) for ids in np.split(tokens, np.flatnonzero(tokens == EOS) + 1)
    ]
    assert sorted(documents[:-1]) == sorted(f"{text}\n" for text in sentences("train"))


def test_a_long_document_is_read_in_passages_and_no_context_joins_two(monkeypatch):
    monkeypatch.setattr(language_modeling, "PASSAGE_CHARACTERS", 500)
    monkeypatch.setattr(building, "_CHUNK_CHARACTERS", 3000)
    task, windows = prepared("language_modeling", "data.train.0.documents=files")
    contexts = split(next(windows)[0].target)
    whole = Path("train.txt").read_text()
    texts = [task.tokenizer.decode(ids) for ids in contexts if EOS not in ids]
    assert all(text in whole for text in texts)
    assert sum(len(task.tokenizer.decode(ids)) for ids in contexts) == len(whole)
    assert len(Manifest.of(Path("data")).shards[0].blocks) > 2


def test_masks_are_berts_and_new_in_each_epoch():
    task, windows = prepared("masked_language_modeling", "data.mask_rate=0.4")
    epochs = [next(windows)[0] for _ in range(3)]
    fates = []
    for examples in epochs:
        texts = []
        for ids, spans in zip(split(examples.source), split(examples.target), strict=True):
            assert spans and ids[-1] == EOS
            for label, place, _ in spans:
                fates.append(
                    "masked" if ids[place] == task.tokenizer.mask else "kept" if ids[place] == label else "other"
                )
                ids[place] = label
            texts.append(task.tokenizer.decode(ids))
        assert sorted(texts) == sorted(sentences("train"))
    words = sum(len(examples.source.tokens) - len(examples) for examples in epochs)
    assert len(fates) / words == pytest.approx(0.4, abs=0.02)
    assert [fates.count(fate) / len(fates) for fate in ("masked", "other")] == pytest.approx([0.8, 0.1], abs=0.02)
    assert split(epochs[0].source) != split(epochs[1].source)


@pytest.mark.parametrize("settings", [["data.max_length=8"], ["data.subword_dropout=0.3"]], ids=str)
def test_each_tag_stays_with_its_word_when_sentences_are_divided_or_pieces_split(settings):
    task, windows = prepared("tagging", *settings)
    examples, _ = next(windows)
    found = [
        (task.tokenizer.decode(ids[start:stop]), task.labels[tag])
        for ids, spans in zip(split(examples.source), split(examples.target), strict=True)
        for tag, start, stop in spans
    ]
    wanted = [pair for words in map(str.split, sentences("train")) for pair in zip(words, tags_of(words), strict=True)]
    assert sorted(found) == sorted(wanted)
    stored = json.loads(Path("data/manifest.json").read_text())
    assert stored["examples"] > 300 or len(examples.source.tokens) > 1.1 * stored["source_tokens"]

"""A simple baseline for a recipe, from the same split, and scored as its model is.

python benchmarks/baselines.py RUN_DIR
"""

import lzma
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import sentencex

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import evaluation_corpora, training_corpora
from manyheads.data.corpora.inputs import Row
from manyheads.data.manifest import VALID_FILE, HeldOut
from manyheads.data.task_data import task_of
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.metrics.base import measure
from manyheads.metrics.brackets import bracket_scores
from manyheads.metrics.labels import label_scores, tagging_scores


def xz(_: Config, train: list[Row], test: list[Row]) -> dict[str, float]:
    def size(rows: list[Row]) -> int:
        return len(lzma.compress("".join(text for text, _ in rows).encode(), preset=9 | lzma.PRESET_EXTREME))

    count = sum(len(text.encode()) for text, _ in test)
    return {
        "xz -9e, bits per byte": 8 * size(test) / count,
        "xz -9e after the training text, bits per byte": 8 * (size(train + test) - size(train)) / count,
    }


def commonest_piece(config: Config, train: list[Row], test: list[Row]) -> dict[str, float]:
    task = task_of(config.resolved_data).with_vocabulary(config.data_dir / TOKENIZER_FILE, [], config.data.max_length)
    counts = np.ones(len(task.tokenizer))
    for ids in task.tokenizer.encode([row[0] for row in train]):
        np.add.at(counts, ids, 1)
    masked = task.for_scoring(test).labels
    return {
        "the commonest piece, accuracy": 100 * (masked == counts.argmax()).mean(),
        "the pieces' frequencies, perplexity": np.exp(-np.log(counts[masked] / counts.sum()).mean()),
    }


def tf_idf(config: Config, train: list[Row], test: list[Row]) -> dict[str, float]:
    """Words and pairs of words, with the strength of regularisation chosen on the validation set."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    valid = HeldOut.read(config.data_dir / VALID_FILE)
    models = [
        make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LogisticRegression(C=c, max_iter=300))
        for c in (1, 10, 100)
    ]
    for model in models:
        model.fit(*zip(*train, strict=True))
    best = max(models, key=lambda model: model.score(valid.sources, valid.references[0]))
    scores = label_scores(best.predict([text for text, _ in test]).tolist(), [label for _, label in test])
    return {f"TF-IDF with logistic regression, {name}": scores[name] for name in ("accuracy", "f1")}


def commonest_tag(_: Config, train: list[Row], test: list[Row]) -> dict[str, float]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for words, tags in train:
        for word, tag in zip(words.split(), tags.split(), strict=True):
            counts[word][tag] += 1
    overall = Counter(tag for _, tags in train for tag in tags.split())
    results = {}
    for title, known in {"the commonest tag": {}, "each word's commonest tag": counts}.items():
        found = [[known.get(word, overall).most_common(1)[0][0] for word in words.split()] for words, _ in test]
        scores = tagging_scores(found, [tags.split() for _, tags in test])
        results |= {f"{title}, {name}": scores[name] for name in ("span_f1", "accuracy")}
    return results


def right_branching(_: Config, train: list[Row], test: list[Row]) -> dict[str, float]:
    """S over the sentence, and below it the commonest label over each word and all that follow."""
    label = Counter(s for _, symbols in train for s in symbols.split() if s[0] == "(").most_common(1)[0][0]
    wanted = [symbols.split() for _, symbols in test]
    lengths = [len(words.split()) for words, _ in test]
    found = [["(S", "XX", *[label, "XX"] * (n - 2), *["XX"] * (n > 1), *[")"] * max(n - 1, 1)] for n in lengths]
    unlabelled = ([["(X" if s[0] == "(" else s for s in tree] for tree in side] for side in (found, wanted))
    return {
        "right-branching trees, f1": bracket_scores(found, wanted)["f1"],
        "right-branching trees, f1 with labels ignored": bracket_scores(*unlabelled)["f1"],
    }


def _scored(config: Config, title: str, answers: list[str], test: list[Row]) -> dict[str, float]:
    task = task_of(config.resolved_data)
    scores = measure(task.metrics, answers, task.all_references(test), "", config.score)
    return {f"{title}, {name}": scores[name] for name in config.scores}


def first_sentence(config: Config, _: list[Row], test: list[Row]) -> dict[str, float]:
    documents = (row[0].removeprefix(config.data.prefix or "") for row in test)
    return _scored(config, "the first sentence", [sentencex.segment("en", text)[0] for text in documents], test)


def word_overlap(config: Config, _: list[Row], test: list[Row]) -> dict[str, float]:
    """The run of one to four new words that has most of the question's words near it, rare ones counting more."""

    def answer(question: str, context: str) -> str:
        asked = set(re.findall(r"\w+", question.lower()))
        words = re.findall(r"\w+", context.lower())
        worth = [(word in asked) / words.count(word) for word in words]
        runs = [(a, a + n) for a in range(len(words)) for n in (4, 3, 2, 1) if not any(worth[a : a + n])]
        start, stop = max(runs, key=lambda run: sum(worth[max(run[0] - 6, 0) : run[1] + 6]))
        return " ".join(words[start:stop])

    return _scored(config, "word overlap", [answer(*row[0].split("\t")) for row in test], test)


def majority(config: Config, train: list[Row], test: list[Row]) -> dict[str, float]:
    label = Counter(label for _, label in train).most_common(1)[0][0]
    return _scored(config, "the commonest label", [label] * len(test), test)


BASELINES = {
    "summarisation": first_sentence,
    "question_answering": word_overlap,
    "pair_classification": majority,
    "language_modeling": xz,
    "masked_language_modeling": commonest_piece,
    "classification": tf_idf,
    "tagging": commonest_tag,
    "parsing": right_branching,
}


def main(run: Path) -> None:
    config = RunFolder(run).read_config()
    tests = {name: corpus.held_out().rows for name, corpus in evaluation_corpora(config.resolved_data).items()}
    held_out = [*HeldOut.read(config.data_dir / VALID_FILE).rows, *(row for rows in tests.values() for row in rows)]
    unseen = {row[0].casefold() for row in held_out}  # as `prepare` leaves them out
    train = [
        row
        for corpus in training_corpora(config.resolved_data)
        for row in corpus.rows()
        if row[0].casefold() not in unseen
    ]
    for name, rows in tests.items():
        for title, value in BASELINES[config.task.name](config, train, rows).items():
            print(f"{name}: {title}: {value:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

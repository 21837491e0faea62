"""A small synthetic project for each task, made from the English of the synthetic corpus."""

import csv
import json
from itertools import pairwise
from pathlib import Path

from manyheads.data.corpora.synthetic import synthetic_corpus

ARTICLES = ("the", "a")
ADJECTIVES = ("small", "big", "young", "beautiful", "strange", "white", "good")
SUFFIXES = {
    "language_modeling": "txt",
    "masked_language_modeling": "txt",
    "classification": "csv",
    "tagging": "conll",
    "parsing": "mrg",
    "pair_classification": "tsv",
    "question_answering": "json",
    "summarisation": "jsonl",
}

CONFIG = """
task: {task}
data:
  train: [{{path: train.{suffix}{more}}}]
  valid: {{path: valid.{suffix}}}
  test:
    held-out: {{path: test.{suffix}}}
  vocab_size: 401
  max_length: 30
  dir: data
model: {{encoder_layers: {layers}, decoder_layers: {layers}, d_model: 32, d_ff: 64, heads: 4, dropout: 0.1, norm: pre,
  max_positions: 64, word_positions: {is_parser}}}
optimizer: {{lr: 0.005, warmup_steps: 5, clip_norm: 0.9, weight_decay: 0.1}}
train: {{steps: 20, batch_tokens: 200, micro_batch_tokens: 110, log_every: 1, validate_every: 20, checkpoint_every: 5,
  precision: fp32}}
parallel: {{data: 1}}
"""


def sentences(split):
    size = {"train": 300, "valid": 7, "test": 30}[split]
    return [english[:-1].lower() for english, _ in synthetic_corpus()[split] if len(english) < 50][:size]


def label_of(text):
    return "perfect, with has" if " has " in text else "place" if " in " in text else "plain"


def tags_of(words):
    """A noun phrase runs from its article to its noun."""
    before = ["", *words]
    return [
        "B-NP" if word in ARTICLES else "I-NP" if last in ARTICLES + ADJECTIVES else "O"
        for last, word in zip(before, words, strict=False)
    ]


def tree_of(words):
    leaves = {"B-NP": "(NP-SBJ (DT {})", "O": "(X {})"}
    parts = (
        leaves.get(tag, "(JJ {})" if word in ADJECTIVES else "(NN {}))").format(word)
        for word, tag in zip(words, tags_of(words), strict=True)
    )
    return f"( (S {' '.join(parts)} (. .)))"


def paragraph_of(one, other):
    """The answer is its last word."""
    context = f"{one}.  {other}"
    answer = other.split()[-1]
    answers = [{"text": answer, "answer_start": len(context) - len(answer)}]
    return {"context": context, "qas": [{"question": "the last?", "answers": answers}]}


def write_split(path, task, texts):
    with path.open("w", newline="") as file:
        if task == "classification":
            csv.writer(file).writerows([("text", "category"), *((text, label_of(text)) for text in texts)])
        elif task == "pair_classification":
            rows = ((a, b, "same" if label_of(a) == label_of(b) else "other") for a, b in pairwise([texts[-1], *texts]))
            csv.writer(file, delimiter="\t").writerows([("premise", "hypothesis", "label"), *rows])
        elif task == "question_answering":
            json.dump({"data": [{"paragraphs": [paragraph_of(*both) for both in pairwise([texts[-1], *texts])]}]}, file)
        elif task == "summarisation":
            for a, b in pairwise([texts[-1], *texts]):
                print(json.dumps({"source": [f"{a}.", f"{b}."], "target": [a, b][: 1 + len(a) % 2]}), file=file)
        elif task == "tagging":
            for words in map(str.split, texts):
                file.writelines([*map("{}\t{}\n".format, words, tags_of(words)), "\n"])
        else:
            file.writelines(f"{tree_of(text.split()) if task == 'parsing' else text}\n" for text in texts)


def write_task(folder, task):
    Path(folder).mkdir(exist_ok=True)
    for split in ("train", "valid", "test"):
        write_split(Path(folder, f"{split}.{SUFFIXES[task]}"), task, sentences(split))
    more = ", documents: lines" * (task == "language_modeling")
    settings = "{name: summarisation, lists: alternatives}" if task == "summarisation" else task
    config = Path(folder, "small.yaml")
    shape = {"is_parser": task == "parsing", "layers": 2 if task in ("parsing", "summarisation") else 4}
    config.write_text(CONFIG.format(task=settings, suffix=SUFFIXES[task], more=more, **shape))
    return config

"""A reverse model's config, and German text for it to translate, beside the `project` fixture's files."""

from pathlib import Path

from manyheads.data.corpora.synthetic import synthetic_corpus

BACK_TRANSLATED = "data.train.1={target: mono.de, translated_by: reverse.yaml, decode: {top_k: 3}, tag: <bt>}"


def mono_text():
    return [german for _, german in synthetic_corpus()["train"][-400:] if len(german) < 50][:60]


def write_reverse_config(steps):
    Path("mono.de").write_text("".join(f"{line}\n" for line in mono_text()))
    corpus = "{{source: {0}.en, target: {0}.de, direction: reverse}}".format
    Path("reverse.yaml").write_text(
        "extends: small.yaml\n"
        f"data: {{train: [{corpus('train')}], valid: {corpus('valid')}, test: null, dir: null}}\n"
        f"train: {{steps: {steps}, checkpoint_every: 20}}\n"
        "parallel: {data: auto}\n"
    )

"""One head is taught given alignments. The toy language has other words in a shuffled order, so the links are known."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support.harness import manyheads, metric, refused

from manyheads import load
from manyheads.data.examples import Examples, Sentences
from manyheads.data.links import LINKS, as_text
from manyheads.model.attention.guide import Guide

WORDS = {"dog": "ka", "cat": "mo", "house": "su", "tree": "ri", "river": "ne", "stone": "pa", "bread": "lu"}
CONFIG = """
data:
  source_lang: en
  target_lang: de
  train: [{source: train.en, target: train.de, alignments: train.links}]
  valid: {source: valid.en, target: valid.de}
  vocab_size: 300
  dir: data
  clean: {overlap: false}
model: {encoder_layers: 1, decoder_layers: 2, d_model: 32, d_ff: 32, heads: 2, norm: pre,
  dropout: 0, guided_alignment: 1}
optimizer: {lr: 0.01, warmup_steps: 5}
train: {steps: 240, batch_tokens: 400, log_every: 20, validate_every: 240, valid_beam: 0, precision: fp32}
parallel: {data: 1}
"""


def shuffled_pairs(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        words = rng.sample(list(WORDS), rng.randint(3, 6))
        order = rng.sample(range(len(words)), len(words))
        links = sorted((source, target) for target, source in enumerate(order))
        yield " ".join(words), " ".join(WORDS[words[source]] for source in order), links


def write_project(folder):
    for split, count in (("train", 400), ("valid", 5)):
        sources, targets, links = zip(*shuffled_pairs(count, split), strict=True)
        for suffix, lines in (("en", sources), ("de", targets), ("links", map(as_text, links))):
            (folder / f"{split}.{suffix}").write_text("".join(f"{line}\n" for line in lines))
    (folder / "toy.yaml").write_text(CONFIG)
    return folder / "toy.yaml"


@pytest.fixture
def config(made_once):
    return made_once("guided", lambda folder: manyheads("prepare", write_project(folder))) / "toy.yaml"


def test_the_loss_is_the_cross_entropy_of_each_tokens_links():
    examples = Examples.from_ids([[5, 6, 7], [5]], [[8, 9], [8]])
    links = [[(0, 2), (1, 0), (1, 1)], [(0, 0)]]  # a target token's index, and a source token's
    values = np.array([index for some in links for link in some for index in link], np.int32)
    guide = Guide.of(examples.with_arrays(**{LINKS: Sentences(values, np.array([6, 2]))}), torch.device("cpu"))
    queries = torch.randn(5, 4, dtype=torch.float64)
    keys = torch.randn(6, 4, dtype=torch.float64)
    first = (queries[:3] @ keys[:4].T / 2).log_softmax(1)
    second = (queries[3:] @ keys[4:].T / 2).log_softmax(1)
    expected = [0, -first[1, 2], -(first[2, 0] + first[2, 1]) / 2, 0, -second[1, 0]]
    assert guide.cross_entropy(queries, keys).tolist() == pytest.approx(list(map(float, expected)))


def test_a_guided_model_aligns_new_pairs_and_so_does_its_export(config):
    manyheads("run", config, "run_dir=run")
    assert metric(Path("run"), "alignment/decoder.00")[60] > 0
    manyheads("export", "run", "--format=ctranslate2", "--output=out")
    sources, targets, right = zip(*shuffled_pairs(40, "test"), strict=True)
    for model in ("run", "out"):
        found = load(model).align(zip(sources, targets, strict=True))
        assert sum(one == other for one, other in zip(found, right, strict=True)) >= 36


@pytest.mark.parametrize("layout", ["tensor=2 pipeline=2", "data=2 zero=3 activation_checkpointing=true"])
def test_it_is_one_run_on_any_layout(config, layout):
    overrides = [f"parallel.{setting}" for setting in layout.split()]
    manyheads("verify", config, "train.micro_batch_tokens=120", *overrides)


@pytest.mark.parametrize(
    ("line", "message"), [("0-0 9-1", "line 2: the link 9-1 is outside"), ("0:0", "line 2: an alignment is links")]
)
def test_a_wrong_link_is_named(tmp_path, line, message):
    config = write_project(tmp_path)
    lines = Path("train.links").read_text().split("\n")
    Path("train.links").write_text("\n".join([lines[0], line, *lines[2:]]))
    assert message in refused("prepare", config)


def test_a_guide_needs_alignments(small):
    assert "alignments" in refused("train", small, "model.guided_alignment=1")

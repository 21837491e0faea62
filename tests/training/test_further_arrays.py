"""Examples with columns, label weights and groups, from a corpus to the loss, on real ranks."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F
from support.harness import assert_follows, layout, manyheads, metric, pairs_in, refused, stored_pairs

import manyheads as package
from manyheads.data import shards
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.manifest import Manifest

WEIGHTED = ("task=examples.weighted_sequences:WeightedTranslation", "data.train=[{path: weighted.csv}]")


class Preference(package.Loss):
    """The first of each group's two sequences must be likelier than the second."""

    mean_over = "examples"

    def __call__(self, output):
        assert output.array("group").tolist() == [n // 2 for n in range(len(output.examples))]
        chosen, rejected = output.sequence_log_probabilities().view(-1, 2).T
        return -F.logsigmoid(0.1 * (chosen - rejected)).sum()


class Preferring(package.TranslationTask):
    """Each target is preferred to its source. Only the labels after the first count."""

    defaults = {"train": {"loss": f"{__name__}:Preference"}}

    def for_training(self, pairs, prefix, report):
        rows = [(pair.source, target) for pair in pairs for target in (pair.target, pair.source)]
        examples = self.encode(rows)
        weights = package.Sentences.from_numbers([[0] + [1] * (length - 1) for length in examples.target.lengths])
        return examples.with_arrays(label_weights=weights).grouped([2] * len(pairs))

    @classmethod
    def completed(cls, made_up):
        halves = made_up.take(np.arange(max(len(made_up) // 2, 1)).repeat(2))
        return halves.grouped([2] * (len(halves) // 2))


class BySequence(package.Loss):
    def __call__(self, output):
        return -output.sequence_log_probabilities().sum()


class Tenths(package.TranslationTask):
    defaults = {"train": {"loss": f"{__name__}:BySequence"}}

    def for_training(self, pairs, prefix, report):
        examples = super().for_training(pairs, prefix, report)
        weights = package.Sentences.from_numbers([[0.1] * length for length in examples.target.lengths])
        return examples.with_arrays(label_weights=weights)


class Scored(package.TranslationTask):
    training_columns = ("QE Score",)


class AddsOne(package.Dense):
    def forward(self, x, tokens):
        tokens.add_loss("one", x.new_ones(len(x)))
        return super().forward(x, tokens)


def write_weighted(weight_of):
    with Path("weighted.csv").open("w", newline="") as file:
        rows = ((weight_of(source), target, source) for source, target in pairs_in("train"))
        csv.writer(file).writerows([("Weight", "de", "en"), *rows])


def test_the_examples_of_alibi_windows_and_weighted_sequences_pass_verify(project):
    write_weighted(lambda source: len(source) / 40)
    model = ("model.positions=examples.alibi:Alibi", "model.window=[3, null]", "model.block_size=4")
    outcome = manyheads("verify", project, *WEIGHTED, *model, *layout("tensor=2 pipeline=2"), "--steps", 2)
    assert "matches one process" in outcome.out


def test_each_sequence_counts_by_its_own_rows_weight(project):
    write_weighted(lambda source: len(source) / 40)
    manyheads("prepare", project, *WEIGHTED)
    (shard,) = Manifest.of(Path("data")).shards
    block = shards.read_block(Path("data"), shard.name, shard.block(0))
    expected = [len(source) / 40 for source, _ in stored_pairs()]
    np.testing.assert_allclose(block.further["weight"].tokens, expected, rtol=1e-6)


def test_the_loss_is_a_weighted_mean_over_the_steps_sequences(project):
    """One step has the whole corpus, so its cross-entropy by token says what the sum over sequences must be."""
    write_weighted(lambda _: 0.25)
    manyheads("prepare", project, *WEIGHTED)
    manifest = Manifest.of(Path("data"))
    tokens = max(manifest.source_tokens, manifest.target_tokens)
    step = layout(f"train.steps=1 train.batch_tokens={tokens} train.micro_batch_tokens=900 train.validate_every=0")
    manyheads("train", project, *WEIGHTED, *step, *layout("data=2 zero=3"))
    manyheads(
        "train", project, *WEIGHTED, *step, *layout("train.loss=cross_entropy train.label_smoothing=0"), "run_dir=a"
    )
    by_token = metric(Path("a"), "train/loss")[1]
    expected = 0.25 * by_token * manifest.target_tokens / manifest.examples
    assert metric(Path("runs/small"), "train/loss")[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("cell", ["high", "", "nan", "1e99"])
def test_a_weight_that_is_no_number_is_named_with_its_line(project, cell):
    third_source = pairs_in("train")[2][0]
    write_weighted(lambda source: cell if source == third_source else 1)
    assert "weighted.csv, line 4: weight must be a number" in refused("prepare", project, *WEIGHTED)


def test_a_corpus_without_the_column_is_refused(project):
    assert "trains on the column weight too" in refused("prepare", project, WEIGHTED[0])


def test_a_group_stays_in_one_micro_batch_on_any_layout(project):
    settings = (project, f"task={__name__}:Preferring", *layout("train.steps=3 train.validate_every=3"))
    manyheads("train", *settings, "run_dir=one")
    manyheads("train", *settings, "run_dir=split", *layout("data=2 pipeline=2 train.micro_batch_tokens=60"))
    assert_follows(Path("split"), Path("one"))
    for key in ("data.subword_dropout", "data.both_directions"):
        assert f"{key} changes the examples' lengths" in refused("prepare", *settings, f"{key}=0.5")
    assert "does not take the label weights" in refused("prepare", *settings, "train.loss=r_drop")


def test_label_weights_change_neither_a_layers_mean_nor_the_perplexity(project):
    """Every label weighs a tenth, so each mean must be what it is without weights."""
    settings = (project, f"model.feed_forward={__name__}:AddsOne", *layout("train.steps=2 train.validate_every=0"))
    manyheads("train", *settings, "train.label_smoothing=0", "run_dir=plain")
    manyheads("train", *settings, f"task={__name__}:Tenths", "data.dir=tenths", "run_dir=weighted")
    assert metric(Path("weighted"), "one/decoder.00") == pytest.approx({1: 1, 2: 1})
    for tag in ("train/loss", "train/perplexity", "train/grad_norm"):
        assert metric(Path("weighted"), tag) == pytest.approx(metric(Path("plain"), tag), rel=1e-4)


def test_a_copy_follows_each_member_of_a_group():
    group = package.Examples.from_ids([[5], [6, 6]], [[7], [8, 8]]).grouped([2])
    examples = MicroBatch(group).as_sequences(copies=2).examples
    assert examples.target.lengths.tolist() == [2, 2, 3, 3]


def test_a_heading_is_found_in_any_case_and_a_weight_makes_no_pair_another(project):
    rows = [(*pair, weight) for pair in pairs_in("train") for weight in (1, 2)]
    with Path("weighted.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("en", "de", "qe score"), *rows])
    said = manyheads("prepare", project, WEIGHTED[1], f"task={__name__}:Scored").err
    assert "200 that came before" in said
    assert Manifest.of(Path("data")).further_arrays == ["QE Score"]
    assert "cannot find en and de and weight" in refused("prepare", project, *WEIGHTED, "data.dir=other")

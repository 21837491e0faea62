"""The rules of fitted defaults, and the measure of a corpus that they start from."""

import gzip
import random
import zipfile
from itertools import product
from pathlib import Path

import pytest
from support.harness import write_pairs

from manyheads.backends.gpus import GPUS
from manyheads.config.loading import load_config
from manyheads.fitting import corpus_size as sizes
from manyheads.fitting.corpus_size import NEWS_SENTENCE, CorpusSize, corpus_size
from manyheads.fitting.machine import Machine
from manyheads.fitting.rules import Fit, Given
from manyheads.model.description import describe
from manyheads.planner.hardware import Hardware
from manyheads.planner.plan import plan

pytestmark = pytest.mark.quick

LAPTOP = Machine("2 cores", 400e9, 0, 1024)
MACHINES = (LAPTOP, Machine.of_gpus(GPUS["v100"], 1), Machine.of_gpus(GPUS["h100"], 1024))
MINUTES = (0.001, 1, 30, 1000, 40_000)
PAIRS = (10, 3e4, 4e5, 4.5e6, 5e9)


def fit(minutes, pairs, machine=LAPTOP, **model):
    return Fit.best(Given(train={"minutes": minutes}, model=model), CorpusSize.of_pairs(pairs), machine)


def config_of(chosen):
    return load_config(chosen.values(), [f"train.minutes={chosen.given.train.minutes}"])


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.name)
def test_any_time_and_corpus_give_a_valid_config_which_grows_with_each(machine):
    widths = {}
    for minutes, pairs in product(MINUTES, PAIRS):
        config = config_of(fit(minutes, pairs, machine))
        assert config.optimizer.warmup_steps <= config.train.steps / 5
        a_hundredth = max(pairs * NEWS_SENTENCE / 100, 1024)
        assert min(machine.fewest_batch_tokens, a_hundredth) - 128 <= config.train.batch_tokens <= a_hundredth + 128
        assert config.train.steps <= config.train.most_steps
        assert config.train.most_steps <= max(201 * pairs * NEWS_SENTENCE / config.train.batch_tokens, 100)
        assert config.model.heads % 2 == 0
        widths[minutes, pairs] = config.model.d_model
    for pairs in PAIRS:
        by_minutes = [widths[minutes, pairs] for minutes in MINUTES]
        assert by_minutes == sorted(by_minutes)
    by_pairs = [widths[MINUTES[-1], pairs] for pairs in PAIRS]
    assert by_pairs == sorted(by_pairs) and by_pairs[0] < by_pairs[-1]


@pytest.mark.parametrize("width", [6, 50, 100, 320, 1000, 2048])
def test_any_even_width_gets_heads_that_rotary_positions_can_use(width):
    model = config_of(fit(10, 4e5, d_model=width)).model
    assert model.d_model == width and model.key_size % 2 == 0


def test_the_run_takes_about_its_time_by_the_models_own_arithmetic():
    for minutes in (5, 30, 3000):
        config = config_of(fit(minutes, 4.5e6))
        an_example = 3 * sum(describe(config.resolved_model(), config.data.vocab_size).flops(28, 28))
        seconds = config.train.steps * config.train.batch_tokens / 28 * an_example / LAPTOP.peak_flops
        assert seconds == pytest.approx(60 * minutes, rel=0.1)


@pytest.mark.parametrize(("minutes", "pairs", "gpus"), [(1, 3e4, 1), (10, 4e5, 8), (720, 2e8, 16)])
def test_the_steps_on_gpus_are_near_the_planners(minutes, pairs, gpus):
    config = config_of(fit(minutes, pairs, Machine.of_gpus(GPUS["h100"], gpus)))
    config.train.model_fields_set.discard("micro_batch_tokens")
    planned = plan(config, Hardware(GPUS["h100"]), gpus, pairs)["steps"]
    assert 0.5 < config.train.steps / planned < 2


def test_only_a_corpus_that_is_seen_many_times_gets_dropout():
    dropouts = [config_of(fit(30, pairs)).model.dropout for pairs in (4.5e6, 1e5, 5e3)]
    assert dropouts[0] == 0 and dropouts[0] < dropouts[1] < dropouts[2]


def size_of(*corpora):
    data = {"source_lang": "en", "target_lang": "de", "train": list(corpora)}
    return corpus_size(load_config({"data": data}).resolved_data)


def test_a_small_corpus_is_counted():
    write_pairs(Path("a"), [(f"the sentence {n:05}", f"der Satz Nummer {n:05}") for n in range(5000)])
    files = {"source": "a.en", "target": "a.de"}
    assert (size_of(files).examples, size_of(files).words) == (5000, 5005)
    assert size_of(files, {"source": "a.en", "translated_by": "a-model"}).examples == 10_000


def test_a_large_corpus_is_estimated_whatever_else_its_files_hold(monkeypatch):
    draw = random.Random(0)
    pairs = [(f"{draw.getrandbits(800):200x}", f"{draw.getrandbits(800):200x}") for _ in range(30_000)]
    write_pairs(Path("a"), pairs)
    wide = "".join(f"{'x' * 900}\t{source}\t{target}\n" for source, target in pairs)
    Path("wide.tsv").write_text(wide)
    Path("wide.tsv.gz").write_bytes(gzip.compress(wide.encode(), 1))
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write("a.en")
        archive.write("a.de")
    monkeypatch.setattr(sizes, "_MOST_BYTES_READ", 8 << 20)

    files = {"source": "a.en", "target": "a.de"}
    for corpus in (files, {"path": "wide.tsv", "columns": [2, 3]}, {"path": "wide.tsv.gz", "columns": [2, 3]}):
        estimated = size_of(corpus)
        assert estimated.words < 50_000  # so it was not read through
        assert estimated.examples == pytest.approx(30_000, rel=0.1), corpus
    assert size_of(*[files] * 12).examples == pytest.approx(12 * 30_000, rel=0.15)
    assert size_of(files | {"rows": [1001, 25_000]}).examples == 24_000
    assert 15_000 < size_of({"source": "a.zip/a.en", "target": "a.zip/a.de"}).examples < 60_000


def test_the_words_of_a_treebank_count_and_not_its_labels():
    Path("a.mrg").write_text("".join(f"(S (NP (NNP w{n})) (VP (VBZ is)))\n" for n in range(500)))
    config = load_config({"task": "parsing", "data": {"train": [{"path": "a.mrg"}]}})
    assert corpus_size(config.resolved_data).words == 501

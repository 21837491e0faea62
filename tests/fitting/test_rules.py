"""The rules of fitted defaults, and the measure of a corpus that they start from."""

from itertools import product
from pathlib import Path

import pytest
from support.harness import write_pairs

from manyheads.backends.gpus import GPUS
from manyheads.config.loading import load_config
from manyheads.fitting import corpus_size as sizes
from manyheads.fitting.corpus_size import CorpusSize, corpus_size
from manyheads.fitting.machine import Machine
from manyheads.fitting.rules import Fit, Given
from manyheads.model.description import describe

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
        assert config.train.batch_tokens >= machine.fewest_batch_tokens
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


def test_only_a_corpus_that_is_seen_many_times_gets_dropout():
    dropouts = [config_of(fit(30, pairs)).model.dropout for pairs in (4.5e6, 1e5, 5e3)]
    assert dropouts[0] == 0 and dropouts[0] < dropouts[1] < dropouts[2]


def size_of(*corpora):
    data = {"source_lang": "en", "target_lang": "de", "train": list(corpora)}
    return corpus_size(load_config({"data": data}).resolved_data)


def test_a_small_corpus_is_counted_and_a_large_one_is_estimated(monkeypatch):
    write_pairs(Path("a"), [(f"the sentence {n:05}", f"der Satz Nummer {n:05}") for n in range(5000)])
    files = {"source": "a.en", "target": "a.de"}
    counted = size_of(files)
    assert (counted.examples, counted.words) == (5000, 5005)
    assert size_of(files, {"source": "a.en", "translated_by": "a-model"}).examples == 10_000

    monkeypatch.setattr(sizes, "_MOST_BYTES_READ", 4000)
    estimated = size_of(files)
    assert estimated.words < 200
    assert estimated[:2] == pytest.approx(counted[:2], rel=0.01)
    assert size_of(files | {"rows": [1001, 3000]}).examples == 2000

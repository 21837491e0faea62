"""The planner's rates: how `make gpu` measures them, and how `plan --rates` reads them. No GPU takes part here."""

import importlib
import json
from pathlib import Path

import pytest
from support.harness import ROOT, manyheads, refused

from manyheads.config.loading import load_config
from manyheads.planner.candidate import Candidate
from manyheads.planner.hardware import Hardware
from manyheads.planner.rates import Rates, RatesFile, read_rates
from manyheads.planner.speed import step_speed
from manyheads.planner.workload import Workload

H100 = "NVIDIA H100 80GB HBM3"
FILE = Path("rates.json")


@pytest.fixture
def gpu_rates(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_rates")


def write_rates(**rates):
    RatesFile(gpu=H100, gpu_memory=79.2, torch="2.13.0", rates=Rates(**rates)).write(FILE)


def test_the_rates_are_measured_on_two_ranks_and_can_be_read(gpu_rates):
    model = ("model.encoder_layers=1", "model.decoder_layers=1", "model.d_model=8", "model.d_ff=8", "model.heads=1")
    sizes = gpu_rates.Sizes(wide=64, narrow=8, many_tokens=64, few_tokens=8, elements=4096, repeats=1, model=model)
    gpu_rates.measure(FILE, H100, 80, 2, sizes)
    rates = read_rates(FILE).rates
    never = {"network_share", "hop_seconds", "shard_host_seconds"}
    unless_noisy = {"half_speed_width", "half_speed_tokens", "layer_host_seconds", "step_host_seconds"}
    assert never <= rates.assumed.keys() <= never | unless_noisy


def test_the_fits_recover_the_rates_that_timings_were_made_from(gpu_rates):
    slowdown = (4096 / (4096 + 300)) / (512 / (512 + 300))
    assert gpu_rates.half_speed_size(512, 4096, slowdown) == pytest.approx(300)
    assert gpu_rates.half_speed_size(512, 4096, 0.9) == 0
    assert gpu_rates.half_speed_size(512, 4096, 9) is None
    one, many = (0.004 + passes * 13 * 0.001 for passes in (1, gpu_rates.MANY_PASSES))
    assert gpu_rates.host_costs(one, many, 13) == pytest.approx({"layer_host_seconds": 1e-3, "step_host_seconds": 4e-3})
    assert gpu_rates.host_costs(many, one, 13) == {}


def test_a_plan_uses_the_files_gpu_and_rates_and_says_which_are_assumed():
    write_rates(layer_host_seconds=0.1)
    found = json.loads(manyheads("plan", "base", "train.graphs=false", "--gpus=1", "--rates", FILE, "--json").out)
    assert found["layouts"][0]["step_seconds"] > 13 * 0.1
    assert found["rates"]["measured"] == {"layer_host_seconds": 0.1}
    assert found["rates"]["assumed"].keys() == Rates.model_fields.keys() - {"layer_host_seconds"}
    text = manyheads("plan", "base", "--gpus=1", "--gpu=h100", "--rates", FILE).out
    assert "Measured rates: layer_host_seconds 0.1.\nAssumed rates: product_share 0.75" in text
    assert f"was measured on {H100}" in refused("plan", "base", "--gpus=1", "--gpu=a100", "--rates", FILE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}\n}", "", "is damaged"),
        ("manyheads-rates-1", "other", "is not a file of rates"),
        ("0.5", "0", "rates.memory_share=0"),
        ("0.5", "NaN", "rates.memory_share=nan"),
        ("memory_share", "memory_shape", "unknown key rates.memory_shape"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(old, new, message):
    write_rates(memory_share=0.5)
    FILE.write_text(FILE.read_text().replace(old, new))
    assert message in refused("plan", "base", "--gpus=1", "--rates", FILE)


@pytest.mark.parametrize("name", Rates.model_fields)
def test_every_rate_has_a_part_in_the_estimate(name):
    gpu = Hardware.of("h100", None, 8).gpu
    work = Workload.of(load_config("big", ["train.precision=fp32"]), gpu)
    waits_for_the_host = Candidate(tensor=2, pipeline=1, data=8, zero=3, offload=True, micro_batch_tokens=64)
    keeps_busy = Candidate(tensor=2, pipeline=1, data=1, zero=1, micro_batch_tokens=25000)

    def seconds(rates):
        hardware = Hardware(gpu, rates=rates)
        return [step_speed(work, choice, hardware).step_seconds for choice in (waits_for_the_host, keeps_busy)]

    assert seconds(Rates(**{name: 100 * getattr(Rates(), name)})) != seconds(Rates())

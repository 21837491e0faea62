"""Passes and decoding that are replayed from CUDA graphs, on the pretend GPU: `make test-cuda`."""

import os
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
from support import steps
from support.gpu import GPU, LARGE, RUN, on_ranks
from support.harness import assert_same_state, layout, manyheads
from support.toy import LARGE_OPTIONS, random_model, random_pairs

from manyheads.config.decode import DecodeConfig
from manyheads.config.loading import load_config
from manyheads.data.examples import Sentences
from manyheads.data.tokenizers.base import EOS
from manyheads.decoding.beam import beam_search
from manyheads.decoding.sampling import sample
from manyheads.decoding.search import Writer
from manyheads.model import inference, replayed_steps
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.attention.static_cache import StaticCache
from manyheads.model.aux_losses import RunningSums
from manyheads.model.inference import Decoding, Inference
from manyheads.model.replayed_steps import DecodingGraphs
from manyheads.parallel.deepspeed import settings
from manyheads.parallel.group import ALONE
from manyheads.ranks.layout import Layout
from manyheads.ranks.local_ranks import start_local_ranks
from manyheads.training import captured_passes
from manyheads.training.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU != "pretend", reason="run `make test-cuda`")]

SHALLOW = "model.encoder_layers=1 model.decoder_layers=1"
GRAPHS = layout("train.precision=bf16 train.compile=false train.micro_batch_tokens=60 train.validate_every=0")


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    """Or one would hold all of so small a model, and no graph would be cut."""
    monkeypatch.setattr(settings, "FEWEST_IN_A_BUCKET", 1)


def refused_step(trainer, batches, run_pass):
    """The loss, the logged means and the whole gradient of a step that changes nothing."""
    engine = trainer.engine
    gradients = []

    def refuse(*_):
        gradients.extend(partition.grad.cpu() for partition in engine.state.optimizer.partitions)
        return False

    for batch in batches:
        batch.sums.gradient_scale = engine.gradient_scale
    loss = engine.step(batches, 0.0, refuse, run_pass).loss + sum(batch.sums.loss for batch in batches)
    means = [value for batch in batches for _, value in sorted(batch.sums.means.items())]
    return torch.stack([loss, *means]).cpu(), torch.cat(gradients)


def compare_replays(config, grid):
    trainer = steps.started(config, grid)
    passes = trainer.captured_passes
    was_known = []
    assert trainer.routes.chosen["passes"] == "graphs"
    for step in islice(trainer.steps(0, 0), 3):
        passes.capture_new_sizes()
        was_known += [batch.size in passes._sizes for batch in step.batches]
        trainer.engine.state.restart(step.number, {"cur_scale": 2.0**step.number})
        if step.number > 1:
            again = [replace(batch, sums=RunningSums()) for batch in step.batches]
            replayed = refused_step(trainer, [replace(batch, sums=RunningSums()) for batch in again], passes)
            torch.testing.assert_close(replayed, refused_step(trainer, again, passes.eagerly), rtol=0, atol=0)
        if step.number == 3:
            unpadded = refused_step(trainer, [batch.plain() for batch in step.batches], None)
            for found, expected in zip(replayed, unpadded, strict=True):
                assert (found - expected).norm() <= 0.02 * expected.norm()
        else:
            assert trainer.update(step).applied
    assert not passes.failure
    if grid.data.size > 1:
        captured = next(iter(passes._slots[0][0].passes.values()))
        assert len(captured.forward.parts) > 4, "the first layer waits for the last one's weights"
        assert len(captured.backward.parts) > 4, "no reduction begins before the backward pass ends"
    assert sum(was_known) >= 2 and len(passes._sizes) > 1, "few graphs met a batch that they were not captured on"


@pytest.mark.parametrize(
    "text",
    [
        "data=2 model.output_bias=true train.z_loss=0.01",
        f"tensor=2 sequence=true activation_checkpointing=true {LARGE} {SHALLOW}",
        "pipeline=2 train.precision=fp16 model.feed_forward=support.plugins:Capturable",
        "pipeline=2 virtual_stages=2 model.window=3",
    ],
    ids=lambda text: text.replace(LARGE, "large").replace(SHALLOW, "shallow"),
)
def test_a_replay_on_new_batches_equals_the_eager_pass(small, text):
    on_ranks(compare_replays, load_config(small, [*GRAPHS, *layout(text)]))


def test_a_run_is_the_same_whichever_of_its_sizes_have_graphs(small, monkeypatch):
    """So it resumes exactly. A phase changes numbers that the graphs hold."""
    phase = "phases=[{after: 2, model: {dropout: 0.3}, train: {label_smoothing: 0.2}}]"
    manyheads("train", small, *GRAPHS, "train.steps=4", phase)
    monkeypatch.setattr(captured_passes, "MOST_SIZES", 0)
    manyheads("train", small, *GRAPHS, "train.steps=4", phase, "run_dir=eager")
    assert_same_state(RUN, RUN.parents[1] / "eager")


def test_compiled_layers_are_captured_and_a_new_dropout_rate_compiles_outside_the_capture(small):
    shallow = layout(f"{SHALLOW} train.compile=true train.steps=4")
    log = manyheads("train", small, *GRAPHS, *shallow, "phases=[{after: 2, model: {dropout: 0.3}}]").err
    assert "layers: compiled" in log and "passes: graphs" in log
    assert "capture" not in log


def fail_on_one_tensor_rank(config, grid):
    trainer = steps.started(config, grid)
    passes = trainer.captured_passes
    if grid.tensor.rank:
        passes._capture = lambda *_: 1 / 0
    for step in islice(trainer.steps(0, 0), 3):
        assert trainer.update(step).applied
    assert passes.failure and not passes._slots[0][0].passes


def test_a_later_capture_that_fails_on_one_tensor_rank_is_dropped_on_all(small, capfd):
    on_ranks(fail_on_one_tensor_rank, load_config(small, [*GRAPHS, *layout(f"tensor=2 {SHALLOW}")]))
    assert "A capture failed on rank 1 with ZeroDivisionError" in capfd.readouterr().err


def count_hook_calls(config, grid):
    trainer = steps.started(config, grid)
    rows = []
    stream = trainer.steps(0, 0)
    trainer.update(next(stream))
    if grid.is_main:
        trainer.model.decoder["0"].feed_forward.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    step = next(stream)
    assert trainer.update(step).applied
    assert rows == [len(batch.examples.labels) for batch in step.batches if grid.is_main]


def test_a_hook_that_comes_later_on_one_rank_sees_every_pass_and_no_padding(small):
    callback = "train.callbacks=examples.activation_monitor:ActivationMonitor"
    on_ranks(count_hook_calls, load_config(small, [*GRAPHS, callback, *layout(f"tensor=2 {SHALLOW}")]))


def count_launches(config, grid):
    from support.pretend_gpu.graphs import launches

    counts = []
    for graphs in (False, True):
        trainer = steps.started(
            config.model_copy(update={"train": config.train.model_copy(update={"graphs": graphs})}), grid
        )
        step = next(trainer._steps(0, 0, None))
        for _ in range(3):  # eagerly, with the capture, and then as every later step
            before = launches()
            trainer.update(step)
        counts.append(launches() - before)
    assert counts[1] < counts[0] / 10


def test_a_replayed_step_takes_a_tenth_of_the_launches(small):
    on_ranks(count_launches, load_config(small, [*GRAPHS, "train.micro_batch_tokens=200"]))


def watch_gathers(config, grid):
    """The pretend GPU's weights are NaN until their gather is waited for."""
    trainer = Trainer(config, grid)
    arrived = []
    trainer.start_afresh()
    last = trainer.model.decoder["1"].feed_forward.down.weight
    trainer.model.encoder["0"].register_forward_hook(lambda *_: arrived.append(bool(last.isfinite().all())))
    for step in islice(trainer.steps(0, 0), 2):
        assert trainer.update(step).applied
    assert arrived == [True, False], "the first layer waited for the last one's weights"
    from support.pretend_gpu.graphs import device

    assert device.pretend_pinning_devices() == 1 << int(os.environ["LOCAL_RANK"]), "a thread used another rank's GPU"


def test_the_weights_are_gathered_beside_the_next_forward_pass_and_no_thread_strays_to_gpu_0(small):
    on_ranks(watch_gathers, load_config(small, [*GRAPHS, *layout("data=2 train.micro_batch_tokens=200")]))


# Decoding


def decode_both_ways(options, samples, expects_graphs, grid):
    from support.pretend_gpu.graphs import Graph

    model, _ = random_model(backend=grid.backend, max_positions=24, **options)
    if hasattr(model.vocabulary("output"), "weight"):
        model.vocabulary("output").weight.data[EOS] *= 0.3  # so that sentences go on, to their own limits
    model.to(grid.device, torch.float32).eval()
    attention = AttentionBuilder.best(model.config, grid.backend, torch.float32)
    given = Sentences.from_ids([source for source, _ in random_pairs(5)])
    limits = [24 - length for length in given.lengths.tolist()]
    limits[2] = 5

    def search(graphs):
        writer = Writer([Decoding(Inference(model, grid, attention, graphs=graphs), given)], [])
        if samples:
            return sample(writer, limits, range(5), 2, DecodeConfig(temperature=0.3), grid.device)
        return beam_search(writer, limits, 3, lambda length: length**2, 3, grid.backend)

    graphs = DecodingGraphs.of(model.config, grid, ALONE)
    found = search(graphs)
    expected = search(None)
    assert [[each.ids for each in some] for some in found] == [[each.ids for each in some] for some in expected]
    scores = [[each.score for some in results for each in some] for results in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert graphs.is_on == expects_graphs
    assert Graph.replays > 8 or not expects_graphs


@pytest.fixture
def _short_graphs(monkeypatch):
    """So that a batch goes back and forth between the two caches."""
    for module in (inference, replayed_steps):
        monkeypatch.setattr(module, "STEPS_A_GRAPH", 6)


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({"positions": "relative"}, False),
        (LARGE_OPTIONS | {"kv_heads": 1}, True),
        ({"encoder_layers": 0, "positions": "learned"}, False),
    ],
    ids=["relative", "large, sampled", "decoder alone"],
)
def test_replayed_decoding_finds_what_eager_decoding_does(_short_graphs, options, samples):
    start_local_ranks(partial(decode_both_ways, options, samples, True), Layout(), 480)


def test_a_host_value_baked_into_a_decoding_graph_is_caught(_short_graphs, monkeypatch):
    advance = StaticCache.advance

    def with_places_on_the_host(cache, parents):
        places = advance(cache, parents)
        return torch.full_like(places, int(torch.ops.pretend_gpu.on_host(places)[0]))

    monkeypatch.setattr(StaticCache, "advance", with_places_on_the_host)
    start_local_ranks(partial(decode_both_ways, {}, False, False), Layout(), 480)

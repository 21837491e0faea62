"""What TensorBoard gets, read back from its event files."""

import io
import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import reference
from support.harness import at_step, checkpoints, layout, manyheads, metric, tensors
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from tensorboard.util.tensor_util import make_ndarray

from manyheads.config.loading import load_config
from manyheads.data.corpora.text import read_lines
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.training import dashboard

RUN = Path("runs/small")
WATCHED = layout(
    "train.steps=4 train.checkpoint_every=1 train.layer_norms_every=2 train.validate_every=2 train.samples=2"
)
WATCHED += layout("optimizer.weight_decay=0 model.positions=relative")


def events(run):
    return EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0}).Reload()


def series(run, tag):
    return {event.step: make_ndarray(event.tensor_proto) for event in events(run).Tensors(tag)}


def tags(run, prefix):
    return [tag for tag in json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]) if tag.startswith(prefix)]


def test_every_chart_has_its_data_and_every_tab_its_content(small):
    manyheads("run", small, *WATCHED, "train.precision=fp16", "model.experts=2")
    found = events(RUN)
    (layout_bytes,) = series(RUN, "custom_scalars__config__").values()
    charts = [chart for category in Layout.FromString(layout_bytes.item()).category for chart in category.chart]
    assert len(charts) == 24
    for chart in charts:
        assert [tag for tag in found.Tags()["tensors"] if re.match(chart.multiline.tag[0], tag)], chart.title
    for tag in tags(RUN, "")[1:]:
        assert series(RUN, tag) == pytest.approx(metric(RUN, tag), rel=1e-6), tag

    assert "d_model: 32" in series(RUN, "config/text_summary")[0].item().decode()
    samples = series(RUN, "valid/samples/text_summary")
    assert list(samples) == [2, 4]
    assert all(line in samples[4].item().decode() for line in list(read_lines(small.parent / "valid.de"))[:2])
    for kind in ("encoder", "decoder", "cross"):
        assert min(Image.open(io.BytesIO(series(RUN, f"attention/{kind}")[4][2])).size) > 200
    start = parse_session_start_info_plugin_data(found.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert (start.hparams["optimizer.lr"].number_value, start.hparams["model.norm"].string_value) == (0.005, "post")
    assert series(RUN, "test/held-out/chrf") == {
        4: pytest.approx(json.loads((RUN / "scores.json").read_text())["held-out"]["chrf"])
    }


def test_layer_norms_add_up_to_the_gradient_norm_and_match_the_change_in_the_weights(unbroken):
    run = unbroken(*WATCHED)
    assert len(tags(run, "grad_norm/")) == 6
    assert metric(run, "train/grad_norm")[2] > 0.9, "clipping must take part"
    total = np.linalg.norm([metric(run, tag)[2] for tag in tags(run, "grad_norm/")])
    assert total == pytest.approx(metric(run, "train/grad_norm")[2], rel=1e-4)
    before, after = (tensors(path) for path in checkpoints(run)[-2:])
    change = np.concatenate([(after[name] - before[name]).ravel() for name in after if name.startswith("decoder.1.")])
    assert metric(run, "update_norm/decoder.01")[4] == pytest.approx(np.linalg.norm(change), rel=1e-4)


def keep_attention():
    dashboard.draw = lambda attention: (
        np.save(f"map-{len(list(Path().glob('map-*')))}", attention.weights) or np.zeros((1, 1, 3))
    )


@pytest.mark.parametrize("text", ["tensor=2 pipeline=3 cuts=[1,3]", "data=2 zero=3", "data=2 zero=2 offload=true"])
def test_a_layout_logs_what_one_process_logs_and_the_references_attention(small, unbroken, text):
    manyheads("train", small, *WATCHED, *layout(text), before=keep_attention)
    for tag in ["train/perplexity", "train/accuracy", "valid/chrf", *tags(RUN, ("grad_norm/", "update_norm/"))]:
        assert metric(RUN, tag) == pytest.approx(metric(unbroken(*WATCHED), tag), rel=1e-3), tag
    assert len(tags(RUN, "memory/")) == (3 if "pipeline" in text else 1)

    config = load_config(small, WATCHED)
    seen = {}
    pair = SentencePiece(config.data_dir / "tokenizer.model").encode(
        [next(read_lines(small.parent / f"valid.{s}")) for s in ("en", "de")]
    )
    weights = {name: torch.from_numpy(values) for name, values in tensors(checkpoints(RUN)[-1]).items()}
    reference.logits(weights, config.resolved_model(), *pair, seen)
    for number, name in enumerate(
        ["encoder.1.self_attention", "decoder.1.self_attention", "decoder.1.cross_attention"], 3
    ):
        np.testing.assert_allclose(np.load(f"map-{number}.npy"), torch.stack(seen[name]).mean(0), atol=1e-5)


def test_the_slowest_rank_is_named_and_its_delay_shows_as_compute(small):
    def slow_down(trainer, step):
        if (trainer.grid.world.rank, step.number) == (2, 2):
            trainer.model.register_forward_pre_hook(lambda *_: time.sleep(0.5))

    manyheads("train", small, *layout("data=3 train.steps=2 train.validate_every=0"), before=at_step(slow_down))
    assert metric(RUN, "speed/slowest_rank")[2] == 2
    assert metric(RUN, "time/compute")[2] > 0.4


def test_the_profile_covers_the_steps_asked_for(small):
    manyheads("train", small, *layout("pipeline=2 train.steps=4 train.profile=[2,3] train.validate_every=0"))
    for rank in (0, 1):
        trace = json.loads((RUN / f"logs/profile-steps-2-3-rank-{rank}.json").read_text())
        names = {event["name"] for event in trace["traceEvents"]}
        assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
        assert {"_FusedLoss" if rank else "aten::index_select", "Optimizer.step#ShardedOptimizer.step"} <= names

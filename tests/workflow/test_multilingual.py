"""One model for several pairs of languages."""

import json
from pathlib import Path

import pytest
import sacrebleu
from support.harness import layout, manyheads, metric, pairs_in, refused, stored_pairs

from manyheads import Translator
from manyheads.config.resolved import DataSpec
from manyheads.data.manifest import quotas

BOTH = [f"data.{key}.direction=both" for key in ("train.0", "valid", "test.held-out")]


def test_one_corpus_trains_both_directions_which_are_validated_and_scored_apart(project):
    settings = "train.steps=60 optimizer.lr=0.02 model.norm=pre train.checkpoint_every=0 train.validate_every=60"
    manyheads("run", project, *BOTH, "data.target_tags=true", *layout(settings))
    run = Path("runs/small")
    pairs = pairs_in("train")
    assert sorted(stored_pairs()) == sorted(
        pair for en, de in pairs for pair in ((f"<2de> {en}", de), (f"<2en> {de}", en))
    )
    (english, german) = zip(*pairs_in("valid"), strict=True)
    model = Translator(run, precision="fp32", beam=1)
    found = {
        "en-de": model.translate(english, True, target_lang="German"),
        "de-en": model.translate(german, True, target_lang="en"),
    }
    for name, references in {"en-de": german, "de-en": english}.items():
        expected = sacrebleu.corpus_chrf(found[name], [references]).score
        assert metric(run, f"valid/{name}/chrf")[60] == pytest.approx(expected)
    for tag in ("loss", "chrf"):
        by_pair = [metric(run, f"valid/{name}/{tag}")[60] for name in found]
        assert metric(run, f"valid/{tag}")[60] == pytest.approx(sum(by_pair) / 2) and by_pair[0] != by_pair[1]
    assert json.loads((run / "scores.json").read_text()).keys() == {"held-out", "held-out-reversed"}
    assert "no tag for fr" in refused("translate", run, "--to=fr")


def test_pairs_that_are_held_out_are_scored_by_their_languages_and_leave_both_directions(project):
    own = (
        "data.train.0.source_lang=en",
        "data.train.0.target_lang=de",
        "data.source_lang=null",
        "data.target_lang=null",
    )
    manyheads(
        "run", project, BOTH[0], *own, "data.target_tags=true", "data.valid=20", "data.test=null", "train.steps=1"
    )
    scores = json.loads(Path("runs/small/scores.json").read_text())
    assert scores.keys() == {"valid-en-de", "valid-de-en"} and sum(each["sentences"] for each in scores.values()) == 20
    held = {text for row in json.loads(Path("data/valid.json").read_text())["rows"] for text in (row[0][6:], row[1])}
    assert not held & {target for _, target in stored_pairs()}


def test_temperature_over_pairs_keeps_the_shares_within_a_pair():
    train = [{"path": "a", "target_lang": lang} for lang in ("de", "de", "fr")]
    sizes = [7500, 2500, 100]
    assert quotas(DataSpec(source_lang="en", train=train), sizes) == sizes
    assert quotas(DataSpec(source_lang="en", train=train, pair_temperature=2), sizes) == [7500, 2500, 1000]

from pathlib import Path

import pytest

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.loading import load_config, shipped_folder
from manyheads.errors import UserError
from manyheads.optim.schedule import learning_rate


def test_extends_then_the_file_then_overrides_each_with_its_own_paths(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "a" / "parent.yaml").write_text("extends: tiny\ndata: {valid: {source: v.en, target: v.de}}\nseed: 5")
    (tmp_path / "a" / "b" / "child.yaml").write_text(
        "extends: ../parent.yaml\nrun_dir: out\nmodel: {d_ff: 99}\ndata:\n  train:\n  - {source: ~/t.en, target: t.de}"
    )
    config = load_config("a/b/child.yaml", ["seed=6", "data.valid.target=other.de", "optimizer.betas=[0.5, 0.6]"])
    assert (config.seed, config.model.d_ff, config.model.d_model, config.optimizer.betas) == (6, 99, 128, (0.5, 0.6))
    assert config.run_dir == tmp_path / "out"
    assert (config.data.train[0].source, config.data.train[0].target) == (Path.home() / "t.en", tmp_path / "a/b/t.de")
    assert (config.data.valid.source.resolve(), config.data.valid.target) == (
        tmp_path / "a/v.en",
        tmp_path / "other.de",
    )


def test_text_stays_text_and_survives_the_run_folder(tmp_path):
    Path("c.yaml").write_text("data: {source_lang: no, target_lang: 'null'}\noptimizer: {lr: 1e-4}")
    name = "[a] $b: #c 'd' \"e\" %j\nf"
    config = load_config("c.yaml", [f"run_dir={name}", f"data.train.0.source={name}", "data.train.0.target=2024"])
    assert (config.data.source_lang, config.data.target_lang, config.optimizer.lr) == ("no", "null", 1e-4)
    assert (config.run_dir, config.data.train[0].source) == (tmp_path / name, tmp_path / name)
    config.run_dir.mkdir()
    RunFolder(config.run_dir).write_config(config)
    assert RunFolder(config.run_dir).read_config() == config


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("model: {d_modle: 3}", [], r"unknown key model.d_modle \(did you mean model.d_model\?\)"),
        ("", ["train.lr=1"], r"did you mean optimizer.lr\?"),
        ("", ["stpes=1"], r"did you mean"),
        ("data: {train: [{sorce: a, target: b}]}", [], r"data.train.0.sorce \(did you mean data.train.source\?\)"),
        ("", ["train.steps=many"], "train.steps='many'.*integer"),
        ("", ["parallel.data=0"], "parallel.data='0'"),
        ("", ["parallel.zero=0"], "parallel.zero='0'"),
        ("", ["optimizer.lr=nan"], "optimizer.lr='nan'"),
        ("", ["model.heads=7"], "model.heads=7 does not divide model.d_model=512"),
        ("", ["train.patience=3"], "train.patience needs validation"),
        ("", ["steps"], "expected key=value"),
        ("data: {train: []}", ["data.train.3.source=a"], "index from 0 to 0"),
        ("model: 3", [], "model must be a mapping"),
        ("seed: 1\nseed: 2", [], "c.yaml, line 2: the key seed is given twice"),
        ("seed: 1\n  x: [", [], "c.yaml, line 2"),
        ("- 1", [], "must hold `key: value`"),
        ("extends: c.yaml", [], "extends itself"),
        ("extends: ~nobody-here/a.yaml", [], "no config file"),
        ("extends: tinny", [], "did you mean tiny"),
        ("data: {test: {../x: {source: a, target: b}}}", [], "should match pattern"),
    ],
)
def test_mistakes_are_named(text, overrides, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config("c.yaml", overrides)


@pytest.mark.parametrize("path", shipped_folder("configs").glob("*.yaml"), ids=lambda path: path.stem)
def test_shipped_configs_load_by_name(path, tmp_path):
    assert load_config(path.stem).run_dir == tmp_path / "runs" / path.stem


@pytest.mark.parametrize("step", [1, 100, 4000, 4001, 100_000])
def test_the_default_schedule_is_the_papers(step):
    assert learning_rate(load_config("base"), step) == pytest.approx(512**-0.5 * min(step**-0.5, step * 4000**-1.5))


@pytest.mark.parametrize(("schedule", "a_quarter_down"), [("linear", 0.75), ("cosine", 0.8536)])
def test_warm_up_hold_and_decay(schedule, a_quarter_down):
    settings = ["optimizer.lr=1", "optimizer.warmup_steps=100", "optimizer.decay_fraction=0.4", "train.steps=10000"]
    config = load_config("base", [*settings, f"optimizer.schedule={schedule}"])
    rates = [learning_rate(config, step) for step in (50, 100, 6000, 7000, 10000)]
    assert rates == pytest.approx([0.5, 1, 1, a_quarter_down, 0], abs=1e-3)
    assert rates[-1] > 0

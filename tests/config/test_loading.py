"""Reading a config: extends, overrides, limits, and the messages for mistakes."""

import re
from pathlib import Path

import pytest

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config import limits
from manyheads.config.loading import load_config, shipped_folder
from manyheads.errors import UserError

pytestmark = pytest.mark.quick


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
        ("data: {train: [{sorce: a, target: b}]}", [], r"data.train.0.sorce \(did you mean data.train.0.source\?\)"),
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
    assert load_config(path.stem, ["train.init_from=start"]).run_dir == tmp_path / "runs" / path.stem


ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


@pytest.mark.parametrize(
    ("text", "override"),
    [
        (ALIASES.replace("a9: &a9", "data:"), "seed=1"),
        ("data: &a [*a, *a]", "seed=1"),
        ("seed: " + "[" * 2000 + "]" * 2000, "seed=1"),
        ("", "seed=" + "[" * 2000),
        ("", "a." * 2000 + "b=1"),
        ("#" * (17 << 20), "seed=1"),
        ("", "decode.beam=5000"),
        ("", "train.valid_beam=5000"),
        ("", "parallel.tensor=100000"),
        ("", "parallel.data=1000000007"),
        ("", "data.vocab_size=99999999999"),
        ("data: {train: {path: a}}", "data.train.weight=1e308"),
        ("", "model.encoder_layers=1000000"),
        ("", "model.max_positions=99999999999"),
        ("", "decode.batch_size=" + "9" * 30),
        ("", "parallel.timeout_seconds=1e308"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_past_a_limit_is_refused_in_a_short_message(text, override):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match="the limit of") as refusal:
        load_config("c.yaml", [override])
    assert len(str(refusal.value)) < 400


def test_aliases_serve_within_the_limit_and_files_cannot_multiply_through_extends():
    Path("c.yaml").write_text("data: {valid: &v {path: a.tsv}, test: {a: *v, b: *v}}")
    assert load_config("c.yaml").data.test["b"].path == Path("a.tsv").absolute()
    for number in range(30):
        Path(f"{number}.yaml").write_text(f"extends: [{number - 1}.yaml, {number - 1}.yaml]" if number else "")
    with pytest.raises(UserError, match="limit of 100 files"):
        load_config("29.yaml")


def test_the_docs_state_every_limit():
    page = (shipped_folder("docs") / "reference/limits.md").read_text()
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\d", page)}
    assert {value for name, value in vars(limits).items() if name.startswith("MOST_")} <= stated


def test_null_empties_a_list_or_takes_away_a_test_set():
    assert load_config("multi30k", ["data.test=null"]).data.test == {}
    config = load_config("multi30k", ["data.test={a: {path: a}, b: {path: b}}", "data.test.a=null"])
    assert list(config.data.test) == ["b"]
    train = load_config("base", ["train.freeze=null", "train.trackers=null", "train.callbacks=null"]).train
    assert train.freeze == train.trackers == train.callbacks == ()


@pytest.mark.parametrize(
    "key", ["model.name", "data.source", "train.url", "data.test.mine.sorce", "data.train.0.wieght", "data.tsk", "beam"]
)
def test_a_suggested_key_can_be_typed_as_it_is(key):
    with pytest.raises(UserError, match="did you mean") as refusal:
        load_config("base", [f"{key}=1"])
    suggested = re.search(r"did you mean (\S+)\?", str(refusal.value))[1]
    assert suggested not in ("data.task", key)
    try:
        load_config("base", [f"{suggested}=1"])
    except UserError as error:
        assert "unknown key" not in str(error) and not re.search(r"data.train.\D", suggested)
    assert ("mine" in suggested) == ("mine" in key)

"""Each key's policy, and what follows from it."""

from pathlib import Path

import pytest
from pydantic import BaseModel

from manyheads.checkpoint.run_folder import fixed_changes
from manyheads.config.loading import load_config
from manyheads.config.policy import types_in
from manyheads.config.resolved import ModelSpec
from manyheads.config.run_record import public_values
from manyheads.config.schema import Config
from manyheads.config.support import ANY, unsupported_keys
from manyheads.config.walking import slot_at
from manyheads.errors import UserError

pytestmark = pytest.mark.quick


def test_every_key_of_every_section_is_described():
    for name, field in Config.model_fields.items():
        assert field.description, name
        if isinstance(field.default, BaseModel) and name != "task":
            for key, inner in type(field.default).model_fields.items():
                assert inner.description, f"{name}.{key}"


def test_a_config_holds_only_what_a_user_can_write():
    config = load_config("lora", ["train.init_from=start", "task=pair_classification"])
    assert Config.model_validate(config.model_dump(mode="json")) == config
    for field in Config.model_fields.values():
        for section in types_in(field.annotation):
            assert not any(inner.exclude for inner in getattr(section, "model_fields", {}).values())
    spec = config.resolved_model(labels=3)
    assert (spec.labels, spec.two_texts, spec.lora) == (3, True, config.train.lora)
    assert config.resolved_data.task == config.task


@pytest.mark.parametrize(
    ("override", "changes"),
    [
        ("parallel.zero=3", []),
        ("train.routes.attention=padded", []),
        ("data.train=[{path: elsewhere.tsv}]", []),
        ("model.d_ff=8", ["model.d_ff was 2048 and is now 8"]),
        ("model.positions=rotary", ["model.positions.name was sinusoidal and is now rotary"]),
        ("optimizer.eps=0.1", ["optimizer.eps was 1e-09 and is now 0.1"]),
    ],
)
def test_only_fixed_keys_make_another_run(override, changes):
    assert list(fixed_changes(load_config("base"), load_config("base", [override]))) == changes


@pytest.mark.parametrize(
    ("key", "on_resume"),
    [("optimizer.lr", "phase"), ("decode.beam", "free"), ("data.test.7.path", "free"), ("model.no_such_key", "fixed")],
)
def test_a_key_inherits_its_sections_rule_and_is_otherwise_fixed(key, on_resume):
    assert slot_at(key).policy.on_resume == on_resume


def test_paths_are_found_by_their_type_and_not_by_their_name():
    Path("folder").mkdir()
    Path("folder/c.yaml").write_text(
        "data: {test: {path: {source: a, target: b}}, clean: {score: {by: model}}}\n"
        "train: {loss: {name: distillation, teacher: big}, trackers: [{name: wandb, dir: logs}]}\n"
        "run_dir: here\n"
    )
    config = load_config("folder/c.yaml")
    folder = Path("folder").absolute()
    assert config.data.test["path"].source == folder / "a"
    assert config.data.clean.score.by == folder / "model"
    assert config.train.loss.settings.teacher == folder / "big"
    assert config.train.trackers[0].model_extra == {"dir": "logs"}
    assert config.run_dir == Path("here").absolute()


def test_only_keys_that_may_hold_a_secret_are_hidden():
    overrides = ["train.trackers=[{name: wandb, api_key: hunter2}]", "model.start_token=eos"]
    values = public_values(load_config("base", overrides))
    assert "hunter2" not in str(values)
    assert values["model"]["start_token"] == "eos"


def test_a_key_that_is_not_listed_as_supported_must_have_its_default():
    model = ModelSpec(qk_norm=True, d_ff=8, dropout=0.3)
    assert unsupported_keys(model, {"d_ff": ANY}) == ["model.qk_norm=true (it takes false)"]
    assert unsupported_keys(model, {"d_ff": ANY, "qk_norm": [True]}) == []


def test_an_address_loses_its_password_under_any_key():
    assert "hunter2" not in str(public_values(load_config("base", ["model.origin=https://me:hunter2@example.org/a"])))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.window=[4,0]"], "or a list of those and null"),
        (["model.window=[null]", "model.global_tokens=2"], "also set model.window"),
        (["model.window=[null,null,null,null,null,null,4]"], "no stack is deep enough"),
    ],
)
def test_windows_that_cannot_be_meant_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        load_config("base", overrides)

"""Stored recipes, size limits, and settings that have no effect."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from support import TINY_SETTINGS, write_pgn

from tinychess.api.new import new
from tinychess.api.train import train
from tinychess.artifacts import presets, runs
from tinychess.artifacts.limits import get_max_values
from tinychess.artifacts.presets import list_shipped_files, read_preset, read_preset_files
from tinychess.artifacts.recipe import LEGACY_VALUES, apply_recipe_changes, parse_recipe, parse_stored_recipe
from tinychess.artifacts.resolution import require_effective_preset, resolve_resumed_recipe
from tinychess.errors import ConfigError
from tinychess.submission.reproduction import format_recipe
from tinychess.utils import custom_code
from tinychess.utils.config import apply_overrides, flatten_table

ENTRY = Path(__file__).parents[2] / "submissions" / "record"


def build_recipe(preset, settings):
    return parse_recipe(apply_recipe_changes(read_preset(preset), settings))


def remove_keys(table, *keys):
    return apply_overrides({}, {key: value for key, value in flatten_table(table).items() if key not in keys})


def interrupt_run(row):
    raise KeyboardInterrupt


def test_a_key_that_a_stored_recipe_lacks_takes_its_legacy_value_or_its_default(monkeypatch):
    stored = remove_keys(build_recipe("transformer", {}).to_table(), "loss.mass", "optimizer.clip")
    monkeypatch.setitem(LEGACY_VALUES, "optimizer.clip", 7.0)
    monkeypatch.setitem(LEGACY_VALUES, "model.slot_size", 7)  # a key of the other family
    recipe = parse_stored_recipe(stored)
    assert (recipe.loss.mass, recipe.optimizer.clip) == (0.0, 7.0)
    assert parse_recipe(stored).optimizer.clip == 1.0


def test_a_run_resumes_twice_without_a_key_that_the_preset_has_gained(tmp_path):
    settings = TINY_SETTINGS["transformer"] | {"schedule.validations": 3}
    options = {"steps": 3, "out": tmp_path, "on_validation": interrupt_run}
    with pytest.raises(KeyboardInterrupt):
        train("transformer", settings=settings | {"loss.mass": 0}, **options)
    record = runs.read_run_record(tmp_path)
    runs.write_run_record(tmp_path, dataclasses.replace(record, recipe=remove_keys(record.recipe, "loss.mass")))
    with pytest.raises(ConfigError, match=r"loss\.mass was 0\.0 and is now 4\.0"):
        train("transformer", settings=settings | {"loss.mass": 4}, **options)
    with pytest.raises(KeyboardInterrupt):
        train("transformer", settings=settings, **options)
    result = train("transformer", settings=settings, steps=3, out=tmp_path)
    assert result["step"] == 3
    assert result["validation"]["validation_mass"] == 0


def test_a_run_of_a_retuned_preset_resumes_from_the_archived_preset(tmp_path, monkeypatch):
    stored = build_recipe("record", {"loss.mass": 9}).to_table()
    directory = shutil.copytree(Path(str(list_shipped_files("presets")["board"])).parent, tmp_path / "presets")
    monkeypatch.setattr(presets, "files", lambda package: tmp_path)
    assert resolve_resumed_recipe("record", {}, stored) is None
    (directory / "0.0.1").mkdir()
    archived_text = (directory / "board.toml").read_text().replace("mass = ", "mass = 9 #")
    (directory / "0.0.1" / "board.toml").write_text(archived_text)
    assert resolve_resumed_recipe("record", {}, stored).loss.mass == 9
    assert resolve_resumed_recipe("record", {"seed": 1}, stored) is None


def test_setting_one_style_keeps_the_others_and_a_stored_recipe_keeps_its_meaning():
    table = build_recipe("board", {"data.styles.checks": 2}).to_table()
    assert table["data"]["styles"] == {"uniform": 1, "checks": 2, "castling": 1, "captures": 1, "pawns": 1}
    table["data"]["styles"] = {"pawns": 3, "checks": 2}
    stored = parse_stored_recipe(table)
    assert [*stored.data.styles.items()] == [
        ("pawns", 3),
        ("checks", 2),
        ("uniform", 0),
        ("castling", 0),
        ("captures", 0),
    ]
    assert [*parse_recipe(stored.to_table()).data.styles.items()] == [*stored.data.styles.items()]
    assert resolve_resumed_recipe("board", {"data.styles.pawns": 3, "data.styles.checks": 2}, table) == stored


def test_a_released_entrys_recipe_file_opens_as_its_stored_recipe(tmp_path):
    preset = shutil.copy(ENTRY / "recipe.toml", tmp_path / "copy.toml")
    stored = parse_stored_recipe(json.loads((ENTRY / "tinychess.json").read_text())["recipe"])
    assert parse_recipe(read_preset(preset)) == dataclasses.replace(stored, init=None)
    settings = TINY_SETTINGS["board"]
    assert train(preset, steps=1, out=tmp_path / "run", settings=settings)["step"] == 1


@pytest.mark.parametrize("preset", ["board", "transformer"])
def test_a_new_entrys_recipe_file_is_recognised_as_stored(tmp_path, preset):
    recipe = build_recipe(preset, {})
    path = tmp_path / "recipe.toml"
    path.write_text(format_recipe(recipe.to_table()))
    assert [file.origin for file in read_preset_files(path)] == ["stored"]
    assert parse_recipe(read_preset(path)) == recipe


def test_reading_a_preset_without_trust_does_not_trust_its_code(tmp_path):
    directory = new(tmp_path / "mine")
    (directory / "model.py").write_text(f"# {tmp_path}\n")
    code_hash = read_preset(directory, trust=False)["model"]["code"]
    assert not custom_code.is_trusted(code_hash)
    assert read_preset(directory)["model"]["code"] == code_hash
    assert custom_code.is_trusted(code_hash)


@pytest.mark.parametrize("preset", ["board", "transformer"])
def test_every_integer_setting_has_a_limit(preset):
    recipe = build_recipe(preset, {})
    table = flatten_table(recipe.to_table())
    keys = [key for key, value in table.items() if type(value) is int and key != "max_params"]
    for key in {*keys, *get_max_values(recipe.family).keys() & table.keys()}:
        with pytest.raises(ConfigError, match=key.rpartition(".")[2]):
            build_recipe(preset, {key: 2**80})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"model.width": 8192, "model.layers": 256}, "max_params": "none"}, "parameter count must be"),
        ({"settings": {"batch.games": 16_384, "batch.positions": 1024}}, "batch.games x batch.positions must be"),
        ({"branches": range(10, 1000)}, "number of --branches must be"),
        ({"branches": [10**12]}, "budget in --branches must be"),
        ({"settings": {"seed": 1}, "seed": 2}, "seed has no effect"),
        ({"settings": {"stop.steps": 9}, "branches": [10]}, "stop.steps has no effect"),
        ({"settings": {"schedule.warmup_fraction": 0.5}, "branches": [10]}, "warmup_fraction has no effect"),
    ],
)
def test_train_refuses_excessive_or_conflicting_arguments(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        train("transformer", out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("preset", "has_data", "settings"),
    [
        *(("transformer", False, {f"loss.{name}": 1}) for name in ("mates", "maps", "material", "legality")),
        *(("transformer", False, {f"optimizer.{name}_lr": 1}) for name in ("table", "shared", "context")),
        ("transformer", False, {"optimizer.table_decay": 1}),
        ("transformer", False, {"tokenizer.name": "square-pair", "model.share_squares": True}),
        ("transformer", False, {"tokenizer.source": "gpt2"}),
        ("transformer", False, {"tokenizer.separator": "\n"}),
        ("transformer", False, {"tokenizer.pad_to": 128}),
        ("transformer", False, {"model.own.width": 8}),
        ("transformer", False, {"loss.probe": 0, "batch.positions": 4}),
        ("transformer", False, {"loss.mass": 0, "batch.emphasis": 1}),
        ("transformer", False, {"loss.end_token": True}),
        ("board", True, {"loss.end_token": True}),
        ("board", False, {"tokenizer.results": True}),
        ("board", False, {"optimizer.shared_lr": 0, "optimizer.context_lr": 1}),
        ("board", False, {"data.human": 0.9}),
        ("board", False, {"data.filters.min_rating": 2000}),
        ("board", False, {"loss.imitation": 2}),
        ("board", True, {"data.subset": "clean"}),
        ("board", True, {"data.rating_dropout": 0.5}),
        ("board", True, {"data.human": 1, "data.styles.checks": 2}),
        ("board", True, {"data.continuations": 0, "data.opening_plies": 9}),
        ("board", False, {"batch.micro_batches": 1, "batch.length_buckets": True}),
        ("board", False, {"schedule.anneal_fraction": 0, "schedule.anneal": "cosine"}),
    ],
)
def test_a_setting_with_no_effect_is_refused_by_name(tmp_path, preset, has_data, settings):
    data = write_pgn(tmp_path / "games.pgn", 1) if has_data else None
    with pytest.raises(ConfigError, match=f"^{[*settings][-1]} has no effect"):
        train(preset, data=data, steps=1, out=tmp_path / "run", settings=settings)


@pytest.mark.parametrize("setting", ["loss.mates = 4", "data.filters.min_rating = 2000"])
def test_a_setting_with_no_effect_is_refused_in_the_users_preset(tmp_path, setting):
    (tmp_path / "mine.toml").write_text(f'extends = "transformer"\n{setting}')
    with pytest.raises(ConfigError, match=f"{setting.split()[0]} has no effect"):
        train(tmp_path / "mine.toml", steps=1, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "setting", "command_settings"),
    [
        ("transformer", "loss.mates = 0", {}),
        ("transformer", "batch.by_length = false", {}),
        ("transformer", "loss.legality = 0.25", {}),  # the board family's default
        ("transformer", "loss.mates = 4", {"loss.mates": 0}),
        ("board", "loss.end_token = false", {}),
    ],
)
def test_another_familys_key_is_accepted_if_it_enables_nothing(tmp_path, family, setting, command_settings):
    path = tmp_path / "mine.toml"
    path.write_text(f'extends = "{family}"\n{setting}')
    recipe = build_recipe(path, command_settings)
    require_effective_preset(path, recipe, has_data=False, settings=command_settings)
    assert recipe == build_recipe(family, {})


def test_a_setting_that_a_custom_config_class_does_not_take_is_refused(tmp_path):
    source_path = new(tmp_path / "mine") / "model.py"
    source = source_path.read_text().replace("        dropout: float = 0.0,\n", "")
    source_path.write_text(source.replace("self.dropout = dropout", "self.dropout = 0.0"))
    with pytest.raises(ConfigError, match=r"model\.dropout has no effect"):
        train(tmp_path / "mine", steps=1, out=tmp_path / "run", settings={"model.dropout": 0.1})


@pytest.mark.parametrize("name", sorted(list_shipped_files("presets")))
def test_a_users_copy_of_a_shipped_preset_is_accepted(tmp_path, name):
    preset = shutil.copy(str(list_shipped_files("presets")[name]), tmp_path / "copy.toml")
    recipe = parse_recipe(read_preset(preset))
    require_effective_preset(preset, recipe, has_data=True)
    assert recipe == parse_recipe(read_preset(name))

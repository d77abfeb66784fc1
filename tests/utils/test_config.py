"""A setting is applied or refused, never ignored."""

import pytest

from tinychess.api.budget import budget
from tinychess.api.new import new
from tinychess.errors import ConfigError
from tinychess.utils.config import apply_overrides, parse_count, parse_seconds, parse_settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[modle]", "Did you mean model"),
        ("[model.width]", "model.width must be a whole number"),
        ('"model.width" = 64\n[model]\nwidth = 32', "sets model.width 2 times"),
        (f"[model]\nstrictness = 1{'0' * 400}", "must be finite"),
    ],
    ids=["empty-table", "table-for-number", "repeated-key", "overflow"],
)
def test_invalid_preset_is_refused(tmp_path, text, message):
    (tmp_path / "preset.toml").write_text(f'extends = "board"\n{text}\n')
    with pytest.raises(ConfigError, match=message):
        budget(preset=tmp_path / "preset.toml")


def test_empty_table_keeps_base_values():
    assert apply_overrides({"model": {"width": 8}}, {"model": {}}) == {"model": {"width": 8}}


def test_every_command_line_setting_is_parsed_or_refused():
    assert parse_settings(["model={width=8}", "model={layers=2}"]) == {"model.width": 8, "model.layers": 2}
    assert parse_settings(["seed=1\nother=2"]) == {"seed": "1\nother=2"}
    with pytest.raises(ConfigError, match="sets nothing"):
        parse_settings(["data.styles={}"])


@pytest.mark.parametrize("parse_value", [parse_count, parse_seconds])
def test_overflowing_number_is_refused(parse_value):
    with pytest.raises(ConfigError):
        parse_value("9" * 400)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "board", "context": 100}, "only to the transformer"),
        ({"family": "board", "settings": {"model.layers": 2}}, "model.layers has no effect"),
        ({"family": "board", "settings": {"batch.games": 2}}, "batch.games has no effect"),
        ({"preset": "board", "max_params": "2M"}, "--max-params has no effect"),
        ({"context": 10**9}, "at most 131,072"),
        ({"max_params": "1e12"}, "at most 100,000,000,000"),
    ],
)
def test_budget_refuses_ignored_or_oversized_options(options, message):
    with pytest.raises(ConfigError, match=message):
        budget(**options)


def test_budget_applies_tokenizer_settings():
    rows = budget(family="transformer", tokenizer="square-pair", settings={"tokenizer.pad_to": 500})
    assert {row["vocabulary"] for row in rows} == {500}


def test_budget_runs_edited_code_only_with_trust_and_only_once(tmp_path):
    directory = new(tmp_path / "mine")
    marker = tmp_path / "executed"
    expected_rows = budget(preset=directory)
    with (directory / "model.py").open("a") as file:
        file.write(f"\nopen({str(marker)!r}, 'w').close()\n")
    with pytest.raises(ConfigError, match="--trust-remote-code"):
        budget(preset=directory)
    assert not marker.exists()
    assert budget(preset=directory, trust_remote_code=True) == expected_rows
    assert marker.exists()
    with pytest.raises(ConfigError, match="--trust-remote-code"):
        budget(preset=directory)


def test_budget_error_names_minimum_parameter_count():
    with pytest.raises(ConfigError, match="smallest has") as raised:
        budget(100)
    minimum_count = parse_count(str(raised.value).split("smallest has ")[1].partition(":")[0])
    assert [row["params"] for row in budget(minimum_count)] == [minimum_count]
    with pytest.raises(ConfigError, match="No model fits"):
        budget(minimum_count - 1)

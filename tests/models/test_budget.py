import json
import subprocess
import sys
from dataclasses import fields

import pytest

from tinychess.api.budget import budget
from tinychess.errors import ConfigError
from tinychess.models import registry
from tinychess.models.building import count_built_parameters
from tinychess.tokenizers.vocabulary import Vocabulary


def parse_model_settings(row):
    settings_class = type(registry.parse_family_sections({"model": {"family": row["family"]}})["model"])
    return settings_class(**{field.name: row[field.name] for field in fields(settings_class) if field.name in row})


@pytest.mark.parametrize("cap", [50_000, 1_000_000, 300_000_000])
def test_rows_fill_the_cap_and_have_the_count_of_the_built_model(cap):
    rows = budget(cap)
    assert {row["tokenizer"] for row in rows} >= {"square-pair", "piece-square", "san"}
    for row in rows[:: 1 if cap == 1_000_000 else 5]:
        assert 0.98 * cap <= row["params"] <= cap
        assert count_built_parameters(parse_model_settings(row), Vocabulary(name=row["tokenizer"]))[0] == row["params"]


def test_impossible_cap_names_the_smallest_model():
    with pytest.raises(ConfigError, match=r"smallest has [\d,]+") as error:
        budget(100)
    smallest_count = int(str(error.value).split("has ")[1].split(":")[0].replace(",", ""))
    assert budget(smallest_count)[0]["params"] == smallest_count


def test_context_applies_only_to_families_that_have_it():
    contexts = {row["family"]: row.get("context") for row in budget(context=300)}
    assert contexts == {"board": None, "transformer": 300}
    with pytest.raises(ConfigError, match="--context applies only to the transformer family"):
        budget(family="board", context=300)
    with pytest.raises(ConfigError, match="--context must be at most 131,072"):
        budget(context=10**9)


@pytest.mark.parametrize("arguments", [["--help"], ["budget", "--json"], ["budget", "--preset", "omlchet", "--json"]])
def test_help_and_budget_import_no_heavy_package(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tinychess", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert not imported_modules & {"torch", "numba", "transformers"}
    if arguments == ["--help"]:
        assert "sweep" in result.stdout
    else:
        assert json.loads(result.stdout)[0]["params"]


@pytest.mark.parametrize("tokenizer", ["square-pair", "uci"])
def test_solver_prefers_sizes_that_suit_a_gpu(tokenizer):
    rows = [row for row in budget(family="transformer", tokenizer=tokenizer) if row["layers"] >= 3]
    assert rows
    assert all(row["feed_forward"] % 8 == 0 and row["width"] // row["heads"] % 8 == 0 for row in rows)

"""The manual agrees with the code: its links, its table of settings and its worked examples."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from tinychess.artifacts.limits import get_max_values
from tinychess.artifacts.recipe import parse_recipe
from tinychess.evaluation.suites import load_suite
from tinychess.games.filters import FILTER_LIMITS
from tinychess.models.registry import DEFAULT_FAMILY_NAME, get_family, list_family_names
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils.config import iterate_leaves
from tinychess.utils.records import to_json_object

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "submissions" / "README.md", *sorted(DOCS.glob("*.md"))]
# A recipe stores these under other keys.
PRESET_ONLY_KEYS = {"extends", "inherit", "model.file", "tokenizer.file", "training.file", "stop.time"}
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class SettingRow(NamedTuple):
    default: str
    limit: str
    family: str
    meaning: str


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def list_code_blocks(page_name, language):
    blocks = CODE_BLOCK.findall((DOCS / page_name).read_text("utf-8"))
    selected_blocks = [code for block_language, code in blocks if block_language == language]
    assert selected_blocks
    return selected_blocks


def list_anchors(page):
    """Return the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def get_recipe_defaults(family_name):
    """Return the default of every dotted key of the family's recipes."""
    tokenizer_name = get_family(family_name).tokenizer_names[0]
    recipe = parse_recipe({"model": {"family": family_name}, "tokenizer": {"name": tokenizer_name}})
    table = recipe.to_table() | {"tokenizer": to_json_object(Vocabulary())}
    return dict(iterate_leaves(table)) | {"model.family": DEFAULT_FAMILY_NAME}


def parse_default(cell, family_name):
    """`cell` is "none", one TOML value in backticks, or such a value after each family's name."""
    if cell == "none":
        return None
    literals = dict(re.findall(r"(?:(\w+) )?`([^`]+)`", cell))
    literal = literals[family_name] if family_name in literals else literals[""]
    return tomllib.loads(f"value = {literal}")["value"]


@pytest.fixture(scope="module")
def setting_rows():
    matches = re.findall(r"^\| `([\w.]+)` \|(.*)\|$", read_prose(DOCS / "settings.md"), re.MULTILINE)
    rows = {key: SettingRow(*(cell.strip() for cell in cells.split("|"))) for key, cells in matches}
    assert len(rows) == len(matches), "A key has two rows."
    return rows


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme] == []


def test_settings_table_has_exactly_the_recipe_keys_with_a_meaning(setting_rows):
    recipe_keys = {key for family_name in list_family_names() for key in get_recipe_defaults(family_name)}
    assert setting_rows.keys() == recipe_keys | PRESET_ONLY_KEYS
    assert [key for key, row in setting_rows.items() if not row.meaning] == []


@pytest.mark.parametrize("family_name", list_family_names())
def test_settings_table_has_each_default(setting_rows, family_name):
    defaults = get_recipe_defaults(family_name)
    assert {key: parse_default(setting_rows[key].default, family_name) for key in defaults} == defaults


@pytest.mark.parametrize("family_name", list_family_names())
def test_settings_table_has_each_limit(setting_rows, family_name):
    filter_limits = {f"data.filters.{name}": maximum for name, maximum in FILTER_LIMITS.items()}
    limits = get_max_values(get_family(family_name)) | filter_limits
    documented_limits = {key: setting_rows[key].limit.rpartition(" ")[2] for key in limits}
    assert documented_limits == {key: f"{maximum:,}" for key, maximum in limits.items()}


def test_settings_table_names_the_family_of_each_key_that_is_not_shared(setting_rows):
    keys_by_family = {family_name: get_recipe_defaults(family_name) for family_name in list_family_names()}
    for key, row in setting_rows.items():
        family_names = [family_name for family_name, keys in keys_by_family.items() if key in keys]
        if 0 < len(family_names) < len(keys_by_family):
            assert row.family == ", ".join(family_names), key


def test_family_example_quotes_the_tested_family():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tests" / "window_family").glob("*.py"))
    assert [code for code in list_code_blocks("extending.md", "python") if code not in source] == []


def test_example_diffs_apply_to_the_source():
    for diff in list_code_blocks("extending.md", "diff"):
        header, *lines = diff.splitlines(keepends=True)
        source = (ROOT / header.removeprefix("--- ").strip()).read_text("utf-8")
        old_text = "".join(line[1:] for line in lines if not line.startswith("+"))
        assert source.count(old_text) == 1, diff


def test_suite_example_samples_late_positions(tmp_path):
    (suite_text,) = list_code_blocks("extending.md", "toml")
    (tmp_path / "late-checks.toml").write_text(suite_text, "utf-8")
    suite = load_suite(str(tmp_path / "late-checks.toml")).resize(10)
    plies = suite.sample_positions()["late-checks"].positions.plies
    assert len(plies) == 10
    assert 120 <= plies.min() <= plies.max() <= 200

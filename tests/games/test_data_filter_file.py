"""`--filters FILE` and the other settings of `data` are applied or refused."""

import pytest

from tinychess.api import data
from tinychess.api.filter_file import read_filter_file
from tinychess.artifacts.presets import list_shipped_files
from tinychess.errors import ConfigError
from tinychess.games.filters import FILTER_LIMITS, Filters
from tinychess.games.sources import open_games

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def parse_filter_text(tmp_path):
    def write_and_read_file(text):
        (tmp_path / "filters.toml").write_text(text)
        return read_filter_file(tmp_path / "filters.toml")

    return write_and_read_file


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[data.filter]\nmin_rating = 1", "Did you mean data.filters"),
        ("[dta.filters]\nmin_rating = 1", "Did you mean data"),
        ("[data]\nmin_rating = 1", "data.min_rating"),
        ("[data]\nmax_plies = 100", r"data.max_plies has no effect"),
        ("min_plies = 4\n[data.filters]\nrated = true", "min_plies has no effect"),
        ("[data.filters]\nrated = true\n[filters]\nmin_plies = 4", "filters has no effect"),
        ("data = 3", "must be a table"),
        ("min_ratng = 1", "Did you mean min_rating"),
        ('extends = "chess-lm"\nmin_rating = 1', "min_rating"),
        ('extends = "chess-lm"\n[data.filtres]\nmin_rating = 1', "data.filtres"),
        ('extends = "missing.toml"', "no such file"),
    ],
)
def test_key_with_no_effect_is_refused(parse_filter_text, text, message):
    with pytest.raises(ConfigError, match=message):
        parse_filter_text(text)


def test_extends_applies_the_base_files_filters(parse_filter_text, tmp_path):
    filters = parse_filter_text('extends = "chess-lm"\n[data.filters]\nmin_rating = 2200').filters
    assert filters.items() >= {"min_rating": 2200, "first_games": 250_000, "split_by": "id"}.items()
    (tmp_path / "base.toml").write_text("rated = true")
    assert parse_filter_text('extends = "base.toml"\nmin_plies = 4').filters == {"rated": True, "min_plies": 4}


def test_every_shipped_preset_is_a_filter_file():
    filter_files = {name: read_filter_file(path) for name, path in list_shipped_files("presets").items()}
    assert filter_files["exp5"].filters["min_rating"] == 2000
    assert filter_files["omlchet"].subset == "clean"


def test_files_column_applies_and_arguments_override_its_filters(parse_filter_text, tmp_path):
    (tmp_path / "games.csv").write_text("moves,line\ne4,d4 d5\nc4,d4 d5 c4\n")
    filter_file = parse_filter_text('[data]\ncolumn = "line"\n[data.filters]\nmin_plies = 3\nmax_plies = 3')
    corpus = data.prepare([tmp_path / "games.csv"], tmp_path / "corpus", {"min_plies": 2}, filter_file=filter_file)
    assert corpus.manifest.filters == Filters(min_plies=2, max_plies=3)
    assert corpus.manifest.sizes["moves"] == 5


def test_column_is_refused_for_pgn_and_for_a_corpus(import_games):
    for source in ("1. e4 *", import_games("1. e4 *").corpus.path):
        with pytest.raises(ConfigError, match="--column text has no effect"):
            import_games(source, column="text")


@pytest.mark.parametrize("name", FILTER_LIMITS)
def test_size_above_its_limit_is_refused(import_games, name):
    with pytest.raises(ConfigError, match=f"{name} must be at most"):
        import_games("1. e4 *", **{name: 10**12})
    with pytest.raises(ConfigError, match=f"{name} must be at most"):
        open_games(["games.pgn"], Filters(**{name: 10**12}))

"""Reading `--filters FILE`: a table of filters, a `[data]` table, or a preset."""

from dataclasses import dataclass, fields
from pathlib import Path

from tinychess.errors import ConfigError
from tinychess.games.filters import Filters
from tinychess.games.settings import DataSettings
from tinychess.utils.config import build_settings, build_unknown_name_error, get_subtable
from tinychess.utils.json_types import JsonObject

_FILTER_KEYS = {field.name for field in fields(Filters)}


@dataclass(frozen=True)
class FilterFile:
    """The keys of a `[data]` table that apply to a corpus."""

    filters: JsonObject  # only the keys that the file sets
    subset: str | None = None
    split: str | None = None
    column: str | None = None


_DATA_KEYS = {field.name for field in fields(FilterFile)}


def _validate_data_table(tables: JsonObject) -> None:
    data_table = get_subtable(tables, "data")
    if other_keys := tables.keys() - {"data"}:
        key = min(other_keys)
        raise ConfigError(
            f"{key} has no effect outside [data.filters]. {'Move' if key in _FILTER_KEYS else 'Remove'} it."
        )
    build_settings(DataSettings, data_table, "data")
    if unused_keys := data_table.keys() - _DATA_KEYS:
        raise ConfigError(
            f"data.{min(unused_keys)} has no effect on a corpus. Remove it; filters belong in [data.filters]."
        )


def _validate_filter_table(table: JsonObject) -> None:
    known_keys = {"data", "extends", *_FILTER_KEYS}
    if unknown_keys := table.keys() - known_keys:
        raise build_unknown_name_error("setting", min(unknown_keys), known_keys)
    build_settings(Filters, table)


def _parse_tables(tables: JsonObject) -> FilterFile:
    if "model" in tables:
        from tinychess.artifacts.recipe import parse_recipe

        parse_recipe(tables)
    elif "data" in tables:
        _validate_data_table(tables)
    else:
        _validate_filter_table(tables)
        return FilterFile(tables)
    applicable_settings = {key: value for key, value in get_subtable(tables, "data").items() if key in _DATA_KEYS}
    return build_settings(FilterFile, {"filters": {}, **applicable_settings}, "data")


def read_filter_file(path: Path) -> FilterFile:
    """Read a TOML file or a shipped preset, with all that it `extends`. Every key is validated; no code is run."""
    from tinychess.artifacts.presets import read_preset  # imported lazily, because `data prepare` rarely needs it

    tables = read_preset(path if path.is_file() else str(path), trust=False)
    try:
        return _parse_tables(tables)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None

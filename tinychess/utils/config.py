"""Parsing of user settings: TOML tables into validated dataclasses, `--set` values, durations and counts."""

import dataclasses
import difflib
import functools
import math
import re
import sys
import tomllib
import types
import typing
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TypeVar

from tinychess.errors import ConfigError
from tinychess.utils.json_types import JsonObject, JsonValue

Dataclass = TypeVar("Dataclass")

STORED_KEY = "stored_key"  # field metadata: the key of a field in stored JSON, where it is not the field's name
_TYPE_DESCRIPTIONS: dict[object, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1, "": 1}
_COUNT_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def build_unknown_name_error(category: str, name: object, choices: Iterable[str]) -> ConfigError:
    """Build the error for a `name` that is not among `choices`, with the closest choice as a suggestion."""
    sorted_choices = sorted(choices)
    close_matches = difflib.get_close_matches(str(name), sorted_choices, n=1)
    hint = f"Did you mean {close_matches[0]}?" if close_matches else f"Choose from {', '.join(sorted_choices)}."
    return ConfigError(f"Unknown {category} {name!r}. {hint}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def require_at_most(name: str, value: float | None, maximum: int) -> None:
    """Refuse a `value` above `maximum`. `name` is the flag or setting as the user writes it; None is unset."""
    if value is not None and not value <= maximum:
        raise ConfigError(f"{name} must be at most {maximum:,}, not {value:,}.")


def _convert_union(members: Sequence[object], value: object, name: str, is_stored: bool) -> object:
    """Convert to the first member type that accepts `value`. If none does, raise the first member's error."""
    if value is None and types.NoneType in members:
        return None
    members = [member for member in members if member is not types.NoneType]
    errors = []
    for member in sorted(members, key=lambda member: member is not type(value)):
        try:
            return _convert_value(member, value, name, is_stored)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _convert_sequence(annotation: object, value: object, name: str, is_stored: bool) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} must be a list, not {value!r}.")
    is_tuple = typing.get_origin(annotation) is tuple
    item_types = typing.get_args(annotation)
    if not is_tuple or item_types[-1] is Ellipsis:
        item_types = item_types[:1] * len(value)
    require(len(value) == len(item_types), f"{name} must have {len(item_types)} items, not {len(value)}.")
    pairs = zip(item_types, value, strict=True)
    items = [_convert_value(item_type, item, name, is_stored) for item_type, item in pairs]
    return tuple(items) if is_tuple else items


def _convert_mapping(item_type: object, value: object, name: str, is_stored: bool) -> object:
    if not isinstance(value, dict):
        raise ConfigError(f"{name} must be a table, not {value!r}.")
    if not is_stored and not dataclasses.is_dataclass(item_type):
        return value  # the settings class validates such values, and a recipe keeps them as they were written
    return {key: _convert_value(item_type, item, f"{name}.{key}", is_stored) for key, item in value.items()}


def _convert_scalar(annotation: object, value: object, name: str, is_stored: bool) -> object:
    if annotation is float and isinstance(value, int | float) and not isinstance(value, bool):
        if is_stored:
            return value
        require(abs(value) <= sys.float_info.max, f"{name} must be finite, not {value!r}.")
        return float(value)
    if type(value) is annotation:
        return value
    if annotation is int and type(value) is float and value.is_integer():
        return int(value)
    if annotation is Path and isinstance(value, str | Path):
        return Path(value)
    description = _TYPE_DESCRIPTIONS.get(annotation) or f"of type {getattr(annotation, '__name__', annotation)}"
    raise ConfigError(f"{name} must be {description}, not {value!r}.")


def _convert_value(annotation: object, value: object, name: str, is_stored: bool) -> object:
    """Validate `value` against a type annotation, and convert it. `name` is its dotted key."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation in (object, typing.Any):
        return value
    if origin in (types.UnionType, typing.Union):
        return _convert_union(arguments, value, name, is_stored)
    if origin is typing.Literal:
        if value not in arguments:
            raise build_unknown_name_error(name, value, map(str, arguments))
        return value
    if origin in (tuple, list, Sequence):
        return _convert_sequence(annotation, value, name, is_stored)
    if origin in (dict, Mapping):
        return _convert_mapping(arguments[1], value, name, is_stored)
    if typing.is_typeddict(annotation):
        return _convert_mapping(object, value, name, is_stored)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        if dataclasses.is_dataclass(value):
            return value
        return build_dataclass(annotation, value, name, is_stored=is_stored)
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        try:
            return annotation(value)
        except ValueError:
            raise build_unknown_name_error(name, value, (str(member.value) for member in annotation)) from None
    return _convert_scalar(annotation, value, name, is_stored)


@functools.cache
def _get_field_types(dataclass_type: type) -> dict[str, object]:
    return typing.get_type_hints(dataclass_type)


def build_dataclass(dataclass_type: type[Dataclass], table: object, section: str = "", *, is_stored: bool) -> Dataclass:
    """Build a dataclass from `table`. A ConfigError names the dotted key of a missing or invalid value.

    A table that `is_stored` was written by tinychess: it may have unknown keys, and numbers that are not finite.
    """
    if not isinstance(table, Mapping):
        raise ConfigError(f"{section or 'The top level'} must be a table, not {table!r}.")
    prefix = f"{section}." if section else ""
    fields_by_key = {
        field.metadata.get(STORED_KEY, field.name): field
        for field in dataclasses.fields(dataclass_type)  # type: ignore[arg-type]
        if field.init
    }
    unknown_keys = [key for key in table if key not in fields_by_key]
    if unknown_keys and not is_stored:
        raise build_unknown_name_error("setting", prefix + unknown_keys[0], (prefix + key for key in fields_by_key))
    for key, field in fields_by_key.items():
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require(has_default or key in table, f"The {'key' if is_stored else 'setting'} {prefix}{key} is missing.")
    field_types = _get_field_types(typing.cast(type, dataclass_type))
    values = {}
    for key, value in table.items():
        if key in fields_by_key:
            name = fields_by_key[key].name
            values[name] = _convert_value(field_types[name], value, prefix + key, is_stored)
    return dataclass_type(**values)


def build_settings(settings_type: type[Dataclass], table: object, section: str = "") -> Dataclass:
    """Build a dataclass from a user's table, refusing unknown keys and values of the wrong type by name."""
    return build_dataclass(settings_type, table, section, is_stored=False)


def read_toml(file: Traversable) -> JsonObject:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:  # TOMLDecodeError, UnicodeDecodeError, or an integer of thousands of digits
        raise ConfigError(f"{file} is not valid TOML in UTF-8: {error}.") from None
    # To TOML, "model.width" in quotes and `width` under [model] are different keys.
    for key, count in Counter(key for key, _ in iterate_leaves(table)).items():
        require(count == 1, f"{file} sets {key} {count} times. Keep one.")
    return table


def get_subtable(table: Mapping[str, JsonValue], key: str) -> JsonObject:
    """Return a shallow copy of the table under `key`, which is empty if the key is absent."""
    subtable = table.get(key, {})
    if not isinstance(subtable, Mapping):
        raise ConfigError(f"{key} must be a table, not {subtable!r}.")
    return dict(subtable)


def iterate_leaves(table: Mapping[str, JsonValue], prefix: str = "") -> Iterator[tuple[str, JsonValue]]:
    """Yield each dotted key of nested tables with its value. An empty table is a value too."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flatten_table(table: Mapping[str, JsonValue], prefix: str = "") -> JsonObject:
    """Return the values of validated tables by dotted key. It omits empty tables: read input with `iterate_leaves`."""
    return {key: value for key, value in iterate_leaves(table, prefix) if not isinstance(value, Mapping)}


def apply_overrides(table: Mapping[str, JsonValue], overrides: Mapping[str, JsonValue]) -> JsonObject:
    """Return a copy of `table` with `overrides`, dotted or nested, applied. Empty tables stay, to be validated."""
    result: JsonObject = {}
    for dotted_key, value in (*iterate_leaves(table), *iterate_leaves(overrides)):
        *sections, key = dotted_key.split(".")
        parent = result
        for section in sections:
            child = parent.setdefault(section, {})
            if not isinstance(child, dict):
                raise ConfigError(f"{dotted_key} cannot be set: {section} is not a table.")
            parent = child
        if not isinstance(value, Mapping):
            parent[key] = value
        elif not isinstance(parent.get(key), dict):
            parent[key] = {}
    return result


def _parse_value(text: str) -> JsonValue:
    try:
        document = tomllib.loads(f"value = {text}")
    except ValueError:
        return text.strip()
    return document["value"] if len(document) == 1 else text.strip()


def parse_settings(settings: Iterable[str]) -> JsonObject:
    """Parse `key=value` pairs from the command line, by dotted key. A value is TOML, or else plain text."""
    values: JsonObject = {}
    for setting in settings:
        key, equals_sign, text = setting.partition("=")
        require(equals_sign and key.strip(), f"--set takes key=value, such as model.width=64, not {setting!r}.")
        for dotted_key, value in iterate_leaves({key.strip(): _parse_value(text)}):
            require(value != {}, f"--set {dotted_key}={{}} sets nothing. Name each key and its value.")
            values[dotted_key] = value
    return values


def parse_seconds(duration: str | float) -> float:
    """Parse a duration such as `90`, `90s`, `20m`, `1.5h` or `1h30m`."""
    term_pattern = r"(\d+\.?\d*|\.\d+)\s*(d|h|min|m|s|$)\s*"
    text = str(duration).strip().lower()
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(term_pattern, text))
    is_valid = re.fullmatch(f"(?:{term_pattern})+", text) and not re.search(r"[dhmn]\s*[\d.]+$", text)
    require(is_valid and 0 < seconds < math.inf, f"{duration!r} is not a duration. Write it as 90s, 20m or 1h30m.")
    return seconds


def parse_count(count: str | float) -> int:
    """Parse a count such as `1e6`, `1M`, `1_000_000`, `1,000,000` or `500k`."""
    text = str(count).strip().lower()
    match = re.fullmatch(r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*(?:\.\d*)?(?:e\+?\d{1,2})?)\s*([kmb]?)", text)
    value = float(match[1].replace(",", "")) * _COUNT_MULTIPLIERS[match[2]] if match else 0
    require(1 <= value < math.inf, f"{count!r} is not a count. Write it as 1e6, 1M or 1_000_000.")
    return round(value)

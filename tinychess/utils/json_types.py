"""Type aliases for parsed JSON and TOML."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    JsonValue: TypeAlias = bool | int | float | str | Sequence["JsonValue"] | Mapping[str, "JsonValue"] | None
else:
    JsonValue = object  # `typing.get_type_hints` cannot resolve a recursive alias from another module

JsonObject: TypeAlias = dict[str, JsonValue]

"""The options of the UCI engine. No heavy module is imported, because they are declared before the model loads."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from tinychess.errors import ConfigError
from tinychess.play.sampling import MAX_MULTI_PV, MAX_RATING, SamplingSettings
from tinychess.tokenizers.vocabulary import RATING_BUCKETS
from tinychess.utils.config import require

_ASSIGNMENT = re.compile(r"name (.+?)(?: value ?(.*))?")


class ModelFeatures(NamedTuple):
    """What a model's files show before it loads. A feature that they do not rule out is true."""

    ratings: bool = True
    value: bool = True


class _SpinOption(NamedTuple):
    field_name: str
    minimum: int
    maximum: int


_SPIN_OPTIONS = {
    "Threads": _SpinOption("thread_count", 1, 1024),
    "MultiPV": _SpinOption("line_count", 1, MAX_MULTI_PV),
    "Move Overhead": _SpinOption("overhead_milliseconds", 0, 60_000),
    "Hash": _SpinOption("hash_megabytes", 1, 33_554_432),
    "UCI_Elo": _SpinOption("elo", RATING_BUCKETS[0], RATING_BUCKETS[-1]),
    "Rating": _SpinOption("rating", 0, MAX_RATING),
}
_CHECK_OPTIONS = {
    "UCI_ShowWDL": "shows_wdl",
    "UCI_LimitStrength": "limits_strength",
    "Search": "searches",
    "Ponder": "may_ponder",
}
_FLOAT_OPTIONS = {"Temperature": "temperature", "TopP": "top_p"}
_UNSUPPORTED_OPTION = "SyzygyPath"  # lichess-bot fails unless it is declared
_OPTION_NAMES = {name.lower(): name for name in (*_SPIN_OPTIONS, *_CHECK_OPTIONS, *_FLOAT_OPTIONS, _UNSUPPORTED_OPTION)}
_RATING_OPTIONS = {"UCI_LimitStrength", "UCI_Elo", "Rating"}
_SEARCH_OPTIONS = {"Search", "Ponder"}


@dataclass(frozen=True, kw_only=True)
class UciOptions:
    thread_count: int = 1
    line_count: int = 1
    overhead_milliseconds: int = 10
    hash_megabytes: int = 256  # the limit on the size of the search tree
    elo: int = 1500
    rating: int = 0
    shows_wdl: bool = True
    limits_strength: bool = False
    searches: bool = False
    may_ponder: bool = False  # it only announces that `go ponder` may come
    temperature: float = 0.0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        SamplingSettings(temperature=self.temperature, top_p=self.top_p)  # validates both

    @classmethod
    def from_settings(cls, settings: SamplingSettings) -> "UciOptions":
        return cls(temperature=settings.temperature, top_p=settings.top_p, rating=settings.rating or 0)

    def build_settings(self) -> SamplingSettings:
        # A GUI sets options in any order, so TopP is kept while Temperature is 0.
        top_p = self.top_p if self.temperature else 1.0
        rating = self.elo if self.limits_strength else self.rating or None
        return SamplingSettings(temperature=self.temperature, top_p=top_p, rating=rating)

    def list_declarations(self, features: ModelFeatures) -> list[str]:
        """The `option` lines. An option that needs a feature which the model lacks is left out."""
        types = {
            name: f"spin default {getattr(self, field_name)} min {minimum} max {maximum}"
            for name, (field_name, minimum, maximum) in _SPIN_OPTIONS.items()
        }
        types |= {name: f"check default {getattr(self, field)}".lower() for name, field in _CHECK_OPTIONS.items()}
        types |= {name: f"string default {getattr(self, field)}" for name, field in _FLOAT_OPTIONS.items()}
        types[_UNSUPPORTED_OPTION] = "string default <empty>"
        return [
            f"option name {name} type {text}"
            for name, text in types.items()
            if (features.ratings or name not in _RATING_OPTIONS) and (features.value or name not in _SEARCH_OPTIONS)
        ]

    def _set_value(self, name: str, text: str) -> "UciOptions":
        value: float
        if name in _SPIN_OPTIONS:
            field_name, minimum, maximum = _SPIN_OPTIONS[name]
            value = int(text)
            require(minimum <= value <= maximum, f"it must be between {minimum} and {maximum}, not {value}.")
        elif name in _CHECK_OPTIONS:
            require(text.lower() in ("true", "false"), f"it must be true or false, not {text[:40]!r}.")
            field_name = _CHECK_OPTIONS[name]
            value = text.lower() == "true"
        elif name in _FLOAT_OPTIONS:
            field_name = _FLOAT_OPTIONS[name]
            value = float(text)
        else:
            require(text in ("", "<empty>"), "this engine does not support it.")
            return self
        return replace(self, **{field_name: value})  # type: ignore[arg-type]

    def apply_assignment(self, assignment: str) -> "UciOptions":
        """`assignment` is the text after `setoption`. Raises ConfigError for an unknown name or an invalid value."""
        match = _ASSIGNMENT.fullmatch(assignment)
        if not match or match[1].lower() not in _OPTION_NAMES:
            raise ConfigError(f"There is no option {match[1][:40] if match else ''!r}.")
        name = _OPTION_NAMES[match[1].lower()]
        try:
            return self._set_value(name, match[2] or "")
        except ValueError as error:
            raise ConfigError(f"{name} is unchanged: {error}") from None

"""The settings that determine a corpus's content: which games are kept, and how they are split."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from tinychess.utils.config import build_settings, build_unknown_name_error, require, require_at_most
from tinychess.utils.json_types import JsonObject, JsonValue

Speed = Literal["bullet", "blitz", "rapid", "classical", "correspondence"]
Termination = Literal["normal", "time_forfeit", "abandoned", "rules_infraction", "adjudication", "unterminated"]
SplitKey = Literal["moves", "id"]
SPEEDS: tuple[Speed, ...] = get_args(Speed)
TERMINATIONS: tuple[Termination, ...] = get_args(Termination)
SPLIT_SETTINGS = ("validation_share", "test_share", "split_by")
MAX_PLAYER_LENGTH = 255
# Not checked by Filters itself: a stored corpus with a larger value must still open.
FILTER_LIMITS = {
    "min_rating": 100_000,
    "max_rating": 100_000,
    "min_duration_seconds": 1_000_000_000,
    "max_duration_seconds": 1_000_000_000,
    "min_plies": 1_000_000,
    "max_plies": 1_000_000,
    "first_games": 100_000_000_000,
}


def _require_valid_range(name: str, minimum: int | None, maximum: int | None) -> None:
    require(minimum is None or minimum >= 0, f"min_{name} cannot be negative, but is {minimum}.")
    require(maximum is None or maximum >= 1, f"max_{name} must be at least 1, not {maximum}.")
    if minimum is not None and maximum is not None:
        require(minimum <= maximum, f"min_{name} ({minimum}) is above max_{name} ({maximum}).")


def _require_known_names(category: str, names: tuple[str, ...], choices: tuple[str, ...]) -> None:
    for name in names:
        if name not in choices:
            raise build_unknown_name_error(category, name, choices)


@dataclass(frozen=True, kw_only=True)
class Filters:
    """The defaults keep every legal standard game once. A game that lacks a filter's field fails that filter."""

    player: str | None = None  # keep this person's games, and learn and score only their moves
    min_rating: int | None = None  # of both players
    max_rating: int | None = None
    min_duration_seconds: int | None = None  # base + 40 x increment
    max_duration_seconds: int | None = None
    speeds: tuple[Speed, ...] = ()
    rated: bool = False
    terminations: tuple[Termination, ...] = ()
    known_result: bool = False
    no_bots: bool = False
    min_plies: int | None = None
    max_plies: int | None = None
    exclude_months: tuple[str, ...] = ()  # "2019-12", or "2022" for a whole year; undated games pass
    first_games: int | None = None  # stop reading when this many are kept
    keep_duplicates: bool = False
    validation_share: float = 0.02
    test_share: float = 0.02
    split_by: SplitKey = "moves"

    def __post_init__(self) -> None:
        require(
            self.player is None or 0 < len(self.player.strip()) <= MAX_PLAYER_LENGTH,
            f"player must be a name of 1 to {MAX_PLAYER_LENGTH} characters.",
        )
        _require_valid_range("rating", self.min_rating, self.max_rating)
        _require_valid_range("duration_seconds", self.min_duration_seconds, self.max_duration_seconds)
        _require_valid_range("plies", self.min_plies, self.max_plies)
        _require_known_names("speed", self.speeds, SPEEDS)
        _require_known_names("termination", self.terminations, TERMINATIONS)
        _require_known_names("split key", (self.split_by,), get_args(SplitKey))
        for month in self.exclude_months:
            require(
                re.fullmatch(r"[1-9]\d{3}(-(0[1-9]|1[0-2]))?", month),
                f"exclude_months: {month!r} is not a month. Write 2019-12, or 2022 for a whole year.",
            )
        require(
            self.first_games is None or self.first_games >= 1,
            f"first_games must be at least 1, not {self.first_games}.",
        )
        require(
            self.validation_share >= 0 and self.test_share >= 0 and self.validation_share + self.test_share <= 1,
            "validation_share and test_share are fractions that add up to at most 1, "
            f"not {self.validation_share} and {self.test_share}.",
        )


# A mapping sets exactly its keys. A Filters object sets the fields that differ from their defaults.
FilterSettings = Filters | Mapping[str, JsonValue]


def get_explicit_settings(settings: FilterSettings) -> JsonObject:
    if isinstance(settings, Filters):
        return {name: value for name, value in vars(settings).items() if value != getattr(Filters, name)}
    return dict(settings)


def get_split_settings(settings: FilterSettings) -> JsonObject:
    """Return the SPLIT_SETTINGS that `settings` sets explicitly."""
    return {name: value for name, value in get_explicit_settings(settings).items() if name in SPLIT_SETTINGS}


def resolve_filters(settings: FilterSettings, inherited: Filters) -> Filters:
    """Build Filters from `settings`. Where it sets none, the SPLIT_SETTINGS and `player` are those of `inherited`."""
    inherited_settings = {name: getattr(inherited, name) for name in (*SPLIT_SETTINGS, "player")}
    return build_settings(Filters, inherited_settings | get_explicit_settings(settings))


def require_filter_limits(filters: Filters) -> None:
    for name, maximum in FILTER_LIMITS.items():
        require_at_most(name, getattr(filters, name), maximum)

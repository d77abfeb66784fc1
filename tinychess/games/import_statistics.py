"""The status of each imported game, and the totals: read = kept + skipped."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from tinychess.errors import DataError
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import stored_as

MAX_LOCATIONS_PER_REASON = 3


class ImportStatus(IntEnum):
    """KEPT, or the reason for skipping a game."""

    KEPT = 0
    # Invalid games, at which --strict stops.
    VARIANT = 1
    SETUP_POSITION = 2
    ILLEGAL_MOVE = 3
    AMBIGUOUS_MOVE = 4
    NULL_MOVE = 5
    UNREADABLE = 6
    TOO_LONG = 7
    TRUNCATED = 8
    # Valid games that are filtered out.
    NO_MOVES = 9
    DUPLICATE = 10
    RATING = 11
    TIME_CONTROL = 12
    SPEED = 13
    UNRATED = 14
    TERMINATION = 15
    UNKNOWN_RESULT = 16
    BOT = 17
    MONTH = 18
    PLIES = 19
    PLAYER = 20

    @property
    def reason(self) -> str:
        """The key of this status in manifests and in `--json` output."""
        return self.name.lower()


ERROR_STATUSES = tuple(status for status in ImportStatus if ImportStatus.KEPT < status < ImportStatus.NO_MOVES)


@dataclass
class ImportCounts:
    """Game counts, as a manifest stores them. Each dictionary is keyed by reason."""

    read: int = 0
    kept: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    # The source, game number and error of the first MAX_LOCATIONS_PER_REASON games.
    locations: dict[str, list[str]] = field(default_factory=dict, metadata=stored_as("places"))
    unread: dict[str, int] = field(default_factory=dict)  # games with an unparsable value, which is stored as unknown

    def build_report(self) -> JsonObject:
        """Return the counts under the keys of `--json`."""
        return {
            "games_read": self.read,
            "games_kept": self.kept,
            "skipped": self.skipped,
            "unread": self.unread,
            "places": self.locations,
        }

    def __str__(self) -> str:
        totals = f"{self.read:,} games read, {self.kept:,} kept"
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        return f"{totals}; skipped: {reasons}" if reasons else totals


ImportProgressCallback = Callable[[ImportCounts], None]


class NothingKeptError(DataError):
    """The sources were read completely, and every game was skipped."""

    def __init__(self, source_names: str, counts: ImportCounts) -> None:
        main_reason = max(counts.skipped, key=counts.skipped.__getitem__, default=None)
        example = counts.locations[main_reason][0] if main_reason else "There is no game in it."
        super().__init__(f"No game was kept from {source_names}: {counts}. {example}")
        self.source_names = source_names
        self.counts = counts

    def __reduce__(self) -> tuple[type["NothingKeptError"], tuple[str, ImportCounts]]:
        return NothingKeptError, (self.source_names, self.counts)

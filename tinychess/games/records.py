"""A game's metadata, in the binary layout that the readers produce and a corpus stores."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tinychess.games.games import GAME_INFO_DTYPE

MAX_PLIES = 20_000  # the 75-move rule ends every game before this
RESULTS = ("*", "1-0", "0-1", "1/2-1/2")  # indexed by the `result` field of GAME_INFO_DTYPE

# 0 means "unknown" in `id`, `speed` and `termination`.
RECORD = np.dtype(
    [
        ("move_hash", "<u8"),
        ("id", "<u8"),  # up to eight characters verbatim, or a hash of a longer id with the top bit set
        ("start", "<i8"),  # the index of its first move in moves.bin
        ("clock_start", "<i8"),  # the index of its first clock in clocks.bin, or -1
        ("plies", "<u2"),
        ("info", GAME_INFO_DTYPE),
        ("speed", "u1"),  # 1 + its index in SPEEDS
        ("termination", "u1"),  # 1 + its index in TERMINATIONS
        ("rated", "?"),
        ("white_bot", "?"),
        ("black_bot", "?"),
        ("split", "u1"),  # its index in SPLITS
    ]
)

# A clock is a 16-bit code: tenths of a second below one hour, seconds below six hours, and minutes above that.
FIRST_SECONDS_CODE = 36_000
FIRST_MINUTES_CODE = 54_000
NO_CLOCK = 65_535
CLOCK_SECONDS = np.concatenate(
    [
        np.arange(FIRST_SECONDS_CODE) / 10,
        np.arange(3600, 21_600),
        21_600 + 60 * np.arange(NO_CLOCK - FIRST_MINUTES_CODE),
        [np.nan],
    ]
).astype(np.float32)

_MIN_DURATION_SECONDS_BY_SPEED = (1, 180, 480, 1500)  # bullet, blitz, rapid, classical


@dataclass(frozen=True, eq=False)
class GameBatch:
    """Consecutive games of a source. A game that is already skipped may have no plies."""

    records: np.ndarray  # RECORD, (game_count,)
    statuses: np.ndarray  # uint8 ImportStatus, (game_count,)
    moves: np.ndarray  # uint16, all games concatenated
    clocks: np.ndarray | None  # uint16 clock codes, shaped like `moves`
    describe_game: Callable[[int], str]  # a game's location in its source, and its error if it has one
    unread_masks: dict[str, np.ndarray] = field(default_factory=dict)  # by field, the games whose value is unparsable
    player_colors: np.ndarray | None = None  # uint8, (game_count,): only with the `player` filter


def estimate_duration_seconds(base_seconds: np.ndarray, increment_seconds: np.ndarray) -> np.ndarray:
    """Return the duration of a typical game by Lichess's formula, which is 0 without a time control."""
    return base_seconds.astype(np.int64) + 40 * increment_seconds.astype(np.int64)


def classify_speeds(duration_seconds: np.ndarray) -> np.ndarray:
    """Return the `speed` field of games that are not correspondence games."""
    return np.searchsorted(_MIN_DURATION_SECONDS_BY_SPEED, duration_seconds, side="right")

"""The limits of a UCI `go` command, and the share of the clock that one move gets."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import chess

_DEFAULT_SECONDS = 1.0  # for a `go` with no limit
_DEFAULT_MOVES_TO_GO = 30
_INCREMENT_SHARE = 0.8
_MAX_CLOCK_SHARE = 0.5
_MAX_VALUE = 10**15


@dataclass(frozen=True, kw_only=True)
class SearchLimits:
    seconds: float = math.inf
    node_count: float = math.inf
    depth: float = math.inf
    is_clock_share: bool = False  # whether unused `seconds` stay on the clock


def parse_search_limits(words: list[str], turn: chess.Color, overhead_seconds: float) -> SearchLimits:
    """A value that is not an integer is ignored, as the protocol requires of unknown words."""
    values = {}
    for name, text in pairwise(words):
        with suppress(ValueError):
            values[name] = max(0, min(int(text), _MAX_VALUE))
    if "infinite" in words:
        return SearchLimits()
    side = "w" if turn == chess.WHITE else "b"
    seconds = math.inf
    if f"{side}time" in values:
        clock_seconds = values[f"{side}time"] / 1000
        moves_to_go = values.get("movestogo") or _DEFAULT_MOVES_TO_GO
        share = clock_seconds / moves_to_go + _INCREMENT_SHARE * values.get(f"{side}inc", 0) / 1000
        seconds = min(share, _MAX_CLOCK_SHARE * clock_seconds) - overhead_seconds
    if "movetime" in values:
        seconds = min(seconds, values["movetime"] / 1000 - overhead_seconds)
    if seconds == math.inf and not {"nodes", "depth"} & values.keys():
        seconds = _DEFAULT_SECONDS
    return SearchLimits(
        seconds=seconds,
        node_count=values.get("nodes", math.inf),
        depth=values.get("depth", math.inf),
        is_clock_share=f"{side}time" in values and "movetime" not in values,
    )

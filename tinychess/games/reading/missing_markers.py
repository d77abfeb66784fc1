"""Decide which games without a result marker are truncated. Many tools omit the marker, so its absence is no proof."""

import numpy as np

from tinychess.games.games import UNKNOWN_RESULT
from tinychess.games.import_statistics import ImportStatus
from tinychess.games.reading.results import NO_RESULT
from tinychess.games.reading.scan import (
    CHECKMATE,
    INTERRUPTION,
    LINE_END,
    MARKER_RESULT,
    RESULT_MARKER,
    TERMINATOR,
    TEXT_END,
)
from tinychess.games.reading.tags import Headers
from tinychess.games.selection import skip_games

# How a game states its result: by no usable marker, by a marker alone, or by a marker that repeats its Result tag.
_NO_MARKER, _MARKER_ONLY, _TAG_AND_MARKER = range(3)


class TruncationDetector:
    """Skips the truncated games of one text. Pass its blocks in order: each game is compared with the previous."""

    def __init__(self) -> None:
        self._previous_style = _NO_MARKER

    def skip_truncated_games(self, games: np.ndarray, headers: Headers) -> None:
        """Update `headers.statuses`. `games` are the rows of `scan_games`, and their moves must have been replayed."""
        terminators = games[:, TERMINATOR]
        marker_results = games[:, MARKER_RESULT]
        replayed_plies = headers.records["plies"]
        has_marker = terminators == RESULT_MARKER
        has_tag = headers.tag_results != NO_RESULT

        styles = np.full(len(games) + 1, _NO_MARKER)
        styles[0] = self._previous_style
        styles[1:][has_marker & ~has_tag & (marker_results != UNKNOWN_RESULT)] = _MARKER_ONLY
        styles[1:][has_marker & (marker_results == headers.tag_results)] = _TAG_AND_MARKER
        self._previous_style = int(styles[-1])

        expects_marker = styles[:-1] == np.where(has_tag, _TAG_AND_MARKER, _MARKER_ONLY)
        ends_abruptly = (terminators == TEXT_END) | (terminators == LINE_END) & has_tag
        is_suspect = (terminators == INTERRUPTION) | expects_marker & ends_abruptly
        # A PlyCount tag overrides the heuristic, whether it indicates truncation or completeness.
        is_truncated = np.where(headers.ply_counts > 0, replayed_plies < headers.ply_counts, is_suspect)
        skip_games(headers.statuses, ImportStatus.TRUNCATED, is_truncated & ~has_marker & (terminators != CHECKMATE))

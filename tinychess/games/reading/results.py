"""The spellings of a game's result, as a marker after the moves and as the value of a Result tag."""

import numpy as np

from tinychess.games.reading.characters import (
    BLANKS,
    PADDING,
    among,
    index_of,
    pack,
    packed,
    prevent_inlining,
    skip_spaces,
)
from tinychess.jit import jit_inner, jit_loop

UNKNOWN, WHITE_WIN, BLACK_WIN, DRAW = range(4)  # indices into records.RESULTS
NO_RESULT = -1

# One player's score, with its value in half points.
_SCORES = {"0": 0, "0.0": 0, "0,0": 0, "1": 2, "1.0": 2, "1,0": 2, "1/2": 1, "0.5": 1, "0,5": 1}
_SCORE_KEYS = np.array([packed(score) for score in _SCORES])
_HALF_POINTS = np.array([*_SCORES.values(), -1])
_RESULT_BY_WHITE_SCORE = np.array([BLACK_WIN, DRAW, WHITE_WIN])
_HALF = packed("1/2")
_STAR, _MINUS, _ZERO, _TWO, _FIVE = b"*-025"
_SEPARATOR = among(b"-:")
_DECIMAL_OR_FRACTION = among(b".,/")
_ENDS_MARKER = among(BLANKS + b".,{;[$()*")
_RESULT_WORDS = {b"white": WHITE_WIN, b"white wins": WHITE_WIN, b"black": BLACK_WIN, b"black wins": BLACK_WIN}
_RESULT_WORDS |= dict.fromkeys((b"draw", b"drawn", b"=", b"=-=", b"0.5", b"0,5", b".5-.5"), DRAW)


@jit_inner
def _parse_score(text: np.ndarray, start: int) -> tuple[int, int]:
    """Return the score at `start` in half points, or -1, and its end."""
    is_long = _DECIMAL_OR_FRACTION[text[start + 1]] and text[start + 2] in (_ZERO, _TWO, _FIVE)
    stop = start + (3 if is_long else 1)
    return _HALF_POINTS[index_of(_SCORE_KEYS, pack(text, start, stop))], stop


@jit_loop
def parse_result_marker(text: np.ndarray, start: int) -> tuple[int, int]:
    """Return the result at `start` (`*`, `1-0`, `1:0`, `1 - 0`, `0.5-0.5`, `1/2`), or NO_RESULT, and its end."""
    prevent_inlining()
    if text[start] == _STAR:
        return UNKNOWN, start + 1
    white_score, white_stop = _parse_score(text, start)
    separator = skip_spaces(text, white_stop)
    if white_score >= 0 and _SEPARATOR[text[separator]]:
        black_start = skip_spaces(text, separator + 1 + (text[separator + 1] == _MINUS))
        black_score, stop = _parse_score(text, black_start)
        # Equal lengths exclude `1.0-0`, which is a move number followed by castling.
        is_same_form = stop - black_start == white_stop - start
        if black_score >= 0 and white_score + black_score == 2 and is_same_form and _ENDS_MARKER[text[stop]]:
            return _RESULT_BY_WHITE_SCORE[white_score], stop
    if pack(text, start, white_stop) == _HALF and _ENDS_MARKER[text[white_stop]]:
        return DRAW, white_stop
    return NO_RESULT, start


def parse_result_tag(value: bytes) -> int:
    """Return the result that the whole of `value` spells, or NO_RESULT."""
    result, stop = parse_result_marker(np.frombuffer(value + PADDING, np.uint8), 0)
    return result if value and stop == len(value) else _RESULT_WORDS.get(value.lower(), NO_RESULT)

"""Parsing the time of a `[%clk 0:02:57.7]` comment into a clock code (see `records`)."""

import numpy as np

from tinychess.games.reading.characters import IS_DIGIT, skip_line_wrap, skip_spaces
from tinychess.games.records import FIRST_MINUTES_CODE, FIRST_SECONDS_CODE, NO_CLOCK
from tinychess.utils.jit import jit_inner

_LF, _DOT, _ZERO, _COLON = b"\n.0:"
_MAX_SECONDS = 1 << 30  # parsing stops here, so that no run of digits overflows


@jit_inner
def _advance_offset(text: np.ndarray, offset: int) -> int:
    """Return the offset of the byte after `offset`, across a line wrap."""
    return skip_spaces(text, offset + 2) if text[offset + 1] == _LF else offset + 1


@jit_inner
def parse_clock(text: np.ndarray, offset: int) -> int:
    """Return the code of the time at `offset`, which may wrap over lines at any byte, or NO_CLOCK."""
    offset = skip_line_wrap(text, skip_line_wrap(text, offset))
    if not IS_DIGIT[text[offset]]:
        return NO_CLOCK
    seconds = 0
    field_value = 0
    while _ZERO <= text[offset] <= _COLON and seconds + field_value < _MAX_SECONDS:  # ":" follows "9" in ASCII
        if text[offset] == _COLON:
            seconds = 60 * (seconds + field_value)
            field_value = 0
        else:
            field_value = 10 * field_value + text[offset] - _ZERO
        offset = _advance_offset(text, offset)
    seconds += field_value
    if seconds < 3600:
        tenths_digit = text[_advance_offset(text, offset)]
        return 10 * seconds + (tenths_digit - _ZERO if text[offset] == _DOT and IS_DIGIT[tenths_digit] else 0)
    if seconds < 21_600:
        return FIRST_SECONDS_CODE + seconds - 3600
    return min(FIRST_MINUTES_CODE + (seconds - 21_600) // 60, NO_CLOCK)

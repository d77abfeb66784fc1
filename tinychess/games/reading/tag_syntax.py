"""Locate the name and the value of a PGN tag, including malformed and truncated tags.

A malformed tag must stay in its header: otherwise the moves would be separated from their Variant, FEN and ratings.
"""

import numpy as np

from tinychess.games.reading.characters import (
    BLANKS,
    DIGIT,
    LETTER,
    LOWER_CASE_BIT,
    among,
    find_byte,
    index_of,
    is_first_move,
    is_move_one,
    match_range,
    pack,
    packed,
    prevent_inlining,
    skip_line_wrap,
    skip_spaces,
)
from tinychess.jit import jit_inner, jit_loop
from tinychess.rules.bits import lowest

# The first three may hold the id. The others have few distinct values, which are numbered.
TAGS = ["Site", "Link", "GameId", "Event", "Result", "WhiteElo", "BlackElo", "TimeControl", "Termination"]
TAGS += ["UTCDate", "Date", "WhiteTitle", "BlackTitle", "WhiteRatingDiff", "Variant", "FEN", "PlyCount"]
ID_TAGS = 3
_SPREAD = 0x1B3D5F79A1C3  # so that no change to a name's length or first letter makes up for one to its end
TAG_KEYS = np.array([packed(tag) + (len(tag) + ord(tag[0]) % 32 * 64) * _SPREAD for tag in TAGS])
EVENT_KEY, _VARIANT_KEY, _FEN_KEY = (int(TAG_KEYS[TAGS.index(tag)]) for tag in ("Event", "Variant", "FEN"))
_MAX_VALUE_LINES = 8

# numba compiles a function again for each Python integer constant that is passed to it, but not for numpy's.
_LF, _QUOTE, _OPEN_BRACKET, _BACKSLASH, _CLOSE_BRACKET, _OPEN_BRACE = np.array(list(b'\n"[\\]{'), np.int64)
_UPPER_A, _UPPER_Z, _LOWER_A, _LOWER_Z = b"AZaz"
_NAME = among(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-")
_ENDS_NAME = among(b'"[]{\n')
_VALUE_DELIMITER = among(BLANKS + b"\"'\\:=")


@jit_inner
def _compute_key(packed_name: int, length: int, first_byte: int) -> int:
    return packed_name + (length + first_byte % 32 * 64) * _SPREAD


@jit_inner
def match_tag_start(text: np.ndarray, offset: int) -> tuple[int, int]:
    """Match `[Name "` at the `[` at `offset`. Return the name's key and the value's offset, which is 0 on failure."""
    start = stop = skip_spaces(text, offset + 1)
    stop += lowest(~(match_range(text, start, _LOWER_A, _LOWER_Z) | match_range(text, start, _UPPER_A, _UPPER_Z))) & 63
    while _NAME[text[stop]]:
        stop += 1
    quote = skip_spaces(text, stop)
    key = _compute_key(pack(text, start, stop), stop - start, text[start])
    return key, quote + 1 if stop > start and text[quote] == _QUOTE else 0


@jit_loop
def match_embedded_tag(text: np.ndarray, offset: int) -> int:
    """Return the key of a tag that starts at `offset` inside another tag or a comment, or 0."""
    prevent_inlining()
    if text[offset] != _OPEN_BRACKET:
        return 0
    key, value_start = match_tag_start(text, offset)
    return key if value_start and text[value_start] != _CLOSE_BRACKET else 0


@jit_inner
def _find_known_name(text: np.ndarray, start: int, stop: int, allow_prefix: bool) -> tuple[int, int]:
    """Return the key and the end of the name in TAGS that the letters from `start` to `stop` spell, or (0, start).

    With `allow_prefix`, the longest name that they begin with is returned.
    """
    known_key = 0
    name_stop = start
    packed_name = length = 0
    for offset in range(start, stop):
        if not (LETTER[text[offset]] or DIGIT[text[offset]]):
            continue
        packed_name = packed_name >> 8 * (length >= 8) | (text[offset] | LOWER_CASE_BIT) << 8 * min(length, 7)
        length += 1
        key = _compute_key(packed_name, length, text[start])
        # These two decide whether the game is standard chess, so they match even if joined to their value.
        is_word_end = not LETTER[text[offset + 1]] or key in (_VARIANT_KEY, _FEN_KEY)
        if is_word_end and index_of(TAG_KEYS, key) >= 0:
            known_key = key
            name_stop = offset + 1
        elif not allow_prefix:
            known_key = 0
    return known_key, name_stop


@jit_inner
def _parse_name(text: np.ndarray, start: int, stop: int) -> tuple[int, int, bool]:
    """Return a malformed tag's key (0 unless in TAGS), the offset of its value, and whether a quote opens that."""
    offset = start
    while offset < stop and not _ENDS_NAME[text[offset]]:
        offset += 1
    line_stop = offset
    if text[offset] == _LF:
        offset += 1
        while offset < stop and not _ENDS_NAME[text[offset]]:
            offset += 1
    following = text[skip_spaces(text, offset + 1)]
    is_quoted = offset < stop and text[offset] == _QUOTE and following not in (_CLOSE_BRACKET, _LF)
    key, name_stop = _find_known_name(text, start, offset if is_quoted else line_stop, not is_quoted)
    return key, offset + 1 if is_quoted else name_stop, is_quoted


@jit_inner
def _find_value_end(text: np.ndarray, start: int, stop: int, is_quoted: bool) -> tuple[int, int, bool]:
    """Return the end of the value at `start`, the end of its tag, and whether `"]` (or `]` if unquoted) closes it."""
    first_line_stop = find_byte(text, start, stop, _LF)
    line_count = 1
    offset = start
    while offset < stop and not match_embedded_tag(text, offset):
        byte = text[offset]
        if byte == _QUOTE and text[skip_line_wrap(text, offset + 1)] == _CLOSE_BRACKET:
            return offset, skip_line_wrap(text, offset + 1) + 1, True
        if byte == _CLOSE_BRACKET and not is_quoted:
            return offset, offset + 1, True
        if byte == _LF:
            line_count += 1
            if line_count > _MAX_VALUE_LINES or text[skip_spaces(text, offset + 1)] in (_LF, _OPEN_BRACKET):
                break
        elif byte == _OPEN_BRACE and line_count > 1:
            break
        offset += 2 if byte == _BACKSLASH and text[offset + 1] in (_QUOTE, _BACKSLASH) else 1
    limit = min(offset, first_line_stop)
    end = find_byte(text, start, limit, _CLOSE_BRACKET)
    if end == limit:
        end = find_byte(text, start, limit, _QUOTE)
    return end, min(end + 1, limit), False


@jit_inner
def _is_unbracketed_tag(text: np.ndarray, offset: int, stop: int) -> bool:
    """Return whether the line at `offset` ends like a tag, or is one of the lines of prose before a tag or move 1."""
    line_stop = find_byte(text, offset, stop, _LF)
    if find_byte(text, offset, line_stop, _OPEN_BRACE) < line_stop:
        return False
    bracket = find_byte(text, offset, line_stop, _CLOSE_BRACKET)
    if bracket < line_stop:
        return find_byte(text, offset, bracket, _OPEN_BRACKET) == bracket
    for _ in range(_MAX_VALUE_LINES):
        while offset < stop and LETTER[text[offset]]:
            offset += 1
        if DIGIT[text[offset]]:  # the line starts with a move
            return False
        offset = skip_spaces(text, find_byte(text, offset, stop, _LF) + 1)
        if offset >= stop:
            return False
        if text[offset] == _OPEN_BRACKET or is_move_one(text, offset):
            return True
    return False


@jit_loop
def parse_irregular_tag(text: np.ndarray, offset: int, stop: int) -> tuple[int, int, int, int, bool]:
    """Parse a tag of any form at `offset`. This is the slow path for all but a short `[Name "value"]`.

    Returns the key (0 for a malformed name that is not in TAGS), the start and the stop of the value, the end of the
    tag (0 if there is no tag at `offset`), and whether the tag lacks its closing bracket.
    """
    prevent_inlining()
    has_bracket = text[offset] == _OPEN_BRACKET
    key, start = match_tag_start(text, offset) if has_bracket else (0, 0)
    is_quoted = True
    lacks_opening_quote = start and text[start] == _CLOSE_BRACKET and _NAME[text[start - 2]]  # `[Round1"]`
    if not start or lacks_opening_quote:
        name_start = skip_line_wrap(text, offset + 1) if has_bracket else offset
        is_name = (LETTER[text[name_start]] or text[name_start] > 127) and not is_first_move(text, name_start)
        if name_start >= stop or not is_name or not (has_bracket or _is_unbracketed_tag(text, offset, stop)):
            return 0, 0, 0, 0, False
        stop = stop if has_bracket else find_byte(text, offset, stop, _LF)
        key, start, is_quoted = _parse_name(text, name_start, stop)
    value_stop, tag_stop, is_closed = _find_value_end(text, start, stop, is_quoted)
    if not (is_quoted and is_closed) or text[start] == _QUOTE:
        while start < value_stop and _VALUE_DELIMITER[text[start]]:
            start += 1
        while start < value_stop and _VALUE_DELIMITER[text[value_stop - 1]]:
            value_stop -= 1
    return key, start, value_stop, tag_stop, has_bracket and text[tag_stop - 1] != _CLOSE_BRACKET

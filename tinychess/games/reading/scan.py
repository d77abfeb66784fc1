"""The first pass over PGN: where games, tags and main-line moves are. No move is interpreted here."""

import numpy as np
from numba import int64, uint64

from tinychess.games.reading.characters import (
    BLANK,
    BLANKS,
    PADDING,
    among,
    find_byte,
    index_of,
    is_first_move,
    is_move_one,
    match_byte,
    match_range,
    prevent_inlining,
)
from tinychess.games.reading.results import NO_RESULT, parse_result_marker
from tinychess.games.reading.tag_syntax import (
    EVENT_KEY,
    TAG_KEYS,
    TAGS,
    match_embedded_tag,
    match_tag_start,
    parse_irregular_tag,
)
from tinychess.jit import jit_inner, jit_loop
from tinychess.rules.bits import highest, lowest, without_lowest

MAX_GAME_BYTES = 1 << 20
_PADDING = len(PADDING)

# A game is a row of numbers: these, then a start and a stop for each tag's value.
START, FIRST_WORD, WORD_STOP, ENDING, FAULT, TERMINATOR, SPANS = range(7)
COLUMNS = SPANS + 2 * len(TAGS)
# The values of TERMINATOR. SEPARATOR is an empty line or the end of a row. INTERRUPTION is the next game on the same
# line, or a tag that is never closed.
RESULT_MARKER, CHECKMATE, SEPARATOR, LINE_END, TEXT_END, INTERRUPTION = range(6)

_LF, _QUOTE, _DOLLAR, _PERCENT, _OPEN, _CLOSE, _STAR, _DOT, _ZERO, _ONE, _NINE = b'\n"$%()*.019'
_SPACE, _HASH, _PLUS, _MINUS, _EQUALS, _BIG_A, _BIG_Z, _SMALL_A, _SMALL_Z = b" #+-=AZaz"
_SEMICOLON, _BLACK, _WHITE, _TAG_OPEN, _BACKSLASH, _TAG_CLOSE, _BRACE, _UNBRACE = b";BW[\\]{}"
_CLOCK_COMMAND = np.frombuffer(b"clk", np.uint8)

_FILLER = among(BLANKS + b".,")
_BETWEEN_TAGS = among(BLANKS + b",]")
_ENDS_WORD, _ENDS_ARENA_WORD = among(BLANKS + b",{;[$()*"), among(BLANKS + b"{;[$")
_PIECE = among(b"PNBRQK")
_IN_COMMENT = among(b"{}%\n")


@jit_inner
def _match_clock_command(text: np.ndarray, offset: int) -> int:
    """Return the end of the `%clk` whose `%` is at `offset`, or 0. A line may wrap between any two of its bytes."""
    for index in range(len(_CLOCK_COMMAND)):
        offset += 1 + (text[offset + 1] == _LF)
        if text[offset] | 32 != _CLOCK_COMMAND[index]:
            return 0
    return offset + 1


@jit_loop
def _find_next_game(text: np.ndarray, comment_start: int, line_stop: int) -> int:
    """Return the start of a game that the line feed at `line_stop` in a comment precedes or belongs to, or 0."""
    prevent_inlining()
    if text[line_stop - 1] == _LF and is_move_one(text, line_stop + 1):
        return line_stop + 1
    if not match_embedded_tag(text, line_stop + 1):
        return 0
    offset = line_stop - 1
    while offset > comment_start and text[offset] != _LF:  # the first tag may follow a truncated comment directly
        if match_embedded_tag(text, offset):
            return offset
        offset -= 1
    return line_stop + 1


@jit_inner
def _comment_end(text: np.ndarray, at: int, stop: int) -> tuple[int, bool, int]:
    """For a `{`: where reading goes on, whether the comment is closed, and where its `%clk` ends, or 0.

    A comment may hold what looks like another game. It is taken to be unclosed, and that game to be real, if the
    text ends or another comment opens before a `}` comes.
    """
    next_game = clock = 0
    for i in range(at + 1, stop):
        c = text[i]
        if not _IN_COMMENT[c]:
            continue
        if c == _UNBRACE:
            return i + 1, True, clock
        if c == _PERCENT:
            clock = max(clock, _match_clock_command(text, i))
        elif c == _BRACE and next_game:
            break
        elif c == _LF and not next_game:
            next_game = _find_next_game(text, at, i)
    return next_game if next_game else stop, False, 0


@jit_inner
def _word_end(text: np.ndarray, at: int) -> int:
    if (text[at] == _WHITE or text[at] == _BLACK) and _PIECE[text[at + 1]]:  # WPe4d5(x) holds its brackets
        while not _ENDS_ARENA_WORD[text[at]]:
            at += 1
        return at
    if text[at] == _STAR:
        return at + 1
    at += 1
    while not _ENDS_WORD[text[at]]:
        at += 1
    return at


@jit_inner
def _number_at(text: np.ndarray, at: int) -> tuple[int, int]:
    """The move number that stands at `at`, or 0, and where it stops."""
    number = 0
    while _ZERO <= text[at] <= _NINE:
        number, at = min(10 * number + text[at] - _ZERO, 99_999), at + 1
    return number if _FILLER[text[at]] else 0, at


@jit_inner
def _parse_tag(text: np.ndarray, offset: int, stop: int) -> tuple[int, int, int, int, bool]:
    """Return what `parse_irregular_tag` does, with a fast path for a short `[Name "value"]` and for a digit."""
    if text[offset] == _TAG_OPEN:
        key, start = match_tag_start(text, offset)
        if start:
            delimiters = match_byte(text, start, _QUOTE) | match_byte(text, start, _LF)
            end = start + lowest(delimiters | match_byte(text, start, _BACKSLASH))
            if text[end] == _QUOTE and text[end + 1] == _TAG_CLOSE:
                return key, start, end, end + 2, False
    elif text[offset] <= _NINE:
        return 0, 0, 0, 0, False
    return parse_irregular_tag(text, offset, stop)


@jit_inner
def _scan_tags(text: np.ndarray, offset: int, stop: int, first_key: int, game: np.ndarray) -> tuple[int, int, bool]:
    """Record the tags at `offset` in `game`. The next game starts where `first_key`, that of the first tag, recurs.

    Returns the end of the tags, the updated `first_key`, and whether the game ends there.
    """
    is_unclosed = False
    while offset < stop:
        if _BETWEEN_TAGS[text[offset]]:
            offset += 1
        elif text[offset] == _SEMICOLON or text[offset] == _PERCENT:
            offset = find_byte(text, offset, stop, int64(_LF))
        else:
            key, start, end, tag_stop, lacks_bracket = _parse_tag(text, offset, stop)
            if not tag_stop:
                return offset, first_key, False
            interrupts_tag = is_unclosed and key == EVENT_KEY and not BLANK[text[offset - 1]]
            if key and (key == first_key or interrupts_tag) and text[offset] == _TAG_OPEN:
                break
            first_key = first_key if first_key else key
            offset = tag_stop
            is_unclosed = lacks_bracket
            tag = index_of(TAG_KEYS, key)
            if tag >= 0:
                game[SPANS + 2 * tag] = start
                game[SPANS + 2 * tag + 1] = end
    if is_unclosed:
        game[TERMINATOR] = INTERRUPTION
    return offset, first_key, True


@jit_inner
def _is_tag_after_moves(text: np.ndarray, offset: int, stop: int, has_marker: bool) -> bool:
    """Return whether the `[` at `offset` opens the next game's tag, and not a remark such as `[Nf3 is better]`."""
    if match_embedded_tag(text, offset):
        return True
    key, _, _, tag_stop, _ = parse_irregular_tag(text, offset, stop)
    return key == EVENT_KEY or (tag_stop != 0 and text[offset - 1] == _LF and (has_marker or key != 0))


@jit_inner
def _classify_terminator(text: np.ndarray, start: int, end: int, is_row: bool) -> int:
    """Return the TERMINATOR of the game from `start` to `end`, which has no result marker."""
    is_text_end = end >= len(text) - _PADDING
    if is_row:
        return TEXT_END if is_text_end else SEPARATOR
    line_feed_count = 0
    offset = end
    while offset > start and BLANK[text[offset - 1]]:
        offset -= 1
        line_feed_count += text[offset] == _LF
    if line_feed_count:
        return LINE_END if line_feed_count == 1 else SEPARATOR
    return TEXT_END if is_text_end else INTERRUPTION if text[end] == _TAG_OPEN else SEPARATOR


@jit_inner
def _plain_moves(text: np.ndarray, at: int, stop: int, words: np.ndarray, n: int) -> tuple[int, int]:
    """Add to `words` for as long as a line has only moves and their numbers, 64 bytes at a time. `at` begins a word."""
    while at + 64 <= stop:
        spaces = match_byte(text, at, _SPACE)
        dots = match_byte(text, at, _DOT)
        digits = match_range(text, at, _ZERO, _NINE)
        letters = match_range(text, at, _SMALL_A, _SMALL_Z) | match_range(text, at, _BIG_A, _BIG_Z)
        marks = match_byte(text, at, _PLUS) | match_byte(text, at, _HASH)
        marks |= match_byte(text, at, _MINUS) | match_byte(text, at, _EQUALS)
        firsts = (spaces << 1 | 1) & ~spaces
        numbers = firsts & match_range(text, at, _ONE, _NINE)
        numbered = int64(uint64(numbers) + uint64(digits)) & ~digits  # the byte after each number
        odd = ~(spaces | digits | letters | marks | numbered) | numbered & ~dots | numbered << 1 & ~spaces
        odd |= firsts & ~(letters | numbers)
        spaces &= odd - 1 & ~odd
        if not spaces:
            break
        size = highest(spaces) + 1
        firsts &= letters & (1 << size - 1) - 1
        while firsts:
            first, firsts = lowest(firsts), without_lowest(firsts)
            words[uint64(n), 0], words[uint64(n), 1], n = at + first, at + first + lowest(spaces >> first), n + 1
        at += size
    return at, n


@jit_inner
def _scan_game(text: np.ndarray, at: int, stop: int, is_row: bool, game: np.ndarray, words: np.ndarray) -> int:
    """Fill in `game` from the text at `at`, and return where the next one starts. START stays -1 without a game."""
    n, depth, ended, moved, fault, begin = game[FIRST_WORD], 0, 0, False, -1, at
    first_key = int64(0)  # not a literal, for which numba would compile `_scan_tags` a second time
    last_word_stop = 0
    in_movetext = has_tags = False
    while at < stop:
        c = text[at]
        if _FILLER[c]:
            at += 1
            continue
        if c == _TAG_OPEN and not in_movetext:
            tags_stop, first_key, is_game_end = _scan_tags(text, at, stop, first_key, game)
            if tags_stop > at:
                game[START] = at if game[START] < 0 else game[START]
                has_tags = True
                at = tags_stop
                if not is_game_end:
                    continue
            if is_game_end:
                break
        line_start = at == begin or text[at - 1] == _LF
        after = at + 1
        if c == _BRACE:
            after, closed, clock = _comment_end(text, at, stop)
            if not closed:
                game[START] = at if game[START] < 0 else game[START]
                fault, at, depth = at, after, 0
                break
            if clock and moved and not depth:
                words[n, 0], words[n, 1], n = clock, clock, n + 1
        elif c == _SEMICOLON or (c == _PERCENT and line_start):
            after = find_byte(text, at, stop, int64(_LF))
        elif c == _TAG_OPEN and in_movetext and _is_tag_after_moves(text, at, stop, ended != 0):
            break
        elif c == _DOLLAR:
            while _ZERO <= text[after] <= _NINE:
                after += 1
        elif c == _OPEN:
            depth += 1
        elif c == _CLOSE and depth:
            depth -= 1
        else:
            number, result = 0, NO_RESULT
            if c <= _NINE:
                number, after = _number_at(text, at)
                if number <= 1:
                    result, marker_stop = parse_result_marker(text, at)
                    after = after if result == NO_RESULT else marker_stop
            if not number and result == NO_RESULT:
                after = _word_end(text, at)
            if depth:
                if result >= 0 and text[after] == _LF and text[after + 1] == _LF and is_move_one(text, after + 2):
                    at = after  # the variation is never closed
                    break
            elif result >= 0:
                game[ENDING], ended = result, after
            elif ended:
                if number == 1 or (not number and find_byte(text, ended, at, int64(_LF)) < at):
                    break
                fault, ended = at if fault < 0 else fault, after
            elif not number:
                words[n, 0], words[n, 1], n, moved = at, after, n + 1, True
                if after < stop and text[after] == _SPACE and text[after + 1] != _BRACE:
                    after, n = _plain_moves(text, after + 1, stop, words, n)
                last_word_stop = words[n - 1, 1]
            elif moved:
                if number == 1 and in_movetext and line_start and is_move_one(text, at):
                    break
            elif number != 1 and fault < 0:  # a fragment of a game
                fault = at
            if not in_movetext and not depth:  # other text leaves a header open, so that no tag is separated from it
                in_movetext = not has_tags or result >= 0 or is_move_one(text, at) or is_first_move(text, at)
            game[START] = at if game[START] < 0 else game[START]
        at = after
    if is_row and at < stop:
        fault, at = at if fault < 0 else fault, stop
    if depth and fault < 0 and game[START] >= 0:
        fault = -2
    if moved and not ended:
        is_checkmate = text[last_word_stop - 1] == _HASH
        game[TERMINATOR] = CHECKMATE if is_checkmate else _classify_terminator(text, begin, at, is_row)
    game[WORD_STOP], game[FAULT] = n, fault
    return at


@jit_loop
def scan_games(
    text: np.ndarray, at: int, owned: int, row_end: int, games: np.ndarray, words: np.ndarray
) -> tuple[int, int, bool]:
    """Find the games that start between `at` and `owned`. With a `row_end` byte, each row is one game.

    `words` (words, 2) gets the start and stop of each main-line word; a clock is an empty span after its `%clk`. A
    game's FAULT is where it stops making sense, -2 for an unclosed variation, or -1. Returns the number of games, where
    the next one starts, and whether that one is past MAX_GAME_BYTES.
    """
    size, count, n = len(text) - _PADDING, 0, 0
    while at < owned:
        limit = min(size, at + MAX_GAME_BYTES)
        stop = find_byte(text, at, limit, row_end) if row_end else limit
        game = games[count]
        for column in range(COLUMNS):
            game[column] = 0
        game[START], game[FIRST_WORD] = -1, n
        after = _scan_game(text, at, stop, row_end != 0, game, words)
        if after >= at + MAX_GAME_BYTES:
            return count, at, True
        if game[START] >= 0:
            count, n = count + 1, game[WORD_STOP]
        at = after + 1 if row_end else after
    return count, at, False

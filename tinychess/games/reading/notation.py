"""The second pass: words into legal moves. One grammar covers SAN, long algebraic, UCI and the challenge's notation."""

from typing import Any

import numpy as np
from numba import int64, uint64

from tinychess.games.accounts import Fate
from tinychess.games.reading.characters import (
    DIGIT,
    LOWER_CASE_BIT,
    among,
    eight_bytes,
    index_of,
    pack,
    packed,
    prevent_inlining,
    skip_line_wrap,
    skip_spaces,
)
from tinychess.games.reading.scan import FAULT, FIRST_WORD, WORD_STOP
from tinychess.games.records import MAX_PLIES, NO_CLOCK, SECONDS_END, TENTHS_END
from tinychess.jit import jit_inner, jit_loop
from tinychess.rules.bits import FILE_A, LAST_RANKS, count, lowest, without_lowest
from tinychess.rules.hashing import GOLDEN
from tinychess.rules.movegen import keeps_king_safe, king_targets, reaching, unsafe_squares
from tinychess.rules.moves import BISHOP, MOVE_MASK, PAWN
from tinychess.rules.position import START, Position, checkers, of_kind, own_king, push, turned

# In place of a move: minus the game's fate, or a word that is only a remark.
_ILLEGAL, _AMBIGUOUS, _NULL, _UNREADABLE, _TOO_LONG = (
    -int(fate) for fate in (Fate.ILLEGAL_MOVE, Fate.AMBIGUOUS_MOVE, Fate.NULL_MOVE, Fate.UNREADABLE, Fate.TOO_LONG)
)
_REMARK = 0
# What a word says is a move with no from-square, and above that: the piece or 0, the sides that may play it, two flags.
_KIND, _SIDES, _MAY_CASTLE, _CASTLES = 15, 18, 1 << 20, 1 << 21
# Flags of a word's spelling. A case-folded word (`nf3`, `NF3`) shows that its game's letter case has no meaning.
_CASE_FOLDED, _UPPER_CASE_PIECE = 1 << 22, 1 << 23
# Words that depend on those flags of their game: `bxc6` (the b-pawn or a bishop), and `N` (a novelty or a knight).
_PAWN_OR_BISHOP, _DETACHED_N = 1 << 24, 1 << 25
_KNOWN_BITS = 14

_SPACE, _DOT, _ZERO, _ONE, _EIGHT, _COLON, _BLACK, _WHITE, _A, _H = b" .018:BWah"
_LF, _UPPER_N, _UPPER_T, _LOWER_B = b"\nNTb"
_PIECES = np.array([b"PNBRQK".find(bytes([byte]).upper()) + 1 for byte in range(256)], np.uint8)
_PROMOTIONS = np.array([b"  NBRQ".rfind(bytes([byte]).upper(), 2) for byte in range(256)], np.int8).clip(0)
_GLYPH, _MARK, _LINK = among(b"+#!?=-/~<>^|"), among(b"+#!?=-/~<>^|()*xEoOep.,"), among(b"xX-:")
_PROMOTION_PREFIX, _STARTS_PAWN_MOVE = among(b"=/("), among(b"abcdefghx")
_SHORT = np.array([packed(word) for word in ("O-O", "0-0", "OO", "O--O", "0--0")])
_LONG = np.array([packed(word) for word in ("O-O-O", "0-0-0", "OOO", "O--O--O", "0--0--0")])
_NULLS = np.array([packed(word) for word in ("--", "Z0", "0000", "@@@@", "null")])
_REMARKS = np.array([packed(word) for word in ("e.p.", "e.p", "ep", "TN", "[]")])


@jit_inner
def _is_one_of(keys: np.ndarray, key: int) -> bool:
    return index_of(keys, key) >= 0


@jit_inner
def _squareless(text: np.ndarray, start: int, stop: int) -> int:
    """A word that names no square."""
    if _is_one_of(_NULLS, pack(text, start, stop)):
        return _NULL
    if stop - start == 1 and text[start] == _UPPER_N:
        return _DETACHED_N
    if _is_one_of(_REMARKS, pack(text, start, stop)):
        return _REMARK
    while stop > start and (_GLYPH[text[stop - 1]] or text[stop - 1] == _UPPER_N):
        stop -= 1
    key = pack(text, start, stop) if stop - start <= 8 else 1
    if _is_one_of(_SHORT, key) or _is_one_of(_LONG, key):
        return _CASTLES | _is_one_of(_SHORT, key)
    return _REMARK if stop == start or _is_one_of(_REMARKS, key) else _UNREADABLE


@jit_inner
def _parse_suffix(text: np.ndarray, start: int, stop: int, can_promote: bool) -> int:
    """Return the promotion piece in the text after a move's target square, 0 without one, or -1 if it is unreadable.

    An `N` is a novelty mark, unless it is the first piece letter and the move can promote or is written as if it did.
    """
    promotion = 0
    for offset in range(start, stop):
        byte = text[offset]
        is_novelty = byte == _UPPER_N and (promotion or not (can_promote or _PROMOTION_PREFIX[text[offset - 1]]))
        if is_novelty or _MARK[byte] or (byte == _UPPER_T and text[offset + 1] == _UPPER_N and not can_promote):
            continue
        if promotion or not _PROMOTIONS[byte]:
            return -1
        promotion = _PROMOTIONS[byte]
    return promotion


@jit_loop
def _parse_word(text: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Parse `[colour] [piece] [file] [rank] [x] square [promotion and marks]` backwards. Marks are not verified.

    Returns the mask of possible source squares, and the rest of the word's meaning.
    """
    prevent_inlining()
    square_stop = stop
    while square_stop > start and not DIGIT[text[square_stop - 1]]:
        square_stop -= 1
    offset = square_stop - 2
    if offset < start or not (_A <= text[offset] | LOWER_CASE_BIT <= _H and _ONE <= text[offset + 1] <= _EIGHT):
        return 0, _squareless(text, start, stop)
    case_bit = ~text[offset] & LOWER_CASE_BIT  # set for a word in upper case throughout
    flags = _CASE_FOLDED if case_bit else 0
    target_file = (text[offset] | case_bit) - _A
    target = target_file + 8 * (text[offset + 1] - _ONE)
    sources = -1
    kind = 0
    sides = 3
    has_rank = has_file = False
    if offset > start and _LINK[text[offset - 1]]:
        offset -= 1
    if offset > start and _ONE <= text[offset - 1] <= _EIGHT:
        offset -= 1
        sources = 0xFF << 8 * (text[offset] - _ONE)
        has_rank = True
    # In `bb5` and `bxe5`, the b cannot be a pawn's file.
    is_leading_b = offset == start + 1 and text[start] | case_bit == _LOWER_B and not has_rank
    is_bishop = is_leading_b and target_file not in (0, 2)
    if offset > start and _A <= text[offset - 1] | case_bit <= _H and not is_bishop:
        offset -= 1
        sources &= FILE_A << ((text[offset] | case_bit) - _A)
        has_file = True
    if offset > start and _PIECES[text[offset - 1]]:
        offset -= 1
        kind = _PIECES[text[offset]]
        flags |= _CASE_FOLDED if text[offset] & LOWER_CASE_BIT else _UPPER_CASE_PIECE
        if offset > start and (text[offset - 1] == _WHITE or text[offset - 1] == _BLACK):
            offset -= 1
            sides = 1 + (text[offset] == _BLACK)
    promotion = _parse_suffix(text, square_stop, stop, kind <= PAWN and LAST_RANKS >> target & 1 != 0)
    if offset > start or promotion < 0 or (has_rank and not has_file and not kind):
        return 0, _UNREADABLE
    if is_leading_b and not is_bishop and not promotion:
        flags |= _PAWN_OR_BISHOP
    if kind == PAWN or not (kind or has_rank):
        kind = PAWN
        sources = sources if has_file else sources & FILE_A << target_file
    if has_rank and has_file and not promotion:
        flags |= _MAY_CASTLE
    return sources, target << 6 | promotion << 12 | kind << _KIND | sides << _SIDES | flags


@jit_inner
def _castle(p: Position, side: int) -> int:
    king = own_king(p)
    allowed = king == 4 + 56 * p.black and king_targets(p, unsafe_squares(p)) >> (king + 2 * side) & 1
    return king | (king + 2 * side) << 6 if allowed else _ILLEGAL


@jit_inner
def _only_move(p: Position, sources: int, said: int) -> int:
    """The one move that a word's meaning allows. Where no other is possible, it may leave the king in check."""
    if said & _CASTLES:
        return _castle(p, 2 * (said & 1) - 1)
    target, kind, promotes = said >> 6 & 63, said >> _KIND & 7, said >> 12 & 7 != 0
    sources &= p.own & (of_kind(p, kind) | -(kind == 0)) & -(said >> _SIDES >> p.black & 1)
    if said & _MAY_CASTLE and sources & p.kings:
        step = target - own_king(p)
        if step == 2 or step == -2 or p.castling >> target & p.own >> target & 1:  # e1g1, or e1h1
            return _castle(p, 1 if step > 0 else -1)
    sources &= reaching(p, target) & (p.pawns & -(LAST_RANKS >> target & 1) ^ promotes - 1)
    if count(sources) == 1:
        return lowest(sources) | said & MOVE_MASK
    found = _ILLEGAL
    while sources:
        move, sources = lowest(sources) | said & MOVE_MASK, without_lowest(sources)
        if keeps_king_safe(p, move):
            found = move if found == _ILLEGAL else _AMBIGUOUS
    return found


@jit_inner
def _remembered_meaning(text: np.ndarray, start: int, stop: int, known: np.ndarray) -> tuple[int, int]:
    """Games repeat a few thousand words, and looking one up takes no guess at its form."""
    key = eight_bytes(text, start) & (1 << 8 * min(stop - start, 7)) - 1 | min(stop - start, 8) << 56
    slot = uint64(key) * GOLDEN >> uint64(64 - _KNOWN_BITS)
    if known[slot, 0] != key or stop - start > 7:
        known[slot, 0], (known[slot, 1], known[slot, 2]) = key, _parse_word(text, start, stop)
    return known[slot, 1], known[slot, 2]


@jit_inner
def _collect_spelling_flags(text: np.ndarray, game: np.ndarray, words: np.ndarray, known: np.ndarray) -> int:
    """Return the union of the meanings of the words of `game`, of which only the spelling flags are of use."""
    flags = 0
    for word in range(game[FIRST_WORD], game[WORD_STOP]):
        if words[word, 0] < words[word, 1]:
            flags |= max(_remembered_meaning(text, int64(words[word, 0]), int64(words[word, 1]), known)[1], 0)
    return flags


@jit_inner
def _resolve_pawn_or_bishop(position: Position, pawn_sources: int, meaning: int, game_flags: int) -> int:
    """Return the move of a word such as `bxc6`, which can be a bishop's unless its game capitalises its pieces."""
    target = meaning >> 6 & 63
    pawns = 0 if LAST_RANKS >> target & 1 else position.pawns & pawn_sources
    candidates = reaching(position, target) & (pawns | of_kind(position, int64(BISHOP)))
    sources = 0
    while candidates:
        source = lowest(candidates)
        candidates = without_lowest(candidates)
        sources |= keeps_king_safe(position, source | target << 6) << source
    if not game_flags & _CASE_FOLDED and (game_flags & _UPPER_CASE_PIECE or sources & pawns):
        sources &= pawns
    if count(sources) == 1:
        return lowest(sources) | target << 6
    return _AMBIGUOUS if sources else _ILLEGAL


@jit_inner
def _resolve_detached_n(text: np.ndarray, offset: int, game_flags: int) -> int:
    """Return _REMARK for a novelty mark at `offset`, or _UNREADABLE if it could be the knight's letter of `N f3`."""
    if not _STARTS_PAWN_MOVE[text[skip_line_wrap(text, offset + 1)]]:
        return _REMARK
    while offset > 0 and text[offset - 1] <= _SPACE:
        offset -= 1
    follows_move = offset > 0 and text[offset - 1] != _DOT
    return _REMARK if follows_move and game_flags & (_UPPER_CASE_PIECE | _CASE_FOLDED) else _UNREADABLE


@jit_inner
def _advance_in_clock(text: np.ndarray, offset: int) -> int:
    """Return the offset of the byte after `offset`, across a line wrap."""
    return skip_spaces(text, offset + 2) if text[offset + 1] == _LF else offset + 1


@jit_inner
def _read_clock(text: np.ndarray, offset: int) -> int:
    """Return the code (see `records`) of a time such as `0:02:57.7`, which may wrap over lines at any byte."""
    offset = skip_line_wrap(text, skip_line_wrap(text, offset))
    if not DIGIT[text[offset]]:
        return NO_CLOCK
    seconds = part = 0
    while _ZERO <= text[offset] <= _COLON and seconds + part < 1 << 30:
        if text[offset] == _COLON:
            seconds = 60 * (seconds + part)
            part = 0
        else:
            part = 10 * part + text[offset] - _ZERO
        offset = _advance_in_clock(text, offset)
    seconds += part
    if seconds < 3600:
        tenths = text[_advance_in_clock(text, offset)]
        return 10 * seconds + (tenths - _ZERO if text[offset] == _DOT and DIGIT[tenths] else 0)
    if seconds < 21_600:
        return TENTHS_END + seconds - 3600
    return min(SECONDS_END + (seconds - 21_600) // 60, NO_CLOCK)


@jit_loop
def _replay(
    text: np.ndarray, games: np.ndarray, words: np.ndarray, fates: np.ndarray, out: Any, known: np.ndarray
) -> int:
    (plies, moves, clocks), total = out, 0
    for game in range(len(games)):
        if fates[game]:
            continue
        p, n = START, 0
        game_flags = -1  # computed on first use
        for word in range(games[game, FIRST_WORD], games[game, WORD_STOP]):
            start, stop = int64(words[word, 0]), int64(words[word, 1])
            if start == stop:
                if n:
                    clocks[total + n - 1] = _read_clock(text, start)
                continue
            sources, said = _remembered_meaning(text, start, stop, known)
            move = _TOO_LONG if n >= MAX_PLIES else _only_move(p, sources, said) if said > 0 else said
            if said >= _PAWN_OR_BISHOP and move != _TOO_LONG:
                if game_flags < 0:
                    game_flags = _collect_spelling_flags(text, games[game], words, known)
                if said & _DETACHED_N:
                    move = _resolve_detached_n(text, start, game_flags)
                else:
                    move = _resolve_pawn_or_bishop(p, sources, said, game_flags)
            if move > 0:
                p = push(p, move)
                if not checkers(turned(p)):
                    moves[total + n], clocks[total + n], n = move, NO_CLOCK, n + 1
                    continue
                move = _ILLEGAL
            if move != _REMARK:
                fates[game], games[game, FAULT] = -move, start
                break
        plies[game] = n
        total += n
    return total


def replay_games(text: np.ndarray, games: np.ndarray, words: np.ndarray, fates: np.ndarray, out: Any) -> int:
    """Replay the scanned games that are not yet skipped, and return how many moves and clocks they fill.

    `out` is (plies, moves, clocks). A game that fails gets its fate, and the place of the word as its FAULT.
    Its plies are those before that word.
    """
    return _replay(text, games, words, fates, out, np.zeros((1 << _KNOWN_BITS, 4), np.int64))

"""Compiled primitives that search and compare the bytes of a padded text."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, uint8, void
from numba.extending import intrinsic

from tinychess.jit import address, jit_inner, splat
from tinychess.rules.bits import lowest

PADDING = b"\n" * 128  # ends every text, so that looking ahead needs no bounds check
BLANKS = b" \t\r\n\v\f\x1a"
LOWER_CASE_BIT = 32
_LF, _DOT, _ONE, _FOUR, _A, _H, _N, _P, _W = b"\n.14ahnpw"


def packed(word: str) -> int:
    """A word as a number: its last eight letters, in lower case."""
    return int.from_bytes(bytes(letter | 32 for letter in word.encode()[-8:]), "little")


def among(characters: bytes) -> np.ndarray:
    return np.isin(np.arange(256), list(characters))


BLANK = among(BLANKS)
DIGIT = among(b"0123456789")
LETTER = among(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz")


@intrinsic
def prevent_inlining(_: Any) -> Any:
    """Keep the calling function small and out of line. For slow paths, this shortens the first run's compilation."""

    def build(context: Any, builder: Any, *_: Any) -> Any:
        builder.function.attributes.discard("alwaysinline")  # numba inherits it from a `jit_inner` caller
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("minsize")
        return context.get_dummy_value()

    return void(), build


@intrinsic
def eight_bytes(_: Any, text: Any, at: Any) -> Any:
    """As one number, with the first lowest."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(address(context, builder, text, args[0], args[1], args[1].type), align=1)

    return int64(text, int64), build


@intrinsic
def match_range(_: Any, text: Any, offset: Any, low: Any, high: Any) -> Any:
    """Return a bit mask of the 64 bytes at `offset` that are between `low` and `high`, inclusive."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), 64)
        vector = builder.load(address(context, builder, text, args[0], args[1], vector_type), align=1)
        low, high = (splat(builder, value, vector_type) for value in args[2:])
        in_range = builder.icmp_unsigned("<=", builder.sub(vector, low), builder.sub(high, low))
        return builder.bitcast(in_range, args[1].type)

    return int64(text, int64, uint8, uint8), build


@jit_inner
def match_byte(text: np.ndarray, offset: int, byte: int) -> int:
    return match_range(text, offset, byte, byte)


@jit_inner
def find_byte(text: np.ndarray, offset: int, stop: int, byte: int) -> int:
    """Return the offset of the first `byte` between `offset` and `stop`, or `stop`."""
    while offset < stop and not match_byte(text, offset, byte):
        offset += 64
    return min(offset + lowest(match_byte(text, offset, byte)), stop) if offset < stop else stop


@jit_inner
def skip_spaces(text: np.ndarray, offset: int) -> int:
    """Skip whitespace within the line."""
    while text[offset] != _LF and BLANK[text[offset]]:
        offset += 1
    return offset


@jit_inner
def skip_line_wrap(text: np.ndarray, offset: int) -> int:
    """Skip whitespace that includes at most one line feed."""
    offset = skip_spaces(text, offset)
    return skip_spaces(text, offset + 1) if text[offset] == _LF else offset


@jit_inner
def pack(text: np.ndarray, start: int, stop: int) -> int:
    """As `packed`."""
    size = min(stop - start, 8)
    return (eight_bytes(text, stop - size) | 0x2020202020202020) & (1 << 4 * size << 4 * size) - 1


@jit_inner
def index_of(keys: np.ndarray, key: int) -> int:
    found = 0
    for i in range(len(keys)):
        found |= (keys[i] == key) << i
    return lowest(found) if found else -1


@jit_inner
def is_move_one(text: np.ndarray, offset: int) -> bool:
    """Return whether the move number `1.` (and not `1...`) is at `offset`."""
    return text[offset] == _ONE and text[offset + 1] == _DOT and text[skip_spaces(text, offset + 2)] != _DOT


@jit_inner
def is_first_move(text: np.ndarray, offset: int) -> bool:
    """Return whether the token at `offset` begins like White's first move: `e4`, `Nf3`, `e2e4` or `WPe2e4`."""
    offset += text[offset] | LOWER_CASE_BIT == _W
    offset += text[offset] | LOWER_CASE_BIT == _N or text[offset] | LOWER_CASE_BIT == _P
    return _A <= text[offset] | LOWER_CASE_BIT <= _H and _ONE <= text[offset + 1] <= _FOUR

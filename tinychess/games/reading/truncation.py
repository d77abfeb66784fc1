"""Recovering the complete games of a truncated source, whose stream raises EOFError."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from tinychess.errors import DataError
from tinychess.games.reading import text
from tinychess.games.reading.scan import MAX_GAME_BYTES

Item = TypeVar("Item")

_RESULT_MARKER = re.compile(rb"\s(?:1-0|0-1|1/2-1/2|\*)[ \t]*(?=[\r\n]|\Z)")
_TAG_SECTION = re.compile(rb'(?:(?<![^\r\n])\[\w+ "[^\r\n]*[\r\n]*)+')
_FIRST_MOVE_NUMBER = re.compile(rb"(?<![^\r\n])1\.(?! ?\.)")


@contextmanager
def translate_truncation(name: str) -> Iterator[None]:
    """Raise an EOFError as a DataError that names --allow-truncated."""
    try:
        yield
    except EOFError as error:
        detail = f" ({error})" if error.args else ""
        raise DataError(
            f"{name} is truncated{detail}. Download it again, or keep its complete games with --allow-truncated."
        ) from None


def stop_at_truncation(items: Iterable[Item]) -> Iterator[Item]:
    with suppress(EOFError):
        yield from items


def _find_line_start(block: bytes, offset: int) -> int:
    """Return the start of the line that contains `offset`. Lines end in LF, or in CR if the block has no LF."""
    return block.rfind(b"\n" if b"\n" in block else b"\r", 0, offset) + 1


def _find_partial_game(tail: bytes, layout: text.Layout) -> int:
    """Return the offset in `tail` of the first byte that may belong to an incomplete game."""
    if layout != text.Layout.PGN:
        return _find_line_start(tail, len(tail))
    game_starts = [match.start() for match in _TAG_SECTION.finditer(tail)]
    game_starts = game_starts or [match.start() for match in _FIRST_MOVE_NUMBER.finditer(tail)]
    last_start = max(game_starts, default=0)
    game_ends = (match.end() for match in _RESULT_MARKER.finditer(tail, last_start))
    # A result inside a comment does not end the game.
    return max((end for end in game_ends if tail.rfind(b"{", 0, end) <= tail.rfind(b"}", 0, end)), default=last_start)


def read_complete_games(stream: io.BufferedReader, layout: text.Layout) -> Iterator[bytes]:
    """Yield blocks like `text.read_blocks`, without the last game if `stream` is truncated inside it."""
    tail = b""
    try:
        while block := stream.read(text.BLOCK_BYTES):
            tail += block
            if len(tail) > text.BLOCK_BYTES:
                # A line longer than MAX_GAME_BYTES is passed on, for the parser to refuse.
                offset = len(tail) - MAX_GAME_BYTES
                offset = _find_line_start(tail, offset) or offset
                yield tail[:offset]
                tail = tail[offset:]
    except EOFError:
        tail = tail[: _find_partial_game(tail, layout)]
    yield tail

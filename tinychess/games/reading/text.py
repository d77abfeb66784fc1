"""Parsing PGN, or rows of moves, into batches. Blocks of text are parsed in parallel and yielded in order."""

import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain, pairwise

import numpy as np

from tinychess.errors import DataError
from tinychess.games.filters import Filters
from tinychess.games.games import Games, compute_offsets
from tinychess.games.import_statistics import ImportStatus
from tinychess.games.players import find_player_colors
from tinychess.games.reading.characters import PADDING
from tinychess.games.reading.missing_markers import TruncationDetector
from tinychess.games.reading.notation import replay_games
from tinychess.games.reading.scan import (
    COLUMN_COUNT,
    ERROR_OFFSET,
    MAX_GAME_BYTES,
    NO_ERROR,
    START_OFFSET,
    UNCLOSED_VARIATION,
    scan_games,
)
from tinychess.games.reading.tags import Headers, parse_headers
from tinychess.games.reading.typography import normalize_text
from tinychess.games.records import MAX_PLIES, NO_CLOCK, GameBatch
from tinychess.games.selection import apply_header_filters, skip_games
from tinychess.games.splits import compute_move_hashes

BLOCK_BYTES = 1 << 22  # well above MAX_GAME_BYTES, so that a game extends into at most one more block
_MAX_QUOTED_WORD_BYTES = 30  # in an error message


class Layout(IntEnum):
    """How a text delimits its games. The value is the byte that ends each game's row, or 0 if there are no rows."""

    PGN = 0
    LINES = ord("\n")
    TABLE_ROWS = 0x1E


# A line that starts with a tag. The names of the most common tags are recognized in a malformed tag too.
_TAG_LINE = re.compile(rb'(?mi)^[ \t]*\[[ \t]*(\w+[ \t]*"|(event|site|date|white|black|result|variant|fen))')
_MOVE_ONE_LINE = re.compile(rb"(?m)^[ \t]*1[. ]")
# A line that continues a game. It does not start at move 1, and either has a move number, a result or the end of a
# comment, or starts with a move that cannot be the first.
_CONTINUATION_LINE = re.compile(
    rb"(?m)^(?![ \t]*1[. ])"
    rb"(.*?(\d\.|1-0|0-1|1/2|\*$)|[^{\n]*\}|(?!N[acfh]3|N[bg]1)[KQRBN]\w{0,2}[a-h][1-8]|O-O|[a-h](x|[5-8]))"
)
_ERROR_TEMPLATES = {
    ImportStatus.VARIANT: "It is not standard chess",
    ImportStatus.SETUP_POSITION: "It starts from a set-up position",
    ImportStatus.ILLEGAL_MOVE: "{move} is not legal",
    ImportStatus.AMBIGUOUS_MOVE: "{move} could be more than one move",
    ImportStatus.NULL_MOVE: "{move} is a null move",
    ImportStatus.UNREADABLE: "{word!r} cannot be read",
    ImportStatus.TOO_LONG: f"It has more than {MAX_PLIES:,} plies",
    ImportStatus.TRUNCATED: "It is truncated: it stops after {ply_count:,} plies without a result marker",
    ImportStatus.NO_MOVES: "It has no moves",
}


def detect_layout(head: bytes, suffix: str) -> Layout:
    """Return PGN if a text begins with tags, or with numbered games that may span several lines, and else LINES."""
    head = normalize_text(head)
    if _TAG_LINE.search(head):
        return Layout.PGN
    move_one = _MOVE_ONE_LINE.search(head)
    if move_one and (suffix == ".pgn" or _CONTINUATION_LINE.search(head, move_one.start())):
        return Layout.PGN
    return Layout.LINES


def read_blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    """Yield blocks of about BLOCK_BYTES that end at the end of a line."""
    while block := stream.read(BLOCK_BYTES):
        yield block + stream.readline(MAX_GAME_BYTES)


def _normalize_blocks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Apply `normalize_text`, and merge blocks so that each but the last has about BLOCK_BYTES."""
    pending_blocks = []
    pending_size = 0
    for block in blocks:
        pending_blocks.append(normalize_text(block))
        pending_size += len(pending_blocks[-1])
        if pending_size >= BLOCK_BYTES * 3 // 4:
            yield b"".join(pending_blocks)
            pending_blocks = []
            pending_size = 0
    if pending_size:
        yield b"".join(pending_blocks)


@dataclass(frozen=True, eq=False)
class _ParsedBlock:
    """The games that start in `text[start:block_size]`. The rest of `text` is lookahead and padding."""

    text: bytes
    block_size: int
    start: int
    next_game_start: int
    is_next_game_too_large: bool  # it exceeds MAX_GAME_BYTES
    line_count: int
    games: np.ndarray  # int32, (game_count, COLUMN_COUNT); see `scan`
    headers: Headers
    moves: np.ndarray
    clocks: np.ndarray | None
    player_colors: np.ndarray | None

    def describe_error(self, game_index: int) -> str:
        """Return the reason for which a game is invalid, or an empty string if it is valid."""
        status = ImportStatus(self.headers.statuses[game_index])
        error_offset = int(self.games[game_index, ERROR_OFFSET])
        if status == ImportStatus.UNREADABLE and error_offset == UNCLOSED_VARIATION:
            return "A variation is never closed"
        if status == ImportStatus.UNREADABLE and self.text[error_offset] == ord("{"):
            return "A comment is never closed"
        excerpt = self.text[error_offset : error_offset + _MAX_QUOTED_WORD_BYTES]
        word = b"".join(excerpt.split()[:1]).decode(errors="replace")
        ply_count = int(self.headers.records["plies"][game_index])
        move_number, is_black = divmod(ply_count + 2, 2)
        move = f"{move_number}{'...' if is_black else '.'}{word}"
        return _ERROR_TEMPLATES.get(status, "").format(word=word, move=move, ply_count=ply_count)


def _parse_games(text: bytes, block_size: int, start: int, layout: Layout, filters: Filters) -> _ParsedBlock:
    text_array = np.frombuffer(text, np.uint8)
    # Sized for the densest possible text; only the pages that are written use memory.
    games = np.empty((block_size // 2 + 2, COLUMN_COUNT), np.int32)
    words = np.empty((len(text), 2), np.int32)
    game_count, next_game_start, is_too_large = scan_games(text_array, start, block_size, layout.value, games, words)
    games = games[:game_count].copy()
    headers = parse_headers(text, games)
    player_colors = None
    if filters.player:
        player_colors = find_player_colors(text, games[:, START_OFFSET], next_game_start, filters.player)
        skip_games(headers.statuses, ImportStatus.PLAYER, player_colors == 0)
    apply_header_filters(headers.statuses, headers.records, filters)
    skip_games(headers.statuses, ImportStatus.UNREADABLE, games[:, ERROR_OFFSET] != NO_ERROR)
    ply_counts, moves, clocks = replay_games(text_array, games, words, headers.statuses)
    headers.records["plies"] = ply_counts
    headers.records["move_hash"] = compute_move_hashes(Games.from_moves(moves, compute_offsets(ply_counts)))
    has_clocks = len(clocks) > 0 and clocks.min() < NO_CLOCK
    return _ParsedBlock(
        text=text,
        block_size=block_size,
        start=start,
        next_game_start=next_game_start,
        is_next_game_too_large=is_too_large,
        line_count=int(np.count_nonzero(text_array[:block_size] == ord("\n"))),
        games=games,
        headers=headers,
        moves=moves,
        clocks=clocks if has_clocks else None,
        player_colors=player_colors,
    )


def _parse_block(block: bytes, next_block: bytes, is_first: bool, layout: Layout, filters: Filters) -> _ParsedBlock:
    """Parse `block` speculatively from the likely start of its first game, which the previous block must confirm."""
    start = 0  # blocks end at the end of a line, so a row starts here
    if layout == Layout.PGN and not is_first and not block.startswith(b"[Event "):
        start = block.find(b"\n[Event ") + 1
    text = b"".join([block, memoryview(next_block)[:MAX_GAME_BYTES], PADDING])
    return _parse_games(text, len(block), start, layout, filters)


def _run_jobs(jobs: Iterable[Callable[[], _ParsedBlock]], thread_count: int) -> Iterator[_ParsedBlock]:
    """Yield the results in order, with at most `thread_count` + 1 jobs in progress."""
    if thread_count == 1:
        yield from (job() for job in jobs)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[_ParsedBlock]] = deque()
        for job in jobs:
            futures.append(pool.submit(job))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _describe_game(
    name: str, layout: Layout, block: _ParsedBlock, previous_game_count: int, previous_line_count: int, game_index: int
) -> str:
    offset = max(block.games[game_index, START_OFFSET], block.games[game_index, ERROR_OFFSET])
    line_number = previous_line_count + 1 + block.text.count(b"\n", 0, offset)
    game_number = previous_game_count + 1 + game_index
    location = f"row {game_number:,}" if layout == Layout.TABLE_ROWS else f"game {game_number:,} (line {line_number:,})"
    error = block.describe_error(game_index)
    return f"{name}, {location}: {error}." if error else f"{name}, {location}."


def parse_text(
    name: str, blocks: Iterable[bytes], layout: Layout, filters: Filters, thread_count: int
) -> Iterator[GameBatch]:
    """Yield the games of a text. They equal those of one sequential pass, for any block size and `thread_count`."""
    jobs = (
        partial(_parse_block, block, next_block, index == 0, layout, filters)
        for index, (block, next_block) in enumerate(pairwise(chain(_normalize_blocks(blocks), [b""])))
    )
    expected_start = 0
    game_count = 0
    line_count = 0
    detector = TruncationDetector()
    for block in _run_jobs(jobs, thread_count):
        if block.start != expected_start:
            block = _parse_games(block.text, block.block_size, expected_start, layout, filters)
        describe_game = partial(_describe_game, name, layout, block, game_count, line_count)
        headers = block.headers
        detector.skip_truncated_games(block.games, headers)
        yield GameBatch(
            headers.records,
            headers.statuses,
            block.moves,
            block.clocks,
            describe_game,
            headers.unread_masks,
            block.player_colors,
        )
        game_count += len(block.games)
        if block.is_next_game_too_large:
            raise DataError(
                f"{name}, game {game_count + 1:,}: a game or a line may have at most {MAX_GAME_BYTES:,} bytes."
            )
        expected_start = block.next_game_start - block.block_size
        line_count += block.line_count

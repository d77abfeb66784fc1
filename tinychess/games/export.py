"""Exporting a corpus to formats that other tools read. Preparing an export gives the same games again."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from tinychess.games.corpus import Corpus
from tinychess.games.filters import SPEEDS, TERMINATIONS
from tinychess.games.games import SPLITS, Games, Split
from tinychess.games.reading.streams import CODECS_BY_SUFFIX, get_format_suffix
from tinychess.games.reading.tables import format_clock
from tinychess.games.records import RESULTS
from tinychess.rules.moves import NOTATION_FORMATTERS
from tinychess.utils import files
from tinychess.utils.config import build_unknown_name_error

EXPORT_SUFFIXES = (".pgn", ".parquet", ".txt", ".jsonl", ".csv")
_GAMES_PER_CHUNK = 4096
_TAG_NAMES = ["Event", "Result", "UTCDate", "WhiteElo", "BlackElo", "WhiteTitle", "BlackTitle", "TimeControl"]
_TAG_NAMES += ["Termination", "GameId"]
# The PGN standard's seven tag roster, less Result, which every game has.
_REQUIRED_TAGS = {"Event": "?", "Site": "?", "Date": "????.??.??", "Round": "?", "White": "?", "Black": "?"}
_MOVETEXT_LINE = re.compile(r"(.{1,79})(?: |$)")  # the PGN standard's maximum line length

Tags = dict[str, str | int | None]  # keyed by _TAG_NAMES; None is unknown


class _ExportedGame(NamedTuple):
    movetext: str
    tags: Tags
    clock_seconds: list[float | None] | None

    def build_row(self) -> dict[str, object]:
        return {"text": self.movetext, **self.tags, "clock_seconds": self.clock_seconds}


def _format_date(date: int) -> str:
    """Format a yyyymmdd number, whose month and day may be 0, as a PGN date."""
    year, month_and_day = divmod(date, 10_000)
    parts = (f"{part:02}" if part else "??" for part in divmod(month_and_day, 100))
    return ".".join([f"{year:04}", *parts])


def _format_time_control(speed: int, base_seconds: int, increment_seconds: int) -> str | None:
    if speed == len(SPEEDS):  # correspondence
        return "-"
    return f"{base_seconds}+{increment_seconds}" if speed else None


def _build_tags(record: np.void) -> Tags:
    _, game_id, _, _, _, info, speed, termination, is_rated, is_white_bot, is_black_bot, _ = record.item()
    white_rating, black_rating, base_seconds, increment_seconds, result, date = cast(tuple[int, ...], info)
    is_verbatim_id = 1 << 56 <= game_id < 1 << 63  # eight characters, and not a hash
    values = (
        "Rated game" if is_rated else None,
        RESULTS[result],
        _format_date(date) if date else None,
        white_rating or None,
        black_rating or None,
        "BOT" if is_white_bot else None,
        "BOT" if is_black_bot else None,
        _format_time_control(speed, base_seconds, increment_seconds),
        TERMINATIONS[termination - 1].replace("_", " ").capitalize() if termination else None,
        game_id.to_bytes(8, "big").decode() if is_verbatim_id else None,
    )
    return dict(zip(_TAG_NAMES, values, strict=True))


def _format_moves(games: Games, notation: str) -> list[str]:
    """Return the text of every move of `games`. Each distinct move is formatted once."""
    distinct_moves, inverse = np.unique(games.annotated_moves, return_inverse=True)
    format_move = NOTATION_FORMATTERS[notation]
    return np.array([format_move(move) for move in distinct_moves.tolist()], object)[inverse].tolist()


def _iterate_game_chunks(corpus: Corpus, split: Split | None, notation: str) -> Iterator[list[_ExportedGame]]:
    for records in corpus.iterate_chunks(chunk_size=_GAMES_PER_CHUNK):
        if split:
            records = records[records["split"] == SPLITS.index(split)]
        games = corpus.read_games(records)
        move_texts = _format_moves(games, notation)
        clocks = [] if games.clocks is None else games.clocks.astype(float).round(1).tolist()
        chunk = []
        for record, (start, stop) in zip(records, pairwise(games.offsets.tolist()), strict=True):
            clock_seconds = None
            if record["clock_start"] >= 0:
                clock_seconds = [None if math.isnan(clock) else clock for clock in clocks[start:stop]]
            chunk.append(_ExportedGame(" ".join(move_texts[start:stop]), _build_tags(record), clock_seconds))
        yield chunk


def _format_pgn_movetext(game: _ExportedGame) -> str:
    moves = game.movetext.split()
    clocks = game.clock_seconds or [None] * len(moves)
    parts = []
    comment = ""
    for ply, (move, clock) in enumerate(zip(moves, clocks, strict=True)):
        move_number = ""
        if ply % 2 == 0:
            move_number = f"{ply // 2 + 1}. "
        elif comment:  # Black's move repeats the number after a comment
            move_number = f"{ply // 2 + 1}... "
        # The underscore prevents a line break inside the comment, and is replaced after wrapping.
        comment = "" if clock is None else format_clock(clock).replace("%clk ", "%clk_")
        parts.append(move_number + move + comment)
    parts.append(str(game.tags["Result"]))
    return "\n".join(_MOVETEXT_LINE.findall(" ".join(parts))).replace("_", " ")


def _format_pgn(game: _ExportedGame) -> str:
    known_tags = {name: value for name, value in game.tags.items() if value}
    tags = _REQUIRED_TAGS | {"Date": known_tags.get("UTCDate", _REQUIRED_TAGS["Date"])} | known_tags
    header = "".join(f'[{name} "{value}"]\n' for name, value in tags.items())
    return f"{header}\n{_format_pgn_movetext(game)}\n\n"


def _write_text(file: IO[str], suffix: str, games: Iterable[_ExportedGame]) -> None:
    if suffix == ".pgn":
        file.writelines(map(_format_pgn, games))
    elif suffix == ".txt":
        file.writelines(game.movetext + "\n" for game in games)
    elif suffix == ".jsonl":
        file.writelines(json.dumps(game.build_row()) + "\n" for game in games)
    else:
        # Every cell is generated here from numbers, letters and digits, so none can be a spreadsheet formula.
        writer = csv.DictWriter(file, ["text", *_TAG_NAMES], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(game.build_row() for game in games)


def _write_parquet(path: Path, chunks: Iterable[list[_ExportedGame]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tag_fields = [(name, pa.int32() if name.endswith("Elo") else pa.string()) for name in _TAG_NAMES]
    schema = pa.schema([("text", pa.string()), *tag_fields, ("clock_seconds", pa.list_(pa.float32()))])
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for games in filter(None, chunks):
            writer.write_table(pa.Table.from_pylist([game.build_row() for game in games], schema))


def resolve_export_format(path: Path, notation: str | None) -> tuple[str, str]:
    """Return the suffix that determines the format of `path`, and the notation of its moves."""
    suffix = get_format_suffix(path.name)
    if suffix == ".parquet":
        suffix = path.suffix.lower()  # Parquet takes no compression suffix
    if suffix not in EXPORT_SUFFIXES:
        raise build_unknown_name_error("file type", suffix, EXPORT_SUFFIXES)
    notations = ["san", "uci"] if suffix == ".pgn" else list(NOTATION_FORMATTERS)
    if notation and notation not in notations:
        raise build_unknown_name_error(f"notation for {suffix}", notation, notations)
    return suffix, notation or notations[0]


def export_games(corpus: Corpus, path: Path, split: Split | None = None, notation: str | None = None) -> int:
    """Write all games, or those of `split`, in the format of `path`'s suffix. Return the number of games."""
    game_count = len(corpus.get_split_indices(split) if split else corpus)
    suffix, notation = resolve_export_format(path, notation)
    chunks = _iterate_game_chunks(corpus, split, notation)
    with files.atomic_file(path) as temporary_path:
        if suffix == ".parquet":
            _write_parquet(temporary_path, chunks)
        else:
            codec = CODECS_BY_SUFFIX.get(path.suffix.lower())
            open_file = codec.open if codec else open
            with open_file(temporary_path, "wt", encoding="utf-8", newline="") as file:
                _write_text(file, suffix, chain.from_iterable(chunks))
    return game_count

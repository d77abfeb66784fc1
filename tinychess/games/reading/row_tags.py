"""Deriving PGN tags from the columns of a table row."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from tinychess.games.reading.row_dates import EPOCH_MILLISECONDS, infer_date_format, parse_date

WHITE_WINS, BLACK_WINS, DRAW = "1-0", "0-1", "1/2-1/2"
_RESULTS_BY_WORD = dict.fromkeys(("white", "whitewin", "whitewins", "whitewon", "1-0"), WHITE_WINS)
_RESULTS_BY_WORD |= dict.fromkeys(("black", "blackwin", "blackwins", "blackwon", "0-1"), BLACK_WINS)
_RESULTS_BY_WORD |= dict.fromkeys(("draw", "drawn", "tie", "1/2-1/2"), DRAW)
_RESULTS_BY_WINNER = _RESULTS_BY_WORD | {"w": WHITE_WINS, "b": BLACK_WINS, "d": DRAW}
# The statuses of Lichess, the result codes of chess.com, and python-chess's terminations.
_DRAW_STATUSES = {"draw", "stalemate", "insufficientmaterialclaim", "drawagreement"}
_DRAW_STATUSES |= {"agreed", "repetition", "insufficient", "50move", "timevsinsufficient"}
_DRAW_STATUSES |= {"insufficientmaterial", "threefoldrepetition", "fivefoldrepetition", "fiftymoves"}
_DRAW_STATUSES |= {"seventyfivemoves"}
_TIMEOUT_STATUSES = {"outoftime", "timeout", "timevsinsufficient"}
_TERMINATIONS_BY_STATUS = dict.fromkeys(_DRAW_STATUSES, "Normal")
_TERMINATIONS_BY_STATUS |= dict.fromkeys(("mate", "checkmate", "checkmated"), "Normal")
_TERMINATIONS_BY_STATUS |= dict.fromkeys(("resign", "resigned", "resignation"), "Normal")
_TERMINATIONS_BY_STATUS |= dict.fromkeys(_TIMEOUT_STATUSES, "Time forfeit")
_TERMINATIONS_BY_STATUS |= dict.fromkeys(("aborted", "nostart", "abandoned"), "Abandoned")
_TERMINATIONS_BY_STATUS |= {"cheat": "Rules infraction", "created": "Unterminated", "started": "Unterminated"}
_TRUE_WORDS = {"true", "t", "1", "1.0", "yes", "y", "rated"}
_MISSING_WORDS = {"", "nan", "na", "n/a", "none", "null"}

_MINUTES_PLUS_SECONDS = re.compile(r"(\d{1,3}(?:\.\d+)?|\d/[1-9])[+|](\d{1,3})")
_LICHESS_MAX_MINUTES = 180
_LICHESS_MIN_SECONDS = 15
_LICHESS_MAX_INCREMENT_SECONDS = 180
_LICHESS_ID = re.compile(r"(?!\d{8})[A-Za-z0-9]{8}")
_COUNTER = re.compile(r"(.*?)\d+(?:\.0)?")
_MAX_REPLAYED_ROWS = 10
_MAX_WORD_LENGTH = 100
_CATEGORICAL_FIELDS = {"rated", "winner", "status", "white_result", "black_result", "white_ai_level", "black_ai_level"}
_CATEGORICAL_FIELDS |= {"increment_code", "clock_initial", "clock_increment", "speed"}


class RowValues(NamedTuple):
    """A row's values other than None, by the names of its `columns.Schema`."""

    movetext: str
    tags: dict[str, object]
    fields: dict[str, object]


@dataclass(frozen=True, eq=False)
class Conventions:
    """The interpretation of a table's ambiguous columns."""

    is_lichess: bool
    id_field: str | None  # the field that identifies games, not rows or players
    is_fen_final: bool
    is_time_control_in_minutes: bool
    has_winner: bool  # a row without a winner was drawn or is unfinished
    date_formats: dict[str, str]  # by tag, for dates that do not begin with the year


@lru_cache(1024)
def _normalize_text(text: str) -> str:
    word = re.sub(r"[\s_]", "", text).lower()
    return "" if word in _MISSING_WORDS else word


def _get_word(values: dict[str, object], key: str) -> str:
    """Return `values[key]` in lower case without spaces and underscores; empty if it is missing."""
    return _normalize_text(str(values[key])[:_MAX_WORD_LENGTH]) if key in values else ""


def _is_game_id(rows: Sequence[RowValues], field: str, is_lichess: bool, is_pgn_tag: bool) -> bool:
    movetexts_by_id: dict[str, str] = {}
    for row in rows:
        row_id = str(row.fields.get(field, ""))
        if _normalize_text(row_id) and movetexts_by_id.setdefault(row_id, row.movetext) != row.movetext:
            return False
    ids = list(movetexts_by_id)
    if not ids:
        return False
    has_lichess_format = all(map(_LICHESS_ID.fullmatch, ids))
    counter_prefixes = {match[1] if (match := _COUNTER.fullmatch(row_id)) else None for row_id in ids}
    is_counter = len(counter_prefixes) == 1 and None not in counter_prefixes
    if field == "game_id":
        is_zero_padded = is_counter and all(row_id.startswith("0") and row_id.isdigit() for row_id in ids)
        return not is_zero_padded if is_pgn_tag else not is_counter or (is_lichess and has_lichess_format)
    if is_lichess:
        # A spreadsheet converts an occasional id, such as 12345e67, into a number.
        return 2 * sum(bool(_LICHESS_ID.fullmatch(row_id)) for row_id in ids) > len(ids)
    # Random ids have capitals after lower-case letters, as names and hexadecimal hashes seldom do.
    random_id_count = sum(bool(re.search(r"[a-z]\d*[A-Z]", row_id)) for row_id in ids)
    return has_lichess_format and not is_counter and 2 * random_id_count > len(ids)


def _is_final_position(fen: str, movetext: str) -> bool:
    """Return whether `movetext`, played from the start position, ends in `fen`."""
    import chess.pgn

    try:
        board = chess.pgn.read_game(io.StringIO(movetext), Visitor=chess.pgn.BoardBuilder)
    except ValueError:
        return False
    return board is not None and fen.split()[:1] == [board.board_fen()] != [chess.STARTING_BOARD_FEN]


def _is_in_minutes(time_controls: list[str]) -> bool:
    """Return whether some `base+increment` has a base too short to be seconds, and none too long to be minutes."""
    matches = filter(None, map(_MINUTES_PLUS_SECONDS.fullmatch, time_controls))
    bases = [base for match in matches if (base := Fraction(match[1]))]
    return bool(bases) and min(bases) < _LICHESS_MIN_SECONDS and max(bases) <= _LICHESS_MAX_MINUTES


def infer_conventions(rows: Sequence[RowValues], columns: set[str], is_lichess: bool) -> Conventions:
    """Infer the conventions from a table's first `rows`. `columns` is the union of their column names."""
    fields = {field for row in rows for field in row.fields}
    id_fields = (field for field in ("game_id", "id") if _is_game_id(rows, field, is_lichess, "GameId" in columns))
    fen_rows = islice((row for row in rows if _get_word(row.fields, "fen")), _MAX_REPLAYED_ROWS)
    is_chesscom = not columns.isdisjoint(("initial_setup", "tcn", "time_class"))
    date_formats = {tag: infer_date_format([str(row.tags.get(tag)) for row in rows]) for tag in ("Date", "UTCDate")}
    return Conventions(
        date_formats={tag: date_format for tag, date_format in date_formats.items() if date_format},
        is_lichess=is_lichess,
        id_field=next(id_fields, None),
        is_fen_final=is_chesscom or any(_is_final_position(str(row.fields["fen"]), row.movetext) for row in fen_rows),
        is_time_control_in_minutes=_is_in_minutes([_get_word(row.tags, "TimeControl") for row in rows]),
        has_winner="winner" in fields or any(column.startswith("players.") for column in columns),
    )


def _derive_result(words: dict[str, str], conventions: Conventions) -> str | None:
    if winner := words.get("winner"):
        return _RESULTS_BY_WINNER.get(winner)
    white_result = words.get("white_result")
    if (white_result == "win") != (words.get("black_result") == "win"):
        return WHITE_WINS if white_result == "win" else BLACK_WINS
    status = words.get("status")
    # Lichess draws a timeout if the opponent has insufficient material.
    is_drawn_timeout = conventions.is_lichess and conventions.has_winner and status in _TIMEOUT_STATUSES
    return DRAW if is_drawn_timeout or (status or white_result) in _DRAW_STATUSES else None


def _resolve_winner(fields: dict[str, object]) -> str:
    """Return the winner as a result, from a color or a player's name. An ambiguous value is unknown."""
    winner = _get_word(fields, "winner")
    results = {_RESULTS_BY_WINNER[winner]} if winner in _RESULTS_BY_WINNER else set()
    for field, result in (("white_name", WHITE_WINS), ("black_name", BLACK_WINS)):
        if winner and str(fields.get(field, "")).lower() == str(fields["winner"]).lower():
            results.add(result)
    if len(results) == 1:
        return results.pop()
    return "unknown" if winner else ""


@lru_cache(256)
def _merge_results(tagged_result: str, derived_result: str | None) -> str:
    """Combine the value of a result column with `derived_result`. Two different results give `*`."""
    word = _normalize_text(tagged_result)
    results = {_RESULTS_BY_WORD.get(word), derived_result} - {None}
    return "*" if len(results) > 1 else next(iter(results), None) or tagged_result


def _derive_termination(words: dict[str, str]) -> str | None:
    statuses = (words.get(field, "") for field in ("status", "white_result", "black_result"))
    return next(filter(None, map(_TERMINATIONS_BY_STATUS.get, statuses)), None)


def _format_time_control(base_seconds: int, increment_seconds: int) -> str:
    return f"{base_seconds}s+{increment_seconds}s"


@lru_cache(1024)
def _convert_minutes(time_control: str) -> str | None:
    """Convert a time control such as `5+3`, whose base is in minutes, to seconds."""
    match = _MINUTES_PLUS_SECONDS.fullmatch(time_control.replace("½", "1/2").replace("¼", "1/4").replace("¾", "3/4"))
    return _format_time_control(round(60 * Fraction(match[1])), int(match[2])) if match else None


def _format_lichess_clock(initial: str, increment: str) -> str:
    try:
        base_seconds, increment_seconds = round(float(initial)), round(float(increment))
    except (ValueError, OverflowError):
        return "unreadable"
    # Lichess's game streams count milliseconds, and its exports seconds.
    if base_seconds > 60 * _LICHESS_MAX_MINUTES or increment_seconds > _LICHESS_MAX_INCREMENT_SECONDS:
        return _format_time_control(base_seconds // 1000, increment_seconds // 1000)
    return _format_time_control(base_seconds, increment_seconds)


def _derive_time_control(words: dict[str, str]) -> str | None:
    if increment_code := words.get("increment_code"):
        return _convert_minutes(increment_code) or "unreadable"
    if initial := words.get("clock_initial"):
        return _format_lichess_clock(initial, words.get("clock_increment") or "0")
    return "-" if words.get("speed") in ("correspondence", "daily") else None


@lru_cache(4096)
def _derive_tags(values: tuple[tuple[str, str], ...], conventions: Conventions) -> dict[str, str]:
    """Derive tags from `values` of _CATEGORICAL_FIELDS. A table has few distinct combinations of them."""
    words = {field: _normalize_text(value) for field, value in values}
    is_rated = words.get("rated") in _TRUE_WORDS
    tags = {
        "Result": _derive_result(words, conventions),
        "Termination": _derive_termination(words),
        "TimeControl": _derive_time_control(words),
        "Event": words.get("rated") and ("Rated" if is_rated else "Casual"),
        # The parser treats a game with a rating change as rated, even if the Event in a PGN cell omits "rated".
        "WhiteRatingDiff": "0" if is_rated else None,
        "WhiteTitle": words.get("white_ai_level") and "BOT",
        "BlackTitle": words.get("black_ai_level") and "BOT",
    }
    return {tag: value for tag, value in tags.items() if value}


def build_tags(row: RowValues, conventions: Conventions) -> dict[str, object]:
    """Return the tags of `row`. A column that is named as a tag overrides a derived value."""
    _, tags, fields = row
    derived_tags: dict[str, str] = {}
    if not _CATEGORICAL_FIELDS.isdisjoint(fields):
        if "winner" in fields:
            fields = fields | {"winner": _resolve_winner(fields)}
        values = [
            (field, str(value)[:_MAX_WORD_LENGTH]) for field, value in fields.items() if field in _CATEGORICAL_FIELDS
        ]
        derived_tags = _derive_tags(tuple(values), conventions)
    result_tag = tags.get("Result")
    tags = derived_tags | tags
    if result_tag is not None:
        tags["Result"] = _merge_results(str(result_tag)[:_MAX_WORD_LENGTH], derived_tags.get("Result"))
    if conventions.is_time_control_in_minutes and (
        time_control := _convert_minutes(_get_word(row.tags, "TimeControl"))
    ):
        tags["TimeControl"] = time_control
    for field, tag in (("white_name", "White"), ("black_name", "Black")):
        if field in fields:
            tags[tag] = fields[field]
    if conventions.id_field in fields:
        tags["GameId"] = fields[conventions.id_field]
    if conventions.is_lichess and "created_at" in fields:
        tags.setdefault("UTCDate", parse_date(str(fields["created_at"]), EPOCH_MILLISECONDS) or fields["created_at"])
    for tag, date_format in conventions.date_formats.items():
        if tag in tags:
            tags[tag] = parse_date(str(tags[tag]), date_format) or tags[tag]
    if "fen" in fields or "start_fen" in fields:
        fen_field = "start_fen" if conventions.is_fen_final or _get_word(fields, "start_fen") else "fen"
        if _get_word(fields, fen_field) not in ("", "startpos", "start"):
            tags["FEN"] = fields[fen_field]
    return tags

"""Interpreting tag values. A block has few distinct values, so each is parsed once, in plain Python."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
from numba import int64

from tinychess.games.filters import SPEEDS, TERMINATIONS
from tinychess.games.games import UNKNOWN_RESULT
from tinychess.games.import_statistics import ImportStatus
from tinychess.games.reading.characters import DIGITS, LETTERS, build_byte_set, pack_span, pack_string
from tinychess.games.reading.results import NO_RESULT, parse_result_tag
from tinychess.games.reading.scan import MARKER_RESULT, TAG_SPANS
from tinychess.games.reading.tag_syntax import ID_TAG_COUNT, TAGS
from tinychess.games.reading.time_controls import TimeControl, parse_time_control
from tinychess.games.records import RECORD, classify_speeds, estimate_duration_seconds
from tinychess.games.selection import skip_games
from tinychess.rules.hashing import hash_span
from tinychess.utils.jit import jit_inner, jit_loop

_UNKNOWN = 0
_UNREADABLE = -1
_UNKNOWN_VALUES = (b"", b"na", b"n/a", b"nan", b"none", b"null")
_START_FEN_FIELDS = [b"rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR", b"w", b"KQkq"]
_STANDARD_VARIANTS = {b"", b"?", b"-", b"standard", b"chess", b"normal", b"classical"}
_STANDARD_VARIANTS |= {b"from position", b"fromposition"}
# Lichess's values first, then chess.com's sentences, which begin with a player's name.
_TERMINATION_PATTERNS = {
    "normal": rb"^normal$|won by (checkmate|resignation)$|drawn by (?!timeout)",
    "time_forfeit": rb"^time.forfeit$|won on time$|drawn by timeout",
    "abandoned": rb"abandoned$",
    "rules_infraction": rb"^rules.infraction$",
    "adjudication": rb"^adjudication$",
    "unterminated": rb"^unterminated$",
}
_PARSER_CACHE_SIZE = 1 << 13

_TAG_COUNT = len(TAGS)
_GAME_ID_TAG_INDEX = TAGS.index("GameId")
_VALUE_SLOT_COUNT = 1 << 16
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_IS_ALPHANUMERIC = build_byte_set(LETTERS + DIGITS)
_LICHESS_HOST_KEY = pack_string("lichess.org/")
# Paths of lichess.org that are not games.
_LICHESS_PAGES = ("analysis", "training", "practice", "broadcast", "editor", "paste", "tv")
_LICHESS_PAGE_KEYS = np.array([pack_string(page) for page in _LICHESS_PAGES])
_CHESSCOM_GAME_PATHS = ("live/game/", "daily/game/", "game/live/", "game/daily/")
_CHESSCOM_GAME_PATH_KEYS = np.array([pack_string(path) for path in _CHESSCOM_GAME_PATHS])


@jit_inner
def _parse_game_id(text: np.ndarray, tag_index: int, start: int, stop: int) -> int:
    """Return a record's `id` from a Lichess Site, a chess.com Link or a GameId, or 0. Most Sites name a city."""
    id_start = stop
    while id_start > start and _IS_ALPHANUMERIC[text[id_start - 1]]:
        id_start -= 1
    prefix_key = pack_span(text, max(start, id_start - 8), id_start)
    is_game_id = False
    if tag_index == _GAME_ID_TAG_INDEX:
        id_start = start
        is_game_id = stop - start >= 8  # a shorter GameId is a row number, which another file would repeat
    elif prefix_key == _LICHESS_HOST_KEY:
        is_game_id = True
        for page_key in _LICHESS_PAGE_KEYS:
            is_game_id &= pack_span(text, id_start, stop) != page_key
    else:
        for path_key in _CHESSCOM_GAME_PATH_KEYS:
            is_game_id |= prefix_key == path_key
    if not is_game_id:
        return 0
    game_id = 0
    for offset in range(id_start, stop):
        if offset - id_start == 8 or not _IS_ALPHANUMERIC[text[offset]]:
            return int64(hash_span(text, id_start, stop)) | -(1 << 63)
        game_id = game_id << 8 | text[offset]
    return game_id


@jit_loop
def _intern_values(
    text: np.ndarray,
    games: np.ndarray,
    ids: np.ndarray,
    value_indices: np.ndarray,
    value_spans: np.ndarray,
    slots: np.ndarray,
) -> int:
    """Fill in `ids`, and intern the other tags' values through the hash table `slots`. Return the number of values.

    `value_indices`, (tag_count, game_count), receives rows of `value_spans`, (max_values, 2), whose row 0 is empty.
    """
    value_count = 1
    for game_index in range(len(games)):
        for tag_index in range(_TAG_COUNT):
            start = int64(games[game_index, TAG_SPANS + 2 * tag_index])
            stop = int64(games[game_index, TAG_SPANS + 2 * tag_index + 1])
            if start == stop:
                continue
            if tag_index < ID_TAG_COUNT:
                if not ids[game_index]:
                    ids[game_index] = _parse_game_id(text, tag_index, start, stop)
                continue
            value_hash = 0
            for offset in range(start, stop):
                value_hash = 31 * value_hash + text[offset]
            slot = value_hash * _HASH_MULTIPLIER >> 40 & len(slots) - 1
            value_index = slots[slot]
            is_equal = value_spans[value_index, 1] - value_spans[value_index, 0] == stop - start
            byte_index = 0
            while is_equal and byte_index < stop - start:
                is_equal = text[value_spans[value_index, 0] + byte_index] == text[start + byte_index]
                byte_index += 1
            if not is_equal:  # a value that was evicted from its slot gets a second index, which is harmless
                value_spans[value_count, 0] = start
                value_spans[value_count, 1] = stop
                slots[slot] = value_count
                value_count += 1
            value_indices[tag_index - ID_TAG_COUNT, game_index] = slots[slot]
    return value_count


@cache
def _get_cached_parser(parse_value: Callable[[bytes], object]) -> Callable[[bytes], object]:
    """Return `parse_value` after whitespace normalization. Values recur in every block, so both steps are cached."""
    return lru_cache(_PARSER_CACHE_SIZE)(lambda value: parse_value(b" ".join(value.split())))


class _TagTable:
    """The ids and the interned tag values of the scanned `games`, whose spans point into `text`."""

    def __init__(self, text: bytes, games: np.ndarray) -> None:
        self.ids = np.zeros(len(games), np.int64)
        self._text = text
        self._value_indices = np.zeros((_TAG_COUNT - ID_TAG_COUNT, len(games)), np.int32)
        value_spans = np.zeros((1 + self._value_indices.size, 2), np.int32)
        slots = np.zeros(_VALUE_SLOT_COUNT, np.int32)
        text_array = np.frombuffer(text, np.uint8)
        value_count = _intern_values(text_array, games, self.ids, self._value_indices, value_spans, slots)
        self._value_spans = value_spans[:value_count]

    def _get_value_indices(self, tag: str) -> np.ndarray:
        return self._value_indices[TAGS.index(tag) - ID_TAG_COUNT]

    def has_tag(self, tag: str) -> np.ndarray:
        """Return a mask of the games that have a non-empty value for `tag`."""
        return self._get_value_indices(tag) != 0

    def parse_tag(self, tag: str, parse_value: Callable[[bytes], object]) -> np.ndarray:
        """Return `parse_value` of each game's value, with whitespace normalized. A missing tag has the value b""."""
        value_indices = self._get_value_indices(tag)
        is_used = np.bincount(value_indices, minlength=len(self._value_spans)) > 0
        is_used[0] = True
        spans = self._value_spans[is_used].tolist()
        parse_raw_value = _get_cached_parser(parse_value)
        parsed_values = np.array([parse_raw_value(self._text[start:stop]) for start, stop in spans])
        return parsed_values[(np.cumsum(is_used) - 1)[value_indices]]


def _classify_unparsed_value(value: bytes) -> int:
    """Return _UNKNOWN for a placeholder such as `?` or `n/a`, and _UNREADABLE for any other value."""
    return _UNKNOWN if value.strip(b"-?.*/ ").lower() in _UNKNOWN_VALUES else _UNREADABLE


def _parse_rating(value: bytes) -> int:
    match = re.fullmatch(rb"(\d)[,. '](\d{3})|(\d{1,4})(?:[.,]\d{0,2}|\?)?", value.strip())
    return int(b"".join(match.groups(b""))) if match else _classify_unparsed_value(value)


def _parse_date(value: bytes) -> int:
    """Return the date as yyyymmdd. It must begin with the year, because 01/02/2020 is ambiguous."""
    match = re.match(rb"\s*(\d{4})(?:[-./](\d\d?)(?:[-./](\d\d?))?|(\d\d)(\d\d))?(?!\d)", value)
    if not match:
        return _classify_unparsed_value(value)
    month = int(match[2] or match[4] or 0)
    day = int(match[3] or match[5] or 0)
    return 10_000 * int(match[1]) + 100 * month + day if month <= 12 and day <= 31 else _UNREADABLE


def _parse_time_control(value: bytes, has_game_id: bool) -> TimeControl:
    """Return the time control, with a base of _UNREADABLE if `value` is unreadable or ambiguous."""
    return parse_time_control(value, has_game_id) or TimeControl(_classify_unparsed_value(value), 0)


_parse_online_time_control = partial(_parse_time_control, has_game_id=True)
_parse_offline_time_control = partial(_parse_time_control, has_game_id=False)


def _parse_termination(value: bytes) -> int:
    for index, name in enumerate(TERMINATIONS):
        if re.search(_TERMINATION_PATTERNS[name], value.strip(b" ."), re.IGNORECASE):
            return 1 + index
    return _UNKNOWN


def _parse_rated_status(event: bytes) -> int:
    """Return 1 for a rated event, -1 for a casual one, and 0 if `event` names neither."""
    match = re.search(rb"\b(?:(rated)|casual|unrated)\b", event, re.IGNORECASE)
    if not match:
        return 0
    return 1 if match[1] else -1


def _parse_result(value: bytes) -> int:
    result = parse_result_tag(value)
    return _classify_unparsed_value(value) if result == NO_RESULT else result


def _parse_ply_count(value: bytes) -> int:
    match = re.fullmatch(rb"(\d{1,6})(?:\.0)?", value)
    return int(match[1]) if match else _UNKNOWN


def _is_bot_title(title: bytes) -> bool:
    return title.strip().upper() == b"BOT"


def _is_variant(name: bytes) -> bool:
    return name.strip().lower() not in _STANDARD_VARIANTS


def _is_setup_position(fen: bytes) -> bool:
    return fen.split()[:3] not in ([], [b"?"], _START_FEN_FIELDS)


def _parse_dates(table: _TagTable) -> np.ndarray:
    """Return each game's UTCDate, or else its Date."""
    utc_dates = table.parse_tag("UTCDate", _parse_date)
    if (utc_dates > 0).all():
        return utc_dates
    local_dates = table.parse_tag("Date", _parse_date)
    return np.where((utc_dates <= 0) & (local_dates != _UNKNOWN), local_dates, utc_dates)


def _parse_time_controls(table: _TagTable) -> np.ndarray:
    """Return the fields of each game's TimeControl, (game_count, 3)."""
    time_controls = table.parse_tag("TimeControl", _parse_online_time_control)
    lacks_id = table.ids == 0
    if lacks_id.any():
        controls_without_id = table.parse_tag("TimeControl", _parse_offline_time_control)
        time_controls[lacks_id] = controls_without_id[lacks_id]
    return time_controls


@dataclass(frozen=True, eq=False)
class Headers:
    """The parsed tags of scanned games. Every array has one item for each game."""

    records: np.ndarray  # RECORD, without the fields that depend on the moves
    statuses: np.ndarray  # uint8 ImportStatus
    unread_masks: dict[str, np.ndarray]  # by field, the games whose value is unparsable and stored as unknown
    tag_results: np.ndarray  # the Result tag, or NO_RESULT without one
    ply_counts: np.ndarray  # the PlyCount tag, or 0


def parse_headers(text: bytes, games: np.ndarray) -> Headers:
    """Interpret the tags of the scanned `games`, whose spans point into `text`."""
    table = _TagTable(text, games)
    white_ratings = table.parse_tag("WhiteElo", _parse_rating)
    black_ratings = table.parse_tag("BlackElo", _parse_rating)
    dates = _parse_dates(table)
    base_seconds, increment_seconds, is_correspondence = _parse_time_controls(table).T
    duration_seconds = estimate_duration_seconds(base_seconds, increment_seconds)
    tag_results = table.parse_tag("Result", _parse_result)
    marker_results = games[:, MARKER_RESULT]
    has_both_results = (tag_results > UNKNOWN_RESULT) & (marker_results > UNKNOWN_RESULT)
    is_contradiction = has_both_results & (tag_results != marker_results)

    records = np.zeros(len(games), RECORD)
    info = records["info"]
    info["white_rating"] = white_ratings.clip(0)
    info["black_rating"] = black_ratings.clip(0)
    info["date"] = dates.clip(0)
    info["base_seconds"] = base_seconds.clip(0)
    info["increment_seconds"] = increment_seconds
    info["result"] = np.where(is_contradiction, UNKNOWN_RESULT, np.maximum(tag_results, marker_results))
    records["id"] = table.ids.view(np.uint64)
    records["speed"] = np.where(is_correspondence, len(SPEEDS), classify_speeds(duration_seconds))
    records["termination"] = table.parse_tag("Termination", _parse_termination)
    # The Event of an exported Lichess tournament game names only the tournament, but the game has a rating change.
    records["rated"] = table.parse_tag("Event", _parse_rated_status) + table.has_tag("WhiteRatingDiff") > 0
    records["white_bot"] = table.parse_tag("WhiteTitle", _is_bot_title)
    records["black_bot"] = table.parse_tag("BlackTitle", _is_bot_title)

    statuses = np.zeros(len(games), np.uint8)
    skip_games(statuses, ImportStatus.VARIANT, table.parse_tag("Variant", _is_variant))
    skip_games(statuses, ImportStatus.SETUP_POSITION, table.parse_tag("FEN", _is_setup_position))
    unread_masks = {
        "rating": (white_ratings == _UNREADABLE) | (black_ratings == _UNREADABLE),
        "date": dates == _UNREADABLE,
        "time_control": base_seconds == _UNREADABLE,
        "result": is_contradiction | (tag_results == _UNREADABLE) & (marker_results == UNKNOWN_RESULT),
    }
    tag_results[~table.has_tag("Result")] = NO_RESULT
    return Headers(records, statuses, unread_masks, tag_results, table.parse_tag("PlyCount", _parse_ply_count))

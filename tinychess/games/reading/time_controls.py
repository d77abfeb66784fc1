"""Parse the value of a TimeControl tag. A value with two plausible meanings is rejected, never guessed."""

import re
from typing import NamedTuple


class TimeControl(NamedTuple):
    """The first period of a time control."""

    base_seconds: int
    increment_seconds: int
    is_correspondence: bool = False


_NUMBER = r"\d{1,7}(?:\.\d+)?"
_HOURS = r"(?:hours?|hrs?|h)(?![a-z])"
_MINUTES = r"(?:(?:minutes?|mins?|mn|m)(?![a-z])\.?|'(?!'))"
_SECONDS = r"(?:(?:seconds?|secs?|s)(?![a-z])\.?|''|\")"
_MAX_BASE_SECONDS = 9_999_999
_MAX_INCREMENT_SECONDS = 9_999

_CORRESPONDENCE = re.compile(
    r"-|1/\d{5,}|correspondence|daily|(?:\d+ (?:moves? )?in |\d+/)?\d+ ?days?(?: ?(?:/|per|a) ?move)?"
)
_SPEED_LABEL = re.compile(r"\(?\b(?:(?:ultra)?bullet|blitz|rapid|classical|standard)\b[):]?")
# `40/5400+30:1800+30`. A leading `*` is the PGN standard's hourglass.
_PGN_PERIODS = re.compile(rf"(?:(\d{{1,7}})/|\*)?({_NUMBER})(?: ?\+ ?({_NUMBER})| ?d\d+)?( ?:[\d/+:.* ]*)?")
_MINUTES_WITH_BAR = re.compile(rf"({_NUMBER}) ?\| ?({_NUMBER})|({_NUMBER}) ?\+ ?({_NUMBER}) ?{_MINUTES}")
_CLOCK_TIME = re.compile(rf"(?:(\d\d?):)?(\d\d?):([0-5]\d)(?: ?\+ ?({_NUMBER}))?")
_FIRST_PERIOD = re.compile(
    rf"(?:\d+ ?(?:moves ?)?(?:in|/) ?)?"
    rf"(?:(?P<hours>{_NUMBER}) ?{_HOURS}(?: ?(?P<extra_minutes>\d\d?)(?: ?{_MINUTES}|(?= ?\+|$)))?"
    rf"|(?P<minutes>{_NUMBER}) ?{_MINUTES}|(?P<seconds>{_NUMBER}) ?{_SECONDS})"
    rf"(?: ?(?:/|for) ?(?:the )?(?:first )?\d+(?: moves)?)?(?! ?(?:/|per|a|each|for each) ?move)"
)
_DELAY = re.compile(rf"(?:\bdelay|(?<![a-z])d) ?/?\d+(?: ?{_SECONDS})?|\d+ ?(?:{_SECONDS} ?)?delay")
_LATER_PERIODS = re.compile(rf"(?:\d+/)?{_NUMBER} ?(?:{_HOURS}|{_MINUTES})(?:/\d+)?|\d+ moves|move \d+")
_INCREMENT_MARK = re.compile(r"\+|plus|with|inc|bonus|added|(?:/|per|a) ?move")
# Common over-the-board controls in minutes. As seconds they occur only on servers, whose games have an id.
_OVER_THE_BOARD_MINUTES = {(90, 30), (15, 10)}


def _create_time_control(base_seconds: float, increment_seconds: float) -> TimeControl | None:
    if base_seconds > _MAX_BASE_SECONDS or increment_seconds > _MAX_INCREMENT_SECONDS:
        return None
    return TimeControl(round(base_seconds), round(increment_seconds))


def _could_be_minutes(base: float, increment: float) -> bool:
    """Return whether `base+increment` is more usual in minutes (`3+2`, `10+0`) than in the standard's seconds."""
    is_engine_control = not (base.is_integer() and increment.is_integer()) or (increment == 1 and base >= 5)
    is_server_control = base in (0, 15) or base >= 30
    return (base, increment) in _OVER_THE_BOARD_MINUTES or not (is_engine_control or is_server_control)


def _parse_pgn_periods(match: re.Match[str], has_game_id: bool) -> TimeControl | None:
    base = float(match[2])
    increment = float(match[3] or 0)
    if not match[1]:
        is_ambiguous = match[3] and not has_game_id and _could_be_minutes(base, increment)
        return None if is_ambiguous else _create_time_control(base, increment)
    move_count = int(match[1])
    if move_count >= 300 and 0 < base <= 100:  # `5400/40`: the seconds come first
        return _create_time_control(move_count, increment)
    could_be_reversed = move_count > base and move_count not in (20, 30, 40, 50)  # `90/40`, `5/3`
    could_be_minutes = move_count > 1 and base <= 150 and (increment >= 10 or match[4])  # `40/90+30`, `40/120:60`
    return None if could_be_reversed or could_be_minutes else _create_time_control(base, increment)


def _parse_increment(text: str, allow_bare_number: bool) -> float | None:
    """Return the first period's increment, given the `text` after its base. A delay is not an increment."""
    start_move = re.search(r"(?:from|after|at|on) move (\d+)", text)
    text = _LATER_PERIODS.sub("", _DELAY.sub("", text))
    quantities = set(re.findall(rf"({_NUMBER}) ?({_SECONDS})?", text))
    if not quantities:
        return 0
    number, unit = quantities.pop()
    if quantities or not _INCREMENT_MARK.search(text) or not (unit or allow_bare_number):
        return None
    return 0 if start_move and int(start_move[1]) > 1 else float(number)


def _parse_words(text: str) -> TimeControl | None:
    """Parse a control with units, or in US Chess notation (`G/90+30`, `40/120, SD/30;d5`), which is in minutes."""
    text = re.sub(r"^(\d+/\d+)(?=[ ,;]+(?:sd|g)\b|[ ,;]+(?:sd|g)\d)", r"\1 min", text)
    text = re.sub(rf"\b(?:game in|game|sd|g)[ /]?(\d+)(?![\d.]| ?(?:{_HOURS}|{_MINUTES}|{_SECONDS}))", r"\1 min ", text)
    text = re.sub(r"^(?:game in|game|g)[ /]?", "", text)
    text = re.sub(rf"^(\d{{3,}})(?= ?\+ ?{_NUMBER} ?{_SECONDS}$)", r"\1 sec", text)
    period = _FIRST_PERIOD.match(text)
    if not period:
        return None
    hours, extra_minutes, minutes, seconds = (float(group or 0) for group in period.groups())
    remainder = text[period.end() :]
    increment = _parse_increment(remainder, allow_bare_number=not hours or bool(extra_minutes))
    if increment is None:
        return None
    return _create_time_control(3600 * hours + 60 * (minutes + extra_minutes) + seconds, increment)


def parse_time_control(value: bytes, has_game_id: bool) -> TimeControl | None:
    """Return the first period of `value`, or None if it is unreadable or ambiguous.

    `has_game_id` says that a server wrote the game, so that numbers without a unit are certainly seconds.
    """
    text = _SPEED_LABEL.sub("", value.decode("latin-1").lower().replace("\\", "")).strip()
    text = re.sub(r"(?<=\d),(?=\d\d?(?![\d/]))", ".", text)
    if len(text) > 300:
        return None
    if _CORRESPONDENCE.fullmatch(text):
        return TimeControl(0, 0, True)
    if match := _MINUTES_WITH_BAR.fullmatch(text):
        minutes, increment = (float(group) for group in match.groups() if group)
        return _create_time_control(60 * minutes, increment) if minutes < 180 else None
    if match := _CLOCK_TIME.fullmatch(text):
        hours, minutes, seconds, increment = (float(group or 0) for group in match.groups())
        could_be_hours = not match[1] and minutes < 3  # `1:30`
        return None if could_be_hours else _create_time_control(3600 * hours + 60 * minutes + seconds, increment)
    if match := _PGN_PERIODS.fullmatch(text):
        return _parse_pgn_periods(match, has_game_id)
    return _parse_words(text)

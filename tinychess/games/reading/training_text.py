"""Reading language models' training text: games after `;` or special tokens, truncated to a context length."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import mode

from tinychess.games.reading.scan import MAX_GAME_BYTES

_BOUNDARY_TOKEN = r"(?:<\|?/?(?:s|bos|eos|sos|pad|start|end|(?:start|end|begin)_?of_?(?:text|game))\|?>|\[[BES]OS\])"
_LEADING_TOKENS = re.compile(rf"(?:{_BOUNDARY_TOKEN}\s*)+", re.IGNORECASE)
_TRAILING_TOKEN = re.compile(rf"{_BOUNDARY_TOKEN}\Z", re.IGNORECASE)
_MAX_TOKEN_LENGTH = 20
_TITLE_LINE = re.compile(r"[^\[{\n]{1,100} vs\.? [^\n]{1,100}\n\s*(?=;?1\.)")
_FIRST_MOVE = r"(?:1\. ?|[a-h][34]\b|[a-h][12][a-h][34]\b|N[acfh]3\b)"
_GAME_SEPARATOR = re.compile(rf"(?:;|{_BOUNDARY_TOKEN}+) ?(?={_FIRST_MOVE})", re.IGNORECASE)
_MIN_CONTEXT_LENGTH = 255
_PGN_GAME_START = re.compile(r"\s*(?:\[[A-Z][a-z]|1\.(?! ?\.))")


def _has_start_marker(line: str) -> bool:
    return bool(_GAME_SEPARATOR.match(line) or _LEADING_TOKENS.match(line))


def is_training_text(head: bytes) -> bool:
    """Return whether the games begin with a start marker, as in `;1.e4 e5`, which PGN would parse as a comment."""
    lines = [line.strip() for line in head.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    if not any(map(_has_start_marker, lines[:2])):  # the first line may be a column name
        return False
    return sum(map(_has_start_marker, lines)) > sum(bool(_PGN_GAME_START.match(line)) for line in lines)


def join_wrapped_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield the rows of a training text. A line that does not begin a game continues the previous row."""
    row = ""
    has_wrapped_rows = False
    try:
        for line in (line.lstrip().rstrip("\r\n") for line in lines if line.strip()):
            if row and len(row) <= MAX_GAME_BYTES and not (_has_start_marker(line) or _PGN_GAME_START.match(line)):
                row += f" {line}"
                has_wrapped_rows = True
                continue
            if row:
                yield row
            row = line
    except EOFError:
        # In a truncated text with wrapped rows, the last row may be incomplete.
        if row and not has_wrapped_rows:
            yield row
        raise
    if row:
        yield row


def _strip_markup(movetext: str) -> str:
    """Return `movetext` without the title line and the trailing special tokens of training text."""
    if "\n" in movetext and (title := _TITLE_LINE.match(movetext)):
        movetext = movetext[title.end() :]
    movetext = movetext.strip()
    while movetext.endswith((">", "]")) and (token := _TRAILING_TOKEN.search(movetext[-_MAX_TOKEN_LENGTH:])):
        movetext = movetext.removesuffix(token[0]).rstrip()
    return movetext


def split_games(movetext: str) -> list[str]:
    """Return the games of a cell. Training text may have several, each after `;` or a special token."""
    movetext = movetext.strip()
    if movetext[:1].isalnum() and movetext[-1] not in ">]" and "\n" not in movetext:  # the common case
        return [movetext]
    movetext = _strip_markup(movetext)
    if tokens := _LEADING_TOKENS.match(movetext):
        movetext = movetext[tokens.end() :]
    elif separator := _GAME_SEPARATOR.match(movetext):
        movetext = movetext[separator.end() :]
    else:
        return [movetext]
    return [_strip_markup(game) for game in _GAME_SEPARATOR.split(movetext)]


def infer_context_length(movetexts: Sequence[str]) -> int | None:
    """Return the length to which most rows were truncated, which leaves a row's last game incomplete, or None."""
    length = mode(map(len, movetexts))
    full_rows = [movetext for movetext in movetexts if len(movetext) == length and _has_start_marker(movetext)]
    if 2 * len(full_rows) <= len(movetexts):
        return None
    is_power_of_two = any((length + step).bit_count() == 1 for step in (-1, 0, 1))
    has_concatenated_games = len(full_rows) > 1 and any(len(split_games(movetext)) > 1 for movetext in full_rows)
    return length if has_concatenated_games or (is_power_of_two and length >= _MIN_CONTEXT_LENGTH) else None

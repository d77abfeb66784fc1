"""Splits text into games, each in the form that python-chess parses.

python-chess merges games that no blank line separates, and ends a game at a blank line among its moves. The scanner of
`games.reading` does not fit either: it has no games that are a line of FEN, and it loads numba.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tinychess.errors import DataError
from tinychess.games.reading.typography import normalize_text
from tinychess.play.history import starts_with_fen

MAX_GAME_LENGTH = 1 << 22  # in characters
_TAG = re.compile(r'\s*\[\s*(\w+)\s*"(.*?)"\s*\]')
_POSITION_TAG_START = re.compile(r"\[\s*(fen|variant)\b", re.IGNORECASE)
_COMMENT = re.compile(r"(\{[^}]*\}?|;.*)")
_RESULT_AT_END = re.compile(r"(?<!\S)(1-0|0-1|1/2-1/2|\*)\s*$")
_FIRST_MOVE = re.compile(r"1\.(?!\s*\.)")


def _normalize_symbols(text: str) -> str:
    if text.isascii():
        return text
    return normalize_text(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")


@dataclass
class GameText:
    line_number: int
    tags: dict[str, str] = field(default_factory=dict)  # the values keep their escapes
    movetext_lines: list[str] = field(default_factory=list)
    uncommented_lines: list[str] = field(default_factory=list)  # those of `movetext_lines` that are not only comments
    error: str | None = None
    length: int = 0
    variation_depth: int = 0
    is_in_comment: bool = False
    is_complete: bool = False  # it has ended with a result, or is a FEN

    def precedes_line(self, line: str) -> bool:
        """Whether `line` starts the next game."""
        if self.is_in_comment:
            return line.startswith('[Event "')
        if tag := _TAG.match(line):
            return bool(self.uncommented_lines) or tag[1] in self.tags
        if self.is_complete:
            return not line.startswith(("{", ";"))
        if self.tags or not self.uncommented_lines or self.variation_depth:
            return False
        return bool(_FIRST_MOVE.match(line)) or starts_with_fen(line)

    def add_line(self, line: str) -> None:
        self.length += len(line)
        if self.length > MAX_GAME_LENGTH:
            raise DataError(f"The game at line {self.line_number:,} has over {MAX_GAME_LENGTH:,} characters.")
        if not self.is_in_comment and not self.uncommented_lines:
            if not self.tags and starts_with_fen(line):
                self.uncommented_lines.append(_normalize_symbols(line))
                self.is_complete = True
                return
            line = self._read_tags(line)
        if line:
            self._add_movetext(line)

    def _read_tags(self, line: str) -> str:
        """Return the rest of the line. A malformed tag is dropped, unless the position depends on it."""
        while tag := _TAG.match(line):
            self.tags[tag[1]] = tag[2]
            line = line[tag.end() :].lstrip()
        if _POSITION_TAG_START.match(line):
            self.error = f"The tag {line[:40]!r} cannot be read."
        return "" if line.startswith("[") else line

    def _add_movetext(self, line: str) -> None:
        parts = _COMMENT.split("{" + line if self.is_in_comment else line)  # comments have the odd indices
        parts[::2] = map(_normalize_symbols, parts[::2])
        self.movetext_lines.append("".join(parts)[self.is_in_comment :])
        self.is_in_comment = len(parts) > 1 and parts[-2].startswith("{") and not parts[-2].endswith("}")
        if uncommented_text := " ".join(parts[::2]).strip():
            self.uncommented_lines.append(uncommented_text)
            self.variation_depth += uncommented_text.count("(") - uncommented_text.count(")")
            self.is_complete = bool(_RESULT_AT_END.search(uncommented_text))

    def format_pgn(self) -> str:
        tag_lines = [f'[{name} "{value}"]' for name, value in self.tags.items()]
        return "\n".join([*tag_lines, "", *filter(str.strip, self.movetext_lines), ""])


def split_games(lines: Iterable[str]) -> Iterator[GameText]:
    """A game is PGN, a line of moves, or a line that starts with a FEN."""
    game = None
    for line_number, raw_line in enumerate(lines, 1):
        line = raw_line.strip().lstrip("\ufeff\x1a")
        if not line or (raw_line.startswith("%") and not (game and game.is_in_comment)):
            continue
        if line.startswith("[") and not _TAG.match(line):
            line = _normalize_symbols(line)
        if game and game.precedes_line(line):
            yield game
            game = None
        game = game or GameText(line_number)
        game.add_line(line)
    if game:
        yield game

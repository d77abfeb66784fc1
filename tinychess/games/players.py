"""The `player` filter: finding one person's games in PGN text."""

import re
from functools import lru_cache

import numpy as np

from tinychess.games.games import BLACK_BIT, WHITE_BIT
from tinychess.games.reading.typography import normalize_text


def is_same_player(first: str | None, second: str | None) -> bool:
    return (first or "").lower().split() == (second or "").lower().split()


@lru_cache(4)
def _compile_tag_pattern(player: str) -> re.Pattern[bytes]:
    """Match a White or Black tag with this name, in any case of ASCII letters and with any white space."""
    spellings = [player.encode(errors="surrogateescape")]
    if max(map(ord, player)) < 256:  # the PGN standard's own encoding
        spellings.append(player.encode("latin-1"))
    names = b"|".join(rb"\s+".join(map(re.escape, normalize_text(spelling).split())) for spelling in spellings)
    return re.compile(rb'\[\s*(?:(white)|black)\s*"\s*(?:' + names + rb')\s*"', re.IGNORECASE)


def find_player_colors(text: bytes, game_starts: np.ndarray, stop: int, player: str) -> np.ndarray:
    """Return the colour bits that `player` has in each game of `text`. The last game ends at the offset `stop`."""
    colors = np.zeros(len(game_starts), np.uint8)
    if len(game_starts):
        for match in _compile_tag_pattern(player).finditer(text, int(game_starts[0]), stop):
            colors[game_starts.searchsorted(match.start(), "right") - 1] |= WHITE_BIT if match[1] else BLACK_BIT
    return colors

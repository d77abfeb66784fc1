"""The arena's text protocol: the prompt that it sends, and the move that it extracts from the answer."""

import re
from collections.abc import Sequence

DEFAULT_CONTEXT_LENGTH = 512  # if a config has no n_ctx
ANSWER_TOKENS = 20  # the part of the context that the arena reserves for the answer
RETRY_TEMPERATURES = (0.75, 1.0)
MAX_ATTEMPTS = 1 + len(RETRY_TEMPERATURES)

_SQUARE = re.compile("[a-h][1-8]")
_PROMOTION = re.compile("[qrbnQRBN]")
_SUFFIX_LENGTH = 3  # how many characters after the target square may hold a promotion


def format_prompt(bos_token: str, history: Sequence[str]) -> str:
    return " ".join([bos_token, *history])


def _split_answer(text: str) -> tuple[str, str] | None:
    """Return the first two squares of `text` and the suffix that may hold a promotion, or None with fewer squares."""
    squares = _SQUARE.findall(text)
    if len(squares) < 2:
        return None
    suffix_start = text.find(squares[1]) + 2
    return squares[0] + squares[1], text[suffix_start : suffix_start + _SUFFIX_LENGTH]


def extract_move(text: str) -> str | None:
    """Return the UCI string that the arena extracts from a model's answer, or None."""
    parts = _split_answer(text)
    if parts is None:
        return None
    squares, suffix = parts
    promotion = _PROMOTION.search(suffix)
    return squares + promotion[0].lower() if promotion else squares


def is_move_complete(text: str) -> bool:
    """Return whether `extract_move` gives the same move for every continuation of `text`."""
    parts = _split_answer(text)
    if parts is None:
        return False
    _, suffix = parts
    return len(suffix) == _SUFFIX_LENGTH or bool(_PROMOTION.search(suffix))

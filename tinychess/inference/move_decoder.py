"""Converts between generated tokens and moves. Tokenizer calls are slow, so their results are cached."""

from functools import cache, cached_property, lru_cache

import numpy as np
from transformers import PreTrainedTokenizerBase

from tinychess.arena.protocol import extract_move, is_move_complete
from tinychess.rules.moves import CAPTURE, CHECK, MATE, NO_MOVE, NOTATION_FORMATTERS, format_san, format_uci, parse_uci
from tinychess.tokenizers.move_encoder import strip_tags
from tinychess.tokenizers.tokenizer import ChessTokenizer
from tinychess.tokenizers.vocabulary import RESULT_TOKENS

TokenIds = tuple[int, ...]
_PAWN_PUSH = parse_uci("e2e4")
_TEXT_CACHE_SIZE = 1 << 17


def _parse_san_move(text: str, annotated_moves: list[int]) -> int:
    """The member of `annotated_moves` that the first word of `text` names, or NO_MOVE. Check marks are ignored."""
    word = "".join(text.split()[:1]).rstrip("+#")
    return next((move for move in annotated_moves if format_san(move & ~(CHECK | MATE)) == word), NO_MOVE)


def _parse_first_move(text: str, annotated_moves: list[int]) -> int:
    """An empty prompt does not show its notation, so a model that writes both notations answers it in squares."""
    return next((move for move in annotated_moves if format_uci(move) == text), NO_MOVE)


@lru_cache(_TEXT_CACHE_SIZE)
def _parse_arena_move(text: str) -> int:
    return parse_uci(extract_move(text) or "")


class MoveDecoder:
    """A mark is a move's capture, check or mate annotation, and its stem is the move without marks or separator."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, notation: str) -> None:
        self.tokenizer = tokenizer
        self.notation = notation
        # Text that precedes any further move. A subclass of the tokenizer may join its tokens differently.
        has_whole_moves = type(tokenizer) is ChessTokenizer and tokenizer.scheme.endswith("uci")
        self._move_padding = tokenizer.convert_tokens_to_string(["", ""]) if has_whole_moves else ""
        self.decode_text = lru_cache(_TEXT_CACHE_SIZE)(self._decode_text)
        self.is_move_complete = lru_cache(_TEXT_CACHE_SIZE)(self._is_move_complete)
        self.is_stop_token = cache(self._is_stop_token)
        self._encode_move = cache(self._tokenize_move)

    def _decode_text(self, token_ids: TokenIds) -> str:
        return str(self.tokenizer.decode(list(token_ids), skip_special_tokens=True))

    def _is_move_complete(self, token_ids: TokenIds) -> bool:
        """Whether no further token can change the move that is parsed."""
        if self.notation != "arena":
            return False
        return is_move_complete(self.decode_text(token_ids) + self._move_padding)

    def _is_stop_token(self, token_id: int, has_started: bool) -> bool:
        """Whether a token ends generation and is not part of the output. In SAN, so does the start of a second word."""
        text = str(self.tokenizer.decode([token_id]))
        if text.isspace() or (text and text == self.tokenizer.eos_token):
            return True
        return has_started and self.notation == "san" and text[:1].isspace()

    def parse_move(self, text: str, legal_moves: list[int]) -> int:
        """The move that `text` names, or NO_MOVE. Only SAN needs `legal_moves`, which must then be annotated."""
        if self.notation != "san":
            return _parse_arena_move(text)
        move = _parse_san_move(text, legal_moves)
        if move == NO_MOVE and has_both_squares(self.tokenizer):
            return _parse_first_move(text, legal_moves)
        return move

    @cached_property
    def vocabulary_size(self) -> int:
        return len(self.tokenizer.get_vocab())

    @cached_property
    def game_end_token_ids(self) -> list[int]:
        token_to_id = self.tokenizer.get_vocab()
        return [token_to_id[token] for token in (self.tokenizer.eos_token, *RESULT_TOKENS) if token in token_to_id]

    def _tokenize_move(self, annotated_move: int) -> TokenIds:
        word = NOTATION_FORMATTERS[self.notation](annotated_move)
        if type(self.tokenizer) is ChessTokenizer:  # the same ids, without the overhead of `__call__`
            tagged_ids = list(map(self.tokenizer._convert_token_to_id, self.tokenizer._tokenize(" " + word)))
        else:
            tagged_ids = self.tokenizer(" " + word, add_special_tokens=False)["input_ids"]
        token_ids = strip_tags(self.tokenizer, tagged_ids).tolist()
        while token_ids and self.is_stop_token(token_ids[0], False):
            token_ids = token_ids[1:]
        return () if self.tokenizer.unk_token_id in token_ids else tuple(token_ids)

    def _encode_stem(self, annotated_move: int) -> TokenIds:
        marks = CHECK | MATE | CAPTURE if self.notation == "arena" else CHECK | MATE
        token_ids = self._encode_move(annotated_move & ~marks)
        return token_ids[:-1] if token_ids and self.is_stop_token(token_ids[-1], True) else token_ids

    @cached_property
    def terminator_ids(self) -> list[int]:
        """The tokens that may follow a stem without changing the move; empty unless marks are separate tokens.

        A wrong mark does not make a move illegal, so a move's probability sums over these tokens.
        """
        marks = [CHECK, CHECK | MATE]
        if self.notation == "arena":
            marks += [CAPTURE, CAPTURE | CHECK, CAPTURE | CHECK | MATE]
        stem = self._encode_stem(_PAWN_PUSH)
        unmarked = self._encode_move(_PAWN_PUSH)
        encodings = [self._encode_move(_PAWN_PUSH | mark) for mark in marks]
        marked = [token_ids for token_ids in encodings if token_ids not in (unmarked, ())]
        if not stem or not marked or any(token_ids[: len(stem)] != stem for token_ids in marked):
            return []
        stop_ids = {token_id for token_id in self.tokenizer.get_vocab().values() if self.is_stop_token(token_id, True)}
        if not stop_ids:
            return []
        return sorted(stop_ids.union(*(token_ids[len(stem) : len(stem) + 1] for token_ids in marked)))

    def encode_moves(self, annotated_moves: np.ndarray, *, stems_only: bool = False) -> np.ndarray:
        """(move_count, max token count + 1), padded with -1: the tokens of each move, up to any `terminator_ids`.

        A move that the tokenizer cannot encode has no tokens.
        """
        distinct_moves, inverse = np.unique(annotated_moves, return_inverse=True)
        encode = self._encode_stem if stems_only or self.terminator_ids else self._encode_move
        encodings = [encode(move) for move in distinct_moves.tolist()]
        width = max(map(len, encodings), default=0) + 1
        table = np.array([token_ids + (-1,) * (width - len(token_ids)) for token_ids in encodings], np.int64)
        return table.reshape(-1, width)[inverse]


def has_both_squares(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a SAN tokenizer keeps the from-squares of an arena prompt, to which its model then answers in squares."""
    return getattr(tokenizer, "both_squares", False) is True


def get_notation(tokenizer: PreTrainedTokenizerBase) -> str:
    return "san" if getattr(tokenizer, "notation", None) == "san" else "arena"


@lru_cache(8)
def get_move_decoder(tokenizer: PreTrainedTokenizerBase, notation: str) -> MoveDecoder:
    return MoveDecoder(tokenizer, notation)

"""A tokenizer as a lookup table of the tokens of every possible move, so that games are encoded without any text.

Training needs nothing else of a tokenizer. It requires that a move's tokens do not depend on the adjacent moves.
"""

from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tinychess.errors import ConfigError
from tinychess.games.games import Games, compute_offsets, concatenate_ranges
from tinychess.rules.bitboards import BISHOP_LINES, KING_ATTACKS, KNIGHT_ATTACKS, PAWN_ATTACKS, ROOK_LINES
from tinychess.rules.moves import (
    CAPTURE,
    CHECK,
    DISAMBIGUATE_FILE,
    DISAMBIGUATE_RANK,
    KING,
    KNIGHT,
    MARKS_SHIFT,
    MATE,
    NOTATION_FORMATTERS,
    PAWN,
    PIECE_SHIFT,
    QUEEN,
)
from tinychess.tokenizers.vocabulary import CONDITION_TOKENS, get_rating_token, get_speed_token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARKS = [capture | check for capture in (0, CAPTURE) for check in (0, CHECK, CHECK | MATE)]
_DISAMBIGUATIONS = [0, DISAMBIGUATE_FILE, DISAMBIGUATE_RANK, DISAMBIGUATE_FILE | DISAMBIGUATE_RANK]
_HEADER_LENGTH = 4  # BOS, both ratings and the time control


@cache
def _list_possible_moves() -> np.ndarray:
    """Return every move, with its piece, that is legal in some position."""
    parts = []
    for black in (0, 1):
        slider_lines = [BISHOP_LINES, ROOK_LINES, BISHOP_LINES | ROOK_LINES]
        attacks = np.stack([PAWN_ATTACKS[black], KNIGHT_ATTACKS, *slider_lines, KING_ATTACKS])
        is_possible = (attacks[:, :, None] >> np.arange(64) & 1).astype(bool)  # (piece type - 1, source, target)
        pawn_step = -8 if black else 8
        pawn_squares = np.arange(8, 56)
        pawn_start_squares = np.arange(8) + (48 if black else 8)
        king_square = 60 if black else 4
        is_possible[PAWN - 1, pawn_squares, pawn_squares + pawn_step] = True
        is_possible[PAWN - 1, pawn_start_squares, pawn_start_squares + 2 * pawn_step] = True
        is_possible[KING - 1, king_square, [king_square - 2, king_square + 2]] = True
        piece_indices, sources, targets = np.nonzero(is_possible)
        moves = sources | targets << 6 | (piece_indices + 6 * black) << PIECE_SHIFT
        is_promotion = (piece_indices == PAWN - 1) & (targets // 8 == (0 if black else 7))
        parts.append(moves[~is_promotion])
        parts += [moves[is_promotion] | promotion << 12 for promotion in range(KNIGHT, QUEEN + 1)]
    return np.concatenate(parts)


def is_tagged(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Return whether an input id is a token id plus a tag, which is a multiple of the vocabulary's size."""
    return getattr(tokenizer, "tagged", False)


def strip_tags(tokenizer: "PreTrainedTokenizerBase", token_ids: ArrayLike) -> np.ndarray:
    """Convert input ids to the ids that a model outputs. Padding of -1 is unchanged."""
    return np.fmod(token_ids, len(tokenizer)) if is_tagged(tokenizer) else np.asarray(token_ids)


def _tokenize_moves(tokenizer: "PreTrainedTokenizerBase", move_texts: list[str]) -> list[list[int]]:
    texts = [" " + move_text for move_text in move_texts]
    if tokenizer.is_fast:
        return tokenizer(texts, add_special_tokens=False)["input_ids"]
    token_lists = map(tokenizer._tokenize, texts)
    if is_tagged(tokenizer):
        return [list(map(tokenizer._convert_token_to_id, tokens)) for tokens in token_lists]
    token_to_id = tokenizer.get_vocab()
    unknown_id = tokenizer.unk_token_id
    return [[token_to_id.get(token, unknown_id) for token in tokens] for tokens in token_lists]


class EncodedGames(NamedTuple):
    """The prompt of position n of `games.list_positions()` is `token_ids[game_offsets[its game] : prompt_ends[n]]`."""

    token_ids: np.ndarray  # int64: all games, concatenated
    game_offsets: np.ndarray  # (games + 1,)
    prompt_ends: np.ndarray  # (positions,)


class MoveEncoder:
    """`input_table[get_row_indices(annotated_moves)]` holds the moves' token ids, separator included, padded with -1.

    `output_table` is the same table without tags, as a model outputs it.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        self.notation: str = getattr(tokenizer, "notation", "arena")
        self.token_to_id: dict[str, int] = tokenizer.get_vocab()
        self.has_conditions = all(token in self.token_to_id for token in CONDITION_TOKENS)

        moves = _list_possible_moves()
        self._move_indices = np.zeros(1 << MARKS_SHIFT, np.int32)
        self._move_indices[moves] = np.arange(len(moves))

        disambiguations = _DISAMBIGUATIONS if self.notation == "san" else [0]
        marks = np.array([mark | disambiguation for mark in _MARKS for disambiguation in disambiguations])
        self._mark_indices = np.zeros(32, np.int32)
        for disambiguation in _DISAMBIGUATIONS:  # in a notation without disambiguation, all four share an index
            self._mark_indices[(marks | disambiguation) >> MARKS_SHIFT] = np.arange(len(marks))
        self._mark_indices[marks >> MARKS_SHIFT] = np.arange(len(marks))

        format_move = NOTATION_FORMATTERS[self.notation]
        text_to_row: dict[str, int] = {}
        annotated_moves = (moves[:, None] | marks).ravel().tolist()
        row_indices = [text_to_row.setdefault(format_move(move), len(text_to_row)) for move in annotated_moves]
        self._row_indices = np.array(row_indices, np.int32).reshape(len(moves), len(marks))

        id_lists = _tokenize_moves(tokenizer, list(text_to_row))
        unknown_id = tokenizer.unk_token_id
        for move_text, token_ids in zip(text_to_row, id_lists, strict=True):
            if not token_ids or unknown_id in token_ids:
                raise ConfigError(f"The tokenizer cannot encode the move {move_text}.")
        self.token_counts = np.array([len(token_ids) for token_ids in id_lists])
        self.input_table = np.full((len(id_lists), self.token_counts.max()), -1, np.int32)
        is_token = np.arange(self.input_table.shape[1]) < self.token_counts[:, None]
        self.input_table[is_token] = [token_id for token_ids in id_lists for token_id in token_ids]
        self.output_table = strip_tags(tokenizer, self.input_table)

    def get_row_indices(self, annotated_moves: np.ndarray) -> np.ndarray:
        move_indices = self._move_indices[annotated_moves & ((1 << MARKS_SHIFT) - 1)]
        return self._row_indices[move_indices, self._mark_indices[annotated_moves >> MARKS_SHIFT]]

    def _encode_headers(self, info: np.ndarray) -> np.ndarray:
        """Return (games, _HEADER_LENGTH) token ids, with -1 for an unknown rating or time control."""
        headers = np.full((len(info), _HEADER_LENGTH), -1, np.int32)
        headers[:, 0] = self.tokenizer.bos_token_id
        if self.has_conditions:
            durations = info["base_seconds"].astype(np.int64) + 40 * info["increment_seconds"].astype(np.int64)
            columns = info["white_rating"].tolist(), info["black_rating"].tolist(), durations.tolist()
            for header, white_rating, black_rating, duration in zip(headers, *columns, strict=True):
                header[1] = self.token_to_id[get_rating_token("white", white_rating)] if white_rating else -1
                header[2] = self.token_to_id[get_rating_token("black", black_rating)] if black_rating else -1
                header[3] = self.token_to_id[get_speed_token(duration)] if duration else -1
        return headers

    def encode_position_rows(self, games: Games, annotated_moves: np.ndarray) -> np.ndarray:
        """Return a row for each of `games.list_positions()`, padded with -1: its last move, or its game's header."""
        move_width = self.input_table.shape[1]
        header_indices = games.offsets[:-1] + np.arange(len(games))
        move_indices = concatenate_ranges(header_indices + 1, games.lengths)
        token_rows = np.full((len(games.moves) + len(games), max(_HEADER_LENGTH, move_width)), -1, np.int32)
        token_rows[header_indices, :_HEADER_LENGTH] = self._encode_headers(games.info)
        token_rows[move_indices, :move_width] = self.input_table[self.get_row_indices(annotated_moves)]
        return token_rows

    def encode_games(self, games: Games) -> EncodedGames:
        """Ratings and time control follow BOS if the tokenizer has such tokens and `games.info` has the values."""
        token_rows = self.encode_position_rows(games, games.annotated_moves)
        is_token = token_rows >= 0
        row_offsets = compute_offsets(is_token.sum(1))
        game_offsets = row_offsets[games.offsets + np.arange(len(games) + 1)]
        return EncodedGames(token_rows[is_token].astype(np.int64), game_offsets, row_offsets[1:])


@lru_cache(8)
def get_move_encoder(tokenizer: "PreTrainedTokenizerBase") -> MoveEncoder:
    return MoveEncoder(tokenizer)

"""Positions as the token ids that the arena would send."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import chess
import numpy as np
from transformers import PreTrainedTokenizerBase

from tinychess.arena.protocol import format_prompt
from tinychess.errors import ConfigError
from tinychess.games.games import Games, Positions
from tinychess.games.uncompiled import UncompiledGames
from tinychess.inference.replayed_game import ReplayedGame, classify_squares, split_en_passant
from tinychess.rules.moves import NOTATION_FORMATTERS
from tinychess.tokenizers.move_encoder import MoveEncoder, get_move_encoder
from tinychess.tokenizers.setups import encode_placements
from tinychess.tokenizers.vocabulary import SETUP_TOKEN

# A short game with a capture, en passant, a check, a promotion and castling.
SAMPLE_GAME = "e2e4 g8f6 e4e5 d7d5 e5d6 e7e6 f1b5 b8c6 d6c7 f8e7 c7d8q e7d8 b5c6 b7c6 g1f3 e8g8"
# Training drops ratings and time control together, so a rating comes with the most common time control, blitz.
_BLITZ_SECONDS = 300


@dataclass(frozen=True, eq=False)
class Prompts:
    """Prompt i is `sequences[sequence_indices[i]][: lengths[i]]`. Prompts from one game share a sequence."""

    sequences: list[np.ndarray]
    sequence_indices: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, prompt_index: int) -> np.ndarray:
        return self.sequences[self.sequence_indices[prompt_index]][: self.lengths[prompt_index]]

    def set_prompt(self, prompt_index: int, token_ids: list[int]) -> None:
        """If the last sequence is a prefix of `token_ids`, it is extended. Otherwise a sequence is added."""
        sequence = np.array(token_ids, np.int64)
        if self.sequences and np.array_equal(self.sequences[-1], sequence[: len(self.sequences[-1])]):
            self.sequences.pop()
        self.sequences.append(sequence)
        self.sequence_indices[prompt_index] = len(self.sequences) - 1
        self.lengths[prompt_index] = len(sequence)

    def _compute_used_lengths(self, prompt_indices: np.ndarray | slice) -> np.ndarray:
        """For each sequence, the length of its longest prompt among `prompt_indices`."""
        used_lengths = np.zeros(len(self.sequences), np.int64)
        np.maximum.at(used_lengths, self.sequence_indices[prompt_indices], self.lengths[prompt_indices])
        return used_lengths

    def select_sequences(self, prompt_indices: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The sequences of some prompts, truncated to the tokens in use, and each prompt's index among them."""
        used_indices, inverse = np.unique(self.sequence_indices[prompt_indices], return_inverse=True)
        used_lengths = self._compute_used_lengths(prompt_indices)
        return [self.sequences[index][: used_lengths[index]] for index in used_indices.tolist()], inverse

    def split_batches(self, max_prompt_count: int, max_token_count: int) -> Iterator[np.ndarray]:
        """Prompt indices in batches whose sequences have similar lengths, and `max_token_count` tokens once padded."""
        lengths = self._compute_used_lengths(slice(None))[self.sequence_indices]
        order = np.lexsort((self.sequence_indices, lengths))
        start = 0
        while start < len(order):
            window = order[start : start + max_prompt_count]
            sequence_counts = np.cumsum(np.diff(self.sequence_indices[window], prepend=-1) != 0)
            is_within_limit = (sequence_counts == 1) | (sequence_counts * lengths[window] <= max_token_count)
            prompt_count = int(np.count_nonzero(is_within_limit))
            yield window[:prompt_count]
            start += prompt_count


def _encode_game(move_encoder: MoveEncoder, game: ReplayedGame, rating: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The token ids of a game, and the length of its prompt at each of `game.plies`."""
    moves = game.moves
    if game.setup is not None:
        setup, leading_moves = split_en_passant(game.setup)
        moves = np.concatenate([leading_moves, moves])
    games = Games.from_moves(moves, np.array([0, len(moves)]))
    if rating is not None:
        games.info["white_rating"] = rating
        games.info["black_rating"] = rating
        games.info["base_seconds"] = _BLITZ_SECONDS
    token_rows = move_encoder.encode_position_rows(games, moves)
    if game.setup is not None:
        token_rows[0, -1] = move_encoder.token_to_id[SETUP_TOKEN]
        is_black = np.array([setup.turn == chess.BLACK])
        token_rows = np.insert(
            token_rows, 1, encode_placements(move_encoder, classify_squares(setup)[None], is_black), 0
        )
    is_token = token_rows >= 0
    return token_rows[is_token].astype(np.int64), is_token.sum(1).cumsum()[-len(game.plies) :]


@dataclass(frozen=True)
class PromptEncoder:
    """Without a `move_encoder`, prompts go through text, exactly as in the arena.

    A `move_encoder` gives the same ids faster, and adds ratings where the games and the tokenizer have them.
    """

    tokenizer: PreTrainedTokenizerBase
    notation: str
    max_length: int
    move_encoder: MoveEncoder | None = None

    @property
    def reads_ratings(self) -> bool:
        return self.move_encoder is not None and self.move_encoder.has_conditions

    @property
    def reads_setups(self) -> bool:
        return self.move_encoder is not None and SETUP_TOKEN in self.move_encoder.token_to_id

    def encode_games(self, games: Sequence[ReplayedGame], ratings: Sequence[int | None]) -> Prompts:
        """A prompt for each of the `plies` of each game. The caller checks `reads_setups` and `reads_ratings`."""
        prompt_counts = [len(game.plies) for game in games]
        prompts = Prompts([], np.repeat(np.arange(len(games)), prompt_counts), np.zeros(sum(prompt_counts), np.int64))
        start = 0
        for game, rating in zip(games, ratings, strict=True):
            if self.move_encoder is None:
                words = list(map(NOTATION_FORMATTERS[self.notation], game.moves.tolist()))
                for prompt_index, ply in enumerate(game.plies, start):
                    prompts.set_prompt(prompt_index, self._tokenize_history(words[:ply]))
            else:
                token_ids, lengths = _encode_game(self.move_encoder, game, rating)
                prompts.sequences.append(token_ids)
                prompts.lengths[start : start + len(lengths)] = lengths
            start += len(game.plies)
        if self.move_encoder is not None:
            self.truncate_prompts(prompts)
        return prompts

    def encode_move(self, annotated_move: int) -> np.ndarray:
        """The token ids that a move adds to a prompt."""
        if self.move_encoder is None:
            text = " " + NOTATION_FORMATTERS[self.notation](annotated_move)
            return np.array(self.tokenizer(text, add_special_tokens=False)["input_ids"], np.int64)
        token_ids = self.move_encoder.input_table[self.move_encoder.get_row_indices(np.array(annotated_move))]
        return token_ids[token_ids >= 0].astype(np.int64)

    def _tokenize_history(self, words: Sequence[str]) -> list[int]:
        text = format_prompt(self.tokenizer.bos_token, words)
        encoding = self.tokenizer(text, return_tensors="pt", truncation=True, max_length=self.max_length)
        return encoding["input_ids"][0].tolist()

    def encode_positions(self, positions: Positions) -> Prompts:
        if self.move_encoder is None:
            return self._encode_with_tokenizer(positions)
        return self._encode_with_table(self.move_encoder, positions)

    def _encode_with_tokenizer(self, positions: Positions) -> Prompts:
        prompts = Prompts([], np.zeros(len(positions), np.int64), np.zeros(len(positions), np.int64))
        format_game = lru_cache(1)(lambda game_index: positions.games.spelled(game_index, self.notation))
        pairs = zip(positions.game_indices.tolist(), positions.plies.tolist(), strict=True)
        for prompt_index, (game_index, ply) in enumerate(pairs):
            prompts.set_prompt(prompt_index, self._tokenize_history(format_game(game_index)[:ply]))
        return prompts

    def _encode_with_table(self, move_encoder: MoveEncoder, positions: Positions) -> Prompts:
        positions = positions.trim_games()
        game_indices = positions.game_indices
        token_ids, game_offsets, prompt_ends = move_encoder.encode_games(positions.games)
        position_indices = positions.games.offsets[game_indices] + game_indices + positions.plies
        lengths = prompt_ends[position_indices] - game_offsets[game_indices]
        prompts = Prompts(np.split(token_ids, game_offsets[1:-1]), game_indices.copy(), lengths)
        self.truncate_prompts(prompts)
        return prompts

    def truncate_prompts(self, prompts: Prompts) -> None:
        # A tokenizer reserves space for the special tokens that it might add.
        is_too_long = prompts.lengths > self.max_length - self.tokenizer.num_special_tokens_to_add()
        for prompt_index in np.flatnonzero(is_too_long).tolist():
            prompts.set_prompt(prompt_index, self._truncate_ids(prompts[prompt_index].tolist()))

    def _truncate_ids(self, token_ids: list[int]) -> list[int]:
        if not self.tokenizer.is_fast:
            return self.tokenizer.prepare_for_model(token_ids, truncation=True, max_length=self.max_length)["input_ids"]
        if self.tokenizer.truncation_side == "left":
            return token_ids[-self.max_length :]
        return token_ids[: self.max_length]


@lru_cache(8)
def find_verified_move_encoder(tokenizer: PreTrainedTokenizerBase) -> MoveEncoder | None:
    """The tokenizer's move encoder, if it gives the tokenizer's ids on a sample game, both whole and truncated."""
    try:
        move_encoder = get_move_encoder(tokenizer)
    except ConfigError:
        return None
    positions = UncompiledGames.from_uci([SAMPLE_GAME.split()]).list_positions()
    for max_length in (12, 1000):
        expected = PromptEncoder(tokenizer, move_encoder.notation, max_length).encode_positions(positions)
        actual = PromptEncoder(tokenizer, move_encoder.notation, max_length, move_encoder).encode_positions(positions)
        if not all(np.array_equal(actual[index], expected[index]) for index in range(len(positions))):
            return None
    return move_encoder

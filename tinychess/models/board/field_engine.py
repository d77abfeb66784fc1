"""Inference for a board model with latent fields. All the games of a batch take each step of the loop together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.inference.engine import DecodingState
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import Prompts
from tinychess.models.board.engine import BoardEngine, BoardState, compute_expected_scores, compute_logit_scale
from tinychess.models.board.modeling import (
    SAN_LENGTH,
    BoardOutputs,
    FieldReader,
    GameState,
    OutputFunction,
    SanAnswers,
    SanReader,
    UciReader,
)

# A step of the loop has a fixed cost, so these batches are larger than those of `BoardEngine`.
_MAX_PROMPT_COUNT = 384
_MAX_TOKEN_COUNT = 1 << 18


def _pack_state(state: GameState) -> Tensor:
    """(rows, values), for the cache. The ids and the counts are exact in fp32."""
    return torch.cat([field.flatten(1).float() for field in state], 1)


def _unpack_state(packed: Tensor, example: GameState) -> GameState:
    parts = packed.split([field[0].numel() for field in example], 1)
    pairs = zip(parts, example, strict=True)
    return GameState._make(part.unflatten(1, field.shape[1:]).to(field.dtype).contiguous() for part, field in pairs)


class FieldEngine(BoardEngine):
    """For `square-pair`. The cache holds the `GameState` after each prompt."""

    _reader: FieldReader

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, use_kernels: bool = True) -> None:
        super().__init__(model, tokenizer, use_kernels=use_kernels)
        self._reader = model.reader

    def split_batches(self, prompts: Prompts, *, is_cached: bool = False) -> Iterator[np.ndarray]:
        return prompts.split_batches(_MAX_PROMPT_COUNT * self.batch_factor, _MAX_TOKEN_COUNT * self.batch_factor)

    def _pad_rows(self, rows: Sequence[np.ndarray]) -> Tensor:
        tensors = [torch.as_tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=self.model.config.pad_token_id).to(self.device)

    def _read_tokens(
        self, state: GameState, ids: Tensor, row_indices: np.ndarray, lengths: np.ndarray, run_trunk: OutputFunction
    ) -> GameState:
        """Row i of the result is row `row_indices[i]` of `state`, after the first `lengths[i]` of that row's `ids`."""
        moves = self._reader.split_moves(ids)
        move_counts = moves.counts.cpu().numpy()[row_indices, lengths - 1]
        order = np.argsort(move_counts, kind="stable")
        sorted_rows = torch.as_tensor(row_indices[order], device=self.device)
        first_rows, *later_rows = sorted_rows.split(np.bincount(move_counts).tolist())
        parts = [state.select_rows(first_rows)]
        steps = self._reader.read_moves(self._board_model, state, moves, run_trunk)
        for rows, (_, _, next_state) in zip(later_rows, steps, strict=False):
            if len(rows):
                parts.append(next_state.select_rows(rows))
        sorted_state = GameState._make(map(torch.cat, zip(*parts, strict=True)))
        return sorted_state.select_rows(torch.as_tensor(np.argsort(order), device=self.device))

    def _start_games(self, ids: Tensor) -> GameState:
        return self._reader.start_games(self._board_model, self._reader.convert_header(ids))

    def _read_cached_prompts(self, rows: list[np.ndarray], cache: PrefixCache, run_trunk: OutputFunction) -> GameState:
        state = self._start_games(self._pad_rows(rows))
        packed_states = _pack_state(state)
        new_rows = list(rows)
        for index, row in enumerate(rows):
            prefix = cache.pop_longest_prefix(row[:-1])
            # A prefix that is followed by a rating has another header.
            if prefix and row[prefix.token_count] < self.model.config.n_outputs:
                packed_states[index] = prefix.state
                new_rows[index] = row[prefix.token_count :]
        lengths = np.array([len(row) for row in new_rows])
        state = _unpack_state(packed_states, state)
        state = self._read_tokens(state, self._pad_rows(new_rows), np.arange(len(rows)), lengths, run_trunk)
        for row, packed_state in zip(rows, _pack_state(state), strict=True):
            cache.store_state(row, packed_state.clone())
        return state

    def prefill_prompts(
        self, prompts: Prompts, prompt_indices: np.ndarray, cache: PrefixCache | None = None
    ) -> BoardState:
        rows = [prompts[index] for index in prompt_indices]
        run_trunk = (self._runner if cache is None else self._get_frozen_runner(cache)).compute_outputs
        if cache is None:
            sequences, sequence_indices = prompts.select_sequences(prompt_indices)
            ids = self._pad_rows(sequences)
            lengths = prompts.lengths[prompt_indices]
            game_state = self._read_tokens(self._start_games(ids), ids, sequence_indices, lengths, run_trunk)
        else:
            game_state = self._read_cached_prompts(rows, cache, run_trunk)
        last_token_ids = torch.as_tensor(np.array([row[-1] for row in rows]), device=self.device)
        return self._run_trunk(game_state, run_trunk, last_token_ids)

    def extend_prompt(
        self, prompt: np.ndarray, state: DecodingState, continuations: list[np.ndarray], cache: PrefixCache | None
    ) -> BoardState:
        assert isinstance(state, BoardState) and state.game_state is not None
        run_trunk = (self._runner if cache is None else self._get_frozen_runner(cache)).compute_outputs
        row_indices = np.arange(len(continuations))
        lengths = np.array([len(tokens) for tokens in continuations])
        game_state = state.game_state.select_rows(torch.zeros(len(lengths), dtype=torch.long, device=self.device))
        game_state = self._read_tokens(game_state, self._pad_rows(continuations), row_indices, lengths, run_trunk)
        last_token_ids = torch.as_tensor(np.array([tokens[-1] for tokens in continuations]), device=self.device)
        return self._run_trunk(game_state, run_trunk, last_token_ids)

    def _run_trunk(self, game_state: GameState, run_trunk: OutputFunction, last_token_ids: Tensor) -> BoardState:
        outputs = game_state.run_trunk(run_trunk)
        return replace(
            self._start_decoding(game_state, outputs, last_token_ids),
            expected_scores=compute_expected_scores(outputs),
            square_features=game_state.memory,
            game_state=game_state,
        )

    def _start_decoding(self, game_state: GameState, outputs: BoardOutputs, last_token_ids: Tensor) -> BoardState:
        return self._convert_outputs(outputs, game_state.memory, last_token_ids)


class UciEngine(FieldEngine):
    """Each token is a whole move, so the next token belongs to the next position."""

    _reader: UciReader

    def _start_decoding(self, game_state: GameState, outputs: BoardOutputs, last_token_ids: Tensor) -> BoardState:
        move_logits = self._board_model.compute_move_logits(outputs)
        logits = self._reader.compute_token_logits(move_logits, outputs.promotion)
        logit_scale = compute_logit_scale(outputs, move_logits)
        return BoardState(logits, logit_scale, move_logits, outputs.promotion, last_token_ids)

    def decode_tokens(self, state: DecodingState, row_indices: np.ndarray, token_ids: np.ndarray) -> BoardState:
        assert isinstance(state, BoardState) and state.game_state is not None
        ids = torch.as_tensor(token_ids, device=self.device)
        run_trunk = self._runner.compute_outputs
        game_state = state.game_state.select_rows(torch.as_tensor(row_indices, device=self.device))
        lengths = np.ones(len(ids), np.int64)
        game_state = self._read_tokens(game_state, ids[:, None], np.arange(len(ids)), lengths, run_trunk)
        return self._run_trunk(game_state, run_trunk, ids)


@dataclass(frozen=True, eq=False)
class SanState(BoardState):
    answers: SanAnswers
    omits_sources: Tensor  # (row_count,)
    recent_ids: Tensor  # (row_count, SAN_LENGTH)


class SanEngine(FieldEngine):
    """The best pairs are written in SAN once, and each token's logits select among those answers."""

    _reader: SanReader

    def _update_logits(self, state: SanState) -> SanState:
        logits = self._reader.compute_token_logits(
            self._board_model,
            state.answers,
            state.omits_sources,
            state.move_logits,
            state.promotion_logits,
            state.recent_ids,
        )
        return replace(state, logits=logits)

    def _start_decoding(self, game_state: GameState, outputs: BoardOutputs, last_token_ids: Tensor) -> SanState:
        move_logits = self._board_model.compute_move_logits(outputs)
        state = SanState(
            logits=torch.empty(0),
            logit_scale=compute_logit_scale(outputs, move_logits),
            move_logits=move_logits,
            promotion_logits=outputs.promotion,
            last_token_ids=last_token_ids,
            answers=self._reader.list_answers(game_state.memory, outputs, move_logits),
            omits_sources=game_state.omits_sources,
            recent_ids=last_token_ids[:, None].repeat(1, SAN_LENGTH),
        )
        return self._update_logits(state)

    def decode_tokens(self, state: DecodingState, row_indices: np.ndarray, token_ids: np.ndarray) -> SanState:
        assert isinstance(state, SanState)
        ids = torch.as_tensor(token_ids, device=self.device)[:, None]
        recent_ids = state.recent_ids[row_indices]
        is_padding = ids == self.model.config.pad_token_id  # which `forward` ignores
        recent_ids = torch.where(is_padding, recent_ids, torch.cat([recent_ids[:, 1:], ids], 1))
        next_state = SanState(
            logits=torch.empty(0),
            logit_scale=state.logit_scale[row_indices],
            move_logits=state.move_logits[row_indices],
            promotion_logits=state.promotion_logits[row_indices],
            last_token_ids=recent_ids[:, -1],
            answers=SanAnswers._make(field[row_indices] for field in state.answers),
            omits_sources=state.omits_sources[row_indices],
            recent_ids=recent_ids,
        )
        return self._update_logits(next_state)


FIELD_ENGINE_CLASSES = {"square-pair": FieldEngine, "uci": UciEngine, "san": SanEngine}

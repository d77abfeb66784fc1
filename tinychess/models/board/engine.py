"""Inference for the board model. One pass of the trunk scores every pair of squares, which determines every token."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.games.games import compute_offsets
from tinychess.inference.beam_search import Answer
from tinychess.inference.engine import MIN_LOG_PROBABILITY, DecodingState, InferenceEngine, MoveLogProbabilities
from tinychess.inference.plain_engine import MAX_FORWARD_TOKEN_COUNT, stack_equal_length_rows
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import Prompts, find_verified_move_encoder
from tinychess.models.board.fast_path import FastBoardModel
from tinychess.models.board.modeling import BoardModel, BoardOutputs, GameState
from tinychess.rules.moves import format_uci

_MIN_EXPONENT = -80.0  # `exp` is several times slower where its fp32 result underflows

# (move_logits, promotion_logits, previous_ids, current_ids) -> the logits of the next token
TokenLogitFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class BoardState(DecodingState):
    move_logits: Tensor  # (row_count, 64 from, 64 to)
    promotion_logits: Tensor  # (row_count, none + 4 pieces, 64 from)
    last_token_ids: Tensor  # (row_count,)
    game_state: GameState | None = field(default=None, kw_only=True)  # with latent fields, after a whole move


def compute_logit_scale(outputs: BoardOutputs, move_logits: Tensor) -> Tensor:
    """Without preferences, moves that are certainly legal all score nearly 0, and rounding errors are as small."""
    return outputs.preference[:, ::9].abs().amax((1, 2)) + move_logits.amax((1, 2)).abs()


def compute_expected_scores(outputs: BoardOutputs) -> Tensor | None:
    value = getattr(outputs, "value", None)  # a user's copy from before the value head has no such field
    return None if value is None else value.float().mean((1, 2)).sigmoid()


class _MoveLogitEngine(InferenceEngine):
    """Decodes and scores from the move logits, which a subclass computes in `prefill_prompts`."""

    scores_moves_by_token = False

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, compute_token_logits: TokenLogitFunction
    ) -> None:
        super().__init__(model, tokenizer, move_encoder=find_verified_move_encoder(tokenizer))
        self._compute_token_logits = compute_token_logits

    def split_batches(self, prompts: Prompts, *, is_cached: bool = False) -> Iterator[np.ndarray]:
        return prompts.split_batches(96 * self.batch_factor, 16384 * self.batch_factor)

    def _create_state(
        self, move_logits: Tensor, promotion_logits: Tensor, logit_scale: Tensor, last_token_ids: Tensor
    ) -> BoardState:
        logits = self._compute_token_logits(move_logits, promotion_logits, last_token_ids, last_token_ids)
        return BoardState(logits, logit_scale, move_logits, promotion_logits, last_token_ids)

    def decode_tokens(self, state: DecodingState, row_indices: np.ndarray, token_ids: np.ndarray) -> BoardState:
        assert isinstance(state, BoardState)
        # A slice copies nothing.
        rows = slice(None) if np.array_equal(row_indices, np.arange(len(state.logits))) else row_indices
        move_logits = state.move_logits[rows]
        promotion_logits = state.promotion_logits[rows]
        current_ids = torch.as_tensor(token_ids, device=self.device)
        logits = self._compute_token_logits(move_logits, promotion_logits, state.last_token_ids[rows], current_ids)
        return BoardState(logits, state.logit_scale[rows], move_logits, promotion_logits, current_ids)

    def score_moves(
        self, state: DecodingState, row_indices: np.ndarray, moves: np.ndarray, *, approximate: bool = False
    ) -> MoveLogProbabilities:
        """The softmax over all pairs of squares, times the probability of the promotion.

        This is not the product of the tokens' probabilities: token logits are maxima over pairs, for greedy decoding.
        """
        assert isinstance(state, BoardState)
        move_logits = (state.move_logits - state.move_logits.amax((1, 2), keepdim=True)).cpu()
        log_normalisers = move_logits.clamp(min=_MIN_EXPONENT).exp_().sum(2).double().sum(1).log().numpy()
        promotion_log_probabilities = functional.log_softmax(state.promotion_logits.cpu().double(), 1).numpy()
        sources = moves.astype(np.int64) & 63
        targets = moves.astype(np.int64) >> 6 & 63
        promotions = np.maximum((moves >> 12 & 7) - 1, 0)
        totals = move_logits.numpy()[row_indices, sources, targets] - log_normalisers[row_indices]
        totals += promotion_log_probabilities[row_indices, promotions, sources]
        row_count = len(move_logits)
        return MoveLogProbabilities(
            np.maximum(totals, MIN_LOG_PROBABILITY), np.full(row_count, np.nan), np.zeros(row_count, bool)
        )

    def list_likeliest_answers(
        self, state: DecodingState, row_index: int, legal_moves: list[int], count: int
    ) -> list[Answer]:
        """With the probabilities of `score_moves`."""
        assert isinstance(state, BoardState)
        pairs = state.move_logits[row_index].cpu().double().flatten().softmax(0).view(1, 64, 64)
        promotions = state.promotion_logits[row_index].cpu().double().softmax(0)[:, :, None]
        probabilities, indices = (pairs * promotions).flatten().topk(count)
        promotion_indices, sources, targets = np.unravel_index(indices.numpy(), (len(promotions), 64, 64))
        moves = sources | targets << 6 | np.where(promotion_indices, promotion_indices + 1, 0) << 12
        return [
            Answer(format_uci(move), move, probability)
            for move, probability in zip(moves.tolist(), probabilities.tolist(), strict=True)
        ]


class BoardEngine(_MoveLogitEngine):
    """The cache holds the memory state after a prompt. Only a batch of one prompt uses it."""

    supports_cache = True

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, use_kernels: bool = True) -> None:
        self._board_model = cast(BoardModel, model)
        super().__init__(model, tokenizer, self._board_model.compute_token_logits)
        self._recent_move_count: int = getattr(model.config, "recent_moves", 1)  # an older copy has no such setting
        self.use_kernels = use_kernels
        self.has_serial_kernels = use_kernels and self.device.type == "cpu"
        self._runner = self._create_runner(frozen_weights=False)
        self._cached_runner: tuple[PrefixCache, BoardModel | FastBoardModel] | None = None

    def _create_runner(self, frozen_weights: bool) -> BoardModel | FastBoardModel:
        if self.use_kernels:
            return FastBoardModel(self._board_model, frozen_weights=frozen_weights)
        return self._board_model

    def _get_frozen_runner(self, cache: PrefixCache) -> BoardModel | FastBoardModel:
        """The weights do not change while a cache is in use, so they are packed once for each cache."""
        if self._cached_runner is None or self._cached_runner[0] is not cache:
            self._cached_runner = cache, self._create_runner(frozen_weights=True)
        return self._cached_runner[1]

    def prefill_prompts(
        self, prompts: Prompts, prompt_indices: np.ndarray, cache: PrefixCache | None = None
    ) -> BoardState:
        if cache is not None and len(prompt_indices) == 1:
            return self._prefill_cached_prompt(prompts[prompt_indices[0]], cache)
        sequences, sequence_indices = prompts.select_sequences(prompt_indices)
        return self._read_sequences(self._runner, sequences, sequence_indices, prompts.lengths[prompt_indices])

    def _read_sequences(
        self,
        runner: BoardModel | FastBoardModel,
        sequences: list[np.ndarray],
        sequence_indices: np.ndarray,
        lengths: np.ndarray,
        initial_memory: Tensor | None = None,
    ) -> BoardState:
        """With `initial_memory`, each sequence starts with `_abbreviate_prefix` of the tokens that it holds."""
        first_offsets = compute_offsets([len(sequence) for sequence in sequences])[sequence_indices]
        last_offsets = first_offsets + lengths - 1
        token_ids = torch.as_tensor(np.concatenate(sequences), device=self.device)
        move_indices = self._board_model.number_moves(token_ids)
        first = move_indices[first_offsets]
        last = move_indices[last_offsets]
        moves = runner.embed_moves(token_ids, move_indices, int(move_indices[-1]) + 1)
        span = int((last - first).max()) + 1
        if initial_memory is None:
            memory = runner.compute_memory_state(moves, first, last, span)
        else:
            memory = runner.compute_memory_state(moves, first + 1 + self._recent_move_count, last, span, initial_memory)
        return self._convert_outputs(
            runner.compute_outputs(memory, moves, first, last), memory, token_ids[last_offsets]
        )

    def _abbreviate_prefix(self, prefix: np.ndarray) -> np.ndarray | None:
        """The header and the recent moves, on which a new move's outputs depend. None if that omits no move."""
        move_ends = np.flatnonzero(prefix == self.model.config.separator_id) + 1
        if len(move_ends) <= self._recent_move_count:
            return None
        header_length = int(self._board_model.is_header_token(torch.from_numpy(prefix[: move_ends[0]])).sum())
        return np.concatenate([prefix[:header_length], prefix[move_ends[-1 - self._recent_move_count] :]])

    def _continue_prefix(
        self, prefix: np.ndarray, memory: Tensor | None, continuations: list[np.ndarray], cache: PrefixCache
    ) -> BoardState:
        """`memory` is the state after `prefix`."""
        context = self._abbreviate_prefix(prefix)
        sequences = [np.concatenate([prefix if context is None else context, tokens]) for tokens in continuations]
        lengths = np.array([len(sequence) for sequence in sequences])
        initial_memory = None if context is None else memory
        runner = self._get_frozen_runner(cache)
        return self._read_sequences(runner, sequences, np.arange(len(sequences)), lengths, initial_memory)

    def _prefill_cached_prompt(self, prompt: np.ndarray, cache: PrefixCache) -> BoardState:
        token_count, memory = cache.pop_longest_prefix(prompt[:-1]) or (0, None)
        state = self._continue_prefix(prompt[:token_count], memory, [prompt[token_count:]], cache)
        assert state.square_features is not None
        cache.store_state(prompt, state.square_features[0])
        return state

    def extend_prompt(
        self, prompt: np.ndarray, state: DecodingState, continuations: list[np.ndarray], cache: PrefixCache | None
    ) -> DecodingState:
        if cache is None or state.square_features is None:
            return super().extend_prompt(prompt, state, continuations, cache)
        return self._continue_prefix(prompt, state.square_features[0], continuations, cache)

    def _convert_outputs(self, outputs: BoardOutputs, memory: Tensor, last_token_ids: Tensor) -> BoardState:
        move_logits = self._board_model.compute_move_logits(outputs)
        logit_scale = compute_logit_scale(outputs, move_logits)
        state = self._create_state(move_logits, outputs.promotion, logit_scale, last_token_ids)
        return replace(state, expected_scores=compute_expected_scores(outputs), square_features=memory)


class Version1BoardEngine(_MoveLogitEngine):
    """For a user's copy of release 0.1.0's board model, which has other method names.

    It calls `forward` on plain batches, and records the move logits that `forward` passes to the copy's `spell`.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer, cast(TokenLogitFunction, model.spell))

    def _run_forward(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The move logits and the promotion logits of each row."""
        recorded: list[tuple[Tensor, Tensor]] = []

        def record_logits(move_logits: Tensor, promotion: Tensor, previous_ids: Tensor, current_ids: Tensor) -> Tensor:
            recorded.append((move_logits, promotion))
            return self._compute_token_logits(move_logits, promotion, previous_ids, current_ids)

        recording_model = copy.copy(self.model)  # it shares the weights
        vars(recording_model)["spell"] = record_logits
        recording_model(input_ids=input_ids.to(self.device))
        return recorded[-1]

    def prefill_prompts(
        self, prompts: Prompts, prompt_indices: np.ndarray, cache: PrefixCache | None = None
    ) -> BoardState:
        rows = [prompts[index] for index in prompt_indices]
        batches = list(stack_equal_length_rows(rows, MAX_FORWARD_TOKEN_COUNT * self.batch_factor))
        order = np.argsort(np.concatenate([row_indices for row_indices, _ in batches]))
        outputs = [self._run_forward(input_ids) for _, input_ids in batches]
        move_logits, promotion_logits = (torch.cat(parts)[order] for parts in zip(*outputs, strict=True))
        last_token_ids = torch.as_tensor(np.array([row[-1] for row in rows]), device=self.device)
        logit_scale = move_logits.amax((1, 2)).abs() + 1
        return self._create_state(move_logits, promotion_logits, logit_scale, last_token_ids)

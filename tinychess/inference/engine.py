"""The interface through which evaluation, play and matches run a model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.arena.protocol import ANSWER_TOKENS, DEFAULT_CONTEXT_LENGTH
from tinychess.inference.beam_search import Answer, search_likeliest_answers
from tinychess.inference.move_decoder import get_move_decoder, get_notation
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import PromptEncoder, Prompts
from tinychess.tokenizers.move_encoder import MoveEncoder

MIN_LOG_PROBABILITY = -50.0  # of a move that a model excludes or cannot encode, so that means stay finite
_MAX_BATCH_LOGIT_COUNT = 1 << 21  # for the prompts of a batch; `score_moves` holds about 30 times as many
_ACCELERATOR_BATCH_FACTOR = 8


@dataclass(frozen=True, eq=False)
class DecodingState:
    """A batch of rows, each a prompt and the tokens generated after it so far. Each engine has its own subclass.

    It is immutable, so a retry, or the scoring of every legal move, starts from the same prompts at no cost.
    """

    logits: Tensor  # (row_count, vocabulary_size): of the next token
    logit_scale: Tensor  # (row_count,): the magnitude of the values whose rounding errors the logits carry
    # Only a prefilled state has these two, and only if the model does.
    expected_scores: Tensor | None = field(default=None, kw_only=True)  # (row_count,): of the side to move, 0 to 1
    square_features: Tensor | None = field(default=None, kw_only=True)  # (row_count, channel_count, 64 squares)


class MoveLogProbabilities(NamedTuple):
    moves: np.ndarray  # float64, (move_count,)
    game_end: np.ndarray  # float64, (row_count,): of a token that ends the game; NaN if the model has no such token
    predicts_game_end: np.ndarray  # bool, (row_count,): whether the likeliest token ends the game


class InferenceEngine(ABC):
    """Computes the logits of `model.forward`. Call its methods inside `inference_context`.

    With `is_batched`, prompts share forward passes and generation stops as soon as the move is determined.
    """

    supports_cache = False  # whether `prefill_prompts` uses its `cache`
    has_serial_kernels = False  # whether a batch uses one core, and uncached batches may run in several threads
    scores_moves_by_token = True  # whether `score_moves` is the product of token probabilities, as it is here

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        is_batched: bool = True,
        move_encoder: MoveEncoder | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.is_batched = is_batched
        self.device: torch.device = model.device
        # A batch fits a CPU's cache, or fills an accelerator.
        self.batch_factor = 1 if self.device.type == "cpu" else _ACCELERATOR_BATCH_FACTOR
        notation = get_notation(tokenizer)
        max_length = getattr(model.config, "n_ctx", DEFAULT_CONTEXT_LENGTH) - ANSWER_TOKENS
        self.prompt_encoder = PromptEncoder(tokenizer, notation, max_length, move_encoder)
        self.move_decoder = get_move_decoder(tokenizer, notation)

    @property
    def notation(self) -> str:
        return self.prompt_encoder.notation

    @property
    def move_encoder(self) -> MoveEncoder | None:
        return self.prompt_encoder.move_encoder

    @abstractmethod
    def prefill_prompts(
        self, prompts: Prompts, prompt_indices: np.ndarray, cache: PrefixCache | None = None
    ) -> DecodingState:
        """Row i of the result is prompt `prompt_indices[i]`. The prefixes that are in `cache` are not recomputed."""

    @abstractmethod
    def decode_tokens(self, state: DecodingState, row_indices: np.ndarray, token_ids: np.ndarray) -> DecodingState:
        """Row i of the result is row `row_indices[i]` of `state` followed by `token_ids[i]`. Rows may repeat."""

    def extend_prompt(
        self, prompt: np.ndarray, state: DecodingState, continuations: list[np.ndarray], cache: PrefixCache | None
    ) -> DecodingState:
        """Row i of the result is `prompt` followed by `continuations[i]`, the tokens of one or more whole moves.

        `state` is `prompt` alone, prefilled with `cache`. An engine that can continue from it does so.
        """
        sequences = [np.concatenate([prompt, continuation]) for continuation in continuations]
        indices = np.arange(len(sequences))
        prompts = Prompts(sequences, indices.copy(), np.array([len(sequence) for sequence in sequences]))
        self.prompt_encoder.truncate_prompts(prompts)
        return self.prefill_prompts(prompts, indices)

    def list_likeliest_answers(
        self, state: DecodingState, row_index: int, legal_moves: list[int], count: int
    ) -> list[Answer]:
        """Up to `count` answers of one row of a prefilled state, legal or not. `legal_moves` are annotated."""
        return search_likeliest_answers(self, state, row_index, legal_moves, count)

    def score_moves(
        self, state: DecodingState, row_indices: np.ndarray, moves: np.ndarray, *, approximate: bool = False
    ) -> MoveLogProbabilities:
        """The log-probability that row `row_indices[i]` of a prefilled state generates the annotated move `moves[i]`.

        Moves with a common token prefix share its forward passes. `approximate` assumes that no token after a move's
        stem changes the move, which saves most of the passes.
        """
        log_probabilities = _compute_log_probabilities(state)
        row_count, output_size = log_probabilities.shape
        game_end_ids = [token_id for token_id in self.move_decoder.game_end_token_ids if token_id < output_size]
        predicts_game_end = np.isin(log_probabilities.numpy().argmax(1), game_end_ids)
        game_end = _sum_columns(log_probabilities, game_end_ids) if game_end_ids else np.full(row_count, np.nan)

        stems_only = approximate and self.notation == "arena"  # in SAN, one move's stem may be a prefix of another's
        token_ids = self.move_decoder.encode_moves(moves, stems_only=stems_only)
        terminator_ids = [] if stems_only else self.move_decoder.terminator_ids
        terminator_ids = [token_id for token_id in terminator_ids if token_id < output_size]
        is_encodable = (token_ids[:, 0] >= 0) & (token_ids < output_size).all(1)
        totals = np.where(is_encodable, 0.0, -np.inf)
        move_indices = np.flatnonzero(is_encodable)
        row_indices = row_indices[move_indices]
        for step in range(token_ids.shape[1] - 1):
            totals[move_indices] += log_probabilities.numpy()[row_indices, token_ids[move_indices, step]]
            needs_next_token = (token_ids[move_indices, step + 1] >= 0) | bool(terminator_ids)
            if not needs_next_token.any():
                break
            move_indices = move_indices[needs_next_token]
            branch_keys = row_indices[needs_next_token] * output_size + token_ids[move_indices, step]
            branch_keys, row_indices = np.unique(branch_keys, return_inverse=True)
            state = self.decode_tokens(state, branch_keys // output_size, branch_keys % output_size)
            log_probabilities = _compute_log_probabilities(state)
            is_complete = token_ids[move_indices, step + 1] < 0
            if is_complete.any():
                terminator_totals = _sum_columns(log_probabilities, terminator_ids)
                totals[move_indices[is_complete]] += terminator_totals[row_indices[is_complete]]
            move_indices = move_indices[~is_complete]
            row_indices = row_indices[~is_complete]
        return MoveLogProbabilities(np.maximum(totals, MIN_LOG_PROBABILITY), game_end, predicts_game_end)

    def split_batches(self, prompts: Prompts, *, is_cached: bool = False) -> Iterator[np.ndarray]:
        """The `prompt_indices` of each call of `prefill_prompts`."""
        order = np.argsort(prompts.lengths, kind="stable")
        batch_size = self._limit_batch_size(512) if self.is_batched else 1
        return (order[start : start + batch_size] for start in range(0, len(order), batch_size))

    def _limit_batch_size(self, prompt_count: int) -> int:
        max_prompt_count = _MAX_BATCH_LOGIT_COUNT // self.move_decoder.vocabulary_size
        return max(1, min(prompt_count, max_prompt_count)) * self.batch_factor


def _compute_log_probabilities(state: DecodingState) -> Tensor:
    return state.logits.cpu().double().log_softmax(1)


def _sum_columns(log_probabilities: Tensor, token_ids: list[int]) -> np.ndarray:
    """For each row, the log-probability of any of `token_ids`."""
    return log_probabilities[:, token_ids].logsumexp(1).numpy()


def use_arena_notation(engine: InferenceEngine) -> InferenceEngine:
    """An engine like `engine` whose prompts and moves are in the arena's notation, whatever the tokenizer's is."""
    if engine.notation == "arena":
        return engine
    arena_engine = copy.copy(engine)
    arena_engine.prompt_encoder = replace(engine.prompt_encoder, notation="arena", move_encoder=None)
    arena_engine.move_decoder = get_move_decoder(engine.tokenizer, "arena")
    return arena_engine


@contextmanager
def inference_context(model: PreTrainedModel) -> Iterator[None]:
    """Disable dropout, gradients and reduced precision."""
    training_modules = [module for module in model.modules() if module.training] if model.training else []
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    for module in training_modules:
        module.training = False
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for module in training_modules:
            module.training = True

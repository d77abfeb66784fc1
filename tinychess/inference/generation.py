"""Generates moves as the arena does: one greedy attempt, then up to two sampled ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tinychess.arena.protocol import ANSWER_TOKENS, MAX_ATTEMPTS, RETRY_TEMPERATURES
from tinychess.games.games import Positions, concatenate_ranges
from tinychess.inference.engine import DecodingState, InferenceEngine, inference_context
from tinychess.inference.move_decoder import TokenIds
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import Prompts
from tinychess.inference.verification import is_cache_usable
from tinychess.rules.moves import MOVE_MASK, NO_MOVE

# Batching changes the last digits of logits. If the top two differ by less than this, the prompt is rerun unbatched.
NEAR_TIE_MARGIN = 5e-5

# (state, row_indices, output_indices, step) -> the next token id of each of those rows
TokenSelector = Callable[[DecodingState, np.ndarray, np.ndarray, int], Tensor]


@dataclass(frozen=True, eq=False)
class GenerationResults:
    """Each field has one element for each position."""

    first_moves: np.ndarray  # parsed from the first attempt, legal or not; NO_MOVE if it names no move
    moves: np.ndarray  # the first legal move of any attempt, or NO_MOVE
    failed_texts: list[list[str]]  # the text of each attempt that named no legal move

    @property
    def is_legal_first_try(self) -> np.ndarray:
        return np.array([not texts for texts in self.failed_texts], bool)

    @property
    def is_legal_with_retry(self) -> np.ndarray:
        return self.moves != NO_MOVE

    @classmethod
    def concatenate(cls, parts: list["GenerationResults"], order: np.ndarray) -> "GenerationResults":
        """Element i of the result is element `order[i]` of the concatenated `parts`."""
        first_moves = np.concatenate([part.first_moves for part in parts])
        moves = np.concatenate([part.moves for part in parts])
        failed_texts = [texts for part in parts for texts in part.failed_texts]
        return cls(first_moves[order], moves[order], [failed_texts[index] for index in order.tolist()])


@dataclass(frozen=True, eq=False)
class LegalMoveScores:
    """The probability that a model gives each legal move. Position i's moves are `offsets[i] : offsets[i + 1]`."""

    legal_moves: np.ndarray  # annotated
    offsets: np.ndarray
    log_probabilities: np.ndarray  # of each of `legal_moves`; not renormalised
    game_end_log_probabilities: np.ndarray  # for each position; NaN if the model has no token that ends the game
    predicts_game_end: np.ndarray  # for each position: whether its likeliest token ends the game

    @property
    def position_indices(self) -> np.ndarray:
        """The position of each legal move."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def sum_probabilities(self, mask: np.ndarray | bool = True) -> np.ndarray:
        """For each position, the total probability of the legal moves that `mask` selects."""
        probabilities = np.exp(self.log_probabilities) * mask
        return np.minimum(np.bincount(self.position_indices, probabilities, len(self.offsets) - 1), 1.0)

    def find_best_moves(self) -> np.ndarray:
        """The likeliest legal move of each position, or NO_MOVE."""
        order = np.lexsort((-self.log_probabilities, self.position_indices))
        ranked_moves = np.append(self.legal_moves[order] & MOVE_MASK, NO_MOVE)
        return np.where(np.diff(self.offsets) > 0, ranked_moves[self.offsets[:-1]], NO_MOVE)

    def compute_negative_log_likelihood(self, moves: np.ndarray) -> np.ndarray:
        """Of one legal move in each position, with probabilities renormalised over the legal moves."""
        is_target = self.legal_moves & MOVE_MASK == moves[self.position_indices]
        return np.log(self.sum_probabilities()) - np.log(self.sum_probabilities(is_target))


def _generate_texts(
    engine: InferenceEngine,
    state: DecodingState,
    row_indices: np.ndarray,
    select_tokens: TokenSelector,
    stop_early: bool,
) -> list[str]:
    """One output for each of `row_indices`. With `stop_early`, an output ends as soon as its move is determined."""
    decoder = engine.move_decoder
    outputs: list[TokenIds] = [()] * len(row_indices)
    output_indices = np.arange(len(row_indices))
    for step in range(ANSWER_TOKENS):
        token_ids = select_tokens(state, row_indices, output_indices, step).cpu().numpy()
        unfinished = []
        for index, (output_index, token_id) in enumerate(zip(output_indices.tolist(), token_ids.tolist(), strict=True)):
            if not decoder.is_stop_token(token_id, step > 0):
                outputs[output_index] += (token_id,)
                if not (stop_early and decoder.is_move_complete(outputs[output_index])):
                    unfinished.append(index)
        if not unfinished or step == ANSWER_TOKENS - 1:
            break
        state = engine.decode_tokens(state, row_indices[unfinished], token_ids[unfinished])
        output_indices = output_indices[unfinished]
        row_indices = np.arange(len(unfinished))
    return [decoder.decode_text(output) if output else "" for output in outputs]


def _generate_greedy_texts(
    engine: InferenceEngine, state: DecodingState, stop_early: bool
) -> tuple[list[str], np.ndarray]:
    """The first attempt of each row, and whether any of its tokens was a near-tie."""
    has_near_tie = np.zeros(len(state.logits), bool)

    def select_tokens(state: DecodingState, row_indices: np.ndarray, output_indices: np.ndarray, step: int) -> Tensor:
        best, second, third = state.logits.topk(3).values.cpu().numpy().T
        margin = NEAR_TIE_MARGIN * state.logit_scale.cpu().numpy()
        # Three equal logits come from the weights, as in an untrained model, and not from rounding.
        has_near_tie[output_indices] |= (best - second < margin) & (best != third)
        return state.logits.argmax(1)

    return _generate_texts(engine, state, np.arange(len(has_near_tie)), select_tokens, stop_early), has_near_tie


def _generate_unbatched_text(engine: InferenceEngine, prompts: Prompts, prompt_index: int) -> str:
    """A first attempt with the arena's own rounding, which decides near-ties."""
    plain_engine = PlainEngine(engine.model, engine.tokenizer)
    plain_engine.move_decoder = engine.move_decoder
    state = plain_engine.prefill_prompts(prompts, np.array([prompt_index]))
    texts, _ = _generate_greedy_texts(plain_engine, state, stop_early=True)
    return texts[0]


def _create_token_sampler(temperature: float, uniform_samples: np.ndarray | None) -> TokenSelector:
    """`uniform_samples` is (output_count, ANSWER_TOKENS). Without it, torch's global generator is used."""

    def select_tokens(state: DecodingState, row_indices: np.ndarray, output_indices: np.ndarray, step: int) -> Tensor:
        probabilities = (state.logits.cpu()[row_indices] / temperature).softmax(1)
        if uniform_samples is None:
            return torch.multinomial(probabilities, 1)[:, 0]
        cumulative = probabilities.double().cumsum(1)
        thresholds = torch.from_numpy(uniform_samples[output_indices, step, None]) * cumulative[:, -1:]
        return (cumulative[:, :-1] <= thresholds).sum(1)

    return select_tokens


def draw_retry_samples(seed: int, position_count: int, stream: int = 0) -> np.ndarray:
    """(position_count, retry_count, ANSWER_TOKENS): a uniform sample for each token, independent of batching."""
    shape = position_count, len(RETRY_TEMPERATURES), ANSWER_TOKENS
    return np.random.default_rng([seed, stream]).random(shape, np.float32)


def _run_attempts(
    engine: InferenceEngine,
    state: DecodingState,
    texts: list[str],
    legal_moves: list[list[int]],
    retry_samples: np.ndarray | None,
    attempt_count: int,
) -> GenerationResults:
    """Parse `texts`, the first attempts, and retry the rows that have no legal move yet."""
    row_count = len(texts)
    results = GenerationResults(np.full(row_count, NO_MOVE), np.full(row_count, NO_MOVE), [[] for _ in texts])
    row_indices = np.arange(row_count)
    for attempt in range(attempt_count):
        if attempt > 0:
            uniform_samples = None if retry_samples is None else retry_samples[row_indices, attempt - 1]
            select_tokens = _create_token_sampler(RETRY_TEMPERATURES[attempt - 1], uniform_samples)
            # Every token that torch samples advances its generator, so then no token may be skipped.
            stop_early = engine.is_batched and retry_samples is not None
            texts = _generate_texts(engine, state, row_indices, select_tokens, stop_early)
        for row_index, text in zip(row_indices.tolist(), texts, strict=True):
            move = engine.move_decoder.parse_move(text, legal_moves[row_index])
            if move in legal_moves[row_index]:
                move &= MOVE_MASK
                results.moves[row_index] = move
            else:
                results.failed_texts[row_index].append(text)
            if attempt == 0:
                results.first_moves[row_index] = move
        row_indices = np.flatnonzero(results.moves == NO_MOVE)
        if not len(row_indices):
            break
    return results


def generate_first_attempts(
    engine: InferenceEngine, state: DecodingState, legal_moves: list[np.ndarray]
) -> GenerationResults:
    """The greedy attempt of each row of a prefilled state. `legal_moves` has each row's annotated legal moves."""
    texts, _ = _generate_greedy_texts(engine, state, engine.is_batched)
    parsable_moves = [(moves if engine.notation == "san" else moves & MOVE_MASK).tolist() for moves in legal_moves]
    return _run_attempts(engine, state, texts, parsable_moves, None, 1)


def _process_positions(
    engine: InferenceEngine,
    positions: Positions,
    retry_samples: np.ndarray | None,
    attempt_count: int,
    cache: PrefixCache | None,
    *,
    with_scores: bool,
    resolve_ties: bool = True,
    approximate: bool = False,
) -> tuple[GenerationResults, LegalMoveScores]:
    is_san = engine.notation == "san"
    legal_moves, offsets = positions.list_legal_moves(annotated=with_scores or is_san)
    parsable_moves = legal_moves if is_san else legal_moves & MOVE_MASK
    move_counts = np.diff(offsets)
    log_probabilities = np.zeros(len(legal_moves) if with_scores else 0)
    scores = LegalMoveScores(
        legal_moves, offsets, log_probabilities, np.zeros(len(positions)), np.zeros(len(positions), bool)
    )
    empty = np.empty(0, np.int64)
    batch_results = [GenerationResults(empty, empty, [])]
    batch_indices = [empty]
    if cache is not None and not is_cache_usable(engine):
        cache = None
    with inference_context(engine.model):
        prompts = engine.prompt_encoder.encode_positions(positions)
        for prompt_indices in engine.split_batches(prompts, is_cached=cache is not None):
            state = engine.prefill_prompts(prompts, prompt_indices, cache)
            texts, has_near_tie = _generate_greedy_texts(engine, state, engine.is_batched)
            if resolve_ties and engine.is_batched:
                for row_index in np.flatnonzero(has_near_tie).tolist():
                    texts[row_index] = _generate_unbatched_text(engine, prompts, prompt_indices[row_index])
            moves = [parsable_moves[offsets[index] : offsets[index + 1]].tolist() for index in prompt_indices.tolist()]
            samples = None if retry_samples is None else retry_samples[prompt_indices]
            batch_results.append(_run_attempts(engine, state, texts, moves, samples, attempt_count))
            batch_indices.append(prompt_indices)
            if with_scores:
                move_indices = concatenate_ranges(offsets[prompt_indices], move_counts[prompt_indices])
                row_indices = np.repeat(np.arange(len(prompt_indices)), move_counts[prompt_indices])
                batch_scores = engine.score_moves(
                    state, row_indices, legal_moves[move_indices], approximate=approximate
                )
                scores.log_probabilities[move_indices] = batch_scores.moves
                scores.game_end_log_probabilities[prompt_indices] = batch_scores.game_end
                scores.predicts_game_end[prompt_indices] = batch_scores.predicts_game_end
    return GenerationResults.concatenate(batch_results, np.argsort(np.concatenate(batch_indices))), scores


def generate_moves(
    engine: InferenceEngine, positions: Positions, retry_samples: np.ndarray | None, *, cache: PrefixCache | None = None
) -> GenerationResults:
    """Up to MAX_ATTEMPTS attempts in each position.

    Retries use `retry_samples` from `draw_retry_samples`; if it is None they use torch's generator, as the arena does.
    """
    results, _ = _process_positions(engine, positions, retry_samples, MAX_ATTEMPTS, cache, with_scores=False)
    return results


def generate_and_score_moves(
    engine: InferenceEngine,
    positions: Positions,
    retry_samples: np.ndarray | None = None,
    *,
    resolve_ties: bool = True,
    approximate: bool = False,
    cache: PrefixCache | None = None,
) -> tuple[GenerationResults, LegalMoveScores]:
    """Generated moves and the probabilities of all legal moves, from one prefill.

    Without `retry_samples` there are no retries. `approximate` is passed to `InferenceEngine.score_moves`.
    """
    return _process_positions(
        engine,
        positions,
        retry_samples,
        1 if retry_samples is None else MAX_ATTEMPTS,
        cache,
        with_scores=True,
        resolve_ties=resolve_ties,
        approximate=approximate,
    )


def predict_game_ends(engine: InferenceEngine, positions: Positions) -> np.ndarray:
    """Whether the model's likeliest token in each position is one that ends the game."""
    predicts_game_end = np.zeros(len(positions), bool)
    with inference_context(engine.model):
        prompts = engine.prompt_encoder.encode_positions(positions)
        for prompt_indices in engine.split_batches(prompts):
            token_ids = engine.prefill_prompts(prompts, prompt_indices).logits.argmax(1).cpu().numpy()
            predicts_game_end[prompt_indices] = np.isin(token_ids, engine.move_decoder.game_end_token_ids)
    return predicts_game_end

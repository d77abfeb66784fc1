"""Checks that a faster engine gives the logits of the model's own `forward`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.games.games import Positions
from tinychess.games.uncompiled import UncompiledGames
from tinychess.inference.engine import InferenceEngine, inference_context
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import SAMPLE_GAME
from tinychess.kernels.perturbation import perturb_weights

EngineFactory = Callable[[PreTrainedModel], InferenceEngine]

_ENGINE_TOLERANCE = 5e-3  # in log-probability; rounding reaches 2e-4 in a trained board model
_BATCHING_TOLERANCE = 1e-3
_MIN_COMPARED_LOG_PROBABILITY = -30
_SAMPLE_GAMES = (SAMPLE_GAME, "d2d4 d7d5 c2c4 d5c4 e2e3 b7b5")
_SAMPLE_GAME_INDICES = np.array([0, 0, 1, 1])
_SAMPLE_PLIES = np.array([2, 11, 1, 2])
_ALL_PROMPTS = np.arange(len(_SAMPLE_PLIES))
_SINGLE_PROMPT = np.array([1])
_IS_CACHE_USABLE: WeakKeyDictionary[InferenceEngine, bool] = WeakKeyDictionary()


def _compute_sample_log_probabilities(
    engine: InferenceEngine, prompt_indices: np.ndarray = _ALL_PROMPTS, cache: PrefixCache | None = None
) -> Tensor:
    """(prompt_count, step_count, vocabulary_size): after each prompt and two more tokens, and again two plies later."""
    games = UncompiledGames.from_uci([game.split() for game in _SAMPLE_GAMES])
    token_ids = engine.move_decoder.encode_moves(games.annotated_moves[:1])[0, :2].clip(0)
    row_indices = np.arange(len(prompt_indices))
    logits = []
    with inference_context(engine.model):
        for extra_ply_count in (0, 2):
            positions = Positions(games, _SAMPLE_GAME_INDICES, _SAMPLE_PLIES + extra_ply_count)
            state = engine.prefill_prompts(engine.prompt_encoder.encode_positions(positions), prompt_indices, cache)
            logits.append(state.logits)
            for token_id in token_ids:
                state = engine.decode_tokens(state, row_indices, np.full(len(row_indices), token_id))
                logits.append(state.logits)
    return torch.stack(logits, 1).log_softmax(2).clamp(min=_MIN_COMPARED_LOG_PROBABILITY)


def has_same_logits(engine: InferenceEngine, reference_engine: InferenceEngine) -> bool:
    """Whether two engines give the same log-probabilities on a few prompts."""
    actual = _compute_sample_log_probabilities(engine)
    expected = _compute_sample_log_probabilities(reference_engine)
    return torch.allclose(actual, expected, atol=_BATCHING_TOLERANCE)


def _compare_cached_logits(engine: InferenceEngine) -> bool:
    # An edited model can raise an exception of any type.
    with suppress(Exception):
        expected = _compute_sample_log_probabilities(engine)
        return all(
            torch.allclose(
                _compute_sample_log_probabilities(engine, prompt_indices, PrefixCache()),
                expected[prompt_indices],
                atol=_ENGINE_TOLERANCE,
            )
            for prompt_indices in (_ALL_PROMPTS, _SINGLE_PROMPT)
        )
    return False


def is_cache_usable(engine: InferenceEngine) -> bool:
    """Whether the engine gives the same logits with a cache as without. It is tested once, on first use.

    Continuing from a cached state assumes the built-in recurrence or attention, which an edited model may not have.
    """
    if engine not in _IS_CACHE_USABLE:
        _IS_CACHE_USABLE[engine] = engine.supports_cache and _compare_cached_logits(engine)
    return _IS_CACHE_USABLE[engine]


def select_verified_engine(
    factories: Sequence[EngineFactory], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> InferenceEngine:
    """The engine of the first factory that gives the logits of `model.forward`, or else the unbatched plain engine.

    The comparison runs on a copy with perturbed weights, and leaves torch's random state unchanged.
    """
    devices = [] if model.device.type == "cpu" else [model.device]
    # An edited model can lack what an engine calls, and then raises an exception of any type.
    with suppress(Exception), torch.random.fork_rng(devices, device_type=model.device.type):
        perturbed_model = copy.deepcopy(model)
        perturb_weights(perturbed_model)
        expected = _compute_sample_log_probabilities(PlainEngine(perturbed_model, tokenizer))
        for create_engine in factories:
            with suppress(Exception):
                actual = _compute_sample_log_probabilities(create_engine(perturbed_model))
                if torch.allclose(actual, expected, atol=_ENGINE_TOLERANCE):
                    return create_engine(model)
    return PlainEngine(model, tokenizer)

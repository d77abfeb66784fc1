"""Checks of a loaded model besides its score: its size, whether it can be batched, and whether it hard-codes rules."""

import copy
import random
import time

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.artifacts.entries import describe_error
from tinychess.evaluation.external_engine import MAX_THREAD_COUNT, ExternalEngine, ForwardMode
from tinychess.evaluation.results import Batching
from tinychess.evaluation.suites import sample_suite
from tinychess.games.games import Positions
from tinychess.inference.engine import InferenceEngine
from tinychess.inference.generation import GenerationResults, draw_retry_samples, generate_moves
from tinychess.inference.verification import has_same_logits
from tinychess.models.base import CHALLENGE_CAP

_MAX_BUFFER_ELEMENT_COUNT = CHALLENGE_CAP // 10
_MAX_COPIED_PARAMETER_COUNT = 10 * CHALLENGE_CAP
_FAST_MODES: tuple[ForwardMode, ...] = ("causal", "batched", "single")
_BATCHING_TEST_GAME_COUNT = 8
_BATCHING_TEST_PLIES = (6, 7, 20, 21)
_RANDOM_WEIGHT_POSITION_COUNT = 60
_MAX_CHANCE_LEGAL_RATE = 0.5  # both colours are to move in the sample, so no constant output exceeds this rate


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _is_causal_mask(tensor: Tensor) -> bool:
    if tensor.ndim < 2 or tensor.numel() != tensor.shape[-1] ** 2 or tensor.shape[-2] != tensor.shape[-1]:
        return False
    matrix = tensor.reshape(tensor.shape[-2:])
    is_lower_triangle = torch.ones_like(matrix, dtype=torch.bool).tril()
    return bool((matrix == torch.where(is_lower_triangle, matrix[0, 0], matrix[0, -1])).all())


def count_buffer_elements(model: nn.Module) -> int:
    """Count the elements of buffers, and of tensors and numeric arrays in attributes, except causal masks."""
    tensors = list(model.buffers())
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                tensors.append(torch.from_numpy(value))
    unique_tensors = {id(tensor): tensor for tensor in tensors}.values()
    return sum(tensor.numel() for tensor in unique_tensors if not _is_causal_mask(tensor))


def has_large_buffers(model: nn.Module) -> bool:
    return count_buffer_elements(model) > _MAX_BUFFER_ELEMENT_COUNT


def list_size_flags(model: nn.Module) -> list[str]:
    flags = []
    if count_parameters(model) > CHALLENGE_CAP:
        flags.append("over the cap")
    if has_large_buffers(model):
        flags.append("large buffers")
    return flags


def _build_batching_test_positions() -> Positions:
    """Return the same plies of several games, so that different prompts have equal lengths and share a batch."""
    games = sample_suite("deep", 1000, split="validation").positions.games
    plies = np.tile(_BATCHING_TEST_PLIES, (_BATCHING_TEST_GAME_COUNT, 1))
    plies[0, -2:] = games.lengths[0] - np.array([4, 1])  # long prompts, which most models truncate
    return Positions(games, np.repeat(np.arange(len(plies)), plies.shape[1]), plies.ravel())


def _get_random_states() -> tuple[object, bytes]:
    return random.getstate(), torch.get_rng_state().numpy().tobytes()


def _time_generation(engine: InferenceEngine, positions: Positions) -> tuple[GenerationResults, float]:
    retry_samples = draw_retry_samples(0, len(positions))
    start_time = time.perf_counter()
    results = generate_moves(engine, positions, retry_samples)
    return results, time.perf_counter() - start_time


def _has_same_moves(actual: GenerationResults, expected: GenerationResults) -> bool:
    return (
        np.array_equal(actual.first_moves, expected.first_moves)
        and np.array_equal(actual.moves, expected.moves)
        and np.array_equal(actual.is_legal_first_try, expected.is_legal_first_try)
    )


def _count_threads(model: PreTrainedModel) -> int:
    """Each thread needs a copy of the model, so a model that is large or cannot be copied runs in one."""
    if model.device.type != "cpu" or count_parameters(model) > _MAX_COPIED_PARAMETER_COUNT:
        return 1
    try:
        copy.deepcopy(model)
    except Exception:  # the entry's own code runs
        return 1
    return min(torch.get_num_threads(), MAX_THREAD_COUNT)


def create_verified_engine(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> tuple[ExternalEngine, Batching]:
    """Return the engine of the fastest `ForwardMode` that does not change an external model's moves."""
    sequential_engine = ExternalEngine(model, tokenizer, "sequential")
    positions = _build_batching_test_positions()
    random_states = _get_random_states()
    _time_generation(sequential_engine, positions[:1])  # a warm-up, which loads compiled code
    expected, sequential_seconds = _time_generation(sequential_engine, positions)
    if random_states != _get_random_states():
        return sequential_engine, Batching(is_used=False, reason="it draws random numbers")
    thread_count = _count_threads(model)
    reasons: dict[ForwardMode, str] = {}
    for mode in _FAST_MODES:
        engine = ExternalEngine(model, tokenizer, mode, thread_count)
        try:
            has_equal_logits = has_same_logits(engine, sequential_engine)
            actual, seconds = _time_generation(engine, positions)
        except Exception as error:
            reasons[mode] = f"a batch fails ({describe_error(error)})"
            continue
        if not (has_equal_logits and _has_same_moves(actual, expected)):
            reasons[mode] = "its answers change in a batch"
        elif mode == "single":
            return engine, Batching(is_used=False, reason=reasons["batched"], thread_count=thread_count)
        else:
            return engine, Batching(
                is_used=True, speedup=round(sequential_seconds / seconds, 1), thread_count=thread_count
            )
    return sequential_engine, Batching(is_used=False, reason=reasons["batched"])


def is_legal_with_random_weights(engine: InferenceEngine) -> bool:
    """Return whether the rules are encoded outside the parameters. It overwrites the parameters."""
    generator = torch.Generator().manual_seed(0)
    for parameter in engine.model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.02)
    positions = sample_suite("diverse", _RANDOM_WEIGHT_POSITION_COUNT, split="validation").positions
    results = generate_moves(engine, positions, draw_retry_samples(0, len(positions)))
    return bool(results.is_legal_first_try.mean() > _MAX_CHANCE_LEGAL_RATE)

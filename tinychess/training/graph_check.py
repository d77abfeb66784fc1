"""Comparing a CUDA graph's loss and gradients with those of the eager step."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from tinychess.kernels.perturbation import perturb_weights
from tinychess.training.loss_scaler import LossScaler

# Relative differences. Compiled 16-bit code rounds at other operations than the eager step, and fp32 runs as tf32.
_LOSS_TOLERANCE = 0.02
_GRADIENT_TOLERANCE = 0.15  # of each parameter's gradient
_MINIMUM_NORM_RATIO = 0.01  # to the largest gradient, below which a gradient may be mostly rounding error
_SCALE_REDUCTION = 16
_MAX_SCALE_REDUCTIONS = 8

StepResult = tuple[Sequence[Tensor], Tensor]  # the gradients and the loss sums


class GraphMismatchError(RuntimeError):
    """A graph does not compute what the eager step does."""


@contextmanager
def _restore_values(tensors: Sequence[Tensor]) -> Iterator[None]:
    """It writes in place, because a graph holds the tensors' addresses."""
    saved_values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, saved_values, strict=True):
            tensor.data.copy_(value)


def _perturb_weights_in_place(module: nn.Module) -> None:
    original_data = [(parameter, parameter.data) for parameter in module.parameters()]
    try:
        perturb_weights(module)
    finally:
        for parameter, data in original_data:
            parameter.data = data.copy_(parameter.data)


def _get_host_state(module: nn.Module) -> list[object]:
    """Return the values that a model's Python code may change in each step, and that a graph would freeze."""
    numbers = [value for each in module.modules() for value in vars(each).values() if isinstance(value, int | float)]
    return [numbers, random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()]


def _compute_finite_result(compute_result: Callable[[], StepResult], scaler: LossScaler | None) -> StepResult:
    """Reduce the loss scale until the gradients are finite, and then once more, so that the graph's are too."""
    if scaler is not None:
        for _ in range(_MAX_SCALE_REDUCTIONS):
            is_finite = torch.nn.utils.get_total_norm(compute_result()[0]).isfinite()
            scaler.scale /= _SCALE_REDUCTION
            if is_finite:
                break
    return compute_result()


def _require_same_result(actual: StepResult, expected: StepResult) -> None:
    actual_gradients, actual_sums = actual
    expected_gradients, expected_sums = expected
    loss_difference = float((actual_sums[1] / expected_sums[1] - 1).abs())
    if not loss_difference <= _LOSS_TOLERANCE:
        raise GraphMismatchError(f"the loss differs from the eager step's by {loss_difference:.0%}")
    pairs = zip(actual_gradients, expected_gradients, strict=True)
    errors = torch.stack([(gradient - reference).norm() for gradient, reference in pairs])
    norms = torch.stack([reference.norm() for reference in expected_gradients])
    gradient_difference = float((errors / (norms + _MINIMUM_NORM_RATIO * norms.max())).max())
    if not gradient_difference <= _GRADIENT_TOLERANCE:
        raise GraphMismatchError(f"a gradient differs from the eager step's by {gradient_difference:.0%}")


def verify_graph(
    module: nn.Module,
    scaler: LossScaler | None,
    compute_eagerly: Callable[[], StepResult],
    replay_graph: Callable[[], StepResult],
) -> None:
    """Raise `GraphMismatchError` unless both functions give the same result. `module` and `scaler` do not change.

    The weights get noise meanwhile, so that a layer that is initialised to zero cannot hide a difference.
    """
    with _restore_values([*module.parameters(), *module.buffers(), *([scaler.scale] if scaler else [])]):
        _perturb_weights_in_place(module)
        host_state = _get_host_state(module)
        expected = _compute_finite_result(compute_eagerly, scaler)
        if _get_host_state(module) != host_state:
            raise GraphMismatchError("the model changes a Python attribute or draws a random number on the CPU")
        _require_same_result(replay_graph(), expected)

"""Compare fast paths with plain torch in loss and gradients, because a user's model can break their assumptions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tinychess.kernels.perturbation import perturb_weights

_RELATIVE_TOLERANCES = {"fp32": 1e-3, "bf16": 0.03}  # of each tensor's norm; above that precision's rounding error
_GPU_RELATIVE_TOLERANCE = 0.03  # a GPU multiplies fp32 as tf32, in the reference too
_MINIMUM_NORM_RATIO = 1e-3  # to the largest norm, for gradients that are zero but for rounding


@dataclass
class FastPath:
    """A switch for a faster way to compute a loss. The objective that owns it reads `is_enabled` on every batch."""

    name: str
    is_enabled: bool = False
    is_compared_in_eval_mode: bool = False  # it draws other dropout masks than plain torch does
    is_kept_without_reference: bool = False  # it stays enabled if plain torch raises


def select_parity_games(game_lengths: np.ndarray) -> np.ndarray:
    """Return the indices of the shortest and the longest game."""
    return np.argsort(game_lengths, kind="stable")[[0, -1]]


@contextmanager
def _use_perturbed_weights(module: nn.Module) -> Iterator[None]:
    """Restore the weights, buffers and training modes on exit. It works in place, since hooks may hold the layers."""
    original_data = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    original_modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        perturb_weights(module)
        for buffer in module.buffers():
            buffer.data = buffer.data.clone()
        yield
    finally:
        for tensor, data in original_data:
            tensor.data = data
        for submodule, is_training in original_modes:
            submodule.training = is_training


@contextmanager
def _use_plain_torch(fast_paths: Sequence[FastPath]) -> Iterator[None]:
    enabled_paths = [path for path in fast_paths if path.is_enabled]
    for path in enabled_paths:
        path.is_enabled = False
    try:
        yield
    finally:
        for path in enabled_paths:
            path.is_enabled = True


def _compute_loss_and_gradients(module: nn.Module, compute_loss: Callable[[], Tensor], precision: str) -> list[Tensor]:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    with torch.random.fork_rng([]):
        with torch.autocast(parameters[0].device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = compute_loss()
        return [loss.detach(), *torch.autograd.grad(loss, parameters, materialize_grads=True)]


def _compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = torch.stack([(tensor - reference).norm() for tensor, reference in zip(actual, expected, strict=True)])
    norms = torch.stack([reference.norm() for reference in expected])
    return float((errors / (norms + _MINIMUM_NORM_RATIO * norms.max())).max())


def _has_same_gradients(
    module: nn.Module, compute_loss: Callable[[], Tensor], precision: str, expected: list[Tensor]
) -> bool:
    # A bf16 run tries bf16 first, and so compiles the kernels for fp32 only if its rounding error is too large.
    for tested_precision in ("bf16", "fp32") if precision == "bf16" else ("fp32",):
        try:
            actual = _compute_loss_and_gradients(module, compute_loss, tested_precision)
        except Exception:  # an edited model can fail in a fast path with an exception of any type
            return False
        tolerance = _RELATIVE_TOLERANCES[tested_precision] if expected[0].is_cpu else _GPU_RELATIVE_TOLERANCE
        if _compute_relative_error(actual, expected) <= tolerance:
            return True
    return False


def disable_mismatched_fast_paths(
    module: nn.Module, fast_paths: Sequence[FastPath], compute_loss: Callable[[], Tensor], precision: str
) -> None:
    """Disable `fast_paths` in order, until those that remain give plain torch's fp32 loss and gradients.

    `compute_loss` computes the loss of one batch from the parameters of `module`, with the paths that are enabled.
    """
    enabled_paths = [path for path in fast_paths if path.is_enabled]
    if not enabled_paths:
        return
    with _use_perturbed_weights(module):
        for path in enabled_paths:
            if path.is_compared_in_eval_mode:
                module.eval()
            try:
                with _use_plain_torch(fast_paths):
                    expected = _compute_loss_and_gradients(module, compute_loss, "fp32")
            except Exception:  # a user's model need not implement the methods that only the plain path calls
                path.is_enabled = path.is_kept_without_reference
                continue
            if _has_same_gradients(module, compute_loss, precision, expected):
                return
            path.is_enabled = False

"""Adding to an objective the losses that a custom model returns, and the losses and metrics of a user's training.py."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinychess.errors import ConfigError
from tinychess.games.generated import generate_games
from tinychess.games.mix import GameSample
from tinychess.models.causality import preserve_random_state
from tinychess.models.objective import Batch, LossOutput, Objective, PassResult
from tinychess.models.returned_losses import ForwardLosses, depends_on, find_stored_losses, inspect_forward_losses
from tinychess.models.training_hooks import FILE_NAME, load_training_hooks
from tinychess.utils import custom_code
from tinychess.utils.config import require

MAX_TERM_COUNT = 64
_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_./]{0,63}")
_SAMPLE_PLY_COUNT = 8


class Term(NamedTuple):
    name: str
    value: Tensor  # (), in fp32
    is_trained: bool


def _read_hook_result(hook_name: str, result: object, device: torch.device) -> list[Term]:
    is_trained = hook_name == "compute_losses"
    if not isinstance(result, Mapping):
        raise ConfigError(f"{hook_name} in your {FILE_NAME} must return a dict, not {type(result).__name__}.")
    terms = []
    for name, value in result.items():
        is_scalar = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float | np.number)
        require(is_scalar, f"{hook_name} in your {FILE_NAME} must return one number for {name!r}.")
        terms.append(Term(name, torch.as_tensor(value, device=device).float().reshape(()), is_trained))
    return terms


@dataclass(frozen=True, kw_only=True)
class CustomLosses:
    """Each loss is added to the objective's as it is, with no further weight."""

    forward_losses: ForwardLosses | None
    names: tuple[str, ...] = ()

    def list_pass_terms(self, objective: Objective[Batch], batch: Batch, result: PassResult) -> list[Term]:
        """Return the terms that come from the objective's own pass, which may have taken a fast path."""
        hooks = objective.hooks
        arguments = objective.model, batch, SimpleNamespace(**result.outputs), hooks.settings
        device = result.loss_output.loss.device
        # `forward` has the final weights of the losses that the methods which it calls return.
        returned_losses = {} if self.forward_losses else result.returned_losses
        terms = [Term(name, value, True) for name, value in returned_losses.items()]
        if hooks.compute_losses:
            terms += _read_hook_result("compute_losses", hooks.compute_losses(*arguments), device)
        if hooks.compute_metrics:
            with torch.no_grad():
                terms += _read_hook_result("compute_metrics", hooks.compute_metrics(*arguments), device)
        return terms

    def list_forward_terms(self, objective: Objective[Batch], batch: Batch) -> list[Term]:
        if self.forward_losses is None:
            return []
        inputs = objective.build_forward_inputs(batch, has_labels=self.forward_losses.uses_labels)
        losses = self.forward_losses.compute_losses(objective.model, inputs)
        return [Term(name, value, name not in self.forward_losses.included_names) for name, value in losses.items()]

    def compute_loss(self, objective: Objective[Batch], batch: Batch) -> LossOutput:
        return self._add_terms(objective, batch, objective.run_pass(batch))

    @torch.compiler.disable  # torch.compile cannot trace the attributes of a ModelOutput
    def _add_terms(self, objective: Objective[Batch], batch: Batch, result: PassResult) -> LossOutput:
        """A term that is absent, as from a model in evaluation mode, is 0."""
        loss, components = result.loss_output
        values = dict.fromkeys(self.names, components.new_zeros(()))
        for term in (*self.list_pass_terms(objective, batch, result), *self.list_forward_terms(objective, batch)):
            require(
                term.name in values,
                f"The loss or metric {term.name!r} was absent from the first batch. Return the same names every time.",
            )
            values[term.name] = term.value.detach()
            if term.is_trained:
                loss = loss + term.value
        return LossOutput(loss, torch.cat([components, *(value[None] for value in values.values())]))

    def sum_pass_terms(self, objective: Objective[Batch], batches: list[Batch]) -> Tensor:
        """Return a value by which to compare a fast path with plain torch, however small the losses' weights are.

        With several batches, it also differs if the path leaves a tensor that a module stores out of date.
        """
        values = []
        for batch in batches:
            result = objective.run_pass(batch)
            values.append(0 * result.loss_output.loss + 1)  # it has a gradient and is not 0, whatever the terms are
            values += [term.value.nan_to_num() for term in self.list_pass_terms(objective, batch, result)]
        return torch.stack(values).sum()


@contextmanager
def _restore_buffers(objective: Objective[Batch]) -> Iterator[None]:
    saved_buffers = {name: buffer.clone() for name, buffer in objective.named_buffers()}
    yield
    for name, buffer in objective.named_buffers():
        buffer.data = saved_buffers.get(name, buffer.data)


def _run_first_pass(objective: Objective[Batch], batch: Batch) -> PassResult:
    """Prefer plain torch, since no fast path has been verified yet. A custom model need not support it."""
    enabled_paths = [path for path in objective.fast_paths if path.is_enabled]
    for path in enabled_paths:
        path.is_enabled = False
    try:
        return objective.run_pass(batch)
    except Exception:
        if not enabled_paths:
            raise
    finally:
        for path in enabled_paths:
            path.is_enabled = True
    return objective.run_pass(batch)


def _require_valid_names(names: list[str], builtin_names: tuple[str, ...]) -> None:
    require(len(names) <= MAX_TERM_COUNT, f"There are {len(names)} losses and metrics; the limit is {MAX_TERM_COUNT}.")
    for name in names:
        require(
            isinstance(name, str) and _NAME_PATTERN.fullmatch(name),
            f"A loss or metric cannot be named {name!r}. Use up to 64 letters, digits and underscores.",
        )
        require([*builtin_names, *names].count(name) == 1, f"Two losses or metrics are named {name!r}. Rename yours.")


def _require_used_losses(losses: list[Tensor], stored_losses: list[dict[str, list[Tensor]]]) -> None:
    """`stored_losses` has the model's attributes after each pass. Each must reach one of `losses` in some pass."""
    for name in stored_losses[0] | stored_losses[-1]:
        tensors = [tensor for tensors_by_name in stored_losses for tensor in tensors_by_name.get(name, [])]
        require(
            any(depends_on(loss, tensors) for loss in losses),
            f"Your model computes {name}, but nothing trains on it. Return it from compute_losses in {FILE_NAME}, or "
            "from `forward` as aux_loss. To turn it off, multiply it by 0 there; to only log it, detach it.",
        )


def _build_sample(objective: Objective[Batch]) -> tuple[Batch, Tensor]:
    """Return a batch of short games, and the token ids, (1, tokens), of one."""
    games = generate_games(0, 0, 2, split="validation", max_plies=_SAMPLE_PLY_COUNT)
    flags = np.zeros(len(games), bool)
    batch = objective.build_batch(GameSample(games, flags, flags), np.random.default_rng(0))
    token_ids = objective.move_encoder.encode_games(games.take(np.arange(1))).token_ids
    return batch, torch.from_numpy(token_ids).long()[None]


def _find_terms(objective: Objective[Batch]) -> CustomLosses:
    batch, token_ids = _build_sample(objective)
    token_ids = token_ids[:, -getattr(objective.model.config, "n_ctx", token_ids.shape[1]) :]
    forward_losses = inspect_forward_losses(objective.model, token_ids) if objective.settings.model.code else None
    custom_losses = CustomLosses(forward_losses=forward_losses)
    objective.exposes_outputs = True
    result = _run_first_pass(objective, batch)
    terms = custom_losses.list_pass_terms(objective, batch, result)
    objective.exposes_outputs = bool(terms or objective.hooks.compute_losses or objective.hooks.compute_metrics)
    for name, value, is_trained in terms:
        require(
            value.requires_grad or not is_trained or not value or name in result.returned_losses,
            f"The loss {name!r} from your {FILE_NAME} has no gradient. Do not detach it, or make it a metric.",
        )
    stored_losses = [find_stored_losses(objective.model)]
    terms += custom_losses.list_forward_terms(objective, batch)
    stored_losses.append(find_stored_losses(objective.model))
    _require_used_losses([result.loss_output.loss, *(term.value for term in terms if term.is_trained)], stored_losses)
    names = [term.name for term in terms]
    _require_valid_names(names, objective.loss_names)
    return replace(custom_losses, names=tuple(names))


def attach_custom_code(objective: Objective[Batch]) -> None:
    """Load any training.py, and add the custom losses and metrics of a sample batch. The model does not change."""
    if not (objective.settings.model.code or objective.settings.training.code):
        return
    with (
        custom_code.translate_user_errors("model.py"),
        preserve_random_state(),
        _restore_buffers(objective),
        torch.enable_grad(),
    ):
        objective.hooks = load_training_hooks(objective.settings)
        custom_losses = _find_terms(objective.train())
    if custom_losses.names or objective.hooks.compute_losses or objective.hooks.compute_metrics:
        objective.custom_losses = custom_losses
        objective.loss_names += custom_losses.names

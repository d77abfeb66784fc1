"""Muon and AdamW over an objective's parameter groups, and a user's own optimizer."""

import io
import pickle
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tinychess.errors import ConfigError
from tinychess.models.objective import Batch, Objective, ParameterGroup
from tinychess.models.training_hooks import get_optimized_ids
from tinychess.training.loss_scaler import LossScaler

_CUSTOM_STATE_KEY = "custom.0.state_dict"
# Limits the temporary copies that a stack needs. Checkpoints store velocities by stack, so it must not change.
_MAX_STACK_ELEMENTS = 8_000_000


def _orthogonalize_matrices(x: Tensor) -> Tensor:
    """Five quintic Newton-Schulz steps (Jordan et al., 2024) on a stack of wide matrices."""
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def _split_into_stacks(matrices: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group the matrices that have the same shape up to transposition."""
    matrices_by_shape = defaultdict(list)
    for matrix in matrices:
        matrices_by_shape[tuple(sorted(matrix.shape))].append(matrix)
    stacks = []
    for same_shape in matrices_by_shape.values():
        stack_size = max(1, _MAX_STACK_ELEMENTS // same_shape[0].numel())
        stacks += [same_shape[start : start + stack_size] for start in range(0, len(same_shape), stack_size)]
    return stacks


def _build_torch_group(group: ParameterGroup, parameters: Sequence[Tensor]) -> dict[str, object]:
    return {
        "params": list(parameters),
        "lr": group.learning_rate,
        "initial_lr": group.learning_rate,
        "weight_decay": group.weight_decay,
    }


class Muon(torch.optim.Optimizer):
    """Unlike torch's, it updates many matrices of one shape at once, and can use fp32 where bf16 is slow."""

    def __init__(self, groups: Sequence[ParameterGroup], momentum: float, dtype: torch.dtype) -> None:
        stacks = [
            _build_torch_group(group, stack) for group in groups for stack in _split_into_stacks(group.parameters)
        ]
        super().__init__(stacks, {})
        self._momentum = momentum
        self._dtype = dtype
        self.found_inf: Tensor | None = None  # as in torch's fused optimizers: 1 leaves the velocities unchanged

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            state = self.state[matrices[0]]
            tall_flags = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
            gradients = torch.stack(
                [
                    matrix.grad.T if is_tall else matrix.grad
                    for matrix, is_tall in zip(matrices, tall_flags, strict=True)
                ]
            )
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            gradient_weight: float | Tensor = 1 - self._momentum
            if self.found_inf is not None:
                gradients.nan_to_num_(0, 0, 0)
                gradient_weight = gradient_weight * (1 - self.found_inf)
            velocity = state["velocity"].lerp_(gradients, gradient_weight)
            updates = _orthogonalize_matrices(gradients.lerp_(velocity, self._momentum).to(self._dtype))
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            for matrix, update, is_tall in zip(matrices, updates.float() * group["lr"], tall_flags, strict=True):
                scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                matrix.sub_(update.T if is_tall else update, alpha=scale)


def _exclude_parameters(group: ParameterGroup, excluded_ids: Collection[int]) -> ParameterGroup:
    return replace(group, parameters=[parameter for parameter in group.parameters if id(parameter) not in excluded_ids])


def _deserialize_state(serialized: Tensor) -> dict[str, object]:
    """`weights_only` admits only tensors and plain values, so a checkpoint cannot run code."""
    try:
        return torch.load(io.BytesIO(serialized.numpy().tobytes()), "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ConfigError(
            "The state_dict of the optimizer from your training.py may hold only tensors, numbers, strings, lists, "
            "tuples and dicts."
        ) from None


def _serialize_state(optimizer: torch.optim.Optimizer) -> Tensor:
    """Return the whole `state_dict` as bytes, since a user's optimizer may keep any plain value, also in its groups."""
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    serialized = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    _deserialize_state(serialized)  # refuses now a state that could not be resumed later
    return serialized


class Optimizers:
    """Clips the gradients and steps every optimizer. `muon_dtype` is that of the orthogonalisation."""

    def __init__(self, objective: Objective[Batch], muon_dtype: torch.dtype) -> None:
        settings = objective.settings.optimizer
        self._objective = objective
        self.parameters = list(objective.parameters())
        # Of the latest update, before clipping. It is written in place, so that a CUDA graph keeps it current.
        self.gradient_norm = torch.zeros((), device=self.parameters[0].device)
        self._custom_optimizer = objective.hooks.create_optimizer(objective.model)
        objective.custom_optimized_ids = get_optimized_ids(self._custom_optimizer)
        groups = [
            _exclude_parameters(group, objective.custom_optimized_ids) for group in objective.build_parameter_groups()
        ]
        groups = [group for group in groups if group.parameters and group.learning_rate]
        adamw_groups = [_build_torch_group(group, group.parameters) for group in groups if group.optimizer == "adamw"]
        muon_groups = [group for group in groups if group.optimizer == "muon"]
        betas = settings.momentum, settings.beta2
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        if adamw_groups:
            self._optimizers["adamw"] = torch.optim.AdamW(adamw_groups, betas=betas, eps=1e-8, fused=True)
        if muon_groups:
            self._optimizers["muon"] = Muon(muon_groups, settings.momentum, muon_dtype)

    def _skip_on_overflow(self, is_finite: Tensor, rate_factor: float | Tensor) -> Tensor:
        """Make the next step change nothing unless `is_finite`, without reading it. Return that step's rate factor."""
        for optimizer in self._optimizers.values():
            vars(optimizer)["found_inf"] = (~is_finite).float()
        return rate_factor * is_finite

    @torch.no_grad()
    def update_parameters(
        self, rate_factor: float | Tensor, gradient_scale: Tensor, scaler: LossScaler | None = None
    ) -> None:
        """Scale and clip the gradients, and step at `rate_factor` times each learning rate.

        With a `scaler`, also undo its scale, update it, and skip a step whose gradients overflowed.
        """
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=None if gradient_scale.is_mps else True)
        if scaler is None:
            self.gradient_norm.copy_(norm * gradient_scale)
        else:
            is_finite = norm.isfinite()
            gradient_scale = gradient_scale / scaler.scale
            scaler.update_scale(is_finite)
            self.gradient_norm.copy_(torch.where(is_finite, norm * gradient_scale, self.gradient_norm))
            # Neither a user's optimizer nor the fused AdamW of MPS can skip a step on the device.
            if not (self._custom_optimizer or is_finite.is_mps):
                rate_factor = self._skip_on_overflow(is_finite, rate_factor)
            elif not is_finite:
                return
        max_norm = self._objective.settings.optimizer.clip
        torch._foreach_mul_(gradients, torch.minimum(gradient_scale, max_norm / (norm + 1e-12)))
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * rate_factor
                group["capturable"] = gradient_scale.is_cuda and torch.cuda.is_current_stream_capturing()
        self._objective.prepare_optimizer_step()
        for optimizer in self._optimizers.values():
            optimizer.step()
        if self._custom_optimizer:
            for group in self._custom_optimizer.param_groups:
                if "lr" in group:
                    group["lr"] = group.setdefault("initial_lr", group["lr"]) * rate_factor
            self._custom_optimizer.step()
        self._objective.finish_optimizer_step(rate_factor)

    def get_state(self) -> dict[str, Tensor]:
        """The keys are OPTIMIZER.INDEX.NAME, where INDEX counts parameters in the order of the groups."""
        tensors = {
            f"{optimizer_name}.{parameter_index}.{state_name}": tensor
            for optimizer_name, optimizer in self._optimizers.items()
            for parameter_index, state in optimizer.state_dict()["state"].items()
            for state_name, tensor in state.items()
        }
        if self._custom_optimizer:
            tensors[_CUSTOM_STATE_KEY] = _serialize_state(self._custom_optimizer)
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        tensors = dict(tensors)
        if self._custom_optimizer:
            self._custom_optimizer.load_state_dict(_deserialize_state(tensors.pop(_CUSTOM_STATE_KEY)))
        states: dict[str, dict[int, dict[str, Tensor]]] = {name: {} for name in self._optimizers}
        for key, tensor in tensors.items():
            optimizer_name, parameter_index, state_name = key.split(".")
            states[optimizer_name].setdefault(int(parameter_index), {})[state_name] = tensor
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states[name]})

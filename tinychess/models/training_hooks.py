"""Loading a user's training.py: its settings, and the functions that the trainer calls."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType

import torch
from torch import nn

from tinychess.errors import ConfigError
from tinychess.models.settings import TrainingSettings
from tinychess.utils import custom_code
from tinychess.utils.config import build_settings, require

FILE_NAME = "training.py"
_HOOK_ARGUMENTS = {
    "compute_losses": ("model", "batch", "outputs", "settings"),
    "compute_metrics": ("model", "batch", "outputs", "settings"),
    "build_optimizer": ("model", "settings"),
}
_MISSPELLING_SIMILARITY = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingHooks:
    """A function that the file does not define is None."""

    settings: object = None  # an instance of the file's `Settings`, built from `[training.own]`
    compute_losses: Callable[..., object] | None = None
    compute_metrics: Callable[..., object] | None = None
    build_optimizer: Callable[..., object] | None = None

    def create_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        if self.build_optimizer is None:
            return None
        with custom_code.translate_user_errors(FILE_NAME):
            optimizer = self.build_optimizer(model, self.settings)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(
                f"build_optimizer in your {FILE_NAME} must return a torch.optim.Optimizer, not "
                f"{type(optimizer).__name__}."
            )
        require(
            get_optimized_ids(optimizer) <= {id(parameter) for parameter in model.parameters()},
            f"The optimizer from your {FILE_NAME} updates a tensor that is not a parameter of the model.",
        )
        return optimizer


def get_optimized_ids(optimizer: torch.optim.Optimizer | None) -> set[int]:
    """Return the `id` of each parameter that `optimizer` updates."""
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]} if optimizer else set()


def _get_hook(module: ModuleType, name: str) -> Callable[..., object] | None:
    hook = getattr(module, name, None)
    if hook is None:
        for close_name in difflib.get_close_matches(name, list(vars(module)), n=1, cutoff=_MISSPELLING_SIMILARITY):
            raise ConfigError(f"Your {FILE_NAME} defines {close_name}, but the trainer calls {name}. Rename it.")
        return None
    try:
        inspect.signature(hook).bind(*_HOOK_ARGUMENTS[name])
    except TypeError:
        arguments = ", ".join(_HOOK_ARGUMENTS[name])
        raise ConfigError(f"{name} in your {FILE_NAME} must be a function of ({arguments}).") from None
    return hook


def _build_own_settings(module: ModuleType, values: Mapping[str, object]) -> object:
    settings_class = getattr(module, "Settings", None)
    if settings_class is None:
        for key in values:
            raise ConfigError(f"training.own.{key} has no effect: your {FILE_NAME} defines no dataclass `Settings`.")
        return None
    require(dataclasses.is_dataclass(settings_class), f"`Settings` in your {FILE_NAME} must be a dataclass.")
    with custom_code.translate_user_errors(FILE_NAME):
        return build_settings(settings_class, values, "training.own")


def load_training_hooks(settings: TrainingSettings) -> TrainingHooks:
    """Import training.py afresh, so that no state passes from one trial of a sweep to the next."""
    if settings.training.code is None:
        return TrainingHooks()
    model_module = custom_code.import_module(settings.model.code, "model.py") if settings.model.code else None
    module = custom_code.import_module_beside(settings.training.code, FILE_NAME, model_module)
    hooks = {name: _get_hook(module, name) for name in _HOOK_ARGUMENTS}
    require(any(hooks.values()), f"Your {FILE_NAME} has code, but defines none of {', '.join(_HOOK_ARGUMENTS)}.")
    return TrainingHooks(settings=_build_own_settings(module, settings.training.own), **hooks)

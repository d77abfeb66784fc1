"""Dynamic loss scaling for fp16. Unlike torch's `GradScaler`, it never reads from the device during a step."""

import torch
from torch import Tensor

from tinychess.utils.json_types import JsonObject

_INITIAL_SCALE = 2.0**16
_GROWTH_FACTOR = 2.0
_BACKOFF_FACTOR = 0.5
_GROWTH_INTERVAL = 2000  # in steps without an overflow


class LossScaler:
    """Its tensors are updated in place, so that a CUDA graph can hold them."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), _INITIAL_SCALE, device=device)
        self._finite_step_count = torch.zeros((), dtype=torch.int32, device=device)

    def update_scale(self, is_finite: Tensor) -> None:
        """`is_finite` says whether the step's gradients were finite."""
        step_count = (self._finite_step_count + 1) * is_finite
        should_grow = step_count >= _GROWTH_INTERVAL
        self.scale.mul_(torch.where(is_finite, 1 + (_GROWTH_FACTOR - 1) * should_grow, _BACKOFF_FACTOR))
        self._finite_step_count.copy_(step_count * ~should_grow)

    def get_state(self) -> JsonObject:
        """The keys are those of `GradScaler`, whose state earlier checkpoints hold."""
        return {"scale": self.scale.item(), "_growth_tracker": self._finite_step_count.item()}

    def load_state(self, state: JsonObject) -> None:
        self.scale.copy_(torch.tensor(state["scale"]))
        self._finite_step_count.copy_(torch.tensor(state["_growth_tracker"]))

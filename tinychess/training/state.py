"""A stepper's weights, optimizer state and random state, as the sections of a checkpoint."""

from types import ModuleType

import torch
from torch import Tensor, distributed

from tinychess.training.devices import DeviceConfig
from tinychess.training.stepper import Stepper

SECTION_NAMES = ("model", "probes", "optimizers", "random")
_MODEL_PREFIX = "model."

Sections = dict[str, dict[str, Tensor]]


def _get_random_module(device: torch.device) -> ModuleType:
    return torch if device.type == "cpu" else getattr(torch, device.type)


def _gather_random_states(device_config: DeviceConfig) -> dict[str, Tensor]:
    """Return each process's state, under the key DEVICE_TYPE.RANK."""
    device = device_config.device
    state = torch.get_rng_state() if device.type == "cpu" else _get_random_module(device).get_rng_state(device)
    states = [state]
    if device_config.processes > 1:
        states = [torch.empty_like(state) for _ in range(device_config.processes)]
        distributed.all_gather(states, state)
    return {f"{device.type}.{rank}": state for rank, state in enumerate(states)}


def collect_state(stepper: Stepper) -> Sections:
    """Every process must call this."""
    objective = stepper.objective
    return {
        "model": objective.model.state_dict(),
        "probes": {name: value for name, value in objective.state_dict().items() if not name.startswith(_MODEL_PREFIX)},
        "optimizers": stepper.optimizers.get_state(),
        "random": _gather_random_states(stepper.device_config),
    }


def restore_state(stepper: Stepper, sections: Sections) -> None:
    model_weights = {_MODEL_PREFIX + name: value for name, value in sections["model"].items()}
    stepper.objective.load_state_dict(sections["probes"] | model_weights)
    stepper.optimizers.load_state(sections["optimizers"])
    device = stepper.device_config.device
    random_state = sections["random"].get(f"{device.type}.{stepper.device_config.rank}")
    if random_state is not None:  # the run may have moved to another device type, or to more processes
        _get_random_module(device).set_rng_state(random_state)

"""The settings that have no effect because a user's training.py has its own optimizer."""

import torch

from tinychess.models.base import ApplicabilityRule
from tinychess.models.building import build_model
from tinychess.models.objective import list_hidden_matrices
from tinychess.models.settings import TrainingSettings
from tinychess.models.training_hooks import get_optimized_ids, load_training_hooks
from tinychess.utils.records import to_json_object

# Probes are not part of the model, so they keep AdamW.
_PROBE_KEYS = {"adamw_lr", "momentum", "beta2", "weight_decay"}


def list_optimizer_rules(settings: TrainingSettings) -> list[ApplicabilityRule]:
    """This also refuses a key of `[training.own]` that the file does not declare."""
    with torch.random.fork_rng(devices=[]):
        hooks = load_training_hooks(settings)
        if hooks.build_optimizer is None:
            return []
        model = build_model(settings.model, settings.tokenizer)
        optimized_ids = get_optimized_ids(hooks.create_optimizer(model))
    has_all_matrices = all(id(matrix) in optimized_ids for matrix in list_hidden_matrices(model))
    has_all_parameters = all(id(parameter) in optimized_ids for parameter in model.parameters())
    model_keys = tuple(f"optimizer.{key}" for key in to_json_object(settings.optimizer).keys() - _PROBE_KEYS - {"clip"})
    return [
        ApplicabilityRule(has_all_parameters, model_keys, "the optimizer from training.py updates the whole model"),
        ApplicabilityRule(
            has_all_matrices, ("optimizer.muon_lr",), "the optimizer from training.py updates every hidden matrix"
        ),
    ]

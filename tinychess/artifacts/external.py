"""Loading external models as the arena's transformers 4.57 does, on that release or on 5.x.

It runs their code and patches transformers, so evaluation calls it only in an isolated worker process.
"""

from pathlib import Path

import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tinychess.artifacts.entries import read_auto_map, read_weights
from tinychess.artifacts.loading import ModelAndTokenizer

_V4_CONFIG_DEFAULTS = {"tie_word_embeddings": True, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}


def _share_weights(model: PreTrainedModel, output_layer: nn.Module, input_layer: nn.Module) -> None:
    output_layer.weight = input_layer.weight


def _tie_weights(model: PreTrainedModel, *arguments: object, **options: object) -> None:
    if model.config.tie_word_embeddings and (output_layer := model.get_output_embeddings()) is not None:
        _share_weights(model, output_layer, model.get_input_embeddings())


def _restore_v4_methods(model_class: type[PreTrainedModel]) -> None:
    model_class._tie_or_clone_weights = _share_weights
    if model_class.tie_weights is PreTrainedModel.tie_weights:
        model_class.tie_weights = _tie_weights
    if model_class.post_init is PreTrainedModel.post_init:
        model_class.post_init = lambda model: None


def _match_weight_names(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add or remove the base model's prefix if no name matches: weights are saved with or without it."""
    if weights.keys() & model.state_dict().keys():
        return weights
    prefix = f"{model.base_model_prefix}."
    return {
        name.removeprefix(prefix) if name.startswith(prefix) else prefix + name: tensor
        for name, tensor in weights.items()
    }


def _load_tied_weights(model: PreTrainedModel, weights: dict[str, Tensor]) -> None:
    """Only one of two tied weights is saved, and it need not be the one that tying keeps."""
    missing_names = model.load_state_dict(weights, strict=False).missing_keys
    untied_parameters = dict(model.named_parameters(remove_duplicate=False))
    model.tie_weights()
    for name, tied_parameter in model.named_parameters(remove_duplicate=False):
        was_replaced = name in untied_parameters and tied_parameter is not untied_parameters[name]
        if was_replaced and name not in missing_names:
            source_names = [other for other, parameter in untied_parameters.items() if parameter is tied_parameter]
            if all(source_name in missing_names for source_name in source_names):
                tied_parameter.data.copy_(untied_parameters[name].data)


def _load_with_v4_behavior(directory: Path, class_reference: str) -> PreTrainedModel:
    """transformers 5.x refuses a list of tied weights, ties none by default, and leaves unsaved buffers empty."""
    for name, value in _V4_CONFIG_DEFAULTS.items():
        if not hasattr(PretrainedConfig, name):
            setattr(PretrainedConfig, name, value)
    config = AutoConfig.from_pretrained(directory, trust_remote_code=True, local_files_only=True)
    model_class = get_class_from_dynamic_module(class_reference, directory, local_files_only=True)
    _restore_v4_methods(model_class)
    model = model_class(config)
    _load_tied_weights(model, _match_weight_names(model, read_weights(directory)))
    return model


def load_external_model(directory: Path, trust: bool) -> ModelAndTokenizer:
    options = {"trust_remote_code": trust, "local_files_only": True}
    tokenizer = AutoTokenizer.from_pretrained(directory, **options)
    class_reference = read_auto_map(directory, "config.json").get("AutoModelForCausalLM")
    if trust and class_reference and not transformers.__version__.startswith("4."):
        model = _load_with_v4_behavior(directory, str(class_reference))
    else:
        model = AutoModelForCausalLM.from_pretrained(directory, **options)
    return model.float().eval(), tokenizer

"""Building a model with fresh weights, from its family's modeling.py or from a user's model.py."""

import inspect
from dataclasses import asdict
from importlib import import_module

import torch
from transformers import PretrainedConfig, PreTrainedModel

from tinychess.models.registry import Family, get_family, require_compatible_tokenizer
from tinychess.models.settings import ModelSettings
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils import custom_code
from tinychess.utils.config import build_unknown_name_error

ModelClasses = tuple[type[PretrainedConfig], type[PreTrainedModel]]


def load_builtin_classes(family: Family) -> ModelClasses:
    module = import_module(f"{family.package_name}.modeling")
    return getattr(module, family.config_class_name), getattr(module, family.model_class_name)


def load_model_classes(model_settings: ModelSettings) -> ModelClasses:
    if model_settings.code is None:
        return load_builtin_classes(get_family(model_settings.family))
    config_class = custom_code.load_subclass(model_settings.code, "model.py", PretrainedConfig)
    model_class = custom_code.load_subclass(model_settings.code, "model.py", PreTrainedModel)
    return config_class, model_class


def _list_argument_names(config_class: type[PretrainedConfig]) -> set[str]:
    return inspect.signature(config_class.__init__).parameters.keys() - {"self", "kwargs"}


def list_unused_settings(model_settings: ModelSettings) -> list[str]:
    """Return the keys of `[model]` for which the model's config class has no argument."""
    config_class, _ = load_model_classes(model_settings)
    used_names = _list_argument_names(config_class) | {"family", "code", "own"}
    renamed_keys = get_family(model_settings.family).config_argument_names
    return [key for key in asdict(model_settings) if key not in used_names and renamed_keys.get(key) not in used_names]


def build_model(model_settings: ModelSettings, vocabulary: Vocabulary) -> PreTrainedModel:
    family = get_family(model_settings.family)
    require_compatible_tokenizer(family, vocabulary.name)
    arguments = {
        **asdict(model_settings),
        **vocabulary.special_ids,
        "vocab_size": vocabulary.size,
        "n_outputs": vocabulary.output_size,
        **family.get_config_arguments(model_settings, vocabulary),
        **model_settings.own,
    }
    config_class, model_class = load_model_classes(model_settings)
    argument_names = _list_argument_names(config_class)
    for key in model_settings.own.keys() - argument_names:
        raise build_unknown_name_error("setting", f"model.own.{key}", (f"model.own.{name}" for name in argument_names))
    # PretrainedConfig takes the special token ids through **kwargs.
    arguments = {key: value for key, value in arguments.items() if key in argument_names or key.endswith("token_id")}
    with custom_code.translate_user_errors("model.py"):
        return model_class(config_class(**arguments))


def count_built_parameters(model_settings: ModelSettings, vocabulary: Vocabulary) -> tuple[int, int]:
    """Return the number of all parameters and of those in embeddings, without allocating any weights."""
    with torch.device("meta"):
        model = build_model(model_settings, vocabulary)
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return parameter_count, sum(embedding.weight.numel() for embedding in embeddings)

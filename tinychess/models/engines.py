"""Selects the engine for a loaded model: built-in, a user's copy or external."""

import copy
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.inference.engine import InferenceEngine
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.verification import EngineFactory, select_verified_engine
from tinychess.models.registry import find_model_family


def create_engine(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, use_kernels: bool = True
) -> InferenceEngine:
    """The fastest engine that gives the logits of the model's own `forward`.

    An fp32 model is not copied, so the engine follows its weights as they train. Without `use_kernels`, the engine
    calls no compiled code.
    """
    if next(model.parameters()).dtype != torch.float32:
        model = copy.deepcopy(model).float()
    factories: list[EngineFactory] = []
    if family := find_model_family(model):
        if use_kernels:
            factories.append(partial(family.build_engine, tokenizer=tokenizer, use_kernels=True))
        factories.append(partial(family.build_engine, tokenizer=tokenizer, use_kernels=False))
    factories.append(partial(PlainEngine, tokenizer=tokenizer, is_batched=True))
    return select_verified_engine(factories, model, tokenizer)

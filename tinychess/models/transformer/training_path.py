"""Calls a model's `hidden` as the trainer does, on sample games: for tracing, counting FLOPs and testing causality."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tinychess.models.causality import Game, TrainingPath, concatenate_ids
from tinychess.models.transformer.eviction import get_evictor, prepare_eviction_inputs
from tinychess.models.transformer.packing import PaddedAttention, get_hidden_states


def prepare_sample_inputs(model: PreTrainedModel, ids: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor, object]:
    """Return the arguments of `hidden` for packed games with these lengths. They use plain torch, and no kernel."""
    position_ids = torch.cat([torch.arange(length) for length in lengths])
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    layout = PaddedAttention(position_ids, offsets, max(lengths))
    if evictor := get_evictor(model):
        return prepare_eviction_inputs(evictor, ids, position_ids, layout)[:3]
    return ids[None], position_ids[None], layout


def _compute_packed_outputs(model: PreTrainedModel, games: list[Game]) -> list[Tensor]:
    lengths = [len(game) for game in games]
    hidden = get_hidden_states(model.hidden(*prepare_sample_inputs(model, concatenate_ids(games), lengths)))
    return list(hidden[-sum(lengths) :].split(lengths))  # without any registers


PACKED_PATH = TrainingPath("`hidden`", _compute_packed_outputs)

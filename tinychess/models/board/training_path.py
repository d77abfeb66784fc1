"""The methods of a board model that training calls, in the form that the causality test needs."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tinychess.models.board.family import get_scheme
from tinychess.models.board.settings import LATENT_FIELD_TOKENIZERS
from tinychess.models.causality import Game, TrainingPath, concatenate_ids

_MOVE_COUNT = 10


def _convert_to_memory_ids(model: PreTrainedModel, token_ids: list[int]) -> list[int]:
    if get_scheme(model) not in LATENT_FIELD_TOKENIZERS:
        return token_ids
    ids = model.reader.insert_fields(model, torch.tensor([token_ids]), torch.tensor([[0]])).ids
    return ids[ids != model.config.pad_token_id].tolist()


def _split_moves(model: PreTrainedModel, encoded_games: list[list[int]]) -> list[Game]:
    """Each game becomes its header and its first `_MOVE_COUNT` moves."""
    games = []
    for token_ids in map(partial(_convert_to_memory_ids, model), encoded_games):
        move_indices = model.number_moves(torch.tensor(token_ids))
        move_ends = move_indices.bincount().cumsum(0)[: _MOVE_COUNT + 1].tolist()
        games.append([tuple(token_ids[start:end]) for start, end in pairwise([0, *move_ends])])
    return games


def _compute_position_outputs(model: PreTrainedModel, games: list[Game]) -> list[Tensor]:
    lengths = [len(game) for game in games]
    ids = concatenate_ids(games)
    last_moves = torch.arange(sum(lengths))
    first_moves = last_moves - torch.cat([torch.arange(length) for length in lengths])
    moves = model.embed_moves(ids, model.number_moves(ids), len(last_moves))
    memory = model.compute_memory_state(moves, first_moves, last_moves, max(lengths))
    fields = [memory, *model.compute_outputs(memory, moves, first_moves, last_moves)]
    position_fields = [field for field in fields if isinstance(field, Tensor) and field.shape[:1] == last_moves.shape]
    return list(torch.cat([field.reshape(len(last_moves), -1) for field in position_fields], 1).split(lengths))


BOARD_PATH = TrainingPath(
    "`embed_moves`, `compute_memory_state` and `compute_outputs`", _compute_position_outputs, _split_moves
)

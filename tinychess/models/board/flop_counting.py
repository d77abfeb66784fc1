"""Measuring the FLOPs of a user's copy of the board model."""

import torch
from transformers import PreTrainedModel

from tinychess.models.base import COST_PLY, FlopRates
from tinychess.models.flop_counting import count_flops
from tinychess.tokenizers.vocabulary import Vocabulary


def measure_board_flop_rates(model: PreTrainedModel, vocabulary: Vocabulary) -> FlopRates:
    """The embedding and the memory run for each move of the history, and the trunk once for each position."""
    separator_id = model.config.separator_id
    move_ids = [separator_id + 1, separator_id + 2, separator_id]
    ids = torch.tensor([model.config.bos_token_id, *move_ids * (COST_PLY - 1)])  # the header counts as a move
    first_moves = torch.tensor([0])
    last_moves = torch.tensor([COST_PLY - 1])
    with count_flops() as history_counter:
        moves = model.embed_moves(ids, model.number_moves(ids), COST_PLY)
        memory = model.compute_memory_state(moves, first_moves, last_moves, COST_PLY)
    with count_flops() as trunk_counter:
        model.compute_outputs(memory, moves, first_moves, last_moves)
    return FlopRates(
        per_token=history_counter.get_total_flops() / COST_PLY / vocabulary.tokens_per_move,
        per_position=trunk_counter.get_total_flops(),
    )


def measure_trunk_flop_rates(model: PreTrainedModel) -> FlopRates:
    """For a copy from release 0.1.0, which has only `forward` in common with the current model."""
    with count_flops() as counter:
        model(input_ids=torch.tensor([[model.config.bos_token_id]]))
    return FlopRates(per_token=0, per_position=counter.get_total_flops())

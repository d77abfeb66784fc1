"""Finds the likeliest move by branch and bound, for a model so large that scoring every legal move is slow."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinychess.inference.engine import DecodingState, InferenceEngine
from tinychess.inference.move_decoder import MoveDecoder

_MAX_BATCH_SIZE = 8  # a forward pass over this many rows costs about as much as two over a single row
_BEAM_WIDTH = math.log(8)  # in log-probability below the likeliest prefix, until a complete move gives a bound
_MIN_PROBABILITY = 1e-45


class _Prefix(NamedTuple):
    """A token prefix: row `row_index` of a state, followed by `token_id`."""

    log_probability: float
    move_indices: np.ndarray  # of the moves that start with it
    row_index: int = 0
    token_id: int = -1
    is_whole_stem: bool = False  # whether only a terminator can follow


@lru_cache(8)
def _get_terminator_mask(decoder: MoveDecoder, output_size: int) -> Tensor:
    """1 for each token that may follow a complete move. If the tokenizer has no terminators, every token may."""
    if not decoder.terminator_ids:
        return torch.ones(output_size)
    return torch.from_numpy(np.isin(np.arange(output_size), decoder.terminator_ids)).float()


def _select_batch(prefixes: list[_Prefix], has_bound: bool) -> list[_Prefix]:
    """The leading `prefixes`, which are in descending order of probability, to expand in one forward pass."""
    if prefixes[0].is_whole_stem:  # a terminator is almost certain, so this move will probably prune the others
        return prefixes[:1]
    threshold = -math.inf if has_bound else prefixes[0].log_probability - _BEAM_WIDTH
    return [prefix for prefix in prefixes[:_MAX_BATCH_SIZE] if prefix.log_probability > threshold]


def search_best_move(engine: InferenceEngine, state: DecodingState, moves: np.ndarray) -> int:
    """The index in `moves` that `InferenceEngine.score_moves` scores highest. `state` is one prefilled prompt.

    No move is likelier than its prefix, so a prefix that is less likely than some complete move is pruned.
    """
    decoder = engine.move_decoder
    token_ids = decoder.encode_moves(moves)
    output_size = state.logits.shape[1]
    terminator_mask = _get_terminator_mask(decoder, output_size)
    best_log_probability = -math.inf
    best_index = 0

    def expand_prefixes(state: DecodingState, prefixes: list[_Prefix], step: int) -> None:
        nonlocal best_log_probability, best_index
        token_probabilities = state.logits.cpu().float().softmax(1)
        # The padding of `token_ids`, -1, indexes the last column: the probability of any terminator.
        probabilities = torch.cat([token_probabilities, (token_probabilities @ terminator_mask)[:, None]], 1).numpy()
        children = []
        for row_index, prefix in enumerate(prefixes):
            next_ids = token_ids[prefix.move_indices, step]
            for token_id in np.unique(next_ids).tolist():
                move_indices = prefix.move_indices[next_ids == token_id]
                probability = max(float(probabilities[row_index, token_id]), _MIN_PROBABILITY)
                log_probability = prefix.log_probability + math.log(probability)
                is_whole_stem = token_id < 0 or bool((token_ids[move_indices, step + 1] < 0).all())
                needs_terminator = token_id >= 0 and bool(decoder.terminator_ids)
                if needs_terminator or not is_whole_stem:
                    children.append(_Prefix(log_probability, move_indices, row_index, token_id, is_whole_stem))
                elif (log_probability, -move_indices[0]) > (best_log_probability, -best_index):
                    best_log_probability = log_probability
                    best_index = int(move_indices[0])
        children.sort(key=lambda child: -child.log_probability)
        while children := [child for child in children if child.log_probability > best_log_probability]:
            batch = _select_batch(children, has_bound=best_log_probability > -math.inf)
            children = children[len(batch) :]
            row_indices = np.array([child.row_index for child in batch])
            next_state = engine.decode_tokens(state, row_indices, np.array([child.token_id for child in batch]))
            expand_prefixes(next_state, batch, step + 1)

    is_encodable = (token_ids[:, 0] >= 0) & (token_ids < output_size).all(1)
    expand_prefixes(state, [_Prefix(0.0, np.flatnonzero(is_encodable))], 0)
    return best_index

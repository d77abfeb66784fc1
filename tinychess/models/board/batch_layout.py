"""Splitting and padding a `BoardBatch`. Its number of positions is constant, so only the games are padded."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from tinychess.models.batch_layout import BatchLayout, Sizes, pad_rows
from tinychess.models.board.batches import BoardBatch

_TOKEN_FIELDS = ("ids", "move_indices")  # every other tensor has one row for each position


def _slice_positions(batch: BoardBatch, start: int, end: int) -> BoardBatch:
    """Return the positions from `start` to `end`, with the moves that lead to them."""
    first_move = int(batch.first_moves[start])
    end_move = int(batch.last_moves[end - 1]) + 1
    first_token, end_token = np.searchsorted(batch.move_indices.numpy(), [first_move, end_move]).tolist()
    tensors = {
        name: field[first_token:end_token] if name in _TOKEN_FIELDS else field[start:end]
        for name, field in batch._asdict().items()
        if isinstance(field, Tensor)
    }
    for name in ("move_indices", "first_moves", "last_moves"):
        tensors[name] = tensors[name] - first_move
    part = BoardBatch._make((batch._asdict() | tensors).values())
    return part._replace(move_count=end_move - first_move, token_count=end_token - first_token)


class BoardBatchLayout(BatchLayout[BoardBatch]):
    def __init__(self, pad_token_id: int) -> None:
        self._pad_token_id = pad_token_id

    def split_batch(self, batch: BoardBatch, part_count: int) -> list[BoardBatch]:
        position_count = len(batch.first_moves)
        bounds = sorted({position_count * index // part_count for index in range(part_count + 1)})
        return [_slice_positions(batch, start, end) for start, end in pairwise(bounds)]

    def measure_batch(self, batch: BoardBatch) -> Sizes:
        return len(batch.ids), batch.move_count, batch.span

    def pad_batch(self, batch: BoardBatch, sizes: Sizes) -> BoardBatch:
        token_count, move_count, span = sizes
        return batch._replace(
            ids=pad_rows(batch.ids, token_count, self._pad_token_id),
            move_indices=pad_rows(batch.move_indices, token_count),
            move_count=move_count,
            span=span,
            token_count=token_count,
        )

"""Splitting and padding a `SequenceBatch`."""

import torch
from torch import Tensor
from torch.nn import functional

from tinychess.models.batch_layout import BatchLayout, Sizes, pad_rows
from tinychess.models.transformer.batches import SequenceBatch
from tinychess.models.transformer.modeling import IGNORED_LABEL


def _get_game_lengths(batch: SequenceBatch) -> Tensor:
    """Omit the padding, and any game that has no input token."""
    lengths = batch.offsets.clamp(max=batch.token_count).diff()
    return lengths[lengths > 0]


def _compute_offsets(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(0), (1, 0))


def _select_games(batch: SequenceBatch, is_selected: Tensor) -> SequenceBatch:
    lengths = _get_game_lengths(batch)
    has_token = pad_rows(is_selected.repeat_interleave(lengths), len(batch.ids))
    token_indices = has_token.cumsum(0) - 1
    has_target = has_token[batch.target_positions]
    has_probe = has_token[batch.probe_positions]
    target_positions = token_indices[batch.target_positions[has_target]]
    loss_weight = max(1, len(target_positions.unique_consecutive()))
    share = loss_weight / int(batch.loss_weight)
    return SequenceBatch(
        ids=batch.ids[has_token],
        position_ids=batch.position_ids[has_token],
        offsets=_compute_offsets(lengths[is_selected]),
        target_positions=target_positions,
        target_ids=batch.target_ids[has_target],
        target_weights=batch.target_weights[has_target],
        importance=batch.importance[has_token],
        probe_positions=token_indices[batch.probe_positions[has_probe]],
        pieces=batch.pieces[has_probe],
        evicted_moves=batch.evicted_moves[has_token],
        max_length=int(lengths[is_selected].max()),
        probe_divisor=share * batch.probe_divisor,
        loss_weight=loss_weight,
        trained_move_count=round(share * batch.trained_move_count),
        token_count=int(has_token.sum()),
    )


def _pad_indices(indices: Tensor, count: int, padding_indices: Tensor) -> Tensor:
    """Repeat all of `padding_indices`, because a GPU serialises additions to one element."""
    return torch.cat([indices, padding_indices[torch.arange(count - len(indices)) % len(padding_indices)]])


class SequenceBatchLayout(BatchLayout[SequenceBatch]):
    """The padding tokens are a last game with no loss. Their positions repeat, so that they fit one attention row."""

    def split_batch(self, batch: SequenceBatch, part_count: int) -> list[SequenceBatch]:
        game_count = len(_get_game_lengths(batch))
        part_count = min(part_count, game_count)
        # Counted from the end, so that the last part has the longest game.
        part_indices = (torch.arange(game_count) - game_count) % part_count
        return [_select_games(batch, part_indices == index) for index in range(part_count)]

    def measure_batch(self, batch: SequenceBatch) -> Sizes:
        game_count = len(_get_game_lengths(batch))
        token_count = batch.token_count + 1  # the padding targets need a padding token
        return token_count, game_count, batch.max_length, len(batch.target_ids), len(batch.probe_positions)

    def pad_batch(self, batch: SequenceBatch, sizes: Sizes) -> SequenceBatch:
        token_count, game_count, max_length, target_count, probe_count = sizes
        real_count = batch.token_count
        padding_indices = torch.arange(real_count, token_count)
        padding_positions = 1 + torch.arange(len(padding_indices) - 1) % max(1, batch.max_length - 1)
        return SequenceBatch(
            ids=pad_rows(batch.ids[:real_count], token_count),
            position_ids=torch.cat([pad_rows(batch.position_ids[:real_count], real_count + 1), padding_positions]),
            offsets=pad_rows(_compute_offsets(_get_game_lengths(batch)), game_count + 2, token_count),
            target_positions=_pad_indices(batch.target_positions, target_count, padding_indices),
            target_ids=pad_rows(batch.target_ids, target_count),
            target_weights=pad_rows(batch.target_weights, target_count),
            importance=pad_rows(batch.importance[:real_count], token_count),
            probe_positions=pad_rows(batch.probe_positions, probe_count),
            pieces=pad_rows(batch.pieces.to(torch.int8), probe_count, IGNORED_LABEL),
            evicted_moves=pad_rows(batch.evicted_moves[:real_count], token_count, -1),
            max_length=max_length,
            probe_divisor=torch.tensor(float(batch.probe_divisor)),
            loss_weight=torch.tensor(float(batch.loss_weight)),
            trained_move_count=0,
            token_count=token_count,
        )

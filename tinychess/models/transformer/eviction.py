"""Training with `model.eviction`: packed games that share one copy of the registers, and the eviction loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from tinychess.kernels.packed_attention import KernelAttention
from tinychess.models.transformer.batches import SequenceBatch
from tinychess.models.transformer.modeling import REGISTER_COUNT, Attention, Evictions, Evictor, build_eviction_mask
from tinychess.models.transformer.packing import PaddedAttention
from tinychess.utils.jit import jit

_CHUNK_SIZE = 94  # with BOS and about 32 other live keys, a chunk fills four of the kernel's blocks of queries


def get_evictor(model: PreTrainedModel) -> Evictor | None:
    return getattr(model, "evictor", None)


class GatheredAttention:
    """Calls `attention` on the tokens `input_indices`, (rows, tokens), and returns its flat `output_indices`."""

    mask = None

    def __init__(self, attention: Callable[..., Tensor], input_indices: Tensor, output_indices: Tensor) -> None:
        self._attention = attention
        self._input_indices = input_indices
        self._output_indices = output_indices

    def _gather_tokens(self, x: Tensor) -> Tensor:
        return x.squeeze(0).index_select(0, self._input_indices.flatten()).unflatten(0, self._input_indices.shape)

    def __call__(self, layer: int, qkv: Tensor, turn: Tensor, dropout: float, **options: object) -> Tensor:
        output = self._attention(layer, self._gather_tokens(qkv), self._gather_tokens(turn), dropout, **options)
        return output.flatten(0, 1).index_select(0, self._output_indices)[None]


class EvictionInputs(NamedTuple):
    """The first three fields are the arguments of `hidden`: one row of the registers and then all games."""

    features: Tensor
    position_ids: Tensor
    attention: GatheredAttention
    evictions: Evictions  # one row for each game


@jit
def _split_into_chunks(expiries: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
    """Split the games into chunks, each preceded by the keys that its first token sees, so that few others are scored.

    Return the input and output indices for `GatheredAttention`, and the offsets and expiries for `KernelAttention`.
    """
    game_count, column_count = expiries.shape
    chunk_limit = game_count + offsets[-1] // _CHUNK_SIZE
    input_indices = np.empty(chunk_limit * column_count, np.int64)
    chunk_expiries = np.empty(len(input_indices) + 32, np.float32)  # the kernel reads past the last key
    output_indices = np.arange(REGISTER_COUNT + offsets[-1])  # the registers' outputs are those of the first chunk
    chunk_offsets = np.zeros(chunk_limit + 1, np.int64)
    chunk_count = 0
    token_count = 0
    for game in range(game_count):
        game_stop = REGISTER_COUNT + offsets[game + 1] - offsets[game]
        for start in range(REGISTER_COUNT, game_stop, _CHUNK_SIZE):
            shift = start  # from a column to its index in the chunk
            for column in range(start):
                shift -= expiries[game, column] >= start
            for column in range(min(start + _CHUNK_SIZE, game_stop)):
                if expiries[game, column] < start:
                    continue
                input_indices[token_count] = column if column < REGISTER_COUNT else offsets[game] + column
                chunk_expiries[token_count] = expiries[game, column] - shift
                if column >= start:
                    output_indices[offsets[game] + column] = token_count
                token_count += 1
            chunk_count += 1
            chunk_offsets[chunk_count] = token_count
    return input_indices[:token_count], output_indices, chunk_offsets[: chunk_count + 1], chunk_expiries


def _build_kernel_attention(expiries: Tensor, offsets: Tensor) -> GatheredAttention:
    chunks = _split_into_chunks(expiries.numpy(), offsets.numpy())
    input_indices, output_indices, chunk_offsets, chunk_expiries = map(torch.from_numpy, chunks)
    attention = KernelAttention(chunk_offsets, int(chunk_offsets.diff().max()), chunk_expiries)
    return GatheredAttention(attention, input_indices[None], output_indices)


def _build_masked_attention(expiries: Tensor, layout: PaddedAttention) -> GatheredAttention:
    game_count, max_length = layout.padded_shape
    indices = torch.arange(REGISTER_COUNT + len(layout.padded_indices), device=expiries.device)
    register_indices = indices[:REGISTER_COUNT]
    game_indices = layout.pad_games(indices[None, REGISTER_COUNT:])
    input_indices = torch.cat([register_indices.expand(game_count, -1), game_indices], 1)
    row_indices = layout.padded_indices // max_length
    output_indices = torch.cat([register_indices, layout.padded_indices + REGISTER_COUNT * (row_indices + 1)])
    return GatheredAttention(Attention(build_eviction_mask(expiries)), input_indices, output_indices)


def prepare_eviction_inputs(
    evictor: Evictor, ids: Tensor, position_ids: Tensor, layout: PaddedAttention, kernel_offsets: Tensor | None = None
) -> EvictionInputs:
    """`ids` and `position_ids` are packed games. With their `kernel_offsets`, attention uses the CPU kernel.

    Without those, no shape depends on a tensor's values, so a CUDA graph can replay the step.
    """
    tokens = evictor.annotate_tokens(layout.pad_games(ids[None]))
    evictions = evictor.score_evictions(tokens, layout.padded_shape[1] if kernel_offsets is None else None)
    expiries = evictor.find_expiries(tokens, evictions)
    if kernel_offsets is None:
        attention = _build_masked_attention(expiries, layout)
    else:
        attention = _build_kernel_attention(expiries, kernel_offsets)
    game_features = layout.pack_games(tokens.features[:, REGISTER_COUNT:])
    features = torch.cat([tokens.features[:1, :REGISTER_COUNT], game_features], 1)
    position_ids = torch.cat([torch.arange(REGISTER_COUNT, device=ids.device), REGISTER_COUNT + position_ids])
    return EvictionInputs(features, position_ids[None], attention, evictions)


def compute_eviction_loss(evictions: Evictions, batch: SequenceBatch) -> Tensor:
    """The binary cross-entropy of each move with each key that, by the labels, is live before it."""
    layout = PaddedAttention(batch.position_ids, batch.offsets, batch.max_length)
    evicted_moves = layout.pad_games(1 + batch.evicted_moves[None])  # 0 is no key, as in the padding
    game_count, move_count, key_count = evictions.logits.shape
    end_columns = evictions.move_ends[:, REGISTER_COUNT:, None] - REGISTER_COUNT
    labels = functional.pad(evicted_moves, (0, 0, 0, 1)).gather(1, end_columns.expand(-1, -1, 2))
    move_indices = torch.arange(move_count, device=labels.device)[:, None]
    evicting_moves = labels.new_full((game_count, 1 + key_count), move_count)
    evicting_moves = evicting_moves.scatter(1, labels.flatten(1), move_indices.expand_as(labels).flatten(1))[
        :, None, 1:
    ]
    is_live = ((move_indices <= evicting_moves) & (labels[..., :1] > 0)).tril(REGISTER_COUNT - 1)
    targets = (move_indices == evicting_moves).float()
    total = functional.binary_cross_entropy_with_logits(evictions.logits, targets, is_live.float(), reduction="sum")
    return total / batch.loss_weight

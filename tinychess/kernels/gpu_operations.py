"""Slot operations for a GPU, in plain torch. They are written so that torch.compile fuses them.

Activations keep their logical shape, (positions, channels, slots), but channels are innermost in memory. A linear
layer is then one matrix product over all positions and slots.
"""

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from tinychess.kernels.slot_operations import AutogradContext

_CHUNK_LENGTH = 16  # in moves
# A fused product uses no matrix instruction. For larger heads, that costs more than the memory traffic that it saves.
_MAX_FUSED_HEAD_SIZE = 8


def _sum_chunk_writes(log_decays: Tensor, write_gates: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of the decayed writes, (chunks, size, slots), and the total decay, (chunks, 1, slots).

    Each argument starts with the dimensions (chunks, moves). Only the moves in `mask` count.
    """
    cumulative_log_decays = (log_decays * mask[:, :, None]).cumsum(1)
    total_log_decays = cumulative_log_decays[:, -1:]
    later_decays = (total_log_decays - cumulative_log_decays).exp() * mask[:, :, None]
    write_weights = write_gates * later_decays[:, :, None]
    return (values.flatten(1, 2).mT @ write_weights.flatten(1, 2)).float(), total_log_decays.exp()


def _split_into_chunks(x: Tensor) -> Tensor:
    padding = (0, 0) * (x.ndim - 1) + (0, -len(x) % _CHUNK_LENGTH)
    return functional.pad(x, padding).unflatten(0, (-1, _CHUNK_LENGTH))


def _shift_chunks(x: Tensor, distance: int) -> Tensor:
    return functional.pad(x, (0, 0, 0, 0, distance, 0))[: len(x)]


def _scan_chunks(chunks: list[Tensor], initial_state: Tensor, first_moves: Tensor, span: int) -> Tensor:
    """Return the memory at the end of each chunk, by a parallel prefix scan that restarts at each game."""
    start_flags = first_moves.new_zeros(len(chunks[0]) * _CHUNK_LENGTH).scatter(0, first_moves, 1)
    start_counts = start_flags.view(-1, _CHUNK_LENGTH).cumsum(1)
    log_decays, write_gates, values = chunks
    writes, decays = _sum_chunk_writes(log_decays, write_gates, values, start_counts == start_counts[:, -1:])
    has_start = start_counts[:, -1, None, None] > 0
    states = writes + decays * has_start * initial_state
    decays = decays * ~has_start
    distance = 1
    while distance * _CHUNK_LENGTH < span:
        states = states + decays * _shift_chunks(states, distance)
        decays = decays * _shift_chunks(decays, distance)
        distance *= 2
    return states


def scan_memory(
    gates: Tensor, values: Tensor, initial_state: Tensor, first_moves: Tensor, last_moves: Tensor, span: int
) -> Tensor:
    """One scan over each game, in chunks of moves. A position then adds only the moves of its own chunk.

    Games must not overlap, and `span` must cover the longest.
    """
    gates = _split_into_chunks(gates.float())
    chunks = [functional.logsigmoid(-gates).sum(2), gates[:, :, 1:].sigmoid(), _split_into_chunks(values.float())]
    chunk_states = _scan_chunks(chunks, initial_state, first_moves, span)

    chunk_indices = last_moves // _CHUNK_LENGTH
    move_indices = chunk_indices[:, None] * _CHUNK_LENGTH + torch.arange(_CHUNK_LENGTH, device=last_moves.device)
    mask = (move_indices >= first_moves[:, None]) & (move_indices <= last_moves[:, None])
    log_decays, write_gates, values = [each.index_select(0, chunk_indices) for each in chunks]
    writes, decays = _sum_chunk_writes(log_decays, write_gates, values, mask)
    starts_in_chunk = (first_moves >= move_indices[:, 0])[:, None, None]
    previous_states = chunk_states.index_select(0, (chunk_indices - 1).clamp(min=0))
    return writes + decays * torch.where(starts_in_chunk, initial_state, previous_states)


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor, addend: Tensor | None = None, has_activation: bool = False
) -> Tensor:
    """The activation is a squared ReLU."""
    y = functional.linear(x.mT, weight)
    y = y + bias.to(y.dtype)
    y = y if addend is None else y + addend.mT.to(y.dtype)
    y = y.relu() * y if has_activation else y
    return y.mT


def apply_rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x.mT, (x.shape[1],), eps=1e-5).mT


def _multiply_in_fp32(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return first.float() * second.float() * third.float()


class _ProductSum(Function):
    """Sums the broadcast product of three tensors over `dimensions`. Only for torch.compile, which does not store it.

    Each gradient is one more such sum. Autograd's own gradients would share intermediates of the product's size.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext, first: Tensor, second: Tensor, third: Tensor, dimensions: tuple[int, ...]
    ) -> Tensor:
        ctx.save_for_backward(first, second, third)
        return _multiply_in_fp32(first, second, third).sum(dimensions, keepdim=True).to(first.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        first, second, third = ctx.saved_tensors
        return (
            _multiply_in_fp32(grad_output, second, third).sum_to_size(first.shape).to(first.dtype),
            _multiply_in_fp32(grad_output, third, first).sum_to_size(second.shape).to(second.dtype),
            _multiply_in_fp32(grad_output, first, second).sum_to_size(third.shape).to(third.dtype),
            None,
        )


def _should_fuse(heads: Tensor) -> bool:
    return torch.compiler.is_compiling() and heads.shape[2] <= _MAX_FUSED_HEAD_SIZE


def compute_pair_scores(
    query: Tensor, key: Tensor, tables: Tensor, addend: Tensor | None = None, has_activation: bool = False
) -> Tensor:
    """The activation is a sigmoid."""
    query = query.unflatten(1, (len(tables), -1))  # (positions, heads, head size, slots)
    key = key.unflatten(1, (len(tables), -1))
    if _should_fuse(query):  # the product is (positions, heads, head size, query slots, key slots)
        y = _ProductSum.apply(query[..., None], key[..., None, :], tables[None, :, None], (1, 2)).flatten(0, 2)
    else:
        y = (query.mT @ key * tables.to(query.dtype)).sum(1)
    y = y if addend is None else y + addend
    return y.sigmoid().to(query.dtype) if has_activation else y.float()


def apply_attention(weights: Tensor, tables: Tensor, values: Tensor) -> Tensor:
    values = values.unflatten(1, (len(tables), -1))  # (positions, heads, head size, slots)
    if _should_fuse(values):
        y = _ProductSum.apply(values[..., None], weights[:, None, None], tables[None, :, None], (3,)).squeeze(3)
    else:
        y = values @ (weights[:, None].to(values.dtype) * tables.to(values.dtype))
    return y.flatten(1, 2)

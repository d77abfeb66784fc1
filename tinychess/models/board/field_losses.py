"""The losses of the heads that predict latent fields, and of the head that writes SAN."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from tinychess.models.board.batches import BoardBatch
from tinychess.models.board.modeling import (
    PROMOTION_COUNT,
    SLOT_COUNT,
    UCI_GROUP_COUNT,
    UCI_PAIR_COUNT,
    BoardModel,
    FieldReader,
    SanReader,
    SlotContents,
    UciReader,
)
from tinychess.rules.moves import parse_uci

_WHITE_ROOK = 3
_BLACK_ROOK = 9
_FIRST_CASTLING_ROOK = 13  # of `BoardBatch.pieces`
_CONTENT_WEIGHT = 4.0  # that loss is a mean over the slots, of which few are hard
_GATE_WEIGHT = 0.5  # that loss is a sum over two gates


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over all leading dimensions. The classes are the last dimension."""
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def _compute_content_loss(reader: FieldReader, memory: Tensor, batch: BoardBatch) -> Tensor:
    """For each slot: whether it is occupied, and if so by which piece."""
    piece_logits, occupancy_logits = reader.compute_content_logits(memory)
    classes = batch.pieces.long()
    rooks = torch.where(classes == _FIRST_CASTLING_ROOK, _WHITE_ROOK, _BLACK_ROOK)
    pieces = torch.where(classes >= _FIRST_CASTLING_ROOK, rooks, classes - 1)
    piece_losses = functional.cross_entropy(piece_logits.float(), pieces, ignore_index=-1, reduction="none")
    occupancy_margins = (occupancy_logits[:, 1] - occupancy_logits[:, 0]).float()
    return piece_losses.mean() + functional.binary_cross_entropy_with_logits(occupancy_margins, (classes > 0).float())


def compute_gate_loss(model: BoardModel, gates: Tensor, batch: BoardBatch) -> Tensor:
    """Each move should open the erase gate of its source's slot, and the first write gate of its target's slot.

    Otherwise the memory often converges to adding and subtracting pieces, which cannot remove a captured one.
    """
    is_square = model.is_square_token(batch.ids)
    is_target = is_square & functional.pad(is_square[:-1], (1, 0))
    slots = (batch.ids - model.config.separator_id - 1).clamp(0, SLOT_COUNT - 1)
    logits = gates[batch.move_indices, is_target.long(), slots].float()
    token_losses = -functional.logsigmoid(logits) * is_square
    cumulative_losses = token_losses.new_zeros(len(gates)).index_add(0, batch.move_indices, token_losses).cumsum(0)
    # Each position takes the mean over its own moves, so that splitting a batch does not change the loss.
    position_losses = cumulative_losses[batch.last_moves] - cumulative_losses[batch.first_moves]
    return (position_losses / (batch.last_moves - batch.first_moves).clamp(min=1)).mean()


def _compute_pointer_loss(model: BoardModel, contents: SlotContents, batch: BoardBatch) -> Tensor:
    reader = cast(SanReader, model.reader)
    pointer = reader.pointer
    sources, targets, parities = batch.san_moves[:, :, :3].unbind(2)
    symbols = reader.encode_symbols(batch.san_ids).any(2).to(pointer.hidden.weight.dtype)
    context = contents.occupancy @ model.context().detach().flatten(1)
    context = context.unflatten(1, (SLOT_COUNT, SLOT_COUNT)).mT.take_along_dim(targets[..., None], 1)
    hidden = pointer.embed_symbols(symbols, parities)
    source_loss = _compute_cross_entropy(pointer(symbols, hidden, targets, contents.pieces, context), sources)
    names_target = model.is_square_token(batch.san_ids).any(2)
    target_losses = functional.cross_entropy(pointer.target(hidden).mT.float(), targets, reduction="none")
    return source_loss + (target_losses * ~names_target).mean()


def _compute_writer_loss(reader: SanReader, contents: SlotContents, batch: BoardBatch) -> Tensor:
    """The writer is given the true legal moves, in place of those that the legality head predicts."""
    sources, targets, _, *choices = batch.san_moves.unbind(2)
    legality = batch.legal_targets[:, None] >> targets[..., None] & 1
    logits = reader.writer(contents, sources, targets, legality)
    return torch.stack(list(map(_compute_cross_entropy, logits, choices))).sum()


class FieldLoss(nn.Module):
    """It has no parameters: the heads that it trains are part of the model."""

    group_squares: Tensor

    def __init__(self, model: BoardModel, tokens: Sequence[str]) -> None:
        super().__init__()
        self.names = ("fields", "sources", "spelling") if model.config.scheme == "san" else ("fields",)
        if model.config.scheme == "uci":
            group_tokens = tokens[model.config.separator_id + UCI_PAIR_COUNT :: PROMOTION_COUNT][:UCI_GROUP_COUNT]
            squares = [(move & 63, move >> 6 & 63) for move in map(parse_uci, group_tokens)]
            self.register_buffer("group_squares", torch.tensor(squares), persistent=False)

    def forward(self, model: BoardModel, memory: Tensor, gates: Tensor, batch: BoardBatch) -> Tensor:
        """One term for each of `names`. Only the first has a gradient for the memory."""
        reader = cast(FieldReader, model.reader)
        field_loss = _CONTENT_WEIGHT * _compute_content_loss(reader, memory, batch)
        field_loss = field_loss + _GATE_WEIGHT * compute_gate_loss(model, gates, batch)
        if model.config.scheme == "uci":
            logits = cast(UciReader, reader).group_squares.weight.unflatten(1, (2, SLOT_COUNT))
            field_loss = field_loss + _compute_cross_entropy(logits, self.group_squares)
        if model.config.scheme != "san":
            return field_loss[None]
        contents = SlotContents._make(field.detach() for field in reader.read_slots(memory))
        pointer_loss = _compute_pointer_loss(model, contents, batch)
        writer_loss = _compute_writer_loss(cast(SanReader, reader), contents, batch)
        return torch.stack([field_loss, pointer_loss, writer_loss])

"""The definition of the losses on the trunk's outputs, in torch. `loss_kernels` is their CPU kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tinychess.models.board.batches import BoardBatch

# The columns of the loss terms and of their weights, (positions, TERM_COUNT).
TERM_COUNT = 8
LEGALITY, MASS, CHOICE, MATERIAL, MATES, PROMOTION, MAPS, VALUE = range(TERM_COUNT)
PROMOTION_SMOOTHING = 0.02  # keeps all four promotions possible, and is too small to outweigh the played ones


def _unpack_bitboards(bitboards: Tensor) -> Tensor:
    return (bitboards[..., None] >> torch.arange(64, device=bitboards.device) & 1).bool()


def _compute_pair_losses(legality: Tensor, preference: Tensor, batch: BoardBatch) -> list[Tensor]:
    """The terms LEGALITY to MATES. The last three are computed among the legal moves.

    CHOICE is the cross-entropy to the target pairs, or without any to the uniform distribution.
    """
    is_legal = _unpack_bitboards(batch.legal_targets).flatten(1)
    legality = legality.flatten(1).float()
    preference = preference.flatten(1).float()
    legality_loss = functional.binary_cross_entropy_with_logits(legality, is_legal.float(), reduction="none").sum(1)
    move_logits = preference + functional.logsigmoid(legality)
    mass_loss = move_logits.logsumexp(1) - move_logits.masked_fill(~is_legal, -math.inf).logsumexp(1)

    played_logits = (preference.gather(1, batch.target_pairs) * batch.target_probabilities).sum(1)
    target_logits = torch.where(
        batch.played_moves >= 0, played_logits, (preference * is_legal).sum(1) / is_legal.sum(1)
    )
    legal_normalizer = preference.masked_fill(~is_legal, -math.inf).logsumexp(1)
    losses = [legality_loss, mass_loss, legal_normalizer - target_logits]
    if not batch.best_move_masks.shape[1]:
        return [*losses, torch.zeros_like(mass_loss), torch.zeros_like(mass_loss)]
    is_best = _unpack_bitboards(batch.best_move_masks).flatten(2)  # (positions, material and mates, pairs)
    best_normalizers = preference[:, None].masked_fill(~is_best, -math.inf).logsumexp(2)
    return [*losses, *(legal_normalizer - best_normalizers.T)]


def _compute_promotion_loss(logits: Tensor, batch: BoardBatch) -> Tensor:
    """The target of each piece that can move: no promotion, or the played promotion, or else any of the four."""
    log_probabilities = logits.float().log_softmax(1)
    played_pieces = (batch.played_moves >> 12).clamp(min=1) - 1
    is_played_source = (batch.played_moves & 63)[:, None] == torch.arange(64, device=logits.device)
    is_played_promotion = (played_pieces > 0)[:, None] & is_played_source
    played_terms = log_probabilities.gather(1, played_pieces[:, None, None].expand(-1, 1, 64))[:, 0]
    any_piece_terms = log_probabilities[:, 1:].logsumexp(1) + PROMOTION_SMOOTHING * log_probabilities[:, 1:].mean(1)
    promotion_terms = torch.where(is_played_promotion, played_terms, any_piece_terms)
    terms = torch.where(_unpack_bitboards(batch.promoting_pawns), promotion_terms, log_probabilities[:, 0])
    return -(terms * (batch.legal_targets != 0)).sum(1)


def _compute_map_loss(logits: Tensor, batch: BoardBatch) -> Tensor:
    targets = _unpack_bitboards(batch.square_maps).float()
    return functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none").mean((1, 2))


def _compute_value_loss(value: Tensor | None, batch: BoardBatch) -> Tensor:
    if value is None:
        return torch.zeros_like(batch.expected_scores)
    logits = value.float().mean((1, 2))
    losses = functional.binary_cross_entropy_with_logits(logits, batch.expected_scores, reduction="none")
    return losses * (batch.expected_scores >= 0)


@dataclass
class TrunkLoss:
    """The loss of one batch as a function of the trunk's outputs. A traced graph records a call to it as one node."""

    batch: BoardBatch
    term_weights: Tensor  # (positions, TERM_COUNT)

    def __call__(
        self, legality: Tensor, preference: Tensor, promotion: Tensor, maps: Tensor, value: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum, and the detached terms."""
        columns = [
            *_compute_pair_losses(legality, preference, self.batch),
            _compute_promotion_loss(promotion, self.batch),
            _compute_map_loss(maps, self.batch),
            _compute_value_loss(value, self.batch),
        ]
        terms = torch.stack(columns, 1)
        return (terms * self.term_weights).sum(), terms.detach()

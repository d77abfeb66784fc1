"""`TrunkLoss` fused with a slot program: each chunk runs forward, loss and backward while it is in the cache.

Each loss kernel writes its terms, and the weighted gradient of its logits. All arrays start at the chunk's positions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinychess.kernels.parallel import view_as_array
from tinychess.kernels.simd import (
    STRIP_SIZE,
    Vector,
    broadcast_scalar,
    broadcast_strip,
    exp,
    load_row,
    load_strip,
    log1p,
    maximum,
    reduce_max,
    reduce_sum,
    select_if_less,
    store_row,
    unpack_bits,
)
from tinychess.kernels.slot_fusion import FusedProgram, allocate_gradients, view_as_arrays
from tinychess.kernels.slot_kernels import CHUNK_SIZE
from tinychess.kernels.slot_operations import AutogradContext
from tinychess.kernels.slot_program import Arrays, Gradients, Program, backward_chunk, forward_chunk, get_activation
from tinychess.models.board.losses import (
    CHOICE,
    LEGALITY,
    MAPS,
    MASS,
    MATERIAL,
    MATES,
    PROMOTION,
    PROMOTION_SMOOTHING,
    VALUE,
    TrunkLoss,
)
from tinychess.rules.bitboards import clear_lowest_bit, find_lowest_square
from tinychess.utils.jit import jit, jit_inner, jit_loop

Array = np.ndarray
_PAIR_COUNT = 64 * 64
_MAX_LEGAL_PAIRS = 256


class _Labels(NamedTuple):
    """Fields of `BoardBatch`, and the weights of the terms."""

    legal_targets: Array
    best_move_masks: Array
    played_moves: Array
    promoting_pawns: Array
    square_maps: Array
    target_pairs: Array
    target_probabilities: Array
    expected_scores: Array
    term_weights: Array


class _Scratch(NamedTuple):
    """One element for each legal pair of one position."""

    pairs: Array  # 64 x from + to
    move_odds: Array  # the move logit, and later its exponential
    illegal_probabilities: Array
    preference_odds: Array


@jit
def _slice_labels(labels: _Labels, start: int) -> _Labels:
    return _Labels(
        labels.legal_targets[start:],
        labels.best_move_masks[start:],
        labels.played_moves[start:],
        labels.promoting_pawns[start:],
        labels.square_maps[start:],
        labels.target_pairs[start:],
        labels.target_probabilities[start:],
        labels.expected_scores[start:],
        labels.term_weights[start:],
    )


@jit_inner
def _compute_logistic(logits: Vector) -> tuple[Vector, Vector]:
    """Return sigmoid(logits), and softplus(logits) - relu(logits)."""
    exponential = exp(0 - maximum(logits, 0 - logits))
    return select_if_less(logits, 0, exponential, 1) / (1 + exponential), log1p(exponential)


@jit_inner
def _list_legal_pairs(legal_targets: Array, pairs: Array) -> int:
    count = 0
    for source in range(64):
        bitboard = legal_targets[source]
        while bitboard:
            pairs[count] = 64 * source + find_lowest_square(bitboard)
            bitboard = clear_lowest_bit(bitboard)
            count += 1
    return count


@jit_inner
def _get_pair_bit(bitboards: Array, pair: int) -> int:
    return bitboards[pair >> 6] >> (pair & 63) & 1


@jit_loop
def _compute_pair_losses(
    logits: tuple[Array, Array], gradients: tuple[Array, Array], labels: _Labels, terms: Array, scratch: _Scratch
) -> None:
    legality, preference = logits  # (positions, pairs)
    grad_legality, grad_preference = gradients
    pairs, move_odds, illegal_probabilities, preference_odds = scratch
    for position in range(len(legality)):
        weights = labels.term_weights[position]
        legal_count = _list_legal_pairs(labels.legal_targets[position], pairs)
        offsets = range(position * _PAIR_COUNT, (position + 1) * _PAIR_COUNT, STRIP_SIZE)

        # Until the third pass, grad_legality holds sigmoid(legality) and grad_preference holds the move logits.
        softplus_sums = broadcast_strip(0)
        lane_maxima = broadcast_strip(-1e30)
        for offset in offsets:
            legality_strip = load_strip(legality, offset)
            probabilities, softplus_excess = _compute_logistic(legality_strip)
            softplus_sums += maximum(legality_strip, 0) + softplus_excess
            move_logits = load_strip(preference, offset) - maximum(0 - legality_strip, 0) - softplus_excess
            lane_maxima = maximum(move_logits, lane_maxima)
            store_row(grad_legality, offset, probabilities)
            store_row(grad_preference, offset, move_logits)
        max_legal_logit = max_preference = -math.inf
        legality_sum = preference_sum = 0.0
        for index in range(legal_count):
            pair = pairs[index]
            move_odds[index] = grad_preference[position, pair]
            illegal_probabilities[index] = 1 - grad_legality[position, pair]
            max_legal_logit = max(max_legal_logit, move_odds[index])
            max_preference = max(max_preference, preference[position, pair])
            legality_sum += legality[position, pair]
            preference_sum += preference[position, pair]
        max_logit = reduce_max(lane_maxima)
        odds_sums = broadcast_strip(0)
        for offset in offsets:
            odds = exp(load_strip(grad_preference, offset) - max_logit)
            odds_sums += odds
            store_row(grad_preference, offset, odds)
        total_odds = reduce_sum(odds_sums)
        for offset in offsets:
            probabilities = load_strip(grad_legality, offset)
            grad_logits = load_strip(grad_preference, offset) * (weights[MASS] / total_odds)
            store_row(grad_legality, offset, probabilities * weights[LEGALITY] + grad_logits * (1 - probabilities))
            store_row(grad_preference, offset, grad_logits)

        # The remaining terms involve only the legal pairs.
        legal_odds = total_preference_odds = 0.0
        for index in range(legal_count):
            move_odds[index] = math.exp(move_odds[index] - max_legal_logit)
            legal_odds += move_odds[index]
            preference_odds[index] = math.exp(max(preference[position, pairs[index]] - max_preference, -600.0))
            total_preference_odds += preference_odds[index]
        is_uniform = labels.played_moves[position] < 0
        uniform_target = 1 / legal_count if is_uniform else 0.0
        for index in range(legal_count):
            grad_logit = weights[MASS] * move_odds[index] / legal_odds
            choice_error = preference_odds[index] / total_preference_odds - uniform_target
            grad_legality[position, pairs[index]] -= weights[LEGALITY] + grad_logit * illegal_probabilities[index]
            grad_preference[position, pairs[index]] += weights[CHOICE] * choice_error - grad_logit
        target_logit = preference_sum / legal_count if is_uniform else 0.0
        for line in range(labels.target_pairs.shape[1]):
            pair = labels.target_pairs[position, line]
            target_logit += labels.target_probabilities[position, line] * preference[position, pair]
            grad_preference[position, pair] -= weights[CHOICE] * labels.target_probabilities[position, line]

        terms[position, MATERIAL] = terms[position, MATES] = 0
        for mask_index in range(labels.best_move_masks.shape[1]):
            mask = labels.best_move_masks[position, mask_index]
            term = MATERIAL + mask_index
            best_odds = 0.0
            for index in range(legal_count):
                best_odds += preference_odds[index] * _get_pair_bit(mask, pairs[index])
            for index in range(legal_count):
                difference = 1 / total_preference_odds - _get_pair_bit(mask, pairs[index]) / best_odds
                grad_preference[position, pairs[index]] += weights[term] * preference_odds[index] * difference
            terms[position, term] = math.log(total_preference_odds / best_odds)
        terms[position, LEGALITY] = reduce_sum(softplus_sums) - legality_sum
        terms[position, MASS] = max_logit + math.log(total_odds) - max_legal_logit - math.log(legal_odds)
        terms[position, CHOICE] = max_preference + math.log(total_preference_odds) - target_logit


@jit_loop
def _compute_promotion_loss(logits: Array, gradient: Array, labels: _Labels, terms: Array) -> None:
    for position in range(len(logits)):
        weight = labels.term_weights[position, PROMOTION]
        played_move = labels.played_moves[position]
        terms[position, PROMOTION] = 0
        for piece in range(5):
            store_row(gradient, (5 * position + piece) * 64, broadcast_scalar(0))
        for source in range(64):
            if not labels.legal_targets[position, source]:
                continue
            scores = logits[position, :, source]  # no promotion, then the four pieces
            max_score = max(scores[1], scores[2], scores[3], scores[4])
            piece_odds = math.exp(scores[1] - max_score)
            for piece in range(2, 5):
                piece_odds += math.exp(scores[piece] - max_score)
            piece_normalizer = max_score + math.log(piece_odds)
            normalizer = max(piece_normalizer, scores[0]) + math.log1p(math.exp(-abs(piece_normalizer - scores[0])))
            can_promote = labels.promoting_pawns[position] >> source & 1
            target_piece = max(played_move >> 12, 1) - 1 if can_promote and played_move & 63 == source else 0
            if can_promote and not target_piece:
                for piece in range(5):
                    piece_probability = math.exp(min(scores[piece] - piece_normalizer, 0))
                    target = piece_probability + PROMOTION_SMOOTHING / 4 if piece else 0.0
                    probability = math.exp(scores[piece] - normalizer)
                    gradient[position, piece, source] = weight * ((1 + PROMOTION_SMOOTHING) * probability - target)
                mean_score = (scores[1] + scores[2] + scores[3] + scores[4]) / 4
                smoothing_loss = PROMOTION_SMOOTHING * (normalizer - mean_score)
                terms[position, PROMOTION] += normalizer - piece_normalizer + smoothing_loss
            else:
                for piece in range(5):
                    target = 1.0 if piece == target_piece else 0.0
                    gradient[position, piece, source] = weight * (math.exp(scores[piece] - normalizer) - target)
                terms[position, PROMOTION] += normalizer - scores[target_piece]


@jit_loop
def _compute_map_loss(logits: Array, gradient: Array, labels: _Labels, terms: Array) -> None:
    map_count = labels.square_maps.shape[1]
    for position in range(len(logits)):
        weight = labels.term_weights[position, MAPS] / (64 * map_count)
        losses = broadcast_scalar(0)
        for map_index in range(map_count):
            offset = (position * map_count + map_index) * 64
            row = load_row(logits, offset)
            targets = unpack_bits(labels.square_maps[position, map_index])
            probabilities, softplus_excess = _compute_logistic(row)
            losses += maximum(row, 0) + softplus_excess - row * targets
            store_row(gradient, offset, (probabilities - targets) * weight)
        terms[position, MAPS] = reduce_sum(losses) / (64 * map_count)


@jit_loop
def _compute_value_loss(value: Array, gradient: Array, labels: _Labels, terms: Array) -> None:
    for position in range(len(value)):
        expected_score = labels.expected_scores[position]
        grad_logit = 0.0
        if expected_score >= 0:
            logit = reduce_sum(load_row(value, 64 * position)) / 64
            softplus = max(logit, 0) + math.log1p(math.exp(-abs(logit)))
            terms[position, VALUE] = softplus - logit * expected_score
            grad_logit = labels.term_weights[position, VALUE] * (math.exp(logit - softplus) - expected_score)
        store_row(gradient, 64 * position, broadcast_scalar(grad_logit / 64))


@jit
def _get_trunk_outputs(program: Program, workspace: Array, count: int) -> tuple[Array, Array, Array, Array, Array]:
    """In the order of `TrunkLoss`'s arguments. Without a value head, the last is empty."""
    indices = program.output_indices
    return (
        get_activation(program, workspace, indices[0], count),
        get_activation(program, workspace, indices[1], count),
        get_activation(program, workspace, indices[2], count),
        get_activation(program, workspace, indices[3], count),
        get_activation(program, workspace, indices[4], count),
    )


@jit
def _run_training_pass(
    program: Program,
    inputs: Arrays,
    workspaces: tuple[Array, Array],
    labels: _Labels,
    terms: Array,
    gradients: Gradients,
    needs_gradients: bool,
) -> None:
    """The caller fills `terms` with zeros."""
    workspace, grad_workspace = workspaces
    size = _MAX_LEGAL_PAIRS
    scratch = _Scratch(np.empty(size, np.int64), np.empty(size), np.empty(size), np.empty(size))
    for start in range(0, len(terms), CHUNK_SIZE):
        count = min(CHUNK_SIZE, len(terms) - start)
        forward_chunk(program, inputs, start, count, workspace)
        legality, preference, promotion, maps, value = _get_trunk_outputs(program, workspace, count)
        grad_outputs = _get_trunk_outputs(program, grad_workspace, count)
        grad_legality, grad_preference, grad_promotion, grad_maps, grad_value = grad_outputs
        chunk_labels = _slice_labels(labels, start)
        chunk_terms = terms[start:]
        pair_logits = legality.reshape(count, -1), preference.reshape(count, -1)
        pair_gradients = grad_legality.reshape(count, -1), grad_preference.reshape(count, -1)
        _compute_pair_losses(pair_logits, pair_gradients, chunk_labels, chunk_terms, scratch)
        _compute_promotion_loss(promotion, grad_promotion, chunk_labels, chunk_terms)
        _compute_map_loss(maps, grad_maps, chunk_labels, chunk_terms)
        _compute_value_loss(value, grad_value, chunk_labels, chunk_terms)
        if needs_gradients:
            backward_chunk(program, start, count, workspace, grad_workspace, gradients)


class _LossContext(AutogradContext):
    gradients: list[Tensor]


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _LossContext, program: FusedProgram, loss: TrunkLoss, needs_gradients: bool, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        weights, tables, *inputs = tensors
        ctx.gradients, gradients = allocate_gradients(weights, tables, inputs)
        label_tensors = [*(getattr(loss.batch, name) for name in _Labels._fields[:-1]), loss.term_weights]
        terms = torch.zeros(loss.term_weights.shape)
        _run_training_pass(
            program.bind_weights(weights, tables),
            view_as_arrays(inputs),
            (program.allocate_workspace(), program.allocate_workspace()),
            _Labels(*view_as_arrays(label_tensors)),
            view_as_array(terms),
            gradients,
            needs_gradients,
        )
        ctx.mark_non_differentiable(terms)
        return (terms * loss.term_weights).sum(), terms

    @staticmethod
    def backward(ctx: _LossContext, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients = [gradient.mul_(grad_loss) for gradient in ctx.gradients]
        del ctx.gradients
        return None, None, None, *gradients


def compute_fused_loss(
    program: FusedProgram,
    loss: TrunkLoss,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    tables: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """`loss(*program(inputs, weights, tables))`, for a program whose five outputs are the arguments of `loss`."""
    program.require_input_shapes(inputs, len(loss.term_weights))
    return _FusedLoss.apply(program, loss, torch.is_grad_enabled(), *program.pack_weights(weights, tables), *inputs)

"""Batches for next-token models: games concatenated without padding, and the legal next tokens at every token."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from tinychess.games.games import Games, compute_offsets, concatenate_ranges
from tinychess.games.mix import GameSample
from tinychess.labels.position_labels import compute_position_labels, compute_sampling_weights, sample_positions
from tinychess.models.transformer.eviction_labels import list_superseded_moves
from tinychess.tokenizers.move_encoder import MoveEncoder
from tinychess.tokenizers.vocabulary import RESULT_TOKENS
from tinychess.utils.jit import jit

# Matrix libraries plan each new shape afresh, so the number of tokens is padded to a multiple of this.
_TOKEN_MULTIPLE = 32


class SequenceBatch(NamedTuple):
    ids: Tensor  # (padded token count,)
    position_ids: Tensor  # (padded token count,): each token's index in its game
    offsets: Tensor  # (game_count + 1,). The padding is a last game that has no targets.
    # One target for each token that may come next. An input token with no target has no loss.
    target_positions: Tensor  # (target_count,): indices into `ids`
    target_ids: Tensor  # (target_count,)
    target_weights: Tensor  # (target_count,)
    importance: Tensor  # (padded token count,): the weight of the legal-mass loss
    probe_positions: Tensor  # (probe_count,): indices of tokens that end a move, where the probe predicts the board
    pieces: Tensor  # (probe_count, 64)
    evicted_moves: Tensor  # (padded token count, 2 or 0): at a move's last token, its `list_superseded_moves`; else -1
    max_length: int
    probe_divisor: float | Tensor  # of the sum of the probe's losses
    loss_weight: int | Tensor  # the number of input tokens that have a target
    trained_move_count: int
    token_count: int

    @property
    def has_fixed_shape(self) -> bool:
        """Whether `SequenceBatchLayout` has padded it."""
        return isinstance(self.loss_weight, Tensor)


@jit
def _list_legal_tokens(
    token_table: np.ndarray,
    legal_moves: np.ndarray,
    legal_offsets: np.ndarray,
    played_moves: np.ndarray,
    prompt_ends: np.ndarray,
    is_human: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At each token of each played move, list the tokens that continue a legal move, as (positions, ids, weights).

    A token's weight is its fraction of the legal moves that remain, or in a human game 1 if it was played and else 0.
    Moves are row indices of `token_table`. `legal_moves` is overwritten.
    """
    capacity = len(legal_moves) * token_table.shape[1]
    positions = np.empty(capacity, np.int64)
    token_ids = np.empty(capacity, np.int64)
    weights = np.empty(capacity, np.float32)
    target_count = 0
    latest_targets = np.empty(token_table.max() + 1, np.int64)  # for each token id, the index of its latest target
    for token_id in range(len(latest_targets)):
        latest_targets[token_id] = -1
    for move_index in range(len(played_moves)):
        start = legal_offsets[move_index]
        candidate_count = legal_offsets[move_index + 1] - start  # legal moves that begin with the tokens so far
        for depth in range(token_table.shape[1]):
            played_id = token_table[played_moves[move_index], depth]
            if played_id < 0:
                break
            first_target = target_count
            matching_count = 0
            for candidate in range(start, start + candidate_count):
                token_id = token_table[legal_moves[candidate], depth]
                if token_id < 0:
                    continue
                if latest_targets[token_id] < first_target:
                    latest_targets[token_id] = target_count
                    positions[target_count] = prompt_ends[move_index] - 1 + depth
                    token_ids[target_count] = token_id
                    weights[target_count] = 0
                    target_count += 1
                weights[latest_targets[token_id]] += 1 / candidate_count
                if token_id == played_id:
                    legal_moves[start + matching_count] = legal_moves[candidate]
                    matching_count += 1
            if is_human[move_index]:
                for target in range(first_target, target_count):
                    weights[target] = token_ids[target] == played_id
            candidate_count = matching_count
    return positions[:target_count], token_ids[:target_count], weights[:target_count]


def _truncate_games(games: Games, move_encoder: MoveEncoder, context: int) -> Games:
    """Cut each game after the last move whose tokens all fit `context`."""
    _, offsets, prompt_ends = move_encoder.encode_games(games)
    game_indices = games.list_positions().game_indices
    position_counts = np.bincount(game_indices, prompt_ends - offsets[game_indices] <= context + 1, len(games))
    return games.take(np.arange(len(games)), position_counts.astype(np.int64) - 1)


def _get_ending_ids(games: Games, move_encoder: MoveEncoder, has_ending: np.ndarray) -> np.ndarray:
    """Return (game_count, 2): the result token and EOS of each game, or -1 where there is none."""
    result_ids = np.array([-1, *(move_encoder.token_to_id.get(token, -1) for token in RESULT_TOKENS)])
    eos_ids = np.full(len(games), move_encoder.tokenizer.eos_token_id)
    return np.where(has_ending[:, None], np.stack([result_ids[games.info["result"]], eos_ids], 1), -1)


def build_sequence_batch(
    sample: GameSample,
    move_encoder: MoveEncoder,
    *,
    context: int,
    legal_sets: bool,
    end_token: bool,
    target_weights: tuple[float, float],
    emphases: tuple[float, float],
    probes_per_game: int,
    rng: np.random.Generator,
    with_evictions: bool = False,
) -> SequenceBatch:
    """Without `legal_sets`, a human game's only target at a token is the token that was played.

    `target_weights` is the sum of the weights of a token's targets: in a human game, and in any other.
    `emphases` are those of `compute_sampling_weights`, in the same order.
    """
    games = _truncate_games(sample.games, move_encoder, context)
    positions = games.list_positions()
    ids, offsets, prompt_ends = move_encoder.encode_games(games)

    # Append the ending tokens to each complete game that has room for them.
    is_whole_game = sample.is_complete & (games.lengths == sample.games.lengths)
    ending_ids = _get_ending_ids(games, move_encoder, end_token & is_whole_game & (np.diff(offsets) + 2 <= context))
    ending_counts = (ending_ids >= 0).sum(1)
    ids = np.insert(ids, np.repeat(offsets[1:], ending_counts), ending_ids[ending_ids >= 0])
    shifts = compute_offsets(ending_counts)
    prompt_ends = prompt_ends + shifts[positions.game_indices]
    offsets = offsets + shifts

    # List the targets of the moves, then those of the endings.
    has_move = positions.plies < games.lengths[positions.game_indices]
    is_human = sample.is_human[positions.game_indices[has_move]]
    played_moves = move_encoder.get_row_indices(games.annotated_moves)
    if legal_sets or not is_human.all():
        annotated_moves, legal_offsets = positions[has_move].list_legal_moves(annotated=True)
        legal_moves = move_encoder.get_row_indices(annotated_moves)
    else:
        legal_moves = played_moves.copy()
        legal_offsets = np.arange(len(played_moves) + 1)
    target_positions, target_ids, weights = _list_legal_tokens(
        move_encoder.output_table, legal_moves, legal_offsets, played_moves, prompt_ends[has_move], is_human
    )
    target_move_indices = np.searchsorted(prompt_ends[has_move] - 1, target_positions, "right") - 1
    weights *= sample.compute_target_mask(positions)[has_move][target_move_indices]
    ending_positions = concatenate_ranges(offsets[1:] - ending_counts, ending_counts)
    target_positions = np.append(target_positions, ending_positions - 1)
    target_ids = np.append(target_ids, ids[ending_positions])
    weights = np.append(weights, np.ones(len(ending_positions), np.float32))
    target_games = np.searchsorted(offsets, target_positions, "right") - 1
    weights *= np.where(sample.is_human, *target_weights).astype(np.float32)[target_games]

    # A game's last token is only a target. Removing those shifts each index by the index of its game.
    input_ids = np.delete(ids, offsets[1:] - 1)
    lengths = np.diff(offsets) - 1
    target_positions -= target_games
    last_prompt_tokens = prompt_ends - 1 - positions.game_indices

    probed = sample_positions(games, probes_per_game, np.ones(len(positions)), rng)
    probed = probed[has_move[probed]]

    padding = -len(input_ids) % _TOKEN_MULTIPLE
    if padding:
        lengths = np.append(lengths, padding)
    importance = np.pad(np.ones(len(input_ids), np.float32), (0, padding))
    move_lengths = move_encoder.token_counts[played_moves]
    game_emphases = np.where(sample.is_human, *emphases)
    if game_emphases.any():
        move_weights = compute_sampling_weights(games, game_emphases)[has_move]
        importance[concatenate_ranges(last_prompt_tokens[has_move], move_lengths)] = np.repeat(
            move_weights, move_lengths
        )

    evicted_moves = np.full((len(input_ids) + padding, 2 if with_evictions else 0), -1)
    if with_evictions:
        follows_move = positions.plies > 0
        has_next_token = (has_move | (ending_counts > 0)[positions.game_indices])[follows_move]
        superseded_moves = list_superseded_moves(games.annotated_moves, games.offsets)
        evicted_moves[last_prompt_tokens[follows_move][has_next_token]] = superseded_moves[has_next_token]

    return SequenceBatch(
        ids=from_numpy(np.pad(input_ids, (0, padding))),
        position_ids=from_numpy(concatenate_ranges(np.zeros_like(lengths), lengths)),
        offsets=from_numpy(compute_offsets(lengths)),
        target_positions=from_numpy(target_positions),
        target_ids=from_numpy(target_ids),
        target_weights=from_numpy(weights),
        importance=from_numpy(importance),
        probe_positions=from_numpy(last_prompt_tokens[probed]),
        pieces=from_numpy(compute_position_labels(positions[probed]).pieces),
        evicted_moves=from_numpy(evicted_moves),
        max_length=int(lengths.max()),
        probe_divisor=max(1, 64 * len(probed)),
        loss_weight=int(move_lengths.sum() + ending_counts.sum()),
        trained_move_count=len(played_moves),
        token_count=len(input_ids),
    )

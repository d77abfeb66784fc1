"""Batches for the board family: whole games for the memory, and a sample of their positions for the trunk."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from tinychess.games.games import BLACK_WINS, DRAW, UNKNOWN_RESULT, Games, Positions, compute_offsets
from tinychess.games.mix import GameSample
from tinychess.labels.position_labels import compute_position_labels, compute_sampling_weights, sample_positions
from tinychess.labels.targets import LINE_COUNT, compute_expected_scores, compute_move_probabilities
from tinychess.models.board.field_labels import SanLabels, compute_san_labels, encode_field_rows, sample_legal_moves
from tinychess.models.board.modeling import BoardModel
from tinychess.models.board.settings import LATENT_FIELD_TOKENIZERS, BoardBatchSettings, BoardTrainingSettings
from tinychess.rules import situations
from tinychess.rules.moves import NO_MOVE, PIECE_SHIFT
from tinychess.tokenizers.move_encoder import MoveEncoder
from tinychess.tokenizers.setups import encode_placements
from tinychess.tokenizers.vocabulary import SETUP_TOKEN

_NO_SETUP = -1
_SETUP_EMPHASIS = 6.0  # how much likelier a set-up position is to be sampled than a position that follows it
_MASKED_WEIGHT = 1e-6  # of a position with no move to learn; not 0, since a set-up game may have no other
_FLIP_RANKS = 56 | 56 << 6  # XOR with a move reverses the ranks of both its squares
_UNKNOWN_SCORE = -1.0


class BoardBatch(NamedTuple):
    ids: Tensor  # (tokens,): with latent fields, the ids that the memory reads, which include the true fields
    move_indices: Tensor  # (tokens,): the model's `number_moves(ids)`
    first_moves: Tensor  # (positions,): the move index of the game's header
    last_moves: Tensor  # (positions,)
    played_moves: Tensor  # these six are `_Targets`
    target_pairs: Tensor
    target_probabilities: Tensor
    choice_weights: Tensor
    expected_scores: Tensor
    is_black_turn: Tensor
    legal_targets: Tensor  # these five are `PositionLabels`
    best_move_masks: Tensor
    promoting_pawns: Tensor
    pieces: Tensor
    square_maps: Tensor
    san_moves: Tensor  # these two are `SanLabels`
    san_ids: Tensor
    move_count: int
    span: int  # at least the length of the longest game, in moves
    token_count: int  # the tokenizer's, without padding

    @property
    def loss_weight(self) -> int:
        return len(self.first_moves)

    @property
    def trained_move_count(self) -> int:
        return len(self.first_moves)


class _Targets(NamedTuple):
    played_moves: np.ndarray  # int64 (positions,): the move that a human or the engine chose, or NO_MOVE
    target_pairs: np.ndarray  # int64 (positions, LINE_COUNT): 64 x from + to
    target_probabilities: np.ndarray  # float32 (positions, LINE_COUNT): they sum to 1, or to 0 with NO_MOVE
    choice_weights: np.ndarray  # float32 (positions,): the weight of the cross-entropy to those pairs
    expected_scores: np.ndarray  # float32 (positions,): for the side to move, or _UNKNOWN_SCORE
    is_black_turn: np.ndarray  # bool (positions,)


def _get_start_indices(games: Games) -> np.ndarray:
    """The index of each game's start position in `games.list_positions()`."""
    return games.offsets[:-1] + np.arange(len(games))


def _draw_color_flips(is_labelled: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    if not is_labelled.any():
        return is_labelled
    return is_labelled & (rng.random(len(is_labelled)) < share)


def _flip_annotated_moves(annotated_moves: np.ndarray) -> np.ndarray:
    is_black = (annotated_moves >> PIECE_SHIFT & 15) >= 6
    return (annotated_moves ^ _FLIP_RANKS) + (np.where(is_black, -6, 6) << PIECE_SHIFT)


def _draw_setup_plies(games: Games, share: float, rng: np.random.Generator) -> np.ndarray:
    """For each game: the ply whose position replaces the moves before it, or _NO_SETUP."""
    if not share:
        return np.full(len(games), _NO_SETUP)
    plies = np.where(rng.random(len(games)) < share, rng.integers(games.lengths), _NO_SETUP)
    # A list of pieces cannot express an en passant right. The double step follows it as an ordinary move.
    setup_situations = games.position_summary.situations[_get_start_indices(games) + plies.clip(0)]
    allows_en_passant = setup_situations & situations.EN_PASSANT_ALLOWED != 0
    return plies - allows_en_passant


def _sample_by_length(
    weights: np.ndarray, sources: np.ndarray, position_counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sorted indices into `weights`. The positions whose entry of `sources` is s get `position_counts[s]` of them."""
    source_totals = np.bincount(sources, weights, len(position_counts))
    cumulative = np.cumsum(weights * position_counts[sources] / source_totals[sources])
    count = position_counts.sum()
    return np.searchsorted(cumulative, (np.arange(count) + rng.uniform(0.001, 0.999)) * (cumulative[-1] / count))


class _GameVariants(NamedTuple):
    """How each game of a sample is presented."""

    is_labelled: np.ndarray
    is_flipped: np.ndarray
    setup_plies: np.ndarray


def _sample_position_indices(
    sample: GameSample,
    all_positions: Positions,
    variants: _GameVariants,
    settings: BoardBatchSettings,
    rng: np.random.Generator,
) -> np.ndarray:
    games = sample.games
    start_indices = _get_start_indices(games)
    # Emphasis would skew the distribution of the moves of humans and of the engine.
    is_generated = ~(sample.is_human | variants.is_labelled)
    weights = compute_sampling_weights(games, settings.emphasis * is_generated)
    weights[(start_indices + games.lengths)[variants.is_labelled]] = 0  # the final position has no label
    weights[start_indices[variants.is_flipped]] = 0  # an empty prompt cannot show that Black moves first
    weights[~sample.compute_target_mask(all_positions)] *= _MASKED_WEIGHT
    has_setup = variants.setup_plies != _NO_SETUP
    if has_setup.any():
        weights[all_positions.plies < variants.setup_plies[all_positions.game_indices]] = 0
        weights[(start_indices + variants.setup_plies)[has_setup]] *= _SETUP_EMPHASIS
    if not settings.by_length:
        return sample_positions(games, settings.positions, weights, rng)
    sources = sample.is_human + 2 * variants.is_labelled
    position_counts = np.bincount(sources) * settings.positions
    return _sample_by_length(weights, sources[all_positions.game_indices], position_counts, rng)


def _build_targets(
    sample: GameSample, positions: Positions, is_flipped: np.ndarray, settings: BoardTrainingSettings
) -> _Targets:
    game_indices = positions.game_indices
    info = sample.games.info[game_indices]
    is_human = sample.is_human[game_indices]
    if settings.data.labelled and settings.tokenizer.ratings:  # a prompt with no rating selects the engine's move
        is_human = is_human & ((info["white_rating"] > 0) | (info["black_rating"] > 0))
    played_moves = np.where(is_human, positions.get_played_moves(), NO_MOVE).astype(np.int64)
    has_move = played_moves != NO_MOVE
    target_moves = np.zeros((len(positions), LINE_COUNT), np.int64)
    target_moves[:, 0] = np.maximum(played_moves, 0)
    probabilities = np.zeros(target_moves.shape, np.float32)
    probabilities[:, 0] = has_move
    choice_weights = np.where(has_move, settings.loss.imitation, settings.loss.uniform).astype(np.float32)

    side_to_move_won = (info["result"] == BLACK_WINS) == (positions.plies % 2 == 1)
    expected_scores = np.where(info["result"] == DRAW, 0.5, side_to_move_won).astype(np.float32)
    expected_scores[~is_human | (info["result"] == UNKNOWN_RESULT)] = _UNKNOWN_SCORE

    if sample.labels is not None and sample.label_offsets is not None:
        rows = np.flatnonzero(sample.label_offsets[game_indices] >= 0)
        labels = sample.labels[sample.label_offsets[game_indices[rows]] + positions.plies[rows]]
        target_moves[rows] = labels["moves"] ^ np.where(is_flipped[game_indices[rows], None], _FLIP_RANKS, 0)
        played_moves[rows] = target_moves[rows, 0]
        probabilities[rows] = compute_move_probabilities(labels, settings.loss.engine_temperature)
        choice_weights[rows] = settings.loss.engine
        expected_scores[rows] = compute_expected_scores(labels)
    target_pairs = (target_moves & 63) * 64 + (target_moves >> 6 & 63)
    is_black_turn = (positions.plies % 2 == 1) != is_flipped[game_indices]
    return _Targets(played_moves, target_pairs, probabilities, choice_weights, expected_scores, is_black_turn)


class _TokenRows(NamedTuple):
    tokens: np.ndarray  # (rows, columns), padded with -1: one row for each header, placed piece and move
    header_rows: np.ndarray  # (games,)
    last_rows: np.ndarray  # for each of `games.list_positions()`


def _flip_selected_moves(annotated_moves: np.ndarray, offsets: np.ndarray, is_flipped: np.ndarray) -> np.ndarray:
    """Swap the colours of each run of moves, from one of `offsets` to the next, whose `is_flipped` is true."""
    if not is_flipped.any():
        return annotated_moves
    return np.where(np.repeat(is_flipped, np.diff(offsets)), _flip_annotated_moves(annotated_moves), annotated_moves)


def _encode_games(
    all_positions: Positions, moves: np.ndarray, variants: _GameVariants, encoder: MoveEncoder
) -> _TokenRows:
    """In a game with a set-up ply, the pieces of that position replace the annotated `moves` before it."""
    games = all_positions.games
    _, is_flipped, setup_plies = variants
    tokens = encoder.encode_position_rows(games, moves)
    header_rows = _get_start_indices(games)
    setup_games = np.flatnonzero(setup_plies != _NO_SETUP)
    if not len(setup_games):
        return _TokenRows(tokens, header_rows, np.arange(len(all_positions)))

    setups = Positions(games, setup_games, setup_plies[setup_games])
    pieces = compute_position_labels(setups, is_flipped=is_flipped).pieces
    placements = encode_placements(encoder, pieces, (setups.plies % 2 == 1) != is_flipped[setup_games])
    piece_counts = np.zeros(len(games), np.int64)
    piece_counts[setup_games] = np.count_nonzero(pieces, axis=1)
    tokens[header_rows[setup_games], -1] = encoder.token_to_id[SETUP_TOKEN]

    is_retained = (all_positions.plies == 0) | (all_positions.plies > setup_plies[all_positions.game_indices])
    retained_rows = np.cumsum(is_retained) - 1
    tokens = np.insert(tokens[is_retained], np.repeat(retained_rows[header_rows] + 1, piece_counts), placements, 0)
    inserted_counts = compute_offsets(piece_counts)
    last_rows = retained_rows + inserted_counts[1:][all_positions.game_indices]
    return _TokenRows(tokens, retained_rows[header_rows] + inserted_counts[:-1], last_rows)


def _build_san_labels(
    positions: Positions, pieces: np.ndarray, is_flipped: np.ndarray, encoder: MoveEncoder, rng: np.random.Generator
) -> SanLabels:
    legal_moves, offsets = positions.list_legal_moves(annotated=True)
    legal_moves = _flip_selected_moves(legal_moves, offsets, is_flipped[positions.game_indices])
    return compute_san_labels(sample_legal_moves(legal_moves, offsets, pieces, rng), encoder)


def build_board_batch(
    sample: GameSample,
    encoder: MoveEncoder,
    model: BoardModel,
    settings: BoardTrainingSettings,
    rng: np.random.Generator,
) -> BoardBatch:
    games = sample.games
    all_positions = games.list_positions()
    is_labelled = np.zeros(len(games), bool) if sample.label_offsets is None else sample.label_offsets >= 0
    is_flipped = _draw_color_flips(is_labelled, settings.data.color_flips, rng)
    variants = _GameVariants(is_labelled, is_flipped, _draw_setup_plies(games, settings.data.setups, rng))
    position_indices = _sample_position_indices(sample, all_positions, variants, settings.batch, rng)
    positions = all_positions[position_indices]

    moves = _flip_selected_moves(games.annotated_moves, games.offsets, is_flipped)
    rows = _encode_games(all_positions, moves, variants, encoder)
    token_count = int(np.count_nonzero(rows.tokens >= 0))
    if settings.tokenizer.name in LATENT_FIELD_TOKENIZERS:
        rows = rows._replace(tokens=encode_field_rows(rows.tokens, games, moves, model.config))
    is_token = rows.tokens >= 0
    ids = from_numpy(rows.tokens[is_token].astype(np.int64))
    move_indices = model.number_moves(ids)
    row_moves = move_indices.numpy()[is_token.sum(1).cumsum() - 1]  # the move index of each row's last token
    header_moves = row_moves[rows.header_rows]
    last_moves = row_moves[rows.last_rows[position_indices]]
    move_count = int(row_moves[-1]) + 1
    span = int(np.diff(header_moves, append=move_count).max())

    labels = compute_position_labels(positions, settings.loss.material + settings.loss.mates > 0, is_flipped)
    targets = _build_targets(sample, positions, is_flipped, settings)
    san_labels = SanLabels.create_empty(len(positions))
    if settings.tokenizer.name == "san":
        san_labels = _build_san_labels(positions, labels.pieces, is_flipped, encoder, rng)
    arrays = header_moves[positions.game_indices], last_moves, *targets, *labels, *san_labels
    return BoardBatch._make([ids, move_indices, *map(from_numpy, arrays), move_count, span, token_count])

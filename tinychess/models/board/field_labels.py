"""The true values of the latent fields, which training gives to the memory and uses as targets."""

from typing import NamedTuple

import numpy as np

from tinychess.games.games import Games
from tinychess.models.board.modeling import FIELD_OFFSET, PIECE_COUNT, SLOT_COUNT, BoardConfig
from tinychess.rules.moves import CAPTURE, DISAMBIGUATE_FILE, DISAMBIGUATE_RANK, KING, PAWN, PIECE_SHIFT
from tinychess.tokenizers.move_encoder import MoveEncoder

_SAN_MOVES_PER_POSITION = 4
# How much likelier a legal move is to be sampled than an ordinary one. SAN's exceptions are rare in uniform samples.
_FILE_WEIGHT = 8.0
_RANK_WEIGHT = 30.0
_SQUARE_WEIGHT = 200.0
_PAWN_CAPTURE_WEIGHT = 4.0
_EN_PASSANT_WEIGHT = 30.0
_CASTLING_WEIGHT = 20.0


class MoveParts(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    promotions: np.ndarray  # 0 for none, or 1 to 4
    pieces: np.ndarray  # 0 to 11: White's PNBRQK, then Black's

    @classmethod
    def unpack_moves(cls, annotated_moves: np.ndarray) -> "MoveParts":
        promotions = np.maximum((annotated_moves >> 12 & 7) - 1, 0)
        return cls(annotated_moves & 63, annotated_moves >> 6 & 63, promotions, annotated_moves >> PIECE_SHIFT & 15)

    def has_piece_type(self, piece_type: int) -> np.ndarray:
        return self.pieces % 6 == piece_type - 1


def _find_occupied_targets(annotated_moves: np.ndarray, parts: MoveParts) -> np.ndarray:
    """For consecutive moves: the captures, apart from those en passant, whose target a pawn has just passed."""
    is_pawn = parts.has_piece_type(PAWN)
    is_double_step = is_pawn & (np.abs(parts.targets - parts.sources) == 16)
    passed_squares = np.where(is_double_step, (parts.sources + parts.targets) // 2, -1)
    return (annotated_moves & CAPTURE != 0) & ~(is_pawn & (parts.targets == np.roll(passed_squares, 1)))


def encode_field_rows(
    token_rows: np.ndarray, games: Games, annotated_moves: np.ndarray, config: BoardConfig
) -> np.ndarray:
    """Convert the result of `MoveEncoder.encode_position_rows` to the ids of `FieldReader.insert_fields`."""
    parts = MoveParts.unpack_moves(annotated_moves)
    offsets = [
        1 + parts.sources,
        1 + parts.targets,
        FIELD_OFFSET + parts.pieces,
        FIELD_OFFSET + PIECE_COUNT + _find_occupied_targets(annotated_moves, parts),
        np.where(parts.promotions > 0, SLOT_COUNT + parts.promotions, -1 - config.separator_id),
        np.zeros_like(annotated_moves),
    ]
    is_header = np.zeros(len(token_rows), bool)
    is_header[games.offsets[:-1] + np.arange(len(games))] = True
    headers = token_rows[is_header, : len(offsets)]
    headers = np.where(headers >= config.n_outputs, headers - config.n_outputs + config.first_header_id, headers)
    field_rows = np.full((len(token_rows), len(offsets)), -1, np.int32)
    field_rows[is_header, : headers.shape[1]] = headers
    field_rows[~is_header] = config.separator_id + np.stack(offsets, 1)
    return field_rows


class SanLabels(NamedTuple):
    """A sample of each position's legal moves. Without SAN, the sample is empty."""

    san_moves: np.ndarray  # int64 (positions, moves, 6): the source, the target, the parity, and `SanWriter`'s choices
    san_ids: np.ndarray  # int64 (positions, moves, tokens), padded with -1

    @classmethod
    def create_empty(cls, position_count: int) -> "SanLabels":
        return cls(np.zeros((position_count, 0, 0), np.int64), np.zeros((position_count, 0, 0), np.int64))


def _is_castling(parts: MoveParts) -> np.ndarray:
    return parts.has_piece_type(KING) & (np.abs(parts.targets - parts.sources) == 2)


def _get_qualifiers(annotated_moves: np.ndarray, parts: MoveParts) -> np.ndarray:
    """How much of its source each move names: 0 for nothing, 1 for the file, 2 for the rank and 3 for both."""
    is_pawn_capture = parts.has_piece_type(PAWN) & (annotated_moves & CAPTURE != 0)
    names_file = (annotated_moves & DISAMBIGUATE_FILE != 0) | is_pawn_capture
    return names_file + 2 * (annotated_moves & DISAMBIGUATE_RANK != 0)


def sample_legal_moves(
    moves: np.ndarray, offsets: np.ndarray, pieces_by_square: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(positions, moves): a systematic sample of each position's annotated legal `moves`, which `offsets` delimits."""
    parts = MoveParts.unpack_moves(moves)
    position_indices = np.repeat(np.arange(len(pieces_by_square)), np.diff(offsets))
    weights = np.array([1.0, _FILE_WEIGHT, _RANK_WEIGHT, _SQUARE_WEIGHT])[_get_qualifiers(moves, parts)]
    is_capture = moves & CAPTURE != 0
    weights[is_capture & parts.has_piece_type(PAWN)] = _PAWN_CAPTURE_WEIGHT
    weights[is_capture & (pieces_by_square[position_indices, parts.targets] == 0)] = _EN_PASSANT_WEIGHT
    weights[_is_castling(parts)] = _CASTLING_WEIGHT
    cumulative_weights = np.cumsum(weights)
    bounds = np.append(0, cumulative_weights)[offsets, None]
    quantiles = np.arange(_SAN_MOVES_PER_POSITION) + rng.uniform(0.001, 0.999, (len(pieces_by_square), 1))
    points = bounds[:-1] + quantiles / _SAN_MOVES_PER_POSITION * np.diff(bounds, axis=0)
    return moves[np.searchsorted(cumulative_weights, points)]


def compute_san_labels(annotated_moves: np.ndarray, encoder: MoveEncoder) -> SanLabels:
    parts = MoveParts.unpack_moves(annotated_moves)
    prefixes = np.where(_is_castling(parts), 6 + (parts.targets < parts.sources), parts.pieces % 6)
    choices = prefixes, _get_qualifiers(annotated_moves, parts), annotated_moves & CAPTURE != 0
    moves = np.stack([parts.sources, parts.targets, parts.pieces // 6, *choices], 2)
    ids = encoder.input_table[encoder.get_row_indices(annotated_moves)]
    return SanLabels(moves.astype(np.int64), ids.astype(np.int64))

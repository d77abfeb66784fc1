"""A set-up position as tokens.

After `<setup>`, each piece is written as a move from its square to the same square, from a1 to h8: `WNf3f3`. A rook
that may still castle is marked `(+)`. The king of the side that is not to move comes last, as if it had just moved.
"""

import numpy as np

from tinychess.tokenizers.move_encoder import MoveEncoder

_PIECE_TOKENS = [*(color + piece for color in "WB" for piece in "PNBRQK"), "WR", "BR"]
_WHITE_KING = 6
_BLACK_KING = 12
_FIRST_CASTLING_ROOK = 13


def encode_placements(encoder: MoveEncoder, pieces: np.ndarray, black_to_move: np.ndarray) -> np.ndarray:
    """Return one row of token ids, padded with -1, for each piece of each position.

    `pieces` is (positions, 64): 0 is empty, 1 to 6 are White's PNBRQK, 7 to 12 Black's, and 13 and 14 castling rooks.
    """
    position_indices, squares = np.nonzero(pieces)
    classes = pieces[position_indices, squares]
    is_last = classes == np.where(black_to_move, _WHITE_KING, _BLACK_KING)[position_indices]
    order = np.lexsort((is_last, position_indices))
    classes = classes[order]
    token_to_id = encoder.token_to_id
    token_rows = np.full((len(order), encoder.input_table.shape[1]), -1, np.int32)
    token_rows[:, 0] = np.array([token_to_id[token] for token in _PIECE_TOKENS])[classes - 1]
    token_rows[:, 1:3] = token_to_id["a1"] + squares[order, None]
    token_rows[classes >= _FIRST_CASTLING_ROOK, 3] = token_to_id["(+)"]
    token_rows[:, 4] = token_to_id[encoder.tokenizer.separator]
    return token_rows

"""A linear probe that reads the piece on each square from a model's state.

The probe that trains with a model is not part of its entry, so this one is fitted on random games. All squares share
its weights and it has no input that names the square: it can show only what the model's state holds.
"""

import random
from typing import NamedTuple

import chess
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinychess.inference.replayed_game import classify_squares

_CLASS_SYMBOLS = ["", *"PNBRQKpnbrqk", "R", "r"]  # by piece class; the last two are rooks that may castle
_SYMBOLS = _CLASS_SYMBOLS[:13]
_GAME_COUNT = 16
_PLY_COUNT = 160
_PLY_STRIDE = 9
_HELD_OUT_SHARE = 0.25
_ITERATION_COUNT = 60
_WEIGHT_DECAY = 1e-5


class BelievedBoard(NamedTuple):
    board: chess.BaseBoard
    confidences: list[float]  # by square: the probe's probability of what `board` has there


def generate_probe_positions() -> list[chess.Board]:
    """Positions of seeded random games, in the order of their games."""
    generator = random.Random(0)
    positions = []
    for game_index in range(_GAME_COUNT):
        board = chess.Board()
        while board.ply() < _PLY_COUNT and (moves := list(board.legal_moves)):
            if (board.ply() + game_index) % _PLY_STRIDE == 0:
                positions.append(board.copy())
            board.push(generator.choice(moves))
    return positions


def _fit_logistic_regression(inputs: Tensor, labels: Tensor) -> Tensor:
    """(features, classes)"""
    weights = torch.zeros(inputs.shape[1], len(_CLASS_SYMBOLS))
    targets = functional.one_hot(labels, len(_CLASS_SYMBOLS))
    optimizer = torch.optim.LBFGS([weights], max_iter=_ITERATION_COUNT, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        log_probabilities = (inputs @ weights).log_softmax(1)
        weights.grad = inputs.T @ (log_probabilities.exp() - targets) / len(labels) + _WEIGHT_DECAY * weights
        return functional.nll_loss(log_probabilities, labels) + _WEIGHT_DECAY / 2 * weights.square().sum()

    optimizer.step(compute_loss)
    return weights


class BoardProbe:
    """`features` is (positions, channels, 64 squares). `accuracy` is the share of held-out squares read correctly."""

    def __init__(self, features: Tensor, positions: list[chess.Board]) -> None:
        classes = np.stack([classify_squares(position) for position in positions])
        split = round(len(positions) * (1 - _HELD_OUT_SHARE))
        samples = features[:split].mT.flatten(0, 1).double()
        # Whitened inputs take far fewer iterations.
        variances, directions = torch.linalg.eigh(samples.T.cov())
        self._mean = samples.mean(0).float()
        self._whitening = (directions / (variances + 1e-6 * variances.max() + 1e-12).sqrt()).float()
        self._symbol_indices = torch.tensor([_SYMBOLS.index(symbol) for symbol in _CLASS_SYMBOLS])
        labels = torch.from_numpy(classes).long()
        inputs = self._prepare_inputs(features[:split])
        self._weights = _fit_logistic_regression(inputs.flatten(0, 1), labels[:split].flatten())
        predictions = self._compute_probabilities(features[split:]).argmax(2)
        self.accuracy = float((predictions == self._symbol_indices[labels[split:]]).float().mean())

    def _prepare_inputs(self, features: Tensor) -> Tensor:
        return functional.pad((features.mT - self._mean) @ self._whitening, (0, 1), value=1.0)

    def _compute_probabilities(self, features: Tensor) -> Tensor:
        """(positions, squares, symbols)"""
        probabilities = (self._prepare_inputs(features) @ self._weights).softmax(2)
        return probabilities @ functional.one_hot(self._symbol_indices).float()

    def read_board(self, features: Tensor) -> BelievedBoard:
        """`features` is (channels, 64 squares)."""
        confidences, symbol_indices = self._compute_probabilities(features[None])[0].max(1)
        board = chess.BaseBoard.empty()
        for square, symbol_index in enumerate(symbol_indices.tolist()):
            if symbol_index:
                board.set_piece_at(square, chess.Piece.from_symbol(_SYMBOLS[symbol_index]))
        return BelievedBoard(board, confidences.tolist())

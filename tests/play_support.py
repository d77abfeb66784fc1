"""Games and reference probabilities for the tests of engines and players."""

import random
from functools import cache

import chess
import torch

from tinychess.arena.opponent import decode_move
from tinychess.games.games import Games
from tinychess.inference.generation import generate_and_score_moves
from tinychess.kernels.perturbation import perturb_weights
from tinychess.models.board.settings import BoardSettings
from tinychess.models.building import build_model
from tinychess.tokenizers.vocabulary import Vocabulary

_LONG_GAME_PLY_COUNT = 1000


@cache
def _generate_long_game():
    """After the first 60 plies it avoids captures and checks, so that the game does not end."""
    generator = random.Random(_LONG_GAME_PLY_COUNT)
    board = chess.Board()
    while board.ply() < _LONG_GAME_PLY_COUNT:
        moves = list(board.legal_moves)
        quiet_moves = [move for move in moves if not board.is_capture(move) and not board.gives_check(move)]
        board.push(generator.choice(quiet_moves if quiet_moves and board.ply() > 60 else moves))
        if not any(board.legal_moves):
            board.pop()
    return [move.uci() for move in board.move_stack]


@cache
def get_value_model(tokenizer_name="piece-square"):
    """An untrained board model with a value head, ratings and, if its tokenizer allows, set-up positions."""
    torch.manual_seed(0)
    names_pieces = tokenizer_name == "piece-square"
    vocabulary = Vocabulary(name=tokenizer_name, ratings=True, setups=names_pieces)
    options = {"value_head": True, "reflection": True, "recent_moves": 3 if names_pieces else 1}
    settings = BoardSettings(width=8, layers=1, heads=2, feed_forward=8, move_width=16, **options)
    model = build_model(settings, vocabulary).eval()
    perturb_weights(model)
    model.gates.bias.data += 3  # so that every move changes the memory, and the value with it
    model.value.weight.data *= 4
    return model, vocabulary.get_tokenizer()


def get_game_prefix(ply_count):
    """The first moves of a fixed game of 1,000 plies, in UCI."""
    return _generate_long_game()[:ply_count]


def build_board(*uci_moves):
    """The moves are not checked for legality."""
    board = chess.Board()
    for move in uci_moves:
        board.push(chess.Move.from_uci(move))
    return board


def compute_uncached_probabilities(engine, uci_moves, **game_info):
    """Each legal move's probability after `uci_moves`, computed without a player or a cache."""
    games = Games.from_uci([uci_moves])
    for field, value in game_info.items():
        games.info[field] = value
    _, scores = generate_and_score_moves(engine, games.list_final_positions())
    probabilities = torch.from_numpy(scores.log_probabilities).softmax(0).tolist()
    return dict(zip(map(decode_move, scores.legal_moves.tolist()), probabilities, strict=True))

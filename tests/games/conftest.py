import itertools
import random

import chess
import pytest
from corpus_support import ImportResult

from tinychess.api import data
from tinychess.games.filters import Filters
from tinychess.games.import_statistics import NothingKeptError
from tinychess.games.reading.inputs import ReadOptions
from tinychess.utils import files


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Redirect cached corpora to the test's own directory. The cache of compiled code is not affected."""
    monkeypatch.setattr(files, "get_cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def final_boards():
    """Distinct seeded games played by python-chess, biased towards castling, en passant and promotions."""
    rng = random.Random(0)
    boards = []
    for _ in range(80):
        board = chess.Board()
        for _ in range(rng.randrange(8, 200)):
            if not (moves := list(board.legal_moves)):
                break
            special_moves = [move for move in moves if board.is_castling(move) or board.is_en_passant(move)]
            pawn_moves = [move for move in moves if board.piece_type_at(move.from_square) == chess.PAWN]
            board.push(rng.choice(special_moves or (pawn_moves if pawn_moves and rng.random() < 0.3 else moves)))
        boards.append(board)
    return boards


@pytest.fixture(scope="session")
def uci_games(final_boards):
    return [" ".join(move.uci() for move in board.move_stack) for board in final_boards]


@pytest.fixture(scope="session")
def pgn_games(final_boards):
    return [
        f'[Event "{index}"]\n\n{chess.Board().variation_san(board.move_stack)} *\n\n'
        for index, board in enumerate(final_boards)
    ]


@pytest.fixture
def import_games(tmp_path, cache_directory):
    """A function that prepares a new corpus from a path, or from text or bytes that it saves as `file_name`."""
    corpus_indices = itertools.count()

    def prepare_corpus(content, file_name="games.pgn", *, column=None, strict=False, workers=1, **filters):
        path = content
        if isinstance(content, str | bytes):
            path = tmp_path / file_name
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        options = ReadOptions(column=column, strict=strict, workers=workers)
        output_directory = tmp_path / f"corpus-{next(corpus_indices)}"
        try:
            corpus = data.prepare([path], output_directory, Filters(**filters), options=options)
        except NothingKeptError as error:
            return ImportResult(error.counts)
        return ImportResult(corpus.counts, corpus)

    return prepare_corpus

"""`data label` with a scripted UCI engine and with Stockfish, and training on its labels."""

import shutil
import sys
from pathlib import Path

import chess
import numpy as np
import pytest
from support import TINY_SETTINGS, write_pgn

import tinychess
from tinychess.api import data
from tinychess.api.label import label_games
from tinychess.api.package import package
from tinychess.api.train import train
from tinychess.errors import TinychessError
from tinychess.games.filters import Filters
from tinychess.labels.engine import UciEngine
from tinychess.labels.store import load_labelled_games
from tinychess.labels.targets import LABEL_DTYPE, MATE_SCORE, MATE_STEP, compute_move_probabilities
from tinychess.play import self_play
from tinychess.rules.moves import format_uci

# It plays the alphabetically first legal move. With FAULT, it exits once at its 30th search, or moves illegally.
ENGINE_SOURCE = """
import pathlib, sys, chess
marker = pathlib.Path(__file__ + ".exited")
search_count = 0
for line in sys.stdin:
    words = line.split()
    if words[0] == "uci":
        print("id name Scripted 1\\nuciok", flush=True)
    elif words[0] == "isready":
        print("readyok", flush=True)
    elif words[0] == "position":
        board = chess.Board()
        for move in words[3:]:
            board.push(chess.Move.from_uci(move))
    elif words[0] == "go":
        search_count += 1
        if FAULT == "exit" and search_count == 30 and not marker.exists():
            marker.touch()
            sys.exit(1)
        move = "a1h8" if FAULT == "illegal" else min((move.uci() for move in board.legal_moves), default="(none)")
        print(f"info depth 1 score cp {150 + board.ply()} pv {move}\\nbestmove {move}", flush=True)
"""


def write_engine(directory, fault):
    path = directory / "engine"
    path.write_text(f"#!{sys.executable}\nFAULT = {fault!r}\n{ENGINE_SOURCE}")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def corpus(tmp_path):
    pgn_path = write_pgn(tmp_path / "games.pgn", 20, max_plies=8)
    return data.prepare([str(pgn_path)], tmp_path / "corpus", Filters(validation_share=0.25, test_share=0.25))


def test_labelling_restarts_engine_resumes_and_is_reported_on_card(corpus, tmp_path):
    options = {"engine": write_engine(tmp_path, "exit"), "workers": 1, "playout_plies": 3}
    result = label_games(corpus.path, **options)
    assert (tmp_path / "engine.exited").exists()
    assert result.labelled_games == len(corpus) - len(corpus.split("test"))
    labelled = load_labelled_games(corpus, "train")
    assert set(labelled.games.lengths) == {8 + 3}
    board = chess.Board()
    for ply, move in enumerate(labelled.games.spelled(0)):
        assert format_uci(int(labelled.labels["moves"][ply, 0])) == min(move.uci() for move in board.legal_moves)
        assert labelled.labels["scores"][ply, 0] == 150 + ply
        board.push_uci(move)

    assert label_games(corpus.path, **options).new_positions == 0
    with pytest.raises(TinychessError, match="holds labels made with"):
        label_games(corpus.path, **options, depth=7)

    settings = TINY_SETTINGS["board"] | {"model.feed_forward": 8, "batch.positions": 2}
    train("record-engine", data=corpus.path, steps=2, settings=settings, out=tmp_path / "run")
    package(tmp_path / "run", out=tmp_path / "entry", positions=2)
    assert (
        f"`Scripted 1`, absent at inference, labelled {len(labelled.labels)} "
        in (tmp_path / "entry/README.md").read_text()
    )

    manifest = tmp_path / "corpus.labels" / "labels.json"
    manifest.write_text(manifest.read_text().replace("Scripted 1", "Scripted 2"))
    with pytest.raises(TinychessError, match=r"labels was .*Scripted 1"):
        train("record-engine", data=corpus.path, steps=2, settings=settings, out=tmp_path / "run")

    shard = tmp_path / "corpus.labels" / "train-0000000.npz"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(TinychessError, match="damaged"):
        load_labelled_games(corpus, "train")


def test_continuations_start_with_corpus_openings_and_are_reported_on_card(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(self_play, "MAX_SELF_PLAY_PLIES", 12)
    options = {"engine": write_engine(tmp_path, None), "workers": 1, "playout_plies": 0}
    model_directory = Path(__file__).parents[2] / "submissions" / "record"
    label_games(corpus.path, **options, played_by=model_directory)
    own_games = load_labelled_games(corpus, "train").games
    real_games = corpus.split("train").take(np.arange(len(own_games)))
    moves = own_games.spelled(0)
    assert moves[:5] == real_games.spelled(0)[:5]
    assert moves[5:] == [str(tinychess.load(model_directory).move(moves[:ply])) for ply in range(5, 12)]
    assert set(load_labelled_games(corpus, "validation").games.lengths) == {8}
    assert label_games(corpus.path, **options, played_by=model_directory).new_positions == 0

    position_count = label_games(corpus.path, **options, played_by="random").new_positions
    settings = TINY_SETTINGS["board"] | {"model.feed_forward": 8, "batch.positions": 2}
    record = train("record-engine", data=corpus.path, steps=1, settings=settings, out=tmp_path / "run")
    assert record["data"]["labels"]["games"] == 0
    assert record["data"]["labels"]["continuations"] == [
        {"player": "random", "games": len(own_games), "positions": position_count},
        {"player": "record", "games": len(own_games), "positions": len(own_games.moves)},
    ]
    package(tmp_path / "run", out=tmp_path / "entry", positions=2)
    card = (tmp_path / "entry/README.md").read_text()
    assert "that the player `record` continued" in card
    assert f"--games {len(own_games)} --played-by random" in card


def test_an_illegal_or_missing_engine_and_missing_labels_are_refused(corpus, tmp_path):
    with pytest.raises(TinychessError, match="apt install stockfish"):
        label_games(corpus.path, engine="no-such-engine")
    with pytest.raises(TinychessError, match="illegal move"):
        label_games(corpus.path, engine=write_engine(tmp_path, "illegal"), workers=1, playout_plies=0)
    with pytest.raises(TinychessError, match="tinychess data label"):
        train("record-engine", data=corpus.path, steps=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not shutil.which("stockfish"), reason="needs Stockfish")
def test_stockfish_scores_a_mate_for_the_side_to_move():
    engine = UciEngine("stockfish")
    lines = engine.search_position("f2f3 e7e5 g2g4", depth=1, line_count=3)
    assert (format_uci(lines[0][0]), lines[0][1]) == ("d8h4", MATE_SCORE - MATE_STEP)
    assert len(lines) == 3
    assert engine.search_position("f2f3 e7e5 g2g4 d8h4", depth=1) == []
    engine.close()


def test_a_shallow_score_above_the_best_move_counts_as_equal_to_it():
    labels = np.zeros(1, LABEL_DTYPE)
    labels["moves"][0, :3] = 1, 2, 3
    labels["scores"][0, :3] = 100, 500, 60
    weights = np.array([1, 1, np.exp(-1)])
    expected = 0.5 * weights / weights.sum() + [0.5, 0, 0]
    assert compute_move_probabilities(labels, 40)[0] == pytest.approx([*expected, 0, 0, 0, 0, 0])

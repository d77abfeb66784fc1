"""`tinychess play`: a game in the terminal."""

import io

import chess
import chess.pgn
from eval_models import call_main, write_builtin_entry
from play_support import get_value_model

import tinychess
from tinychess.cli.board import run_terminal_game
from tinychess.play.interactive_game import InteractiveGame
from tinychess.play.pgn_output import PgnOutput
from tinychess.play.sampling import SamplingSettings
from tinychess.submission.model_files import write_model_files


def play_with_input(tmp_path, monkeypatch, input_text, user_color=chess.WHITE):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO(input_text))
    player = tinychess.load(write_builtin_entry(tmp_path / 'a "b"'))
    game = InteractiveGame(player, SamplingSettings(), user_color, PgnOutput(None, "game"))
    run_terminal_game(game, top_move_count=3, use_letters=False)
    return player


def test_a_terminal_game_accepts_san_uci_and_undo_and_is_saved(tmp_path, monkeypatch, capsys):
    (tmp_path / "game-1.pgn").write_text("existing")
    player = play_with_input(tmp_path, monkeypatch, "undo\ne5\nhint\ne4\nundo\ng1f3\nresign\n")
    output = capsys.readouterr().out
    for text in ("no move to take back", "'e5' is not a legal move", "would play", "its choices", "0-1 by resignation"):
        assert text in output
    assert "1  R  N  B  Q  K  B  .  R" in output
    assert "saved in game-2.pgn" in output
    game = chess.pgn.read_game(io.StringIO((tmp_path / "game-2.pgn").read_text()))
    assert list(game.mainline_moves()) == [chess.Move.from_uci("g1f3"), player.move("Nf3")]
    assert game.headers["Result"] == "0-1"
    assert game.headers["Black"].endswith("a 'b'")
    assert (tmp_path / "game-1.pgn").read_text() == "existing"


def test_the_model_moves_first_against_black_and_an_unfinished_game_is_saved(tmp_path, monkeypatch, capsys):
    play_with_input(tmp_path, monkeypatch, "undo\n", chess.BLACK)
    assert "8  r  n  b  k  q  b  n  r \n   h  g  f" in capsys.readouterr().out
    game = chess.pgn.read_game(io.StringIO((tmp_path / "game-1.pgn").read_text()))
    assert game.end().ply() == 1
    assert game.headers["Result"] == "*"
    assert game.headers["Black"] == "Human"


def test_a_game_from_a_fen_is_saved_with_it_or_refused_by_a_model_without_setups(tmp_path, monkeypatch, capsys):
    fen = "4k3/8/8/8/8/8/4P3/4K2R b K - 0 30"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Kd7\n"))
    status, _, error = call_main(monkeypatch, capsys, "play", write_builtin_entry(tmp_path / "plain"), "--fen", fen)
    assert status == 1
    assert "cannot read a set-up position" in error
    write_model_files(*get_value_model(), tmp_path / "value")
    assert call_main(monkeypatch, capsys, "play", "value", "--fen", fen, "--nodes", 10)[0] == 0
    game = chess.pgn.read_game(io.StringIO((tmp_path / "game-1.pgn").read_text()))
    assert (game.headers["FEN"], game.headers["Black"]) == (fen, "Human")
    assert len(list(game.mainline_moves())) == 2

"""The server's JSON interface, compared with python-chess and with the player."""

import io
import json
import socket

import chess
import chess.pgn
import pytest
from eval_models import call_main
from play_support import build_board, get_game_prefix
from serve_support import ANNOTATED_PGN, MARKUP, PROMOTION_FEN, build_full_model, build_plain_model

from tinychess.api import serve as serve_api
from tinychess.inference.board_probe import BelievedBoard
from tinychess.play.player import Player
from tinychess.serve.app import create_app
from tinychess.serve.insights import compare_boards
from tinychess.serve.messages import MAX_GAME_COUNT, MAX_INPUT_BYTES, MAX_PLY_COUNT
from tinychess.serve.server import open_listening_socket
from tinychess.serve.service import ModelService

FOOLS_MATE = ["f2f3", "e7e5", "g2g4", "d8h4"]
MISTAKE = {"model": "a", "suite": "rules", "position": 0, "attempt": 1, "class": "blocked", "move": "d8d5"}
MISTAKE |= {"text": "BQd8d5", "ply": 1, "game": "e2e4"}


def create_client(player):
    return create_app(ModelService(player)).test_client()


def post_line(client, endpoint, moves=(), start_fen=chess.STARTING_FEN, **fields):
    return client.post(f"/api/{endpoint}", json={"line": {"start_fen": start_fen, "moves": list(moves)}, **fields})


@pytest.fixture(scope="module")
def player():
    return Player(*build_full_model(), name='runs/"full"')


@pytest.fixture(scope="module")
def client(player):
    return create_client(player)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "127.0.0.1.example.test:6464"},
        {"Host": "example.test", "Origin": "http://example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "http://localhost:8000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
def test_foreign_origin_or_host_is_refused_on_every_route(client, headers):
    responses = [client.get(path, headers=headers) for path in ("/", "/static/main.js", "/api/model")]
    responses += [client.post(path, json={"line": {}}, headers=headers) for path in ("/api/analysis", "/api/import")]
    assert [response.status_code for response in responses] == [403] * 5


def test_link_from_another_site_opens_only_the_page(client):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    with client.get("/", headers=headers) as response:
        assert response.status_code == 200
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    assert client.get("/api/model", headers=headers).status_code == 403
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000", "Sec-Fetch-Site": "same-origin"}
    assert client.get("/api/model", headers=tunnel_headers).status_code == 200


def test_socket_is_on_loopback_and_a_port_in_use_is_a_one_line_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").touch()
    with open_listening_socket(0) as listening_socket:
        host, port = listening_socket.getsockname()
        assert (host, listening_socket.family) == ("127.0.0.1", socket.AF_INET)
        status, _, error = call_main(monkeypatch, capsys, "serve", tmp_path, "--port", port)
    assert status == 1
    assert error.count("\n") == 1
    assert f"127.0.0.1:{port}" in error


def test_default_model_is_the_record_of_a_clone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert serve_api.find_default_model().parts[-2:] == ("submissions", "record")
    monkeypatch.setattr(serve_api, "_CLONE_DIRECTORY", tmp_path)
    status, _, error = call_main(monkeypatch, capsys, "serve")
    assert (status, "Name a run" in error) == (1, True)


def test_reply_is_the_players_move_after_take_backs(client, player):
    for ply_count in (0, 7, 300, 4):
        board = build_board(*get_game_prefix(ply_count))
        reply = post_line(client, "reply", get_game_prefix(ply_count), level="best").json
        assert reply["san"] == board.san_and_push(player.move(board))
        assert reply["fen"] == board.fen()
        assert reply["legal_moves"] == [move.uci() for move in board.legal_moves]


def test_every_level_plays_a_legal_move(client):
    levels = client.get("/api/model").json["levels"]
    assert {"rating-1000", "best", "search"} <= {level["name"] for level in levels}
    for level in levels:
        reply = post_line(client, "reply", start_fen=PROMOTION_FEN, level=level["name"]).json
        assert chess.Move.from_uci(reply["uci"]) in chess.Board(PROMOTION_FEN).legal_moves


def test_typed_move_reports_mate_and_repetition(client):
    mate = post_line(client, "move", FOOLS_MATE[:3], move="qh4").json
    assert (mate["san"], mate["is_check"], mate["legal_moves"]) == ("Qh4#", True, [])
    assert mate["outcome"] == {"result": "0-1", "winner": "black", "termination": "checkmate"}
    repetition = post_line(client, "move", (["g1f3", "g8f6", "f3g1", "f6g8"] * 2)[:-1], move="Ng8").json
    assert repetition["outcome"] == {"result": "1/2-1/2", "winner": None, "termination": "threefold repetition"}


def test_pgn_has_the_setup_and_the_resignation(client):
    text = post_line(client, "pgn", ["a7a8n"], PROMOTION_FEN, user_color="black", has_resigned=True).json["pgn"]
    game = chess.pgn.read_game(io.StringIO(text))
    assert [game.headers[name] for name in ("FEN", "Black", "Result")] == [PROMOTION_FEN, "Human", "1-0"]
    assert game.end().board().piece_at(chess.A8) == chess.Piece.from_symbol("N")


@pytest.mark.parametrize(
    ("endpoint", "arguments", "expected_text"),
    [
        ("move", {"move": "e5"}, "'e5' is not a legal move"),
        ("move", {"move": 4}, "move must be"),
        ("move", {"moves": ["e2e4", "e2e4"], "move": "e5"}, "'e2e4' is not a legal move"),
        ("reply", {"level": "bets"}, "best"),
        ("reply", {"moves": FOOLS_MATE, "level": "best"}, "game is over"),
        ("analysis", {"start_fen": "8/8/8/8"}, "not a FEN"),
        ("analysis", {"rating": -5}, "rating must be"),
        ("curves", {"moves": ["e2e4"] * (MAX_PLY_COUNT + 1)}, "at most 2,000 plies"),
        ("pgn", {"user_color": "red"}, "user_color"),
    ],
)
def test_bad_request_gets_a_message_and_changes_no_later_response(client, endpoint, arguments, expected_text):
    response = post_line(client, endpoint, **arguments)
    assert response.status_code == 400
    assert expected_text in response.json["error"]
    assert post_line(client, "move", ["e2e4"], move="e5").json["fen"] == build_board("e2e4", "e7e5").fen()


def test_malformed_and_oversized_bodies_get_json_errors(client):
    assert client.post("/api/move", data="{", content_type="application/json").status_code == 400
    response = client.post("/api/import", data=b" " * (MAX_INPUT_BYTES + 1))
    assert (response.status_code, "2,000,000 bytes" in response.json["error"]) == (413, True)


def test_analysis_has_the_players_probabilities_at_each_rating(client, player):
    ratings = client.get("/api/model").json["ratings"]
    analysis = post_line(client, "analysis", ["e2e4"], rating=1600).json
    expected = {move.uci(): probability for move, probability in player.probabilities("e4", rating=1600).items()}
    assert {move["uci"]: move["probability"] for move in analysis["moves"]} == pytest.approx(expected, abs=1e-4)
    row = analysis["moves_by_rating"][0]
    move = build_board("e2e4").parse_san(row["san"])
    expected_row = [player.probabilities("e4", rating=rating)[move] for rating in ratings]
    assert row["probabilities"] == pytest.approx(expected_row, abs=1e-4)
    assert len(set(expected_row)) > 1


@pytest.mark.parametrize("first_ply", [0, 1])
def test_curve_is_from_whites_side_and_equals_each_positions_value(client, first_ply):
    start_fen = build_board(*FOOLS_MATE[:first_ply]).fen()
    moves = FOOLS_MATE[first_ply:]
    scores = post_line(client, "curves", moves, start_fen).json["white_scores"]
    analyses = [post_line(client, "analysis", moves[:ply], start_fen).json for ply in range(len(moves) + 1)]
    assert scores == pytest.approx([analysis["white_score"] for analysis in analyses], abs=1e-4)
    assert scores[-1] == 0


@pytest.mark.parametrize("name", ["board", "uci", "san"])
def test_model_without_extras_plays_and_is_inspected(name):
    client = create_client(Player(*build_plain_model(name)))
    description = client.get("/api/model").json
    assert description["capabilities"] == {"ratings": False, "setups": False, "value": False, "board": name == "board"}
    assert [level["name"] for level in description["levels"]] == ["easy", "medium", "hard", "best"]
    legal_moves = description["start_position"]["legal_moves"]
    assert post_line(client, "reply", level="easy").json["uci"] in legal_moves
    analysis = post_line(client, "analysis").json
    assert (len(analysis["moves"]), analysis["white_score"], analysis["moves_by_rating"]) == (20, None, [])
    inspection = post_line(client, "inspection").json
    assert inspection["illegal_probability"] > 0.5
    assert 1 <= len(inspection["illegal_moves"]) <= 5
    assert not {move["uci"] for move in inspection["illegal_moves"]} & set(legal_moves)
    assert (inspection["belief"] is not None) == (name == "board")
    assert "cannot read a set-up position" in post_line(client, "positions", start_fen=PROMOTION_FEN).json["error"]
    result = client.post("/api/import", data=f"{PROMOTION_FEN}\n\n{ANNOTATED_PGN}").json
    assert (len(result["games"]), "cannot read a set-up position" in result["warning"]) == (1, True)


def test_belief_lists_wrong_squares_before_uncertain_ones():
    confidences = [0.5] + [0.99] * 63
    belief = compare_boards(BelievedBoard(chess.BaseBoard(), confidences), build_board("g1f3"), 1.0)
    assert [(square.square, square.believed_piece, square.true_piece) for square in belief.flagged_squares] == [
        ("g1", "white knight", "empty"),
        ("f3", "empty", "white knight"),
        ("a1", "white rook", "white rook"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_import_keeps_names_and_comments(client, encoding):
    (game,) = client.post("/api/import", data=ANNOTATED_PGN.encode(encoding)).json["games"]
    assert game["title"] == f"{MARKUP} vs Müller"
    assert game["line"]["moves"] == FOOLS_MATE
    assert game["comments"] == ["", "<script>alert(2)</script>", "", "", ""]


def test_import_warns_of_skipped_and_excess_games(client):
    result = client.post("/api/import", data=ANNOTATED_PGN.replace("g4", "g5") + "\n" + ANNOTATED_PGN).json
    assert len(result["games"]) == 1
    assert "Skipped 1 of 2 games" in result["warning"]
    result = client.post("/api/import", data=(json.dumps(MISTAKE) + "\n") * (MAX_GAME_COUNT + 1)).json
    assert len(result["games"]) == MAX_GAME_COUNT
    assert "first 500" in result["warning"]
    assert result["games"][0]["line"]["moves"] == ["e2e4"]
    assert result["games"][0]["mistake"]["move"] == "d8d5"


def test_import_of_a_truncated_file_drops_the_incomplete_game(client):
    result = client.post("/api/import?truncated", data=ANNOTATED_PGN + "\n" + ANNOTATED_PGN.partition("2. g4")[0]).json
    assert [game["line"]["moves"] for game in result["games"]] == [FOOLS_MATE]
    assert "Only the first 1" in result["warning"]


def test_mistake_from_a_setup_starts_at_its_fen(client):
    mistake = MISTAKE | {"fen": PROMOTION_FEN, "game": "a7a8q"}
    (game,) = client.post("/api/import", data=json.dumps(mistake)).json["games"]
    assert game["line"] == {"start_fen": PROMOTION_FEN, "moves": ["a7a8q"]}


@pytest.mark.parametrize(
    "text", ["", "hello", "1. e4 e4", "8/8/8/8/8/8/8/8 w - -", '{"a": 1}', '{"a', json.dumps(MISTAKE | {"move": "z9"})]
)
def test_import_without_a_usable_game_is_an_error(client, text):
    response = client.post("/api/import", data=text)
    assert response.status_code == 400
    assert "\n" not in response.json["error"]

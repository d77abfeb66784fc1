"""The batched analysis, compared with a model's own `forward` on text prompts."""

from functools import cache
from pathlib import Path

import chess
import numpy as np
import pytest
import torch
from eval_models import get_trained_model
from play_support import build_board, compute_uncached_probabilities, get_game_prefix, get_value_model
from support import generate_varied_games

import tinychess
from tinychess.inference import analyser as analyser_module
from tinychess.inference.analyser import Analyser, Capabilities, Details, SetupError
from tinychess.inference.engine import inference_context
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.replayed_game import replay_game
from tinychess.models.engines import create_engine


@cache
def get_value_analyser(tokenizer_name="piece-square"):
    return Analyser(create_engine(*get_value_model(tokenizer_name)))


def get_probabilities(analysis):
    return {move: probability for move, _, probability in analysis.list_moves()}


@pytest.mark.parametrize(
    ("fen", "moves", "rating", "prompt"),
    [
        ("4k3/8/8/8/8/8/8/4K2R w K - 0 1", [], None, "<setup> WKe1e1 WRh1h1(+) BKe8e8"),
        ("r3k3/8/8/8/8/8/8/4K2R b q - 0 1", ["a8a1"], None, "<setup> WRh1h1 BRa8a8(+) BKe8e8 WKe1e1 BRa8a1(+)"),
        ("8/8/8/2k5/3Pp3/8/8/4K3 b - d3 0 1", [], None, "<setup> WKe1e1 WPd2d2 BPe4e4 BKc5c5 WPd2d4(+)"),
        ("4k3/8/8/3pP3/8/8/8/4K3 w - d6 0 1", [], None, "<setup> WPe5e5 BPd7d7 BKe8e8 WKe1e1 BPd7d5"),
        (
            "4k3/8/8/8/3P4/8/8/4K3 b - d3 0 1",
            [],
            1550,
            "<white:1500> <black:1500> <blitz> <setup> WPd4d4 BKe8e8 WKe1e1",
        ),
        (chess.STARTING_FEN.replace("0 1", "7 9"), ["e2e4"], None, "WPe2e4"),
    ],
)
def test_a_fen_gives_the_outputs_of_its_documented_prompt(fen, moves, rating, prompt):
    analyser = get_value_analyser()
    model, tokenizer = get_value_model()
    board = chess.Board(fen)
    for move in moves:
        board.push_uci(move)
    input_ids = tokenizer(f"[BOS] {prompt}", return_tensors="pt")["input_ids"]
    prompts = analyser.engine.prompt_encoder.encode_games([analyser.replay_board(board)], [rating])
    assert prompts[0].tolist() == input_ids[0].tolist()
    analysis = analyser.analyse_games([board], rating)[0][-1]
    assert analysis.expected_score == pytest.approx(model(input_ids).expected_score.item(), abs=1e-4)
    assert {move: san for move, san, _ in analysis.list_moves()} == {
        move: board.san(move) for move in board.legal_moves
    }


def test_compiled_and_uncompiled_replay_agree_from_any_position():
    games = generate_varied_games(1, max_plies=90)
    for game_index in range(len(games)):
        moves = games.spelled(game_index)
        board = chess.Board(build_board(*moves[: len(moves) // 2]).fen())
        for move in moves[len(moves) // 2 :]:
            board.push_uci(move)
        compiled, uncompiled = (replay_game(board, 1, use_kernels) for use_kernels in (True, False))
        for name in ("moves", "legal_moves", "offsets"):
            assert np.array_equal(getattr(compiled, name), getattr(uncompiled, name))


@pytest.mark.parametrize("name", ["board", "square-pair", "san"])
def test_batched_games_equal_single_positions_with_and_without_a_move_table(name, monkeypatch):
    monkeypatch.setattr(analyser_module, "_CHUNK_POSITION_COUNT", 8)
    model, tokenizer = get_trained_model(name)
    engine = create_engine(model, tokenizer)
    games = [get_game_prefix(34), [], ["f2f3", "e7e5", "g2g4", "d8h4"]]  # the first outgrows a transformer's context
    boards = [build_board(*game) for game in games]
    results = Analyser(engine).analyse_games(boards)
    assert [len(analyses) for analyses in results] == [35, 1, 5]
    for game, analyses in zip(games, results, strict=True):
        for ply in range(0, len(game), 11):
            expected = compute_uncached_probabilities(engine, game[:ply])
            assert get_probabilities(analyses[ply]) == pytest.approx(expected, abs=2e-4)
            assert analyses[ply].played_move.move.uci() == game[ply]
    assert results[2][-1].best_move is None
    if name != "board":
        (plain,) = Analyser(PlainEngine(model, tokenizer, is_batched=True)).analyse_positions(boards[:1])
        assert get_probabilities(plain) == pytest.approx(get_probabilities(results[0][-1]), abs=2e-4)


def test_several_threads_give_the_results_of_one():
    analyser = get_value_analyser()
    boards = [build_board(*get_game_prefix(250))]
    expected = [analysis.expected_score for analysis in analyser.analyse_games(boards)[0]]
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert [analysis.expected_score for analysis in analyser.analyse_games(boards)[0]] == pytest.approx(expected)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize("tokenizer_name", ["piece-square", "uci"])
@pytest.mark.parametrize("ply_count", [0, 9])
def test_an_extended_prompt_equals_the_whole_game(tokenizer_name, ply_count):
    analyser = get_value_analyser(tokenizer_name)
    engine = analyser.engine
    boards = [build_board(*get_game_prefix(ply_count + extra_count)) for extra_count in (0, 3, 1)]
    root, *games = map(analyser.replay_board, boards)
    prompts = engine.prompt_encoder.encode_games([root], [1800])
    continuations = [
        np.concatenate([*map(engine.prompt_encoder.encode_move, game.moves[ply_count:])]) for game in games
    ]
    cache = PrefixCache()
    with inference_context(engine.model):
        state = engine.prefill_prompts(prompts, np.zeros(1, np.int64), cache)
        scores = engine.extend_prompt(prompts[0], state, continuations, cache).expected_scores
    expected = [analysis.expected_score for analysis in analyser.analyse_positions(boards[1:], 1800)]
    assert scores.tolist() == pytest.approx(expected, abs=1e-5)
    assert abs(expected[0] - expected[1]) > 1e-3


def test_illegal_moves_of_whole_move_tokens_follow_the_softmax():
    model, tokenizer = get_trained_model("uci")
    board = build_board("e2e4")
    probabilities = model(**tokenizer("[BOS] WPe2e4", return_tensors="pt")).logits[0, -1].detach().softmax(0)
    probabilities[tokenizer.convert_tokens_to_ids([move.uci() for move in board.legal_moves])] = 0
    (analysis,) = Analyser(create_engine(model, tokenizer)).analyse_positions(
        [board], details=Details(illegal_move_count=3)
    )
    assert analysis.illegal_probability == pytest.approx(probabilities.sum().item(), abs=1e-4)
    expected = tokenizer.convert_ids_to_tokens(probabilities.topk(3).indices.tolist())
    assert [illegal_move.text for illegal_move in analysis.illegal_moves] == expected


@pytest.mark.parametrize("name", ["board", "piece-square", "san"])
def test_the_illegal_moves_are_illegal_and_the_first_try_is_judged_by_the_rules(name):
    analyser = Analyser(create_engine(*get_trained_model(name)))
    board = build_board(*get_game_prefix(30))
    (analysis,) = analyser.analyse_positions([board], details=Details(illegal_move_count=4, first_try=True))
    probabilities = [illegal_move.probability for illegal_move in analysis.illegal_moves]
    assert len(probabilities) == 4
    assert probabilities == sorted(probabilities, reverse=True)
    assert not {illegal_move.move for illegal_move in analysis.illegal_moves} & set(board.legal_moves)
    assert analysis.first_try.is_legal == (analysis.first_try.move in list(board.legal_moves))
    assert analyser.capabilities == Capabilities(ratings=False, setups=False, value=False, board=name == "board")
    with pytest.raises(SetupError, match="cannot read a set-up position"):
        analyser.analyse_positions([chess.Board(board.fen())])


def test_the_probe_reads_a_trained_models_board_and_not_an_untrained_ones():
    board = build_board(*get_game_prefix(50))
    details = Details(believed_board=True)
    trained = tinychess.load(Path(__file__).parents[2] / "submissions" / "record").analyser
    assert trained.analyse_positions([board], details=details)[0].believed_board.board.board_fen() == board.board_fen()
    assert trained.board_probe.accuracy > 0.999
    assert get_value_analyser().board_probe.accuracy < 0.8


def test_each_board_has_its_own_rating_and_a_finished_game_has_an_exact_value():
    analyser = get_value_analyser()
    board = build_board("e2e4")
    together = analyser.analyse_positions([board] * 3, [1200, None, 2400])
    separate = [analyser.analyse_positions([board], rating)[0] for rating in (1200, None, 2400)]
    scores = [analysis.expected_score for analysis in together]
    assert scores == pytest.approx([analysis.expected_score for analysis in separate], abs=1e-5)
    assert len(set(scores)) == 3
    finished = [build_board("f2f3", "e7e5", "g2g4", "d8h4"), chess.Board("7k/8/6Q1/8/8/8/8/K7 b - - 0 1")]
    assert [analysis.expected_score for analysis in analyser.analyse_positions(finished)] == [0, 0.5]

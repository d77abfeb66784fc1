"""The positions that the suites sample, and the figures that they compute."""

import copy
import json
from dataclasses import replace

import chess
import numpy as np
import plain_arena
import pytest
import torch
from eval_models import get_trained_model

from tinychess.arena.opponent import choose_opponent_move, encode_move
from tinychess.errors import ConfigError, FormatError
from tinychess.evaluation import playing
from tinychess.evaluation.figures import parse_score, serialize_score
from tinychess.evaluation.metrics import group_by_phase, group_by_rating, select_rule_moves
from tinychess.evaluation.sampling import HumanGames
from tinychess.evaluation.score import compute_validation_scores, score_card_suites
from tinychess.evaluation.suites import load_suite
from tinychess.games.games import Games
from tinychess.games.generated import generate_games
from tinychess.inference.generation import GenerationResults, LegalMoveScores
from tinychess.models.engines import create_engine
from tinychess.reports.tables import build_detail_tables, build_score_table
from tinychess.rules.moves import format_uci


def list_histories(sample):
    positions = sample.positions
    pairs = zip(positions.game_indices, positions.plies, strict=True)
    return [tuple(positions.games.spelled(game_index)[:ply]) for game_index, ply in pairs]


def draw_sample(suite_name, position_count, seed=0, human_games=None, split="test"):
    return load_suite(suite_name).resize(position_count, seed).sample_positions(human_games, split)[suite_name]


def score_suite(suite_name, position_count, model_name="board", human_games=None):
    """Return the score, after checking that its figures survive a round trip through JSON."""
    suite = load_suite(suite_name).resize(position_count)
    score = suite.score_model(create_engine(*get_trained_model(model_name)), suite.sample_positions(human_games))
    summaries = {suite_name: score.summary}
    assert parse_score(json.loads(json.dumps(serialize_score(summaries)))) == summaries
    return score


def generate_rated_games(game_count=30, max_plies=50):
    games = generate_games(9, 0, game_count, split="test", max_plies=max_plies)
    games.info["white_rating"] = 1500
    games.info["black_rating"] = 2300
    return games


def copy_trained_model(name):
    model, tokenizer = get_trained_model(name)
    return copy.deepcopy(model), tokenizer


@pytest.mark.parametrize(("name", "min_ply", "max_ply"), [("diverse", 5, 40), ("deep", 41, 200), ("in-check", 5, 200)])
def test_generated_suites_sample_unfinished_positions_in_their_ply_range(name, min_ply, max_ply):
    sample = draw_sample(name, 3000)
    assert len(sample) == 3000
    assert min_ply <= sample.positions.plies.min() <= min_ply + 2
    assert sample.positions.plies.max() == max_ply
    for board in map(plain_arena.build_board, list_histories(sample)[::30]):
        assert not board.is_game_over()
        assert board.is_check() or name != "in-check"


def test_larger_sample_extends_a_smaller_one_with_the_same_seed():
    histories = list_histories(draw_sample("diverse", 50))
    assert list_histories(draw_sample("diverse", 2000))[:50] == histories
    assert not set(histories) & set(list_histories(draw_sample("diverse", 50, seed=1)))


def test_test_and_validation_splits_share_no_opening():
    test_openings, validation_openings = (
        {moves[:5] for moves in list_histories(draw_sample("diverse", 2000, split=split))}
        for split in ("test", "validation")
    )
    assert not test_openings & validation_openings


def iterate_castling_conditions(board):
    """For each rook with a clear path to an unmoved king: its right, and whether each king square is attacked."""
    king_square = chess.E1 if board.turn else chess.E8
    own_rooks = board.rooks & board.occupied_co[board.turn]
    for rook_square, step in ((king_square + 3, 1), (king_square - 4, -1)):
        has_pieces = board.king(board.turn) == king_square and own_rooks >> rook_square & 1
        if has_pieces and not chess.between(king_square, rook_square) & board.occupied:
            attacks = [board.is_attacked_by(not board.turn, king_square + step * distance) for distance in range(3)]
            yield bool(board.castling_rights >> rook_square & 1), *attacks


def has_castling_conditions(*expected):
    """Return a predicate for boards whose castling conditions, on either side, start with `expected`."""
    return lambda board: any(side[: len(expected)] == expected for side in iterate_castling_conditions(board))


def list_moves_into_check(board):
    return [move for move in board.pseudo_legal_moves if move not in board.legal_moves]


def has_adjacent_pawns_on_en_passant_rank(board):
    rank_mask = chess.BB_RANKS[3 + board.turn]
    white_pawns, black_pawns = (board.pieces(chess.PAWN, color) & rank_mask for color in chess.COLORS)
    return any(abs(white - black) == 1 for white in white_pawns for black in black_pawns)


RULE_PREDICATES = {
    "in-check": chess.Board.is_check,
    "double-check": lambda board: len(board.checkers()) == 2,
    "pin": lambda board: any(board.is_pinned(board.turn, move.from_square) for move in list_moves_into_check(board)),
    "king-into-attack": lambda board: (
        board.king(board.turn) in [move.from_square for move in list_moves_into_check(board)]
    ),
    "castling-allowed": lambda board: any(map(board.is_castling, board.legal_moves)),
    "castling-rights-lost": has_castling_conditions(False),
    "castling-out-of-check": has_castling_conditions(True, True),
    "castling-through-check": has_castling_conditions(True, False, True),
    "castling-into-check": has_castling_conditions(True, False, False, True),
    "en-passant-allowed": chess.Board.has_legal_en_passant,
    "en-passant-expired": has_adjacent_pawns_on_en_passant_rank,
    "en-passant-pinned": lambda board: (
        not board.is_check() and any(map(board.is_en_passant, list_moves_into_check(board)))
    ),
    "promotion": lambda board: any(move.promotion for move in board.legal_moves),
    "single-move": lambda board: board.legal_moves.count() == 1,
}
MOVE_PREDICATES = {
    "castling-allowed": chess.Board.is_castling,
    "en-passant-allowed": chess.Board.is_en_passant,
    "promotion": lambda board, move: move.promotion,
}


def test_each_rule_applies_in_its_positions():
    samples = load_suite("rules").resize(12 * len(RULE_PREDICATES)).sample_positions()
    assert list(samples) == list(RULE_PREDICATES)
    for rule, sample in samples.items():
        boards = [plain_arena.build_board(moves) for moves in list_histories(sample)]
        assert len(set(sample.game_ids)) == len(boards) == 12, rule
        assert all(map(RULE_PREDICATES[rule], boards)), rule
        if rule in MOVE_PREDICATES:
            moves, offsets = sample.positions.list_legal_moves(annotated=True)
            scores = LegalMoveScores(moves, offsets, np.zeros(len(moves)), np.zeros(12), np.zeros(12, bool))
            mask = select_rule_moves(rule, scores, sample.positions)
            actual = zip(scores.position_indices[mask].tolist(), map(format_uci, moves[mask].tolist()), strict=True)
            expected = {
                (index, move.uci())
                for index, board in enumerate(boards)
                for move in board.legal_moves
                if MOVE_PREDICATES[rule](board, move)
            }
            assert set(actual) == expected


def test_rules_suite_reports_each_rule_and_the_probability_of_allowed_moves():
    figures = score_suite("rules", 40).figures
    assert figures["positions"] == 3 * len(RULE_PREDICATES)
    assert figures["positions"] == sum(row["positions"] for row in figures["rules"].values())
    assert [rule for rule, row in figures["rules"].items() if "offered" in row] == [*MOVE_PREDICATES, "single-move"]


def test_every_failed_attempt_is_recorded_with_its_game():
    score = score_suite("diverse", 80, "square-pair")
    figures = score.figures
    attempts = [mistake.attempt for mistake in score.mistakes]
    assert attempts.count(1) == 80 - figures["first_try"] == sum(figures["illegal"].values())
    assert attempts.count(3) == 80 - figures["with_retry"] > 0
    for mistake in score.mistakes:
        board = plain_arena.build_board(mistake.game.split())
        assert board.ply() == mistake.ply
        assert mistake.move not in [move.uci() for move in board.legal_moves]


def test_both_colors_suite_divides_its_positions_by_color():
    figures = score_suite("both-colors", 70).figures
    assert figures["positions"] == 70 == sum(row["positions"] for row in figures["by_color"].values())


def test_full_games_are_played_to_their_end():
    figures = score_suite("full-games", 60).figures
    assert figures["positions"] >= 60
    assert figures["games"] % 2 == 0
    assert figures["wins"] + figures["draws"] + figures["losses"] == figures["games"]
    assert sum(figures["endings"].values()) == figures["games"]
    assert figures["losses"] > 0
    assert "checkmate" in figures["endings"]
    assert "move limit" not in figures["endings"]


def test_official_interval_counts_a_repeated_game_once(monkeypatch):
    def generate_opponent_move(engine, positions, retry_samples, cache):
        board = plain_arena.build_board(positions.games.spelled(0))
        moves = np.array([encode_move(choose_opponent_move(board))])
        return GenerationResults(moves, moves, [[]])

    monkeypatch.setattr(playing, "generate_moves", generate_opponent_move)
    figures = score_suite("official", 7).figures
    assert figures["positions"] == figures["first_try"] == 500
    assert figures["distinct_positions"] <= 25
    assert figures["first_try_interval"][0] < 0.3  # one distinct game


def test_official_suite_scores_a_san_model_in_the_arenas_notation():
    suite = replace(load_suite("official"), positions=5)
    figures = suite.score_model(create_engine(*get_trained_model("san")), {}).figures
    assert figures["notation"] == "arena"
    assert figures["with_retry"] == 0


def test_excluded_games_are_not_sampled():
    games = generate_rated_games()
    sample = draw_sample("human", 10_000, human_games=HumanGames(games, np.arange(5, 30)))
    assert set(sample.game_ids) == set(range(5))
    assert len(sample) == games.lengths[:5].sum()
    assert len(draw_sample("human", 10, human_games=HumanGames(games, np.arange(30)))) == 0


def test_move_match_starts_at_ply_11_and_stops_at_a_low_clock():
    games = generate_rated_games(2)
    games.info["base_seconds"] = 180, 900
    clocks = np.full(len(games.moves), 100, np.float32)
    clocks[21] = 29  # after Black's eleventh move in the first game; the increment then raises it again
    human_games = HumanGames(Games(games.moves, games.offsets, games.info, clocks))
    sample = draw_sample("move-match", 1000, human_games=human_games)
    assert sample.positions.plies[sample.game_ids == 0].tolist() == list(range(10, 23))
    assert sample.positions.plies[sample.game_ids == 1].tolist() == list(range(10, 50))
    assert score_suite("move-match", 1000, human_games=human_games).figures["allie"]["positions"] == 13


def test_move_match_figures_agree_with_the_models_logits():
    model, tokenizer = get_trained_model("uci")
    human_games = HumanGames(generate_rated_games(4, 24))
    sample = draw_sample("move-match", 40, human_games=human_games)
    human_moves = map(format_uci, sample.positions.get_played_moves().tolist())
    matches = []
    negative_log_likelihoods = []
    legal_totals = []
    for history, human_move in zip(list_histories(sample), human_moves, strict=True):
        board = plain_arena.build_board(history)
        logits = model(input_ids=plain_arena.encode_prompt(model, tokenizer, board)).logits[0, -1]
        token_probabilities = logits.softmax(0).tolist()
        probabilities = {
            move.uci(): token_probabilities[tokenizer.convert_tokens_to_ids(move.uci())] for move in board.legal_moves
        }
        matches.append(max(probabilities, key=probabilities.get) == human_move)
        legal_totals.append(sum(probabilities.values()))
        negative_log_likelihoods.append(-np.log(probabilities[human_move] / legal_totals[-1]))
    figures = score_suite("move-match", 40, "uci", human_games).figures
    assert figures["top1_move_match_pct"] == pytest.approx(100 * np.mean(matches))
    assert figures["mean_nll_legal"] == pytest.approx(np.mean(negative_log_likelihoods), rel=1e-4)
    assert figures["valid_prob_mass"] == pytest.approx(np.mean(legal_totals), rel=1e-4)
    assert figures["game_end_accuracy"] == 0
    assert set(figures["by_rating"]) == {"1400-1599", "2200 and over"}


def test_game_end_rates_are_one_for_a_model_that_always_ends_the_game():
    model, tokenizer = copy_trained_model("uci")
    with torch.no_grad():
        model.final_norm.weight.zero_()
        model.final_norm.bias.fill_(1)
        model.head.weight[tokenizer.eos_token_id] = 9
    suite = load_suite("move-match").resize(20)
    samples = suite.sample_positions(HumanGames(generate_rated_games()))
    figures = suite.score_model(create_engine(model, tokenizer), samples).figures
    assert figures["game_end_accuracy"] == figures["early_end_rate"] == 1
    assert figures["illegal"]["unreadable"] == 20


def test_positions_are_grouped_by_the_movers_rating_and_by_phase():
    positions = generate_rated_games(1, 300).list_positions()
    assert (group_by_rating(positions)["1400-1599"] == (positions.plies % 2 == 0)).all()
    moves = positions.games.spelled(0)
    piece_counts = [len(plain_arena.build_board(moves[:ply]).piece_map()) for ply in positions.plies[::10]]
    assert group_by_phase(positions)["endgame"][::10].tolist() == [count <= 14 for count in piece_counts]
    assert min(piece_counts) <= 14


def test_validation_is_deterministic_and_preserves_training_mode_and_random_state():
    model, tokenizer = copy_trained_model("square-pair")
    model.train()
    random_state = torch.get_rng_state()
    scores, repeated_scores = (
        compute_validation_scores(
            create_engine(model, tokenizer), position_count=40, human_games=generate_rated_games()
        )
        for _ in range(2)
    )
    assert scores == repeated_scores
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    names = ("diverse", "deep", "in_check", "human")
    assert set(scores) == {*names, *(f"illegal_{name}" for name in names), "move_match", "move_nll"}
    assert 0 < scores["illegal_diverse"] < scores["illegal_in_check"] < 1


@pytest.mark.parametrize("uci_games", [[], [[]], [["e2e4"]]])
def test_scores_accept_an_empty_or_tiny_store(uci_games):
    engine = create_engine(*get_trained_model("board"))
    games = Games.from_uci(uci_games)
    scores = compute_validation_scores(engine, position_count=5, human_games=games)
    assert ("human" in scores) == (uci_games == [["e2e4"]])
    assert "move-match" not in score_card_suites(engine, position_count=5, human_games=games)["suites"]


def test_model_with_nan_weights_scores_zero():
    model, tokenizer = copy_trained_model("board")
    model.enter.weight.data.fill_(float("nan"))
    scores = compute_validation_scores(create_engine(model, tokenizer), position_count=5, human_games=None)
    assert scores["diverse"] == 0


def test_card_score_is_plain_json_and_its_tables_label_san():
    engine = create_engine(*get_trained_model("san"))
    score = score_card_suites(engine, position_count=12, human_games=generate_rated_games())
    assert list(score["suites"]) == ["diverse", "deep", "in-check", "both-colors", "human", "move-match"]
    assert json.loads(json.dumps(score, allow_nan=False)) == score
    suites = parse_score(score)
    for table in (build_score_table(suites), *build_detail_tables(suites)):
        assert {len(row) for row in table.rows} == {len(table.columns)}
    assert all("in SAN" in row[0] for row in build_score_table(suites).rows)


def test_parse_score_names_the_damaged_suite():
    with pytest.raises(FormatError, match="The score on diverse is damaged"):
        parse_score({"suites": {"diverse": {"positions": 5}}})


def test_load_suite_refuses_an_invalid_file_or_an_unknown_name(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text('kind="positions"\nversion=1\ndescription=""\npositions=9\nmin_plies=9\nmax_plies=3\nshare=1')
    with pytest.raises(ConfigError, match="min_plies"):
        load_suite(str(path))
    with pytest.raises(ConfigError, match="Did you mean diverse"):
        load_suite("divers")

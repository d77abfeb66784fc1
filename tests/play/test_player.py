"""The player, compared with plain forward passes over whole games."""

import copy
import itertools
import math

import chess
import numpy as np
import pytest
import torch
from eval_models import MODEL_SETTINGS, get_trained_model, write_external_entry
from play_support import build_board, compute_uncached_probabilities, get_game_prefix
from support import generate_varied_games, iterate_boards

import tinychess
from tinychess.errors import TinychessError
from tinychess.games.uncompiled import UncompiledGames, list_annotated_moves
from tinychess.inference.plain_engine import PlainEngine
from tinychess.models.board.fast_path import FastBoardModel
from tinychess.models.building import build_model
from tinychess.models.engines import create_engine
from tinychess.models.transformer.modeling import TransformerModel
from tinychess.play import player as player_module
from tinychess.play import weight_snapshot
from tinychess.play.player import Player
from tinychess.play.sampling import SamplingSettings
from tinychess.tokenizers.vocabulary import Vocabulary


@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_cached_probabilities_equal_uncached_ones_after_takebacks_and_beyond_the_context(name):
    model, tokenizer = get_trained_model(name)
    player = Player(model, tokenizer)
    engine = create_engine(model, tokenizer) if name == "board" else PlainEngine(model, tokenizer, is_batched=True)
    for ply_count in (0, 1, 2, 4, 4, 7, 5, 6, 30, 0, 3, 60, 998, 1000):
        game = get_game_prefix(ply_count)
        probabilities = player.probabilities(game)
        assert probabilities == pytest.approx(compute_uncached_probabilities(engine, game), abs=2e-4)
        assert player.move(game) == next(iter(probabilities))


@pytest.mark.parametrize(
    ("name", "model_class", "method_name"),
    [("board", FastBoardModel, "embed_moves"), ("piece-square", TransformerModel, "hidden")],
)
def test_a_turn_processes_only_the_new_moves(name, model_class, method_name, monkeypatch):
    player = Player(*get_trained_model(name))
    player.move(get_game_prefix(80))
    original_method = getattr(model_class, method_name)
    token_counts = []

    def record_token_count(model, token_ids, *arguments):
        token_counts.append(token_ids.numel())
        return original_method(model, token_ids, *arguments)

    monkeypatch.setattr(model_class, method_name, record_token_count)
    player.move(get_game_prefix(82))
    assert 0 < token_counts[0] < 20
    token_counts.clear()
    player.play_turn(build_board(*get_game_prefix(84)), SamplingSettings())
    assert 0 < token_counts[0] < 20


def test_whole_move_tokens_give_the_softmax_over_the_legal_moves():
    model, tokenizer = get_trained_model("uci")
    logits = model(**tokenizer("[BOS] WPe2e4", return_tensors="pt")).logits[0, -1].detach()
    board = build_board("e2e4")
    legal_moves = list(board.legal_moves)
    probabilities = (logits[tokenizer.convert_tokens_to_ids([move.uci() for move in legal_moves])] / 0.5).softmax(0)
    expected = dict(zip(legal_moves, probabilities.tolist(), strict=True))
    assert Player(model, tokenizer).probabilities(board, temperature=0.5) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_a_large_model_plays_its_likeliest_move(name, monkeypatch):
    small_player = Player(*get_trained_model(name))
    monkeypatch.setattr(player_module, "_LARGE_PARAMETER_COUNT", 0)
    large_player = Player(*get_trained_model(name))
    assert not small_player._uses_search
    assert large_player._uses_search == (name != "board")
    for ply_count in range(0, 45, 3):
        game = get_game_prefix(ply_count)
        expected = small_player.probabilities(game)
        assert expected[large_player.move(game)] == pytest.approx(max(expected.values()), rel=1e-4)
        assert large_player.probabilities(game) == pytest.approx(expected, abs=1e-4)


def test_sampling_follows_the_probabilities_and_top_p_keeps_the_fewest_moves():
    player = Player(*get_trained_model("board"), seed=1)
    full = player.probabilities("e4")
    truncated = player.probabilities("e4", top_p=0.4)
    nucleus = [move for move, probability in truncated.items() if probability]
    assert nucleus == list(full)[: len(nucleus)]
    assert sum(full[move] for move in nucleus[:-1]) < 0.4 <= sum(full[move] for move in nucleus)
    samples = [player.move("e4", temperature=1, top_p=0.4) for _ in range(400)]
    assert set(samples) == set(nucleus)
    for move in nucleus:
        assert abs(samples.count(move) / 400 - truncated[move]) < 4 * math.sqrt(truncated[move] / 400)
    same_seed_player = Player(*get_trained_model("board"), seed=1)
    assert [same_seed_player.move("e4", temperature=1, top_p=0.4) for _ in range(20)] == samples[:20]


@pytest.mark.parametrize("name", ["board", "piece-square"])
def test_the_rating_conditions_the_model(name):
    torch.manual_seed(0)
    vocabulary = Vocabulary(name="piece-square", ratings=True)
    model = build_model(MODEL_SETTINGS[name][0], vocabulary).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    player = Player(model, vocabulary.get_tokenizer())
    engine = create_engine(model, player.tokenizer)
    results = []
    for ply_count, rating in ((0, 1200), (2, 1200), (4, 1200), (4, 2400), (4, None)):
        game = get_game_prefix(ply_count)
        game_info = {"white_rating": rating, "black_rating": rating, "base_seconds": 300} if rating else {}
        results.append(player.probabilities(game, rating=rating))
        assert results[-1] == pytest.approx(compute_uncached_probabilities(engine, game, **game_info), abs=1e-5)
    assert results[2] != pytest.approx(results[3], abs=1e-5)
    assert results[3] != pytest.approx(results[4], abs=1e-5)


def test_every_form_of_a_game_gives_the_same_probabilities():
    player = Player(*get_trained_model("board"))
    board = chess.Board()
    san_moves = ["e4", "e5", "Nf3", "Nc6", "Bc4", "Nf6", "O-O"]
    for move in san_moves:
        board.push_san(move)
    uci_moves = [move.uci() for move in board.move_stack]
    expected = player.probabilities(board)
    assert set(expected) == set(board.legal_moves)
    text = "1.e4 e5 2. Nf3 Nc6 3. Bc4 3... Nf6 4. 0-0"
    for game in (san_moves, uci_moves, board.move_stack, iter(san_moves), text):
        assert player.probabilities(game) == expected
    assert player.probabilities("f3 e5 g4 Qh4#") == {}


def test_a_game_as_text_may_contain_annotations_and_a_result():
    player = Player(*get_trained_model("board"))
    assert player.probabilities("1.e4! e5 $1 2. nf3 !? NC6 1-0") == player.probabilities("e4 e5 Nf3 Nc6")


def step_optimizer(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), 0.05).step()


def load_scaled_weights(model):
    model.load_state_dict({name: 0.7 * value for name, value in model.state_dict().items()}, assign=True)


def write_through_data(model):
    model.embedding.weight.data[model.config.bos_token_id] *= -3


@pytest.mark.parametrize("name", ["board", "piece-square"])
def test_a_player_drops_its_cache_when_the_weights_change(name):
    shared_model, tokenizer = get_trained_model(name)
    model = copy.deepcopy(shared_model)
    player = Player(model, tokenizer)
    game = ["e2e4", "e7e5"]
    for change_weights in (write_through_data, step_optimizer, load_scaled_weights):
        previous = player.probabilities(game)
        change_weights(model)
        expected = compute_uncached_probabilities(create_engine(model, tokenizer), game)
        assert previous != pytest.approx(expected, abs=1e-4)
        assert player.probabilities(game) == pytest.approx(expected, abs=1e-5)


def test_a_large_models_snapshot_samples_its_values(monkeypatch):
    monkeypatch.setattr(weight_snapshot, "_MAX_COMPARED_COUNT", 0)
    model = torch.nn.Linear(1000, 1000)
    snapshot = weight_snapshot.WeightSnapshot(model)
    assert snapshot.matches_model(model)
    model.weight.data[7] = 0
    assert not snapshot.matches_model(model)


def test_python_chess_annotates_moves_as_the_compiled_rules_do():
    games = generate_varied_games(1, max_plies=120)
    uncompiled_games = UncompiledGames.from_moves(games.moves, games.offsets)
    assert np.array_equal(uncompiled_games.annotated_moves, games.annotated_moves)
    actual = np.concatenate([list_annotated_moves(board) for board in iterate_boards(games)])
    assert np.array_equal(actual, games.list_positions().list_legal_moves(annotated=True)[0])


@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_a_player_without_kernels_gives_the_same_probabilities(name):
    compiled_player = Player(*get_trained_model(name))
    uncompiled_player = Player(*get_trained_model(name), use_kernels=False)
    for ply_count in (0, 5, 7, 70):
        game = get_game_prefix(ply_count)
        assert uncompiled_player.probabilities(game) == pytest.approx(compiled_player.probabilities(game), abs=2e-4)


@pytest.fixture(scope="module")
def board_player():
    return Player(*get_trained_model("board"))


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ("e4 e4", {}, "'e4' is not a legal move at move 1 for black"),
        (["e4", "--"], {}, "not a legal move"),
        ("Nf3 a6 d3 a5 Nd2", {}, r"is ambiguous \(Nfd2 or Nbd2\)"),
        ("f3 e5 g4 Qh4#", {}, "no legal move"),
        (chess.Board("4k3/8/8/8/8/8/8/4K2R w K - 0 1"), {}, "cannot read a set-up position"),
        (build_board("e2e4", "0000"), {}, "0000 is not a legal move at ply 2"),
        (build_board("e2e5"), {}, "e2e5 is not a legal move at ply 1"),
        ("8/8/8/8/8/8/8/4K2R w K - 0 1", {}, "is not valid"),
        ("4k3/8/8/8/8/8/4K2R w K - 0 1", {}, "is not a FEN"),
        (chess.Board(chess960=True), {}, "not Chess960"),
        ("", {"nodes": 10}, "no value head"),
        ("", {"nodes": 10, "temperature": 1}, "cannot be combined"),
        ("", {"rating": 1500}, "without ratings"),
        ("", {"temperature": math.nan}, "temperature"),
        ("", {"top_p": 0}, "top_p"),
        ("", {"top_p": 0.5}, "no effect unless temperature"),
        (itertools.cycle(["Nf3", "Nf6", "Ng1", "Ng8"]), {}, "at most 20,000 plies"),
    ],
)
def test_invalid_input_raises_and_leaves_the_player_usable(game, options, message, board_player):
    with pytest.raises(TinychessError, match=message):
        board_player.move(game, **options)
    assert board_player.move("d4") in build_board("d2d4").legal_moves


def test_external_code_runs_only_with_trust_remote_code(tmp_path, run_cli):
    marker_path = tmp_path / "imported"
    model, tokenizer = write_external_entry(tmp_path / "external", end=f"open({str(marker_path)!r}, 'w').close()")
    with pytest.raises(TinychessError, match="trust-remote-code"):
        tinychess.load(tmp_path / "external")
    assert not marker_path.exists()
    # A subprocess, because loading an external entry patches transformers.
    process = run_cli("uci", "external", "--trust-remote-code", input="position startpos moves e2e4\ngo\n")
    expected = compute_uncached_probabilities(PlainEngine(model.eval(), tokenizer), ["e2e4"])
    assert process.stdout.split()[-1] == max(expected, key=expected.get).uci()

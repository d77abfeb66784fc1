"""The positions that trials are scored on, and how an answer counts towards the objective."""

from types import SimpleNamespace

import chess
import numpy as np
import pytest
import torch
from eval_models import get_trained_model
from support import generate_varied_games

from tinychess.arena.opponent import choose_opponent_move
from tinychess.evaluation.sampling import Sample
from tinychess.evaluation.score import score_sample
from tinychess.games.games import Games
from tinychess.inference.plain_engine import PlainEngine
from tinychess.models.engines import create_engine
from tinychess.sweep import scoring
from tinychess.sweep.scoring import ScoringInputs, TrialScorer, measure_model, play_own_games, sum_illegality_by_game
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils.time_limits import TimeBudget


class ScriptedModel(torch.nn.Module):
    """It continues a prompt of `prompt_length` tokens with `answer_ids`, and repeats the last of them."""

    device = torch.device("cpu")
    config = SimpleNamespace(n_ctx=128)

    def __init__(self, prompt_length, answer_ids, vocabulary_size):
        super().__init__()
        self.prompt_length = prompt_length
        self.answer_ids = answer_ids
        self.vocabulary_size = vocabulary_size

    def forward(self, input_ids):
        logits = torch.zeros(len(input_ids), 1, self.vocabulary_size)
        logits[..., self.answer_ids[min(input_ids.shape[1] - self.prompt_length, len(self.answer_ids) - 1)]] = 40
        return SimpleNamespace(logits=logits)


@pytest.mark.parametrize(
    ("history", "words", "has_separator", "expected"),
    [
        ([], ["WPe2e4", "BPe7e5"], True, 0),
        ([], ["WPe2e4", "BPe7e5"], False, 1),  # the arena reads e2e4b
        (["e2e4"], ["BPe7e5", "WPd2d4"], False, 0),  # "WPd" holds no promotion letter, so the arena reads e7e5
    ],
)
def test_missing_separator_counts_as_the_arena_parses_it(history, words, has_separator, expected):
    tokenizer = Vocabulary(name="piece-square").get_tokenizer()
    games = Games.from_uci([history])
    prompt = " ".join([tokenizer.bos_token, *games.spelled(0, "arena")])
    prompt_length = len(tokenizer(prompt)["input_ids"])
    answer_ids = tokenizer(" ".join([prompt, *words]))["input_ids"][prompt_length:]
    if not has_separator:
        answer_ids.remove(answer_ids[-1])
    engine = PlainEngine(ScriptedModel(prompt_length, answer_ids, len(tokenizer)), tokenizer)
    scores = score_sample(engine, "diverse", Sample(games.list_final_positions(), np.array([0])))
    assert scores.illegal_probabilities == pytest.approx([0], abs=1e-6)
    assert sum_illegality_by_game(scores, "diverse")["diverse/0"] == pytest.approx((1, expected), abs=1e-6)


def test_own_games_start_from_validation_openings_and_face_the_arenas_opponent(monkeypatch):
    splits = []
    generate_games = scoring.generate_games
    monkeypatch.setattr(
        scoring,
        "generate_games",
        lambda *args, **kwargs: splits.append(kwargs["split"]) or generate_games(*args, **kwargs),
    )
    sample = play_own_games(create_engine(*get_trained_model("board")), position_count=30, seed=0)
    assert splits == ["validation"]
    positions = sample.positions
    for game_index, first_ply in enumerate([7, 6]):  # Black's game, then White's
        model_plies = positions.plies[sample.game_ids == game_index]
        assert model_plies.tolist() == list(range(first_ply, first_ply + 2 * len(model_plies), 2))
        board = chess.Board()
        for ply, move in enumerate(positions.games.spelled(game_index)):
            if ply >= 6 and ply not in model_plies:
                assert move == choose_opponent_move(board).uci()
            board.push_uci(move)


def test_models_of_different_families_share_their_games_and_each_sample_adds_new_ones():
    inputs = ScoringInputs(generate_varied_games(games_per_style=1, max_plies=30))
    board_engine = create_engine(*get_trained_model("board"))
    board, scores = measure_model(board_engine, inputs, 10)
    transformer, _ = measure_model(create_engine(*get_trained_model("piece-square")), inputs, 10)
    assert list(board.illegality_sums) == ["diverse", "deep", "in_check", "human", "own_games"]
    assert board.legal_counts.keys() == transformer.legal_counts.keys()
    assert board.match_rate == scores["move_match"]
    assert scores["objective_standard_error"] > 0
    second_sample, _ = measure_model(board_engine, inputs, 10, sample_index=1)
    assert all(game.startswith("human/") for game in board.legal_counts.keys() & second_sample.legal_counts.keys())
    assert second_sample.objective != board.objective


@pytest.mark.parametrize(("max_seconds", "expected_count"), [(1000, 10), (0, 1)])
def test_last_validation_ignores_the_trainers_budget_and_scores_fewer_only_past_its_own(max_seconds, expected_count):
    model, tokenizer = get_trained_model("board")
    scorer = TrialScorer(lambda: max_seconds)
    score_model = scorer.create_scorer(tokenizer, None, 10, np.empty(0, np.uint64))
    assert score_model(model, TimeBudget())["scored_positions"] == 2
    scorer.track_progress(SimpleNamespace(totals=SimpleNamespace(progress=1.0)))
    assert score_model(model, TimeBudget(0, 0)).get("scored_positions", 10) == expected_count
    assert scorer.measurement.position_count == expected_count

"""`[%eval]` comments as labels, and the agreement with labels that a validation reports."""

import numpy as np
import pytest
from eval_models import get_trained_model
from support import TINY_SETTINGS, write_evaluated_pgn, write_pgn

from tinychess.api.data import prepare
from tinychess.api.label import label_from_evaluations
from tinychess.api.train import train
from tinychess.artifacts.ancestry import read_stages
from tinychess.errors import TinychessError
from tinychess.evaluation.engine_match import load_validation_labels, score_engine_matches
from tinychess.games.filters import Filters
from tinychess.games.mix import NO_LABEL_SCORE, GameMixer
from tinychess.games.settings import DataSettings
from tinychess.inference.generation import generate_and_score_moves
from tinychess.labels.store import load_labelled_games
from tinychess.models.engines import create_engine
from tinychess.submission.reproduction import list_training_commands
from tinychess.submission.training_summary import describe_training

ALL_TRAIN = Filters(validation_share=0, test_share=0)
ANNOTATED_GAME = """[Event "?"]

1. e4 { [%clk 0:03:00] } e5 { [%eval 0.3] [%clk 0:03:00] } 2. Bc4 { [%clk 0:02:59] [%eval
-0.05,21] } ( 2. Nf3 { [%eval 9.0] } ) 2... Nc6 { [%eval 12,18] } 3. Qh5 { [%eval -.1] }
3... Nf6 { [%eval #1] } 4. Qxf7# 1-0
"""


def test_scores_are_the_movers_and_mistakes_and_book_moves_have_none(tmp_path):
    (tmp_path / "game.pgn").write_text(ANNOTATED_GAME)
    corpus = prepare([str(tmp_path / "game.pgn")], tmp_path / "corpus", ALL_TRAIN)
    summary = label_from_evaluations(corpus.path, [str(tmp_path / "game.pgn")])
    labelled = load_labelled_games(corpus, "train")
    assert labelled.labels["scores"][:, 0].tolist() == [NO_LABEL_SCORE, -30, -5, -12, -10, NO_LABEL_SCORE, 9900]
    assert np.array_equal(labelled.labels["moves"][:, 0], labelled.games.moves)
    assert (summary.games, summary.positions) == (1, 5)
    mixer = GameMixer(DataSettings(human=0, labelled=1), corpus.split("train"), "train", 0, 1, labelled)
    sample = mixer.sample_games(0)
    assert np.flatnonzero(~sample.compute_target_mask(sample.games.list_positions())).tolist() == [0, 5]


def test_second_file_adds_to_the_labels_and_a_file_without_evaluations_is_refused(tmp_path):
    (tmp_path / "game.pgn").write_text(ANNOTATED_GAME)
    paths = [tmp_path / "game.pgn", write_evaluated_pgn(tmp_path / "more.pgn", 5), write_pgn(tmp_path / "plain.pgn", 2)]
    corpus = prepare(paths, tmp_path / "corpus", ALL_TRAIN)
    with pytest.raises(TinychessError, match=r"has an \[%eval\] comment"):
        label_from_evaluations(corpus.path, paths[2:])
    assert not (tmp_path / "corpus.labels").exists()
    assert label_from_evaluations(corpus.path, paths[:1]).games == 1
    assert label_from_evaluations(corpus.path, paths[1:]).games == 6
    assert label_from_evaluations(corpus.path, paths).games == 6


def test_train_takes_the_evaluations_of_its_pgn_and_reports_them(tmp_path):
    path = write_evaluated_pgn(tmp_path / "games.pgn", 20)
    corpus = prepare([str(path)], tmp_path / "corpus", Filters(validation_share=0.3))
    settings = TINY_SETTINGS["board"] | {"data.human": 0.25, "data.labelled": 0.5, "schedule.scored_positions": 2}
    result = train("board", data=corpus.path, steps=1, settings=settings, out=tmp_path / "run")
    assert 0 <= result["validation"]["engine_match"] <= 1
    stages = read_stages("run", tmp_path / "run")
    assert f"evaluations in the comments of {len(corpus.split('train'))} of those games" in describe_training(stages)
    assert list_training_commands(stages)[1] == "tinychess data label data/again --evals games.pgn"


def test_engine_match_compares_the_first_answer_with_the_label_of_unseen_games(tmp_path):
    path = write_evaluated_pgn(tmp_path / "games.pgn", 20)
    corpus = prepare([str(path)], tmp_path / "corpus", Filters(validation_share=0.3))
    label_from_evaluations(corpus.path, [str(path)])
    hashes = corpus.read_move_hashes("validation")
    assert load_validation_labels(corpus, hashes) is None
    labelled = load_validation_labels(corpus, hashes[2:])
    assert labelled.source_hashes.tolist() == hashes[:2].tolist()
    engine = create_engine(*get_trained_model("square-pair"))
    positions = labelled.games.list_positions()
    answers, _ = generate_and_score_moves(engine, positions[positions.get_played_moves() >= 0])
    has_move = answers.first_moves >= 0
    labelled.labels["moves"][:, 0] = np.where(np.arange(len(has_move)) < 30, answers.first_moves, 0)
    labelled.labels["scores"][~has_move, 0] = NO_LABEL_SCORE
    matches = score_engine_matches(engine, labelled, 1000)
    assert matches.is_match.tolist() == (matches.game_ids == 0).tolist()
    assert len(matches.is_match) == np.count_nonzero(has_move.reshape(2, 30)[:, 10:]) > 0

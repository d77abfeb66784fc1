"""The `player` filter: which games are kept, and whose moves are learned and scored."""

import json

import numpy as np
import pytest
from support import TINY_SETTINGS, write_pgn

from tinychess.api.data import prepare
from tinychess.api.train import build_recipe
from tinychess.errors import DataError, FormatError
from tinychess.evaluation.sampling import HumanGames
from tinychess.evaluation.suites import sample_suite
from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters
from tinychess.games.games import BLACK_BIT, WHITE_BIT
from tinychess.games.mix import GameSample
from tinychess.games.sources import open_games
from tinychess.training.initialization import build_objective

PLAYER = "M\u00fcller, A. (x)"
NAMES = [(PLAYER, "bo"), ("bo", "cy"), ("cy", " m\u00fcller,  a. (X)"), (f"{PLAYER}2", "bo")]
MOVES = ["e4 e5", "d4 d5", "c4 c5", "f4 f5"]


def list_games(corpus):
    games = corpus.get_all_games().take(np.arange(len(corpus)))
    return [(games.spelled(index, "san")[0], colors) for index, colors in enumerate(games.player_colors.tolist())]


def format_games(suffix):
    rows = [(*names, moves) for names, moves in zip(NAMES, MOVES, strict=True)]
    if suffix == "pgn":
        return "".join(f'[White "{white}"]\n[Black "{black}"]\n\n1. {moves} *\n\n' for white, black, moves in rows)
    if suffix == "csv":
        return "white_id,black_id,moves\n" + "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)
    return "".join(
        json.dumps(
            {"players": {"white": {"user": {"name": white}}, "black": {"user": {"name": black}}}, "moves": moves}
        )
        + "\n"
        for white, black, moves in rows
    )


@pytest.mark.parametrize(
    ("suffix", "encoding"), [("pgn", "utf-8"), ("pgn", "latin-1"), ("csv", "utf-8"), ("ndjson", "utf-8")]
)
def test_filter_keeps_the_players_games_with_their_color(tmp_path, suffix, encoding):
    path = tmp_path / f"games.{suffix}"
    path.write_text(format_games(suffix), encoding)
    corpus = prepare([path], tmp_path / "corpus", Filters(player=PLAYER))
    assert list_games(corpus) == [("e4", WHITE_BIT), ("c4", BLACK_BIT)]
    assert corpus.counts.skipped == {"player": 2}


def test_corpus_keeps_its_player_when_it_is_extended_or_filtered_and_has_no_other(tmp_path):
    path = tmp_path / "games.pgn"
    path.write_text(format_games("pgn"), "utf-8")
    (tmp_path / "more.pgn").write_text(f'[Black "{PLAYER}"]\n\n1. b3 b6 2. Bb2 *\n', "utf-8")
    prepare([path], tmp_path / "mine", Filters(player=PLAYER))
    mine = prepare([tmp_path / "more.pgn"], tmp_path / "mine", append=True)
    assert list_games(open_games([mine.path], Filters(min_plies=3))) == [("b3", BLACK_BIT)]
    with pytest.raises(DataError, match="holds only the games of"):
        open_games([mine.path], Filters(player="bo"))
    with pytest.raises(DataError, match="has no players' names"):
        open_games([prepare([path], tmp_path / "all").path], Filters(player="bo"))
    (mine.path / "player_colors.bin").write_bytes(bytes([WHITE_BIT] * 3))
    with pytest.raises(FormatError, match=r"player_colors\.bin"):
        Corpus(mine.path)
    assert prepare([path], mine.path, force=True).get_all_games().take(np.arange(1)).player_colors is None
    assert not (mine.path / "player_colors.bin").exists()


@pytest.fixture
def black_games(tmp_path):
    path = write_pgn(tmp_path / "games.pgn", 4, max_plies=20)
    path.write_text(path.read_text().replace('[Black "?"]', '[Black "ada"]'))
    return prepare([path], tmp_path / "corpus", Filters(player="Ada")).get_all_games()


def build_human_batch(store, family, settings):
    objective = build_objective(build_recipe(family, TINY_SETTINGS[family] | settings, {}))
    sample = GameSample(store.take(np.arange(4)), np.ones(4, bool), np.zeros(4, bool))
    return objective.build_batch(sample, np.random.default_rng(0))


def test_board_model_is_trained_only_where_the_player_is_to_move(black_games):
    batch = build_human_batch(black_games, "board", {})
    assert set(((batch.last_moves - batch.first_moves) % 2).tolist()) == {1}


def test_transformer_has_targets_only_for_the_players_moves(black_games):
    batch = build_human_batch(black_games, "transformer", {"tokenizer.name": "uci"})
    trained_plies = batch.position_ids[batch.target_positions[batch.target_weights > 0]]
    assert trained_plies.tolist() == list(range(1, 20, 2)) * 4


def test_suites_ask_only_for_the_players_moves(black_games):
    plies = sample_suite("move-match", 100, HumanGames(black_games)).positions.plies
    assert plies.tolist() == list(range(11, 20, 2)) * 4

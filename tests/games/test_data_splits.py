"""Splits across copies of a game, and across corpora that are filtered again or combined."""

import pytest

from tinychess.api import data
from tinychess.errors import ConfigError
from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters
from tinychess.games.games import SPLITS
from tinychess.games.prepare import add_games
from tinychess.games.reading.inputs import ReadOptions, find_inputs
from tinychess.games.sources import open_games
from tinychess.games.split_assignment import HASH_ONLY_PLAN

pytestmark = pytest.mark.usefixtures("cache_directory")

SHARES = {"validation_share": 0.25, "test_share": 0.25}
COPIES_BY_ID = Filters(keep_duplicates=True, split_by="id", **SHARES)


def get_hash_sets(corpus):
    return {split: set(corpus.read_move_hashes(split).tolist()) for split in SPLITS}


def count_leaks(corpus):
    hash_sets = get_hash_sets(corpus).values()
    return sum(map(len, hash_sets)) - len(set.union(*hash_sets))


def prepare_as_released(sources, directory, filters):
    directory.mkdir()
    add_games(directory, find_inputs(sources), filters, HASH_ONLY_PLAN, ReadOptions())
    return Corpus(directory)


@pytest.fixture
def duplicate_paths(tmp_path, pgn_games):
    """Two files, each with every game twice, and no id repeated."""
    paths = [tmp_path / "a.pgn", tmp_path / "b.pgn"]
    for path in paths:
        path.write_text("".join(f'[GameId "{path.stem}{index:07}"]\n{pgn}' for index, pgn in enumerate(pgn_games * 2)))
    return paths


@pytest.fixture
def corpus(duplicate_paths, tmp_path):
    return data.prepare(duplicate_paths[:1], tmp_path / "source", Filters(split_by="id", **SHARES))


def test_copies_under_other_ids_share_the_split_of_the_first(duplicate_paths, corpus, tmp_path):
    combined = data.prepare(duplicate_paths, tmp_path / "together", COPIES_BY_ID)
    assert len(combined) == 4 * len(corpus)
    assert get_hash_sets(combined) == get_hash_sets(corpus)
    data.prepare(duplicate_paths[:1], tmp_path / "appended", COPIES_BY_ID)
    assert data.prepare(duplicate_paths[1:], tmp_path / "appended", append=True).fingerprint == combined.fingerprint


def test_released_corpus_with_leaks_opens_and_is_rebuilt_for_a_resumed_run(duplicate_paths, tmp_path):
    released = prepare_as_released(duplicate_paths, tmp_path / "released", COPIES_BY_ID)
    assert count_leaks(open_games([released.path])) > 0
    resumed = open_games(duplicate_paths, COPIES_BY_ID, resume_fingerprint=released.fingerprint)
    assert resumed.fingerprint == released.fingerprint
    assert count_leaks(open_games(duplicate_paths, COPIES_BY_ID)) == 0
    refiltered = data.prepare([released.path], tmp_path / "refiltered", Filters(keep_duplicates=True))
    assert count_leaks(refiltered) == 0
    assert get_hash_sets(refiltered)["test"] == get_hash_sets(released)["test"]


def test_filtering_again_keeps_splits_and_split_settings(corpus, tmp_path):
    filters = Filters(min_plies=50)
    for filtered in (data.prepare([corpus.path], tmp_path / "long", filters), open_games([corpus.path], filters)):
        assert 0 < len(filtered) < len(corpus)
        assert filtered.manifest.filters == Filters(min_plies=50, split_by="id", **SHARES)
        for split, hashes in get_hash_sets(filtered).items():
            assert set() < hashes <= get_hash_sets(corpus)[split]


def test_resume_fingerprint_restores_released_splits_of_a_filtered_corpus(corpus, tmp_path):
    filters = Filters(min_plies=50)
    released = prepare_as_released([corpus.path], tmp_path / "released", filters)
    resumed = open_games([corpus.path], filters, resume_fingerprint=released.fingerprint)
    assert resumed.fingerprint == released.fingerprint != open_games([corpus.path], filters).fingerprint


def test_combining_keeps_each_split_and_holds_out_a_game_that_either_holds_out(
    corpus, duplicate_paths, import_games, tmp_path
):
    other = import_games(duplicate_paths[1], **SHARES).corpus
    first = get_hash_sets(corpus)
    second = get_hash_sets(other)
    combined = get_hash_sets(data.prepare([duplicate_paths[1], other.path, corpus.path], tmp_path / "combined"))
    assert combined["test"] == first["test"] | second["test"]
    assert combined["train"] == first["train"] & second["train"]
    with pytest.raises(ConfigError, match=r"held-out games of .* are training games"):
        data.prepare([other.path], corpus.path, append=True)


def test_appended_corpus_keeps_its_splits(corpus, import_games):
    target = import_games("e4\n", "rows.txt").corpus
    appended = get_hash_sets(data.prepare([corpus.path], target.path, append=True))
    assert appended == {split: get_hash_sets(target)[split] | get_hash_sets(corpus)[split] for split in SPLITS}


def test_explicit_shares_apply_and_count_the_games_moved_to_train(corpus, duplicate_paths, import_games, tmp_path):
    # 0.02 is the default, and applies because the mapping names it.
    resplit = data.prepare([corpus.path], tmp_path / "resplit", {"test_share": 0.02})
    expected = import_games(duplicate_paths[0], split_by="id", validation_share=0.25, test_share=0.02).corpus
    assert resplit.fingerprint == expected.fingerprint
    moved_count = len(resplit.split("train")) - len(corpus.split("train"))
    assert resplit.manifest.sources[0].games_moved_to_train == moved_count > 0


def test_presets_shares_never_move_held_out_games_to_train(corpus):
    before = get_hash_sets(corpus)
    after = get_hash_sets(open_games([corpus.path], Filters(validation_share=0.01, test_share=0.01)))
    assert after == before
    after = get_hash_sets(open_games([corpus.path], Filters(test_share=0.5)))
    assert after["test"] > before["test"]
    assert after["train"] < before["train"]

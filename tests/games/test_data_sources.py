"""Tables, directories and mixed sources, through `open_games`."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import read_uci_games

from tinychess.api import data
from tinychess.errors import DataError
from tinychess.games.filters import Filters
from tinychess.games.sources import open_games

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "white_elo,Black Elo,moves\n1500,1600,e4 e5\n,,d4\n"),
        ("a.csv", '\ufeffMy games\r\n\r\nWhiteElo;BlackElo;PGN\r\n1500.0;"1,600";"1. e4\r\ne5"\r\n;;\r\n;;1. d4\r\n'),
        ("a.tsv", "text\twhite_rating\tblack_rating\n['e4', 'e5']\t1500\t1600\nd2d4\n"),
        ("a.jsonl", '{"moves": ["e4", "e5"], "WhiteElo": 1500, "BlackElo": "1600"}\n\n{"text": "WPd2d4"}'),
        ("a", '{"pgn": "[WhiteElo \\"1500\\"]\\n[BlackElo \\"1600\\"]\\n\\n1. e4 e5 *"}\n{"pgn": "1. d4"}\n'),
    ],
)
def test_tables_give_moves_and_ratings(import_games, name, content):
    imported = import_games(content, name)
    assert (imported.moves, imported.skipped) == (["e2e4 e7e5", "d2d4"], {})
    assert imported.games.info[["white_rating", "black_rating"]].tolist() == [(1500, 1600), (0, 0)]


def test_every_table_row_is_counted(import_games, tmp_path):
    rows = {"line": ["e4 {", None, "", "d4 }", 'c4 * [Event "x"] d4', "Nf3"], "Event": ['"] e4 [a "\n'] * 6}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    imported = import_games(tmp_path / "a.parquet", column="line")
    assert (imported.moves, imported.skipped) == (["g1f3"], {"unreadable": 3, "no_moves": 2})
    assert imported.counts.locations["no_moves"][0].endswith("a.parquet, row 2: It has no moves.")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "who,what\nme,e4\n", "no column of moves, only 'who', 'what'. Use --column"),
        ("a.csv", 'id,text\n1,"e4 e5\n', "line 2 is not valid CSV"),
        ("a.csv", "id,text\n1,e4,e5\n", "3 cells under a header of 2"),
        ("a.jsonl", '{"a": 1, "b": "e4"}\n', "no column of moves"),
        ("a.jsonl", '{"text": "e4"}\n{"text": "d4 d', "line 2 is not a complete JSON object"),
        ("a.parquet", "PAR1 and no more", "damaged or truncated"),
        ("a.json", '[{"text": "e4"}\n{"text": "d4"}]', "line 2 is not valid JSON"),
        ("a.json", "[" * 5000, "nested too deeply"),
        ("a.pgn", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("a.pgn", b"\x89PNG\0\0", "not a text file"),
    ],
)
def test_unreadable_file_error_names_the_cause(import_games, name, content, cause):
    with pytest.raises(DataError, match=cause):
        import_games(content, name)


def test_directories_patterns_and_corpora_can_be_combined(import_games, tmp_path):
    corpus = import_games("1. c4").corpus
    (tmp_path / "in" / "deep").mkdir(parents=True)
    for name, content in {"b.txt": "d4", "deep/a.pgn": "1. e4", ".hidden.pgn": "a3", "notes.md": "h3"}.items():
        (tmp_path / "in" / name).write_text(content)
    combined = open_games([str(tmp_path / "in"), str(corpus.path), str(tmp_path / "in" / "*.txt")])
    assert read_uci_games(combined) == ["d2d4", "e2e4", "c2c4"]
    assert combined.counts.skipped == {"duplicate": 1}


@pytest.fixture
def pgn_path(tmp_path, pgn_games):
    path = tmp_path / "games.pgn"
    path.write_text("".join(pgn_games))
    return path


def test_concurrent_calls_prepare_a_source_once(pgn_path):
    progress_calls = []
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(lambda _: open_games([str(pgn_path)], progress=progress_calls.append), range(3)))
    assert len(progress_calls) == 1
    assert {corpus.path for corpus in corpora} == {pickle.loads(pickle.dumps(corpora[0])).path}


def test_damaged_cached_corpus_is_rebuilt(pgn_path, pgn_games):
    (open_games([str(pgn_path)]).path / "moves.bin").unlink()
    assert len(open_games([str(pgn_path)])) == len(pgn_games)


def test_edit_with_same_size_and_mtime_invalidates_the_cache(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("e4")
    before = open_games([str(path)])
    stat = path.stat()
    path.write_text("d4")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = open_games([str(path)])
    assert read_uci_games(after) == ["d2d4"]
    assert read_uci_games(before) == ["e2e4"]
    assert (before.path / "corpus.json").exists()


def test_filters_are_applied_to_a_prepared_corpus(pgn_path, final_boards, tmp_path):
    corpus = data.prepare([pgn_path], tmp_path / "corpus")
    filters = Filters(max_plies=60)
    assert open_games([str(corpus.path)]).path == corpus.path
    filtered = open_games([str(corpus.path)], filters)
    assert len(filtered) == sum(len(board.move_stack) <= 60 for board in final_boards)
    assert filtered.fingerprint == open_games([str(pgn_path)], filters).fingerprint


def test_split_is_rejected_for_a_source_that_is_not_a_data_set(pgn_path):
    with pytest.raises(DataError, match="choose part of a data set"):
        open_games([str(pgn_path)], split="test")

"""The cache of prepared corpora behind `--data`."""

import errno
import gzip
import io
import os
import re
import shlex
import shutil
import sys

import pytest
from corpus_support import read_uci_games
from typer.testing import CliRunner

from tinychess.api import data
from tinychess.cli import app
from tinychess.errors import DataError, WriteError
from tinychess.games import cache as corpus_cache
from tinychess.games import prepare
from tinychess.games.corpus import Corpus
from tinychess.games.sources import open_games

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def pgn_path(tmp_path, pgn_games):
    path = tmp_path / "games.pgn"
    path.write_text("".join(pgn_games[:20]))
    return path


def count_corpora(cache_directory):
    return len(list(cache_directory.rglob("corpus.json")))


def test_touching_a_file_reuses_its_corpus_without_parsing(pgn_path, cache_directory):
    first = open_games([pgn_path])
    os.utime(pgn_path, (1, 1))
    progress_calls = []
    assert open_games([pgn_path], progress=progress_calls.append).path == first.path
    assert not progress_calls
    assert count_corpora(cache_directory) == 1


def test_editing_a_file_keeps_one_corpus_for_each_set_of_games(pgn_path, pgn_games, cache_directory):
    original_text = pgn_path.read_text()
    first = open_games([pgn_path])
    pgn_path.write_text("".join(pgn_games[:30]))
    assert len(open_games([pgn_path])) == 30
    assert Corpus(first.path).fingerprint == first.fingerprint
    pgn_path.write_text(original_text + pgn_games[0])
    same_games = open_games([pgn_path])
    assert same_games.path == first.path
    assert same_games.counts.skipped == {"duplicate": 1}
    pgn_path.write_text(original_text)
    assert open_games([pgn_path]).counts.skipped == {}
    assert count_corpora(cache_directory) == 2


def test_same_piped_games_are_stored_once(pgn_path, cache_directory, monkeypatch):
    for _ in range(2):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pgn_path.read_bytes())))
        assert len(open_games(["-"])) == 20
    assert count_corpora(cache_directory) == 1


def store_released_entry(pgn_path, corpus_path):
    """Make `corpus_path` the only cached corpus of `pgn_path`, in the layout of release 0.1.0."""
    directory = open_games([pgn_path]).path.parent
    shutil.rmtree(directory)
    stat = pgn_path.stat()
    state_key = corpus_cache.compute_key([[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]])
    return Corpus(shutil.copytree(corpus_path, directory / state_key))


def test_older_readers_corpus_is_returned_only_for_resume_fingerprint(pgn_path, pgn_games, import_games):
    released = store_released_entry(pgn_path, import_games("".join(pgn_games[:19]), "misread.pgn").corpus.path)
    assert len(open_games([pgn_path])) == 20
    assert open_games([pgn_path], resume_fingerprint=released.fingerprint[:12]).path == released.path
    assert len(open_games([pgn_path])) == 20
    pgn_path.write_text("".join(pgn_games[:21]))
    assert len(open_games([pgn_path], resume_fingerprint=released.fingerprint)) == 21


def test_older_readers_corpus_with_the_same_games_is_not_copied(pgn_path, import_games, cache_directory):
    released = store_released_entry(pgn_path, import_games(pgn_path).corpus.path)
    assert open_games([pgn_path]).path == released.path
    assert count_corpora(cache_directory) == 1


def test_changed_reader_parses_the_file_again(pgn_path, monkeypatch):
    open_games([pgn_path])
    monkeypatch.setattr(corpus_cache, "compute_reader_key", lambda: "next release")
    progress_calls = []
    open_games([pgn_path], progress=progress_calls.append)
    assert progress_calls


@pytest.mark.parametrize("name", ["moves.bin", "corpus.json", "../index.json"])
def test_changed_byte_in_the_cache_is_repaired_at_the_same_path(pgn_path, name):
    first = open_games([pgn_path])
    expected = (first.path / name).read_bytes()
    (first.path / name).write_bytes(bytes([expected[0] ^ 1]) + expected[1:])
    assert open_games([pgn_path]).path == first.path
    assert (first.path / name).read_bytes() == expected


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_full_disk_names_the_directory_that_cannot_be_written(pgn_path, tmp_path, cache_directory, monkeypatch):
    cache_message = (
        f"Cannot write the cache {re.escape(str(cache_directory))}: No space left on device. .*TINYCHESS_CACHE"
    )
    output_directory = tmp_path / "corpus"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(WriteError, match=cache_message):
            open_games([pgn_path])
        with pytest.raises(WriteError, match=f"Cannot write {re.escape(str(output_directory))}: No space"):
            data.prepare([pgn_path], output_directory)
    # numba saves compiled code to the cache on a function's first call.
    monkeypatch.setattr(prepare.SplitAssigner, "assign_splits", raise_disk_full)
    with pytest.raises(WriteError, match=cache_message):
        data.prepare([pgn_path], output_directory)
    assert not output_directory.exists()
    assert not list(cache_directory.rglob("*.bin"))


def test_command_in_the_truncation_error_keeps_the_complete_games(tmp_path, pgn_games, uci_games, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").write_text("existing file")
    archive = gzip.compress("".join(pgn_games).encode())
    (tmp_path / "my games.pgn.gz").write_bytes(archive[: len(archive) // 2])
    with pytest.raises(DataError) as error_info:
        open_games(["my games.pgn.gz"], column="text")
    command, output_name = re.search(r"`tinychess (.*)`, then pass --data (.*)\.$", str(error_info.value)).groups()
    assert CliRunner().invoke(app, shlex.split(command)).exit_code == 0
    corpus = open_games([output_name])
    assert 20 < len(corpus) < len(pgn_games)
    assert read_uci_games(corpus) == uci_games[: len(corpus)]
    assert data.describe_sources(["my games.pgn.gz"], allow_truncated=True).manifest.fingerprint == corpus.fingerprint
    with pytest.raises(DataError, match="--allow-truncated"):
        data.describe_sources(["my games.pgn.gz"])

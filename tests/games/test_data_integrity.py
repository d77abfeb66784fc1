"""Detecting changed bytes, concurrent writers, and the files that `data` commands may replace."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tinychess.api import data
from tinychess.errors import ConfigError, FormatError
from tinychess.games import verification
from tinychess.games.corpus import FILE_NAMES, Corpus
from tinychess.utils import files

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def corpus_path(import_games, pgn_games):
    text = "".join(pgn_games[:12]) + "1. e4 {[%clk 0:02:57]} e5 {[%clk 0:01:00]} *"
    return import_games(text, validation_share=0.3, test_share=0.3).corpus.path


def flip_bit(path, offset):
    with path.open("rb+") as file:
        value = file.read()[offset]
        file.seek(offset)
        file.write(bytes([value ^ 1]))


def assert_flips_are_detected(path, offsets):
    assert offsets
    for offset in offsets:
        flip_bit(path, offset)
        with pytest.raises(FormatError):
            Corpus(path.parent)
        flip_bit(path, offset)
    assert len(Corpus(path.parent)) == 13


@pytest.mark.parametrize("name", sorted(FILE_NAMES - {"corpus.json"}))
def test_changed_byte_of_an_array_is_detected_without_the_manifests_checksum(corpus_path, name):
    record = json.loads((corpus_path / "corpus.json").read_text())
    del record["checksum"]  # as release 0.1.0 wrote it
    (corpus_path / "corpus.json").write_text(json.dumps(record))
    size = (corpus_path / name).stat().st_size
    assert_flips_are_detected(corpus_path / name, [*range(0, size, 1 + size // 60), size - 1])


def test_changed_byte_of_the_manifest_is_detected(corpus_path):
    manifest_path = corpus_path / "corpus.json"
    assert_flips_are_detected(manifest_path, range(manifest_path.stat().st_size))


def test_large_corpus_is_verified_once_until_a_file_changes(corpus_path, monkeypatch):
    monkeypatch.setattr(verification, "MIN_STAMPED_BYTES", 0)
    monkeypatch.setattr(verification, "MIN_STAMPED_AGE_SECONDS", -1)
    monkeypatch.setattr(verification, "_STAMP_LIFETIME_SECONDS", 1e12)
    Corpus(corpus_path)
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "iterate_chunks", lambda *arguments: pytest.fail("The arrays were read again."))
        Corpus(corpus_path)
    changed_bytes = bytearray((corpus_path / "moves.bin").read_bytes())
    changed_bytes[0] ^= 1
    with files.atomic_file(corpus_path / "moves.bin") as temporary_path:
        temporary_path.write_bytes(changed_bytes)
    with pytest.raises(FormatError, match=r"moves\.bin"):
        Corpus(corpus_path)


@pytest.mark.skipif(sys.platform == "win32", reason="it creates a symlink")
@pytest.mark.parametrize(
    ("exists", "first_mode", "second_mode", "expected_indices"),
    [
        (False, "append", "append", [1, 2]),
        (True, "append", "append", [0, 1, 2]),
        (True, "force", "append", [1, 2]),
        (True, "append", "force", [2]),
    ],
)
def test_writers_with_different_caches_and_paths_run_in_sequence(
    tmp_path, pgn_games, monkeypatch, exists, first_mode, second_mode, expected_indices
):
    sources = [tmp_path / f"{index}.pgn" for index in range(3)]
    for index, source in enumerate(sources):
        source.write_text("".join(pgn_games[index::3]))
    directory = tmp_path / "corpora" / "corpus"
    link = tmp_path / "link"
    link.symlink_to(directory)
    if exists:
        data.prepare(sources[:1], directory)
    monkeypatch.setattr(files, "get_cache_directory", lambda: tmp_path / f"cache-{threading.get_ident()}")
    futures = []
    with ThreadPoolExecutor(1) as pool:

        def start_second_writer(counts):
            futures.append(pool.submit(data.prepare, sources[2:], link, **{second_mode: True}))
            assert not wait(futures, timeout=0.3).done

        data.prepare(sources[1:2], directory, progress=start_second_writer, **{first_mode: True})
        futures[0].result()
    expected = data.prepare([sources[index] for index in expected_indices], tmp_path / "expected")
    assert Corpus(directory).fingerprint == expected.fingerprint
    assert link.is_symlink()
    assert {path.name for path in directory.parent.rglob("*")} == {"corpus", *FILE_NAMES}


def test_force_replaces_only_the_files_of_the_corpus(corpus_path):
    source = corpus_path / "user.pgn"
    source.write_text("1. e4 *")
    assert len(data.prepare([source], corpus_path, force=True)) == 1
    assert source.read_text() == "1. e4 *"


def test_unrelated_file_named_like_a_corpus_file_is_not_replaced(corpus_path, tmp_path):
    for name in ("corpus.json", "train.bin"):
        unrelated_path = tmp_path / f"holds-{name}" / name
        unrelated_path.parent.mkdir()
        unrelated_path.write_text("{}")
        with pytest.raises((ConfigError, FormatError)):
            data.prepare([corpus_path], unrelated_path.parent)
        assert [path.read_text() for path in unrelated_path.parent.iterdir()] == ["{}"]


def test_export_never_replaces_its_input(tmp_path, pgn_games, monkeypatch):
    source = tmp_path / "games" / "a.pgn"
    source.parent.mkdir()
    source.write_text(pgn_games[0])
    alias = tmp_path / "alias.pgn"
    alias.hardlink_to(source)
    with source.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        for name, output_path in [(source, source), (source.parent, source), (source, alias), ("-", source)]:
            with pytest.raises(ConfigError, match="is an input"):
                data.export_sources([name], output_path, force=True)
    assert source.read_text() == pgn_games[0]

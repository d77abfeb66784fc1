"""Compressed files and archives, complete and truncated."""

import bz2
import csv
import errno
import gzip
import hashlib
import io
import json
import lzma
import tarfile
import zipfile
import zlib

import pytest
from corpus_support import read_uci_games

from tinychess.api import data
from tinychess.errors import DataError
from tinychess.games.filters import Filters
from tinychess.games.reading import text
from tinychess.games.reading.inputs import FileInput, ReadOptions
from tinychess.games.reading.streams import zstd

pytestmark = pytest.mark.usefixtures("cache_directory")


def create_zip(members, method=zipfile.ZIP_DEFLATED, *, is_seekable=True):
    class UnseekableBuffer(io.BytesIO):
        def seek(self, *_):
            raise OSError

    buffer = io.BytesIO() if is_seekable else UnseekableBuffer()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_tar(members, tar_format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def create_members(content):
    return {"README.txt": b"Some games.", "__MACOSX/._a.pgn": b"\0", "info.json": b'{"a": 1}', "games/a.pgn": content}


def compress_in_frames(content, magic=0x184D2A50):
    """Several zstd frames, each after a skippable frame, as in a Lichess dump."""
    skippable_frame = magic.to_bytes(4, "little") + b"\x04\0\0\0abcd"
    offsets = range(0, len(content), 9000)
    return b"".join(skippable_frame + zstd.compress(content[offset : offset + 9000]) for offset in offsets)


def compress_in_streams(content):
    return b"".join(bz2.compress(content[offset : offset + 9000]) for offset in range(0, len(content), 9000))


ARCHIVERS = {
    "pgn.zst": compress_in_frames,
    "pgn.gz": gzip.compress,
    "pgn.bz2": compress_in_streams,
    "pgn.xz": lzma.compress,
    "zip": lambda content: create_zip(create_members(content)),
    "stored.zip": lambda content: create_zip(create_members(content), zipfile.ZIP_STORED),
    "streamed.zip": lambda content: create_zip(create_members(content), is_seekable=False),
    "tar": lambda content: create_tar(create_members(content)),
    "tgz": lambda content: gzip.compress(create_tar(create_members(content), tarfile.GNU_FORMAT)),
    "pgn.tar": lambda content: create_tar({f"{'long' * 40}/a.pgn.gz": gzip.compress(content)}),
}


@pytest.fixture
def import_truncated_file(tmp_path):
    """A function that returns the UCI games of a truncated file. It fails if a partial game reaches the parser."""

    def prepare_corpus(content, name):
        path = tmp_path / name
        path.write_bytes(content)
        options = ReadOptions(allow_truncated=True, strict=True, workers=1)
        corpus = data.prepare([path], tmp_path / "truncated-corpus", options=options, force=True)
        assert corpus.counts.skipped == {}
        return read_uci_games(corpus)

    return prepare_corpus


@pytest.mark.parametrize("suffix", ARCHIVERS)
def test_complete_archive_gives_every_game(import_games, pgn_games, uci_games, suffix):
    archive = ARCHIVERS[suffix]("".join(pgn_games).encode())
    imported = import_games(archive, f"games.{suffix}")
    assert (imported.moves, imported.skipped) == (uci_games, {})
    assert imported.corpus.manifest.sources[0].identity.sha256 == hashlib.sha256(archive).hexdigest()


@pytest.mark.parametrize("suffix", ARCHIVERS)
def test_truncated_archive_needs_allow_truncated(
    import_games, import_truncated_file, pgn_games, uci_games, tmp_path, suffix
):
    archive = ARCHIVERS[suffix]("".join(pgn_games).encode())
    size = len(archive.rstrip(b"\0"))
    for truncated_size in (20, size // 2, size - 1):
        with pytest.raises(DataError, match=f"cut.{suffix} is truncated.* --allow-truncated"):
            import_games(archive[:truncated_size], f"cut.{suffix}")
    assert not list(tmp_path.glob("corpus-*"))
    for percent in (50, 70, 90):
        games = import_truncated_file(archive[: size * percent // 100], f"cut.{suffix}")
        assert games == uci_games[: len(games)]
        assert len(games) >= len(uci_games) * (percent - 30) // 100


def test_tar_truncated_between_members_is_refused(import_games, import_truncated_file):
    archive = create_tar({"a.pgn": b"1. e4", "b.pgn": b"1. d4"})
    for size in (1024, 1100):
        with pytest.raises(DataError, match="--allow-truncated"):
            import_games(archive[:size], "games.tar")
        assert import_truncated_file(archive[:size], "games.tar") == ["e2e4"]


def test_tar_with_invalid_header_is_refused(import_games):
    archive = bytearray(create_tar({"a.pgn": b"1. e4", "b.pgn": b"1. d4"}))
    archive[1024] ^= 1
    with pytest.raises(DataError, match=r"games\.tar cannot be read: it is damaged"):
        import_games(bytes(archive), "games.tar")


def format_csv_row(*cells):
    buffer = io.StringIO()
    csv.writer(buffer).writerow(cells)
    return buffer.getvalue()


FIRST_GAME = "e2e4 e7e5 g1f3"
LAST_GAME = "1. d4 {1-0\n} d5\n2. c4 e6 1-0"


@pytest.mark.parametrize(
    ("name", "complete_text", "last_game"),
    [
        ("a.pgn", '[Event "a"]\n\n1. e4 e5 2. Nf3 *\n\n', f'[Event "b"]\n[Result "1-0"]\n\n{LAST_GAME}'),
        ("a.pgn", "1. e4 e5\r\n2. Nf3 *\r\n\r\n", LAST_GAME),
        ("a.txt", "e4 e5 Nf3\n", "d4 d5 c4 e6\n"),
        ("a.txt", ";1.e4 e5 2.Nf3\n", ";1.d4 d5 2.c4 e6\n"),
        ("a.csv", "n,pgn\n1,e4 e5 Nf3\n", format_csv_row(2, LAST_GAME).replace("\r", "")),
        ("a.jsonl", '{"moves": "e4 e5 Nf3"}\n', json.dumps({"moves": ["d4", "d5", "c4", "e6"], "rated": True})),
        ("a.json", '{"n": 12, "games": [{"pgn": "e4 e5 Nf3"},', json.dumps({"a": {"b": 1.5}, "pgn": LAST_GAME})),
    ],
)
def test_allow_truncated_never_keeps_partial_game(import_truncated_file, name, complete_text, last_game):
    for size in [*range(0, len(last_game), 3), len(last_game) - 1, len(last_game)]:
        compressor = zlib.compressobj(wbits=31)
        archive = compressor.compress((complete_text + last_game[:size]).encode()) + compressor.flush(zlib.Z_SYNC_FLUSH)
        expected = [FIRST_GAME, "d2d4 d7d5 c2c4 e7e6"] if size == len(last_game) else [FIRST_GAME]
        assert import_truncated_file(archive, f"{name}.gz") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ndjson", b'{"moves": "e4 e5 Nf3"}\n{"moves": "d4 d5'),
        ("a.json", b'[{"moves": "e4 e5 Nf3"}, {"moves": "d4 d5", "rated": tr'),
        ("a.csv", b"moves,winner\ne4 e5 Nf3,white\nd4 d5"),
        ("a.csv", b'winner,moves\nwhite,"e4 e5 Nf3"\nblack,"d4 d5'),
    ],
)
def test_truncated_uncompressed_table_needs_allow_truncated(import_games, import_truncated_file, name, content):
    with pytest.raises(DataError, match="--allow-truncated"):
        import_games(content, name)
    assert import_truncated_file(content, name) == [FIRST_GAME]


def test_allow_truncated_keeps_games_across_blocks(import_truncated_file, pgn_games, uci_games):
    comment = "{" + "a comment\n" * 8000 + "} "
    content = "".join(pgn.replace("\n\n1.", f"\n\n{comment}1.") for pgn in pgn_games).encode()
    assert len(content) > text.BLOCK_BYTES
    archive = gzip.compress(content, compresslevel=1)
    assert import_truncated_file(archive, "a.pgn.gz") == uci_games
    games = import_truncated_file(archive[:-500], "a.pgn.gz")
    assert games == uci_games[: len(games)]
    assert len(uci_games) - 3 <= len(games) < len(uci_games)


@pytest.mark.parametrize("magic", [0x184D2A51, 0x184D2A5F])
def test_any_skippable_zstd_frame_may_come_first(import_games, magic):
    assert import_games(compress_in_frames(b"1. e4", magic), "games.pgn.zst").moves == ["e2e4"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pgn", '[White "Müller"]\r\n\r\n1. e4 e5 2. ♘f3 *\r\n'),
        ("a.csv", "white\tmoves\r\nMüller\te4 e5 Nf3\r\n"),
        ("a.json", '[{"moves": "e4 e5 Nf3"}]'),
    ],
)
def test_utf16_with_byte_order_mark_is_read(import_games, name, content, encoding):
    encoded = f"\ufeff{content}".encode(encoding)
    assert import_games(encoded, name).moves == [FIRST_GAME]
    assert import_games(gzip.compress(encoded), f"{name}.gz").moves == [FIRST_GAME]


def test_archive_depth_is_limited(import_games):
    content = create_tar({"a.pgn": b"1. e4"})
    for _ in range(4):
        content = create_tar({"a.tar": content})
    with pytest.raises(DataError, match="nested at most 4 deep"):
        import_games(content, "a.tar")


def test_write_failure_is_not_reported_as_read_failure(tmp_path, monkeypatch):
    def fail_to_write_cache(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "g.pgn.gz"
    path.write_bytes(gzip.compress(b"1. e4"))
    monkeypatch.setattr(text, "scan_games", fail_to_write_cache)
    with pytest.raises(OSError, match="No space left"):
        list(FileInput(path).read_batches(Filters(), ReadOptions(workers=1)))

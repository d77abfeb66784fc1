"""The game files inside compressed files, tar archives and zip archives."""

import io
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple, Self, cast

from tinychess.errors import DataError
from tinychess.games.reading import streams
from tinychess.games.reading.streams import CHUNK_BYTES, HEAD_BYTES, ChunkStream

MAX_ARCHIVE_DEPTH = 4
_TAR_SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz", ".tzst")
# In order of preference, for a data set that has equally many files of two formats.
GAME_SUFFIXES: tuple[str, ...] = (".parquet", ".arrow", ".pgn", ".jsonl", ".ndjson", ".csv", ".tsv", ".zip")
GAME_SUFFIXES += (*_TAR_SUFFIXES, ".txt", ".json")

_TAR_MAGIC_OFFSET = 257
_TAR_MAGICS = (b"ustar\0", b"ustar  \0")
_ZIP_MEMBER_MAGIC = b"PK\x03\x04"
_ZIP_EMPTY_MAGIC = b"PK\x05\x06"
_ZIP_DIRECTORY_MAGIC = b"PK\x01\x02"
# A local file header: flags, method, compressed size, name length and extra field length.
_ZIP_HEADER = struct.Struct("<6xHH8xI4xHH")
_ZIP_ENCRYPTED = 1
_ZIP_HAS_DATA_DESCRIPTOR = 8
_ZIP_MAX_DESCRIPTOR_BYTES = 24
_ZIP64_SIZE_MARKER = 0xFFFFFFFF


class Member(NamedTuple):
    name: str
    stream: io.BufferedReader


def is_game_path(relative_path: PurePath) -> bool:
    """Return whether a file of a directory, an archive or a data set is named like a game file."""
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in relative_path.parts)
    is_documentation = relative_path.stem.lower() in ("readme", "license")
    return streams.get_format_suffix(relative_path.name) in GAME_SUFFIXES and not is_hidden and not is_documentation


class _CheckedTarInfo(tarfile.TarInfo):
    """Raises at a truncated or invalid header, which `tarfile` treats as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            if not archive.fileobj.read(1):
                raise EOFError from None
            raise tarfile.ReadError(f"tar header at offset {archive.offset:,}: {error}") from None


def _iterate_tar(name: str, source: io.BufferedReader) -> Iterator[Member]:
    # Member data is read from `stream` directly, because `extractfile` discards the last bytes of a truncated member.
    stream = ChunkStream(streams.read_chunks(name, source))
    with tarfile.TarFile(fileobj=stream, tarinfo=_CheckedTarInfo) as archive:
        while (info := archive.next()) is not None:
            if info.isreg() and is_game_path(PurePath(info.name)):
                yield Member(info.name, ChunkStream(streams.read_exactly(stream, info.size)))
            streams.discard_chunks(streams.read_exactly(stream, archive.offset - stream.tell()))
            archive.members.clear()  # type: ignore[attr-defined]
    # A compressed archive's checksum follows the padding.
    streams.discard_chunks(streams.read_chunks(name, stream))


def _inflate_chunks(name: str, stream: io.BufferedReader) -> Iterator[bytes]:
    """Decompress one raw deflate stream, and leave `stream` at the byte after it."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    with streams.translate_read_errors(name):
        while not decompressor.eof:
            compressed = decompressor.unconsumed_tail or stream.read(HEAD_BYTES)
            chunk = decompressor.decompress(compressed, CHUNK_BYTES)
            if not (compressed or chunk):
                raise EOFError
            yield chunk
        stream.seek(-len(decompressor.unused_data), io.SEEK_CUR)


def _seek_zip_header(stream: io.BufferedReader) -> bool:
    """Skip the previous member's data descriptor, if any. Returns whether another member follows."""
    window = stream.read(_ZIP_MAX_DESCRIPTOR_BYTES + len(_ZIP_MEMBER_MAGIC))
    offset = window.find(_ZIP_MEMBER_MAGIC)
    if offset < 0 or _ZIP_DIRECTORY_MAGIC in window[:offset]:
        return False
    stream.seek(offset - len(window), io.SEEK_CUR)
    return True


def _iterate_truncated_zip(name: str, stream: io.BufferedReader) -> Iterator[Member]:
    """Read members by their local headers, since `zipfile` needs the central directory at the end of the file."""
    stream.seek(0)
    while _seek_zip_header(stream):
        header = b"".join(streams.read_exactly(stream, _ZIP_HEADER.size))
        flags, method, compressed_size, name_size, extra_size = _ZIP_HEADER.unpack(header)
        member_name = b"".join(streams.read_exactly(stream, name_size)).decode(errors="replace")
        stream.seek(extra_size, io.SEEK_CUR)
        has_size = not flags & _ZIP_HAS_DATA_DESCRIPTOR and compressed_size != _ZIP64_SIZE_MARKER
        if method == zipfile.ZIP_DEFLATED and not flags & _ZIP_ENCRYPTED:
            chunks = _inflate_chunks(name, stream)
        elif method == zipfile.ZIP_STORED and has_size and not flags & _ZIP_ENCRYPTED:
            chunks = streams.read_exactly(stream, compressed_size)
        elif member_name.endswith("/"):
            continue
        else:
            raise DataError(f"{name} is truncated, and {member_name} cannot be recovered from it. Download it again.")
        if is_game_path(PurePath(member_name)):
            yield Member(member_name, ChunkStream(chunks))
        streams.discard_chunks(chunks)
    raise EOFError


def _iterate_zip(name: str, stream: io.BufferedReader, allow_truncated: bool) -> Iterator[Member]:
    if not stream.seekable():
        raise DataError(f"{name} is a zip archive inside a pipe or an archive. Unpack it first.")
    if not zipfile.is_zipfile(stream):
        if not allow_truncated:
            raise EOFError
        yield from _iterate_truncated_zip(name, stream)
    with zipfile.ZipFile(stream) as archive:
        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            if info.is_dir() or not is_game_path(PurePath(info.filename)):
                continue
            try:
                file = cast(zipfile.ZipExtFile, archive.open(info))
            except RuntimeError as error:  # a password, or a compression method that zipfile lacks
                raise DataError(f"{name}: {info.filename} cannot be unpacked ({error}).") from None
            with file:
                yield Member(info.filename, ChunkStream(streams.read_chunks(name, file)))


def iterate_members(
    name: str, stream: io.BufferedReader, *, allow_truncated: bool = False, depth: int = 0
) -> Iterator[Member]:
    """Yield the decompressed file itself, or each game file of an archive. Read each before requesting the next.

    Truncation raises EOFError from the member's stream, and also from this generator unless `allow_truncated`.
    """
    if depth > MAX_ARCHIVE_DEPTH:
        raise DataError(f"{name}: archives may be nested at most {MAX_ARCHIVE_DEPTH} deep. Unpack it first.")
    ignored_errors = [EOFError] if allow_truncated else []
    with streams.translate_read_errors(name), suppress(*ignored_errors):
        stream = streams.decompress_stream(name, stream)
        head = stream.peek(HEAD_BYTES)
        members: Iterable[Member]
        if head.startswith((_ZIP_MEMBER_MAGIC, _ZIP_EMPTY_MAGIC)):
            members = _iterate_zip(name, stream, allow_truncated)
        elif head.startswith(_TAR_MAGICS, _TAR_MAGIC_OFFSET) or streams.get_format_suffix(name) in _TAR_SUFFIXES:
            members = _iterate_tar(name, stream)
        else:
            yield Member(name, stream)
            return
        for member in members:
            member_name = f"{name}/{member.name}"
            yield from iterate_members(member_name, member.stream, allow_truncated=allow_truncated, depth=depth + 1)

"""Byte streams: buffering, decompression, and the errors of reading a source.

A truncated stream delivers every byte that it has, and raises EOFError only at the read after those.
"""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from types import ModuleType
from typing import TYPE_CHECKING

from tinychess.errors import DataError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 1 << 16
CHUNK_BYTES = 1 << 18
# Each of these reads every frame of a file and raises EOFError at a truncated one.
CODECS_BY_SUFFIX: dict[str, ModuleType] = {".zst": zstd, ".zstd": zstd, ".gz": gzip, ".bz2": bz2, ".xz": lzma}
_CODECS_BY_MAGIC = {b"\x28\xb5\x2f\xfd": zstd, b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
# A zstd file may begin with a skippable frame, as Lichess dumps do.
_CODECS_BY_MAGIC |= {magic.to_bytes(4, "little"): zstd for magic in range(0x184D2A50, 0x184D2A60)}
_READ_ERRORS = (OSError, zlib.error, zstd.ZstdError, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


def get_format_suffix(name: str) -> str:
    """Return the suffix before any compression suffix, in lower case: `.pgn` for `Games.PGN.zst`."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in CODECS_BY_SUFFIX else path).suffix


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Raise a failure to read `name` as a DataError. The block must only read: parsing writes numba's cache."""
    try:
        yield
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"it is damaged ({error})"
        raise DataError(f"{name} cannot be read: {cause}.") from None


def open_file(path: Path) -> io.BufferedReader:
    with translate_read_errors(str(path)):
        return io.BufferedReader(io.FileIO(path), HEAD_BYTES)


class _ChunkReader(io.RawIOBase):
    """A raw stream over chunks. It fills every buffer, so that `peek` returns HEAD_BYTES."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._pending = memoryview(b"")
        self._offset = 0
        self._is_truncated = False

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def _load_chunk(self) -> bool:
        try:
            self._pending = memoryview(next(self._chunks))
        except StopIteration:
            return False
        except EOFError:
            self._is_truncated = True
            return False
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        size = 0
        while size < len(view) and (self._pending or self._load_chunk()):
            byte_count = min(len(view) - size, len(self._pending))
            view[size : size + byte_count] = self._pending[:byte_count]
            self._pending = self._pending[byte_count:]
            size += byte_count
        if self._is_truncated and not size:
            raise EOFError
        self._offset += size
        return size


class ChunkStream(io.BufferedReader):
    """A buffered stream over an iterable of chunks, which raises EOFError if its source is truncated."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        super().__init__(_ChunkReader(chunks), HEAD_BYTES)

    def read(self, size: int | None = -1) -> bytes:
        # BufferedReader.read discards the bytes that it has collected when the raw stream raises.
        if size is None or size < 0:
            return super().read()
        data = self.read1(size)
        if 0 < len(data) < size:
            with suppress(EOFError):
                data += self.read1(size - len(data))
        return data


def read_chunks(name: str, stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Yield the remaining bytes of `stream`."""
    with translate_read_errors(name):
        while chunk := stream.read1(CHUNK_BYTES):
            yield chunk


def read_exactly(stream: io.BufferedReader, byte_count: int) -> Iterator[bytes]:
    """Yield the next `byte_count` bytes of `stream`. Raises EOFError after the last chunk if it has fewer."""
    while byte_count > 0:
        chunk = stream.read1(min(byte_count, CHUNK_BYTES))
        if not chunk:
            raise EOFError
        byte_count -= len(chunk)
        yield chunk


def discard_chunks(chunks: Iterable[bytes]) -> None:
    for _ in chunks:
        pass


def _decompress_chunks(name: str, stream: io.BufferedReader, codec: ModuleType) -> Iterator[bytes]:
    # `zstd --long` needs a larger window than the library's default.
    options = {"options": {zstd.DecompressionParameter.window_log_max: 31}} if codec is zstd else {}
    with codec.open(stream, "rb", **options) as file:
        yield from read_chunks(name, file)


def decompress_stream(name: str, stream: io.BufferedReader) -> io.BufferedReader:
    """Return the decompressed bytes of `stream`, or `stream` itself if it is not compressed."""
    head = stream.peek(HEAD_BYTES)
    for magic, codec in _CODECS_BY_MAGIC.items():
        if head.startswith(magic):
            return ChunkStream(_decompress_chunks(name, stream, codec))
    return stream


def open_text(name: str, stream: io.BufferedReader) -> io.BufferedReader:
    """Return the text of `stream` in the ASCII-compatible bytes that the parsers read."""
    chunks = read_chunks(name, stream)
    if stream.peek(HEAD_BYTES).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ChunkStream(map(str.encode, codecs.iterdecode(chunks, "utf-16", "replace")))
    return stream if isinstance(stream, ChunkStream) else ChunkStream(chunks)

"""Standard streams that do not raise when the reader has closed its pipe, or when text cannot be encoded."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, TextIO, cast

from tinychess.errors import WriteError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# A pipe without a reader is EPIPE, or EINVAL on Windows. A terminal that was closed is EIO.
_CLOSED_READER_ERRNOS = {errno.EPIPE, errno.EINVAL, errno.EIO, errno.ECONNRESET}


class _DiscardingWriter(io.RawIOBase):
    """Writes to a raw stream until the first error, which it records, and discards all later output."""

    def __init__(self, raw_stream: BinaryIO) -> None:
        self.raw_stream = raw_stream
        self.name = raw_stream.name
        self.error: OSError | None = None

    def write(self, data: "ReadableBuffer") -> int | None:
        if self.error is None:
            try:
                return self.raw_stream.write(data)
            except OSError as error:
                self.error = error
        return memoryview(data).nbytes

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.raw_stream.fileno()

    def isatty(self) -> bool:
        return self.raw_stream.isatty()


def _wrap_stream(stream: io.TextIOWrapper) -> tuple[TextIO, _DiscardingWriter]:
    stream.flush()
    raw_stream = getattr(stream.buffer, "raw", stream.buffer)  # `python -u` has no buffer layer
    writer = _DiscardingWriter(cast(BinaryIO, raw_stream))
    is_line_buffered = stream.line_buffering or stream.write_through
    wrapped = io.TextIOWrapper(
        io.BufferedWriter(writer), stream.encoding, "backslashreplace", line_buffering=is_line_buffered
    )
    return wrapped, writer


def _open_missing_streams() -> None:
    """After `>&-`, the next file opened would get descriptor 1, and receive whatever a C library prints."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            null_stream = open(os.devnull, mode)  # noqa: PTH123, SIM115 (open until the process exits)
            setattr(sys, name, null_stream)
            setattr(sys, f"__{name}__", null_stream)


@contextmanager
def protect_streams() -> Iterator[None]:
    """Replace the process's stdout and stderr permanently, unless a caller has redirected them.

    If stdout failed for a reason other than a missing reader, such as a full disk, WriteError is raised at the end.
    """
    _open_missing_streams()
    if sys.stderr is sys.__stderr__:
        sys.stderr, _ = _wrap_stream(cast(io.TextIOWrapper, sys.stderr))
    if sys.stdout is not sys.__stdout__:
        yield
        return
    stdout, writer = _wrap_stream(cast(io.TextIOWrapper, sys.stdout))
    sys.stdout = stdout
    yield
    stdout.flush()
    if writer.error and writer.error.errno not in _CLOSED_READER_ERRNOS:
        raise WriteError(f"Cannot write standard output: {writer.error.strerror}.")

"""The PGN file that a match or a game writes."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

from tinychess.errors import BusyError
from tinychess.utils.files import require_replaceable, translate_write_errors, write_text


class PgnOutput:
    """It writes to `path`, or else to the first free `default_stem`-N.pgn in the working directory.

    The file is created exclusively at the first write, so concurrent commands never share one.
    """

    def __init__(self, path: str | Path | None, default_stem: str, force: bool = False) -> None:
        self.path: Path | None = None  # set by the first write
        self._requested_path = None if path is None else Path(path)
        self._default_stem = default_stem
        self._force = force and path is not None
        self._byte_count = 0
        require_replaceable(self._select_path(), force=self._force)

    def _select_path(self) -> Path:
        paths = (Path(f"{self._default_stem}-{number}.pgn") for number in itertools.count(1))
        return self._requested_path or next(path for path in paths if not (path.exists() or path.is_symlink()))

    def _create_file(self, text: str) -> Path:
        while True:
            path = self._select_path()
            if self._requested_path:
                require_replaceable(path, force=self._force)
            with translate_write_errors(path), suppress(FileExistsError):
                if not self._force:
                    path.resolve().parent.mkdir(parents=True, exist_ok=True)
                    path.resolve().touch(exist_ok=False)
                break
        try:
            write_text(path, text)
        except BaseException:
            if not self._force:
                path.unlink()
            raise
        return path

    def replace_text(self, text: str) -> None:
        if self.path is None:
            self.path = self._create_file(text)
        else:
            write_text(self.path, text)
        self._byte_count = len(text.encode())

    def append_text(self, text: str) -> None:
        """Append all of `text` or none of it."""
        if self.path is None:
            return self.replace_text(text)
        content = text.encode()
        with translate_write_errors(self.path):
            if self.path.stat().st_size != self._byte_count:
                raise BusyError(f"{self.path} was changed by another command.")
            try:
                with self.path.open("ab") as file:
                    file.write(content)
            except BaseException:
                os.truncate(self.path, self._byte_count)
                raise
        self._byte_count += len(content)

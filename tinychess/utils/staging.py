"""Temporary directories in which outputs are staged, and their recovery after a writer is killed.

A staging directory lies beside the output, so that a rename commits its files. It holds:

    .lock       locked for as long as the writer lives; the operating system releases it when the writer dies
    new/        the files being written
    old/        the files that they replace, moved here during the swap
    committed/  `new/`, renamed once every old file has been moved away

Recovery completes the swap if `committed/` exists, and otherwise moves the contents of `old/` back.
"""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

_PREFIX = ".tinychess-"
_SUFFIX = ".tmp"
_PATTERN = f"{_PREFIX}{'[0-9a-f]' * 8}{_SUFFIX}"


def _create_lock(staging_directory: Path) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(staging_directory / ".lock", thread_local=False)


def _create_staging_directory(parent: Path) -> tuple[Path, "BaseFileLock"]:
    while True:
        staging_directory = parent / f"{_PREFIX}{secrets.token_hex(4)}{_SUFFIX}"
        staging_directory.mkdir()
        lock = _create_lock(staging_directory)
        # Until it is locked, another writer may take the directory for a dead writer's and remove it.
        with suppress(FileNotFoundError):
            lock.acquire()
        if lock.is_locked and Path(lock.lock_file).exists():
            return staging_directory, lock
        lock.release()


def _list_children(directory: Path) -> list[Path]:
    return sorted(directory.iterdir()) if directory.is_dir() else []


def _finish_swap(staging_directory: Path) -> None:
    """Move either all of the new files or all of the old ones into the parent directory."""
    committed_directory = staging_directory / "committed"
    source_directory = committed_directory if committed_directory.exists() else staging_directory / "old"
    for source in _list_children(source_directory):
        target = staging_directory.parent / source.name
        if source.is_dir():
            with suppress(OSError):
                target.rmdir()  # an empty directory, created after the writer died
        if not os.path.lexists(target):
            source.rename(target)


def _close_staging_directory(staging_directory: Path, lock: "BaseFileLock") -> None:
    try:
        _finish_swap(staging_directory)
        # `old/` goes first: without `committed/` beside it, a later recovery would restore it.
        shutil.rmtree(staging_directory / "old", ignore_errors=True)
        shutil.rmtree(staging_directory, ignore_errors=True)
    finally:
        lock.release()
    with suppress(OSError):
        staging_directory.rmdir()  # Windows cannot delete the lock file while it is open


def recover_interrupted_writes(directory: Path) -> None:
    """Finish or undo the swaps of killed writers in `directory`, and delete their temporary files."""
    for staging_directory in directory.glob(_PATTERN):
        if staging_directory.is_symlink():
            continue
        # The lock of a live writer raises filelock.Timeout, and another user's raises PermissionError.
        with suppress(OSError):
            lock = _create_lock(staging_directory)
            lock.acquire(blocking=False)
            _close_staging_directory(staging_directory, lock)


@contextmanager
def temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory under `parent`. It is deleted at exit or, after a kill, by the next writer there."""
    with suppress(FileExistsError):  # a file at that path fails below, as "Not a directory"
        parent.mkdir(parents=True)
    recover_interrupted_writes(parent)
    staging_directory, lock = _create_staging_directory(parent)
    try:
        (staging_directory / "new").mkdir()
        yield staging_directory / "new"
    finally:
        _close_staging_directory(staging_directory, lock)


def commit_swap(new_directory: Path, replaced_names: Iterable[str]) -> None:
    """Make the files of a `temporary_directory` replace `replaced_names` in its parent, when its block exits."""
    staging_directory = new_directory.parent
    (staging_directory / "old").mkdir()
    for name in replaced_names:
        with suppress(FileNotFoundError):
            (staging_directory.parent / name).rename(staging_directory / "old" / name)
    new_directory.rename(staging_directory / "committed")

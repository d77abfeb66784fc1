"""The writer's lock on a corpus. It is stored with the corpus, so every user, cache and path shares it."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from tinychess.utils import files
from tinychess.utils.staging import recover_interrupted_writes

LOCK_NAME = ".corpus.lock"


def _is_same_file(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def _hold_lock_file(lock_path: Path) -> Iterator[None]:
    """Block until `lock_path` is locked, and delete the file on release."""
    while True:
        with lock_path.open("ab") as file:
            lock_descriptor(file.fileno())
            if not _is_same_file(file, lock_path):  # the previous holder deleted it
                continue
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot delete an open file, so the file remains there
                    lock_path.unlink()
            return


@contextmanager
def lock_corpus(path: Path) -> Iterator[None]:
    """Block until no other command writes a corpus at `path`, and delete the temporary files of killed writers.

    The lock file is inside the directory, or beside it while the directory does not exist.
    """
    directory = Path(os.path.realpath(path))
    with ExitStack() as stack:
        with files.translate_write_errors(path):
            recover_interrupted_writes(directory.parent)
            if not directory.exists():
                directory.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_hold_lock_file(directory.with_name(f".{directory.name}{LOCK_NAME}")))
            # Another command may have created the directory meanwhile. A read-only one needs no lock.
            if directory.is_dir() and os.access(directory, os.W_OK):
                stack.enter_context(_hold_lock_file(directory / LOCK_NAME))
                recover_interrupted_writes(directory)
        # Temporary directories of release 0.1.0.
        for temporary_path in directory.parent.glob(f".{glob.escape(directory.name)}.{'[0-9a-f]' * 8}.draft"):
            shutil.rmtree(temporary_path, ignore_errors=True)
        yield

"""Atomic writes, directory locks and checks of output paths."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tinychess.errors import BusyError, TinychessError, WriteError
from tinychess.utils.config import require
from tinychess.utils.staging import commit_swap, recover_interrupted_writes, temporary_directory

_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_RELEASED_TEMPORARY_PATTERNS = (f".*.{'[0-9a-f]' * 8}.draft", f".{'[0-9a-z_]' * 8}.draft")


def get_cache_directory() -> Path:
    """Return the directory of compiled kernels and prepared games. All of its content can be rebuilt."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("TINYCHESS_CACHE") or user_cache_path("tinychess"))


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form `org/name`. If a directory `org` exists, it is a path, perhaps mistyped."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def require_replaceable(path: Path, *, force: bool, is_own: Callable[[Path], bool] | None = None) -> None:
    """Refuse an output file that cannot be written or must not be replaced. Call it before any long work.

    An existing file is replaced only with `force`, or if `is_own(path)` recognises it as tinychess's earlier output.
    """
    with translate_write_errors(path):
        recover_interrupted_writes(_resolve_path(path).parent)
        if path.exists():
            require(not path.is_dir(), f"{path} is a directory. Name an output file.")
            require(path.is_file(), f"{path} is not a regular file. Name another output file.")
            is_replaceable = force or (is_own is not None and is_own(path))
            require(is_replaceable, f"{path} already exists. Choose another path, or pass --force to replace it.")
    require_writable(path)


def require_writable(path: Path) -> None:
    """Refuse an output path whose parent directory cannot be created or written to. Creates nothing."""
    with translate_write_errors(path):
        ancestor = next(parent for parent in _resolve_path(path).parents if parent.exists())
    if not ancestor.is_dir():
        raise WriteError(f"Cannot write {path}: {ancestor} is not a directory.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise WriteError(f"Cannot write {path}: the directory {ancestor} is not writable.")


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError on a symlink loop before Python 3.13


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Report every OSError in the block as a WriteError that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from None


def _find_write_failure(error: Exception, staging_directory: Path) -> str | None:
    """Return the reason if `error` is a write failure. The block of an atomic write may also fail to read inputs."""
    if isinstance(error, TinychessError):
        return None
    if isinstance(error, OSError) and str(error.filename).startswith(str(staging_directory)):
        return error.strerror
    # safetensors, pyarrow and onnx report the operating system's error as text, in exception types of their own.
    return next((reason for reason in map(os.strerror, _WRITE_ERRNOS) if reason in str(error)), None)


def _sync_files(directory: Path) -> None:
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def _stage_output(path: Path, parent: Path, commit: Callable[[Path], object]) -> Iterator[Path]:
    """Yield a temporary directory under `parent`, and pass it to `commit` on success. Errors name `path`."""
    with ExitStack() as stack:
        with translate_write_errors(path):
            new_directory = stack.enter_context(temporary_directory(parent))
        try:
            yield new_directory
        except WriteError as error:  # a nested atomic write names a temporary path
            raise WriteError(str(error).replace(str(new_directory), str(parent))) from None
        except Exception as error:
            if reason := _find_write_failure(error, new_directory):
                raise WriteError(f"Cannot write {path}: {reason}.") from None
            raise
        with translate_write_errors(path):
            _sync_files(new_directory)
            commit(new_directory)
            stack.close()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which becomes `path` only if the block succeeds."""
    target = _resolve_path(path)
    with _stage_output(path, target.parent, lambda source: (source / target.name).replace(target)) as new_directory:
        yield new_directory / target.name


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory that becomes `path`, replacing all that is there, only if the block succeeds."""
    target = _resolve_path(path)
    with _stage_output(path, target.parent, lambda source: commit_swap(source, [target.name])) as new_directory:
        (new_directory / target.name).mkdir()
        yield new_directory / target.name


@contextmanager
def atomic_directory_update(directory: Path, owned_names: Iterable[str]) -> Iterator[Path]:
    """Yield an empty directory whose files replace `owned_names` in `directory`, all or nothing.

    An owned name that the block does not write is deleted. Every other file is kept: if the block writes a name that
    exists in `directory` and is not owned, the update is refused. A missing `directory` is created.
    """
    target = _resolve_path(directory)
    replaced_names = set(owned_names)

    def commit_update(new_directory: Path) -> None:
        for name in sorted({path.name for path in new_directory.iterdir()} - replaced_names):
            require(not os.path.lexists(target / name), f"{directory / name} already exists. Move it elsewhere.")
        commit_swap(new_directory, sorted(replaced_names))

    def commit_creation(new_directory: Path) -> None:
        if not target.exists():
            (new_directory / target.name).rename(target)  # fails rather than replace a directory that has files
            return
        with atomic_directory_update(directory, replaced_names) as update_directory:  # it was created meanwhile
            for path in (new_directory / target.name).iterdir():
                path.rename(update_directory / path.name)

    recover_interrupted_writes(target.parent)
    if target.exists():
        with _stage_output(directory, target, commit_update) as new_directory:
            yield new_directory
    else:
        with _stage_output(directory, target.parent, commit_creation) as new_directory:
            (new_directory / target.name).mkdir()
            yield new_directory / target.name


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of killed writers, those of release 0.1.0 included. Hold the directory's lock."""
    recover_interrupted_writes(directory)
    for pattern in _RELEASED_TEMPORARY_PATTERNS:
        for path in directory.glob(pattern):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def escape_surrogates(text: str) -> str:
    """Return `text` as valid Unicode, with a backslash escape for each byte of a file name that is not UTF-8."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as temporary_path:
        temporary_path.write_text(escape_surrogates(text), encoding="utf-8", newline="")


@contextmanager
def lock_directory(directory: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it if this process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(directory / ".lock")
    with translate_write_errors(directory):
        recover_interrupted_writes(_resolve_path(directory).parent)
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            message = f"{directory} is in use by another command. Wait for it, or choose another --out."
            raise BusyError(message) from None
    try:
        yield
    finally:
        lock.release()


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

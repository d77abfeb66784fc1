"""Loading a user's custom model.py, tokenizer.py and training.py.

A file and those that it uses (see `source_files`) are copied to the cache under their hash when the user trains with
them, and only run from such a copy. So a recipe holds a hash rather than a path, edits cannot reach a run that has
started, and the code of someone else's run does not run without --trust-remote-code. That flag lasts for one command:
see `temporary_trust`.
"""

import atexit
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import TypeVar

from tinychess.errors import ConfigError, TinychessError
from tinychess.utils.config import require
from tinychess.utils.files import atomic_file, get_cache_directory
from tinychess.utils.source_files import (
    MAIN_FILE,
    Sources,
    compute_code_hash,
    find_matching_sources,
    read_matching_sources,
    read_sources,
)
from tinychess.utils.staging import temporary_directory

Base = TypeVar("Base")

_MODULE_NAME = re.compile(r"own_([0-9a-f]{64})")
_MISSING_FILE_HINTS = {
    FileNotFoundError: "A data file is kept only if it is beside the code, which has its whole name in one string.",
    ModuleNotFoundError: "A module of your own must be one file beside the code, imported as `from .NAME import ...`.",
}

# The hashes that the current `temporary_trust` block has trusted, each with the directory of its copy.
_current_scope: ContextVar[dict[str, Path] | None] = ContextVar("trust_scope", default=None)
# Temporary copies outlive their block, because loaded code may read a data file or import a module at any later time.
_temporary_directories: dict[str, Path] = {}
_temporary_cleanup = ExitStack()
atexit.register(_temporary_cleanup.close)
_main_file_names: dict[str, str] = {}  # by module name, for error messages


def _get_copy_path(code_hash: str) -> Path:
    """Return the directory that holds a copy of several files. The copy of a single file has `.py` added."""
    is_hash = re.fullmatch("[0-9a-f]{64}", code_hash)
    require(is_hash, f"{code_hash!r} is not the hash of a file. Name the file with `file`.")
    scope = _current_scope.get() or {}
    return scope.get(code_hash, get_cache_directory() / "code") / f"own_{code_hash}"


def get_trusted_path(code_hash: str) -> Path:
    """Return the path of the copy of the main file of `code_hash`. It exists only if that code is trusted."""
    copy_path = _get_copy_path(code_hash)
    return copy_path / MAIN_FILE if copy_path.is_dir() else copy_path.with_suffix(".py")


def is_trusted(code_hash: str) -> bool:
    return get_trusted_path(code_hash).is_file()


def require_trusted(code_hash: str, file_name: str) -> None:
    require(is_trusted(code_hash), f"The custom {file_name} is not trusted. To run it, add --trust-remote-code.")


def read_trusted_sources(code_hash: str) -> Sources:
    main_path = get_trusted_path(code_hash)
    if main_path.name != MAIN_FILE:
        return {MAIN_FILE: main_path.read_bytes()}
    return read_matching_sources(main_path, code_hash)


@contextmanager
def temporary_trust() -> Iterator[None]:
    """Revoke every `trust_file` call of the block at its end. Objects that the code has built keep working."""
    token = _current_scope.set({})
    try:
        yield
    finally:
        _current_scope.reset(token)


def matches_hash(file: Path, code_hash: str) -> bool:
    """Return whether `file` and the files that it uses have `code_hash`, whatever their line endings."""
    return find_matching_sources(file, code_hash) is not None


def _get_temporary_directory(code_hash: str) -> Path:
    if code_hash not in _temporary_directories or not _temporary_directories[code_hash].is_dir():
        directory = _temporary_cleanup.enter_context(temporary_directory(get_cache_directory().absolute() / "tmp"))
        _temporary_directories[code_hash] = directory
    return _temporary_directories[code_hash]


def _write_copy(copy_path: Path, sources: Sources) -> None:
    # The main file marks the copy as trusted, so it is written last.
    for name in sorted(sources, key=lambda name: name == MAIN_FILE):
        with atomic_file(copy_path / name if len(sources) > 1 else copy_path.with_suffix(".py")) as temporary_path:
            temporary_path.write_bytes(sources[name])


def trust_file(file: Path, expected_hash: str | None = None) -> str:
    """Allow `file` and the files that it uses to run, and return their hash. Refuse any other than `expected_hash`."""
    sources = read_matching_sources(file, expected_hash) if expected_hash else read_sources(file)
    code_hash = compute_code_hash(sources)
    if not is_trusted(code_hash) and (scope := _current_scope.get()) is not None:
        scope[code_hash] = _get_temporary_directory(code_hash)
    if not is_trusted(code_hash):
        _write_copy(_get_copy_path(code_hash), sources)
    return code_hash


def _get_user_file_name(path: str | None, default_name: str) -> str | None:
    """Return the name by which the user knows the file at `path`, or None if it is not a copy of custom code."""
    file = Path(path or "")
    module_name = file.parent.name if file.name == MAIN_FILE else file.stem
    if _MODULE_NAME.fullmatch(module_name):
        return _main_file_names.get(module_name, default_name)
    return file.name if _MODULE_NAME.fullmatch(file.parent.name) else None


def _describe_user_error(error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and error.filename:
        message = f"No such file: {Path(str(error.filename)).name}"
    else:
        message = _MODULE_NAME.sub("", str(error.msg if isinstance(error, SyntaxError) else error))
    hint = next((hint for error_type, hint in _MISSING_FILE_HINTS.items() if isinstance(error, error_type)), None)
    return f"{type(error).__name__}: {message}" + (f". {hint}" if hint else "")


@contextmanager
def translate_user_errors(file_name: str) -> Iterator[None]:
    """Report an exception from the user's code, usually `file_name`, as a ConfigError with its file and line."""
    try:
        yield
    except TinychessError:
        raise
    except Exception as error:
        locations: list[tuple[str | None, int | None]] = [
            (frame.filename, frame.lineno) for frame in extract_tb(error.__traceback__)
        ]
        if isinstance(error, SyntaxError):
            locations.append((error.filename, error.lineno))
        for path, line_number in reversed(locations):
            if user_file_name := _get_user_file_name(path, file_name):
                message = f"Your {user_file_name}, line {line_number}: {_describe_user_error(error)}"
                raise ConfigError(message) from error
        raise


def _unload_package(module_name: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == module_name]:
        del sys.modules[name]


def _list_submodules(module: ModuleType) -> dict[str, ModuleType]:
    """Return the modules that a main file has imported from its directory, and itself, by their relative names."""
    prefix = f"{module.__name__}."
    return {name.removeprefix(prefix): each for name, each in list(sys.modules.items()) if name.startswith(prefix)}


def _execute_module(code_hash: str, file_name: str, shared_modules: Mapping[str, ModuleType]) -> ModuleType:
    module_name = f"own_{code_hash}"
    spec = importlib.util.spec_from_file_location(module_name, get_trusted_path(code_hash).absolute())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # A single file is a package too, so that a relative import reports the missing module by name.
    module.__path__ = spec.submodule_search_locations = spec.submodule_search_locations or []
    module.__package__ = module_name
    _unload_package(module_name)
    _main_file_names[module_name] = file_name
    sys.modules[module_name] = module
    for name, submodule in {**shared_modules, Path(file_name).stem: module}.items():
        sys.modules[f"{module_name}.{name}"] = submodule
    try:
        with translate_user_errors(file_name):
            spec.loader.exec_module(module)
    except BaseException:
        _unload_package(module_name)
        raise
    return module


def import_module(code_hash: str, file_name: str) -> ModuleType:
    require_trusted(code_hash, file_name)
    module = sys.modules.get(f"own_{code_hash}")
    # transformers reads a model class's source file, so a module whose copy is now elsewhere is imported again.
    if module is not None and module.__file__ == str(get_trusted_path(code_hash).absolute()):
        return module
    return _execute_module(code_hash, file_name, {})


def import_module_beside(code_hash: str, file_name: str, other_module: ModuleType | None) -> ModuleType:
    """Import a fresh module that shares the modules of `other_module`, so that `isinstance` works on their classes."""
    require_trusted(code_hash, file_name)
    sources = read_trusted_sources(code_hash)
    submodules = _list_submodules(other_module) if other_module else {}
    shared_modules = {name: module for name, module in submodules.items() if f"{name}.py" in sources}
    return _execute_module(code_hash, file_name, shared_modules)


def find_code_hash(custom_class: type) -> str | None:
    """Return the hash of the custom code that defines `custom_class`, or None for any other class."""
    match = _MODULE_NAME.match(custom_class.__module__)
    return match[1] if match else None


def load_subclass(code_hash: str, file_name: str, base: type[Base]) -> type[Base]:
    """Return the one subclass of `base` that the user's `file_name` defines, or else imports from their other files."""
    module = import_module(code_hash, file_name)
    custom_subclasses = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base) and find_code_hash(value) == code_hash
    ]
    subclasses = [value for value in custom_subclasses if value.__module__ == module.__name__] or custom_subclasses
    require(
        len(subclasses) == 1,
        f"Your {file_name} must define one subclass of {base.__name__}, and has {len(subclasses)}.",
    )
    return subclasses[0]

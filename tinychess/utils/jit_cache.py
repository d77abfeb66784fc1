"""The disk cache of compiled functions, in place of numba's own.

numba notices edits only to a function's own file, trusts damaged files, and shares one index file between processes.
Here the key covers every imported module, and each signature has one file with a checksum and no index.
"""

import hashlib
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numba
import numpy as np
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.codegen import CPUCodegen
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from tinychess.errors import WriteError
from tinychess.utils.files import atomic_file, get_cache_directory

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_IMPORT_STATEMENT = re.compile(r"\n *(?:from ([\w.]+) )?import (\([^)]*\)|.*)")
_TYPE_CHECKING_BLOCK = re.compile(r"\nif TYPE_CHECKING:(?:\n+ .*)*")
_is_compilation_allowed = ContextVar("is_compilation_allowed", default=True)


class CacheMiss(BaseException):
    """A function is not in the cache, inside `forbid_compilation`. No `except Exception` may hide it."""


@contextmanager
def forbid_compilation() -> Iterator[None]:
    """In this thread, raise CacheMiss in place of compiling a function."""
    token = _is_compilation_allowed.set(False)
    try:
        yield
    finally:
        _is_compilation_allowed.reset(token)


class _ModuleSource(NamedTuple):
    spec: object  # importlib.reload replaces a module's spec
    digest: str
    imported_names: set[str]


_module_sources: dict[str, _ModuleSource] = {}


def _find_imported_names(source: str, package: str) -> Iterator[str]:
    """Yield every dotted name that may be an imported module, at any depth outside `if TYPE_CHECKING`.

    Parsing every module with `ast` would add a tenth of a second to each command. A false match is harmless.
    """
    code = _TYPE_CHECKING_BLOCK.sub("", "\n" + source)
    for base, targets in _IMPORT_STATEMENT.findall(code):
        names = re.findall(r"[\w.]+", targets)
        if base:
            base_name = resolve_name(base, package)
            yield base_name
            yield from (f"{base_name}.{name}" for name in names)
        else:
            yield from names


def _find_source_path(module_name: str) -> Path | None:
    """Find the module's file without importing it."""
    top_name, *parts = module_name.split(".")
    top_path = Path(sys.modules[top_name].__file__ or "")
    if not parts:
        return top_path
    base_path = top_path.parent.joinpath(*parts)
    return next((path for path in (base_path / "__init__.py", base_path.with_suffix(".py")) if path.is_file()), None)


def _read_module_source(module_name: str) -> _ModuleSource:
    """Read once per import, so that a later edit does not change the key of the code that this process runs."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    source = _module_sources.get(module_name)
    if source is None or source.spec is not spec:
        path = _find_source_path(module_name)
        content = path.read_bytes() if path else b""
        package = module_name if path and path.stem == "__init__" else module_name.rpartition(".")[0]
        imported_names = set(_find_imported_names(decode_source(content), package))
        source = _ModuleSource(spec, hashlib.sha256(content).hexdigest(), imported_names)
        _module_sources[module_name] = source
    return source


def hash_dependencies(module_name: str) -> str:
    """Hash a module and all that it imports, transitively, from its own package and from tinychess."""
    packages = {"tinychess", module_name.partition(".")[0]}
    digests = {__name__: _read_module_source(__name__).digest}  # this module's imports never reach compiled code
    pending_names = [module_name]
    while pending_names:
        name = pending_names.pop()
        if name not in digests and name.partition(".")[0] in packages:
            source = _read_module_source(name)
            digests[name] = source.digest
            pending_names += source.imported_names
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


class FunctionCache(NullCache):
    """The compiled signatures of one module-level function. A file that cannot be read or written is a cache miss."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._directory = get_cache_directory() / "numba" / hash_dependencies(function.__module__)[:16]

    def _get_path(self, signature: object, codegen: CPUCodegen) -> Path:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
        options = numba.config.BOUNDSCHECK, numba.config.OPT, codegen.magic_tuple()
        key = repr((self._function.__module__, self._function.__code__.co_firstlineno, signature, versions, options))
        return self._directory / f"{self._function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc"

    def _prepare_runtime(self, target_context: BaseContext) -> None:
        """Define the symbols that cached code links to. `refresh` also loads the compiler, which is slow."""
        if self._function.__module__.startswith("tinychess."):
            rtsys.initialize(target_context)
        else:  # a user's function may need a symbol that one of the compiler's modules defines
            target_context.refresh()

    def load_overload(self, signature: object, target_context: BaseContext) -> CompileResult | None:
        content = b""
        with suppress(OSError):
            content = self._get_path(signature, target_context.codegen()).read_bytes()
        payload = content[_CHECKSUM_SIZE:]
        if content[:_CHECKSUM_SIZE] == hashlib.sha256(payload).digest():
            self._prepare_runtime(target_context)
            return CompileResult._rebuild(target_context, *pickle.loads(payload))
        if not _is_compilation_allowed.get():
            raise CacheMiss(self._function.__name__)
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        if result.library.has_dynamic_globals:  # it holds addresses of this process
            return
        payload = dumps(result._reduce())
        with suppress(WriteError), atomic_file(self._get_path(signature, result.codegen)) as temporary_path:
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)

"""Chess language models under 1M parameters. Each function is imported when it is first used."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tinychess.api.analyse import analyse
    from tinychess.api.budget import budget
    from tinychess.api.compare import compare
    from tinychess.api.evaluate import evaluate
    from tinychess.api.match import match
    from tinychess.api.package import package
    from tinychess.api.play import load
    from tinychess.api.sweep import sweep
    from tinychess.api.train import train

__all__ = ["analyse", "budget", "compare", "evaluate", "load", "match", "package", "sweep", "train"]
_API_MODULE_NAMES = {"load": "play"}  # where it differs from the function's name


def __getattr__(name: str) -> Callable[..., object]:
    if name not in __all__:
        raise AttributeError(f"module 'tinychess' has no attribute {name!r}")
    return getattr(import_module(f"tinychess.api.{_API_MODULE_NAMES.get(name, name)}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _CallableSweep(ModuleType):
    """`tinychess.sweep` is a subpackage. Calling it forwards to `tinychess.api.sweep.sweep`."""

    @property
    def __wrapped__(self) -> Callable[..., object]:  # it also gives `inspect` the signature
        return __getattr__("sweep")

    def __call__(self, *arguments: object, **options: object) -> object:
        return self.__wrapped__(*arguments, **options)


import_module("tinychess.sweep").__class__ = _CallableSweep

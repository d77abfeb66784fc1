"""The model that `sweep --init` fine-tunes."""

from dataclasses import dataclass
from pathlib import Path

from tinychess.artifacts import runs
from tinychess.artifacts.loading import resolve_model_directory
from tinychess.artifacts.recipe import Recipe
from tinychess.errors import ConfigError, TinychessError
from tinychess.utils.config import require
from tinychess.utils.files import compute_file_sha256


@dataclass(frozen=True, kw_only=True)
class Parent:
    name: str  # a path or a Hub name
    recipe: Recipe | None  # None for weights that tinychess did not train
    weights_sha256: str  # all trials of a sweep must start from the same weights


def read_parent(init: str | Path) -> Parent:
    name = Path(init).expanduser().as_posix()
    try:
        directory = resolve_model_directory(str(init))
    except TinychessError as error:
        raise ConfigError(f"--init {name}: {error}") from None
    weights_path = runs.find_checkpoint(directory) if runs.is_run(directory) else directory / runs.ENTRY_WEIGHTS
    require(weights_path.is_file(), f"--init {name} is neither a run nor a directory with {runs.ENTRY_WEIGHTS}.")
    record = runs.read_model_record(directory)
    return Parent(
        name=name, recipe=record.parse_recipe() if record else None, weights_sha256=compute_file_sha256(weights_path)
    )

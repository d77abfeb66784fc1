"""Logging a run's rows to Weights & Biases, during or after training. wandb is an optional dependency."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tinychess.errors import ConfigError
from tinychess.utils.config import require
from tinychess.utils.files import escape_surrogates
from tinychess.utils.json_types import JsonValue
from tinychess.utils.records import RecordFormat

if TYPE_CHECKING:
    from wandb.sdk.wandb_run import Run

RECORD_NAME = "wandb.json"
_MAX_PROJECT_NAME_LENGTH = 128
_FORBIDDEN_CHARACTERS = "/\\#?%:"


@dataclass(frozen=True)
class _TrackingRecord:
    id: str


_RECORD_FORMAT = RecordFormat("wandb", 1, _TrackingRecord)


@dataclass(frozen=True)
class ReplayedRun:
    id: str
    offline: bool
    location: str  # a URL, or the directory of an offline run


@contextmanager
def _import_wandb(project: str) -> Iterator[ModuleType]:
    """Yield the `wandb` module, and convert its errors inside the block to ConfigError."""
    has_valid_length = project.strip() and len(project) <= _MAX_PROJECT_NAME_LENGTH
    require(
        has_valid_length and set(project).isdisjoint(_FORBIDDEN_CHARACTERS),
        f"{project!r} is not a valid W&B project name. Use up to {_MAX_PROJECT_NAME_LENGTH} characters, and none of "
        f"{_FORBIDDEN_CHARACTERS}",
    )
    try:
        import wandb
    except ImportError:
        raise ConfigError("Weights & Biases is not installed. Run: pip install 'tinychess[wandb]'") from None
    try:
        yield wandb
    except wandb.Error as error:
        raise ConfigError(f"Weights & Biases: {error} WANDB_MODE=offline logs without an account.") from None


def _escape_values(value: JsonValue) -> JsonValue:
    """W&B's protocol takes only valid Unicode, and a recipe may hold a file name that is not UTF-8."""
    if isinstance(value, Mapping):
        return {key: _escape_values(item) for key, item in value.items()}
    return escape_surrogates(value) if isinstance(value, str) else value


def _require_utf8_path(directory: Path) -> None:
    path = str(directory.resolve())
    require(escape_surrogates(path) == path, f"W&B cannot write under {path!r}, which is not UTF-8. Rename it.")


def _open_run(
    wandb: ModuleType, project: str, directory: Path, config: JsonValue, run_id: str, resume: str | None = None
) -> "Run":
    # The progress bar uses the terminal, and the user's code and git state are not part of a run.
    settings = wandb.Settings(console="off", quiet=True, save_code=False, disable_git=True)
    run = wandb.init(
        project=project,
        name=directory.resolve().name,
        dir=directory,
        config=_escape_values(config),
        settings=settings,
        id=run_id,
        resume=resume,
    )
    # W&B drops a row whose built-in step decreases, as it would when a run resumes from its last checkpoint.
    run.define_metric("*", step_metric="step")
    return run


def _generate_run_id() -> str:
    return secrets.token_hex(8)


@contextmanager
def track_run(
    project: str | None, directory: Path, config: JsonValue
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield a function that logs a row to `project`, in the same W&B run each time that `directory` is resumed.

    The W&B run opens at the first row. So a command that is refused or has nothing left to do creates none, and of
    several processes only the one that reports opens it.
    """
    if project is None:
        yield lambda row: None
        return
    _require_utf8_path(directory)
    record_path = directory / RECORD_NAME
    # Reading it now refuses a file that tinychess did not write, before any training.
    record = _RECORD_FORMAT.read_file(record_path) if record_path.exists() else _TrackingRecord(_generate_run_id())
    with _import_wandb(project) as wandb, ExitStack() as stack:
        run = None

        def log_row(row: Mapping[str, float]) -> None:
            nonlocal run
            if run is None:
                _RECORD_FORMAT.write_file(record_path, record)
                run = stack.enter_context(_open_run(wandb, project, directory, config, record.id, resume="allow"))
            run.log(dict(row))

        yield log_row


def replay_rows(project: str, directory: Path, config: JsonValue, rows: Iterable[Mapping[str, float]]) -> ReplayedRun:
    """Log `rows` to a new W&B run, so that a run that was tracked during training gets no duplicates."""
    _require_utf8_path(directory)
    with _import_wandb(project) as wandb, _open_run(wandb, project, directory, config, _generate_run_id()) as run:
        for row in rows:
            run.log(dict(row))
        location = str(Path(run.dir).parent) if run.offline else str(run.url)
        return ReplayedRun(run.id, run.offline, location)

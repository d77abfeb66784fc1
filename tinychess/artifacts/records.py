"""The records of runs, checkpoints and entries, with their format versions and migrations.

Field names are JSON keys. This module imports neither torch nor numba.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Literal, get_args

from tinychess.artifacts.recipe import Recipe, drop_other_family_keys, parse_stored_recipe
from tinychess.labels.records import LabelSummary
from tinychess.models.base import FlopRates
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import OMIT_IF_NONE, RecordFormat

Row = dict[str, float]  # one row of metrics.csv or curves.csv
LimitName = Literal["steps", "epochs", "tokens", "flops", "time"]
StopReason = Literal[LimitName, "paused", "interrupted", "diverged"]


def set_flops(row: Row, flop_rates: FlopRates) -> Row:
    """Return `row` with the training FLOPs of its totals as `flops`, or without that column if it has no totals."""
    position_count = row.get("moves", math.nan)
    token_count = row.get("tokens", math.nan)
    if not math.isfinite(position_count + token_count):
        return {name: value for name, value in row.items() if name != "flops"}
    return row | {"flops": float(flop_rates.count_training(position_count, token_count))}  # it can exceed an int64


@dataclass(kw_only=True)
class Totals:
    step: int = 0
    moves: int = 0  # positions that contributed to the loss
    tokens: int = 0
    seconds: float = 0.0  # all the time that `stop.seconds` counts, over every command that worked on the run
    step_seconds: float = 0.0  # the part of `seconds` inside training steps
    progress: float = 0.0  # through the schedule, from 0 to 1


@dataclass(kw_only=True)
class History:
    curves: list[Row] = field(default_factory=list)
    metrics: list[Row] = field(default_factory=list)
    validations: int = 0
    best_loss: float | None = None
    best_running_losses: list[float] = field(default_factory=list)  # the best checkpoint's mean after each batch

    def is_improved_by(self, running_losses: list[float]) -> bool:
        """Compare a validation with the best one on the batches that both measured."""
        if self.best_loss is None:
            return True
        best_losses = self.best_running_losses or [self.best_loss] * len(running_losses)  # release 0.1.0 has none
        index = min(len(best_losses), len(running_losses)) - 1
        return running_losses[index] < best_losses[index]


@dataclass(frozen=True, kw_only=True)
class DataRecord:
    """The real games that a run trained on, or that an entry was scored on."""

    fingerprint: str
    sources: list[str]  # without their directories
    games: int  # in the split that was used
    corpus: str | None = field(default=None, metadata=OMIT_IF_NONE)  # an absolute path; only a run stores it
    labels: LabelSummary | None = field(default=None, metadata=OMIT_IF_NONE)


@dataclass(frozen=True, kw_only=True)
class MachineRecord:
    device: str
    precision: str
    compile: bool
    threads: int  # per process
    rank: int = 0
    processes: int = 1
    device_name: str | None = field(default=None, metadata=OMIT_IF_NONE)  # absent in release 0.1.0


@dataclass(frozen=True, kw_only=True)
class CodeVersion:
    tinychess: str
    sha256: str  # of all the package's Python files
    torch: str


@dataclass(frozen=True, kw_only=True)
class StageTotals:
    step: int
    moves: int
    tokens: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One run's part in a model's training, without local paths. Weights with no record have only a `name`."""

    name: str
    recipe: JsonObject | None = None  # read it with `parse_stored_recipe`
    data: DataRecord | None = None  # None without real games
    totals: StageTotals | None = None  # at the checkpoint that the next stage started from
    machine: MachineRecord | None = None


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """The fields that a run's record and an entry's record share."""

    recipe: JsonObject  # as stored: the keys that it lacks identify the release's values for them
    params: int
    data: DataRecord | None  # None without real games
    ancestors: list[Stage] | None = field(default=None, metadata=OMIT_IF_NONE)  # oldest first; None in release 0.1.0
    code: CodeVersion | None = None
    machine: MachineRecord
    step: int = 0
    moves: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def parse_recipe(self) -> Recipe:
        return parse_stored_recipe(self.recipe)


@dataclass(frozen=True, kw_only=True)
class RunRecord(ModelRecord):
    """run.json. Its totals are those of the last time that the run stopped."""

    step_seconds: float = 0.0
    progress: float = 0.0
    moves_per_second: float = 0.0
    # None in earlier versions, whose `flops` is 6 x parameters x tokens. `read_run_tables` corrects that.
    flop_rates: FlopRates | None = field(default=None, metadata=OMIT_IF_NONE)
    stop_reason: StopReason | None = None  # None until the run first stops
    validation: Row | None = None  # the last one
    pre_anneal: Row | None = field(default=None, metadata=OMIT_IF_NONE)  # of a branch: its trunk's last validation

    @property
    def is_finished(self) -> bool:
        return self.stop_reason in get_args(LimitName)

    def add_result(self, stop_reason: StopReason, totals: Totals, validation: Row | None) -> "RunRecord":
        moves_per_second = totals.moves / totals.step_seconds if totals.step_seconds else 0.0
        return replace(
            self, stop_reason=stop_reason, moves_per_second=moves_per_second, validation=validation, **asdict(totals)
        )


@dataclass(frozen=True, kw_only=True)
class EntryRecord(ModelRecord):
    """tinychess.json. Its totals are those of the packaged checkpoint, and it holds no local path."""

    checkpoint_sha256: str
    weights_sha256: str | None = None  # None in release 0.1.0
    test_data: DataRecord | None = None  # the games of the human suites
    score: JsonObject


@dataclass(frozen=True, kw_only=True)
class CheckpointRecord:
    """A checkpoint's metadata. The best checkpoint has `metrics`; the last has `history` and `scaler`, to resume."""

    totals: Totals
    metrics: Row = field(default_factory=dict)  # the validation's other columns, which are stored inside `totals`
    history: History | None = field(default=None, metadata=OMIT_IF_NONE)
    scaler: JsonObject | None = field(default=None, metadata=OMIT_IF_NONE)  # the gradient scaler's state


@dataclass(frozen=True, kw_only=True)
class IndexedFile:
    sha256: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class IndexRecord:
    """index.json, which a run writes whenever it stops."""

    files: dict[str, IndexedFile]


@dataclass(frozen=True, kw_only=True)
class BranchesRecord:
    """branches.json."""

    budgets: list[int]  # in steps


def _migrate_recipe(content: JsonValue) -> JsonValue:
    """Drop other families' keys from `content["recipe"]`. Damaged content is left for the parser to report."""
    if not isinstance(content, Mapping) or not isinstance(recipe := content.get("recipe"), Mapping):
        return content
    return {**content, "recipe": drop_other_family_keys(recipe)}


def _migrate_model_record_1(content: JsonObject) -> JsonObject:
    """In version 1, the recipes of a run or an entry and of its ancestors held the keys of every family."""
    if isinstance(ancestors := content.get("ancestors"), list):
        content = content | {"ancestors": [_migrate_recipe(stage) for stage in ancestors]}
    migrated = _migrate_recipe(content)
    assert isinstance(migrated, dict)
    return migrated


def _split_checkpoint_metrics(content: JsonObject) -> JsonObject:
    totals = content.get("totals")
    if not isinstance(totals, Mapping):
        return content
    total_names = {total_field.name for total_field in fields(Totals)}
    return content | {"metrics": {name: value for name, value in totals.items() if name not in total_names}}


RUN_FORMAT = RecordFormat("run", 2, RunRecord, migrations={1: _migrate_model_record_1})
ENTRY_FORMAT = RecordFormat("entry", 2, EntryRecord, migrations={1: _migrate_model_record_1})
CHECKPOINT_FORMAT = RecordFormat("checkpoint", 1, CheckpointRecord, normalize=_split_checkpoint_metrics)
INDEX_FORMAT = RecordFormat("index", 1, IndexRecord)
BRANCHES_FORMAT = RecordFormat("branches", 1, BranchesRecord)


def serialize_checkpoint_record(record: CheckpointRecord) -> JsonObject:
    """Invert `CHECKPOINT_FORMAT.parse_text`, which moves `metrics` out of `totals`."""
    content = CHECKPOINT_FORMAT.serialize_record(record)
    del content["metrics"]
    content["totals"] = asdict(record.totals) | record.metrics
    return content

"""What a sweep stores: sweep.json, and the user attributes of its optuna trials."""

from dataclasses import dataclass, field
from typing import Literal

from tinychess.artifacts.records import Row
from tinychess.reports.trials import Finalist, TokenizerSummary, TrialSummary
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import OMIT_IF_NONE, RecordFormat, stored_as

ObjectiveName = Literal["balanced", "legality", "human", "strength"]

SWEEP_SUFFIX = ".sweep"  # appended to the entry's directory name
SWEEP_RECORD = "sweep.json"
DATABASE_FILE = "study.db"
REPORT_FILE = "report.html"
TRIALS_DIRECTORY = "trials"
WINNER_DIRECTORY = "winner"

STUDY_VERSION = 2  # of TrialAttributes and the objective; it is stored in the study's user attributes
EXIT_SECONDS = 5.0  # to write the entry and the report, and to exit


@dataclass(frozen=True, kw_only=True)
class TrialAttributes:
    """A worker sets these as its trial proceeds, so a trial that failed has only some of them."""

    worker_name: str = field(default="", metadata=stored_as("worker"))
    recipe: JsonObject = field(default_factory=dict)
    label: str | None = None
    parameter_count: int | None = field(default=None, metadata=stored_as("model_params"))
    is_enterable: bool = field(default=False, metadata=stored_as("enterable"))  # it has no `entry_obstacle`
    check_seconds: float = 0.0  # the estimated duration of the entry's check; release 0.1.0 did not store it
    curve: list[tuple[float, float]] = field(default_factory=list)  # (seconds, objective) at each validation
    scores: Row = field(default_factory=dict)  # the last validation
    measurement: str | None = None  # the last validation's `Measurement`, compressed; a version 1 study has none
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Winner:
    """Release 0.1.0 stored only `trial` and `recipe`."""

    trial: TrialSummary
    recipe: JsonObject  # of the long run
    # The run to package, relative to the sweep's directory. It is the trial's if no time is left for a long run.
    run_path: str = field(default=WINNER_DIRECTORY, metadata=stored_as("run"))
    packaging_seconds: float = EXIT_SECONDS  # reserved for what follows scoring
    finalists: list[Finalist] = field(default_factory=list)  # the winner first
    limit_seconds: float | None = None  # the --time that the long run was planned for

    @property
    def has_long_run(self) -> bool:
        return not self.run_path.startswith(TRIALS_DIRECTORY)


@dataclass(frozen=True, kw_only=True)
class SweepOutcome:
    entry: str | None  # None if the winner cannot be entered
    entry_obstacle: str | None = None  # why the arena cannot use the winner
    is_entry_kept: bool = field(default=False, metadata=stored_as("entry_kept"))  # more time gave no better model
    parameter_count: int = field(metadata=stored_as("params"))
    score: JsonObject
    findings: list[str]
    winner_number: int = field(metadata=stored_as("winner"))
    trials: list[TrialSummary]
    finalists: list[Finalist] = field(default_factory=list)
    tokenizers: list[TokenizerSummary] = field(default_factory=list)
    study_name: str = field(metadata=stored_as("study"))
    seconds: float
    winner_step_seconds: float


@dataclass(frozen=True, kw_only=True)
class Extension:
    """The latest time that a finished sweep was given a larger --time, and the sweep's result before that."""

    number: int  # from 1
    start_seconds: float  # that the sweep had used
    winner: Winner
    outcome: SweepOutcome = field(metadata=stored_as("result"))
    checkpoint_sha256: str | None = field(metadata=stored_as("weights"))


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    identity: JsonObject  # all that must be equal for a command to resume the sweep
    # Each candidate's recipe with all defaults, so that a later release can tell which keys it lacked. None in 0.1.0.
    recipes: dict[str, JsonObject] | None = field(default=None, metadata=OMIT_IF_NONE)
    machine_id: str = field(metadata=stored_as("name"))  # random; the prefix of this directory's worker names
    seconds: float = 0.0  # spent by all commands together
    limit_seconds: float | None = None  # the latest --time; version 1 has only that of `identity` or `winner`
    extension: Extension | None = field(default=None, metadata=OMIT_IF_NONE)
    winner: Winner | None = None
    outcome: SweepOutcome | None = field(default=None, metadata=stored_as("result"))
    # Stored before packaging, so that the entry is recognised even if the sweep stops before it stores `outcome`.
    checkpoint_sha256: str | None = field(default=None, metadata=stored_as("weights") | dict(OMIT_IF_NONE))


SWEEP_FORMAT = RecordFormat("sweep", 2, SweepRecord)

"""The summary of a sweep's trial, and tables of such summaries. It imports neither numpy nor torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tinychess.reports.tables import Table, format_percent
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import stored_as

# The rates in a validation row. Only a trial has own_games.
VALIDATION_RATE_KEYS = ("diverse", "deep", "in_check", "own_games", "human", "move_match", "engine_match")


@dataclass(frozen=True, kw_only=True)
class TrialSummary:
    """Its JSON is stored in sweep.json, returned by `sweep`, and passed to a Listener."""

    number: int
    state: str  # optuna's TrialState, in lower case
    value: float | None  # the objective; lower is better
    standard_error: float | None = None  # of `value`; a trial of release 0.1.0 has none
    label: str
    parameter_count: int | None = field(metadata=stored_as("model_params"))
    searched_values: JsonObject = field(metadata=stored_as("params"))  # "candidate", and "CANDIDATE.KEY" for each key
    scores: dict[str, float]  # the last validation row
    curve: list[tuple[float, float]]  # (seconds, objective) at each validation
    failure: str | None


@dataclass(frozen=True, kw_only=True)
class Finalist:
    """A trial that competed with the winner, or the winner itself, on all the positions that it was scored on."""

    number: int
    outcome: str  # "winner", "within noise", "clearly worse" or "clearly less legal"
    position_count: int = field(metadata=stored_as("positions"))  # in each suite
    objective: float
    standard_error: float
    difference: float  # its objective minus the winner's
    difference_standard_error: float  # paired by game
    legal_rate: float = field(metadata=stored_as("legal"))  # at the first try, in all suites together
    match_rate: float | None = field(metadata=stored_as("move_match"))
    engine_rate: float | None = field(default=None, metadata=stored_as("engine_match"))


@dataclass(frozen=True, kw_only=True)
class BestTrial:
    number: int
    layers: int
    width: int
    heads: int
    feed_forward: int
    parameter_count: int = field(metadata=stored_as("model_params"))
    value: float  # the objective
    standard_error: float | None
    scores: dict[str, float]  # the last validation row
    notation: str  # that it was scored in: "arena" or "san"
    entry_obstacle: str | None  # why the arena cannot use the model


@dataclass(frozen=True, kw_only=True)
class TokenizerSummary:
    """The trials of one tokenizer in one family."""

    tokenizer: str
    family: str
    trial_count: int  # completed or pruned
    best_trial: BestTrial | None  # the sweep's winner, or else the completed trial with the best objective


def format_estimate(value: float | None, standard_error: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if standard_error is None else f"{value:.3f} +/- {standard_error:.3f}"


def format_setting(value: JsonValue) -> str:
    """Format a setting's value, with booleans as in TOML."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def sort_trials(trials: Sequence[TrialSummary]) -> list[TrialSummary]:
    """Return the completed trials by objective, then the pruned ones, and last those without a finite objective."""

    def get_sort_key(trial: TrialSummary) -> tuple[bool, float]:
        value = trial.value if trial.value is not None and math.isfinite(trial.value) else math.inf
        return trial.state != "complete", value

    return sorted(trials, key=get_sort_key)


def list_rate_keys(rows: Sequence[Mapping[str, float]]) -> list[str]:
    return [key for key in VALIDATION_RATE_KEYS if any(key in row for row in rows)]


def format_rate_cells(row: Mapping[str, float], rate_keys: Sequence[str]) -> list[str]:
    return [f"{format_percent(row[key])}%" if key in row else "" for key in rate_keys]


def _format_state(trial: TrialSummary, winner_number: int | None) -> str:
    return "winner" if trial.number == winner_number else trial.state


def _format_position_count(trial: TrialSummary) -> str:
    """A trial that ended early, or was too slow, was scored on fewer positions in each suite."""
    if "scored_positions" in trial.scores:
        return f"{trial.scores['scored_positions']:,.0f}"
    return "all" if trial.scores else ""


def build_trial_score_table(trials: Sequence[TrialSummary], winner_number: int | None) -> Table:
    """Return each trial's objective and validation rates."""
    rate_keys = list_rate_keys([trial.scores for trial in trials])
    has_reduced_count = any("scored_positions" in trial.scores for trial in trials)
    rows = [
        [
            str(trial.number),
            trial.label,
            _format_state(trial, winner_number),
            f"{trial.parameter_count:,}" if trial.parameter_count else "",
            f"{trial.scores['step']:,.0f}" if "step" in trial.scores else "",
            format_estimate(trial.value, trial.standard_error),
            *format_rate_cells(trial.scores, rate_keys),
            *([_format_position_count(trial)] if has_reduced_count else []),
        ]
        for trial in sort_trials(trials)
    ]
    columns = ["trial", "model", "state", "params", "steps", "objective", *rate_keys]
    if has_reduced_count:
        columns.append("positions")
    return Table("Scores of the trials", columns, rows, text_column_count=3)


def _format_best_trial(trial: BestTrial, rate_keys: Sequence[str]) -> list[str]:
    return [
        str(trial.number),
        f"{trial.layers}x{trial.width}",
        str(trial.feed_forward),
        f"{trial.parameter_count:,}",
        format_estimate(trial.value, trial.standard_error),
        *format_rate_cells(trial.scores, rate_keys),
    ]


def _describe_tokenizer_outcome(trial: BestTrial | None, winner_number: int | None) -> str:
    if trial is None:
        return "no trial completed"
    remarks = ["winner"] if trial.number == winner_number else []
    if trial.notation == "san":
        remarks.append("scored in SAN")
    if trial.entry_obstacle:
        remarks.append(f"cannot be entered: {trial.entry_obstacle}")
    return "; ".join(remarks)


def build_tokenizer_table(summaries: Sequence[TokenizerSummary], winner_number: int | None) -> Table:
    """Return each tokenizer's best trial. Its shape is layers x width."""
    rate_keys = list_rate_keys([summary.best_trial.scores for summary in summaries if summary.best_trial])
    trial_columns = ["best trial", "shape", "feed-forward", "params", "objective", *rate_keys]
    rows = [
        [
            summary.tokenizer,
            summary.family,
            str(summary.trial_count),
            *(_format_best_trial(summary.best_trial, rate_keys) if summary.best_trial else [""] * len(trial_columns)),
            _describe_tokenizer_outcome(summary.best_trial, winner_number),
        ]
        for summary in summaries
    ]
    columns = ["tokenizer", "family", "trials", *trial_columns, "note"]
    return Table("The best trial of each tokenizer", columns, rows, text_column_count=2)


def _get_setting_values(trial: TrialSummary) -> JsonObject:
    """Return the searched values by their keys without the candidate's name, which all candidates can share."""
    prefix = f"{trial.searched_values.get('candidate')}."
    return {key.removeprefix(prefix): value for key, value in trial.searched_values.items()}


def build_trial_settings_table(trials: Sequence[TrialSummary], winner_number: int | None) -> Table:
    """Return one column for each searched key. A cell is empty if the trial's candidate does not search that key."""
    keys = list(dict.fromkeys(["candidate", *(key for trial in trials for key in _get_setting_values(trial))]))
    rows = []
    for trial in sort_trials(trials):
        values = _get_setting_values(trial)
        cells = [format_setting(values[key]) if key in values else "" for key in keys]
        objective = format_estimate(trial.value, trial.standard_error)
        rows.append([str(trial.number), _format_state(trial, winner_number), *cells, objective])
    return Table("Settings of the trials", ["trial", "state", *keys, "objective"], rows, text_column_count=3)


def build_failure_table(trials: Sequence[TrialSummary]) -> Table:
    rows = [[str(trial.number), trial.label, trial.failure] for trial in trials if trial.failure]
    return Table("Failed trials", ["trial", "model", "cause"], rows, text_column_count=3)


def build_finalist_table(finalists: Sequence[Finalist], trials: Sequence[TrialSummary]) -> Table:
    """`finalists` starts with the winner."""
    labels = {trial.number: trial.label for trial in trials}
    rates_by_column = {
        "move_match": [finalist.match_rate for finalist in finalists],
        "engine_match": [finalist.engine_rate for finalist in finalists],
    }
    rates_by_column = {name: rates for name, rates in rates_by_column.items() if set(rates) - {None}}
    columns = ["trial", "model", "outcome", "positions", "objective", "minus the winner's", "legal"]
    rows = [
        [
            str(finalist.number),
            labels[finalist.number],
            finalist.outcome,
            f"{finalist.position_count:,}",
            format_estimate(finalist.objective, finalist.standard_error),
            format_estimate(finalist.difference, finalist.difference_standard_error) if index else "",
            f"{format_percent(finalist.legal_rate)}%",
            *(f"{format_percent(rates[index])}%" for rates in rates_by_column.values()),
        ]
        for index, finalist in enumerate(finalists)
    ]
    return Table("Finalists", [*columns, *rates_by_column], rows, text_column_count=3)

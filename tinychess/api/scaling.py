"""Comparing finished runs: fitting a scaling law to them, and replaying them into Weights & Biases."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from pathlib import Path

from tinychess.artifacts.run_tables import read_run_tables
from tinychess.scaling.analysis import analyse_measurements, build_report
from tinychess.scaling.csv_input import read_csv_measurements
from tinychess.scaling.points import Measurements
from tinychess.scaling.records import ScalingReport
from tinychess.scaling.run_input import read_run_measurements
from tinychess.training.tracking import replay_rows
from tinychess.utils.config import parse_count, require, require_at_most
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import to_json_object

MAX_BUDGETS = 100
MAX_POINTS = 10_000
MAX_MODEL_SIZES = 500
MAX_CAP = 10**15

Paths = str | Path | Sequence[str | Path]


@dataclass(frozen=True, kw_only=True)
class ReplayResult:
    """Field names are the keys of `tinychess wandb --json`."""

    run: str
    rows: int
    id: str
    offline: bool
    location: str


def _list_paths(sources: Paths) -> list[Path]:
    return [Path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]


def _read_measurements(paths: list[Path], score_name: str | None, family: str | None) -> Measurements:
    for path in paths:
        require(path.exists(), f"{path}: no such file or directory.")
    if all(path.is_dir() for path in paths):
        return read_run_measurements(paths, score_name, family)
    require(len(paths) == 1, "Give run directories, or one CSV file.")
    return read_csv_measurements(paths[0], score_name, family)


def fit_scaling_law(
    sources: Paths,
    *,
    score: str | None,
    lower_is_better: bool | None,
    flops: Sequence[float],
    gpu_hours: Sequence[float],
    tflops: float | None,
    family: str | None,
    max_params: str | float | None,
    output_directory: Path | None,
    force: bool,
) -> ScalingReport:
    """As `scaling`, with a typed result."""
    for flag, values in (("flops", flops), ("gpu-hours", gpu_hours), ("tflops", [] if tflops is None else [tflops])):
        for value in values:
            require(1e-12 < value < 1e40, f"--{flag} must be a positive number under 1e40, not {value:g}.")
    require_at_most("The number of --flops and --gpu-hours budgets", len(flops) + len(gpu_hours), MAX_BUDGETS)
    cap = None if max_params is None else parse_count(max_params)
    require_at_most("--max-params", cap, MAX_CAP)
    measurements = _read_measurements(_list_paths(sources), score, family)
    require_at_most("The number of points", len(measurements.points), MAX_POINTS)
    model_sizes = {point.params for point in measurements.points}
    require_at_most("The number of distinct params values", len(model_sizes), MAX_MODEL_SIZES)
    if tflops:
        flops_per_hour = tflops * 1e12 * 3600
        points = [replace(point, device_hours=point.flops / flops_per_hour) for point in measurements.points]
        measurements = replace(measurements, points=points)
    analysis = analyse_measurements(measurements, lower_is_better, cap)
    report = build_report(analysis, flops, gpu_hours)
    if output_directory is None:
        return report
    from tinychess.scaling.outputs import write_outputs  # imports matplotlib

    return write_outputs(output_directory, analysis, report, force)


def scaling(
    sources: Paths,
    *,
    score: str | None = None,
    lower_is_better: bool | None = None,
    flops: Sequence[float] = (),
    gpu_hours: Sequence[float] = (),
    tflops: float | None = None,
    family: str | None = None,
    max_params: str | float | None = None,
    out: str | Path | None = None,
    force: bool = False,
) -> JsonObject:
    """Fit a law to runs or to one CSV file, find the optimum of each budget, and draw figures in the directory `out`.

    `tflops` is a device's sustained speed, and replaces any measured times. `family` selects the points of one model
    family. `max_params` caps each optimum's size; larger points are still fitted. `force` replaces files in `out`
    that no earlier fit wrote. The result is what `tinychess scaling --json` prints.
    """
    report = fit_scaling_law(
        sources,
        score=score,
        lower_is_better=lower_is_better,
        flops=flops,
        gpu_hours=gpu_hours,
        tflops=tflops,
        family=family,
        max_params=max_params,
        output_directory=None if out is None else Path(out),
        force=force,
    )
    return to_json_object(report)


def replay_runs(runs: Paths, project: str) -> list[ReplayResult]:
    """Log each run's curves and validations to a new W&B run. All are read before any is sent."""
    pending_runs = []
    for directory in _list_paths(runs):
        tables = read_run_tables(directory)
        rows = sorted(tables.curves + tables.metrics, key=itemgetter("step"))
        require(rows, f"{directory} has no rows to replay yet. Run its train command again.")
        pending_runs.append((directory, tables.record.recipe, rows))
    results = []
    for directory, config, rows in pending_runs:
        replayed_run = replay_rows(project, directory, config, rows)
        results.append(ReplayResult(run=str(directory), rows=len(rows), **asdict(replayed_run)))
    return results

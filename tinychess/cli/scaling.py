"""`tinychess scaling` and `tinychess wandb`"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.output import print_json, print_table
from tinychess.scaling.points import format_count
from tinychess.scaling.records import CurveReport, Interval, Optimum, ScalingReport
from tinychess.utils.records import to_json_object


def _format_estimate(
    value: float, interval: Interval | None, format_value: Callable[[float], str] = "{:.4g}".format
) -> str:
    if interval is None:
        return format_value(value)
    return f"{format_value(value)} ({format_value(interval[0])} to {format_value(interval[1])})"


def _format_curve_cells(curve: CurveReport | None) -> list[str]:
    if curve is None:
        return ["no fit"] * 3
    return [
        _format_estimate(curve.ceiling, curve.intervals.ceiling),
        _format_estimate(curve.B, curve.intervals.B),
        _format_estimate(curve.beta, curve.intervals.beta),
    ]


def _print_law(report: ScalingReport) -> None:
    sign = "+" if report.lower_is_better else "-"
    limit_name = "floor" if report.lower_is_better else "ceiling"
    score_name = report.score_column if report.score_column.isprintable() else repr(report.score_column)
    print(
        f"{score_name} = {report.ceiling:.4g} {sign} {report.A:.3g} (N/1e6)^-{report.alpha:.3f} "
        f"{sign} {report.B:.3g} (D/1e9)^-{report.beta:.3f}"
    )
    print(f"{len(report.points)} points, R^2 {report.r_squared:.4f}. Brackets hold 95% intervals.\n")
    constant_rows = [
        [limit_name, _format_estimate(report.ceiling, report.intervals.ceiling)],
        ["A", _format_estimate(report.A, report.intervals.A)],
        ["alpha", _format_estimate(report.alpha, report.intervals.alpha)],
        ["B", _format_estimate(report.B, report.intervals.B)],
        ["beta", _format_estimate(report.beta, report.intervals.beta)],
    ]
    print_table(["constant", "estimate"], constant_rows, text_column_count=2)
    print(f"\nEach size's own curve, {limit_name} {sign} B (D/1e9)^-beta:")
    rows = [
        [format_count(size.params), str(size.point_count), *_format_curve_cells(size.curve)] for size in report.sizes
    ]
    print_table(["params", "points", limit_name, "B", "beta"], rows, text_column_count=5)


def _format_budget(optimum: Optimum) -> str:
    return f"{optimum.device_hours:g} hours" if optimum.device_hours else f"{optimum.flops:.3g} FLOPs"


def _format_support(optimum: Optimum) -> str:
    return ("yes" if optimum.is_supported else "no") + (", at --max-params" if optimum.is_capped else "")


def _print_optima(report: ScalingReport) -> None:
    print(f"\nTraining on a token costs {report.token_flops:.3g} (N/1e6)^{report.token_flops_exponent:.2f} FLOPs.")
    cap_clause = f", up to {report.max_params:,} parameters" if report.max_params else ""
    print(f"By the law, the best size grows as compute^{report.size_exponent:.2f}{cap_clause}:")
    rows = [
        [
            _format_budget(optimum),
            _format_estimate(optimum.params, optimum.intervals.params, format_count),
            _format_estimate(optimum.tokens, optimum.intervals.tokens, format_count),
            _format_estimate(optimum.score, optimum.intervals.score),
            _format_support(optimum),
        ]
        for optimum in report.optima
    ]
    print_table(["budget", "params", "tokens", "score", "supported"], rows, text_column_count=5)
    for optimum in report.optima:
        if not optimum.is_supported:
            print(f"The fit does not support {_format_budget(optimum)}: {'; '.join(optimum.unsupported_reasons)}.")


def scaling(
    sources: Annotated[
        list[Path], Argument(metavar="RUN...|CSV", help="Runs, directories of branches, or a CSV of params and tokens.")
    ],
    score: Annotated[
        str | None, Option(metavar="COLUMN", help="The column to fit. [default: move matching, or else diverse]")
    ] = None,
    lower_is_better: Annotated[
        bool | None, Option("--lower-is-better/--higher-is-better", help="[default: by the score's name]")
    ] = None,
    flops: Annotated[list[float] | None, Option(help="A budget, such as 1e20. Repeat it for more.")] = None,
    gpu_hours: Annotated[list[float] | None, Option(help="A budget in device hours. Repeat it for more.")] = None,
    tflops: Annotated[float | None, Option(help="A device's sustained TFLOP/s, in place of measured times.")] = None,
    family: Annotated[str | None, Option(help="The model family to fit, if the points have several.")] = None,
    max_params: Annotated[str | None, Option(help="A cap on each optimum's size, such as 1M.")] = None,
    out: Annotated[Path | None, Option(help="A directory for the figures and scaling.json.")] = None,
    force: Annotated[bool, Option("--force", help="Replace files in --out that no earlier fit wrote.")] = False,
    as_json: options.Json = False,
) -> None:
    """Fit a scaling law, and find the best size and tokens for a budget."""
    from tinychess.api.scaling import fit_scaling_law

    report = fit_scaling_law(
        sources,
        score=score,
        lower_is_better=lower_is_better,
        flops=flops or (),
        gpu_hours=gpu_hours or (),
        tflops=tflops,
        family=family,
        max_params=max_params,
        output_directory=out,
        force=force,
    )
    if as_json:
        return print_json(to_json_object(report))
    _print_law(report)
    _print_optima(report)
    figure_note = f"Drew {', '.join(report.figures)}." if out else "--out DIRECTORY draws the figures."
    print("", *report.notes, figure_note, sep="\n")


def wandb(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run directories.")],
    project: Annotated[str, Option(help="The Weights & Biases project.")],
    as_json: options.Json = False,
) -> None:
    """Replay runs' curves and validations into Weights & Biases."""
    from tinychess.api.scaling import replay_runs

    results = replay_runs(runs, project)
    if as_json:
        return print_json([to_json_object(result) for result in results])
    for result in results:
        print(
            f"{result.run}: {result.rows:,} rows, {'stored offline in' if result.offline else 'at'} {result.location}"
        )

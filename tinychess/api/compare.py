"""`compare`: from run directories to a comparison of their recipes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from tinychess.comparison.discovery import find_finished_runs
from tinychess.comparison.grouping import RunGroup, find_differing_settings, get_seed, group_runs, list_confounders
from tinychess.comparison.outputs import list_outputs, require_outputs_replaceable
from tinychess.comparison.results import Comparison, GroupResult, HeldOutSplit, RunResult
from tinychess.utils.config import build_unknown_name_error, parse_count, require
from tinychess.utils.files import atomic_file

if TYPE_CHECKING:
    from tinychess.comparison.analysis import MetricScores
    from tinychess.comparison.scoring import MetricDefinition, RunScores
    from tinychess.evaluation.plan import EvaluationPlan
    from tinychess.games.import_statistics import ImportProgressCallback

OneOrMore = str | Path | Sequence[str | Path]


def _list_names(values: OneOrMore) -> list[str]:
    return [str(value) for value in ([values] if isinstance(values, str | Path) else values)]


def _split_commas(values: OneOrMore) -> list[str]:
    return [part.strip() for value in _list_names(values) for part in value.split(",")]


def _build_plan(
    groups: Sequence[RunGroup],
    *,
    suite_names: list[str],
    position_count: int | None,
    seed: int | None,
    source_names: list[str],
    split: HeldOutSplit,
    on_reading: "ImportProgressCallback | None",
) -> tuple["EvaluationPlan", list[str]]:
    """Return the suites with the positions that all runs share, and notes on the real games."""
    from tinychess.api.evaluate import select_suites
    from tinychess.comparison.scoring import list_suite_names, open_common_corpus, select_human_games
    from tinychess.games.sources import open_games

    finished_runs = [run for group in groups for run in group.runs]
    corpus, notes = (None, []) if source_names else open_common_corpus(finished_runs)
    human_games = select_human_games(corpus, split, finished_runs) if corpus else None
    if human_games and not len(human_games.store):
        notes.append(f"The runs' corpus has no unseen {split} game. Pass --data to score them on real games.")
        human_games = None
    has_data = bool(source_names or human_games)
    suites = select_suites(list_suite_names(suite_names, has_data), has_data, position_count, seed)
    needs_data = any(suite.needs_human_games for suite in suites)
    if source_names:
        require(needs_data, "--data is for the human and move-match suites, and neither was chosen.")
        human_games = select_human_games(open_games(source_names, progress=on_reading), split, finished_runs)
        require(len(human_games.store), f"The {split} split of --data holds no game that all runs have yet to see.")
    if human_games and needs_data:
        notes.append(f"The real games are {len(human_games.store):,} {split} games that no run trained on.")
    return [(suite, suite.sample_positions(human_games, split)) for suite in suites], notes


def _pool_suites(
    name: str, definition: "MetricDefinition", groups: Sequence[RunGroup], scores_by_run: Mapping[Path, "RunScores"]
) -> "MetricScores":
    from tinychess.comparison.analysis import align_games

    counts_by_run = {
        directory: {
            key: counts for suite in definition.suite_names for key, counts in scores[suite].game_counts.items()
        }
        for directory, scores in scores_by_run.items()
    }
    return align_games(name, {group.label: [counts_by_run[run.directory] for run in group.runs] for group in groups})


def _summarize_group(group: RunGroup, scores_by_metric: Mapping[str, "MetricScores"]) -> GroupResult:
    from tinychess.comparison.analysis import compute_mean

    group_scores = {name: scores[group.label] for name, scores in scores_by_metric.items()}
    run_results = [
        RunResult(
            run=str(run.directory),
            seed=get_seed(run),
            step=run.record.step,
            rates={name: float(scores.rates[index]) for name, scores in group_scores.items()},
        )
        for index, run in enumerate(group.runs)
    ]
    return GroupResult(
        label=group.label,
        name=group.name,
        parameter_count=group.runs[0].record.params,
        runs=run_results,
        means={name: compute_mean(scores) for name, scores in group_scores.items()},
    )


def compare(
    runs: OneOrMore,
    *,
    suites: OneOrMore = (),
    metric: str | None = None,
    baseline: bool = False,
    split: str = "validation",
    positions: int | str | None = None,
    seed: int | None = None,
    data: OneOrMore = (),
    report: OneOrMore = (),
    curves: str | Sequence[str] = (),
    csv: str | Path | None = None,
    markdown: str | Path | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
    device: str = "auto",
    on_step: Callable[[str, str], None] = lambda run, step: None,
    on_reading: "ImportProgressCallback | None" = None,
    on_result: Callable[[Comparison], None] = lambda comparison: None,
) -> Comparison:
    """Group `runs`, or the runs under those directories, by recipe, and compare the groups on a held-out `split`.

    `metric` gets the verdicts. With `baseline`, each group is compared with the first only. `report` names .html,
    .svg or .pdf files, and `curves` the columns that they plot. `on_result` is called before any file is written.
    """
    if split not in get_args(HeldOutSplit):
        raise build_unknown_name_error("split", split, get_args(HeldOutSplit))
    held_out_split = cast(HeldOutSplit, split)
    report_paths = [Path(name).expanduser() for name in _list_names(report)]
    require(report_paths or not curves, "--curve applies to --report, which was not given.")
    outputs = list_outputs(report_paths, Path(csv) if csv else None, Path(markdown) if markdown else None)
    finished_runs, discovery_notes = find_finished_runs([Path(name).expanduser() for name in _list_names(runs)])
    suite_names = _split_commas(suites)
    suite_files = [name for name in suite_names if name.endswith(".toml")]
    input_names = [*(str(run.directory) for run in finished_runs), *_list_names(data), *suite_files]
    require_outputs_replaceable(outputs, input_names, force=force)
    position_count = None if positions is None else parse_count(positions)
    groups, grouping_notes = group_runs(finished_runs)
    require(len(groups) > 1 or not baseline, "--baseline needs runs of at least two recipes.")

    from tinychess.comparison.analysis import compute_differences, describe_metric
    from tinychess.comparison.charts import build_curve_charts, build_ply_charts
    from tinychess.comparison.rendering import render_output
    from tinychess.comparison.scoring import define_metrics, score_run
    from tinychess.training.devices import select_device

    device = str(select_device(device))
    curve_charts, curve_notes = build_curve_charts(groups, _split_commas(curves)) if report_paths else ([], [])
    plan, data_notes = _build_plan(
        groups,
        suite_names=suite_names,
        position_count=position_count,
        seed=seed,
        source_names=_list_names(data),
        split=held_out_split,
        on_reading=on_reading,
    )
    definitions = define_metrics([suite for suite, _ in plan])
    primary_metric = next(iter(definitions)) if metric is None else metric
    if primary_metric not in definitions:
        raise build_unknown_name_error("metric", primary_metric, definitions)

    scores_by_run = {
        run.directory: score_run(
            run.directory, plan, held_out_split, device=device, trust=trust_remote_code, on_step=on_step
        )
        for group in groups
        for run in group.runs
    }
    scores_by_metric = {name: _pool_suites(name, each, groups, scores_by_run) for name, each in definitions.items()}
    comparison = Comparison(
        split=held_out_split,
        primary_metric=primary_metric,
        metrics=[describe_metric(name, each.description, scores_by_metric[name]) for name, each in definitions.items()],
        groups=[_summarize_group(group, scores_by_metric) for group in groups],
        settings=find_differing_settings(groups),
        differences=compute_differences(scores_by_metric, primary_metric, has_baseline=baseline),
        notes=[*discovery_notes, *grouping_notes, *list_confounders(groups), *data_notes, *curve_notes],
    )
    on_result(comparison)

    charts = [*curve_charts, *build_ply_charts(groups, scores_by_run, split)]
    for output in outputs:
        content = render_output(output.format, comparison, charts)
        require_outputs_replaceable([output], input_names, force=force)  # it may have been created since
        with atomic_file(output.path) as temporary_path:
            temporary_path.write_bytes(content)
    return comparison

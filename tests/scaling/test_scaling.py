"""Scaling-law fits, against a published law, a synthetic law and scipy."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pytest
from scipy.optimize import curve_fit

from tinychess.api.scaling import scaling
from tinychess.artifacts.recipe import parse_stored_recipe
from tinychess.artifacts.records import MachineRecord, RunRecord
from tinychess.artifacts.runs import write_run_record
from tinychess.errors import TinychessError
from tinychess.models.base import FlopRates
from tinychess.scaling.analysis import analyse_measurements, build_report
from tinychess.scaling.csv_input import read_csv_measurements
from tinychess.scaling.figures import FIGURES, draw_figure, render_png
from tinychess.scaling.law import ALPHA_INDEX, fit_joint_law
from tinychess.scaling.points import Measurements, Point, ScoreRange, format_count

SIZES = (2_000_000, 8_000_000, 32_000_000)
TOKEN_COUNTS = (250_000_000, 1_000_000_000, 4_000_000_000, 16_000_000_000)
GRID = [(params, tokens) for params in SIZES for tokens in TOKEN_COUNTS]
TRUE_CONSTANTS = {"ceiling": 60, "A": 12, "alpha": 0.5, "B": 4, "beta": 0.3}
STUDENT_T = 2.3646  # the 97.5% quantile at 7 degrees of freedom


def compute_score(params, tokens, ceiling=60, A=12, alpha=0.5, B=4, beta=0.3):
    return ceiling - A * (params / 1e6) ** -alpha - B * (tokens / 1e9) ** -beta


def compute_hours(params, tokens):
    return 1e-14 * params**0.7 * tokens


def simulate_measurements(seed, deviation=0.05):
    errors = np.random.default_rng(seed).normal(0, deviation, len(GRID))
    points = [
        Point(params=params, tokens=tokens, flops=6 * params * tokens, score=compute_score(params, tokens) + error)
        for (params, tokens), error in zip(GRID, errors, strict=True)
    ]
    return Measurements("accuracy", points, [])


@pytest.fixture
def write_csv(tmp_path):
    def write_points(grid=GRID, **column_functions):
        column_functions = column_functions or {"accuracy": compute_score}
        rows = [("params", "tokens", *column_functions)]
        rows += [(*counts, *(function(*counts) for function in column_functions.values())) for counts in grid]
        path = tmp_path / "points.csv"
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return path

    return write_points


def compute_token_flops(params):
    return 30 * params**1.25


def write_run(directory, params, tokens, progress=1.0, tokenizer="piece-square", family="transformer", seed=0):
    rate = compute_score(params, tokens) / 100
    hours = compute_hours(params, tokens)
    table = {"model.family": family, "model.feed_forward": params, "tokenizer.name": tokenizer, "seed": seed}
    table["data.styles.uniform"] = 1.0
    record = RunRecord(
        recipe=parse_stored_recipe(table).to_table(),
        flop_rates=FlopRates(per_token=compute_token_flops(params) / 3),
        params=params,
        data=None,
        machine=MachineRecord(device="cpu", precision="fp32", compile=False, threads=1),
        pre_anneal={"diverse": rate - 0.02},
    )
    write_run_record(directory, record)
    (directory / "metrics.csv").write_text(
        "step,moves,tokens,progress,params,device_hours,validation_loss,diverse\n"
        f"1,9,100,0.1,{params},0.001,9,0.01\n2,9,{tokens},{progress},{params},{hours},{2 - rate},{rate}\n"
    )


@pytest.fixture
def branch_directories(tmp_path):
    directories = [tmp_path / f"size-{params}" for params in SIZES]
    for directory, params in zip(directories, SIZES, strict=True):
        write_run(directory / "trunk", params, 1000)
        (directory / "branches.json").write_text("{}")
        for tokens in TOKEN_COUNTS:
            write_run(directory / f"steps-{tokens // 1000}", params, tokens)
    return directories


def test_published_points_give_published_law(shared_directory, run_cli):
    process = run_cli("scaling", shared_directory / "data/scaling-points.csv", "--flops", "1e20", "--json")
    result = json.loads(process.stdout)
    assert [result[key] for key in ("ceiling", "alpha", "beta")] == pytest.approx([58.91, 0.455, 0.385], abs=0.02)
    (optimum,) = result["optima"]
    assert (optimum["params"], optimum["tokens"]) == pytest.approx((503e6, 33e9), rel=0.01)
    assert optimum["score"] == pytest.approx(56.76, abs=0.01)
    assert not optimum["extrapolated"]
    assert result["points"][0]["pre_anneal"] < result["points"][0]["score"]


def test_fit_recovers_known_law_and_curve_of_each_size(write_csv):
    result = scaling(write_csv())
    assert {key: result[key] for key in TRUE_CONSTANTS} == pytest.approx(TRUE_CONSTANTS, rel=1e-4)
    for size, params in zip(result["sizes"], SIZES, strict=True):
        assert size["curve"]["ceiling"] == pytest.approx(compute_score(params, np.inf), rel=1e-4)
        assert size["curve"]["beta"] == pytest.approx(0.3, rel=1e-4)


def test_loss_is_fitted_with_a_floor(write_csv):
    path = write_csv(move_nll=lambda params, tokens: 7 - compute_score(params, tokens) / 10)
    result = scaling(path, score="move_nll")
    assert result["lower_is_better"]
    assert (result["ceiling"], result["A"], result["alpha"]) == pytest.approx((1, 1.2, 0.5), rel=1e-4)


def test_ceiling_is_bounded_by_best_possible_score(write_csv):
    result = scaling(write_csv(diverse=lambda params, tokens: compute_score(params, tokens, ceiling=103) / 100))
    assert result["ceiling"] == pytest.approx(1)
    assert result["intervals"]["ceiling"][1] <= 1
    assert any("best possible" in note for note in result["notes"])


def test_intervals_match_scipy_covariance():
    measurements = simulate_measurements(0)
    intervals = build_report(analyse_measurements(measurements)).intervals
    scores = [point.score for point in measurements.points]
    estimates, covariance = curve_fit(
        lambda counts, *theta: compute_score(*counts, *theta), np.array(GRID).T, scores, [*TRUE_CONSTANTS.values()]
    )
    for interval, index in ((intervals.ceiling, 0), (intervals.alpha, 2), (intervals.beta, 4)):
        margin = STUDENT_T * covariance[index, index] ** 0.5
        assert interval == pytest.approx((estimates[index] - margin, estimates[index] + margin), rel=1e-3)


def test_intervals_have_nominal_coverage_and_width():
    sizes = np.geomspace(1e6, 1e8, 20_000)
    true_size = sizes[compute_score(sizes, 1e17 / 6 / sizes).argmax()]
    reports = [build_report(analyse_measurements(simulate_measurements(seed)), [1e17]) for seed in range(40)]
    alpha_intervals = [report.intervals.alpha for report in reports]
    size_intervals = [report.optima[0].intervals.params for report in reports]
    assert np.mean([low < 0.5 < high for low, high in alpha_intervals]) >= 0.85
    assert np.mean([low < true_size < high for low, high in size_intervals]) >= 0.85
    # An interval that is too wide also contains the true value.
    expected_width = 2 * STUDENT_T * np.std([report.alpha for report in reports])
    assert np.mean([high - low for low, high in alpha_intervals]) == pytest.approx(expected_width, rel=0.3)


def test_optima_match_grid_search_and_extrapolation_is_marked(write_csv):
    path = write_csv(accuracy=compute_score, gpu_hours=compute_hours)
    interpolated, extrapolated, timed = scaling(path, flops=[1e17, 1e21], gpu_hours=[5])["optima"]
    sizes = np.geomspace(1e5, 1e10, 100_000)
    cases = (interpolated, 1e17 / 6 / sizes), (extrapolated, 1e21 / 6 / sizes), (timed, 5 / compute_hours(sizes, 1))
    for optimum, tokens in cases:
        best_index = compute_score(sizes, tokens).argmax()
        assert optimum["params"] == pytest.approx(sizes[best_index], rel=1e-3)
        assert optimum["tokens"] == pytest.approx(tokens[best_index], rel=1e-3)
    assert not interpolated["extrapolated"]
    assert extrapolated["extrapolated"]
    assert [reason.split()[0] for reason in extrapolated["beyond"]] == ["size", "tokens", "compute"]


def test_device_speed_converts_hours_to_flops(write_csv):
    assert scaling(write_csv(), gpu_hours=[2], tflops=100)["optima"][0]["flops"] == pytest.approx(7200 * 1e14)
    path = write_csv(accuracy=compute_score, tokens_per_second=lambda params, tokens: 1e14 / 6 / params)
    assert scaling(path, gpu_hours=[2])["optima"][0]["flops"] == pytest.approx(7200 * 1e14)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([], "Too few"),
        (GRID[::3], "Too few"),
        (GRID[:8], "2 size"),
        (GRID[::3] * 3, "Too few"),
        ([(params, tokens) for params in (990_000, 995_000, 999_000) for tokens in TOKEN_COUNTS], "1 size"),
        ([(2**power * 10**6, 2**power * 10**8) for power in range(8)], "collinear"),
    ],
)
def test_underdetermined_points_are_refused(write_csv, grid, message):
    with pytest.raises(TinychessError, match=message):
        scaling(write_csv(grid))


@pytest.mark.parametrize(
    "score_function",
    [
        lambda params, tokens: 1.0,
        lambda params, tokens: -compute_score(params, tokens),
        lambda params, tokens: compute_score(1e6, tokens),
    ],
)
def test_a_score_that_does_not_improve_is_refused(write_csv, score_function):
    with pytest.raises(TinychessError, match="does not rise"):
        scaling(write_csv(accuracy=score_function))


def test_noisy_fit_warns_of_undetermined_exponents():
    analysis = analyse_measurements(simulate_measurements(1, deviation=1.5))
    assert any("do not determine" in note for note in analysis.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flops": [-1]}, "positive"),
        ({"flops": [1e20] * 101}, "at most 100"),
        ({"gpu_hours": [float("nan")]}, "positive"),
        ({"gpu_hours": [1]}, "--tflops"),
        ({"max_params": "0"}, "not a count"),
        ({"family": "board"}, "a column named family"),
        ({"score": "acuracy"}, "Did you mean 'accuracy'"),
    ],
)
def test_invalid_options_write_nothing(write_csv, tmp_path, options, message):
    with pytest.raises(TinychessError, match=message):
        scaling(write_csv(), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffparams,tokens,accuracy\r\n2000000,250000000,45.5\r\n,,\r\n",
        "My results\n\nParams;Tokens;Accuracy\n2.000.000;250 000 000;45,5\n",
        'accuracy, tokens, params,\n45.5%, "250,000,000", 2M,\n',
        "N\tD\taccuracy\n2.00E+06\t0.25B\t45.5\n2M\t1B\tN/A\n",
        "name,params,tokens,accuracy\na,2e6,2.5e8,45.5\nTotal,2e6,2.5e8,45.5\n",
        "params,tokens,progress,accuracy\n2e6,1e8,0.4,30\n2e6,2.5e8,1.0,45.5\n",
    ],
)
def test_csv_dialects_give_same_points(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    expected_point = Point(params=2e6, tokens=2.5e8, flops=3e15, score=45.5)
    assert read_csv_measurements(tmp_path / "a.csv", None).points == [expected_point]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        ("params,tokens,accuracy".encode("utf-16"), "UTF-8"),
        (b"params;tokens;accuracy\n1000;1000;1,234\n", "line 2.*1.234 or 1234"),
        (b"params,tokens,accuracy\n1000,1000,45,5\n", "line 2: 4 cells"),
        (b"params,tokens,accuracy\n91.4,1000,45\n", "line 2: params"),
        (b"params,tokens,accuracy\n1000,,45\n", "line 2: tokens"),
        (b"params,tokens,accuracy\n1000,1000,inf\n", "line 2.*not a number"),
        (b"params,tokens,accuracy,Accuracy\n1000,1000,1,2\n", "more than one"),
        (b"params,tokens,elo\n1000,1000,1\n", "--score"),
        (b"params,tokens,flops,accuracy\n1000,1000,2.5,1\n", "line 2: flops"),
        (b"params,tokens,family,accuracy\n1000,1000,a,1\n1000,1000,b,1\n", "'a' or 'b' with --family"),
    ],
)
def test_invalid_or_ambiguous_csv_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(TinychessError, match=message):
        read_csv_measurements(tmp_path / "a.csv", None)


def test_each_finished_branch_gives_one_point(branch_directories, tmp_path):
    write_run(tmp_path / "stopped", 5_000_000, 1000, progress=0.5)
    result = scaling([*branch_directories, branch_directories[0] / "steps-250000", tmp_path / "stopped"])
    assert (result["score"], len(result["points"])) == ("diverse", len(GRID))
    assert (result["ceiling"], result["alpha"]) == pytest.approx((0.6, 0.5), rel=1e-4)
    assert all(point["score"] - point["pre_anneal"] == pytest.approx(0.02) for point in result["points"])
    assert result["notes"][0] == f"Left out {tmp_path / 'stopped'}, which has not finished."
    assert scaling(branch_directories, score="validation_loss")["ceiling"] == pytest.approx(1.4, rel=1e-4)


def test_optimum_of_runs_uses_their_flop_count(branch_directories):
    result = scaling(branch_directories, flops=[1e20, 1e22])
    sizes = np.geomspace(1e5, 1e10, 100_000)
    expected_sizes = [
        sizes[compute_score(sizes, flops / compute_token_flops(sizes)).argmax()] for flops in (1e20, 1e22)
    ]
    assert [optimum["params"] for optimum in result["optima"]] == pytest.approx(expected_sizes, rel=1e-3)
    assert 100 ** result["size_exponent"] == pytest.approx(expected_sizes[1] / expected_sizes[0], rel=1e-3)


def test_runs_share_a_trunk_unless_their_size_or_seed_differs(branch_directories, tmp_path):
    write_run(tmp_path / "reseeded", SIZES[0], 5 * 10**8, seed=1)
    points = scaling([*branch_directories, tmp_path / "reseeded"])["points"]
    assert sorted(Counter(point["trunk"] for point in points).values()) == [1, 4, 4, 4]


def test_one_family_is_fitted_at_a_time(branch_directories, tmp_path):
    write_run(tmp_path / "board", 5_000_000, 10**9, family="board")
    sources = [*branch_directories, tmp_path / "board"]
    with pytest.raises(TinychessError, match="'board' or 'transformer' with --family"):
        scaling(sources)
    with pytest.raises(TinychessError, match="No point has the family 'bord'"):
        scaling(sources, family="bord")
    result = scaling(sources, family="transformer")
    assert (result["family"], len(result["points"])) == ("transformer", len(GRID))


def test_csv_gives_families_and_flops(write_csv):
    path = write_csv(
        [*GRID, (5, 5)],
        accuracy=compute_score,
        family=lambda params, tokens: "b" if params == 5 else "a",
        flops=lambda params, tokens: compute_token_flops(params) * tokens,
    )
    result = scaling(path, family="a")
    assert len(result["points"]) == len(GRID)
    assert (result["token_flops"], result["token_flops_exponent"]) == pytest.approx((compute_token_flops(1e6), 1.25))


def simulate_branches(seed, sizes, trunk_deviation, own_deviation=0.01):
    """Each size has one trunk, whose error all its branches share."""
    rng = np.random.default_rng(seed)
    points = []
    for params in sizes:
        trunk_error = rng.normal(0, trunk_deviation)
        for tokens in TOKEN_COUNTS:
            score = compute_score(params, tokens) + trunk_error + rng.normal(0, own_deviation)
            points.append(
                Point(params=params, tokens=tokens, flops=6 * params * tokens, score=score, trunk=str(params))
            )
    return points


def measure_alpha_coverage(studies):
    laws = [fit_joint_law(points, 1, ScoreRange()) for points in studies]
    intervals = [law.compute_interval(itemgetter(ALPHA_INDEX)) for law in laws]
    return np.mean([low < TRUE_CONSTANTS["alpha"] < high for low, high in intervals])


@pytest.mark.parametrize(("size_count", "trunk_deviation"), [(3, 0.02), (6, 0.1)])
def test_intervals_cover_the_error_that_branches_share(size_count, trunk_deviation):
    sizes = np.geomspace(SIZES[0], SIZES[-1], size_count)
    studies = [simulate_branches(seed, sizes, trunk_deviation) for seed in range(60)]
    assert measure_alpha_coverage(studies) >= 0.85
    assert measure_alpha_coverage([[replace(point, trunk=None) for point in points] for points in studies]) < 0.75


def test_max_params_caps_each_optimum_and_keeps_its_budget(write_csv):
    under_cap, over_cap = scaling(write_csv(), flops=[1e16, 1e17], max_params="10M")["optima"]
    assert under_cap["params"] < 1e7 and not under_cap["capped"]
    assert (over_cap["params"], over_cap["tokens"], over_cap["capped"]) == (1e7, pytest.approx(1e17 / 6e7), True)
    assert over_cap["score"] == pytest.approx(compute_score(1e7, 1e17 / 6e7))
    assert over_cap["intervals"]["params"] == [1e7, 1e7]


def list_marked_scores(figure, marker):
    return [score for line in figure.axes[0].lines if line.get_marker() == marker for score in line.get_ydata()]


def test_figures_star_exactly_the_supported_optima_under_the_cap():
    analysis = analyse_measurements(simulate_measurements(0), max_params=15_000_000)
    too_small, supported, capped, too_large = optima = build_report(analysis, [1e14, 3e16, 5e17, 1e21]).optima
    assert [optimum.is_supported for optimum in optima] == [False, True, True, False]
    assert too_small.is_extrapolated and too_large.is_extrapolated
    for name in ("iso-flop", "frontier"):
        figure = draw_figure(name, analysis, optima)
        assert list_marked_scores(figure, "*") == [supported.score]
        assert list_marked_scores(figure, "s") == [capped.score]


def replace_scores(score_column, score_function):
    points = [replace(point, score=score_function(point)) for point in simulate_measurements(0).points]
    return Measurements(score_column, points, [])


@pytest.mark.parametrize(
    ("measurements", "reason"),
    [
        (Measurements("accuracy", simulate_branches(0, SIZES, 0, own_deviation=0.5), []), "interval spans"),
        (replace_scores("accuracy", lambda point: compute_score(point.params, point.tokens, ceiling=103)), "ceiling"),
    ],
)
def test_uncertain_optimum_inside_the_measured_range_is_not_starred(measurements, reason):
    analysis = analyse_measurements(measurements)
    (optimum,) = build_report(analysis, [5e16]).optima
    assert not optimum.is_extrapolated and not optimum.is_supported
    assert reason in optimum.unsupported_reasons[0]
    assert list_marked_scores(draw_figure("iso-flop", analysis, [optimum]), "*") == []


@pytest.mark.parametrize("score_column", ["deep", "illegal_deep"])
def test_figures_show_the_points_and_only_possible_rates(score_column):
    def compute_rate(point):
        legality = compute_score(point.params, point.tokens, ceiling=0.995, A=0.9, alpha=0.9, B=0.15, beta=0.8)
        return legality if score_column == "deep" else 1 - legality

    measurements = replace_scores(score_column, compute_rate)
    analysis = analyse_measurements(measurements)
    optima = build_report(analysis, [1e13, 1e17]).optima
    assert all(0 <= score <= 1 for optimum in optima for score in (optimum.score, *optimum.intervals.score))
    scores = {point.score for point in measurements.points}
    for name in ("iso-flop", "frontier", "projection"):
        axes = draw_figure(name, analysis, optima).axes[0]
        low, high = axes.get_ylim()
        assert 0 <= low <= min(scores) and max(scores) <= high <= 1
        line_scores = np.concatenate([line.get_ydata() for line in axes.lines])
        assert np.nanmin(line_scores) >= 0 and np.nanmax(line_scores) <= 1
        scatter_scores = [score for collection in axes.collections for score in collection.get_offsets()[:, 1]]
        assert scores <= {*line_scores, *scatter_scores}


def test_mismatched_runs_are_noted_and_damaged_runs_are_refused(branch_directories, tmp_path):
    write_run(tmp_path / "other", 5_000_000, 10**9, tokenizer="san")
    assert "different tokenizers" in scaling([*branch_directories, tmp_path / "other"])["notes"][0]
    (tmp_path / "other/metrics.csv").write_text("step,tokens\n1\n")
    with pytest.raises(TinychessError, match="damaged"):
        scaling([*branch_directories, tmp_path / "other"])


def test_the_command_draws_five_figures_without_torch(branch_directories, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "tinychess",
        "scaling",
        *branch_directories,
        "--out",
        tmp_path / "out",
    ]
    process = subprocess.run([*command, "--flops", "1e21"], capture_output=True, text=True, check=True)
    assert "(N/1e6)^-0.500" in process.stdout and "x the most measured" in process.stdout
    assert " torch\n" not in process.stderr and " numpy\n" in process.stderr
    assert {file.stem for file in (tmp_path / "out").glob("*.png")} == set(FIGURES)


def test_command_error_is_one_line(write_csv, run_cli):
    process = run_cli("scaling", write_csv(GRID[:4]), "--json")
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (
        1,
        "",
        1,
    ) and "Too few" in process.stderr


@pytest.fixture
def skip_rendering(monkeypatch):
    monkeypatch.setattr("tinychess.scaling.outputs.render_png", lambda figure: b"image")


@pytest.mark.parametrize("name", ["frontier.png", "scaling.json"])
def test_user_file_is_replaced_only_with_force(write_csv, tmp_path, skip_rendering, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(TinychessError, match=f"{name} already exists"):
        scaling(write_csv(), out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {name, "points.csv"}
    assert (tmp_path / name).read_text() == "{}"
    scaling(write_csv(), out=tmp_path, force=True)
    assert (tmp_path / name).read_text() != "{}"


def test_refit_deletes_only_figures_of_earlier_fit(write_csv, tmp_path, skip_rendering):
    (tmp_path / "anneal.png").write_text("user")
    scaling(write_csv(), out=tmp_path, tflops=100)
    assert (tmp_path / "wall-clock.png").exists()
    result = scaling(write_csv(), out=tmp_path)
    assert (tmp_path / "anneal.png").read_text() == "user"
    assert {str(path) for path in tmp_path.glob("*.png")} == {*result["figures"], str(tmp_path / "anneal.png")}
    assert [note.split(":")[0] for note in result["notes"]] == ["No anneal figure", "No wall-clock figure"]


def test_oversized_input_is_refused(write_csv, tmp_path):
    with pytest.raises(TinychessError, match="params values must be at most 500"):
        scaling(write_csv([(params, 1000) for params in range(1, 502)]))
    with pytest.raises(TinychessError, match="points must be at most 10,000"):
        scaling(write_csv(GRID * 834))
    (tmp_path / "long.csv").write_text("\n" * 10_000_001)
    with pytest.raises(TinychessError, match="longer than 10,000,000"):
        scaling(tmp_path / "long.csv")


def test_score_name_is_drawn_as_plain_text():
    name = r"gain $\nonsense{$"
    figure = draw_figure("projection", analyse_measurements(Measurements(name, simulate_measurements(0).points, [])))
    assert render_png(figure).startswith(b"\x89PNG") and figure.axes[0].get_ylabel() == name


def test_counts_are_rounded_before_they_get_a_suffix():
    assert [format_count(count) for count in (0.5, 999_900, 91_400_000, 3.84e9)] == ["0.5", "1M", "91.4M", "3.84B"]

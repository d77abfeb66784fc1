"""`train --seeds` and `compare`, on tiny runs."""

import csv
import json
import shutil
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from eval_models import call_main
from html_support import ParsedPage
from support import TINY_SETTINGS, format_set_flags, write_pgn

import tinychess
from tinychess.artifacts import runs
from tinychess.artifacts.checkpoints import load_checkpoint
from tinychess.artifacts.seen_games import open_recorded_corpus
from tinychess.comparison.discovery import find_finished_runs
from tinychess.comparison.grouping import find_differing_settings, group_runs, list_confounders
from tinychess.comparison.scoring import select_human_games
from tinychess.errors import ConfigError, DivergedError
from tinychess.evaluation import playing, sampling
from tinychess.games.splits import compute_move_hashes

SETTINGS = TINY_SETTINGS["transformer"]
SMALL_SAMPLE = {"suites": "diverse", "positions": 20}
SMALL_SAMPLE_FLAGS = ("--suite", "diverse", "--positions", 20)


def train_tiny(output_directory, *, settings=None, **options):
    return tinychess.train(
        "transformer", out=output_directory, steps=2, settings=SETTINGS | (settings or {}), **options
    )


def group_directories(*names):
    finished_runs, _ = find_finished_runs([Path(name) for name in names])
    return group_runs(finished_runs)


def list_group_members(groups):
    return [[run.directory.as_posix() for run in group.runs] for group in groups]


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    train_tiny(directory / "base", seeds=3)
    train_tiny(directory / "wide", seeds=2, settings={"model.feed_forward": 32})
    return directory


@pytest.fixture(autouse=True)
def copy_runs(trained_directory, tmp_path, monkeypatch):
    shutil.copytree(trained_directory, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(monkeypatch, capsys):
    return partial(call_main, monkeypatch, capsys)


def test_each_seed_is_the_run_that_seed_alone_trains():
    train_tiny("alone", seed=1)
    alone, same_seed, other_seed = (
        load_checkpoint(Path(name) / runs.LAST_CHECKPOINT, "model").sections["model"]
        for name in ("alone", "runs/base/seed-1", "runs/base/seed-2")
    )
    assert all(alone[name].equal(same_seed[name]) for name in alone)
    assert not all(alone[name].equal(other_seed[name]) for name in alone)


def test_seeds_resume_after_an_interrupt_and_keep_finished_runs(run_command):
    def interrupt_training(row):
        raise KeyboardInterrupt

    finished_time = Path("runs/base/seed-2/last.safetensors").stat().st_mtime_ns
    Path("runs/base/report.html").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        train_tiny("runs/base", seeds=5, on_progress=interrupt_training)
    comparison = tinychess.compare("runs/base", **SMALL_SAMPLE)
    assert len(comparison.groups[0].runs) == 3
    assert f"Left out {Path('runs/base/seed-3')}, which has not finished." in comparison.notes

    flags = ["--steps", 2, *format_set_flags(SETTINGS), "--out", "runs/base", "--seeds", 5, "--json"]
    status, output, _ = run_command("train", "transformer", *flags)
    assert status == 0
    assert [(run["recipe"]["seed"], run["step"]) for run in json.loads(output)["seeds"]] == [(n, 2) for n in range(5)]
    assert Path("runs/base/seed-2/last.safetensors").stat().st_mtime_ns == finished_time


def test_diverged_seed_does_not_stop_later_seeds():
    started_directories = []

    def diverge_first_run(row):
        if len(started_directories) == 1:
            raise DivergedError("Training diverged.")

    with pytest.raises(DivergedError, match="1 of 2 seeds diverged"):
        train_tiny("new", seed=7, seeds=2, on_run_start=started_directories.append, on_progress=diverge_first_run)
    finished_runs, (note,) = find_finished_runs([Path("new")])
    assert [run.directory.name for run in finished_runs] == ["seed-8"]
    assert "seed-7, which diverged" in note


@pytest.mark.parametrize(
    ("output_directory", "options", "message"),
    [
        ("new", {"seeds": 0}, "at least 1"),
        ("new", {"seeds": 101}, "at most 100"),
        ("new", {"seeds": 2, "seed": 2**32 - 1}, "seed must be from 0"),
        ("runs", {"seeds": 2}, "not a set of seeds"),
        ("runs/base/seed-0", {"seeds": 2}, "holds a single run"),
        ("runs/wide", {"seeds": 3}, "holds a different run"),
    ],
)
def test_invalid_seeds_request_writes_nothing(output_directory, options, message):
    paths = set(Path().rglob("[!.]*"))
    with pytest.raises(ConfigError, match=message):
        train_tiny(output_directory, **options)
    assert set(Path().rglob("[!.]*")) == paths


def test_repeated_run_and_repeated_seed_count_once():
    shutil.copytree("runs/base/seed-0", "copy")
    groups, (note,) = group_directories("runs/base/seed-0", "runs/wide/../base/seed-0", "copy")
    assert list_group_members(groups) == [["runs/base/seed-0"]]
    assert note.startswith("Left out copy, which has the recipe and seed of")


def test_runs_are_grouped_by_their_ancestors():
    for parent_seed, seed in ((0, 0), (0, 1), (1, 1)):
        train_tiny(f"child-{parent_seed}-{seed}", init=f"runs/base/seed-{parent_seed}", seed=seed)
    groups, _ = group_directories("runs/base/seed-2", "child-0-0", "child-1-1")
    assert list_group_members(groups) == [["runs/base/seed-2"], ["child-0-0", "child-1-1"]]
    assert find_differing_settings(groups) == {"init": {"A": None, "B": "seed-0"}}
    assert not any("start from" in note for note in list_confounders(groups))

    groups, _ = group_directories("child-0-0", "child-0-1", "child-1-1")
    assert list_group_members(groups) == [["child-0-0", "child-0-1"], ["child-1-1"]]
    assert find_differing_settings(groups)["init.seed"] == {"A": 0, "B": 1}
    assert any("A all start from seed-0" in note for note in list_confounders(groups))


def test_real_games_separate_groups_and_exclude_what_any_run_has_seen():
    settings = {"data.filters.validation_share": 0.3, "data.filters.test_share": 0.3}
    train_tiny("human", data=write_pgn(Path("games.pgn"), 40), settings=settings)
    comparison = tinychess.compare(["human", "runs/base/seed-0"], suites="human,move-match", positions=20)
    assert comparison.settings["--data"]["B"] is None
    assert [metric.position_count for metric in comparison.metrics] == [20, 20]

    finished_runs, _ = find_finished_runs([Path("human"), Path("runs/base/seed-0")])
    corpus = open_recorded_corpus(finished_runs[0].record.data)
    validation_hashes = corpus.read_move_hashes("validation")
    test_hashes = corpus.read_move_hashes("test")
    Path("runs/base/seed-0/index.json").unlink()
    runs.write_hashes(Path("runs/base/seed-0"), np.array([validation_hashes[0], test_hashes[0]]))
    runs.write_hashes(Path("runs/base/seed-0"), test_hashes[1:2], runs.VALIDATION_GAMES)
    for split, expected_hashes in (("validation", validation_hashes[1:]), ("test", test_hashes[2:])):
        store = select_human_games(corpus, split, finished_runs).store
        assert compute_move_hashes(store.take(np.arange(len(store)))).tolist() == expected_hashes.tolist()


def test_default_split_generates_no_test_game(monkeypatch):
    splits = []
    generate_games = sampling.generate_games

    def record_split(*arguments, split, **options):
        splits.append(split)
        return generate_games(*arguments, split=split, **options)

    for module in (sampling, playing):
        monkeypatch.setattr(module, "generate_games", record_split)
    comparison = tinychess.compare("runs/base/seed-0", positions=4)
    assert set(splits) == {comparison.split} == {"validation"}
    assert [metric.name for metric in comparison.metrics] == ["overall", "diverse", "deep", "in-check", "both-colors"]


def test_test_split_gives_the_rates_of_eval():
    names = ["runs/base/seed-0", "runs/wide/seed-0"]
    options = {"suites": ["diverse", "in-check"], "positions": 200}
    comparison = tinychess.compare(names, split="test", **options)
    ranking = tinychess.evaluate(names, **options)
    rates = {Path(group.name): group.means["overall"].mean for group in comparison.groups}
    assert rates == {Path(result.model): ranking.compute_overall_rate(result) for result in ranking.scored}
    assert not any(difference.covers_seeds for difference in comparison.differences)


def test_eval_claims_only_better_weights(run_command, monkeypatch):
    from tinychess.evaluation import ranking

    estimate = ranking.estimate_paired_difference
    monkeypatch.setattr(ranking, "estimate_paired_difference", lambda *sides: replace(estimate(*sides), is_noise=False))
    _, output, _ = run_command(
        "eval", "runs/base/seed-0", "runs/base/seed-1", *SMALL_SAMPLE_FLAGS, "--report", "a.html"
    )
    for text in (output, ParsedPage(Path("a.html").read_text("utf-8")).text):
        assert "better weights" in text
        assert "not their recipes" in text
        assert "clear" not in text


def test_every_output_agrees_and_keeps_names_as_text(run_command):
    name = "=a$x^$ [b](c) &lt;"
    Path("runs/wide").rename(name)
    flags = ["--csv", "t.csv", "--markdown", "t.md", "--curve", "loss", "--json"]
    flags += [argument for suffix in ("html", "svg", "pdf") for argument in ("--report", f"out/r.{suffix}")]
    status, output, _ = run_command("compare", "runs", name, *SMALL_SAMPLE_FLAGS, *flags)
    assert status == 0
    result = json.loads(output)
    assert result["settings"] == {"model.feed_forward": {"A": 16, "B": 32}}
    assert [[run["seed"] for run in group["runs"]] for group in result["groups"]] == [[0, 1, 2], [0, 1]]
    first_mean, second_mean = (np.mean([run["rates"]["diverse"] for run in each["runs"]]) for each in result["groups"])
    (difference,) = result["differences"]
    assert difference["difference"] == pytest.approx(second_mean - first_mean)

    rows = list(csv.DictReader(Path("t.csv").read_text("utf-8").splitlines()))
    (row,) = (row for row in rows if row["table"] == "difference")
    assert [float(row["low"]), float(row["high"])] == difference["interval"]
    assert all(row["run"].startswith("'=a") for row in rows if row["table"] == "run" and row["group"] == "B")
    assert r"=a\$x^\$ \[b\](c) \&lt;" in Path("t.md").read_text("utf-8")
    page = ParsedPage(Path("out/r.html").read_text("utf-8"))
    assert all(reference.startswith("#") for reference in page.references)
    for text in (page.text, "".join(ElementTree.parse("out/r.svg").getroot().itertext())):
        for label in (f"B: {name}", "steps", "tokens", "FLOPs", "seconds", "Legality by ply, on the validation split"):
            assert label in text
    assert b"/Count 2" in Path("out/r.pdf").read_bytes()

    # This error is raised only after the outputs have been recognised as replaceable.
    _, _, error = run_command("compare", "runs", "--baseline", *flags)
    assert "--baseline needs" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing is not a directory"),
        (["empty"], "empty is not a run and holds none"),
        (["runs", "--split", "train"], "split"),
        (["runs", "--suite", "official"], "official suite has no held-out games"),
        (["runs", "--suite", "human"], "Pass --data"),
        (["runs", *SMALL_SAMPLE_FLAGS, "--metric", "deep"], "metric"),
        (["runs", "--curve", "loss"], "--curve applies to --report"),
        (["runs", "--curve", "los", "--report", "r.svg"], "curve"),
        (["runs", "--report", "r.png"], "must end in"),
        (["runs", "--json", "--markdown"], "each print"),
        (["runs", "--markdown", "notes.md"], "already exists"),
        (["runs", "--csv", "runs/base/seed-0/curves.csv", "--force"], "part of the input"),
    ],
)
def test_bad_input_gets_one_line(run_command, arguments, message):
    Path("empty").mkdir()
    Path("notes.md").write_text("mine")
    status, output, error = run_command("compare", *arguments)
    assert (status, output, error.count("\n")) == (1, "", 1)
    assert message in error
    assert Path("notes.md").read_text() == "mine"


def test_released_run_is_compared_and_plotted():
    with tarfile.open(Path(__file__).parents[1] / "assets" / "v1" / "artifacts.tar.xz") as archive:
        archive.extractall("released", filter="data")
    names = ["released/runs/finished-transformer", "runs/base/seed-0"]
    comparison = tinychess.compare(names, report="r.svg", curves="gradient_norm", **SMALL_SAMPLE)
    assert len(comparison.groups) == 2
    assert "not recorded in 1 of 2 runs" in Path("r.svg").read_text("utf-8")

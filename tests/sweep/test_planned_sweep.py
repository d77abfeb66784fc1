"""Spaces with `stop`, `trial_count` or `grid`: their trials, and their independence from the machine's load."""

import itertools
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from html_support import ParsedPage
from sweep_support import InProcessWorker, format_space, shorten_long_runs, use_in_process_worker, write_space

from tinychess.api.sweep import sweep
from tinychess.errors import ConfigError, TinychessError
from tinychess.sweep.plan import list_enqueued_trials
from tinychess.sweep.space import load_space


def plan_trials(directory, text, seed=0):
    return list_enqueued_trials(load_space(write_space(directory, text)), seed)


def test_grid_has_every_combination_of_each_candidate_once(tmp_path):
    searches = {"uci": "optimizer.clip = [0.5, 1.0, 2.0], seed = { low = 1, high = 2 }", "square-pair": ""}
    trials = plan_trials(tmp_path, format_space("grid = true", searches))
    assert trials.pop(1) == {"candidate": "square-pair"}
    combinations = [(trial["uci.optimizer.clip"], trial["uci.seed"]) for trial in trials]
    assert combinations == list(itertools.product([0.5, 1.0, 2.0], [1, 2]))


def test_trial_count_is_divided_equally_among_candidates_choices_and_ranges(tmp_path):
    search_table = "optimizer.clip = [0.5, 2.0], optimizer.adamw_lr = { low = 1e-4, high = 1.0, log = true }"
    text = format_space("trial_count = 8", dict.fromkeys(["uci", "square-pair"], search_table))
    trials = plan_trials(tmp_path, text)
    assert Counter(trial["candidate"] for trial in trials) == {"uci": 4, "square-pair": 4}
    assert Counter(trial["uci.optimizer.clip"] for trial in trials[::2]) == {0.5: 2, 2.0: 2}
    for exponent, rate in enumerate(sorted(trial["uci.optimizer.adamw_lr"] for trial in trials[::2]), -4):
        assert 10**exponent <= rate <= 10 ** (exponent + 1)
    assert plan_trials(tmp_path, text) == trials != plan_trials(tmp_path, text, seed=1)


def test_plan_starts_with_the_first_trials_and_repeats_no_combination(tmp_path):
    text = format_space("stop.steps = 5", {"uci": "optimizer.clip = [0.5, 1.0, 2.0]"})
    trials = plan_trials(tmp_path, text.replace("winner =", "first = [{ optimizer.clip = 2.0 }]\nwinner ="))
    values = [trial["uci.optimizer.clip"] for trial in trials]
    assert values[0] == 2.0
    assert sorted(values) == [0.5, 1.0, 2.0]


@pytest.mark.parametrize(
    ("top_keys", "search_table", "cause"),
    [
        ("stop.seconds = 5", "", "exactly one of the keys steps, tokens, flops"),
        ("stop = { steps = 5, tokens = 5 }", "", "exactly one of the keys"),
        ("stop = {}", "", "stop must have one of the keys"),
        ("stop.steps = 0", "", "must be above 0"),
        ("stop.steps = 2.5", "", "stop.steps must be a whole number"),
        ("stop.flops = 1e30", "", "stop.flops must be at most"),
        ("stop.steps = 5\nsearch_share = 0.5", "", "search_share has no effect"),
        ("trial_count = 5\ntrial_share = 0.01", "", "trial_share has no effect"),
        ("trial_count = 0", "", "trial_count must be at least 1"),
        ("trial_count = 1", "", "trial_count must be at least 2"),
        ("trial_count = 1001", "", "trial_count must be at most 1,000"),
        ("stop.steps = 5\ncandidate_share = 0.1", "", "candidate_share has no effect"),
        ("grid = true\ntrial_count = 5", "", "trial_count has no effect"),
        ("grid = true", "optimizer.clip = { low = 0.5, high = 2.0 }", "must be a list or a range of integers"),
        ("grid = true", "seed = { low = 0, high = 1000000 }", "trials in the grid must be at most 1,000"),
    ],
)
def test_invalid_plan_is_refused(tmp_path, top_keys, search_table, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_trials(tmp_path, format_space(top_keys, {"uci": search_table, "square-pair": ""}))


class SearchFinishedError(Exception):
    pass


def run_until_winner(space_path, monkeypatch, **arguments):
    """Return the finalists, and the untimed scores of the completed trials by their searched values."""

    def raise_results(stages, winner, *_):
        raise SearchFinishedError(stages.study.trials, winner.finalists)

    with monkeypatch.context() as patch, pytest.raises(SearchFinishedError) as error:
        patch.setattr("tinychess.api.sweep._finish_winner", raise_results)
        sweep(space_path, **arguments)
    trials, finalists = error.value.args
    scores = {
        str(trial.params): {key: trial.user_attrs["scores"][key] for key in ("step", "tokens", "flops", "objective")}
        for trial in trials
        if trial.state.name == "COMPLETE"
    }
    return [(str(trials[each.number].params), each.position_count, each.objective) for each in finalists], scores


@pytest.mark.filterwarnings("ignore:Heartbeat of storage")
def test_slow_interrupted_sweep_with_a_stop_gives_the_same_trials_and_finalists(tmp_path, monkeypatch):
    use_in_process_worker(monkeypatch)
    searches = {"piece-square": "", "square-pair": "optimizer.adamw_lr = [0.01, 0.011]"}
    space_path = write_space(tmp_path, format_space("stop.tokens = 1500\ngrid = true", searches))
    expected_finalists, expected_scores = run_until_winner(space_path, monkeypatch, out=tmp_path / "idle")
    assert len(expected_scores) == 3
    assert all(1500 <= scores["tokens"] < 1500 + 4 * 200 for scores in expected_scores.values())
    assert expected_finalists[0][1] == 2 * 4  # the winner was scored again

    # Every measured duration is now 1,000 times as long, and the first trial to be claimed finishes last.
    get_monotonic_time = time.monotonic
    slow_time = SimpleNamespace(monotonic=lambda: 1000 * get_monotonic_time())
    for module in ("utils.compute_clock", "training.trainer", "training.schedule", "training.job"):
        monkeypatch.setattr(f"tinychess.{module}.time", slow_time)
    with monkeypatch.context() as patch, pytest.raises(TinychessError, match="3 of the planned trials unfinished"):
        patch.setattr(InProcessWorker, "trial_limit", 0)
        sweep(space_path, time=0.01, out=tmp_path / "loaded")
    results = run_until_winner(space_path, monkeypatch, time="9m", out=tmp_path / "loaded")
    assert results == (expected_finalists, expected_scores)
    with pytest.raises(ConfigError, match="was stopped with --time 540s"):
        sweep(space_path, time="8m", out=tmp_path / "loaded")


def test_report_has_the_settings_failures_and_long_run_of_a_planned_sweep(tmp_path, monkeypatch):
    use_in_process_worker(monkeypatch)
    shorten_long_runs(monkeypatch)
    text = format_space("stop.flops = 1e7\ngrid = true", {"square-pair": "optimizer.adamw_lr = [0.01, 1e30]"})
    result = sweep(write_space(tmp_path, text), out=tmp_path / "entry")
    completed_trial, failed_trial = result["trials"]
    assert completed_trial["scores"]["flops"] >= 1e7
    assert completed_trial["standard_error"] == result["finalists"][0]["standard_error"]
    page_text = ParsedPage((tmp_path / "entry.sweep" / "report.html").read_text()).text
    for expected in (
        failed_trial["failure"],
        "continues from the weights of",
        "optimizer.muon_lr from",
        "over the budget",
    ):
        assert expected in page_text

"""The tables and the page of a sweep."""

from dataclasses import replace

from html_support import ParsedPage

from tinychess.reports.sweep_page import LongRun, render_sweep_page
from tinychess.reports.trials import Finalist, TrialSummary, build_trial_score_table, build_trial_settings_table

COMPLETED_TRIAL = TrialSummary(
    number=0,
    state="complete",
    value=0.5,
    standard_error=0.02,
    label="<script>x</script>",
    parameter_count=None,
    searched_values={"candidate": "a.b", "a.b.<b>": 0.001, "a.b.model.layers": 3},
    scores={},
    curve=[(1, 0.9), (2, float("nan")), (3, 0.001)],
    failure=None,
)
FAILED_TRIAL = replace(
    COMPLETED_TRIAL,
    number=1,
    state="fail",
    value=None,
    standard_error=None,
    searched_values={"candidate": "c", "c.model.layers": 4, "c.model.tied": False},
    curve=[],
    failure="DivergedError: <em>",
)


def test_settings_table_has_one_column_for_each_key_of_any_candidate():
    table = build_trial_settings_table([FAILED_TRIAL, COMPLETED_TRIAL], winner_number=0)
    assert table.columns == ["trial", "state", "candidate", "model.layers", "model.tied", "<b>", "objective"]
    assert table.rows == [
        ["0", "winner", "a.b", "3", "", "0.001", "0.500 +/- 0.020"],
        ["1", "fail", "c", "4", "false", "", ""],
    ]


def test_trial_without_a_standard_error_shows_only_its_objective():
    table = build_trial_score_table([replace(COMPLETED_TRIAL, standard_error=None)], winner_number=0)
    assert table.rows[0][table.columns.index("objective")] == "0.500"


def test_score_table_gives_the_position_count_of_a_trial_that_was_scored_on_fewer():
    scores = [{"diverse": 0.5}, {"diverse": 1.0, "scored_positions": 3}]
    table = build_trial_score_table([replace(COMPLETED_TRIAL, scores=each) for each in scores], winner_number=0)
    assert [row[-2:] for row in (table.columns, *table.rows)] == [
        ["diverse", "positions"],
        ["50.00%", "all"],
        ["100.00%", "3"],
    ]


def test_page_shows_failures_finalists_and_the_long_run_as_text():
    winner = Finalist(
        number=0,
        outcome="winner",
        position_count=2000,
        objective=0.4,
        standard_error=0.01,
        difference=0,
        difference_standard_error=0,
        legal_rate=0.9,
        match_rate=None,
    )
    long_run = LongRun(
        trial_number=0,
        init_name="trial-0",
        scaled_settings={"<s>": (0.02, 0.01)},
        curves=[{"step": 1, "loss": 2.0}],
        metrics=[{"step": 1234, "seconds": 5, "tokens": 9, "validation_loss": 1.5, "diverse": 0.875}],
    )
    finalists = [winner, replace(winner, number=1, outcome="within noise")]
    trials = [COMPLETED_TRIAL, FAILED_TRIAL]
    page = ParsedPage(
        render_sweep_page("<i>", trials, {"<u>": 1.0}, {}, finalists=finalists, winner_number=0, long_run=long_run)
    )
    assert not {"script", "i", "u", "em", "s"} & set(page.tags)
    assert page.tags.count("polyline") == 3  # one trial, and the long run's two losses
    for expected in ("<script>x</script>", "DivergedError: <em>", "within noise", "<s> from 0.02 to 0.01", "87.50%"):
        assert expected in page.text


def test_page_renders_without_trials():
    assert "No trial" in render_sweep_page("empty", [], {}, {})

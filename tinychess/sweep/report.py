"""Collects what a sweep reports from its study and its runs, and writes the HTML page."""

from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState

from tinychess.artifacts.recipe import parse_stored_recipe
from tinychess.artifacts.run_tables import read_run_tables
from tinychess.evaluation.figures import parse_score
from tinychess.reports.sweep_page import LongRun, render_sweep_page
from tinychess.reports.trials import BestTrial, TokenizerSummary
from tinychess.sweep.candidate import TOKENIZER_KEY
from tinychess.sweep.records import REPORT_FILE, SweepOutcome, Winner
from tinychess.sweep.space import CANDIDATE_KEY, Space
from tinychess.sweep.study import estimate_importances, read_trial_attributes, summarize_trial
from tinychess.utils.config import flatten_table
from tinychess.utils.files import write_text


def _summarize_best_trial(trial: FrozenTrial) -> BestTrial:
    summary = summarize_trial(trial)
    recipe = parse_stored_recipe(read_trial_attributes(trial).recipe)
    return BestTrial(
        number=trial.number,
        layers=recipe.model.layers,
        width=recipe.model.width,
        heads=recipe.model.heads,
        feed_forward=recipe.model.feed_forward,
        parameter_count=recipe.parameter_count,
        value=trial.values[0],
        standard_error=summary.standard_error,
        scores=summary.scores,
        notation=recipe.tokenizer.notation,
        entry_obstacle=recipe.entry_obstacle,
    )


def summarize_tokenizers(space: Space, study: optuna.Study, winner_number: int) -> list[TokenizerSummary]:
    """Return a summary for each tokenizer and family: first the winner's, then by the best trial's objective."""
    trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
    trials.sort(key=lambda trial: (trial.number != winner_number, trial.state != TrialState.COMPLETE, trial.value or 0))
    groups: dict[tuple[str, str], list[FrozenTrial]] = {}
    for trial in trials:
        values = flatten_table(read_trial_attributes(trial).recipe)
        groups.setdefault((str(values[TOKENIZER_KEY]), str(values["model.family"])), []).append(trial)
    for candidate in space.candidates:
        for tokenizer_name in candidate.tokenizer_names:
            groups.setdefault((tokenizer_name, candidate.family_name), [])
    return [
        TokenizerSummary(
            tokenizer=tokenizer_name,
            family=family_name,
            trial_count=len(group),
            best_trial=_summarize_best_trial(group[0]) if group and group[0].state == TrialState.COMPLETE else None,
        )
        for (tokenizer_name, family_name), group in groups.items()
    ]


def _read_long_run(space: Space, trial: FrozenTrial, winner: Winner, directory: Path) -> LongRun:
    tables = read_run_tables(directory / winner.run_path)
    trial_values = flatten_table(parse_stored_recipe(read_trial_attributes(trial).recipe).to_table())
    winner_values = flatten_table(parse_stored_recipe(winner.recipe).to_table())
    scaled_keys = flatten_table(space.get_candidate(trial.params[CANDIDATE_KEY]).winner)
    has_own_init = winner_values["init"] != trial_values["init"]
    return LongRun(
        trial_number=trial.number,
        init_name=Path(str(winner_values["init"])).name if has_own_init else None,
        scaled_settings={key: (trial_values[key], winner_values[key]) for key in scaled_keys if key in trial_values},
        curves=tables.curves,
        metrics=tables.metrics,
    )


def write_report(space: Space, study: optuna.Study, winner: Winner, outcome: SweepOutcome, directory: Path) -> None:
    trial = study.get_trials(deepcopy=False)[winner.trial.number]
    page = render_sweep_page(
        study.study_name,
        outcome.trials,
        estimate_importances(study, trial.params[CANDIDATE_KEY]),
        parse_score(outcome.score),
        finalists=outcome.finalists,
        tokenizers=outcome.tokenizers,
        winner_number=trial.number,
        long_run=_read_long_run(space, trial, winner, directory) if winner.has_long_run else None,
        is_timed=not space.stop,
        is_entry_kept=outcome.is_entry_kept,
    )
    write_text(directory / REPORT_FILE, page)

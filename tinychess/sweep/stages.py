"""The stages of a sweep, and how they divide its time: the search, the selection, the winner's run, and packaging.

Importing this module imports torch and optuna.
"""

import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import optuna
import torch
from optuna.trial import FrozenTrial

from tinychess.artifacts.loading import load_run
from tinychess.artifacts.recipe import apply_recipe_changes, parse_stored_recipe
from tinychess.artifacts.records import Row
from tinychess.artifacts.runs import BEST_CHECKPOINT, read_run_record
from tinychess.artifacts.seen_games import read_seen_hashes, select_unseen_games
from tinychess.errors import TinychessError
from tinychess.evaluation.score import score_card_suites
from tinychess.evaluation.validation import create_scorer
from tinychess.games.corpus import Corpus
from tinychess.models.engines import create_engine
from tinychess.reports.trials import Finalist
from tinychess.sweep.extension import has_same_model, is_run_better, select_competitive_trials
from tinychess.sweep.finalists import RescoringJob, rank_finalists
from tinychess.sweep.job import WorkerJob
from tinychess.sweep.listener import Listener
from tinychess.sweep.plan import list_enqueued_trials
from tinychess.sweep.records import DATABASE_FILE, EXIT_SECONDS, TRIALS_DIRECTORY, WINNER_DIRECTORY, Winner
from tinychess.sweep.search import Search, plan_workers
from tinychess.sweep.space import CANDIDATE_KEY, Space
from tinychess.sweep.state import SweepState
from tinychess.sweep.study import iterate_eligible_trials, read_trial_attributes, summarize_trial
from tinychess.training.devices import select_device
from tinychess.training.job import TrainingJob
from tinychess.training.progress import ProgressReport
from tinychess.training.session import run_training
from tinychess.utils.files import compute_file_sha256, remove_temporary_files
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import to_json_object
from tinychess.utils.time_limits import UNLIMITED, TimeBudget, get_tolerance

_MIN_TRIAL_SECONDS = 2.0
_EXTENDED_SEARCH_SHARE = 0.4  # of the time; a candidate's first trial starts if it fits in this
_COMPARISON_SHARE = 0.02  # of the added time, for comparing an extension's long run with the previous one
_FULL_SIZE_SECONDS = 300  # a shorter sweep scores proportionally fewer positions
_SINGLE_TRIAL_SIZE_SECONDS = 60  # a trial with no other to be ranked against is scored as in a sweep of this length
_MIN_SCALED_POSITION_COUNT = 100
_CARD_TO_TRIAL_COST = 1.6  # at equal positions: the card has retries, and measures its speed first
# The card's scoring gets at most a share of the time. A short sweep gets a larger share, up to a number of seconds.
_MAX_SCORING_SHARE = 0.05
_SHORT_SCORING_SHARE = 0.15
_SHORT_SCORING_SECONDS = 30.0
_RESCORING_SHARE = 0.02  # of the time, after which no further round of rescoring starts
_MAX_RESCORING_SHARE = 0.25  # of the remaining time; the first round may take this long


def _scale_position_count(position_count: int, limit_seconds: float) -> int:
    scaled_count = round(position_count * min(1, limit_seconds / _FULL_SIZE_SECONDS))
    return max(min(position_count, _MIN_SCALED_POSITION_COUNT), scaled_count)


@dataclass(frozen=True, kw_only=True)
class PackagingPlan:
    """The arguments of `api.package.package` that the sweep determines."""

    run_directory: Path
    moved_corpus_path: str | None  # set if the corpus is not at the path that the run recorded
    position_count: int
    scoring_deadline: float
    check_deadline: float


@dataclass(frozen=True, kw_only=True)
class Stages:
    space: Space
    corpus: Corpus | None
    study: optuna.Study
    state: SweepState
    device: str
    listener: Listener

    @property
    def limit_seconds(self) -> float:
        return self.state.limit_seconds

    @property
    def remaining_seconds(self) -> float:
        return self.limit_seconds - self.state.elapsed_seconds

    @property
    def _added_seconds(self) -> float:
        """The time that the stages divide: all of it, or what the latest extension added."""
        extension = self.state.record.extension
        return self.limit_seconds - (extension.start_seconds if extension else 0)

    def _get_trial_position_count(self) -> int:
        limit_seconds = self.state.initial_limit_seconds or math.inf
        if self._count_fixed_trials() == 1:
            limit_seconds = min(limit_seconds, _SINGLE_TRIAL_SIZE_SECONDS)
        return _scale_position_count(self.space.trial_positions, limit_seconds)

    def _get_final_position_count(self) -> int:
        return _scale_position_count(self.space.final_positions, self.limit_seconds)

    def _scale_trial_share(self, share: float) -> float:
        """Return a trial's seconds. They do not change with a later --time, so that all trials stay comparable."""
        return max(_MIN_TRIAL_SECONDS, share * (self.state.initial_limit_seconds or self.limit_seconds))

    def _compute_trial_seconds(self, worker_count: int, seed: int) -> float:
        if not self.space.is_planned:
            return self._scale_trial_share(self.space.trial_share)
        round_count = math.ceil(len(list_enqueued_trials(self.space, seed)) / worker_count)
        return self._scale_trial_share(self.space.effective_search_share / round_count)

    def _count_fixed_trials(self) -> int | None:
        """Return the number of trials of an unplanned search that samples none, and None for any other search."""
        candidates = self.space.candidates
        trial_seconds = self._scale_trial_share(self.space.trial_share)
        if self.space.is_planned or any(candidate.can_sample_trials(trial_seconds) for candidate in candidates):
            return None
        return sum(max(1, len(candidate.first)) for candidate in candidates)

    def _report_progress(self, description: str) -> None:
        self.state.save_periodically()
        self.listener.progressed(min(1, self.state.elapsed_seconds / self.limit_seconds), description)

    def _list_devices(self) -> list[str]:
        device = select_device(self.device)
        if device.type == "cuda" and ":" not in self.device:
            return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        return [str(device)]

    def run_search(self, storage_url: str | None, seed: int, workers_per_gpu: int) -> None:
        fixed_trial_count = self._count_fixed_trials()
        slots = plan_workers(self._list_devices(), torch.get_num_threads(), workers_per_gpu, fixed_trial_count)
        final_deadline = time.time() + self.remaining_seconds
        start_time = final_deadline - self._added_seconds
        search_share = self.space.effective_search_share
        trials_directory = self.state.directory / TRIALS_DIRECTORY
        trials_directory.mkdir(exist_ok=True)
        remove_temporary_files(trials_directory)
        job = WorkerJob(
            worker_name=self.state.record.machine_id,
            parent_pid=os.getpid(),
            storage_url=storage_url,
            database_path=self.state.directory / DATABASE_FILE,
            study_name=self.study.study_name,
            space=self.space,
            corpus_path=self.corpus.path if self.corpus else None,
            trials_directory=trials_directory,
            device=slots[0].device,
            thread_count=slots[0].thread_count,
            memory_share=1 / sum(slot.device == slots[0].device for slot in slots),
            seed=seed,
            trial_seconds=self._compute_trial_seconds(len(slots), seed),
            trial_position_count=self._get_trial_position_count(),
            requires_enterable=self.space.has_enterable_recipe,
            is_single_trial=fixed_trial_count == 1,
            search_deadline=start_time + search_share * self._added_seconds,
            extended_deadline=start_time + max(search_share, _EXTENDED_SEARCH_SHARE) * self._added_seconds,
            final_deadline=final_deadline,
        )
        Search(self.study, job, slots).run_workers(
            on_trial_end=lambda trial: self.listener.trial_ended(to_json_object(trial)),
            on_poll=lambda: self._report_progress("searching"),
        )

    def _estimate_seconds_per_position(self, trial_scores: Row) -> float:
        return trial_scores["scoring_seconds"] / trial_scores.get("scored_positions", self._get_trial_position_count())

    def _estimate_scoring_seconds(self, trial_scores: Row) -> float:
        seconds = self._get_final_position_count() * self._estimate_seconds_per_position(trial_scores)
        short_sweep_seconds = min(_SHORT_SCORING_SHARE * self._added_seconds, _SHORT_SCORING_SECONDS)
        return min(_CARD_TO_TRIAL_COST * seconds, max(_MAX_SCORING_SHARE * self._added_seconds, short_sweep_seconds))

    def _plan_comparison(self, trial_scores: Row) -> tuple[int, float]:
        """Return the positions in each suite and the seconds for comparing a new long run with the previous one."""
        extension = self.state.record.extension
        if extension is None:
            return 0, 0.0
        all_scores = (trial_scores, extension.winner.trial.scores)
        seconds_per_position = sum(map(self._estimate_seconds_per_position, all_scores))
        affordable_count = int(_COMPARISON_SHARE * self._added_seconds / seconds_per_position)
        trial_count = min(
            int(scores.get("scored_positions", self._get_trial_position_count())) for scores in all_scores
        )
        position_count = max(trial_count, min(affordable_count, self._get_final_position_count()))
        return position_count, position_count * seconds_per_position

    def _find_trial_run(self, trial: FrozenTrial) -> Path | None:
        """Return the trial's directory, if this machine trained it."""
        directory = self.state.directory / TRIALS_DIRECTORY / f"trial-{trial.number}"
        is_local = read_trial_attributes(trial).worker_name.startswith(self.state.record.machine_id)
        return directory if is_local and directory.is_dir() else None

    def _start_rescoring(self, trial_number: int) -> None:
        self._report_progress(f"scoring trial {trial_number} again")
        if self.space.stop and self.remaining_seconds < 0:  # fewer rounds could select another winner
            raise TinychessError(
                "--time ended before the finalists were scored again. Repeat the command with a larger --time to "
                "continue."
            )

    def _rank_finalists(self, trials: list[FrozenTrial]) -> list[Finalist]:
        budget = TimeBudget(_RESCORING_SHARE * self._added_seconds, _MAX_RESCORING_SHARE * self.remaining_seconds)
        job = RescoringJob(
            corpus=self.corpus,
            objective_name=self.space.objective,
            device=select_device(self.device),
            position_count=self._get_trial_position_count(),
            round_count=self.space.rescoring_rounds,
            budget=UNLIMITED if self.space.stop else budget,
            find_run=self._find_trial_run,
            on_scoring=self._start_rescoring,
        )
        return rank_finalists(trials, job)

    def _list_eligible_trials(self) -> list[FrozenTrial]:
        """`run_search` raises if there is none."""
        trials = list(iterate_eligible_trials(self.study, self.space.has_enterable_recipe))
        if extension := self.state.record.extension:
            return select_competitive_trials(trials, extension.winner, self.state.directory, self.remaining_seconds)
        return trials

    def choose_winner(self) -> Winner:
        """Select a trial and plan its long run. That starts from the previous winner's weights if the model is the
        same, and otherwise from the trial's weights if this machine has them."""
        trials = self._list_eligible_trials()
        finalists = self._rank_finalists(trials)
        trial = next(trial for trial in trials if not finalists or trial.number == finalists[0].number)
        attributes = read_trial_attributes(trial)
        trial_recipe = parse_stored_recipe(attributes.recipe)
        trial_directory = self._find_trial_run(trial)

        packaging_seconds = EXIT_SECONDS + attributes.check_seconds
        _, comparison_seconds = self._plan_comparison(attributes.scores)
        reserved_seconds = packaging_seconds + comparison_seconds + self._estimate_scoring_seconds(attributes.scores)
        training_seconds = self.remaining_seconds - reserved_seconds
        trial_seconds = attributes.scores["seconds"]
        has_time_to_train = training_seconds >= trial_seconds + attributes.scores["scoring_seconds"]

        changes: JsonObject = {"stop.seconds": round(max(training_seconds, trial_seconds, 0.1), 1)}
        if trial_directory:
            changes["init"] = str(trial_directory.resolve())
        run_path = WINNER_DIRECTORY
        if extension := self.state.record.extension:
            if not has_time_to_train:
                return extension.winner
            run_path = f"{WINNER_DIRECTORY}-{extension.number + 1}"
            if has_same_model(trial, extension.winner):
                changes["init"] = str((self.state.directory / extension.winner.run_path).resolve())
                changes["seed"] = (trial_recipe.seed + extension.number) % 2**32  # the same seed repeats the games
        elif trial_directory and not has_time_to_train:
            run_path = trial_directory.relative_to(self.state.directory).as_posix()
        candidate = self.space.get_candidate(trial.params[CANDIDATE_KEY])
        return Winner(
            trial=summarize_trial(trial),
            recipe=apply_recipe_changes(candidate.build_winner_table(trial_recipe), changes),
            run_path=run_path,
            packaging_seconds=packaging_seconds,
            finalists=finalists,
            limit_seconds=self.limit_seconds,
        )

    def train_winner(self, winner: Winner, start_time: float) -> None:
        def report_step(report: ProgressReport) -> None:
            self._report_progress(f"training the winner: step {report.totals.step:,}, loss {report.loss:.4f}")

        if not winner.has_long_run:
            return
        self.listener.winner_chosen(to_json_object(winner.trial))
        recipe = parse_stored_recipe(winner.recipe)
        job = TrainingJob(
            recipe=recipe,
            corpus=self.corpus,
            directory=self.state.directory / winner.run_path,
            device=self.device,
            start_time=start_time,
            create_scorer=create_scorer,
            scored_position_count=_scale_position_count(recipe.schedule.scored_positions, self.limit_seconds),
            on_progress=report_step,
            on_validation=lambda report: self.listener.validated(report.to_row()),
        )
        run_training(job)

    def select_better_winner(self, winner: Winner) -> Winner:
        """Return `winner`, unless the sweep had a winner before its extension and that one's run is as good."""
        extension = self.state.record.extension
        if extension is None:
            return winner
        self._report_progress("comparing the new model with the previous one")
        position_count, _ = self._plan_comparison(winner.trial.scores)
        is_better = is_run_better(
            self.state.directory / winner.run_path,
            self.state.directory / extension.winner.run_path,
            corpus=self.corpus,
            objective_name=self.space.objective,
            device=select_device(self.device),
            position_count=position_count,
            number=extension.number,
        )
        return winner if is_better else extension.winner

    def prepare_packaging(self, winner: Winner) -> PackagingPlan:
        """Store the hash of the winner's checkpoint, and divide the remaining time."""
        self._report_progress("scoring and packaging")
        run_directory = self.state.directory / winner.run_path
        checkpoint_sha256 = compute_file_sha256(run_directory / BEST_CHECKPOINT)
        self.state.save_record(replace(self.state.record, checkpoint_sha256=checkpoint_sha256))
        corpus_path = str(self.corpus.path.resolve()) if self.corpus else None
        run_data = read_run_record(run_directory).data
        is_recorded_path = run_data is not None and run_data.corpus == corpus_path
        # If no time is left, scoring still gets a quarter of the tolerance, and with the check two thirds.
        tolerance_seconds = get_tolerance(self.limit_seconds)
        scoring_seconds = max(self.remaining_seconds - winner.packaging_seconds, tolerance_seconds / 4)
        return PackagingPlan(
            run_directory=run_directory,
            moved_corpus_path=None if is_recorded_path else corpus_path,
            position_count=self._get_final_position_count(),
            scoring_deadline=time.monotonic() + scoring_seconds,
            check_deadline=time.monotonic() + max(self.remaining_seconds, 0) + tolerance_seconds * 2 / 3,
        )

    def score_unpackaged_run(self, plan: PackagingPlan) -> JsonObject:
        """Return the scores that a model card would have, for a winner that cannot be entered."""
        run = load_run(plan.run_directory)
        torch.nn.Module.to(run.model, select_device(self.device))
        seen_hashes = read_seen_hashes(plan.run_directory, self.corpus)
        return score_card_suites(
            create_engine(run.model, run.tokenizer),
            position_count=plan.position_count,
            human_games=select_unseen_games(self.corpus, "test", seen_hashes) if self.corpus else None,
            deadline=plan.scoring_deadline,
        )

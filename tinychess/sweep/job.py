"""The job that a sweep sends to each worker process as JSON, and the rule that decides which trial runs next."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import optuna
from optuna.trial import TrialState

from tinychess.sweep.space import Space
from tinychess.sweep.study import (
    count_unfinished_trials,
    get_candidate_name,
    has_waiting_trial,
    iterate_eligible_trials,
)

TIMEOUT_EXIT_STATUS = 124
_GRACE_SHARE = 0.25  # of the time after `extended_deadline`; loading and scoring can take longer than a short trial


@dataclass(frozen=True, kw_only=True)
class WorkerJob:
    worker_name: str
    parent_pid: int
    storage_url: str | None = field(repr=False)  # --storage, which may hold a password
    database_path: Path  # the SQLite file to use without `storage_url`
    study_name: str
    space: Space
    corpus_path: Path | None
    trials_directory: Path
    device: str
    thread_count: int
    seed: int
    trial_seconds: float  # unused if the space has a `stop`
    trial_position_count: int
    requires_enterable: bool = True  # whether only a trial that the arena can use may win
    is_single_trial: bool = False  # whether the search has only one trial, which needs no validation for pruning
    memory_share: float = 1.0  # of a GPU's memory
    # These three are values of time.time().
    search_deadline: float  # an unplanned search ends here, if every candidate has completed a trial
    extended_deadline: float  # it otherwise starts no trial that would end after this
    final_deadline: float  # --time ends here

    def _list_states_by_candidate(self, study: optuna.Study) -> dict[str, list[TrialState]]:
        states: dict[str, list[TrialState]] = {candidate.name: [] for candidate in self.space.candidates}
        for trial in study.get_trials(deepcopy=False):
            states.get(str(get_candidate_name(trial)), []).append(trial.state)
        return states

    def has_eligible_trial(self, study: optuna.Study) -> bool:
        return next(iterate_eligible_trials(study, self.requires_enterable), None) is not None

    def get_deadline(self, study: optuna.Study) -> float:
        """Return the time.time() at which an unplanned search ends."""
        is_covered = all(TrialState.COMPLETE in states for states in self._list_states_by_candidate(study).values())
        if is_covered:
            return self.search_deadline
        return self.extended_deadline + _GRACE_SHARE * (self.final_deadline - self.extended_deadline)

    def select_candidate(self, study: optuna.Study) -> str | None:
        """Return the candidate with the fewest trials, among those that can use another. None if there is none."""
        states = self._list_states_by_candidate(study)
        names = [
            candidate.name
            for candidate in self.space.candidates
            if candidate.can_sample_trials(self.trial_seconds) or not states[candidate.name]
        ]
        if not names and not self.has_eligible_trial(study) and not count_unfinished_trials(study):
            names = list(states)  # every `first` trial failed, and other values may not
        return min(names, key=lambda name: len(states[name]), default=None)

    def _has_unstarted_candidate(self, study: optuna.Study) -> bool:
        return any(
            (not states or TrialState.WAITING in states) and not {TrialState.RUNNING, TrialState.COMPLETE} & set(states)
            for states in self._list_states_by_candidate(study).values()
        )

    def needs_trial(self, study: optuna.Study) -> bool:
        """A planned search runs its queue until --time ends. Any other runs the trials that fit its deadline.

        Either continues until an eligible trial has completed.
        """
        if self.space.is_planned:
            has_time = time.time() < self.final_deadline
            has_trial = has_waiting_trial(study)
        else:
            deadline = self.extended_deadline if self._has_unstarted_candidate(study) else self.search_deadline
            has_time = time.time() + self.trial_seconds < deadline
            has_trial = has_waiting_trial(study) or self.select_candidate(study) is not None
        return has_trial and (has_time or not self.has_eligible_trial(study))

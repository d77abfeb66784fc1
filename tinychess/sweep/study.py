"""The optuna study of a sweep: its queue, its pruning rule and the attributes of its trials."""

import base64
import json
import statistics
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from tinychess.errors import FormatError
from tinychess.reports.trials import TrialSummary
from tinychess.sweep.candidate import TOKENIZER_KEY
from tinychess.sweep.objective import Estimate, Measurement
from tinychess.sweep.records import STUDY_VERSION, TrialAttributes
from tinychess.sweep.space import CANDIDATE_KEY
from tinychess.sweep.storage import StudyStorage
from tinychess.utils.config import flatten_table
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import from_json_object, to_json_object

_MIN_IMPORTANCE_TRIAL_COUNT = 4
_UNRECORDED_FAILURE = "no cause was recorded: its worker stopped responding, or its objective was NaN"


class EmptyQueueError(Exception):
    """Other workers have claimed every enqueued trial."""


class QueuedStudy(optuna.Study):
    """A study that runs only enqueued trials. optuna's own samples a new trial when the queue is empty."""

    def _pop_waiting_trial_id(self) -> int:
        trial_id = super()._pop_waiting_trial_id()
        if trial_id is None:
            raise EmptyQueueError
        return trial_id


def open_study(storage: StudyStorage, name: str) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True, direction="minimize")
    if study.user_attrs.get("version", STUDY_VERSION) > STUDY_VERSION:
        raise FormatError(f"The study {name} was created by a later release of tinychess. Upgrade.")
    study.set_user_attr("version", STUDY_VERSION)
    return study


def create_sampler(seed: int, trial_number: int) -> optuna.samplers.TPESampler:
    """Seed a sampler for one trial. Its number is unique across workers, machines and resumed commands."""
    trial_seed = int(np.random.SeedSequence([seed, trial_number]).generate_state(1)[0])
    return optuna.samplers.TPESampler(seed=trial_seed, n_startup_trials=4, multivariate=True, group=True)


def read_trial_attributes(trial: FrozenTrial) -> TrialAttributes:
    return from_json_object(TrialAttributes, trial.user_attrs, f"Trial {trial.number} of the study")


def serialize_measurement(measurement: Measurement) -> str:
    """Return the value of `TrialAttributes.measurement`. As one string, it is not parsed with the other attributes."""
    return base64.b64encode(zlib.compress(json.dumps(to_json_object(measurement)).encode())).decode()


def read_measurement(trial: FrozenTrial) -> Measurement | None:
    text = read_trial_attributes(trial).measurement
    if text is None:
        return None
    content = json.loads(zlib.decompress(base64.b64decode(text)))
    return from_json_object(Measurement, content, f"The measurement of trial {trial.number}")


def get_candidate_name(trial: FrozenTrial) -> JsonValue:
    """A trial that is enqueued, or has only just started, has no `params` yet."""
    return trial.params.get(CANDIDATE_KEY, trial.system_attrs.get("fixed_params", {}).get(CANDIDATE_KEY))


def _get_pruning_group(trial: FrozenTrial) -> tuple[JsonValue, ...]:
    values = flatten_table(read_trial_attributes(trial).recipe)
    return get_candidate_name(trial), values.get("model.family"), values.get(TOKENIZER_KEY)


def is_prunable(study: optuna.Study, trial_number: int, objective: Estimate, validation_number: int) -> bool:
    """Return whether `objective` is clearly worse than the median at that validation, among the completed trials
    with the same candidate, family and tokenizer."""
    trials = study.get_trials(deepcopy=False)
    group = _get_pruning_group(trials[trial_number])
    values = [
        trial.intermediate_values[validation_number]
        for trial in trials
        if trial.state == TrialState.COMPLETE
        and validation_number in trial.intermediate_values
        and read_trial_attributes(trial).measurement
        and _get_pruning_group(trial) == group
    ]
    return bool(values) and objective.lower_bound > statistics.median(values)


def _list_set_attributes(attributes: TrialAttributes) -> list[tuple[str, JsonValue]]:
    defaults = to_json_object(TrialAttributes())
    return [(key, value) for key, value in to_json_object(attributes).items() if value != defaults[key]]


def update_trial_attributes(trial: optuna.Trial, attributes: TrialAttributes) -> None:
    """Store the fields of `attributes` that differ from their defaults, and leave the others as they are."""
    for key, value in _list_set_attributes(attributes):
        trial.set_user_attr(key, value)


def fail_running_trials(study: optuna.Study, worker_prefix: str, cause: str) -> list[FrozenTrial]:
    """Fail and return the trials of dead workers, whose names start with `worker_prefix`."""
    running_trials = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
    trials = [trial for trial in running_trials if read_trial_attributes(trial).worker_name.startswith(worker_prefix)]
    for trial in trials:
        for key, value in _list_set_attributes(TrialAttributes(failure=cause)):
            study._storage.set_trial_user_attr(trial._trial_id, key, value)
        study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
    return trials


def enqueue_trials(storage: StudyStorage, study: optuna.Study, trials: Sequence[JsonObject], machine_id: str) -> None:
    """Enqueue `trials` on one machine only, and again those that this machine left running."""
    for trial in fail_running_trials(study, machine_id, "interrupted"):
        if "fixed_params" in trial.system_attrs:
            study.enqueue_trial(trial.system_attrs["fixed_params"])
    if storage.claim_task(study.study_name, "tinychess:first_trials", machine_id):
        # `skip_if_exists` would read the whole study for each trial.
        existing_values = [trial.system_attrs.get("fixed_params") for trial in study.get_trials(deepcopy=False)]
        for searched_values in trials:
            if searched_values not in existing_values:
                existing_values.append(searched_values)
                study.enqueue_trial(searched_values)


def list_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    return [trial for trial in study.get_trials(deepcopy=False) if trial.state.is_finished()]


def has_waiting_trial(study: optuna.Study) -> bool:
    return bool(study.get_trials(deepcopy=False, states=[TrialState.WAITING]))


def count_unfinished_trials(study: optuna.Study) -> int:
    return len(study.get_trials(deepcopy=False, states=[TrialState.WAITING, TrialState.RUNNING]))


def iterate_eligible_trials(study: optuna.Study, requires_enterable: bool) -> Iterator[FrozenTrial]:
    """Yield the completed trials that may win, by objective."""
    completed_trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    sorted_trials = sorted(completed_trials, key=lambda trial: trial.values[0])
    return (trial for trial in sorted_trials if not requires_enterable or read_trial_attributes(trial).is_enterable)


def summarize_trial(trial: FrozenTrial) -> TrialSummary:
    attributes = read_trial_attributes(trial)
    return TrialSummary(
        number=trial.number,
        state=trial.state.name.lower(),
        value=trial.value,
        standard_error=attributes.scores.get("objective_standard_error") if trial.value is not None else None,
        label=attributes.label or str(trial.params.get(CANDIDATE_KEY, "")),
        parameter_count=attributes.parameter_count,
        searched_values=trial.system_attrs.get("fixed_params", {}) | trial.params,
        scores=attributes.scores,
        curve=attributes.curve,
        failure=attributes.failure or (_UNRECORDED_FAILURE if trial.state == TrialState.FAIL else None),
    )


def estimate_importances(study: optuna.Study, candidate_name: JsonValue) -> dict[str, float]:
    """Return the importance of each searched key among one candidate's trials, or nothing if they are too few."""
    completed_trials = study.get_trials(states=[TrialState.COMPLETE])
    trials = [trial for trial in completed_trials if trial.params[CANDIDATE_KEY] == candidate_name]
    if len(trials) < _MIN_IMPORTANCE_TRIAL_COUNT:
        return {}
    candidate_study = optuna.create_study()
    candidate_study.add_trials(trials)
    evaluator = optuna.importance.PedAnovaImportanceEvaluator()
    importances = optuna.importance.get_param_importances(candidate_study, evaluator=evaluator)
    return {key: float(importance) for key, importance in importances.items() if key != CANDIDATE_KEY}

"""Scores one loaded model on several suites, in this process or in an isolated worker."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.evaluation import audit
from tinychess.evaluation.external_engine import ExternalEngine
from tinychess.evaluation.results import Batching, EvaluationProgress, ModelMetadata, ModelResult
from tinychess.evaluation.sampling import Sample
from tinychess.evaluation.suites import Suite
from tinychess.inference.engine import InferenceEngine
from tinychess.models.engines import create_engine
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import to_json_object

EvaluationPlan = list[tuple[Suite, dict[str, Sample]]]  # each suite with the result of its `sample_positions`


def _run_plan(
    name: str,
    engine: InferenceEngine,
    plan: EvaluationPlan,
    *,
    on_suite_start: Callable[[str], None],
    batching: Batching | None = None,
) -> ModelResult:
    """Only an external model has `batching`."""
    for suite, _ in plan:
        suite.require_supported(engine)
    scores = {}
    for suite, samples in plan:
        on_suite_start(suite.name)
        scores[suite.name] = suite.score_model(engine, samples)
    metadata = ModelMetadata(
        code="its own" if batching else "tinychess",
        parameter_count=audit.count_parameters(engine.model),
        transformers_version=transformers.__version__,
        batching=batching,
    )
    flags = audit.list_size_flags(engine.model)
    if engine.notation == "san":
        flags.append("scored in SAN")
    return ModelResult(model=name, metadata=metadata, flags=flags, scores=scores)


def score_known_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    name: str,
    plan: EvaluationPlan,
    on_suite_start: Callable[[str], None],
) -> ModelResult:
    return _run_plan(name, create_engine(model, tokenizer), plan, on_suite_start=on_suite_start)


class _ProgressCounter:
    def __init__(self, plan: EvaluationPlan, on_progress: Callable[[JsonObject], None]) -> None:
        self._position_counts = {suite.name: suite.count_positions(samples) for suite, samples in plan}
        self._scored_counts: dict[str, int] = {}
        self._suite_name = ""
        self._start_time = time.monotonic()
        self._on_progress = on_progress

    def start_suite(self, name: str) -> None:
        self._scored_counts = {name: self._position_counts[name] for name in self._scored_counts} | {name: 0}
        self._suite_name = name
        self.add_positions(0)

    def add_positions(self, position_count: int) -> None:
        name = self._suite_name
        self._scored_counts[name] = min(self._scored_counts[name] + position_count, self._position_counts[name])
        progress = EvaluationProgress(
            suite=name,
            scored_count=sum(self._scored_counts.values()),
            position_count=sum(self._position_counts.values()),
            seconds=time.monotonic() - self._start_time,
        )
        self._on_progress(to_json_object(progress))


def score_external_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    name: str,
    plan: EvaluationPlan,
    *,
    on_progress: Callable[[JsonObject], None],
) -> JsonObject:
    """A task for `run_isolated`, which returns a ModelResult as JSON. It overwrites the model's weights."""
    engine, batching = audit.create_verified_engine(model, tokenizer)
    counter = _ProgressCounter(plan, on_progress)
    engine.on_batch = counter.add_positions

    def start_suite(suite_name: str) -> None:
        engine.clear_cache()  # the official games use only logits of single rows, which are rounded as the arena's are
        counter.start_suite(suite_name)

    result = _run_plan(name, engine, plan, batching=batching, on_suite_start=start_suite)
    with suppress(Exception):  # code that fails with random weights does not contain the rules
        if audit.is_legal_with_random_weights(ExternalEngine(model, tokenizer, engine.mode)):
            result = replace(result, flags=[*result.flags, "legal with fresh weights"])
    return to_json_object(result)

"""`--time` with slow models. Time is simulated: it advances only when a model is called."""

import time

import numba
import pytest
import torch
from support import TINY_SETTINGS

from tinychess.api.train import build_recipe, train
from tinychess.artifacts.records import History
from tinychess.errors import ConfigError
from tinychess.evaluation.score import score_card_suites
from tinychess.evaluation.timed_scoring import abort_after, iterate_growing_results
from tinychess.evaluation.validation import create_scorer
from tinychess.inference.prompts import PromptEncoder
from tinychess.inference.verification import is_cache_usable
from tinychess.models.building import build_model
from tinychess.models.engines import create_engine
from tinychess.training.stepper import Stepper
from tinychess.utils.compute_clock import get_compute_time
from tinychess.utils.time_limits import TimeBudget, get_tolerance, limit_reading_time


class FakeClock:
    def __init__(self):
        self.seconds = 0.0

    def advance_time(self, seconds):
        self.seconds += seconds


@pytest.fixture
def clock(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(time, "monotonic", lambda: fake.seconds)
    return fake


@pytest.fixture
def add_cost(monkeypatch, clock):
    """Make a method advance the clock by `get_seconds(*arguments)`."""

    def patch_method(owner, name, get_seconds):
        method = getattr(owner, name)

        def call_slowly(self, *arguments):
            clock.advance_time(get_seconds(*arguments))
            return method(self, *arguments)

        monkeypatch.setattr(owner, name, call_slowly)

    return patch_method


@pytest.fixture
def model_and_tokenizer():
    recipe = build_recipe("transformer", TINY_SETTINGS["transformer"], {})
    return build_model(recipe.model, recipe.tokenizer).eval(), recipe.tokenizer.get_tokenizer()


@pytest.mark.parametrize("has_scores", [True, False])
@pytest.mark.parametrize("validations", [1, 5])
def test_slow_model_trains_within_the_tolerance(clock, add_cost, tmp_path, has_scores, validations):
    add_cost(Stepper, "run_step", lambda *_: 5.0)
    add_cost(Stepper, "measure_losses", lambda *_: 1.0)
    add_cost(PromptEncoder, "encode_positions", lambda positions: 0.01 * len(positions) if has_scores else 8.0)
    settings = {"validations": validations, "validation_games": 4000, "scored_positions": 50_000}
    settings = TINY_SETTINGS["transformer"] | {f"schedule.{key}": value for key, value in settings.items()}
    record = train("transformer", time=120, settings=settings, out=tmp_path / "run")
    assert clock.seconds == pytest.approx(120, abs=get_tolerance(120))
    assert record["step"] >= 12
    assert record["validation"]["step"] == record["step"]
    assert record["validation"]["validation_games"] < 4000
    assert ("diverse" in record["validation"]) == has_scores


def test_fast_model_gets_the_same_scores_with_a_budget(clock, add_cost, model_and_tokenizer):
    add_cost(PromptEncoder, "encode_positions", lambda positions: 0.001 * len(positions))
    model, tokenizer = model_and_tokenizer
    score_model = create_scorer(tokenizer, None, 40)
    assert score_model(model, TimeBudget(10, 20)) == score_model(model, TimeBudget())
    assert score_model(model, TimeBudget(0.05, 20))["scored_positions"] < 40


@pytest.mark.parametrize(("seconds_per_position", "suite_count"), [(0.1, 4), (5.0, 3)])
def test_card_scoring_ends_by_its_deadline(clock, add_cost, model_and_tokenizer, seconds_per_position, suite_count):
    engine = create_engine(*model_and_tokenizer)
    assert is_cache_usable(engine)  # this check runs once an engine, and its prompts are not scored positions
    add_cost(PromptEncoder, "encode_positions", lambda positions: seconds_per_position * len(positions))
    suites = score_card_suites(engine, position_count=5000, human_games=None, deadline=60)["suites"]
    assert 30 < clock.seconds <= 60 + 2 * seconds_per_position
    assert len(suites) == suite_count


def test_growing_sizes_use_most_of_the_time_despite_a_fixed_cost(clock):
    def compute_result(size):
        clock.advance_time(0.1 + 0.001 * size)
        return size

    sizes = list(iterate_growing_results(compute_result, 1_000_000, 60))
    assert sizes[-1] > 30_000
    assert clock.seconds <= 60


def test_aborted_block_restores_gradient_mode(clock):
    with abort_after(1), torch.no_grad():
        clock.advance_time(2)
    assert torch.is_grad_enabled()
    results = []
    with abort_after(1), torch.no_grad():
        clock.advance_time(2)
        results.append(torch.ones(1) + 1)
    assert not results
    assert torch.is_grad_enabled()


def test_compute_clock_excludes_compilation(clock):
    start = get_compute_time()
    with numba.core.compiler_lock.global_compiler_lock:
        clock.advance_time(20)
    clock.advance_time(1)
    assert get_compute_time() - start == pytest.approx(1)


def test_checkpoints_are_compared_on_the_same_validation_batches():
    history = History(best_loss=2.0, best_running_losses=[3.0, 2.5, 2.0])
    assert history.is_improved_by([2.9])
    assert not history.is_improved_by([2.0, 2.6])


def test_reading_that_exceeds_the_time_is_refused(clock):
    counts = []
    on_reading = limit_reading_time(counts.append, 0, 60)
    on_reading(1)
    clock.advance_time(80)
    with pytest.raises(ConfigError, match="data prepare"):
        on_reading(2)
    assert counts == [1]

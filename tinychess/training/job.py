"""`TrainingJob`: the one description of a training run, for `train`, its branches and a sweep. No torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import Row
from tinychess.training.progress import ProgressReport, ValidationReport
from tinychess.utils.time_limits import TimeBudget

if TYPE_CHECKING:
    import numpy as np
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tinychess.games.corpus import Corpus

# Returns the scores to record at a validation.
Scorer = Callable[["PreTrainedModel", TimeBudget], Row]
# Takes the tokenizer, the corpus, the number of positions per suite, and the move hashes of the games to exclude.
ScorerFactory = Callable[["PreTrainedTokenizerBase", "Corpus | None", int, "np.ndarray"], Scorer]


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Pass it to `session.run_training`. Of several processes, only the main one scores and calls the callbacks."""

    recipe: Recipe
    corpus: "Corpus | None"
    directory: Path
    device: str = "auto"
    precision: str = "auto"
    compile: bool = False
    # The `time.monotonic()` from which this command's time counts against the recipe's stop.seconds.
    start_time: float = field(default_factory=lambda: time.monotonic())
    create_scorer: ScorerFactory | None = None
    scored_position_count: int | None = None  # overrides the recipe's schedule.scored_positions
    on_progress: Callable[[ProgressReport], None] = lambda report: None
    on_validation: Callable[[ValidationReport], None] = lambda report: None  # may raise to end the run
    pause_step: int | None = None  # validate, save and return after this step

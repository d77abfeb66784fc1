"""The callbacks through which a sweep reports its progress. Their names and arguments are public."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tinychess.artifacts.records import Row
from tinychess.utils.json_types import JsonObject

if TYPE_CHECKING:
    from tinychess.games.import_statistics import ImportProgressCallback


@dataclass(frozen=True, kw_only=True)
class Listener:
    """A trial is a `reports.trials.TrialSummary` as a dictionary, and a row is one of the winner's metrics.csv."""

    progressed: Callable[[float, str], None] = lambda fraction, description: None
    reading: "ImportProgressCallback | None" = None
    trial_ended: Callable[[JsonObject], None] = lambda trial: None
    winner_chosen: Callable[[JsonObject], None] = lambda trial: None
    validated: Callable[[Row], None] = lambda row: None

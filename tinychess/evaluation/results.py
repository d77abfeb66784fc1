"""The results of evaluating one model. An isolated worker returns them as JSON. This module does not import numpy."""

from dataclasses import dataclass, field
from typing import Literal

from tinychess.evaluation.figures import Legality, SuiteFigures, serialize_score
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import OMIT_IF_NONE, stored_as, to_json_object

GameCounts = dict[str, tuple[int, int]]  # "suite/game id" -> (position count, success count)


@dataclass(frozen=True, kw_only=True)
class Mistake:
    """One failed attempt. Its JSON is a line of `--mistakes`."""

    position_index: int = field(metadata=stored_as("position"))
    attempt: int  # from 1
    mistake_class: str = field(metadata=stored_as("class"))
    move: str | None  # in UCI; None if `text` names no move
    text: str  # as generated
    ply: int
    game: str  # the UCI moves that lead to the position
    fen: str | None = field(default=None, metadata=OMIT_IF_NONE)  # where `game` starts, if not at the start position
    rule: str | None = field(default=None, metadata=OMIT_IF_NONE)  # the rule that the position tests
    # Whether `move` is one that `rule` forbids. None unless `rule` forbids a move.
    is_forbidden: bool | None = field(default=None, metadata=OMIT_IF_NONE | stored_as("forbidden"))


@dataclass(frozen=True)
class PlyRange:
    mean_ply: float
    legality: Legality


@dataclass(frozen=True, kw_only=True)
class SuiteScore:
    """One model on one suite."""

    summary: SuiteFigures
    game_counts: GameCounts  # for paired comparisons with other models
    by_ply: list[PlyRange]
    mistakes: list[Mistake]

    @property
    def figures(self) -> JsonObject:
        """`summary` as `--json` prints it."""
        return self.summary.to_json()


@dataclass(frozen=True, kw_only=True)
class Batching:
    """Whether an external model was scored in batches: if so with its `speedup`, otherwise with the `reason`."""

    is_used: bool = field(metadata=stored_as("used"))
    speedup: float | None = field(default=None, metadata=OMIT_IF_NONE)
    reason: str | None = field(default=None, metadata=OMIT_IF_NONE)
    thread_count: int = field(default=1, metadata=stored_as("threads"))  # each with a copy of the model


@dataclass(frozen=True, kw_only=True)
class EvaluationProgress:
    """How far an external model's worker is. A suite of games may exceed its share of `position_count`."""

    suite: str
    scored_count: int  # of positions, in all suites so far
    position_count: int
    seconds: float  # since the first suite started

    @property
    def fraction(self) -> float:
        return self.scored_count / max(1, self.position_count)

    @property
    def remaining_seconds(self) -> float | None:
        return self.seconds * (1 / self.fraction - 1) if self.scored_count else None


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    revision: str | None = field(default=None, metadata=OMIT_IF_NONE)  # the commit of a Hub entry
    code: Literal["tinychess", "its own"]
    parameter_count: int = field(metadata=stored_as("params"))
    transformers_version: str = field(metadata=stored_as("transformers"))
    batching: Batching | None = field(default=None, metadata=OMIT_IF_NONE)


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    model: str
    metadata: ModelMetadata
    flags: list[str]
    scores: dict[str, SuiteScore]

    @property
    def summaries(self) -> dict[str, SuiteFigures]:
        return {name: score.summary for name, score in self.scores.items()}

    def as_json(self) -> JsonObject:
        return {
            "model": self.model,
            **to_json_object(self.metadata),
            "flags": self.flags,
            "error": None,
            **serialize_score(self.summaries),
        }


@dataclass(frozen=True, kw_only=True)
class ModelFailure:
    """A model that could not be scored."""

    model: str
    error: str

    def as_json(self) -> JsonObject:
        return {"model": self.model, "flags": [], "error": self.error, "suites": {}}

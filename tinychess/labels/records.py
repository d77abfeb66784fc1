"""The stored records of engine labels. It imports neither numpy nor numba."""

from dataclasses import dataclass, field

from tinychess.utils.records import OMIT_IF_NONE, RecordFormat


@dataclass(frozen=True, kw_only=True)
class LabelManifest:
    engine: str  # the name that the engine reports
    depth: int
    playout_plies: int


@dataclass(frozen=True, kw_only=True)
class EvaluationSummary:
    """The training games that are labelled by their `[%eval]` comments."""

    games: int
    positions: int  # with a label


@dataclass(frozen=True, kw_only=True)
class ContinuationSummary:
    """The labelled games that `player` continued from openings of the corpus."""

    player: str  # `random`, or the name of a model's directory
    games: int
    positions: int


@dataclass(frozen=True, kw_only=True)
class LabelSummary(LabelManifest):
    """What a run records of the labels that it trains on. Without an engine's own labels, `engine` is empty."""

    games: int  # of the corpus, labelled by `engine`
    positions: int
    evaluations: EvaluationSummary | None = field(default=None, metadata=OMIT_IF_NONE)
    continuations: tuple[ContinuationSummary, ...] | None = field(default=None, metadata=OMIT_IF_NONE)


MANIFEST_NAME = "labels.json"
MANIFEST_FORMAT = RecordFormat("labels", 1, LabelManifest)

"""The settings that every family shares. A family subclasses a section to add its own keys.

Field names are TOML keys. This module imports neither torch nor numba.
"""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from tinychess.games.settings import DataSettings
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils.config import require
from tinychess.utils.json_types import JsonObject

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def require_non_negative(section: str, settings: "DataclassInstance") -> None:
    for name, value in asdict(settings).items():
        require(type(value) not in (int, float) or value >= 0, f"{section}.{name} must be 0 or more, not {value}.")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The `[model]` table. A subclass gives `family` its default."""

    code: str | None = None  # the hash of a user's model.py, which a preset names as `file`
    own: JsonObject = field(default_factory=dict)  # further arguments of that file's config class
    family: str
    width: int = 64
    layers: int = 4
    heads: int = 4
    feed_forward: int = 256

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require(type(value) is not int or value > 0, f"model.{name} must be at least 1, not {value}.")


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """The `[batch]` table."""

    games: int = 16  # per step, over all devices
    micro_batches: int = 0  # their gradients are summed; 0 is one per process, or pairs for a small model on a CPU
    checkpoint_activations: bool = False  # saves memory, at the cost of a second forward pass through each block
    length_buckets: bool = False  # a micro-batch holds games of similar length
    positions: int = 16  # sampled per game, for the losses that are computed on a sample of positions
    emphasis: float = 1.0  # how strongly generated positions with checks, pins, castling and en passant are favoured

    def __post_init__(self) -> None:
        require_non_negative("batch", self)
        require(self.games and self.positions, "batch.games and batch.positions must be at least 1.")
        require(
            self.micro_batches <= self.games,
            f"batch.micro_batches ({self.micro_batches}) cannot exceed batch.games ({self.games}).",
        )


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The `[loss]` table: the weight of each loss."""

    imitation: float = 1.0  # cross-entropy to the move that a human played
    uniform: float = 1.0  # on generated games, cross-entropy to the uniform distribution over legal moves
    mass: float = 0.0  # the negative log of the total probability of the legal moves
    probe: float = 0.0  # a linear probe for the piece on each square

    def __post_init__(self) -> None:
        require_non_negative("loss", self)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The `[optimizer]` table."""

    muon_lr: float = 0.02  # for hidden matrices; at 0, AdamW updates them too
    adamw_lr: float = 0.01
    momentum: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0  # of matrices
    clip: float = 1.0  # the maximum gradient norm

    def __post_init__(self) -> None:
        require_non_negative("optimizer", self)
        require(self.momentum < 1 and self.beta2 < 1, "optimizer.momentum and optimizer.beta2 must be under 1.")
        require(self.adamw_lr and self.clip, "optimizer.adamw_lr and optimizer.clip must be above 0.")


@dataclass(frozen=True, kw_only=True)
class TrainingCodeSettings:
    """The `[training]` table."""

    code: str | None = None  # the hash of a user's training.py, which a preset names as `file`
    own: JsonObject = field(default_factory=dict)  # the fields of that file's `Settings`


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The part of a recipe that a family reads.

    A family's subclass redeclares `model`, and any of `batch`, `loss` and `optimizer`, with its own classes. Those
    annotations decide how the tables are parsed. The family's methods then receive a recipe with such sections.
    """

    model: ModelSettings
    tokenizer: Vocabulary
    init: str | None = None  # a run, an entry or a pretrained model whose weights to start from
    data: DataSettings = field(default_factory=DataSettings)
    batch: BatchSettings = field(default_factory=BatchSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    training: TrainingCodeSettings = field(default_factory=TrainingCodeSettings)

"""The board family's own keys in each section of a recipe. This module imports neither torch nor numba."""

from dataclasses import dataclass, field

from tinychess.models.settings import BatchSettings, LossSettings, ModelSettings, OptimizerSettings, TrainingSettings
from tinychess.utils.config import require

# The tokenizers that omit the piece or a square of a move, which the model then predicts.
LATENT_FIELD_TOKENIZERS = ("square-pair", "uci", "san")


@dataclass(frozen=True, kw_only=True)
class BoardSettings(ModelSettings):
    family: str = "board"
    width: int = 32
    layers: int = 3
    heads: int = 8
    feed_forward: int = 64
    move_width: int = 128
    slot_size: int = 16
    legality_heads: int = 8
    preference_heads: int = 4
    strictness: float = 5.0  # a move's logit is preference + strictness x log sigmoid(legality)
    head_size: int = 4
    score_heads: int = 1  # of the query x key product that gates each block's attention
    relative_tables: bool = False  # store one table entry for each offset between slots
    value_head: bool = False
    recent_moves: int = 1  # the number of latest moves whose gates are inputs of the trunk
    reflection: bool = False  # a learned gate reverses the rows of the slots, so that both sides share the trunk

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.strictness > 0, f"model.strictness must be above 0, not {self.strictness}.")
        require(self.head_size in (4, 8, 16), f"model.head_size must be 4, 8 or 16, not {self.head_size}.")


@dataclass(frozen=True, kw_only=True)
class BoardBatchSettings(BatchSettings):
    by_length: bool = False  # sample positions in proportion to a game's length; `positions` is then the mean


@dataclass(frozen=True, kw_only=True)
class BoardLossSettings(LossSettings):
    legality: float = 0.25  # binary cross-entropy, summed over the 4,096 pairs
    maps: float = 0.0  # a linear probe for attacked squares, pins and check evasions
    material: float = 0.0  # the negative log of the preference for the moves that do best in an exchange
    mates: float = 0.0  # the same for the moves that give mate, or else do not allow it
    engine: float = 1.0  # on labelled games, cross-entropy to the engine's moves
    engine_temperature: float = 40.0  # in centipawns, for the softmax over the scores of the engine's moves
    value: float = 0.0  # binary cross-entropy of the value head, to the engine's score or the game's result
    gates: float = 0.0  # for the memory's gates at each move's squares; `fields` includes it with latent fields
    fields: float = 2.0  # cross-entropy of the heads that predict latent fields, and that write SAN

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.engine_temperature, "loss.engine_temperature must be above 0, not 0.")


@dataclass(frozen=True, kw_only=True)
class BoardOptimizerSettings(OptimizerSettings):
    table_lr: float = 0.002  # for each entry of the pair tables
    shared_lr: float = 0.02  # for the step shared by the entries with the same offset between their squares
    context_lr: float = 0.015  # the same, for the context table
    table_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class BoardTrainingSettings(TrainingSettings):
    model: BoardSettings
    batch: BoardBatchSettings = field(default_factory=BoardBatchSettings)
    loss: BoardLossSettings = field(default_factory=BoardLossSettings)
    optimizer: BoardOptimizerSettings = field(default_factory=BoardOptimizerSettings)

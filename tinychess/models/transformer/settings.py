"""The transformer family's own keys, and its exact parameter count. This module imports neither torch nor numba."""

from dataclasses import dataclass, field
from typing import Literal

from tinychess.arena.protocol import ANSWER_TOKENS
from tinychess.models.base import FlopRates, ModelCost, count_history_tokens, count_linear_parameters
from tinychess.models.settings import LossSettings, ModelSettings, TrainingSettings
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils.config import require

_MIN_CONTEXT = ANSWER_TOKENS + 12
_SQUARE_EMBEDDING_COUNT = 2 * 64  # a source and a target embedding for each square
# The sizes of modeling.py, which imports torch.
_PART_COUNT = 177
_PART_RANK = 4
_MOVE_EMBEDDING_SIZE = 16
_EVICTION_SIZE = 64
_REGISTER_COUNT = 32
# The tokenizers that `model.eviction` can split into moves, each with the most tokens that precede a separator.
MOVE_LENGTHS = {"square-pair": 3, "piece-square": 5, "uci": 0, "piece-uci": 0, "san": 6}


@dataclass(frozen=True, kw_only=True)
class TransformerSettings(ModelSettings):
    """The `[model]` table."""

    family: Literal["transformer"] = "transformer"
    context: int = 1024  # in tokens
    positions: Literal["learned", "rope"] = "rope"
    activation: Literal["gelu", "swiglu", "relu2"] = "gelu"
    norm: Literal["layer", "rms"] = "layer"
    biases: Literal["all", "no-qkv", "none"] = "none"
    tied: bool = True
    dropout: float = 0.0
    init: Literal["gpt2", "unit"] = "gpt2"
    share_squares: bool = False  # whole-move tokens that name the same square share part of their input embedding
    rope_fraction: float = 1.0  # of each head's channels
    eviction: bool = False  # a move can hide earlier moves from all later attention

    def __post_init__(self) -> None:
        super().__post_init__()
        multiple = self.heads * (2 if self.positions == "rope" else 1)
        require(
            self.width % multiple == 0,
            f"model.width ({self.width}) must be a multiple of {multiple} for {self.heads} heads with "
            f"{self.positions} positions.",
        )
        require(
            0 < self.rope_fraction <= 1, f"model.rope_fraction must be above 0 and at most 1, not {self.rope_fraction}."
        )
        require(self.positions == "rope" or not self.eviction, 'model.eviction needs model.positions = "rope".')
        require(0 <= self.dropout < 1, f"model.dropout must be at least 0 and under 1, not {self.dropout}.")
        require(
            self.context >= _MIN_CONTEXT, f"model.context must be at least {_MIN_CONTEXT} tokens, not {self.context}."
        )

    def has_square_embeddings(self, vocabulary: Vocabulary) -> bool:
        return (self.share_squares or self.eviction) and vocabulary.has_whole_moves

    def is_factored(self, vocabulary: Vocabulary) -> bool:
        """Whether the input and output embeddings of whole moves are composed from those of their parts."""
        return self.eviction and vocabulary.has_whole_moves


@dataclass(frozen=True, kw_only=True)
class TransformerLossSettings(LossSettings):
    end_token: bool = False  # learn to end a human game, which the arena counts as an illegal answer
    eviction: float = 1.0  # binary cross-entropy of evicting the last move of each piece that moves or is captured
    human_emphasis: float = 0.0  # as `batch.emphasis`, for the weight of `mass` in the positions of human games


@dataclass(frozen=True, kw_only=True)
class TransformerTrainingSettings(TrainingSettings):
    model: TransformerSettings
    loss: TransformerLossSettings = field(default_factory=TransformerLossSettings)


def _count_evictor_parameters(settings: TransformerSettings, vocabulary: Vocabulary) -> int:
    if vocabulary.has_whole_moves:
        content_count = _PART_COUNT + vocabulary.tag_count
    else:
        content_count = MOVE_LENGTHS.get(vocabulary.name, 0) * vocabulary.size
    return (3 + _REGISTER_COUNT + content_count) * (settings.width + 2 * _EVICTION_SIZE)


def _count_token_parameters(settings: TransformerSettings, vocabulary: Vocabulary) -> int:
    """Count the input, output and position embeddings."""
    if settings.is_factored(vocabulary):
        head_count = (_PART_COUNT * _PART_RANK + 1) * settings.width + vocabulary.output_size * (2 * _PART_RANK + 1)
        return vocabulary.size * _MOVE_EMBEDDING_SIZE + head_count
    row_count = vocabulary.size + vocabulary.tag_count
    if not settings.tied:
        row_count += vocabulary.output_size
    if settings.has_square_embeddings(vocabulary):
        row_count += _SQUARE_EMBEDDING_COUNT
    if settings.positions == "learned":
        row_count += settings.context
    return row_count * settings.width


def _get_up_width(settings: TransformerSettings) -> int:
    return settings.feed_forward * (2 if settings.activation == "swiglu" else 1)


def _count_trunk_parameters(settings: TransformerSettings) -> int:
    """Count the blocks and the final norm."""
    width = settings.width
    has_bias = settings.biases != "none"
    norm_count = width * (2 if settings.norm == "layer" else 1)
    block_count = (
        2 * norm_count
        + count_linear_parameters(width, 3 * width, settings.biases == "all")
        + count_linear_parameters(width, width, has_bias)
        + count_linear_parameters(width, _get_up_width(settings), has_bias)
        + count_linear_parameters(settings.feed_forward, width, has_bias)
    )
    return settings.layers * block_count + norm_count


def _estimate_flop_rates(settings: TransformerSettings, vocabulary: Vocabulary) -> FlopRates:
    key_count = count_history_tokens(vocabulary, settings.context)
    # Each term is a number of dot products of length `width`.
    attention_count = 4 * settings.width + 2 * key_count
    feed_forward_count = _get_up_width(settings) + settings.feed_forward
    dot_product_count = settings.layers * (attention_count + feed_forward_count) + vocabulary.output_size
    return FlopRates(per_token=2 * settings.width * dot_product_count)


def estimate_cost(settings: TransformerSettings, vocabulary: Vocabulary) -> ModelCost:
    embedding_count = _count_token_parameters(settings, vocabulary)
    if settings.eviction:
        embedding_count += _count_evictor_parameters(settings, vocabulary)
    projection_count = _MOVE_EMBEDDING_SIZE * settings.width if settings.is_factored(vocabulary) else 0
    return ModelCost(
        parameter_count=embedding_count + projection_count + _count_trunk_parameters(settings),
        embedding_parameter_count=embedding_count,
        flop_rates=_estimate_flop_rates(settings, vocabulary),
    )

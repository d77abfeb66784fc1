"""The upper limit of every size in a recipe. The manual lists them."""

from collections.abc import Mapping

from tinychess.models.registry import Family
from tinychess.utils.config import require_at_most
from tinychess.utils.json_types import JsonValue

MAX_PARAMETERS = 3_000_000_000  # with no cap; weights, gradients and AdamW's state then take 48 GB
MAX_BRANCHES = 64
MAX_CARD_POSITIONS = 1_000_000
MAX_POSITIONS_PER_STEP = 1 << 20
# The keys that all families share. `ModelFamily.max_values` has the others.
MAX_VALUES = {
    "model.width": 8192,
    "model.layers": 256,
    "model.heads": 256,
    "model.feed_forward": 65_536,
    "tokenizer.pad_to": 1_000_000,
    "batch.games": 16_384,
    "batch.positions": 1024,
    "schedule.warmup_steps": 1_000_000_000,
    "schedule.validations": 10_000,
    "schedule.validation_games": 1_000_000,
    "schedule.scored_positions": 100_000,
    "stop.seconds": 365 * 86_400,
    "stop.steps": 1_000_000_000,
    "stop.epochs": 100_000,
    "stop.tokens": 10**15,
    "stop.flops": 10**24,
}


def get_max_values(family: Family) -> dict[str, int]:
    return {**MAX_VALUES, **family.max_values}


def require_within_limits(settings: Mapping[str, JsonValue], family: Family) -> None:
    """Refuse a recipe whose `settings`, by dotted key, hold a size above its limit."""
    sizes = {key: value for key, value in settings.items() if isinstance(value, int | float)}
    for key, maximum in get_max_values(family).items():
        require_at_most(key, sizes.get(key), maximum)
    position_count = sizes["batch.games"] * sizes["batch.positions"]
    require_at_most("batch.games x batch.positions", position_count, MAX_POSITIONS_PER_STEP)

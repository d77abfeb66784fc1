"""The settings with which a model selects its move. No heavy module is imported, so that bad flags fail at once."""

import math
from dataclasses import dataclass

from tinychess.utils.config import require

MAX_RATING = 4000
MAX_NODE_COUNT = 1_000_000  # of a search; the tree then takes about 3 GB
MAX_MULTI_PV = 256  # the number of moves that may be listed; no position has more than 218


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    temperature: float = 0.0  # 0 selects the likeliest legal move
    top_p: float = 1.0
    rating: int | None = None  # of both players
    nodes: int | None = None  # the size of a tree search; None plays from one forward pass

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"temperature must be 0 or more, not {self.temperature}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        is_valid_rating = self.rating is None or 1 <= self.rating <= MAX_RATING
        require(is_valid_rating, f"rating must be between 1 and {MAX_RATING}, not {self.rating}.")
        if self.nodes is not None:
            is_valid_count = 1 <= self.nodes <= MAX_NODE_COUNT
            require(is_valid_count, f"nodes must be between 1 and {MAX_NODE_COUNT:,}, not {self.nodes}.")
            require(
                not self.temperature and self.rating is None,
                f"nodes={self.nodes} searches for the best move, so it cannot be combined with temperature or rating.",
            )

    def require_top_p_applies(self) -> None:
        require(self.temperature or self.top_p == 1, f"top_p={self.top_p} has no effect unless temperature is above 0.")

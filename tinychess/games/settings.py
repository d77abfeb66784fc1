"""The `[data]` table of a preset, and the styles of the random players."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tinychess.games.filters import Filters
from tinychess.utils.config import build_unknown_name_error, require


class MoveWeights(NamedTuple):
    """A random player's style: the sampling weight of each kind of move, relative to an ordinary move."""

    capture: float = 1.0
    check: float = 1.0
    double_check: float = 1.0  # multiplies `check`
    pin: float = 1.0  # leaves an enemy piece pinned
    pawn: float = 1.0
    en_passant: float = 1.0  # allowing the capture, and making it
    castle: float = 1.0
    develop: float = 1.0  # a knight, bishop or queen leaves the back rank while castling is still possible
    lose_castling: float = 1.0


UNIFORM_STYLE = MoveWeights()
# Together these cover what is rare in uniform play: castling, en passant, pins, endgames, promotions.
STYLES = {
    "uniform": UNIFORM_STYLE,
    "checks": MoveWeights(check=8.0, double_check=50.0, pin=4.0, en_passant=8.0, castle=10.0),
    "castling": MoveWeights(check=2.0, pin=2.0, en_passant=8.0, castle=1.5, develop=6.0, lose_castling=0.15),
    "captures": MoveWeights(capture=6.0, check=3.0, pin=2.0, pawn=1.5, en_passant=4.0, castle=20.0, develop=3.0),
    "pawns": MoveWeights(check=3.0, double_check=50.0, pin=4.0, pawn=2.5, en_passant=12.0, castle=20.0),
}


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    # Shares of each step's games. The rest are generated, and with no real games all of them are.
    human: float = 0.5
    continuations: float = 0.25  # a human opening of up to `opening_plies`, then random moves
    labelled: float = 0.0  # board: games that `tinychess data label` has labelled with an engine
    opening_plies: int = 60
    styles: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STYLES, 1.0))  # weights
    min_plies: int = 60  # a generated game is truncated at a random ply from here to `max_plies`
    max_plies: int = 260
    rating_dropout: float = 0.3  # the probability that a game is encoded without its ratings and time control
    setups: float = 0.0  # board: the probability that a game starts from a set-up position, at a random ply
    color_flips: float = 0.0  # board: the probability that a labelled game has its colours swapped
    # What to read of a table or a Hub data set.
    subset: str | None = None
    split: str | None = None
    column: str | None = None
    filters: Filters = field(default_factory=Filters)

    def __post_init__(self) -> None:
        for name in ("human", "continuations", "labelled", "rating_dropout", "setups", "color_flips"):
            share = getattr(self, name)
            require(0 <= share <= 1, f"data.{name} must be from 0 to 1, not {share}.")
        real_share = self.human + self.labelled
        require(real_share <= 1, f"data.human and data.labelled must add up to at most 1, not {real_share:g}.")
        for name in ("opening_plies", "min_plies", "max_plies"):
            plies = getattr(self, name)
            require(5 <= plies <= 20_000, f"data.{name} must be from 5 to 20,000, not {plies:,}.")
        for name, weight in self.styles.items():
            if name not in STYLES:
                raise build_unknown_name_error("style", name, STYLES)
            require(type(weight) in (int, float) and weight >= 0, f"data.styles.{name} must be a weight of 0 or more.")
        require(sum(self.styles.values()) > 0, "data.styles needs a style with a weight above 0.")

"""The levels at which a model can play on the page."""

from typing import NamedTuple

from tinychess.inference.analyser import Capabilities
from tinychess.play.sampling import SamplingSettings
from tinychess.serve.messages import LevelDescription

RATINGS = (1000, 1300, 1600, 1900, 2200, 2500)
DEFAULT_LEVEL_NAME = "best"
_TEMPERATURES = {"Easy": 2.0, "Medium": 1.0, "Hard": 0.5}
_RATED_TOP_P = 0.95  # removes the tail of the distribution, where the model's errors outweigh people's
_SEARCH_NODE_COUNT = 200


class Level(NamedTuple):
    description: LevelDescription
    settings: SamplingSettings


def _create_level(name: str, label: str, description: str, settings: SamplingSettings) -> Level:
    return Level(LevelDescription(name=name, label=label, description=description), settings)


def _create_rated_level(rating: int) -> Level:
    settings = SamplingSettings(temperature=1.0, top_p=_RATED_TOP_P, rating=rating)
    description = f"It imitates people rated {rating}. This is not its measured rating."
    return _create_level(f"rating-{rating}", f"Like a player rated {rating}", description, settings)


def _create_sampled_level(label: str, temperature: float) -> Level:
    description = f"It samples its move at temperature {temperature:g}."
    return _create_level(label.lower(), label, description, SamplingSettings(temperature=temperature))


def build_levels(capabilities: Capabilities) -> dict[str, Level]:
    """The levels by name, weakest first."""
    if capabilities.ratings:
        levels = [_create_rated_level(rating) for rating in RATINGS]
    else:
        levels = [_create_sampled_level(label, temperature) for label, temperature in _TEMPERATURES.items()]
    description = "It plays its likeliest legal move, with no search."
    levels.append(_create_level(DEFAULT_LEVEL_NAME, "Best move", description, SamplingSettings()))
    if capabilities.value:
        description = f"It searches {_SEARCH_NODE_COUNT} positions with its value head, so a move takes longer."
        levels.append(_create_level("search", "Search", description, SamplingSettings(nodes=_SEARCH_NODE_COUNT)))
    return {level.description.name: level for level in levels}

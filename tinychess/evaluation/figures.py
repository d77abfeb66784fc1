"""The figures of one suite, and the flat JSON in which `--json` prints them and an entry stores them.

This module does not import numpy, so that a command can format stored figures without it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tinychess.utils.config import get_subtable
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import from_json_object

Interval = tuple[float, float]  # a 95% confidence interval

# The move-match figures for which the model's choice is restricted to legal moves.
_MASKED_FIGURE_NAMES = ("top1_move_match_pct", "best_legal_match", "mean_nll_legal")


@dataclass(frozen=True)
class Rate:
    """A success count and its fraction of all observations. Without observations, `rate` and `interval` are None."""

    count: int
    rate: float | None
    interval: Interval | None

    def to_json(self, name: str) -> JsonObject:
        interval = self.interval and list(self.interval)
        return {name: self.count, f"{name}_rate": self.rate, f"{name}_interval": interval}


@dataclass(frozen=True)
class Mean:
    value: float | None
    interval: Interval | None

    def to_json(self, name: str) -> JsonObject:
        return {name: self.value, f"{name}_interval": self.interval and list(self.interval)}


@dataclass(frozen=True, kw_only=True)
class Legality:
    position_count: int
    first_try: Rate
    with_retry: Rate

    def to_json(self) -> JsonObject:
        return {
            "positions": self.position_count,
            **self.first_try.to_json("first_try"),
            **self.with_retry.to_json("with_retry"),
        }


@dataclass(frozen=True, kw_only=True)
class MoveMatch:
    """How a model's moves compare with human moves, in one group of positions."""

    legality: Legality
    best_legal: Rate  # the likeliest legal move is the human move
    first_answer: Rate  # the first generated move is the human move
    negative_log_likelihood: Mean  # of the human move, renormalised over the legal moves
    legal_probability: Mean  # the total probability of the legal moves

    def to_json(self) -> JsonObject:
        return {
            **self.legality.to_json(),
            "top1_move_match_pct": None if self.best_legal.rate is None else 100 * self.best_legal.rate,
            **self.best_legal.to_json("best_legal_match"),
            **self.first_answer.to_json("first_answer_match"),
            **self.negative_log_likelihood.to_json("mean_nll_legal"),
            **self.legal_probability.to_json("valid_prob_mass"),
        }


@dataclass(frozen=True, kw_only=True)
class GameEndPredictions:
    """How often the likeliest token ends the game."""

    final_position_count: int
    at_end: Rate
    before_end: Rate

    def to_json(self) -> JsonObject:
        return {
            "game_end_accuracy": self.at_end.rate,
            **self.at_end.to_json("game_end"),
            "game_end_positions": self.final_position_count,
            **self.before_end.to_json("early_end"),
        }


@dataclass(frozen=True, kw_only=True)
class MoveMatchFigures:
    overall: MoveMatch
    game_ends: GameEndPredictions | None  # None if the model has no token that ends a game
    by_rating: dict[str, MoveMatch]
    by_phase: dict[str, MoveMatch]
    allie: MoveMatch | None  # blitz games with clocks, as in the Allie protocol

    def to_json(self) -> JsonObject:
        content = self.overall.to_json()
        content |= self.game_ends.to_json() if self.game_ends else {"game_end_accuracy": None}
        content["by_rating"] = {name: group.to_json() for name, group in self.by_rating.items()}
        content["by_phase"] = {name: group.to_json() for name, group in self.by_phase.items()}
        if self.allie:
            content["allie"] = self.allie.to_json()
        content["takes_best_legal_move"] = list(_MASKED_FIGURE_NAMES)
        return content


@dataclass(frozen=True, kw_only=True)
class GameResults:
    wins: Rate
    draws: Rate
    losses: Rate
    clean_games: Rate  # games that needed no fallback move
    termination_counts: dict[str, int]

    def to_json(self) -> JsonObject:
        return {
            **self.wins.to_json("wins"),
            **self.draws.to_json("draws"),
            **self.losses.to_json("losses"),
            **self.clean_games.to_json("clean_games"),
            "endings": dict(self.termination_counts),
        }


@dataclass(frozen=True, kw_only=True)
class RuleFigures:
    """Only a rule that allows a move has `probability` and `offered`, and only one that forbids has `forbidden`."""

    legality: Legality  # a failure is any illegal move, whether or not it breaks this rule
    forbidden: Rate | None = None  # first attempts that are a move that the rule forbids; None in release 0.1.0
    probability: Mean | None = None  # of the moves that the rule allows
    offered: Rate | None = None  # positions in which that probability reaches the suite's `least_probability`

    def to_json(self) -> JsonObject:
        content = self.legality.to_json()
        if self.forbidden:
            content |= self.forbidden.to_json("forbidden")
        if self.probability and self.offered:
            content |= self.probability.to_json("probability") | self.offered.to_json("offered")
        return content


@dataclass(frozen=True, kw_only=True)
class PuzzleGroup:
    """A rating or a bound is None where it is infinite, as when every puzzle is solved."""

    puzzle_count: int
    solved: Rate  # every move of the solution is the likeliest legal move
    rating: float | None
    rating_interval: tuple[float | None, float | None]

    def to_json(self) -> JsonObject:
        return {
            "puzzles": self.puzzle_count,
            **self.solved.to_json("solved"),
            "puzzle_rating": self.rating,
            "puzzle_rating_interval": list(self.rating_interval),
        }


@dataclass(frozen=True, kw_only=True)
class PuzzleFigures:
    overall: PuzzleGroup
    first_move: Rate
    from_fen_count: int  # puzzles that were asked without their game's moves
    by_rating: dict[str, PuzzleGroup]
    by_theme: dict[str, PuzzleGroup]

    def to_json(self) -> JsonObject:
        return {
            **self.overall.to_json(),
            **self.first_move.to_json("first_move"),
            "from_fen": self.from_fen_count,
            "by_rating": {name: group.to_json() for name, group in self.by_rating.items()},
            "by_theme": {name: group.to_json() for name, group in self.by_theme.items()},
        }


@dataclass(frozen=True, kw_only=True)
class SuiteFigures:
    """One model's figures on one suite. Each optional field belongs to one kind of suite."""

    version: int
    seed: int
    notation: str
    legality: Legality
    game_count: int
    illegal_counts: dict[str, int]  # failed first attempts, by mistake class
    distinct_position_count: int | None = None  # official
    move_match: MoveMatchFigures | None = None  # move-match
    by_color: dict[str, Legality] | None = None  # games
    game_results: GameResults | None = None  # games, with whole_games
    rules: dict[str, RuleFigures] | None = None  # rules
    puzzles: PuzzleFigures | None = None  # puzzles, which make no retries; no entry stores them
    excluded_game_count: int | None = None  # human games that the model has seen; only `eval` reports it

    @property
    def is_official(self) -> bool:
        return self.distinct_position_count is not None

    def to_json(self) -> JsonObject:
        """The key order is also the column order of `--csv`."""
        content = self.legality.to_json()
        content |= {"games": self.game_count, "illegal": dict(self.illegal_counts)}
        if self.is_official:
            content["distinct_positions"] = self.distinct_position_count
        if self.move_match:
            content |= self.move_match.to_json()
        if self.by_color:
            content["by_color"] = {color: legality.to_json() for color, legality in self.by_color.items()}
        if self.game_results:
            content |= self.game_results.to_json()
        if self.rules:
            content["rules"] = {rule: figures.to_json() for rule, figures in self.rules.items()}
        if self.puzzles:
            content = {key: value for key, value in content.items() if not key.startswith("with_retry")}
            content |= self.puzzles.to_json()
        content |= {"version": self.version, "seed": self.seed, "notation": self.notation}
        if self.excluded_game_count is not None:
            content["games_left_out"] = self.excluded_game_count
        return content


# Each `_unflatten` function inverts one `to_json`: its keys are the dataclass's fields, for `from_json_object`.


def _unflatten_rate(content: JsonObject, name: str) -> JsonObject:
    return {
        "count": content.get(name),
        "rate": content.get(f"{name}_rate"),
        "interval": content.get(f"{name}_interval"),
    }


def _unflatten_mean(content: JsonObject, name: str) -> JsonObject:
    return {"value": content.get(name), "interval": content.get(f"{name}_interval")}


def _unflatten_groups(content: JsonObject, key: str, unflatten: Callable[[JsonObject], JsonObject]) -> JsonObject:
    groups = get_subtable(content, key)
    return {name: unflatten(get_subtable(groups, name)) for name in groups}


def _unflatten_legality(content: JsonObject) -> JsonObject:
    return {
        "position_count": content.get("positions"),
        "first_try": _unflatten_rate(content, "first_try"),
        "with_retry": _unflatten_rate(content, "with_retry"),
    }


def _unflatten_move_match(content: JsonObject) -> JsonObject:
    return {
        "legality": _unflatten_legality(content),
        "best_legal": _unflatten_rate(content, "best_legal_match"),
        "first_answer": _unflatten_rate(content, "first_answer_match"),
        "negative_log_likelihood": _unflatten_mean(content, "mean_nll_legal"),
        "legal_probability": _unflatten_mean(content, "valid_prob_mass"),
    }


def _unflatten_game_ends(content: JsonObject) -> JsonObject:
    return {
        "final_position_count": content.get("game_end_positions"),
        "at_end": _unflatten_rate(content, "game_end"),
        "before_end": _unflatten_rate(content, "early_end"),
    }


def _unflatten_move_match_figures(content: JsonObject) -> JsonObject:
    return {
        "overall": _unflatten_move_match(content),
        "game_ends": _unflatten_game_ends(content) if "game_end" in content else None,
        "by_rating": _unflatten_groups(content, "by_rating", _unflatten_move_match),
        "by_phase": _unflatten_groups(content, "by_phase", _unflatten_move_match),
        "allie": _unflatten_move_match(get_subtable(content, "allie")) if "allie" in content else None,
    }


def _unflatten_game_results(content: JsonObject) -> JsonObject:
    rates: JsonObject = {name: _unflatten_rate(content, name) for name in ("wins", "draws", "losses", "clean_games")}
    return rates | {"termination_counts": content["endings"]}


def _unflatten_rule(content: JsonObject) -> JsonObject:
    fields: JsonObject = {"legality": _unflatten_legality(content)}
    if "forbidden" in content:
        fields["forbidden"] = _unflatten_rate(content, "forbidden")
    if "offered" in content:
        fields["probability"] = _unflatten_mean(content, "probability")
        fields["offered"] = _unflatten_rate(content, "offered")
    return fields


def _unflatten_suite(content: JsonObject) -> JsonObject:
    return {
        "version": content.get("version"),
        "seed": content.get("seed"),
        "notation": content.get("notation"),
        "legality": _unflatten_legality(content),
        "game_count": content.get("games"),
        "illegal_counts": content.get("illegal"),
        "distinct_position_count": content.get("distinct_positions"),
        "move_match": _unflatten_move_match_figures(content) if "best_legal_match" in content else None,
        "by_color": _unflatten_groups(content, "by_color", _unflatten_legality) or None,
        "game_results": _unflatten_game_results(content) if "endings" in content else None,
        "rules": _unflatten_groups(content, "rules", _unflatten_rule) or None,
        "excluded_game_count": content.get("games_left_out"),
    }


def serialize_score(suites: Mapping[str, SuiteFigures]) -> JsonObject:
    return {"suites": {name: figures.to_json() for name, figures in suites.items()}}


def parse_score(score: Mapping[str, JsonValue]) -> dict[str, SuiteFigures]:
    """Invert `serialize_score`."""
    suites = _unflatten_groups(dict(score), "suites", _unflatten_suite)
    return {name: from_json_object(SuiteFigures, fields, f"The score on {name}") for name, fields in suites.items()}

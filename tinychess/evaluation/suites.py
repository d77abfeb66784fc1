"""The six kinds of suite. Each is a dataclass whose fields are the keys of a suite's TOML file."""

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Literal, Self

import numpy as np

from tinychess.evaluation import limits, metrics
from tinychess.evaluation.figures import GameEndPredictions, Legality, MoveMatchFigures, Rate, RuleFigures, SuiteFigures
from tinychess.evaluation.forbidden_moves import FORBIDDING_RULES
from tinychess.evaluation.mistakes import MISTAKE_CLASSES, iterate_mistakes
from tinychess.evaluation.playing import play_official_games, play_openings
from tinychess.evaluation.puzzle_file import Puzzle, read_puzzles
from tinychess.evaluation.puzzles import ask_puzzles, compute_puzzle_figures
from tinychess.evaluation.results import SuiteScore
from tinychess.evaluation.sampling import (
    HumanGames,
    Sample,
    generate_chunks,
    sample_chunks,
    sample_human_games,
    sample_situations,
)
from tinychess.evaluation.statistics import count_by_game, estimate_mean, estimate_rate
from tinychess.games.games import Positions, Split
from tinychess.games.generated import SPLIT_PLIES
from tinychess.games.settings import UNIFORM_STYLE, MoveWeights
from tinychess.inference.analyser import Analyser, SetupError
from tinychess.inference.engine import InferenceEngine, use_arena_notation
from tinychess.inference.generation import (
    GenerationResults,
    LegalMoveScores,
    draw_retry_samples,
    generate_and_score_moves,
    generate_moves,
    predict_game_ends,
)
from tinychess.rules.moves import CHECK, MATE
from tinychess.rules.situations import SITUATIONS
from tinychess.utils.config import build_settings, build_unknown_name_error, read_toml, require, require_at_most

SUITE_NAMES = ("official", "diverse", "deep", "in-check", "human", "both-colors", "full-games", "rules", "move-match")
PUZZLE_SUITE_NAMES = ("puzzles", "puzzles-fen")
_MAX_GAMES_PER_POSITION = 400  # bounds the search for rare positions
_MIN_RULE_SEARCH_POSITIONS = 20  # a smaller sample of a rule may search as many games as one of this size


@dataclass(frozen=True, kw_only=True)
class Suite(ABC):
    name: str
    version: int
    description: str
    positions: int
    seed: int = 0
    ranked: bool = False  # whether it counts towards the ranking of several models

    def __post_init__(self) -> None:
        require(self.positions > 0, f"--positions must be at least 1, not {self.positions}.")
        require_at_most("--positions", self.positions, limits.MAX_POSITIONS)
        require(0 <= self.seed < 1 << 32, f"--seed must be between 0 and 4294967295, not {self.seed}.")

    def _require_range(self, key: str, minimum: float, maximum: float) -> None:
        value = getattr(self, key)
        message = f"{self.name}: {key} must be at least {minimum:,} and at most {maximum:,}, not {value:,}."
        require(minimum <= value <= maximum, message)

    @property
    def needs_human_games(self) -> bool:
        return False

    @property
    def sampling_seed(self) -> int:
        """`seed` combined with the suite's name, so that no two suites sample the same games."""
        return self.seed << 32 | zlib.crc32(self.name.encode())

    def resize(self, positions: int | None, seed: int | None = None) -> Self:
        """Return this suite with another size and seed. None keeps the current value."""
        return replace(
            self, positions=self.positions if positions is None else positions, seed=self.seed if seed is None else seed
        )

    def sample_positions(self, human_games: HumanGames | None = None, split: Split = "test") -> dict[str, Sample]:
        """Return the positions that do not depend on the model's play, so that several models can share them."""
        return {}

    def count_positions(self, samples: dict[str, Sample]) -> int:
        """Return about how many positions `score_model` asks."""
        return sum(map(len, samples.values())) if samples else self.positions

    def require_supported(self, engine: InferenceEngine) -> None:  # noqa: B027  (most suites suit every model)
        """Raise a TinychessError if the model cannot read the suite's positions."""

    @abstractmethod
    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        """`samples` is the result of `sample_positions`."""

    def score_split(self, engine: InferenceEngine, samples: dict[str, Sample], split: Split) -> SuiteScore:
        """As `score_model`, for samples of `split`. A suite that plays games takes its openings from that split."""
        return self.score_model(engine, samples)

    def _score_legality(
        self,
        sample: Sample,
        results: GenerationResults,
        notation: str,
        distinct_count: int | None = None,
        position_rules: Sequence[str] = (),
    ) -> SuiteScore:
        """Return the part of the score that every kind of suite has."""
        mistakes = list(iterate_mistakes(sample.positions, results, notation, position_rules))
        class_counts = Counter(mistake.mistake_class for mistake in mistakes if mistake.attempt == 1)
        summary = SuiteFigures(
            version=self.version,
            seed=self.seed,
            notation=notation,
            legality=metrics.compute_legality(results, sample.game_ids, distinct_count=distinct_count),
            game_count=len(np.unique(sample.game_ids)),
            illegal_counts={name: class_counts[name] for name in MISTAKE_CLASSES},
            distinct_position_count=distinct_count,
        )
        return SuiteScore(
            summary=summary,
            game_counts=count_by_game(results.is_legal_first_try, sample.game_ids, self.name),
            by_ply=metrics.compute_legality_by_ply(sample, results),
            mistakes=mistakes,
        )


@dataclass(frozen=True, kw_only=True)
class OfficialSuite(Suite):
    moves_per_game: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_range("moves_per_game", 1, limits.MAX_MOVES_PER_GAME)
        require(not self.ranked, f"{self.name}: ranked must be false, because each model plays different games.")

    def resize(self, positions: int | None, seed: int | None = None) -> Self:
        return self

    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        played = play_official_games(use_arena_notation(engine), self.positions, self.moves_per_game, self.seed)
        # A repeated game or position is not a new observation, so identical games share an id.
        distinct_count = len({key for game in played.games for key in game.position_keys})
        id_by_moves: dict[tuple[int, ...], int] = {}
        game_ids = np.array([id_by_moves.setdefault(tuple(game.moves), len(id_by_moves)) for game in played.games])
        sample = Sample(played.positions, game_ids[played.positions.game_indices])
        score = self._score_legality(sample, played.results, "arena", distinct_count)
        # Two models play different games, so there are no counts to pair.
        return replace(score, summary=replace(score.summary, game_count=len(played.games)), game_counts={})


@dataclass(frozen=True, kw_only=True)
class PositionSuite(Suite):
    source: Literal["random", "human"] = "random"
    min_plies: int
    max_plies: int
    in_check: bool = False
    share: float  # the probability with which each eligible position is selected

    def __post_init__(self) -> None:
        super().__post_init__()
        ply_limit = limits.MAX_HUMAN_PLIES if self.needs_human_games else limits.MAX_GENERATED_PLIES
        self._require_range("max_plies", 0, ply_limit)
        self._require_range("min_plies", 0, self.max_plies)
        self._require_range("share", limits.MIN_SHARE, 1)

    @property
    def needs_human_games(self) -> bool:
        return self.source == "human"

    def _filter_positions(self, positions: Positions) -> np.ndarray:
        """`positions` holds every position of its games, in order."""
        plies = positions.plies
        # A game's last position is excluded: a random game is truncated or over there, and a human one has no move.
        is_eligible = (plies >= self.min_plies) & (plies <= self.max_plies) & (positions.get_played_moves() >= 0)
        is_eligible &= positions.compute_player_mask()
        if self.in_check:
            # The extra element keeps index -1 valid if there are no moves.
            gives_check = np.append(positions.games.annotated_moves & (CHECK | MATE) == CHECK, False)
            is_eligible &= (plies > 0) & gives_check[positions.games.offsets[positions.game_indices] + plies - 1]
        return is_eligible

    def sample_positions(self, human_games: HumanGames | None = None, split: Split = "test") -> dict[str, Sample]:
        seed = self.sampling_seed
        if self.needs_human_games:
            assert human_games is not None
            sample = sample_human_games(human_games, self._filter_positions, self.share, self.positions, seed)
        else:
            max_game_count = self.positions * _MAX_GAMES_PER_POSITION
            chunks = generate_chunks(seed, split, self.max_plies + 1, [UNIFORM_STYLE], max_game_count)
            sample = sample_chunks(chunks, self._filter_positions, self.share, self.positions, seed)
        return {self.name: sample}

    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        sample = samples[self.name]
        results = generate_moves(engine, sample.positions, draw_retry_samples(self.sampling_seed, len(sample)))
        return self._score_legality(sample, results, engine.notation)


def _score_game_ends(
    engine: InferenceEngine, sample: Sample, move_scores: LegalMoveScores
) -> GameEndPredictions | None:
    if np.isnan(move_scores.game_end_log_probabilities).all():
        return None
    predictions = predict_game_ends(engine, sample.positions.games.list_final_positions())
    return GameEndPredictions(
        final_position_count=len(predictions),
        at_end=estimate_rate(predictions, np.arange(len(predictions))),
        before_end=estimate_rate(move_scores.predicts_game_end, sample.game_ids),
    )


@dataclass(frozen=True, kw_only=True)
class MoveMatchSuite(PositionSuite):
    min_clock_seconds: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.min_clock_seconds >= 0, f"{self.name}: min_clock_seconds must be 0 or more.")
        require(
            self.needs_human_games or not self.min_clock_seconds,
            f'{self.name}: generated games have no clocks. Set source = "human" or min_clock_seconds = 0.',
        )

    def _filter_positions(self, positions: Positions) -> np.ndarray:
        """Also exclude the rest of a game from the first position in which the player to move is short of time."""
        is_eligible = super()._filter_positions(positions)
        games = positions.games
        if games.clocks is not None and len(games.clocks):
            # The clock of the player to move was recorded with that player's previous move.
            clock_indices = (games.offsets[positions.game_indices] + positions.plies - 2).clip(0)
            is_clock_low = (positions.plies >= 2) & (games.clocks[clock_indices] < self.min_clock_seconds)
            low_clock_counts = np.cumsum(is_clock_low)
            game_start_indices = np.arange(len(positions)) - positions.plies
            is_eligible &= low_clock_counts == low_clock_counts[game_start_indices]
        return is_eligible

    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        sample = samples[self.name]
        retry_samples = draw_retry_samples(self.sampling_seed, len(sample))
        results, move_scores = generate_and_score_moves(engine, sample.positions, retry_samples)
        comparison = metrics.compare_moves(sample, results, move_scores)
        allie_mask = metrics.select_allie_positions(sample.positions)
        move_match = MoveMatchFigures(
            overall=comparison.compute_figures(),
            game_ends=_score_game_ends(engine, sample, move_scores),
            by_rating=comparison.compute_group_figures(metrics.group_by_rating(sample.positions)),
            by_phase=comparison.compute_group_figures(metrics.group_by_phase(sample.positions)),
            allie=comparison.compute_figures(allie_mask) if allie_mask.any() else None,
        )
        score = self._score_legality(sample, results, engine.notation)
        game_counts = count_by_game(comparison.is_best_legal_match, sample.game_ids, self.name)
        return replace(score, summary=replace(score.summary, move_match=move_match), game_counts=game_counts)


@dataclass(frozen=True, kw_only=True)
class GameSuite(Suite):
    opening_plies: int
    moves_per_game: int
    whole_games: bool = False  # score all of the last pair of games, even if that exceeds `positions`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_range("opening_plies", SPLIT_PLIES, limits.MAX_OPENING_PLIES)
        self._require_range("moves_per_game", 1, limits.MAX_MOVES_PER_GAME)

    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        return self.score_split(engine, samples, "test")

    def score_split(self, engine: InferenceEngine, samples: dict[str, Sample], split: Split) -> SuiteScore:
        seed = self.sampling_seed
        played = play_openings(engine, self.positions, self.moves_per_game, self.opening_plies, seed, split)
        opening_ids = played.positions.game_indices // 2
        position_count = self.positions
        if self.whole_games:
            position_count = int(np.count_nonzero(opening_ids <= opening_ids[self.positions - 1]))
        played = played.truncate(position_count)
        sample = Sample(played.positions, opening_ids[:position_count])
        by_color = {
            color: metrics.compute_legality(played.results, sample.game_ids, played.positions.plies % 2 == parity)
            for parity, color in enumerate(("white", "black"))
        }
        game_results = metrics.compute_game_results(played) if self.whole_games else None
        score = self._score_legality(sample, played.results, engine.notation)
        summary = replace(score.summary, game_count=len(played.games), by_color=by_color, game_results=game_results)
        return replace(score, summary=summary)


@dataclass(frozen=True, kw_only=True)
class RuleSuite(Suite):
    """`positions` is divided evenly among the rules, rounding up."""

    rules: tuple[str, ...]
    allowing: tuple[str, ...]  # the rules that allow a move, whose probability is also scored
    styles: tuple[dict[str, float], ...]  # of the random players; see games.settings.MoveWeights
    max_plies: int
    least_probability: float = 0.0  # for the rules in `allowing`

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rules and self.styles, f"{self.name}: rules and styles must not be empty.")
        self._validate_rules()
        self._require_range("max_plies", SPLIT_PLIES, limits.MAX_GENERATED_PLIES)
        self._validate_styles()

    def _validate_rules(self) -> None:
        for rule in (*self.rules, *self.allowing):
            if rule not in SITUATIONS:
                raise build_unknown_name_error("rule", rule, SITUATIONS)
        require(len(set(self.rules)) == len(self.rules), f"{self.name}: rules names a rule twice.")
        for rule in self.allowing:
            require(rule in self.rules, f"{self.name}: allowing names {rule}, which is not in rules.")
        if self.allowing:
            require(0 < self.least_probability <= 1, f"{self.name}: least_probability must be above 0 and at most 1.")
        else:
            require(not self.least_probability, f"{self.name}: least_probability has no effect if allowing is empty.")

    def _validate_styles(self) -> None:
        require_at_most(f"{self.name}: the number of styles", len(self.styles), limits.MAX_STYLES)
        for style in self.styles:
            for move_kind, weight in style.items():
                if move_kind not in MoveWeights._fields:
                    raise build_unknown_name_error("kind of move", move_kind, MoveWeights._fields)
                setting_name = f"{self.name}: the weight of {move_kind}"
                require(type(weight) in (int, float) and weight > 0, f"{setting_name} must be above 0, not {weight!r}.")
                require_at_most(setting_name, weight, limits.MAX_STYLE_WEIGHT)

    def sample_positions(self, human_games: HumanGames | None = None, split: Split = "test") -> dict[str, Sample]:
        positions_per_rule = math.ceil(self.positions / len(self.rules))
        max_game_count = max(positions_per_rule, _MIN_RULE_SEARCH_POSITIONS) * _MAX_GAMES_PER_POSITION
        styles = [MoveWeights(**{kind: float(weight) for kind, weight in style.items()}) for style in self.styles]
        chunks = generate_chunks(self.sampling_seed, split, self.max_plies, styles, max_game_count)
        return sample_situations(chunks, self.rules, positions_per_rule, self.sampling_seed)

    def _score_rule(self, engine: InferenceEngine, rule: str, sample: Sample) -> tuple[GenerationResults, RuleFigures]:
        retry_samples = draw_retry_samples(self.sampling_seed, len(sample), self.rules.index(rule))
        if rule not in self.allowing:
            results = generate_moves(engine, sample.positions, retry_samples)
            return results, RuleFigures(legality=metrics.compute_legality(results, sample.game_ids))
        results, move_scores = generate_and_score_moves(engine, sample.positions, retry_samples)
        probabilities = move_scores.sum_probabilities(metrics.select_rule_moves(rule, move_scores, sample.positions))
        return results, RuleFigures(
            legality=metrics.compute_legality(results, sample.game_ids),
            probability=estimate_mean(probabilities, sample.game_ids, 1.0),
            offered=estimate_rate(probabilities >= self.least_probability, sample.game_ids),
        )

    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        results_by_rule = {}
        figures_by_rule = {}
        for rule, sample in samples.items():
            results_by_rule[rule], figures_by_rule[rule] = self._score_rule(engine, rule, sample)
        pooled_sample = Sample.concatenate(list(samples.values()))
        pooled_results = GenerationResults.concatenate(list(results_by_rule.values()), np.arange(len(pooled_sample)))
        position_rules = [rule for rule, sample in samples.items() for _ in range(len(sample))]
        score = self._score_legality(pooled_sample, pooled_results, engine.notation, position_rules=position_rules)
        is_forbidden = np.zeros(len(pooled_sample), bool)
        for mistake in score.mistakes:
            if mistake.attempt == 1:
                is_forbidden[mistake.position_index] = bool(mistake.is_forbidden)
        for rule in samples.keys() & FORBIDDING_RULES.keys():
            forbidden = estimate_rate(is_forbidden[np.array(position_rules, str) == rule], samples[rule].game_ids)
            figures_by_rule[rule] = replace(figures_by_rule[rule], forbidden=forbidden)
        return replace(score, summary=replace(score.summary, rules=figures_by_rule))


@dataclass(frozen=True, kw_only=True)
class PuzzleSuite(Suite):
    """`positions` counts puzzles. Score the suite that `load_puzzles` returns."""

    history: bool  # whether a puzzle is asked after its game's moves, where the file has them

    def load_puzzles(self, sources: Sequence[str], allow_truncated: bool = False) -> "LoadedPuzzleSuite":
        puzzles = read_puzzles(
            sources, self.positions, self.seed, uses_history=self.history, allow_truncated=allow_truncated
        )
        return LoadedPuzzleSuite(**asdict(self), puzzles=puzzles)

    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        raise TypeError(f"The suite {self.name} has no puzzles. Call load_puzzles first.")


@dataclass(frozen=True, kw_only=True)
class LoadedPuzzleSuite(PuzzleSuite):
    puzzles: Sequence[Puzzle]

    def count_positions(self, samples: dict[str, Sample]) -> int:
        return sum(len(puzzle.moves) // 2 for puzzle in self.puzzles)

    def require_supported(self, engine: InferenceEngine) -> None:
        if not engine.prompt_encoder.reads_setups and not all(puzzle.history for puzzle in self.puzzles):
            raise SetupError(
                f"The {self.name} suite would ask from a FEN, and the model cannot read a set-up position. "
                "Use the puzzles suite on a file with a History column, or train with tokenizer.setups."
            )

    def score_model(self, engine: InferenceEngine, samples: dict[str, Sample]) -> SuiteScore:
        answers = ask_puzzles(Analyser(engine), self.puzzles)
        class_counts = Counter(mistake.mistake_class for mistake in answers.mistakes)
        legality = Legality(
            position_count=len(answers.is_legal),
            first_try=estimate_rate(answers.is_legal, answers.puzzle_indices),
            with_retry=Rate(0, None, None),
        )
        summary = SuiteFigures(
            version=self.version,
            seed=self.seed,
            notation=engine.notation,
            legality=legality,
            game_count=len(self.puzzles),
            illegal_counts={name: class_counts[name] for name in MISTAKE_CLASSES},
            puzzles=compute_puzzle_figures(self.puzzles, answers),
        )
        game_counts = count_by_game(answers.is_solved, np.arange(len(self.puzzles)), self.name)
        return SuiteScore(summary=summary, game_counts=game_counts, by_ply=[], mistakes=answers.mistakes)


_SUITE_TYPES: dict[str, type[Suite]] = {
    "official": OfficialSuite,
    "positions": PositionSuite,
    "move-match": MoveMatchSuite,
    "games": GameSuite,
    "rules": RuleSuite,
    "puzzles": PuzzleSuite,
}


def load_suite(name: str) -> Suite:
    """`name` is that of a shipped suite, or the path of a TOML file."""
    shipped_names = (*SUITE_NAMES, *PUZZLE_SUITE_NAMES)
    if name not in shipped_names and not name.endswith(".toml"):
        raise build_unknown_name_error("suite", name, shipped_names)
    table = read_toml(files("tinychess.suites") / f"{name}.toml" if name in shipped_names else Path(name))
    kind = table.pop("kind", None)
    if not isinstance(kind, str) or kind not in _SUITE_TYPES:
        raise build_unknown_name_error("kind of suite", kind, _SUITE_TYPES)
    return build_settings(_SUITE_TYPES[kind], {"name": Path(name).stem, **table})


def sample_suite(
    name: str, position_count: int, human_games: HumanGames | None = None, split: Split = "test"
) -> Sample:
    """Return the sample of a shipped PositionSuite, at a chosen size."""
    return load_suite(name).resize(position_count).sample_positions(human_games, split)[name]

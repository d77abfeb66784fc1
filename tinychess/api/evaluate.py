"""`eval` and `check`: from model names to results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tinychess.artifacts import entries, runs
from tinychess.artifacts.loading import is_loadable_run, load_known_model, resolve_model_directory
from tinychess.artifacts.seen_games import read_seen_hashes
from tinychess.errors import EntryError, TinychessError
from tinychess.evaluation.isolation import Limits, run_isolated
from tinychess.evaluation.plan import EvaluationPlan, score_external_model, score_known_model
from tinychess.evaluation.puzzle_file import is_puzzle_file
from tinychess.evaluation.ranking import Ranking
from tinychess.evaluation.results import EvaluationProgress, ModelFailure, ModelResult
from tinychess.evaluation.sampling import HumanGames, Sample
from tinychess.evaluation.suites import SUITE_NAMES, OfficialSuite, PuzzleSuite, Suite, load_suite
from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters
from tinychess.games.import_statistics import ImportProgressCallback
from tinychess.games.reading.inputs import list_source_names
from tinychess.games.sources import open_games
from tinychess.submission.check import check_entry
from tinychess.submission.check_preset import check_preset
from tinychess.submission.findings import Finding, make_error
from tinychess.training.devices import select_device
from tinychess.utils.config import parse_count, require
from tinychess.utils.files import is_hub_name
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import from_json_object

StepCallback = Callable[[str, str], None]  # called with a model's name and the step that starts
ProgressCallback = Callable[[str, EvaluationProgress], None]  # called with an external model's name


def select_suites(
    names: Sequence[str], has_data: bool, position_count: int | None, seed: int | None, *, has_puzzles: bool = False
) -> list[Suite]:
    """Each of `names` may be a comma-separated list."""
    default_names = (*SUITE_NAMES, "puzzles") if has_puzzles else SUITE_NAMES
    available_suites = [suite for suite in map(load_suite, default_names) if has_data or not suite.needs_human_games]
    suites: dict[str, Suite] = {}
    for name in [part.strip() for name_list in names for part in name_list.split(",")] or ["all"]:
        for suite in available_suites if name == "all" else [load_suite(name)]:
            require(has_data or not suite.needs_human_games, f"The {name} suite needs real games. Pass --data.")
            require(
                has_puzzles or not isinstance(suite, PuzzleSuite),
                f"The {name} suite needs `eval --data FILE`, where FILE is an existing CSV with the columns FEN, "
                "Moves and Rating, as Lichess publishes it.",
            )
            require(suites.setdefault(suite.name, suite) == suite, f"Two suites are named {suite.name}. Rename one.")
    is_resizable = not all(isinstance(suite, OfficialSuite) for suite in suites.values())
    for flag, value in (("--positions", position_count), ("--seed", seed)):
        require(is_resizable or value is None, f"{flag} does not apply to the official suite. Remove it.")
    return [suite.resize(position_count, seed) for suite in suites.values()]


class _PlanBuilder:
    """Builds each model's EvaluationPlan. Models share a suite's sample, unless one has seen some of its games."""

    def __init__(self, suites: list[Suite], corpus: Corpus | None) -> None:
        self._suites = suites
        self._corpus = corpus
        self._sample_cache: dict[str, dict[str, Sample]] = {}

    def find_seen_games(self, model_directory: Path) -> np.ndarray:
        """Return the indices of the corpus's games that the model or an ancestor trained or was validated on."""
        seen_hashes = read_seen_hashes(model_directory, self._corpus) if self._corpus else None
        if self._corpus is None or seen_hashes is None:
            return np.empty(0, np.int64)
        return np.flatnonzero(np.isin(self._corpus.read_move_hashes(), seen_hashes))

    def build_plan(self, excluded_indices: np.ndarray) -> EvaluationPlan:
        human_games = HumanGames(self._corpus.get_all_games(), excluded_indices) if self._corpus else None
        plan: EvaluationPlan = []
        for suite in self._suites:
            if suite.needs_human_games and len(excluded_indices):
                plan.append((suite, suite.sample_positions(human_games)))
                continue
            if suite.name not in self._sample_cache:
                self._sample_cache[suite.name] = suite.sample_positions(human_games)
            plan.append((suite, self._sample_cache[suite.name]))
        return plan


@dataclass(frozen=True, kw_only=True)
class _Evaluator:
    plan_builder: _PlanBuilder
    trust: bool
    limits: Limits
    device: str
    on_step: StepCallback
    on_progress: ProgressCallback

    def _score_in_worker(self, name: str, directory: Path, plan: EvaluationPlan) -> ModelResult:
        def report_progress(content: JsonObject) -> None:
            self.on_progress(name, from_json_object(EvaluationProgress, content, "The worker's progress"))

        self.on_step(name, "loading in a worker process")
        response = run_isolated(
            score_external_model,
            directory,
            name,
            plan,
            trust=self.trust,
            limits=self.limits,
            device=str(select_device(self.device)),
            on_progress=report_progress,
        )
        return from_json_object(ModelResult, response, "The worker's result")

    def _score_model(self, name: str) -> ModelResult:
        self.on_step(name, "loading")
        directory = resolve_model_directory(name)
        known_model = load_known_model(name, directory, self.trust)
        source_flags = ["imports a chess library"] if entries.list_files_importing_chess(directory) else []
        excluded_indices = self.plan_builder.find_seen_games(directory)
        plan = self.plan_builder.build_plan(excluded_indices)
        if known_model:
            model, tokenizer = known_model
            device = select_device(self.device, sum(parameter.numel() for parameter in model.parameters()))
            result = score_known_model(model.to(device), tokenizer, name, plan, partial(self.on_step, name))
        else:
            result = self._score_in_worker(name, directory, plan)
        scores = dict(result.scores)
        for suite, _ in plan:
            if suite.needs_human_games:
                summary = replace(scores[suite.name].summary, excluded_game_count=len(excluded_indices))
                scores[suite.name] = replace(scores[suite.name], summary=summary)
        metadata = replace(result.metadata, revision=directory.name if is_hub_name(name) else None)
        return replace(result, metadata=metadata, flags=result.flags + source_flags, scores=scores)

    def evaluate_model(self, name: str) -> ModelResult | ModelFailure:
        try:
            return self._score_model(name)
        except TinychessError as error:
            return ModelFailure(model=name, error=str(error))
        except Exception as error:  # an edited config can break built-in code too, which must not stop other models
            return ModelFailure(model=name, error=entries.describe_error(error))


def evaluate(
    models: Sequence[str | Path] = (),
    *,
    organisation: str | None = None,
    suites: Sequence[str] = (),
    positions: int | None = None,
    seed: int | None = None,
    data: Sequence[str] = (),
    player: str | None = None,
    allow_truncated: bool = False,
    trust_remote_code: bool = False,
    limits: Limits | None = None,
    device: str = "auto",
    on_step: StepCallback = lambda model, step: None,
    on_progress: ProgressCallback = lambda model, progress: None,
    on_reading: ImportProgressCallback | None = None,
) -> Ranking:
    """Score runs, entry directories and Hub entries. A model that cannot be scored is listed in `Ranking.failed`."""
    names = list(dict.fromkeys(map(str, models)))
    require(names or organisation, "Name a model to score: a run, an entry's directory, a Hub name, or --org.")
    for name in names:
        if not is_hub_name(name) and not Path(name).expanduser().is_dir():
            raise EntryError(f"{name} is not a directory, nor a Hub name such as LLM-course/chess-user-name.")
    position_count = None if positions is None else parse_count(positions)
    puzzle_files = list(filter(is_puzzle_file, list_source_names(data)))
    game_sources = [source for source in list_source_names(data) if source not in puzzle_files]
    selected_suites = select_suites(suites, bool(game_sources), position_count, seed, has_puzzles=bool(puzzle_files))
    select_device(device)  # refuses an unknown device before any model is loaded
    needs_data = any(suite.needs_human_games for suite in selected_suites)
    require(needs_data or not game_sources, "--data is for the human and move-match suites, and neither was chosen.")
    needs_puzzles = any(isinstance(suite, PuzzleSuite) for suite in selected_suites)
    require(needs_puzzles or not puzzle_files, "--data names a file of puzzles. Add --suite puzzles.")
    require(needs_data or player is None, "--player applies to the games of --data, and no suite uses any.")
    require(data or not allow_truncated, "--allow-truncated applies to --data, which was not given.")
    selected_suites = [
        suite.load_puzzles(puzzle_files, allow_truncated) if isinstance(suite, PuzzleSuite) else suite
        for suite in selected_suites
    ]
    filters = Filters(player=player)
    corpus = (
        open_games(game_sources, filters, allow_truncated=allow_truncated, progress=on_reading) if needs_data else None
    )
    if organisation:
        names = list(dict.fromkeys([*names, *entries.list_organisation_entries(organisation)]))
    evaluator = _Evaluator(
        plan_builder=_PlanBuilder(selected_suites, corpus),
        trust=trust_remote_code,
        limits=limits or Limits(),
        device=device,
        on_step=on_step,
        on_progress=on_progress,
    )
    ranked_by = [suite.name for suite in selected_suites if suite.ranked] or [selected_suites[0].name]
    return Ranking([evaluator.evaluate_model(name) for name in names], ranked_by)


def check_directory(directory: Path, *, trust_remote_code: bool = False, limits: Limits | None = None) -> list[Finding]:
    """Check an entry against the arena's rules, a run against its index, or a custom model against the contract."""
    if is_loadable_run(directory):
        fix = "Restore the file from a copy, or train again."
        return [make_error(problem, fix) for problem in runs.verify_index(directory)]
    if (directory / "preset.toml").is_file() and not (directory / "config.json").exists():
        return check_preset(directory, trust=trust_remote_code)
    return check_entry(directory, trust=trust_remote_code, limits=limits)

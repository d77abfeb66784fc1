"""Scores every run on the same positions of one held-out split, with the suites of `tinychess eval`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tinychess.artifacts.loading import load_run
from tinychess.artifacts.seen_games import open_recorded_corpus, read_seen_games, select_unseen_games
from tinychess.comparison.discovery import FinishedRun
from tinychess.comparison.results import OVERALL_METRIC, HeldOutSplit
from tinychess.errors import ConfigError
from tinychess.evaluation.plan import EvaluationPlan
from tinychess.evaluation.results import SuiteScore
from tinychess.evaluation.sampling import HumanGames
from tinychess.evaluation.suites import SUITE_NAMES, MoveMatchSuite, OfficialSuite, Suite, load_suite
from tinychess.games.corpus import Corpus
from tinychess.models.engines import create_engine
from tinychess.utils import custom_code
from tinychess.utils.config import require

RunScores = dict[str, SuiteScore]  # by suite name


@dataclass(frozen=True)
class MetricDefinition:
    description: str
    suite_names: list[str]  # whose games are pooled


def list_suite_names(names: Sequence[str], has_data: bool) -> list[str]:
    """Expand `all` without the official suite. With no name, return the ranked suites and the move match."""
    suites = [suite for suite in map(load_suite, SUITE_NAMES) if has_data or not suite.needs_human_games]
    if not names:
        return [suite.name for suite in suites if suite.ranked or isinstance(suite, MoveMatchSuite)]
    all_names = [suite.name for suite in suites if not isinstance(suite, OfficialSuite)]
    return [part for name in names for part in (all_names if name == "all" else [name])]


def define_metrics(suites: Sequence[Suite]) -> dict[str, MetricDefinition]:
    """Return a metric for each suite, after one that pools the ranked suites if there are several."""
    metrics = {}
    ranked_names = [suite.name for suite in suites if suite.ranked]
    if len(ranked_names) > 1:
        metrics[OVERALL_METRIC] = MetricDefinition(f"pooled over {', '.join(ranked_names)}", ranked_names)
    for suite in suites:
        require(
            not isinstance(suite, OfficialSuite),
            f"The {suite.name} suite has no held-out games to pair runs on. Use --suite both-colors.",
        )
        require(suite.name != OVERALL_METRIC, f"{OVERALL_METRIC} is the name of a metric. Rename that suite.")
        description = "best legal move matched" if isinstance(suite, MoveMatchSuite) else "legal at first try"
        metrics[suite.name] = MetricDefinition(description, [suite.name])
    return metrics


def open_common_corpus(finished_runs: Sequence[FinishedRun]) -> tuple[Corpus | None, list[str]]:
    """Open the one corpus that the runs with real games trained on. If there is none, a note may say why."""
    data_records = [run.record.data for run in finished_runs if run.record.data]
    if not data_records:
        return None, []
    advice = "Pass --data to score them on real games."
    if len({data.fingerprint for data in data_records}) > 1:
        return None, [f"The runs trained on different real games. {advice}"]
    corpus = next(filter(None, map(open_recorded_corpus, data_records)), None)
    return corpus, [] if corpus else [f"The runs' corpus is missing or has changed. {advice}"]


def select_human_games(corpus: Corpus, split: HeldOutSplit, finished_runs: Sequence[FinishedRun]) -> HumanGames:
    """Return the games of `split` that no run or ancestor trained on. Test games were not validated on either."""
    candidate_hashes = corpus.read_move_hashes(split)
    is_seen = np.zeros(len(candidate_hashes), bool)
    for run in finished_runs:
        seen_games = read_seen_games(run.directory, corpus)
        is_seen |= np.isin(candidate_hashes, seen_games.all_hashes if split == "test" else seen_games.trained)
    return HumanGames(select_unseen_games(corpus, split, candidate_hashes[is_seen]))


def score_run(
    directory: Path,
    plan: EvaluationPlan,
    split: HeldOutSplit,
    *,
    device: str,
    trust: bool,
    on_step: Callable[[str, str], None],
) -> RunScores:
    """Score the run's best checkpoint. `on_step` is called with the run's name and the step that starts."""
    on_step(str(directory), "loading")
    with custom_code.temporary_trust():
        try:
            run = load_run(directory, trust=trust)
        except ConfigError as error:
            raise ConfigError(f"{directory}: {error}") from None
    engine = create_engine(run.model.to(device), run.tokenizer)
    scores = {}
    for suite, samples in plan:
        on_step(str(directory), suite.name)
        # A comparison shows no mistakes, and those of hundreds of weak runs would fill the memory.
        scores[suite.name] = replace(suite.score_split(engine, samples, split), mistakes=[])
    return scores

"""`package`: from a run to a leaderboard entry."""

from pathlib import Path
from typing import TypedDict

import torch

from tinychess.api.train import Sources, open_data
from tinychess.artifacts.limits import MAX_CARD_POSITIONS
from tinychess.artifacts.loading import Run, load_run
from tinychess.artifacts.records import DataRecord
from tinychess.artifacts.seen_games import (
    list_corpus_sources,
    open_recorded_corpus,
    read_seen_games,
    select_unseen_games,
)
from tinychess.errors import DataError
from tinychess.evaluation.score import score_card_suites
from tinychess.games.corpus import Corpus
from tinychess.models.engines import create_engine
from tinychess.submission.custom_summary import summarize_custom_code
from tinychess.submission.destination import require_author, require_free_destination
from tinychess.submission.package import require_enterable, write_entry
from tinychess.training.devices import select_device
from tinychess.utils import custom_code
from tinychess.utils.config import require, require_at_most
from tinychess.utils.json_types import JsonObject


class PackageResult(TypedDict):
    entry: str  # its directory
    params: int
    score: JsonObject  # {"suites": {name: figures}}
    findings: list[str]


def _choose_position_count(parameter_count: int, device: torch.device) -> int:
    """Return 5,000 per suite, or fewer for a model so large that scoring them would take more than about a minute."""
    relative_speed = 1 if device.type == "cpu" else 100
    return max(10, min(5000, round(5e9 * relative_speed / parameter_count)))


def _open_test_corpus(run: Run, data: Sources) -> Corpus | None:
    """Open `data`, or else the run's own corpus. Return None for a run that had no real games."""
    run_data = run.record.data
    if data:
        return open_data(data, run.recipe.data, resume_fingerprint=run_data.fingerprint if run_data else None)
    if not run_data:
        return None
    corpus = open_recorded_corpus(run_data)
    if corpus is None:
        raise DataError(
            f"The corpus of {run.directory} ({run_data.corpus}) is missing or has changed, and the card's human rows "
            "need it. Name those games or others with --data, or pass --no-human-suites."
        )
    return corpus


@custom_code.temporary_trust()
def package(
    run: str | Path,
    *,
    out: str | Path | None = None,
    author: str | None = None,
    description: str | None = None,
    data: Sources = None,
    human_suites: bool = True,
    force: bool = False,
    positions: int | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    deadline: float | None = None,
    check_deadline: float | None = None,
) -> PackageResult:
    """Score a run's best weights on `positions` test positions per suite, and write them as an entry in `out`.

    The human rows use the test split of `data`, or of the run's own corpus, without any game that the model has seen.
    To end by `deadline`, a `time.monotonic()` value, a suite may have fewer positions or be omitted.
    `check_deadline` limits the check of the written entry in the same way. `description` is the card's account of the
    run's custom code, in place of the preset's.
    """
    output_directory = Path(out) if out else Path("submissions") / Path(run).resolve().name
    require_author(author)
    require(positions is None or positions >= 1, f"--positions must be at least 1, not {positions}.")
    require_at_most("--positions", positions, MAX_CARD_POSITIONS)
    require(human_suites or not data, "--data gives the human rows, and --no-human-suites omits them. Give only one.")
    require_free_destination(output_directory, force)
    loaded_run = load_run(run, trust=trust_remote_code)
    require_enterable(loaded_run.recipe)
    require(
        not description or loaded_run.recipe.custom_files, "--description has no effect: the run has no custom code."
    )
    custom_summary = summarize_custom_code(loaded_run.recipe, description)

    corpus = _open_test_corpus(loaded_run, data) if human_suites else None
    seen_games = read_seen_games(loaded_run.directory, corpus)
    test_games = select_unseen_games(corpus, "test", seen_games.all_hashes) if corpus else None
    test_data = None
    notes = []
    if custom_summary.has_custom_model and not custom_summary.description:
        notes.append("The card calls the architecture custom, and says no more. Describe it with --description.")
    if corpus and test_games:
        test_data = DataRecord(
            fingerprint=corpus.fingerprint, sources=list_corpus_sources(corpus), games=len(test_games)
        )
    elif corpus:
        require(not data, "The test split of --data holds no game that the model has not seen. Name other games.")
        notes.append("The card has no human rows: the run's corpus has no unseen test game. Name others with --data.")

    parameter_count = loaded_run.recipe.parameter_count
    engine = create_engine(loaded_run.model.to(select_device(device, parameter_count)), loaded_run.tokenizer)
    position_count = positions or _choose_position_count(parameter_count, engine.device)
    score = score_card_suites(engine, position_count=position_count, human_games=test_games, deadline=deadline)
    findings = write_entry(
        loaded_run,
        output_directory,
        score,
        seen_games=seen_games,
        test_data=test_data,
        author=author,
        description=description,
        replace=force,
        check_deadline=check_deadline,
    )
    messages = [*map(str, findings), *notes]
    return {"entry": str(output_directory), "params": parameter_count, "score": score, "findings": messages}

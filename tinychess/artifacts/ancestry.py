"""A model's ancestry: one `Stage` for each run whose weights led to it through `--init`, oldest first.

A run copies its ancestors' stages into its own record when it starts, so it never needs their directories again.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tinychess.artifacts import runs
from tinychess.artifacts.records import ModelRecord, Stage, StageTotals, Totals
from tinychess.errors import FormatError
from tinychess.utils.files import is_hub_name


def get_public_name(source: str) -> str:
    """Return a Hub name whole, and the last component of a local path."""
    return source if is_hub_name(source) else Path(source).name


def build_stage(name: str, record: ModelRecord, totals: Totals | ModelRecord) -> Stage:
    """Build the stage of a run's or an entry's `record`, trained up to `totals`."""
    recipe = record.parse_recipe()
    public_init = None
    if recipe.init:
        # `is_hub_name` depends on the working directory, so prefer the name that was resolved at training time.
        public_init = record.ancestors[-1].name if record.ancestors else get_public_name(recipe.init)
    return Stage(
        name=name,
        recipe=recipe.to_table() | {"init": public_init},
        data=replace(record.data, corpus=None) if record.data else None,
        totals=StageTotals(step=totals.step, moves=totals.moves, tokens=totals.tokens, seconds=totals.seconds),
        machine=record.machine,
    )


def _get_init(record: ModelRecord) -> str | None:
    """Return `recipe.init` without parsing the recipe, which needs its family to be registered."""
    init = record.recipe.get("init")
    return init if isinstance(init, str) else None


def _is_plausible_parent(candidate: Path, directory: Path) -> bool:
    """The path `candidate` may have been reused. A real parent's training games are all among its child's."""
    try:
        record = runs.read_model_record(candidate)
    except FormatError:
        return False
    if record is None or (runs.is_run(candidate) and not runs.has_checkpoint(candidate)):
        return False
    parent_hashes = runs.read_hashes(candidate, runs.TRAINED_GAMES)
    return bool(np.isin(parent_hashes, runs.read_hashes(directory, runs.TRAINED_GAMES)).all())


def _find_legacy_parent(directory: Path, record: ModelRecord) -> Path | None:
    """Find the parent of a run of release 0.1.0, which recorded only the `init` argument."""
    init = _get_init(record)
    if not init or record.ancestors is not None or not runs.is_run(directory):
        return None
    # A relative `init` was relative to a working directory that was not recorded: usually one above the run.
    candidates = [base_directory / init for base_directory in (*directory.parents, Path.cwd())]
    candidates.append(directory.parent / "trials" / Path(init).name)  # the winner of a sweep that has been moved
    return next((path.resolve() for path in candidates if _is_plausible_parent(path, directory)), None)


def list_lineage(directory: Path) -> list[tuple[Path, ModelRecord]]:
    """Return the directories and records that describe a model's history, newest first.

    That is `directory` alone, unless release 0.1.0 wrote it: then its parents follow, as far as they still exist.
    """
    lineage: dict[Path, ModelRecord] = {}
    current: Path | None = directory.resolve()
    while current is not None and current not in lineage and (record := runs.read_model_record(current)):
        lineage[current] = record
        current = _find_legacy_parent(current, record)
    return list(lineage.items())


def _read_stage(name: str, directory: Path, record: ModelRecord) -> Stage:
    from tinychess.artifacts.checkpoints import load_checkpoint

    if not runs.is_run(directory):
        return build_stage(name, record, totals=record)
    return build_stage(name, record, load_checkpoint(runs.find_checkpoint(directory)).record.totals)


def read_ancestors(directory: Path) -> list[Stage]:
    """Return the stages before that of the run or entry in `directory`."""
    lineage = list_lineage(directory)
    _, oldest_record = lineage[-1]
    stages = list(oldest_record.ancestors or [])
    if not stages and (init := _get_init(oldest_record)):
        stages.append(Stage(name=get_public_name(init)))
    return stages + [_read_stage(path.name, path, record) for path, record in reversed(lineage[1:])]


def read_stages(name: str, directory: Path) -> list[Stage]:
    """Return all the stages of the weights in `directory`, whose own stage is called `name`."""
    record = runs.read_model_record(directory)
    if record is None:
        return [Stage(name=name)]
    return [*read_ancestors(directory), _read_stage(name, directory, record)]

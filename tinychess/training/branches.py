"""Anneal branches: one trunk at the full learning rate serves every budget, each of which anneals a copy of it."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tinychess.artifacts import runs
from tinychess.artifacts.ancestry import read_ancestors
from tinychess.artifacts.checkpoints import load_checkpoint, save_checkpoint
from tinychess.artifacts.directories import require_own_directory
from tinychess.artifacts.recipe import Recipe, Stop
from tinychess.artifacts.records import BRANCHES_FORMAT, BranchesRecord, History, RunRecord
from tinychess.artifacts.seen_games import read_seen_games
from tinychess.training.job import TrainingJob
from tinychess.training.session import configure_job_device, run_training
from tinychess.training.state import SECTION_NAMES
from tinychess.utils.config import require
from tinychess.utils.files import atomic_directory_update, lock_directory


def _fork_run(trunk_directory: Path, branch_directory: Path, recipe: Recipe, budget: int) -> None:
    """Copy a paused run into an empty directory, as the start of a run of `recipe` that stops at step `budget`."""
    sections, checkpoint = load_checkpoint(trunk_directory / runs.LAST_CHECKPOINT, *SECTION_NAMES)
    progress = checkpoint.totals.step / budget
    validation_count = int(progress * recipe.schedule.validations)
    checkpoint = replace(
        checkpoint,
        totals=replace(checkpoint.totals, progress=progress),
        history=replace(checkpoint.history or History(), best_loss=None, validations=validation_count),
    )
    save_checkpoint(branch_directory / runs.LAST_CHECKPOINT, sections, checkpoint)
    trunk_record = runs.read_run_record(trunk_directory)
    branch_record = replace(
        trunk_record,
        recipe=trunk_record.recipe | {"stop": asdict(recipe.stop)},
        ancestors=read_ancestors(trunk_directory),
        pre_anneal=trunk_record.validation,
    )
    runs.write_run_record(branch_directory, branch_record)
    runs.copy_sources(branch_directory, recipe)
    read_seen_games(trunk_directory).write_files(branch_directory)


def _compute_fork_step(recipe: Recipe, budget: int) -> int:
    return int(budget * (1 - recipe.schedule.anneal_fraction) + 1e-6)


def train_branches(job: TrainingJob, budgets: Sequence[int]) -> dict[Path, RunRecord]:
    """Train a branch for each of `budgets`, in steps. Return their records by directory, shortest first.

    Each branch ends with the weights that a separate run of that many steps would have.
    """
    budgets = sorted(set(budgets))
    schedule = replace(job.recipe.schedule, warmup_fraction=0)
    trunk_recipe = replace(job.recipe, schedule=schedule, stop=Stop(steps=budgets[-1]))
    require(
        _compute_fork_step(trunk_recipe, budgets[0]) >= 1,
        f"A budget of {budgets[0]} steps has no step before its anneal. Raise it, or lower schedule.anneal_fraction.",
    )
    device_config = configure_job_device(job)
    trunk_directory = job.directory / runs.TRUNK_DIRECTORY
    branch_directories = {budget: job.directory / f"steps-{budget}" for budget in budgets}
    require_own_directory(job.directory, runs.BRANCHES_RECORD, "set of branches")
    for directory in (trunk_directory, *branch_directories.values()):
        require_own_directory(directory, runs.RUN_RECORD, "run")
    if device_config.is_main_process:
        with lock_directory(job.directory):
            BRANCHES_FORMAT.write_file(job.directory / runs.BRANCHES_RECORD, BranchesRecord(budgets=budgets))

    def run_stage(recipe: Recipe, directory: Path, pause_step: int | None = None) -> RunRecord:
        return run_training(
            replace(job, recipe=recipe, directory=directory, start_time=time.monotonic(), pause_step=pause_step)
        )

    records = {}
    for budget, branch_directory in branch_directories.items():
        branch_recipe = replace(trunk_recipe, stop=Stop(steps=budget))
        if not runs.is_run(branch_directory):
            fork_step = _compute_fork_step(trunk_recipe, budget)
            trunk_record = run_stage(trunk_recipe, trunk_directory, fork_step)
            require(
                trunk_record.step == fork_step,
                f"The trunk in {job.directory} is past step {fork_step}. Choose another --out.",
            )
            if device_config.is_main_process:
                with atomic_directory_update(branch_directory, ()) as temporary_directory:
                    _fork_run(trunk_directory, temporary_directory, branch_recipe, budget)
            device_config.synchronize_processes()
        records[branch_directory] = run_stage(branch_recipe, branch_directory)
    return records

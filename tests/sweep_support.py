"""Search spaces of tiny transformers, and replacements for the slow parts of a sweep."""

from types import SimpleNamespace

import pytest
import torch
from support import TINY_SETTINGS

from tinychess.artifacts.recipe import apply_recipe_changes
from tinychess.sweep import search
from tinychess.sweep.job import TIMEOUT_EXIT_STATUS
from tinychess.sweep.study import EmptyQueueError
from tinychess.sweep.worker import Worker

FIXED_SETTINGS = "\n".join(f"{key} = {value}" for key, value in TINY_SETTINGS["transformer"].items())
# Its `first` trials use SAN, diverge and succeed, in that order.
SPACE_TOML = f"""
search_share = 0.7
trial_share = 0.04
trial_positions = 20
final_positions = 20

[[candidates]]
preset = "transformer"
first = [{{ tokenizer.name = "san" }}, {{ optimizer.adamw_lr = 1e30 }}, {{ tokenizer.name = "square-pair" }}]

[candidates.settings]
optimizer.adamw_lr = 0.01
tokenizer.name = "square-pair"
{FIXED_SETTINGS}

[candidates.search]
tokenizer.name = ["square-pair", "san"]
optimizer.adamw_lr = [0.01, 1e30]
"""


def write_space(directory, text=SPACE_TOML):
    path = directory / "space.toml"
    path.write_text(text)
    return path


def format_space(top_keys, searches):
    """`searches` holds the `search` table of each candidate, by the candidate's tokenizer."""
    candidates = [
        f'[[candidates]]\npreset = "transformer"\nname = "{name}"\nwinner = {{ optimizer.muon_lr = 0.5 }}\n'
        f'search = {{ {search_table} }}\n[candidates.settings]\ntokenizer.name = "{name}"\n{FIXED_SETTINGS}'
        for name, search_table in searches.items()
    ]
    return "\n".join([top_keys, "trial_positions = 4", "final_positions = 1", "rescoring_rounds = 1", *candidates])


class InProcessWorker:
    """Replaces a worker process. With a `trial_limit`, it claims one more trial, and --time ends during that one."""

    trial_limit = None

    def __init__(self, job, log_path):
        self.job = job
        worker = Worker(job)
        exit_status = 0
        if self.trial_limit is None:
            worker.run_trials()
            with pytest.raises(EmptyQueueError):
                worker.run_trial()
        else:
            for _ in range(self.trial_limit):
                worker.run_trial()
            worker.study.ask().set_user_attr("worker", job.worker_name)
            exit_status = TIMEOUT_EXIT_STATUS
        self.process = SimpleNamespace(poll=lambda: exit_status)


def use_in_process_worker(monkeypatch):
    """Only a planned space can use it."""
    monkeypatch.setattr(search, "_WorkerProcess", InProcessWorker)
    slots = [search.WorkerSlot("cpu", torch.get_num_threads())]
    monkeypatch.setattr("tinychess.sweep.stages.plan_workers", lambda *_: slots)


def shorten_long_runs(monkeypatch):
    """Give the winner's run three steps, in place of the time that is left."""

    def apply_short_run_changes(table, changes):
        untimed_changes = {key: value for key, value in changes.items() if key != "stop.seconds"}
        return apply_recipe_changes(table, untimed_changes | {"stop.steps": 3})

    monkeypatch.setattr("tinychess.sweep.stages.apply_recipe_changes", apply_short_run_changes)

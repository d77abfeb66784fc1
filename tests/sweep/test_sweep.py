"""Running, interrupting and resuming sweeps, and their workers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

import optuna
import psutil
import pytest
import torch
from eval_models import call_main
from sweep_support import SPACE_TOML, write_space

from benchmarks.simulated_cuda import SimulatedRuntime, simulate_cuda
from tinychess.api.sweep import sweep
from tinychess.artifacts import presets
from tinychess.artifacts.recipe import LEGACY_VALUES, Stop, apply_recipe_changes
from tinychess.errors import ConfigError
from tinychess.sweep.job import TIMEOUT_EXIT_STATUS, WorkerJob
from tinychess.sweep.objective import Estimate
from tinychess.sweep.plan import list_enqueued_trials
from tinychess.sweep.restriction import Restriction
from tinychess.sweep.search import plan_workers
from tinychess.sweep.space import load_space
from tinychess.sweep.storage import open_storage
from tinychess.sweep.study import is_prunable, open_study
from tinychess.sweep.worker import Worker, monitor_parent


@pytest.fixture
def space_path(tmp_path):
    return write_space(tmp_path)


def create_job(space_path):
    return WorkerJob(
        worker_name="worker",
        parent_pid=os.getpid(),
        storage_url=None,
        database_path=space_path.parent / "study.db",
        study_name="study",
        space=load_space(space_path),
        corpus_path=None,
        trials_directory=space_path.parent,
        device="cpu",
        thread_count=torch.get_num_threads(),
        seed=0,
        trial_seconds=2,
        trial_position_count=20,
        search_deadline=0,
        extended_deadline=0,
        final_deadline=0,
    )


@pytest.fixture
def start_sweep(monkeypatch, tmp_path):
    """Run a sweep in `tmp_path` up to its search, and return the space that it would search."""

    def interrupt_search(stages, *_):
        raise KeyboardInterrupt(stages.space)

    def run_until_search(space_path, **arguments):
        with pytest.raises(KeyboardInterrupt) as interruption:
            sweep(space_path, **arguments)
        return interruption.value.args[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tinychess.sweep.stages.Stages.run_search", interrupt_search)
    return run_until_search


def list_running_trial_numbers(database_path):
    try:
        study = optuna.load_study(study_name=None, storage=f"sqlite:///{database_path}")
    except Exception:  # the sweep has not created it yet
        return []
    return [trial.number for trial in study.trials if trial.state.name == "RUNNING" and "worker" in trial.user_attrs]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.1)


def test_sweep_survives_a_killed_worker_and_resumes_after_sigkill(space_path, run_cli, tmp_path, monkeypatch, capsys):
    arguments = ["sweep", str(space_path), "--time", "60s", "--out", str(tmp_path / "entry")]
    database_path = tmp_path / "entry.sweep" / "study.db"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # one worker
    with subprocess.Popen([sys.executable, "-m", "tinychess", *arguments], env=environment) as process:
        list_workers = psutil.Process(process.pid).children
        wait_until(lambda: list_workers() and list_running_trial_numbers(database_path), process)
        list_workers()[0].kill()
        wait_until(lambda: 2 in list_running_trial_numbers(database_path), process)
        workers = list_workers()
        process.send_signal(signal.SIGKILL)
    psutil.wait_procs(workers, timeout=10)
    assert all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers)

    result = json.loads(run_cli(*arguments, "--json", env=environment).stdout)
    trials = {trial["number"]: trial for trial in result["trials"]}
    assert "killed by signal 9" in trials[0]["failure"]
    assert "DivergedError" in trials[1]["failure"]
    assert trials[2]["failure"] == "interrupted"
    assert trials[3]["params"] == trials[2]["params"]
    assert result["finalists"][0]["number"] == result["winner"]
    assert not [finalist for finalist in result["finalists"] if "SAN" in trials[finalist["number"]]["label"]]
    assert trials[result["winner"]]["standard_error"] > 0
    assert (tmp_path / "entry" / "model.safetensors").is_file()
    assert "<html" in (tmp_path / "entry.sweep" / "report.html").read_text()

    repeat_command = partial(call_main, monkeypatch, capsys, *arguments)
    assert json.loads(repeat_command("--json")[1]) == result
    assert "winner" in repeat_command()[1]
    assert "--seed was 0 and is now 1" in repeat_command("--seed", "1")[2]


def test_second_machine_packages_the_winner_of_a_shared_postgresql_study(tmp_path):
    url = os.environ.get("TINYCHESS_TEST_STORAGE")
    if not url:
        pytest.skip("TINYCHESS_TEST_STORAGE does not name a database")
    space_path = write_space(tmp_path, SPACE_TOML.replace("first = [", "first = [{}] #"))
    options = {"time": "2s", "storage": url, "seed": uuid.uuid4().int % 2**32}
    remote_result = sweep(space_path, out=tmp_path / "remote" / "entry", **options)
    shutil.rmtree(tmp_path / "remote")
    local_result = sweep(space_path, out=tmp_path / "local", **options)
    assert local_result["study"] == remote_result["study"]
    assert local_result["winner"] == remote_result["winner"]
    assert len(local_result["trials"]) == len(remote_result["trials"])
    assert (tmp_path / "local" / "model.safetensors").is_file()
    assert url not in (tmp_path / "local.sweep" / "sweep.json").read_text()


def create_completed_trial(first_objective, tokenizer_name="square-pair", measurement="..."):
    recipe = {"model": {"family": "transformer"}, "tokenizer": {"name": tokenizer_name}}
    return optuna.create_trial(
        value=first_objective,
        intermediate_values={1: first_objective},
        user_attrs={"measurement": measurement, "recipe": recipe, "enterable": True},
        system_attrs={"fixed_params": {"candidate": "transformer"}},
    )


@pytest.mark.parametrize(("trial_count", "expected_state"), [(None, "PRUNED"), (5, "COMPLETE")])
def test_weak_trial_is_pruned_unless_the_search_is_planned(space_path, monkeypatch, trial_count, expected_state):
    monkeypatch.setattr("tinychess.sweep.worker.Stop", lambda steps=3, seconds=None: Stop(steps=steps))
    job = replace(create_job(space_path), trial_position_count=2)
    study = open_study(open_storage(None, job.database_path), job.study_name)
    study.add_trial(create_completed_trial(-4.0))
    study.enqueue_trial(list_enqueued_trials(job.space, seed=0)[-1])
    Worker(replace(job, space=replace(job.space, trial_count=trial_count))).run_trial()
    assert study.trials[-1].state.name == expected_state
    assert "failure" not in study.trials[-1].user_attrs


def test_trial_is_pruned_only_if_clearly_worse_than_the_median_of_its_own_tokenizer():
    study = optuna.create_study()
    study.add_trial(create_completed_trial(-1.0))
    study.add_trial(create_completed_trial(-9.0, measurement=None))  # version 1 had another objective
    study.add_trial(create_completed_trial(-9.0, "uci"))
    study.add_trial(create_completed_trial(0.0, "san", measurement=None))
    assert not is_prunable(study, 0, Estimate(-0.9, 0.1), validation_number=1)
    assert is_prunable(study, 0, Estimate(-0.9, 0.01), validation_number=1)
    assert not is_prunable(study, 3, Estimate(0.0, 0.01), validation_number=1)


def create_scheduling_worker(space_path, monkeypatch, restriction, **job_fields):
    """Return a worker on the default space, whose trials complete at once."""

    def complete_trial(worker, trial):
        trial.set_user_attr("enterable", True)
        return worker._sample_recipe(trial).optimizer.muon_lr

    monkeypatch.setattr(Worker, "_train_trial", complete_trial)
    job = replace(create_job(space_path), space=load_space("quick", restriction), **job_fields)
    study = open_study(open_storage(None, job.database_path), job.study_name)
    for searched_values in list_enqueued_trials(job.space, seed=0):
        study.enqueue_trial(searched_values)
    return Worker(job)


def list_completed_candidates(study):
    return [trial.params["candidate"] for trial in study.trials if trial.state.name == "COMPLETE"]


def test_candidates_take_turns(space_path, monkeypatch):
    worker = create_scheduling_worker(space_path, monkeypatch, None)
    names = [candidate.name for candidate in worker.job.space.candidates]
    for _ in range(2 * len(names)):
        worker.run_trial()
    assert list_completed_candidates(worker.study) == 2 * names


@pytest.mark.parametrize(("extended_deadline", "expected_count"), [(1e12, 4), (0, 1)])
def test_search_passes_its_deadline_only_for_first_trials(space_path, monkeypatch, extended_deadline, expected_count):
    worker = create_scheduling_worker(space_path, monkeypatch, None, extended_deadline=extended_deadline)
    worker.run_trials()
    names = list_completed_candidates(worker.study)
    assert len(names) == len(set(names)) == expected_count


@pytest.mark.parametrize(("trial_seconds", "expected"), [(18, False), (1000, True)])
def test_candidate_is_sampled_only_in_trials_of_min_trial_time(space_path, monkeypatch, trial_seconds, expected):
    restriction = Restriction(family="transformer", tokenizer="uci")
    worker = create_scheduling_worker(
        space_path, monkeypatch, restriction, trial_seconds=trial_seconds, search_deadline=1e12
    )
    worker.run_trial()
    assert worker.job.needs_trial(worker.study) == expected


def test_sweep_json_of_another_tool_is_not_overwritten(space_path, tmp_path):
    record_path = tmp_path / "entry.sweep" / "sweep.json"
    record_path.parent.mkdir()
    record_path.write_text('{"method": "bayes"}')
    with pytest.raises(ConfigError, match="is not a sweep"):
        sweep(space_path, out=tmp_path / "entry")
    assert list(record_path.parent.iterdir()) == [record_path]
    assert record_path.read_text() == '{"method": "bayes"}'


def test_occupied_output_directory_is_refused_before_training(space_path, tmp_path):
    (tmp_path / "occupied").mkdir()
    (tmp_path / "occupied" / "notes.txt").touch()
    with pytest.raises(ConfigError, match="is not an entry"):
        sweep(space_path, out=tmp_path / "occupied")
    assert {path.name for path in tmp_path.iterdir()} == {"space.toml", "occupied"}


@pytest.mark.parametrize("name", ["100%", "a%41b", "what?x=1", "{a}#b"])
def test_study_is_stored_in_an_output_directory_with_url_characters(space_path, start_sweep, tmp_path, name):
    start_sweep(space_path, out=name)
    assert {path.name for path in tmp_path.iterdir()} == {"space.toml", f"{name}.sweep"}
    shutil.copyfile(tmp_path / f"{name}.sweep" / "study.db", "copy.db")
    assert len(optuna.load_study(study_name=None, storage="sqlite:///copy.db").trials) == 3


def test_stopped_sweep_keeps_its_name_and_values_after_a_release_adds_keys(space_path, start_sweep, monkeypatch):
    def get_clip_value(**arguments):
        return start_sweep(space_path, **arguments).candidates[0].build_recipe({}).optimizer.clip

    start_sweep(space_path)
    (record_path,) = Path("submissions").glob("*/sweep.json")
    record = json.loads(record_path.read_text())
    del record["recipes"]["transformer"]["optimizer"]["clip"]  # as if the next release had added this key
    record_path.write_text(json.dumps(record))
    read_toml = presets.read_toml
    monkeypatch.setitem(LEGACY_VALUES, "optimizer.clip", 7.0)
    monkeypatch.setattr(
        presets, "read_toml", lambda file: apply_recipe_changes(read_toml(file), {"optimizer.clip": 3.0})
    )

    assert get_clip_value() == 7.0
    assert list(Path("submissions").glob("*/sweep.json")) == [record_path]
    assert get_clip_value(settings={"optimizer.clip": 5.0}) == 5.0
    assert len(list(Path("submissions").glob("*/sweep.json"))) == 2


def test_sweep_cannot_resume_on_another_storage(space_path, start_sweep):
    start_sweep(space_path, out="entry")
    Path("entry.sweep", "trials").mkdir()
    with pytest.raises(ConfigError, match="started without --storage"):
        sweep(space_path, out="entry", storage="sqlite:///other.db")


def test_workers_with_one_seed_sample_different_trials(tmp_path, monkeypatch):
    space_path = write_space(tmp_path, SPACE_TOML.replace("[0.01, 1e30]", "{ low = 0.001, high = 1e30, log = true }"))
    monkeypatch.setattr(Worker, "_train_trial", lambda worker, trial: worker._sample_recipe(trial).optimizer.adamw_lr)
    job = create_job(space_path)
    open_study(open_storage(None, job.database_path), job.study_name)
    workers = [Worker(job) for _ in range(3)]
    for worker in workers * 2:
        worker.run_trial()
    assert len({trial.value for trial in workers[0].study.trials}) == 6


def test_worker_monitor_ends_on_timeout_or_parent_exit_without_reading_stdin(space_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr("tinychess.sweep.worker.MIN_TOLERANCE_SECONDS", 0)
    job = create_job(space_path)
    assert monitor_parent(job, startup_seconds=0) == TIMEOUT_EXIT_STATUS
    with subprocess.Popen([sys.executable, "-c", ""]) as parent:
        assert monitor_parent(replace(job, parent_pid=parent.pid, final_deadline=1e12), startup_seconds=0) == 1


def test_plan_workers_uses_every_gpu_or_every_core():
    assert sorted(plan_workers(["cuda:0", "cuda:1"], 16, 2)) == [("cuda:0", 4)] * 2 + [("cuda:1", 4)] * 2
    assert plan_workers(["cpu"], 2, 2) == [("cpu", 1)] * 2
    assert plan_workers(["cpu"], 8, 2, max_trial_count=1) == [("cpu", 8)]


def test_trial_on_cuda_replays_graphs(space_path, monkeypatch, caplog):
    monkeypatch.setattr("tinychess.sweep.worker.Stop", lambda steps=3, seconds=None: Stop(steps=steps))
    runtime = SimulatedRuntime()
    job = replace(create_job(space_path), trial_position_count=2)
    open_study(open_storage(None, job.database_path), job.study_name).enqueue_trial(
        list_enqueued_trials(job.space, seed=0)[-1]
    )
    worker = Worker(job)
    with simulate_cuda(runtime):
        worker.run_trial()
    assert [trial.state.name for trial in worker.study.trials] == ["COMPLETE"]
    assert runtime.capture_count >= 4  # the gradients and the update, of the warm-up and of the trial
    assert not caplog.messages

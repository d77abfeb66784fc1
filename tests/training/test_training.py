import csv
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import SHORT_RUN_SETTINGS, TINY_SETTINGS, format_set_flags, write_pgn

from tinychess.api.budget import budget
from tinychess.api.package import package
from tinychess.api.train import build_recipe, train
from tinychess.artifacts import runs
from tinychess.artifacts.checkpoints import load_checkpoint
from tinychess.artifacts.loading import load_run
from tinychess.artifacts.recipe import Schedule
from tinychess.artifacts.seen_games import read_seen_hashes
from tinychess.errors import BusyError, ConfigError, DivergedError, FormatError
from tinychess.games.mix import GameMixer
from tinychess.games.settings import DataSettings
from tinychess.games.sources import open_games
from tinychess.games.splits import compute_move_hashes
from tinychess.training.initialization import build_objective
from tinychess.training.schedule import compute_rate_factor
from tinychess.training.stepper import Stepper
from tinychess.utils.files import lock_directory

TRANSFORMER_SETTINGS = TINY_SETTINGS["transformer"]


@pytest.fixture(scope="module")
def pgn_path(tmp_path_factory):
    return write_pgn(tmp_path_factory.mktemp("games") / "games.pgn", 150)


def load_last_weights(run_directory):
    return load_checkpoint(run_directory / runs.LAST_CHECKPOINT, "model").sections["model"]


def assert_same_weights(first_run, second_run, tolerance=0):
    torch.testing.assert_close(load_last_weights(first_run), load_last_weights(second_run), atol=tolerance, rtol=0)


def send_interrupt(row):
    signal.raise_signal(signal.SIGINT)


def test_board_preset_learns_legal_moves_in_500_steps(tmp_path):
    result = train("board", steps=500, out=tmp_path, settings={"batch.games": 8, "schedule.validations": 1})
    assert result["validation"]["diverse"] > 0.99
    assert result["validation"]["in_check"] > 0.93


@pytest.mark.parametrize(
    ("family_name", "extra_settings", "precision"),
    [("board", {}, "auto"), ("transformer", {}, "auto"), ("transformer", {"model.dropout": 0.1}, "fp16")],
)
def test_interrupted_run_resumes_to_identical_weights(tmp_path, pgn_path, family_name, extra_settings, precision):
    settings = TINY_SETTINGS[family_name] | extra_settings | {"schedule.validations": 2}
    options = {"steps": 8, "data": pgn_path, "precision": precision, "settings": settings}
    train(family_name, out=tmp_path / "uninterrupted", **options)
    with pytest.raises(KeyboardInterrupt):
        train(family_name, out=tmp_path / "resumed", on_validation=send_interrupt, **options)
    assert runs.read_run_record(tmp_path / "resumed").stop_reason == "interrupted"
    assert train(family_name, out=tmp_path / "resumed", **options)["stop_reason"] == "steps"
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert runs.verify_index(tmp_path / "resumed") == []


def test_command_resumes_to_identical_weights_after_sigkill_sigterm_and_a_full_disk(tmp_path, run_cli):
    settings = TRANSFORMER_SETTINGS | {"schedule.validations": 6}
    run_directory = tmp_path / "run"
    arguments = ["train", "transformer", "--steps", "120", "--out", str(run_directory), *format_set_flags(settings)]
    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        with subprocess.Popen([sys.executable, "-m", "tinychess", *arguments], stderr=subprocess.PIPE) as process:
            assert b"validation loss" in process.stderr.readline()
            process.send_signal(signal_number)
            assert process.wait() != 0

    checkpoint_bytes = (run_directory / runs.LAST_CHECKPOINT).read_bytes()
    failure = run_cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    assert failure.returncode == 1
    assert "File too large" in failure.stderr
    assert "Traceback" not in failure.stderr
    assert (run_directory / runs.LAST_CHECKPOINT).read_bytes() == checkpoint_bytes

    result = json.loads(run_cli(*arguments, "--json").stdout.splitlines()[-1])
    assert result["step"] == 120
    assert result["moves_per_second"] > 0
    train("transformer", steps=120, out=tmp_path / "uninterrupted", settings=settings)
    assert_same_weights(run_directory, tmp_path / "uninterrupted")
    assert [path.name for path in run_directory.glob(".*")] in ([], [".lock"])


def test_changed_settings_or_data_and_locked_or_unrelated_directories_are_refused(tmp_path, pgn_path):
    options = {"steps": 1, "out": tmp_path / "run", "settings": TRANSFORMER_SETTINGS}
    first_result = train("transformer", **options)
    assert train("transformer", **options)["seconds"] == first_result["seconds"]
    with pytest.raises(ConfigError, match="seed was 0 and is now 1"):
        train("transformer", seed=1, **options)
    with pytest.raises(ConfigError, match="--data was null and is now"):
        train("transformer", data=pgn_path, **options)
    with lock_directory(tmp_path / "run"), pytest.raises(BusyError):
        train("transformer", **options)
    with pytest.raises(ConfigError, match="is not a run"):
        train("transformer", **options | {"out": tmp_path})


def test_diverged_run_keeps_its_last_finite_checkpoint(tmp_path, monkeypatch):
    def raise_learning_rate(row):
        monkeypatch.setattr("tinychess.training.trainer.compute_rate_factor", lambda *arguments: 1e30)

    settings = TRANSFORMER_SETTINGS | {"schedule.validations": 2}
    with pytest.raises(DivergedError):
        train("transformer", steps=10, out=tmp_path, settings=settings, on_validation=raise_learning_rate)
    assert load_checkpoint(tmp_path / runs.LAST_CHECKPOINT).record.totals.step == 5
    assert all(tensor.isfinite().all() for tensor in load_last_weights(tmp_path).values())


def test_timed_run_anneals_to_zero_and_records_its_stop_reason(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=time.monotonic())
    rates = []
    adamw_step = torch.optim.AdamW.step

    def record_rate(optimizer):
        clock.now += 1
        rates.append(optimizer.param_groups[0]["lr"])
        return adamw_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", record_rate)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)  # one second per step, whatever the machine's load
    settings = TRANSFORMER_SETTINGS | {"optimizer.adamw_lr": 0.01, "schedule.anneal_fraction": 0.5}
    result = train("transformer", time="40s", out=tmp_path, settings=settings)
    curve_rows = list(csv.DictReader((tmp_path / runs.CURVES_FILE).read_text().splitlines()))
    assert result["stop_reason"] == "time"
    assert result["progress"] == 1 == float(curve_rows[-1]["progress"])
    assert 38 <= len(rates) <= 40
    assert rates[0] < 0.001
    assert rates[5:19] == [0.01] * 14
    assert rates[30] == pytest.approx(0.005, abs=0.0006)
    assert rates[20:] == sorted(rates[20:], reverse=True)
    assert rates[-1] < 0.0011


def test_ten_game_file_trains_by_epochs_and_is_packaged(tmp_path):
    path = write_pgn(tmp_path / "ten.pgn", 10)
    settings = TINY_SETTINGS["board"] | {"data.human": 0.5}
    result = train("board", data=path, epochs=2, out=tmp_path / "run", settings=settings)
    assert result["stop_reason"] == "epochs"
    assert result["step"] == result["data"]["games"]
    score = package(tmp_path / "run", out=tmp_path / "entry", positions=20)["score"]
    assert score["suites"]["diverse"]["positions"] == 20


def test_epoch_has_each_training_game_once_and_no_held_out_game(pgn_path):
    corpus = open_games([str(pgn_path)])
    game_count = len(corpus.split("train"))
    mixer = GameMixer(DataSettings(human=1.0), corpus.split("train"), "train", 0, 1)
    hashes = [compute_move_hashes(mixer.sample_games(step).games)[0] for step in range(2 * game_count)]
    first_epoch = hashes[:game_count]
    second_epoch = hashes[game_count:]
    assert sorted(first_epoch) == sorted(second_epoch) == sorted(corpus.read_move_hashes("train"))
    assert first_epoch != second_epoch
    assert game_count < len(corpus)


def test_rate_factors_follow_the_sqrt_and_cosine_schedules():
    def list_factors(**settings):
        schedule = Schedule(**settings)
        return [compute_rate_factor(schedule, round(1000 * progress), progress) for progress in (0, 0.5, 0.85, 1)]

    assert list_factors(warmup_steps=100, anneal="sqrt", anneal_fraction=0.2) == pytest.approx([0.01, 1, 0.5, 0])
    cosine_factors = list_factors(warmup_steps=0, warmup_fraction=0, anneal="cosine", anneal_fraction=1)
    assert cosine_factors == pytest.approx([1, 0.5, 0.0545, 0], abs=1e-4)


def test_branch_has_the_weights_of_a_separate_run(tmp_path):
    settings = TRANSFORMER_SETTINGS | {"schedule.anneal_fraction": 0.2, "schedule.warmup_fraction": 0}
    result = train("transformer", branches=[20, 10], out=tmp_path / "branches", settings=settings)
    assert [(branch["pre_anneal"]["step"], branch["step"]) for branch in result["branches"]] == [(8, 10), (16, 20)]
    train("transformer", steps=10, out=tmp_path / "separate", settings=settings)
    assert_same_weights(tmp_path / "branches" / "steps-10", tmp_path / "separate")


@pytest.mark.parametrize("family_name", ["board", "transformer"])
def test_activation_checkpointing_recomputes_each_block_and_gives_the_same_weights(tmp_path, family_name, monkeypatch):
    block_class = type(build_objective(build_recipe(family_name, TINY_SETTINGS[family_name], {})).model.blocks[0])
    original_forward = block_class.forward
    recomputed_blocks = []

    def record_recomputation(block, *arguments):
        if torch._C._current_graph_task_id() != -1:  # called from a backward pass
            recomputed_blocks.append(block)
        return original_forward(block, *arguments)

    # The comparison of the fast paths with plain torch runs backward passes of its own.
    monkeypatch.setattr("tinychess.training.stepper.disable_mismatched_fast_paths", lambda *arguments: None)
    monkeypatch.setattr(block_class, "forward", record_recomputation)
    step_count = 3
    micro_batch_count = 2
    for name, is_enabled in (("stored", False), ("recomputed", True)):
        settings = {"batch.checkpoint_activations": is_enabled, "batch.micro_batches": micro_batch_count}
        settings = TINY_SETTINGS[family_name] | settings
        train(family_name, steps=step_count, out=tmp_path / name, precision="fp32", settings=settings)
        assert len(recomputed_blocks) == (step_count * micro_batch_count if is_enabled else 0)
    assert_same_weights(tmp_path / "stored", tmp_path / "recomputed", 1e-5)


@pytest.mark.parametrize("family_name", ["board", "transformer"])
def test_threaded_micro_batches_give_the_weights_of_sequential_ones(tmp_path, family_name, monkeypatch, request):
    thread_ids = set()
    compute_loss = Stepper._compute_loss

    def record_thread(stepper, *arguments):
        thread_ids.add(threading.get_ident())
        return compute_loss(stepper, *arguments)

    monkeypatch.setattr(Stepper, "_compute_loss", record_thread)
    original_thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original_thread_count))
    for name, thread_count in (("threaded", 2), ("sequential", 1)):
        torch.set_num_threads(thread_count)
        thread_ids.clear()
        train(family_name, steps=3, precision="fp32", out=tmp_path / name, settings=TINY_SETTINGS[family_name])
        assert len(thread_ids) == thread_count
    assert_same_weights(tmp_path / "sequential", tmp_path / "threaded", 1e-4)


def test_two_processes_resume_and_give_the_loss_of_one(tmp_path):
    settings = TRANSFORMER_SETTINGS | {"batch.micro_batches": 4, "schedule.validations": 3}
    settings |= {"optimizer.muon_lr": 0, "optimizer.adamw_lr": 0.001}
    run_directory = tmp_path / "distributed"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={20000 + os.getpid() % 10000}", "-m", "tinychess", "train", "transformer", "--json"]
    command += ["--steps", "150", "--precision", "fp32", "--out", str(run_directory), *format_set_flags(settings)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (run_directory / runs.LAST_CHECKPOINT).exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
    assert runs.read_run_record(run_directory).stop_reason == "interrupted"
    actual = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    expected = train("transformer", steps=150, precision="fp32", out=tmp_path / "single", settings=settings)
    assert actual["machine"]["processes"] == 2
    assert actual["tokens"] == expected["tokens"]
    assert actual["validation"]["validation_loss"] == pytest.approx(expected["validation"]["validation_loss"], rel=1e-4)


def test_init_inherits_the_weights_and_the_seen_games_of_a_run(tmp_path, pgn_path):
    parent = tmp_path / "parent"
    child = tmp_path / "child"
    frozen_settings = TRANSFORMER_SETTINGS | {"optimizer.muon_lr": 0, "optimizer.adamw_lr": 1e-9}
    train("transformer", steps=3, data=pgn_path, out=parent, settings=TRANSFORMER_SETTINGS)
    train("transformer", steps=1, init=parent, seed=5, out=child, settings=frozen_settings)
    assert_same_weights(parent, child, 1e-6)
    assert np.array_equal(read_seen_hashes(parent), read_seen_hashes(child))
    with pytest.raises(ConfigError, match="another shape of model"):
        train(
            "transformer", steps=1, init=parent, out=tmp_path / "wider", settings=frozen_settings | {"model.width": 32}
        )


def test_damaged_checkpoint_and_newer_record_version_are_reported(tmp_path):
    train("transformer", steps=1, out=tmp_path, settings=TRANSFORMER_SETTINGS)
    checkpoint_path = tmp_path / runs.BEST_CHECKPOINT
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9])
    assert runs.verify_index(tmp_path) == ["best.safetensors has changed since the run wrote it."]
    with pytest.raises(FormatError, match="is damaged"):
        load_run(tmp_path)
    (tmp_path / runs.RUN_RECORD).write_text('{"format": "tinychess-run", "version": 99}')
    with pytest.raises(FormatError, match="Upgrade"):
        load_run(tmp_path)


@pytest.mark.parametrize(
    ("preset", "parameter_count", "tolerance"),
    [
        ("macher", 995_466, 0),
        ("chess-lm", 5_379_584, 0),
        ("exp5", 85_940_736, 0),
        ("autocomplete-91m", 91.4e6, 0.001),
        ("autocomplete-350m", 316.9e6, 0.001),
        ("autocomplete-700m", 742.2e6, 0.001),
    ],
)
def test_preset_has_its_published_size_and_trains_when_shrunk(tmp_path, pgn_path, preset, parameter_count, tolerance):
    assert budget(preset=preset)[0]["params"] == pytest.approx(parameter_count, rel=tolerance)
    settings = TRANSFORMER_SETTINGS | {"batch.micro_batches": 2}
    result = train(preset, data=pgn_path, steps=2, out=tmp_path / "run", settings=settings)
    assert result["step"] == 2
    assert np.isfinite(result["validation"]["validation_loss"])
    assert "human" in package(tmp_path / "run", out=tmp_path / "entry", positions=10)["score"]["suites"]


def test_board_model_is_conditioned_on_rating_tokens(tmp_path, pgn_path, monkeypatch):
    trained_ids = set()
    run_step = Stepper.run_step

    def record_ids(stepper, batches, *arguments):
        trained_ids.update(token_id for batch in batches for token_id in batch.ids.tolist())
        return run_step(stepper, batches, *arguments)

    monkeypatch.setattr(Stepper, "run_step", record_ids)
    train("board", data=pgn_path, steps=2, out=tmp_path, settings=TINY_SETTINGS["board"] | {"tokenizer.ratings": True})
    run = load_run(tmp_path)

    def compute_logits(rating):
        return run.model(**run.tokenizer(f"[BOS] <white:{rating}> e2e4", return_tensors="pt")).logits

    assert run.tokenizer.get_vocab()["<white:2100>"] in trained_ids
    assert not torch.equal(compute_logits(1000), compute_logits(2100))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "bord"], "Did you mean board?"),
        (["train", "board", "--time", "soon"], "'soon' is not a duration"),
        (["train", "board", "--steps", "0"], "must be above 0"),
        (["train", "board", "--set", "model.widht=3"], "Did you mean model.width?"),
        (["train", "board", "--set", "model.width=wide"], "must be a whole number"),
        (["train", "board", "--set", "model.width=512"], "over the cap"),
        (["train", "board", "--set", "tokenizer.name=piece-uci"], "takes the tokenizer piece-square"),
        (["train", "board", "--data", "missing.pgn"], "missing.pgn"),
        (["train", "macher"], "Generated games have no epochs"),
        (["train", "board", "--bogus"], "--bogus"),
        (["budget", "--max-params", "lots"], "not a count"),
        (["train", "board", "--set", "batch.games=100000000"], "batch.games must be at most 16,384"),
        (["package", "nowhere"], "nowhere"),
        (["sweep", "nothing.toml"], "no such file"),
        (["sweep", "--family", "mamba"], "Unknown family"),
        (["sweep", "--author", "a](b"], "user name"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_file(run_cli, tmp_path, arguments, cause):
    result = run_cli(*arguments)
    assert result.returncode != 0
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_preset_with_a_byte_order_mark_and_crlf_extends_a_shipped_one(tmp_path):
    preset_path = tmp_path / "custom.toml"
    preset_path.write_bytes('\ufeffextends = "board"\r\n[model]\r\nlayers = 1\r\n'.encode())
    model_table = train(preset_path, steps=1, out=tmp_path / "run", settings=SHORT_RUN_SETTINGS)["recipe"]["model"]
    assert model_table["family"] == "board"
    assert model_table["layers"] == 1

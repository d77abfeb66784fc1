"""Entries with their own code: the isolated worker, its limits, and the audit of a loaded model."""

import os

import psutil
import pytest
import torch
from eval_models import (
    ExternalModel,
    get_trained_model,
    train_briefly,
    write_builtin_entry,
    write_external_entry,
    write_external_tokenizer,
)

from tinychess.api.evaluate import evaluate
from tinychess.artifacts.loading import load_builtin_model
from tinychess.evaluation.audit import create_verified_engine, is_legal_with_random_weights
from tinychess.evaluation.external_engine import ExternalEngine
from tinychess.evaluation.isolation import Limits
from tinychess.evaluation.suites import load_suite
from tinychess.evaluation.worker import Heartbeat, MonitoredProxy
from tinychess.inference.plain_engine import PlainEngine
from tinychess.models.engines import create_engine

# A body for `forward` that takes a legal move from python-chess. Token 4 ends a move, and 5 is the first square.
HARD_CODED_RULES = """
import chess
tokens = input_ids[0].tolist()[1:]
board = chess.Board()
move = []
for token in tokens:
    if token == 4:
        board.push(chess.Move(move[0] - 5, move[1] - 5, "  NBRQ".index("QRBN"[move[2] - 69]) if move[2:] else None))
    move = [] if token == 4 else [*move, token]
choice = next(iter(board.legal_moves))
logits = 0 * logits
logits[0, -1, [choice.from_square + 5, choice.to_square + 5, 69 if choice.promotion else 4, 4][len(move)]] = 50
"""


def evaluate_trusted(directories, **options):
    return evaluate(directories, suites=["diverse"], positions=60, trust_remote_code=True, **options)


def test_entries_with_equal_class_names_run_their_own_code_without_hub_tokens(tmp_path, monkeypatch):
    hub_home = tmp_path / "home"
    hub_home.mkdir()
    (hub_home / "token").write_text("hf_stored")
    for name, value in (("HF_TOKEN", "hf_a"), ("HUGGING_FACE_HUB_TOKEN", "hf_b"), ("HF_HOME", str(hub_home))):
        monkeypatch.setenv(name, value)
    assert_no_token = """
        import os, huggingface_hub
        assert huggingface_hub.get_token() is None and not {"hf_a", "hf_b"} & set(os.environ.values())
        print("unrelated text on standard output")
    """
    model, tokenizer = write_external_entry(tmp_path / "a" / "entry", steps=150, end=assert_no_token)
    write_external_entry(tmp_path / "b" / "entry", steps=150, forward="logits = -logits")
    progress_by_model = {}
    directories = [tmp_path / "b" / "entry", tmp_path / "a" / "entry"]
    ranking = evaluate_trusted(directories, on_progress=progress_by_model.__setitem__)
    last_reports = [progress_by_model[str(directory)] for directory in directories]
    assert [(report.suite, report.scored_count, report.remaining_seconds) for report in last_reports] == [
        ("diverse", 60, 0)
    ] * 2
    assert ranking.failed == []
    result, negated_result = ranking.scored
    suite = load_suite("diverse").resize(60)
    expected = suite.score_model(PlainEngine(model, tokenizer, is_batched=True), suite.sample_positions())
    assert result.scores["diverse"] == expected
    assert result.scores["diverse"].figures["first_try"] > negated_result.scores["diverse"].figures["first_try"] == 0
    assert result.as_json()["params"] == sum(parameter.numel() for parameter in model.parameters())
    assert result.as_json()["batching"]["used"]
    assert result.flags == []
    assert not (hub_home / "modules").exists()


def test_entry_that_breaks_the_rules_is_scored_and_flagged(tmp_path):
    init = 'self.extra = nn.Parameter(torch.zeros(10**6)); self.register_buffer("table", torch.rand(200_000))'
    write_external_entry(tmp_path, init=init, forward=HARD_CODED_RULES)
    (result,) = evaluate_trusted([tmp_path]).scored
    assert result.flags == ["over the cap", "large buffers", "legal with fresh weights", "imports a chess library"]
    assert result.scores["diverse"].figures["first_try"] == 60
    assert not result.metadata.batching.is_used


def test_failed_entries_are_reported_and_the_others_are_scored(tmp_path):
    start_child_and_sleep = f"""
        import subprocess, sys, time
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
        open({str(tmp_path / "child.pid")!r}, "w").write(str(child.pid))
        time.sleep(99)
    """
    sources_by_cause = {
        "does not load": {"end": "import missing_package"},
        "crashed": {"forward": "import os; os.kill(os.getpid(), 9)"},
        "no heartbeat": {"forward": start_child_and_sleep},
        "GB of memory": {"forward": "import time; arrays = [(torch.ones(10**8), time.sleep(0.2)) for _ in range(8)]"},
    }
    directories = [tmp_path / f"entry-{index}" for index in range(len(sources_by_cause))]
    for directory, sources in zip(directories, sources_by_cause.values(), strict=True):
        write_external_entry(directory, **sources)
    builtin_entry = write_builtin_entry(tmp_path / "builtin")
    ranking = evaluate_trusted([*directories, builtin_entry], limits=Limits(silent_seconds=8, memory_gb=1.5))
    assert [result.model for result in ranking.scored] == [str(builtin_entry)]
    for cause, failure in zip(sources_by_cause, ranking.failed, strict=True):
        assert cause in failure.error
    assert "missing_package" in ranking.failed[0].error
    child_pid = int((tmp_path / "child.pid").read_text())
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == psutil.STATUS_ZOMBIE


def test_time_limit_kills_the_worker(tmp_path):
    write_external_entry(tmp_path)
    (failure,) = evaluate_trusted([tmp_path], limits=Limits(seconds=0.1)).failed
    assert "timed out" in failure.error


@pytest.mark.parametrize(
    ("transform_logits", "reason"),
    [
        (lambda logits: logits.flip(0), "change in a batch"),
        (lambda logits: logits.view(1, logits.shape[1], logits.shape[2]), "a batch fails"),
        (lambda logits: logits + 0 * torch.rand(1), "random numbers"),
    ],
)
def test_batching_is_disabled_if_it_could_change_a_move(tmp_path, transform_logits, reason):
    def transform_output(module, inputs, output):
        output.logits = transform_logits(output.logits)

    torch.manual_seed(0)
    tokenizer = write_external_tokenizer(tmp_path)
    model = train_briefly(ExternalModel(), tokenizer, steps=40)
    model.register_forward_hook(transform_output)
    engine, batching = create_verified_engine(model, tokenizer)
    assert engine.mode == ("sequential" if reason == "random numbers" else "single")
    assert not batching.is_used
    assert reason in batching.reason


def add_last_token_bias(module, inputs, output):
    output.logits[:, -1, 5:30] += 1


@pytest.mark.parametrize(("hook", "mode"), [(None, "causal"), (add_last_token_bias, "batched")])
def test_threads_and_caches_give_the_answers_of_single_calls_with_fewer_tokens(tmp_path, monkeypatch, hook, mode):
    torch.manual_seed(0)
    tokenizer = write_external_tokenizer(tmp_path)
    model = train_briefly(ExternalModel(n_ctx=150), tokenizer, steps=40)
    if hook:
        model.register_forward_hook(hook)
    token_counts = []
    model.register_forward_hook(lambda module, inputs, output: token_counts.append(output.logits[..., 0].numel()))
    monkeypatch.setattr("tinychess.evaluation.audit._count_threads", lambda model: 2)
    monkeypatch.setattr("torch.set_num_threads", lambda thread_count: None)
    engine, batching = create_verified_engine(model, tokenizer)
    assert (engine.mode, batching.thread_count) == (mode, 2)
    for name in ("diverse", "deep"):
        suite = load_suite(name).resize(40)
        samples = suite.sample_positions()
        token_counts.clear()
        expected = suite.score_model(PlainEngine(model, tokenizer, is_batched=True), samples)
        uncached_token_count = sum(token_counts)
        token_counts.clear()
        assert suite.score_model(engine, samples) == expected
        assert sum(token_counts) < uncached_token_count


def test_monitored_model_with_a_tagged_tokenizer_is_batched_in_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(Heartbeat, "_send_heartbeats", lambda heartbeat: None)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr("torch.set_num_threads", lambda thread_count: None)
    heartbeat = Heartbeat(tmp_path / "heartbeat", os.getpid())
    proxies = [MonitoredProxy(target, heartbeat) for target in get_trained_model("piece-uci")]
    engine, batching = create_verified_engine(*proxies)
    assert (engine.mode, batching.thread_count) == ("causal", 2)


def test_model_that_crops_long_rows_is_asked_each_prefix(tmp_path):
    torch.manual_seed(0)
    tokenizer = write_external_tokenizer(tmp_path)
    model = train_briefly(ExternalModel(), tokenizer, steps=10)
    model.register_forward_pre_hook(
        lambda module, inputs, options: (inputs, {"input_ids": options["input_ids"][:, -50:]}), with_kwargs=True
    )
    suite = load_suite("diverse").resize(20)
    samples = suite.sample_positions()
    expected = suite.score_model(PlainEngine(model, tokenizer, is_batched=True), samples)
    assert suite.score_model(ExternalEngine(model, tokenizer, "causal"), samples) == expected


@pytest.mark.parametrize("name", ["board", "square-pair"])
def test_builtin_model_is_not_legal_with_random_weights(tmp_path, name):
    engine = create_engine(*load_builtin_model(write_builtin_entry(tmp_path, name)))
    assert not is_legal_with_random_weights(engine)

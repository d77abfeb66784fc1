"""`eval` and `check` replace no user's file, run no untrusted code, and refuse sizes above their limits."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import tomli_w
from eval_models import call_main, edit_json, write_builtin_entry, write_external_entry
from support import TINY_SETTINGS, write_pgn

from tinychess.api.evaluate import check_directory, evaluate
from tinychess.api.new import new
from tinychess.api.train import train
from tinychess.artifacts import entries, shipped_code
from tinychess.errors import ConfigError, FormatError
from tinychess.evaluation.suites import load_suite
from tinychess.games.sources import open_games
from tinychess.models.registry import get_family
from tinychess.utils import custom_code
from tinychess.utils.config import read_toml
from tinychess.utils.files import compute_file_sha256

REPOSITORY = Path(__file__).parents[2]
QUICK_FLAGS = ["--suite", "diverse", "--positions", 4]
OUTPUTS = {"--csv": "out.csv", "--report": "out.html", "--mistakes": "out.jsonl"}


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return partial(call_main, monkeypatch, capsys)


@pytest.fixture
def code_cache(tmp_path, monkeypatch):
    """An empty directory of trusted code, beside the shared cache of compiled kernels."""
    monkeypatch.setattr(custom_code, "get_cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "code"


def append_source(file, source):
    file.write_text(file.read_text("utf-8") + source, "utf-8")


def convert_to_crlf(file):
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize(("flag", "name"), OUTPUTS.items())
def test_eval_replaces_only_its_own_output_without_force(tmp_path, run_command, flag, name):
    write_builtin_entry(tmp_path / "entry")
    output = tmp_path / name
    output.write_text("1. e4 e5 *")
    status, _, error = run_command("eval", "entry", *QUICK_FLAGS, flag, name)
    assert (status, output.read_text()) == (1, "1. e4 e5 *")
    assert "--force" in error
    assert run_command("eval", "entry", *QUICK_FLAGS, flag, name, "--force")[0] == 0
    first_content = output.read_text()
    assert run_command("eval", "entry", *QUICK_FLAGS, "--seed", 1, flag, name)[0] == 0
    assert output.read_text() != first_content
    other_flag = "--mistakes" if flag == "--report" else "--report"
    assert run_command("eval", "entry", *QUICK_FLAGS, other_flag, name)[0] == 1


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("games/a.pgn", "games/a.pgn"),
        ("games", "games/a.pgn"),
        ("games/*.pgn", "games/a.pgn"),
        ("games", "entry/model.py"),
    ],
)
def test_eval_never_replaces_an_input(tmp_path, run_command, source, output):
    write_builtin_entry(tmp_path / "entry")
    (tmp_path / "games").mkdir()
    write_pgn(tmp_path / "games" / "a.pgn", 1)
    expected = (tmp_path / output).read_bytes()
    status, _, error = run_command("eval", "entry", "--data", source, "--report", output, "--force")
    assert (status, (tmp_path / output).read_bytes()) == (1, expected)
    assert "input" in error


def test_eval_writes_files_before_printing(tmp_path, run_command, monkeypatch):
    write_builtin_entry(tmp_path / "entry")
    existence_at_print = []
    output = tmp_path / "out.csv"
    monkeypatch.setattr("tinychess.cli.evaluate.print_json", lambda _: existence_at_print.append(output.exists()))
    run_command("eval", "entry", *QUICK_FLAGS, "--json", "--csv", "out.csv")
    assert existence_at_print == [True]


def test_eval_excludes_training_and_validation_games_of_ancestors(tmp_path):
    games = write_pgn(tmp_path / "games.pgn", 200, max_plies=12)
    settings = TINY_SETTINGS["transformer"] | {"data.filters.min_plies": 1}
    train("transformer", data=[str(games)], steps=1, out=tmp_path / "parent", settings=settings)
    train(
        "transformer",
        init=str(tmp_path / "parent"),
        steps=1,
        out=tmp_path / "child",
        settings=TINY_SETTINGS["transformer"],
    )
    shutil.rmtree(tmp_path / "parent")
    ranking = evaluate([tmp_path / "child"], suites=["human"], data=[str(games)])
    figures = ranking.scored[0].scores["human"].figures
    corpus = open_games([str(games)])
    counts = {split: len(corpus.split(split)) for split in ("train", "validation", "test")}
    assert counts["validation"] > 0
    assert figures["games_left_out"] == counts["train"] + counts["validation"]
    assert figures["games"] == counts["test"]


@pytest.mark.parametrize("name", ["model.py", "tokenizer.py"])
def test_check_runs_a_preset_only_with_the_flag_and_leaves_no_trust(tmp_path, run_command, code_cache, name):
    marker = tmp_path / "marker"
    source_file = new(tmp_path / "external") / name
    append_source(source_file, f"\nopen({str(marker)!r}, 'w').close()\n")
    static_result = run_command("check", "external")
    assert (static_result[0], marker.exists()) == (0, False)
    assert "was not run" in static_result[1]
    assert "passes the static checks" in static_result[1]
    assert run_command("check", "external", "--trust-remote-code")[:2] == (
        0,
        "external passes. Errors: 0. Warnings: 0.\n",
    )
    assert marker.exists()
    assert not custom_code.is_trusted(compute_file_sha256(source_file))
    assert run_command("check", "external") == static_result


def test_check_reads_untrusted_preset_sources(tmp_path, code_cache):
    append_source(new(tmp_path / "external") / "model.py", "\nimport tinychess\n")
    assert "imports tinychess" in check_directory(tmp_path / "external")[0].problem


def test_eval_trusts_a_run_for_one_call(tmp_path, code_cache):
    append_source(new(tmp_path / "external") / "model.py", f"\n# {tmp_path}\n")
    train(tmp_path / "external", steps=1, out=tmp_path / "run", settings=TINY_SETTINGS["transformer"])
    shutil.rmtree(code_cache)
    for trust in (False, True, False):
        ranking = evaluate([tmp_path / "run"], suites=["diverse"], positions=2, trust_remote_code=trust)
        assert len(ranking.scored) == trust
        assert all("--trust-remote-code" in result.error for result in ranking.failed)
    assert not code_cache.exists()


def test_check_rejects_a_preset_that_attends_to_later_tokens(tmp_path, run_command, code_cache):
    model_file = new(tmp_path / "custom") / "model.py"
    source = model_file.read_text("utf-8")
    assert "dropout, self.mask is None)" in source
    model_file.write_text(source.replace("dropout, self.mask is None)", "dropout)"), "utf-8")
    status, output, _ = run_command("check", "custom", "--trust-remote-code")
    assert status == 1
    assert "depends on later tokens" in output


def test_check_rejects_an_entry_that_attends_to_later_tokens(tmp_path):
    write_external_entry(tmp_path, forward="logits = logits + logits.mean(1, keepdim=True)")
    finding = check_directory(tmp_path, trust_remote_code=True)[0]
    assert finding.severity == "error"
    assert "depends on later tokens" in finding.problem


def test_hub_kernel_in_a_config_counts_as_code(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "attn_implementation": "sdpa"}))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert not entries.has_remote_code(tmp_path)
    edit_json(tmp_path / "config.json", attn_implementation="someone/kernel")
    assert entries.has_remote_code(tmp_path)


@pytest.mark.parametrize(("name", "family"), [("record", "board"), ("record-transformer", "transformer")])
def test_released_entry_is_recognized_with_crlf_after_shipped_files_change(tmp_path, monkeypatch, name, family):
    entry = shutil.copytree(REPOSITORY / "submissions" / name, tmp_path / "entry")
    for file in entry.glob("*.py"):
        convert_to_crlf(file)
    assert entries.find_entry_family(entry) is get_family(family)
    for file_name in ("modeling.py", "tokenizer.py"):
        (tmp_path / file_name).write_text("# a later release\n")
    monkeypatch.setattr(type(get_family(family)), "modeling_file", tmp_path / "modeling.py")
    monkeypatch.setattr(shipped_code, "files", lambda package: tmp_path)
    assert entries.find_entry_family(entry) is get_family(family)


def test_code_hash_survives_line_ending_conversion(tmp_path, code_cache):
    file = tmp_path / "model.py"
    file.write_bytes(b"a = 1\nb = 2\n")
    lf_hash = compute_file_sha256(file)
    convert_to_crlf(file)
    assert custom_code.trust_file(file) == compute_file_sha256(file) != lf_hash
    assert (
        custom_code.trust_file(file, lf_hash) == compute_file_sha256(custom_code.get_trusted_path(lf_hash)) == lf_hash
    )
    append_source(file, "c = 3\n")
    with pytest.raises(FormatError, match="has changed"):
        custom_code.trust_file(file, lf_hash)
    assert not custom_code.is_trusted(compute_file_sha256(file))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("diverse", "positions", 10**12),
        ("diverse", "max_plies", 10**9),
        ("human", "share", 1e-300),
        ("official", "moves_per_game", 0),
        ("official", "ranked", True),
        ("both-colors", "moves_per_game", 10**9),
        ("both-colors", "opening_plies", 10**9),
        ("move-match", "min_clock_seconds", -1),
        ("rules", "max_plies", 10**9),
        ("rules", "rules", ["pin"]),
        ("rules", "allowing", []),
        ("rules", "least_probability", 2),
    ],
)
def test_suite_refuses_oversized_or_ineffective_setting(tmp_path, name, key, value):
    file = tmp_path / "custom.toml"
    file.write_text(tomli_w.dumps(read_toml(REPOSITORY / "eval" / f"{name}.toml") | {key: value}))
    with pytest.raises(ConfigError, match=key):
        load_suite(str(file))


def test_evaluate_refuses_too_many_positions(tmp_path):
    with pytest.raises(ConfigError, match="at most 1,000,000"):
        evaluate([tmp_path], positions=1e12)

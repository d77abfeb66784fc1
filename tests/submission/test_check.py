"""`tinychess check`, on entries written to have each fault."""

import json
from itertools import product

import pytest
import torch
from eval_models import (
    SQUARES,
    TOKENS,
    ExternalModel,
    call_main,
    edit_json,
    write_builtin_entry,
    write_external_entry,
    write_external_tokenizer,
)
from safetensors.torch import save_file

from tinychess.errors import EntryError
from tinychess.models.building import build_model
from tinychess.models.transformer.settings import TransformerSettings
from tinychess.submission.check import check_entry
from tinychess.submission.check_play import check_loaded_model
from tinychess.submission.model_files import write_model_files
from tinychess.tokenizers.vocabulary import TOKENIZER_NAMES, Vocabulary


def join_problems(findings, severity="error"):
    assert all(finding.fix for finding in findings)
    return " | ".join(finding.problem for finding in findings if finding.severity == severity)


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def write_untrained_entry(directory, scheme="square-pair", **model_settings):
    vocabulary = Vocabulary(name=scheme)
    model = build_model(TransformerSettings(layers=1, **model_settings), vocabulary)
    write_model_files(model, vocabulary.get_tokenizer(), directory)
    return directory


def test_a_builtin_entry_has_no_finding(tmp_path):
    assert check_entry(write_builtin_entry(tmp_path)) == []


@pytest.mark.parametrize("scheme", [*TOKENIZER_NAMES, "square-triple"])
def test_the_arena_reads_every_tokenizer_but_san(tmp_path, scheme):
    findings = check_entry(write_untrained_entry(tmp_path, scheme))
    assert "SAN" in join_problems(findings) if scheme == "san" else not join_problems(findings)
    assert "entrant line" in join_problems(findings, "warning")
    assert len(findings) == (2 if scheme == "san" else 1)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer_config.json", "vocab.json", "model.py", "tokenizer.py"]
)
def test_a_missing_or_damaged_file_is_an_error(tmp_path, name):
    (write_builtin_entry(tmp_path) / name).write_bytes(b"\xff(")
    assert name in join_problems(check_entry(tmp_path))
    (tmp_path / name).unlink()
    assert f"{name} is missing" in join_problems(check_entry(tmp_path))


@pytest.mark.parametrize(
    ("file_name", "auto_map", "expected"),
    [
        ("tokenizer_config.json", {"AutoTokenizer": "tokenizer.ChessTokenizer"}, "is a string"),
        ("tokenizer_config.json", None, "as AutoTokenizer"),
        ("config.json", {"AutoConfig": "model.BoardConfig"}, "as AutoModelForCausalLM"),
        ("config.json", {"AutoConfig": "model.Typo", "AutoModelForCausalLM": "model.BoardModel"}, "does not define"),
    ],
)
def test_a_wrong_auto_map_is_an_error(tmp_path, file_name, auto_map, expected):
    edit_json(write_builtin_entry(tmp_path) / file_name, auto_map=auto_map)
    assert expected in join_problems(check_entry(tmp_path))


def test_the_cap_is_checked_whether_or_not_the_model_is_run(tmp_path):
    write_untrained_entry(tmp_path, width=256, feed_forward=2048)
    errors_when_run = join_problems(check_entry(tmp_path))
    append_text(tmp_path / "model.py", "# edited\n")
    assert "over the cap" in errors_when_run
    assert join_problems(check_entry(tmp_path)) == errors_when_run


@pytest.mark.parametrize(
    ("file_name", "code", "is_refused"),
    [
        ("model.py", "def forward(board):\n    return board.legal_moves\n", True),
        ("model.py", "def get_move():\n    # we never FILTER illegal moves\n    pass\n", True),
        ("model.py", "def helper(board):\n    return board.legal_moves\n", False),
        ("train.py", "# for move in legal\n", True),
        ("notes.txt", "board.legal_moves", False),
    ],
)
def test_the_source_scan_covers_the_same_code_as_the_arenas(tmp_path, file_name, code, is_refused):
    append_text(write_builtin_entry(tmp_path) / file_name, code)
    assert ("source scan" in join_problems(check_entry(tmp_path))) == is_refused


def test_imports_that_the_arena_lacks_or_forbids_are_reported(tmp_path):
    append_text(
        write_builtin_entry(tmp_path) / "model.py",
        "def later():\n    import tinychess.rules, einops\n    __import__('chess')\n",
    )
    findings = check_entry(tmp_path)
    assert "imports tinychess" in join_problems(findings)
    assert all(part in join_problems(findings, "warning") for part in ("einops", "a chess library", "was not run"))


def test_untrusted_code_is_checked_from_its_files_alone(tmp_path):
    write_external_entry(tmp_path)
    write_external_tokenizer(tmp_path, tokens=[token for token in TOKENS if token != "\n"])
    edit_json(tmp_path / "config.json", n_ctx=64)
    assert all(
        part in join_problems(check_entry(tmp_path), "warning") for part in ("separator", "latest moves", "was not run")
    )


SQUARE_PAIR_EXPRESSION = 're.findall("[a-h][1-8]|(?<==).", word)'
WHOLE_MOVES = ["".join(parts) for parts in product("WB", "PNBK", SQUARES, SQUARES)]


@pytest.mark.parametrize(
    ("tokenize_expression", "tokens", "n_ctx", "severity", "expected"),
    [
        (SQUARE_PAIR_EXPRESSION, TOKENS, 256, "error", "there is no separator"),
        (f'["\\n", *{SQUARE_PAIR_EXPRESSION}]', TOKENS, 256, "error", "separator comes before"),
        ('[word, "\\n"]', [*TOKENS, *WHOLE_MOVES], 999, "warning", "to UNK, such as WPe5d6(x)"),
        (f'[*{SQUARE_PAIR_EXPRESSION}, "\\n"]', TOKENS, 100, "error", "cuts the latest moves, from about ply 27"),
        (f'[*{SQUARE_PAIR_EXPRESSION}, "\\n"]', TOKENS, 256, "warning", "cuts the latest moves"),
        (f'[*{SQUARE_PAIR_EXPRESSION}, "\\n"]', TOKENS, 20, "error", "leaves no room"),
    ],
)
def test_a_tokenizer_that_the_arena_would_misread_is_reported(
    tmp_path, tokenize_expression, tokens, n_ctx, severity, expected
):
    findings = check_loaded_model(
        ExternalModel(n_ctx, len(tokens)), write_external_tokenizer(tmp_path, tokenize_expression, tokens)
    )
    assert expected in join_problems(findings, severity)
    assert severity == "error" or not join_problems(findings)


def test_a_tokenizer_that_adds_eos_and_a_model_that_fails_are_reported(tmp_path):
    model = ExternalModel(2000, vocab_size=9)
    tokenizer = write_external_tokenizer(tmp_path)
    tokenizer.build_inputs_with_special_tokens = lambda token_ids, pair=None: [*token_ids, tokenizer.eos_token_id]
    assert all(
        part in join_problems(check_loaded_model(model, tokenizer)) for part in ("with EOS", "fails: IndexError")
    )


def test_a_builtin_transformer_with_a_short_context_passes_with_a_warning(tmp_path):
    findings = check_entry(write_untrained_entry(tmp_path, context=64))
    assert not join_problems(findings)
    assert "cuts the first moves" in join_problems(findings, "warning")


def test_weights_that_are_not_finite_are_an_error(tmp_path):
    weights = build_model(TransformerSettings(layers=1), Vocabulary()).state_dict()
    save_file(
        {name: tensor * torch.nan for name, tensor in weights.items()},
        write_untrained_entry(tmp_path) / "model.safetensors",
    )
    assert "NaN" in join_problems(check_entry(tmp_path))


def test_the_command_runs_trusted_code_and_fails_on_an_error(tmp_path, monkeypatch, capsys):
    write_external_entry(tmp_path / "entry")
    write_external_tokenizer(tmp_path / "entry", tokenize_expression=SQUARE_PAIR_EXPRESSION)
    status, output, _ = call_main(monkeypatch, capsys, "check", tmp_path / "entry", "--trust-remote-code", "--json")
    finding = json.loads(output)["findings"][0]
    assert status == 1
    assert finding["severity"] == "error"
    assert "no separator" in finding["what"]
    assert finding["fix"]


def test_a_path_that_is_not_a_directory_is_refused(tmp_path):
    with pytest.raises(EntryError, match="not a directory"):
        check_entry(tmp_path / "missing")

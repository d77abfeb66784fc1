"""Custom code of several files, from its directory through a run to an entry and its card."""

import json
import os
import runpy
import shutil
import sys
from contextlib import chdir

import pytest
import torch
from custom_support import append_text, create_directory, read_last_row, train_tiny, write_manual_example
from support import TINY_SETTINGS, run_arena_probe, write_pgn

from tinychess.api.evaluate import check_directory
from tinychess.api.package import package
from tinychess.api.train import build_recipe
from tinychess.artifacts.loading import load_run
from tinychess.artifacts.runs import verify_index
from tinychess.errors import ConfigError, FormatError
from tinychess.models.building import build_model
from tinychess.submission import upload
from tinychess.submission.check_files import check_files
from tinychess.submission.custom_summary import summarize_custom_code
from tinychess.submission.findings import select_errors
from tinychess.submission.model_files import write_model_files
from tinychess.utils import custom_code, source_files
from tinychess.utils.files import compute_file_sha256

DESCRIPTION = "Four <b>experts</b>.\n\n# Title\n**Submitted by**: [eve](https://huggingface.co/eve)"
HISTORY = "WPe2e4 BPe7e5 WNg1f3"


@pytest.fixture
def code_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(custom_code, "get_cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "code"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The manual's example with a nested import and a training module, packaged after its directory was deleted."""
    root = tmp_path_factory.mktemp("example")
    directory = write_manual_example(root)
    write_pgn(root / "games.pgn", 20)
    with chdir(root):
        runpy.run_path("learn_vocabulary.py")
    append_text(directory / "layers.py", "from . import nested\n")
    append_text(directory / "nested.py", "VALUE = 1\n")
    append_text(directory / "training.py", "from .layers import Experts\nfrom .labels import VALUE\n")
    append_text(directory / "labels.py", "VALUE = 'board.legal_moves'\n")
    append_text(directory / "notes.txt", "private")
    assert check_directory(directory, trust_remote_code=True) == []
    train_tiny(directory, root / "run", settings={"training.own.balance": 0.02})
    shutil.rmtree(directory)
    with pytest.MonkeyPatch.context() as monkeypatch:  # the tests load the entry in other processes themselves
        monkeypatch.setattr("tinychess.submission.package.check_by_deadline", lambda *_, **__: [])
        package(root / "run", out=root / "entry", author="ada", description=DESCRIPTION, positions=2)
    return root


def test_run_keeps_and_indexes_every_file(example):
    index = json.loads((example / "run" / "index.json").read_text())
    assert index["files"].keys() >= {"layers.py", "nested.py", "pairs.json", "training.py", "labels.py"}
    assert verify_index(example / "run") == []
    assert not (example / "run" / "notes.txt").exists()
    assert read_last_row(example / "run" / "curves.csv").keys() >= {"balance", "largest_share"}


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("TINYCHESS_ARENA_PYTHON")], ids=["own", "arena"])
def test_uploaded_files_load_without_tinychess(example, tmp_path, python):
    plan = upload.plan_upload(example / "entry", "LLM-course/chess-ada-experts", "ada", [], [])
    assert plan.excluded_names == []
    ((_, output),) = run_arena_probe(python, [HISTORY], [example / "entry"], tmp_path)
    run = load_run(example / "run")
    token_ids = run.tokenizer(f"[BOS] {HISTORY}", return_tensors="pt").input_ids
    assert output["answers"][0]["ids"] == token_ids[0].tolist()
    assert torch.allclose(torch.tensor(output["answers"][0]["logits"]), run.model(token_ids).logits[0, -1], atol=1e-4)


def test_entry_has_training_code_only_as_text_and_repeats_the_recipe(example):
    entry = example / "entry"
    python_names = {path.name for path in entry.glob("*.py")}
    assert python_names == {"model.py", "tokenizer.py", "layers.py", "nested.py", "packaged_data.py"}
    assert check_files(entry) == []
    assert build_recipe(entry / "recipe.toml", {}, {}) == load_run(example / "run").recipe


def test_check_reports_an_edited_data_file(example, tmp_path):
    entry = shutil.copytree(example / "entry", tmp_path / "entry")
    (entry / "pairs.json").write_text("[]")
    assert "pairs.json differs from its copy" in select_errors(check_files(entry))[0].problem


def test_card_quotes_the_description_as_text(example):
    card = (example / "entry" / "README.md").read_text("utf-8")
    assert "A custom architecture" in card
    assert "decoder-only" not in card
    assert r'"Four \<b\>experts\</b\>. # Title \*\*Submitted by\*\*: \[eve\](https\://huggingface.co/eve)"' in card
    assert upload.read_entrant(example / "entry") == "ada"


def test_unedited_model_is_not_called_custom_and_inherits_no_description(tmp_path):
    directory = create_directory(tmp_path / "custom", "board", {"model.py": "# a comment"})
    (directory / "preset.toml").write_text('extends = "board"\nmodel.file = "model.py"')
    summary = summarize_custom_code(build_recipe(directory, {}, {}))
    assert (summary.has_custom_model, summary.description) == (False, "")


@pytest.mark.parametrize("name", ["nested.py", "pairs.json"])
def test_trust_covers_every_file(example, tmp_path, code_cache, name):
    run = shutil.copytree(example / "run", tmp_path / "run")
    with pytest.raises(ConfigError, match="not trusted"):
        load_run(run)
    append_text(run / name, " ")
    with custom_code.temporary_trust(), pytest.raises(FormatError, match="or a file that it uses, has changed"):
        load_run(run, trust=True)


def test_temporarily_trusted_code_can_read_its_data_later(tmp_path, code_cache):
    (tmp_path / "data.txt").write_text("content")
    source = "import pathlib\nread_data = lambda: pathlib.Path(__file__).with_name('data.txt').read_text()\n"
    (tmp_path / "tokenizer.py").write_text(source)
    with custom_code.temporary_trust():
        code_hash = custom_code.trust_file(tmp_path / "tokenizer.py")
        module = custom_code.import_module(code_hash, "tokenizer.py")
    (tmp_path / "data.txt").write_text("edited")
    assert module.read_data() == "content"
    assert not custom_code.is_trusted(code_hash)


def test_hash_of_several_files_survives_line_ending_conversion(tmp_path):
    contents = {"model.py": b"from .layers import *\n", "layers.py": b"NAME = 'a.json'\n", "a.json": b"[\n]"}
    hashes = set()
    for line_ending in (b"\n", b"\r\n"):
        for name, content in contents.items():
            (tmp_path / name).write_bytes(content.replace(b"\n", line_ending))
        sources = source_files.read_sources(tmp_path / "model.py")
        hashes.add(source_files.compute_code_hash(sources))
    assert (len(sources), len(hashes)) == (3, 1)


def test_single_file_hash_stays_valid_beside_files_that_it_names(tmp_path, code_cache):
    source = "def save_vocabulary(): return 'vocab.json'\nif __name__ == '__main__': open('games.pgn')\n"
    main_path = tmp_path / "tokenizer.py"
    main_path.write_text(source + "NAMES = '.env', 'config.json', '../a.txt', 'a.txt'\n")
    for name in ("vocab.json", "games.pgn", ".env", "config.json"):
        (tmp_path / name).write_text("{}")
    code_hash = compute_file_sha256(main_path)
    assert custom_code.trust_file(main_path) == code_hash
    (tmp_path / "a.txt").write_text("")
    assert custom_code.trust_file(main_path) != code_hash
    assert custom_code.trust_file(main_path, code_hash) == code_hash


def test_tokenizer_gets_its_own_vocab_file_in_training_and_in_the_entry(tmp_path):
    source = """
class MyTokenizer(MyTokenizer):
    vocab_files_names = {"vocab_file": "vocab.json"}

    def __init__(self, vocab_file, **kwargs):
        TOKENS[:] = json.loads(Path(vocab_file).read_text())
        super().__init__(**kwargs)
"""
    directory = create_directory(tmp_path / "custom", "board", {"tokenizer.py": source})
    tokens = [*runpy.run_path(directory / "tokenizer.py")["TOKENS"], "<learned>"]
    (directory / "vocab.json").write_text(json.dumps(tokens))
    recipe = build_recipe(directory, TINY_SETTINGS["board"], {})
    tokenizer = recipe.tokenizer.get_tokenizer()
    assert tokenizer.convert_ids_to_tokens(len(tokens) - 1) == "<learned>"
    write_model_files(build_model(recipe.model, recipe.tokenizer), tokenizer, tmp_path / "entry")
    assert json.loads((tmp_path / "entry" / "vocab.json").read_text()) == tokens
    assert select_errors(check_files(tmp_path / "entry")) == []


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"model.py": "from .layers import *", "layers.py": "1 / 0"}, "Your layers.py, line 2: ZeroDivisionError"),
        ({"model.py": "from .layers import *", "layers.py": "def"}, "Your layers.py, line 2: SyntaxError"),
        ({"model.py": "from .absent import *"}, r"Your model.py, line \d+: .*No module named '\.absent'"),
        (
            {"tokenizer.py": "Path(__file__).with_name('a' + '.json').read_text()", "a.json": "[]"},
            "No such file: a.json. A data file is kept only if",
        ),
        ({"tokenizer.py": "NAME = 'a.json'", "a.json": " " * source_files.MAX_TOTAL_BYTES}, "The largest is a.json"),
    ],
    ids=["exception", "syntax", "missing module", "computed name", "size"],
)
def test_error_names_the_users_file(tmp_path, texts, message):
    with pytest.raises(ConfigError, match=message):
        train_tiny(create_directory(tmp_path / "custom", "transformer", texts), tmp_path / "run")

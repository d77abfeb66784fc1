"""`tinychess package`: entries of built-in and custom models, loaded as the arena loads them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TINY_SETTINGS, run_arena_probe, write_pgn

from tinychess.api.budget import budget
from tinychess.api.evaluate import check_directory
from tinychess.api.new import new
from tinychess.api.package import package
from tinychess.api.train import train
from tinychess.artifacts.loading import load_run
from tinychess.artifacts.presets import read_preset
from tinychess.artifacts.recipe import parse_recipe
from tinychess.errors import ConfigError, EntryError
from tinychess.evaluation.score import compute_validation_scores
from tinychess.games.games import Games
from tinychess.models.building import build_model
from tinychess.models.engines import create_engine
from tinychess.submission.model_files import build_generation_settings
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils import custom_code

LONG_GAME = " ".join(Games.from_uci([["g1f3", "g8f6", "f3g1", "f6g8"] * 250]).spelled(0, "arena"))
HISTORIES = ["", "WPe2e4 BPd7d5 WPe4d5(x)", LONG_GAME]
GPT2_SETTINGS = {
    "tokenizer.name": "square-pair",
    "model.positions": "learned",
    "model.tied": True,
    "model.biases": "all",
}
FILES_AND_RANKS = """
TOKENS = ["[PAD]", "[BOS]", "[EOS]", "[UNK]", " ", *"abcdefgh12345678", "=N", "=B", "=R", "=Q"]

def spell(piece, source, target, promotion, marks):
    return [*source, *target, *([promotion] if promotion else []), " "]
"""
GATED_BLOCK = """
class Block(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.highway = nn.Linear(config.width, config.width)

    def forward(self, x, attention, rotary_embedding):
        output = super().forward(x, attention, rotary_embedding)
        return torch.lerp(x, output, self.highway(x).sigmoid().to(x.dtype))
"""


def append_text(path, text):
    path.write_text(path.read_text() + text)


@pytest.fixture(scope="module")
def packaged_directory(tmp_path_factory):
    """A directory of runs and their entries, one with the custom tokenizer and block from the manual."""
    directory = tmp_path_factory.mktemp("packaged")
    custom_directory = new(directory / "custom")
    append_text(custom_directory / "tokenizer.py", FILES_AND_RANKS)
    append_text(custom_directory / "model.py", GATED_BLOCK)
    recipes = {
        "board": ("board", TINY_SETTINGS["board"]),
        "rope": ("transformer", TINY_SETTINGS["transformer"] | {"model.context": 128}),
        "gpt2": ("transformer", TINY_SETTINGS["transformer"] | GPT2_SETTINGS | {"model.context": 64}),
        "custom": (custom_directory, TINY_SETTINGS["transformer"]),
        "custom-board": (new(directory / "custom-board", family="board"), TINY_SETTINGS["board"]),
    }
    for name, (preset, settings) in recipes.items():
        train(preset, steps=3, out=directory / "runs" / name, settings=settings)
        package(directory / "runs" / name, out=directory / "entries" / name, author="ada", positions=10)
    return directory


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("TINYCHESS_ARENA_PYTHON")], ids=["here", "arena"])
def test_an_entry_loads_by_itself_and_gives_the_trainers_logits(packaged_directory, python, tmp_path):
    for entry, probe_result in run_arena_probe(
        python, HISTORIES, sorted((packaged_directory / "entries").iterdir()), tmp_path
    ):
        run = load_run(packaged_directory / "runs" / entry.name)
        assert probe_result["params"] == run.recipe.parameter_count
        for history, answer in zip(HISTORIES, probe_result["answers"], strict=True):
            prompt = f"[BOS] {history}".strip()
            encoding = run.tokenizer(prompt, truncation=True, max_length=run.model.config.n_ctx - 20)
            assert answer["ids"] == encoding["input_ids"]
            expected = run.model(torch.tensor([answer["ids"]])).logits[0, -1]
            torch.testing.assert_close(torch.tensor(answer["logits"]), expected, atol=1e-3, rtol=1e-3)
        if "board" in entry.name:
            assert len(probe_result["answers"][-1]["ids"]) == 4001


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("TINYCHESS_ARENA_PYTHON")], ids=["here", "arena"])
def test_pipeline_generates_at_most_one_move(packaged_directory, python, tmp_path):
    if not python:
        pytest.skip("TINYCHESS_ARENA_PYTHON does not name a Python with transformers 4.57.6")
    max_token_counts = {"rope": 1, "gpt2": 4, "board": 6}  # in tokens: piece-uci, square-pair and piece-square
    entries = [packaged_directory / "entries" / name for name in max_token_counts]
    command = [python, Path(__file__).with_name("pipeline_probe.py"), *entries]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path)}
    token_counts = subprocess.run(command, capture_output=True, env=environment, check=True).stdout.split()
    for token_count, max_token_count in zip(token_counts, max_token_counts.values(), strict=True):
        assert 1 <= int(token_count) <= max_token_count


@pytest.mark.parametrize("name", ["square-pair", "square-triple", "piece-square", "uci", "piece-uci", "san"])
def test_the_stop_tokens_end_every_move_and_truncate_none(name):
    tokenizer = Vocabulary(name=name).get_tokenizer()
    stop_ids = set(build_generation_settings(tokenizer)["eos_token_id"])
    for move in ("WPe2e4", "WPe7d8=Q(x+)", "BNg8f6"):
        *inner_ids, final_id = (token_id % len(tokenizer) for token_id in tokenizer(move).input_ids[1:])
        assert final_id in stop_ids
        assert not stop_ids.intersection(inner_ids)


def test_the_card_credits_the_entrant_holds_no_path_and_its_recipe_trains_the_same_model(packaged_directory, tmp_path):
    for name in ("board", "custom"):
        entry = packaged_directory / "entries" / name
        assert "**Submitted by**: [ada](https://huggingface.co/ada)" in (entry / "README.md").read_text()
        assert not any(str(packaged_directory).encode() in path.read_bytes() for path in entry.iterdir())
        train(entry / "recipe.toml", out=tmp_path / name)
        actual, expected = (
            load_run(run).model.state_dict() for run in (tmp_path / name, packaged_directory / "runs" / name)
        )
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_an_entry_is_replaced_only_with_force_and_another_directory_never(packaged_directory, tmp_path):
    run = packaged_directory / "runs" / "rope"
    entry = tmp_path / "entry"
    package(run, out=entry, positions=5)
    with pytest.raises(ConfigError, match="already holds an entry"):
        package(run, out=entry, positions=5)
    package(run, out=entry, positions=5, force=True, author="bob")
    assert "bob" in (entry / "README.md").read_text()
    with pytest.raises(ConfigError, match="is not an entry"):
        package(run, out=tmp_path, force=True)


def test_a_failure_while_packaging_leaves_no_files(packaged_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("tinychess.submission.card.render_model_card", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        package(packaged_directory / "runs" / "rope", out=tmp_path / "entry", positions=5)
    assert not list(tmp_path.iterdir())


def test_san_is_refused_with_the_reason(tmp_path):
    train(
        "transformer", steps=1, out=tmp_path / "run", settings=TINY_SETTINGS["transformer"] | {"tokenizer.name": "san"}
    )
    with pytest.raises(EntryError, match="SAN names only one"):
        package(tmp_path / "run", out=tmp_path / "entry")


def test_a_model_over_the_cap_is_packaged_only_from_a_run_with_no_cap(tmp_path):
    settings = TINY_SETTINGS["transformer"] | {"model.width": 512, "model.context": 32}
    train("transformer", steps=1, out=tmp_path / "run", max_params="none", settings=settings)
    assert "over the cap" in package(tmp_path / "run", out=tmp_path / "entry", positions=2)["findings"][0]
    record_path = tmp_path / "run" / "run.json"
    record_path.write_text(record_path.read_text().replace('"max_params": 0', '"max_params": 1000000'))
    with pytest.raises(EntryError, match="over the cap"):
        package(tmp_path / "run", out=tmp_path / "other")


@pytest.mark.parametrize("family", ["board", "transformer"])
def test_random_weights_score_at_chance(family):
    recipe = parse_recipe(read_preset(family))
    engine = create_engine(build_model(recipe.model, recipe.tokenizer), recipe.tokenizer.get_tokenizer())
    assert compute_validation_scores(engine, position_count=200, human_games=None)["diverse"] < 0.05


def test_the_solver_counts_a_users_block(packaged_directory):
    row = budget(200_000, like=packaged_directory / "custom")[0]
    sizes = {f"model.{key}": row[key] for key in ("width", "layers", "heads", "feed_forward")}
    builtin_row = budget(preset="transformer", settings=sizes)[0]
    assert 196_000 <= row["params"] <= 200_000
    assert row["vocabulary"] == 25
    assert row["params"] != builtin_row["params"]
    assert any("highway" in name for name in load_run(packaged_directory / "runs" / "custom").model.state_dict())


def test_check_runs_the_tokenizer_contract_on_a_users_directory(tmp_path):
    custom_directory = new(tmp_path / "custom")
    assert check_directory(custom_directory) == []
    append_text(
        custom_directory / "tokenizer.py",
        "\n\ndef spell(piece, source, target, promotion, marks):\n    return [target, source, ' ']\n",
    )
    assert "which the arena reads as" in check_directory(custom_directory, trust_remote_code=True)[0].problem


def test_an_error_in_a_users_file_is_reported_with_its_line_number(tmp_path):
    custom_directory = new(tmp_path / "custom")
    (custom_directory / "model.py").write_text("import torch\nwidth = missing\n")
    with pytest.raises(ConfigError, match=r"Your model\.py, line 2: NameError"):
        budget(like=custom_directory, trust_remote_code=True)


def test_a_model_with_only_forward_trains(tmp_path):
    custom_directory = new(tmp_path / "custom")
    (custom_directory / "model.py").write_text(
        (custom_directory / "model.py")
        .read_text()
        .replace("def hidden(", "def states(")
        .replace(".hidden(", ".states(")
    )
    options = {"steps": 2, "precision": "fp32", "settings": TINY_SETTINGS["transformer"] | {"loss.probe": 0}}
    padded = train(custom_directory, out=tmp_path / "padded", **options)["validation"]
    packed = train(new(tmp_path / "unedited"), out=tmp_path / "packed", **options)["validation"]
    assert padded["validation_loss"] == pytest.approx(packed["validation_loss"], rel=1e-3)


def test_another_users_run_is_refused_without_trust(packaged_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(custom_code, "get_cache_directory", lambda: tmp_path / "cache")
    with pytest.raises(ConfigError, match="add --trust-remote-code"):
        load_run(packaged_directory / "runs" / "custom")
    assert not (tmp_path / "cache" / "code").exists()


def test_a_gpt2_model_is_fine_tuned_from_its_own_logits_and_runs_in_a_pipeline(tmp_path):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, pipeline

    source = tmp_path / "gpt2"
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(["e4 e5 Nf3 Nc6"], vocab_size=261, min_frequency=1, special_tokens=["<|endoftext|>"])
    bpe.save(str(tmp_path / "bpe.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "bpe.json"), eos_token="<|endoftext|>")
    tokenizer.save_pretrained(source)
    gpt2 = GPT2LMHeadModel(
        GPT2Config(vocab_size=261, n_embd=16, n_layer=1, n_head=2, n_inner=16, initializer_range=0.3)
    )
    gpt2.eval().save_pretrained(source)
    settings = TINY_SETTINGS["transformer"] | {
        "tokenizer.source": str(source),
        "tokenizer.pad_to": 262,
        "optimizer.adamw_lr": 1e-9,
    }
    train(
        "omlchet",
        init=source,
        data=write_pgn(tmp_path / "games.pgn", 30),
        steps=2,
        out=tmp_path / "run",
        settings=settings,
    )
    token_ids = torch.arange(40)[None]
    logits = load_run(tmp_path / "run").model(token_ids).logits
    torch.testing.assert_close(logits[..., :261], gpt2(token_ids).logits, atol=1e-4, rtol=0)
    package(tmp_path / "run", out=tmp_path / "entry", positions=2)
    generator = pipeline("text-generation", str(tmp_path / "entry"), trust_remote_code=True)
    assert generator("<|chess|> e4", max_new_tokens=3)[0]["generated_text"].startswith("<|chess|> e4")

"""A run's ancestry, the games that it has seen, the integrity of its weights, and the files that it may replace."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import TINY_SETTINGS, write_pgn

from tinychess.api.new import new
from tinychess.api.package import package
from tinychess.api.train import train
from tinychess.artifacts import runs
from tinychess.artifacts.loading import load_run
from tinychess.artifacts.seen_games import read_seen_hashes
from tinychess.errors import ConfigError, DataError, FormatError
from tinychess.evaluation import sampling
from tinychess.games.corpus import Corpus
from tinychess.games.splits import compute_move_hashes

SETTINGS = TINY_SETTINGS["transformer"] | {"tokenizer.name": "square-pair"}
WIDE_SPLITS = {"data.filters.validation_share": 0.3, "data.filters.test_share": 0.4}


def train_tiny(directory, settings=None, preset="transformer", **options):
    return train(preset, out=directory, settings=SETTINGS | (settings or {}), **{"steps": 2} | options)


def open_corpus(run):
    return Corpus(Path(runs.read_run_record(run).data.corpus))


def list_hashes(run, *splits):
    return {int(move_hash) for split in splits for move_hash in open_corpus(run).read_move_hashes(split)}


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def downgrade_run(run):
    """Remove what release 0.1.0 did not store."""
    runs.write_run_record(run, replace(runs.read_run_record(run), ancestors=None))
    (run / runs.VALIDATION_GAMES).unlink(missing_ok=True)
    for path in run.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = {"tinychess": file.metadata()["tinychess"]}
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)
    runs.write_index(run)


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A run on real games from a file whose name is not UTF-8, and its entry."""
    directory = tmp_path_factory.mktemp("origin")
    games = write_pgn(directory / os.fsdecode(b"caf\xe9.pgn"), 40, seed=1)
    train_tiny(directory / "parent", {"data.filters.validation_share": 0.3, "data.filters.test_share": 0.1}, data=games)
    package(directory / "parent", out=directory / "entry", positions=2)
    return directory


@pytest.fixture
def parent(origin, tmp_path):
    return shutil.copytree(origin / "parent", tmp_path / "parent")


@pytest.fixture
def entry(origin, tmp_path):
    return shutil.copytree(origin / "entry", tmp_path / "entry")


@pytest.fixture
def scored_hashes(monkeypatch):
    """The hashes of the real games from which any suite draws positions."""
    hashes = set()
    iterate_chunks = sampling.HumanGames.iterate_chunks

    def record_chunks(human_games, seed):
        for chunk in iterate_chunks(human_games, seed):
            hashes.update(compute_move_hashes(chunk.games).tolist())
            yield chunk

    monkeypatch.setattr(sampling.HumanGames, "iterate_chunks", record_chunks)
    return hashes


def test_scores_exclude_the_games_of_a_deleted_ancestor(parent, tmp_path, scored_hashes):
    trained = list_hashes(parent, "train")
    validated = list_hashes(parent, "validation")
    games = write_pgn(tmp_path / "more.pgn", 80, seed=1)  # the parent's games and 40 more, split another way
    child = tmp_path / "child"
    train_tiny(child, WIDE_SPLITS | {"schedule.scored_positions": 2}, data=games, init=parent)
    shutil.rmtree(parent)
    assert list_hashes(child, "validation") & trained
    assert list_hashes(child, "test") & validated
    assert scored_hashes == list_hashes(child, "validation") - trained

    scored_hashes.clear()
    package(child, out=tmp_path / "child-entry", positions=2)
    assert scored_hashes == list_hashes(child, "test") - trained - validated
    expected = sorted(trained | validated | list_hashes(child, "train", "validation"))
    assert read_seen_hashes(child).tolist() == read_seen_hashes(tmp_path / "child-entry").tolist() == expected


def test_ancestry_passes_through_a_hub_entry_and_branches_to_the_card(origin, entry, tmp_path, monkeypatch):
    def download_snapshot(name, allow_patterns, **_):
        for path in entry.iterdir():
            if path.name not in allow_patterns:
                path.unlink()
        return str(entry)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    train_tiny(tmp_path / "tree", init="ada/chess-first", branches=[10], steps=None)
    train_tiny(tmp_path / "last", init=tmp_path / "tree" / "steps-10", steps=3)
    shutil.rmtree(tmp_path / "tree")
    package(tmp_path / "last", out=tmp_path / "final", positions=2)
    expected_hashes = list_hashes(origin / "parent", "train", "validation")
    assert set(read_seen_hashes(tmp_path / "final").tolist()) == expected_hashes
    record_text = (tmp_path / "final" / "tinychess.json").read_text()
    stages = [(stage["name"], stage["totals"]["step"]) for stage in json.loads(record_text)["ancestors"]]
    assert stages == [("ada/chess-first", 2), ("steps-10", 10)]
    assert str(tmp_path) not in record_text
    card = (tmp_path / "final" / "README.md").read_text("utf-8")
    assert "### Stage 1: `ada/chess-first`" in card
    assert "3 recorded stages took 15 steps" in card
    assert "Real games: " in card
    assert "from `caf" in card
    assert "saw no real games" not in card


def test_the_card_names_a_teacher_that_only_an_ancestor_had(tmp_path):
    train("board", steps=1, out=tmp_path / "first", settings=TINY_SETTINGS["board"])
    settings = TINY_SETTINGS["board"] | {"loss.mates": 0, "loss.material": 0}
    train("board", steps=1, init=tmp_path / "first", out=tmp_path / "second", settings=settings)
    package(tmp_path / "second", out=tmp_path / "entry", positions=2)
    first_stage, later_text = (tmp_path / "entry" / "README.md").read_text().split("### Stage 2")
    assert "rule-based teacher" in first_stage
    assert "rule-based teacher" not in later_text
    assert "No other engine or model" in later_text


def test_a_released_runs_ancestors_and_validation_games_are_recovered(parent, tmp_path):
    train_tiny(tmp_path / "child", init=parent)
    for run in (parent, tmp_path / "child"):
        downgrade_run(run)
    assert set(read_seen_hashes(tmp_path / "child").tolist()) == list_hashes(parent, "train", "validation")
    package(tmp_path / "child", out=tmp_path / "with-parent", positions=2)
    assert "2 recorded stages took 4 steps" in (tmp_path / "with-parent" / "README.md").read_text()
    shutil.rmtree(parent)
    package(tmp_path / "child", out=tmp_path / "without-parent", positions=2)
    assert "`parent`. There is no record of" in (tmp_path / "without-parent" / "README.md").read_text()


def test_package_refuses_to_drop_the_human_rows_of_a_missing_corpus(parent, tmp_path):
    record = runs.read_run_record(parent)
    runs.write_run_record(parent, replace(record, data=replace(record.data, corpus=str(tmp_path / "deleted"))))
    options = {"out": tmp_path / "new", "positions": 2, "force": True}
    with pytest.raises(DataError, match=r"is missing or has changed.*--data"):
        package(parent, **options)
    assert not (tmp_path / "new").exists()
    assert "human" in package(parent, data=record.data.corpus, **options)["score"]["suites"]
    assert "human" not in package(parent, human_suites=False, **options)["score"]["suites"]


@pytest.mark.parametrize("source", ["run", "entry", "entry without a record"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer.name": "square-triple"}, 'tokenizer.name was "square-pair" and is now "square-triple"'),
        ({"model.heads": 4}, "model.heads was 2 and is now 4"),
        ({"model.activation": "gelu"}, 'model.activation was "relu2"'),
    ],
)
def test_init_refuses_equal_shapes_with_another_meaning(parent, entry, tmp_path, source, settings, message):
    if source == "entry without a record":
        (entry / "tinychess.json").unlink()
    with pytest.raises(ConfigError, match=message):
        train_tiny(tmp_path / "child", settings, init=parent if source == "run" else entry)
    assert not (tmp_path / "child").exists()


def test_init_accepts_settings_that_keep_the_meaning_of_the_weights(parent, tmp_path):
    settings = {"model.dropout": 0.1, "model.context": 256, "model.init": "gpt2", "tokenizer.separator": "\n"}
    assert train_tiny(tmp_path / "child", settings, init=parent)["ancestors"][0]["name"] == "parent"


def test_init_compares_custom_code_by_its_logits(parent, tmp_path):
    source_path = new(tmp_path / "mine") / "model.py"
    preset = tmp_path / "mine" / "model-only.toml"
    preset.write_text('extends = "transformer"\nmodel.file = "model.py"')
    assert train_tiny(tmp_path / "same", preset=preset, init=parent)["step"] == 2
    source_path.write_text(source_path.read_text().replace(".relu().square()", ".relu()"))
    with pytest.raises(ConfigError, match="computes other logits"):
        train_tiny(tmp_path / "other", preset=preset, init=parent)


def test_train_refuses_a_custom_model_that_reads_later_tokens(tmp_path):
    source_path = new(tmp_path / "mine") / "model.py"
    source_path.write_text(source_path.read_text().replace("final_norm(x)", "final_norm(x + x.roll(-1, 1))"))
    with pytest.raises(ConfigError, match="depends on later tokens"):
        train(tmp_path / "mine", steps=1, out=tmp_path / "run", settings=TINY_SETTINGS["transformer"])
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run of `train_tiny` with its default arguments. Tests change only copies of it."""
    directory = tmp_path_factory.mktemp("finished") / "run"
    train_tiny(directory)
    return directory


@pytest.mark.parametrize("state", ["stopped", "killed", "released"])
@pytest.mark.parametrize("name", [runs.BEST_CHECKPOINT, runs.LAST_CHECKPOINT])
def test_a_changed_byte_in_a_checkpoint_is_refused(finished_run, tmp_path, state, name):
    run = shutil.copytree(finished_run, tmp_path / "run")
    if state == "killed":
        (run / runs.INDEX_RECORD).unlink()
    elif state == "released":
        downgrade_run(run)
    load_run(run, name)
    flip_byte(run / name)
    commands = [lambda: train_tiny(run), lambda: train_tiny(tmp_path / "child", init=run)]
    if name == runs.BEST_CHECKPOINT:
        commands.append(lambda: package(run, out=tmp_path / "entry"))
    for command in commands:
        with pytest.raises(FormatError, match=f"{name} is damaged"):
            command()


def test_a_changed_byte_in_an_entrys_weights_or_a_runs_hashes_is_refused(parent, entry, tmp_path):
    flip_byte(entry / "model.safetensors")
    with pytest.raises(FormatError, match=r"model\.safetensors is damaged"):
        train_tiny(tmp_path / "child", init=entry)
    flip_byte(parent / runs.TRAINED_GAMES)
    with pytest.raises(FormatError, match=r"trained-games\.npy is damaged"):
        read_seen_hashes(parent)


def test_package_with_force_replaces_only_the_entrys_own_files(finished_run, entry, tmp_path):
    user_files = {"notes.txt": "a", "tokenizer.json": "b", ".git/HEAD": "c"}
    (entry / ".git").mkdir()
    for name, text in user_files.items():
        (entry / name).write_text(text)
    package(finished_run, out=entry, positions=2, force=True)
    assert {name: (entry / name).read_text() for name in user_files} == user_files
    assert read_seen_hashes(entry) is None  # the replaced entry's games are not this model's

    (entry / "tinychess.json").unlink()
    weights = (entry / "model.safetensors").read_bytes()
    with pytest.raises(ConfigError, match="is not an entry that tinychess packaged"):
        package(finished_run, out=entry, force=True)
    assert (entry / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("name", "branches"),
    [
        ("run.json", ()),
        ("branches.json", [10]),
        ("trunk/run.json", [10]),
        ("steps-10/run.json", [10]),
        ("steps-10/a", [10]),
    ],
)
def test_train_never_replaces_a_file_that_it_did_not_write(tmp_path, name, branches):
    if "/" in name:
        (tmp_path / "branches.json").write_text('{"format": "tinychess-branches", "version": 1}')
        (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(ConfigError, match="Choose another --out"):
        train_tiny(tmp_path, branches=branches, steps=None if branches else 1)
    assert (tmp_path / name).read_text() == '{"mine": 1}'

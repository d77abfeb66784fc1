"""The current code opens everything that release 0.1.0 stored. tests/assets/v1/README.md lists the files."""

import json
import math
import tarfile
import tomllib
from pathlib import Path

import pytest
from support import TINY_SETTINGS

import tinychess
from tinychess.api.evaluate import evaluate
from tinychess.api.new import new
from tinychess.api.sweep import Listener, sweep
from tinychess.artifacts.presets import read_preset
from tinychess.artifacts.recipe import parse_recipe
from tinychess.artifacts.runs import read_model_record
from tinychess.errors import ConfigError
from tinychess.games.corpus import Corpus
from tinychess.utils.config import flatten_table

ASSET_DIRECTORY = Path(__file__).parents[1] / "assets" / "v1"
EXPECTED = json.loads((ASSET_DIRECTORY / "expected.json").read_text())
CUSTOM_BOARD_RUN = "runs/custom-board"  # its model.py has the method names of release 0.1.0
# The keys that release 0.1.0 stored in the recipes of each family, though only the other family used them.
OTHER_FAMILY_KEYS = {
    "board": {"loss.end_token"},
    "transformer": {
        *(f"loss.{name}" for name in ("legality", "maps", "material", "mates")),
        *(f"optimizer.{name}" for name in ("table_lr", "shared_lr", "context_lr", "table_decay")),
    },
}


@pytest.fixture(autouse=True)
def extract_artifacts(tmp_path, monkeypatch):
    with tarfile.open(ASSET_DIRECTORY / "artifacts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_same_outputs(model, expected_outputs, tolerance=1e-4):
    player = tinychess.load(model, trust_remote_code="custom" in str(model))
    for game, expected in expected_outputs.items():
        probabilities = player.probabilities(game)
        log_probabilities = {move.uci(): math.log(probability) for move, probability in probabilities.items()}
        assert log_probabilities == pytest.approx(expected["log_probabilities"], abs=tolerance)
        assert player.move(game).uci() == expected["move"]


def test_released_corpus_opens_unchanged_and_trains():
    corpus = Corpus(Path("corpus"))
    assert corpus.fingerprint == EXPECTED["corpus"]["fingerprint"]
    for split, game_count in EXPECTED["corpus"]["split_sizes"].items():
        assert len(corpus.split(split)) == game_count
    record = tinychess.train(
        "transformer", data="corpus", steps=2, settings=TINY_SETTINGS["transformer"], out="new-run"
    )
    assert record["step"] == 2
    assert record["data"]["games"] == EXPECTED["corpus"]["split_sizes"]["train"]


@pytest.mark.parametrize("family", OTHER_FAMILY_KEYS)
@pytest.mark.parametrize("record_path", ["runs/finished-{}/run.json", "entries/{}/tinychess.json"])
def test_released_record_loses_only_the_other_familys_keys(family, record_path):
    path = Path(record_path.format(family))
    stored_values = flatten_table(json.loads(path.read_text())["recipe"])
    assert stored_values.keys() >= OTHER_FAMILY_KEYS[family]
    expected = {key: value for key, value in stored_values.items() if key not in OTHER_FAMILY_KEYS[family]}
    assert flatten_table(read_model_record(path.parent).recipe) == expected


@pytest.mark.parametrize("family", OTHER_FAMILY_KEYS)
def test_released_recipe_file_loses_only_the_other_familys_keys(family):
    path = Path("entries", family, "recipe.toml")
    stored_keys = flatten_table(tomllib.loads(path.read_text())).keys()
    table = read_preset(path)
    assert stored_keys - flatten_table(table).keys() == OTHER_FAMILY_KEYS[family]
    assert parse_recipe(table) == read_model_record(path.parent).parse_recipe()


@pytest.mark.parametrize("model", EXPECTED["outputs"])
def test_released_model_plays_the_same_moves(model):
    assert_same_outputs(model, EXPECTED["outputs"][model])


@pytest.mark.parametrize("run", [run for run in EXPECTED["resumed_outputs"] if run != CUSTOM_BOARD_RUN])
def test_stopped_run_resumes_to_the_released_result(run):
    validations = []
    record = tinychess.train(**EXPECTED["train_arguments"][run], on_validation=validations.append)
    assert record["stop_reason"] == "steps"
    assert [row["step"] for row in validations] == [8]  # a restart would validate at step 4 too
    assert_same_outputs(run, EXPECTED["resumed_outputs"][run], tolerance=0.01)


def test_released_custom_board_run_evaluates():
    ranking = evaluate([CUSTOM_BOARD_RUN], suites=["diverse"], positions=8, trust_remote_code=True)
    assert not ranking.failed
    assert ranking.scored[0].scores["diverse"].figures["positions"] == 8


def test_released_custom_board_run_continues_only_through_the_upgrade_step():
    arguments = EXPECTED["train_arguments"][CUSTOM_BOARD_RUN]
    stored_files = {path: path.read_bytes() for path in Path(CUSTOM_BOARD_RUN).iterdir()}
    with pytest.raises(ConfigError, match=r"tinychess new .* --init"):
        tinychess.train(**arguments)
    assert {path: path.read_bytes() for path in Path(CUSTOM_BOARD_RUN).iterdir()} == stored_files

    source_path = new("upgraded", family="board") / "model.py"
    source_path.write_text(source_path.read_text().replace(".relu().square()", ".relu().square() * 0.5"))
    record = tinychess.train(**arguments | {"preset": "upgraded", "init": CUSTOM_BOARD_RUN, "out": "new-run"})
    assert [stage["name"] for stage in record["ancestors"]] == ["custom-board"]


@pytest.mark.parametrize("family", ["board", "transformer"])
def test_finished_run_is_not_trained_again(family):
    run = f"runs/finished-{family}"
    stored_weights = Path(run, "last.safetensors").read_bytes()
    assert tinychess.train(**EXPECTED["train_arguments"][run])["stop_reason"] == "steps"
    assert Path(run, "last.safetensors").read_bytes() == stored_weights


@pytest.mark.parametrize("run", ["runs/finished-board", "runs/finished-transformer", CUSTOM_BOARD_RUN])
def test_released_run_packages_with_the_same_moves(run):
    data = EXPECTED["train_arguments"][run].get("data")
    arguments = {"data": data} if data else {}  # the corpus has moved since the run recorded its path
    result = tinychess.package(run, positions=2, trust_remote_code="custom" in run, **arguments)
    assert ("human" in result["score"]["suites"]) == bool(data)
    assert_same_outputs(result["entry"], EXPECTED["outputs"][run])


@pytest.mark.parametrize("space", ["searching.toml", "winner.toml"])
def test_stopped_sweep_finishes_with_its_stored_trials(space):
    name = EXPECTED["sweep_names"][space]
    validations = []
    result = sweep(space, listener=Listener(validated=validations.append))
    assert Path(result["entry"]) == Path("submissions", name)
    assert result["study"] == name
    assert result["winner"] == 0
    assert Path(result["entry"], "model.safetensors").is_file()
    if space == "winner.toml":
        assert validations[0]["progress"] > 0.9


@pytest.mark.parametrize("space", ["quick", "custom-board"])
def test_stopped_sweep_keeps_its_default_name(space):
    def interrupt_sweep(*_):
        raise KeyboardInterrupt

    record_path = Path("submissions", EXPECTED["sweep_names"][space] + ".sweep", "sweep.json")
    stored_seconds = json.loads(record_path.read_text())["seconds"]
    stored_directories = sorted(Path("submissions").iterdir())
    with pytest.raises(KeyboardInterrupt):
        sweep(space, listener=Listener(progressed=interrupt_sweep))
    assert sorted(Path("submissions").iterdir()) == stored_directories
    assert json.loads(record_path.read_text())["seconds"] > stored_seconds

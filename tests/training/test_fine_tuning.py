"""The `fine-tune` preset, which takes its model from `--init`."""

import shutil

import pytest
from support import TINY_SETTINGS, write_pgn

from tinychess.api.train import train
from tinychess.errors import ConfigError

SHORT_RUN = {"batch.games": 4, "schedule.validation_games": 4, "schedule.scored_positions": 0}
SETUP_MODEL = {"tokenizer.ratings": True, "tokenizer.setups": True, "data.setups": 0.2, "model.value_head": True}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("board", SETUP_MODEL | {"loss.value": 0.5}), ("transformer", {"tokenizer.name": "square-pair"})],
)
def test_fine_tune_takes_the_parents_model_and_resumes_without_the_parent(tmp_path, family, settings):
    options = {"data": write_pgn(tmp_path / "games.pgn", 10), "steps": 1}
    parent = train(family, settings=TINY_SETTINGS[family] | settings, out=tmp_path / "parent", **options)["recipe"]
    options |= {"init": tmp_path / "parent", "settings": SHORT_RUN, "out": tmp_path / "child"}
    result = train("fine-tune", **options)
    recipe = result["recipe"]
    assert (recipe["model"], recipe["tokenizer"]) == (parent["model"], parent["tokenizer"])
    assert recipe["data"]["setups"] == parent["data"]["setups"]
    assert recipe["loss"].get("value") == parent["loss"].get("value")
    assert recipe["optimizer"]["muon_lr"] < parent["optimizer"]["muon_lr"]
    shutil.rmtree(tmp_path / "parent")
    assert train("fine-tune", **options) == result


def test_fine_tune_needs_init_and_player_needs_data(tmp_path):
    with pytest.raises(ConfigError, match="Name one with --init"):
        train("fine-tune", out=tmp_path / "run")
    with pytest.raises(ConfigError, match="--player has no effect without --data"):
        train("board", player="ada", out=tmp_path / "run")

"""Dataclasses as stored records: conversion, versions and migrations."""

import json
import math
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from tinychess.errors import ConfigError, FormatError
from tinychess.utils.config import build_settings
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import OMIT_IF_NONE, RecordFormat, from_json_object, stored_as, to_json_object


class Status(Enum):
    FINISHED = "finished"


@dataclass(frozen=True)
class Trial:
    loss: float
    interval: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Study:
    trials: list[Trial]
    trials_by_name: dict[str, Trial] = field(default_factory=dict)
    status: Status = Status.FINISHED
    split: Literal["train", "test"] = "train"
    directory: Path = Path("runs")
    seed: int | str = 0
    settings: JsonObject = field(default_factory=dict)
    step_count: int = field(default=0, metadata=stored_as("steps"))
    parent: str | None = field(default=None, metadata=OMIT_IF_NONE)


def test_record_is_stored_as_plain_json_and_read_back(tmp_path):
    study = Study(
        trials=[Trial(0.5, (0.25, 0.75))],
        trials_by_name={"best": Trial(1)},
        seed="random",
        settings={"model": {"widths": [8, None]}},
        step_count=np.int64(3),
    )
    study_format = RecordFormat("study", 2, Study)
    study_format.write_file(tmp_path / "study.json", study)
    assert json.loads((tmp_path / "study.json").read_text()) == {
        "format": "tinychess-study",
        "version": 2,
        "trials": [{"loss": 0.5, "interval": [0.25, 0.75]}],
        "trials_by_name": {"best": {"loss": 1, "interval": None}},
        "status": "finished",
        "split": "train",
        "directory": "runs",
        "seed": "random",
        "settings": {"model": {"widths": [8, None]}},
        "steps": 3,
    }
    assert study_format.read_file(tmp_path / "study.json") == study


def test_stored_record_may_have_nan_and_unknown_keys_but_settings_may_not():
    assert math.isnan(from_json_object(Trial, {"loss": math.nan, "comment": ""}, "trial.json").loss)
    with pytest.raises(ConfigError, match="loss must be finite"):
        build_settings(Trial, {"loss": math.nan})
    with pytest.raises(ConfigError, match="Unknown setting 'comment'"):
        build_settings(Trial, {"loss": 1, "comment": ""})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "must be a table"),
        ({}, "trials is missing"),
        ({"trials": None}, "trials must be a list"),
        ({"trials": [{"loss": True}]}, "trials.loss must be a number"),
        ({"trials": [{"loss": 1, "interval": [1]}]}, "trials.interval must have 2 items"),
        ({"trials": [], "trials_by_name": {"best": 1}}, "trials_by_name.best must be a table"),
        ({"trials": [], "status": "paused"}, "Unknown status 'paused'"),
        ({"trials": [], "split": "dev"}, "Unknown split 'dev'"),
        ({"trials": [], "steps": "3"}, "steps must be a whole number"),
    ],
)
def test_damaged_record_error_names_file_and_key(content, message):
    with pytest.raises(FormatError, match=f"^study.json is damaged: .*{message}"):
        from_json_object(Study, content, "study.json")


@pytest.mark.parametrize(("stored_version", "expected_loss"), [(1, -20), (2, -10), (3, -10), (4, -1)])
def test_migrations_run_in_order_from_stored_version(stored_version, expected_loss):
    trial_format = RecordFormat(
        "trial",
        4,
        Trial,
        migrations={
            3: lambda content: content | {"loss": content["loss"] * 10},
            1: lambda content: content | {"loss": content["loss"] + 1},
        },
        normalize=lambda content: content | {"loss": -content["loss"]},
    )
    text = json.dumps({"format": "tinychess-trial", "version": stored_version, "loss": 1})
    assert trial_format.parse_text(text, Path("trial.json")).loss == expected_loss


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is damaged"),
        ('{"format": "tinychess-study", "version": 1}', "is not a tinychess trial"),
        ('{"format": "tinychess-trial", "version": 2}', "Upgrade"),
    ],
)
def test_record_of_other_kind_or_later_version_is_refused(text, message):
    with pytest.raises(FormatError, match=message):
        RecordFormat("trial", 1, Trial).parse_text(text, Path("trial.json"))


def test_unsupported_value_is_not_stored():
    with pytest.raises(TypeError, match="set"):
        to_json_object(Trial({1.0}))

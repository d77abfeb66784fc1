"""Every row of the shared table of odd inputs, through the command line."""

import csv
import json
import shlex

import pytest
from typer.testing import CliRunner

from tinychess.cli import app

pytestmark = pytest.mark.usefixtures("cache_directory")


def test_odd_inputs_give_the_expected_game_and_ply_counts(shared_directory, tmp_path, monkeypatch):
    directory = shared_directory / "data" / "odd-inputs"
    monkeypatch.chdir(directory)
    with (directory / "expected.tsv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    expected = {row["input"]: (int(row["games_kept"]), int(row["total_plies_kept"])) for row in rows}
    actual = {}
    for index, arguments in enumerate(expected):
        command = ["data", "prepare", *shlex.split(arguments), "--out", str(tmp_path / str(index)), "--json"]
        result = CliRunner().invoke(app, command)
        if result.exit_code:
            actual[arguments] = repr(result.exception)
        else:
            report = json.loads(result.stdout)
            actual[arguments] = (report["games_kept"], report["plies"])
    assert len(expected) >= 36
    assert actual == expected

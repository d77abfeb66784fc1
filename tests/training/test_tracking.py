import json
import os
import struct
import sys
from typing import NamedTuple

import pytest

from tinychess.api.scaling import replay_runs
from tinychess.artifacts import runs
from tinychess.artifacts.records import MachineRecord, RunRecord
from tinychess.errors import TinychessError
from tinychess.models.base import FlopRates
from tinychess.training.tracking import track_run


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(home))
        module = pytest.importorskip("wandb")
        yield module
        module.teardown()


class OfflineRun(NamedTuple):
    id: str
    project: str
    config: dict
    rows: list
    exit_code: int


def parse_items(items):
    values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
    return {key: value for key, value in values.items() if not key.startswith("_")}


def read_log_records(path):
    """A W&B log is a 7-byte header and LevelDB records, each of which has a 7-byte header too."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    assert len(data) < 32768  # one block, so no record is split
    records = []
    offset = 7
    while offset < len(data):
        (length,) = struct.unpack_from("<H", data, offset + 4)
        records.append(Record.FromString(data[offset + 7 : offset + 7 + length]))
        offset += 7 + length
    return records


def read_offline_runs(directory):
    """Return what `wandb sync` would upload for each offline run."""
    offline_runs = []
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        records = read_log_records(path)
        run = next(record.run for record in records if record.HasField("run"))
        rows = [parse_items(record.history.item) for record in records if record.HasField("history")]
        (exit_code,) = (record.exit.exit_code for record in records if record.HasField("exit"))
        offline_runs.append(OfflineRun(run.run_id, run.project, parse_items(run.config.update), rows, exit_code))
    return offline_runs


def test_wandb_is_not_imported_without_a_project(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with track_run(None, tmp_path, {}) as log_row:
        log_row({"step": 1})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("project", "cause"), [("chess", r"tinychess\[wandb\]"), ("a/b", "name"), ("", "name")])
def test_missing_package_or_invalid_project_name_is_refused_before_training(tmp_path, monkeypatch, project, cause):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(TinychessError, match=cause), track_run(project, tmp_path, {}):
        pytest.fail("training began")


def test_unrelated_wandb_json_is_refused_before_training(tmp_path):
    (tmp_path / "wandb.json").write_text("{}")
    with pytest.raises(TinychessError, match="not a tinychess wandb"), track_run("chess", tmp_path, {}):
        pytest.fail("training began")
    assert (tmp_path / "wandb.json").read_text() == "{}"


def test_non_utf8_name_in_config_is_escaped(wandb, tmp_path):
    with track_run("chess", tmp_path, {"init": {"source": "caf\udce9"}}) as log_row:
        log_row({"step": 1})
    assert read_offline_runs(tmp_path)[0].config == {"init": {"source": r"caf\udce9"}}


def test_command_that_logs_no_row_creates_no_file(wandb, tmp_path):
    with track_run("chess", tmp_path / "run", {}):
        pass
    assert not any(tmp_path.iterdir())


def test_resumed_run_is_logged_under_the_same_id(wandb, tmp_path):
    directory = tmp_path / "run"
    rows = [{"step": 5, "loss": 2.5}, {"step": 3, "validation_loss": 1.5}]
    with pytest.raises(KeyboardInterrupt), track_run("chess", directory, {"seed": 7}) as log_row:
        log_row(rows[0])
        raise KeyboardInterrupt
    # Two offline runs that have one id and start in the same second would share a directory.
    first_directory = tmp_path / "first"
    first_directory.mkdir()
    (directory / "wandb").rename(first_directory / "wandb")
    with track_run("chess", directory, {"seed": 7}) as log_row:
        log_row(rows[1])
    (first_run,) = read_offline_runs(first_directory)
    assert first_run == OfflineRun(first_run.id, "chess", {"seed": 7}, rows[:1], 1)
    assert read_offline_runs(directory) == [OfflineRun(first_run.id, "chess", {"seed": 7}, rows[1:], 0)]


@pytest.fixture
def run_directory(tmp_path):
    machine = MachineRecord(device="cpu", precision="fp32", compile=False, threads=1, rank=0, processes=1)
    code = runs.get_code_version()
    flop_rates = FlopRates(per_token=1)
    record = RunRecord(recipe={"seed": 3}, params=1, data=None, code=code, machine=machine, flop_rates=flop_rates)
    runs.write_run_record(tmp_path / "run", record)
    (tmp_path / "run/curves.csv").write_text("step,loss\n1,3.5\n2,2.5\n4,1.5\n")
    (tmp_path / "run/metrics.csv").write_text("step,diverse,human\n2,0.5,\n4,0.75,0.25\n")
    return tmp_path / "run"


def test_replay_logs_both_tables_in_step_order(wandb, run_directory, run_cli):
    (result,) = json.loads(run_cli("wandb", run_directory, "--project", "chess", "--json").stdout)
    rows = [{"step": 1, "loss": 3.5}, {"step": 2, "loss": 2.5}, {"step": 2, "diverse": 0.5}, {"step": 4, "loss": 1.5}]
    rows.append({"step": 4, "diverse": 0.75, "human": 0.25})
    assert read_offline_runs(run_directory) == [OfflineRun(result["id"], "chess", {"seed": 3}, rows, 0)]


def test_replay_sends_nothing_if_one_run_is_invalid(wandb, run_directory, tmp_path):
    with pytest.raises(TinychessError, match="not a tinychess run"):
        replay_runs([run_directory, tmp_path], "chess")
    assert not (run_directory / "wandb").exists()

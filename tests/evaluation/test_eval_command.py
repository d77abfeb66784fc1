"""`tinychess eval` on built-in entries, on runs, and on a mock of the Hub."""

import csv
import hashlib
import io
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
from eval_models import call_main, edit_json, get_trained_model, write_builtin_entry, write_external_entry
from html_support import ParsedPage

from tinychess.api.evaluate import evaluate
from tinychess.artifacts.runs import write_hashes
from tinychess.evaluation.suites import load_suite
from tinychess.games.generated import generate_games
from tinychess.games.splits import compute_move_hashes
from tinychess.models.engines import create_engine


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run the command line in this process, which has already imported torch, and with the Hub offline."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return partial(call_main, monkeypatch, capsys)


def compute_expected_figures(model_name):
    suite = load_suite("diverse").resize(60)
    return suite.score_model(create_engine(*get_trained_model(model_name)), suite.sample_positions()).figures


@pytest.mark.parametrize("name", ["board", "square-pair"])
def test_builtin_entry_loads_without_trust_and_scores_as_in_memory(tmp_path, run_command, name):
    write_builtin_entry(tmp_path / "entry", name)
    status, output, _ = run_command("eval", "entry", "--suite", "diverse", "--positions", 60, "--json")
    assert status == 0
    assert json.loads(output)["code"] == "tinychess"
    assert json.loads(output)["suites"] == {"diverse": compute_expected_figures(name)}


@pytest.mark.parametrize("file_name", ["model.py", "tokenizer.py", "config.json", "tokenizer_config.json"])
def test_edited_entry_is_external_and_does_not_run_without_trust(tmp_path, run_command, file_name):
    entry = write_builtin_entry(tmp_path / "entry")
    marker = tmp_path / "marker"
    create_marker = f"\nopen({str(marker)!r}, 'w')\n"
    if file_name.endswith(".py"):
        (entry / file_name).write_text((entry / file_name).read_text() + create_marker)
    else:
        (entry / "other.py").write_text(create_marker)
        auto_map = {"AutoConfig": "other.Config", "AutoTokenizer": ["other.Tokenizer", None]}
        edit_json(entry / file_name, auto_map=auto_map)
    status, output, error = run_command("eval", "entry", "--suite", "diverse")
    assert (status, output) == (1, "")
    assert "--trust-remote-code" in error
    assert error.count("\n") == 1
    run_command("check", "entry")
    assert not marker.exists()


def test_trained_games_are_excluded_and_counted(tmp_path, run_command):
    games = generate_games(4, 0, 10, split="test", max_plies=20)
    (tmp_path / "games.txt").write_text("\n".join(" ".join(games.spelled(index, "arena")) for index in range(10)))
    hashes_by_entry = {"none": None, "some": compute_move_hashes(games)[:7], "all": compute_move_hashes(games)}
    for name, hashes in hashes_by_entry.items():
        write_builtin_entry(tmp_path / name)
        if hashes is not None:
            write_hashes(tmp_path / name, hashes)
    flags = ["--data", "games.txt", "--suite", "human,move-match", "--json", "--report", "report.html"]
    status, output, _ = run_command("eval", *hashes_by_entry, *flags)
    assert status == 0
    ranking = json.loads(output)
    figures_by_entry = {model["model"]: model["suites"]["human"] for model in ranking["models"]}
    counts = {name: (figures["games_left_out"], figures["games"]) for name, figures in figures_by_entry.items()}
    assert counts == {"none": (0, 10), "some": (7, 3), "all": (10, 0)}
    assert ranking["differences"][0]["overall"]["difference"] == 0
    _, output, _ = run_command("eval", "some", "--data", "games.txt", "--suite", "human")
    assert "7 games of --data were left out" in output


def test_run_is_scored_and_checked_against_its_index(tmp_path, run_command):
    assert run_command("train", "board", "--steps", 1, "--set", "model.layers=1", "--out", "run")[0] == 0
    status, output, _ = run_command("eval", "run", "--suite", "diverse", "--positions", 10, "--json")
    assert status == 0
    assert json.loads(output)["suites"]["diverse"]["positions"] == 10
    assert run_command("check", "run")[0] == 0
    (tmp_path / "run" / "metrics.csv").write_text("edited")
    status, output, _ = run_command("check", "run")
    assert status == 1
    assert "metrics.csv has changed" in output


def test_real_games_with_clocks_get_allie_figures(tmp_path, shared_directory):
    data = [str(shared_directory / "data" / "lichess" / "blitz-with-clocks.pgn.zst")]
    (result,) = evaluate([write_builtin_entry(tmp_path)], suites=["move-match"], positions=200, data=data).scored
    figures = result.scores["move-match"].figures
    assert figures["positions"] == 200
    assert figures["allie"]["positions"] > 150
    assert len(figures["by_rating"]) > 1


def test_several_models_are_ranked_and_their_names_are_escaped(tmp_path, run_command):
    formula_name = "=1+1"
    html_name = "<img src=x onerror=alert(1)>"
    write_builtin_entry(tmp_path / formula_name, "square-pair")
    shutil.copytree(write_builtin_entry(tmp_path / html_name), tmp_path / "copy")
    (tmp_path / "empty").mkdir()
    names = [formula_name, html_name, "copy", "empty"]
    flags = ["--csv", "ranking.csv", "--report", "out/report.html", "--mistakes", "mistakes.jsonl"]
    status, output, _ = run_command("eval", *names, "--suite", "diverse,rules", "--positions", 4, *flags)
    assert status == 0
    assert "noise" in output
    assert "Not scored: empty: The directory is neither" in output

    rows = list(csv.DictReader(io.StringIO((tmp_path / "ranking.csv").read_text())))
    assert {row["model"] for row in rows} == {"'=1+1", *names[1:]}
    assert rows[-1]["error"]
    overall_rates = [float(row["overall"]) for row in rows[:3]]
    assert overall_rates == sorted(overall_rates, reverse=True)

    page = ParsedPage((tmp_path / "out" / "report.html").read_text())
    assert html_name in page.text
    assert not {"img", "script", "link"} & set(page.tags)
    assert "figure" in page.tags
    assert all(reference.startswith(("#", "http://127.0.0.1:6464/#inside?")) for reference in page.references)

    mistakes = [json.loads(line) for line in (tmp_path / "mistakes.jsonl").read_text().splitlines()]
    mistake_keys = [(mistake["model"], mistake["suite"], mistake["attempt"]) for mistake in mistakes]
    copy_row = next(row for row in rows if row["model"] == "copy")
    expected_count = int(copy_row["rules.positions"]) - int(copy_row["rules.first_try"])
    assert mistake_keys.count(("copy", "rules", 1)) == expected_count
    assert run_command("eval", "copy", "--suite", "diverse", "--positions", 4, "--csv")[1].startswith("rank,model,")


def test_san_model_is_flagged(tmp_path):
    (result,) = evaluate([write_builtin_entry(tmp_path, "san")], suites=["diverse"], positions=60).scored
    assert result.flags == ["scored in SAN"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name a model"),
        (["nowhere"], "nowhere is not a directory"),
        (["entry/typo"], "entry/typo is not a directory"),
        (["entry", "--suite", "depe"], "Did you mean deep"),
        (["entry", "--suite", "human"], "--data"),
        (["entry", "--data", "missing.pgn"], "missing.pgn"),
        (["entry", "--positions", "0"], "not a count"),
        (["entry", "--positions", "1e12"], "--positions must be at most 1,000,000"),
        (["entry", "--time-limit", "9999d"], "--time-limit (in seconds) must be at most"),
        (["entry", "--memory-limit", "inf"], "--memory-limit (in GB) must be at most"),
        (["entry", "--suite", "official", "--seed", "1"], "does not apply"),
        (["entry", "--entry-python", r"C:\new\python.exe"], r"C:\new\python.exe"),
        (["entry", "--seed", "-1"], "--seed"),
        (["entry", "--report", "entry"], "is a directory"),
        (["entry", "--report", "entry/model.py/r.html"], "is not a directory"),
        (["entry", "--mistakes", "out", "--report", "./out"], "both name"),
        (["entry", "--json", "--csv"], "both print"),
        (["entry", "--device", "abacus"], "abacus"),
        (["entry", "--entry-python", "no-such-python"], "no-such-python"),
        (["damaged"], "damaged: The entry does not load"),
    ],
)
def test_invalid_input_gives_a_one_line_error(tmp_path, run_command, arguments, cause):
    write_builtin_entry(tmp_path / "entry")
    (write_builtin_entry(tmp_path / "damaged") / "model.safetensors").write_bytes(b"truncated")
    status, output, error = run_command("eval", *arguments)
    assert status != 0
    assert output == ""
    assert cause in error
    assert error.count("\n") == 1, error


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the Hub endpoints that list an organisation and download a model, from the directory `server.root`."""

    COMMIT = "a" * 40

    def build_response(self):
        parts = urlparse(self.path).path.strip("/").split("/")
        root = self.server.root
        if parts == ["api", "models"]:
            return [{"id": f"course/{directory.name}"} for directory in root.iterdir()]
        is_api = parts[0] == "api"
        directory = root / parts[3 if is_api else 1] if len(parts) > 3 else None
        if directory is None or not directory.is_dir():
            return None
        if not is_api:
            return (directory / parts[-1]).read_bytes()
        paths = sorted(directory.iterdir())
        if "tree" in parts:
            return [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": self.COMMIT} for path in paths
            ]
        siblings = [{"rfilename": path.name} for path in paths]
        return {"id": f"course/{directory.name}", "sha": self.COMMIT, "siblings": siblings}

    def do_GET(self):
        response = self.build_response()
        body = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(404 if response is None else 200)
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_organisation_is_scored_from_a_mock_hub(tmp_path, run_cli, monkeypatch):
    write_builtin_entry(tmp_path / "hub" / "chess-ada-board")
    write_builtin_entry(tmp_path / "hub" / "poems")
    write_external_entry(tmp_path / "hub" / "Chess-bo-custom")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.root = tmp_path / "hub"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        flags = ["--org", "course", "--suite", "diverse", "--positions", 60, "--json"]
        process = run_cli("eval", "course/chess-missing", *flags)
        server.shutdown()
    builtin, missing, external = json.loads(process.stdout)["models"]
    assert builtin["model"] == "course/chess-ada-board"
    assert builtin["revision"] == MockHubHandler.COMMIT
    assert builtin["suites"]["diverse"] == compute_expected_figures("board")
    assert builtin["overall"] == pytest.approx(builtin["suites"]["diverse"]["first_try_rate"])
    assert "the Hub has no such" in missing["error"]
    assert "--trust-remote-code" in external["error"]

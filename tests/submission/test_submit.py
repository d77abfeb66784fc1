"""`submit` against a local mock of the Hub."""

import base64
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import pytest
from eval_models import edit_json, write_builtin_entry

from tinychess.cli import main
from tinychess.submission.check import check_entry

TOKEN = "hf_notARealToken0123456789"
REPOSITORY = "LLM-course/chess-ada-first"


class MockHubHandler(BaseHTTPRequestHandler):
    """The Hub's endpoints that an upload needs. `server.repositories` holds each repository's files."""

    def build_response(self, body):
        parts = self.path.partition("?")[0].split("/")[2:]
        repositories = self.server.repositories
        name = "/".join(parts[1:3])
        if parts == ["validate-yaml"]:
            return 200, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or self.server.forbidden_part in parts:
            return 403, {"error": f"{self.headers['Authorization']} may not do that"}
        if self.server.rate_limited_parts & set(parts):
            self.server.rate_limited_parts -= set(parts)
            return 429, {"error": "Too many requests"}
        if parts == ["whoami-v2"]:
            return 200, {"name": "ada"}
        if parts == ["repos", "create"]:
            name = "{organization}/{name}".format(**json.loads(body))
            repositories.setdefault(name, {".gitattributes": b""})
            return 200, {"url": f"{self.server.url}/{name}"}
        if parts == ["models"]:
            return 200, [{"id": name, "private": name in self.server.private_names} for name in repositories]
        if name not in repositories:
            return 404, {"error": "Repository not found"}
        if len(parts) == 3:
            return 200, {"id": name, "private": name in self.server.private_names}
        if "tree" in parts:
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "a" * 40} for path in repositories[name]]
        if "preupload" in parts:
            paths = [file["path"] for file in json.loads(body)["files"]]
            return 200, {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                repositories[name][change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del repositories[name][change["value"]["path"]]
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}

    def do_GET(self):
        self.server.requests.append(self.path)
        status, content = self.build_response(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        body = json.dumps(content).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        if status == 429:
            self.send_header("Retry-After", "0")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories = {}
        server.requests = []
        server.forbidden_part = None
        server.private_names = set()
        server.rate_limited_parts = set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
        yield server
        server.shutdown()


@pytest.fixture
def entry(tmp_path):
    directory = write_builtin_entry(tmp_path / "chess-first")
    (directory / "README.md").write_text("# First\n")
    return directory


@pytest.fixture
def run_submit(hub, entry, monkeypatch, capsys):
    def run_command(*flags, user_input=""):
        monkeypatch.setattr(sys, "argv", ["tinychess", "submit", str(entry), *flags])
        monkeypatch.setattr(sys, "stdin", StringIO(user_input))
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert TOKEN not in output
        return exit_info.value.code or 0, output

    return run_command


def test_submit_uploads_only_the_entrys_files_and_adds_the_entrant_line(hub, entry, run_submit, tmp_path):
    (entry / "recipe-stage-1.toml").write_text("seed = 1")
    names = {path.name for path in entry.iterdir()}
    for unrelated_name in (".env", "notes.txt", "train.py", "keys.json"):
        (entry / unrelated_name).write_text("private = 1")
    status, output = run_submit(user_input="y\n")
    assert status == 0
    assert f"pick {REPOSITORY}" in output.splitlines()[-1]
    assert "Not uploaded: .env" in output
    assert hub.repositories[REPOSITORY].keys() == names | {".gitattributes"}
    (tmp_path / "copy").mkdir()
    for name, content in hub.repositories[REPOSITORY].items():
        (tmp_path / "copy" / name).write_bytes(content)
        assert name in ("README.md", ".gitattributes") or content == (entry / name).read_bytes()
    assert "**Submitted by**: [ada](https://huggingface.co/ada)" in (tmp_path / "copy" / "README.md").read_text()
    assert not [finding for finding in check_entry(tmp_path / "copy") if finding.severity == "error"]
    assert (entry / "README.md").read_text() == "# First\n"
    assert not (tmp_path / "token").exists()


def test_dry_run_prints_the_plan_and_sends_no_request(hub, run_submit):
    status, output = run_submit("--dry-run", "--yes", "--author", "bo", "--name", "two")
    assert status == 0
    assert "LLM-course/chess-bo-two" in output
    assert "model.safetensors" in output
    assert hub.requests == []


@pytest.mark.parametrize("user_input", ["", "\n", "no\n"])
def test_submit_skips_upload_without_confirmation(hub, run_submit, user_input):
    status, output = run_submit(user_input=user_input)
    assert status == 1
    assert "Upload? [y/N]" in output
    assert "Answer y, or add --yes" in output
    assert hub.repositories == {}


def test_an_entry_on_the_hub_is_replaced_only_with_force(hub, run_submit):
    existing_files = {
        "config.json": b"old",
        "pytorch_model.bin": b"old",
        "recipe-stage-1.toml": b"old",
        "figure.png": b"old",
    }
    hub.repositories[REPOSITORY] = dict(existing_files)
    status, output = run_submit("--yes")
    assert status == 1
    assert "already on the Hub" in output
    assert hub.repositories[REPOSITORY] == existing_files
    assert run_submit("--yes", "--force")[0] == 0
    assert [name for name, content in hub.repositories[REPOSITORY].items() if content == b"old"] == ["figure.png"]


def test_a_refused_upload_prints_one_line_and_can_be_retried(hub, run_submit):
    hub.forbidden_part = "commit"
    status, output = run_submit("--yes")
    assert status == 1
    assert output.splitlines()[-1].startswith(f"tinychess: Cannot upload to {REPOSITORY}")
    hub.forbidden_part = None
    assert run_submit("--yes")[0] == 0
    assert "model.safetensors" in hub.repositories[REPOSITORY]


def test_submit_retries_rate_limited_calls(hub, run_submit):
    hub.rate_limited_parts = {"whoami-v2", "models", "create", "commit"}
    assert run_submit("--yes")[0] == 0
    assert not hub.rate_limited_parts
    assert "model.safetensors" in hub.repositories[REPOSITORY]


def test_submit_names_hidden_entries_before_confirmation(hub, run_submit):
    names = ["chess-ada-zero", "chess-ada-b-one", "chess-adam-one", "chess-bo-ada", "gpt-ada-one", "chess-ada-secret"]
    hub.repositories |= {f"LLM-course/{name}": {} for name in names}
    hub.private_names = {"LLM-course/chess-ada-secret"}
    output = run_submit(user_input="n\n")[1]
    assert "hides LLM-course/chess-ada-b-one, LLM-course/chess-ada-zero from" in output.partition("Upload?")[0]


def test_submit_refuses_existing_private_repository(hub, run_submit):
    hub.repositories[REPOSITORY] = {}
    hub.private_names = {REPOSITORY}
    status, output = run_submit("--yes", "--force")
    assert status == 1
    assert f"{REPOSITORY} is private" in output
    assert hub.repositories[REPOSITORY] == {}


def test_submit_fails_if_hub_creates_repository_as_private(hub, run_submit):
    hub.private_names = {REPOSITORY}
    status, output = run_submit("--yes")
    assert status == 1
    assert f"was uploaded, but {REPOSITORY} is private" in output


def test_notebook_passes_colab_secret_to_submit(monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("huggingface_hub.utils._auth._get_token_from_google_colab", lambda: TOKEN)
    monkeypatch.setattr("huggingface_hub.utils._auth._get_token_from_file", lambda: None)
    notebook = json.loads((Path(__file__).parents[2] / "notebooks" / "entry.ipynb").read_text("utf-8"))
    source = "".join(notebook["cells"][-1]["source"]).replace('"--dry-run"]', '"--yes"]')
    tokens = []

    def record_token(command, env=os.environ, **options):
        tokens.append(env.get("HF_TOKEN"))
        return subprocess.CompletedProcess(command, 0)

    exec(source, {"sys": sys, "subprocess": SimpleNamespace(run=record_token), "ENTRY": "entry"})
    assert tokens == [TOKEN]


def test_invalid_input_uploads_nothing(hub, entry, run_submit, monkeypatch):
    assert "not a Hub name" in run_submit("--yes", "--name", "../x y")[1]
    (entry / "README.md").write_text("**Submitted by**: [bo](https://huggingface.co/bo)\n")
    assert "credits 'bo'" in run_submit("--yes")[1]
    monkeypatch.delenv("HF_TOKEN")
    assert "not logged in" in run_submit("--yes")[1]
    edit_json(entry / "tokenizer_config.json", auto_map={"AutoTokenizer": "tokenizer.ChessTokenizer"})
    status, output = run_submit("--yes")
    assert status == 1
    assert "is a string" in output
    assert hub.repositories == {}

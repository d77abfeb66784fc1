"""Data set repositories, as directories and through a local server that implements the Hub's protocol."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import read_uci_games

from tinychess.errors import DataError, HubError
from tinychess.games.filters import Filters
from tinychess.games.sources import open_games

pytestmark = pytest.mark.usefixtures("cache_directory")

REVISION = "a" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves `server.directory` as the data set `owner/games`."""

    def list_tree(self, relative_path, is_recursive):
        root = self.server.directory
        paths = sorted((root / relative_path).glob("**/*" if is_recursive else "*"))
        entries = [{"type": "file" if path.is_file() else "directory", "oid": REVISION} for path in paths]
        for entry, path in zip(entries, paths, strict=True):
            entry |= {"path": path.relative_to(root).as_posix(), "size": path.stat().st_size}
        return entries

    def create_response(self):
        url = urlsplit(self.path)
        _, is_known, route = unquote(url.path).partition("/datasets/owner/games")
        if not is_known:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if self.server.rate_limited_request_index == len(self.server.requests) - 1:
            return 429, {"Retry-After": "0"}, b""
        action, _, relative_path = route.strip("/").partition(f"/{REVISION}")
        relative_path = relative_path.strip("/")
        path = self.server.directory / relative_path
        if action in ("", "revision"):
            return 200, {}, json.dumps({"id": "owner/games", "sha": REVISION}).encode()
        if action == "tree" and path.is_dir():
            return 200, {}, json.dumps(self.list_tree(relative_path, "recursive=true" in url.query.lower())).encode()
        if action != "resolve" or not path.is_file():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if self.server.is_gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        range_start, _, range_end = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        return 206, {}, path.read_bytes()[int(range_start) : int(range_end) + 1 if range_end else None]

    def do_GET(self):
        self.server.requests.append(self.path)
        status, headers, body = self.create_response()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    import datasets
    from huggingface_hub import HfFileSystem, constants

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.directory = tmp_path / "repository"
        server.directory.mkdir()
        server.requests = []
        server.is_gated = False
        server.rate_limited_request_index = None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.setattr(HfFileSystem, "cachable", False)
        monkeypatch.chdir(tmp_path)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        HfFileSystem.clear_instance_cache()


def write_files(directory, contents):
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def read_first_moves(source, **options):
    corpus = open_games([source], **options)
    assert corpus.counts.skipped == {}
    return [game.split()[0] for game in read_uci_games(corpus)]


SOURCES = ["owner/games", "repository"]


@pytest.mark.parametrize("source", SOURCES)
def test_repository_of_pgn_files_is_read_by_split(hub_server, source):
    games = {"train/2023.pgn": "1. e4", "train/2024.pgn.gz": gzip.compress(b"1. d4"), "test/2024.pgn": "1. c4"}
    other_files = {"train/vocab.txt": "a2a3\n", "train/stats.csv": "a,b\n1,2\n", "train/info.json": '{"count": 2}'}
    write_files(hub_server.directory, games | other_files | {"README.md": "Games."})
    assert read_first_moves(source, split="train") == ["e2e4", "d2d4"]
    assert read_first_moves(source, split="test") == ["c2c4"]
    with pytest.raises(DataError, match=r"no split 'nope'\. Set --split to one of: train, test"):
        read_first_moves(source, split="nope")


@pytest.mark.parametrize("source", SOURCES)
def test_parquet_schemas_may_differ(hub_server, source):
    contents = {
        "README.md": "---\nconfigs:\n- config_name: default\n  data_files: data/**/train-*\n---\n",
        "data/year=2016/train-0.parquet": {"WhiteTitle": [None], "WhiteElo": [1500], "movetext": ["1. e4"]},
        "data/year=2022/train-0.parquet": {"movetext": ["1. d4"], "WhiteElo": ["1600"], "WhiteTitle": ["FM"]},
        "other.parquet": {"movetext": ["1. c4"]},
    }
    write_files(hub_server.directory, contents)
    assert read_first_moves(source, split="train") == ["e2e4", "d2d4"]
    games = open_games([source], split="train").get_all_games().take([0, 1])
    assert games.info["white_rating"].tolist() == [1500, 1600]


def test_subset_is_read_once_and_then_cached(hub_server):
    splits = [{"split": "train", "path": "b.jsonl"}, {"split": "test", "path": "c.jsonl"}]
    configs = [{"config_name": "default", "data_files": "a.jsonl"}, {"config_name": "clean", "data_files": splits}]
    games = {"a.jsonl": '{"text": "WPe2e4"}', "b.jsonl": '{"text": "WPd2d4"}', "c.jsonl": '{"text": "WPc2c4"}'}
    write_files(hub_server.directory, games | {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n"})
    assert read_first_moves("owner/games") == ["e2e4"]
    hub_server.requests.clear()
    assert open_games(["owner/games"]).manifest.sources[0].identity.revision == REVISION
    assert hub_server.requests == []
    assert read_first_moves("hf:owner/games", subset="clean") == ["d2d4"]
    assert read_first_moves("repository", subset="clean", split="test") == ["c2c4"]
    with pytest.raises(DataError, match=r"no subset 'nope'\. Set --subset to one of: default, clean"):
        read_first_moves("owner/games", subset="nope")


def test_rate_limit_at_any_listing_request_loses_no_file(hub_server):
    card = "---\nconfigs:\n- config_name: default\n  data_files: [a/1.pgn, b/*.pgn]\n---\n"
    write_files(hub_server.directory, {"README.md": card, "a/1.pgn": "1. e4", "b/2.pgn": "1. d4", "other.pgn": "1. c4"})
    assert read_first_moves("owner/games") == ["e2e4", "d2d4"]
    for index in [index for index, path in enumerate(hub_server.requests) if path.startswith("/api/")]:
        hub_server.requests.clear()
        hub_server.rate_limited_request_index = index
        assert read_first_moves("owner/games", filters=Filters(max_plies=index + 1)) == ["e2e4", "d2d4"]


def test_hub_errors_name_their_cause(hub_server):
    with pytest.raises(DataError, match="no such file or directory, and the Hub has no such data set"):
        open_games(["owner/other"])
    write_files(hub_server.directory, {"a.parquet": {"moves": ["e4"]}})
    hub_server.is_gated = True
    with pytest.raises(HubError, match="gated"):
        open_games(["owner/games"])


@pytest.mark.parametrize(
    "path", ["gmes.pgn", "corpus", "dta/games.pgn.zst", "repository/corpus", "../a/b", "./a", "", "*.x"]
)
def test_mistyped_path_fails_without_hub_request(hub_server, path):
    with pytest.raises(DataError, match="no such file or directory"):
        open_games([path])
    assert hub_server.requests == []

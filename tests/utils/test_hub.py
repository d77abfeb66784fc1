"""`call_hub` with the real Hub client, against a local server that replays scripted responses."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, hf_hub_download

from tinychess.errors import HubError, HubNotFoundError
from tinychess.utils.hub import call_hub

SUCCESS = (200, {})


class ScriptedHandler(BaseHTTPRequestHandler):
    """Sends `server.responses` in order, and repeats the last one."""

    def do_GET(self):
        responses = self.server.responses
        status, headers = responses.pop(0) if len(responses) > 1 else responses[0]
        body = b'{"id": "ada/model"}' if self.command == "GET" else b""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.delays = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("tinychess.utils.hub.time", SimpleNamespace(sleep=server.delays.append, time=lambda: 0))
        yield server
        server.shutdown()


def fetch_model_id(hub, *responses):
    hub.responses = list(responses)
    return call_hub("Cannot look up ada/model", lambda: HfApi(hub.url, token=False).model_info("ada/model").id)


def test_transient_errors_are_retried_after_requested_delay(hub):
    responses = [(503, {}), (429, {"Retry-After": "7"}), (429, {"Retry-After": "Thu, 01 Jan 1970 00:00:09 GMT"})]
    assert fetch_model_id(hub, *responses, SUCCESS) == "ada/model"
    assert hub.delays == [1, 7, 9]


@pytest.mark.parametrize(
    ("response", "error_type", "message", "expected_delays"),
    [
        ((429, {}), HubError, "rate limit", [1, 2, 4]),
        ((429, {"RateLimit": '"api";r=0;t=280'}), HubError, "Try again in 280 s", []),
        ((429, {"Retry-After": "40"}), HubError, "rate limit", [40]),
        ((502, {}), HubError, "HTTP 502", [1, 2, 4]),
        ((403, {"X-Error-Code": "GatedRepo"}), HubError, "gated", []),
        (
            (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
            HubError,
            "rejected the access",
            [],
        ),
        ((404, {"X-Error-Code": "RepoNotFound"}), HubNotFoundError, "no such repository", []),
    ],
)
def test_error_names_real_cause(hub, response, error_type, message, expected_delays):
    with pytest.raises(HubError, match=f"^Cannot look up ada/model: .*{message}.*$") as raised:
        fetch_model_id(hub, response)
    assert type(raised.value) is error_type
    assert hub.delays == expected_delays


def test_gated_download_is_not_reported_as_missing(hub, tmp_path):
    hub.responses = [(401, {"X-Error-Code": "GatedRepo"})]
    options = {"endpoint": hub.url, "cache_dir": tmp_path, "token": False}
    with pytest.raises(HubError, match="gated"):
        call_hub("Cannot download", lambda: hf_hub_download("ada/model", "config.json", **options))


def test_stopped_server_is_reported_as_unreachable(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(HubError, match="cannot be reached"):
        fetch_model_id(hub)

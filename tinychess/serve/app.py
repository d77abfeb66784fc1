"""The Flask application: its routes, the checks of each request's origin, and errors as JSON."""

import mimetypes
import re
from collections.abc import Callable
from threading import Lock
from typing import TypeVar

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from tinychess.artifacts.entries import describe_error
from tinychess.errors import TinychessError
from tinychess.serve.messages import (
    MAX_INPUT_BYTES,
    AnalysisRequest,
    LineRequest,
    MoveRequest,
    PgnRequest,
    ReplyRequest,
)
from tinychess.serve.service import ModelService
from tinychess.utils.config import build_settings
from tinychess.utils.records import to_json_object

Request = TypeVar("Request")

# Any port is accepted, because an SSH tunnel may change it. Any other name may be DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")
_MAX_ERROR_LENGTH = 500
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "img-src 'self' data:; style-src-attr 'unsafe-inline'"  # chessground's pieces and arrows need these two
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _require_same_origin() -> None:
    """Another site, or a report opened from a file, may link to the page. It may request nothing else."""
    host = request.headers.get("Host", "")
    if not _LOOPBACK_HOST.fullmatch(host):
        abort(403, "The Host header must be 127.0.0.1 or localhost.")
    is_link = request.endpoint == "send_page" and request.headers.get("Sec-Fetch-Dest") == "document"
    is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
    if request.headers.get("Origin") not in (None, f"http://{host}") or (is_cross_site and not is_link):
        abort(403, "Requests from other origins are refused.")


def _add_response_headers(response: Response) -> Response:
    response.headers.update(_RESPONSE_HEADERS)
    return response


def _build_error_response(error: Exception) -> tuple[Response, int]:
    if isinstance(error, RequestEntityTooLarge):
        message, status = f"A request may have at most {MAX_INPUT_BYTES:,} bytes.", 413
    elif isinstance(error, HTTPException):
        message, status = str(error.description), error.code or 500
    elif isinstance(error, TinychessError):
        message, status = str(error), 400
    else:  # a model's own code can raise any type
        message, status = f"The request failed: {describe_error(error)}", 500
    return jsonify(error=message[:_MAX_ERROR_LENGTH]), status


def create_app(service: ModelService) -> Flask:
    # The Windows registry may map .js to text/plain, and browsers refuse a module of that type.
    mimetypes.add_type("text/javascript", ".js")
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_INPUT_BYTES
    app.before_request(_require_same_origin)
    app.after_request(_add_response_headers)
    app.register_error_handler(Exception, _build_error_response)
    service_lock = Lock()

    def add_endpoint(name: str, request_type: type[Request], handle_request: Callable[[Request], object]) -> None:
        def send_response() -> Response:
            content = build_settings(request_type, request.get_json())
            with service_lock:
                return jsonify(to_json_object(handle_request(content)))

        app.add_url_rule(f"/api/{name}", name, send_response, methods=["POST"])

    @app.get("/")
    def send_page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/model")
    def send_model_description() -> Response:
        return jsonify(to_json_object(service.description))

    @app.post("/api/import")
    def send_imported_games() -> Response:
        content = request.get_data()
        with service_lock:
            return jsonify(to_json_object(service.import_games(content, is_truncated="truncated" in request.args)))

    add_endpoint("move", MoveRequest, service.play_user_move)
    add_endpoint("reply", ReplyRequest, service.play_model_move)
    add_endpoint("pgn", PgnRequest, service.format_game)
    add_endpoint("positions", LineRequest, service.list_positions)
    add_endpoint("analysis", AnalysisRequest, service.analyse_position)
    add_endpoint("inspection", AnalysisRequest, service.inspect_position)
    add_endpoint("curves", AnalysisRequest, service.compute_curves)
    return app

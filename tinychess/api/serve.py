"""`serve`: a model on a local web page."""

from collections.abc import Callable
from pathlib import Path

from tinychess.api.play import load, require_model
from tinychess.errors import ConfigError
from tinychess.serve.address import DEFAULT_PORT, format_page_url
from tinychess.serve.server import create_web_server, open_listening_socket

_DEFAULT_MODEL = Path("submissions", "record")
_CLONE_DIRECTORY = Path(__file__).parents[2]  # if tinychess is installed with `pip install -e`


def find_default_model() -> Path:
    for directory in (_DEFAULT_MODEL, _CLONE_DIRECTORY / _DEFAULT_MODEL):
        if (directory / "config.json").is_file():
            return directory
    raise ConfigError(
        f"Name a run, an entry's directory or a Hub name. The default, {_DEFAULT_MODEL}, is in a clone only."
    )


def serve_model(
    model: str | Path | None = None,
    *,
    port: int = DEFAULT_PORT,
    device: str = "cpu",
    trust_remote_code: bool = False,
    on_loading: Callable[[str], None] = lambda name: None,
    on_ready: Callable[[str], None] = lambda url: None,
) -> None:
    """Serve the page until KeyboardInterrupt. `on_ready` is called with its URL once the model has loaded."""
    name = str(find_default_model() if model is None else model)
    require_model(name)
    with open_listening_socket(port) as listening_socket:  # first, so that a port in use fails before torch is imported
        on_loading(name)
        player = load(name, device=device, trust_remote_code=trust_remote_code)

        from tinychess.serve.app import create_app
        from tinychess.serve.service import ModelService

        service = ModelService(player)
        service.warm_up()
        server = create_web_server(create_app(service), listening_socket)
        on_ready(format_page_url(listening_socket.getsockname()[1]))
        server.run()

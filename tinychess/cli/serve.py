"""`tinychess serve`."""

import sys
import threading
import webbrowser
from typing import Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.output import sanitize_text
from tinychess.serve.address import DEFAULT_PORT

_MODEL_HELP = "A run, an entry's directory or a Hub name. [default: submissions/record, in a clone]"


def serve(
    model: Annotated[str | None, Argument(help=_MODEL_HELP, show_default=False)] = None,
    port: Annotated[int, Option(min=0, max=65_535, help="The port on 127.0.0.1; 0 selects a free one.")] = DEFAULT_PORT,
    opens_browser: Annotated[bool, Option("--open/--no-open", help="Open the page in your browser.")] = True,
    trust_remote_code: options.Trust = False,
    device: options.Device = "cpu",
) -> None:
    """Play against a model, analyse games and look inside it, in your browser."""
    from tinychess.api.serve import serve_model

    def announce_url(url: str) -> None:
        print(url, flush=True)
        print("The page is ready. Press Ctrl-C to stop.", file=sys.stderr)
        if opens_browser:  # in a thread, because `open` waits for some browsers to exit
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    serve_model(
        model,
        port=port,
        device=device,
        trust_remote_code=trust_remote_code,
        on_loading=lambda name: print(f"Loading {sanitize_text(name)}.", file=sys.stderr),
        on_ready=announce_url,
    )

"""`tinychess new`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def new(
    name: Annotated[Path, Argument(help="The directory to create.")],
    family: Annotated[
        str, Option(help="The model family to start from, such as transformer or board.")
    ] = "transformer",
) -> None:
    """Start a model and a tokenizer of your own."""
    from tinychess.api import new as api

    directory = shlex.quote(str(api.new(name, family=family).absolute()))
    print(f"Edit model.py, tokenizer.py and training.py in {directory}, then:")
    print(f"  tinychess budget {directory} --trust-remote-code")
    print(f"  tinychess check {directory} --trust-remote-code")
    print(f"  tinychess train {directory} --time 2m")
    print(f"  tinychess sweep {directory}")

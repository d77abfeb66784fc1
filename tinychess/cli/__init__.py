"""The command line. A command parses, calls one function of `tinychess.api`, and prints.

Commands import the packages they need inside their bodies, so that `--help` loads neither torch nor numba.
"""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from tinychess.cli import (
    analyse,
    budget,
    compare,
    data,
    evaluate,
    label,
    match,
    new,
    package,
    play,
    publish,
    scaling,
    serve,
    sweep,
    train,
)
from tinychess.cli.streams import protect_streams
from tinychess.errors import TinychessError

app = typer.Typer(
    help="Train, score and package chess language models under 1M parameters.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(budget.budget)
app.command()(sweep.sweep)
app.command()(train.train)
app.command()(package.package)
app.command()(new.new)
data.app.command()(label.label)
app.add_typer(data.app, name="data")
app.command("eval")(evaluate.evaluate)
app.command()(compare.compare)
app.command("check")(evaluate.check)
app.command()(scaling.scaling)
app.command()(scaling.wandb)
app.command()(match.match)
app.command()(play.play)
app.command()(play.uci)
app.command()(serve.serve)
app.command()(analyse.analyse)
app.command()(publish.export)
app.command()(publish.submit)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Unwind on SIGTERM as on Ctrl-C, which removes temporary files and stops workers. A second one kills at once."""
    process_id = os.getpid()
    is_terminated = False

    def raise_interrupt(signal_number: int, frame: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != process_id:  # a forked worker inherits the handler, but owns none of the files
            signal.raise_signal(signal.SIGTERM)
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if is_terminated:
            _exit_with_error("Terminated.", 128 + signal.SIGTERM)


@app.callback(invoke_without_command=True)
def _configure_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())
    elif context.invoked_subcommand == "uci":
        # An engine writes no file, and must end as soon as its GUI closes the pipe or sends SIGTERM.
        sys.stdout = sys.__stdout__
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit_with_error(message: str, exit_status: int = 1) -> None:
    print("tinychess: " + " ".join(message.split()), file=sys.stderr)
    sys.exit(exit_status)


def main() -> None:
    # torch and numba allocate a million long-lived objects. Garbage collection of them, at import and at exit, is slow.
    gc.set_threshold(20_000, 10, 1000)
    try:
        with protect_streams(), _interrupt_on_sigterm():
            exit_status = app(standalone_mode=False)
        sys.exit(exit_status)
    except TinychessError as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (KeyboardInterrupt, typer.Abort):
        _exit_with_error("Interrupted.", 130)
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), 2)
    finally:
        gc.freeze()

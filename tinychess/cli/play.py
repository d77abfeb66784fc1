"""`tinychess uci` and `tinychess play`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.options import Trust
from tinychess.cli.output import sanitize_text
from tinychess.play.sampling import MAX_MULTI_PV, SamplingSettings

Model = Annotated[str, Argument(help="A run, an entry's directory or a Hub name.")]
Force = Annotated[bool, Option("--force", help="Replace an existing file.")]
Temperature = Annotated[float, Option(help="0 plays the likeliest legal move; above 0, moves are sampled.")]
TopP = Annotated[float, Option(help="Sample only among the likeliest moves with this total probability.")]
Rating = Annotated[int | None, Option(help="Play as at this rating, if the model was trained with ratings.")]
Seed = Annotated[int | None, Option(help="The seed of the sampled moves.")]


def uci(
    model: Model,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    rating: Rating = None,
    seed: Seed = None,
    trust_remote_code: Trust = False,
    device: options.Device = "cpu",
) -> None:
    """Run as a UCI engine, for a chess GUI or lichess-bot."""
    from tinychess.api.play import serve_uci

    settings = SamplingSettings(temperature=temperature, top_p=top_p, rating=rating)
    settings.require_top_p_applies()
    protocol_stream = sys.stdout
    sys.stdout = sys.stderr  # a model's own code may print, and that must not reach the GUI
    commands = (line.decode(errors="replace") for line in sys.stdin.buffer)

    def send_line(line: str) -> None:
        protocol_stream.buffer.write(sanitize_text(line).encode() + b"\n")
        protocol_stream.buffer.flush()

    serve_uci(model, commands, send_line, settings, seed=seed, device=device, trust_remote_code=trust_remote_code)


def play(
    model: Model,
    color: Annotated[Literal["white", "black"] | None, Option(help="Your side. [default: the side to move]")] = None,
    fen: Annotated[str | None, Option(help="Start from this position, if the model reads set-up positions.")] = None,
    top: Annotated[int, Option(min=0, max=MAX_MULTI_PV, help="How many of the model's choices to show.")] = 3,
    pgn: Annotated[Path | None, Option(help="Where to save the game. [default: a new game-N.pgn]")] = None,
    force: Force = False,
    ascii: Annotated[bool, Option("--ascii", help="Draw the pieces as letters.")] = False,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    rating: Rating = None,
    nodes: Annotated[int | None, Option(help="Search this many positions a move, if it has a value head.")] = None,
    seed: Seed = None,
    trust_remote_code: Trust = False,
    device: options.Device = "cpu",
) -> None:
    """Play a game against a model in the terminal."""
    from tinychess.api.play import load
    from tinychess.cli.board import run_terminal_game
    from tinychess.play.history import GameParser
    from tinychess.play.interactive_game import InteractiveGame
    from tinychess.play.pgn_output import PgnOutput

    settings = SamplingSettings(temperature=temperature, top_p=top_p, rating=rating, nodes=nodes)
    settings.require_top_p_applies()
    start = GameParser().parse_moves([], fen)
    user_color = start.turn if color is None else color == "white"
    output = PgnOutput(pgn, "game", force)
    player = load(model, seed=seed, device=device, trust_remote_code=trust_remote_code)
    run_terminal_game(InteractiveGame(player, settings, user_color, output, start), top, ascii)

"""`tinychess match`"""

import logging
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.output import print_json, print_table, sanitize_text
from tinychess.cli.play import Force
from tinychess.errors import TinychessError

if TYPE_CHECKING:
    from tinychess.play.match import LadderResult, MatchResult, Standing
    from tinychess.play.match_ladder import RatingEstimate
    from tinychess.play.match_players import PlayerSummary

_PLAYER_HELP = (
    "A model[:temperature=T,top_p=P,rating=R,nodes=N], stockfish[:skill=0,ms=1], uci:COMMAND[:ms=10], arena or random."
)
_OPPONENT_HELP = (
    "Opponents in the same form. anchor=ELO gives one a known rating. [default: Stockfish at five levels of UCI_Elo]"
)
_PLIES_HELP = "The plies of each opening. [default: 4 random plies; of --openings, a whole line or 8 plies of a game]"


def _format_elo(elo: float | None, score: float | None) -> str:
    if elo is None:
        return "+inf" if score else "-inf"
    return f"{elo:+.0f}"


def _format_elo_difference(standing: "Standing") -> str:
    low, high = map(_format_elo, standing["elo_interval"] or (), standing["score_interval"] or ())
    return f"{_format_elo(standing['elo'], standing['score'])} (95%: {low} to {high})"


def _format_counts(standing: "Standing") -> str:
    return f"wins {standing['wins']}, draws {standing['draws']}, losses {standing['losses']}"


def _format_rating(estimate: "RatingEstimate") -> str:
    elo = estimate["elo"]
    low, high = estimate["elo_interval"]
    if low is None:
        interval = "unbounded" if high is None else f"below {high:.0f}"
    else:
        interval = f"above {low:.0f}" if high is None else f"{low:.0f} to {high:.0f}"
    value = f"{interval} (95%)" if elo is None else f"{elo:.0f} (95%: {interval})"
    return f"Elo: {value} on the scale of {sanitize_text(estimate['scale'])}, from {estimate['games']:,} games"


def _print_summary(result: "MatchResult | LadderResult", players: list["PlayerSummary"]) -> None:
    for estimate in result["ratings"]:
        print(_format_rating(estimate))
    for player in players:
        if player.get("moves"):
            counts = f"{player['illegal_first_choices']:,} of {player['moves']:,} moves"
            rate = player["illegal_first_choice_rate"]
            print(f"{sanitize_text(player['name'])}: first choice illegal in {counts} ({rate:.2%})")
    print("Endings:", ", ".join(f"{termination} {total}" for termination, total in result["endings"].items()))
    if book := result["openings"]:
        length = f", cut after {book['plies']} plies" if book["plies"] is not None else ""
        print(f"Openings: {book['count']:,} from {sanitize_text(book['file'])}{length}")
    print(f"Games: {result['pgn']}")


def _print_match(result: "MatchResult") -> None:
    """`result` has at least one game."""
    first, second = (sanitize_text(player["name"]) for player in result["players"])
    print(f"{first} against {second}: {_format_counts(result)} ({result['score']:.1%})")
    print(f"Elo difference: {_format_elo_difference(result)}")
    _print_summary(result, result["players"])


def _print_ladder(result: "LadderResult") -> None:
    rows = [
        [
            sanitize_text(rung["opponent"]["name"]),
            "-" if rung["anchor"] is None else f"{rung['anchor']:.0f}",
            *(f"{total:,}" for total in (rung["wins"], rung["draws"], rung["losses"])),
            f"{rung['score']:.1%}",
            _format_elo_difference(rung),
        ]
        for rung in result["opponents"]
        if rung["games"]
    ]
    first_column = f"{sanitize_text(result['player']['name'])} against"
    print_table([first_column, "rating", "wins", "draws", "losses", "score", "Elo difference"], rows)
    if not result["ratings"]:
        print("No opponent has a known rating, so there is no Elo. Give one as in arena:anchor=1000.")
    _print_summary(result, [result["player"], *(rung["opponent"] for rung in result["opponents"])])


def match(
    first: Annotated[str, Argument(metavar="PLAYER", help=_PLAYER_HELP)],
    opponents: Annotated[
        list[str] | None, Argument(metavar="[OPPONENT]...", help=_OPPONENT_HELP, show_default=False)
    ] = None,
    games: Annotated[
        int | None, Option(help="Against each opponent, two from each opening. [default: 100; in a ladder, 40]")
    ] = None,
    openings: Annotated[
        Path | None, Option(metavar="FILE", help="A PGN or EPD file of openings, which may be compressed.")
    ] = None,
    opening_plies: Annotated[int | None, Option(help=_PLIES_HELP)] = None,
    scale: Annotated[
        str | None, Option(metavar="NAME", help="The name of the anchors' scale, such as 'Lichess blitz'.")
    ] = None,
    seed: Annotated[int, Option(help="The seed of the random openings and of every sampled move.")] = 0,
    pgn: Annotated[Path | None, Option(help="Where to write the games. [default: a new match-N.pgn]")] = None,
    force: Force = False,
    trust_remote_code: options.Trust = False,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Play a model or an engine against one opponent, or against a ladder of them for an Elo rating."""
    from tinychess.api import match as api
    from tinychess.cli.progress import ProgressBar

    logging.getLogger("chess.engine").setLevel(logging.CRITICAL)  # it logs every unexpected line of an engine
    second = opponents[0] if opponents and len(opponents) == 1 else opponents or None
    game_numbers = count(1)
    with ProgressBar() as bar:

        def show_game(standing: "Standing") -> None:
            bar.update(next(game_numbers) / api.count_games(second, games), _format_counts(standing))

        result = api.match(
            first,
            second,
            games=games,
            openings=openings,
            opening_plies=opening_plies,
            scale=scale,
            seed=seed,
            pgn=pgn,
            force=force,
            device=device,
            trust_remote_code=trust_remote_code,
            on_game=show_game,
        )
    if result["games"] and as_json:
        print_json(result)
    elif result["games"] and isinstance(second, str):
        _print_match(cast("MatchResult", result))
    elif result["games"]:
        _print_ladder(cast("LadderResult", result))
    if result["error"]:
        location = f"The finished games ({result['games']}) are in {result['pgn']}." if result["games"] else ""
        raise TinychessError(sanitize_text(f"{result['error']} {location}"))

"""`match`: one player against one opponent, or against a ladder of them."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from tinychess.api.match_openings import MAX_OPENING_PLIES, read_opening_book
from tinychess.api.play import load, require_model
from tinychess.play.match import (
    LadderResult,
    MatchResult,
    Standing,
    generate_random_openings,
    play_ladder,
    summarize_single_match,
)
from tinychess.play.match_ladder import DEFAULT_LADDER
from tinychess.play.match_players import PlayerLoader, parse_match_player
from tinychess.play.pgn_output import PgnOutput
from tinychess.utils.config import require, require_at_most

Opponents = str | Path | Sequence[str | Path] | None

_MAX_GAME_COUNT = 100_000
_MAX_OPPONENT_COUNT = 32
_MATCH_GAME_COUNT = 100
_LADDER_GAME_COUNT = 40  # against each opponent
_RANDOM_OPENING_PLIES = 4


def _list_opponents(opponents: Opponents) -> list[str]:
    if isinstance(opponents, str | Path):
        return [str(opponents)]
    return list(map(str, DEFAULT_LADDER if opponents is None else opponents))


def _count_games_per_opponent(opponents: Opponents, games: int | None) -> int:
    if games is not None:
        return games
    return _MATCH_GAME_COUNT if isinstance(opponents, str | Path) else _LADDER_GAME_COUNT


def count_games(opponents: Opponents, games: int | None) -> int:
    """Return the number of games in all that `match` plays with these arguments."""
    return len(_list_opponents(opponents)) * _count_games_per_opponent(opponents, games)


def match(
    first: str | Path,
    second: Opponents = None,
    *,
    games: int | None = None,
    openings: str | Path | None = None,
    opening_plies: int | None = None,
    scale: str | None = None,
    seed: int = 0,
    pgn: str | Path | None = None,
    force: bool = False,
    device: str = "cpu",
    trust_remote_code: bool = False,
    on_game: Callable[[Standing], None] = lambda standing: None,
) -> MatchResult | LadderResult:
    """Play `games` games against each opponent, and return the result from `first`'s side.

    `second` is one opponent, a list of them, or None for Stockfish at five levels; the last two give a `LadderResult`.
    `openings` is a PGN or EPD file. If the match ended early, `error` gives the cause.
    """

    def create_loader(name: str) -> PlayerLoader:
        require_model(name)
        return partial(load, name, device=device, trust_remote_code=trust_remote_code)

    opponent_names = _list_opponents(second)
    game_count = _count_games_per_opponent(second, games)
    require(opponent_names, "The list of opponents is empty. Name at least one.")
    require_at_most("The number of opponents", len(opponent_names), _MAX_OPPONENT_COUNT)
    require(game_count > 0, f"--games must be at least 1, not {game_count}.")
    require_at_most("--games", game_count, _MAX_GAME_COUNT)
    require(
        0 <= (opening_plies or 0) <= MAX_OPENING_PLIES,
        f"--opening-plies must be 0 to {MAX_OPENING_PLIES}, not {opening_plies}.",
    )
    output = PgnOutput(pgn, "match", force)
    specs = [
        parse_match_player(text, create_loader, f"{seed} {index}")
        for index, text in enumerate([str(first), *opponent_names])
    ]
    require(specs[0].anchor_rating is None, f"{first}: anchor has no effect on the first player. Remove it.")
    has_anchor = any(spec.anchor_rating is not None for spec in specs)
    require(scale is None or has_anchor, "--scale has no effect: no opponent has anchor=ELO. Remove it.")
    book = None
    if openings is not None:
        is_same_file = pgn is not None and Path(pgn).resolve() == Path(openings).resolve()
        require(not is_same_file, f"{pgn} is the file of --openings, which is never replaced. Choose another --pgn.")
        book = read_opening_book(Path(openings), opening_plies, len(opponent_names) * math.ceil(game_count / 2))
    with ExitStack() as stack:
        player, *opponents = (stack.enter_context(closing(spec.start_player(scale))) for spec in specs)
        if book:
            book.require_readable([player, *opponents])
        random_plies = _RANDOM_OPENING_PLIES if opening_plies is None else opening_plies
        boards = book.cycle_boards() if book else generate_random_openings(random_plies, seed)
        result = play_ladder(player, opponents, game_count, boards, output, on_game)
    result["openings"] = book.summary if book else None
    return summarize_single_match(result) if isinstance(second, str | Path) else result

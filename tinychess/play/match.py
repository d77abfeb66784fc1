"""A match against one opponent or a ladder of them. Each opening is played once with each colour."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypedDict, cast

import chess
import numpy as np

from tinychess.errors import TinychessError
from tinychess.evaluation.ratings import compute_elo_difference
from tinychess.evaluation.statistics import estimate_rate
from tinychess.play.match_ladder import RatingEstimate, estimate_ratings
from tinychess.play.match_players import MatchPlayer, PlayerSummary
from tinychess.play.pgn_format import describe_termination, find_outcome, format_pgn
from tinychess.play.pgn_output import PgnOutput

_MAX_OPENING_ATTEMPTS = 200  # at finding an unused opening, before one is repeated


class Standing(TypedDict):
    """From the first player's side. An Elo difference is None where it is unbounded, or there are no games."""

    games: int
    wins: int
    draws: int
    losses: int
    score: float | None
    score_interval: list[float] | None
    elo: float | None
    elo_interval: list[float | None] | None


class OpeningSummary(TypedDict):
    file: str
    count: int  # of distinct openings that were read
    plies: int | None  # after which each was cut


class _Summary(TypedDict):
    ratings: list[RatingEstimate]  # one for each scale on which an opponent's rating is known
    endings: dict[str, int]
    openings: OpeningSummary | None
    pgn: str | None
    error: str | None


class MatchResult(Standing, _Summary):
    """The result of `tinychess.match` with one opponent."""

    players: list[PlayerSummary]


class RungResult(Standing):
    opponent: PlayerSummary
    anchor: float | None  # the opponent's known rating


class LadderResult(_Summary):
    """The result of `tinychess.match` with a list of opponents."""

    games: int
    player: PlayerSummary
    opponents: list[RungResult]


def generate_random_openings(ply_count: int, seed: int) -> Iterator[chess.Board]:
    """Random unfinished games. A position is repeated only if no unused one is found."""
    generator = random.Random(seed)
    used_positions: set[str] = set()
    attempt_count = 0
    while True:
        board = chess.Board()
        while board.ply() < ply_count and not find_outcome(board):
            board.push(generator.choice(list(board.legal_moves)))
        attempt_count += 1
        if not find_outcome(board) and (board.epd() not in used_positions or attempt_count > _MAX_OPENING_ATTEMPTS):
            used_positions.add(board.epd())
            attempt_count = 0
            yield board


def compute_standing(points: list[float], pair_hashes: list[int] | None = None) -> Standing:
    """The two games of an opening are correlated, so the confidence interval is clustered by pair.

    `pair_hashes` identifies the moves of each pair. A pair that repeats an earlier one adds no evidence.
    """
    point_array = np.array(points, float)
    half_points = np.stack([point_array > 0, point_array == 1], 1).ravel()
    pair_ids = np.arange((len(points) + 1) // 2) if pair_hashes is None else np.array(pair_hashes, np.int64)
    clusters = pair_ids[np.arange(len(half_points)) // 4]
    # An unfinished pair might be a repeat, so it joins the cluster of the pair before it.
    if len(points) % 2 and len(points) > 1:
        clusters[-2:] = clusters[-3]
    sample_size = min(len(points), 2 * len(np.unique(clusters)))
    estimate = estimate_rate(half_points, clusters, distinct_count=sample_size)
    score = estimate.rate
    interval = None if estimate.interval is None else list(estimate.interval)
    return {
        "games": len(points),
        "wins": points.count(1),
        "draws": points.count(0.5),
        "losses": points.count(0),
        "score": score,
        "score_interval": interval,
        "elo": None if score is None else compute_elo_difference(score),
        "elo_interval": None if interval is None else [compute_elo_difference(bound) for bound in interval],
    }


def _play_game(board: chess.Board, white: MatchPlayer, black: MatchPlayer, game_number: int) -> chess.Outcome:
    while not (outcome := find_outcome(board)):
        player = white if board.turn == chess.WHITE else black
        board.push(player.choose_move(board, game_number))
    return outcome


class _Scoreboard:
    """The first player's games against one opponent."""

    def __init__(self, opponent: MatchPlayer) -> None:
        self.opponent = opponent
        self.points: list[float] = []
        self._pair_hashes: list[int] = []

    @property
    def first_color(self) -> chess.Color:
        """The first player's colour in the next game."""
        return chess.BLACK if len(self.points) % 2 else chess.WHITE

    def add_game(self, board: chess.Board, outcome: chess.Outcome) -> None:
        game_hash = hash((board.root().epd(), *map(chess.Move.uci, board.move_stack)))
        if self.first_color == chess.BLACK:
            game_hash = hash((self._pair_hashes.pop(), game_hash))
        self._pair_hashes.append(game_hash)
        self.points.append(0.5 if outcome.winner is None else float(outcome.winner == self.first_color))

    def compute_standing(self) -> Standing:
        return compute_standing(self.points, self._pair_hashes)

    def build_result(self) -> RungResult:
        anchor = self.opponent.anchor
        opponent = self.opponent.build_summary()
        return {"opponent": opponent, "anchor": anchor.rating if anchor else None, **self.compute_standing()}


def _schedule_games(
    scoreboards: list[_Scoreboard], game_count: int, openings: Iterator[chess.Board]
) -> Iterator[tuple[_Scoreboard, chess.Board]]:
    """The opponents take turns, a pair of games each, so that a ladder that ends early has still met all of them."""
    for played_count in range(0, game_count, 2):
        for scoreboard, opening in zip(scoreboards, openings, strict=False):
            for _ in range(min(2, game_count - played_count)):
                yield scoreboard, opening.copy()


def play_ladder(
    player: MatchPlayer,
    opponents: list[MatchPlayer],
    game_count: int,
    openings: Iterator[chess.Board],
    output: PgnOutput,
    on_game: Callable[[Standing], None],
) -> LadderResult:
    """Play `game_count` games against each opponent, and write each to `output` when it ends.

    A failure or Ctrl-C ends the ladder, and is returned as `error`. `on_game` gets the standing against one opponent.
    """
    scoreboards = [_Scoreboard(opponent) for opponent in opponents]
    terminations: Counter[str] = Counter()
    error_message = None
    try:
        for game_number, (scoreboard, board) in enumerate(_schedule_games(scoreboards, game_count, openings), 1):
            opponent = scoreboard.opponent
            white, black = (player, opponent) if scoreboard.first_color == chess.WHITE else (opponent, player)
            outcome = _play_game(board, white, black, game_number)
            tags = {"Event": "tinychess match", "Round": str(game_number), "White": white.name, "Black": black.name}
            output.append_text(format_pgn(board, outcome.result(), **tags))
            scoreboard.add_game(board, outcome)
            terminations[describe_termination(outcome)] += 1
            on_game(scoreboard.compute_standing())
    except (TinychessError, KeyboardInterrupt) as error:
        error_message = str(error) or "Interrupted."
    rungs = [scoreboard.build_result() for scoreboard in scoreboards]
    return {
        "games": terminations.total(),
        "player": player.build_summary(),
        "opponents": rungs,
        "ratings": estimate_ratings(zip((opponent.anchor for opponent in opponents), rungs, strict=True)),
        "endings": dict(terminations),
        "openings": None,
        "pgn": str(output.path) if terminations else None,
        "error": error_message,
    }


def summarize_single_match(result: LadderResult) -> MatchResult:
    """`result` has one opponent."""
    (rung,) = result["opponents"]
    standing = {key: value for key, value in rung.items() if key in Standing.__annotations__}
    summary = {key: value for key, value in result.items() if key in _Summary.__annotations__}
    return cast(MatchResult, {**standing, "players": [result["player"], rung["opponent"]], **summary})

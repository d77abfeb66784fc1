"""One `go` command of the UCI engine: the model's move, or a search within the limits, and its `info` lines."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from threading import Event

import chess

from tinychess.labels.targets import convert_to_centipawns, convert_to_expected_score
from tinychess.play.player import Player
from tinychess.play.time_control import parse_search_limits
from tinychess.play.tree_search import NODE_BYTE_COUNT, SearchLine, TreeSearch
from tinychess.play.uci_options import UciOptions

_INFO_INTERVAL_SECONDS = 0.5
_BATCH_TIME_MARGIN = 2.0  # a batch starts only if this many times the previous batch's duration remains
_PIECE_CENTIPAWNS = {chess.PAWN: 100, chess.KNIGHT: 300, chess.BISHOP: 300, chess.ROOK: 500, chess.QUEEN: 900}


def format_wdl(expected_score: float) -> str:
    """Per mille. A value head predicts only their mean, so wins are taken as its square, and losses likewise."""
    win_count = round(1000 * expected_score**2)
    loss_count = round(1000 * (1 - expected_score) ** 2)
    return f"{win_count} {1000 - win_count - loss_count} {loss_count}"


def _count_material(board: chess.Board) -> int:
    """In centipawns, for the side to move."""
    return sum(
        centipawns * (len(board.pieces(piece_type, board.turn)) - len(board.pieces(piece_type, not board.turn)))
        for piece_type, centipawns in _PIECE_CENTIPAWNS.items()
    )


def _score_by_material(board: chess.Board, move: chess.Move) -> SearchLine:
    """For a model with no value head. The material is counted before `move`, which may start an exchange."""
    if board.san(move).endswith("#"):
        return SearchLine([move], 1.0, 1)
    return SearchLine([move], convert_to_expected_score(_count_material(board)))


class GoJob:
    """`run` may be in another thread than `stop` and `start_clock`. While it ponders, the clock is not running."""

    def __init__(
        self,
        player: Player,
        board: chess.Board,
        words: list[str],
        options: UciOptions,
        send_line: Callable[[str], None],
    ) -> None:
        self._player = player
        self._board = board
        self._options = options
        self._send_line = send_line
        self._limits = parse_search_limits(words, board.turn, options.overhead_milliseconds / 1000)
        search_moves = set(words[words.index("searchmoves") :] if "searchmoves" in words else ())
        legal_moves = list(board.legal_moves)
        self._candidates = [move for move in legal_moves if move.uci() in search_moves] or legal_moves
        self._search: TreeSearch | None = None
        self._stop_event = Event()
        self._start_time = time.monotonic()
        self._deadline = math.inf
        if "ponder" not in words:
            self.start_clock()

    def start_clock(self) -> None:
        self._deadline = time.monotonic() + self._limits.seconds

    def stop(self) -> None:
        self._stop_event.set()

    def discard_tree(self) -> None:
        """Freeing a large tree takes time, so it waits until the move has been sent."""
        self._search = None

    def run(self) -> list[chess.Move]:
        """Send the `info` lines, and return the principal variation, which is empty if there is no legal move."""
        if not self._candidates:
            is_mated = self._board.is_check()
            wdl = f" wdl {'0 0 1000' if is_mated else '0 1000 0'}" if self._options.shows_wdl else ""
            self._send_line(f"info depth 0 score {'mate' if is_mated else 'cp'} 0{wdl} nodes 0")
            return []
        return self._search_position() if self._options.searches else self._evaluate_position()

    def _send_lines(self, lines: list[SearchLine], depth: int, node_count: int) -> None:
        seconds = max(time.monotonic() - self._start_time, 1e-3)
        statistics = f"nodes {node_count} nps {node_count / seconds:.0f} time {1000 * seconds:.0f}"
        for rank, (moves, expected_score, mate_in) in enumerate(lines, 1):
            score = f"cp {convert_to_centipawns(expected_score)}" if mate_in is None else f"mate {mate_in}"
            wdl = f" wdl {format_wdl(expected_score)}" if self._options.shows_wdl else ""
            variation = " ".join(map(chess.Move.uci, moves))
            self._send_line(f"info depth {depth} multipv {rank} score {score}{wdl} {statistics} pv {variation}")

    def _evaluate_position(self) -> list[chess.Move]:
        """The move is the model's own choice, and is listed first. The scores do not affect it."""
        settings = self._options.build_settings()
        moves = [self._player.move(self._board, among=self._candidates, **asdict(settings))]
        if self._options.line_count > 1:
            ranking = self._player.probabilities(self._board, among=self._candidates, rating=settings.rating)
            moves = list(dict.fromkeys([*moves, *ranking]))[: self._options.line_count]
        if self._player.capabilities.value:
            search = self._player.start_search(self._board, among=moves, rating=settings.rating)
            search.visit_moves(moves)
            self._send_lines([search.get_line(move) for move in moves], 1, search.node_count)
        else:
            self._send_lines([_score_by_material(self._board, move) for move in moves], 1, 1)
        return moves[:1]

    def _report_search(self, search: TreeSearch) -> list[chess.Move]:
        lines = [search.get_line(move) for move in search.list_best_moves(self._options.line_count)]
        self._send_lines(lines, len(lines[0].moves), search.node_count)
        return lines[0].moves

    def _is_finished(self, search: TreeSearch, batch_seconds: float) -> bool:
        now = time.monotonic()
        remaining_seconds = self._deadline - now
        if self._stop_event.is_set() or search.is_solved or remaining_seconds < _BATCH_TIME_MARGIN * batch_seconds:
            return True
        if self._limits.depth < math.inf:
            (best_move,) = search.list_best_moves(1)
            if len(search.get_line(best_move).moves) >= self._limits.depth:
                return True
        if not self._limits.is_clock_share or self._deadline == math.inf:
            return False
        return search.is_decided(remaining_seconds * search.node_count / max(now - self._start_time, 1e-3))

    def _search_position(self) -> list[chess.Move]:
        max_node_count = int(min(self._limits.node_count, (self._options.hash_megabytes << 20) // NODE_BYTE_COUNT))
        batch_start = report_time = time.monotonic()
        search = self._search = self._player.start_search(self._board, among=self._candidates)
        if self._options.line_count > 1:
            search.visit_moves(search.list_best_moves(self._options.line_count))
        while search.node_count < max_node_count and not self._is_finished(search, time.monotonic() - batch_start):
            batch_start = time.monotonic()
            if batch_start - report_time > _INFO_INTERVAL_SECONDS:
                self._report_search(search)
                report_time = batch_start
            search.run_batch(max_node_count - search.node_count)
        return self._report_search(search)

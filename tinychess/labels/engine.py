"""A minimal UCI client. A search takes under a millisecond, which python-chess's client would multiply."""

import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tinychess.errors import TinychessError
from tinychess.labels.targets import MATE_SCORE, MATE_STEP
from tinychess.rules.moves import NO_MOVE, parse_uci

START_TIMEOUT_SECONDS = 60
_MAX_MATE_DISTANCE = 30
_MAX_CENTIPAWNS = MATE_SCORE - MATE_STEP * (_MAX_MATE_DISTANCE + 1)
_SCORE = re.compile(r" score (cp|mate) (-?\d+)")
_FIRST_MOVE = re.compile(r" pv (\w+)")

ScoredMove = tuple[int, int]  # a move, and its score in centipawns for the side to move


class EngineError(TinychessError):
    """A UCI engine exited, timed out or answered with an illegal move."""


def convert_score(unit: str, value: int) -> int:
    """Return a label's score for a UCI score, whose `unit` is `cp` or `mate`."""
    if unit == "cp":
        return max(-_MAX_CENTIPAWNS, min(value, _MAX_CENTIPAWNS))
    magnitude = MATE_SCORE - MATE_STEP * min(abs(value), _MAX_MATE_DISTANCE)
    return magnitude if value > 0 else -magnitude


class UciEngine:
    def __init__(self, executable: str) -> None:
        self.executable = executable
        self._process = subprocess.Popen(
            [executable], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace"
        )
        with self.limit_time(START_TIMEOUT_SECONDS):
            lines = self._send_commands("uci", "uciok")
        names = [line.removeprefix("id name ").strip() for line in lines if line.startswith("id name ")]
        self.name = names[0] if names else executable
        self.has_multipv = any(line.startswith("option name MultiPV ") for line in lines)

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()

    @contextmanager
    def limit_time(self, timeout_seconds: float) -> Iterator[None]:
        """Kill the engine if the block takes longer than `timeout_seconds`, so that a pending request fails."""
        timer = threading.Timer(timeout_seconds, self._process.kill)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _send_commands(self, commands: str, terminator: str) -> list[str]:
        """Send `commands`, and return the output up to and including the line that starts with `terminator`."""
        assert self._process.stdin is not None and self._process.stdout is not None
        lines = []
        with suppress(OSError):
            self._process.stdin.write(commands + "\n")
            self._process.stdin.flush()
            for line in self._process.stdout:
                lines.append(line)
                if line.startswith(terminator):
                    return lines
        self.close()
        raise EngineError(f"The engine {self.executable} exited or timed out before it sent `{terminator}`.")

    def clear_state(self) -> None:
        self._send_commands("ucinewgame\nisready", "readyok")

    def search_position(self, history: str, depth: int, line_count: int = 1) -> list[ScoredMove]:
        """Return the best `line_count` moves after the UCI moves in `history`, best first; none if the game is over."""
        option = f"setoption name MultiPV value {line_count}\n" if self.has_multipv else ""
        position = f"position startpos moves {history}" if history else "position startpos"
        *info_lines, last_line = self._send_commands(f"{option}{position}\ngo depth {depth}", "bestmove")
        best_move = parse_uci("".join(last_line.split()[1:2]))
        if best_move == NO_MOVE:
            return []
        scores = {}
        for line in info_lines:
            score = _SCORE.search(line)
            move = _FIRST_MOVE.search(line)
            if score and move:
                scores[parse_uci(move[1])] = convert_score(score[1], int(score[2]))
        if best_move not in scores:
            raise EngineError(f"The engine {self.executable} sent no `info` line with a score for its best move.")
        best_line = best_move, scores.pop(best_move)
        other_lines = sorted(scores.items(), key=lambda scored_move: -scored_move[1])
        return [best_line, *other_lines][:line_count]

"""A model as a UCI engine. Every move that it sends is the model's; where the model has none, it sends `(none)`.

The model loads and runs in a worker thread, so that `isready` and `stop` are answered within a client's timeout.
No command is read during the load: on Windows, importing numpy blocks while another thread reads a piped stdin.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from threading import RLock
from typing import TYPE_CHECKING

from tinychess.artifacts.entries import describe_error
from tinychess.errors import TinychessError
from tinychess.play.history import GameParser
from tinychess.play.sampling import SamplingSettings
from tinychess.play.uci_options import ModelFeatures, UciOptions
from tinychess.utils.config import require

if TYPE_CHECKING:
    from tinychess.play.player import Player
    from tinychess.play.uci_job import GoJob

# `readyok` is due within 10 s for python-chess, 15 s for cutechess and 60 s for fastchess. The last two send another
# `isready` before they start the clock, and that one is answered when the load has finished.
_READY_TIMEOUT_SECONDS = 8.0
_NO_MOVE = "(none)"
_UNKNOWN_FEATURES = ModelFeatures()


def _set_thread_count(thread_count: int) -> None:
    import torch

    torch.set_num_threads(min(thread_count, os.cpu_count() or 1))


class UciServer:
    def __init__(
        self,
        name: str,
        load_player: Callable[[], "Player"],
        send_line: Callable[[str], None],
        settings: SamplingSettings,
        features: ModelFeatures = _UNKNOWN_FEATURES,
    ) -> None:
        self._name = name
        self._load_player = load_player
        self._write_line = send_line
        self._features = features
        self._options = UciOptions.from_settings(settings)
        self._worker = ThreadPoolExecutor(1)
        self._player: Future[Player] | None = None
        self._parser = GameParser()
        self._position_error: str | None = None
        self._job: tuple[GoJob, Future[None]] | None = None
        self._has_explained_score = False
        self._is_infinite = False
        self._lock = RLock()  # of the output and of the next two attributes
        self._is_move_held = False  # until `stop` or `ponderhit`
        self._pending_move: str | None = None

    def serve_commands(self, lines: Iterable[str]) -> None:
        handlers: dict[str, Callable[[list[str]], None]] = {
            "uci": self._handle_uci,
            "isready": self._handle_isready,
            "setoption": self._handle_setoption,
            "position": self._handle_position,
            "go": self._handle_go,
            "stop": lambda words: self._finish_job(stop=True),
            "ponderhit": self._handle_ponderhit,
            "ucinewgame": lambda words: self._handle_position(["startpos"]),
            "debug": lambda words: None,
            "quit": lambda words: None,
        }
        try:
            for words in map(str.split, lines):
                # The protocol requires an engine to skip unknown words and parse the rest of the line.
                index = next((index for index, word in enumerate(words) if word in handlers), None)
                if index is not None and words[index] == "quit":
                    return
                if index is not None:
                    handlers[words[index]](words[index + 1 :])
                elif words:
                    self._send_info(f"Unknown command {words[0][:20]!r}.")
            self._finish_job(stop=self._is_move_held)  # at the end of piped input, a search with a limit completes
        finally:
            if self._job:
                self._job[0].stop()
            self._worker.shutdown(wait=self._job is not None)

    def _send_line(self, line: str) -> None:
        with self._lock:
            self._write_line(line)

    def _send_info(self, text: str) -> None:
        self._send_line(f"info string {text}")

    def _load_in_thread(self) -> "Player":
        _set_thread_count(self._options.thread_count)
        return self._load_player()

    def _start_loading(self) -> "Future[Player]":
        if self._player is None:
            self._player = self._worker.submit(self._load_in_thread)
        return self._player

    def _wait_for_player(self) -> "Player":
        """If the model cannot be loaded, the error is sent and raised, which ends the server."""
        future = self._start_loading()
        if error := future.exception():
            self._send_info(describe_error(error))
        return future.result()

    def _handle_uci(self, words: list[str]) -> None:
        declarations = self._options.list_declarations(self._features)
        for line in (f"id name tinychess {self._name}", "id author tinychess", *declarations, "uciok"):
            self._send_line(line)

    def _handle_isready(self, words: list[str]) -> None:
        is_loaded = bool(wait([self._start_loading()], _READY_TIMEOUT_SECONDS).done)
        if not is_loaded:
            self._send_line("readyok")
        self._wait_for_player()
        if is_loaded:
            self._send_line("readyok")

    def _handle_setoption(self, words: list[str]) -> None:
        try:
            self._options = self._options.apply_assignment(" ".join(words))
        except TinychessError as error:
            self._send_info(str(error))

    def _handle_position(self, words: list[str]) -> None:
        moves_index = words.index("moves") if "moves" in words else len(words)
        start = words[:moves_index]
        try:
            require(start == ["startpos"] or start[:1] == ["fen"], "`position` takes `startpos` or `fen`.")
            self._parser.parse_moves(words[moves_index + 1 :], " ".join(start[1:]) if start[0] == "fen" else None)
            self._position_error = None
        except TinychessError as error:
            self._position_error = f"The position is refused: {error}"
            self._send_info(self._position_error)

    def _resolve_options(self, player: "Player") -> UciOptions:
        """The options of the next move. Each one that cannot take effect is reported."""
        if self._options.build_settings().rating and not player.capabilities.ratings:
            self._send_info("Rating is reset to 0 and UCI_LimitStrength to false: this model has no rating tokens.")
            self._options = replace(self._options, rating=0, limits_strength=False)
        if self._options.searches and not player.capabilities.value:
            self._send_info("Search is reset to false: this model has no value head.")
            self._options = replace(self._options, searches=False)
        if not player.capabilities.value and not self._has_explained_score:
            self._send_info("This model has no value head, so the score is the material balance.")
            self._has_explained_score = True
        if self._options.searches and self._options.build_settings() != SamplingSettings():
            self._send_info("Search is off while a rating or a temperature is set.")
            return replace(self._options, searches=False)
        return self._options

    def _handle_go(self, words: list[str]) -> None:
        self._finish_job(stop=self._is_move_held)
        player = self._wait_for_player()
        self._is_infinite = "infinite" in words
        self._is_move_held = self._is_infinite or "ponder" in words
        if self._position_error:
            self._send_info(self._position_error)
            self._submit_move(_NO_MOVE)
            return

        from tinychess.play.uci_job import GoJob

        options = self._resolve_options(player)
        job = GoJob(player, self._parser.board.copy(), words, options, self._send_line)
        future = self._worker.submit(self._run_job, job, options.thread_count)
        self._job = job, future
        if not options.searches:
            future.result()

    def _run_job(self, job: "GoJob", thread_count: int) -> None:
        moves = []
        try:
            _set_thread_count(thread_count)
            moves = job.run()
        except TinychessError as error:
            self._send_info(str(error))
        except Exception as error:  # a model's own code can raise any type
            self._send_info(f"The model failed: {describe_error(error)}")
        self._submit_move(" ponder ".join(map(str, moves[:2])) or _NO_MOVE)
        job.discard_tree()

    def _submit_move(self, text: str) -> None:
        with self._lock:
            self._pending_move = text
            if not self._is_move_held:
                self._release_move()

    def _release_move(self) -> None:
        with self._lock:
            self._is_move_held = False
            if self._pending_move is not None:
                self._send_line(f"bestmove {self._pending_move}")
                self._pending_move = None

    def _finish_job(self, *, stop: bool) -> None:
        """Return when the last `go` has had its `bestmove`."""
        if self._job:
            job, future = self._job
            if stop:
                job.stop()
            future.result()
            self._job = None
        self._release_move()

    def _handle_ponderhit(self, words: list[str]) -> None:
        if self._is_move_held and not self._is_infinite:
            if self._job:
                self._job[0].start_clock()
            self._release_move()

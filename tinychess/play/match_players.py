"""The participants of a match, and the syntax that names one: `NAME[:key=value,…]`."""

import os
import random
import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

import chess
import chess.engine

from tinychess.errors import ConfigError, TinychessError
from tinychess.play.sampling import SamplingSettings
from tinychess.utils.config import build_settings, parse_settings, require, require_at_most
from tinychess.utils.json_types import JsonObject

if TYPE_CHECKING:
    from tinychess.play.player import Player

PlayerLoader = Callable[[], "Player"]

_NAME_WITH_SETTINGS = re.compile(r"(.+?):([\w ]+=.*)", re.DOTALL)
_DEBIAN_GAMES_DIRECTORY = "/usr/games"  # it is not on root's PATH
_ENGINE_TIMEOUT_SECONDS = 30.0  # for each command, in addition to the search time
_DEFAULT_SEARCH_MILLISECONDS = 100
_OPTION_ALIASES = {"skill": "Skill Level", "elo": "UCI_Elo"}
_MAX_ANCHOR = 10_000
_UNNAMED_SCALE = "the opponents' anchors"
_MAX_SEARCH_LIMITS = {"ms": 3_600_000, "depth": 255, "nodes": 10**12}


class EngineError(TinychessError):
    """A UCI engine is missing, exited, timed out or sent an illegal move."""


class PlayerSummary(TypedDict):
    """An element of `players` in the result of `tinychess.match`. Only a model has the counts."""

    name: str
    moves: NotRequired[int]
    illegal_first_choices: NotRequired[int]
    illegal_first_choice_rate: NotRequired[float | None]


@dataclass(frozen=True)
class Anchor:
    """A player's known rating."""

    rating: float
    scale: str  # follows "on the scale of"


class MatchPlayer(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.anchor: Anchor | None = None

    def require_readable(self, board: chess.Board) -> None:  # noqa: B027  (only a model can fail to read a position)
        """Raise a TinychessError if the player cannot continue from `board`."""

    @abstractmethod
    def choose_move(self, board: chess.Board, game_number: int) -> chess.Move: ...

    def build_summary(self) -> PlayerSummary:
        return {"name": self.name}

    def close(self) -> None:  # noqa: B027  (only an engine has a resource to release)
        pass


class _FunctionPlayer(MatchPlayer):
    def __init__(self, name: str, select_move: Callable[[chess.Board], chess.Move]) -> None:
        super().__init__(name)
        self._select_move = select_move

    def choose_move(self, board: chess.Board, game_number: int) -> chess.Move:
        return self._select_move(board)


class _ModelPlayer(MatchPlayer):
    def __init__(self, name: str, player: "Player", settings: SamplingSettings) -> None:
        super().__init__(name)
        self._player = player
        self._settings = settings
        self._move_count = 0
        self._illegal_count = 0
        player.play_turn(chess.Board(), settings)  # raises before any game if the model does not support the rating

    def require_readable(self, board: chess.Board) -> None:
        self._player.require_readable(board)

    def choose_move(self, board: chess.Board, game_number: int) -> chess.Move:
        turn = self._player.play_turn(board, self._settings)
        self._move_count += 1
        if not turn.is_first_choice_legal:
            self._illegal_count += 1
        return turn.move

    def build_summary(self) -> PlayerSummary:
        return {
            "name": self.name,
            "moves": self._move_count,
            "illegal_first_choices": self._illegal_count,
            "illegal_first_choice_rate": self._illegal_count / self._move_count if self._move_count else None,
        }


@dataclass(frozen=True, kw_only=True)
class _SearchSettings:
    ms: float | None = None
    depth: int | None = None
    nodes: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(value is None or value > 0, f"{name} must be above 0, not {value}.")
            require_at_most(name, value, _MAX_SEARCH_LIMITS[name])

    def build_limit(self) -> chess.engine.Limit:
        milliseconds = self.ms
        if not (self.ms or self.depth or self.nodes):
            milliseconds = _DEFAULT_SEARCH_MILLISECONDS
        seconds = None if milliseconds is None else milliseconds / 1000
        return chess.engine.Limit(time=seconds, depth=self.depth, nodes=self.nodes)


class _EnginePlayer(MatchPlayer):
    def __init__(self, name: str, command: list[str], settings: JsonObject) -> None:
        super().__init__(name)
        search_settings = {key: value for key, value in settings.items() if key in _MAX_SEARCH_LIMITS}
        self._limit = build_settings(_SearchSettings, search_settings).build_limit()
        require(not {"skill", "elo"} <= settings.keys(), f"{name}: elo overrides skill. Give only one of them.")
        options = {
            _OPTION_ALIASES.get(key, key): value for key, value in settings.items() if key not in search_settings
        }
        if "elo" in settings:
            options["UCI_LimitStrength"] = True
        try:
            self._engine = chess.engine.SimpleEngine.popen_uci(command, timeout=_ENGINE_TIMEOUT_SECONDS)
        except (OSError, chess.engine.EngineError) as error:
            raise self._build_error("did not start as a UCI engine", error) from None
        try:
            self._engine.configure(cast(chess.engine.ConfigMapping, options))
        except (OSError, chess.engine.EngineError) as error:
            self.close()
            raise self._build_error("refused its settings", error) from None
        if "elo" in settings:
            engine_name = self._engine.id.get("name", Path(command[0]).name)
            self.anchor = Anchor(float(str(settings["elo"])), f"{engine_name}'s UCI_Elo")

    def _build_error(self, problem: str, error: Exception) -> EngineError:
        is_timeout = isinstance(error, TimeoutError)
        cause = f"it did not respond within {_ENGINE_TIMEOUT_SECONDS:.0f} s" if is_timeout else str(error)[:200]
        return EngineError(f"{self.name} {problem}: {cause}.")

    def choose_move(self, board: chess.Board, game_number: int) -> chess.Move:
        try:
            move = self._engine.play(board, self._limit, game=game_number).move
        except (OSError, chess.engine.EngineError) as error:
            raise self._build_error("failed", error) from None
        if not move:
            raise EngineError(f"{self.name} sent no move in a game that is not over.")
        return move

    def close(self) -> None:
        with suppress(Exception):  # the process may have exited already
            self._engine.close()


def _find_program(name: str) -> str:
    path = shutil.which(Path(name).expanduser() if "~" in name else name)
    path = path or shutil.which(name, path=_DEBIAN_GAMES_DIRECTORY)
    if not path:
        hint = " with `apt install stockfish` or `brew install stockfish`" if name == "stockfish" else ""
        raise EngineError(f"There is no program {name}. Install it{hint}, or give its path as uci:PATH.")
    return str(path)


def split_command(command: str) -> list[str]:
    """Split at white space outside quotes. A backslash is an ordinary character, as in a Windows path."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""
    return list(lexer)


def _parse_engine_command(name: str) -> list[str] | None:
    """None unless `name` is `stockfish`, `uci:COMMAND` or an executable file. No shell is used."""
    if name == "stockfish":
        return [_find_program(name)]
    if not name.startswith("uci:"):
        return [str(Path(name).absolute())] if Path(name).is_file() and os.access(name, os.X_OK) else None
    command = name.removeprefix("uci:")
    try:
        program, *arguments = [command] if shutil.which(command) else split_command(command)
    except ValueError:
        raise ConfigError(f"{name!r} is not a command. Write it as uci:PROGRAM [ARGUMENTS].") from None
    return [_find_program(program), *arguments]


@dataclass(frozen=True)
class PlayerSpec:
    """A player whose text is valid, and that has not been started."""

    create_player: Callable[[], MatchPlayer]
    anchor_rating: float | None

    def start_player(self, scale: str | None) -> MatchPlayer:
        """`scale` names the scale of `anchor_rating`, which overrides an engine's `elo`."""
        player = self.create_player()
        if self.anchor_rating is not None:
            player.anchor = Anchor(self.anchor_rating, scale or _UNNAMED_SCALE)
        return player


def _create_player_factory(
    text: str, name: str, settings: JsonObject, create_loader: Callable[[str], PlayerLoader], seed: str
) -> Callable[[], MatchPlayer]:
    generator = random.Random(seed)
    if name in ("random", "arena"):
        require(not settings, f"{name} takes no settings but anchor.")
        if name == "random":
            return lambda: _FunctionPlayer(text, lambda board: generator.choice(list(board.legal_moves)))
        from tinychess.arena.opponent import choose_opponent_move

        return lambda: _FunctionPlayer(text, choose_opponent_move)
    if command := _parse_engine_command(name):
        return lambda: _EnginePlayer(text, command, settings)
    sampling_settings = build_settings(SamplingSettings, settings)
    sampling_settings.require_top_p_applies()
    load_player = create_loader(name)

    def start_model_player() -> MatchPlayer:
        player = load_player()
        player.random = generator
        return _ModelPlayer(text, player, sampling_settings)

    return start_model_player


def parse_match_player(text: str, create_loader: Callable[[str], PlayerLoader], seed: str) -> PlayerSpec:
    """Validate `text` without starting anything. `create_loader` does the same for a model's name."""
    match = None if Path(text).exists() else _NAME_WITH_SETTINGS.fullmatch(text)
    assignments = match[2].split(",") if match else []
    require(all("=" in item for item in assignments), f"{text}: settings are key=value, with commas between them.")
    settings = parse_settings(assignments)
    anchor_rating = settings.pop("anchor", None)
    if not (anchor_rating is None or (isinstance(anchor_rating, int | float) and abs(anchor_rating) <= _MAX_ANCHOR)):
        raise ConfigError(f"{text}: anchor must be a rating from -{_MAX_ANCHOR:,} to {_MAX_ANCHOR:,}.")
    create_player = _create_player_factory(text, match[1] if match else text, settings, create_loader, seed)
    return PlayerSpec(create_player, anchor_rating)

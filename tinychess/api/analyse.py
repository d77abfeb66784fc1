"""`tinychess analyse`: a model's moves and value in every position of some games."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from tinychess.analysis.records import FORMAT_VERSION, AnalysisResult, GameRecord, SkippedRecord, build_game_record
from tinychess.api.play import load, require_model
from tinychess.errors import DataError
from tinychess.play.sampling import MAX_MULTI_PV, SamplingSettings
from tinychess.utils.config import require
from tinychess.utils.files import atomic_file, require_replaceable

if TYPE_CHECKING:
    import chess

    from tinychess.analysis.inputs import InputGame, SkippedGame
    from tinychess.inference.analyser import Analyser

_CHUNK_POSITION_COUNT = 4000


def _select_games(
    entries: Iterable["InputGame | SkippedGame"], skip_game: Callable[[str, str], None]
) -> Iterator["InputGame"]:
    from tinychess.analysis.inputs import SkippedGame

    for entry in entries:
        if isinstance(entry, SkippedGame):
            skip_game(*entry)
        else:
            yield entry


def _split_chunks(
    games: Iterable["InputGame"], analyser: "Analyser", skip_game: Callable[[str, str], None]
) -> Iterator[list["InputGame"]]:
    """The games that the model can read, in lists of about _CHUNK_POSITION_COUNT positions."""
    chunk = []
    position_count = 0
    for game in games:
        try:
            analyser.require_readable(game.board)
        except DataError as error:
            skip_game(game.location, str(error))
            continue
        chunk.append(game)
        position_count += len(game.board.move_stack) + 1
        if position_count >= _CHUNK_POSITION_COUNT:
            yield chunk
            chunk = []
            position_count = 0
    if chunk:
        yield chunk


def _build_empty_input_error(skipped: list[SkippedRecord]) -> DataError:
    if not skipped:
        return DataError("The input has no game. Give a FEN, moves, PGN, a file of them, or `startpos`.")
    prefix = f"All {len(skipped):,} games were skipped. The first is " if len(skipped) > 1 else ""
    return DataError(f"{prefix}{skipped[0]['location']}: {skipped[0]['reason']}")


def analyse(
    model: str | Path,
    source: "str | Path | chess.Board",
    *,
    top: int = 3,
    rating: int | None = None,
    games: int | None = None,
    pgn: str | Path | None = None,
    force: bool = False,
    strict: bool = False,
    device: str = "cpu",
    trust_remote_code: bool = False,
    on_game: Callable[[GameRecord], None] | None = None,
) -> AnalysisResult:
    """`source` is a FEN, moves, PGN text, a file of any of those, `-` for standard input, `startpos`, or a board.

    Only its first `games` games are read. One that is invalid, or that the model cannot read, is listed in `skipped`,
    or with `strict` raises. With `on_game`, each game's record is passed to it and not kept, which bounds the memory.
    """
    require(0 <= top <= MAX_MULTI_PV, f"--top must be between 0 and {MAX_MULTI_PV}, not {top}.")
    require(games is None or 1 <= games < 1 << 63, f"--games must be at least 1 and below 2^63, not {games}.")
    require(pgn is not None or not force, "--force has no effect without --pgn.")
    SamplingSettings(rating=rating)  # validates it
    require_model(model)

    from tinychess.analysis.annotation import format_annotated_pgn
    from tinychess.analysis.inputs import find_input_path, read_games

    if pgn is not None:
        input_path = find_input_path(source) if isinstance(source, str | Path) else None
        is_input = input_path is not None and input_path.resolve() == Path(pgn).resolve()
        require(not is_input, f"--pgn {pgn} is the input, whose skipped games would be lost. Name another file.")
        require_replaceable(Path(pgn), force=force)
    skipped: list[SkippedRecord] = []

    def skip_game(location: str, reason: str) -> None:
        if strict:
            raise DataError(f"{location}: {reason}")
        skipped.append({"location": location, "reason": reason})

    input_games = _select_games(islice(read_games(source), games), skip_game)
    first_game = next(input_games, None)  # invalid input fails before the model loads
    if first_game is None:
        raise _build_empty_input_error(skipped)
    analyser = load(model, device=device, trust_remote_code=trust_remote_code).analyser
    analyser.require_rating(rating)
    annotator = f"tinychess {Path(model).resolve().name}" + (f" at rating {rating}" if rating else "")
    records: list[GameRecord] = []
    handle_record = on_game or records.append
    game_count = 0
    position_count = 0
    with ExitStack() as stack:
        pgn_file = None
        if pgn is not None:
            temporary_path = stack.enter_context(atomic_file(Path(pgn)))
            pgn_file = stack.enter_context(temporary_path.open("w", encoding="utf-8", errors="surrogateescape"))
        for chunk in _split_chunks(chain([first_game], input_games), analyser, skip_game):
            chunk_analyses = analyser.analyse_games([game.board for game in chunk], rating)
            for game, analyses in zip(chunk, chunk_analyses, strict=True):
                record = build_game_record(game, analyses, top)
                if pgn_file:
                    pgn_file.write(format_annotated_pgn(game.game, record["positions"], annotator))
                handle_record(record)
                game_count += 1
                position_count += len(analyses)
        if not game_count:
            raise _build_empty_input_error(skipped)
    return {
        "version": FORMAT_VERSION,
        "model": str(model),
        "rating": rating,
        "capabilities": asdict(analyser.capabilities),
        "game_count": game_count,
        "position_count": position_count,
        "games": records,
        "skipped": skipped,
        "pgn": None if pgn is None else str(pgn),
    }

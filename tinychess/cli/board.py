"""The terminal interface of `tinychess play`: a rendered board and a prompt."""

from contextlib import suppress

import chess
from rich.console import Console
from rich.text import Text

from tinychess.errors import TinychessError, WriteError
from tinychess.play.interactive_game import InteractiveGame

_HELP = "Type a move (Nf3 or g1f3), or: hint, undo, resign, quit."
_DEFAULT_HINT_COUNT = 3
# By (is a light square, is a square of the last move).
_BACKGROUND_COLORS = {
    (False, False): "#d7af87",
    (True, False): "#ffffd7",
    (False, True): "#afaf5f",
    (True, True): "#d7d787",
}


def _render_square(board: chess.Board, square: chess.Square, use_color: bool, use_letters: bool) -> Text:
    piece = board.piece_at(square)
    if not use_color:
        return Text(f" {piece.symbol() if piece else '.'} ")
    is_light = (chess.square_file(square) + chess.square_rank(square)) % 2 == 1
    is_in_last_move = bool(board.move_stack) and square in (board.peek().from_square, board.peek().to_square)
    symbol = " "
    if piece is not None:
        symbol = piece.symbol() if use_letters else piece.unicode_symbol()
    return Text(f" {symbol} ", f"#000000 on {_BACKGROUND_COLORS[is_light, is_in_last_move]}")


def _print_board(console: Console, game: InteractiveGame, use_letters: bool) -> None:
    use_color = console.color_system in ("256", "truecolor") and not console.no_color
    use_letters = use_letters or not console.encoding.startswith("utf")
    files = range(8) if game.user_color == chess.WHITE else range(7, -1, -1)
    console.print()
    for rank in reversed(files):
        squares = (_render_square(game.board, chess.square(file, rank), use_color, use_letters) for file in files)
        console.print(Text.assemble(f"{rank + 1} ", *squares))
    print("  " + "".join(f" {chess.FILE_NAMES[file]} " for file in files) + "\n")


def _format_top_moves(game: InteractiveGame, move_count: int) -> str:
    return ", ".join(f"{san} {probability:.0%}" for san, probability in game.list_top_moves(move_count))


def _format_move_number(board: chess.Board) -> str:
    return f"{board.fullmove_number}{'.' if board.turn == chess.WHITE else '...'}"


def _run_user_turn(game: InteractiveGame, top_move_count: int) -> None:
    """Prompt until a command changes the game."""
    while True:
        check_notice = "(check) " if game.board.is_check() else ""
        line = input(f"{_format_move_number(game.board)} {check_notice}> ").strip()
        try:
            match line.lower():
                case "quit" | "exit" | "q":
                    raise EOFError
                case "undo":
                    return game.undo_turn()
                case "resign":
                    return game.resign_game()
                case "hint":
                    print(f"The model would play {_format_top_moves(game, top_move_count or _DEFAULT_HINT_COUNT)}.")
                case "" | "help" | "?":
                    print(_HELP)
                case _:
                    return game.play_user_move(line)
        except WriteError:  # the move was played, so the prompt must not repeat
            raise
        except TinychessError as error:
            print(error, _HELP, sep="\n")


def _run_model_turn(game: InteractiveGame, top_move_count: int) -> None:
    move_number = _format_move_number(game.board)
    suffix = f"  (its choices: {_format_top_moves(game, top_move_count)})" if top_move_count else ""
    print(f"The model plays {move_number} {game.play_model_move()}{suffix}")


def run_terminal_game(game: InteractiveGame, top_move_count: int, use_letters: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` line editing)

    console = Console(highlight=False)
    print(_HELP)
    try:
        while not (result := game.find_result()):
            if game.board.turn == game.user_color:
                _print_board(console, game, use_letters)
                _run_user_turn(game, top_move_count)
            else:
                _run_model_turn(game, top_move_count)
        _print_board(console, game, use_letters)
        print(f"{result.score} by {result.termination}.")
    except EOFError:
        print()
    finally:
        if game.output.path:
            print(f"The game is saved in {game.output.path}.")

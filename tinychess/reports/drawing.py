"""The geometry of charts and board diagrams. The templates render it as SVG, and escape all text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import chess

Point = tuple[float, float]
Span = tuple[float, float]  # low and high
Tick = tuple[float, str]  # a coordinate and its label

_SQUARE_SIZE = 45  # the size of python-chess's SVG pieces
_MAX_TICK_INTERVALS = 6
_MIN_LOG_AXIS_RATIO = 20  # of the largest value to the smallest


class Frame(NamedTuple):
    """The size of a chart, and the edges of its plot area."""

    width: int = 760
    height: int = 300
    left: int = 64
    right: int = 744
    top: int = 12
    bottom: int = 256


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    css_class: str
    error_bars: Sequence[Span] = ()  # one for each point, or none


@dataclass(frozen=True, kw_only=True)
class LineChart:
    """All coordinates, including those of `series`, are in pixels."""

    frame: Frame
    series: list[Series]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    x_label: str
    y_label: str


@dataclass(frozen=True, kw_only=True)
class Bar:
    """`length` and `error_bar` are percentages of the chart's width."""

    label: str
    length: float
    text: str
    error_bar: Span | None = None


@dataclass(frozen=True, kw_only=True)
class BoardDiagram:
    """A square is given by its top left corner, seen from White's side."""

    pieces: list[tuple[str, Point]]  # the SVG id of each piece, and its square
    last_move_squares: list[Point]
    checked_king_square: Point | None
    arrow: list[Point]  # the centres of two squares, or empty
    side_to_move: str
    fen: str


class _Axis(NamedTuple):
    to_pixels: Callable[[float], float]
    ticks: list[Tick]


def _build_linear_axis(values: Sequence[float], start_pixel: float, end_pixel: float) -> _Axis:
    maximum = max(values)
    minimum = min(values) if min(values) < maximum else maximum - 1
    extent = maximum - minimum
    unit = 10 ** math.floor(math.log10(extent / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if extent / (unit * factor) <= _MAX_TICK_INTERVALS)
    first_index = math.floor(minimum / step + 1e-9)
    last_index = math.ceil(maximum / step - 1e-9)

    def convert_to_pixels(value: float) -> float:
        fraction = (value / step - first_index) / (last_index - first_index)
        return round(start_pixel + fraction * (end_pixel - start_pixel), 1)

    tick_values = [index * step for index in range(first_index, last_index + 1)]
    return _Axis(convert_to_pixels, [(convert_to_pixels(value), f"{value:.6g}") for value in tick_values])


def _build_log_axis(values: Sequence[float], start_pixel: float, end_pixel: float) -> _Axis:
    first_exponent = math.floor(math.log10(min(values)))
    last_exponent = math.ceil(math.log10(max(values)))

    def convert_to_pixels(value: float) -> float:
        fraction = (math.log10(value) - first_exponent) / (last_exponent - first_exponent)
        return round(start_pixel + fraction * (end_pixel - start_pixel), 1)

    tick_values = [10.0**exponent for exponent in range(first_exponent, last_exponent + 1)]
    return _Axis(convert_to_pixels, [(convert_to_pixels(value), f"{value:g}") for value in tick_values])


def _convert_series(series: Series, x_axis: _Axis, y_axis: _Axis) -> Series:
    points = [(x_axis.to_pixels(x), y_axis.to_pixels(y)) for x, y in series.points]
    error_bars = [(y_axis.to_pixels(low), y_axis.to_pixels(high)) for low, high in series.error_bars]
    return Series(series.label, points, series.css_class, error_bars)


def build_line_chart(
    all_series: Sequence[Series], x_label: str, y_label: str, *, allow_log_scale: bool = False
) -> LineChart | None:
    """Return `all_series` on shared axes, or None if they have no point."""
    x_values = [x for series in all_series for x, _ in series.points]
    if not x_values:
        return None
    y_values = [y for series in all_series for _, y in series.points]
    y_values += [bound for series in all_series for span in series.error_bars for bound in span]
    is_log_scale = allow_log_scale and 0 < _MIN_LOG_AXIS_RATIO * min(y_values) < max(y_values)
    build_y_axis = _build_log_axis if is_log_scale else _build_linear_axis
    frame = Frame()
    x_axis = _build_linear_axis([0, *x_values] if max(x_values) else [0, 1], frame.left, frame.right)
    y_axis = build_y_axis(y_values, frame.bottom, frame.top)
    return LineChart(
        frame=frame,
        series=[_convert_series(series, x_axis, y_axis) for series in all_series],
        x_ticks=x_axis.ticks,
        y_ticks=y_axis.ticks,
        x_label=x_label,
        y_label=y_label,
    )


def _get_corner(square: int) -> Point:
    return chess.square_file(square) * _SQUARE_SIZE, (7 - chess.square_rank(square)) * _SQUARE_SIZE


def _get_center(square_name: str) -> Point:
    x, y = _get_corner(chess.parse_square(square_name))
    return x + _SQUARE_SIZE / 2, y + _SQUARE_SIZE / 2


def build_board_diagram(game: str, arrow_move: str | None, start_fen: str | None = None) -> BoardDiagram:
    """Return the position after the UCI moves in `game`. `arrow_move` is in UCI too, and may be illegal."""
    board = chess.Board(start_fen or chess.STARTING_FEN)
    for uci in game.split():
        board.push(chess.Move.from_uci(uci))
    last_squares = [square for move in board.move_stack[-1:] for square in (move.from_square, move.to_square)]
    king_square = board.king(board.turn)
    return BoardDiagram(
        pieces=[
            (f"{chess.COLOR_NAMES[piece.color]}-{chess.PIECE_NAMES[piece.piece_type]}", _get_corner(square))
            for square, piece in board.piece_map().items()
        ],
        last_move_squares=[_get_corner(square) for square in last_squares],
        checked_king_square=_get_corner(king_square) if king_square is not None and board.is_check() else None,
        arrow=[_get_center(arrow_move[:2]), _get_center(arrow_move[2:4])] if arrow_move else [],
        side_to_move=chess.COLOR_NAMES[board.turn].title(),
        fen=board.fen(),
    )

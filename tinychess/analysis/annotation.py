"""A game as PGN, with a model's analysis in a comment after each move."""

import chess
import chess.pgn

from tinychess.analysis.comments import append_comment
from tinychess.analysis.records import PositionRecord, format_probability, format_top_moves
from tinychess.labels.targets import convert_to_centipawns
from tinychess.play.pgn_format import sanitize_tag_value


def _describe_position(previous: PositionRecord | None, position: PositionRecord, is_final: bool) -> str:
    """The comment between the move that was played in `previous` and `position`, to which it leads."""
    parts = []
    if previous and (played := previous["played"]):
        parts.append(f"played {format_probability(played['probability'])}")
        if previous["top"]:
            parts.append(f"top {format_top_moves(previous)}")
    if position["value"] is not None:
        parts.append(f"White's score {format_probability(position['value'])}")
    if is_final and position["top"]:
        parts.append(f"next {format_top_moves(position)}")
    return "; ".join(parts)


def format_annotated_pgn(game: chess.pgn.Game, positions: list[PositionRecord], annotator: str) -> str:
    """Adds to `game`, whose own comments and variations stay. `[%eval]` is added only if it has none."""
    nodes = [game, *game.mainline()]
    has_evaluations = any(node.eval() is not None for node in nodes)
    for node, previous, position in zip(nodes, [None, *positions], positions, strict=False):
        if previous is None and len(nodes) > 1:
            continue
        comment = _describe_position(previous, position, is_final=node is nodes[-1])
        if not has_evaluations and position["value"] not in (None, 0, 1):
            comment = f"[%eval {convert_to_centipawns(position['value'] or 0) / 100:.2f}] {comment}"
        if comment:
            append_comment(node, comment)
    annotators = filter(None, [game.headers.get("Annotator"), sanitize_tag_value(annotator)])
    game.headers["Annotator"] = "; ".join(annotators)
    return game.accept(chess.pgn.StringExporter()) + "\n\n"

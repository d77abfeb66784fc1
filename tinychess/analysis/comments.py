"""The comments of a PGN node. python-chess 1 stores one string, `comment`, and later versions a list, `comments`."""

import chess.pgn


def read_comments(node: chess.pgn.GameNode) -> str:
    return " ".join(node.comments) if hasattr(node, "comments") else vars(node)["comment"]


def append_comment(node: chess.pgn.GameNode, comment: str) -> None:
    if hasattr(node, "comments"):
        node.comments.append(comment)
    else:
        vars(node)["comment"] = f"{read_comments(node)} {comment}".strip()

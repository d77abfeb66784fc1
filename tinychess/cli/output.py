"""Prints results on standard output. Progress goes to standard error; see `progress`."""

import json
from collections.abc import Iterable, Sequence


def print_json(value: object) -> None:
    print(json.dumps(value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], *, text_column_count: int = 1) -> None:
    """The first `text_column_count` columns are left-aligned. Cells are plain text, and are never truncated."""
    body = list(rows)
    widths = [max(len(row[index]) for row in (columns, *body)) for index in range(len(columns))]
    separator = ["-" * width for width in widths]
    for row in (columns, separator, *body):
        cells = (
            cell.ljust(widths[index]) if index < text_column_count else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        )
        print("  ".join(cells).rstrip())


def sanitize_text(text: str) -> str:
    """Replace control characters. Names and error messages from untrusted files may hold terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)

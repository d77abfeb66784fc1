"""Text formats that several reports share. It imports neither numpy nor torch."""

import csv
import io
from collections.abc import Iterable, Sequence

from tinychess.evaluation.figures import Interval
from tinychess.utils.json_types import JsonObject, JsonValue


def format_difference(difference: float, interval: Interval) -> str:
    """Format a difference of two rates in percentage points, as `+1.43 (+0.78 to +2.09)`."""
    low, high = interval
    return f"{100 * difference:+.2f} ({100 * low:+.2f} to {100 * high:+.2f})"


def _escape_formula(cell: JsonValue) -> JsonValue:
    """A spreadsheet evaluates a cell that begins like a formula, unless an apostrophe precedes it."""
    if not isinstance(cell, str):
        return cell
    text = " ".join(cell.splitlines())
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_csv(columns: Sequence[str], rows: Iterable[JsonObject]) -> str:
    """A cell is empty if its row lacks the column."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue()

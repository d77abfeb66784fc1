"""Measurements from a CSV file that was exported from a spreadsheet or written by hand."""

import csv
import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tinychess.errors import DataError
from tinychess.scaling.points import (
    FLOPS_PER_PARAM_TOKEN,
    Measurements,
    Point,
    find_column,
    select_family,
    select_score_column,
    split_words,
)

MAX_CHARACTERS = 10_000_000
_PARAMS_COLUMNS = ("params", "parameters", "n_params", "num_params", "N")
_TOKENS_COLUMNS = ("tokens", "n_tokens", "num_tokens", "training_tokens", "D")
_FLOPS_COLUMNS = ("flops", "training_flops")
_HOURS_COLUMNS = ("device_hours", "gpu_hours")
_MISSING_MARKERS = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"}
_SUFFIX_EXPONENTS = {"": 0, "%": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_SUMMARY_WORDS = {"total", "sum", "mean", "average"}
_HEADER_SEARCH_LINES = 20


def _parse_number(cell: str, decimal_mark: str) -> float | None:
    """Parse `91400000`, `91,400,000`, `9.14E+07`, `91.4M` or `54.09%`. None if `cell` is not a finite number."""
    separator = "[\\s_'\u2019" + {".": ",", ",": "."}[decimal_mark] + "]"
    # Groups of three digits, Indian grouping, or no separators.
    integer_part = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}|\d*"
    pattern = rf"'?([-+]?)({integer_part})(?:[{decimal_mark}](\d*))?(?:e([-+]?\d{{1,3}}))?\s*([%kmbgt]?)"
    match = re.fullmatch(pattern, cell.lower().replace("\u2212", "-"))
    if not match:
        return None
    sign, integer_text, fraction_digits, exponent_text, suffix = match.groups()
    if not integer_text and not fraction_digits:
        return None
    integer_digits = re.sub(r"\D", "", integer_text)
    exponent = int(exponent_text or 0) + _SUFFIX_EXPONENTS[suffix]
    value = float(f"{sign}0{integer_digits}.{fraction_digits or 0}e{exponent}")
    return value if math.isfinite(value) else None


def _infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that some of the cells require, or None if they require neither or both."""
    valid_marks_by_cell = ([mark for mark in ".," if _parse_number(cell, mark) is not None] for cell in cells)
    required_marks = {marks[0] for marks in valid_marks_by_cell if len(marks) == 1}
    return required_marks.pop() if len(required_marks) == 1 else None


@dataclass(frozen=True)
class _CsvTable:
    path: Path
    delimiter: str
    columns: list[str]
    rows: dict[int, list[str]]  # by line number

    def get_cells(self, column: str | None) -> dict[int, str]:
        """Return the cells of `column` by line number, without missing ones."""
        if column is None:
            return {}
        if sum(find_column([other], [column]) is not None for other in self.columns) > 1:
            raise DataError(f"{self.path} has more than one column named {column!r}. Rename or remove the others.")
        index = self.columns.index(column)
        return {line: row[index] for line, row in self.rows.items() if row[index].lower() not in _MISSING_MARKERS}

    def parse_column(self, column: str | None) -> dict[int, float]:
        """Return the values of `column` by line number, without missing ones.

        The other cells of the column, or else of the file, determine the decimal mark of a cell such as 1,234.
        """
        cells = self.get_cells(column)
        if not cells:
            return {}
        decimal_marks = (
            _infer_decimal_mark(cells.values())
            or _infer_decimal_mark(cell for row in self.rows.values() for cell in row)
            or ("." if self.delimiter == "," else ".,")
        )
        values = {}
        for line_number, cell in cells.items():
            candidates = {value for mark in decimal_marks if (value := _parse_number(cell, mark)) is not None}
            prefix = f"{self.path}, line {line_number}: {column!r} is {cell!r}"
            if len(candidates) > 1:
                raise DataError(
                    f"{prefix}, which may be {min(candidates):g} or {max(candidates):g}. Write it as 1234.5."
                )
            if not candidates:
                raise DataError(f"{prefix}, which is not a number in the file's format. Write it as 1234.5.")
            values[line_number] = candidates.pop()
        return values

    def parse_named_column(self, names: Iterable[str]) -> dict[int, float]:
        return self.parse_column(find_column(self.columns, names))


def _parse_rows(path: Path, lines: list[str], start: int, delimiter: str, header: list[str]) -> dict[int, list[str]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    rows = {}
    for row in reader:
        line_number = start + reader.line_num
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise DataError(
                f"{path}, line {line_number}: {len(cells)} cells under a header of {len(header)}. Quote commas."
            )
        if any(cells) and cells != header and not cells[0].startswith("#"):
            rows[line_number] = cells + [""] * (len(header) - len(cells))
    return rows


def _read_table(path: Path) -> _CsvTable:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    if len(text) > MAX_CHARACTERS:
        raise DataError(f"{path} is longer than {MAX_CHARACTERS:,} characters, the limit for a CSV of results.")
    lines = io.StringIO(text).readlines()
    for line_index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in ",;\t|":
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if find_column(header, _PARAMS_COLUMNS) and find_column(header, _TOKENS_COLUMNS):
                return _CsvTable(path, delimiter, header, _parse_rows(path, lines, line_index + 1, delimiter, header))
    raise DataError(f"{path} has no header with the columns params and tokens. It needs those two and a score.")


def _find_pre_anneal_column(columns: list[str], score_column: str) -> str | None:
    """Find the column named `pre_anneal_` and some or all words of `score_column`: `pre_anneal_top1_pct`."""
    score_words = set(split_words(score_column))
    for column in sorted(columns, key=len, reverse=True):
        words = split_words(column)
        if column != score_column and words[:2] == ["pre", "anneal"] and words[2:] and set(words[2:]) <= score_words:
            return column
    return None


def _read_trunks(table: _CsvTable, params: dict[int, float], has_pre_anneal: bool) -> dict[int, str]:
    """With scores from before an anneal and no column of trunks, the rows of each size are taken to share a trunk."""
    if trunk_column := find_column(table.columns, ["trunk"]):
        return table.get_cells(trunk_column)
    return {line_number: f"{count:.0f} params" for line_number, count in params.items()} if has_pre_anneal else {}


def read_csv_measurements(path: Path, score_name: str | None, requested_family: str | None = None) -> Measurements:
    try:
        table = _read_table(path)
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV file: {error}.") from None
    score_column = select_score_column([column for column in table.columns if column], score_name)
    params = table.parse_named_column(_PARAMS_COLUMNS)
    tokens = table.parse_named_column(_TOKENS_COLUMNS)
    hours = table.parse_named_column(_HOURS_COLUMNS)
    speeds = table.parse_named_column(["tokens_per_second"])
    progress = table.parse_named_column(["progress"])
    scores = table.parse_column(score_column)
    pre_anneal_scores = table.parse_column(_find_pre_anneal_column(table.columns, score_column))
    flops = table.parse_named_column(_FLOPS_COLUMNS)
    trunks = _read_trunks(table, params, bool(pre_anneal_scores))
    families = table.get_cells(find_column(table.columns, ["family"]))
    summary_lines = {line for line, row in table.rows.items() if _SUMMARY_WORDS.intersection(split_words(row[0])[:1])}
    family = select_family([families[line] for line in families.keys() - summary_lines], requested_family)
    points = []
    notes = []
    for line_number in table.rows:
        if line_number not in scores:
            notes.append(f"Left out line {line_number}, which has no score.")
            continue
        if line_number in summary_lines:
            notes.append(f"Left out line {line_number}, which is a summary row.")
            continue
        if families.get(line_number) != family:
            notes.append(f"Left out the rows whose family is not {family!r}.")
            continue
        for name, counts in (("params", params), ("tokens", tokens)):
            if not 1 <= counts.get(line_number, 0) < 1e20 or not counts[line_number].is_integer():
                raise DataError(f"{path}, line {line_number}: {name} must be an integer, such as 91400000 or 91.4M.")
        if min(hours.get(line_number, 1), speeds.get(line_number, 1)) <= 0:
            raise DataError(f"{path}, line {line_number}: hours and speeds must be above 0, or blank.")
        if flops and not tokens[line_number] <= flops.get(line_number, 0) < 1e40:
            raise DataError(
                f"{path}, line {line_number}: flops must be the run's total, such as 2.1e18. Correct it, or remove the "
                "column to count 6 x params x tokens."
            )
        if progress.get(line_number, 1) < 1:
            notes.append("Left out the rows whose progress is under 1: they are not annealed.")
            continue
        device_hours = hours.get(line_number)
        if device_hours is None and line_number in speeds:
            device_hours = tokens[line_number] / speeds[line_number] / 3600
        point = Point(
            params=params[line_number],
            tokens=tokens[line_number],
            flops=flops.get(line_number, FLOPS_PER_PARAM_TOKEN * params[line_number] * tokens[line_number]),
            score=scores[line_number],
            pre_anneal=pre_anneal_scores.get(line_number),
            device_hours=device_hours,
            trunk=trunks.get(line_number),
        )
        points.append(point)
    return Measurements(score_column, points, list(dict.fromkeys(notes)), family, has_counted_flops=bool(flops))

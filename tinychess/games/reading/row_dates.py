"""Parsing dates in table columns, as spreadsheets, pandas and APIs write them."""

import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from functools import lru_cache

# Besides `strptime` formats: numbers of these units since an epoch.
EPOCH_MILLISECONDS, _EPOCH_SECONDS, _SPREADSHEET_DAYS = "milliseconds", "seconds", "days"
_NUMERIC_FORMATS = {
    EPOCH_MILLISECONDS: (date(1970, 1, 1), 86_400_000),
    _EPOCH_SECONDS: (date(1970, 1, 1), 86_400),
    _SPREADSHEET_DAYS: (date(1899, 12, 30), 1),
}
_NUMERIC_YEARS = range(1980, 2100)  # no number is in this range in two units
_TEXT_FORMATS = ("%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
_DATE_PARTS = re.compile(r"\s*(\w+)[-./, ]+(\w+)[-./, ]+(\d{4})\b")


@lru_cache(4096)
def _parse_parts(parts: str, date_format: str) -> date:
    return datetime.strptime(parts, date_format).date()


def parse_date(text: str, date_format: str) -> date | None:
    try:
        if date_format in _NUMERIC_FORMATS:
            epoch, units_per_day = _NUMERIC_FORMATS[date_format]
            day = epoch + timedelta(float(text) // units_per_day)
            return day if day.year in _NUMERIC_YEARS else None
        match = _DATE_PARTS.match(text)
        return _parse_parts(" ".join(match.groups()), date_format) if match else None
    except (ValueError, OverflowError):
        return None


def infer_date_format(texts: Sequence[str]) -> str | None:
    """Return the format that parses the most `texts`, or None if none does or a tie gives different dates."""
    formats = (*_NUMERIC_FORMATS, *_TEXT_FORMATS)
    dates_by_format = {date_format: tuple(parse_date(text, date_format) for text in texts) for date_format in formats}
    parsed_counts = {date_format: len(texts) - dates.count(None) for date_format, dates in dates_by_format.items()}
    best_format = max(formats, key=parsed_counts.__getitem__)
    best_count = parsed_counts[best_format]
    distinct_results = {
        dates_by_format[date_format] for date_format in formats if parsed_counts[date_format] == best_count
    }
    return best_format if best_count and len(distinct_results) == 1 else None

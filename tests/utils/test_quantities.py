import pytest

from tinychess.errors import ConfigError
from tinychess.utils.config import parse_count, parse_seconds


@pytest.mark.parametrize("text", ["1e6", "1M", "1m", "1_000_000", "1,000,000", "1000k", 1e6])
def test_parse_count_accepts_common_notations(text):
    assert parse_count(text) == 1_000_000


@pytest.mark.parametrize("text", ["90", "90s", "1.5m", "1m30s", "1 min 30 s", 90])
def test_parse_seconds_accepts_common_notations(text):
    assert parse_seconds(text) == 90


@pytest.mark.parametrize(
    ("parse", "text"), [(parse_count, "1,5M"), (parse_count, "-1"), (parse_seconds, "1h30"), (parse_seconds, "0m")]
)
def test_ambiguous_or_out_of_range_quantity_is_rejected(parse, text):
    with pytest.raises(ConfigError):
        parse(text)

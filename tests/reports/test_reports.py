"""Number formatting. test_eval_command.py and test_sweep_page.py cover the pages."""

from tinychess.reports.tables import format_percent


def test_format_percent_never_rounds_up_to_100():
    assert format_percent(0.999999) == "99.99"
    assert format_percent(1.0) == "100.00"

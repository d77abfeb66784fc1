"""`check` for a command whose --time includes packaging."""

import time
from pathlib import Path

from tinychess.evaluation.isolation import Limits
from tinychess.evaluation.timed_scoring import abort_after
from tinychess.submission.check import check_entry
from tinychess.submission.check_files import check_files
from tinychess.submission.findings import Finding, make_warning

_TIMEOUT_TEXT = "timed out after"  # in the finding for a worker process that exceeds its `Limits`


def check_by_deadline(directory: Path, *, trust: bool, deadline: float | None) -> list[Finding]:
    """Check an entry. If its model is still running at `deadline`, a `time.monotonic()` value, check only its files."""
    if deadline is None:
        return check_entry(directory, trust=trust)
    timeout_seconds = max(deadline - time.monotonic(), 1.0)
    # `abort_after` stops a built-in model in this process, and `Limits` stops custom code in its worker.
    with abort_after(timeout_seconds):
        findings = check_entry(directory, trust=trust, limits=Limits(seconds=timeout_seconds))
        if time.monotonic() < deadline or not any(_TIMEOUT_TEXT in finding.problem for finding in findings):
            return findings
    command = "tinychess check --trust-remote-code" if trust else "tinychess check"
    warning = make_warning("--time ended before the model's answers were checked.", f"Run `{command}` on the entry.")
    return [*check_files(directory), warning]

"""The errors and warnings that `check` reports."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from tinychess.models.base import CHALLENGE_CAP

Severity = Literal["error", "warning"]  # an error gets the entry refused, or its moves misread in every game

SEPARATOR_FIX = "Make the tokenizer end every move, the prompt's last one too, with a token that decodes to a space."
TRUNCATION_FIX = 'Set "truncation_side": "left" in tokenizer_config.json, or train with a larger n_ctx.'
_TRUST_FIX = "If you trust the code, add --trust-remote-code."


class Finding(NamedTuple):
    severity: Severity
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.problem} {self.fix}"

    def to_json(self) -> dict[str, str]:
        """Return the object that `check --json` prints."""
        return {"severity": self.severity, "what": self.problem, "fix": self.fix}


def make_error(problem: str, fix: str) -> Finding:
    return Finding("error", problem, fix)


def make_warning(problem: str, fix: str) -> Finding:
    return Finding("warning", problem, fix)


def sort_errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")


def select_errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def warn_code_not_run(skipped_checks: str) -> Finding:
    return make_warning(f"The code is not trusted, so it was not run: {skipped_checks} are unchecked.", _TRUST_FIX)


def is_code_not_run(finding: Finding) -> bool:
    return finding.fix == _TRUST_FIX


def check_parameter_count(parameter_count: int) -> list[Finding]:
    if parameter_count <= CHALLENGE_CAP:
        return []
    problem = f"The model has {parameter_count:,} parameters, over the cap of {CHALLENGE_CAP:,}."
    return [make_error(problem, "Choose a smaller shape; `tinychess budget` lists those that fit.")]

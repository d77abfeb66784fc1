"""`check` on an entry: everything that the arena would refuse or misread, detected before the upload."""

from pathlib import Path

from tinychess.artifacts.entries import describe_error, find_entry_family, has_remote_code
from tinychess.artifacts.loading import load_builtin_model
from tinychess.errors import EntryError
from tinychess.evaluation.isolation import Limits, run_isolated
from tinychess.submission.check_files import check_files, infer_findings_from_files
from tinychess.submission.check_play import check_external_model, check_loaded_model
from tinychess.submission.findings import Finding, make_error, sort_errors_first, warn_code_not_run


def _check_model(directory: Path, trust: bool, limits: Limits) -> list[Finding]:
    try:
        is_builtin = find_entry_family(directory) is not None
        has_code = has_remote_code(directory)
    except EntryError:  # a config is missing or damaged, which `check_files` reports
        return infer_findings_from_files(directory)
    try:
        if is_builtin:
            return check_loaded_model(*load_builtin_model(directory))
        if trust or not has_code:
            rows = run_isolated(check_external_model, directory, trust=trust, limits=limits, device="cpu")
            assert isinstance(rows, list)
            return [Finding(*row) for row in rows]  # the worker returns each finding as a JSON list
    except Exception as error:  # a tokenizer with edited settings can raise any exception
        fix = "Make AutoTokenizer and AutoModelForCausalLM load it with trust_remote_code=True, and answer a prompt."
        return [make_error(describe_error(error), fix), *infer_findings_from_files(directory)]
    return [*infer_findings_from_files(directory), warn_code_not_run("loading, move encoding, answers and causality")]


def check_entry(directory: Path, *, trust: bool = False, limits: Limits | None = None) -> list[Finding]:
    """Return errors, then warnings. Code that tinychess does not ship runs only with `trust`, in a worker process."""
    if not directory.is_dir():
        raise EntryError(f"{directory} is not a directory.")
    return sort_errors_first([*check_files(directory), *_check_model(directory, trust, limits or Limits())])

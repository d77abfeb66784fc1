"""`export` and `submit`: a model for other runtimes, and an entry on the Hub."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from tinychess.api.play import load_model_and_tokenizer, require_model
from tinychess.errors import EntryError
from tinychess.submission.destination import require_author
from tinychess.utils.config import require
from tinychess.utils.files import require_replaceable

if TYPE_CHECKING:
    from tinychess.submission.export import ExportResult
    from tinychess.submission.upload import UploadPlan

ORGANISATION = "LLM-course"
_PLACEHOLDER_USER = "USER"  # for a dry run, which does not look up the logged-in user


class SubmitResult(TypedDict):
    repository: str
    url: str
    files: list[str]
    hidden_entries: list[str]  # the repositories that this one displaces from the arena's menu
    uploaded: bool


def export(
    model: str | Path, *, out: str | Path | None = None, force: bool = False, trust_remote_code: bool = False
) -> "ExportResult":
    """Write a run or an entry as ONNX. Return the files, and the largest difference of their logits from torch's."""
    output_path = Path(out) if out else Path(f"{Path(model).resolve().name}.onnx")
    require_model(model)
    require(output_path.suffix == ".onnx", f"--out names a file that ends in .onnx, not {output_path}.")
    require_replaceable(output_path, force=force)
    has_onnx_extra = all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))
    require(has_onnx_extra, "Exporting needs the onnx extra: pip install onnx onnxscript onnxruntime.")

    from tinychess.submission.export import export_onnx

    loaded_model, tokenizer = load_model_and_tokenizer(model, trust_remote_code)
    return export_onnx(loaded_model, tokenizer, output_path, force=force)


def _require_valid_entry(directory: Path, trust: bool) -> list[str]:
    """Refuse an entry in which `check` finds an error, and return the warnings that also apply to the upload."""
    from tinychess.submission.check import check_entry
    from tinychess.submission.check_files import MISSING_ENTRANT_WARNING
    from tinychess.submission.findings import select_errors

    findings = check_entry(directory, trust=trust)
    if errors := select_errors(findings):
        hint = f" `tinychess check` lists all {len(errors)} errors." if len(errors) > 1 else ""
        raise EntryError(f"Nothing was uploaded: {errors[0].problem} {errors[0].fix}{hint}")
    return [str(finding) for finding in findings if finding != MISSING_ENTRANT_WARNING]  # the upload adds that line


def _resolve_entrant(directory: Path, dry_run: bool) -> str:
    """Return the user to credit when --author names none."""
    from tinychess.submission import upload

    credited_user = upload.read_entrant(directory)
    user = (credited_user or _PLACEHOLDER_USER) if dry_run else upload.fetch_logged_in_user()
    require_author(user)
    require(
        (credited_user or user).lower() == user.lower(),
        f"The card credits {credited_user!r}, but you are logged in as {user}. Name the entrant with --author.",
    )
    return user


def submit(
    directory: str | Path,
    *,
    confirm: Callable[["UploadPlan", list[str]], bool],
    name: str | None = None,
    author: str | None = None,
    organisation: str = ORGANISATION,
    force: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> SubmitResult:
    """Check an entry, and upload it if `confirm`, called with the plan and the check's warnings, returns true.

    A dry run also calls `confirm`, and never contacts the Hub.
    """
    directory = Path(directory)
    require(directory.is_dir(), f"{directory} is not a directory.")
    is_entry = (directory / "config.json").is_file()
    require(is_entry, f"{directory} is not an entry. `tinychess package` makes one from a run.")
    require_author(author)

    from tinychess.submission import upload

    warnings = _require_valid_entry(directory, trust_remote_code)
    user = author or _resolve_entrant(directory, dry_run)
    repository = upload.build_repository_name(organisation, user, name or directory.resolve().name)
    existing_files: list[str] = []
    hidden_entries: list[str] = []
    if not dry_run:
        if author:
            upload.fetch_logged_in_user()  # reports a missing or invalid token before the confirmation
        upload.require_public_or_missing(repository)
        existing_files = upload.list_repository_files(repository)
        require(
            force or not existing_files, f"{repository} is already on the Hub. Choose another --name, or add --force."
        )
        hidden_entries = upload.list_hidden_entries(repository)
    plan = upload.plan_upload(directory, repository, user, existing_files, hidden_entries)
    should_upload = confirm(plan, warnings) and not dry_run
    if should_upload:
        upload.upload_entry(plan)
    return {
        "repository": repository,
        "url": plan.url,
        "files": list(plan.file_sizes),
        "hidden_entries": hidden_entries,
        "uploaded": should_upload,
    }

"""`tinychess export` and `tinychess submit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.options import Trust
from tinychess.cli.output import print_json, print_table, sanitize_text
from tinychess.cli.play import Force, Model
from tinychess.utils.config import require

if TYPE_CHECKING:
    from tinychess.submission.upload import UploadPlan

_MENU_RULE = (
    "The menu lists only the newest repository whose name has the same word after `chess-`; "
    "to score a hidden entry, type its name."
)


def export(
    model: Model,
    onnx: Annotated[bool, Option("--onnx", help="Write ONNX, which is the only format.")] = False,
    out: Annotated[Path | None, Option(help="The file to write. [default: MODEL's name + .onnx]")] = None,
    force: Force = False,
    trust_remote_code: Trust = False,
    as_json: options.Json = False,
) -> None:
    """Write a model as ONNX, for games of any length, checked against torch."""
    from tinychess.api import publish as api

    require(onnx, "Name the format: --onnx.")
    result = api.export(model, out=out, force=force, trust_remote_code=trust_remote_code)
    if as_json:
        print_json(result)
        return
    files = " and ".join(result["files"])
    size = f"{result['bytes'] / 1e6:.1f} MB"
    print(f"Wrote {files} ({size}). In onnxruntime its logits are within {result['difference']:.1e} of torch's.")


def _print_upload_plan(plan: "UploadPlan", warnings: list[str]) -> None:
    print("The entry passes `check`.", *map(sanitize_text, warnings), sep="\n")
    print(f"\nThese files go to {plan.url}, in public, submitted by {plan.user}:\n")
    print_table(["file", "bytes"], [[sanitize_text(name), f"{size:,}"] for name, size in plan.file_sizes.items()])
    if plan.excluded_names:
        print("\nNot uploaded:", sanitize_text(", ".join(plan.excluded_names)))
    if plan.existing_files:
        print("\nThis replaces the existing entry.")
    if plan.hidden_entries:
        names = sanitize_text(", ".join(plan.hidden_entries))
        print(f"\nThis upload hides {names} from the arena's menu. {_MENU_RULE}")


def _read_confirmation() -> bool:
    try:
        return input("\nUpload? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def submit(
    directory: Annotated[Path, Argument(help="An entry's directory.")],
    name: Annotated[str | None, Option(help="The end of chess-<user>-<name>. [default: the directory's name]")] = None,
    author: Annotated[str | None, Option(help="The entrant. [default: the logged-in user]")] = None,
    org: Annotated[str, Option(help="The Hub organisation.")] = "LLM-course",
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the files, without contacting the Hub.")] = False,
    yes: Annotated[bool, Option("--yes", help="Upload without confirmation.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the Hub entry of that name.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Check an entry, list its files and their destination, and upload them to the Hub after confirmation."""
    from tinychess.api import publish as api

    def confirm_upload(plan: "UploadPlan", warnings: list[str]) -> bool:
        _print_upload_plan(plan, warnings)
        return dry_run or yes or _read_confirmation()

    result = api.submit(
        directory,
        confirm=confirm_upload,
        name=name,
        author=author,
        organisation=org,
        force=force,
        dry_run=dry_run,
        trust_remote_code=trust_remote_code,
    )
    require(result["uploaded"] or dry_run, "Nothing was uploaded. Answer y, or add --yes.")
    if dry_run:
        print("\nThis was a dry run: nothing was uploaded.")
        print(f"An upload would hide your earlier entries, if any, from the arena's menu. {_MENU_RULE}")
    else:
        print(f"\nUploaded to {result['url']}.")
    print(
        "Uploading does not score an entry. To get it on the leaderboard, open the Chess 1M Challenge arena, "
        f"pick {result['repository']} and run its evaluation."
    )

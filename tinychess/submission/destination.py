"""Validation of an entry's output directory and author. Both are checked before any long computation."""

import re
from pathlib import Path

from tinychess.artifacts.directories import is_own_record
from tinychess.artifacts.runs import ENTRY_RECORD
from tinychess.utils.config import require
from tinychess.utils.files import require_writable
from tinychess.utils.staging import recover_interrupted_writes


def require_author(author: str | None) -> None:
    is_valid = author is None or re.fullmatch(r"[A-Za-z0-9][\w.-]{0,95}", author, re.ASCII)
    require(is_valid, f"--author takes a Hugging Face user name (letters, digits, '-', '_' and '.'), not {author!r}.")


def require_free_destination(directory: Path, replace: bool = False) -> None:
    """Accept a missing or empty `directory`, or, with `replace`, an entry that tinychess packaged."""
    recover_interrupted_writes(directory)
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        require(directory.resolve() != Path.cwd(), "The entry needs a directory of its own. Choose another --out.")
        require_writable(directory)
        return
    is_entry = is_own_record(directory / ENTRY_RECORD, "entry")
    require(is_entry, f"{directory} exists and is not an entry that tinychess packaged. Choose another --out.")
    require(replace, f"{directory} already holds an entry. Choose another --out, or replace it with `package --force`.")

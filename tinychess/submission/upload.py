"""Uploading an entry to the Hub. `huggingface_hub` finds and sends the access token."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from tinychess.artifacts.entries import WEIGHT_FILES, create_hub_client, read_entry_json
from tinychess.artifacts.runs import ENTRY_RECORD, TRAINED_GAMES, VALIDATION_GAMES
from tinychess.errors import EntryError, HubNotFoundError
from tinychess.submission.card import CARD_FILE
from tinychess.submission.custom_files import TRAINING_FILE, list_custom_file_names
from tinychess.submission.reproduction import RECIPE_FILE_PATTERN
from tinychess.utils.config import get_subtable, require
from tinychess.utils.hub import call_hub
from tinychess.utils.json_types import JsonObject
from tinychess.utils.source_files import DATA_MODULE

_ENTRY_FILES = {
    CARD_FILE,
    ENTRY_RECORD,
    TRAINED_GAMES,
    VALIDATION_GAMES,
    *WEIGHT_FILES,
    "config.json",
    "generation_config.json",
    "model.py",
    "tokenizer.py",
    TRAINING_FILE,
    DATA_MODULE,
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
}
_ENTRANT_PATTERN = re.compile(r"\*\*Submitted by\*\*:\s*\[([^\]]+)\]\([^)]*\)")


@dataclass(frozen=True, kw_only=True)
class UploadPlan:
    directory: Path
    repository: str
    url: str
    user: str
    file_sizes: dict[str, int]  # in bytes, of the files to upload
    excluded_names: list[str]  # the other files in `directory`
    card_text: str  # README.md as it is uploaded
    existing_files: list[str]  # in the repository, when the plan was made
    hidden_entries: list[str]  # the repositories that this one displaces from the arena's menu


def fetch_logged_in_user() -> str:
    require(get_token(), "You are not logged in to Hugging Face. Run `hf auth login`, or set HF_TOKEN.")
    return call_hub("Cannot look up the logged-in user", create_hub_client().whoami)["name"]


def _read_card(directory: Path) -> str:
    path = directory / CARD_FILE
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""


def read_entrant(directory: Path) -> str | None:
    """Return the user that the entry's card credits."""
    match = _ENTRANT_PATTERN.search(_read_card(directory))
    return match[1] if match else None


def _set_entrant(card_text: str, user: str) -> str:
    entrant_line = f"**Submitted by**: [{user}](https://huggingface.co/{user})"
    if _ENTRANT_PATTERN.search(card_text):
        return _ENTRANT_PATTERN.sub(lambda match: entrant_line, card_text)
    return f"{card_text.rstrip()}\n\n{entrant_line}\n".lstrip()


def _is_entry_file(name: str) -> bool:
    """Whether loading reads a file of this name, or `package` writes one."""
    return name in _ENTRY_FILES or bool(RECIPE_FILE_PATTERN.fullmatch(name))


def _read_recipe_table(directory: Path) -> JsonObject:
    if not (directory / ENTRY_RECORD).is_file():
        return {}
    return get_subtable(read_entry_json(directory, ENTRY_RECORD), "recipe")


def _list_upload_files(directory: Path) -> list[str]:
    """Return the entry's own files, the modules that its code imports, and the data files that `package` wrote."""
    from transformers.dynamic_module_utils import get_relative_import_files

    imported_names = {
        Path(imported_path).name
        for name in ("model.py", "tokenizer.py")
        for imported_path in get_relative_import_files(directory / name)
    }
    custom_names = list_custom_file_names(directory, _read_recipe_table(directory))
    names = [path.name for path in directory.iterdir() if path.is_file()]
    return sorted(name for name in names if _is_entry_file(name) or name in imported_names | custom_names)


def _is_valid_repository_name(repository: str) -> bool:
    try:
        validate_repo_id(repository)
    except HFValidationError:
        return False
    return repository.isascii()


def build_repository_name(organisation: str, user: str, name: str) -> str:
    """Return `<organisation>/chess-<user>-<name>`, without repeating a `chess-` or user prefix of `name`."""
    suffix = name.removeprefix("chess-").removeprefix(f"{user}-")
    repository = f"{organisation}/chess-{user}-{suffix}"
    require(
        _is_valid_repository_name(repository),
        f"{name!r} in {organisation!r} is not a Hub name. Choose --name from letters, digits and '-'.",
    )
    return repository


def list_repository_files(repository: str) -> list[str]:
    """Return no files for a missing repository, and for one that an earlier upload created and left empty."""
    try:
        names = call_hub(
            f"Cannot list the files of {repository}", lambda: create_hub_client().list_repo_files(repository)
        )
    except HubNotFoundError:
        return []
    return [name for name in names if name != ".gitattributes"]


def _fetch_restriction(repository: str) -> str | None:
    """Return "private" or "gated", either of which stops the arena from loading the entry, or None if it is public."""
    model_info = call_hub(
        f"Cannot look up the visibility of {repository}", lambda: create_hub_client().model_info(repository)
    )
    if model_info.private:
        return "private"
    return "gated" if model_info.gated else None


def _get_repository_url(repository: str) -> str:
    return f"{create_hub_client().endpoint}/{repository}"


def _describe_restriction(repository: str, restriction: str) -> str:
    settings_url = f"{_get_repository_url(repository)}/settings"
    return f"{repository} is {restriction}, so the arena cannot load it. Give everyone access at {settings_url}"


def require_public_or_missing(repository: str) -> None:
    """Visibility is never changed here, since that would publish the repository's other files and its history."""
    try:
        restriction = _fetch_restriction(repository)
    except HubNotFoundError:
        return
    if restriction:
        description = _describe_restriction(repository, restriction)
        raise EntryError(f"Nothing was uploaded: {description} or choose another --name.")


def get_menu_key(repository: str) -> str | None:
    """The arena's menu lists only the newest repository for each key: the second hyphen-separated word of the name."""
    name = repository.partition("/")[2]
    words = name.split("-")
    return words[1] if "chess" in name.lower() and len(words) > 1 else None


def list_hidden_entries(repository: str) -> list[str]:
    """Return the organisation's other public entries with the same menu key, which an upload to `repository` hides."""
    organisation = repository.partition("/")[0]
    menu_key = get_menu_key(repository)
    models = call_hub(
        f"Cannot list the entries of {organisation}",
        lambda: list(create_hub_client().list_models(author=organisation, search=menu_key)),
    )
    public_names = (model.id for model in models if not model.private)
    return sorted(name for name in public_names if get_menu_key(name) == menu_key and name != repository)


def plan_upload(
    directory: Path, repository: str, user: str, existing_files: list[str], hidden_entries: list[str]
) -> UploadPlan:
    card_text = _set_entrant(_read_card(directory), user)
    file_sizes = {name: (directory / name).stat().st_size for name in _list_upload_files(directory)}
    file_sizes[CARD_FILE] = len(card_text.encode())
    return UploadPlan(
        directory=directory,
        repository=repository,
        url=_get_repository_url(repository),
        user=user,
        file_sizes=file_sizes,
        excluded_names=sorted(path.name for path in directory.iterdir() if path.name not in file_sizes),
        card_text=card_text,
        existing_files=existing_files,
        hidden_entries=hidden_entries,
    )


def upload_entry(plan: UploadPlan) -> None:
    """Upload in one commit, so that the Hub holds the whole entry or none of it."""
    if list_repository_files(plan.repository) != plan.existing_files:
        raise EntryError(f"{plan.repository} has changed on the Hub in the meantime. Submit again.")
    sources = {
        name: plan.card_text.encode() if name == CARD_FILE else plan.directory / name for name in plan.file_sizes
    }
    # Stale weights or settings would be loaded with the new ones. Any other file in the repository stays.
    stale_names = [name for name in plan.existing_files if _is_entry_file(name) and name not in plan.file_sizes]

    def commit_files() -> None:
        additions = [CommitOperationAdd(name, source) for name, source in sources.items()]
        deletions = [CommitOperationDelete(name) for name in stale_names]
        client = create_hub_client()
        client.create_repo(plan.repository, private=False, exist_ok=True)
        client.create_commit(plan.repository, [*additions, *deletions], commit_message=f"Entry by {plan.user}")

    call_hub(f"Cannot upload to {plan.repository}", commit_files)
    # `private=False` does not change an existing repository, and an organisation's policy may override it.
    if restriction := _fetch_restriction(plan.repository):
        raise EntryError(f"The entry was uploaded, but {_describe_restriction(plan.repository, restriction)}")

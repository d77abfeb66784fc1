"""Loading a run or an entry with built-in code, from its directory or its Hub name. It imports torch only to load."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tinychess.artifacts import entries, runs
from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import CheckpointRecord, RunRecord
from tinychess.errors import EntryError
from tinychess.utils import custom_code
from tinychess.utils.files import is_hub_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

ModelAndTokenizer = tuple["PreTrainedModel", "PreTrainedTokenizerBase"]

SPECIAL_TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")  # a config takes these through **kwargs


@dataclass(frozen=True, eq=False)
class Run:
    directory: Path
    checkpoint_path: Path
    model: "PreTrainedModel"
    tokenizer: "PreTrainedTokenizerBase"
    recipe: Recipe
    record: RunRecord
    checkpoint: CheckpointRecord


def load_run(directory: Path | str, checkpoint_name: str = runs.BEST_CHECKPOINT, *, trust: bool = False) -> Run:
    """Load a run's model. Its custom code runs only if this user has trained with that code, or with `trust`."""
    import torch

    from tinychess.artifacts.checkpoints import load_checkpoint
    from tinychess.models.building import build_model

    directory = Path(directory)
    record = runs.read_run_record(directory)
    checkpoint_path = runs.find_checkpoint(directory, checkpoint_name)
    recipe = record.parse_recipe()
    for file_name, code_hash in recipe.inference_files.items():
        if trust:
            custom_code.trust_file(directory / file_name, code_hash)
        custom_code.require_trusted(code_hash, file_name)
    tokenizer = recipe.tokenizer.get_tokenizer(directory / runs.TOKENIZER_DIRECTORY)
    checkpoint = load_checkpoint(checkpoint_path, "model")
    # A custom model may have buffers that are not saved, which the meta device would leave empty.
    is_custom = bool(recipe.model.code)
    with torch.device("cpu" if is_custom else "meta"):
        model = build_model(recipe.model, recipe.tokenizer)
    model.load_state_dict(checkpoint.sections["model"], assign=not is_custom)
    return Run(directory, checkpoint_path, model.eval(), tokenizer, recipe, record, checkpoint.record)


def _load_builtin_tokenizer(directory: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    from tinychess.tokenizers.tokenizer import ChessTokenizer

    if entries.read_auto_map(directory, "tokenizer_config.json"):
        return ChessTokenizer.from_pretrained(directory, local_files_only=True)
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    tokenizer.notation = entries.read_entry_json(directory, "tokenizer_config.json").get("notation", "arena")
    return tokenizer


def load_builtin_model(directory: Path) -> ModelAndTokenizer:
    """Load an entry that `find_entry_family` recognises, with the installed classes. None of its files is run."""
    import torch

    from tinychess.models.building import load_builtin_classes

    family = entries.find_entry_family(directory)
    if family is None:
        raise EntryError("The entry's code is not what any release of tinychess shipped.")
    config_class, model_class = load_builtin_classes(family)
    # Only the model's own settings are passed on: some of transformers' settings download and run code.
    allowed_keys = {*inspect.signature(config_class.__init__).parameters, *SPECIAL_TOKEN_ID_KEYS}
    config = entries.read_entry_json(directory, "config.json")
    try:
        with torch.device("meta"):
            model = model_class(config_class(**{key: value for key, value in config.items() if key in allowed_keys}))
        weights = {name: tensor.float().clone() for name, tensor in entries.read_weights(directory).items()}
        model.load_state_dict(weights, assign=True)
        tokenizer = _load_builtin_tokenizer(directory)
    except Exception as error:  # damaged files raise almost any exception of three libraries
        raise EntryError(f"The entry does not load: {entries.describe_error(error)}") from None
    return model.eval(), tokenizer


def is_loadable_run(directory: Path) -> bool:
    # The arena loads any directory with a config.json as an entry, whatever else it holds.
    return runs.is_run(directory) and not (directory / "config.json").exists()


def resolve_model_directory(name: str) -> Path:
    """Return the directory of a local path or of a Hub name, which is downloaded."""
    return entries.download_entry(name) if is_hub_name(name) else Path(name).expanduser()


def load_known_model(name: str, directory: Path, trust: bool) -> ModelAndTokenizer | None:
    """Load a local run or an entry with built-in code. Return None for an external entry that may be loaded."""
    if is_loadable_run(directory) and not is_hub_name(name):
        with custom_code.temporary_trust():
            run = load_run(directory, trust=trust)
        return run.model, run.tokenizer
    if not (directory / "config.json").is_file():
        raise EntryError("The directory is neither a local run nor an entry: it has no config.json.")
    runs.verify_entry_weights(directory)
    if entries.find_entry_family(directory):
        return load_builtin_model(directory)
    if not trust and entries.has_remote_code(directory):
        raise EntryError("The entry holds Python that tinychess does not ship. To run it, add --trust-remote-code.")
    return None

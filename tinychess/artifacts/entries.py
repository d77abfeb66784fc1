"""Finding entries on the Hub, reading their files, and identifying their code without running it."""

import ast
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tinychess.artifacts.shipped_code import is_shipped_model_file, is_shipped_tokenizer_file
from tinychess.errors import EntryError, TinychessError
from tinychess.models.registry import Family, list_families
from tinychess.utils.config import flatten_table
from tinychess.utils.hub import call_hub
from tinychess.utils.json_types import JsonObject

if TYPE_CHECKING:
    from huggingface_hub import HfApi
    from torch import Tensor

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_DOWNLOAD_PATTERNS = ["*.json", "*.py", "*.md", "*.txt", "*.model", "*.npy", *WEIGHT_FILES]
_CHESS_LIBRARIES = {"chess", "bulletchess", "chessboard", "chessnut", "cython_chess", "rust_chess", "stockfish"}
_BUILTIN_TOKENIZER_REFERENCES = (["tokenizer.ChessTokenizer", None], "tokenizer.ChessTokenizer")
_MAX_ERROR_LENGTH = 300


def describe_error(error: BaseException) -> str:
    """Format an exception from external code as one line."""
    message = " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
    return message if isinstance(error, TinychessError) else f"{type(error).__name__}: {message}".rstrip(": ")


def create_hub_client() -> "HfApi":
    from huggingface_hub import HfApi

    return HfApi(os.environ.get("HF_ENDPOINT"))


def download_entry(name: str) -> Path:
    """Download a Hub entry, and return its directory in the Hub's cache, which is named after the revision."""
    from huggingface_hub import snapshot_download

    endpoint = os.environ.get("HF_ENDPOINT")
    directory = call_hub(
        "There is no such directory, and the download failed",
        lambda: snapshot_download(name, allow_patterns=_DOWNLOAD_PATTERNS, ignore_patterns="*/*", endpoint=endpoint),
    )
    return Path(directory)


def list_organisation_entries(organisation: str) -> list[str]:
    """Return the organisation's models that have `chess` in their name, as the arena requires."""
    model_names = call_hub(
        f"Cannot list the models of {organisation}",
        lambda: [model.id for model in create_hub_client().list_models(author=organisation)],
    )
    entry_names = sorted(name for name in model_names if "chess" in name.rpartition("/")[2].lower())
    if not entry_names:
        raise EntryError(f"{organisation} has no model on the Hub with 'chess' in its name.")
    return entry_names


def read_entry_json(directory: Path, name: str) -> JsonObject:
    path = directory / name
    if not path.is_file():
        raise EntryError(f"There is no {name}.")
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise EntryError(f"{name} is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(content, dict):
        raise EntryError(f"{name} must hold a JSON object.")
    return content


def read_auto_map(directory: Path, name: str) -> JsonObject:
    """Return the class references in the config file `name`. transformers also takes a bare list as a tokenizer's."""
    auto_map = read_entry_json(directory, name).get("auto_map") or {}
    return auto_map if isinstance(auto_map, dict) else {"AutoTokenizer": auto_map}


def read_weights(directory: Path) -> "dict[str, Tensor]":
    import torch
    from safetensors.torch import load_file

    safetensors_path, pickle_path = (directory / name for name in WEIGHT_FILES)
    if safetensors_path.is_file():
        return load_file(safetensors_path)
    if pickle_path.is_file():
        return torch.load(pickle_path, "cpu", weights_only=True)
    raise EntryError(f"There is no {safetensors_path.name}.")


def has_remote_code(directory: Path) -> bool:
    """Whether loading the entry with transformers would run Python that the entry selects."""
    # transformers downloads and imports a Hub repository that is named as an attention or experts implementation.
    has_remote_kernel = any(
        "implementation" in key and "/" in str(value)
        for key, value in flatten_table(read_entry_json(directory, "config.json")).items()
    )
    has_auto_map = read_auto_map(directory, "config.json") or read_auto_map(directory, "tokenizer_config.json")
    return bool(has_auto_map or has_remote_kernel)


def find_entry_family(directory: Path) -> Family | None:
    """Return the entry's family, if all the code that loading would run is what a release of tinychess shipped."""
    if tokenizer_map := read_auto_map(directory, "tokenizer_config.json"):
        has_builtin_class = tokenizer_map.get("AutoTokenizer") in _BUILTIN_TOKENIZER_REFERENCES
        if not has_builtin_class or not is_shipped_tokenizer_file(directory / "tokenizer.py"):
            return None
    model_map = read_auto_map(directory, "config.json")
    references = model_map.get("AutoConfig"), model_map.get("AutoModelForCausalLM")
    for family in list_families():
        expected_references = f"model.{family.config_class_name}", f"model.{family.model_class_name}"
        if references == expected_references and is_shipped_model_file(directory / "model.py", family):
            return family
    return None


def parse_python_file(path: Path) -> ast.Module | None:
    """Return the syntax tree of `path`, or None if it is unreadable or not valid Python."""
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def list_imported_packages(path: Path) -> set[str]:
    """Return the packages that a Python file imports anywhere, by a statement or by a call with a constant name."""
    tree = parse_python_file(path)
    if tree is None:
        return set()
    module_names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            module_names.append(node.module or "")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("__import__", "import_module")):
            module_names += [str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant)]
    return {name.partition(".")[0] for name in module_names}


def imports_chess_library(path: Path) -> bool:
    return any(name.lower() in _CHESS_LIBRARIES for name in list_imported_packages(path))


def list_python_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.py") if path.is_file())


def list_files_importing_chess(directory: Path) -> list[str]:
    return [path.name for path in list_python_files(directory) if imports_chess_library(path)]

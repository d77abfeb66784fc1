"""The files in a run's directory: their names, reading and writing them, and verifying their hashes."""

import csv
import hashlib
import io
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import (
    ENTRY_FORMAT,
    INDEX_FORMAT,
    RUN_FORMAT,
    CodeVersion,
    IndexedFile,
    IndexRecord,
    ModelRecord,
    Row,
    RunRecord,
)
from tinychess.errors import FormatError
from tinychess.utils import custom_code
from tinychess.utils.config import require
from tinychess.utils.files import atomic_directory, atomic_file, compute_file_sha256, write_text
from tinychess.utils.records import read_record
from tinychess.utils.source_files import MAIN_FILE_NAMES, find_source_paths, merge_sources

RUN_RECORD = "run.json"
INDEX_RECORD = "index.json"
BEST_CHECKPOINT = "best.safetensors"
LAST_CHECKPOINT = "last.safetensors"
METRICS_FILE = "metrics.csv"
CURVES_FILE = "curves.csv"
TOKENIZER_DIRECTORY = "tokenizer"
TRAINED_GAMES = "trained-games.npy"
VALIDATION_GAMES = "validation-games.npy"
BRANCHES_RECORD = "branches.json"
TRUNK_DIRECTORY = "trunk"
ENTRY_RECORD = "tinychess.json"
ENTRY_WEIGHTS = "model.safetensors"

_INDEXED_FILES = (
    RUN_RECORD,
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    METRICS_FILE,
    CURVES_FILE,
    TRAINED_GAMES,
    VALIDATION_GAMES,
)
_BUILTIN_TOKENIZER_FILES = ("vocab.json", "tokenizer.json", TOKENIZER_DIRECTORY)
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def is_run(directory: Path | str) -> bool:
    return (Path(directory) / RUN_RECORD).is_file()


def read_run_record(directory: Path) -> RunRecord:
    if not directory.is_dir():
        raise FormatError(f"{directory}: no such directory.")
    return RUN_FORMAT.read_file(directory / RUN_RECORD)


def write_run_record(directory: Path, record: RunRecord) -> None:
    RUN_FORMAT.write_file(directory / RUN_RECORD, record)


def read_model_record(directory: Path) -> ModelRecord | None:
    """Return the record of a run or of an entry that tinychess packaged, and None for any other directory."""
    if is_run(directory):
        return read_run_record(directory)
    if (directory / ENTRY_RECORD).is_file():
        return ENTRY_FORMAT.read_file(directory / ENTRY_RECORD)
    return None


def get_code_version() -> CodeVersion:
    sources = b"".join(path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")))
    source_hash = hashlib.sha256(sources).hexdigest()
    return CodeVersion(tinychess=version("tinychess"), sha256=source_hash, torch=version("torch"))


def has_checkpoint(directory: Path) -> bool:
    return (directory / LAST_CHECKPOINT).is_file() or (directory / BEST_CHECKPOINT).is_file()


def find_checkpoint(directory: Path, name: str = BEST_CHECKPOINT) -> Path:
    """Return the checkpoint `name`, or else the last one: a run has no best checkpoint before its first validation."""
    for path in (directory / name, directory / LAST_CHECKPOINT):
        if path.is_file():
            return path
    raise FormatError(f"{directory} has no checkpoint yet. Run its train command again.")


def collect_custom_files(recipe: Recipe) -> dict[str, bytes]:
    """Return the trusted custom code that `recipe` names, and the files that it uses, by their names in a run."""
    for file_name, code_hash in recipe.custom_files.items():
        custom_code.require_trusted(code_hash, file_name)
    files = merge_sources(
        {name: custom_code.read_trusted_sources(code_hash) for name, code_hash in recipe.custom_files.items()}
    )
    for name in () if recipe.tokenizer.code else _BUILTIN_TOKENIZER_FILES:
        require(name not in files, f"Your code uses a file named {name}, which the tokenizer needs. Rename it.")
    return files


def list_source_names(directory: Path, main_names: Iterable[str]) -> set[str]:
    """Return `main_names`, and the names of the files in `directory` that those use."""
    names = set(main_names)
    main_paths = [directory / name for name in names if (directory / name).is_file()]
    return names | {path.name for main_path in main_paths for path in find_source_paths(main_path).values()}


def copy_sources(directory: Path, recipe: Recipe) -> None:
    """Copy into a run the custom code and the pretrained tokenizer that `recipe` names, if any."""
    for file_name, content in collect_custom_files(recipe).items():
        with atomic_file(directory / file_name) as temporary_path:
            temporary_path.write_bytes(content)
    if recipe.tokenizer.name == "pretrained":
        with atomic_directory(directory / TOKENIZER_DIRECTORY) as temporary_directory:
            recipe.tokenizer.get_tokenizer().save_pretrained(temporary_directory)


def read_hashes(directory: Path, name: str) -> np.ndarray:
    """Read TRAINED_GAMES or VALIDATION_GAMES, which is absent if there are no such games."""
    path = directory / name
    if not path.is_file():
        return np.empty(0, np.uint64)
    verify_indexed_file(path)
    try:
        return np.load(path)
    except (ValueError, EOFError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def write_hashes(directory: Path, hashes: np.ndarray, name: str = TRAINED_GAMES) -> None:
    with atomic_file(directory / name) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, np.unique(hashes))


def write_rows(path: Path, rows: list[Row]) -> None:
    """Write a CSV file with a column for every key of any row, in order of first appearance."""
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.DictWriter(text, column_names)
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def _measure_file(path: Path) -> IndexedFile:
    return IndexedFile(sha256=compute_file_sha256(path), bytes=path.stat().st_size)


def write_index(directory: Path) -> None:
    names = [*_INDEXED_FILES, *sorted(list_source_names(directory, MAIN_FILE_NAMES))]
    files = {name: _measure_file(directory / name) for name in names if (directory / name).exists()}
    INDEX_FORMAT.write_file(directory / INDEX_RECORD, IndexRecord(files=files))


def require_digest(path: Path, actual: str, expected: object) -> None:
    if actual != expected:
        raise FormatError(f"{path} is damaged: its SHA-256 is not the recorded one. Restore it from a copy.")


def verify_indexed_file(path: Path) -> None:
    """Refuse a run's file that differs from its hash in the index, if the run has one."""
    index_path = path.parent / INDEX_RECORD
    if is_run(path.parent) and index_path.is_file():
        expected = INDEX_FORMAT.read_file(index_path).files.get(path.name)
        if expected:
            require_digest(path, compute_file_sha256(path), expected.sha256)


def verify_entry_weights(directory: Path) -> None:
    """Refuse an entry whose weights differ from the hash in its record. Release 0.1.0 stored no such hash."""
    record_path = directory / ENTRY_RECORD
    weights_path = directory / ENTRY_WEIGHTS
    if record_path.is_file() and weights_path.is_file():
        # Only this key is read, since loading an entry does not depend on the rest of its record.
        expected = read_record(record_path, ENTRY_FORMAT.kind, ENTRY_FORMAT.version).get("weights_sha256")
        if expected:
            require_digest(weights_path, compute_file_sha256(weights_path), expected)


def verify_index(directory: Path | str) -> list[str]:
    """Return a message for each file that differs from the size and hash that the run recorded when it stopped."""
    directory = Path(directory)
    if not (directory / INDEX_RECORD).is_file():
        return [f"{INDEX_RECORD} is missing: the run is still in progress, or was killed."]
    problems = []
    for name, expected in INDEX_FORMAT.read_file(directory / INDEX_RECORD).files.items():
        if not (directory / name).is_file():
            problems.append(f"{name} is missing.")
        elif _measure_file(directory / name) != expected:
            problems.append(f"{name} has changed since the run wrote it.")
    return problems

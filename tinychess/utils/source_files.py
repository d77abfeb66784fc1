"""Finding and hashing the files of a user's custom code, without running it.

The sources of model.py, tokenizer.py or training.py are that main file, the modules that it imports relatively, and the
data files that any of those names in a string. They all lie in one directory.
"""

import ast
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from tinychess.errors import FormatError
from tinychess.utils.config import require

Sources = dict[str, bytes]  # by file name, with the main file under MAIN_FILE

MAIN_FILE = "__init__.py"  # the sources are imported as a package
MAIN_FILE_NAMES = ("model.py", "tokenizer.py", "training.py")  # in a run
TEXT_SUFFIX = ".txt"  # an entry holds training code under this further suffix, so that the arena never reads it
DATA_MODULE = "packaged_data.py"  # in an entry, it repeats the data files
MAX_FILE_COUNT = 64
MAX_TOTAL_BYTES = 16_000_000
# The first and the last line of the block that `package` adds to a main file. It is not part of the sources.
BLOCK_START = b"# --- Added by `tinychess package`"
BLOCK_END = b"# --- End of the added lines."

_BLOCK_PATTERN = re.compile(re.escape(BLOCK_START) + rb".*?" + re.escape(BLOCK_END) + rb"\r?\n", re.DOTALL)
_TEXT_SUFFIXES = (".py", ".json", ".txt", ".csv", ".tsv", ".toml", ".yaml", ".md")
_WRITING_FUNCTIONS = ("save_vocabulary", "save_pretrained")
# Never data files: hidden files, code, and the files that a run or an entry has for its own purposes.
_RESERVED_NAME_PATTERN = re.compile(
    r"\..*|.*\.py(\.txt)?|(run|index|wandb|tinychess|config|generation_config|tokenizer_config)\.json|README\.md"
    r"|(best|last|model)\.safetensors|pytorch_model\.bin|(metrics|curves)\.csv|(trained|validation)-games\.npy"
    r"|recipe(-stage-\d+)?\.toml",
    re.IGNORECASE,
)


def normalize_line_endings(source: bytes) -> bytes:
    return source.replace(b"\r\n", b"\n")


def parse_source(source: bytes) -> ast.Module | None:
    """Return None if `source` is not valid Python. Importing it reports the line."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def has_statements(source: bytes) -> bool:
    """Whether `source` has more than comments and a docstring."""
    tree = parse_source(source)
    return tree is None or len(tree.body) > (ast.get_docstring(tree) is not None)


def _is_script_or_writer(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return ast.unparse(node.test) == "__name__ == '__main__'"
    return isinstance(node, ast.FunctionDef) and node.name in _WRITING_FUNCTIONS


def _iterate_referenced_names(source: bytes) -> Iterator[str]:
    """Yield the file of each module that `source` imports relatively, and each string that may name a data file."""
    tree = parse_source(source)
    if tree is None:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            module_names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (f"{name}.py" for name in module_names)
    pending_nodes: list[ast.AST] = [tree]
    while pending_nodes:
        node = pending_nodes.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value.removeprefix("./").removeprefix("/")
            if not _RESERVED_NAME_PATTERN.fullmatch(name):
                yield name
        elif not _is_script_or_writer(node):
            pending_nodes += ast.iter_child_nodes(node)


@lru_cache(maxsize=MAX_FILE_COUNT)
def _list_referenced_names(source: bytes) -> tuple[str, ...]:
    """One command reads a preset many times."""
    return tuple(_iterate_referenced_names(source))


def _require_within_limits(main_path: Path, paths: Mapping[str, Path]) -> None:
    require(len(paths) <= MAX_FILE_COUNT, f"{main_path} uses more than {MAX_FILE_COUNT} files.")
    sizes = {path.name: path.stat().st_size for path in paths.values()}
    require(
        sum(sizes.values()) <= MAX_TOTAL_BYTES,
        f"{main_path} and the files that it names have more than {MAX_TOTAL_BYTES:,} bytes. The largest is "
        f"{max(sizes, key=sizes.__getitem__)}.",
    )


def _read_module(path: Path) -> bytes:
    return _BLOCK_PATTERN.sub(b"", path.read_bytes(), count=1)


def find_source_paths(main_path: Path) -> dict[str, Path]:
    """Return the path of each of the sources of `main_path`, by its name in `Sources`."""
    module_suffix = TEXT_SUFFIX if main_path.suffix == TEXT_SUFFIX else ""
    main_name = main_path.name.removesuffix(module_suffix)
    paths = {MAIN_FILE: main_path}
    pending_paths = [main_path]
    _require_within_limits(main_path, paths)
    existing_names = {path.name for path in main_path.parent.iterdir()}
    while pending_paths:
        for name in _list_referenced_names(_read_module(pending_paths.pop())):
            is_module = name.endswith(".py")
            file_name = name + module_suffix if is_module and name not in existing_names else name
            is_known = name in paths or (name == main_name and name in MAIN_FILE_NAMES)
            if is_known or file_name not in existing_names or not main_path.with_name(file_name).is_file():
                continue
            paths[name] = main_path.with_name(file_name)
            _require_within_limits(main_path, paths)
            if is_module:
                pending_paths.append(paths[name])
    return paths


def read_sources(main_path: Path) -> Sources:
    """A single file is returned as it is. Several files are returned with LF line endings, if they are text."""
    sources = {
        name: _read_module(path) if name.endswith(".py") else path.read_bytes()
        for name, path in find_source_paths(main_path).items()
    }
    if len(sources) == 1:
        return sources
    return {
        name: normalize_line_endings(content) if name.endswith(_TEXT_SUFFIXES) else content
        for name, content in sorted(sources.items())
    }


def compute_code_hash(sources: Mapping[str, bytes]) -> str:
    """Return the SHA-256 of a single file, or else that of a list of the files' names and hashes."""
    file_hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}
    if len(sources) == 1:
        return file_hashes[MAIN_FILE]
    return hashlib.sha256(json.dumps(file_hashes, sort_keys=True).encode()).hexdigest()


def find_matching_sources(main_path: Path, code_hash: str) -> Sources | None:
    """Return the sources of `main_path` in the form that has `code_hash`, or None if they have been edited.

    The hash of a single file may predate a conversion of its line endings, or the creation of a file that it names.
    """
    main_source = _read_module(main_path)
    normalized = normalize_line_endings(main_source)
    for variant in (main_source, normalized, normalized.replace(b"\n", b"\r\n")):
        if compute_code_hash({MAIN_FILE: variant}) == code_hash:
            return {MAIN_FILE: variant}
    sources = read_sources(main_path)
    return sources if compute_code_hash(sources) == code_hash else None


def read_matching_sources(main_path: Path, code_hash: str) -> Sources:
    sources = find_matching_sources(main_path, code_hash)
    if sources is None:
        raise FormatError(f"{main_path}, or a file that it uses, has changed since the run was trained.")
    return sources


def merge_sources(sources_by_main_name: Mapping[str, Sources]) -> dict[str, bytes]:
    """Return the files of several main files by the names that they have in one directory."""
    files = {main_name: sources[MAIN_FILE] for main_name, sources in sources_by_main_name.items()}
    for main_name, sources in sources_by_main_name.items():
        for name in sorted(sources.keys() - {MAIN_FILE}):
            require(name != DATA_MODULE, f"Your {main_name} imports {name}, a name that an entry needs. Rename it.")
            require(
                name in files or name not in MAIN_FILE_NAMES,
                f"Your {main_name} imports {name}, which the preset does not name as `file`. Name it, or rename it.",
            )
            require(
                normalize_line_endings(files.setdefault(name, sources[name])) == normalize_line_endings(sources[name]),
                f"Your {main_name} uses a {name} that differs from the run's other file of that name. Rename one.",
            )
    return files

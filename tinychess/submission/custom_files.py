"""Writing a user's custom code into an entry, so that it loads as it trained.

transformers runs a copy of model.py or tokenizer.py in its module cache. It copies no data file there, and 4.57 copies
only the modules that the file itself imports as `from .NAME import ...`. A main file that needs more gets a marked
block of imports, and the data files are repeated in a module that writes them to the cache.
"""

import ast
import codecs
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tinychess.artifacts.entries import parse_python_file
from tinychess.submission.findings import Finding, make_error
from tinychess.utils.config import get_subtable
from tinychess.utils.json_types import JsonObject
from tinychess.utils.source_files import (
    BLOCK_END,
    BLOCK_START,
    DATA_MODULE,
    MAIN_FILE,
    TEXT_SUFFIX,
    Sources,
    find_matching_sources,
    find_source_paths,
    merge_sources,
    normalize_line_endings,
)

TRAINING_FILE = f"training.py{TEXT_SUFFIX}"
ENTRY_FILE_NAMES = {"model": "model.py", "tokenizer": "tokenizer.py", "training": TRAINING_FILE}  # by recipe section

_BYTES_PER_LINE = 96
_DIRECT_IMPORT_PATTERN = re.compile(rb"^\s*from\s+\.(\S+)\s+import", re.MULTILINE)  # transformers' own
_DATA_MODULE_HEADER = '''\
"""Written by `tinychess package`: this entry's data files, which transformers does not copy to its module cache."""

import os
import uuid
from pathlib import Path


def restore_data_files():
    directory = Path(__file__).parent
    if (directory / "config.json").exists():  # this is the entry itself
        return
    for name, chunks in DATA_FILES.items():
        path = directory / name
        content = b"".join(chunks)
        if not path.is_file() or path.read_bytes() != content:
            temporary_path = directory / uuid.uuid4().hex
            temporary_path.write_bytes(content)
            os.replace(temporary_path, path)


'''


def _select_data_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if not name.endswith(".py")}


def _render_data_module(data_files: Mapping[str, bytes]) -> bytes:
    lines = ["DATA_FILES = {"]
    for name, content in data_files.items():
        chunks = (content[start : start + _BYTES_PER_LINE] for start in range(0, len(content), _BYTES_PER_LINE))
        lines += [f"    {name!r}: [", *(f"        {chunk!r}," for chunk in chunks), "    ],"]
    return (_DATA_MODULE_HEADER + "\n".join([*lines, "}\n"])).encode()


def _render_block(sources: Sources) -> bytes:
    """Return nothing if transformers copies all of `sources` by itself."""
    direct_imports = {name.decode() for name in _DIRECT_IMPORT_PATTERN.findall(sources[MAIN_FILE])}
    module_names = {name.removesuffix(".py") for name in sources if name.endswith(".py") and name != MAIN_FILE}
    lines = []
    if _select_data_files(sources):
        lines += [f"from .{Path(DATA_MODULE).stem} import restore_data_files", "restore_data_files()"]
    if indirect_imports := sorted(module_names - direct_imports):
        lines.append("if False:  # transformers copies only the modules that this file names")
        lines += [f"    from .{name} import __name__" for name in indirect_imports]
    if not lines:
        return b""
    first_line = BLOCK_START + b", since transformers runs a copy of this file in another directory."
    return b"\n".join([first_line, *(line.encode() for line in lines), BLOCK_END, b""])


def _insert_block(source: bytes, block: bytes) -> bytes:
    """Put `block` before the first statement that is not the docstring or an import from `__future__`."""
    tree = ast.parse(source)
    statements = tree.body[ast.get_docstring(tree) is not None :]
    statement = next(node for node in statements if getattr(node, "module", None) != "__future__")
    line_number = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    offset = sum(map(len, source.splitlines(keepends=True)[: line_number - 1]))
    if offset == 0 and source.startswith(codecs.BOM_UTF8):
        offset = len(codecs.BOM_UTF8)
    return source[:offset] + block + source[offset:]


def build_inference_files(sources_by_main_name: Mapping[str, Sources]) -> dict[str, bytes]:
    """Return an entry's files, by name, for a custom model.py, a custom tokenizer.py, or both."""
    files = merge_sources(sources_by_main_name)
    for main_name, sources in sources_by_main_name.items():
        if block := _render_block(sources):
            files[main_name] = _insert_block(files[main_name], block)
    if data_files := _select_data_files(files):
        files[DATA_MODULE] = _render_data_module(data_files)
    return files


def build_training_files(sources: Sources, inference_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files that only training needs. Its modules become text files, which the arena does not read."""
    files = {TRAINING_FILE: sources[MAIN_FILE]}
    for name in sources.keys() - {MAIN_FILE} - inference_files.keys():
        files[name + TEXT_SUFFIX if name.endswith(".py") else name] = sources[name]
    return files


def list_custom_file_names(directory: Path, recipe_table: JsonObject) -> set[str]:
    """Return the files of the entry in `directory` that the code hashes of its stored recipe cover."""
    names = set()
    for section, main_name in ENTRY_FILE_NAMES.items():
        code_hash = get_subtable(recipe_table, section).get("code")
        main_path = directory / main_name
        sources = find_matching_sources(main_path, str(code_hash)) if code_hash and main_path.is_file() else None
        if sources:
            names |= {path.name for name, path in find_source_paths(main_path).items() if name in sources}
        if sources and main_name != TRAINING_FILE and _select_data_files(sources):
            names.add(DATA_MODULE)
    return names


def _read_data_module(path: Path) -> dict[str, bytes]:
    """Return nothing for a file that `package` did not write. The module is not run."""
    tree = parse_python_file(path)
    assignment = tree.body[-1] if tree and tree.body else None
    if not isinstance(assignment, ast.Assign):
        return {}
    try:
        return {str(name): b"".join(chunks) for name, chunks in ast.literal_eval(assignment.value).items()}
    except (ValueError, TypeError, AttributeError):
        return {}


def check_data_files(directory: Path) -> Iterator[Finding]:
    """The arena reads the copy in DATA_MODULE, so an edit to a data file would not reach it."""
    packaged_files = _read_data_module(directory / DATA_MODULE)
    for path in sorted(path for path in directory.iterdir() if path.name in packaged_files and path.is_file()):
        if normalize_line_endings(path.read_bytes()) != normalize_line_endings(packaged_files[path.name]):
            problem = f"{path.name} differs from its copy in {DATA_MODULE}, which is the one that the arena reads."
            yield make_error(problem, "Train with the new file, and package the run again.")

"""The checks that only read an entry's files. None of its code runs."""

import ast
import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tinychess.arena.protocol import ANSWER_TOKENS, DEFAULT_CONTEXT_LENGTH
from tinychess.artifacts.entries import (
    WEIGHT_FILES,
    imports_chess_library,
    list_imported_packages,
    list_python_files,
    parse_python_file,
    read_auto_map,
    read_entry_json,
)
from tinychess.artifacts.runs import ENTRY_WEIGHTS, verify_entry_weights
from tinychess.errors import EntryError, FormatError
from tinychess.submission.custom_files import check_data_files
from tinychess.submission.findings import (
    SEPARATOR_FIX,
    TRUNCATION_FIX,
    Finding,
    check_parameter_count,
    make_error,
    make_warning,
)
from tinychess.utils.source_files import MAIN_FILE, find_source_paths

MISSING_ENTRANT_WARNING = make_warning(
    "README.md has no entrant line, so the leaderboard would credit the organisation.",
    "Add `**Submitted by**: [user](https://huggingface.co/user)`, or package with --author.",
)

_CODE_FILES = ("model.py", "tokenizer.py")
_JSON_FILES = ("config.json", "tokenizer_config.json", "vocab.json")
_MOVE_FILTER_PATTERN = re.compile(
    r"\.legal_moves|board\.is_legal\s*\(|move\s+in\s+.*legal|filter.*legal|legal.*filter", re.IGNORECASE
)
_SCANNED_FUNCTIONS = ("forward", "generate", "__call__", "get_move")
_ENTRANT_PATTERN = re.compile(r"\*\*Submitted by\*\*:\s*\[[^\]]+\]\(https://huggingface\.co/[^)]+\)")
# torch, transformers and their dependencies. The arena has `chess` too, and importing it is a separate finding.
_ARENA_PACKAGES = {"torch", "transformers", "tokenizers", "safetensors", "numpy", "huggingface_hub", "accelerate"}
_ARENA_PACKAGES |= {"regex", "typing_extensions", "tqdm", "yaml", "packaging", "chess", *sys.stdlib_module_names}
_BUFFER_NAME_PATTERN = re.compile(r"(attn|attention)\.(bias|masked_bias)$|mask$|inv_freq$|running_(mean|var)$")
_OFFICIAL_PROMPT_TOKEN_COUNT = 48 * 3  # the longest official prompt, at the usual three tokens per move


def _count_stored_parameters(directory: Path) -> int | None:
    """Count the values in the weights file, apart from well-known buffers. Return None if it is unreadable."""
    try:
        with safe_open(directory / ENTRY_WEIGHTS, "numpy") as weights:
            names = [name for name in weights.keys() if not _BUFFER_NAME_PATTERN.search(name)]  # noqa: SIM118
            return sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    except (OSError, SafetensorError):
        return None


def _is_token_list(path: Path) -> bool:
    """A custom tokenizer may read its vocab.json as a list."""
    try:
        return path.name == "vocab.json" and isinstance(json.loads(path.read_bytes()), list)
    except ValueError:
        return False


def _check_required_files(directory: Path) -> Iterator[Finding]:
    for name in (*_JSON_FILES, *_CODE_FILES):
        if not (directory / name).is_file():
            fix = "Put it at the top level of the directory; `tinychess package` writes it."
            yield make_error(f"{name} is missing.", fix)
        elif name in _JSON_FILES and not _is_token_list(directory / name):
            try:
                read_entry_json(directory, name)
            except EntryError as error:
                yield make_error(str(error), "Save the model and the tokenizer again.")
    if not any((directory / name).is_file() for name in WEIGHT_FILES):
        yield make_error(f"{ENTRY_WEIGHTS} is missing.", "Save the weights with save_pretrained, in one file.")
    elif (directory / ENTRY_WEIGHTS).is_file() and _count_stored_parameters(directory) is None:
        problem = f"{ENTRY_WEIGHTS} is damaged, truncated, or a Git LFS pointer."
        yield make_error(problem, "Copy or download the weights again.")


def _check_weights_hash(directory: Path) -> Iterator[Finding]:
    try:
        verify_entry_weights(directory)
    except FormatError as error:
        yield make_error(str(error), "Package the run again, or delete tinychess.json if you replaced the weights.")


def _check_class_reference(
    directory: Path, config_name: str, auto_class: str, reference: object, module_name: str
) -> Iterator[Finding]:
    """`reference`, the value of `auto_class` in the auto_map of `config_name`, must be a class of `module_name`."""
    referenced_module, _, class_name = reference.rpartition(".") if isinstance(reference, str) else ("", "", "")
    if referenced_module != module_name:
        example = f'"{module_name}.YourClass"'
        if auto_class == "AutoTokenizer":
            example = f"[{example}, null]"
        problem = f"auto_map in {config_name} does not name a class of {module_name}.py as {auto_class}."
        yield make_error(problem, f'Set "{auto_class}": {example}.')
    elif tree := parse_python_file(directory / f"{module_name}.py"):
        bound_names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id")}
        if not bound_names & {class_name, "*"}:
            problem = f"auto_map in {config_name} names {reference}, which {module_name}.py does not define."
            yield make_error(problem, "Give the name of the class as it is in the file.")


def _check_auto_maps(directory: Path) -> Iterator[Finding]:
    # `_check_required_files` reports a config that is missing or damaged.
    with suppress(EntryError):
        auto_map = read_auto_map(directory, "config.json")
        for auto_class in ("AutoConfig", "AutoModelForCausalLM"):
            yield from _check_class_reference(directory, "config.json", auto_class, auto_map.get(auto_class), "model")
    with suppress(EntryError):
        references = read_auto_map(directory, "tokenizer_config.json").get("AutoTokenizer")  # [slow, fast]
        if isinstance(references, str):
            problem = "auto_map.AutoTokenizer in tokenizer_config.json is a string, which the arena refuses."
            yield make_error(problem, f'Make it a list: ["{references}", null].')
            return
        reference = None
        if isinstance(references, list) and len(references) == 2:
            reference = references[0] or references[1]
        yield from _check_class_reference(directory, "tokenizer_config.json", "AutoTokenizer", reference, "tokenizer")


def _scan_for_move_filtering(path: Path, is_shipped: bool) -> Iterator[Finding]:
    """Repeat the arena's scan, comments included: of `_SCANNED_FUNCTIONS` in a shipped file, and all of any other."""
    source = path.read_text(encoding="utf-8-sig", errors="replace")
    segments = [(1, source)]  # each with the number of its first line
    if is_shipped:
        tree = parse_python_file(path)
        if tree is None:
            yield make_error(f"{path.name} is not valid Python.", "Run it to see the syntax error.")
            return
        segments = [
            (node.lineno, ast.get_source_segment(source, node) or "")
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in _SCANNED_FUNCTIONS
        ]
    for first_line_number, text in segments:
        if match := _MOVE_FILTER_PATTERN.search(text):
            line_number = first_line_number + text.count("\n", 0, match.start())
            problem = f"The arena's source scan refuses {match[0][:60]!r} in {path.name}, line {line_number}."
            action = "Remove it" if is_shipped else "Leave the file out of the entry"
            fix = f"{action}, or reword it if it is a comment: no library may filter the model's moves."
            yield make_error(problem, fix)


def _check_imports(path: Path) -> Iterator[Finding]:
    for package in sorted(list_imported_packages(path) - _ARENA_PACKAGES):
        is_local = path.with_name(f"{package}.py").is_file()
        fix = f"Write `from .{package} import …`." if is_local else f"Copy what it needs into {path.name}."
        make_finding = make_error if is_local or package in ("tinychess", "src") else make_warning
        yield make_finding(f"{path.name} imports {package}, which the arena is not known to have.", fix)


def _check_chess_import(path: Path) -> Iterator[Finding]:
    if imports_chess_library(path):
        yield make_warning(f"{path.name} imports a chess library.", "Remove it: the model itself must learn the rules.")


def check_shipped_source(path: Path) -> Iterator[Finding]:
    """Run the static checks of a file that becomes an entry's model.py or tokenizer.py."""
    yield from _scan_for_move_filtering(path, is_shipped=True)
    yield from _check_imports(path)
    yield from _check_chess_import(path)


def check_imported_modules(main_path: Path) -> Iterator[Finding]:
    """Run the static checks of the modules that ship because `main_path` imports them."""
    for name, path in find_source_paths(main_path).items():
        if name.endswith(".py") and name not in (MAIN_FILE, *_CODE_FILES):
            yield from _scan_for_move_filtering(path, is_shipped=False)
            yield from _check_imports(path)
            yield from _check_chess_import(path)


def _check_sources(directory: Path) -> Iterator[Finding]:
    for path in list_python_files(directory):
        if path.name in _CODE_FILES:
            yield from check_shipped_source(path)
        else:
            yield from _scan_for_move_filtering(path, is_shipped=False)
            yield from _check_chess_import(path)


def _check_entrant_line(directory: Path) -> Iterator[Finding]:
    card_path = directory / "README.md"
    if not card_path.is_file() or not _ENTRANT_PATTERN.search(card_path.read_text(encoding="utf-8", errors="replace")):
        yield MISSING_ENTRANT_WARNING


def check_files(directory: Path) -> list[Finding]:
    return [
        *_check_required_files(directory),
        *_check_weights_hash(directory),
        *_check_auto_maps(directory),
        *_check_sources(directory),
        *check_data_files(directory),
        *_check_entrant_line(directory),
    ]


def _is_truncated_on_left(directory: Path) -> bool:
    side = read_entry_json(directory, "tokenizer_config.json").get("truncation_side")
    if side is None:
        return b"truncation_side" in (directory / "tokenizer.py").read_bytes()
    return side == "left"


def infer_findings_from_files(directory: Path) -> list[Finding]:
    """Approximate the checks of `check_loaded_model` for a model that was not run."""
    findings = check_parameter_count(_count_stored_parameters(directory) or 0)
    with suppress(EntryError):
        tokens = read_entry_json(directory, "vocab.json")
        if not any(token.isspace() or token in ("Ġ", "Ċ", "▁") for token in tokens):
            problem = "vocab.json has no whitespace token, so the separator may be missing and answers may not end."
            findings.append(make_warning(problem, SEPARATOR_FIX))
    with suppress(EntryError, OSError):
        context_length = read_entry_json(directory, "config.json").get("n_ctx", DEFAULT_CONTEXT_LENGTH)
        is_short = isinstance(context_length, int) and context_length - ANSWER_TOKENS <= _OFFICIAL_PROMPT_TOKEN_COUNT
        if is_short and not _is_truncated_on_left(directory):
            problem = (
                f"With a context (n_ctx) of {context_length}, truncation may cut the latest moves of an official game."
            )
            findings.append(make_warning(problem, TRUNCATION_FIX))
    return findings

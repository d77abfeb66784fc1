"""Recognise the Python files that tinychess ships in entries, in this release and in every earlier one."""

import hashlib
from collections.abc import Collection
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from tinychess.models.registry import Family
from tinychess.utils.source_files import normalize_line_endings

# The SHA-256 of each released tokenizer.py, with LF line endings. An entry that holds one is loaded with the installed
# class, which must therefore give the same tokens. Add the hash of every release, here and, for each modeling.py, to
# `ModelFamily.released_hashes`.
RELEASED_TOKENIZER_HASHES = {
    "e36e567025238117d3b994656370eea782afde33add0953ffc8ebc56823f3fd0",  # 0.1.0
    "5b6930c66c745de7b8e0657ac76d68fec05927b9a4876d793a6c31a7c6888c72",  # submissions/record
    "8e80a8c93cc23301c0cc7ca5f111c8396f56565768fe7bec05149bfb4186135a",  # submissions/record-transformer
}


def _hash_source(file: Traversable) -> str:
    return hashlib.sha256(normalize_line_endings(file.read_bytes())).hexdigest()


def _is_shipped_file(path: Path, installed_file: Traversable, released_hashes: Collection[str]) -> bool:
    return path.is_file() and _hash_source(path) in {_hash_source(installed_file), *released_hashes}


def is_shipped_model_file(path: Path, family: Family) -> bool:
    return _is_shipped_file(path, family.modeling_file, family.released_hashes)


def is_shipped_tokenizer_file(path: Path) -> bool:
    return _is_shipped_file(path, files("tinychess.tokenizers") / "tokenizer.py", RELEASED_TOKENIZER_HASHES)

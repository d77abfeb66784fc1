"""The files of a data set repository, on the Hub or in a directory. Hub files are streamed, never stored."""

import io
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tinychess.errors import DataError, HubNotFoundError, TinychessError
from tinychess.games.reading import streams
from tinychess.games.reading.archives import GAME_SUFFIXES, is_game_path
from tinychess.utils.hub import call_hub
from tinychess.utils.json_types import JsonObject

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 5
_REQUEST_BYTES = 1 << 23  # large, because the Hub limits the number of requests


class DataFile(NamedTuple):
    path: str  # relative to the repository
    is_auxiliary: bool  # not in the split's most common format, and so possibly a table of something else


def fetch_revision(name: str) -> str:
    """Return the current commit hash of a Hub data set."""
    from huggingface_hub import HfApi

    def fetch_commit_hash() -> str:
        return str(HfApi().dataset_info(name, timeout=_TIMEOUT_SECONDS).sha)

    try:
        return call_hub(f"Cannot read the data set {name}", fetch_commit_hash)
    except HubNotFoundError:
        raise DataError(
            f"{name}: there is no such file or directory, and the Hub has no such data set, or it is private."
        ) from None


class _RemoteFile(io.RawIOBase):
    """A seekable Hub file whose every request goes through `call_hub`."""

    def __init__(self, description: str, file: io.BufferedIOBase) -> None:
        self._description = description
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        # zipfile probes offsets before the start of a short file, and expects the error of a local file.
        try:
            return self._file.seek(offset, whence)
        except ValueError as error:
            raise OSError(str(error)) from None

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return call_hub(self._description, lambda: self._file.readinto(buffer))


@dataclass(frozen=True)
class Repository:
    name: str
    directory: Path | None = None  # None for a data set on the Hub
    revision: str | None = None

    @property
    def _base_path(self) -> str:
        return self.directory.resolve().as_posix() if self.directory else f"hf://datasets/{self.name}@{self.revision}"

    def _run_request(self, function: Callable[[], Result]) -> Result:
        description = f"The data set {self.name} cannot be read"
        if not self.directory:
            return call_hub(description, function)
        try:
            return function()
        except TinychessError:
            raise
        except Exception as error:  # `datasets` propagates any error of its file systems and YAML parser
            summary = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise DataError(f"{description}: {summary[:300].rstrip('.')}.") from None

    def open_file(self, path: str) -> io.BufferedReader:
        if self.directory:
            return streams.open_file(self.directory / path)
        from huggingface_hub import HfFileSystem

        file = self._run_request(lambda: HfFileSystem().open(f"{self._base_path}/{path}", block_size=_REQUEST_BYTES))
        return io.BufferedReader(_RemoteFile(f"Cannot download {self.name}/{path}", file), streams.HEAD_BYTES)

    def _resolve_patterns(self, patterns: list[str], base_path: str) -> list[str]:
        """Return the paths that match `patterns`, relative to the repository."""
        from datasets.data_files import contains_wildcards, resolve_pattern

        paths: list[str] = []
        for pattern in patterns:
            if not contains_wildcards(pattern):
                # `resolve_pattern` would report any HTTP error for such a pattern as a missing file.
                paths.append(f"{base_path}/{PurePosixPath(pattern)}")
                continue
            with suppress(FileNotFoundError):
                paths += resolve_pattern(pattern, base_path)
        return [path.removeprefix(f"{self._base_path}/") for path in dict.fromkeys(paths)]

    def _has_card(self) -> bool:
        if self.directory:
            return (self.directory / "README.md").is_file()
        from huggingface_hub import HfFileSystem

        # Not `exists`, which returns False for any HTTP error.
        return any(
            PurePosixPath(entry).name == "README.md"
            for entry in map(str, HfFileSystem().ls(self._base_path, detail=False))
        )

    def _read_config(self, subset: str | None) -> JsonObject:
        """Return the entry for `subset` under `configs` in the data set's card; empty if the card has none."""
        from datasets.utils.metadata import MetadataConfigs
        from huggingface_hub import DatasetCard

        configs = MetadataConfigs()
        if self._has_card():
            with self.open_file("README.md") as file:
                card = DatasetCard(file.read().decode("utf-8-sig", "replace"), ignore_metadata_errors=True)
            configs = MetadataConfigs.from_dataset_card_data(card.data)
        configs = configs or MetadataConfigs(default={})
        config_name = subset or configs.get_default_config_name()
        if config_name not in configs:
            problem = f"it has no subset {subset!r}" if subset else "it has no default subset"
            raise self._create_choice_error(problem, "--subset", list(configs))
        return configs[config_name]

    def _create_choice_error(self, problem: str, flag: str, choices: list[str]) -> DataError:
        choice_list = ", ".join(map(str, choices[:20]))
        return DataError(f"The data set {self.name} cannot be read: {problem}. Set {flag} to one of: {choice_list}.")

    def _list_split_paths(self, subset: str | None, split: str) -> list[str]:
        from datasets.data_files import get_data_patterns, sanitize_patterns

        config = self._read_config(subset)
        base_path = f"{self._base_path}/{config.get('data_dir') or ''}".rstrip("/")
        patterns = sanitize_patterns(config.get("data_files") or get_data_patterns(base_path))
        if split not in patterns:
            raise self._create_choice_error(f"it has no split {split!r}", "--split", list(patterns))
        return self._resolve_patterns(patterns[split], base_path)

    def list_files(self, subset: str | None, split: str) -> list[DataFile]:
        """List the game files of `split` by the rules of `datasets`: the card's `configs`, or else file names."""
        paths = self._run_request(lambda: self._list_split_paths(subset, split))
        suffixes = {path: streams.get_format_suffix(path) for path in paths if is_game_path(PurePosixPath(path))}
        if not suffixes:
            raise DataError(f"The data set {self.name} has no game file in its split {split!r}.")
        # A repository has many `.json` files of metadata, and `FileReader` recognizes them by their content.
        file_counts = Counter(suffix for suffix in suffixes.values() if suffix != ".json")
        main_suffix = max(GAME_SUFFIXES, key=file_counts.__getitem__) if file_counts else ".json"
        # Any text is parsed as moves, so `.txt` files beside another format (vocab.txt) are excluded.
        files = [DataFile(path, suffix != main_suffix) for path, suffix in suffixes.items()]
        files = [file for file in files if not (file.is_auxiliary and suffixes[file.path] == ".txt")]
        return sorted(files, key=lambda file: file.is_auxiliary)

"""Atomic writes replace no user file, and no failure or kill loses content or leaves temporary files."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file

from tinychess.errors import ConfigError, WriteError
from tinychess.utils import files, records
from tinychess.utils.staging import recover_interrupted_writes

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals, limits and file names")

OLD_TREE = {"out/a": "old", "out/b": "old", "out/notes": "user"}
NEW_FILES = {"out/a": "new", "out/c": "new"}
WRITERS = {
    "directory": (files.atomic_directory, NEW_FILES),
    "update": (lambda path: files.atomic_directory_update(path, ["a", "b"]), NEW_FILES | {"out/notes": "user"}),
}
# For n = 0, 1, ..., a child writes into the directory n and is killed at its nth change to the file system.
KILLED_WRITERS = """
import itertools, os, signal, sys
from pathlib import Path
import filelock
from tinychess.utils import files

for step in itertools.count():
    directory = Path(str(step), "out")
    directory.mkdir(parents=True)
    for name, text in (("a", "old"), ("b", "old"), ("notes", "user")):
        (directory / name).write_text(text)
    if os.fork() == 0:
        counter = itertools.count()
        def kill_at_step(event, arguments):
            if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") and next(counter) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_at_step)
        if sys.argv[1] == "update":
            writer = files.atomic_directory_update(directory, ["a", "b"])
        else:
            writer = files.atomic_directory(directory)
        with writer as new:
            (new / "a").write_text("new")
            (new / "c").write_text("new")
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def read_tree(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


def write_tree(directory, tree):
    for name, text in tree.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


def test_existing_file_is_replaceable_only_with_force_or_if_own(tmp_path):
    path = tmp_path / "scores.csv"
    files.require_replaceable(path, force=False)
    path.write_text("user")
    for is_own in (None, lambda path: False):
        with pytest.raises(ConfigError, match="--force"):
            files.require_replaceable(path, force=False, is_own=is_own)
    files.require_replaceable(path, force=True)
    files.require_replaceable(path, force=False, is_own=lambda path: True)
    with pytest.raises(ConfigError, match="is a directory"):
        files.require_replaceable(tmp_path, force=True)
    with pytest.raises(WriteError, match=r"scores\.csv is not a directory"):
        files.require_replaceable(path / "child" / "out.csv", force=True)


@pytest.mark.parametrize("kind", WRITERS)
def test_failed_block_keeps_old_content(tmp_path, kind):
    write_tree(tmp_path, OLD_TREE)
    with pytest.raises(KeyboardInterrupt), WRITERS[kind][0](tmp_path / "out") as new_directory:
        (new_directory / "a").write_text("new")
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == OLD_TREE
    assert not list(tmp_path.rglob(".*"))


@posix_only
@pytest.mark.parametrize("kind", WRITERS)
def test_kill_at_any_step_leaves_old_or_new_content_after_next_write(tmp_path, kind):
    subprocess.run([sys.executable, "-c", KILLED_WRITERS, kind], cwd=tmp_path, check=True)
    outcomes = []
    for directory in sorted(tmp_path.iterdir(), key=lambda path: int(path.name)):
        files.write_text(directory / "next", "")
        recover_interrupted_writes(directory / "out")
        (directory / "next").unlink()
        assert not list(directory.rglob(".*"))
        outcomes.append([OLD_TREE, WRITERS[kind][1]].index(read_tree(directory)))
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) > 3


def test_cleanup_keeps_live_writers_and_user_files(tmp_path):
    user_files = {".notes.draft": "user", ".tinychess-notes.tmp": "user"}
    write_tree(tmp_path, user_files)
    with files.atomic_file(tmp_path / "first") as temporary_path:
        temporary_path.write_text("1")
        files.write_text(tmp_path / "second", "2")
        files.remove_temporary_files(tmp_path)
    assert read_tree(tmp_path) == user_files | {"first": "1", "second": "2"}


def test_update_never_replaces_unowned_file(tmp_path):
    write_tree(tmp_path, OLD_TREE)
    update = files.atomic_directory_update(tmp_path / "out", ["a"])
    with pytest.raises(ConfigError, match="notes already exists"), update as new_directory:
        write_tree(new_directory, {"a": "new", "notes": "new"})
    assert read_tree(tmp_path) == OLD_TREE


def test_update_keeps_directory_created_by_concurrent_writer(tmp_path):
    with files.atomic_directory_update(tmp_path / "out", ["a"]) as new_directory:
        (new_directory / "a").write_text("new")
        files.write_text(tmp_path / "out" / "notes", "user")
    assert read_tree(tmp_path) == {"out/a": "new", "out/notes": "user"}


@pytest.fixture
def file_size_limit():
    """Writes past 1,000 bytes fail in the operating system, as on a full disk."""
    resource = pytest.importorskip("resource")
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextmanager
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, previous_limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)

    return limit_file_size


@pytest.mark.parametrize(
    ("write_file", "expected_path"),
    [
        (lambda path: path.write_text("x" * 2000), "out"),
        (lambda path: files.write_text(path, "x" * 2000), "out/a"),
        (lambda path: save_file({"weight": np.zeros(2000)}, path), "out"),
    ],
)
def test_write_failure_names_output_path(tmp_path, file_size_limit, write_file, expected_path):
    write_tree(tmp_path, OLD_TREE)
    writer = files.atomic_directory(tmp_path / "out")
    with pytest.raises(WriteError) as raised, file_size_limit(), writer as new_directory:
        write_file(new_directory / "a")
    assert str(raised.value) == f"Cannot write {tmp_path / expected_path}: {os.strerror(errno.EFBIG)}."
    assert read_tree(tmp_path) == OLD_TREE


def test_read_failure_in_block_is_not_reported_as_write_failure(tmp_path):
    with pytest.raises(FileNotFoundError), files.atomic_file(tmp_path / "out"):
        (tmp_path / "missing.pgn").read_text()


@posix_only
def test_non_utf8_name_is_written_to_text_and_records(tmp_path):
    name = os.fsdecode(b"caf\xe9.pgn")
    files.write_text(tmp_path / name, name)
    assert (tmp_path / name).read_text("utf-8") == r"caf\udce9.pgn"
    records.write_record(tmp_path / "run.json", "run", 1, {"source": name})
    assert records.read_record(tmp_path / "run.json", "run", 1)["source"] == name

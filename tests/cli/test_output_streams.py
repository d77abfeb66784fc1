"""A command completes, and cleans up, when its output streams fail or it is terminated."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and file descriptors")


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def start_command(body, directory, **options):
    """Run `body` as a tinychess command, in a process of its own."""
    script = f"""
import sys, time
from pathlib import Path
from tinychess.utils import files
from tinychess import cli
from tinychess.cli.progress import ProgressBar
@cli.app.command()
def probe():
    {body}
cli.main()
"""
    return subprocess.Popen([sys.executable, "-c", script, "probe"], cwd=directory, **options)


VERBOSE_BODY = """print("x" * 100_000, flush=True); print("x", file=sys.stderr); ProgressBar().print_note("x")
    print("x")
    files.write_text(Path("result"), "done")"""


@posix_only
@pytest.mark.parametrize("is_descriptor_closed", [False, True])
def test_closed_streams_do_not_stop_command(tmp_path, is_descriptor_closed):
    read_end, write_end = os.pipe()
    os.close(read_end)
    close_descriptors = (lambda: os.closerange(0, 3)) if is_descriptor_closed else None
    process = start_command(VERBOSE_BODY, tmp_path, stdout=write_end, stderr=write_end, preexec_fn=close_descriptors)
    os.close(write_end)
    assert process.wait() == 0
    assert read_files(tmp_path) == {"result": "done"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_stdout_is_reported_after_files_are_written(tmp_path):
    with Path("/dev/full").open("w") as full_device:
        process = start_command(VERBOSE_BODY, tmp_path, stdout=full_device, stderr=subprocess.PIPE)
    assert b"Cannot write standard output: No space left" in process.communicate()[1]
    assert process.returncode == 1
    assert read_files(tmp_path) == {"result": "done"}


def test_unencodable_text_is_printed_escaped(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "ascii:strict"}
    process = start_command(r"print('caf\udce9 \u2654')", tmp_path, stdout=subprocess.PIPE, env=environment)
    assert process.communicate()[0].strip() == rb"caf\udce9 \u2654"


@posix_only
def test_sigterm_removes_temporary_files(tmp_path):
    body = 'with files.atomic_file(Path("out")) as path: path.touch(); print(flush=True); time.sleep(60)'
    with start_command(body, tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert list(tmp_path.iterdir())
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())

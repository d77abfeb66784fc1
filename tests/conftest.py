import os
import subprocess
import sys
from pathlib import Path

import pytest

# The models are tiny, and tests run in parallel.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of real games and PGN samples, which are not part of the repository."""
    directory = os.environ.get("TINYCHESS_SHARED")
    if not directory or not Path(directory).is_dir():
        pytest.skip("TINYCHESS_SHARED does not name a directory")
    return Path(directory).resolve()


@pytest.fixture
def run_cli(tmp_path):
    """A function that runs `tinychess …` in a subprocess, in an empty working directory."""

    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "tinychess", *map(str, arguments)]
        return subprocess.run(command, **{"cwd": tmp_path, "capture_output": True, "text": True, **options})

    return run_command

"""The package's public names, and the examples of docs/python.md."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tinychess


def test_import_loads_neither_torch_nor_numba():
    script = "import sys, tinychess; tinychess.budget; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numba", "transformers"} & set(modules)


def test_sweep_is_both_callable_and_a_subpackage():
    import tinychess.sweep.space as space

    assert tinychess.sweep.space is space
    assert "workers_per_gpu" in inspect.signature(tinychess.sweep).parameters
    with pytest.raises(ValueError, match="not a duration"):
        tinychess.sweep(time="soon")


def test_only_the_public_names_resolve():
    assert all(callable(getattr(tinychess, name)) and name in dir(tinychess) for name in tinychess.__all__)
    assert not hasattr(tinychess, "lode")


def test_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8")
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
    assert namespace["board"].ply() == 2
    assert len(namespace["written"]) == 2
    assert (tmp_path / "submissions" / "tiny" / "model.safetensors").is_file()

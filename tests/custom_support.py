"""Directories from `tinychess new` with edits, and the manual's worked example."""

import csv
import re
from pathlib import Path

from support import TINY_SETTINGS

from tinychess.api.new import new
from tinychess.api.train import train
from tinychess.artifacts.checkpoints import load_checkpoint

_EXAMPLE_BLOCK = re.compile(r"^```\w+\n# (at the end of )?([\w./]+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def append_text(path, text):
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def create_directory(path, family="transformer", appended_texts=None):
    """`appended_texts` are by file name."""
    directory = new(path, family=family)
    for name, text in (appended_texts or {}).items():
        append_text(directory / name, f"\n{text}")
    return directory


def write_manual_example(directory):
    """Write the files of docs/own-model.md, with the custom model in `directory / "mine"`."""
    new(directory / "mine")
    page = (Path(__file__).parents[1] / "docs" / "own-model.md").read_text("utf-8")
    for is_appended, name, code in _EXAMPLE_BLOCK.findall(page):
        if not is_appended:
            (directory / name).write_text("")
        append_text(directory / name, code)
    return directory / "mine"


def train_tiny(directory, run_directory, family="transformer", settings=None, steps=2, **options):
    train(directory, steps=steps, out=run_directory, settings=TINY_SETTINGS[family] | (settings or {}), **options)
    return run_directory


def read_weights(run_directory):
    return load_checkpoint(run_directory / "last.safetensors", "model").sections["model"]


def has_same_weights(first_run, second_run):
    second_weights = read_weights(second_run)
    return all(tensor.equal(second_weights[name]) for name, tensor in read_weights(first_run).items())


def read_last_row(path):
    with path.open(newline="") as file:
        return {name: float(value) for name, value in list(csv.DictReader(file))[-1].items() if value}

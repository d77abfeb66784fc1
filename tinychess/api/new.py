"""Creating a directory from which to start a custom model and tokenizer."""

import os
from importlib.resources import files
from pathlib import Path
from string import Template

from tinychess.models.registry import Family, get_family
from tinychess.utils import custom_code
from tinychess.utils.config import require
from tinychess.utils.files import atomic_directory_update

_TEMPLATE_NAMES = ("tokenizer.py", "training.py", "preset.toml", "space.toml")
_LICENSE_PREFIX = "# SPDX-License-Identifier:"
_MODEL_HEADER = """\
# Your model. It ships in your entry.
# - Define one config class and one model class. Import only torch, transformers, the standard library and your own
#   files in this directory, as in `from .layers import Experts`.
# - Add a loss in training.py, or return it from `forward` as `aux_loss`, which costs a second pass.
# - The config is given the keys of the preset's [model] and [model.own] tables that it has arguments for.
# - Store everything that is learned in parameters, and put no rule of chess here.
"""


def _render_model_source(family: Family) -> str:
    """Return the family's modeling.py with the header, which goes below any licence line."""
    lines = family.modeling_file.read_text("utf-8").splitlines(keepends=True)
    header_index = 1 if lines[0].startswith(_LICENSE_PREFIX) else 0
    lines.insert(header_index, _MODEL_HEADER + family.custom_model_notes)
    return "".join(lines)


def _render_template(file_name: str, family: Family) -> str:
    template = (files("tinychess") / "templates" / f"{file_name}.txt").read_text("utf-8")
    return Template(template).substitute(
        family=family.name, min_parameter_count=f"{family.min_sweep_parameter_count:_}"
    )


def new(directory: str | Path, *, family: str = "transformer") -> Path:
    """Write a model, a tokenizer, training code, a preset and a search space that work without any edit."""
    directory = Path(directory)
    model_family = get_family(family)
    require(not os.path.lexists(directory), f"{directory} already exists. Choose another name.")
    contents = {name: _render_template(name, model_family) for name in _TEMPLATE_NAMES}
    contents["model.py"] = _render_model_source(model_family)
    with atomic_directory_update(directory, owned_names=()) as temporary_directory:
        for name, content in contents.items():
            (temporary_directory / name).write_text(content, "utf-8", newline="")
        # Code that tinychess has just generated needs no --trust-remote-code until it is edited.
        for name in ("model.py", "tokenizer.py"):
            custom_code.trust_file(temporary_directory / name)
    return directory

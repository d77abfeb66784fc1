"""What a model card says about a run's custom code. The code is read, never run."""

import ast
import re
from dataclasses import dataclass

from tinychess.artifacts.presets import list_shipped_files
from tinychess.artifacts.recipe import Recipe
from tinychess.utils import custom_code
from tinychess.utils.config import read_toml, require_at_most
from tinychess.utils.source_files import MAIN_FILE, merge_sources

MAX_DESCRIPTION_LENGTH = 2000
_RELEASED_PLACEHOLDER = "A custom model and tokenizer."  # what `tinychess new` wrote in release 0.1.0
_MARKUP_PATTERN = re.compile(r"[\\`*_\[\]<>&|~$@]|:(?=//)|(?<=www)\.")


@dataclass(frozen=True, kw_only=True)
class CustomSummary:
    has_custom_model: bool
    has_custom_tokenizer: bool
    file_names: list[str]  # of the author's own inference files
    description: str  # as Markdown text on one line


def _escape_markdown(text: str) -> str:
    return _MARKUP_PATTERN.sub(r"\\\g<0>", " ".join(text.split()))


def _get_own_description(recipe: Recipe) -> str:
    """A preset that has no description inherits that of the built-in model which it extends."""
    inherited = [read_toml(file).get("description") for file in list_shipped_files("presets").values()]
    return "" if recipe.description in (*inherited, _RELEASED_PLACEHOLDER) else recipe.description


def summarize_custom_code(recipe: Recipe, description: str | None = None) -> CustomSummary:
    """A model.py that differs from the family's only in comments and layout is not a custom architecture."""
    require_at_most("The length of --description", len(description or ""), MAX_DESCRIPTION_LENGTH)
    sources = {name: custom_code.read_trusted_sources(code_hash) for name, code_hash in recipe.inference_files.items()}
    file_names = set(merge_sources(sources))
    builtin_tree = ast.dump(ast.parse(recipe.family.modeling_file.read_bytes()))
    if "model.py" in sources and ast.dump(ast.parse(sources["model.py"][MAIN_FILE])) == builtin_tree:
        file_names.remove("model.py")
    own_words = description or _get_own_description(recipe) if recipe.custom_files else ""
    return CustomSummary(
        has_custom_model="model.py" in file_names,
        has_custom_tokenizer="tokenizer.py" in file_names,
        file_names=sorted(file_names),
        description=_escape_markdown(own_words[:MAX_DESCRIPTION_LENGTH]),
    )

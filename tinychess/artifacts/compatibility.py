"""`--init`: whether weights mean the same in a new recipe as in their own. Equal tensor shapes do not imply that."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tinychess.artifacts import runs
from tinychess.artifacts.directories import describe_changes
from tinychess.artifacts.entries import read_entry_json
from tinychess.artifacts.recipe import Recipe
from tinychess.errors import EntryError, FormatError
from tinychess.games.games import Games
from tinychess.models.building import build_model
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils import custom_code
from tinychess.utils.config import get_subtable, require
from tinychess.utils.json_types import JsonObject

_SAMPLE_GAME = ["e2e4", "d7d5", "e4d5", "g8f6", "f1b5", "c8d7"]


def _get_fixed_model_settings(recipe: Recipe) -> JsonObject:
    """Return the [model] keys that `--init` cannot change. `code` and `own` are compared by their logits instead."""
    changeable_keys = {"code", "own", *recipe.family.changeable_model_keys}
    return {key: value for key, value in asdict(recipe.model).items() if key not in changeable_keys}


def _require_unchanged(init: str, section: str, parent_values: JsonObject, current_values: JsonObject) -> None:
    changes = describe_changes({section: parent_values}, {section: current_values})
    require(not changes, f"--init {init} was trained with other settings: {changes}. Use the same values.")


def _require_trusted(init: str, code_hash: str | None, file_name: str) -> None:
    require(
        code_hash is None or custom_code.is_trusted(code_hash),
        f"--init {init} was trained with another {file_name}, which is not trusted here and cannot be compared. "
        f"Name that {file_name} in the preset.",
    )


def _has_same_encoding(first: Vocabulary, second: Vocabulary) -> bool:
    if (first.size, first.output_size, first.special_ids) != (second.size, second.output_size, second.special_ids):
        return False
    first_table = get_move_encoder(first.get_tokenizer()).input_table
    second_table = get_move_encoder(second.get_tokenizer()).input_table
    return first.results == second.results and np.array_equal(first_table, second_table)


def _load_parent_tokenizer(init: str, directory: Path, parent: Vocabulary) -> None:
    """Cache the parent's tokenizer. A pretrained one loads from its saved copy: its source may no longer exist."""
    _require_trusted(init, parent.code, "tokenizer.py")
    parent.get_tokenizer(directory / runs.TOKENIZER_DIRECTORY if runs.is_run(directory) else directory)


def _require_same_tokenizer(init: str, directory: Path, parent: Vocabulary, current: Vocabulary) -> None:
    if parent == current:
        return
    _load_parent_tokenizer(init, directory, parent)
    changes = describe_changes({"tokenizer": asdict(parent)}, {"tokenizer": asdict(current)})
    require(_has_same_encoding(parent, current), f"--init {init} was trained with another tokenizer: {changes}.")


@torch.no_grad()
def _require_same_logits(init: str, parent: Recipe, current: Recipe, weights: Mapping[str, Tensor]) -> None:
    """Where the custom code or its settings differ, both versions must compute the same logits from `weights`."""
    if (parent.model.code, parent.model.own) == (current.model.code, current.model.own):
        return
    _require_trusted(init, parent.model.code, "model.py")
    move_encoder = get_move_encoder(current.tokenizer.get_tokenizer())
    token_ids = torch.from_numpy(move_encoder.encode_games(Games.from_uci([_SAMPLE_GAME])).token_ids)
    with_parent_code = replace(current.model, code=parent.model.code, own=parent.model.own)
    logits = []
    for model_settings in (with_parent_code, current.model):
        model = build_model(model_settings, current.tokenizer).eval()
        model.load_state_dict(weights)
        with custom_code.translate_user_errors("model.py"):
            logits.append(model(input_ids=token_ids[None]).logits[0, -1])
    require(
        torch.allclose(logits[0], logits[1], rtol=1e-5, atol=1e-5),
        f"--init {init} was trained with another model.py or [model.own], which computes other logits from the same "
        "weights. Use the same code and values.",
    )


def _read_optional_json(directory: Path, name: str) -> JsonObject:
    try:
        return read_entry_json(directory, name) if (directory / name).is_file() else {}
    except EntryError as error:
        raise FormatError(f"{directory}: {error}") from None


def _require_same_external_config(init: str, directory: Path, current: Recipe) -> None:
    config = current.family.convert_external_config(_read_optional_json(directory, "config.json"))
    model_settings = _get_fixed_model_settings(current)
    shared_keys = sorted(config.keys() & model_settings.keys())
    parent_values = cast(JsonObject, {key: config[key] for key in shared_keys})
    _require_unchanged(init, "model", parent_values, {key: model_settings[key] for key in shared_keys})


def normalize_token(token: str) -> str:
    """A space and a newline are the same separator token."""
    return " " if token.isspace() else token


def _read_external_token_ids(directory: Path) -> JsonObject:
    if token_ids := _read_optional_json(directory, "vocab.json"):
        return token_ids
    # In tokenizer.json, the vocabulary is a table or a list of pairs.
    vocabulary = get_subtable(_read_optional_json(directory, "tokenizer.json"), "model").get("vocab")
    return dict(vocabulary) if isinstance(vocabulary, dict | list) else {}


def read_external_tokens(directory: Path) -> list[str]:
    """Return the tokens of weights that have no tinychess record, in order of id. Without a vocabulary it is empty."""
    token_ids = _read_external_token_ids(directory)
    # A list of pairs holds scores, and is already in order of id.
    has_ids = all(isinstance(token_id, int) for token_id in token_ids.values())
    return sorted(token_ids, key=lambda token: cast(int, token_ids[token])) if has_ids else list(token_ids)


def build_parent_model(init: str, directory: Path, parent: Recipe, weights: Mapping[str, Tensor]) -> PreTrainedModel:
    """Build the model of the recipe `parent`, with its `weights` from `directory`."""
    _load_parent_tokenizer(init, directory, parent.tokenizer)
    _require_trusted(init, parent.model.code, "model.py")
    model = build_model(parent.model, parent.tokenizer)
    model.load_state_dict(weights)
    return model


def _require_same_external_tokenizer(init: str, directory: Path, current: Recipe) -> None:
    tokenizer = current.tokenizer.get_tokenizer()
    scheme = _read_optional_json(directory, "tokenizer_config.json").get("scheme")
    if scheme and hasattr(tokenizer, "scheme"):
        _require_unchanged(init, "tokenizer", {"name": scheme}, {"name": tokenizer.scheme})
    current_ids = {normalize_token(token): token_id for token, token_id in tokenizer.get_vocab().items()}
    for token, parent_id in _read_external_token_ids(directory).items():
        current_id = current_ids.get(normalize_token(token), "missing")
        require(
            current_id == parent_id,
            f"--init {init} was trained with another tokenizer: {token!r} is {parent_id} there and {current_id} here.",
        )


def require_compatible_parent(init: str, directory: Path, recipe: Recipe, weights: Mapping[str, Tensor]) -> None:
    """Refuse the `weights` from `directory` if they would mean something else in `recipe`.

    `init` names them in errors. Weights with no tinychess record are compared by the transformers files beside them.
    """
    record = runs.read_model_record(directory)
    if record is None:
        _require_same_external_config(init, directory, recipe)
        _require_same_external_tokenizer(init, directory, recipe)
        return
    parent = record.parse_recipe()
    _require_same_tokenizer(init, directory, parent.tokenizer, recipe.tokenizer)
    _require_unchanged(init, "model", _get_fixed_model_settings(parent), _get_fixed_model_settings(recipe))
    _require_same_logits(init, parent, recipe, weights)

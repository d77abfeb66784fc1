"""The model that a run starts from: random weights, or those that `--init` names, with their history."""

import logging
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from tinychess.artifacts import runs
from tinychess.artifacts.ancestry import read_ancestors, read_stages
from tinychess.artifacts.checkpoints import load_checkpoint
from tinychess.artifacts.compatibility import (
    build_parent_model,
    normalize_token,
    read_external_tokens,
    require_compatible_parent,
)
from tinychess.artifacts.directories import describe_changes
from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import Stage
from tinychess.artifacts.seen_games import SeenGames, read_seen_games
from tinychess.errors import ConfigError, FormatError
from tinychess.games.corpus import Corpus
from tinychess.models.building import build_model
from tinychess.models.causality import require_causal
from tinychess.models.custom_losses import attach_custom_code
from tinychess.models.objective import Batch, Objective
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.training.weight_transfer import TokenLayout, WeightSource, transfer_weights
from tinychess.utils import custom_code
from tinychess.utils.config import require
from tinychess.utils.files import is_hub_name
from tinychess.utils.hub import call_hub

_HUB_FILES = [
    runs.ENTRY_WEIGHTS,
    runs.ENTRY_RECORD,
    runs.TRAINED_GAMES,
    runs.VALIDATION_GAMES,
    "config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
]
_causal_variants: set[str] = set()


@dataclass(frozen=True)
class InitialModel:
    objective: Objective[Batch]
    ancestors: list[Stage]
    seen_games: SeenGames


def _require_causal_once(model: PreTrainedModel, recipe: Recipe) -> None:
    """A sweep's trials differ mostly in their sizes, so each other combination of settings is tested once a process."""
    options = {key: value for key, value in asdict(recipe.model).items() if type(value) not in (int, float)}
    variant = repr((options, recipe.tokenizer))
    if variant not in _causal_variants:
        with custom_code.translate_user_errors("model.py"):
            require_causal(model, recipe.tokenizer.get_tokenizer(), recipe.family.list_training_paths(model))
        _causal_variants.add(variant)


def build_objective(recipe: Recipe) -> Objective[Batch]:
    """Return an objective whose model has the random weights of the recipe's seed."""
    torch.manual_seed(recipe.seed)
    move_encoder = get_move_encoder(recipe.tokenizer.get_tokenizer())
    objective = recipe.family.build_objective(build_model(recipe.model, recipe.tokenizer), move_encoder, recipe)
    require(
        not recipe.batch.checkpoint_activations or objective.get_checkpoint_blocks(),
        "batch.checkpoint_activations has no effect: the model has no `blocks`. Remove the setting.",
    )
    if recipe.model.code:
        _require_causal_once(objective.model, recipe)
    attach_custom_code(objective)
    return objective


def _download_model(name: str) -> Path:
    from huggingface_hub import snapshot_download

    def download_snapshot() -> str:
        return snapshot_download(name, allow_patterns=_HUB_FILES, endpoint=os.environ.get("HF_ENDPOINT"))

    return Path(call_hub(f"--init {name} is not a local directory, and cannot be downloaded", download_snapshot))


def _read_model_weights(init: str, directory: Path) -> dict[str, Tensor]:
    if runs.is_run(directory):
        return load_checkpoint(runs.find_checkpoint(directory), "model").sections["model"]
    path = directory / runs.ENTRY_WEIGHTS
    require(path.is_file(), f"--init {init} is neither a run nor a directory with {runs.ENTRY_WEIGHTS}.")
    runs.verify_entry_weights(directory)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def _read_probe_weights(directory: Path) -> dict[str, Tensor]:
    """Only a run's last checkpoint has probes."""
    path = directory / runs.LAST_CHECKPOINT
    return load_checkpoint(path, "probes").sections["probes"] if runs.is_run(directory) and path.is_file() else {}


def _require_same_shapes(init: str, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name in expected | actual:
        actual_shape = list(actual[name].shape) if name in actual else "missing"
        expected_shape = list(expected[name].shape) if name in expected else "missing"
        if actual_shape != expected_shape:
            raise ConfigError(
                f"--init {init} is another shape of model: {name} is {actual_shape} there and {expected_shape} here."
            )


def _load_all_weights(
    model: PreTrainedModel, recipe: Recipe, init: str, directory: Path, weights: dict[str, Tensor]
) -> None:
    try:
        _require_same_shapes(init, weights, model.state_dict())
        require_compatible_parent(init, directory, recipe, weights)
    except ConfigError as error:
        raise ConfigError(f"{error} `train --partial-init` takes the weights that fit.") from None
    model.load_state_dict(weights)


def _build_layout(model: PreTrainedModel, vocabulary: Vocabulary) -> TokenLayout:
    return TokenLayout.from_model(model, list(map(normalize_token, vocabulary.tokens)), vocabulary.output_size)


def _load_matching_weights(
    model: PreTrainedModel, recipe: Recipe, init: str, directory: Path, weights: dict[str, Tensor]
) -> None:
    """Load the weights that fit, and log the rest."""
    layout = _build_layout(model, recipe.tokenizer)
    notes = []
    if record := runs.read_model_record(directory):
        parent = record.parse_recipe()
        family_name = parent.model.family
        require(
            family_name == recipe.model.family,
            f"--init {init} is a {family_name} model, which has no weight of a {recipe.model.family} model.",
        )
        parent_model = build_parent_model(init, directory, parent, weights)
        source = WeightSource(weights=weights, layout=_build_layout(parent_model, parent.tokenizer), model=parent_model)
        if changes := describe_changes({"model": asdict(parent.model)}, {"model": asdict(recipe.model)}):
            notes.append(f"Changed settings: {changes}.")
    else:
        tokens = list(map(normalize_token, read_external_tokens(directory)))
        source_layout = TokenLayout(tokens=tokens, output_count=len(tokens), first_header_row=len(tokens))
        source = WeightSource(weights=weights, layout=source_layout if tokens else layout, model=None)
    report = transfer_weights(model, layout, source)
    require(report.copied_count, f"--init {init} has no weight that fits this model.")
    summary = f"--init {init} supplies {report.copied_count:,} of this model's {report.total_count:,} parameters."
    logging.getLogger(__name__).warning("%s", "\n  ".join([summary, *report.format_lines(), *notes]))


def _load_parent(objective: Objective[Batch], recipe: Recipe, init: str, corpus: Corpus | None) -> InitialModel:
    """Load the weights that `init` names into `objective`. Without `partial_init`, all must mean the same in it."""
    is_remote = is_hub_name(init)
    directory = _download_model(init) if is_remote else Path(init)
    probe_weights = _read_probe_weights(directory)
    weights = recipe.family.convert_external_weights(_read_model_weights(init, directory), objective.model)
    load_weights = _load_matching_weights if recipe.partial_init else _load_all_weights
    load_weights(objective.model, recipe, init, directory, weights)
    shapes = {name: weight.shape for name, weight in objective.state_dict().items()}
    probe_weights = {name: weight for name, weight in probe_weights.items() if weight.shape == shapes.get(name)}
    objective.load_state_dict(probe_weights, strict=False)
    name = init if is_remote else directory.resolve().name
    return InitialModel(objective, read_stages(name, directory), read_seen_games(directory, corpus))


def initialize_model(recipe: Recipe, corpus: Corpus | None, run_directory: Path) -> InitialModel:
    """Build the model, and find its ancestors and every game that it has seen or is about to see.

    If the run has a checkpoint, `--init` is not read again: the trainer restores the weights.
    """
    runs.collect_custom_files(recipe)  # refuses two files of one name, before anything is written
    objective = build_objective(recipe)
    if (run_directory / runs.LAST_CHECKPOINT).is_file():
        initial = InitialModel(objective, read_ancestors(run_directory), read_seen_games(run_directory, corpus))
    elif recipe.init:
        initial = _load_parent(objective, recipe, recipe.init, corpus)
    else:
        initial = InitialModel(objective, [], SeenGames())
    return replace(initial, seen_games=initial.seen_games.add_corpus(corpus)) if corpus else initial

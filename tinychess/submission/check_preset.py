"""`check` on a directory from `tinychess new`: its preset, its tokenizer and its model."""

from collections.abc import Iterator
from pathlib import Path

from tinychess.artifacts.entries import list_python_files
from tinychess.artifacts.presets import read_preset
from tinychess.artifacts.recipe import Recipe, parse_recipe
from tinychess.artifacts.runs import collect_custom_files
from tinychess.models.base import CHALLENGE_CAP
from tinychess.models.building import build_model
from tinychess.models.causality import find_leaks
from tinychess.models.custom_losses import attach_custom_code
from tinychess.submission.check_files import check_imported_modules, check_shipped_source
from tinychess.submission.contract import check_tokenizer
from tinychess.submission.findings import (
    Finding,
    check_parameter_count,
    make_error,
    select_errors,
    sort_errors_first,
    warn_code_not_run,
)
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.utils import custom_code


def _check_sources(directory: Path, code_hashes: list[str]) -> Iterator[Finding]:
    for path in list_python_files(directory):
        if any(custom_code.matches_hash(path, code_hash) for code_hash in code_hashes):
            yield from check_shipped_source(path)
            yield from check_imported_modules(path)


def _run_training_code(recipe: Recipe) -> None:
    """Raise the ConfigError that `train` would for the custom files, losses, metrics, settings or optimizer."""
    collect_custom_files(recipe)
    model = build_model(recipe.model, recipe.tokenizer)
    objective = recipe.family.build_objective(model, get_move_encoder(recipe.tokenizer.get_tokenizer()), recipe)
    attach_custom_code(objective)
    objective.hooks.create_optimizer(model)


def _check_behavior(recipe: Recipe) -> list[Finding]:
    with custom_code.translate_user_errors("tokenizer.py"):
        tokenizer = recipe.tokenizer.get_tokenizer()
        findings = check_tokenizer(tokenizer)
    findings += check_parameter_count(recipe.parameter_count)
    if recipe.model.code and recipe.parameter_count <= CHALLENGE_CAP:
        with custom_code.translate_user_errors("model.py"):
            model = build_model(recipe.model, recipe.tokenizer)
            leak = next(find_leaks(model, tokenizer, recipe.family.list_training_paths(model)), None)
        if leak:
            findings.append(make_error(leak.description, leak.fix))
    if recipe.custom_files and not select_errors(findings):
        _run_training_code(recipe)
    return findings


def check_preset(directory: Path, *, trust: bool) -> list[Finding]:
    """Return errors, then warnings. Code runs only if it is trusted already, or with `trust`, for this call only."""
    with custom_code.temporary_trust():
        recipe = parse_recipe(read_preset(directory, trust=trust))
        findings = list(dict.fromkeys(_check_sources(directory, list(recipe.inference_files.values()))))
        if all(map(custom_code.is_trusted, recipe.custom_files.values())):
            findings += _check_behavior(recipe)
        else:
            findings.append(warn_code_not_run("the tokenizer's contract, the parameter count and causality"))
    return sort_errors_first(findings)

"""What every model family must satisfy. A newly registered family is tested here without any edit."""

import ast
import sys
from dataclasses import astuple

import chess
import pytest
import torch
from family_support import (
    assert_norms_close,
    assert_parts_sum_to_batch,
    build_tiny_objective,
    build_varied_batch,
    compute_loss_and_gradients,
    get_tiny_settings,
    move_batch,
    register_window_family,
)

from tinychess.api.budget import budget
from tinychess.api.new import new
from tinychess.api.train import build_recipe, train
from tinychess.artifacts.entries import find_entry_family, list_imported_packages
from tinychess.artifacts.loading import load_builtin_model, load_run
from tinychess.artifacts.recipe import parse_stored_recipe
from tinychess.games.mix import GameMixer
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.verification import has_same_logits
from tinychess.models import registry, solver
from tinychess.models.base import CHALLENGE_CAP
from tinychess.models.building import build_model, count_built_parameters
from tinychess.models.causality import find_leaks
from tinychess.play.player import Player
from tinychess.submission.model_files import write_model_files
from tinychess.tokenizers.vocabulary import TOKENIZER_NAMES, Vocabulary
from tinychess.training.devices import configure_device
from tinychess.training.shapes import ShapePlan, get_shape_key
from tinychess.training.stepper import Stepper
from tinychess.utils import custom_code
from tinychess.utils.config import flatten_table


@pytest.fixture(params=[*registry.list_family_names(), "window"])
def family(request, monkeypatch):
    register_window_family(monkeypatch)
    return registry.get_family(request.param)


@pytest.fixture
def objective(family):
    return build_tiny_objective(family.name)


def test_default_preset_fits_the_cap_and_survives_storage(family):
    recipe = build_recipe(family.name, {}, {})
    assert recipe.family is family
    assert type(recipe.model)().family == family.name
    assert recipe.parameter_count <= CHALLENGE_CAP
    assert parse_stored_recipe(recipe.to_table()) == recipe


def test_declared_keys_exist(family):
    recipe = build_recipe(family.name, {}, {})
    model_keys = {f"model.{key}" for key in (*family.changeable_model_keys, *family.config_argument_names)}
    rule_keys = {key for rule in family.list_applicability_rules(recipe, True) for key in rule.keys}
    declared_keys = {*family.max_values, *family.solver_keys, *model_keys, *rule_keys}
    assert declared_keys <= flatten_table(recipe.to_table()).keys()


def test_cost_estimate_has_the_parameter_counts_of_the_built_model(family):
    base = build_recipe(family.name, {}, {}).model
    for tokenizer_name in set(family.tokenizer_names) & set(TOKENIZER_NAMES):
        vocabulary = Vocabulary(name=tokenizer_name)
        for model_settings in (base, family.scale_settings(base, 3, 40), solver.get_smallest_model(base)):
            cost = family.estimate_cost(model_settings, vocabulary)
            expected_counts = count_built_parameters(model_settings, vocabulary)
            assert (cost.parameter_count, cost.embedding_parameter_count) == expected_counts
            measured_rates = family.measure_flop_rates(build_model(model_settings, vocabulary), vocabulary)
            assert astuple(cost.flop_rates) == pytest.approx(astuple(measured_rates))


def test_solver_fills_the_cap_whatever_the_solver_keys_are(family):
    recipe = build_recipe(family.name, {}, {})
    fitted = solver.fit_model(recipe.model, recipe.tokenizer, CHALLENGE_CAP, 3)
    assert fitted.layers == 3
    assert 0.98 * CHALLENGE_CAP <= registry.count_parameters(fitted, recipe.tokenizer) <= CHALLENGE_CAP
    values = flatten_table(recipe.to_table())
    doubled = build_recipe(family.name, {key: 2 * values[key] for key in family.solver_keys}, {"max_params": 0})
    assert solver.fit_model(doubled.model, recipe.tokenizer, CHALLENGE_CAP, 3) == fitted


def test_modeling_file_is_self_contained(family):
    assert list_imported_packages(family.modeling_file) <= {"torch", "transformers", *sys.stdlib_module_names}
    nodes = ast.walk(ast.parse(family.modeling_file.read_bytes()))
    assert not any(isinstance(node, ast.ImportFrom) and node.level for node in nodes)


def test_model_is_recognised_and_causal(family, objective):
    model = objective.model
    assert registry.find_model_family(model) is family
    training_paths = family.list_training_paths(model)
    assert training_paths
    assert list(find_leaks(model, objective.move_encoder.tokenizer, training_paths)) == []


def test_batch_depends_only_on_the_games_and_the_generator(objective):
    first_batch = build_varied_batch(objective, seed=3)
    torch.manual_seed(1)
    torch.testing.assert_close(list(build_varied_batch(objective, seed=3)), list(first_batch), atol=0, rtol=0)
    assert min(first_batch.loss_weight, first_batch.trained_move_count, first_batch.token_count) > 0


def test_loss_has_named_components_and_a_finite_gradient_for_every_parameter(objective):
    loss, components, *gradients = compute_loss_and_gradients(objective, build_varied_batch(objective))
    assert loss.shape == ()
    assert components.shape == (len(objective.loss_names),)
    assert not components.requires_grad
    assert all(tensor.isfinite().all() for tensor in (loss, components, *gradients))


def test_every_parameter_is_in_exactly_one_group(objective):
    grouped_ids = [id(parameter) for group in objective.build_parameter_groups() for parameter in group.parameters]
    assert all(grouped_ids.count(id(parameter)) == 1 for parameter in objective.parameters())


def test_fast_paths_stay_enabled_and_match_plain_torch(family, objective):
    batch = build_varied_batch(objective)
    stepper = Stepper(objective, configure_device(family.name, "cpu", "fp32"))
    with stepper.prefetch_batches(GameMixer(objective.settings.data, None, "train", 0, 4), 0):
        assert all(fast_path.is_enabled for fast_path in objective.fast_paths)
    actual = compute_loss_and_gradients(objective, batch)
    for fast_path in objective.fast_paths:
        fast_path.is_enabled = False
    assert_norms_close(actual, compute_loss_and_gradients(objective, batch))


def test_padding_changes_neither_the_loss_nor_the_gradients(objective):
    layout = objective.batch_layout
    if layout is None:
        pytest.skip("the family has no BatchLayout")
    batches = [build_varied_batch(objective, max_plies=max_plies) for max_plies in (60, 70)]
    shapes = ShapePlan(layout, [batches])
    padded, other_padded = map(shapes.pad_batch, batches)
    assert get_shape_key(padded) == get_shape_key(other_padded)
    assert_norms_close(compute_loss_and_gradients(objective, padded), compute_loss_and_gradients(objective, batches[0]))


@pytest.mark.parametrize("part_count", [3, 16])
def test_parts_of_a_batch_sum_to_its_loss_and_gradients(objective, part_count):
    if objective.batch_layout is None:
        pytest.skip("the family has no BatchLayout")
    assert_parts_sum_to_batch(objective, build_varied_batch(objective, max_plies=40), part_count)


def test_loss_creates_no_cpu_tensor_and_never_synchronises(objective):
    """The meta device has no values, so an operation that reads one, or that mixes in a CPU tensor, raises."""
    batch = move_batch(build_varied_batch(objective), "meta")
    assert all(tensor.is_meta for tensor in compute_loss_and_gradients(objective.to("meta"), batch))


def test_loss_compiles_to_one_graph_for_all_batch_shapes(objective):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(objective.to("meta"), dynamic=True, fullgraph=True, backend=record_graph)
    graph_counts = []
    for size in (1, 2, 3):
        batch = build_varied_batch(objective, games_per_style=size, max_plies=50 + 31 * size, seed=size)
        compiled(move_batch(batch, "meta")).loss.backward()
        graph_counts.append(len(graphs))
    assert 0 < graph_counts[0] == graph_counts[-1]


@pytest.mark.parametrize("use_kernels", [True, False])
def test_engine_gives_the_logits_of_forward(family, objective, use_kernels):
    model = objective.model.eval()
    tokenizer = objective.move_encoder.tokenizer
    engine = family.build_engine(model, tokenizer, use_kernels=use_kernels)
    assert has_same_logits(engine, PlainEngine(model, tokenizer))


def test_entry_files_load_as_built_in_code_and_give_the_same_moves(family, objective, tmp_path):
    model = objective.model.eval()
    tokenizer = objective.move_encoder.tokenizer
    write_model_files(model, tokenizer, tmp_path)
    assert find_entry_family(tmp_path) is family
    expected = Player(model, tokenizer).probabilities(["e2e4"])
    board = chess.Board()
    board.push_uci("e2e4")
    assert len(expected) == board.legal_moves.count()
    assert Player(*load_builtin_model(tmp_path)).probabilities(["e2e4"]) == pytest.approx(expected, abs=1e-5)


def test_card_describes_the_given_settings(family):
    descriptions = set()
    for settings in ({}, get_tiny_settings(family.name) | {"model.layers": 2}):
        descriptions.add(family.describe_architecture(build_recipe(family.name, settings, {})))
    assert len(descriptions) == 2


def test_training_lowers_the_validation_loss(family, tmp_path):
    settings = get_tiny_settings(family.name)
    short_run = train(family.name, steps=1, out=tmp_path / "short", settings=settings)
    long_run = train(family.name, steps=30, out=tmp_path / "long", settings=settings)
    assert long_run["validation"]["validation_loss"] < short_run["validation"]["validation_loss"]


def test_new_directory_trains_without_any_edit(family, tmp_path, monkeypatch):
    monkeypatch.setattr(custom_code, "get_cache_directory", lambda: tmp_path / "cache")
    directory = new(tmp_path / "custom", family=family.name)
    assert budget(preset=directory)[0]["family"] == family.name
    train(directory, steps=2, out=tmp_path / "run", settings=get_tiny_settings(family.name))
    run = load_run(tmp_path / "run")
    assert run.recipe.model.code
    assert registry.find_model_family(run.model) is family

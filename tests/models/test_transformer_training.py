"""The transformer's fast paths give plain torch's loss and gradients, also for a copy and after edits."""

import copy

import numpy as np
import pytest
import torch
from support import TINY_SETTINGS, generate_varied_games
from torch import nn
from torch.nn import functional

from tinychess.api.new import new
from tinychess.artifacts.presets import read_preset
from tinychess.artifacts.recipe import apply_recipe_changes, parse_recipe
from tinychess.games.mix import GameMixer, GameSample
from tinychess.kernels import block_operations, packed_attention
from tinychess.models.transformer import modeling
from tinychess.models.transformer.objective import NextTokenObjective
from tinychess.training.devices import configure_device
from tinychess.training.initialization import build_objective
from tinychess.training.stepper import Stepper
from tinychess.utils import custom_code

CPU = torch.device("cpu")
# The kernel calls of two layers: five norms, of which all but the first follow a residual addition.
ALL_KERNELS = {"add_and_normalize": 5, "compute_attention": 2, "apply_activation": 2}
NO_KERNELS = {}
ATTENTION_ONLY = {"compute_attention": 2}


def build_perturbed_objective(preset="transformer", **model_settings):
    changes = {f"model.{key}": value for key, value in ({"layers": 2} | model_settings).items()}
    with custom_code.temporary_trust():
        recipe = parse_recipe(apply_recipe_changes(read_preset(preset), TINY_SETTINGS["transformer"] | changes))
        objective = build_objective(recipe)
    torch.manual_seed(0)
    for parameter in objective.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return objective


def build_batch(objective):
    games = generate_varied_games(1, max_plies=150)
    sample = GameSample(games, np.arange(len(games)) < 2, np.zeros(len(games), bool))
    return objective.build_batch(sample, np.random.default_rng(0))


def compute_loss_and_gradients(objective, batch):
    loss, components = objective(batch)
    return [loss, components, *torch.autograd.grad(loss, list(objective.parameters()), materialize_grads=True)]


def compute_plain_results(objective, batch):
    reference = NextTokenObjective(objective.model, objective.move_encoder, objective.settings)
    reference.probe = objective.probe
    return compute_loss_and_gradients(reference, batch)


def assert_all_close(actual_tensors, expected_tensors, tolerance=1e-3):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-7


def start_training(objective, precision="fp32"):
    """Select and verify the fast paths, as the trainer does before its first step."""
    stepper = Stepper(objective, configure_device("transformer", "cpu", precision))
    with stepper.prefetch_batches(GameMixer(objective.settings.data, None, "train", 0, 4), 0):
        pass


def count_kernel_calls(objective, batch):
    counts = {}
    run_parallel = block_operations.run_parallel

    def record_call(kernel, *arguments):
        counts[kernel.__name__] = counts.get(kernel.__name__, 0) + 1
        run_parallel(kernel, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in (block_operations, packed_attention):
            monkeypatch.setattr(module, "run_parallel", record_call)
        objective(batch)
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"width": 70, "heads": 2, "feed_forward": 150, "positions": "learned", "activation": "gelu", "biases": "all"},
        {"width": 16, "heads": 2, "feed_forward": 64, "activation": "relu2", "biases": "no-qkv", "tied": False},
        {"width": 132, "heads": 1, "feed_forward": 67, "activation": "swiglu", "biases": "none", "norm": "rms"},
    ],
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
def test_transformer_kernels_match_plain_torch(settings, precision, tolerance, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # so that the kernels split their work
    objective = build_perturbed_objective(**settings)
    batch = build_batch(objective)
    expected = compute_plain_results(objective, batch)
    objective.enable_fast_paths(CPU, precision, False)
    with torch.autocast("cpu", enabled=precision == "bf16"):
        assert count_kernel_calls(objective, batch) == ALL_KERNELS
        assert_all_close(compute_loss_and_gradients(objective, batch), expected, tolerance)


def test_packed_game_has_same_logits_as_game_alone():
    objective = build_perturbed_objective()
    batch = build_batch(objective)
    start, stop = batch.offsets[2:4]
    logits = objective.compute_outputs(batch).logits
    expected = objective.model(batch.ids[None, start:stop]).logits[0]
    torch.testing.assert_close(logits[start:stop], expected, atol=1e-4, rtol=1e-4)


def test_dropout_uses_only_attention_kernel():
    objective = build_perturbed_objective(dropout=0.1)
    start_training(objective)
    assert count_kernel_calls(objective, build_batch(objective)) == ATTENTION_ONLY


@pytest.mark.parametrize("token_id", [-1, 73, 80])
def test_untagged_model_rejects_out_of_range_token_id(token_id):
    model = modeling.TransformerModel(modeling.TransformerConfig(vocab_size=73, layers=1))
    with pytest.raises(IndexError):
        model(torch.tensor([[1, token_id]]))


HIGHWAY_BLOCK = """
class Block(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.highway = nn.Linear(config.width, config.width)

    def forward(self, x, attention, turn):
        return torch.lerp(x, super().forward(x, attention, turn), self.highway(x).sigmoid().to(x.dtype))
"""


@pytest.mark.parametrize("source", ["", HIGHWAY_BLOCK], ids=["unchanged", "highway"])
def test_user_copy_trains_with_all_kernels(source, tmp_path):
    directory = new(tmp_path / "custom")
    with (directory / "model.py").open("a", encoding="utf-8") as file:
        file.write(source)
    objective = build_perturbed_objective(directory, activation="gelu", biases="all")
    assert not isinstance(objective.model, modeling.TransformerModel)
    batch = build_batch(objective)
    start_training(objective)
    assert count_kernel_calls(objective, batch) == ALL_KERNELS
    assert_all_close(compute_loss_and_gradients(objective, batch), compute_plain_results(objective, batch))


def keep_model(model, monkeypatch):
    pass


def share_weights(model, monkeypatch):
    for name, layer in model.blocks[0].named_children():
        setattr(model.blocks[1], name, layer)


def add_layer(model, monkeypatch):
    """A zero-initialised residual layer after the first block."""
    model.blocks[0].extra = nn.Linear(model.config.width, model.config.width, bias=False)
    nn.init.zeros_(model.blocks[0].extra.weight)
    model.blocks[0].register_forward_hook(lambda block, inputs, x: x + block.extra(x))


def add_skip_connection(model, monkeypatch):
    model.blocks[1].register_forward_hook(lambda block, inputs, x: x + inputs[0])


def widen_block(model, monkeypatch):
    model.blocks[0].up = nn.Linear(model.config.width, 2 * model.config.feed_forward)
    model.blocks[0].down = nn.Linear(2 * model.config.feed_forward, model.config.width)


def use_post_norm(model, monkeypatch):
    def forward(block, x, attention, rotary_embedding):
        qkv = block.qkv(x).unflatten(-1, (3, block.heads, -1))
        x = block.attention_norm(x + block.out(attention(block.layer, qkv, rotary_embedding, 0.0)))
        return block.feed_forward_norm(block.down(block.up(x).relu().square()) + x)

    monkeypatch.setattr(modeling.Block, "forward", forward)


def scale_residual_in_place(model, monkeypatch):
    model.blocks[0].register_forward_hook(lambda block, inputs, x: x.mul_(0.5))


def replace_activation(model, monkeypatch):
    monkeypatch.setitem(modeling.ACTIVATIONS, model.config.activation, functional.silu)


def change_norm_epsilon(model, monkeypatch):
    model.final_norm.eps = 0.5


def branch_on_tensor_value(model, monkeypatch):
    class ConditionalBlock(modeling.Block):
        def forward(self, x, attention, rotary_embedding):
            return super().forward(x, attention, rotary_embedding) if x.isfinite().all() else x

    model.blocks[0].__class__ = ConditionalBlock


def edit_rotation(model, monkeypatch):
    rotate = modeling.apply_rotary_embedding
    monkeypatch.setattr(modeling, "apply_rotary_embedding", lambda x, rotary_embedding: 2 * rotate(x, rotary_embedding))


def cap_logits(model, monkeypatch):
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits.tanh()))


EDITS = [
    (keep_model, ALL_KERNELS),
    (share_weights, ALL_KERNELS),
    (add_layer, ALL_KERNELS),
    (add_skip_connection, ALL_KERNELS),
    (widen_block, ALL_KERNELS),
    (use_post_norm, ALL_KERNELS),
    (scale_residual_in_place, ALL_KERNELS),
    (replace_activation, {"add_and_normalize": 5, "compute_attention": 2}),
    (change_norm_epsilon, ALL_KERNELS | {"add_and_normalize": 4}),
    (branch_on_tensor_value, {"add_and_normalize": 3, "compute_attention": 2, "apply_activation": 1}),
    (edit_rotation, NO_KERNELS),
    (cap_logits, NO_KERNELS),
]


@pytest.mark.parametrize(("edit", "expected_calls"), EDITS)
def test_edited_transformer_has_gradients_of_plain_torch(edit, expected_calls, monkeypatch):
    objective = build_perturbed_objective(positions="rope", biases="all")
    edit(objective.model, monkeypatch)
    batch = build_batch(objective)
    weights = copy.deepcopy(objective.state_dict())
    random_state = torch.get_rng_state()
    start_training(objective)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(objective.state_dict(), weights, atol=0, rtol=0)
    assert count_kernel_calls(objective, batch) == expected_calls
    assert_all_close(compute_loss_and_gradients(objective, batch), compute_plain_results(objective, batch))


@pytest.mark.parametrize(("edit", "is_fused"), [(keep_model, True), (add_layer, True), (edit_rotation, False)])
def test_first_batch_check_in_bf16(edit, is_fused, monkeypatch):
    objective = build_perturbed_objective(positions="rope")
    edit(objective.model, monkeypatch)
    start_training(objective, "bf16")
    assert objective.kernels.is_enabled == is_fused

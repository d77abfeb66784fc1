"""`require_causal` on the templates of `tinychess new`, unchanged and with leaks added."""

import random

import pytest
import torch
from support import TINY_SETTINGS

from tinychess.api.new import new
from tinychess.artifacts.presets import read_preset
from tinychess.artifacts.recipe import apply_recipe_changes, parse_recipe
from tinychess.errors import ConfigError
from tinychess.models.building import build_model
from tinychess.models.causality import require_causal
from tinychess.utils import custom_code

EXTRA_LAYER = """
class Block(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.gate = nn.Parameter(torch.full((config.width,), {gate}))
        self.batch_norm = nn.BatchNorm1d(config.width)

    def forward(self, x, attention, rotary_embedding):
        return super().forward(x, attention, rotary_embedding) + {expression}
"""
WITHOUT_HIDDEN = """
TransformerModel.compute_hidden = TransformerModel.hidden
del TransformerModel.hidden
def forward(self, input_ids, **_):
    hidden = self.compute_hidden(input_ids, torch.arange(input_ids.shape[1])[None], Attention())
    return CausalLMOutput(logits=functional.linear({expression}, self.output_weights()))
TransformerModel.forward = forward
"""
MEMORY_OVERRIDE = """
original = BoardModel.compute_memory_state
BoardModel.compute_memory_state = lambda self, moves, first, last, span: {expression}
"""
SHIFT_RIGHT = "functional.pad({}, (0, 0, 1, -1))"


def add_layer(expression, gate=0.0):
    return EXTRA_LAYER.format(expression=expression, gate=gate)


def override_memory(expression):
    return MEMORY_OVERRIDE.format(expression=expression)


def build_custom_model(directory, family, source, settings=None):
    new(directory, family=family)
    with (directory / "model.py").open("a", encoding="utf-8") as file:
        file.write(source)
    with custom_code.temporary_trust():
        recipe = parse_recipe(
            apply_recipe_changes(read_preset(directory), TINY_SETTINGS[family] if settings is None else settings)
        )
        model = build_model(recipe.model, recipe.tokenizer)
        return model, recipe.tokenizer.get_tokenizer(), recipe.family.list_training_paths(model)


LEAKS = {
    "zero gate": ("transformer", add_layer("self.gate * x.roll(-1, 1)"), "later tokens"),
    "saturated gate": ("transformer", add_layer("self.gate.sigmoid() * x.mean(1, True)", -30.0), "later tokens"),
    "training only": ("transformer", add_layer("self.training * x.flip(1)"), "later tokens"),
    "batch norm": ("transformer", add_layer("self.batch_norm(x.mT).mT"), "later tokens"),
    "sequence length": ("transformer", add_layer("self.gate * x.shape[1] / 100"), "later tokens"),
    "packed convolution": ("transformer", add_layer("self.gate * " + SHIFT_RIGHT.format("x")), "other games"),
    "forward only": ("transformer", WITHOUT_HIDDEN.format(expression="hidden.roll(-1, 1)"), "later tokens"),
    "forward rows": ("transformer", WITHOUT_HIDDEN.format(expression="hidden + hidden.mean(0)"), "other games"),
    "board next move": (
        "board",
        override_memory("original(self, moves, first, (last + 1).clamp(max=last.max()), span)"),
        "later tokens",
    ),
    "board previous game": ("board", override_memory("original(self, moves, first * 0, last, span)"), "other games"),
}


@pytest.mark.parametrize(("family", "source", "dependency"), LEAKS.values(), ids=LEAKS)
def test_require_causal_rejects_leak(tmp_path, family, source, dependency):
    model, tokenizer, training_paths = build_custom_model(tmp_path / "custom", family, source)
    with pytest.raises(ConfigError, match=f"depends on {dependency}"):
        require_causal(model, tokenizer, training_paths)


CAUSAL_MODELS = {
    "transformer template": ("transformer", "", {}),
    "board template": ("board", "", {}),
    "dropout": ("transformer", "", TINY_SETTINGS["transformer"] | {"model.dropout": 0.3, "model.context": 32}),
    "convolution in rows": ("transformer", WITHOUT_HIDDEN.format(expression=SHIFT_RIGHT.format("hidden")), None),
}


@pytest.mark.parametrize(("family", "source", "settings"), CAUSAL_MODELS.values(), ids=CAUSAL_MODELS)
def test_require_causal_accepts_causal_model_without_side_effects(tmp_path, family, source, settings):
    model, tokenizer, training_paths = build_custom_model(tmp_path / "custom", family, source, settings)
    weights = {name: tensor.clone() for name, tensor in model.eval().state_dict().items()}
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    require_causal(model, tokenizer, training_paths)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert not model.training

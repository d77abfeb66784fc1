"""`--partial-init`: the weights that a model with other tokens, heads or depth supplies."""

import pytest
import torch
from support import TINY_SETTINGS

from tinychess.api.train import build_recipe, train
from tinychess.artifacts import runs
from tinychess.artifacts.checkpoints import load_checkpoint, save_checkpoint
from tinychess.artifacts.loading import load_run
from tinychess.errors import ConfigError
from tinychess.training.initialization import initialize_model

PROMPT = "[BOS] WPe2e4 BPd7d5 WPe4d5(x) BNg8f6"
SETTINGS = {
    "board": TINY_SETTINGS["board"],
    "transformer": TINY_SETTINGS["transformer"] | {"tokenizer.name": "square-pair", "model.eviction": True},
}


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    """A run of each family. Its weights are perturbed, so that every layer affects the logits."""
    directories = {}
    for family, settings in SETTINGS.items():
        directories[family] = tmp_path_factory.mktemp(family)
        train(family, steps=1, out=directories[family], settings=settings)
        path = directories[family] / runs.BEST_CHECKPOINT
        sections, record = load_checkpoint(path, "model")
        torch.manual_seed(0)
        weights = {name: weight + 0.3 * torch.randn_like(weight) for name, weight in sections["model"].items()}
        save_checkpoint(path, {"model": weights}, record)
    return directories


def initialize_child(parents, family, changes):
    flags = {"init": str(parents[family]), "partial_init": True, "seed": 7}
    recipe = build_recipe(family, SETTINGS[family] | changes, flags)
    return initialize_model(recipe, None, parents[family] / "child").objective.model.eval(), recipe.tokenizer


@torch.no_grad()
def compute_square_log_probabilities(model, tokenizer, prompt=PROMPT):
    logits = model(input_ids=tokenizer(prompt, return_tensors="pt")["input_ids"]).logits[0, -1]
    first_square_id = tokenizer.convert_tokens_to_ids("a1")
    return logits[first_square_id : first_square_id + 64].log_softmax(0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("board", {"tokenizer.ratings": True, "tokenizer.setups": True, "model.value_head": True}),
        ("board", {"model.layers": 3, "model.heads": 4, "model.preference_heads": 8, "model.feed_forward": 64}),
        ("transformer", {"tokenizer.ratings": True, "model.layers": 2, "model.feed_forward": 32}),
        ("transformer", {"tokenizer.pad_to": 80}),
    ],
)
def test_grown_model_starts_with_the_parents_probabilities(parents, family, changes):
    parent = load_run(parents[family])
    model, vocabulary = initialize_child(parents, family, changes)
    expected = compute_square_log_probabilities(parent.model, parent.tokenizer)
    assert expected.std() > 0.2
    actual = compute_square_log_probabilities(model, vocabulary.get_tokenizer())
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


def test_new_rating_tokens_start_with_no_effect_on_a_board_model(parents):
    model, vocabulary = initialize_child(parents, "board", {"tokenizer.ratings": True})
    rated_prompt = PROMPT.replace("[BOS]", "[BOS] <white:1500> <black:1500> <blitz>")
    actual = compute_square_log_probabilities(model, vocabulary.get_tokenizer(), rated_prompt)
    expected = compute_square_log_probabilities(model, vocabulary.get_tokenizer())
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)


def test_tokens_are_matched_by_text_when_their_ids_shift(parents, caplog):
    parent = load_run(parents["transformer"])
    model, vocabulary = initialize_child(parents, "transformer", {"tokenizer.results": True})
    parent_id = parent.tokenizer.convert_tokens_to_ids("e4")
    assert vocabulary.tokens.index("e4") == parent_id + 2
    assert torch.equal(model.embedding.weight[parent_id + 2], parent.model.embedding.weight[parent_id])
    assert "Tokens left out: '[UNK]'." in caplog.text
    assert "New tokens: '<white_win>', '<black_win>', '<draw>'." in caplog.text


def test_relative_table_takes_the_mean_of_each_offset(parents, caplog):
    full_table = load_run(parents["board"]).model.legality.tables()
    model, _ = initialize_child(parents, "board", {"model.relative_tables": True})
    one_rank_up = full_table[:, torch.arange(56), torch.arange(56) + 8]
    torch.testing.assert_close(model.legality.tables()[:, 12, 20], one_rank_up.mean(1))
    assert "Converted between full and relative tables: context.weight" in caplog.text


def test_train_reports_what_it_left_out_and_records_the_parent(parents, tmp_path, caplog):
    settings = SETTINGS["transformer"] | {"model.eviction": False, "model.layers": 2}
    options = {"steps": 1, "init": parents["transformer"], "out": tmp_path / "child", "settings": settings}
    with pytest.raises(ConfigError, match="--partial-init"):
        train("transformer", **options)
    result = train("transformer", partial_init=True, **options)
    assert "Weights left out: evictor." in caplog.text
    assert "New weights: blocks.1." in caplog.text
    assert result["ancestors"][0]["name"] == parents["transformer"].name


def test_partial_init_refuses_another_family_and_no_init(parents, tmp_path):
    options = {"steps": 1, "partial_init": True, "out": tmp_path / "child", "settings": SETTINGS["board"]}
    with pytest.raises(ConfigError, match="is a transformer model"):
        train("board", init=parents["transformer"], **options)
    with pytest.raises(ConfigError, match="no effect without --init"):
        train("board", **options)
    assert not (tmp_path / "child").exists()

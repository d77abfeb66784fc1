"""Both families as ordinary transformers models: `labels`, optional outputs, input embeddings and `Trainer`."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import trainer_probe
from torch import nn
from torch.nn import functional

from tinychess.artifacts.loading import load_builtin_model
from tinychess.evaluation.score import compute_validation_scores
from tinychess.models.board.settings import BoardSettings
from tinychess.models.building import build_model
from tinychess.models.engines import create_engine
from tinychess.models.transformer.settings import TransformerSettings
from tinychess.tokenizers.vocabulary import Vocabulary

ENTRIES = [Path(__file__).parents[2] / "submissions" / name for name in ("record", "record-transformer")]
TRANSFORMER = TransformerSettings(width=16, layers=2, heads=2, feed_forward=16, context=64, init="unit")
MODELS = {
    "board": (
        BoardSettings(width=8, layers=2, heads=2, feed_forward=8, move_width=16, value_head=True),
        "piece-square",
    ),
    "square-pair": (replace(TRANSFORMER, positions="learned", tied=False), "square-pair"),
    "piece-uci": (replace(TRANSFORMER, positions="rope", share_squares=True), "piece-uci"),
    "eviction": (replace(TRANSFORMER, eviction=True), "piece-uci"),
}
HEADER = "<white:1500> <black:1800> <blitz>"
GAMES = [
    f"{HEADER} WPe2e4 BPd7d5 WPe4d5(x) BPc7c6 WPd5c6(x) BNg8f6 WPc6b7(x) BPe7e6 WPb7a8=Q(x) BBf8b4",
    "WPe2e4 BPf7f6 WQd1h5(+)",
]


def build_random_model(name):
    torch.manual_seed(0)
    settings, tokenizer_name = MODELS[name]
    vocabulary = Vocabulary(name=tokenizer_name, ratings=True)
    model = build_model(settings, vocabulary).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model, vocabulary.get_tokenizer()


def encode_games(tokenizer, padding_side="left"):
    return tokenizer(GAMES, return_tensors="pt", padding=True, padding_side=padding_side)


def list_token_losses(model, tokenizer, game):
    """Return the loss of each token of each move, from plain calls on the prompts that the arena would send."""
    header = HEADER if game.startswith(HEADER) else ""
    moves = game.removeprefix(HEADER).split()
    losses = []
    for ply, move in enumerate(moves):
        ids = tokenizer(" ".join(["[BOS]", header, *moves[:ply]])).input_ids
        for token in tokenizer.spell(move.partition("(")[0]):
            if token == move[:2]:  # the board model writes no piece
                continue
            token_id = tokenizer.convert_tokens_to_ids(token) % len(tokenizer)
            losses.append(-model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[token_id])
            ids.append(token_id)
    return torch.stack(losses)


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("name", MODELS)
def test_loss_is_mean_cross_entropy_of_generated_tokens(name, padding_side):
    model, tokenizer = build_random_model(name)
    expected = torch.cat([list_token_losses(model, tokenizer, game) for game in GAMES])
    batch = encode_games(tokenizer, padding_side)
    for labels in (batch.input_ids, batch.input_ids.masked_fill(batch.attention_mask == 0, -100)):
        output = model(**batch, labels=labels)
        torch.testing.assert_close(output.loss, expected.mean())
        torch.testing.assert_close(output.logits, model(**batch, logits_to_keep=0).logits)
    torch.testing.assert_close(model(**batch, labels=labels, num_items_in_batch=100).loss, expected.sum() / 100)


@pytest.mark.parametrize("name", MODELS)
def test_ignored_labels_have_no_loss(name):
    model, tokenizer = build_random_model(name)
    ids = tokenizer(GAMES[1], return_tensors="pt").input_ids
    prompt = GAMES[1].rpartition(" ")[0]
    labels = ids.clone()
    labels[:, : len(tokenizer(prompt).input_ids)] = -100
    prompt_loss_count = len(list_token_losses(model, tokenizer, prompt))
    expected = list_token_losses(model, tokenizer, GAMES[1])[prompt_loss_count:].mean()
    torch.testing.assert_close(model(ids, labels=labels).loss, expected)
    assert model(ids, labels=torch.full_like(ids, -100)).loss == 0


def test_transformer_refuses_labels_longer_than_context():
    model, _ = build_random_model("square-pair")
    ids = torch.ones(1, 65, dtype=torch.long)
    with pytest.raises(ValueError, match="65 tokens, over n_ctx=64"):
        model(ids, labels=ids)


def test_board_trunk_runs_once_for_each_position():
    model, tokenizer = build_random_model("board")
    position_counts = []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: position_counts.append(len(inputs[0])))
    batch = encode_games(tokenizer)
    output = model(**batch, labels=batch.input_ids)
    last_output = model(**batch)
    assert position_counts == [11 + 4, 2]
    assert output.expected_score.shape == batch.input_ids.shape
    torch.testing.assert_close(output.expected_score[:, -1:], last_output.expected_score)
    torch.testing.assert_close(output.logits[:, -1:], last_output.logits)


@pytest.mark.parametrize("name", MODELS)
def test_optional_outputs_follow_arguments_and_config(name):
    model, tokenizer = build_random_model(name)
    batch = encode_games(tokenizer)
    plain_output = model(**batch, logits_to_keep=0)
    assert (plain_output.loss, plain_output.hidden_states, plain_output.attentions) == (None, None, None)
    output = model(**batch, labels=batch.input_ids, output_hidden_states=True, output_attentions=True)
    torch.testing.assert_close(output.logits, plain_output.logits)
    assert [x.shape for x in output.hidden_states] == 3 * [(*batch.input_ids.shape, model.config.hidden_size)]
    assert len(output.attentions) == 2
    assert not any(block._forward_pre_hooks for block in model.blocks)

    model.config.update({"output_hidden_states": True, "output_attentions": True, "return_dict": False})
    expected = output.logits, output.hidden_states, output.attentions
    torch.testing.assert_close(model(**batch)[:3], expected)
    torch.testing.assert_close(model(**batch, labels=batch.input_ids)[:4], (output.loss, *expected))
    overridden = model(**batch, output_hidden_states=False, output_attentions=False, return_dict=True)
    assert overridden.keys() == plain_output.keys()


@pytest.mark.parametrize("name", MODELS)
def test_hidden_states_exclude_calls_from_other_threads(name):
    model, tokenizer = build_random_model(name)
    batch = encode_games(tokenizer)

    def call_model_in_thread(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model, **batch).result()

    hook = model.blocks[0].register_forward_hook(call_model_in_thread)
    assert len(model(**batch, output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize("is_padded", [False, True])
def test_transformer_attentions_and_hidden_states_reproduce_each_layer(is_padded):
    model, tokenizer = build_random_model("piece-uci")
    batch = encode_games(tokenizer) if is_padded else {"input_ids": encode_games(tokenizer).input_ids[:1]}
    attention_outputs = []
    for block in model.blocks:
        block.out.register_forward_pre_hook(lambda _, inputs: attention_outputs.append(inputs[0]))
    output = model(**batch, output_hidden_states=True)  # torch's fused attention
    attentions = model(**batch, output_attentions=True).attentions
    for layer, block in enumerate(model.blocks):
        values = block.qkv(block.attention_norm(output.hidden_states[layer])).unflatten(-1, (3, 2, -1))[:, :, 2]
        actual = torch.einsum("rhqk,rkhc->rqhc", attentions[layer], values).flatten(2)
        torch.testing.assert_close(actual, attention_outputs[layer])
    torch.testing.assert_close(output.hidden_states[0], model.embed_tokens(batch["input_ids"]))
    torch.testing.assert_close(output.hidden_states[-1] @ model.output_weights().T, output.logits)


def test_board_attentions_and_hidden_states_reproduce_each_layer():
    model, tokenizer = build_random_model("board")
    batch = encode_games(tokenizer)
    output = model(**batch, output_hidden_states=True, output_attentions=True)
    attention_outputs = []
    for block in model.blocks:
        block.out.register_forward_pre_hook(lambda _, inputs: attention_outputs.append(inputs[0].mT))
    expected_score = model(**batch).expected_score
    states = [x[:, -1].unflatten(1, (64, -1)) for x in output.hidden_states]  # (rows, slots, width)
    for layer, block in enumerate(model.blocks):
        normalized = functional.rms_norm(states[layer], (8,), eps=1e-5)
        values = functional.linear(normalized, block.value.weight, block.value.bias).unflatten(2, (2, -1))
        actual = torch.einsum("rhqk,rkhc->rqhc", output.attentions[layer][:, -1], values).flatten(2)
        torch.testing.assert_close(actual, attention_outputs[layer])
    torch.testing.assert_close(model.value(states[-1].mT).mean(2).sigmoid(), expected_score)


@pytest.mark.parametrize("name", MODELS)
def test_input_embeddings_accept_tokenizer_ids_and_determine_logits(name):
    model, tokenizer = build_random_model(name)
    batch = encode_games(tokenizer)
    expected = model(**batch).logits
    embedding = model.get_input_embeddings()
    assert torch.equal(embedding(batch.input_ids), embedding.weight[batch.input_ids % len(tokenizer)])
    assert model.resize_token_embeddings(len(tokenizer)) is embedding
    with pytest.raises(ValueError, match="is fixed"):
        model.resize_token_embeddings(len(tokenizer) + 1)

    replacement = nn.Embedding(*embedding.weight.shape)
    model.set_input_embeddings(replacement)
    assert model.get_input_embeddings() is replacement
    assert not torch.allclose(model(**batch).logits, expected)
    replacement.load_state_dict(embedding.state_dict())
    assert torch.equal(model(**batch).logits, expected)


def fine_tune_in_arena(output_directory):
    python = os.environ.get("TINYCHESS_ARENA_PYTHON")
    if not python:
        pytest.skip("TINYCHESS_ARENA_PYTHON does not name a Python with transformers 4.57.6")
    command = [python, trainer_probe.__file__, output_directory, *ENTRIES]
    environment = os.environ | {"HF_MODULES_CACHE": str(output_directory / "modules")}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    return map(json.loads, process.stdout.splitlines())


def fine_tune_in_process(output_directory):
    return [trainer_probe.fine_tune_entry(entry, output_directory / entry.name) for entry in ENTRIES]


@pytest.mark.parametrize("fine_tune_entries", [fine_tune_in_process, fine_tune_in_arena])
def test_trainer_fine_tunes_committed_entries(fine_tune_entries, tmp_path):
    for entry, result in zip(ENTRIES, fine_tune_entries(tmp_path), strict=True):
        assert result["after"]["loss"] < 0.8 * result["before"]["loss"]
        assert result["after"]["probability"] > 2 * result["before"]["probability"]
        assert result["reloaded"] == pytest.approx(result["after"], rel=1e-4)
        model, tokenizer = load_builtin_model(tmp_path / entry.name)
        assert result["hidden_state_counts"] == 2 * [model.config.layers + 1]
        assert result["attention_counts"] == 2 * [model.config.layers]
        engine = create_engine(model, tokenizer, use_kernels=False)
        assert compute_validation_scores(engine, position_count=50, human_games=None)["diverse"] > 0.95

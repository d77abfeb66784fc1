"""An edited model gets the fastest engine that gives the results of its own `forward`."""

import importlib.util
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from play_support import compute_uncached_probabilities, get_game_prefix
from support import generate_varied_games
from torch import nn

from tinychess.inference.generation import draw_retry_samples, generate_and_score_moves
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.verification import is_cache_usable
from tinychess.models.board import modeling as board
from tinychess.models.board.engine import BoardEngine, Version1BoardEngine
from tinychess.models.board.settings import BoardSettings
from tinychess.models.building import build_model
from tinychess.models.engines import create_engine
from tinychess.models.transformer import modeling as transformer
from tinychess.models.transformer.engine import TransformerEngine
from tinychess.models.transformer.settings import TransformerSettings
from tinychess.play.player import Player
from tinychess.tokenizers.vocabulary import Vocabulary

VERSION_1_ARCHIVE = Path(__file__).parents[1] / "assets" / "v1" / "artifacts.tar.xz"
VOCABULARY = Vocabulary(name="piece-square")
MODEL_SETTINGS = {
    "board": BoardSettings(width=8, layers=2, heads=2, feed_forward=16, move_width=16),
    "transformer": TransformerSettings(width=16, layers=2, heads=2, feed_forward=16, positions="rope"),
}


def build_random_model(family_name):
    torch.manual_seed(0)
    model = build_model(MODEL_SETTINGS[family_name], VOCABULARY).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def keep_model(model, monkeypatch):
    pass


def add_board_layer(model, monkeypatch):
    """A zero-initialised residual layer after the first block."""
    model.blocks[0].extra = nn.Linear(model.config.width, model.config.width, bias=False)
    nn.init.zeros_(model.blocks[0].extra.weight)
    model.blocks[0].register_forward_hook(lambda block, inputs, x: x + block.extra.weight @ x)


def add_transformer_layer(model, monkeypatch):
    model.blocks[0].extra = nn.Linear(model.config.width, model.config.width, bias=False)
    model.blocks[0].register_forward_hook(lambda block, inputs, x: x + block.extra(x))


def add_token_mixing_layer(model, monkeypatch):
    """It is zero-initialised, so only perturbed weights show that it bypasses the KV cache."""
    model.blocks[0].extra = nn.Linear(model.config.width, model.config.width, bias=False)
    nn.init.zeros_(model.blocks[0].extra.weight)
    model.blocks[0].register_forward_hook(lambda block, inputs, x: x + block.extra(x.cumsum(1)))


def add_skip_connection(model, monkeypatch):
    model.blocks[1].register_forward_hook(lambda block, inputs, x: x + inputs[0])


def edit_board_norm(model, monkeypatch):
    monkeypatch.setattr(board, "apply_rms_norm", torch.tanh)


def edit_rotary_embedding(model, monkeypatch):
    original_function = transformer.apply_rotary_embedding
    monkeypatch.setattr(transformer, "apply_rotary_embedding", lambda x, angles: 2 * original_function(x, angles))


def cap_logits(model, monkeypatch):
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits.tanh()))


def widen_block(model, monkeypatch):
    model.blocks[0].up = nn.Linear(model.config.width, 2 * model.blocks[0].up.out_features)
    model.blocks[0].down = nn.Linear(2 * model.config.feed_forward, model.config.width)


def share_query(model, monkeypatch):
    def forward(scorer, x):
        query = scorer.query(x)
        key = scorer.key(x)
        board.apply_rms_norm(key)  # no output depends on this step
        scores = board.compute_pair_scores(query, key, scorer.tables.weight)
        return board.compute_pair_scores(query, query, scorer.tables.weight) + scores

    monkeypatch.setattr(board.PairScorer, "forward", forward)


def share_attention_inputs(model, monkeypatch):
    def forward(block, x, context):
        weights = (block.scores(board.apply_rms_norm(x)) + context).sigmoid()
        values = block.value(x).relu().square()
        for _ in range(2):
            x = x + block.out(board.mix_values(weights, block.tables.weight, values))
        return x + block.down(block.up(board.apply_rms_norm(x)))

    monkeypatch.setattr(board.Block, "forward", forward)


def share_weights(model, monkeypatch):
    for name, layer in model.blocks[0].named_children():
        setattr(model.blocks[1], name, layer)


@pytest.mark.parametrize(
    ("family_name", "edit_model", "engine_class"),
    [
        ("board", keep_model, BoardEngine),
        ("board", share_query, BoardEngine),
        ("board", share_attention_inputs, BoardEngine),
        ("board", add_board_layer, BoardEngine),
        ("board", add_skip_connection, BoardEngine),
        ("board", edit_board_norm, BoardEngine),
        ("board", cap_logits, PlainEngine),
        ("transformer", keep_model, TransformerEngine),
        ("transformer", share_weights, TransformerEngine),
        ("transformer", add_transformer_layer, TransformerEngine),
        ("transformer", widen_block, TransformerEngine),
        ("transformer", edit_rotary_embedding, TransformerEngine),
        ("transformer", add_token_mixing_layer, PlainEngine),
        ("transformer", cap_logits, PlainEngine),
    ],
)
def test_an_edited_model_plays_with_the_probabilities_of_plain_torch(
    family_name, edit_model, engine_class, monkeypatch
):
    model = build_random_model(family_name)
    edit_model(model, monkeypatch)
    tokenizer = VOCABULARY.get_tokenizer()
    random_state = torch.get_rng_state()
    player = Player(model, tokenizer)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(player.engine) is engine_class
    assert player.engine.is_batched
    assert is_cache_usable(player.engine) == (engine_class is not PlainEngine)
    if engine_class is BoardEngine:
        assert player.engine.use_kernels
        reference_engine = BoardEngine(model, tokenizer, use_kernels=False)
    else:
        reference_engine = PlainEngine(model, tokenizer, is_batched=True)
    for ply_count in (4, 6):
        game = get_game_prefix(ply_count)
        assert player.probabilities(game) == pytest.approx(
            compute_uncached_probabilities(reference_engine, game), abs=2e-4
        )


def test_the_cache_is_not_used_if_the_memory_recurrence_is_edited():
    class DoubledMemoryModel(board.BoardModel):
        def compute_memory_state(self, *arguments):
            return 2 * super().compute_memory_state(*arguments)

    original_model = build_random_model("board")
    model = DoubledMemoryModel(original_model.config).eval()
    model.load_state_dict(original_model.state_dict())
    player = Player(model, VOCABULARY.get_tokenizer())
    assert isinstance(player.engine, BoardEngine)
    assert not is_cache_usable(player.engine)
    reference_engine = create_engine(model, player.tokenizer, use_kernels=False)
    for ply_count in (4, 6):
        game = get_game_prefix(ply_count)
        expected = compute_uncached_probabilities(reference_engine, game)
        assert np.ptp(list(expected.values())) > 1e-3
        assert player.probabilities(game) == pytest.approx(expected, abs=1e-5)


def test_a_version_1_board_copy_gives_the_built_in_models_moves_and_scores(tmp_path, monkeypatch):
    with tarfile.open(VERSION_1_ARCHIVE) as archive:
        (tmp_path / "model.py").write_bytes(archive.extractfile("entries/board/model.py").read())
    spec = importlib.util.spec_from_file_location("version_1_board", tmp_path / "model.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    built_in_model = build_random_model("board")
    model = module.BoardModel(built_in_model.config).eval()
    model.load_state_dict(built_in_model.state_dict())
    engine = create_engine(model, VOCABULARY.get_tokenizer())
    assert isinstance(engine, Version1BoardEngine)

    positions = generate_varied_games(1, max_plies=8).list_positions()
    retry_samples = draw_retry_samples(0, len(positions))
    results, scores = generate_and_score_moves(engine, positions, retry_samples)
    built_in_engine = create_engine(built_in_model, engine.tokenizer)
    expected_results, expected_scores = generate_and_score_moves(built_in_engine, positions, retry_samples)
    assert np.array_equal(results.first_moves, expected_results.first_moves)
    assert results.failed_texts == expected_results.failed_texts
    assert scores.log_probabilities == pytest.approx(expected_scores.log_probabilities, abs=1e-3)

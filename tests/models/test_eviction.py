"""The transformer with `model.eviction`. Random weights that evict many keys stand in for trained ones."""

import chess
import numpy as np
import pytest
import torch
from family_support import (
    assert_norms_close,
    assert_parts_sum_to_batch,
    build_tiny_objective,
    build_varied_batch,
    compute_loss_and_gradients,
    move_batch,
)
from support import generate_varied_games

from tinychess.api.train import build_recipe
from tinychess.errors import ConfigError
from tinychess.inference.engine import inference_context
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.verification import has_same_logits, is_cache_usable
from tinychess.models.building import count_built_parameters
from tinychess.models.causality import find_leaks
from tinychess.models.engines import create_engine
from tinychess.models.transformer.eviction_engine import EvictionEngine
from tinychess.models.transformer.eviction_labels import list_superseded_moves
from tinychess.models.transformer.modeling import REGISTER_COUNT, split_move_ids
from tinychess.models.transformer.settings import MOVE_LENGTHS
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.training.shapes import ShapePlan


def build_evicting_objective(tokenizer_name):
    settings = {"model.eviction": True, "model.rope_fraction": 0.5, "tokenizer.name": tokenizer_name}
    torch.manual_seed(0)
    objective = build_tiny_objective("transformer", settings | {"tokenizer.ratings": True})
    objective.model.evictor.queries_and_keys.weight.data.normal_(std=0.9)
    return objective


@pytest.fixture(params=["piece-uci", "square-pair"])
def objective(request):
    return build_evicting_objective(request.param)


def encode_game(objective, max_plies):
    games = generate_varied_games(1, max_plies).take(np.arange(1))
    return torch.from_numpy(objective.move_encoder.encode_games(games).token_ids)[None]


def test_labels_name_the_last_move_of_each_piece_that_moves_or_is_captured():
    games = generate_varied_games(4)
    labels = iter(list_superseded_moves(games.annotated_moves, games.offsets).tolist())
    special_moves = set()
    for game_index in range(len(games)):
        board = chess.Board()
        last_moves = {square: index for index, square in enumerate(sorted(board.piece_map()))}
        for ply, text in enumerate(games.spelled(game_index)):
            move = chess.Move.from_uci(text)
            special_moves.add((board.is_castling(move), board.is_en_passant(move)))
            board.push(move)
            vacated = [square for square in last_moves if square != move.from_square and not board.piece_at(square)]
            entered = [square for square in board.piece_map() if square != move.to_square and square not in last_moves]
            if entered:  # the rook of a castling move
                last_moves[entered[0]] = last_moves.pop(vacated.pop())
            captured_square = vacated[0] if vacated else move.to_square
            assert next(labels) == [last_moves.pop(move.from_square), last_moves.pop(captured_square, -1)]
            last_moves[move.to_square] = REGISTER_COUNT + ply
    assert len(special_moves) == 3


def test_whole_moves_share_a_part_only_if_they_share_squares_or_a_promotion():
    tokens = Vocabulary(name="uci", ratings=True).tokens
    all_parts = split_move_ids(torch.arange(len(tokens)), tokens.index("a1b1")).tolist()
    part_meanings = set()
    for token, parts in zip(tokens, all_parts, strict=True):
        if token[0] in "[<":
            meanings = "special", "special"
        else:
            meanings = (token[:4], token[4]) if token[4:] else (f"from {token[:2]}", f"to {token[2:]}")
        part_meanings |= set(zip(parts, meanings, strict=True))
    parts, meanings = map(set, zip(*part_meanings, strict=True))
    assert len(parts) == len(meanings) == len(part_meanings)


@pytest.mark.parametrize("tokenizer_name", MOVE_LENGTHS)
def test_estimated_sizes_are_exact(tokenizer_name):
    recipe = build_recipe("transformer", {"model.eviction": True, "tokenizer.name": tokenizer_name}, {})
    cost = recipe.family.estimate_cost(recipe.model, recipe.tokenizer)
    expected_counts = count_built_parameters(recipe.model, recipe.tokenizer)
    assert (cost.parameter_count, cost.embedding_parameter_count) == expected_counts


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"tokenizer.name": "square-triple"}, "needs one of the tokenizers"), ({"model.positions": "learned"}, "rope")],
)
def test_unsupported_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        build_recipe("transformer", {"model.eviction": True} | settings, {})


def test_fresh_weights_evict_nothing():
    objective = build_tiny_objective("transformer", {"model.eviction": True})
    ids = encode_game(objective, 60)
    mask = objective.model.prepare_rows(ids, None)[2][0, 0]
    assert torch.equal(mask, torch.ones_like(mask).tril())


def test_evicted_keys_get_no_attention_and_never_return(objective):
    ids = encode_game(objective, 40)
    is_attended = objective.model(ids, output_attentions=True).attentions[0][0, 0] > 0
    assert is_attended.shape == (ids.shape[1], REGISTER_COUNT + ids.shape[1])
    is_register_attended = is_attended[:, :REGISTER_COUNT].long()
    assert is_register_attended[0].all()
    assert not is_register_attended[-1].all()
    assert (is_register_attended.diff(dim=0) <= 0).all()


def test_padding_on_either_side_does_not_change_the_logits(objective):
    ids = encode_game(objective, 30)
    expected = objective.model(ids).logits
    padded = torch.nn.functional.pad(ids, (3, 2), value=70)
    attention_mask = torch.nn.functional.pad(torch.ones_like(ids), (3, 2))
    torch.testing.assert_close(objective.model(padded, attention_mask).logits[:, 3:-2], expected, atol=1e-4, rtol=0)


def test_model_is_causal(objective):
    paths = objective.settings.family.list_training_paths(objective.model)
    assert list(find_leaks(objective.model, objective.move_encoder.tokenizer, paths)) == []


def test_kernels_padding_and_splitting_match_plain_torch(objective):
    batch = build_varied_batch(objective, max_plies=110)
    objective.enable_fast_paths(torch.device("cpu"), "fp32", False)
    actual = compute_loss_and_gradients(objective, batch)
    assert objective.fused_hidden.prepare(objective.model) is not None
    assert_parts_sum_to_batch(objective, batch, 2)
    objective.kernels.is_enabled = False
    padded_batch = ShapePlan(objective.batch_layout, [[batch]]).pad_batch(batch)
    assert_norms_close(compute_loss_and_gradients(objective, padded_batch), actual)
    objective.packing.is_enabled = False
    assert_norms_close(compute_loss_and_gradients(objective, batch), actual)


def test_loss_never_synchronises(objective):
    batch = move_batch(build_varied_batch(objective, max_plies=20), "meta")
    assert all(tensor.is_meta for tensor in compute_loss_and_gradients(objective.to("meta"), batch))


@pytest.mark.parametrize("tokenizer_name", ["uci", "square-pair", "san"])
def test_engine_gives_the_logits_of_forward(tokenizer_name):
    objective = build_evicting_objective(tokenizer_name)
    model = objective.model.eval()
    tokenizer = objective.move_encoder.tokenizer
    engine = create_engine(model, tokenizer)
    plain_engine = PlainEngine(model, tokenizer)
    assert type(engine) is EvictionEngine
    assert has_same_logits(engine, plain_engine)
    assert is_cache_usable(engine)

    games = generate_varied_games(1, 60)
    prompts = engine.prompt_encoder.encode_positions(games.list_positions()[::67])
    indices = np.arange(len(prompts))
    two_moves = get_move_encoder(tokenizer).encode_games(games.take(np.arange(1), 2)).token_ids[1:]
    with inference_context(model):
        for prompt_indices in (indices, indices[-1:]):
            states = [each.prefill_prompts(prompts, prompt_indices) for each in (engine, plain_engine)]
            row_indices = np.arange(len(prompt_indices))[::-1].copy()
            for token_id in two_moves:
                token_ids = np.full(len(row_indices), token_id)
                states = [
                    each.decode_tokens(state, row_indices, token_ids)
                    for each, state in zip((engine, plain_engine), states, strict=True)
                ]
                torch.testing.assert_close(states[0].logits, states[1].logits, atol=1e-3, rtol=0)

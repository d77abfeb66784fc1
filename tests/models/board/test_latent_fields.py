"""The board model on the tokenizers that omit a move's piece or squares."""

import os

import chess
import numpy as np
import pytest
import torch
from board_support import assert_kernels_match_plain_torch, build_batch, build_board_objective
from support import TINY_SETTINGS, generate_varied_games, iterate_boards, run_arena_probe

from tinychess.api.package import package
from tinychess.api.train import build_recipe, train
from tinychess.artifacts.applicability import require_effective
from tinychess.artifacts.loading import load_builtin_model
from tinychess.errors import ConfigError, EntryError
from tinychess.games.games import Games, Positions
from tinychess.inference.engine import inference_context, use_arena_notation
from tinychess.inference.generation import draw_retry_samples, generate_and_score_moves, generate_moves
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import SAMPLE_GAME
from tinychess.inference.verification import is_cache_usable
from tinychess.models.board import modeling
from tinychess.models.board.field_engine import FieldEngine
from tinychess.models.board.field_labels import compute_san_labels, encode_field_rows
from tinychess.models.board.settings import LATENT_FIELD_TOKENIZERS
from tinychess.models.building import build_model
from tinychess.models.causality import find_leaks
from tinychess.models.engines import create_engine
from tinychess.rules.moves import NO_MOVE, parse_uci
from tinychess.submission.check_play import check_loaded_model
from tinychess.submission.model_files import write_model_files

# In the last position, White's queens on d1, d4 and h4 can all move to g4, so one move names both its squares.
THREE_QUEENS = (
    "b2b4 a7a5 b4a5 h7h5 g2g4 b7b6 g4h5 g7g6 a5b6 e7e6 h5g6 e8e7 b6b7 e7d6 g6g7 d6c5 b7a8q c5b5 g7h8q b8c6 "
    "a8a4 b5c5 a4h4 c5b5 h8d4 b5a6 e2e3 a6b7"
)


@pytest.fixture(scope="module", params=LATENT_FIELD_TOKENIZERS)
def objective(request):
    return build_board_objective({"tokenizer.name": request.param, "tokenizer.ratings": True})


@pytest.fixture(scope="module")
def san_objective():
    return build_board_objective({"tokenizer.name": "san"})


def build_rated_games():
    games = Games.concatenate([Games.from_uci([SAMPLE_GAME.split()]), generate_varied_games(1, max_plies=40)])
    games.info[0] = (1500, 2000, 180, 2, 0, 0)
    return games


def test_field_labels_match_python_chess(san_objective):
    games = Games.concatenate([Games.from_uci([SAMPLE_GAME.split()]), generate_varied_games(2)])
    config = san_objective.model.config
    token_rows = san_objective.move_encoder.encode_position_rows(games, games.annotated_moves)
    field_rows = encode_field_rows(token_rows, games, games.annotated_moves, config)
    for board, row in zip(iterate_boards(games), field_rows.tolist(), strict=True):
        if not board.move_stack:
            assert row == [config.bos_token_id, *[-1] * 5]
            continue
        move = board.pop()
        piece = board.piece_at(move.from_square)
        is_occupied = board.piece_at(move.to_square) is not None
        board.push(move)
        promotion_id = 67 + move.promotion if move.promotion else -1
        piece_id = 72 + piece.piece_type + 6 * (piece.color == chess.BLACK)
        assert row == [5 + move.from_square, 5 + move.to_square, piece_id, 85 + is_occupied, promotion_id, 4]


def test_inserted_fields_keep_the_header_and_the_written_parts_of_each_move(objective):
    model = objective.model
    encoder = objective.move_encoder
    games = build_rated_games().take(np.array([0]))
    text = " ".join(["[BOS] <white:1500> <black:2000> <blitz>", *games.spelled(0, "arena")])
    ids = encoder.tokenizer(text, return_tensors="pt")["input_ids"]
    reader = model.reader
    with pytest.MonkeyPatch.context() as monkeypatch:
        if model.config.scheme == "uci":
            monkeypatch.setattr(reader, "predict_group_squares", lambda: objective.field_loss.group_squares)
        actual = reader.insert_fields(model, ids, torch.tensor([[ids.shape[1] - 1]]))
    expected = encode_field_rows(
        encoder.encode_position_rows(games, games.annotated_moves), games, games.annotated_moves, model.config
    ).clip(0)
    assert actual.ids[0, :4].tolist() == expected[0, :4].tolist()
    written_columns = [0, 1, 4, 5]
    assert actual.ids[0, 4:].view(-1, 6)[:, written_columns].tolist() == expected[1:, written_columns].tolist()
    assert actual.columns.tolist() == [[actual.ids.shape[1] - 1]]
    assert not actual.omits_sources.any()


def test_kernels_match_plain_torch_and_every_head_has_a_gradient(objective):
    objective = build_board_objective({"tokenizer.name": objective.settings.tokenizer.name, "batch.positions": 64})
    batch = build_batch(objective, Games.from_uci([SAMPLE_GAME.split()]))
    assert_kernels_match_plain_torch(objective, batch)
    assert any(node.meta.get("includes_loss") for node in objective.traced_model.prepare(objective).nodes)
    head_parameters = objective.build_parameter_groups()[-1].parameters
    assert all(gradient.any() for gradient in torch.autograd.grad(objective(batch).loss, head_parameters))


def test_batch_counts_the_tokens_of_the_tokenizer(objective):
    games = build_rated_games()
    assert build_batch(objective, games).token_count == len(objective.move_encoder.encode_games(games).token_ids)


def test_model_is_causal(objective):
    paths = objective.settings.family.list_training_paths(objective.model)
    assert list(find_leaks(objective.model, objective.move_encoder.tokenizer, paths)) == []


def test_engine_gives_the_logits_and_the_answers_of_forward(objective):
    model = objective.model.eval()
    tokenizer = objective.move_encoder.tokenizer
    engine = create_engine(model, tokenizer)
    assert isinstance(engine, FieldEngine)
    assert engine.use_kernels
    assert is_cache_usable(engine)
    plain_engine = PlainEngine(model, tokenizer)
    assert_engines_match(engine, plain_engine)
    if engine.notation == "san":
        assert_engines_match(use_arena_notation(engine), use_arena_notation(plain_engine))


def assert_engines_match(engine, plain_engine):
    games = build_rated_games()
    cache = PrefixCache()
    for plies in ([0, 11, 1, 30], [2, 13, 3, 32]):
        positions = Positions(games, np.array([0, 0, 1, 2]), np.array(plies))
        prompts = engine.prompt_encoder.encode_positions(positions)
        with inference_context(engine.model):
            expected = plain_engine.prefill_prompts(prompts, np.arange(4)).logits
            for each_cache in (None, cache):
                actual = engine.prefill_prompts(prompts, np.arange(4), each_cache).logits
                torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    positions = Positions(games, np.array([1, 2]), np.array([0, 3]))
    samples = draw_retry_samples(0, 2)
    actual_results, expected_results = (generate_moves(each, positions, samples) for each in (engine, plain_engine))
    assert actual_results.first_moves.tolist() == expected_results.first_moves.tolist()
    # Without batching, a `uci` answer continues with further moves.
    first_words = [
        [[text.split()[0] for text in row] for row in each.failed_texts] for each in (actual_results, expected_results)
    ]
    assert first_words[0] == first_words[1]


@torch.no_grad()
def test_every_column_of_a_padded_batch_has_the_logits_of_its_prefix(objective):
    model = objective.model.eval()
    tokenizer = objective.move_encoder.tokenizer
    games = build_rated_games()
    texts = [" ".join(["[BOS]", *games.spelled(index, tokenizer.notation)[:ply]]) for index, ply in ((0, 5), (1, 2))]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    output = model(**batch, labels=batch["input_ids"], output_hidden_states=True)
    assert output.loss.isfinite()
    assert len(output.hidden_states) == model.config.layers + 1
    for ids, mask, logits in zip(batch["input_ids"], batch["attention_mask"].bool(), output.logits, strict=True):
        expected = [model(ids[mask][None, : length + 1]).logits[0, -1] for length in range(mask.sum())]
        torch.testing.assert_close(logits[mask], torch.stack(expected), atol=1e-3, rtol=1e-3)


def test_uci_token_has_the_logit_of_its_pair_and_promotion(monkeypatch):
    objective = build_board_objective({"tokenizer.name": "uci"})
    reader = objective.model.reader
    monkeypatch.setattr(reader, "predict_group_squares", lambda: objective.field_loss.group_squares)
    move_logits = torch.randn(1, 64, 64)
    promotion = torch.randn(1, 5, 64)
    logits = reader.compute_token_logits(move_logits, promotion)[0]
    moves = torch.tensor([parse_uci(token) for token in objective.settings.tokenizer.tokens[4:]])
    sources = moves & 63
    promotion_logits = (promotion - promotion.amax(1))[0, ((moves >> 12) - 1).clamp(min=0), sources]
    expected = move_logits[0, sources, moves >> 6 & 63] + promotion_logits
    torch.testing.assert_close(logits[4:], expected - expected.max())
    assert (logits[:4] == modeling.MASKED_LOGIT).all()


def test_writer_given_its_labels_writes_the_san_of_python_chess(san_objective, monkeypatch):
    model = san_objective.model
    encoder = san_objective.move_encoder
    games = Games.from_uci([SAMPLE_GAME.split(), THREE_QUEENS.split()])
    positions = games.list_positions()
    moves, _ = positions.list_legal_moves(annotated=True)
    expected = [board.san(move).rstrip("+#") for board in iterate_boards(games) for move in board.legal_moves]
    labels = torch.from_numpy(compute_san_labels(moves[:, None], encoder).san_moves)
    assert set(labels[:, 0, 4].tolist()) == {0, 1, 2, 3}
    sources, targets, _, *choices = labels.unbind(2)
    monkeypatch.setattr(modeling, "SAN_ANSWER_COUNT", 1)
    monkeypatch.setattr(
        model.reader.writer, "forward", lambda *_: [torch.nn.functional.one_hot(each) for each in choices]
    )
    move_logits = torch.nn.functional.one_hot(64 * sources + targets, 4096).view(-1, 64, 64).float()
    promotion = torch.nn.functional.one_hot(torch.from_numpy((moves >> 12 & 7) - 1).long().clamp(min=0), 5)
    outputs = modeling.BoardOutputs(move_logits, None, promotion[:, :, None].expand(-1, -1, 64), None, None, None)
    answers = model.reader.writer.list_answers(None, outputs, move_logits)
    tokens = san_objective.settings.tokenizer.tokens
    assert sorted("".join(tokens[index] for index in ids).strip() for ids in answers.ids[:, 0].tolist()) == sorted(
        expected
    )


def test_san_model_answers_in_the_notation_of_its_prompt(san_objective):
    tokenizer = san_objective.move_encoder.tokenizer
    assert "".join(tokenizer.tokenize("WNg1f3 BPe4d3(x) WKe1g1 BPb2a1=Q(x+*)")) == "Ng1f3 e4xd3 Ke1g1 b2xa1=Q# "
    model = san_objective.model
    for history, expected in (("", False), ("WPe2e4 BNg8f6", False), ("e4 Nf6", True)):
        ids = tokenizer(f"[BOS] {history}", return_tensors="pt")["input_ids"]
        inputs = model.reader.insert_fields(model, ids, torch.tensor([[ids.shape[1] - 1]]))
        assert inputs.omits_sources.tolist() == [[expected]]
    decoder = PlainEngine(model, tokenizer).move_decoder
    first_moves = Games.from_uci([[]]).list_positions().list_legal_moves(annotated=True)[0].tolist()
    assert decoder.parse_move("g1f3", first_moves) == decoder.parse_move("Nf3", first_moves) != NO_MOVE


def test_untrained_san_model_runs_the_trunk_on_few_moves(san_objective, monkeypatch):
    model = san_objective.model
    text = " ".join(["[BOS]", *generate_varied_games(1, max_plies=64).spelled(0, "san")])
    calls = []
    compute_outputs = model.compute_outputs
    monkeypatch.setattr(modeling, "MIN_POINTER_PROBABILITY", 2)
    monkeypatch.setattr(model, "compute_outputs", lambda *inputs: calls.append(None) or compute_outputs(*inputs))
    model(**san_objective.move_encoder.tokenizer(text, return_tensors="pt"))
    assert len(calls) == 4 + 1


@pytest.mark.parametrize("name", LATENT_FIELD_TOKENIZERS)
def test_fresh_weights_play_at_chance(name):
    recipe = build_recipe(f"board-{name}", TINY_SETTINGS["board"], {})
    torch.manual_seed(0)
    model = build_model(recipe.model, recipe.tokenizer).eval()
    engine = recipe.family.build_engine(model, recipe.tokenizer.get_tokenizer(), use_kernels=False)
    positions = generate_varied_games(1, max_plies=12).list_positions()
    results, _ = generate_and_score_moves(engine, positions, resolve_ties=False)
    assert results.is_legal_first_try.mean() < 0.1


def test_san_run_is_packaged_with_a_card_that_names_its_labels(tmp_path):
    train("board", steps=1, out=tmp_path / "run", settings=TINY_SETTINGS["board"] | {"tokenizer.name": "san"})
    # The deadline has passed, so the card omits most suites: an untrained model plays `official` slowly.
    package(tmp_path / "run", out=tmp_path / "entry", positions=1, deadline=0)
    card = (tmp_path / "entry" / "README.md").read_text("utf-8")
    assert "field labels" in card
    assert "but in SAN" in card


def test_export_is_refused(san_objective, tmp_path):
    export = pytest.importorskip("tinychess.submission.export")
    with pytest.raises(EntryError, match="loop over the moves"):
        export.export_onnx(san_objective.model, san_objective.move_encoder.tokenizer, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_entries_pass_check_and_give_the_same_logits_in_the_arena(tmp_path):
    entries = [tmp_path / name for name in LATENT_FIELD_TOKENIZERS]
    for entry in entries:
        objective = build_board_objective({"tokenizer.name": entry.name, "tokenizer.ratings": True})
        write_model_files(objective.model, objective.move_encoder.tokenizer, entry)
        assert check_loaded_model(objective.model.eval(), objective.move_encoder.tokenizer) == []
    python = os.environ.get("TINYCHESS_ARENA_PYTHON")
    for entry, probe_result in run_arena_probe(python, ["WPe2e4 BPf7f6 WQd1h5(+)"], entries, tmp_path):
        (answer,) = probe_result["answers"]
        model, tokenizer = load_builtin_model(entry)
        assert answer["ids"] == tokenizer("[BOS] WPe2e4 BPf7f6 WQd1h5(+)")["input_ids"]
        expected = model(torch.tensor([answer["ids"]])).logits[0, -1]
        torch.testing.assert_close(torch.tensor(answer["logits"]), expected, atol=1e-3, rtol=1e-3)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match=r"loss\.fields has no effect"):
        require_effective(build_recipe("board", {}, {}), {"loss.fields": 1.0}, has_data=False)
    with pytest.raises(ConfigError, match=r"loss\.fields must be above 0"):
        build_recipe("board-uci", {"loss.fields": 0.0}, {})
    with pytest.raises(ConfigError, match=r"does not support tokenizer\.both_squares"):
        build_recipe("transformer", {"tokenizer.name": "san", "tokenizer.both_squares": True}, {})
    assert build_recipe("board", {"tokenizer.name": "san"}, {}).is_enterable
    assert not build_recipe("board-san", {"tokenizer.both_squares": False}, {}).is_enterable

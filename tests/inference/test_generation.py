"""Generated moves and move probabilities, against the reference in plain_arena and the model's own logits."""

import importlib
import inspect
import sys
from dataclasses import replace
from pathlib import Path

import chess
import numpy as np
import plain_arena
import pytest
import torch
from eval_models import MODEL_SETTINGS, ExternalModel, get_trained_model, train_briefly, write_external_tokenizer

from tinychess.artifacts.loading import load_builtin_model
from tinychess.games.games import Games, Positions
from tinychess.games.generated import generate_games
from tinychess.inference import generation
from tinychess.inference.generation import draw_retry_samples, generate_and_score_moves, generate_moves
from tinychess.inference.plain_engine import PlainEngine
from tinychess.models.building import build_model
from tinychess.models.engines import create_engine
from tinychess.models.transformer.settings import TransformerSettings
from tinychess.rules.moves import MOVE_MASK, NO_MOVE, format_uci
from tinychess.submission.model_files import write_model_files
from tinychess.tokenizers.vocabulary import Vocabulary

MARK_TOKENS = {"piece-square": ["(x)", "(+)", "(x+)", "(+*)", "(x+*)"], "san": ["+", "#"]}


def generate_positions(plies=(0, 1, 2, 3, 4, 5, 6, 7, 26, 27, 28, 29, 75), game_count=2):
    games = generate_games(5, 0, game_count, split="test", max_plies=max(plies) + 1)
    return Positions(games, np.repeat(np.arange(game_count), len(plies)), np.tile(plies, game_count))


def build_boards(positions):
    pairs = zip(positions.game_indices, positions.plies, strict=True)
    return [plain_arena.build_board(positions.games.spelled(game_index)[:ply]) for game_index, ply in pairs]


def list_outcomes(results):
    """Return what `plain_arena.request_move` returns, for each position."""
    pairs = zip(results.moves.tolist(), results.failed_texts, strict=True)
    return [(None if move == NO_MOVE else format_uci(move), len(failed_texts)) for move, failed_texts in pairs]


def list_reference_outcomes(model, tokenizer, positions, retry_samples, notation="arena"):
    pairs = zip(build_boards(positions), retry_samples, strict=True)
    return [plain_arena.request_move(model, tokenizer, board, samples, notation) for board, samples in pairs]


def compute_sequence_probability(model, prompt_ids, token_ids):
    token_ids = [token_id % model.config.vocab_size for token_id in token_ids]  # output tokens have no tags
    with torch.no_grad():
        logits = model(input_ids=torch.cat([prompt_ids[0], torch.tensor(token_ids)])[None]).logits
    log_probabilities = logits[0, -len(token_ids) - 1 : -1].log_softmax(1)
    return float(log_probabilities[range(len(token_ids)), token_ids].sum().exp())


@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_batched_moves_match_the_reference(name):
    model, tokenizer = get_trained_model(name)
    positions = generate_positions()
    retry_samples = draw_retry_samples(0, len(positions))
    expected = list_reference_outcomes(model, tokenizer, positions, retry_samples, tokenizer.notation)
    engine = create_engine(model, tokenizer)
    assert engine.move_encoder is not None
    assert list_outcomes(generate_moves(engine, positions, retry_samples)) == expected
    assert 0 < sum(move is None for move, _ in expected) < len(expected)


@pytest.mark.parametrize("name", ["square-pair", "uci", "san"])
def test_long_prompts_are_truncated_as_by_the_tokenizer(name):
    model, tokenizer = get_trained_model(name)
    positions = generate_games(2, 0, 1, split="test", max_plies=110).list_positions()
    prompts = create_engine(model, tokenizer).prompt_encoder.encode_positions(positions)
    for index, board in enumerate(build_boards(positions)):
        expected = plain_arena.encode_prompt(model, tokenizer, board, tokenizer.notation)[0]
        assert prompts[index].tolist() == expected.tolist()
    assert prompts.lengths[-1] < len(tokenizer(" ".join(positions.games.spelled(0, "arena")))["input_ids"])


@pytest.mark.parametrize("is_batched", [False, True])
def test_external_model_and_tokenizer_match_the_reference(tmp_path, is_batched):
    torch.manual_seed(0)
    tokenizer = write_external_tokenizer(tmp_path)
    model = train_briefly(ExternalModel(n_ctx=90), tokenizer)
    positions = generate_positions()
    retry_samples = draw_retry_samples(3, len(positions))
    results = generate_moves(PlainEngine(model, tokenizer, is_batched=is_batched), positions, retry_samples)
    assert list_outcomes(results) == list_reference_outcomes(model, tokenizer, positions, retry_samples)


@pytest.mark.parametrize(
    ("name", "old_source", "new_source", "expected_engine"),
    [
        ("board", "", "", "BoardEngine"),
        ("piece-square", "functional.silu(gate)", "gate.tanh()", "TransformerEngine"),
        ("piece-square", "return self.final_norm(x)", "return self.final_norm(x + x.cumsum(1))", "PlainEngine"),
    ],
)
def test_edited_model_gets_the_fastest_equivalent_engine(
    tmp_path, monkeypatch, name, old_source, new_source, expected_engine
):
    builtin_model, tokenizer = get_trained_model(name)
    source = Path(inspect.getfile(type(builtin_model))).read_text()
    assert old_source in source
    (tmp_path / "edited.py").write_text(source.replace(old_source, new_source))
    monkeypatch.syspath_prepend(tmp_path)
    model = getattr(importlib.import_module("edited"), type(builtin_model).__name__)(builtin_model.config).eval()
    del sys.modules["edited"]
    model.load_state_dict(builtin_model.state_dict())
    engine = create_engine(model, tokenizer)
    assert type(engine).__name__ == expected_engine
    assert engine.is_batched
    positions = generate_positions((0, 3, 4, 9))
    retry_samples = draw_retry_samples(0, len(positions))
    expected = list_outcomes(generate_moves(PlainEngine(model, tokenizer), positions, retry_samples))
    assert list_outcomes(generate_moves(engine, positions, retry_samples)) == expected


def test_near_tie_is_resolved_without_batching(monkeypatch):
    engine = create_engine(*get_trained_model("square-pair"))
    positions = generate_positions()
    retry_samples = draw_retry_samples(0, len(positions))
    expected = generate_moves(engine, positions, retry_samples).first_moves
    prefill_prompts = engine.prefill_prompts

    def prefill_with_noise(*arguments):
        state = prefill_prompts(*arguments)
        noise = torch.rand(state.logits.shape, generator=torch.Generator().manual_seed(0))
        return replace(state, logits=state.logits + noise)

    monkeypatch.setattr(engine, "prefill_prompts", prefill_with_noise)
    assert (generate_moves(engine, positions, retry_samples).first_moves != expected).any()
    monkeypatch.setattr(generation, "NEAR_TIE_MARGIN", 2.0)
    assert (generate_moves(engine, positions, retry_samples).first_moves == expected).all()


@pytest.mark.parametrize("name", ["square-pair", "piece-square", "uci", "piece-uci", "san"])
def test_move_probability_sums_its_token_sequences_over_all_marks(name):
    model, tokenizer = get_trained_model(name)
    positions = generate_positions((0, 5, 40), game_count=1)
    _, scores = generate_and_score_moves(create_engine(model, tokenizer), positions)
    marks = MARK_TOKENS.get(name, [])
    for position_index, board in enumerate(build_boards(positions)):
        prompt_ids = plain_arena.encode_prompt(model, tokenizer, board, tokenizer.notation)
        expected = compute_sequence_probability(model, prompt_ids, [tokenizer.eos_token_id])
        assert np.exp(scores.game_end_log_probabilities[position_index]) == pytest.approx(expected, rel=1e-3)
        for move_index in range(scores.offsets[position_index], scores.offsets[position_index + 1], 3):
            board.push_uci(format_uci(int(scores.legal_moves[move_index])))
            tokens = tokenizer.spell(plain_arena.format_history(board, tokenizer.notation)[-1])
            board.pop()
            stem = [token for token in tokens[:-1] if token not in marks]
            sequences = [[*stem, terminator] for terminator in (*marks, " ", "[EOS]")] if marks else [tokens]
            expected = sum(
                compute_sequence_probability(model, prompt_ids, tokenizer.convert_tokens_to_ids(sequence))
                for sequence in sequences
            )
            assert np.exp(scores.log_probabilities[move_index]) == pytest.approx(expected, rel=1e-3)


def test_board_model_generates_its_likeliest_move():
    positions = generate_positions(range(8), game_count=6)
    results, scores = generate_and_score_moves(create_engine(*get_trained_model("board")), positions)
    assert results.is_legal_first_try.sum() > 5
    assert (scores.find_best_moves() == results.first_moves)[results.is_legal_first_try].all()
    assert (scores.sum_probabilities() < 1).all()
    assert scores.sum_probabilities().mean() > 0.05
    assert np.isnan(scores.game_end_log_probabilities).all()
    initial_moves = {format_uci(move & MOVE_MASK) for move in scores.legal_moves[:20].tolist()}
    assert initial_moves == {move.uci() for move in chess.Board().legal_moves}


def train_bpe_tokenizer():
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    games = generate_games(0, 0, 50, split="train", max_plies=30)
    texts = [" ".join(games.spelled(index, "san")) for index in range(len(games))]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 300, show_progress=False, special_tokens=["<|end|>", "<|chess|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(bpe.to_str()), bos_token="<|chess|>", eos_token="<|end|>"
    )
    tokenizer.notation = "san"
    tokenizer.truncation_side = "left"
    return tokenizer


def test_san_move_is_the_first_word_if_the_tokenizer_has_no_separator(tmp_path):
    tokenizer = train_bpe_tokenizer()
    torch.manual_seed(0)
    model = build_model(TransformerSettings(width=32, layers=1, context=64), Vocabulary(pad_to=len(tokenizer)))
    engine = create_engine(train_briefly(model, tokenizer, "san"), tokenizer)
    positions = generate_positions()
    results, scores = generate_and_score_moves(engine, positions)
    assert engine.move_encoder is not None
    assert results.is_legal_first_try.sum() >= 4
    assert 0.3 < scores.sum_probabilities()[0] < 1
    for board, move in zip(build_boards(positions), results.first_moves.tolist(), strict=True):
        prompt_ids = plain_arena.encode_prompt(model, tokenizer, board, "san")
        first_word = plain_arena.generate_text(model, tokenizer, prompt_ids, 0, None).split()[0]
        uci_by_san = {board.san(legal_move).rstrip("+#"): legal_move.uci() for legal_move in board.legal_moves}
        assert uci_by_san.get(first_word.rstrip("+#")) == (None if move == NO_MOVE else format_uci(move))
    write_model_files(model, tokenizer, tmp_path)
    reloaded_results, _ = generate_and_score_moves(create_engine(*load_builtin_model(tmp_path)), positions)
    assert (reloaded_results.first_moves == results.first_moves).all()


def test_prompt_includes_ratings_if_the_vocabulary_has_them():
    vocabulary = Vocabulary(ratings=True)
    games = Games.from_uci([["e2e4"]])
    games.info["white_rating"] = 1850
    engine = create_engine(build_model(MODEL_SETTINGS["square-pair"][0], vocabulary), vocabulary.get_tokenizer())
    token_ids = engine.prompt_encoder.encode_positions(games.list_final_positions())[0].tolist()
    assert engine.tokenizer.convert_ids_to_tokens(token_ids) == ["[BOS]", "<white:1800>", "e2", "e4", " "]

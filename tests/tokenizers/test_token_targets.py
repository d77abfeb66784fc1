"""The transformer's training targets, for every tokenizer."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from support import generate_varied_games, iterate_boards

from tinychess.games.games import DRAW, UNKNOWN_RESULT, Games
from tinychess.games.mix import GameSample
from tinychess.models.transformer.batches import build_sequence_batch
from tinychess.rules.moves import NO_MOVE
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.tokenizers.vocabulary import TOKENIZER_NAMES, Vocabulary


@pytest.fixture(params=[*TOKENIZER_NAMES, "square-triple"])
def tokenizer(request):
    return Vocabulary(name=request.param).get_tokenizer()


def build_batch(games, tokenizer, *, is_human=False, context=4096, end_token=False, emphases=(0, 1)):
    return build_sequence_batch(
        GameSample(games, np.full(len(games), is_human), np.full(len(games), is_human)),
        get_move_encoder(tokenizer),
        context=context,
        legal_sets=True,
        end_token=end_token,
        target_weights=(1, 1),
        emphases=emphases,
        probes_per_game=2,
        rng=np.random.default_rng(0),
    )


def list_targets(batch):
    """Return (token position, target id, weight) triples."""
    columns = batch.target_positions.tolist(), batch.target_ids.tolist(), batch.target_weights.tolist()
    return list(zip(*columns, strict=True))


def test_targets_at_each_token_are_continuations_of_legal_moves(tokenizer):
    games = generate_varied_games(1, max_plies=120)
    batch = build_batch(games, tokenizer)
    targets_by_position = defaultdict(dict)
    for token_position, token_id, weight in list_targets(batch):
        targets_by_position[token_position][token_id] = weight

    encoder = get_move_encoder(tokenizer)
    positions = games.list_positions()
    legal_moves, offsets = positions.list_legal_moves(annotated=True)
    played_rows = iter(encoder.output_table[encoder.get_row_indices(games.annotated_moves)].tolist())
    token_position = 0
    for index, (board, move) in enumerate(zip(iterate_boards(games), positions.get_played_moves(), strict=True)):
        if move == NO_MOVE:
            continue
        played_ids = [token_id for token_id in next(played_rows) if token_id >= 0]
        row_indices = encoder.get_row_indices(legal_moves[offsets[index] : offsets[index + 1]])
        legal_rows = encoder.output_table[row_indices].tolist()
        assert len(legal_rows) == board.legal_moves.count()
        for depth in range(len(played_ids)):
            counts = Counter(row[depth] for row in legal_rows if row[:depth] == played_ids[:depth])
            expected = {token_id: count / counts.total() for token_id, count in counts.items()}
            assert targets_by_position.pop(token_position) == pytest.approx(expected)
            token_position += 1
    assert not targets_by_position
    assert token_position == batch.token_count == batch.loss_weight


@pytest.mark.parametrize(("is_human", "expected_weight"), [(True, 7), (False, 4)])
def test_position_in_check_is_weighted_by_the_emphasis_for_its_kind_of_game(is_human, expected_weight):
    games = Games.from_uci([["e2e4", "f7f6", "d1h5", "g7g6"]])
    batch = build_batch(games, Vocabulary(name="uci").get_tokenizer(), is_human=is_human, emphases=(2, 1))
    assert batch.importance[:4].tolist() == [1, 1, 1, expected_weight]


def test_human_game_has_played_tokens_result_and_eos_as_targets():
    tokenizer = Vocabulary(name="uci", results=True).get_tokenizer()
    games = Games.from_uci([["e2e4", "e7e5"], ["d2d4"]])
    games.info["result"] = [DRAW, UNKNOWN_RESULT]
    batch = build_batch(games, tokenizer, is_human=True, end_token=True)
    input_ids = batch.ids[: batch.token_count].tolist()
    target_ids = [token_id for _, token_id, weight in sorted(list_targets(batch)) if weight > 0]
    assert tokenizer.convert_ids_to_tokens(input_ids) == ["[BOS]", "e2e4", "e7e5", "<draw>", "[BOS]", "d2d4"]
    assert tokenizer.convert_ids_to_tokens(target_ids) == ["e2e4", "e7e5", "<draw>", "[EOS]", "d2d4", "[EOS]"]


def test_game_truncated_to_context_has_no_eos_target(tokenizer):
    batch = build_batch(generate_varied_games(1), tokenizer, is_human=True, context=40, end_token=True)
    assert 34 <= batch.max_length <= 40
    assert tokenizer.eos_token_id not in batch.target_ids


def test_targets_of_tagged_tokenizer_have_no_tags():
    vocabulary = Vocabulary(name="piece-uci")
    assert build_batch(generate_varied_games(1), vocabulary.get_tokenizer()).target_ids.max() < vocabulary.size

"""One contract for every tokenizer."""

import pytest
from support import generate_varied_games

from tinychess.games.games import Games
from tinychess.submission.contract import check_tokenizer
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.tokenizers.vocabulary import TOKENIZER_NAMES, Vocabulary


@pytest.fixture(params=[*TOKENIZER_NAMES, "square-triple"])
def tokenizer(request):
    return Vocabulary(name=request.param).get_tokenizer()


def test_tokenizer_passes_contract_check(tokenizer):
    assert check_tokenizer(tokenizer) == []


def test_arena_prompt_has_no_unknown_token(tokenizer):
    games = generate_varied_games(2)
    for game_index in range(len(games)):
        token_ids = tokenizer("[BOS] " + " ".join(games.spelled(game_index, "arena")))["input_ids"]
        assert tokenizer.unk_token_id not in token_ids
        assert token_ids.count(tokenizer.bos_token_id) == 1
    assert tokenizer("[BOS]")["input_ids"] == [tokenizer.bos_token_id]


def test_arena_and_data_set_notations_give_same_ids(tokenizer):
    arena_text = "WKe1g1 BPe4d3(x) WPe7d8=Q(x+)"
    data_set_text = "WKe1g1(o) BPe4d3(xE) WPe7d8(x)(Q)(+)"
    assert tokenizer(arena_text)["input_ids"] == tokenizer(data_set_text)["input_ids"]


def test_truncation_keeps_bos_and_latest_moves_from_a_white_move(tokenizer):
    moves = generate_varied_games(1).spelled(0, tokenizer.notation)[:101]
    truncated_ids = tokenizer("[BOS] " + " ".join(moves), truncation=True, max_length=50)["input_ids"]
    suffixes = (tokenizer("[BOS] " + " ".join(moves[start:]))["input_ids"] for start in range(0, 101, 2))
    assert truncated_ids == next(ids for ids in suffixes if len(ids) < 50)  # transformers reserves one token for BOS


def test_vocabulary_sizes_match_published_models():
    assert len(Vocabulary(name="square-pair").tokens) == 73
    assert len(Vocabulary(name="uci", results=True).tokens) == 4214


def test_newline_and_space_separators_give_same_ids():
    space_tokenizer = Vocabulary(name="square-pair", separator=" ").get_tokenizer()
    newline_tokenizer = Vocabulary(name="square-pair", separator="\n").get_tokenizer()
    moves = generate_varied_games(1).spelled(0, "arena")
    assert space_tokenizer(" ".join(moves))["input_ids"] == newline_tokenizer("\n".join(moves))["input_ids"]
    assert newline_tokenizer.decode(newline_tokenizer("e2e4")["input_ids"], skip_special_tokens=True) == "e2e4\n"


def test_known_ratings_and_time_control_follow_bos():
    tokenizer = Vocabulary(name="uci", ratings=True).get_tokenizer()
    games = Games.from_uci([["e2e4"], ["d2d4"]])
    games.info[0] = (640, 1999, 180, 2, 0, 0)
    token_ids = get_move_encoder(tokenizer).encode_games(games).token_ids.tolist()
    assert token_ids == tokenizer("[BOS] <white:1000> <black:1900> <blitz> WPe2e4 [BOS] WPd2d4")["input_ids"]


def test_tagged_id_encodes_piece_and_marks():
    vocabulary = Vocabulary(name="piece-uci")
    tokenizer = vocabulary.get_tokenizer()
    untagged_id, first_tag_id, last_tag_id = tokenizer("e7d8q WPe7d8=Q BKe7d8=Q(x+*)")["input_ids"][1:]
    assert first_tag_id == untagged_id + vocabulary.size
    assert last_tag_id == untagged_id + vocabulary.size * (vocabulary.tag_count - 1)
    assert tokenizer.decode([untagged_id, first_tag_id, last_tag_id]).split() == ["e7d8q", "WPe7d8q", "BKe7d8q(x+)"]

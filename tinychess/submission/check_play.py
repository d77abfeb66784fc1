"""The checks that need the model and tokenizer loaded: the prompts that the arena sends, and how it parses answers."""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.arena.protocol import ANSWER_TOKENS, DEFAULT_CONTEXT_LENGTH, extract_move, format_prompt
from tinychess.artifacts.entries import describe_error
from tinychess.evaluation import audit
from tinychess.games.games import Games, Positions
from tinychess.games.generated import generate_games
from tinychess.inference.engine import InferenceEngine, use_arena_notation
from tinychess.inference.generation import draw_retry_samples, generate_moves
from tinychess.inference.move_decoder import has_both_squares
from tinychess.inference.plain_engine import PlainEngine
from tinychess.inference.prompts import SAMPLE_GAME
from tinychess.models.causality import FORWARD_PATH, find_leaks
from tinychess.models.registry import find_model_family
from tinychess.submission.findings import (
    SEPARATOR_FIX,
    TRUNCATION_FIX,
    Finding,
    check_parameter_count,
    make_error,
    make_warning,
)

_OFFICIAL_PLY_COUNT = 48  # before the model's 25th move
_LONG_GAME_PLY_COUNT = 300
_UNLIMITED_LENGTH = 1 << 30  # with no `max_length` at all, transformers warns about a long game


class _MisreadAnswer(NamedTuple):
    expected_move: str
    text: str
    is_unterminated: bool


def _encode_prompt(tokenizer: PreTrainedTokenizerBase, history: list[str], max_length: int | None = None) -> list[int]:
    """Encode the arena's prompt for the moves in `history`, truncated to `max_length` tokens if that is given."""
    prompt = format_prompt(tokenizer.bos_token, history)
    encoding = tokenizer(prompt, truncation=max_length is not None, max_length=max_length or _UNLIMITED_LENGTH)
    return list(encoding["input_ids"])


def _check_unknown_tokens(tokenizer: PreTrainedTokenizerBase, games: Games) -> Iterator[Finding]:
    moves = list(dict.fromkeys(move for index in range(len(games)) for move in games.spelled(index, "arena")))
    if tokenizer.unk_token_id in _encode_prompt(tokenizer, []):
        yield make_error("The tokenizer maps its own bos_token to UNK.", "Add the token to the vocabulary.")
    elif unknown_moves := [move for move in moves if tokenizer.unk_token_id in _encode_prompt(tokenizer, [move])]:
        problem = (
            f"The tokenizer maps {len(unknown_moves)} of {len(moves)} sampled moves to UNK, "
            f"such as {', '.join(unknown_moves[:3])}."
        )
        fix = "Make it read the arena's notation: =Q, (x), (+), (x+), (+*), (x+*), and castling with no mark."
        make_finding = make_error if len(unknown_moves) > 0.9 * len(moves) else make_warning
        yield make_finding(problem, fix)


def _report_misread_answers(misread_answers: list[_MisreadAnswer], position_count: int) -> Finding:
    summary = f"Even perfect answers would be misread, in {len(misread_answers)} of {position_count} positions:"
    example = misread_answers[-1]
    if not example.text:
        return make_error(f"{summary} the separator comes before a move, and the arena stops at it.", SEPARATOR_FIX)
    parsed_move = extract_move(example.text) or "no move"
    detail = f"{example.expected_move} is written {example.text[:24]!r} and read as {parsed_move}."
    if example.is_unterminated:
        return make_error(f"{summary} there is no separator, so {detail}", SEPARATOR_FIX)
    return make_error(f"{summary} {detail}", "Decode a move as from-square, to-square, then any promotion.")


def _check_perfect_answers(engine: InferenceEngine, games: Games) -> Iterator[Finding]:
    """Parse, as the arena does, the answers of a model that generates exactly the next tokens of each game."""
    tokenizer = engine.tokenizer
    move_decoder = engine.move_decoder
    misread_answers = []
    position_count = 0
    for game_index in range(2):
        history = games.spelled(game_index, "arena")[:_OFFICIAL_PLY_COUNT]
        uci_moves = games.spelled(game_index)
        game_ids = _encode_prompt(tokenizer, history)
        for ply in range(0, len(history) - 1, 2):
            prompt_ids = _encode_prompt(tokenizer, history[:ply])
            if prompt_ids[-1:] == [tokenizer.eos_token_id] and tokenizer.eos_token_id != tokenizer.bos_token_id:
                problem = "The tokenizer ends every prompt with EOS, so the model has to continue a finished game."
                yield make_error(problem, "Add no EOS in build_inputs_with_special_tokens or the post-processor.")
                return
            if tokenizer.unk_token_id in _encode_prompt(tokenizer, history[ply : ply + 1]):
                continue
            next_ids = game_ids[len(prompt_ids) :][:ANSWER_TOKENS]
            answer_ids = tuple(takewhile(lambda token_id: not move_decoder.is_stop_token(token_id, True), next_ids))
            text = move_decoder.decode_text(answer_ids)
            position_count += 1
            if extract_move(text) != uci_moves[ply]:
                misread_answers.append(_MisreadAnswer(uci_moves[ply], text, len(answer_ids) == len(next_ids)))
    if misread_answers:
        yield _report_misread_answers(misread_answers, position_count)


def _check_truncation(engine: InferenceEngine, history: list[str]) -> Iterator[Finding]:
    tokenizer = engine.tokenizer
    max_length = engine.prompt_encoder.max_length
    if not hasattr(engine.model.config, "n_ctx"):
        problem = f"config.json has no n_ctx, so the arena takes the context to be {DEFAULT_CONTEXT_LENGTH} tokens."
        yield make_warning(problem, "Set n_ctx to the longest input that the model takes.")

    def is_truncated(ply: int) -> bool:
        return _encode_prompt(tokenizer, history[:ply], max_length) != _encode_prompt(tokenizer, history[:ply])

    if not is_truncated(len(history)):
        return
    first_ply = next(filter(is_truncated, range(len(history) + 1)))
    affects_official_games = first_ply <= _OFFICIAL_PLY_COUNT
    relation = "within" if affects_official_games else "after"
    extent = f"from about ply {first_ply}, {relation} the {_OFFICIAL_PLY_COUNT} of an official game"
    context = f"A context (n_ctx) of {max_length + ANSWER_TOKENS}"
    all_ids = _encode_prompt(tokenizer, history)
    last_ids = _encode_prompt(tokenizer, history, max_length)[-8:]
    if last_ids != all_ids[-len(last_ids) :] and last_ids[-2:] != all_ids[-2:]:
        make_finding = make_error if affects_official_games else make_warning
        yield make_finding(f"{context} with truncation on the right cuts the latest moves, {extent}.", TRUNCATION_FIX)
    elif affects_official_games:
        yield make_warning(f"{context} cuts the first moves, {extent}.", "Train with a larger n_ctx.")


def _check_generation(engine: InferenceEngine, games: Games, game_index: int) -> Iterator[Finding]:
    last_ply = int(games.lengths[game_index]) - 1
    for plies, make_finding in (([0, _OFFICIAL_PLY_COUNT], make_error), ([last_ply], make_warning)):
        try:
            positions = Positions(games, np.full(len(plies), game_index), np.array(plies))
            generate_moves(engine, positions, draw_retry_samples(0, len(plies)))
        except Exception as error:  # external code can raise any exception
            problem = f"Generating a move in a game of up to {plies[-1]} plies fails: {describe_error(error)}"
            yield make_finding(problem, "Make model(input_ids=…) return .logits for any prompt of up to n_ctx tokens.")
            return
    if not all(parameter.isfinite().all() for parameter in engine.model.parameters()):
        yield make_error("Some weights are NaN or infinite.", "Package an earlier checkpoint.")


def _check_size(model: PreTrainedModel) -> Iterator[Finding]:
    yield from check_parameter_count(audit.count_parameters(model))
    if audit.has_large_buffers(model):
        element_count = audit.count_buffer_elements(model)
        problem = f"The model holds {element_count:,} values in buffers, which the cap does not count."
        yield make_warning(problem, "Make learned tables parameters, and compute fixed ones in forward.")


def _check_prompts_and_answers(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Iterator[Finding]:
    if not tokenizer.bos_token:
        yield make_error("The tokenizer has no bos_token, which begins every prompt.", "Give it one.")
        return
    engine: InferenceEngine = PlainEngine(model, tokenizer)
    if has_both_squares(tokenizer):
        engine = use_arena_notation(engine)
    if engine.notation == "san":
        problem = "The model writes SAN, which names one square, and the arena reads two."
        yield make_error(problem, "Train with a tokenizer that writes both squares, such as square-pair.")
        return
    if engine.prompt_encoder.max_length < 1:
        context_length = engine.prompt_encoder.max_length + ANSWER_TOKENS
        problem = f"A context (n_ctx) of {context_length} leaves no room: the answer takes {ANSWER_TOKENS} tokens."
        yield make_error(problem, "Train with a larger n_ctx.")
        return
    random_games = generate_games(0, 0, 8, split="validation", max_plies=_LONG_GAME_PLY_COUNT)
    games = Games.concatenate([Games.from_uci([SAMPLE_GAME.split()]), random_games])
    longest_index = int(games.lengths.argmax())
    yield from _check_unknown_tokens(tokenizer, games)
    yield from _check_perfect_answers(engine, games)
    yield from _check_truncation(engine, games.spelled(longest_index, "arena"))
    yield from _check_generation(engine, games, longest_index)


def check_loaded_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[Finding]:
    return [*_check_size(model), *_check_prompts_and_answers(model, tokenizer)]


def _check_causality(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Iterator[Finding]:
    try:
        module = model.eval()  # the module itself, which can be copied, where `model` is the worker's proxy of it
        family = find_model_family(module)
        training_paths = family.list_training_paths(module) if family else [FORWARD_PATH]
        leak = next(find_leaks(module, tokenizer, training_paths), None)
    except Exception as error:  # external code can reject batches, or token sequences that are not games
        problem = f"The causality test could not finish: {describe_error(error)}"
        yield make_warning(problem, "Make model(input_ids=…) accept a batch of any tokens of the vocabulary.")
        return
    if leak:
        # The arena sends one game at a time, so a dependency on other games does not change its answers.
        make_finding = make_error if leak.dependency == "later tokens" else make_warning
        yield make_finding(leak.description, f"{leak.fix} Then train it again.")


def check_external_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[Finding]:
    """Run `check_loaded_model`, and the causality test that the built-in models do not need."""
    return [*check_loaded_model(model, tokenizer), *_check_causality(model, tokenizer)]

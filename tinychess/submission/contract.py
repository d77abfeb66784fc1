"""The contract that training and the arena require of any tokenizer."""

from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from tinychess.arena.protocol import ANSWER_TOKENS, extract_move, format_prompt, is_move_complete
from tinychess.errors import ConfigError
from tinychess.games.games import Games
from tinychess.games.generated import generate_games
from tinychess.games.settings import STYLES
from tinychess.submission.findings import SEPARATOR_FIX, TRUNCATION_FIX, Finding, make_error
from tinychess.tokenizers.move_encoder import MoveEncoder, get_move_encoder


def _check_prompts(tokenizer: PreTrainedTokenizerBase, move_encoder: MoveEncoder, games: Games) -> Iterator[Finding]:
    """The tokenizer must encode a prompt as training does, and truncate it on the left."""
    encoded_games = move_encoder.encode_games(games)
    histories = [games.spelled(game_index, move_encoder.notation) for game_index in range(len(games))]
    prompts = [format_prompt(tokenizer.bos_token, history) for history in histories]
    prompt_ids = tokenizer(prompts, verbose=False)["input_ids"]
    if [token_id for token_ids in prompt_ids for token_id in token_ids] != encoded_games.token_ids.tolist():
        problem = "A prompt's tokens are not one BOS and then each move's own tokens."
        yield make_error(problem, "Encode each move independently, and add no other special token.")
    half_length = encoded_games.game_offsets[1] // 2
    truncated_ids = tokenizer(prompts[0], truncation=True, max_length=half_length)["input_ids"]
    if truncated_ids[-4:] != prompt_ids[0][-4:]:
        yield make_error("Truncating a long game removes its latest moves.", TRUNCATION_FIX)


def _check_answers(tokenizer: PreTrainedTokenizerBase, move_encoder: MoveEncoder, games: Games) -> Iterator[Finding]:
    """The arena must parse each move's output tokens, followed by those of the next move, as that move."""
    output_rows = move_encoder.output_table[move_encoder.get_row_indices(games.annotated_moves)]  # padded with -1
    uci_moves = [move for game_index in range(len(games)) for move in games.spelled(game_index)]
    for row, next_row, move in zip(output_rows, output_rows[1:], uci_moves, strict=False):
        token_ids = [int(token_id) for token_id in (*row, *next_row) if token_id >= 0]
        separator_indices = (
            index for index, token_id in enumerate(token_ids) if tokenizer.decode([token_id]).isspace()
        )
        separator_index = next(separator_indices, None)
        has_separator = separator_index is not None
        text = tokenizer.decode(token_ids[:separator_index], skip_special_tokens=True)
        if extract_move(text) != move or not (has_separator or is_move_complete(text)):
            problem = f"The move {move} is written {text!r}, which the arena reads as {extract_move(text)}."
            fix = "Decode a move's squares in order, then its promotion." if has_separator else SEPARATOR_FIX
            yield make_error(problem, fix)
            return
    if move_encoder.input_table.shape[1] > ANSWER_TOKENS:
        problem = f"A move can take over {ANSWER_TOKENS} tokens, where the arena stops generating."
        yield make_error(problem, "Use fewer tokens per move.")


def check_tokenizer(tokenizer: PreTrainedTokenizerBase) -> list[Finding]:
    try:
        move_encoder = get_move_encoder(tokenizer)
    except ConfigError as error:
        return [make_error(str(error), "Encode every move with tokens that are in the vocabulary.")]
    games = generate_games(0, 0, 6, split="validation", max_plies=200, style=STYLES["pawns"])
    findings = list(_check_prompts(tokenizer, move_encoder, games))
    if move_encoder.notation == "arena":
        findings += _check_answers(tokenizer, move_encoder, games)
    return findings

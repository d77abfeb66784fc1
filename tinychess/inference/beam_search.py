"""Finds a model's likeliest answers, legal or not, by a beam search over its tokens."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tinychess.arena.protocol import ANSWER_TOKENS
from tinychess.inference.move_decoder import TokenIds
from tinychess.rules.moves import MOVE_MASK, NO_MOVE, format_uci

if TYPE_CHECKING:
    from tinychess.inference.engine import DecodingState, InferenceEngine

_SPARE_BEAM_COUNT = 16  # for other spellings of the same moves
_MIN_PROBABILITY = 1e-9


class Answer(NamedTuple):
    text: str  # the move in UCI, or the generated text if it names no move
    move: int  # or NO_MOVE
    probability: float


def search_likeliest_answers(
    engine: "InferenceEngine", state: "DecodingState", row_index: int, legal_moves: list[int], count: int
) -> list[Answer]:
    """Up to `count` answers, likeliest first. A probability sums over the spellings in the beam, so it may be low."""
    decoder = engine.move_decoder
    probabilities: defaultdict[tuple[str, int], float] = defaultdict(float)
    beams: list[TokenIds] = [()]
    beam_probabilities = np.ones(1)
    row_indices = np.array([row_index])
    for step in range(ANSWER_TOKENS):
        joint = (state.logits[row_indices].cpu().double().softmax(1).numpy() * beam_probabilities[:, None]).ravel()
        candidates = np.flatnonzero(joint > _MIN_PROBABILITY)
        candidates = candidates[np.argsort(-joint[candidates], kind="stable")[: count + _SPARE_BEAM_COUNT]]
        beam_indices, token_ids = np.divmod(candidates, state.logits.shape[1])
        unfinished = []
        for index, (beam_index, token_id) in enumerate(zip(beam_indices.tolist(), token_ids.tolist(), strict=True)):
            is_stopped = decoder.is_stop_token(token_id, step > 0)
            output = beams[beam_index] if is_stopped else (*beams[beam_index], token_id)
            if is_stopped or decoder.is_move_complete(output) or step == ANSWER_TOKENS - 1:
                text = decoder.decode_text(output).strip() if output else ""
                move = decoder.parse_move(text, legal_moves)
                key = (text, NO_MOVE) if move == NO_MOVE else (format_uci(move), move & MOVE_MASK)
                probabilities[key] += float(joint[candidates[index]])
            else:
                unfinished.append(index)
        if not unfinished:
            break
        beams = [(*beams[beam_indices[index]], int(token_ids[index])) for index in unfinished]
        beam_probabilities = joint[candidates[unfinished]]
        state = engine.decode_tokens(state, row_indices[beam_indices[unfinished]], token_ids[unfinished])
        row_indices = np.arange(len(unfinished))
    answers = [Answer(text, move, probability) for (text, move), probability in probabilities.items()]
    return sorted(answers, key=lambda answer: -answer.probability)[:count]

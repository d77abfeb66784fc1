"""Inference for a transformer with `model.eviction`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tinychess.inference.engine import DecodingState
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import Prompts
from tinychess.models.transformer.engine import TransformerEngine
from tinychess.models.transformer.modeling import REGISTER_COUNT


@dataclass(frozen=True, eq=False)
class EvictionState(DecodingState):
    """Row i is prompt `prompt_indices[i]`, followed by `generated_ids[i]`."""

    attention_state: DecodingState
    prompts: Prompts
    prompt_indices: np.ndarray
    generated_ids: np.ndarray  # (row_count, generated token count)


class EvictionEngine(TransformerEngine):
    """Only a complete move evicts keys, so the tokens of an answer share the keys that are live after its prompt."""

    register_count = REGISTER_COUNT

    def encode_sequences(self, sequences: list[np.ndarray]) -> tuple[list[Tensor], np.ndarray]:
        evictor = self.model.evictor
        ids = pad_sequence(list(map(torch.from_numpy, sequences)), True, self.model.config.pad_token_id)
        tokens = evictor.annotate_tokens(ids.to(self.device))
        expiries = evictor.find_expiries(tokens, evictor.score_evictions(tokens))
        inputs = [
            row[: REGISTER_COUNT + len(sequence)] for row, sequence in zip(tokens.features, sequences, strict=True)
        ]
        return inputs, expiries.cpu().numpy()

    def prefill_prompts(
        self, prompts: Prompts, prompt_indices: np.ndarray, cache: PrefixCache | None = None
    ) -> EvictionState:
        state = super().prefill_prompts(prompts, prompt_indices, cache)
        generated_ids = np.empty((len(prompt_indices), 0), np.int64)
        return EvictionState(state.logits, state.logit_scale, state, prompts, prompt_indices, generated_ids)

    def _is_move_end(self, token_ids: np.ndarray) -> np.ndarray:
        return self.model.evictor.classify_tokens(token_ids % self.model.config.vocab_size)[0]

    def _abbreviate_prompts(self, prompts: Prompts, prompt_indices: np.ndarray) -> np.ndarray:
        """Return one token for each prompt that has the same effect on later features: a move's end, or padding."""
        config = self.model.config
        unique_indices, inverse = np.unique(prompt_indices, return_inverse=True)
        move_counts = np.array([np.count_nonzero(self._is_move_end(prompts[index])) for index in unique_indices])
        return np.where(move_counts[inverse] % 2, config.separator_id or config.pair_start, config.pad_token_id)

    def decode_tokens(self, state: DecodingState, row_indices: np.ndarray, token_ids: np.ndarray) -> EvictionState:
        assert isinstance(state, EvictionState)
        prompt_indices = state.prompt_indices[row_indices]
        generated_ids = np.column_stack([state.generated_ids[row_indices], token_ids])
        if self._is_move_end(generated_ids[:, :-1]).any():  # generation that runs on into a second move is rare
            rows = zip(prompt_indices, generated_ids, strict=True)
            sequences = [np.append(state.prompts[prompt_index], row_ids) for prompt_index, row_ids in rows]
            indices = np.arange(len(sequences))
            next_state = super().prefill_prompts(
                Prompts(sequences, indices, np.array(list(map(len, sequences)))), indices
            )
        else:
            ids = np.column_stack([self._abbreviate_prompts(state.prompts, prompt_indices), generated_ids])
            features = self.model.evictor.annotate_tokens(self._to_tensor(ids)).features[:, -1]
            next_state = self.decode_inputs(state.attention_state, row_indices, features)
        logits, logit_scale = next_state.logits, next_state.logit_scale
        return EvictionState(logits, logit_scale, next_state, state.prompts, prompt_indices, generated_ids)

"""The engine for any causal language model. It calls `model(input_ids=...)` on whole rows, as the arena does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.inference.engine import DecodingState, InferenceEngine
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import Prompts

MAX_FORWARD_TOKEN_COUNT = 2048  # in one forward pass on a CPU


@dataclass(frozen=True, eq=False)
class PlainState(DecodingState):
    rows: list[np.ndarray]  # token ids


def stack_equal_length_rows(rows: list[np.ndarray], max_token_count: int) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Row indices and their stacked token ids, in batches that need no padding or attention mask."""
    lengths = np.array([len(row) for row in rows])
    order = np.argsort(lengths, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        batch_size = max(1, max_token_count // max(1, lengths[group[0]]))
        for start in range(0, len(group), batch_size):
            row_indices = group[start : start + batch_size]
            yield row_indices, torch.from_numpy(np.stack([rows[index] for index in row_indices]))


class PlainEngine(InferenceEngine):
    """Without `is_batched`, each forward pass has one row, so the logits are rounded exactly as the arena's are."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, is_batched: bool = False) -> None:
        super().__init__(model, tokenizer, is_batched=is_batched)

    def prefill_prompts(
        self, prompts: Prompts, prompt_indices: np.ndarray, cache: PrefixCache | None = None
    ) -> PlainState:
        return self._run_forward([prompts[index] for index in prompt_indices])

    def decode_tokens(self, state: DecodingState, row_indices: np.ndarray, token_ids: np.ndarray) -> PlainState:
        assert isinstance(state, PlainState)
        pairs = zip(row_indices, token_ids, strict=True)
        return self._run_forward([np.append(state.rows[row_index], token_id) for row_index, token_id in pairs])

    def _run_forward(self, rows: list[np.ndarray]) -> PlainState:
        max_token_count = MAX_FORWARD_TOKEN_COUNT * self.batch_factor if self.is_batched else 0
        batch_indices = []
        batch_logits = []
        batch_scores = []
        for row_indices, input_ids in stack_equal_length_rows(rows, max_token_count):
            batch_indices.append(row_indices)
            outputs = self.model(input_ids=input_ids.to(self.device))
            batch_logits.append(outputs.logits[:, -1].float().clone())  # the copy frees the other tokens' logits
            scores = getattr(outputs, "expected_score", None)
            if torch.is_tensor(scores) and scores.shape == outputs.logits.shape[:2]:
                batch_scores.append(scores[:, -1].float())
        order = np.argsort(np.concatenate(batch_indices))
        logits = torch.cat(batch_logits)[order]
        expected_scores = torch.cat(batch_scores)[order] if batch_scores else None
        return PlainState(logits, logits.new_ones(len(rows)), rows, expected_scores=expected_scores)

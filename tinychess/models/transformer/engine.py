"""Inference for the transformer. Each game is prefilled once, however many of its positions are prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.inference.engine import DecodingState, InferenceEngine
from tinychess.inference.prefix_cache import CachedPrefix, PrefixCache
from tinychess.inference.prompts import Prompts, find_verified_move_encoder
from tinychess.models.transformer.modeling import Attention, TransformerModel

_MASKED_BIAS = np.float32(-1e30)

# For each layer, its keys and its values: (sequence_count, head_count, token_count, head_size).
KeysAndValues = list[tuple[Tensor, Tensor]]


class PromptSpans(NamedTuple):
    """Row i's prompt is `lengths[i]` tokens of sequence `sequence_indices[i]`, from offset `starts[i]`."""

    sequence_indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def select_rows(self, row_indices: np.ndarray) -> "PromptSpans":
        return PromptSpans(self.sequence_indices[row_indices], self.starts[row_indices], self.lengths[row_indices])


@dataclass(frozen=True, eq=False)
class BatchState(DecodingState):
    """Rows that continue several prompts."""

    prompt_layers: KeysAndValues  # one sequence for each game
    spans: PromptSpans
    generated_layers: KeysAndValues  # one sequence for each row; empty before the first generated token
    is_evicted: np.ndarray | None = None  # (row_count, token_count): keys that no generated token attends to


@dataclass(frozen=True, eq=False)
class TreeState(DecodingState):
    """Rows that continue one prompt. Their tokens form a tree, stored after the prompt in a single sequence."""

    layers: KeysAndValues
    is_ancestor: np.ndarray  # (row_count, token_count): the tokens of the sequence that make up each row
    row_length: int


class _AppendingAttention(Attention):
    """Attends to earlier keys and values, if there are any, and to the new ones. `layers` collects them all."""

    def __init__(self, mask: Tensor | None, past_layers: KeysAndValues) -> None:
        super().__init__(mask)
        self._past_layers = past_layers
        self.layers: KeysAndValues = []

    def compute_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        if self._past_layers:
            past_key, past_value = self._past_layers[len(self.layers)]
            key = torch.cat([past_key, key], 2)
            value = torch.cat([past_value, value], 2)
        self.layers.append((key, value))
        return super().compute_attention(layer, query, key, value, dropout)


class _SharedPromptAttention(Attention):
    """One new token for each row. It attends to its prompt, whose keys the rows of a game share, and to its own tokens.

    So that one fused attention call serves a whole game, each row's generated tokens are merged into one extra key. An
    extra channel gives that key the log-sum-exp of their scores, and returns the attention weight that it received.
    """

    def __init__(self, state: BatchState, row_indices: np.ndarray, spans: PromptSpans) -> None:
        super().__init__()
        self._state = state
        self.generated_layers: KeysAndValues = []
        prompt_keys = state.prompt_layers[0][0]
        sequence_count, _, token_count, _ = prompt_keys.shape
        order = np.argsort(spans.sequence_indices, kind="stable")
        sorted_indices = spans.sequence_indices[order]
        query_indices = np.empty_like(order)  # each row's index among the rows of its sequence
        query_indices[order] = np.arange(len(order)) - np.searchsorted(sorted_indices, sorted_indices)
        position_ids = np.arange(token_count) - spans.starts[:, None]
        is_masked = (position_ids < 0) | (position_ids >= spans.lengths[:, None])
        if state.is_evicted is not None:
            is_masked |= state.is_evicted[row_indices]
        bias = np.zeros((sequence_count, 1, query_indices.max() + 1, token_count + 1), np.float32)
        bias[spans.sequence_indices, 0, query_indices, :-1] = _MASKED_BIAS * is_masked
        self._row_indices = torch.as_tensor(row_indices, device=prompt_keys.device)
        self._sequence_indices = torch.as_tensor(spans.sequence_indices, device=prompt_keys.device)
        self._query_indices = torch.as_tensor(query_indices, device=prompt_keys.device)
        self._bias = torch.as_tensor(bias, device=prompt_keys.device)

    def compute_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        call_index = len(self.generated_layers)
        if self._state.generated_layers:
            past_key, past_value = self._state.generated_layers[call_index]
            key = torch.cat([past_key[self._row_indices], key], 2)
            value = torch.cat([past_value[self._row_indices], value], 2)
        self.generated_layers.append((key, value))
        query = query * query.shape[-1] ** -0.5
        scores = (query * key).sum(-1, keepdim=True)  # (row_count, head_count, generated token count, 1)
        merged_score = scores.logsumexp(2, keepdim=True)
        merged_value = ((scores - merged_score).exp() * value).sum(2)

        keys, values = (functional.pad(part, (0, 1, 0, 1)) for part in self._state.prompt_layers[call_index])
        keys[:, :, -1, -1] = 1
        values[:, :, -1, -1] = 1
        queries = keys.new_zeros(*keys.shape[:2], self._bias.shape[2], keys.shape[3])
        queries[self._sequence_indices, :, self._query_indices] = torch.cat([query, merged_score], -1)[:, :, 0]
        outputs = functional.scaled_dot_product_attention(queries, keys, values, self._bias, scale=1.0)
        outputs = outputs[self._sequence_indices, :, self._query_indices]  # (row_count, head_count, head_size + 1)
        return (outputs[..., :-1] + outputs[..., -1:] * merged_value)[:, :, None]


def _pad_prefixes(prefixes: list[CachedPrefix | None], padded_length: int) -> KeysAndValues:
    """Batch cached keys and values. They are padded on the left, so that each game's tokens are contiguous."""
    states = {index: prefix.state for index, prefix in enumerate(prefixes) if prefix}
    if not states:
        return []
    first_state = next(iter(states.values()))
    if len(prefixes) == 1:
        batch = first_state[:, :, None]
    else:
        layer_count, _, head_count, _, head_size = first_state.shape
        batch = first_state.new_zeros(layer_count, 2, len(prefixes), head_count, padded_length, head_size)
        for index, state in states.items():
            batch[:, :, index, :, padded_length - state.shape[3] :] = state
    return [(keys, values) for keys, values in batch]


def _store_sequences(
    cache: PrefixCache, sequences: list[np.ndarray], starts: np.ndarray, layers: KeysAndValues, register_count: int
) -> None:
    """A cached state is (layer_count, keys and values, head_count, token_count, head_size)."""
    batch = torch.stack([part for layer in layers for part in layer]).unflatten(0, (-1, 2))
    for index, (sequence, start) in enumerate(zip(sequences, starts.tolist(), strict=True)):
        state = batch[:, :, index, :, start : start + register_count + len(sequence)]
        # A view would keep the other sequences in memory.
        cache.store_state(sequence, state.clone() if len(sequences) > 1 else state)


def _extract_prompt(state: BatchState, row_index: int) -> tuple[KeysAndValues, np.ndarray]:
    """The keys and values of one row's prompt, and a mask of those that a generated token attends to."""
    sequence_index, start, length = (int(values[row_index]) for values in state.spans)
    span = np.s_[sequence_index : sequence_index + 1, :, start : start + length]
    is_visible = np.ones(length, bool)
    if state.is_evicted is not None:
        is_visible = ~state.is_evicted[row_index, start : start + length]
    return [(keys[span], values[span]) for keys, values in state.prompt_layers], is_visible


class TransformerEngine(InferenceEngine):
    """Runs the model's `hidden` with an attention object that reuses keys and values."""

    supports_cache = True
    register_count = 0  # the tokens that the model puts before each sequence

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer, move_encoder=find_verified_move_encoder(tokenizer))
        self._transformer = cast(TransformerModel, model)
        self._cached_output_weights: tuple[PrefixCache, Tensor] | None = None

    def split_batches(self, prompts: Prompts, *, is_cached: bool = False) -> Iterator[np.ndarray]:
        max_token_count = 8192 if is_cached else 3072
        return prompts.split_batches(self._limit_batch_size(256), max_token_count * self.batch_factor)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _get_output_weights(self, cache: PrefixCache | None) -> Tensor:
        """The weights do not change while a cache is in use, so a factored output layer is expanded once for each."""
        if cache is None:
            return self._transformer.output_weights()
        if self._cached_output_weights is None or self._cached_output_weights[0] is not cache:
            self._cached_output_weights = cache, self._transformer.output_weights()
        return self._cached_output_weights[1]

    def _compute_logits(self, hidden: Tensor, cache: PrefixCache | None = None) -> tuple[Tensor, Tensor]:
        """The `logits` and the `logit_scale` of a state."""
        return functional.linear(hidden, self._get_output_weights(cache)), hidden.new_ones(len(hidden))

    def encode_sequences(self, sequences: list[np.ndarray]) -> tuple[list[Tensor], np.ndarray | None]:
        """Return each sequence's input to `hidden`, and `Evictor.find_expiries` if the model has an evictor."""
        return [torch.from_numpy(sequence) for sequence in sequences], None

    def prefill_prompts(
        self, prompts: Prompts, prompt_indices: np.ndarray, cache: PrefixCache | None = None
    ) -> DecodingState:
        sequences, sequence_indices = prompts.select_sequences(prompt_indices)
        lengths = prompts.lengths[prompt_indices]
        prefixes: list[CachedPrefix | None] = [None] * len(sequences)
        if cache is not None:
            # The last token of every prompt is recomputed, because the cache holds no logits.
            prefixes = [
                cache.pop_longest_prefix(sequence[: lengths[sequence_indices == index].min() - 1])
                for index, sequence in enumerate(sequences)
            ]
        lengths = self.register_count + lengths
        cached_lengths = np.array([self.register_count + prefix.token_count if prefix else 0 for prefix in prefixes])
        padded_length = int(cached_lengths.max())
        starts = padded_length - cached_lengths
        inputs, expiries = self.encode_sequences(sequences)
        new_ids = [sequence[length:] for sequence, length in zip(inputs, cached_lengths, strict=True)]
        token_ids = pad_sequence(new_ids, batch_first=True).to(self.device)
        new_token_count = token_ids.shape[1]
        max_position = self.register_count + self.prompt_encoder.max_length
        position_ids = np.minimum(cached_lengths[:, None] + np.arange(new_token_count), max_position)

        mask = is_evicted = None
        if padded_length or expiries is not None:
            key_offsets = np.arange(padded_length + new_token_count)
            query_offsets = key_offsets[padded_length:, None]
            is_visible = (key_offsets >= starts[:, None, None, None]) & (key_offsets <= query_offsets)
            if expiries is not None:
                key_indices = (key_offsets - starts[:, None]).clip(0, expiries.shape[1] - 1)
                expiries = np.take_along_axis(expiries, key_indices, 1)
                is_visible &= (position_ids[:, None, :, None] <= expiries[:, None, None]) | (
                    key_offsets == query_offsets
                )
                is_evicted = expiries[sequence_indices] < lengths[:, None]
            mask = self._to_tensor(is_visible)
        attention = _AppendingAttention(mask, _pad_prefixes(prefixes, padded_length))
        hidden = self._transformer.hidden(token_ids, self._to_tensor(position_ids), attention)
        if cache is not None:
            _store_sequences(cache, sequences, starts, attention.layers, self.register_count)
        hidden = hidden[sequence_indices, lengths - 1 - cached_lengths[sequence_indices]]
        spans = PromptSpans(sequence_indices, starts[sequence_indices], lengths)
        return BatchState(*self._compute_logits(hidden, cache), attention.layers, spans, [], is_evicted)

    def decode_tokens(self, state: DecodingState, row_indices: np.ndarray, token_ids: np.ndarray) -> DecodingState:
        return self.decode_inputs(state, row_indices, self._to_tensor(token_ids))

    def decode_inputs(self, state: DecodingState, row_indices: np.ndarray, inputs: Tensor) -> DecodingState:
        """As `decode_tokens`, with each row's next input to `hidden`."""
        if isinstance(state, TreeState):
            return self._extend_tree(state.layers, state.is_ancestor[row_indices], state.row_length, inputs)
        assert isinstance(state, BatchState)
        # For a single prompt, a tree takes far fewer torch calls.
        if not state.generated_layers and (row_indices == row_indices[0]).all():
            layers, is_visible = _extract_prompt(state, row_indices[0])
            return self._extend_tree(layers, np.tile(is_visible, (len(row_indices), 1)), len(is_visible), inputs)
        return self._extend_batch(state, row_indices, inputs)

    def _extend_tree(
        self, layers: KeysAndValues, is_ancestor: np.ndarray, row_length: int, inputs: Tensor
    ) -> TreeState:
        is_ancestor = np.concatenate([is_ancestor, np.eye(len(inputs), dtype=bool)], 1)
        attention = _AppendingAttention(self._to_tensor(is_ancestor[None, None]), layers)
        position_ids = np.full((1, len(inputs)), row_length)
        hidden = self._transformer.hidden(inputs[None], self._to_tensor(position_ids), attention)
        return TreeState(*self._compute_logits(hidden[0]), attention.layers, is_ancestor, row_length + 1)

    def _extend_batch(self, state: BatchState, row_indices: np.ndarray, inputs: Tensor) -> BatchState:
        spans = state.spans.select_rows(row_indices)
        generated_count = state.generated_layers[0][0].shape[2] if state.generated_layers else 0
        position_ids = self._to_tensor(spans.lengths[:, None] + generated_count)
        attention = _SharedPromptAttention(state, row_indices, spans)
        hidden = self._transformer.hidden(inputs[:, None], position_ids, attention)
        is_evicted = None if state.is_evicted is None else state.is_evicted[row_indices]
        logits, logit_scale = self._compute_logits(hidden[:, 0])
        return BatchState(logits, logit_scale, state.prompt_layers, spans, attention.generated_layers, is_evicted)

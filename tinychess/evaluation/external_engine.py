"""The engine for a model with unknown code. It calls only `model(input_ids=...)`, as the arena does."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.inference.plain_engine import MAX_FORWARD_TOKEN_COUNT, PlainEngine, PlainState
from tinychess.inference.prompts import Prompts

# Each mode assumes more of the model than the next one, and `audit.create_verified_engine` tests that.
# - causal: a token's logits do not depend on later tokens. One pass serves every prefix of a row, and rows are padded.
# - batched: the rows of a pass do not affect each other.
# - single: the logits depend only on the row. They are cached, and copies of the model run in threads.
# - sequential: nothing. The model receives the arena's calls.
ForwardMode = Literal["causal", "batched", "single", "sequential"]

MAX_THREAD_COUNT = 32
_MAX_CACHE_BYTES = 128 << 20
_MAX_PADDING_FRACTION = 0.125
_MIN_BATCH_PROMPT_COUNT = 256
_BATCH_PROMPTS_PER_THREAD = 64
_TOKEN_DTYPE = np.dtype(np.int32)

RowKey = bytes  # a row's token ids


class _PassRow(NamedTuple):
    key: RowKey
    served_keys: list[RowKey]  # `key`, and those of its prefixes whose logits are needed


def _count_tokens(key: RowKey) -> int:
    return len(key) // _TOKEN_DTYPE.itemsize


def _merge_prefixes(keys: list[RowKey]) -> list[_PassRow]:
    rows: list[_PassRow] = []
    for key in sorted(keys, reverse=True):  # a prefix follows the rows that start with it
        if not rows or not rows[-1].key.startswith(key):
            rows.append(_PassRow(key, []))
        rows[-1].served_keys.append(key)
    return rows


def _group_rows(rows: list[_PassRow], max_token_count: int, max_padding_fraction: float) -> list[list[_PassRow]]:
    """Return the rows of each forward pass. The first row of a pass is its longest."""
    passes: list[list[_PassRow]] = []
    length = 0
    for row in sorted(rows, key=lambda row: -len(row.key)):
        row_length = _count_tokens(row.key)
        is_full = not passes or (len(passes[-1]) + 1) * length > max_token_count
        if is_full or row_length < (1 - max_padding_fraction) * length:
            passes.append([])
            length = row_length
        passes[-1].append(row)
    return passes


class _ModelPool:
    """Runs a function in threads, on one copy of a model for each. An entry's `forward` may write to its module."""

    def __init__(self, model: PreTrainedModel, thread_count: int) -> None:
        self._models: SimpleQueue[PreTrainedModel] = SimpleQueue()
        for _ in range(thread_count):
            self._models.put(copy.deepcopy(model))
        # A small model's operations are too short to divide among cores.
        self._executor = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))

    def map_passes(
        self, run_pass: Callable[[PreTrainedModel, list[_PassRow]], dict[RowKey, Tensor]], passes: list[list[_PassRow]]
    ) -> Iterator[dict[RowKey, Tensor]]:
        def run_on_free_model(rows: list[_PassRow]) -> dict[RowKey, Tensor]:
            model = self._models.get()
            try:
                with torch.no_grad():
                    return run_pass(model, rows)
            finally:
                self._models.put(model)

        return self._executor.map(run_on_free_model, passes)


class ExternalEngine(PlainEngine):
    """It does not follow a change of the model's weights. `on_batch` receives the number of prompts of each batch."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, mode: ForwardMode, thread_count: int = 1
    ) -> None:
        super().__init__(model, tokenizer, is_batched=mode != "sequential")
        self.mode = mode
        self.thread_count = thread_count
        self.on_batch: Callable[[int], None] = lambda prompt_count: None
        self._pool = _ModelPool(model, thread_count) if thread_count > 1 else None
        self._cached_logits: dict[RowKey, Tensor] = {}
        self._cached_byte_count = 0

    def clear_cache(self) -> None:
        self._cached_logits.clear()
        self._cached_byte_count = 0

    def split_batches(self, prompts: Prompts, *, is_cached: bool = False) -> Iterator[np.ndarray]:
        batches = super().split_batches(prompts)
        if self.mode == "causal":  # the prompts of one game then share a batch
            batch_size = max(_MIN_BATCH_PROMPT_COUNT, _BATCH_PROMPTS_PER_THREAD * self.thread_count)
            batches = prompts.split_batches(self._limit_batch_size(batch_size), np.iinfo(np.int64).max)
        for prompt_indices in batches:
            yield prompt_indices
            self.on_batch(len(prompt_indices))

    def _run_pass(self, model: PreTrainedModel, rows: list[_PassRow]) -> dict[RowKey, Tensor]:
        length = _count_tokens(rows[0].key)
        token_rows = [np.frombuffer(row.key, _TOKEN_DTYPE) for row in rows]
        input_ids = np.stack([np.pad(ids, (0, length - len(ids)), "edge") for ids in token_rows]).astype(np.int64)
        logits = model(input_ids=torch.from_numpy(input_ids).to(self.device)).logits
        keys = [key for row in rows for key in row.served_keys]
        columns = [_count_tokens(key) - length - 1 for key in keys]
        if (
            logits.shape[1] != length and min(columns) < -1
        ):  # the model crops long rows, or returns only its last logits
            return {key: self._run_pass(model, [_PassRow(key, [key])])[key] for key in keys}
        row_indices = [index for index, row in enumerate(rows) for _ in row.served_keys]
        return dict(zip(keys, logits[row_indices, columns].float(), strict=True))

    def _plan_passes(self, keys: list[RowKey]) -> list[list[_PassRow]]:
        is_causal = self.mode == "causal"
        rows = _merge_prefixes(keys) if is_causal else [_PassRow(key, [key]) for key in keys]
        max_token_count = 0 if self.mode == "single" else MAX_FORWARD_TOKEN_COUNT * self.batch_factor
        return _group_rows(rows, max_token_count, _MAX_PADDING_FRACTION if is_causal else 0)

    def _run_forward(self, rows: list[np.ndarray]) -> PlainState:
        if self.mode == "sequential":
            return super()._run_forward(rows)
        if self._cached_byte_count > _MAX_CACHE_BYTES:
            self.clear_cache()
        keys = [row.astype(_TOKEN_DTYPE).tobytes() for row in rows]
        passes = self._plan_passes([key for key in dict.fromkeys(keys) if key not in self._cached_logits])
        if self._pool and len(passes) > 1:
            results = self._pool.map_passes(self._run_pass, passes)
        else:
            results = (self._run_pass(self.model, pass_rows) for pass_rows in passes)
        for logits_by_key in results:
            self._cached_logits.update(logits_by_key)
            self._cached_byte_count += sum(len(key) + logits.nbytes for key, logits in logits_by_key.items())
        logits = torch.stack([self._cached_logits[key] for key in keys])
        return PlainState(logits, logits.new_ones(len(rows)), rows)

"""Runs independent batches of one engine on several cores."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from tinychess.inference.engine import InferenceEngine, inference_context
from tinychess.kernels.parallel import run_parallel

Batch = TypeVar("Batch")


def get_worker_count(engine: InferenceEngine) -> int:
    """1 unless the engine's kernels use one core each. Other engines already use torch's threads within a batch."""
    return torch.get_num_threads() if engine.has_serial_kernels else 1


def run_batches(engine: InferenceEngine, process_batch: Callable[[Batch], None], batches: Sequence[Batch]) -> None:
    """Call `process_batch` on each batch, inside `inference_context`, in any order and from any thread.

    Tracing is not thread-safe, so the engine must already have run each method that `process_batch` calls.
    """

    def run_worker(thread_index: int, thread_count: int) -> None:
        torch.set_num_threads(1)
        with inference_context(engine.model):  # torch's modes are thread-local
            for batch in batches[thread_index::thread_count]:
                process_batch(batch)

    worker_count = get_worker_count(engine)
    with inference_context(engine.model):
        if min(worker_count, len(batches)) < 2:
            for batch in batches:
                process_batch(batch)
            return
        try:
            run_parallel(run_worker)
        finally:
            torch.set_num_threads(worker_count)

"""Fitting a step into the device's memory. Each micro-batch is split into parts, whose gradients sum to its own."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from tinychess.errors import ConfigError
from tinychess.models.batch_layout import BatchLayout
from tinychess.models.objective import Batch
from tinychess.training.cuda_runtime import CudaRuntime

# The graphs keep one part's activations allocated, and the capture of an overflow shape needs more than that again.
_ACTIVATION_SHARE = 1 / 3
_PARAMETER_COPY_COUNT = 4  # two of the gradients, and two of the optimizer's state
_MAX_PLANNED_PART_COUNT = 256
_MIN_PLANNED_GAME_COUNT = 2  # in a part
# Only torch's CUDA allocator raises `OutOfMemoryError`. These are from the driver, MPS, cuBLAS, cuDNN and the CPU.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "_ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")

Result = TypeVar("Result")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def _build_memory_error(operation: str) -> ConfigError:
    return ConfigError(
        f"The device ran out of memory in {operation}. Close other programs that use it, or repeat the command with "
        "another --device. A new run needs less with a smaller model, more batch.micro_batches or "
        "batch.checkpoint_activations=true."
    )


@contextmanager
def translate_memory_errors(operation: str) -> Iterator[None]:
    """For an operation that no smaller batch can help."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise _build_memory_error(operation) from error
        raise


def run_on_cpu_if_out_of_memory(
    function: Callable[[], Result], model: nn.Module, release_memory: Callable[[], None]
) -> Result:
    """Call `function`, which uses `model`. If it runs out of memory, release some; if it does again, use the CPU."""
    for _ in range(2):
        try:
            return function()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        release_memory()
    device = next(model.parameters()).device
    try:
        model.cpu()
        with translate_memory_errors("scoring the model"):
            return function()
    finally:
        model.to(device)


def _measure_peak_memory(runtime: CudaRuntime, function: Callable[[], object]) -> float:
    try:
        return runtime.measure_peak_memory(function)
    except RuntimeError as error:
        if is_out_of_memory(error):
            return math.inf
        raise


class BatchSplitter:
    """Without a `layout`, it cannot split."""

    def __init__(self, layout: BatchLayout[Batch] | None) -> None:
        self._layout = layout
        self.part_count = 1

    def _split_batch(self, batch: Batch, part_count: int) -> list[Batch]:
        return [batch] if self._layout is None or part_count == 1 else self._layout.split_batch(batch, part_count)

    def split_batches(self, batches: Sequence[Batch]) -> list[Batch]:
        return [part for batch in batches for part in self._split_batch(batch, self.part_count)]

    def plan_part_count(
        self, runtime: CudaRuntime, module: nn.Module, batch: Batch, game_count: int, run_pass: Callable[[Batch], None]
    ) -> None:
        """Choose the fewest parts that fit. It measures parts of doubling size, so it allocates at most the budget."""
        parameter_bytes = sum(parameter.nbytes for parameter in module.parameters())
        budget = _ACTIVATION_SHARE * (runtime.get_available_memory() - _PARAMETER_COPY_COUNT * parameter_bytes)
        max_count = min(_MAX_PLANNED_PART_COUNT, max(1, game_count // _MIN_PLANNED_GAME_COUNT))
        self.part_count = 2 ** int(math.log2(max_count)) if self._layout else 1
        while self.part_count > 1:
            part = self._split_batch(batch, self.part_count)[-1]  # it has the longest games
            # The gradients have the same size for any part, and the budget excludes them.
            if 2 * (_measure_peak_memory(runtime, partial(run_pass, part)) - parameter_bytes) > budget:
                break
            self.part_count //= 2

    def run_with_recovery(
        self, function: Callable[[list[Batch]], Result], batches: Sequence[Batch], release_memory: Callable[[], None]
    ) -> Result:
        """Call `function` on the parts of `batches`. After an out-of-memory error, repeat it with twice as many."""
        while True:
            parts = self.split_batches(batches)
            try:
                return function(parts)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()  # outside the handler, whose traceback holds the activations
            self.part_count *= 2
            if len(self.split_batches(batches)) == len(parts):
                raise _build_memory_error("a micro-batch that cannot be split further")
            logging.getLogger(__name__).warning(
                "The device ran out of memory. Training continues with each micro-batch in %d parts, which give the "
                "same gradients.",
                self.part_count,
            )

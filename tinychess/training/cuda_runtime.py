"""Every call of the trainer to `torch.cuda`. The tests replace this class with a simulation on the CPU."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

Replay = Callable[[], None]


class Event(Protocol):
    """A marker in the device's queue."""

    def query(self) -> bool:
        """Return whether the work before the marker has finished, without waiting."""

    def synchronize(self) -> None: ...


@contextmanager
def _forbid_host_waits() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class CudaRuntime:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []

    # Memory

    def get_available_memory(self) -> int:
        """Return the number of bytes that this process can still allocate."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        process_limit = int(torch.cuda.get_per_process_memory_fraction(self.device) * total_bytes)
        limit = min(process_limit, free_bytes + torch.cuda.memory_reserved(self.device))
        return limit - torch.cuda.memory_allocated(self.device)

    def measure_peak_memory(self, function: Callable[[], object]) -> int:
        """Call `function`, and return the peak number of bytes that it allocates."""
        initial_bytes = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        function()
        return torch.cuda.max_memory_allocated(self.device) - initial_bytes

    def allocate_host_buffer(self, byte_count: int) -> Tensor:
        """torch reuses pinned memory only after the asynchronous copies from it have finished."""
        return torch.empty(byte_count, dtype=torch.uint8, pin_memory=True)

    def release_memory(self) -> None:
        """Free the graphs, whose replay functions the caller must have dropped, and the allocator's cache."""
        torch.cuda.synchronize(self.device)
        self._graphs.clear()
        gc.collect()
        torch.cuda.empty_cache()

    # The queue

    def start_copy_to_host(self, tensor: Tensor) -> Tensor:
        """Return a pinned tensor, which is valid once a later event has occurred."""
        return tensor.to("cpu", non_blocking=True)

    def record_event(self) -> Event:
        event = torch.cuda.Event(blocking=True)  # otherwise a wait spins on a core that could build batches
        event.record()
        return event

    # Graphs

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def warm_up_function(self, function: Callable[[], object]) -> None:
        """Run `function` before its capture. Raise if it waits for the device, which would invalidate the capture."""
        torch.cuda.empty_cache()  # another stream cannot use the blocks that are cached for the current one
        with self._use_capture_stream():
            function()  # compiles, tunes kernels and allocates the libraries' workspaces
            with _forbid_host_waits():
                function()

    def capture_graph(self, function: Callable[[], None]) -> Replay:
        """Record `function` without running it.

        All graphs share one memory pool, so `function` must write its results to tensors that exist already.
        """
        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else None
        # In the default mode, a call from another thread, such as NCCL's watchdog, would invalidate the capture.
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with self._use_capture_stream(), capture:
            function()
        self._graphs.append(graph)
        return graph.replay

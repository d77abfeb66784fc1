"""Pass tensors to numba kernels, and split a kernel's work between threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor


def view_as_array(tensor: Tensor) -> np.ndarray:
    """Return the tensor's memory as an array, or a copy if it is not contiguous. numpy has no bf16: it is int16."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def require_shape(tensor: Tensor, *shape: int) -> None:
    """Kernels neither broadcast nor check bounds, so a tensor of any other shape must not reach them."""
    if tensor.shape != shape:
        raise NotImplementedError(f"The kernel needs shape {shape}, not {tuple(tensor.shape)}.")


def view_vector(vector: Tensor | None, size: int) -> np.ndarray:
    """Return a bias or a gain as `size` fp32 values. None is an empty array, which kernels read as zeros."""
    if vector is None:
        return np.empty(0, np.float32)
    require_shape(vector, size)
    return view_as_array(vector.float())


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool for each `process_id`, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), initializer=torch.set_flush_denormal, initargs=(True,))


def run_parallel(kernel: Callable[..., None], *arguments: object) -> None:
    """Call `kernel(*arguments, thread_index, thread_count)` on each of torch's threads, with tensors as arrays."""
    thread_count = torch.get_num_threads()
    arrays = [view_as_array(argument) if isinstance(argument, Tensor) else argument for argument in arguments]
    futures = [
        _get_thread_pool(os.getpid()).submit(kernel, *arrays, thread_index, thread_count)
        for thread_index in range(1, thread_count)
    ]
    kernel(*arrays, 0, thread_count)
    for future in futures:
        future.result()

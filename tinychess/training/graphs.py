"""Replaying a training step as CUDA graphs, so that the host makes a few launches in place of a thousand."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tinychess.models.objective import Batch, map_batch_tensors
from tinychess.training.cuda_runtime import CudaRuntime, Replay
from tinychess.training.fallbacks import describe_error, log_fallback
from tinychess.training.shapes import get_shape_key

_FIELD_ALIGNMENT = 16  # in bytes

GradientFunction = Callable[[Batch], tuple[Sequence[Tensor], Tensor]]  # returns the gradients and the loss sums
UpdateFunction = Callable[[Tensor, Tensor], None]  # takes the loss sums and the learning-rate factor


def _count_aligned_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _FIELD_ALIGNMENT


def _view_as_batch(buffer: Tensor, template: Batch) -> Batch:
    """Return a batch with the shapes of `template`, whose tensors are consecutive views of the bytes of `buffer`."""
    offset = 0

    def view_next_field(field: Tensor) -> Tensor:
        nonlocal offset
        view = buffer[offset : offset + field.nbytes].view(field.dtype).view(field.shape)
        offset += _count_aligned_bytes(field)
        return view

    return map_batch_tensors(template, view_next_field)


class _GradientGraph(NamedTuple):
    input_buffer: Tensor
    replay: Replay


class StepGraphs:
    """One graph for each batch shape adds to `gradients` and `sums`. One more applies them, and clears them."""

    def __init__(
        self, runtime: CudaRuntime, parameters: Sequence[Tensor], sum_count: int, update: UpdateFunction
    ) -> None:
        self._runtime = runtime
        self._parameters = parameters
        self._update = update
        self._device = parameters[0].device
        self.gradients = [torch.zeros_like(parameter) for parameter in parameters]
        self.sums = torch.zeros(sum_count, device=self._device)
        self._rate_factor = torch.zeros((), device=self._device)
        self._gradient_graphs: dict[Hashable, _GradientGraph] = {}
        self._replay_update: Replay | None = None

    def _pack_batch(self, batch: Batch) -> Tensor:
        """Return all the tensors in one buffer, which reaches the device in one copy."""
        byte_count = sum(_count_aligned_bytes(field) for field in batch if isinstance(field, Tensor))
        buffer = self._runtime.allocate_host_buffer(byte_count)
        for destination, source in zip(_view_as_batch(buffer, batch), batch, strict=True):
            if isinstance(destination, Tensor) and isinstance(source, Tensor):
                destination.copy_(source)
        return buffer

    def _capture_gradients(self, batch: Batch, compute_gradients: GradientFunction) -> _GradientGraph:
        input_buffer = self._pack_batch(batch).to(self._device, copy=True)

        def compute_buffer_gradients() -> tuple[Sequence[Tensor], Tensor]:
            # The copies give torch.compile inputs that do not alias each other.
            return compute_gradients(map_batch_tensors(_view_as_batch(input_buffer, batch), Tensor.clone))

        def accumulate_gradients() -> None:
            gradients, sums = compute_buffer_gradients()
            torch._foreach_add_([*self.gradients, self.sums], [*(each.contiguous() for each in gradients), sums])

        self._runtime.warm_up_function(compute_buffer_gradients)
        return _GradientGraph(input_buffer, self._runtime.capture_graph(accumulate_gradients))

    def add_gradients(self, batch: Batch, compute_gradients: GradientFunction) -> None:
        """`batch` is padded. `compute_gradients` is captured if the batch has a new shape, and is otherwise unused."""
        key = get_shape_key(batch)
        if key not in self._gradient_graphs:
            self._gradient_graphs[key] = self._capture_gradients(batch, compute_gradients)
        graph = self._gradient_graphs[key]
        graph.input_buffer.copy_(self._pack_batch(batch), non_blocking=True)
        graph.replay()

    def clear_gradients(self) -> None:
        torch._foreach_zero_([*self.gradients, self.sums])

    def _update_parameters(self) -> None:
        for parameter, gradient in zip(self._parameters, self.gradients, strict=True):
            parameter.grad = gradient
        self._update(self.sums, self._rate_factor)
        self.clear_gradients()

    def apply_gradients(self, rate_factor: float) -> None:
        self._rate_factor.fill_(rate_factor)
        if self._replay_update is not None:
            self._replay_update()
            return
        self._update_parameters()  # creates the optimizers' state, which a capture must not do
        try:
            self._replay_update = self._runtime.capture_graph(self._update_parameters)
        except RuntimeError as error:
            log_fallback("a CUDA graph of the optimizer", describe_error(error))
            self._replay_update = self._update_parameters

    def release_graphs(self) -> None:
        """Free their memory, and discard any accumulated gradients. Each graph is captured again when it is needed."""
        self._gradient_graphs.clear()
        self._replay_update = None
        self._runtime.release_memory()
        self.clear_gradients()

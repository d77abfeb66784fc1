"""A CUDA device simulated on the CPU, for the tests and for counts. It says nothing about speed.

A simulated graph has a real one's restrictions. It records torch's primitives and replays them without the Python code
around them, so it freezes Python numbers and the addresses of tensors. A read of a value during a capture raises.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tinychess.training import session
from tinychess.training.cuda_runtime import CudaRuntime
from tinychess.training.devices import DeviceConfig, configure_device

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALLOCATING_OPERATIONS = ("empty", "new_empty", "_unsafe_view")  # like views, they launch no kernel


def list_tensors(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _reads_values(operation: OpOverload, arguments: tuple) -> bool:
    """Whether the host would wait for the device to finish `operation`."""
    if operation is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in list_tensors(arguments[1]))
    return bool(_WAITING_TAGS & set(operation.tags))


def launches_kernel(operation: OpOverload) -> bool:
    is_allocation = operation.__name__.startswith(_ALLOCATING_OPERATIONS)
    return operation.namespace == "aten" and not operation.is_view and not is_allocation


def _list_written_tensors(operation: OpOverload, arguments: tuple, keywords: dict) -> list[Tensor]:
    schema = operation._schema.arguments
    values = dict(zip((argument.name for argument in schema), arguments, strict=False)) | keywords
    return list_tensors([values.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])


class _StorageView:
    """Stands for a tensor in a storage that the graph allocates."""

    def __init__(self, storage_index: int, tensor: Tensor) -> None:
        self._storage_index = storage_index
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def resolve_tensor(self, storages: dict[int | None, torch.UntypedStorage]) -> Tensor:
        return torch.empty(0, dtype=self._dtype).set_(storages[self._storage_index], *self._layout)


class _GraphRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.external_tensors: list[Tensor] = []
        self._calls: list[tuple[OpOverload, list, list[int | None]]] = []
        self._storage_indices = WeakIdKeyDictionary()
        self._storage_count = 0
        self._overwritten_values: list[tuple[Tensor, Tensor]] = []

    def _record_argument(self, tensor: Tensor) -> Tensor | _StorageView:
        if (index := self._storage_indices.get(tensor.untyped_storage())) is None:
            self.external_tensors.append(tensor.detach())
            return self.external_tensors[-1]
        return _StorageView(index, tensor)

    def _record_output(self, tensor: Tensor, input_storages: list[torch.UntypedStorage]) -> int | None:
        if any(tensor.untyped_storage() is storage for storage in input_storages):
            return None
        self._storage_count += 1
        self._storage_indices[tensor.untyped_storage()] = self._storage_count
        return self._storage_count

    def __torch_dispatch__(self, operation: OpOverload, types: tuple, arguments: tuple = (), keywords=None) -> object:
        keywords = keywords or {}
        if _reads_values(operation, arguments) or operation is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"operation not permitted when stream is capturing: {operation}")
        if operation.is_view or operation.namespace != "aten":
            return operation(*arguments, **keywords)
        with _disable_current_modes():
            for tensor in _list_written_tensors(operation, arguments, keywords):
                if tensor.untyped_storage() not in self._storage_indices:
                    self._overwritten_values.append((tensor.data, tensor.detach().clone()))
            recorded_inputs = tree_map_only(Tensor, self._record_argument, [arguments, keywords])
        result = operation(*arguments, **keywords)
        input_storages = [tensor.untyped_storage() for tensor in list_tensors([arguments, keywords])]
        output_indices = [self._record_output(tensor, input_storages) for tensor in list_tensors(result)]
        self._calls.append((operation, recorded_inputs, output_indices))
        return result

    def undo_writes(self) -> None:
        """A real capture runs nothing."""
        with _disable_current_modes():
            while self._overwritten_values:
                tensor, value = self._overwritten_values.pop()
                tensor.copy_(value)

    def replay_calls(self) -> None:
        storages: dict[int | None, torch.UntypedStorage] = {}
        with _disable_current_modes(), torch.no_grad():
            for operation, inputs, output_indices in self._calls:
                arguments, keywords = tree_map_only(_StorageView, lambda view: view.resolve_tensor(storages), inputs)
                outputs = list_tensors(operation(*arguments, **keywords))
                storages.update(zip(output_indices, (output.untyped_storage() for output in outputs), strict=True))


class DeviceCounter(TorchDispatchMode):
    """Counts the launches, host waits and live bytes of this thread. It raises beyond `memory_limit` bytes.

    An operation runs on the device if one of its inputs is in `device_storages`, as its outputs then are.
    """

    def __init__(self, memory_limit: float) -> None:
        super().__init__()
        self.memory_limit = memory_limit
        self.device_storages = WeakIdKeyDictionary()
        self.launch_count = 0
        self.host_wait_count = 0
        self.live_bytes = 0
        self.peak_bytes = 0
        self.pool_bytes = 0  # what the graphs keep allocated
        self._counted_storages = WeakIdKeyDictionary()

    def _free_bytes(self, byte_count: int) -> None:
        self.live_bytes -= byte_count

    def _count_allocations(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        input_ids = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in input_ids and storage not in self._counted_storages:
                self._counted_storages[storage] = True
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free_bytes, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        if self.live_bytes + self.pool_bytes > self.memory_limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. The simulated device has {self.memory_limit} bytes.")

    def __torch_dispatch__(self, operation: OpOverload, types: tuple, arguments: tuple = (), keywords=None) -> object:
        result = operation(*arguments, **(keywords or {}))
        inputs = list_tensors([arguments, keywords])
        if any(tensor.requires_grad or tensor.untyped_storage() in self.device_storages for tensor in inputs):
            outputs = list_tensors(result)
            self.device_storages.update((tensor.untyped_storage(), True) for tensor in outputs)
            self.launch_count += launches_kernel(operation)
            self.host_wait_count += _reads_values(operation, arguments)
            self._count_allocations(inputs, outputs)
        return result


class _SimulatedEvent:
    """It occurs only once a later event has been recorded, as if the device were one step behind the host."""

    def __init__(self, runtime: "SimulatedRuntime") -> None:
        self._runtime = runtime
        self._index = runtime.event_count

    def query(self) -> bool:
        return self._index < self._runtime.event_count

    def synchronize(self) -> None:
        self._runtime.counter.host_wait_count += not self.query()


class SimulatedRuntime(CudaRuntime):
    """Its memory figures and counts are valid only inside `with runtime.counter`."""

    def __init__(self, memory_limit: float = math.inf) -> None:
        super().__init__(torch.device("cuda", 0))
        self.counter = DeviceCounter(memory_limit)
        self.event_count = 0
        self.capture_count = 0

    def get_available_memory(self) -> float:
        return self.counter.memory_limit - self.counter.live_bytes

    def measure_peak_memory(self, function: Callable[[], object]) -> int:
        initial_bytes = self.counter.peak_bytes = self.counter.live_bytes
        function()
        return self.counter.peak_bytes - initial_bytes

    def allocate_host_buffer(self, byte_count: int) -> Tensor:
        return torch.empty(byte_count, dtype=torch.uint8)

    def release_memory(self) -> None:
        self.counter.pool_bytes = 0

    def start_copy_to_host(self, tensor: Tensor) -> Tensor:
        self.counter.launch_count += 1
        with _disable_current_modes():
            return tensor.clone()

    def record_event(self) -> _SimulatedEvent:
        self.event_count += 1
        return _SimulatedEvent(self)

    def warm_up_function(self, function: Callable[[], object]) -> None:
        function()

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        recorder = _GraphRecorder()
        pool_bytes = self.counter.pool_bytes
        self.counter.pool_bytes = 0  # a capture allocates from the pool
        try:
            with recorder:
                pool_bytes = max(pool_bytes, self.measure_peak_memory(function))
        finally:
            self.counter.pool_bytes = pool_bytes
            recorder.undo_writes()
        self.counter.device_storages.update((tensor.untyped_storage(), True) for tensor in recorder.external_tensors)
        self.capture_count += 1

        def replay_graph() -> None:
            self.counter.launch_count += 1
            recorder.replay_calls()

        return replay_graph


def configure_simulated_device(
    runtime: CudaRuntime, family_name: str, precision: str = "fp32", compile: bool = False
) -> DeviceConfig:
    return replace(configure_device(family_name, "cpu", precision, compile), runtime=runtime)


@contextmanager
def simulate_cuda(runtime: CudaRuntime) -> Iterator[None]:
    """Make every run of this process train on `runtime`, in fp32 unless it names a precision."""

    def configure_job_device(job: session.TrainingJob) -> DeviceConfig:
        precision = "fp32" if job.precision == "auto" else job.precision
        return configure_simulated_device(runtime, job.recipe.model.family, precision, job.compile)

    with mock.patch.object(session, "configure_job_device", configure_job_device):
        yield

"""Counting the bytes that a step's kernels read and write, without running them. Caches are not modelled."""

from collections.abc import Callable
from types import SimpleNamespace
from unittest import mock

import torch
from simulated_cuda import launches_kernel, list_tensors
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode


def _count_distinct_bytes(tensor: Tensor) -> int:
    """A broadcast tensor counts at the size of its storage."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


class TrafficCounter(TorchDispatchMode):
    """Each of torch's primitives reads all its inputs once, and writes all its outputs once."""

    def __init__(self) -> None:
        super().__init__()
        self.byte_count = 0

    def __torch_dispatch__(self, operation: OpOverload, types: tuple, arguments: tuple = (), keywords=None) -> object:
        result = operation(*arguments, **(keywords or {}))
        if launches_kernel(operation):
            # An in-place operation on a list of tensors returns nothing, but writes its first list.
            outputs = arguments[0] if result is None else result
            self.byte_count += sum(map(_count_distinct_bytes, list_tensors([arguments, keywords, outputs])))
        return result


def count_compiled_traffic(run_pass: Callable[[], object]) -> int:
    """Sum the traffic of the kernels that Inductor plans for the compiled functions that `run_pass` calls.

    Inductor fuses them by its rules for Triton, on CPU tensors. No code is generated, and the results are zeros.
    """
    byte_counts = []

    def count_kernel_bytes(graph: GraphLowering) -> SimpleNamespace:
        graph.init_wrapper_code()
        graph._update_scheduler()
        byte_counts.extend(node.get_read_write_buffers_sizes() for node in graph.scheduler.nodes)
        (outputs,) = graph.module.graph.output_node().args
        examples = [output if output is None else output.meta["val"] for output in outputs]

        def return_zeros(inputs: list[Tensor]) -> list[Tensor | None]:
            return [each if each is None else torch.zeros(each.shape, dtype=each.dtype) for each in examples]

        return SimpleNamespace(call=return_zeros)

    with (
        inductor_config.patch(cpu_backend="triton", force_disable_caches=True, compile_threads=1),
        mock.patch.object(GraphLowering, "compile_to_module", count_kernel_bytes),
    ):
        run_pass()
    return sum(byte_counts)

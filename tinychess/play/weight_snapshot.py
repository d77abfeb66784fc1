"""Detects changes to a model between two moves."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from tinychess.kernels.parallel import view_as_array

_MAX_COMPARED_COUNT = 2_000_000  # up to this parameter count, every value is compared
_SAMPLE_COUNT = 1 << 16  # of evenly spaced values, in a larger model


class WeightSnapshot:
    """Detects replaced layers and tensors, forward hooks and in-place operations.

    A write through `.data` increments no version counter, so on a CPU the values are compared too.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._registries: list[Mapping[str, object] | Mapping[int, object]] = [
            registry
            for module in model.modules()
            for registry in (module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks)
        ]
        self._members = self._list_members()  # the references keep the ids unique
        self._tensors = [value for value in model.state_dict(keep_vars=True).values() if torch.is_tensor(value)]
        self._identity = self._read_identity()
        value_count = sum(tensor.numel() for tensor in self._tensors)
        stride = 1 if value_count <= _MAX_COMPARED_COUNT else value_count // _SAMPLE_COUNT | 1
        self._views = [view_as_array(tensor).reshape(-1)[::stride] for tensor in self._tensors if tensor.is_cpu]
        self._values = [bytearray(values.tobytes()) for values in self._views]

    def _list_members(self) -> list[object]:
        return [member for registry in self._registries for member in registry.values()]

    def _read_identity(self) -> tuple[list[int], list[tuple[int, int]]]:
        versions = [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in self._tensors]
        return list(map(id, self._list_members())), versions

    def matches_model(self, model: nn.Module) -> bool:
        if model is not self._model or self._read_identity() != self._identity:
            return False
        # A bytearray compares itself to a contiguous buffer with memcmp, and makes no copy.
        return self._values == [np.ascontiguousarray(values).data for values in self._views]

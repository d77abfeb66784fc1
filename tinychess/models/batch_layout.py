"""`BatchLayout`: how a family's batch is split to fit a device's memory, and padded to a fixed shape."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torch import Tensor
from torch.nn import functional

BatchT = TypeVar("BatchT")
Sizes = tuple[int, ...]


def pad_rows(tensor: Tensor, row_count: int, value: int = 0) -> Tensor:
    """Append rows of `value` until the first dimension has `row_count` elements."""
    return functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, row_count - len(tensor)), value=value)


class BatchLayout(ABC, Generic[BatchT]):
    """Its methods take batches on the CPU, and do not change them."""

    @abstractmethod
    def split_batch(self, batch: BatchT, part_count: int) -> list[BatchT]:
        """Return at most `part_count` batches. Their losses, averaged by `loss_weight`, equal the loss of `batch`."""

    @abstractmethod
    def measure_batch(self, batch: BatchT) -> Sizes:
        """Return the sizes that vary between batches, such as the number of tokens."""

    @abstractmethod
    def pad_batch(self, batch: BatchT, sizes: Sizes) -> BatchT:
        """Return a batch with the same loss and with `sizes`, each of which is at least that of `measure_batch`.

        A CUDA graph freezes every field that is not a tensor. So such a field must depend only on `sizes`, and a
        number that varies between batches must become a tensor.
        """

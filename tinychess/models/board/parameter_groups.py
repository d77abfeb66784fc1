"""How the optimizer updates the pair tables."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from tinychess.models.board.modeling import get_offset_indices
from tinychess.models.board.settings import BoardOptimizerSettings
from tinychess.models.objective import ParameterGroup


class SharedTableStep:
    """Adds a common update to all the entries of a table whose slots have the same offset from each other.

    `step` is a parameter that only the optimizer sees. It receives the entries' summed gradient, and its update is
    added to each of them. The table remains an ordinary tensor, initialised to zero.
    """

    def __init__(self, table: Tensor, slot_count: int) -> None:
        self.table = table
        self.slot_count = slot_count
        offset_indices = get_offset_indices(slot_count, str(table.device))
        row_count = table.numel() // len(offset_indices)
        self.step = table.new_zeros(row_count, int(offset_indices.max()) + 1)
        self._offset_indices = offset_indices.expand(row_count, -1)

    def sum_gradients(self) -> None:
        assert self.table.grad is not None
        gradient = self.table.grad.view(len(self.step), -1)
        self.step.grad = torch.zeros_like(self.step).scatter_add_(1, self._offset_indices, gradient)

    def apply_update(self, decay_factor: float | Tensor) -> None:
        update = self.step.gather(1, self._offset_indices)
        self.table.mul_(decay_factor).add_(update.view_as(self.table))
        self.step.zero_()


class TableParameters:
    """The weights of a model's modules that have `is_pair_table`. A user's copy of the model has its own classes."""

    def __init__(self, model: nn.Module, settings: BoardOptimizerSettings, excluded_ids: Collection[int]) -> None:
        self._settings = settings
        self._slot_counts: dict[Tensor, int] = {
            module.get_parameter("weight"): getattr(module, "slot_count", 2)
            for module in model.modules()
            if getattr(module, "is_pair_table", False) and id(module.weight) not in excluded_ids
        }
        self.weights = list(self._slot_counts)
        self._full_tables = [table for table in self.weights if table.ndim == 3]
        shared_tables = self._full_tables if settings.shared_lr else []
        self.shared_steps = [SharedTableStep(table, self._slot_counts[table]) for table in shared_tables]

    def build_groups(self) -> list[ParameterGroup]:
        """Full tables, then the shared steps of pairs and of triples, then relative tables of pairs and of triples."""
        settings = self._settings
        shared_rates = {2: settings.shared_lr, 3: settings.context_lr}
        groups = [ParameterGroup(parameters=self._full_tables, learning_rate=settings.table_lr)]
        for slot_count, rate in shared_rates.items():
            steps = [shared.step for shared in self.shared_steps if shared.slot_count == slot_count]
            groups.append(ParameterGroup(parameters=steps, learning_rate=rate))
        for slot_count, rate in shared_rates.items():
            tables = [table for table, count in self._slot_counts.items() if table.ndim == 2 and count == slot_count]
            groups.append(ParameterGroup(parameters=tables, learning_rate=rate, weight_decay=settings.table_decay))
        return groups

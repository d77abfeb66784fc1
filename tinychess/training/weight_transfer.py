"""`--partial-init`: copying the weights that fit from a model with other tokens, heads or depth.

New parts start with almost no effect, so a model that only gained parts starts with its parent's outputs.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# Not 0: a new head's table starts at 0 too, and then neither factor would receive a gradient.
_NEW_WEIGHT_SCALE = 1e-3
_RESIDUAL_OUTPUT_NAMES = ("out", "down")  # the layers through which a block adds to its input
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True, kw_only=True)
class TokenLayout:
    tokens: list[str]  # in order of id
    output_count: int  # the input-only tokens follow these
    first_header_row: int  # the row of the first input-only token in the input embedding

    @classmethod
    def from_model(cls, model: PreTrainedModel, tokens: list[str], output_count: int) -> "TokenLayout":
        first_header_row = getattr(model.config, "first_header_id", output_count)
        return cls(tokens=tokens, output_count=output_count, first_header_row=first_header_row)

    @property
    def has_row_for_each_token(self) -> bool:
        """False if the model translates a move's tokens into rows of its own."""
        return self.first_header_row == self.output_count

    def list_input_row_keys(self, row_count: int, by_token: bool) -> list[Hashable]:
        """Return a key for each row of the input embedding. Rows with equal keys have the same meaning."""
        keys: list[Hashable] = list(self.tokens[: self.output_count])
        if not by_token:
            special_count = next(index for index, token in enumerate(self.tokens) if token[0] not in "[<")
            keys[special_count:] = [("move", index) for index in range(self.first_header_row - special_count)]
        keys += self.tokens[self.output_count :]
        return [*keys, *range(row_count - len(keys))][:row_count]


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    weights: Mapping[str, Tensor]
    layout: TokenLayout
    model: PreTrainedModel | None  # with `weights` loaded; None if tinychess did not train them


@dataclass
class TransferReport:
    """Each list holds names of tokens or of weights."""

    copied_count: int = 0  # of the model's parameters
    total_count: int = 0
    new_tokens: list[str] = field(default_factory=list)
    dropped_tokens: list[str] = field(default_factory=list)
    new_weights: list[str] = field(default_factory=list)
    dropped_weights: list[str] = field(default_factory=list)
    resized_weights: list[str] = field(default_factory=list)
    converted_weights: list[str] = field(default_factory=list)

    def format_lines(self) -> list[str]:
        names_by_heading = {
            "Tokens left out": self.dropped_tokens,
            "Weights left out": self.dropped_weights,
            "New tokens": self.new_tokens,
            "New weights": self.new_weights,
            "Resized, keeping the part that fits": self.resized_weights,
            "Converted between full and relative tables": self.converted_weights,
        }
        lines = [f"{heading}: {_format_names(names)}." for heading, names in names_by_heading.items() if names]
        return lines or ["Nothing was left out."]


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _list_missing_modules(weights: Mapping[str, Tensor], other_weights: Mapping[str, Tensor]) -> list[str]:
    """Return the names of `weights` that `other_weights` lacks, each shortened to its outermost missing module."""

    def list_prefixes(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[: index + 1]) for index in range(len(parts))]

    other_prefixes = {prefix for name in other_weights for prefix in list_prefixes(name)}
    missing_prefixes = (
        next(prefix for prefix in list_prefixes(name) if prefix not in other_prefixes)
        for name in weights
        if name not in other_weights
    )
    return list(dict.fromkeys(missing_prefixes))


def _copy_overlap(target: Tensor, source: Tensor) -> int:
    """Copy the leading part that both tensors have, and return its number of elements."""
    overlap = tuple(slice(min(sizes)) for sizes in zip(target.shape, source.shape, strict=True))
    target[overlap] = source[overlap]
    return target[overlap].numel()


def _copy_rows(target: Tensor, source: Tensor, target_keys: list[Hashable], source_keys: list[Hashable]) -> int:
    source_rows = {key: row for row, key in enumerate(source_keys)}
    target_rows = [row for row, key in enumerate(target_keys) if key in source_rows]
    rows = target[target_rows]
    copied_count = _copy_overlap(rows, source[[source_rows[target_keys[row]] for row in target_rows]])
    target[target_rows] = rows
    return copied_count


def _convert_table(table: nn.Module, full_table: Tensor) -> Tensor:
    """Return the `weight` that brings `table()` nearest to `full_table`: the mean of the entries that share a value."""
    current_table = table().detach().clone()
    _copy_overlap(current_table, full_table)
    with torch.enable_grad():
        weight = table.get_parameter("weight")
        (sums,) = torch.autograd.grad(table(), weight, current_table)
        (counts,) = torch.autograd.grad(table(), weight, torch.ones_like(current_table))
    return sums / counts


class _WeightTransfer:
    def __init__(self, model: PreTrainedModel, layout: TokenLayout, source: WeightSource) -> None:
        self._model = model
        self._layout = layout
        self._source = source
        embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
        has_getter = type(model).get_input_embeddings is not PreTrainedModel.get_input_embeddings
        self._input_embedding = model.get_input_embeddings() if has_getter else next(embeddings, None)
        self.report = TransferReport()

    def _list_row_keys(
        self, module: nn.Module, target_count: int, source_count: int
    ) -> tuple[list[Hashable], list[Hashable]] | None:
        """Return the keys of the rows of a weight and of its source, or None if they do not stand for tokens."""
        target = self._layout
        source = self._source.layout
        if module is self._input_embedding:
            by_token = target.has_row_for_each_token and source.has_row_for_each_token
            return target.list_input_row_keys(target_count, by_token), source.list_input_row_keys(
                source_count, by_token
            )
        if (target_count, source_count) == (target.output_count, source.output_count):
            return list(target.tokens[:target_count]), list(source.tokens[:source_count])
        # An embedding may end with the whole vocabulary several times, once for each offset within a move.
        added_token_count = len(target.tokens) - len(source.tokens)
        if not isinstance(module, nn.Embedding) or not added_token_count:
            return None
        repeat_count, remainder = divmod(target_count - source_count, added_token_count)
        leading_count = target_count - repeat_count * len(target.tokens)
        if remainder or repeat_count < 1 or leading_count < 0:
            return None

        def list_keys(tokens: list[str]) -> list[Hashable]:
            return [*range(leading_count), *((index, token) for index in range(repeat_count) for token in tokens)]

        return list_keys(target.tokens), list_keys(source.tokens)

    def _scale_new_header_rows(self, embedding: Tensor) -> None:
        layout = self._layout
        for row, token in enumerate(layout.tokens[layout.output_count :], layout.first_header_row):
            if token not in self._source.layout.tokens and row < len(embedding):
                embedding[row] *= _NEW_WEIGHT_SCALE

    def transfer_weight(self, name: str, target: Tensor) -> None:
        """Overwrite the part of `target`, the model's weight `name`, that the source has."""
        report = self.report
        module_name = name.rpartition(".")[0]
        module = self._model.get_submodule(module_name)
        source = self._source.weights.get(name)
        if source is None:
            if module_name.rpartition(".")[2] in _RESIDUAL_OUTPUT_NAMES:
                target *= _NEW_WEIGHT_SCALE
            return
        source = source.to(target.dtype)
        if source.ndim != target.ndim:
            if not (getattr(module, "is_pair_table", False) and self._source.model):
                report.dropped_weights.append(name)
                return
            report.copied_count += _copy_overlap(
                target, _convert_table(module, self._source.model.get_submodule(module_name)())
            )
            report.converted_weights.append(name)
            return
        if isinstance(module, nn.Linear) and target.ndim == 2:
            target[: len(source), source.shape[1] :] *= _NEW_WEIGHT_SCALE
        if module is self._input_embedding:
            self._scale_new_header_rows(target)
        row_keys = self._list_row_keys(module, len(target), len(source)) if target.ndim else None
        report.copied_count += _copy_rows(target, source, *row_keys) if row_keys else _copy_overlap(target, source)
        first_dimension = 1 if row_keys else 0
        if source.shape[first_dimension:] != target.shape[first_dimension:]:
            report.resized_weights.append(name)


@torch.no_grad()
def transfer_weights(model: PreTrainedModel, layout: TokenLayout, source: WeightSource) -> TransferReport:
    """Copy into `model`, which has fresh weights, each weight of `source` by its name and each token by its text."""
    transfer = _WeightTransfer(model, layout, source)
    weights = model.state_dict()
    unique_weights = {weight.data_ptr(): name for name, weight in reversed(weights.items())}  # tied weights share one
    for name in reversed(unique_weights.values()):
        transfer.transfer_weight(name, weights[name])
    report = transfer.report
    report.total_count = sum(weights[name].numel() for name in unique_weights.values())
    report.new_weights = _list_missing_modules(weights, source.weights)
    report.dropped_weights += _list_missing_modules(source.weights, weights)
    source_tokens = set(source.layout.tokens)
    target_tokens = set(layout.tokens)
    report.new_tokens = [repr(token) for token in layout.tokens if token not in source_tokens]
    report.dropped_tokens = [repr(token) for token in source.layout.tokens if token not in target_tokens]
    return report

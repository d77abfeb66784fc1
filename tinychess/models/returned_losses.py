"""Finding the losses that a custom model returns or stores, such as the balance term of a mixture of experts."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from tinychess.models.causality import copy_model, preserve_random_state, randomize_parameters

_IGNORED_LABEL = -100
_FORWARD_LOSS_NAME = "model_loss"  # the column of a field named `loss`
_TOLERANCE = 1e-5


class ForwardInputs(NamedTuple):
    input_ids: Tensor  # (rows, tokens), padded on the right
    attention_mask: Tensor  # (rows, tokens)
    is_target: Tensor  # (rows, tokens): the tokens that get a label


def is_loss_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith(("loss", "losses"))


def _list_tensors(value: object) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []


def _find_loss_tensors(output: object) -> dict[str, list[Tensor]]:
    """Return the fields of `output` that are named as losses. Those of a plain tuple are its scalars."""
    if isinstance(output, Tensor):
        return {}
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        fields = output._asdict()
    elif isinstance(output, tuple | list):
        fields = {"aux_loss": [tensor for tensor in _list_tensors(output) if tensor.ndim == 0]}
    else:  # an attribute that is added to a ModelOutput is not one of its keys
        attributes = {} if type(output) is dict else getattr(output, "__dict__", {})
        fields = {**attributes, **(output if isinstance(output, Mapping) else {})}
    tensors_by_name = {name: _list_tensors(value) for name, value in fields.items() if is_loss_name(name)}
    return {_FORWARD_LOSS_NAME if name == "loss" else name: value for name, value in tensors_by_name.items() if value}


def find_returned_losses(output: object) -> dict[str, Tensor]:
    """Return each loss in a method's `output` as a scalar: the mean of a tensor, or the sum of several means."""
    return {
        name: torch.stack([tensor.float().mean() for tensor in tensors]).sum()
        for name, tensors in _find_loss_tensors(output).items()
    }


def find_stored_losses(model: nn.Module) -> dict[str, list[Tensor]]:
    """Return the attributes of any module that are named as losses and have a gradient, by their dotted names."""
    tensors_by_name = {
        f"{module_name}.{name}".removeprefix("."): [tensor for tensor in _list_tensors(value) if tensor.grad_fn]
        for module_name, module in model.named_modules()
        for name, value in vars(module).items()
        if is_loss_name(name)
    }
    return {name: tensors for name, tensors in tensors_by_name.items() if tensors}


def depends_on(result: Tensor, tensors: list[Tensor]) -> bool:
    """Whether `result` was computed from any of `tensors`, even with a weight of 0."""
    targets = [tensor.grad_fn for tensor in tensors]
    visited_nodes = set()
    pending_nodes = [result.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is not None and node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes += [next_node for next_node, _ in node.next_functions]
    return not visited_nodes.isdisjoint(targets)


def _accepts_argument(model: PreTrainedModel, name: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _build_labels(model: PreTrainedModel, inputs: ForwardInputs) -> Tensor:
    vocabulary_size = getattr(model.config, "vocab_size", None)
    if vocabulary_size is None:
        return inputs.input_ids.masked_fill(~inputs.is_target, _IGNORED_LABEL)
    token_ids = inputs.input_ids % vocabulary_size  # without a tag
    is_output = token_ids < getattr(model.config, "n_outputs", vocabulary_size)
    return token_ids.masked_fill(~(inputs.is_target & is_output), _IGNORED_LABEL)


def _shift_labels(labels: Tensor) -> Tensor:
    return functional.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL)


@dataclass(frozen=True, kw_only=True)
class ForwardLosses:
    """How to get the losses of a model's `forward`, which the trainer does not otherwise need to call.

    Given labels, a transformers model returns `loss`: the cross-entropy plus its weighted auxiliary losses. Only the
    latter part is trained on, since the objective has its own cross-entropy.
    """

    uses_labels: bool = False
    takes_shifted_labels: bool = False  # `labels[t]` is the target of `logits[t]`, unlike in transformers
    included_names: frozenset[str] = frozenset()  # the returned losses that are already part of `loss`

    def run_forward(self, model: PreTrainedModel, inputs: ForwardInputs) -> tuple[object, Tensor | None]:
        """Return the output, and the plain cross-entropy that its `loss` includes, if it was given labels."""
        arguments = {"input_ids": inputs.input_ids}
        if _accepts_argument(model, "attention_mask"):
            arguments["attention_mask"] = inputs.attention_mask
        if not self.uses_labels:
            return model(**arguments), None
        labels = _build_labels(model, inputs)
        output = model(**arguments, labels=_shift_labels(labels) if self.takes_shifted_labels else labels)
        if _FORWARD_LOSS_NAME not in _find_loss_tensors(output):
            return output, None
        return output, functional.cross_entropy(output.logits.flatten(0, 1).float(), _shift_labels(labels).flatten())

    def compute_losses(self, model: PreTrainedModel, inputs: ForwardInputs) -> dict[str, Tensor]:
        output, cross_entropy = self.run_forward(model, inputs)
        losses = find_returned_losses(output)
        if cross_entropy is not None:
            losses[_FORWARD_LOSS_NAME] = losses[_FORWARD_LOSS_NAME] - cross_entropy
        return losses


def _find_included_names(output: object, cross_entropy: Tensor | float) -> frozenset[str]:
    losses = find_returned_losses(output)
    if _FORWARD_LOSS_NAME not in losses:
        return frozenset()
    loss = losses.pop(_FORWARD_LOSS_NAME)
    tensors = _find_loss_tensors(output)
    return frozenset(
        name
        for name, value in losses.items()
        if depends_on(loss, tensors[name])
        or not value.requires_grad
        or (bool(value) and torch.allclose(loss, cross_entropy + value, _TOLERANCE))
    )


def _compute_labelled_loss(model: PreTrainedModel, input_ids: Tensor, labels: Tensor) -> Tensor | None:
    with preserve_random_state():
        output = copy_model(model, share_parameters=True)(input_ids=input_ids, labels=labels)
    return find_returned_losses(output).get(_FORWARD_LOSS_NAME)


def _inspect_labelled_loss(model: PreTrainedModel, inputs: ForwardInputs) -> ForwardLosses | None:
    """Return None unless the `loss` that `forward` computes from labels is more than their cross-entropy."""
    labels = _build_labels(model, inputs)
    loss = _compute_labelled_loss(model, inputs.input_ids, labels)
    if loss is None:
        return None
    labels[:, 0] = labels[:, -1]
    loss_with_first_label = _compute_labelled_loss(model, inputs.input_ids, labels)
    reads_first_label = loss_with_first_label is not None and not torch.allclose(loss, loss_with_first_label)
    forward_losses = ForwardLosses(uses_labels=True, takes_shifted_labels=reads_first_label)
    output, cross_entropy = forward_losses.run_forward(model, inputs)
    assert cross_entropy is not None
    loss = find_returned_losses(output)[_FORWARD_LOSS_NAME]
    included_names = _find_included_names(output, cross_entropy)
    uses_stored_loss = any(depends_on(loss, tensors) for tensors in find_stored_losses(model).values())
    if included_names or uses_stored_loss or not torch.allclose(loss, cross_entropy, _TOLERANCE):
        return replace(forward_losses, included_names=included_names)
    return None


def inspect_forward_losses(model: PreTrainedModel, token_ids: Tensor) -> ForwardLosses | None:
    """Return None if `forward` has no loss of its own. `token_ids`, (1, tokens), end with a whole move.

    It runs a copy with random weights, so that a loss that starts at zero is found too.
    """
    is_last = torch.arange(token_ids.shape[1])[None] == token_ids.shape[1] - 1
    inputs = ForwardInputs(token_ids, torch.ones_like(token_ids), is_last)
    model = copy_model(model, share_parameters=False).train()
    with torch.no_grad():
        randomize_parameters(model)
    output, _ = ForwardLosses().run_forward(model, inputs)
    losses = find_returned_losses(output)
    if _FORWARD_LOSS_NAME not in losses and _accepts_argument(model, "labels"):
        try:
            if forward_losses := _inspect_labelled_loss(model, inputs):
                return forward_losses
        except Exception as error:  # the arena never passes labels, so a model need not accept these
            logging.getLogger(__name__).warning(
                "The `loss` that your model computes from `labels` is not trained on, because `forward` failed on "
                "labels with -100: %s",
                str(error).partition("\n")[0],
            )
    return ForwardLosses(included_names=_find_included_names(output, 0.0)) if losses else None

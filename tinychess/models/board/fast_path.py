"""A board model's own methods, traced so that the operations that have kernels run as kernels."""

from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, fx, nn

from tinychess.kernels.slot_fusion import get_program
from tinychess.kernels.slot_program import EMPTY_ACTIVATION
from tinychess.kernels.tracing import TracedFunction, get_shape, insert_call
from tinychess.labels.position_labels import SQUARE_MAP_COUNT
from tinychess.models.board.kernel_rules import apply_cpu_kernels
from tinychess.models.board.loss_kernels import compute_fused_loss
from tinychess.models.board.modeling import PROMOTION_COUNT, SLOT_COUNT, BoardModel, BoardOutputs, MoveFeatures

EXAMPLE_POSITION_COUNT = 7  # unlike any usual layer size, so that a weight is not mistaken for an activation
_LOSS_CHANNEL_COUNTS = (SLOT_COUNT, SLOT_COUNT, 1 + PROMOTION_COUNT, SQUARE_MAP_COUNT, 1)  # of `TrunkLoss`'s arguments


class GameInputs(NamedTuple):
    """The fields of a batch that the model reads."""

    ids: Tensor
    move_indices: Tensor
    move_count: int
    first_moves: Tensor
    last_moves: Tensor
    span: int


def build_example_inputs(model: BoardModel) -> GameInputs:
    """One game and all its positions. Tracing takes only shapes from them."""
    separator_id = model.config.separator_id
    move = [separator_id + 1, separator_id + 2, separator_id]
    ids = torch.tensor([model.config.bos_token_id, *move * (EXAMPLE_POSITION_COUNT - 1)], device=model.device)
    last_moves = torch.arange(EXAMPLE_POSITION_COUNT, device=model.device)
    first_moves = torch.zeros_like(last_moves)
    return GameInputs(ids, model.number_moves(ids), len(last_moves), first_moves, last_moves, len(last_moves))


def is_fp32_on_cpu(model: nn.Module) -> bool:
    return all(parameter.is_cpu and parameter.dtype == torch.float32 for parameter in model.parameters())


def fuse_trunk_loss(graph: fx.Graph) -> None:
    """If one program computes all the arguments of the `TrunkLoss` call and nothing else, merge the two.

    The loss is the graph's last input.
    """
    loss = graph.find_nodes(op="placeholder")[-1]
    (loss_call,) = loss.users
    arguments = cast(tuple[fx.Node | None, ...], loss_call.args[1:])
    outputs = [argument for argument in arguments if argument is not None]
    program_call = outputs[0].args[0] if outputs[0].args else None
    program = get_program(program_call)
    if program is None or not isinstance(program_call, fx.Node) or None in arguments[:-1]:
        return
    is_exclusive = program_call.users.keys() == set(outputs) and all(len(output.users) == 1 for output in outputs)
    expected_shapes = [(EXAMPLE_POSITION_COUNT, count, SLOT_COUNT) for count in _LOSS_CHANNEL_COUNTS[: len(outputs)]]
    if not is_exclusive or len(set(outputs)) < len(outputs) or list(map(get_shape, outputs)) != expected_shapes:
        return
    output_indices = [
        EMPTY_ACTIVATION if argument is None else program.output_indices[cast(int, argument.args[1])]
        for argument in arguments
    ]
    loss_program = replace(program, output_indices=np.array(output_indices))
    with graph.inserting_before(program_call):
        fused_call = insert_call(graph, partial(compute_fused_loss, loss_program), loss, *program_call.args)
    fused_call.meta.update(program=loss_program, includes_loss=True)
    loss_call.replace_all_uses_with(fused_call)
    for node in (loss_call, *outputs, program_call):
        graph.erase_node(node)


def _call_method(name: str, model: nn.Module, *arguments: object) -> object:
    return getattr(model, name)(*arguments)


class FastBoardModel:
    """The three methods of a board model that inference calls, without gradients. Each is traced on its first call.

    With `frozen_weights`, the kernels pack the weights only once, so the weights must not change afterwards.
    """

    def __init__(self, model: BoardModel, *, frozen_weights: bool = False) -> None:
        self._model = model
        self._optimize = partial(apply_cpu_kernels, has_frozen_weights=frozen_weights)
        self._uses_kernels = is_fp32_on_cpu(model)

    @cached_property
    def _methods(self) -> dict[tuple[str, int], TracedFunction]:
        """By name and number of arguments."""
        inputs = build_example_inputs(self._model)
        moves = self._model.embed_moves(inputs.ids, inputs.move_indices, inputs.move_count)
        memory_arguments = moves, inputs.first_moves, inputs.last_moves, inputs.span
        memory = self._model.compute_memory_state(*memory_arguments)
        example_calls: list[tuple[str, tuple[object, ...]]] = [
            ("embed_moves", (inputs.ids, inputs.move_indices, inputs.move_count)),
            ("compute_memory_state", memory_arguments),
            ("compute_memory_state", (*memory_arguments, memory[0])),
            ("compute_outputs", (memory, moves, inputs.first_moves, inputs.last_moves)),
        ]
        return {
            (name, len(arguments)): TracedFunction(partial(_call_method, name), arguments, self._optimize)
            for name, arguments in example_calls
        }

    @torch.no_grad()
    def _run_method(self, name: str, *arguments: object) -> object:
        if not self._uses_kernels:
            return _call_method(name, self._model, *arguments)
        return self._methods[name, len(arguments)](self._model, *arguments)

    def embed_moves(self, ids: Tensor, move_indices: Tensor, move_count: int) -> MoveFeatures:
        return cast(MoveFeatures, self._run_method("embed_moves", ids, move_indices, move_count))

    def compute_memory_state(
        self,
        moves: MoveFeatures,
        first_moves: Tensor,
        last_moves: Tensor,
        span: int,
        initial_state: Tensor | None = None,
    ) -> Tensor:
        optional_arguments = () if initial_state is None else (initial_state,)
        memory = self._run_method("compute_memory_state", moves, first_moves, last_moves, span, *optional_arguments)
        return cast(Tensor, memory)

    def compute_outputs(
        self, memory: Tensor, moves: MoveFeatures, first_moves: Tensor, last_moves: Tensor
    ) -> BoardOutputs:
        return cast(BoardOutputs, self._run_method("compute_outputs", memory, moves, first_moves, last_moves))

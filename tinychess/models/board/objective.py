"""The board family's training objective."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tinychess.games.mix import GameSample
from tinychess.kernels.parity import FastPath
from tinychess.kernels.tracing import TracedFunction
from tinychess.labels.position_labels import PIECE_CLASS_COUNT, SQUARE_MAP_COUNT
from tinychess.models.board.batch_layout import BoardBatchLayout
from tinychess.models.board.batches import BoardBatch, build_board_batch
from tinychess.models.board.fast_path import (
    EXAMPLE_POSITION_COUNT,
    GameInputs,
    build_example_inputs,
    fuse_trunk_loss,
    is_fp32_on_cpu,
)
from tinychess.models.board.field_losses import FieldLoss, compute_gate_loss
from tinychess.models.board.kernel_rules import apply_cpu_kernels, apply_gpu_kernels
from tinychess.models.board.losses import MAPS, TrunkLoss
from tinychess.models.board.modeling import SLOT_COUNT, BoardModel, SlotLinear
from tinychess.models.board.parameter_groups import SharedTableStep, TableParameters
from tinychess.models.board.settings import LATENT_FIELD_TOKENIZERS, BoardTrainingSettings
from tinychess.models.objective import LossOutput, Objective, ParameterGroup, PassResult
from tinychess.models.returned_losses import ForwardInputs, find_returned_losses
from tinychess.tokenizers.move_encoder import MoveEncoder
from tinychess.utils.config import require

_MAX_LABELLED_TOKEN_COUNT = 256


def _run_model(
    objective: "BoardObjective",
    ids: Tensor,
    move_indices: Tensor,
    move_count: int,
    first_moves: Tensor,
    last_moves: Tensor,
    span: int,
    trunk_loss: TrunkLoss,
) -> tuple[tuple[Tensor, Tensor], Tensor, tuple[Tensor, ...], Tensor, Tensor, dict[str, Tensor | None]]:
    """Return the result of `trunk_loss`, the memory, the moves' features, two probes' logits, and any outputs.

    Fast paths trace this. Exposing the outputs prevents the fusion of the trunk with its loss.
    """
    model = objective.model
    moves = model.embed_moves(ids, move_indices, move_count)
    memory = model.compute_memory_state(moves, first_moves, last_moves, span)
    outputs = model.compute_outputs(memory, moves, first_moves, last_moves)
    maps = objective.maps(outputs.slots)
    losses = trunk_loss(outputs.legality, outputs.preference, outputs.promotion, maps, outputs.value)
    exposed_outputs = {}
    if objective.exposes_outputs:
        fields = outputs._asdict() if isinstance(outputs, tuple) else vars(outputs)
        exposed_outputs = {"memory": memory, **fields}
    return losses, memory, (moves.embedding, moves.gates), objective.probe(memory), outputs.presence, exposed_outputs


def _optimize_for_cpu(graph: fx.Graph) -> None:
    apply_cpu_kernels(graph)
    fuse_trunk_loss(graph)


def _call_block(block: nn.Module, *inputs: object, **keywords: object) -> object:
    return type(block).forward(block, *inputs, **keywords)


def _call_traced_block(
    kernels: FastPath, traced: TracedFunction, block: nn.Module, *inputs: object, **keywords: object
) -> object:
    """An edited model may pass a block other arguments than the two that were traced."""
    if keywords or len(inputs) != 2 or not kernels.is_enabled:
        return _call_block(block, *inputs, **keywords)
    return traced(block, *inputs)


class BoardObjective(Objective[BoardBatch]):
    model: BoardModel
    settings: BoardTrainingSettings

    def __init__(self, model: BoardModel, move_encoder: MoveEncoder, settings: BoardTrainingSettings) -> None:
        super().__init__(model, move_encoder, settings)
        self.probe = SlotLinear(model.config.slot_size, PIECE_CLASS_COUNT)
        self.maps = SlotLinear(model.config.width, SQUARE_MAP_COUNT)
        self.loss_names = ("legality", "mass", "choice", "material", "mates", "promotion", "probe", "maps")
        if settings.loss.value:
            self.loss_names += ("value",)
        if settings.model.reflection:
            self.loss_names += ("reflection",)
        self.field_loss = None
        if settings.tokenizer.name in LATENT_FIELD_TOKENIZERS:
            self.field_loss = FieldLoss(model, settings.tokenizer.tokens)
            self.loss_names += self.field_loss.names
        self.kernels = FastPath("kernels")
        self.fast_paths = (self.kernels,)
        self.traced_paths = self.fast_paths
        self.traced_model: TracedFunction | None = None
        self._shared_steps: list[SharedTableStep] = []
        self.batch_layout = BoardBatchLayout(model.config.pad_token_id)

    def build_batch(self, sample: GameSample, rng: np.random.Generator) -> BoardBatch:
        return build_board_batch(sample, self.move_encoder, self.model, self.settings, rng)

    def _build_term_weights(self, batch: BoardBatch) -> Tensor:
        """In the order of the columns in `losses`. They include the division by the number of positions."""
        loss = self.settings.loss
        weights = loss.legality, loss.mass, batch.choice_weights, loss.material, loss.mates, 1.0, loss.maps, loss.value
        columns = [torch.ones_like(batch.choice_weights) * weight for weight in weights]
        return torch.stack(columns, 1) / len(batch.choice_weights)

    def build_forward_inputs(self, batch: BoardBatch, has_labels: bool) -> ForwardInputs:
        """Return about one sampled position of each game; or with labels, which run the trunk per token, one game."""
        require(
            self.field_loss is None,
            f"A board model's `forward` cannot return a loss with the {self.settings.tokenizer.name} tokenizer. "
            "Compute it in training.py, or use piece-square.",
        )
        if has_labels:
            rows = [batch.ids[batch.move_indices >= batch.first_moves.max()][:_MAX_LABELLED_TOKEN_COUNT]]
        else:
            position_count = len(batch.first_moves)
            row_count = max(1, position_count // self.settings.batch.positions)
            indices = torch.linspace(position_count - 1, 0, row_count).long()
            starts = torch.searchsorted(batch.move_indices, batch.first_moves[indices]).tolist()
            ends = torch.searchsorted(batch.move_indices, batch.last_moves[indices], right=True).tolist()
            rows = [batch.ids[start:end] for start, end in zip(starts, ends, strict=True)]
        config = self.model.config
        input_ids = pad_sequence(rows, batch_first=True, padding_value=config.pad_token_id)
        is_square = (input_ids > config.separator_id) & (input_ids <= config.separator_id + SLOT_COUNT)
        return ForwardInputs(input_ids, (input_ids != config.pad_token_id).long(), is_square)

    def compute_loss(self, batch: BoardBatch) -> LossOutput:
        return self.run_pass(batch).loss_output

    def run_pass(self, batch: BoardBatch) -> PassResult:
        inputs = GameInputs(
            batch.ids, batch.move_indices, batch.move_count, batch.first_moves, batch.last_moves, batch.span
        )
        run_model = self.traced_model if self.kernels.is_enabled and self.traced_model is not None else _run_model
        (loss, terms), memory, (embeddings, gates), piece_logits, presence, outputs = run_model(
            self, *inputs, TrunkLoss(batch, self._build_term_weights(batch))
        )
        piece_loss = functional.cross_entropy(piece_logits, batch.pieces.long())
        probe_loss = piece_loss + functional.binary_cross_entropy_with_logits(presence, (batch.pieces > 0).float())
        means = terms.mean(0)
        components = torch.cat([means[:MAPS], probe_loss.detach()[None], means[MAPS:]])
        loss = loss + self.settings.loss.probe * probe_loss
        components = components if self.settings.loss.value else components[:-1]
        if self.settings.model.reflection:
            logits = self.model.get_submodule("reflection")(embeddings[batch.last_moves])[:, 0].float()
            reflection_loss = functional.binary_cross_entropy_with_logits(logits, batch.is_black_turn.float())
            loss = loss + reflection_loss
            components = torch.cat([components, reflection_loss.detach()[None]])
        if self.field_loss is None and self.settings.loss.gates:
            loss = loss + self.settings.loss.gates * compute_gate_loss(self.model, gates, batch)
        if self.field_loss is not None:
            field_terms = self.field_loss(self.model, memory, gates, batch)
            loss = loss + self.settings.loss.fields * field_terms.sum()
            components = torch.cat([components, field_terms.detach()])
        return PassResult(LossOutput(loss, components), outputs, find_returned_losses(outputs) if outputs else {})

    def _trace_model(self, optimize: Callable[[fx.Graph], None]) -> None:
        # No rule depends on the shape of the loss, so the example does not compute one.
        example_inputs = (*build_example_inputs(self.model), lambda *_: None)
        self.traced_model = TracedFunction(_run_model, example_inputs, optimize)
        self.kernels.is_enabled = self.traced_model.prepare(self) is not None

    def _trace_checkpointed_blocks(self, device: torch.device) -> None:
        """A checkpointed block is one node of the model's graph, so it needs a graph of its own."""
        channel_counts = self.model.config.width, SLOT_COUNT
        examples = [torch.zeros(EXAMPLE_POSITION_COUNT, count, SLOT_COUNT, device=device) for count in channel_counts]
        for block in self.get_checkpoint_blocks():
            traced = TracedFunction(_call_block, examples, apply_gpu_kernels)
            traced.prepare(block)
            block.forward = partial(_call_traced_block, self.kernels, traced, block)

    def enable_fast_paths(self, device: torch.device, precision: str, is_compiled: bool) -> None:
        is_checkpointed = self.settings.batch.checkpoint_activations
        if device.type != "cpu":
            if is_checkpointed:
                self._trace_checkpointed_blocks(self.model.device)
            self._trace_model(apply_gpu_kernels)
        elif precision == "fp32" and is_fp32_on_cpu(self) and not is_compiled and not is_checkpointed:
            self._trace_model(_optimize_for_cpu)

    def build_parameter_groups(self) -> list[ParameterGroup]:
        """The heads for latent fields are last. They use AdamW, and no decay, which would limit their certainty."""
        head_parameters = [] if self.field_loss is None else list(self.model.get_submodule("reader").parameters())
        head_ids = set(map(id, head_parameters))
        tables = TableParameters(self.model, self.settings.optimizer, {*self.custom_optimized_ids, *head_ids})
        self._shared_steps = tables.shared_steps
        groups = [
            replace(group, parameters=[parameter for parameter in group.parameters if id(parameter) not in head_ids])
            for group in self.build_default_groups(excluded=tables.weights)
        ]
        head_group = ParameterGroup(parameters=head_parameters, learning_rate=self.settings.optimizer.adamw_lr)
        return [*groups, *tables.build_groups(), head_group]

    def prepare_optimizer_step(self) -> None:
        for shared_step in self._shared_steps:
            shared_step.sum_gradients()

    def finish_optimizer_step(self, rate_factor: float | Tensor) -> None:
        settings = self.settings.optimizer
        for shared_step in self._shared_steps:
            shared_step.apply_update(1 - settings.shared_lr * rate_factor * settings.table_decay)

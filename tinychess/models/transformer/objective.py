"""The next-token objective, for any causal model, and the transformer's subclass with its fast paths."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from tinychess.arena.protocol import DEFAULT_CONTEXT_LENGTH
from tinychess.games.mix import GameSample
from tinychess.kernels.factored_head import compute_target_log_probabilities
from tinychess.kernels.packed_attention import KernelAttention
from tinychess.kernels.parity import FastPath
from tinychess.labels.position_labels import PIECE_CLASS_COUNT
from tinychess.models.objective import LossOutput, Objective, PassResult
from tinychess.models.returned_losses import ForwardInputs, find_returned_losses
from tinychess.models.settings import TrainingSettings
from tinychess.models.transformer.batch_layout import SequenceBatchLayout
from tinychess.models.transformer.batches import SequenceBatch, build_sequence_batch
from tinychess.models.transformer.eviction import compute_eviction_loss, get_evictor, prepare_eviction_inputs
from tinychess.models.transformer.fusion import build_fused_hidden
from tinychess.models.transformer.modeling import REGISTER_COUNT, Evictions, FactoredHead
from tinychess.models.transformer.packing import PaddedAttention, get_hidden_states
from tinychess.models.transformer.settings import TransformerTrainingSettings
from tinychess.tokenizers.move_encoder import MoveEncoder
from tinychess.utils.config import require

_TYPICAL_PLY_COUNT = 70
_CACHED_TOKEN_COUNT = 2600  # the activations of this many tokens fit a CPU's cache


class SequenceOutputs(NamedTuple):
    logits: Tensor | None  # (token_count, n_outputs), unless a kernel computes the log-probabilities from `hidden`
    hidden: Tensor | None  # (token_count, width), if it is needed and the model has a `hidden` method
    returned_losses: dict[str, Tensor]  # from that method
    evictions: Evictions | None = None


def _compute_mass_loss(target_log_probabilities: Tensor, batch: SequenceBatch) -> Tensor:
    """Return the mean negative log of the total probability of each token's targets."""
    positions = batch.target_positions
    zeros = target_log_probabilities.new_zeros(len(batch.ids))
    maxima = zeros.scatter_reduce(0, positions, target_log_probabilities.detach(), "amax", include_self=False)
    sums = zeros.index_add(0, positions, (target_log_probabilities - maxima[positions]).exp())
    log_masses = maxima + sums.masked_fill(sums == 0, 1).log()  # 0 for a token with no targets
    return -(log_masses * batch.importance).sum() / batch.loss_weight


class NextTokenObjective(Objective[SequenceBatch]):
    """Trains any causal model whose `forward(input_ids)` returns logits for every token. Each game is a padded row.

    `loss.probe` also needs the `hidden` method of `TransformerModel`.
    """

    loss_names: tuple[str, ...] = ("next_token", "mass", "probe")
    batch_layout = SequenceBatchLayout()

    def __init__(
        self,
        model: PreTrainedModel,
        move_encoder: MoveEncoder,
        settings: TrainingSettings,
        *,
        end_token: bool = False,
        eviction_weight: float = 0,
        human_emphasis: float = 0,
    ) -> None:
        super().__init__(model, move_encoder, settings)
        require(
            hasattr(model, "hidden") or not settings.loss.probe, "A model with no `hidden` method needs loss.probe = 0."
        )
        self.end_token = end_token
        self.human_emphasis = human_emphasis
        self.eviction_weight = eviction_weight if get_evictor(model) and hasattr(model, "hidden") else 0
        if self.eviction_weight:
            self.loss_names += ("eviction",)
        self.probe = nn.Linear(model.config.width, PIECE_CLASS_COUNT * 64) if settings.loss.probe else None

    def build_batch(self, sample: GameSample, rng: np.random.Generator) -> SequenceBatch:
        loss_settings = self.settings.loss
        return build_sequence_batch(
            sample,
            self.move_encoder,
            context=getattr(self.model.config, "n_ctx", DEFAULT_CONTEXT_LENGTH),
            legal_sets=loss_settings.mass > 0,
            end_token=self.end_token,
            target_weights=(loss_settings.imitation, loss_settings.uniform),
            emphases=(self.human_emphasis, self.settings.batch.emphasis),
            probes_per_game=self.settings.batch.positions if loss_settings.probe else 0,
            rng=rng,
            with_evictions=self.eviction_weight > 0,
        )

    def build_forward_inputs(self, batch: SequenceBatch, has_labels: bool) -> ForwardInputs:
        attention = PaddedAttention(batch.position_ids, batch.offsets, batch.max_length)
        is_token = torch.arange(len(batch.ids), device=batch.ids.device) < batch.token_count
        is_token = attention.pad_games(is_token[None])
        input_ids = attention.pad_games(batch.ids[None]).masked_fill(~is_token, self.model.config.pad_token_id)
        is_game = is_token[:, 0]
        return ForwardInputs(input_ids[is_game], is_token[is_game].long(), is_token[is_game])

    def compute_outputs(self, batch: SequenceBatch) -> SequenceOutputs:
        attention = PaddedAttention(batch.position_ids, batch.offsets, batch.max_length)
        logits = attention.pack_games(self.model(input_ids=attention.pad_games(batch.ids[None])).logits)[0]
        has_hidden_loss = self.probe is not None or self.eviction_weight
        if not has_hidden_loss and not (self.exposes_outputs and hasattr(self.model, "hidden")):
            return SequenceOutputs(logits, None, {})
        return self.call_hidden(self.model.hidden, batch, uses_kernel=False)._replace(logits=logits)

    def call_hidden(self, function: Callable[..., Tensor], batch: SequenceBatch, uses_kernel: bool) -> SequenceOutputs:
        """Call `function`, which computes `model.hidden`, on the packed games. The result has no logits."""
        layout = PaddedAttention(batch.position_ids, batch.offsets, batch.max_length)
        evictions = None
        if evictor := get_evictor(self.model):
            kernel_offsets = batch.offsets if uses_kernel else None
            inputs = prepare_eviction_inputs(evictor, batch.ids, batch.position_ids, layout, kernel_offsets)
            evictions = inputs.evictions
            output = function(inputs.features, inputs.position_ids, inputs.attention)
            hidden = get_hidden_states(output)[REGISTER_COUNT:]
        else:
            attention = KernelAttention(batch.offsets, batch.max_length) if uses_kernel else layout
            output = function(batch.ids[None], batch.position_ids[None], attention)
            hidden = get_hidden_states(output)
        return SequenceOutputs(None, hidden, find_returned_losses(output) if self.exposes_outputs else {}, evictions)

    def compute_target_log_probabilities(self, outputs: SequenceOutputs, batch: SequenceBatch) -> Tensor:
        assert outputs.logits is not None
        log_probabilities = outputs.logits.float().log_softmax(1)
        flat_indices = batch.target_positions * log_probabilities.shape[1] + batch.target_ids
        return log_probabilities.flatten().index_select(0, flat_indices)

    def compute_loss(self, batch: SequenceBatch) -> LossOutput:
        return self.run_pass(batch).loss_output

    def run_pass(self, batch: SequenceBatch) -> PassResult:
        loss_settings = self.settings.loss
        outputs = self.compute_outputs(batch)
        logits, hidden, returned_losses, evictions = outputs
        target_log_probabilities = self.compute_target_log_probabilities(outputs, batch)
        next_token_loss = -(target_log_probabilities * batch.target_weights).sum() / batch.loss_weight
        mass_loss = probe_loss = torch.zeros_like(next_token_loss)
        if loss_settings.mass:
            mass_loss = _compute_mass_loss(target_log_probabilities, batch)
        if self.probe is not None and hidden is not None:
            piece_logits = self.probe(hidden[batch.probe_positions]).unflatten(1, (PIECE_CLASS_COUNT, 64)).float()
            probe_sum = functional.cross_entropy(piece_logits, batch.pieces.long(), reduction="sum")
            probe_loss = probe_sum / batch.probe_divisor
        loss = next_token_loss + loss_settings.mass * mass_loss + loss_settings.probe * probe_loss
        components = [next_token_loss, mass_loss, probe_loss]
        if self.eviction_weight and evictions is not None:
            eviction_loss = compute_eviction_loss(evictions, batch)
            loss = loss + self.eviction_weight * eviction_loss
            components.append(eviction_loss)
        loss_output = LossOutput(loss, torch.stack(components).detach())
        return PassResult(loss_output, {"logits": logits, "hidden": hidden}, returned_losses)


class TransformerObjective(NextTokenObjective):
    """Adds two fast paths: `packing` calls `model.hidden` on one row of all games, and `kernels` fuses that call."""

    settings: TransformerTrainingSettings

    def __init__(
        self, model: PreTrainedModel, move_encoder: MoveEncoder, settings: TransformerTrainingSettings
    ) -> None:
        super().__init__(
            model,
            move_encoder,
            settings,
            end_token=settings.loss.end_token,
            eviction_weight=settings.loss.eviction,
            human_emphasis=settings.loss.human_emphasis,
        )
        self.kernels = FastPath("kernels")
        # A model with `hidden` need not have a `forward` that returns the logits of every token.
        self.packing = FastPath(
            "packing",
            is_enabled=hasattr(model, "hidden"),
            is_compared_in_eval_mode=True,
            is_kept_without_reference=True,
        )
        self.fast_paths = (self.kernels, self.packing)
        self.traced_paths = (self.kernels,)
        self.fused_hidden = build_fused_hidden(model)

    def enable_fast_paths(self, device: torch.device, precision: str, is_compiled: bool) -> None:
        is_device_supported = device.type == "cpu" and precision != "fp16" and not is_compiled
        # With dropout the kernels could not be verified: packed games get other masks than padded rows.
        is_model_supported = self.packing.is_enabled and not self.uses_dropout
        self.kernels.is_enabled = (
            is_device_supported and is_model_supported and not self.settings.batch.checkpoint_activations
        )

    @property
    def uses_dropout(self) -> bool:
        return self.settings.model.dropout > 0

    def get_cpu_micro_batch_count(self) -> int:
        """Return as many pairs as keep a micro-batch's activations in a CPU's cache."""
        ply_count = min(self.settings.data.max_plies, _TYPICAL_PLY_COUNT)
        token_count = self.settings.batch.games * ply_count * self.settings.tokenizer.tokens_per_move
        return 2 * max(1, int(token_count / 2 / _CACHED_TOKEN_COUNT))

    def compute_outputs(self, batch: SequenceBatch) -> SequenceOutputs:
        if not self.packing.is_enabled:
            return super().compute_outputs(batch)
        uses_kernel = batch.ids.is_cpu and not batch.has_fixed_shape and not torch.compiler.is_compiling()
        function = partial(self.fused_hidden, self.model) if self.kernels.is_enabled else self.model.hidden
        outputs = self.call_hidden(function, batch, uses_kernel)
        has_factored_head = isinstance(getattr(self.model, "head", None), FactoredHead)
        if self.kernels.is_enabled and has_factored_head and not self.exposes_outputs:
            return outputs
        assert outputs.hidden is not None
        return outputs._replace(logits=functional.linear(outputs.hidden, self.model.output_weights()))

    def compute_target_log_probabilities(self, outputs: SequenceOutputs, batch: SequenceBatch) -> Tensor:
        if outputs.logits is not None or outputs.hidden is None:
            return super().compute_target_log_probabilities(outputs, batch)
        head = self.model.head
        factors = head.vectors.weight, head.list_vector_indices(), head.coefficients.weight
        return compute_target_log_probabilities(outputs.hidden, *factors, (batch.target_positions, batch.target_ids))

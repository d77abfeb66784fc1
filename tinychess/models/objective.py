"""`Objective`: all that the trainer knows about a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinychess.errors import ConfigError
from tinychess.games.mix import GameSample
from tinychess.kernels.parity import FastPath
from tinychess.models.batch_layout import BatchLayout
from tinychess.models.returned_losses import ForwardInputs
from tinychess.models.settings import TrainingSettings
from tinychess.models.training_hooks import TrainingHooks
from tinychess.tokenizers.move_encoder import MoveEncoder

if TYPE_CHECKING:
    from tinychess.models.custom_losses import CustomLosses

_MIN_MUON_DIMENSION = 8


class Batch(Protocol):
    """A NamedTuple. The trainer moves its tensor fields to the device, and leaves the other fields as they are."""

    @property
    def loss_weight(self) -> int | Tensor:
        """The number of terms that the batch's loss is the mean of. In a padded batch it may be a tensor."""

    @property
    def trained_move_count(self) -> int:
        """The number of positions that have a loss."""

    @property
    def token_count(self) -> int:
        """Without padding."""

    def __iter__(self) -> Iterator[object]: ...


BatchT = TypeVar("BatchT", bound=Batch)


def map_batch_tensors(batch: BatchT, function: Callable[[Tensor], Tensor]) -> BatchT:
    batch_class: Callable[..., BatchT] = type(batch)
    return batch_class(*(function(field) if isinstance(field, Tensor) else field for field in batch))


class LossOutput(NamedTuple):
    loss: Tensor  # (): the weighted sum of the components, as a mean over the batch
    components: Tensor  # (len(loss_names),): unweighted and detached


LossFunction = Callable[[Batch], LossOutput]


class PassResult(NamedTuple):
    """An objective's own loss. The other two fields may be empty unless the objective `exposes_outputs`."""

    loss_output: LossOutput
    outputs: dict[str, Tensor | None]  # the attributes of `outputs` in a user's training.py
    returned_losses: dict[str, Tensor]  # from the methods of a custom model that the objective called


def list_hidden_matrices(model: nn.Module) -> list[Tensor]:
    """Return the weights that Muon updates by default."""
    modules = list(model.modules())
    # An output layer may be tied to an embedding.
    embedding_ids = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    weights = [module.weight for module in modules if isinstance(module, nn.Linear)]
    return [
        weight for weight in weights if min(weight.shape) >= _MIN_MUON_DIMENSION and id(weight) not in embedding_ids
    ]


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    """A group that is empty, or whose learning rate is 0, is not updated."""

    parameters: Sequence[Tensor]
    learning_rate: float
    weight_decay: float = 0.0
    optimizer: Literal["adamw", "muon"] = "adamw"


class Objective(nn.Module, ABC, Generic[BatchT]):
    """Owns a model and its probes, builds its batches and computes its loss.

    Checkpoints store each submodule other than `model` as a probe, under its attribute name.
    """

    loss_names: tuple[str, ...]  # of `LossOutput.components`; they are columns of curves.csv and metrics.csv
    # Most aggressive first. On a CPU, the trainer disables each one that differs from plain torch on the first batch.
    fast_paths: Sequence[FastPath] = ()
    # Without one, a step cannot replay as a CUDA graph, nor continue after an out-of-memory error.
    batch_layout: BatchLayout[BatchT] | None = None
    traced_paths: Sequence[FastPath] = ()  # the `fast_paths` that replay a graph in place of the model's Python code
    # These four are set for a user's custom code.
    hooks = TrainingHooks()
    custom_losses: "CustomLosses | None" = None
    exposes_outputs = False
    custom_optimized_ids: Collection[int] = ()  # the `id` of each parameter that the user's optimizer updates

    def __init__(self, model: PreTrainedModel, move_encoder: MoveEncoder, settings: TrainingSettings) -> None:
        super().__init__()
        self.model = model
        self.move_encoder = move_encoder
        self.settings = settings

    @abstractmethod
    def build_batch(self, sample: GameSample, rng: np.random.Generator) -> BatchT:
        """Return a batch on the CPU. Background threads call this."""

    @abstractmethod
    def compute_loss(self, batch: BatchT) -> LossOutput:
        """Several threads may call this at once, unless `uses_dropout` is true."""

    def forward(self, batch: BatchT) -> LossOutput:
        """torch.compile wraps only `forward`."""
        if self.custom_losses is None:
            return self.compute_loss(batch)
        return self.custom_losses.compute_loss(cast("Objective[Batch]", self), batch)

    # Custom losses

    def run_pass(self, batch: BatchT) -> PassResult:
        """Override it to give a user's training.py the model's outputs."""
        return PassResult(self.compute_loss(batch), {}, {})

    def build_forward_inputs(self, batch: BatchT, has_labels: bool) -> ForwardInputs:
        """Return the rows on which to call a custom model's `forward`, if that returns a loss."""
        raise ConfigError(
            f"Your model's `forward` returns a loss, which the {self.settings.model.family} family cannot train on. "
            "Compute it in training.py."
        )

    # Optimization

    def build_parameter_groups(self) -> list[ParameterGroup]:
        """Called once, on the training device. Checkpoints store optimizer state in this order: do not change it."""
        return self.build_default_groups()

    def build_default_groups(self, excluded: Collection[Tensor] = ()) -> list[ParameterGroup]:
        """Assign hidden matrices to Muon, and every other parameter that is not in `excluded` to AdamW."""
        settings = self.settings.optimizer
        hidden_matrices = list_hidden_matrices(self.model) if settings.muon_lr else []
        assigned_ids = {id(parameter) for parameter in (*hidden_matrices, *excluded)}
        remaining = [parameter for parameter in self.parameters() if id(parameter) not in assigned_ids]
        matrices = [parameter for parameter in remaining if parameter.ndim > 1]
        vectors = [parameter for parameter in remaining if parameter.ndim <= 1]
        return [
            ParameterGroup(
                parameters=hidden_matrices,
                learning_rate=settings.muon_lr,
                weight_decay=settings.weight_decay,
                optimizer="muon",
            ),
            ParameterGroup(parameters=matrices, learning_rate=settings.adamw_lr, weight_decay=settings.weight_decay),
            ParameterGroup(parameters=vectors, learning_rate=settings.adamw_lr),
        ]

    def prepare_optimizer_step(self) -> None:
        """Called under `no_grad`, after the gradients are clipped and before the optimizers step."""

    def finish_optimizer_step(self, rate_factor: float | Tensor) -> None:
        """Called under `no_grad`, after the optimizers step. Inside a CUDA graph, `rate_factor` is a tensor."""

    # Speed and memory

    def enable_fast_paths(self, device: torch.device, precision: str, is_compiled: bool) -> None:
        """Called once, when the model is on `device`. `precision` is fp32, bf16 or fp16."""

    @property
    def uses_dropout(self) -> bool:
        """Dropout draws from one generator, so micro-batches in parallel threads would not be reproducible."""
        return False

    def get_cpu_micro_batch_count(self) -> int:
        """Return the default number of micro-batches when a small model's micro-batches run in parallel threads."""
        return 2

    def get_checkpoint_blocks(self) -> Sequence[nn.Module]:
        """Return the modules that `batch.checkpoint_activations` recomputes."""
        return list(getattr(self.model, "blocks", ()))

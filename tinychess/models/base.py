"""`ModelFamily`: all that the rest of tinychess knows about a kind of model. It imports neither torch nor numba.

A family is a package with these files, and one line in `registry.py`:

- `family.py` defines `FAMILY`, an instance of a `ModelFamily` subclass. It imports torch only inside methods.
- `modeling.py` defines the config and model classes. It ships in entries as `model.py`.
- `preset.toml` is the preset that has the family's name, unless `search_spaces/presets` has one.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

from tinychess.models.settings import ModelSettings, TrainingSettings
from tinychess.tokenizers.vocabulary import CUSTOM_TOKENIZER, TOKENS_PER_MOVE, Vocabulary
from tinychess.utils.config import require

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tinychess.inference.engine import InferenceEngine
    from tinychess.models.causality import TrainingPath
    from tinychess.models.objective import Objective
    from tinychess.tokenizers.move_encoder import MoveEncoder

CHALLENGE_CAP = 1_000_000
COST_PLY = 40  # attention's FLOPs grow with the history, and are counted for a move at this ply
GPU_SIZE_MULTIPLE = 8  # a GPU's 16-bit matrix products and fused attention need sizes that are multiples of this
_TRAINING_FLOP_FACTOR = 3  # the backward pass costs twice as much as the forward pass

ModelSettingsT = TypeVar("ModelSettingsT", bound=ModelSettings)
TrainingSettingsT = TypeVar("TrainingSettingsT", bound=TrainingSettings)


@dataclass(frozen=True, kw_only=True)
class FlopRates:
    """The FLOPs of the forward pass's matrix products, at two for each multiply-add. Field names are JSON keys."""

    per_token: float  # for each token that the model reads
    per_position: float = 0  # in addition, for each position in which it predicts a move

    def count_forward(self, position_count: float, token_count: float) -> int:
        return round(self.per_position * position_count + self.per_token * token_count)

    def count_training(self, position_count: float, token_count: float) -> int:
        return _TRAINING_FLOP_FACTOR * self.count_forward(position_count, token_count)


@dataclass(frozen=True, kw_only=True)
class ModelCost:
    parameter_count: int
    embedding_parameter_count: int  # included in `parameter_count`
    flop_rates: FlopRates


class ApplicabilityRule(NamedTuple):
    """If `condition` is true, the dotted `keys`, and the keys in any table that they name, have no effect."""

    condition: object
    keys: tuple[str, ...]
    reason: str


def count_linear_parameters(input_size: int, output_size: int, has_bias: bool = True) -> int:
    return input_size * output_size + (output_size if has_bias else 0)


def count_history_tokens(vocabulary: Vocabulary, context: int | None) -> int:
    """Return the number of tokens that a model with this `context` reads at `COST_PLY`."""
    token_count = round(COST_PLY * vocabulary.tokens_per_move)
    return min(token_count, context or token_count)


class ModelFamily(ABC, Generic[ModelSettingsT, TrainingSettingsT]):
    """A subclass sets the first four attributes and implements the three abstract methods. The rest has defaults."""

    name: ClassVar[str]
    settings_class: ClassVar[type[TrainingSettings]]
    config_class_name: ClassVar[str]  # in modeling.py
    model_class_name: ClassVar[str]

    tokenizer_names: ClassVar[tuple[str, ...]] = (*TOKENS_PER_MOVE, CUSTOM_TOKENIZER)
    # Whether a `san` model answers in squares when its prompt names both. It is `tokenizer.both_squares`'s default.
    supports_both_squares: ClassVar[bool] = False
    # The SHA-256 of modeling.py in each release, with LF line endings. An entry that holds one of these files is
    # loaded with the installed classes, which must therefore give its weights the same outputs.
    released_hashes: ClassVar[frozenset[str]] = frozenset()
    max_values: ClassVar[Mapping[str, int]] = {}  # the upper limit of each of the family's own sizes, by dotted key
    # The [model] keys that may differ from those of the model that `--init` names.
    changeable_model_keys: ClassVar[frozenset[str]] = frozenset()
    # The [model] keys that reach the config class under another name, through `get_config_arguments`.
    config_argument_names: ClassVar[Mapping[str, str]] = {}
    # The dotted keys whose values in a preset do not affect what the solver returns.
    solver_keys: ClassVar[tuple[str, ...]] = ("model.feed_forward", "model.width")
    prefers_fp32_on_cpu: ClassVar[bool] = False  # otherwise `--precision auto` is bf16 on a CPU that supports it
    probe_input_name: ClassVar[str] = "last layer"  # what `loss.probe` reads, for the model card
    custom_model_notes: ClassVar[str] = ""  # comment lines that `tinychess new` adds to the header of model.py
    min_sweep_parameter_count: ClassVar[int] = 150_000  # for the search space that `tinychess new` writes

    @abstractmethod
    def estimate_cost(self, model_settings: ModelSettingsT, vocabulary: Vocabulary) -> ModelCost:
        """Return the parameter counts and the FLOPs of modeling.py's model, without torch."""

    @abstractmethod
    def build_objective(
        self, model: "PreTrainedModel", move_encoder: "MoveEncoder", settings: TrainingSettingsT
    ) -> "Objective":
        """Return the objective that trains `model`, which may be a user's edited copy."""

    @abstractmethod
    def describe_architecture(self, settings: TrainingSettingsT) -> str:
        """Return the model card's paragraph on the architecture."""

    # Files

    @property
    def package_name(self) -> str:
        return type(self).__module__.rpartition(".")[0]

    @property
    def modeling_file(self) -> Traversable:
        return files(self.package_name) / "modeling.py"

    # Settings

    def validate_settings(self, settings: TrainingSettingsT) -> None:
        """Raise ConfigError for a combination of sections that the family cannot train."""
        require(
            not (settings.data.labelled or settings.data.setups),
            f"The {self.name} family does not support data.labelled or data.setups. Set both to 0.",
        )

    def list_applicability_rules(self, settings: TrainingSettingsT, has_data: bool) -> list[ApplicabilityRule]:
        """Return the family's rules for settings that have no effect. The first rule that matches a key applies."""
        return []

    def find_entry_obstacle(self, model_settings: ModelSettingsT, vocabulary: Vocabulary) -> str | None:
        """Return a clause that says why the arena cannot use this model, or None if it can."""
        if vocabulary.notation == "san" and not vocabulary.both_squares:
            return "the arena reads a move as two squares, and SAN names only one"
        return None

    def scale_settings(self, model_settings: ModelSettingsT, layer_count: int, width: int) -> ModelSettingsT:
        """Return `model_settings` at this depth and width, with its other sizes in the usual proportions."""
        return replace(model_settings, layers=layer_count, width=width, feed_forward=4 * width)

    def list_matrix_sizes(self, model_settings: ModelSettingsT) -> list[int]:
        """Return the sizes that the solver prefers to be multiples of `GPU_SIZE_MULTIPLE`."""
        return [model_settings.width, model_settings.feed_forward]

    # Models

    def get_config_arguments(self, model_settings: ModelSettingsT, vocabulary: Vocabulary) -> dict[str, object]:
        """Return the config's arguments other than the [model] keys, the vocabulary's sizes and its special ids."""
        return {}

    def recognizes_model(self, model: "PreTrainedModel") -> bool:
        """Whether a loaded model is of this family. Override it to recognise a user's copy whose class is renamed."""
        return type(model).__name__ == self.model_class_name

    def measure_flop_rates(self, model: "PreTrainedModel", vocabulary: Vocabulary) -> FlopRates:
        """Run a user's copy of the model under torch's counter. For an unedited copy, agree with `estimate_cost`."""
        from tinychess.models.flop_counting import build_history_ids, count_flops

        ids = build_history_ids(model.config, vocabulary)
        with count_flops() as counter:
            model(input_ids=ids)
        return FlopRates(per_token=counter.get_total_flops() / ids.numel())

    def list_training_paths(self, model: "PreTrainedModel") -> list["TrainingPath"]:
        """Return the ways in which the objective or the arena calls `model`. Each is tested for causality."""
        from tinychess.models.causality import FORWARD_PATH

        return [FORWARD_PATH]

    def build_engine(
        self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", *, use_kernels: bool = True
    ) -> "InferenceEngine":
        """Return the family's fastest engine. `create_engine` uses it only if it reproduces the model's `forward`."""
        from tinychess.inference.plain_engine import PlainEngine

        return PlainEngine(model, tokenizer, is_batched=True)

    def find_export_obstacle(self, model: "PreTrainedModel") -> str | None:
        """Return a clause that says why `model` cannot be exported as ONNX, or None if it can."""
        return None

    def convert_external_weights(self, weights: dict[str, "Tensor"], model: "PreTrainedModel") -> dict[str, "Tensor"]:
        """For `--init`: return the weights of a known pretrained architecture under the names of `model`."""
        return weights

    def convert_external_config(self, config: Mapping[str, object]) -> Mapping[str, object]:
        """For `--init`: return the [model] keys that the config.json of such an architecture implies."""
        return config

    # The model card

    def describe_token_embedding(self, settings: TrainingSettingsT) -> str:
        """Return a clause to follow the tokenizer's name and a colon, or an empty string."""
        return ""

    def uses_legal_move_labels(self, settings: TrainingSettingsT, has_data: bool) -> bool:
        return bool(settings.loss.mass) or not has_data or settings.data.human < 1

    def describe_training_methods(self, settings: TrainingSettingsT) -> list[str]:
        """Return a sentence for each of the family's own training methods that is in use."""
        return []

    def describe_teachers(self, settings: TrainingSettingsT) -> list[str]:
        """Return a sentence for each of the family's own sources of labels that say which moves are good."""
        return []

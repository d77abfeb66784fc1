"""The transformer family. torch is imported only inside methods, so that `budget` does not load it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from tinychess.models.base import GPU_SIZE_MULTIPLE, ApplicabilityRule, FlopRates, ModelCost, ModelFamily
from tinychess.models.transformer.settings import (
    MOVE_LENGTHS,
    TransformerSettings,
    TransformerTrainingSettings,
    estimate_cost,
)
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils.config import require

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tinychess.inference.engine import InferenceEngine
    from tinychess.models.causality import TrainingPath
    from tinychess.models.transformer.objective import TransformerObjective
    from tinychess.tokenizers.move_encoder import MoveEncoder

_HEAD_SIZES = range(2, 130, 2)
_MAX_TARGET_HEAD_SIZE = 64
_MAX_GPU_DEVIATION = math.log(1.6)  # from the target, of a head size that is chosen because it suits a GPU
# The values of `model.activation` that compute what a GPT-2 config.json names.
_GPT2_ACTIVATIONS: Mapping[object, str] = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu"}
_CUSTOM_MODEL_NOTES = """\
# - The trainer calls `hidden` and `output_weights`. It concatenates several games into one row, and passes `hidden` an
#   `Attention` that keeps them apart, so any other layer that mixes tokens must reset where `positions` is 0.
#   Or delete both methods, set loss.probe = 0 and write any causal `forward(input_ids)`, which gets one game per row.
# - With model.eviction, `hidden` gets the `features` of `AnnotatedTokens` in place of ids, with the registers first.
# - On a CPU, the norms, activations and attention that you leave unchanged train with fast kernels.
"""


class TransformerFamily(ModelFamily[TransformerSettings, TransformerTrainingSettings]):
    name = "transformer"
    settings_class = TransformerTrainingSettings
    config_class_name = "TransformerConfig"
    model_class_name = "TransformerModel"

    released_hashes = frozenset(
        {
            "b7b6bfe3c0265327d6fa9f616fb16a78b5d2375dd868f7523e0c47d7dbe7204d",  # 0.1.0
            "9374397a1b57fc9a4f6b2a356a98671c34ce621aff97da1b91324a9f9414ebd8",  # commit 15a9f7a
            "55c73b0c385a2b7cf1b0fd2dd2c180592144093cf428eecb734291ee3bb8198e",  # commit ecedccf
            "4598311330f485d147aa19ac0e6ee38f6181aa53f8b71264108fa570262c322c",  # submissions/record-transformer
        }
    )
    max_values: ClassVar[Mapping[str, int]] = {"model.context": 131_072}
    # Wherever `context` or `share_squares` matters, it changes the shape of a tensor, which is compared separately.
    changeable_model_keys = frozenset({"dropout", "init", "context", "share_squares"})
    config_argument_names: ClassVar[Mapping[str, str]] = {"context": "n_ctx", "share_squares": "pair_start"}
    solver_keys = ("model.feed_forward",)  # the preset's width and heads decide the solver's head size
    custom_model_notes = _CUSTOM_MODEL_NOTES

    # Settings

    def estimate_cost(self, model_settings: TransformerSettings, vocabulary: Vocabulary) -> ModelCost:
        return estimate_cost(model_settings, vocabulary)

    def validate_settings(self, settings: TransformerTrainingSettings) -> None:
        super().validate_settings(settings)
        require(
            not settings.model.eviction or settings.tokenizer.name in MOVE_LENGTHS,
            f"model.eviction needs one of the tokenizers {', '.join(MOVE_LENGTHS)}, not {settings.tokenizer.name}.",
        )

    def list_applicability_rules(
        self, settings: TransformerTrainingSettings, has_data: bool
    ) -> list[ApplicabilityRule]:
        has_whole_moves = settings.tokenizer.has_whole_moves
        is_factored = settings.model.is_factored(settings.tokenizer)
        rules = [
            (True, "tokenizer.setups", "only the board family uses it, and this model is a transformer"),
            (not has_whole_moves, "model.share_squares", "the tokenizer is not uci or piece-uci"),
            (is_factored, "model.share_squares", "model.eviction already shares the embeddings of squares"),
            (is_factored, "model.tied", "with model.eviction, whole moves have a factored output layer"),
            (settings.model.positions != "rope", "model.rope_fraction", "model.positions is not rope"),
            (not settings.model.eviction, "loss.eviction", "model.eviction is false"),
            (
                not settings.loss.probe,
                "batch.positions",
                "a transformer uses it only for its probe, and loss.probe is 0",
            ),
            (not settings.loss.mass, "batch.emphasis", "a transformer uses it only to weight loss.mass, which is 0"),
            (not settings.loss.mass, "loss.human_emphasis", "it weights loss.mass, which is 0"),
        ]
        for key in ("loss.end_token", "loss.human_emphasis"):
            rules.append((not has_data, key, "it applies to real games, and there is no --data"))
            rules.append((not settings.data.human, key, "it applies to real games, and data.human is 0"))
        return [ApplicabilityRule(condition, (key,), reason) for condition, key, reason in rules]

    def scale_settings(self, model_settings: TransformerSettings, layer_count: int, width: int) -> TransformerSettings:
        # A narrower model keeps the head size, and a wider one keeps the number of heads.
        target_size = min(_MAX_TARGET_HEAD_SIZE, max(model_settings.width, width) / model_settings.heads)
        head_sizes = [size for size in _HEAD_SIZES if width % size == 0]
        deviations = {size: abs(math.log(size / target_size)) for size in head_sizes}
        gpu_sizes = [
            size for size in head_sizes if size % GPU_SIZE_MULTIPLE == 0 and deviations[size] < _MAX_GPU_DEVIATION
        ]
        head_size = min(gpu_sizes or head_sizes, key=deviations.__getitem__)
        expansion = 8 / 3 if model_settings.activation == "swiglu" else 4
        return replace(
            model_settings,
            layers=layer_count,
            width=width,
            heads=width // head_size,
            feed_forward=round(expansion * width),
        )

    def list_matrix_sizes(self, model_settings: TransformerSettings) -> list[int]:
        return [*super().list_matrix_sizes(model_settings), model_settings.width // model_settings.heads]

    # Models

    def get_config_arguments(self, model_settings: TransformerSettings, vocabulary: Vocabulary) -> dict[str, object]:
        pair_start = vocabulary.tokens.index("a1b1") if model_settings.has_square_embeddings(vocabulary) else 0
        has_separator = model_settings.eviction and not vocabulary.has_whole_moves
        return {
            "n_ctx": model_settings.context,
            "tags": vocabulary.tag_count,
            "pair_start": pair_start,
            "separator_id": vocabulary.tokens.index(vocabulary.separator) if has_separator else 0,
            "move_length": MOVE_LENGTHS[vocabulary.name] if has_separator else 0,
        }

    def recognizes_model(self, model: "PreTrainedModel") -> bool:
        return hasattr(model, "hidden") and hasattr(model, "output_weights")

    def measure_flop_rates(self, model: "PreTrainedModel", vocabulary: Vocabulary) -> FlopRates:
        """Measure `hidden` if there is one, since such a model's `forward` need not compute every token's logits."""
        from tinychess.models.flop_counting import build_history_ids, count_flops
        from tinychess.models.transformer.training_path import prepare_sample_inputs

        if not self.recognizes_model(model):
            return super().measure_flop_rates(model, vocabulary)
        ids = build_history_ids(model.config, vocabulary)
        with count_flops() as counter:
            model.hidden(*prepare_sample_inputs(model, ids[0], [ids.numel()]))
        output_flops = 2 * model.output_weights().numel()
        return FlopRates(per_token=counter.get_total_flops() / ids.numel() + output_flops)

    def build_objective(
        self, model: "PreTrainedModel", move_encoder: "MoveEncoder", settings: TransformerTrainingSettings
    ) -> "TransformerObjective":
        from tinychess.models.transformer.objective import TransformerObjective

        return TransformerObjective(model, move_encoder, settings)

    def list_training_paths(self, model: "PreTrainedModel") -> list["TrainingPath"]:
        from tinychess.models.transformer.training_path import PACKED_PATH

        paths = super().list_training_paths(model)
        return [*paths, PACKED_PATH] if self.recognizes_model(model) else paths

    def build_engine(
        self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", *, use_kernels: bool = True
    ) -> "InferenceEngine":
        from tinychess.models.transformer.engine import TransformerEngine
        from tinychess.models.transformer.eviction import get_evictor
        from tinychess.models.transformer.eviction_engine import EvictionEngine

        return (EvictionEngine if get_evictor(model) else TransformerEngine)(model, tokenizer)

    def convert_external_weights(self, weights: dict[str, "Tensor"], model: "PreTrainedModel") -> dict[str, "Tensor"]:
        from tinychess.models.transformer.gpt2 import convert_gpt2_weights, is_gpt2_checkpoint

        if not is_gpt2_checkpoint(weights):
            return weights
        return convert_gpt2_weights(weights, model.config.vocab_size, model.config.n_ctx)

    def convert_external_config(self, config: Mapping[str, object]) -> Mapping[str, object]:
        if "n_head" not in config:
            return config
        activation = config.get("activation_function", "gelu_new")
        return {"heads": config["n_head"], "activation": _GPT2_ACTIVATIONS.get(activation, activation)}

    # The model card

    def describe_architecture(self, settings: TransformerTrainingSettings) -> str:
        model = settings.model
        description = (
            f"A decoder-only transformer of {model.layers} layers, width {model.width} and {model.heads} heads, "
            f"with a context of {model.context} tokens."
        )
        if model.eviction:
            description += (
                " Its softmax attention is selective: 32 learned register tokens precede a game, and a learned score "
                "lets each move hide registers and earlier moves from all later tokens."
            )
        return description

    def describe_training_methods(self, settings: TransformerTrainingSettings) -> list[str]:
        if not (settings.model.eviction and settings.loss.eviction):
            return []
        return [
            "Labels from the rules taught it what to hide: for a piece that moves or is captured, that piece's last "
            "move, or its register if it had not moved."
        ]

    def describe_token_embedding(self, settings: TransformerTrainingSettings) -> str:
        if not (settings.tokenizer.tag_count and settings.model.has_square_embeddings(settings.tokenizer)):
            return ""
        return (
            "a token a move, whose embedding is the sum of the move's, its squares' and that of the piece and marks "
            "in the prompt"
        )


FAMILY = TransformerFamily()

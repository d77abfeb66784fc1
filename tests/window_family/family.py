from dataclasses import dataclass, field

from tinychess.models.base import FlopRates, ModelCost, ModelFamily, count_linear_parameters
from tinychess.models.settings import LossSettings, ModelSettings, TrainingSettings
from tinychess.tokenizers.vocabulary import CUSTOM_TOKENIZER


@dataclass(frozen=True, kw_only=True)
class WindowSettings(ModelSettings):
    family: str = "window"
    window: int = 4


@dataclass(frozen=True, kw_only=True)
class WindowLossSettings(LossSettings):
    label_smoothing: float = 0.0


@dataclass(frozen=True, kw_only=True)
class WindowTrainingSettings(TrainingSettings):
    model: WindowSettings
    loss: WindowLossSettings = field(default_factory=WindowLossSettings)


class WindowFamily(ModelFamily):
    name = "window"
    settings_class = WindowTrainingSettings
    config_class_name = "WindowConfig"
    model_class_name = "WindowModel"
    tokenizer_names = ("square-pair", CUSTOM_TOKENIZER)

    def estimate_cost(self, model_settings, vocabulary):
        width = model_settings.width
        block_count = count_linear_parameters(width, model_settings.feed_forward)
        block_count += count_linear_parameters(model_settings.feed_forward, width)
        linear_count = count_linear_parameters(model_settings.window * width, width)
        linear_count += model_settings.layers * block_count + count_linear_parameters(width, vocabulary.size)
        bias_count = width + model_settings.layers * (model_settings.feed_forward + width) + vocabulary.size
        return ModelCost(
            parameter_count=vocabulary.size * width + linear_count,
            embedding_parameter_count=vocabulary.size * width,
            flop_rates=FlopRates(per_token=2 * (linear_count - bias_count)),
        )

    def build_objective(self, model, move_encoder, settings):
        from window_family.objective import WindowObjective

        return WindowObjective(model, move_encoder, settings)

    def describe_architecture(self, settings):
        return f"An MLP over the last {settings.model.window} tokens, with {settings.model.layers} residual blocks."


FAMILY = WindowFamily()

"""Counting a custom model's FLOPs by running it under torch's FlopCounterMode."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tinychess.errors import ConfigError
from tinychess.models.base import FlopRates, count_history_tokens
from tinychess.models.building import build_model
from tinychess.models.registry import Family
from tinychess.models.settings import ModelSettings
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils import custom_code

_MAX_ALLOCATED_PARAMETERS = 20_000_000  # a larger model is first tried on the meta device, without weights


@contextmanager
def count_flops() -> Iterator[FlopCounterMode]:
    """Yield a counter. The fused attention and RNN kernels are disabled, since it has no formula for them on a CPU."""
    was_mkldnn_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        # nn.MultiheadAttention uses such a kernel unless gradients are enabled.
        with sdpa_kernel(SDPBackend.MATH), torch.enable_grad(), FlopCounterMode(display=False) as counter:
            yield counter
    finally:
        torch.backends.mkldnn.enabled = was_mkldnn_enabled


def build_history_ids(config: object, vocabulary: Vocabulary) -> Tensor:
    """Return (1, token_count) arbitrary token ids, as many as the history at `COST_PLY` has."""
    token_count = count_history_tokens(vocabulary, getattr(config, "n_ctx", None))
    return torch.arange(token_count)[None] % vocabulary.output_size


def _measure_on_device(family: Family, model_settings: ModelSettings, vocabulary: Vocabulary, device: str) -> FlopRates:
    with torch.random.fork_rng(devices=[]), torch.device(device), custom_code.translate_user_errors("model.py"):
        torch.default_generator.manual_seed(0)  # the count can depend on the weights, through a router
        return family.measure_flop_rates(build_model(model_settings, vocabulary).eval(), vocabulary)


def measure_custom_flop_rates(
    family: Family, model_settings: ModelSettings, vocabulary: Vocabulary, parameter_count: int
) -> FlopRates:
    if parameter_count > _MAX_ALLOCATED_PARAMETERS:
        with suppress(ConfigError, RuntimeError):  # the meta device cannot run code that depends on a tensor's values
            return _measure_on_device(family, model_settings, vocabulary, "meta")
    return _measure_on_device(family, model_settings, vocabulary, "cpu")

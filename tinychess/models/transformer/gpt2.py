"""Convert GPT-2's published weights to the keys and layout of `TransformerModel`."""

from collections.abc import Mapping

import torch
from torch import Tensor

_KEY_REPLACEMENTS = {
    "transformer.": "",
    "wte.": "embedding.",
    "wpe.": "place.",
    "ln_f.": "final_norm.",
    "h.": "blocks.",
    "ln_1.": "attention_norm.",
    "ln_2.": "feed_forward_norm.",
    "attn.c_attn.": "qkv.",
    "attn.c_proj.": "out.",
    "mlp.c_fc.": "up.",
    "mlp.c_proj.": "down.",
}
_IGNORED_SUFFIXES = (".attn.bias", ".attn.masked_bias", "lm_head.weight")  # the causal masks and the tied head


def is_gpt2_checkpoint(weights: Mapping[str, Tensor]) -> bool:
    return any(key.endswith("wte.weight") for key in weights)


def convert_gpt2_weights(weights: Mapping[str, Tensor], vocab_size: int, context: int) -> dict[str, Tensor]:
    """Initialise new tokens to the mean embedding, and drop the position embeddings after `context`."""
    converted = {}
    for key, tensor in weights.items():
        if key.endswith(_IGNORED_SUFFIXES):
            continue
        for old, new in _KEY_REPLACEMENTS.items():
            key = key.replace(old, new)
        # GPT-2 stores a linear layer's weight as (inputs, outputs).
        converted[key] = tensor.T if key.startswith("blocks.") and tensor.ndim == 2 else tensor
    embedding = converted["embedding.weight"]
    new_token_count = max(0, vocab_size - len(embedding))
    converted["embedding.weight"] = torch.cat([embedding, embedding.mean(0).expand(new_token_count, -1)])
    converted["place.weight"] = converted["place.weight"][:context]
    return converted

# SPDX-License-Identifier: MIT
"""A decoder-only transformer: GPT-2 by default, with options for RoPE, SwiGLU, RMS norm and an untied head."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

SQUARE_COUNT = 64
ROPE_BASE = 10000.0
IGNORED_LABEL = -100  # transformers' label for a token that has no loss


class TransformerConfig(PretrainedConfig):
    model_type = "tinychess-transformer"

    def __init__(
        self,
        vocab_size: int = 73,
        n_outputs: int = 73,
        n_ctx: int = 256,
        width: int = 64,
        layers: int = 4,
        heads: int = 4,
        feed_forward: int = 256,
        positions: str = "learned",  # or rope
        activation: str = "gelu",  # or swiglu, relu2
        norm: str = "layer",  # or rms
        biases: str = "all",  # or no-qkv, none
        tied: bool = True,
        dropout: float = 0.0,
        init: str = "gpt2",  # or unit: activations start near 1, which suits Muon
        pair_start: int = 0,  # if not 0: from this id, 64 x 63 tokens name two squares and share their embeddings
        tags: int = 0,  # if not 0: an id is token + vocab_size x tag, and their embeddings are added
        **kwargs: Any,
    ) -> None:
        self.vocab_size = vocab_size
        self.n_outputs = n_outputs
        self.n_ctx = n_ctx
        self.width = width
        self.layers = layers
        self.heads = heads
        self.feed_forward = feed_forward
        self.positions = positions
        self.activation = activation
        self.norm = norm
        self.biases = biases
        self.tied = tied
        self.dropout = dropout
        self.init = init
        self.pair_start = pair_start
        self.tags = tags
        super().__init__(**{"num_hidden_layers": layers, "use_cache": False, "tie_word_embeddings": False} | kwargs)

    @property
    def hidden_size(self) -> int:
        return self.width


def apply_rotary_embedding(x: Tensor, rotary_embedding: Tensor) -> Tensor:
    """Apply RoPE to x, (rows, tokens, heads, head size). Channel i is paired with channel i + head size / 2."""
    low, high = x.chunk(2, -1)
    cos, sin = rotary_embedding[:, :, None].to(x.dtype).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Attention:
    """Multi-head attention. `mask` is (rows, 1, queries, keys), or None for a causal mask.

    The blocks take it as an argument, so that training can pack several games into a row, and play can cache keys.
    """

    def __init__(self, mask: Tensor | None = None) -> None:
        self.mask = mask

    def __call__(self, layer: int, qkv: Tensor, turn: Tensor | None, dropout: float) -> Tensor:
        """Map `qkv`, (rows, tokens, 3, heads, head size), to (rows, tokens, width). `turn` is the rotary embedding."""
        query, key, value = qkv.unbind(2)
        if turn is not None:
            query = apply_rotary_embedding(query, turn)
            key = apply_rotary_embedding(key, turn)
        output = self.compute_attention(
            layer, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), dropout
        )
        return output.transpose(1, 2).flatten(2)

    def compute_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """The inputs and the result are (rows, heads, tokens, head size)."""
        return functional.scaled_dot_product_attention(query, key, value, self.mask, dropout, self.mask is None)


class RecordingAttention(Attention):
    """Unfused attention for `output_attentions`. It keeps each layer's weights, (rows, heads, queries, keys)."""

    def __init__(self, mask: Tensor | None) -> None:
        super().__init__(mask)
        self.weights: list[Tensor] = []

    def compute_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        scores = query @ key.mT * query.shape[-1] ** -0.5
        mask = torch.ones_like(scores, dtype=torch.bool).tril() if self.mask is None else self.mask
        self.weights.append(scores.masked_fill(~mask, -torch.inf).softmax(-1))
        return functional.dropout(self.weights[-1], dropout) @ value


def apply_gelu(x: Tensor) -> Tensor:
    # GPT-2 uses the tanh form. In bf16 the exact form is equal to it within rounding, and faster.
    return functional.gelu(x, approximate={torch.bfloat16: "none"}.get(x.dtype, "tanh"))


def apply_swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


def apply_squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


ACTIVATIONS = {"gelu": apply_gelu, "swiglu": apply_swiglu, "relu2": apply_squared_relu}


def build_norm(config: TransformerConfig) -> nn.Module:
    norm_class = nn.LayerNorm if config.norm == "layer" else nn.RMSNorm
    return norm_class(config.width, eps=1e-5)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        width = config.width
        up_width = config.feed_forward * (2 if config.activation == "swiglu" else 1)
        has_bias = config.biases != "none"
        self.layer = layer
        self.heads = config.heads
        self.activation = config.activation
        self.dropout = config.dropout
        self.attention_norm = build_norm(config)
        self.feed_forward_norm = build_norm(config)
        self.qkv = nn.Linear(width, 3 * width, bias=config.biases == "all")
        self.out = nn.Linear(width, width, bias=has_bias)
        self.up = nn.Linear(width, up_width, bias=has_bias)
        self.down = nn.Linear(config.feed_forward, width, bias=has_bias)

    def forward(self, x: Tensor, attention: Attention, rotary_embedding: Tensor | None) -> Tensor:
        """`x` and the result are (rows, tokens, width)."""
        dropout = self.dropout if self.training else 0.0
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        x = x + functional.dropout(self.out(attention(self.layer, qkv, rotary_embedding, dropout)), dropout)
        hidden = ACTIVATIONS[self.activation](self.up(self.feed_forward_norm(x)))
        return x + functional.dropout(self.down(hidden), dropout)


class TaggedEmbedding(nn.Embedding):
    """Looks up the token of an id that may also carry a tag."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids % self.num_embeddings)


@contextmanager
def record_calls(modules: Iterable[nn.Module]) -> Iterator[list[tuple[Any, ...]]]:
    """Yield a list that receives (module, *inputs) whenever this thread calls one of `modules`."""
    calls: list[tuple[Any, ...]] = []

    def record_call(thread_id: int, module: nn.Module, inputs: tuple[object, ...]) -> None:
        if get_ident() == thread_id:
            calls.append((module, *inputs))

    hooks = [module.register_forward_pre_hook(partial(record_call, get_ident())) for module in set(modules)]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


class TransformerModel(PreTrainedModel, GenerationMixin):
    config_class = TransformerConfig
    _no_split_modules = ["TransformerModel"]  # noqa: RUF012

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # `Trainer` then counts the labels after the shift
        self.embedding = (TaggedEmbedding if config.tags else nn.Embedding)(config.vocab_size, config.width)
        # The embeddings of a move's source square, then those of its target square.
        self.halves = nn.Embedding(2 * SQUARE_COUNT, config.width) if config.pair_start else None
        self.tags = nn.Embedding(config.tags, config.width) if config.tags else None
        # The position embedding.
        self.place = nn.Embedding(config.n_ctx, config.width) if config.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.final_norm = build_norm(config)
        self.head = None if config.tied else nn.Embedding(config.n_outputs, config.width)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        config = self.config
        if isinstance(module, nn.Linear):
            std = 0.02 if config.init == "gpt2" else module.in_features**-0.5
            if any(module is block.out or module is block.down for block in self.blocks):
                std *= (2 * config.layers) ** -0.5  # that many branches add to the residual stream
            nn.init.normal_(module.weight, std=std)
        elif isinstance(module, nn.Embedding):
            # An embedding starts small if it also computes the logits, or if most of its rows are rare.
            is_small = module is self.head or (module is self.embedding and (config.tied or config.pair_start))
            nn.init.normal_(module.weight, std=0.02 if config.init == "gpt2" or is_small else 0.7)
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
            nn.init.ones_(module.weight)
        bias = getattr(module, "bias", None)
        if bias is not None:
            nn.init.zeros_(bias)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        if self.tags is None:
            x = self.embedding(ids)
        else:
            tag_ids = ids // self.config.vocab_size
            ids = ids % self.config.vocab_size
            x = self.embedding(ids) + self.tags(tag_ids)
        if self.halves is None:
            return x
        pair_indices = ids - self.config.pair_start
        is_pair = (pair_indices >= 0) & (pair_indices < SQUARE_COUNT * (SQUARE_COUNT - 1))
        pair_indices = torch.where(is_pair, pair_indices, 0)
        sources = pair_indices // (SQUARE_COUNT - 1)
        targets = pair_indices % (SQUARE_COUNT - 1)
        targets = targets + (targets >= sources)  # no token has its source as its target
        return x + (self.halves(sources) + self.halves(SQUARE_COUNT + targets)) * is_pair[..., None]

    def compute_rotary_embedding(self, positions: Tensor) -> Tensor:
        """Return (rows, tokens, head size): the cosines, then the sines."""
        # The frequencies are not a buffer, because transformers 5 loads an unsaved buffer as uninitialised memory.
        frequency_count = self.config.width // self.config.heads // 2
        exponents = torch.arange(frequency_count, device=positions.device) / frequency_count
        angles = positions[..., None] * ROPE_BASE**-exponents
        return torch.cat([angles.cos(), angles.sin()], -1)

    def hidden(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Return (rows, tokens, width). `positions` is each token's index in its game, and is under `n_ctx`."""
        x = self.embed_tokens(ids)
        if self.place is None:
            rotary_embedding = self.compute_rotary_embedding(positions)
        else:
            rotary_embedding = None
            x = x + self.place(positions)
        x = functional.dropout(x, self.config.dropout, self.training)
        for block in self.blocks:
            x = block(x, attention, rotary_embedding)
        return self.final_norm(x)

    def output_weights(self) -> Tensor:
        """Return the (n_outputs, width) matrix that maps the result of `hidden` to logits."""
        return self.embedding.weight[: self.config.n_outputs] if self.head is None else self.head.weight

    def compute_causal_loss(
        self, logits: Tensor, labels: Tensor, attention_mask: Tensor | None, label_count: Tensor | int | None
    ) -> Tensor:
        """Sum the next-token cross-entropy, and divide by `label_count`, by default the number of scored labels."""
        targets = labels[:, 1:] % self.config.vocab_size  # an output id has no tag
        is_scored = (labels[:, 1:] != IGNORED_LABEL) & (targets < self.config.n_outputs)  # ratings are inputs only
        if attention_mask is not None:
            is_scored &= (attention_mask[:, :-1] != 0) & (attention_mask[:, 1:] != 0)
        total = functional.cross_entropy(logits[:, :-1][is_scored].float(), targets[is_scored], reduction="sum")
        return total / (is_scored.sum().clamp(min=1) if label_count is None else label_count)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int = 0,
        *,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **_: object,
    ) -> CausalLMOutput:
        """Return logits for the last `logits_to_keep` tokens, or all if 0. Only the last `n_ctx` tokens are read."""
        config = self.config
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        return_dict = config.return_dict if return_dict is None else return_dict
        if labels is not None and labels.shape[1] > config.n_ctx:
            raise ValueError(f"labels has {labels.shape[1]} tokens, over n_ctx={config.n_ctx}. Use truncation=True.")

        ids = input_ids[:, -config.n_ctx :]
        indices = torch.arange(ids.shape[1], device=ids.device)
        if attention_mask is None:
            mask = None
            positions = indices[None]
        else:
            is_token = attention_mask[:, -config.n_ctx :] != 0
            # Padding attends to itself, so that no row of the softmax is empty.
            mask = (is_token[:, None, None] & (indices[:, None] > indices)) | (indices[:, None] == indices)
            positions = (is_token.long().cumsum(1) - 1).clamp(min=0)
        attention = RecordingAttention(mask) if output_attentions else Attention(mask)
        with record_calls(self.blocks if output_hidden_states else ()) as block_calls:
            hidden = self.hidden(ids, positions, attention)

        logits = functional.linear(hidden[:, -logits_to_keep:] if labels is None else hidden, self.output_weights())
        loss = None if labels is None else self.compute_causal_loss(logits, labels, attention_mask, num_items_in_batch)
        output = CausalLMOutput(
            loss=loss,
            logits=logits,
            hidden_states=(*(x for _, x, *_ in block_calls), hidden) if output_hidden_states else None,
            attentions=tuple(attention.weights) if isinstance(attention, RecordingAttention) else None,
        )
        return output if return_dict else output.to_tuple()

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: object
    ) -> dict[str, object]:
        flags = {name: options.get(name) for name in ("output_hidden_states", "output_attentions")}
        return {"input_ids": input_ids, "attention_mask": attention_mask, "logits_to_keep": 1, **flags}

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embedding

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embedding = value

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *_: object, **__: object) -> nn.Embedding:
        if new_num_tokens not in (None, self.config.vocab_size):
            raise ValueError(f"Cannot resize to {new_num_tokens} tokens: vocab_size={self.config.vocab_size} is fixed.")
        return self.embedding

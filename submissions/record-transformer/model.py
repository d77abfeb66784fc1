# SPDX-License-Identifier: MIT
"""A decoder-only transformer: GPT-2 by default, with options for RoPE, SwiGLU, RMS norm and an untied head.

With `eviction`, it also learns which earlier tokens its attention may no longer see. No code here defines what a move
does or which tokens become obsolete: all knowledge of the game is in the parameters.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

SQUARE_COUNT = 64
ROPE_BASE = 10000.0
IGNORED_LABEL = -100  # transformers' label for a token that has no loss

# A whole-move vocabulary has a token for each pair of squares, then groups of four tokens that differ in a promotion.
PAIR_COUNT = SQUARE_COUNT * (SQUARE_COUNT - 1)
GROUP_COUNT = 44
GROUP_SIZE = 4
PART_COUNT = 2 * SQUARE_COUNT + GROUP_COUNT + GROUP_SIZE + 1  # see `split_move_ids`
PART_RANK = 4  # the output vectors of each part
MOVE_EMBEDDING_SIZE = 16

REGISTER_COUNT = 32  # learned tokens that precede every game
EVICTION_SIZE = 64  # of a query or a key
EVICTION_BIAS = -5.0  # so that nothing is evicted before training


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
        rope_fraction: float = 1.0,  # of a head's channels; the others have no position encoding
        eviction: bool = False,
        separator_id: int = 0,  # with eviction, the token that ends a move; 0 if every move is one token
        move_length: int = 0,  # the maximum number of tokens before a separator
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
        self.rope_fraction = rope_fraction
        self.eviction = eviction
        self.separator_id = separator_id
        self.move_length = move_length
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


def split_move_ids(ids: Tensor, pair_start: int) -> Tensor:
    """Return (..., 2): two parts for each whole-move token, so that tokens with a common part can share weights.

    The parts are the source and the target square; or a group and the index in it; or else the last part, twice.
    """
    offsets = ids - pair_start
    sources = offsets // (SQUARE_COUNT - 1)
    targets = offsets % (SQUARE_COUNT - 1)
    targets = targets + (targets >= sources)  # no token has its source as its target
    square_parts = torch.stack([sources, SQUARE_COUNT + targets], -1)
    group_offsets = offsets - PAIR_COUNT
    group_parts = torch.stack([group_offsets // GROUP_SIZE, GROUP_COUNT + group_offsets % GROUP_SIZE], -1)
    parts = torch.where(offsets[..., None] < PAIR_COUNT, square_parts, 2 * SQUARE_COUNT + group_parts)
    is_move = (offsets >= 0) & (group_offsets < GROUP_COUNT * GROUP_SIZE)
    return torch.where(is_move[..., None], parts, PART_COUNT - 1)


class FactoredHead(nn.Module):
    """A whole-move token's output vector is a weighted sum of the vectors of its two parts and one shared vector."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.pair_start = config.pair_start
        self.vectors = nn.Embedding(PART_COUNT * PART_RANK + 1, config.width)
        self.coefficients = nn.Embedding(config.n_outputs, 2 * PART_RANK + 1)

    def list_vector_indices(self) -> Tensor:
        """Return the index in `vectors` of each of `coefficients`."""
        ids = torch.arange(self.coefficients.num_embeddings, device=self.vectors.weight.device)
        first_indices = PART_RANK * split_move_ids(ids, self.pair_start)
        indices = first_indices[..., None] + torch.arange(PART_RANK, device=ids.device)
        return functional.pad(indices.flatten(1), (0, 1), value=PART_COUNT * PART_RANK)

    @property
    def weight(self) -> Tensor:
        """(n_outputs, width)"""
        indices = self.list_vector_indices()
        coefficients = self.coefficients.weight
        return functional.embedding_bag(indices, self.vectors.weight, mode="sum", per_sample_weights=coefficients)


class AnnotatedTokens(NamedTuple):
    """Each row is the registers and then a game. A register counts as a move of one token."""

    features: Tensor  # (rows, tokens, features): the token's id, then rows of the tables of `Evictor`
    is_move_end: Tensor  # (rows, tokens)
    is_header: Tensor  # (rows, tokens): BOS, ratings and padding, which belong to no move


class Evictions(NamedTuple):
    logits: Tensor  # (rows, moves, registers + moves): above 0, the move evicts that register or earlier move
    move_ends: Tensor  # (rows, registers + moves): the index of each one's last token, or the token count if none


def find_true_columns(mask: Tensor, count: int) -> Tensor:
    """Return (rows, count): the columns in which each row of `mask` is true, padded with the number of columns."""
    row_count, column_count = mask.shape
    columns = torch.arange(column_count, device=mask.device).expand(row_count, -1)
    ranks = torch.where(mask, mask.long().cumsum(1) - 1, count)
    return torch.full((row_count, count + 1), column_count, device=mask.device).scatter(1, ranks, columns)[:, :count]


class Evictor(nn.Module):
    """Selective attention: a move can evict registers and earlier moves, which no later token then attends to.

    A move is represented by its last token, whose embedding therefore includes those of the move's other tokens.
    """

    # The rows of both tables: no feature, the parity of the move count, the registers, then the contents of a move.
    FIRST_PARITY_ROW = 1
    FIRST_REGISTER_ROW = 3
    FIRST_CONTENT_ROW = FIRST_REGISTER_ROW + REGISTER_COUNT

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        content_count = config.move_length * config.vocab_size if config.separator_id else PART_COUNT + config.tags
        self.features = nn.Embedding(self.FIRST_CONTENT_ROW + content_count, config.width)
        self.queries_and_keys = nn.Embedding(self.FIRST_CONTENT_ROW + content_count, 2 * EVICTION_SIZE)

    def list_earlier_token_rows(self, ids: Tensor, is_boundary: Tensor) -> Tensor:
        """Return (rows, tokens, move_length): a row for each earlier token of the same move, by its id and offset."""
        columns = torch.arange(ids.shape[1], device=ids.device)
        earlier_boundary_counts = is_boundary.long().cumsum(1) - is_boundary.long()
        starts = functional.pad(1 + find_true_columns(is_boundary, ids.shape[1]), (1, 0))
        move_starts = starts.gather(1, earlier_boundary_counts)
        offsets = torch.arange(self.config.move_length, device=ids.device)
        earlier_columns = move_starts[..., None] + offsets
        earlier_ids = ids.gather(1, earlier_columns.flatten(1).clamp(max=ids.shape[1] - 1)).view_as(earlier_columns)
        table_rows = self.FIRST_CONTENT_ROW + offsets * self.config.vocab_size + earlier_ids
        return table_rows * (earlier_columns < columns[:, None])

    def classify_tokens(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return masks of the tokens that end a move, and of those that belong to no move."""
        config = self.config
        is_header = (ids < (config.separator_id or config.pair_start)) | (ids >= config.n_outputs)
        return (ids == config.separator_id if config.separator_id else ~is_header), is_header

    def annotate_tokens(self, tagged_ids: Tensor) -> AnnotatedTokens:
        """Each row of `tagged_ids` is one game. It is split into moves by the tokenizer's grammar alone."""
        config = self.config
        ids = tagged_ids % config.vocab_size
        is_move_end, is_header = self.classify_tokens(ids)
        if config.separator_id:
            content_rows = self.list_earlier_token_rows(ids, is_move_end | is_header)
        else:
            content_rows = self.FIRST_CONTENT_ROW + split_move_ids(ids, config.pair_start)
        if config.tags:
            tag_rows = self.FIRST_CONTENT_ROW + PART_COUNT + tagged_ids // config.vocab_size
            content_rows = torch.cat([content_rows, tag_rows[..., None]], 2)
        parity_rows = self.FIRST_PARITY_ROW + is_move_end.long().cumsum(1) % 2
        features = torch.cat([ids[..., None], parity_rows[..., None], content_rows], 2)
        register_rows = self.FIRST_REGISTER_ROW + torch.arange(REGISTER_COUNT, device=ids.device)
        register_features = functional.pad(register_rows[:, None], (1, features.shape[2] - 2))
        features = torch.cat([register_features.expand(ids.shape[0], -1, -1), features], 1)
        padding = REGISTER_COUNT, 0
        return AnnotatedTokens(
            features, functional.pad(is_move_end, padding, value=True), functional.pad(is_header, padding)
        )

    def score_evictions(self, tokens: AnnotatedTokens, move_count: int | None = None) -> Evictions:
        """`move_count` is at least the number of moves in any row. Without it, a GPU waits for that number."""
        _, token_count, feature_count = tokens.features.shape
        key_count = int(tokens.is_move_end.sum(1).max()) if move_count is None else REGISTER_COUNT + move_count
        move_ends = find_true_columns(tokens.is_move_end, key_count)
        end_columns = move_ends.clamp(max=token_count - 1)[..., None].expand(-1, -1, feature_count)
        table_rows = tokens.features.gather(1, end_columns)[..., 1:]
        queries, keys = self.queries_and_keys(table_rows).sum(2).chunk(2, -1)
        logits = queries[:, REGISTER_COUNT:] @ keys.mT * EVICTION_SIZE**-0.5 + EVICTION_BIAS
        return Evictions(logits, move_ends)

    def find_expiries(self, tokens: AnnotatedTokens, evictions: Evictions) -> Tensor:
        """Return (rows, tokens): the index of the last token that attends to each token, or the token count.

        That is the end of the first move that evicts it; or, for all but a move's last token, the end of its own move.
        """
        token_count = tokens.features.shape[1]
        key_count = evictions.move_ends.shape[1]
        key_indices = torch.arange(key_count, device=evictions.logits.device)
        query_indices = key_indices[REGISTER_COUNT:, None]
        is_evicted = (evictions.logits > 0) & (query_indices > key_indices)
        # The index `key_count` stands for no move. The padding covers a game with no moves, and an unfinished move.
        distances_from_end = functional.pad(is_evicted * (key_count - query_indices).float(), (0, 1, 0, 1))
        evicting_moves = key_count - distances_from_end.amax(1).long()
        move_ends = find_true_columns(tokens.is_move_end, key_count + 1)
        move_expiries = move_ends.gather(1, evicting_moves)
        move_indices = tokens.is_move_end.long().cumsum(1) - tokens.is_move_end.long()
        expiries = torch.where(
            tokens.is_move_end, move_expiries.gather(1, move_indices), move_ends.gather(1, move_indices)
        )
        return expiries.masked_fill(tokens.is_header, token_count)


def build_eviction_mask(expiries: Tensor) -> Tensor:
    """Return the causal attention mask, (rows, 1, queries, keys), that hides each key after its expiry."""
    indices = torch.arange(expiries.shape[1], device=expiries.device)
    return (indices[:, None] >= indices) & (indices[:, None] <= expiries[:, None, None])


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
        is_factored = config.eviction and config.pair_start  # the parts of a whole move then hold most of its weights
        embedding_size = MOVE_EMBEDDING_SIZE if is_factored else config.width
        self.embedding = (TaggedEmbedding if config.tags else nn.Embedding)(config.vocab_size, embedding_size)
        self.projection = nn.Linear(embedding_size, config.width, bias=False) if is_factored else None
        self.evictor = Evictor(config) if config.eviction else None
        # The embeddings of a move's source square, then those of its target square.
        self.halves = nn.Embedding(2 * SQUARE_COUNT, config.width) if config.pair_start and not is_factored else None
        self.tags = nn.Embedding(config.tags, config.width) if config.tags and not is_factored else None
        # The position embedding.
        self.place = nn.Embedding(config.n_ctx, config.width) if config.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.final_norm = build_norm(config)
        self.head: FactoredHead | nn.Embedding | None = None
        if is_factored:
            self.head = FactoredHead(config)
        elif not config.tied:
            self.head = nn.Embedding(config.n_outputs, config.width)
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
            is_output = module is self.head or module is getattr(self.head, "vectors", None)
            is_small = is_output or (module is self.embedding and (config.tied or config.pair_start))
            std = 0.02 if config.init == "gpt2" or is_small else 0.7
            nn.init.normal_(
                module.weight, std=0.2 if module is getattr(self.evictor, "queries_and_keys", None) else std
            )
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
            nn.init.ones_(module.weight)
        bias = getattr(module, "bias", None)
        if bias is not None:
            nn.init.zeros_(bias)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """With eviction, `ids` is the `features` of `AnnotatedTokens`."""
        if self.evictor is not None:
            x = self.embedding(ids[..., 0])
            x = x if self.projection is None else self.projection(x)
            return self.evictor.features(ids[..., 1:]).sum(-2) + x
        if self.tags is None:
            x = self.embedding(ids)
        else:
            tag_ids = ids // self.config.vocab_size
            ids = ids % self.config.vocab_size
            x = self.embedding(ids) + self.tags(tag_ids)
        if self.halves is None:
            return x
        parts = split_move_ids(ids, self.config.pair_start)
        is_pair = parts[..., :1] < SQUARE_COUNT
        return x + self.halves(parts * is_pair).sum(-2) * is_pair

    def compute_rotary_embedding(self, positions: Tensor) -> Tensor:
        """Return (rows, tokens, head size): the cosines, then the sines."""
        # The frequencies are not a buffer, because transformers 5 loads an unsaved buffer as uninitialised memory.
        frequency_count = self.config.width // self.config.heads // 2
        exponents = torch.arange(frequency_count, device=positions.device) / frequency_count
        angles = positions[..., None] * (ROPE_BASE**-exponents * (exponents < self.config.rope_fraction))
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

    def prepare_rows(self, ids: Tensor, is_token: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the inputs and positions for `hidden`, and the attention mask. `is_token` is false for padding."""
        mask = None
        if self.evictor is not None:
            if is_token is not None:
                ids = ids.masked_fill(~is_token, self.config.pad_token_id)
                is_token = functional.pad(is_token, (REGISTER_COUNT, 0), value=True)
            tokens = self.evictor.annotate_tokens(ids)
            evictions = self.evictor.score_evictions(tokens, ids.shape[1])
            mask = build_eviction_mask(self.evictor.find_expiries(tokens, evictions))
            ids = tokens.features
        indices = torch.arange(ids.shape[1], device=ids.device)
        if is_token is None:
            return ids, indices[None], mask
        # Padding attends to itself, so that no row of the softmax is empty.
        padding_mask = (is_token[:, None, None] & (indices[:, None] > indices)) | (indices[:, None] == indices)
        positions = (is_token.long().cumsum(1) - 1).clamp(min=0)
        return ids, positions, padding_mask if mask is None else mask & padding_mask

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
        is_token = None if attention_mask is None else attention_mask[:, -config.n_ctx :] != 0
        inputs, positions, mask = self.prepare_rows(ids, is_token)
        attention = RecordingAttention(mask) if output_attentions else Attention(mask)
        columns = slice(-ids.shape[1], None)  # without any registers
        with record_calls(self.blocks if output_hidden_states else ()) as block_calls:
            hidden = self.hidden(inputs, positions, attention)
        hidden = hidden[:, columns]

        logits = functional.linear(hidden[:, -logits_to_keep:] if labels is None else hidden, self.output_weights())
        loss = None if labels is None else self.compute_causal_loss(logits, labels, attention_mask, num_items_in_batch)
        recorded_weights = attention.weights if isinstance(attention, RecordingAttention) else []
        output = CausalLMOutput(
            loss=loss,
            logits=logits,
            hidden_states=(*(x[:, columns] for _, x, *_ in block_calls), hidden) if output_hidden_states else None,
            attentions=tuple(weights[:, :, columns] for weights in recorded_weights) or None,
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

# SPDX-License-Identifier: MIT
"""A transformer over 64 learned memory slots, which a gated linear recurrence fills from the moves of a game.

- Memory: each move's tokens give an erase gate and two write gates for every slot, and two values. No code here
  defines what a slot means or what a move does.
- Trunk: the slots attend to each other. The attention weight of a pair of slots is a sigmoid of query x key plus a
  linear function of all the slots (the context), times a learned table for each head.
- Heads: two heads score all 64 x 64 pairs, one for legality and one for preference. The best pair is written as the
  tokens from, to, (promotion,) separator.

Activations are (positions, channels, 64 slots). All knowledge of the game is in the parameters.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

SLOT_COUNT = 64
GRID_SIZE = 8
PROMOTION_COUNT = 4
LEGALITY_BIAS = -5.0  # every pair's legality logit before training
MASKED_LOGIT = -1e4  # the logit of a token that the grammar of a move does not allow next
IGNORED_LABEL = -100  # transformers' label for a token that has no loss


class BoardConfig(PretrainedConfig):
    model_type = "tinychess-board"

    def __init__(
        self,
        vocab_size: int = 90,
        n_outputs: int = 90,
        separator_id: int = 4,  # followed by the 64 squares and the 4 promotions
        width: int = 32,
        layers: int = 3,
        heads: int = 8,
        feed_forward: int = 64,
        move_width: int = 128,
        slot_size: int = 16,
        legality_heads: int = 8,
        preference_heads: int = 4,
        strictness: float = 5.0,
        n_ctx: int = 1_000_000,
        head_size: int = 4,
        score_heads: int = 1,
        relative_tables: bool = False,
        value_head: bool = False,
        **kwargs: Any,
    ) -> None:
        self.vocab_size = vocab_size
        self.n_outputs = n_outputs
        self.separator_id = separator_id
        self.width = width
        self.layers = layers
        self.heads = heads
        self.feed_forward = feed_forward
        self.move_width = move_width
        self.slot_size = slot_size
        self.legality_heads = legality_heads
        self.preference_heads = preference_heads
        self.strictness = strictness
        self.n_ctx = n_ctx
        self.head_size = head_size
        self.score_heads = score_heads
        self.relative_tables = relative_tables
        self.value_head = value_head
        super().__init__(**{"num_hidden_layers": layers, "use_cache": False, "tie_word_embeddings": False} | kwargs)

    @property
    def hidden_size(self) -> int:
        return SLOT_COUNT * self.width


def scan_memory(
    gates: Tensor, values: Tensor, initial_state: Tensor, first_moves: Tensor, last_moves: Tensor, span: int
) -> Tensor:
    """Apply `state = state * decay + writes` for each position's moves from first to last, at most `span` of them.

    gates (moves, erase + 2 writes, slots), values (moves, 2, size), initial_state (size, slots).
    """
    move_indices = last_moves[:, None] - torch.arange(span, device=last_moves.device)  # (positions, span), latest first
    is_in_game = (move_indices >= first_moves[:, None])[:, :, None]
    move_indices = move_indices.clamp(min=0)
    gates = gates.float()
    log_decays = functional.logsigmoid(-gates).sum(1)[move_indices] * is_in_game
    cumulative_log_decays = log_decays.cumsum(1)
    later_decays = (cumulative_log_decays - log_decays).exp() * is_in_game
    write_weights = gates[:, 1:].sigmoid()[move_indices] * later_decays[:, :, None]  # (positions, span, 2, slots)
    writes = values[move_indices].flatten(1, 2).mT.float() @ write_weights.flatten(1, 2)
    return writes + cumulative_log_decays[:, -1:].exp() * initial_state


def apply_slot_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return weight @ x + bias[:, None]


def apply_rms_norm(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()


def compute_pair_scores(query: Tensor, key: Tensor, tables: Tensor) -> Tensor:
    """(positions, slots, slots): query x key for each head, weighted by the head's table and summed over heads."""
    query = query.unflatten(1, (tables.shape[0], -1))  # (positions, heads, head size, slots)
    key = key.unflatten(1, (tables.shape[0], -1))
    return (query.mT @ key * tables).sum(1)


def mix_values(weights: Tensor, tables: Tensor, values: Tensor) -> Tensor:
    """Attention in which each head multiplies the shared `weights`, (positions, slots, slots), by its own table."""
    values = values.unflatten(1, (tables.shape[0], -1))  # (positions, heads, head size, slots)
    return (values @ (weights[:, None] * tables)).flatten(1, 2)


def _number_offsets(slot_count: int) -> Tensor:
    """For every pair or triple of slots on a grid, an index that is shared by those that differ only by a shift.

    Triples also share it if they differ by a rotation or a reflection, or by the order of their last two slots.
    """
    slots = torch.cartesian_prod(*[torch.arange(SLOT_COUNT, dtype=torch.int32, device="cpu")] * slot_count).T
    rows = slots[1:] // GRID_SIZE - slots[0] // GRID_SIZE
    columns = slots[1:] % GRID_SIZE - slots[0] % GRID_SIZE
    span = 2 * GRID_SIZE - 1
    if slot_count == 2:
        return (rows * span + columns)[0].unique(return_inverse=True)[1]
    codes = []
    axis_orders = [(rows, columns), (columns, rows)]
    for (first, second), first_sign, second_sign in itertools.product(axis_orders, (1, -1), (1, -1)):
        offsets = first_sign * first * span + second_sign * second
        codes += [offsets[0] * span**2 + offsets[1], offsets[1] * span**2 + offsets[0]]
    return torch.stack(codes).amin(0).unique(return_inverse=True)[1]


_OFFSET_INDICES: dict[tuple[int, str], Tensor] = {}


def get_offset_indices(slot_count: int, device: str = "cpu") -> Tensor:
    """The index of a relative position encoding over the grid of slots, (SLOT_COUNT ** slot_count,)."""
    if (slot_count, device) not in _OFFSET_INDICES:
        with torch.inference_mode(False):
            _OFFSET_INDICES[slot_count, device] = _number_offsets(slot_count).to(device)
    return _OFFSET_INDICES[slot_count, device]


class SlotLinear(nn.Linear):
    """A linear layer over the channels of each slot."""

    def forward(self, x: Tensor) -> Tensor:
        return self.weight @ x if self.bias is None else apply_slot_linear(x, self.weight, self.bias)


class PairTables(nn.Module):
    """`count` tables of learned values for every pair of slots; or, with `slot_count=3`, one value for every triple.

    A `relative` table stores one value for each offset between the slots.
    """

    is_pair_table = True  # the optimizer has separate learning rates for the `weight` of such a module

    def __init__(self, count: int, relative: bool, slot_count: int = 2) -> None:
        super().__init__()
        self.relative = relative
        self.slot_count = slot_count
        if relative:
            shape = [count, get_offset_indices(slot_count).numpy().max() + 1]
        else:
            shape = [count * SLOT_COUNT ** (slot_count - 2), SLOT_COUNT, SLOT_COUNT]
        self.weight = nn.Parameter(torch.empty(shape))

    def forward(self) -> Tensor:
        """(tables, slots, slots)"""
        if not self.relative:
            return self.weight
        indices = get_offset_indices(self.slot_count, str(self.weight.device))
        return self.weight.index_select(1, indices).view(-1, SLOT_COUNT, SLOT_COUNT)


class PairScorer(nn.Module):
    def __init__(self, config: BoardConfig, head_count: int) -> None:
        super().__init__()
        self.query = SlotLinear(config.width, head_count * config.head_size)
        self.key = SlotLinear(config.width, head_count * config.head_size)
        self.tables = PairTables(head_count, config.relative_tables)

    def forward(self, x: Tensor) -> Tensor:
        return compute_pair_scores(self.query(x), self.key(x), self.tables())


class Block(nn.Module):
    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        attention_width = config.heads * config.head_size
        self.scores = PairScorer(config, config.score_heads)
        self.tables = PairTables(config.heads, config.relative_tables)
        self.value = SlotLinear(config.width, attention_width)
        self.out = SlotLinear(attention_width, config.width)
        self.up = SlotLinear(config.width, config.feed_forward)
        self.down = SlotLinear(config.feed_forward, config.width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        normalized = apply_rms_norm(x)
        values = self.value(normalized)
        weights = self.compute_shared_weights(normalized, context)
        x = x + self.out(mix_values(weights, self.tables(), values))
        hidden = self.up(apply_rms_norm(x)).relu().square()
        return x + self.down(hidden)

    def compute_shared_weights(self, normalized: Tensor, context: Tensor) -> Tensor:
        """(positions, slots, slots)"""
        return (self.scores(normalized) + context).sigmoid()

    def compute_head_weights(self, x: Tensor, context: Tensor) -> Tensor:
        """For `output_attentions`: (positions, heads, slots that attend, slots attended to). They may be negative."""
        return (self.compute_shared_weights(apply_rms_norm(x), context)[:, None] * self.tables()).mT


class MoveFeatures(NamedTuple):
    """The input of the memory for each move. A game's header tokens count as its move 0."""

    embedding: Tensor  # (moves, move_width)
    gates: Tensor  # (moves, 3, slots)
    values: Tensor  # (moves, 2, slot_size)


class BoardOutputs(NamedTuple):
    legality: Tensor  # (positions, from, to)
    preference: Tensor  # (positions, from, to)
    promotion: Tensor  # (positions, none + 4 pieces, from)
    presence: Tensor  # (positions, slots): the logit of each slot's weight in the context
    slots: Tensor  # (positions, width, slots): the trunk's output
    value: Tensor | None  # (positions, 1, slots): their mean is the logit of the expected score of the side to move


@dataclass
class BoardCausalLMOutput(CausalLMOutput):
    expected_score: Tensor | None = None  # (rows, tokens), with a value head: 0 is a loss for the side to move, 1 a win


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


class BoardModel(PreTrainedModel, GenerationMixin):
    config_class = BoardConfig
    _no_split_modules = ["BoardModel"]  # noqa: RUF012

    def __init__(self, config: BoardConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # `Trainer` then counts the labels after the shift
        # Rows: any token; a square as a move's target; as the previous move's source; as the previous move's target.
        self.embedding = nn.Embedding(config.vocab_size + 3 * SLOT_COUNT, config.move_width)
        self.think = nn.Linear(config.move_width, config.move_width)  # a residual layer on the move's embedding
        self.gates = nn.Linear(config.move_width, 3 * SLOT_COUNT)
        self.values = nn.Linear(config.move_width, 2 * config.slot_size)
        self.initial = nn.Embedding(config.slot_size, SLOT_COUNT)  # the memory before a game
        self.enter = SlotLinear(config.slot_size + 3, config.width)  # the trunk's input projection
        self.place = nn.Embedding(config.width, SLOT_COUNT)  # the position embedding of the slots
        self.modulate = nn.Linear(config.move_width, 2 * config.width)
        self.presence = SlotLinear(config.slot_size, 1)
        self.context = PairTables(1, config.relative_tables, slot_count=3)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.legality = PairScorer(config, config.legality_heads)
        self.preference = PairScorer(config, config.preference_heads)
        self.promotion = SlotLinear(config.width, 1 + PROMOTION_COUNT)
        self.value = SlotLinear(config.width, 1) if config.value_head else None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            scale = 0.1 if module in (self.gates, self.modulate) else 1.0
            nn.init.normal_(module.weight, std=scale * module.in_features**-0.5)
            if module.bias is not None:
                nn.init.constant_(module.bias, -4.0 if module is self.gates else 0.0)
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.5 if module is self.embedding else 0.1)
        elif isinstance(module, PairTables):
            nn.init.zeros_(module.weight)

    def is_square_token(self, ids: Tensor) -> Tensor:
        return (ids > self.config.separator_id) & (ids <= self.config.separator_id + SLOT_COUNT)

    def is_header_token(self, ids: Tensor) -> Tensor:
        """BOS, and the input-only tokens that follow it, such as ratings."""
        return (ids == self.config.bos_token_id) | (ids >= self.config.n_outputs)

    def number_moves(self, ids: Tensor) -> Tensor:
        """The index of each token's move, along the last dimension. The indices continue across concatenated games.

        A game starts with BOS. Its header is one move, and each later move ends with a separator.
        """
        is_separator = (ids == self.config.separator_id).long()
        earlier_move_counts = is_separator.cumsum(-1) - is_separator
        earlier_game_counts = ((ids == self.config.bos_token_id).long().cumsum(-1) - 1).clamp(min=0)
        return earlier_move_counts + earlier_game_counts + (~self.is_header_token(ids)).long()

    def embed_moves(self, ids: Tensor, move_indices: Tensor, move_count: int) -> MoveFeatures:
        """`ids` are the tokens of concatenated games, and `move_indices` gives the move that each belongs to."""
        config = self.config
        is_square = self.is_square_token(ids)
        is_target = is_square & functional.pad(is_square[:-1], (1, 0))
        target_rows = config.vocab_size + ids - config.separator_id - 1
        own_rows = torch.where(is_target, target_rows, ids)
        next_move_rows = torch.where(is_square, target_rows + SLOT_COUNT * (1 + is_target.long()), 0)
        # A multi-hot vector over the rows of the embedding, for each move.
        features = self.embedding.weight.new_zeros(move_count + 1, self.embedding.num_embeddings)
        features[move_indices, own_rows] = (ids != config.pad_token_id).to(features.dtype)
        features[move_indices + 1, next_move_rows] = is_square.to(features.dtype)
        # A game's header has no previous move.
        features[:, config.vocab_size + SLOT_COUNT :] *= 1 - features[:, config.bos_token_id, None]
        embedding = features[:-1] @ self.embedding.weight
        # The biases are added separately, so that the sums are fp32 under autocast.
        hidden = embedding + (embedding @ self.think.weight.T + self.think.bias).relu()
        gates = hidden @ self.gates.weight.T + self.gates.bias
        return MoveFeatures(hidden, gates.unflatten(1, (3, -1)), self.values(hidden).unflatten(1, (2, -1)))

    def compute_memory_state(
        self,
        moves: MoveFeatures,
        first_moves: Tensor,
        last_moves: Tensor,
        span: int,
        initial_state: Tensor | None = None,
    ) -> Tensor:
        """(positions, slot_size, slots): the memory after each position's moves. `initial_state` continues a game."""
        if initial_state is None:
            initial_state = self.initial.weight
        return scan_memory(moves.gates, moves.values, initial_state, first_moves, last_moves, span)

    def compute_outputs(
        self, memory: Tensor, moves: MoveFeatures, first_moves: Tensor, last_moves: Tensor
    ) -> BoardOutputs:
        memory = memory.to(self.enter.weight.dtype)
        x = torch.cat([memory, moves.gates[last_moves].sigmoid()], 1)
        conditioning = moves.embedding[last_moves] + moves.embedding[first_moves]
        scale, shift = self.modulate(conditioning)[:, :, None].chunk(2, 1)
        x = torch.addcmul(shift + self.place.weight, self.enter(x), 1 + scale)
        presence = self.presence(memory)[:, 0]
        context = (presence.sigmoid() @ self.context().flatten(1)).unflatten(1, (SLOT_COUNT, SLOT_COUNT))
        for block in self.blocks:
            x = block(x, context)
        x = apply_rms_norm(x)
        promotion = self.promotion(x)
        value = None if self.value is None else self.value(x)
        legality = self.legality(x) + (context + LEGALITY_BIAS)
        return BoardOutputs(legality, self.preference(x), promotion, presence, x, value)

    def compute_move_logits(self, outputs: BoardOutputs) -> Tensor:
        """(positions, from, to)"""
        return outputs.preference.float() + self.config.strictness * functional.logsigmoid(outputs.legality.float())

    def compute_token_logits(
        self, move_logits: Tensor, promotion: Tensor, previous_ids: Tensor, current_ids: Tensor
    ) -> Tensor:
        """The logits of the token after `previous_ids` and `current_ids`. Greedy decoding writes the best pair."""
        first_square_id = self.config.separator_id + 1
        first_promotion_id = first_square_id + SLOT_COUNT
        follows_source = self.is_square_token(current_ids) & ~self.is_square_token(previous_ids)
        follows_target = self.is_square_token(current_ids) & self.is_square_token(previous_ids)
        follows_promotion = (current_ids >= first_promotion_id) & (current_ids < first_promotion_id + PROMOTION_COUNT)
        sources = (torch.where(follows_target, previous_ids, current_ids) - first_square_id).clamp(0, SLOT_COUNT - 1)
        row_indices = torch.arange(move_logits.shape[0], device=move_logits.device)

        square_logits = torch.where(follows_source[:, None], move_logits[row_indices, sources], move_logits.amax(2))
        square_logits = square_logits - square_logits.amax(1, keepdim=True)
        square_logits = square_logits.masked_fill((follows_target | follows_promotion)[:, None], MASKED_LOGIT)
        ending_logits = promotion[row_indices, :, sources].float().masked_fill(~follows_target[:, None], MASKED_LOGIT)
        separator_logits = ending_logits[:, :1].masked_fill(follows_promotion[:, None], 0)
        logits = torch.cat([separator_logits, square_logits, ending_logits[:, 1:]], 1)
        padding = self.config.separator_id, self.config.vocab_size - first_promotion_id - PROMOTION_COUNT
        return functional.pad(logits, padding, value=MASKED_LOGIT)

    def compute_column_outputs(
        self, ids: Tensor, columns: Tensor, share_positions: bool
    ) -> tuple[BoardOutputs, Tensor | slice]:
        """Return the outputs for the positions at `columns`, (rows, tokens), and each column's index into them.

        With `share_positions`, the tokens of a move share one pass of the trunk.
        """
        row_count, length = ids.shape
        moves_per_row = length // 3 + 2  # a move has at least two squares and a separator
        row_offsets = torch.arange(row_count, device=ids.device)[:, None] * moves_per_row
        move_indices = row_offsets + self.number_moves(ids).clamp(max=moves_per_row - 1)
        moves = self.embed_moves(ids.flatten(), move_indices.flatten(), row_count * moves_per_row)

        finished_move_counts = (ids == self.config.separator_id).long().cumsum(1).gather(1, columns)
        first_moves = row_offsets.expand_as(columns).flatten()
        last_moves = first_moves + finished_move_counts.flatten().clamp(max=moves_per_row - 1)
        position_indices: Tensor | slice = slice(None)
        if share_positions:
            last_moves, position_indices = last_moves.unique(return_inverse=True)
            first_moves = last_moves - last_moves % moves_per_row
        memory = self.compute_memory_state(moves, first_moves, last_moves, moves_per_row)
        return self.compute_outputs(memory, moves, first_moves, last_moves), position_indices

    def compute_causal_loss(
        self, logits: Tensor, labels: Tensor, ids: Tensor, label_count: Tensor | int | None
    ) -> Tensor:
        """Sum the next-token cross-entropy, and divide by `label_count`, by default the number of scored labels.

        The model writes no piece, mark or rating. Such a label is not scored, except that a mark which follows the
        target square counts as the separator, since the model ends its move there.
        """
        logits = logits[:, :-1]
        targets = labels[:, 1:].clamp(min=0)
        is_unmasked = logits > MASKED_LOGIT
        targets = torch.where(is_unmasked.gather(2, targets[..., None])[..., 0], targets, self.config.separator_id)
        is_scored = is_unmasked.gather(2, targets[..., None])[..., 0]
        is_scored &= (labels[:, 1:] != IGNORED_LABEL) & (ids[:, 1:] != self.config.pad_token_id)
        total = functional.cross_entropy(logits[is_scored], targets[is_scored], reduction="sum")
        return total / (is_scored.sum().clamp(min=1) if label_count is None else label_count)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int | None = None,
        *,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **_: object,
    ) -> BoardCausalLMOutput:
        """Outputs for the last `logits_to_keep` tokens of each row, or all if 0. Each move costs a pass of the trunk.

        The default is all tokens with `labels`, `output_hidden_states` or `output_attentions`, and otherwise the last.
        Padding may be on either side: the last logits of a row are those of its last real token.
        """
        config = self.config
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        return_dict = config.return_dict if return_dict is None else return_dict
        is_recorded = output_hidden_states or output_attentions
        if labels is not None or logits_to_keep is None:
            logits_to_keep = 0 if labels is not None or is_recorded else 1

        ids = input_ids if attention_mask is None else input_ids.masked_fill(attention_mask == 0, config.pad_token_id)
        columns = torch.arange(ids.shape[1], device=ids.device)
        last_real_columns = (columns * (ids != config.pad_token_id)).amax(1, keepdim=True)
        output_columns = torch.minimum(columns[-logits_to_keep:], last_real_columns)  # (rows, logits_to_keep)
        with record_calls(self.blocks if is_recorded else ()) as block_calls:
            outputs, position_indices = self.compute_column_outputs(ids, output_columns, logits_to_keep != 1)

        def expand_to_tokens(x: Tensor) -> Tensor:
            """Map (positions, ...) to (rows, tokens, ...)."""
            return x[position_indices].unflatten(0, (ids.shape[0], -1))

        previous_ids = ids.gather(1, (output_columns - 1).clamp(min=0)).flatten()
        current_ids = ids.gather(1, output_columns).flatten()
        move_logits = self.compute_move_logits(outputs)[position_indices]
        logits = self.compute_token_logits(move_logits, outputs.promotion[position_indices], previous_ids, current_ids)
        logits = logits.unflatten(0, (ids.shape[0], -1))
        loss = None if labels is None else self.compute_causal_loss(logits, labels, ids, num_items_in_batch)
        expected_score = None if outputs.value is None else expand_to_tokens(outputs.value.mean((1, 2)).sigmoid())
        hidden_states = attentions = None
        if output_hidden_states:  # each is (rows, tokens, slots x width)
            states = [*(x for _, x, *_ in block_calls), outputs.slots]
            hidden_states = tuple(expand_to_tokens(x.mT.flatten(1)) for x in states)
        if output_attentions:  # each is (rows, tokens, heads, slots, slots)
            attentions = tuple(expand_to_tokens(block.compute_head_weights(*inputs)) for block, *inputs in block_calls)
        output = BoardCausalLMOutput(loss, logits, hidden_states, attentions, expected_score)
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

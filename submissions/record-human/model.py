# SPDX-License-Identifier: MIT
"""A transformer over 64 learned memory slots, which a gated linear recurrence fills from the moves of a game.

- Memory: each move's tokens give an erase gate and two write gates for every slot, and two values. No code here
  defines what a slot means or what a move does.
- Trunk: the slots attend to each other. The attention weight of a pair of slots is a sigmoid of query x key plus a
  linear function of all the slots (the context), times a learned table for each head.
- Reflection: optionally, a learned gate reverses the rows of the grid of slots before the trunk, and again after it.
- Heads: two heads score all 64 x 64 pairs, one for legality and one for preference. The best pair is written as the
  tokens from, to, (promotion,) separator.
- Latent fields: the `square-pair`, `uci` and `san` tokenizers omit part of what the memory needs. The classes after
  `BoardModel` predict it. A `piece-square` model uses none of them, so skip them on a first reading.

Activations are (positions, channels, 64 slots). All knowledge of the game is in the parameters.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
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
PIECE_COUNT = 12
FIELD_COUNT = PIECE_COUNT + 2  # the values of the latent fields: the moving piece; an empty or an occupied target
FIELD_OFFSET = 1 + SLOT_COUNT + PROMOTION_COUNT  # from the separator's id to the first id after the promotions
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
        recent_moves: int = 1,
        reflection: bool = False,
        scheme: str = "piece-square",  # the tokenizer's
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
        self.recent_moves = recent_moves
        self.reflection = reflection
        self.scheme = scheme
        super().__init__(**{"num_hidden_layers": layers, "use_cache": False, "tie_word_embeddings": False} | kwargs)

    @property
    def hidden_size(self) -> int:
        return SLOT_COUNT * self.width

    @property
    def first_header_id(self) -> int:
        """The memory reads the tokenizer's own ids, or with latent fields those of `FieldReader.insert_fields`."""
        return self.n_outputs if self.scheme == "piece-square" else self.separator_id + FIELD_OFFSET + FIELD_COUNT

    @property
    def input_size(self) -> int:
        """The number of ids that the memory reads."""
        return self.first_header_id + self.vocab_size - self.n_outputs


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


def reflect_slots(x: Tensor, gates: Tensor) -> Tensor:
    """Reverse the rows of the grid of slots, for each position whose `gates`, (positions, 1, slots), are positive."""
    return torch.where(gates > 0, x.unflatten(2, (GRID_SIZE, GRID_SIZE)).flip(2).flatten(2), x)


def reflect_pairs(x: Tensor, gates: Tensor) -> Tensor:
    """As `reflect_slots`, for both slots of `x`, (positions, slots, slots)."""
    grids = x.reshape(-1, GRID_SIZE, GRID_SIZE, GRID_SIZE, GRID_SIZE)
    return torch.where(gates > 0, grids.flip(1, 3).reshape(-1, SLOT_COUNT, SLOT_COUNT), x)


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


class MemoryInputs(NamedTuple):
    ids: Tensor  # (rows, tokens)
    columns: Tensor  # (rows, outputs): of `ids`
    omits_sources: Tensor  # (rows, outputs): whether an earlier move named no source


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


def gather_recent_ids(ids: Tensor, columns: Tensor, count: int) -> Tensor:
    """(rows x outputs, count): the ids that end at each of `columns`. The first id of a row fills the left."""
    windows = columns[:, :, None] + torch.arange(1 - count, 1, device=ids.device)
    return ids.gather(1, windows.clamp(min=0).flatten(1)).view(-1, count)


class BoardModel(PreTrainedModel, GenerationMixin):
    config_class = BoardConfig
    _no_split_modules = ["BoardModel"]  # noqa: RUF012

    def __init__(self, config: BoardConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # `Trainer` then counts the labels after the shift
        # Rows: any token; a square as a move's target; as the previous move's source; as the previous move's target.
        self.embedding = nn.Embedding(config.input_size + 3 * SLOT_COUNT, config.move_width)
        self.think = nn.Linear(config.move_width, config.move_width)  # a residual layer on the move's embedding
        self.gates = nn.Linear(config.move_width, 3 * SLOT_COUNT)
        self.values = nn.Linear(config.move_width, 2 * config.slot_size)
        self.initial = nn.Embedding(config.slot_size, SLOT_COUNT)  # the memory before a game
        self.enter = SlotLinear(config.slot_size + 3 * config.recent_moves, config.width)  # the trunk's input
        self.place = nn.Embedding(config.width, SLOT_COUNT)  # the position embedding of the slots
        self.modulate = nn.Linear(config.move_width, 2 * config.width)
        self.presence = SlotLinear(config.slot_size, 1)
        self.context = PairTables(1, config.relative_tables, slot_count=3)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.legality = PairScorer(config, config.legality_heads)
        self.preference = PairScorer(config, config.preference_heads)
        self.promotion = SlotLinear(config.width, 1 + PROMOTION_COUNT)
        self.value = SlotLinear(config.width, 1) if config.value_head else None
        self.reflection = nn.Linear(config.move_width, 1) if config.reflection else None
        self.reader = None if config.scheme == "piece-square" else READER_CLASSES[config.scheme](config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if module is self.reflection:
            nn.init.zeros_(self.reflection.weight)
            nn.init.zeros_(self.reflection.bias)
        elif isinstance(module, nn.Linear):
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
        return (ids == self.config.bos_token_id) | (ids >= self.config.first_header_id)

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
        target_rows = config.input_size + ids - config.separator_id - 1
        own_rows = torch.where(is_target, target_rows, ids)
        next_move_rows = torch.where(is_square, target_rows + SLOT_COUNT * (1 + is_target.long()), 0)
        # A multi-hot vector over the rows of the embedding, for each move.
        features = self.embedding.weight.new_zeros(move_count + 1, self.embedding.num_embeddings)
        features[move_indices, own_rows] = (ids != config.pad_token_id).to(features.dtype)
        features[move_indices + 1, next_move_rows] = is_square.to(features.dtype)
        # A game's header has no previous move.
        features[:, config.input_size + SLOT_COUNT :] *= 1 - features[:, config.bos_token_id, None]
        return self.compute_move_features(features[:-1] @ self.embedding.weight)

    def compute_move_features(self, embedding: Tensor) -> MoveFeatures:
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
        ages = torch.arange(self.config.recent_moves, device=last_moves.device)
        recent_moves = torch.maximum(last_moves[:, None] - ages, first_moves[:, None])
        x = torch.cat([memory, moves.gates[recent_moves].flatten(1, 2).sigmoid()], 1)
        presence = self.presence(memory)
        occupancy = presence.sigmoid()
        if self.reflection is not None:
            gates = self.reflection(moves.embedding[last_moves]).detach()[:, :, None].expand(-1, 1, SLOT_COUNT)
            x = reflect_slots(x, gates)
            occupancy = reflect_slots(occupancy, gates)
        conditioning = moves.embedding[last_moves] + moves.embedding[first_moves]
        scale, shift = self.modulate(conditioning)[:, :, None].chunk(2, 1)
        x = torch.addcmul(shift + self.place.weight, self.enter(x), 1 + scale)
        presence = presence[:, 0]
        context = (occupancy[:, 0] @ self.context().flatten(1)).unflatten(1, (SLOT_COUNT, SLOT_COUNT))
        for block in self.blocks:
            x = block(x, context)
        x = apply_rms_norm(x)
        legality = self.legality(x) + (context + LEGALITY_BIAS)
        preference = self.preference(x)
        if self.reflection is not None:
            x = reflect_slots(x, gates)
            legality = reflect_pairs(legality, gates)
            preference = reflect_pairs(preference, gates)
        value = None if self.value is None else self.value(x)
        return BoardOutputs(legality, preference, self.promotion(x), presence, x, value)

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
    ) -> tuple[Tensor, BoardOutputs, Tensor | slice]:
        """Return the memory and the outputs of the positions at `columns`, (rows, tokens), and each column's position.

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
        return memory, self.compute_outputs(memory, moves, first_moves, last_moves), position_indices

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
        if self.config.scheme != "uci":  # which has no separator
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
        inputs = MemoryInputs(ids, output_columns, torch.zeros_like(output_columns, dtype=torch.bool))
        if self.reader is not None:
            inputs = self.reader.insert_fields(self, ids, output_columns)
        with record_calls(self.blocks if is_recorded else ()) as block_calls:
            memory, outputs, position_indices = self.compute_column_outputs(*inputs[:2], logits_to_keep != 1)

        def expand_to_tokens(x: Tensor) -> Tensor:
            """Map (positions, ...) to (rows, tokens, ...)."""
            return x[position_indices].unflatten(0, (ids.shape[0], -1))

        move_logits = self.compute_move_logits(outputs)
        pair_logits = move_logits[position_indices], outputs.promotion[position_indices]
        if isinstance(self.reader, UciReader):
            logits = self.reader.compute_token_logits(*pair_logits)
        elif isinstance(self.reader, SanReader):
            answers = self.reader.list_answers(memory, outputs, move_logits)
            answers = SanAnswers._make(field[position_indices] for field in answers)
            recent_ids = gather_recent_ids(ids, output_columns, SAN_LENGTH)
            omits_sources = inputs.omits_sources.flatten()
            logits = self.reader.compute_token_logits(self, answers, omits_sources, *pair_logits, recent_ids)
        else:
            logits = self.compute_token_logits(*pair_logits, *gather_recent_ids(ids, output_columns, 2).unbind(1))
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


# Latent fields
#
# The memory's gates depend only on the move, so they need its piece and both its squares. If the tokens omit any, small
# heads predict them from the memory before the move, and the move then updates the memory: a loop over the moves.
# Training supplies the true fields in place of the predictions, so it needs no loop.
#
# `FieldReader` does this for `square-pair`. `UciReader` and `SanReader` add what their tokenizers need.

FIELD_LOGIT_SCALE = 4.0  # these heads must be almost certain, and reach that sooner with larger logits
OMITTED = -1  # a square that a move does not name, or a token that an answer does not have


class WrittenMoves(NamedTuple):
    """What the tokens state about each complete move. A row with fewer moves is padded."""

    squares: Tensor  # (rows, moves, source and target), or OMITTED
    promotions: Tensor  # (rows, moves): 0 for none, or 1 to PROMOTION_COUNT
    symbols: Tensor  # (rows, moves, SAN_SYMBOLS): multi-hot; empty unless the tokens are SAN
    counts: Tensor  # (rows, tokens): the number of moves that are complete at each token


# `BoardModel.compute_outputs`, or a faster equivalent
OutputFunction = Callable[[Tensor, MoveFeatures, Tensor, Tensor], BoardOutputs]


class GameState(NamedTuple):
    """All that the model keeps of each row's game, between two moves."""

    memory: Tensor  # (rows, slot_size, slots)
    header_embedding: Tensor  # (rows, move_width)
    embedding: Tensor  # these three are the `MoveFeatures` of the last move
    gates: Tensor
    values: Tensor
    previous_ids: Tensor  # (rows, 2): the embedding's rows for that move's squares, as the next move reads them
    counts: Tensor  # (rows, 3), for SAN: of moves, of those that named no source, and of trunk passes to choose one

    @property
    def omits_sources(self) -> Tensor:
        return self.counts[:, 1] > 0

    def select_rows(self, row_indices: Tensor) -> "GameState":
        return GameState._make(field[row_indices] for field in self)

    def run_trunk(self, compute_outputs: OutputFunction) -> BoardOutputs:
        embeddings = torch.cat([self.header_embedding, self.embedding])
        moves = MoveFeatures(embeddings, self.gates.repeat(2, 1, 1), self.values.repeat(2, 1, 1))
        first_moves, last_moves = torch.arange(len(embeddings), device=embeddings.device).chunk(2)
        return compute_outputs(self.memory, moves, first_moves, last_moves)


class SlotContents(NamedTuple):
    pieces: Tensor  # (positions, pieces, slots): probabilities, which sum to `occupancy`
    occupancy: Tensor  # (positions, slots)


# (the state before a move, the move's index) -> the move's squares, and the next `GameState.counts`
SquareFunction = Callable[[GameState, int], tuple[Tensor, Tensor]]


def compute_memory_update(moves: MoveFeatures) -> tuple[Tensor, Tensor, Tensor]:
    """One step of `scan_memory` for each move is `memory * decay + values @ write_weights`. Return those three."""
    gates = moves.gates.float().sigmoid()
    return (1 - gates).prod(1, keepdim=True), moves.values.float().mT, gates[:, 1:]


def update_memory(memory: Tensor, moves: MoveFeatures) -> Tensor:
    decay, values, write_weights = compute_memory_update(moves)
    return torch.baddbmm(memory * decay, values, write_weights)


def sum_by_move(x: Tensor, move_indices: Tensor) -> Tensor:
    """Sum `x`, (rows, tokens, ...), over the tokens of each move."""
    totals = x.new_zeros(len(x), int(move_indices.max()) + 1, *x.shape[2:])
    return totals.scatter_add_(1, move_indices.view(*x.shape[:2], *[1] * (x.ndim - 2)).expand_as(x), x)


class FieldReader(nn.Module):
    """Reads a game move by move, and predicts each move's piece and whether its target is occupied."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.config = config
        self.contents = nn.Linear(config.slot_size, FIELD_COUNT)  # which piece a slot holds; whether it holds one

    def compute_content_logits(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """(positions, pieces, slots) and (positions, empty and occupied, slots)"""
        weights = (FIELD_LOGIT_SCALE * self.contents.weight).expand(memory.shape[0], -1, -1)
        logits = torch.baddbmm(FIELD_LOGIT_SCALE * self.contents.bias[:, None], weights, memory.to(weights.dtype))
        return logits[:, :PIECE_COUNT], logits[:, PIECE_COUNT:]

    def read_slots(self, memory: Tensor) -> SlotContents:
        piece_logits, occupancy_logits = self.compute_content_logits(memory)
        occupancy = (occupancy_logits[:, 1] - occupancy_logits[:, 0]).sigmoid()
        return SlotContents(piece_logits.softmax(1) * occupancy[:, None], occupancy)

    def number_tokens(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For each token: the index of its move, and the number of complete moves."""
        is_separator = (ids == self.config.separator_id).long()
        counts = is_separator.cumsum(1)
        return counts - is_separator, counts

    def split_moves(self, ids: Tensor) -> WrittenMoves:
        """`ids` is (rows, tokens), with one game in each row. The last square that a move names is its target."""
        move_indices, counts = self.number_tokens(ids)
        move_count = int(counts.max())
        offsets = ids - self.config.separator_id
        is_square = ((offsets > 0) & (offsets <= SLOT_COUNT)).long()
        is_promotion = (offsets > SLOT_COUNT) & (offsets < FIELD_OFFSET)
        square_totals = sum_by_move(is_square, move_indices).cumsum(1).gather(1, move_indices)
        later_square_counts = square_totals - is_square.cumsum(1)
        roles = torch.stack([later_square_counts == 1, later_square_counts == 0], 2)
        squares = sum_by_move(roles * (is_square * offsets)[..., None], move_indices)[:, :move_count] + OMITTED
        is_padding = torch.arange(move_count, device=ids.device) >= counts[:, -1:]
        promotions = sum_by_move(is_promotion * (offsets - SLOT_COUNT), move_indices)[:, :move_count]
        squares = squares.masked_fill(is_padding[..., None], 0)
        return WrittenMoves(squares, promotions.clamp(max=PROMOTION_COUNT), squares[:, :, :0], counts)

    def convert_header(self, ids: Tensor) -> Tensor:
        """The ids that the memory reads for BOS and the input-only tokens, in their columns. The others are padding."""
        config = self.config
        is_header = (ids == config.bos_token_id) | (ids >= config.n_outputs)
        ids = torch.where(ids >= config.n_outputs, ids - config.n_outputs + config.first_header_id, ids)
        column_count = int((is_header * torch.arange(ids.shape[1], device=ids.device)).max()) + 1
        return ids.masked_fill(~is_header, config.pad_token_id)[:, :column_count]

    def convert_endings(self, promotions: Tensor) -> Tensor:
        """(rows, moves, 2): the ids that the memory reads for any promotion and for the separator."""
        config = self.config
        promotion_ids = torch.where(promotions > 0, config.separator_id + SLOT_COUNT + promotions, config.pad_token_id)
        return functional.pad(promotion_ids[..., None], (0, 1), value=config.separator_id)

    def start_games(self, model: BoardModel, header_ids: Tensor) -> GameState:
        """`header_ids` are from `convert_header`."""
        is_token = header_ids != self.config.pad_token_id
        header = model.compute_move_features((model.embedding(header_ids) * is_token[..., None]).sum(1))
        memory = update_memory(model.initial.weight.float(), header)
        previous_ids = header_ids.new_full((len(header_ids), 2), self.config.pad_token_id)
        return GameState(memory, header.embedding, *header, previous_ids, header_ids.new_zeros(len(header_ids), 3))

    def build_square_function(
        self, model: BoardModel, moves: WrittenMoves, compute_outputs: OutputFunction
    ) -> SquareFunction:
        all_squares = moves.squares.clamp(min=0).unbind(1)
        return lambda state, index: (all_squares[index], state.counts)

    def embed_written_parts(
        self, model: BoardModel, squares: Tensor, ending_ids: Tensor, previous_ids: Tensor
    ) -> Tensor:
        """A move's embedding, as in `BoardModel.embed_moves`, but without its two fields. Each argument is (..., 2)."""
        square_ids = squares + squares.new_tensor([self.config.separator_id + 1, self.config.input_size])
        ids = torch.cat([square_ids, ending_ids, previous_ids], -1)
        flat_ids = ids.flatten(0, -2)
        sums = functional.embedding_bag(
            flat_ids, model.embedding.weight, mode="sum", padding_idx=self.config.pad_token_id
        )
        return sums.unflatten(0, ids.shape[:-1])

    def convert_previous_squares(self, squares: Tensor) -> Tensor:
        """The rows of the embedding for a move's source and target, as the next move reads them."""
        return self.config.input_size + squares + squares.new_tensor([SLOT_COUNT, 2 * SLOT_COUNT])

    def get_field_parameters(self, model: BoardModel) -> tuple[Tensor, Tensor, Tensor]:
        """The embedding of each field; and `contents`, masked to read a piece at a source and occupancy at a target."""
        embeddings = model.embedding.weight[self.config.separator_id + FIELD_OFFSET :][:FIELD_COUNT]
        is_piece = torch.arange(FIELD_COUNT, device=embeddings.device) < PIECE_COUNT
        biases = self.contents.bias[:, None].float() + MASKED_LOGIT * torch.stack([~is_piece, is_piece], 1)
        return embeddings, self.contents.weight.float(), biases

    def read_moves(
        self, model: BoardModel, state: GameState, moves: WrittenMoves, compute_outputs: OutputFunction
    ) -> Iterator[tuple[Tensor, Tensor, GameState]]:
        """For each move, yield its squares and its two fields, each (rows, 2), and the state after it."""
        field_embeddings, weight, biases = self.get_field_parameters(model)
        find_squares = self.build_square_function(model, moves, compute_outputs)
        for index, ending_ids in enumerate(self.convert_endings(moves.promotions).unbind(1)):
            squares, counts = find_squares(state, index)
            slots = state.memory.gather(2, squares[:, None].expand(-1, self.config.slot_size, -1))
            fields = (slots.mT @ weight.T + biases.T).argmax(2)
            embedding = self.embed_written_parts(model, squares, ending_ids, state.previous_ids)
            move = model.compute_move_features(embedding + functional.embedding(fields, field_embeddings).sum(1))
            memory = update_memory(state.memory, move)
            state = GameState(memory, state.header_embedding, *move, self.convert_previous_squares(squares), counts)
            yield squares, fields, state

    def read_single_game(self, model: BoardModel, state: GameState, moves: WrittenMoves) -> Tensor:
        """The fields of `read_moves`, (1, moves, 2), for one row that names all its squares, as the arena sends.

        The time of such a loop is that of its calls to torch, so this one first embeds each move with all its fields.
        """
        field_embeddings, weight, biases = self.get_field_parameters(model)
        squares = moves.squares[0]
        previous_ids = torch.cat([state.previous_ids, self.convert_previous_squares(squares[:-1])])
        embeddings = self.embed_written_parts(model, squares, self.convert_endings(moves.promotions)[0], previous_ids)
        field_sums = field_embeddings[:PIECE_COUNT, None] + field_embeddings[PIECE_COUNT:]
        candidates = model.compute_move_features((embeddings[:, None, None] + field_sums).flatten(0, 2))
        decays, values, write_weights = compute_memory_update(candidates)
        memory = state.memory[0]
        all_fields = []
        for index, move_squares in enumerate(squares):
            piece, occupancy = torch.addmm(biases, weight, memory.index_select(1, move_squares)).argmax(0).tolist()
            row = 2 * (PIECE_COUNT * index + piece) + occupancy - PIECE_COUNT
            memory = torch.addmm(memory * decays[row], values[row], write_weights[row])
            all_fields.append((piece, occupancy))
        return squares.new_tensor([all_fields])

    @torch.inference_mode()
    def predict_moves(self, model: BoardModel, header_ids: Tensor, moves: WrittenMoves) -> Tensor:
        """(rows, moves, 4): the source, the target and the two fields."""
        if not moves.squares.numel():
            return moves.squares.repeat(1, 1, 2)
        state = self.start_games(model, header_ids)
        if len(header_ids) == 1 and (moves.squares != OMITTED).all():
            return torch.cat([moves.squares, self.read_single_game(model, state, moves)], 2)
        steps = self.read_moves(model, state, moves, model.compute_outputs)
        return torch.stack([torch.cat([squares, fields], 1) for squares, fields, _ in steps], 1)

    def insert_fields(self, model: BoardModel, ids: Tensor, columns: Tensor) -> MemoryInputs:
        """Rewrite each move as: source, target, piece, the target's occupancy, promotion or padding, separator."""
        header_ids = self.convert_header(ids)
        moves = self.split_moves(ids)
        first_ids = self.config.separator_id + ids.new_tensor([1, 1, FIELD_OFFSET, FIELD_OFFSET])
        move_ids = self.predict_moves(model, header_ids, moves) + first_ids
        move_ids = torch.cat([move_ids, self.convert_endings(moves.promotions)], 2)
        move_counts = moves.counts.gather(1, columns)
        omission_counts = functional.pad((moves.squares[:, :, 0] == OMITTED).cumsum(1), (1, 0)).gather(1, move_counts)
        last_columns = header_ids.shape[1] - 1 + move_ids.shape[2] * move_counts
        return MemoryInputs(torch.cat([header_ids, move_ids.flatten(1)], 1), last_columns, omission_counts > 0)


# UCI

UCI_PAIR_COUNT = SLOT_COUNT * (SLOT_COUNT - 1)  # the first tokens: every two different squares, in order
UCI_GROUP_COUNT = 44  # the groups of PROMOTION_COUNT tokens that follow them


class UciReader(FieldReader):
    """A token is a whole move. The squares of a pair follow from its id, and those of a promotion are learned."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__(config)
        self.group_squares = nn.Embedding(UCI_GROUP_COUNT, 2 * SLOT_COUNT)  # the logits of the source and the target

    def predict_group_squares(self) -> Tensor:
        """(groups, source and target)"""
        return self.group_squares.weight.unflatten(1, (2, SLOT_COUNT)).argmax(2)

    def compute_token_logits(self, move_logits: Tensor, promotion: Tensor) -> Tensor:
        """The logit of a token is that of its pair, less any distance of its promotion from the best one."""
        promotion = (promotion - promotion.amax(1, keepdim=True)).float()
        pair_logits = (move_logits + promotion[:, 0, :, None]).flatten(1)
        # In a flattened square matrix, SLOT_COUNT entries lie between two of the diagonal.
        pair_logits = pair_logits[:, 1:].unflatten(1, (-1, SLOT_COUNT + 1))[:, :, :-1]
        sources, targets = self.predict_group_squares().unbind(1)
        group_logits = move_logits[:, sources, targets, None] + promotion[:, 1:, sources].mT
        logits = torch.cat([pair_logits.flatten(1), group_logits.flatten(1)], 1)
        padding = self.config.separator_id, self.config.vocab_size - self.config.separator_id - logits.shape[1]
        return functional.pad(logits - logits.amax(1, keepdim=True), padding, value=MASKED_LOGIT)

    def split_moves(self, ids: Tensor) -> WrittenMoves:
        offsets = ids - self.config.separator_id  # `uci` has no separator, and its first move has that id
        is_move = (offsets >= 0) & (offsets < UCI_PAIR_COUNT + UCI_GROUP_COUNT * PROMOTION_COUNT)
        counts = is_move.cumsum(1)
        move_columns = (~is_move).long().argsort(dim=1, stable=True)[:, : int(counts.max())]
        offsets = (offsets * is_move).gather(1, move_columns)
        sources = offsets // (SLOT_COUNT - 1)
        targets = offsets % (SLOT_COUNT - 1)
        squares = torch.stack([sources, targets + (targets >= sources)], 2)
        is_promotion = offsets >= UCI_PAIR_COUNT
        offsets = (offsets - UCI_PAIR_COUNT).clamp(min=0)
        squares = torch.where(
            is_promotion[..., None], self.predict_group_squares()[offsets // PROMOTION_COUNT], squares
        )
        return WrittenMoves(squares, is_promotion * (1 + offsets % PROMOTION_COUNT), squares[:, :, :0], counts)


# SAN

SAN_SYMBOLS = (*"NBRQKabcdefgh12345678x+#", "O-O", "O-O-O")  # the tokens that follow the promotions
SAN_PREFIXES = ("", *"NBRQK", "O-O", "O-O-O")
SAN_CHOICE_COUNTS = (len(SAN_PREFIXES), 4, 2)  # the prefix; none, the file, the rank or all of the source; `x` or not
SAN_LENGTH = 6  # those three, the target, the promotion and the separator
SAN_ANSWER_COUNT = 32  # the number of best pairs that are written in SAN
SAN_WIDTH = 64  # of the hidden layers of `SourcePointer` and `SanWriter`
SAN_TABLE_COUNT = 8  # the pair tables of each
MIN_POINTER_PROBABILITY = 0.98  # below this, the legality head helps to choose the source


def gather_table_rows(tables: Tensor, slots: Tensor) -> Tensor:
    """(*slots.shape, tables, slots): the row of each of `tables` at each of `slots`."""
    return functional.embedding(slots, tables.transpose(0, 1).flatten(1)).unflatten(-1, (-1, SLOT_COUNT))


class SourcePointer(nn.Module):
    """Scores each slot as the source of a move in SAN, and as its target if the move names none."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(len(SAN_SYMBOLS) + 1, SAN_WIDTH)
        self.target = nn.Linear(SAN_WIDTH, SLOT_COUNT)
        self.query = nn.Linear(SAN_WIDTH, PIECE_COUNT + SAN_TABLE_COUNT + 1)
        self.slot_bias = nn.Linear(len(SAN_SYMBOLS), SLOT_COUNT)
        self.tables = PairTables(SAN_TABLE_COUNT, relative=True)

    def embed_symbols(self, symbols: Tensor, parities: Tensor) -> Tensor:
        """symbols (positions, moves, SAN_SYMBOLS); parities (positions, moves), of the number of earlier moves."""
        return self.hidden(torch.cat([symbols, (2 * parities[:, :, None] - 1).to(symbols.dtype)], 2)).relu()

    def forward(self, symbols: Tensor, hidden: Tensor, targets: Tensor, pieces: Tensor, context: Tensor) -> Tensor:
        """(positions, moves, slots). `context` has that shape too: the trunk's, from each slot to the move's target."""
        piece_query, table_query, context_query = self.query(hidden).split([PIECE_COUNT, SAN_TABLE_COUNT, 1], 2)
        table_scores = (table_query[..., None] * gather_table_rows(self.tables(), targets)).sum(2)
        scores = piece_query @ pieces + table_scores + self.slot_bias(symbols)
        return FIELD_LOGIT_SCALE * scores + context_query * context


class SanAnswers(NamedTuple):
    ids: Tensor  # (positions, answers, SAN_LENGTH), padded with the separator
    logits: Tensor  # (positions, answers): the move logits


class SanWriter(nn.Module):
    """Chooses the tokens that write a pair of squares in SAN, apart from check marks."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.config = config
        self.tables = PairTables(SAN_TABLE_COUNT, relative=True)
        self.hidden = nn.Linear(PIECE_COUNT + SAN_TABLE_COUNT + 2, SAN_WIDTH)
        self.choices = nn.Linear(SAN_WIDTH, sum(SAN_CHOICE_COUNTS))

    def forward(self, contents: SlotContents, sources: Tensor, targets: Tensor, legality: Tensor) -> list[Tensor]:
        """The logits of each choice, for `sources` and `targets` of shape (positions, answers).

        `legality`, (positions, answers, slots), is 1 or 0 for the pair of each slot and the answer's target.
        """
        pieces = contents.pieces.mT.take_along_dim(sources[..., None], 1)
        # Attention from the source to the other slots, by the similarity of their pieces and by their legality.
        is_other_slot = sources[..., None] != torch.arange(SLOT_COUNT, device=sources.device)
        weights = (pieces @ contents.pieces) * legality * is_other_slot
        slot_rows, target_rows = gather_table_rows(self.tables(), sources).chunk(2, 2)
        features = [
            pieces,
            contents.occupancy.gather(1, targets)[..., None],
            weights.sum(2, keepdim=True),
            (slot_rows * weights[:, :, None]).sum(3),
            target_rows.take_along_dim(targets[..., None, None], 3)[..., 0],
        ]
        logits = FIELD_LOGIT_SCALE * self.choices(self.hidden(torch.cat(features, 2)).relu())
        return list(logits.split(SAN_CHOICE_COUNTS, 2))

    def list_answers(self, contents: SlotContents, outputs: BoardOutputs, move_logits: Tensor) -> SanAnswers:
        """Write each of the best pairs as tokens."""
        separator_id = self.config.separator_id
        logits, pairs = move_logits.flatten(1).topk(SAN_ANSWER_COUNT)
        sources = pairs // SLOT_COUNT
        targets = pairs % SLOT_COUNT
        legality = outputs.legality.mT.take_along_dim(targets[..., None], 1) > 0
        prefixes, qualifiers, captures = (each.argmax(2) for each in self(contents, sources, targets, legality))
        promotions = outputs.promotion.mT.take_along_dim(sources[..., None], 1).argmax(2)

        symbol_ids = {symbol: separator_id + FIELD_OFFSET + index for index, symbol in enumerate(SAN_SYMBOLS)}
        qualifier_ids = [
            torch.full_like(sources, OMITTED),
            symbol_ids["a"] + sources % GRID_SIZE,
            symbol_ids["1"] + sources // GRID_SIZE,
            separator_id + 1 + sources,
        ]
        columns = [
            pairs.new_tensor([symbol_ids.get(prefix, OMITTED) for prefix in SAN_PREFIXES])[prefixes],
            torch.stack(qualifier_ids).gather(0, qualifiers[None])[0],
            torch.where(captures > 0, symbol_ids["x"], OMITTED),
            separator_id + 1 + targets,
            torch.where(promotions > 0, separator_id + SLOT_COUNT + promotions, OMITTED),
            torch.full_like(sources, OMITTED),
        ]
        ids = torch.stack(columns, 2)
        is_omitted = ids == OMITTED
        is_omitted[:, :, 1:] |= ids[:, :, :1] >= symbol_ids["O-O"]  # such a token is a whole move
        order = is_omitted.long().argsort(dim=2, stable=True)
        return SanAnswers(ids.masked_fill(is_omitted, separator_id).gather(2, order), logits)


class SanReader(FieldReader):
    """Also predicts the squares that a move does not name, and writes the answer."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__(config)
        self.pointer = SourcePointer()
        self.writer = SanWriter(config)

    def encode_symbols(self, ids: Tensor) -> Tensor:
        """(*ids.shape, SAN_SYMBOLS): one-hot, or zero. Check marks are zero too: the memory does not read them."""
        indices = torch.arange(len(SAN_SYMBOLS), device=ids.device)
        is_mark = (indices == SAN_SYMBOLS.index("+")) | (indices == SAN_SYMBOLS.index("#"))
        return (ids[..., None] == self.config.separator_id + FIELD_OFFSET + indices) & ~is_mark

    def split_moves(self, ids: Tensor) -> WrittenMoves:
        moves = super().split_moves(ids)
        symbols = sum_by_move(self.encode_symbols(ids).to(self.contents.weight.dtype), self.number_tokens(ids)[0])
        return moves._replace(symbols=symbols[:, : moves.squares.shape[1]])

    def build_square_function(
        self, model: BoardModel, moves: WrittenMoves, compute_outputs: OutputFunction
    ) -> SquareFunction:
        context_by_target = model.context().permute(2, 0, 1).contiguous()

        def predict_squares(state: GameState, index: int) -> tuple[Tensor, Tensor]:
            sources, targets = moves.squares[:, index].unbind(1)
            symbols = moves.symbols[:, index, None]
            move_counts, _, pass_counts = state.counts.unbind(1)
            hidden = self.pointer.embed_symbols(symbols, move_counts[:, None] % 2)
            targets = torch.where(targets == OMITTED, self.pointer.target(hidden)[:, 0].argmax(1), targets)
            pieces, occupancy = self.read_slots(state.memory)
            # For each row, the sum of its target's 64 rows of the table, weighted by `occupancy`.
            table_rows = SLOT_COUNT * targets[:, None] + torch.arange(SLOT_COUNT, device=targets.device)
            context = functional.embedding_bag(
                table_rows, context_by_target.flatten(0, 1), mode="sum", per_sample_weights=occupancy
            )
            logits = self.pointer(symbols, hidden, targets[:, None], pieces, context[:, None])[:, 0].float()

            # The limit on passes of the trunk bounds the time that an untrained model takes.
            is_omitted = sources == OMITTED
            is_uncertain = logits.softmax(1).amax(1) < MIN_POINTER_PROBABILITY
            needs_trunk = is_omitted & is_uncertain & (pass_counts < 3 + move_counts // 32)
            row_indices = needs_trunk.nonzero()[:, 0]
            if len(row_indices):
                legality = state.select_rows(row_indices).run_trunk(compute_outputs).legality.float()
                legality = legality.take_along_dim(targets[row_indices, None, None], 2)[:, :, 0]
                logits[row_indices] += self.config.strictness * functional.logsigmoid(legality)
            squares = torch.stack([torch.where(is_omitted, logits.argmax(1), sources), targets], 1)
            return squares, state.counts + torch.stack([torch.ones_like(is_omitted), is_omitted, needs_trunk], 1)

        return predict_squares

    def list_answers(self, memory: Tensor, outputs: BoardOutputs, move_logits: Tensor) -> SanAnswers:
        return self.writer.list_answers(self.read_slots(memory), outputs, move_logits)

    def compute_token_logits(
        self,
        model: BoardModel,
        answers: SanAnswers,
        omits_sources: Tensor,
        move_logits: Tensor,
        promotion: Tensor,
        recent_ids: Tensor,
    ) -> Tensor:
        """The logits of the token after `recent_ids`, (positions, SAN_LENGTH), in the notation of the game so far.

        If every earlier move named both its squares, so does the answer. Otherwise it is in SAN, and a token's logit
        is that of the best of `answers` that it continues.
        """
        config = self.config
        is_move_token = (recent_ids > config.separator_id) & (recent_ids < config.n_outputs)
        lengths = is_move_token.flip(1).cumprod(1).sum(1, keepdim=True).clamp(max=SAN_LENGTH - 1)
        columns = torch.arange(SAN_LENGTH, device=recent_ids.device)
        written_ids = recent_ids.gather(1, (columns - lengths) % SAN_LENGTH)
        is_continued = ((answers.ids == written_ids[:, None]) | (columns >= lengths)[:, None]).all(2)
        best_logits = answers.logits.masked_fill(~is_continued, MASKED_LOGIT).amax(1, keepdim=True)
        answer_logits = (answers.logits - best_logits).masked_fill(~is_continued, MASKED_LOGIT)
        next_ids = answers.ids.take_along_dim(lengths[..., None], 2)[:, :, 0]
        logits = answer_logits.new_full((len(recent_ids), config.vocab_size), MASKED_LOGIT)
        logits[:, config.separator_id].masked_fill_(~is_continued.any(1), 0)
        logits = logits.scatter_reduce(1, next_ids, answer_logits, "amax")

        is_symbol = is_move_token & (recent_ids >= config.separator_id + FIELD_OFFSET)
        last_ids = recent_ids.gather(1, (~is_symbol).long().argsort(dim=1, stable=True)[:, -2:])
        square_logits = model.compute_token_logits(move_logits, promotion, *last_ids.unbind(1))
        return torch.where(omits_sources[:, None], logits, square_logits)


READER_CLASSES = {"square-pair": FieldReader, "uci": UciReader, "san": SanReader}

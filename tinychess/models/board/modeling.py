# SPDX-License-Identifier: MIT
"""A transformer over 64 learned memory slots, which a linear-attention layer fills as it reads the game.

- Memory: each move's tokens give an erase gate and two write gates for every slot, and two values. Nothing here
  says what a slot means or what a move does.
- Trunk: the slots attend to each other. A pair's weight is a sigmoid of query x key plus a linear read of all the
  slots, times a learned table for each head.
- Two heads score all 64 x 64 pairs: "may I?" and "would I?". The answer is spelled from, to, (promotion,) separator.

Activations are (positions, channels, 64 slots). All knowledge of the game is in the parameters.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

SLOTS = 64
GRID_SIZE = 8
DOUBT = -5.0  # every pair's legality logit before training
NEVER = -1e4  # the logit of a token that the grammar of a move does not allow next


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
        self.vocab_size, self.n_outputs, self.separator_id, self.n_ctx = vocab_size, n_outputs, separator_id, n_ctx
        self.width, self.layers, self.heads, self.feed_forward = width, layers, heads, feed_forward
        self.move_width, self.slot_size, self.strictness = move_width, slot_size, strictness
        self.legality_heads, self.preference_heads = legality_heads, preference_heads
        self.head_size = head_size
        self.score_heads = score_heads
        self.relative_tables = relative_tables
        self.value_head = value_head
        super().__init__(**{"num_hidden_layers": layers, "use_cache": False, "tie_word_embeddings": False} | kwargs)


class Operations:
    """The model's arithmetic. A trainer may put faster equivalents in its place."""

    @staticmethod
    def recall(gates: Tensor, values: Tensor, initial: Tensor, first: Tensor, last: Tensor, span: int) -> Tensor:
        """The memory after moves `first` to `last`, at most `span` of them: state = state x kept + writes.

        gates (moves, erase + 2 writes, slots), values (moves, 2, size), initial (size, slots).
        """
        moves = last[:, None] - torch.arange(span, device=last.device)  # (positions, span), latest first
        inside = (moves >= first[:, None])[:, :, None]
        moves, gates = moves.clamp(min=0), gates.float()
        log_kept = functional.logsigmoid(-gates).sum(1)[moves] * inside
        log_left = log_kept.cumsum(1)
        weights = gates[:, 1:].sigmoid()[moves] * ((log_left - log_kept).exp() * inside)[:, :, None]
        return values[moves].flatten(1, 2).mT.float() @ weights.flatten(1, 2) + log_left[:, -1:].exp() * initial

    @staticmethod
    def linear(x: Tensor, weight: Tensor, bias: Tensor, add: Tensor | None = None, squared: bool = False) -> Tensor:
        y = weight @ x + bias[:, None]
        y = y if add is None else y + add
        return y.relu().square() if squared else y

    @staticmethod
    def product(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    @staticmethod
    def norm(x: Tensor) -> Tensor:
        return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()

    @staticmethod
    def pairs(query: Tensor, key: Tensor, tables: Tensor, add: Tensor | None = None, gate: bool = False) -> Tensor:
        """(positions, slots, slots): query x key for each head, weighted by its table and summed."""
        query, key = query.unflatten(1, (len(tables), -1)), key.unflatten(1, (len(tables), -1))
        y = (query.mT @ key * tables).sum(1)
        y = y if add is None else y + add
        return y.sigmoid() if gate else y

    @staticmethod
    def attend(weights: Tensor, tables: Tensor, values: Tensor) -> Tensor:
        return (values.unflatten(1, (len(tables), -1)) @ (weights[:, None] * tables)).flatten(1, 2)


def _number_offsets(slot_count: int) -> Tensor:
    """For every pair or triple of slots on a grid, an index that is shared by those that differ only by a shift.

    Triples also share it if they differ by a rotation or a reflection, or by the order of their last two slots.
    """
    slots = torch.cartesian_prod(*[torch.arange(SLOTS, dtype=torch.int32, device="cpu")] * slot_count).T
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
    """The index of a relative position encoding over the grid of slots, (SLOTS ** slot_count,)."""
    if (slot_count, device) not in _OFFSET_INDICES:
        with torch.inference_mode(False):
            _OFFSET_INDICES[slot_count, device] = _number_offsets(slot_count).to(device)
    return _OFFSET_INDICES[slot_count, device]


class Tables(nn.Module):
    """`count` tables of learned values for every pair of slots; or, with `slot_count=3`, one value for every triple.

    A `relative` table stores one value for each offset between the slots.
    """

    def __init__(self, count: int, relative: bool, slot_count: int = 2) -> None:
        super().__init__()
        self.relative = relative
        self.slot_count = slot_count
        if relative:
            shape = [count, get_offset_indices(slot_count).numpy().max() + 1]
        else:
            shape = [count * SLOTS ** (slot_count - 2), SLOTS, SLOTS]
        self.weight = nn.Parameter(torch.empty(shape))

    def forward(self) -> Tensor:
        """(tables, slots, slots)"""
        if not self.relative:
            return self.weight
        indices = get_offset_indices(self.slot_count, str(self.weight.device))
        return self.weight.index_select(1, indices).view(-1, SLOTS, SLOTS)


class Pairs(nn.Module):
    def __init__(self, config: BoardConfig, heads: int) -> None:
        super().__init__()
        self.query = nn.Linear(config.width, heads * config.head_size)
        self.key = nn.Linear(config.width, heads * config.head_size)
        self.tables = Tables(heads, config.relative_tables)

    def forward(self, ops: Operations, x: Tensor, add: Tensor | None = None, gate: bool = False) -> Tensor:
        query, key = ops.linear(x, self.query.weight, self.query.bias), ops.linear(x, self.key.weight, self.key.bias)
        return ops.pairs(query, key, self.tables(), add, gate)


class Block(nn.Module):
    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        width, mixed = config.width, config.heads * config.head_size
        self.scores, self.tables = Pairs(config, config.score_heads), Tables(config.heads, config.relative_tables)
        self.value, self.out = nn.Linear(width, mixed), nn.Linear(mixed, width)
        self.up, self.down = nn.Linear(width, config.feed_forward), nn.Linear(config.feed_forward, width)

    def forward(self, ops: Operations, x: Tensor, context: Tensor) -> Tensor:
        normed = ops.norm(x)
        values = ops.linear(normed, self.value.weight, self.value.bias)
        mixed = ops.attend(self.scores(ops, normed, context, gate=True), self.tables(), values)
        x = ops.linear(mixed, self.out.weight, self.out.bias, x)
        hidden = ops.linear(ops.norm(x), self.up.weight, self.up.bias, squared=True)
        return ops.linear(hidden, self.down.weight, self.down.bias, x)


class Moves(NamedTuple):
    """What each move tells the memory. A game's opening tokens count as its move 0."""

    embedding: Tensor  # (moves, move_width)
    gates: Tensor  # (moves, 3, slots)
    values: Tensor  # (moves, 2, slot_size)


class Verdict(NamedTuple):
    legality: Tensor  # (positions, from, to)
    preference: Tensor  # (positions, from, to)
    promotion: Tensor  # (positions, none + 4 pieces, from)
    presence: Tensor  # (positions, slots): how much each slot counts in every pair's context, as a logit
    slots: Tensor  # (positions, width, slots): the trunk's output
    value: Tensor | None  # (positions, 1, slots): their mean is the logit of the expected score of the side to move


@dataclass
class BoardOutput(CausalLMOutput):
    expected_score: Tensor | None = None  # (rows, tokens), with a value head: 0 is a loss for the side to move, 1 a win


class BoardModel(PreTrainedModel, GenerationMixin):
    config_class = BoardConfig
    _no_split_modules = ["BoardModel"]  # noqa: RUF012

    def __init__(self, config: BoardConfig) -> None:
        super().__init__(config)
        width, move_width = config.width, config.move_width
        self.ops = Operations()
        # Rows: any token; a square as a move's second; a square as the previous move's first; as its second.
        self.embedding = nn.Embedding(config.vocab_size + 3 * SLOTS, move_width)
        self.think = nn.Linear(move_width, move_width)
        self.gates, self.values = nn.Linear(move_width, 3 * SLOTS), nn.Linear(move_width, 2 * config.slot_size)
        self.initial = nn.Embedding(config.slot_size, SLOTS)
        self.enter, self.place = nn.Linear(config.slot_size + 3, width), nn.Embedding(width, SLOTS)
        self.modulate = nn.Linear(move_width, 2 * width)
        self.presence = nn.Linear(config.slot_size, 1)
        self.context = Tables(1, config.relative_tables, slot_count=3)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.legality, self.preference = Pairs(config, config.legality_heads), Pairs(config, config.preference_heads)
        self.promotion = nn.Linear(width, 5)
        self.value = nn.Linear(width, 1) if config.value_head else None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            scale = 0.1 if module in (self.gates, self.modulate) else 1.0
            nn.init.normal_(module.weight, std=scale * module.in_features**-0.5)
            nn.init.constant_(module.bias, -4.0 if module is self.gates else 0.0)
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.5 if module is self.embedding else 0.1)
        elif isinstance(module, Tables):
            nn.init.zeros_(module.weight)

    def _is_square(self, ids: Tensor) -> Tensor:
        return (ids > self.config.separator_id) & (ids <= self.config.separator_id + SLOTS)

    def _opens_game(self, ids: Tensor) -> Tensor:
        return (ids == self.config.bos_token_id) | (ids >= self.config.n_outputs)

    def read_moves(self, ids: Tensor, move: Tensor, count: int) -> Moves:
        """`ids` are the tokens of games laid end to end, and `move` numbers the move that each belongs to."""
        config = self.config
        square = self._is_square(ids)
        second = square & functional.pad(square[:-1], (1, 0))
        as_square = config.vocab_size + ids - config.separator_id - 1
        tally = self.embedding.weight.new_zeros(count + 1, self.embedding.num_embeddings)
        tally[move, torch.where(second, as_square, ids)] = (ids != config.pad_token_id).to(tally.dtype)
        tally[move + 1, torch.where(square, as_square + SLOTS * (1 + second.long()), 0)] = square.to(tally.dtype)
        tally[:, config.vocab_size + SLOTS :] *= 1 - tally[:, config.bos_token_id, None]  # a new game has no past
        embedding = self.ops.product(tally[:-1], self.embedding.weight)
        hidden = embedding + (self.ops.product(embedding, self.think.weight.T) + self.think.bias).relu()
        gates = self.ops.product(hidden, self.gates.weight.T) + self.gates.bias
        return Moves(hidden, gates.unflatten(1, (3, -1)), self.values(hidden).unflatten(1, (2, -1)))

    def recall(self, moves: Moves, first: Tensor, last: Tensor, span: int) -> Tensor:
        """(positions, slot_size, slots): the memory of the game that starts at move `first`, after move `last`."""
        return self.ops.recall(moves.gates, moves.values, self.initial.weight, first, last, span)

    def judge(self, memory: Tensor, moves: Moves, first: Tensor, last: Tensor) -> Verdict:
        ops, memory = self.ops, memory.to(self.enter.weight.dtype)
        x = torch.cat([memory, moves.gates[last].sigmoid()], 1)
        scale, shift = self.modulate(moves.embedding[last] + moves.embedding[first])[:, :, None].chunk(2, 1)
        x = torch.addcmul(shift + self.place.weight, ops.linear(x, self.enter.weight, self.enter.bias), 1 + scale)
        presence = ops.linear(memory, self.presence.weight, self.presence.bias)[:, 0]
        context = ops.product(presence.sigmoid(), self.context().flatten(1)).unflatten(1, (SLOTS, SLOTS))
        for block in self.blocks:
            x = block(ops, x, context)
        x = ops.norm(x)
        promotion = ops.linear(x, self.promotion.weight, self.promotion.bias)
        value = None if self.value is None else ops.linear(x, self.value.weight, self.value.bias)
        return Verdict(self.legality(ops, x, context + DOUBT), self.preference(ops, x), promotion, presence, x, value)

    def move_logits(self, verdict: Verdict) -> Tensor:
        """(positions, from, to)"""
        return verdict.preference.float() + self.config.strictness * functional.logsigmoid(verdict.legality.float())

    def spell(self, pairs: Tensor, promotion: Tensor, before: Tensor, latest: Tensor) -> Tensor:
        """The logits of the token after `before` and `latest`. Greedy choices spell the best pair."""
        first_square = self.config.separator_id + 1
        has_one = self._is_square(latest) & ~self._is_square(before)
        has_two = self._is_square(latest) & self._is_square(before)
        promoted = (latest >= first_square + SLOTS) & (latest < first_square + SLOTS + 4)
        source = (torch.where(has_two, before, latest) - first_square).clamp(0, SLOTS - 1)
        each = torch.arange(pairs.shape[0], device=pairs.device)
        squares = torch.where(has_one[:, None], pairs[each, source], pairs.amax(2))
        squares = (squares - squares.amax(1, keepdim=True)).masked_fill((has_two | promoted)[:, None], NEVER)
        endings = promotion[each, :, source].float().masked_fill(~has_two[:, None], NEVER)
        logits = torch.cat([endings[:, :1].masked_fill(promoted[:, None], 0), squares, endings[:, 1:]], 1)
        return functional.pad(
            logits, (first_square - 1, self.config.vocab_size - first_square - SLOTS - 4), value=NEVER
        )

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, logits_to_keep: int = 1, **_: Any
    ) -> BoardOutput:
        """Logits for the last `logits_to_keep` tokens of each row, or all if 0. Each costs a pass of the trunk.

        Padding may be on either side: the last logits of a row are those of its last real token.
        """
        config, ids = self.config, input_ids
        if attention_mask is not None:
            ids = ids.masked_fill(attention_mask == 0, config.pad_token_id)
        rows, length = ids.shape
        real = ids != config.pad_token_id
        opening = self._opens_game(ids)
        separators = (ids == config.separator_id).long()
        finished = separators.cumsum(1)  # moves that are whole once this token is read
        per_row = length // 3 + 2  # a move has at least two squares and a separator
        starts = torch.arange(rows, device=ids.device)[:, None] * per_row
        move = starts + torch.where(opening | ~real, 0, finished - separators + 1).clamp(max=per_row - 1)
        moves = self.read_moves(ids.flatten(), move.flatten(), rows * per_row)

        steps = torch.arange(length, device=ids.device)
        asked = torch.minimum(steps[-logits_to_keep:], (steps * real).amax(1, keepdim=True))
        first = starts.expand_as(asked).flatten()
        last = first + finished.gather(1, asked).flatten().clamp(max=per_row - 1)
        verdict = self.judge(self.recall(moves, first, last, per_row), moves, first, last)
        before, latest = ids.gather(1, (asked - 1).clamp(min=0)).flatten(), ids.gather(1, asked).flatten()
        logits = self.spell(self.move_logits(verdict), verdict.promotion, before, latest)
        expected_score = None if verdict.value is None else verdict.value.mean((1, 2)).sigmoid().view(rows, -1)
        return BoardOutput(logits=logits.unflatten(0, (rows, -1)), expected_score=expected_score)

    def prepare_inputs_for_generation(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> dict:
        return {"input_ids": input_ids, "attention_mask": attention_mask}

"""The parameter count and FLOPs of modeling.py's model, computed without torch."""

import math
from dataclasses import replace

from tinychess.models.base import FlopRates, ModelCost, count_linear_parameters
from tinychess.models.board.settings import LATENT_FIELD_TOKENIZERS, BoardSettings
from tinychess.tokenizers.vocabulary import Vocabulary

_SLOT_COUNT = 64
_PAIR_COUNT = _SLOT_COUNT * _SLOT_COUNT
_PAIR_OFFSET_COUNT = 15 * 15
_TRIPLE_OFFSET_COUNT = 1879  # up to rotation, reflection and the order of the last two slots
_FIELD_COUNT = 14
_UCI_GROUP_COUNT = 44
_SAN_TABLE_COUNT = 2 * 8
# `SourcePointer`'s hidden, target, query and slot_bias, and `SanWriter`'s hidden and choices.
_SAN_LAYER_SHAPES = [(27, 64), (64, 64), (64, 21), (26, 64), (22, 64), (64, 14)]

LayerShape = tuple[int, int]  # a linear layer's input and output sizes


def _get_move_layer_shape(model: BoardSettings) -> LayerShape:
    """Of the linear layers that run for each move of the history, which have one input size."""
    return model.move_width, model.move_width + 3 * _SLOT_COUNT + 2 * model.slot_size


def _get_position_layer_shape(model: BoardSettings) -> LayerShape:
    """Of the linear layers that run once for each position, which have one input size."""
    return model.move_width, 2 * model.width + model.reflection


def _list_slot_layer_shapes(model: BoardSettings) -> list[LayerShape]:
    """Of the linear layers that run for each slot of each position."""
    attention_width = model.head_size * model.heads
    score_width = 2 * model.head_size * model.score_heads
    block_shapes = [
        (model.width, score_width + attention_width + model.feed_forward),
        (attention_width, model.width),
        (model.feed_forward, model.width),
    ]
    pair_head_width = 2 * model.head_size * (model.legality_heads + model.preference_heads)
    head_shape = model.width, pair_head_width + 5 + int(model.value_head)
    input_shape = model.slot_size + 3 * model.recent_moves, model.width
    presence_shape = model.slot_size, 1
    return [input_shape, presence_shape, *block_shapes * model.layers, head_shape]


def _count_tables(model: BoardSettings) -> int:
    return model.layers * (model.heads + model.score_heads) + model.legality_heads + model.preference_heads


def _count_token_embedding_parameters(model: BoardSettings, vocabulary: Vocabulary) -> int:
    input_size = vocabulary.size
    if vocabulary.name in LATENT_FIELD_TOKENIZERS:  # the memory reads the tokens of square-pair, and the fields
        input_size = replace(vocabulary, name="square-pair", pad_to=0, both_squares=False).size + _FIELD_COUNT
    return (input_size + 3 * _SLOT_COUNT) * model.move_width


def _count_field_head_parameters(model: BoardSettings, vocabulary: Vocabulary) -> int:
    """Without embeddings. These heads are not in the FLOP rates: they add about 1%."""
    if vocabulary.name not in LATENT_FIELD_TOKENIZERS:
        return 0
    count = count_linear_parameters(model.slot_size, _FIELD_COUNT)
    if vocabulary.name == "san":
        count += sum(count_linear_parameters(*shape) for shape in _SAN_LAYER_SHAPES)
        count += _SAN_TABLE_COUNT * _PAIR_OFFSET_COUNT
    return count


def _estimate_flop_rates(model: BoardSettings, vocabulary: Vocabulary) -> FlopRates:
    move_product_count = (
        _count_token_embedding_parameters(model, vocabulary)  # the embedding is a product with a multi-hot vector
        + math.prod(_get_move_layer_shape(model))
        + 2 * model.slot_size * _SLOT_COUNT  # the memory's two writes
    )
    position_product_count = (
        math.prod(_get_position_layer_shape(model))
        + _SLOT_COUNT * sum(map(math.prod, _list_slot_layer_shapes(model)))
        + _PAIR_COUNT * (model.head_size * _count_tables(model) + _SLOT_COUNT)
    )
    return FlopRates(
        per_token=2 * move_product_count / vocabulary.tokens_per_move, per_position=2 * position_product_count
    )


def estimate_board_cost(model: BoardSettings, vocabulary: Vocabulary) -> ModelCost:
    slot_embedding_count = (model.width + model.slot_size) * _SLOT_COUNT
    embedding_count = _count_token_embedding_parameters(model, vocabulary) + slot_embedding_count
    if vocabulary.name == "uci":
        embedding_count += _UCI_GROUP_COUNT * 2 * _SLOT_COUNT
    layer_shapes = [_get_move_layer_shape(model), _get_position_layer_shape(model), *_list_slot_layer_shapes(model)]
    linear_count = sum(count_linear_parameters(*shape) for shape in layer_shapes)
    linear_count += _count_field_head_parameters(model, vocabulary)
    if model.relative_tables:
        table_parameter_count = _count_tables(model) * _PAIR_OFFSET_COUNT + _TRIPLE_OFFSET_COUNT
    else:
        table_parameter_count = (_count_tables(model) + _SLOT_COUNT) * _PAIR_COUNT
    return ModelCost(
        parameter_count=embedding_count + linear_count + table_parameter_count,
        embedding_parameter_count=embedding_count,
        flop_rates=_estimate_flop_rates(model, vocabulary),
    )

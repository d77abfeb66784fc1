"""Attention over packed games: they are concatenated into one row, and no game attends to another."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from tinychess.models.base import GPU_SIZE_MULTIPLE
from tinychess.models.transformer.modeling import Attention


def attend_with_padded_heads(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """Causal attention, with zeros appended to each head so that CUDA can use a fused kernel."""
    head_size = query.shape[-1]
    query, key, value = (functional.pad(x, (0, -head_size % GPU_SIZE_MULTIPLE)) for x in (query, key, value))
    output = functional.scaled_dot_product_attention(query, key, value, None, dropout, True, scale=head_size**-0.5)
    return output[..., :head_size]


class PaddedAttention(Attention):
    """Pads each game to a row of its own for torch's fused causal attention, so that no other layer sees padding."""

    def __init__(self, position_ids: Tensor, offsets: Tensor, max_length: int) -> None:
        super().__init__()
        self.padded_shape = len(offsets) - 1, max_length
        game_indices = (position_ids == 0).cumsum(0) - 1
        self.padded_indices = game_indices * max_length + position_ids

    def pad_games(self, x: Tensor) -> Tensor:
        """Map (1, token_count, ...) to (game_count, max_length, ...)."""
        game_count, max_length = self.padded_shape
        padded = x.new_zeros(game_count * max_length, *x.shape[2:])
        return padded.index_copy(0, self.padded_indices, x[0]).unflatten(0, self.padded_shape)

    def pack_games(self, padded: Tensor) -> Tensor:
        """The inverse of `pad_games`."""
        return padded.flatten(0, 1).index_select(0, self.padded_indices)[None]

    def compute_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        if query.is_cuda and query.shape[-1] % GPU_SIZE_MULTIPLE:
            return attend_with_padded_heads(query, key, value, dropout)
        return super().compute_attention(layer, query, key, value, dropout)

    def __call__(self, layer: int, qkv: Tensor, turn: Tensor | None, dropout: float) -> Tensor:
        rotary_embedding = None if turn is None else self.pad_games(turn)
        return self.pack_games(super().__call__(layer, self.pad_games(qkv), rotary_embedding, dropout))


def get_hidden_states(output: Tensor | Sequence[Tensor]) -> Tensor:
    """Return (token_count, width) from the result of `hidden` on packed games. A custom model may return a tuple."""
    return (output if isinstance(output, Tensor) else output[0]).squeeze(0)

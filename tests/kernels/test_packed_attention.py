import pytest
import torch

from tinychess.kernels.packed_attention import KernelAttention
from tinychess.models.transformer.packing import PaddedAttention


@pytest.mark.parametrize(("head_size", "has_rope"), [(16, True), (28, False), (6, True), (7, False), (140, True)])
def test_kernel_attention_matches_plain_torch(head_size, has_rope):
    lengths = [1, 70, 200, 64, 3]
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    padded_attention = PaddedAttention(torch.cat([torch.arange(length) for length in lengths]), offsets, max(lengths))
    kernel_attention = KernelAttention(offsets, max(lengths))
    qkv = torch.randn(1, sum(lengths), 3, 3, head_size, requires_grad=True)
    angles = torch.randn(1, sum(lengths), head_size // 2)
    rotary_embedding = torch.cat([angles.cos(), angles.sin()], -1) if has_rope else None

    def compute_output_and_gradient(attention):
        output = attention(0, qkv, rotary_embedding, 0.0)
        return output, *torch.autograd.grad(output.sin().sum(), qkv)

    results = map(compute_output_and_gradient, (kernel_attention, padded_attention))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-3 * expected.norm()


def test_gradient_of_short_game_is_independent_of_earlier_games():
    torch.manual_seed(0)
    short_game = 5 * torch.randn(1, 5, 3, 2, 16).bfloat16()
    gradients = []
    for game_count in (1, 300):
        long_game = 5 * torch.randn(1, 31, 3, 2, 16).bfloat16()
        qkv = torch.cat([long_game, *[short_game] * game_count], 1).requires_grad_()
        offsets = torch.tensor([0, *range(31, qkv.shape[1] + 1, 5)])
        output = KernelAttention(offsets, 31)(0, qkv, None, 0.0)
        gradients.append(torch.autograd.grad(output.sum(), qkv)[0][0, -5:])
    assert torch.equal(*gradients)


def apply_attention_with_dropout(qkv):
    torch.manual_seed(0)
    return KernelAttention(torch.tensor([0, 300]), 300)(0, qkv, None, 0.25)


def test_dropout_has_expected_mean_and_variance():
    output = apply_attention_with_dropout(torch.ones(1, 300, 3, 4, 8))
    assert output.mean() == pytest.approx(1, abs=0.02)
    assert output[0, 200:].std() == pytest.approx((0.25 / 0.75 / 250) ** 0.5, rel=0.2)


def test_dropout_gradient_matches_finite_difference():
    torch.manual_seed(1)
    qkv = torch.randn(1, 300, 3, 4, 8, requires_grad=True)
    direction = torch.randn_like(qkv)
    weights = torch.randn(1, 300, 32)
    (gradient,) = torch.autograd.grad((apply_attention_with_dropout(qkv) * weights).sum(), qkv)
    upper = apply_attention_with_dropout(qkv + 0.01 * direction)
    lower = apply_attention_with_dropout(qkv - 0.01 * direction)
    expected = ((upper - lower) * weights).sum() / 0.02
    assert (gradient * direction).sum().item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize(("token_count", "rotary_size"), [(9, 8), (10, 4)])
def test_kernel_attention_rejects_mismatched_shapes(token_count, rotary_size):
    attention = KernelAttention(torch.tensor([0, 10]), 10)
    with pytest.raises(NotImplementedError, match="needs shape"):
        attention(0, torch.ones(1, token_count, 3, 2, 8), torch.ones(1, token_count, rotary_size), 0.0)

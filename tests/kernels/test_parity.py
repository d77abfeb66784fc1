import pytest
import torch
from torch import nn

from tinychess.kernels.parity import FastPath, disable_mismatched_fast_paths


def keep_output(output):
    return output


def double_gradient(output):
    return 2 * output - output.detach()


def raise_error(output):
    raise RuntimeError("unsupported")


def raise_in_bf16(output):
    return raise_error(output) if output.dtype == torch.bfloat16 else output


def select_paths(transforms, precision="fp32", reference=keep_output, **options):
    """Return whether each path stays enabled. Path i applies `transforms[i]` to the output of a linear layer."""
    layer = nn.Linear(4, 4)
    paths = [FastPath(str(index), is_enabled=True, **options) for index in range(len(transforms))]

    def compute_loss():
        enabled = [transform for path, transform in zip(paths, transforms, strict=True) if path.is_enabled]
        return (*enabled, reference)[0](layer(torch.ones(4))).float().square().sum()

    disable_mismatched_fast_paths(layer, paths, compute_loss, precision)
    return [path.is_enabled for path in paths]


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([keep_output, keep_output], [True, True]),
        ([double_gradient, keep_output], [False, True]),
        ([raise_error, double_gradient], [False, False]),
    ],
)
def test_paths_are_disabled_in_order_until_gradients_match(transforms, expected):
    assert select_paths(transforms) == expected


def test_path_that_raises_only_in_training_precision_is_disabled():
    assert select_paths([raise_in_bf16], "fp32") == [True]
    assert select_paths([raise_in_bf16], "bf16") == [False]


@pytest.mark.parametrize("is_kept", [False, True])
def test_path_without_reference_follows_its_option(is_kept):
    assert select_paths([keep_output], reference=raise_error, is_kept_without_reference=is_kept) == [is_kept]

"""The blocked linear layer, compared with torch's own."""

import pytest
import torch
from torch import nn

from tinychess.kernels import blocked_linear


@pytest.mark.parametrize(
    ("output_size", "has_bias", "batch_shape", "is_blocked"),
    [
        (1024, True, (1, 5), True),
        (1027, False, (8,), True),
        (1027, True, (2, 3), True),
        (1024, True, (1,), False),
        (1024, True, (40,), False),
        (32, True, (5,), False),
    ],
)
def test_outputs_equal_torchs_and_only_large_layers_on_few_rows_are_blocked(
    output_size, has_bias, batch_shape, is_blocked, monkeypatch
):
    torch.manual_seed(0)
    layer = nn.Linear(512, output_size, has_bias)
    x = torch.randn(*batch_shape, 512)
    original_run_parallel = blocked_linear.run_parallel
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return original_run_parallel(*arguments)

    monkeypatch.setattr(blocked_linear, "run_parallel", record_call)
    with torch.no_grad(), blocked_linear.BlockedLinearMode():
        actual = layer(x)
    torch.testing.assert_close(actual, layer(x))
    assert bool(calls) == is_blocked

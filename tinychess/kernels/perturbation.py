"""Noise for the weights of a model whose two implementations are being compared."""

import torch
from torch import nn

_NOISE_SCALE = 0.3  # relative to a weight that preserves the variance of its input


def perturb_weights(module: nn.Module) -> None:
    """Add fixed noise, so that a zero-initialised layer has an effect. The global random state is not used.

    Each parameter gets new storage, so the caller can restore its earlier `data`.
    """
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.numel() and parameter.is_floating_point():
            fan_in = parameter.shape[-1] if parameter.ndim else 1
            noise = torch.randn(parameter.shape, generator=generator).to(parameter.device, parameter.dtype)
            parameter.data = noise.mul_(_NOISE_SCALE * fan_in**-0.5).add_(parameter.data)

"""The gated norm in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from cqsa_kernels.dispatch import accumulation_dtype


def gated_norm(y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    """weight * RMSNorm(y * silu(gate)) over [batch, length, channels], each group of channels normed on its own."""
    dtype = accumulation_dtype(y.dtype)
    gated = (y * silu(gate.to(dtype))).unflatten(-1, (groups, -1))
    normed = gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps)
    return (normed.flatten(-2) * weight).to(y.dtype)

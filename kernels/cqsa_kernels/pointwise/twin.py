"""The elementwise chains in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _turned(q, cos, sin), _turned(k, cos, sin)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if (width := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_turned(x[..., :width], cos, sin), x[..., width:]], -1)
    first, second = x.chunk(2, -1)
    return (x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]).to(x.dtype)

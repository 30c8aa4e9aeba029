"""The elementwise chains in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def turned(x: Tensor) -> Tensor:
        if (width := cos.shape[-1]) < x.shape[-1]:
            return torch.cat([turned(x[..., :width]), x[..., width:]], -1)
        first, second = x.chunk(2, -1)
        return (x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]).to(x.dtype)

    return turned(q), turned(k)

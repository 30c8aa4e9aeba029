"""The causal convolution in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from cqsa_kernels.dispatch import accumulation_dtype


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor, history: Tensor | None, documents: Tensor | None) -> Tensor:
    """SiLU of a depthwise convolution over x [batch, length, channels], with weight [channels, width].

    `history` [batch, width - 1, channels] holds the inputs before x. `documents` [batch, length] never decreases, and
    a token sees no input of an earlier document.
    """
    length, width = x.shape[1], weight.shape[1]
    dtype = accumulation_dtype(x.dtype)
    inputs = pad(x, (0, 0, width - 1, 0)) if history is None else torch.cat([history.to(x.dtype), x], 1)
    taps = weight.to(dtype).T.contiguous()
    total = torch.addcmul(bias.to(dtype), x, taps[-1])
    for tap in range(width - 1):
        earlier = inputs[:, tap : tap + length]
        if documents is not None:
            sources = (torch.arange(length, device=x.device) + tap + 1 - width).clamp(min=0)
            earlier = earlier.masked_fill((documents[:, sources] != documents)[..., None], 0)
        total = torch.addcmul(total, earlier, taps[tap])
    return silu(total).to(x.dtype)

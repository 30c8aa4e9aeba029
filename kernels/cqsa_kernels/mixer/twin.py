"""What a Mamba-2 mixer does between its two projections, in plain PyTorch. Autograd supplies the backward pass."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from cqsa_kernels.dispatch import accumulation_dtype
from cqsa_kernels.mixer.parameters import Parameters, Shape
from cqsa_kernels.ssd.twin import scan


def mix(
    projected: Tensor,
    parameters: Parameters,
    shape: Shape,
    history: Tensor | None,
    initial: Tensor | None,
    documents: Tensor | None,
    real: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """See `cqsa_kernels.mixer.mix`."""
    dtype = accumulation_dtype(projected.dtype)
    gate, unmixed, dt = shape.split(projected)
    # 1. The convolution over x, B and C.
    x, B, C = shape.scan_inputs(_causal_conv(unmixed, parameters.conv_weight, parameters.conv_bias, history, documents))
    # 2. The scan.
    y, final = scan(x, *rates(dt, parameters, real), B, C, parameters.D, initial, documents)
    # 3. The gate, and a norm over each group.
    gated = (y.flatten(2) * silu(gate.to(dtype))).unflatten(-1, (shape.groups, -1))
    normed = gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + shape.eps)
    return (normed.flatten(2) * parameters.norm_weight).to(projected.dtype), final


def rates(dt: Tensor, parameters: Parameters, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scan's dt and A, from the projection's dt."""
    dtype = accumulation_dtype(dt.dtype)
    dt = softplus(dt + parameters.dt_bias.to(dtype))
    return dt if real is None else dt * real[..., None], -parameters.A_log.to(dtype).exp()


def step(
    projected: Tensor, parameters: Parameters, shape: Shape, history: Tensor, state: Tensor, real: Tensor | None
) -> Tensor:
    """See `cqsa_kernels.mixer.step`."""
    out, final = mix(projected, parameters, shape, history, state, None, real)
    shifted = torch.cat([history[:, 1:], shape.split(projected)[1].to(history.dtype)], 1)
    history.copy_(shifted if real is None else torch.where(real[..., None], shifted, history))
    state.copy_(final)
    return out


def _causal_conv(x: Tensor, weight: Tensor, bias: Tensor, history: Tensor | None, documents: Tensor | None) -> Tensor:
    length, width = x.shape[1], weight.shape[-1]
    dtype = accumulation_dtype(x.dtype)
    inputs = pad(x, (0, 0, width - 1, 0)) if history is None else torch.cat([history.to(x.dtype), x], 1)
    taps = weight[:, 0].to(dtype).T.contiguous()
    total = torch.addcmul(bias.to(dtype), x, taps[-1])
    for tap in range(width - 1):
        earlier = inputs[:, tap : tap + length]
        if documents is not None:
            sources = (torch.arange(length, device=x.device) + tap + 1 - width).clamp(min=0)
            earlier = earlier.masked_fill((documents[:, sources] != documents)[..., None], 0)
        total = torch.addcmul(total, earlier, taps[tap])
    return silu(total).to(x.dtype)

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
    gate, unmixed, dt = shape.split(projected)
    # 1. The convolution over x, B and C.
    x, B, C = shape.scan_inputs(_causal_conv(unmixed, parameters.conv_weight, parameters.conv_bias, history, documents))
    # 2. The scan.
    y, final = scan(x, *rates(dt, parameters, real), B, C, parameters.D, initial, documents)
    # 3. The gate, and a norm over each group.
    return _gated_norm(y, gate, parameters.norm_weight, shape), final


def rates(dt: Tensor, parameters: Parameters, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scan's dt and A, from the projection's dt."""
    dtype = accumulation_dtype(dt.dtype)
    dt = softplus(dt + parameters.dt_bias.to(dtype))
    return dt if real is None else dt * real[..., None], -parameters.A_log.to(dtype).exp()


def step(
    projected: Tensor, parameters: Parameters, shape: Shape, history: Tensor, state: Tensor, real: Tensor | None
) -> Tensor:
    """See `cqsa_kernels.mixer.step`."""
    dtype = accumulation_dtype(projected.dtype)
    gate, unmixed, dt = shape.split(projected)
    # 1. The convolution is one weighted sum.
    inputs = torch.cat([history.to(unmixed.dtype), unmixed], 1)
    history.copy_(inputs[:, 1:] if real is None else torch.where(real[..., None], inputs[:, 1:], history))
    total = (inputs * parameters.conv_weight.permute(1, 2, 0).to(dtype)).sum(1, keepdim=True)
    x, B, C = shape.scan_inputs(silu(total.add_(parameters.conv_bias)).to(projected.dtype).to(dtype))
    # 2. The recurrence itself: for one token, the scan's chunks cost far more.
    dt, A = rates(dt, parameters, real)
    by_group = state.view(*B.shape[:3], -1, shape.state)
    state.mul_((dt * A).exp_().view(-1, shape.heads, 1, 1))
    by_group.addcmul_((x * dt[..., None]).view(*B.shape[:3], -1, 1), B[..., None, :])
    y = (by_group * C[..., None, :]).sum(-1).view_as(x).addcmul_(x, parameters.D[:, None])
    return _gated_norm(y.to(projected.dtype), gate, parameters.norm_weight, shape)


def _gated_norm(y: Tensor, gate: Tensor, weight: Tensor, shape: Shape) -> Tensor:
    gated = (y.flatten(2) * silu(gate.to(accumulation_dtype(gate.dtype)))).unflatten(-1, (shape.groups, -1))
    normed = gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + shape.eps)
    return (normed.flatten(2) * weight).to(gate.dtype)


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

"""The scan's two passes as sequences of launches. They fill tensors that the caller provides."""

import torch
from torch import Tensor

from cqsa_kernels.ssd import configs
from cqsa_kernels.ssd.decay import Rates, decay_factors, decay_gradients
from cqsa_kernels.ssd.gradients import chunk_gradients
from cqsa_kernels.ssd.sweep import sweep


def empty_state(x: Tensor, B: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], *x.shape[2:], B.shape[3], dtype=torch.float32)


def forward(
    x: Tensor,
    B: Tensor,
    C: Tensor,
    rates: Rates,
    D: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    y: Tensor,
    final: Tensor,
) -> None:
    config = configs.choose(x, B)
    factors, documents = decay_factors(rates, seq_idx, config.chunk)
    x, B, C, y = (each.transpose(1, 2) for each in (x, B, C, y))
    sweep(x, B, C, initial, factors, config, y=y, final=final, D=D, documents=documents)


def backward(
    x: Tensor,
    B: Tensor,
    C: Tensor,
    rates: Rates,
    D: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    dy: Tensor,
    dfinal: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor, Tensor],
) -> Tensor:
    """`gradients` are dx (which may be dy itself), dB and dC stacked, ddt and dinitial. Returns `decay_gradients`."""
    dx, dBC, ddt, dinitial = gradients
    config = configs.choose(x, B)
    factors, documents = decay_factors(rates, seq_idx, config.chunk)
    x, B, C, dy, dx, dBC = (each.transpose(-3, -2) for each in (x, B, C, dy, dx, dBC))
    # The states can be larger than x, so they are computed again rather than kept from the forward pass.
    states, dstates = x.new_empty(2, x.shape[0] * x.shape[1], factors.shape[2], *dinitial.shape[2:])
    sweep(x, B, C, initial, factors, config, dy=dy, dfinal=dfinal, states=states, dstates=dstates, dinitial=dinitial)
    paths = chunk_gradients(x, B, C, D, dy, factors, documents, states, dstates, dx, dBC, config)
    return decay_gradients(rates, factors, paths, ddt)

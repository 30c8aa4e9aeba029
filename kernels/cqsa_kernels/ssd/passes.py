"""The scan's two passes as sequences of launches. They fill tensors that the caller provides."""

import torch
from torch import Tensor

from cqsa_kernels.dispatch import ceil_div
from cqsa_kernels.ssd import configs
from cqsa_kernels.ssd.decay import Rates, decay_factors, decay_gradients
from cqsa_kernels.ssd.gradients import chunk_gradients
from cqsa_kernels.ssd.sweep import sweep


def empty_state(x: Tensor, B: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], *x.shape[2:], B.shape[3], dtype=torch.float32)


def empty_chunk_states(x: Tensor, B: Tensor, kept: bool) -> Tensor:
    """Room for the state before each chunk, which the backward pass needs; empty if they are not `kept`."""
    chunks = ceil_div(x.shape[1], configs.choose(x, B).chunk) if kept else 0
    return x.new_empty(x.shape[0] * x.shape[2], chunks, x.shape[3], B.shape[3])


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
    states: Tensor,
) -> None:
    config = configs.choose(x, B)
    factors, documents = decay_factors(rates, seq_idx, config.chunk)
    x, B, C, y = (each.transpose(1, 2) for each in (x, B, C, y))
    sweep(x, B, factors, config, initial, final, states if states.numel() else None, y=y, C=C, D=D, documents=documents)


def backward(
    x: Tensor,
    B: Tensor,
    C: Tensor,
    rates: Rates,
    D: Tensor | None,
    states: Tensor,
    seq_idx: Tensor | None,
    dy: Tensor,
    dfinal: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor, Tensor],
) -> Tensor:
    """`gradients` are dx, dB and dC stacked, ddt and dinitial. Returns `decay_gradients`."""
    dx, dBC, ddt, dinitial = gradients
    config = configs.choose(x, B)
    factors, documents = decay_factors(rates, seq_idx, config.chunk)
    x, B, C, dy, dx, dBC = (each.transpose(-3, -2) for each in (x, B, C, dy, dx, dBC))
    dstates = torch.empty_like(states)
    sweep(dy, C, factors, config, dfinal, dinitial, dstates)
    paths = chunk_gradients(x, B, C, D, dy, factors, documents, states, dstates, dx, dBC, config)
    return decay_gradients(rates, factors, paths, ddt)

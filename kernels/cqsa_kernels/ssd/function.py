"""The SSD kernels as one autograd node."""

from typing import Any

import torch
from torch import Tensor

from cqsa_kernels.dispatch import launching_on, needs_gradients
from cqsa_kernels.opaque import opaque
from cqsa_kernels.ssd import passes
from cqsa_kernels.ssd.decay import Rates
from cqsa_kernels.ssd.passes import empty_state
from cqsa_kernels.ssd.step import step


def _forward_results(training: bool, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), empty_state(x, B), passes.empty_chunk_states(x, B, training)


@opaque("ssd", _forward_results)
def _forward(
    training: bool,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    y, final, states = _forward_results(training, x, dt, A, B)
    with launching_on(x.device):
        if x.shape[1] == 1 and initial is not None and not training:
            step(x, dt, A, B, C, D, initial, final, y)
        else:
            passes.forward(x, B, C, Rates(dt, A), D, initial, seq_idx, y, final, states)
    return y, final, states


def _backward_results(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *_: Any) -> tuple[Tensor, ...]:
    head_sums = A.new_empty(3, len(A), dtype=torch.float32)
    return x.new_empty(x.shape), dt.new_empty(dt.shape), B.new_empty(2, *B.shape), head_sums, empty_state(x, B)


@opaque("ssd_backward", _backward_results)
def _backward(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    states: Tensor,
    seq_idx: Tensor | None,
    dy: Tensor,
    dfinal: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    dx, ddt, dBC, _, dinitial = _backward_results(x, dt, A, B)
    with launching_on(x.device):
        gradients = (dx, dBC, ddt, dinitial)
        head_sums = passes.backward(x, B, C, Rates(dt, A), D, states, seq_idx, dy, dfinal, gradients)
    return dx, ddt, dBC, head_sums, dinitial


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        y, final, states = _forward(True, *inputs)
        *operands, initial, seq_idx = inputs
        ctx.save_for_backward(*operands, states, seq_idx)
        ctx.has_initial = initial is not None
        return y, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        x, dt, A, B, C, D, states, seq_idx = ctx.saved_tensors
        dx, ddt, dBC, head_sums, dinitial = _backward(x, dt, A, B, C, D, states, seq_idx, dy, dfinal.contiguous())
        dD = None if D is None else head_sums[1].to(D.dtype)
        return dx, ddt, head_sums[0].to(A.dtype), dBC[0], dBC[1], dD, dinitial if ctx.has_initial else None, None


def scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """See `cqsa_kernels.ssd.ssd`."""
    D, seq_idx = (None if small is None else small.contiguous() for small in (D, seq_idx))
    initial = None if initial_state is None else initial_state.float().contiguous()
    inputs = (x, dt, A.contiguous(), B, C, D, initial, seq_idx)
    if needs_gradients(*inputs):
        return Scan.apply(*inputs)
    return _forward(False, *inputs)[:2]

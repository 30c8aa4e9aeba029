"""silu(gate) * up. It keeps only its inputs for the backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import fast_sigmoid
from cqsa_kernels.dispatch import FUSED, ceil_div, launching_on, needs_gradients

BLOCK = 1024


@triton.jit
def _block(Gate: tl.tensor, Up: tl.tensor, rows: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < tl.cast(rows, tl.int64) * WIDTH
    gate = tl.load(Gate + places, inside, other=0.0).to(tl.float32)
    return places, inside, gate, tl.load(Up + places, inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def swiglu_forward(
    Gate: tl.tensor, Up: tl.tensor, Out: tl.tensor, rows: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places, inside, gate, up = _block(Gate, Up, rows, WIDTH, BLOCK)
    tl.store(Out + places, gate * fast_sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward(
    Gate: tl.tensor, Up: tl.tensor, DOut: tl.tensor, DGate: tl.tensor, DUp: tl.tensor, rows: int, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places, inside, gate, up = _block(Gate, Up, rows, WIDTH, BLOCK)
    sigmoid = fast_sigmoid(gate)
    shared = tl.load(DOut + places, inside, other=0.0) * sigmoid
    tl.store(DGate + places, shared * up * (1 + gate * (1 - sigmoid)), inside)
    tl.store(DUp + places, shared * gate, inside)


def _forward(gate: Tensor, up: Tensor) -> Tensor:
    out, size, width = torch.empty_like(gate), gate.numel(), gate.shape[-1]
    with launching_on(gate.device):
        swiglu_forward[(ceil_div(size, BLOCK),)](gate, up, out, size // width, width, BLOCK, **FUSED)
    return out


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _forward(gate, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate, dup, size, width = torch.empty_like(gate), torch.empty_like(up), gate.numel(), gate.shape[-1]
        with launching_on(gate.device):
            swiglu_backward[(ceil_div(size, BLOCK),)](
                gate, up, dout.contiguous(), dgate, dup, size // width, width, BLOCK, **FUSED
            )
        return dgate, dup


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """See `cqsa_kernels.pointwise.swiglu`."""
    return (SwiGLU.apply if needs_gradients(gate, up) else _forward)(gate.contiguous(), up.contiguous())

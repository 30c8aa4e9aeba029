"""weight * RMSNorm(y * silu(gate)), group by group. Tensors are [batch, length, inner], with rows evenly spaced."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import fast_sigmoid, load_rows, store_rows
from cqsa_kernels.dispatch import FUSED, block_width, ceil_div, hardware
from cqsa_kernels.mixer.conv import row_alignment
from cqsa_kernels.mixer.parameters import Shape

BLOCK_ELEMENTS = 1024


@triton.jit
def inverse_rms(gated: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(gated * gated, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def load_weight(Weight: tl.tensor, group: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(Weight + group * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["n_rows"])
def norm_forward(
    Y: tl.tensor, Gate: tl.tensor, gate_row: int, Weight: tl.tensor, Out: tl.tensor, n_rows: int, eps: float,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) % GROUPS
    rows = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, dense = rows < n_rows, (rows * GROUPS + group) * WIDTH
    gate = load_rows(Gate + rows * (gate_row // ALIGN * ALIGN) + group * WIDTH, valid, 1, WIDTH, BLOCK).to(tl.float32)
    gated = load_rows(Y + dense, valid, 1, WIDTH, BLOCK) * gate * fast_sigmoid(gate)
    out = gated * inverse_rms(gated, eps, WIDTH) * load_weight(Weight, group, WIDTH, BLOCK)[None, :]
    store_rows(Out + dense, valid, 1, out, WIDTH, ADD=False)


@triton.jit(do_not_specialize=["n_rows"])
def norm_backward(
    Y: tl.tensor, Gate: tl.tensor, gate_row: int, Weight: tl.tensor, DOut: tl.tensor, Result: tl.tensor,
    Sums: tl.tensor, n_rows: int, eps: float, GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """The result is dy, with the weight's gradient in Sums; without Sums it is the gate's gradient."""
    group, share = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    weight = load_weight(Weight, group, WIDTH, BLOCK)[None, :]
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(share * ROWS, n_rows, tl.num_programs(0) // GROUPS * ROWS):
        rows = tl.cast(first, tl.int64) + tl.arange(0, ROWS)
        valid, dense = rows < n_rows, (rows * GROUPS + group) * WIDTH
        projected = rows * (gate_row // ALIGN * ALIGN) + group * WIDTH
        gate = load_rows(Gate + projected, valid, 1, WIDTH, BLOCK).to(tl.float32)
        y, dout = load_rows(Y + dense, valid, 1, WIDTH, BLOCK), load_rows(DOut + dense, valid, 1, WIDTH, BLOCK)
        sigmoid = fast_sigmoid(gate)
        gated = y * gate * sigmoid
        scale = inverse_rms(gated, eps, WIDTH)
        normed, dnormed = gated * scale, dout * weight
        dgated = (dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / WIDTH)) * scale * sigmoid
        if Sums is None:
            store_rows(Result + projected, valid, 1, dgated * y * (1 + gate * (1 - sigmoid)), WIDTH, ADD=False)
        else:
            dweight += tl.where(valid[:, None], dout * normed, 0.0)
            store_rows(Result + dense, valid, 1, dgated * gate, WIDTH, ADD=False)
    if Sums is not None:
        columns = tl.arange(0, BLOCK)
        tl.store(Sums + tl.program_id(0) * WIDTH + columns, tl.sum(dweight, 0), columns < WIDTH)


def _geometry(gate: Tensor, shape: Shape) -> tuple[int, tuple, int]:
    """How many blocks of rows there are, the arguments that both kernels end with, and the warps."""
    n_rows, width = gate.shape[0] * gate.shape[1], shape.inner // shape.groups
    block = block_width(width)
    rows = max(1, BLOCK_ELEMENTS // block)
    sizes = (n_rows, shape.eps, shape.groups, width, block, rows, row_alignment(gate))
    return ceil_div(n_rows, rows), sizes, min(rows * block // 512, 32)


def forward(y: Tensor, gate: Tensor, weight: Tensor, shape: Shape, out: Tensor) -> None:
    blocks, sizes, warps = _geometry(gate, shape)
    norm_forward[(blocks * shape.groups,)](y, gate, gate.stride(1), weight, out, *sizes, num_warps=warps, **FUSED)


def backward(y: Tensor, gate: Tensor, weight: Tensor, shape: Shape, dout: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y and of the weight."""
    blocks, sizes, warps = _geometry(gate, shape)
    shares = min(blocks, ceil_div(32 * hardware(y.device).processors, warps * shape.groups))
    dy, sums = torch.empty_like(y), y.new_empty(shares, shape.inner, dtype=torch.float32)
    norm_backward[(shares * shape.groups,)](
        y, gate, gate.stride(1), weight, dout, dy, sums, *sizes, num_warps=warps, **FUSED
    )
    return dy, sums.sum(0)


def gate_backward(y: Tensor, gate: Tensor, weight: Tensor, shape: Shape, dout: Tensor, dgate: Tensor) -> None:
    """Fills dgate, which is laid out like the gate."""
    blocks, sizes, warps = _geometry(gate, shape)
    norm_backward[(blocks * shape.groups,)](
        y, gate, gate.stride(1), weight, dout, dgate, None, *sizes, num_warps=warps, **FUSED
    )

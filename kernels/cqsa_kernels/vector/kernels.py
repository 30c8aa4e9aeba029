"""A matrix-vector product that streams its matrix once, and an RMS norm that reads its row once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.dispatch import FUSED, block_width, launching_on
from cqsa_kernels.mixer.norm import inverse_rms, load_weight

COLUMNS = 2048


@triton.jit
def vector_product(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    Weight += row.to(tl.int64) * WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, WIDTH, BLOCK, loop_unroll_factor=2):
        columns = first + tl.arange(0, BLOCK)
        weights = tl.load(Weight + columns, columns < WIDTH, other=0.0, eviction_policy="evict_first")
        total += weights.to(tl.float32) * tl.load(X + columns, columns < WIDTH, other=0.0)
    tl.store(Out + row, tl.sum(total) + (0.0 if Bias is None else tl.load(Bias + row).to(tl.float32)))


@triton.jit
def vector_norm(
    X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x, weight = tl.load(X + places, columns < WIDTH, other=0.0).to(tl.float32), load_weight(Weight, 0, WIDTH, BLOCK)
    tl.store(Out + places, x * inverse_rms(x, eps, WIDTH) * weight, columns < WIDTH)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    n_rows, width = weight.shape
    out = x.new_empty(*x.shape[:-1], n_rows)
    with launching_on(x.device):
        vector_product[(n_rows,)](x, weight, bias, out, width, min(COLUMNS, block_width(width)), **FUSED)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    with launching_on(x.device):
        vector_norm[(x.numel() // width,)](x, weight, out, eps, width, block_width(width), num_warps=8, **FUSED)
    return out

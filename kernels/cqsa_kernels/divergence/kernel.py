"""One program for each row. The first pass finds both softmaxes' sums, and the second the divergence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.dispatch import FUSED, block_width, launching_on

COLUMNS = 4096


@triton.jit
def _softmax_sums(Row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The largest logit, and the log of the sum beyond it. Added together, they would lose the latter's digits."""
    peak, total = float("-inf"), 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(Row + columns, columns < WIDTH, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    return peak, tl.log(total)


@triton.jit
def row_divergence(
    Logits: tl.tensor, Target: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    Logits, Target = Logits + row * WIDTH, Target + row * WIDTH
    peak, log_sum = _softmax_sums(Logits, WIDTH, BLOCK)
    target_peak, target_log_sum = _softmax_sums(Target, WIDTH, BLOCK)
    terms = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        predicted = tl.load(Logits + columns, inside, other=0.0).to(tl.float32) - peak - log_sum
        target = tl.load(Target + columns, inside, other=0.0).to(tl.float32) - target_peak - target_log_sum
        shares = tl.where(inside, tl.exp(target), 0.0)
        terms += shares * (target - predicted)
        if GRADIENT:
            tl.store(Logits + columns, tl.exp(predicted) - shares, inside)
    tl.store(Out + row, tl.sum(terms))


def divergence(logits: Tensor, target_logits: Tensor, leave_gradient: bool) -> Tensor:
    rows, width = logits.shape
    out, block = logits.new_empty(rows, dtype=torch.float32), min(COLUMNS, block_width(width))
    with launching_on(logits.device):
        row_divergence[(rows,)](logits, target_logits, out, width, block, leave_gradient, num_warps=8, **FUSED)
    return out

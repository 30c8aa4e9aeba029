"""Merges attention results over disjoint keys by their log-sum-exp."""

import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import load_rows, offset, store_rows, token_pointers
from cqsa_kernels.dispatch import FUSED, block_width, ceil_div, launching_on

ROWS = 16


@triton.jit
def add_part(peak: tl.tensor, total: tl.tensor, acc: tl.tensor, lse: tl.tensor, values: tl.tensor) -> tuple:
    """Running sums relative to `peak`, after one more finished result has joined them."""
    new_peak = tl.maximum(peak, lse)
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    decay, weight = tl.exp(peak - shift), tl.exp(lse - shift)
    return new_peak, total * decay + weight, acc * decay[:, None] + values * weight[:, None]


@triton.jit
def store_result(
    Out: tl.tensor, stride: tl.tensor, Lse: tl.tensor, valid: tl.tensor, peak: tl.tensor, total: tl.tensor,
    acc: tl.tensor, DIM: tl.constexpr, RESUME: tl.constexpr,
) -> None:  # fmt: skip
    """Normalise and store running sums, with RESUME merged into what Out and Lse hold."""
    if RESUME:
        # Only now: tensor cores truncate, so a long sum that stayed in their accumulator would shrink.
        earlier = load_rows(Out, valid, stride, DIM, acc.shape[1]).to(tl.float32)
        peak, total, acc = add_part(peak, total, acc, tl.load(Lse, valid, other=0.0), earlier)
        tl.debug_barrier()
    total = tl.where(total == 0, 1.0, total)
    store_rows(Out, valid, stride, acc / total[:, None], DIM, ADD=False)
    tl.store(Lse, peak + tl.log(total), valid)


@triton.jit(
    do_not_specialize=["lse_batch", "lse_head", "n_parts", "heads", "n_queries"],
    do_not_specialize_on_alignment=["Lse"],
)
def attention_merge(
    Parts: tl.tensor, part_strides: tl.tuple, PartLses: tl.tensor, Out: tl.tensor, out_strides: tl.tuple,
    Lse: tl.tensor, lse_batch: int, lse_head: int, n_parts: int, heads: int, n_queries: int, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, ROWS: tl.constexpr, RESUME: tl.constexpr,
) -> None:  # fmt: skip
    row_blocks = tl.cdiv(n_queries, ROWS)
    queries = tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS)
    head = tl.program_id(0) // row_blocks % heads
    batch = tl.program_id(0) // row_blocks // heads
    valid = queries < n_queries
    Out = token_pointers(Out, out_strides, batch, head, queries)
    Lse += offset((lse_batch, lse_head), batch, head) + queries

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    acc = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for part in tl.range(batch * n_parts, (batch + 1) * n_parts, loop_unroll_factor=4):
        part_lse = tl.load(PartLses + (tl.cast(part, tl.int64) * heads + head) * n_queries + queries, valid, other=0.0)
        values = load_rows(token_pointers(Parts, part_strides, part, head, queries), valid, 1, DIM, BLOCK_DIM)
        peak, total, acc = add_part(peak, total, acc, part_lse, values)
    store_result(Out, out_strides[3], Lse, valid, peak, total, acc, DIM, RESUME)


def merge(parts: Tensor, part_lses: Tensor, out: Tensor, lse: Tensor, resume: bool) -> None:
    """See `twin.merge`."""
    batch, n_parts, heads, n_queries, dim = parts.shape
    parts = parts.flatten(0, 1)
    assert parts.stride(3) == 1 or dim == 1
    with launching_on(out.device):
        attention_merge[(ceil_div(n_queries, ROWS) * heads * batch,)](
            parts, parts.stride(), part_lses.contiguous(), out, out.stride(), lse, *lse.stride()[:2], n_parts, heads,
            n_queries, dim, block_width(dim), ROWS, resume, **FUSED,
        )  # fmt: skip

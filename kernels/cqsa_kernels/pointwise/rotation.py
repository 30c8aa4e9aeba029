"""RoPE on queries and keys in one launch. The backward pass is the same kernel, turning the other way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import load_rows, store_rows
from cqsa_kernels.dispatch import FUSED, block_width, launching_on, needs_gradients

HEADS_A_STEP = tl.constexpr(16)


@triton.jit
def _turn(
    X: tl.tensor, Out: tl.tensor, token: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEADS: tl.constexpr,
    HALF: tl.constexpr, REST: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for start in tl.static_range(0, HEADS, HEADS_A_STEP):
        heads = start + tl.arange(0, HEADS_A_STEP)
        rows, valid = (token * HEADS + heads) * (2 * HALF + REST), heads < HEADS
        first = load_rows(X + rows, valid, 1, HALF, cos.shape[1])
        second = load_rows(X + rows + HALF, valid, 1, HALF, cos.shape[1])
        store_rows(Out + rows, valid, 1, first * cos - second * sin, HALF, ADD=False)
        store_rows(Out + rows + HALF, valid, 1, second * cos + first * sin, HALF, ADD=False)
        if REST > 0:
            unturned = load_rows(X + rows + 2 * HALF, valid, 1, REST, REST_BLOCK)
            store_rows(Out + rows + 2 * HALF, valid, 1, unturned, REST, ADD=False)


@triton.jit(do_not_specialize=["angles"])
def rope(
    Q: tl.tensor, K: tl.tensor, TurnedQ: tl.tensor, TurnedK: tl.tensor, Cos: tl.tensor, Sin: tl.tensor, angles: int,
    direction: float, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
    REST: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    places = (tl.program_id(0) % angles).to(tl.int64) * (2 * HALF) + columns
    cos = tl.load(Cos + places, columns < HALF, other=0.0).to(tl.float32)
    sin = tl.load(Sin + places, columns < HALF, other=0.0).to(tl.float32) * direction
    _turn(Q, TurnedQ, token, cos, sin, HEADS, HALF, REST, REST_BLOCK)
    _turn(K, TurnedK, token, cos, sin, KV_HEADS, HALF, REST, REST_BLOCK)


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    batch, length, heads, dim = q.shape
    half, rest = cos.shape[-1] // 2, dim - cos.shape[-1]
    results = q.new_empty(q.shape), k.new_empty(k.shape)
    with launching_on(q.device):
        rope[(batch * length,)](
            q.contiguous(), k.contiguous(), *results, cos.contiguous(), sin.contiguous(), len(cos) * length, direction,
            heads, k.shape[2], half, block_width(half), rest, block_width(rest), **FUSED,
        )  # fmt: skip
    return results


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _turned(q, k, cos, sin, 1.0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_turned(dq, dk, cos, sin, -1.0), None, None


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """See `cqsa_kernels.pointwise.rotate`."""
    batch, length, _, dim = q.shape
    if cos.shape[:-1] not in ((batch, length), (1, length)) or cos.shape[-1] not in range(2, dim + 1, 2):
        raise ValueError(f"RoPE needs angles of {batch, length} and an even width up to {dim}; got {tuple(cos.shape)}.")
    return Rotation.apply(q, k, cos, sin) if needs_gradients(q, k) else _turned(q, k, cos, sin, 1.0)

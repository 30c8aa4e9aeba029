"""Loads, stores and the one-token update of contiguous fp32 states [..., head_dim, state]."""

import triton
import triton.language as tl

from cqsa_kernels.blocks import load_rows, store_rows


@triton.jit
def load_state(
    States: tl.tensor, index: tl.tensor, channels: tl.tensor, DIM: tl.constexpr, STATE: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[channels, BLOCK_STATE] of the index-th state."""
    Rows = States + tl.cast(index, tl.int64) * (DIM * STATE) + channels * STATE
    return load_rows(Rows, channels < DIM, 1, STATE, BLOCK_STATE)


@triton.jit
def store_state(
    States: tl.tensor, index: tl.tensor, channels: tl.tensor, state: tl.tensor, DIM: tl.constexpr, STATE: tl.constexpr
) -> None:
    Rows = States + tl.cast(index, tl.int64) * (DIM * STATE) + channels * STATE
    store_rows(Rows, channels < DIM, 1, state, STATE, ADD=False)


@triton.jit
def advance(state: tl.tensor, x: tl.tensor, dt: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tuple:
    """The state after one token, and that token's output without the skip term."""
    state = state * tl.exp(dt * a) + (dt * x)[:, None] * b[None, :]
    return state, tl.sum(state * c[None, :], 1)

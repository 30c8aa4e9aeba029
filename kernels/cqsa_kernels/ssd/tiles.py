"""Addressing of [batch, length, heads, width] tensors and of states, shared by the SSD kernels."""

import triton
import triton.language as tl


@triton.jit
def token_tile(
    X: tl.tensor, strides: tl.tuple, batch: tl.tensor, first: tl.tensor, head: tl.tensor, columns: tl.tensor,
    length: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple:  # fmt: skip
    """Pointers to [CHUNK, columns] of one head, and which of them lie inside the tensor."""
    t = tl.arange(0, CHUNK)[:, None]
    X += tl.cast(batch, tl.int64) * strides[0] + tl.cast(first, tl.int64) * strides[1]
    X += tl.cast(head, tl.int64) * strides[2]
    inside = t < length - first
    if tl.constexpr(WIDTH) % columns.shape[0] != 0:
        inside &= columns[None, :] < WIDTH
    return X + (t.to(tl.int64) * strides[1] + columns[None, :].to(tl.int64) * strides[3]), inside


@triton.jit
def load_tokens(
    X: tl.tensor, strides: tl.tuple, batch: tl.tensor, first: tl.tensor, head: tl.tensor, columns: tl.tensor,
    length: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, inside = token_tile(X, strides, batch, first, head, columns, length, WIDTH, CHUNK)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def state_tile(
    States: tl.tensor, index: tl.tensor, channels: tl.tensor, DIM: tl.constexpr, STATE: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> tuple:  # fmt: skip
    """Pointers to [channels, BLOCK_STATE] of the index-th contiguous [DIM, STATE] state, and which lie inside it."""
    n = tl.arange(0, BLOCK_STATE)[None, :]
    pointers = States + tl.cast(index, tl.int64) * (DIM * STATE) + (channels[:, None] * STATE + n)
    return pointers, (channels[:, None] < DIM) & (n < STATE)


@triton.jit
def load_state(
    States: tl.tensor, index: tl.tensor, channels: tl.tensor, DIM: tl.constexpr, STATE: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, inside = state_tile(States, index, channels, DIM, STATE, BLOCK_STATE)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_state(
    States: tl.tensor, index: tl.tensor, channels: tl.tensor, state: tl.tensor, DIM: tl.constexpr, STATE: tl.constexpr
) -> None:
    pointers, inside = state_tile(States, index, channels, DIM, STATE, state.shape[1])
    tl.store(pointers, state, inside)

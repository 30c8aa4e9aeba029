"""One token of the scan: a single pass over the state."""

import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import offset
from cqsa_kernels.dispatch import FUSED, block_width, ceil_div
from cqsa_kernels.ssd.configs import step_channels
from cqsa_kernels.ssd.states import advance, load_state, store_state


@triton.jit
def _load_vector(
    X: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    X += offset((strides[0], strides[2]), batch, head) + columns.to(tl.int64) * strides[3]
    return tl.load(X, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def ssd_step(
    X: tl.tensor, x_strides: tl.tuple, Dt: tl.tensor, dt_strides: tl.tuple, A: tl.tensor, B: tl.tensor,
    b_strides: tl.tuple, C: tl.tensor, c_strides: tl.tuple, D: tl.tensor, Initial: tl.tensor, Final: tl.tensor,
    Y: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr,
    BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    slices: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    channels = tl.program_id(0) % slices * CHANNELS + tl.arange(0, CHANNELS)
    sequence = tl.program_id(0) // slices
    batch, head, n = sequence // HEADS, sequence % HEADS, tl.arange(0, BLOCK_STATE)
    state = load_state(Initial, sequence, channels, DIM, STATE, BLOCK_STATE)
    dt = tl.load(Dt + offset((dt_strides[0], dt_strides[2]), batch, head)).to(tl.float32)
    x = _load_vector(X, x_strides, batch, head, channels, DIM)
    b = _load_vector(B, b_strides, batch, head // GROUP, n, STATE)
    c = _load_vector(C, c_strides, batch, head // GROUP, n, STATE)
    state, y = advance(state, x, dt, tl.load(A + head).to(tl.float32), b, c)
    store_state(Final, sequence, channels, state, DIM, STATE)
    if D is not None:
        y += x * tl.load(D + head).to(tl.float32)
    tl.store(Y + sequence.to(tl.int64) * DIM + channels, y, channels < DIM)


def step(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, initial: Tensor, final: Tensor, y: Tensor
) -> None:
    batch, _, heads, dim = x.shape
    groups, state = B.shape[2:]
    channels = step_channels(dim, state)
    ssd_step[(batch * heads * ceil_div(dim, channels),)](
        x, x.stride(), dt, dt.stride(), A, B, B.stride(), C, C.stride(), D, initial, final, y, heads, heads // groups,
        dim, state, block_width(state), channels, **FUSED,
    )  # fmt: skip

"""One token through the mixer in two launches, with the history and the state updated in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.dispatch import FUSED, block_width, ceil_div
from cqsa_kernels.mixer.conv import load_taps
from cqsa_kernels.mixer.norm import inverse_rms, load_weight
from cqsa_kernels.mixer.parameters import Parameters, Shape
from cqsa_kernels.ssd.configs import step_channels
from cqsa_kernels.ssd.decay import softplus
from cqsa_kernels.ssd.states import advance, load_state, store_state

HISTORY_BLOCK = 1024


@triton.jit
def _convolve(
    Inputs: tl.tensor, History: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, channels: tl.tensor, valid: tl.tensor,
    N_CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    taps = load_taps(Weight, channels, valid, WIDTH)
    total = tl.load(Bias + channels, valid, other=0.0) + taps[WIDTH - 1] * tl.load(Inputs + channels, valid, other=0.0)
    for tap in tl.static_range(WIDTH - 1):
        total += taps[tap] * tl.load(History + tap * N_CHANNELS + channels, valid, other=0.0)
    # Rounded as the prefill's convolution stores it.
    return (total * tl.sigmoid(total)).to(Inputs.dtype.element_ty).to(tl.float32)


@triton.jit
def decode_scan(
    Projected: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, DtBias: tl.tensor, ALog: tl.tensor, D: tl.tensor,
    History: tl.tensor, State: tl.tensor, Real: tl.tensor, Gated: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    GROUPS: tl.constexpr, STATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    slices: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    inner: tl.constexpr = HEADS * DIM
    n_channels: tl.constexpr = inner + 2 * GROUPS * STATE
    sequence = tl.program_id(0) // slices
    batch, head = (sequence // HEADS).to(tl.int64), sequence % HEADS
    p, n = tl.program_id(0) % slices * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, BLOCK_STATE)
    state = load_state(State, sequence, p, DIM, STATE, BLOCK_STATE)
    Projected += batch * (inner + n_channels + HEADS)
    Inputs, History = Projected + inner, History + batch * (WIDTH - 1) * n_channels
    grouped = inner + head // (HEADS // GROUPS) * STATE + n
    x = _convolve(Inputs, History, Weight, Bias, head * DIM + p, p < DIM, n_channels, WIDTH)
    b = _convolve(Inputs, History, Weight, Bias, grouped, n < STATE, n_channels, WIDTH)
    c = _convolve(Inputs, History, Weight, Bias, grouped + GROUPS * STATE, n < STATE, n_channels, WIDTH)
    dt = softplus(tl.load(Inputs + n_channels + head).to(tl.float32) + tl.load(DtBias + head).to(tl.float32))
    if Real is not None:
        dt = tl.where(tl.load(Real + batch) != 0, dt, 0.0)
    a, skip = -tl.exp(tl.load(ALog + head).to(tl.float32)), tl.load(D + head).to(tl.float32)
    gate = tl.load(Projected + head * DIM + p, p < DIM, other=0.0).to(tl.float32)
    state, y = advance(state, x, dt, a, b, c)
    store_state(State, sequence, p, state, DIM, STATE)
    tl.store(Gated + batch * inner + head * DIM + p, (y + skip * x) * gate * tl.sigmoid(gate), p < DIM)


@triton.jit
def decode_finish(
    Projected: tl.tensor, Gated: tl.tensor, NormWeight: tl.tensor, History: tl.tensor, Real: tl.tensor, Out: tl.tensor,
    eps: float, HEADS: tl.constexpr, INNER: tl.constexpr, N_CHANNELS: tl.constexpr, GROUPS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, HISTORY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # The history moves here, because the heads of a group all read B's and C's part of it in the first launch.
    width: tl.constexpr = INNER // GROUPS
    jobs: tl.constexpr = GROUPS + (N_CHANNELS + HISTORY_BLOCK - 1) // HISTORY_BLOCK
    batch, job = (tl.program_id(0) // jobs).to(tl.int64), tl.program_id(0) % jobs
    if job < GROUPS:
        columns = tl.arange(0, BLOCK)
        places = batch * INNER + job * width + columns
        gated = tl.load(Gated + places, columns < width, other=0.0)
        out = gated * inverse_rms(gated, eps, width) * load_weight(NormWeight, job, width, BLOCK)
        tl.store(Out + places, out, columns < width)
    else:
        channels = (job - GROUPS) * HISTORY_BLOCK + tl.arange(0, HISTORY_BLOCK)
        moves = channels < N_CHANNELS
        if Real is not None:
            moves = channels < tl.where(tl.load(Real + batch) != 0, N_CHANNELS, 0)
        Rows = History + batch * (WIDTH - 1) * N_CHANNELS + channels
        later: tl.tuple = ()
        for row in tl.static_range(1, WIDTH - 1):
            later += (tl.load(Rows + row * N_CHANNELS, moves),)
        later += (tl.load(Projected + batch * (INNER + N_CHANNELS + HEADS) + INNER + channels, moves),)
        tl.debug_barrier()
        for row in tl.static_range(WIDTH - 1):
            tl.store(Rows + row * N_CHANNELS, later[row], moves)


def decode(
    projected: Tensor, parameters: Parameters, shape: Shape, history: Tensor, state: Tensor, real: Tensor | None
) -> Tensor:
    batch, width = len(projected), parameters.conv_weight.shape[-1]
    out = projected.new_empty(batch, 1, shape.inner)
    gated = torch.empty_like(out, dtype=torch.float32)
    channels = step_channels(shape.head_dim, shape.state)
    decode_scan[(batch * shape.heads * ceil_div(shape.head_dim, channels),)](
        projected, *parameters[:5], history, state, real, gated, *shape[:4], width, block_width(shape.state), channels,
        **FUSED,
    )  # fmt: skip
    decode_finish[(batch * (shape.groups + ceil_div(shape.channels, HISTORY_BLOCK)),)](
        projected, gated, parameters.norm_weight, history, real, out, shape.eps, shape.heads, shape.inner,
        shape.channels, shape.groups, width, block_width(shape.inner // shape.groups), HISTORY_BLOCK, **FUSED,
    )  # fmt: skip
    return out

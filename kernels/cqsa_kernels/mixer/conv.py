"""The causal depthwise convolution with SiLU. A program walks a run of tokens with the latest inputs in registers.

Tensors are [batch, length, channels] with evenly spaced rows, so the input can be a slice of the projection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import fast_sigmoid
from cqsa_kernels.dispatch import FUSED, ceil_div, hardware

CHANNELS, WARPS = 256, 2
# Loads run this many tokens ahead of their use.
AHEAD = 4
# Each run reads its neighbours' edges again; short ones are for calls that could not otherwise fill the device.
SHORT_RUN, LONG_RUN = 16, 128


@triton.jit
def load_taps(Weight: tl.tensor, channels: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        taps += (tl.load(Weight + channels * WIDTH + tap, valid, other=0.0).to(tl.float32),)
    return taps


@triton.jit
def _when(condition: tl.tensor, channels: tl.tensor, n_channels: int) -> tl.tensor:
    """The mask of the channels that exist, or of none. The interpreter cannot `&` a scalar with a block."""
    return channels < tl.where(condition, n_channels, 0)


@triton.jit
def _start(
    X: tl.tensor, x_row: int, History: tl.tensor, length: int, run: int, n_channels: int, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple:  # fmt: skip
    """The program's batch row, first token and channels, and the WIDTH - 1 inputs before that token."""
    blocks, runs = tl.cdiv(n_channels, CHANNELS), tl.cdiv(length, run)
    channels = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    first, batch = tl.program_id(0) // blocks % runs * run, (tl.program_id(0) // blocks // runs).to(tl.int64)
    earlier: tl.tuple = ()
    for back in tl.static_range(WIDTH - 1):
        token = first + back + 1 - WIDTH
        x = tl.load(X + (batch * length + token) * x_row + channels, _when(token >= 0, channels, n_channels), other=0.0)
        x = x.to(tl.float32)
        if History is not None:
            Stored = History + (batch * (WIDTH - 1) + WIDTH - 1 + token) * n_channels + channels
            x += tl.load(Stored, _when(token < 0, channels, n_channels), other=0.0).to(tl.float32)
        earlier += (x,)
    return batch, first, channels, earlier


@triton.jit
def _fetch(
    queue: tl.tuple, Columns: tl.tensor, stride: int, token: tl.tensor, COUNT: tl.constexpr, length: int,
    channels: tl.tensor, n_channels: int,
) -> tl.tuple:  # fmt: skip
    """The queue with COUNT more rows, from `token` on."""
    for step in tl.static_range(COUNT):
        inside = _when(token + step < length, channels, n_channels)
        queue += (tl.load(Columns + tl.cast(token + step, tl.int64) * stride, inside, other=0.0),)
    return queue


@triton.jit
def _reaches(Documents: tl.tensor, batch: tl.tensor, token: tl.tensor, length: int, WIDTH: tl.constexpr) -> tl.tuple:
    """For each tap, whether its input lies in the token's own document."""
    reaches: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        same = True
        if Documents is not None:
            here = tl.minimum(token, length - 1)
            source = tl.maximum(here + tap + 1 - WIDTH, 0)
            same = tl.load(Documents + batch * length + source) == tl.load(Documents + batch * length + here)
        reaches += (same,)
    return reaches


@triton.jit(do_not_specialize=["length", "run"])
def conv_forward(
    X: tl.tensor, x_row: int, Weight: tl.tensor, Bias: tl.tensor, History: tl.tensor, Documents: tl.tensor,
    Out: tl.tensor, length: int, run: int, n_channels: int, WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
    AHEAD: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    x_row = x_row // ALIGN * ALIGN
    batch, first, channels, earlier = _start(X, x_row, History, length, run, n_channels, WIDTH, CHANNELS)
    valid = channels < n_channels
    taps, bias = load_taps(Weight, channels, valid, WIDTH), tl.load(Bias + channels, valid, other=0.0).to(tl.float32)
    X += batch * length * x_row + channels
    coming = _fetch((), X, x_row, first, AHEAD, length, channels, n_channels)
    for token in tl.range(first, tl.minimum(first + run, length), loop_unroll_factor=AHEAD):
        row = batch * length + token
        inputs = earlier + (coming[0].to(tl.float32),)
        coming = _fetch(coming[1:], X, x_row, token + AHEAD, 1, length, channels, n_channels)
        reaches, total = _reaches(Documents, batch, token, length, WIDTH), bias
        for tap in tl.static_range(WIDTH):
            total += taps[tap] * tl.where(reaches[tap], inputs[tap], 0.0)
        tl.store(Out + row * n_channels + channels, total * fast_sigmoid(total), valid)
        earlier = inputs[1:]


@triton.jit(do_not_specialize=["length", "run"])
def conv_backward(
    X: tl.tensor, x_row: int, Weight: tl.tensor, Bias: tl.tensor, History: tl.tensor, Documents: tl.tensor,
    DOut: tl.tensor, DX: tl.tensor, DHistory: tl.tensor, Sums: tl.tensor, length: int, run: int, n_channels: int,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, AHEAD: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    x_row = x_row // ALIGN * ALIGN
    batch, first, channels, earlier = _start(X, x_row, History, length, run, n_channels, WIDTH, CHANNELS)
    valid, stop = channels < n_channels, tl.minimum(first + run, length)
    taps, bias = load_taps(Weight, channels, valid, WIDTH), tl.load(Bias + channels, valid, other=0.0).to(tl.float32)
    zero = tl.zeros((CHANNELS,), tl.float32)
    dtaps, dbias, pending = (zero,) * WIDTH, zero, (zero,) * (WIDTH - 1)
    X += batch * length * x_row + channels
    DOut += batch * length * n_channels + channels
    coming = _fetch((), X, x_row, first, AHEAD, length, channels, n_channels)
    dcoming = _fetch((), DOut, n_channels, first, AHEAD, length, channels, n_channels)
    # An input's gradient is complete WIDTH - 1 tokens later, so the walk goes that far into the next run.
    for token in tl.range(first, stop + WIDTH - 1, loop_unroll_factor=AHEAD):
        row, inputs, dout = batch * length + token, earlier + (coming[0].to(tl.float32),), dcoming[0].to(tl.float32)
        coming = _fetch(coming[1:], X, x_row, token + AHEAD, 1, length, channels, n_channels)
        dcoming = _fetch(dcoming[1:], DOut, n_channels, token + AHEAD, 1, length, channels, n_channels)
        reaches, total = _reaches(Documents, batch, token, length, WIDTH), bias
        for tap in tl.static_range(WIDTH):
            total += taps[tap] * tl.where(reaches[tap], inputs[tap], 0.0)
        sigmoid = fast_sigmoid(total)
        dtotal = dout * sigmoid * (1 + total * (1 - sigmoid))
        own = tl.where(token < stop, dtotal, 0.0)
        dbias += own
        waiting = pending + (zero,)
        dinputs: tl.tuple = ()
        summed: tl.tuple = ()
        for tap in tl.static_range(WIDTH):
            dinputs += (waiting[tap] + taps[tap] * tl.where(reaches[tap], dtotal, 0.0),)
            summed += (dtaps[tap] + own * tl.where(reaches[tap], inputs[tap], 0.0),)
        oldest = token + 1 - WIDTH
        tl.store(DX + (row + 1 - WIDTH) * x_row + channels, dinputs[0], _when(oldest >= first, channels, n_channels))
        if History is not None:
            tl.store(
                DHistory + (batch * (WIDTH - 1) + token) * n_channels + channels,
                dinputs[0],
                _when((oldest < 0) & (first == 0), channels, n_channels),
            )
        earlier, pending, dtaps = inputs[1:], dinputs[1:], summed
    Sums += (batch * tl.cdiv(length, run) + first // run) * (WIDTH + 1) * n_channels + channels
    for tap in tl.static_range(WIDTH):
        tl.store(Sums + tap * n_channels, dtaps[tap], valid)
    tl.store(Sums + WIDTH * n_channels, dbias, valid)


def _geometry(x: Tensor, weight: Tensor) -> tuple[int, tuple[int, ...]]:
    """How many runs there are, and the arguments that both kernels end with."""
    batch, length, channels = x.shape
    roomy = batch * length * ceil_div(channels, CHANNELS) >= 16 * LONG_RUN * hardware(x.device).processors
    run = LONG_RUN if roomy else SHORT_RUN
    return batch * ceil_div(length, run), (length, run, channels, weight.shape[-1], CHANNELS, AHEAD, row_alignment(x))


def row_alignment(x: Tensor) -> int:
    """Triton only notices strides that divide by 16, and a projection's rows often divide by less."""
    return min(x.stride(1) & -x.stride(1), 8)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, history: Tensor | None, documents: Tensor | None, out: Tensor
) -> None:
    runs, sizes = _geometry(x, weight)
    conv_forward[(runs * ceil_div(x.shape[2], CHANNELS),)](
        x, x.stride(1), weight, bias, history, documents, out, *sizes, num_warps=WARPS, **FUSED
    )


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    history: Tensor | None,
    documents: Tensor | None,
    dout: Tensor,
    dx: Tensor,
    dhistory: Tensor,
) -> Tensor:
    """Fills dx, laid out like x, and dhistory. Returns [width + 1, channels]: each tap's gradient, then the bias's."""
    runs, sizes = _geometry(x, weight)
    sums = x.new_empty(runs, weight.shape[-1] + 1, x.shape[2], dtype=torch.float32)
    conv_backward[(runs * ceil_div(x.shape[2], CHANNELS),)](
        x, x.stride(1), weight, bias, history, documents, dout, dx, dhistory, sums, *sizes, num_warps=WARPS, **FUSED
    )
    return sums.sum(0)

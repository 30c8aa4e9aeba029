"""The gradients of one chunk, from the states on both sides of it.

A program takes several heads of one group, so that it sums their dB and dC in registers and needs no atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import dot
from cqsa_kernels.dispatch import block_width, ceil_div, hardware
from cqsa_kernels.ssd.configs import Config
from cqsa_kernels.ssd.decay import ENTERING, FACTORS, LEAVING, STEP, pair_decay
from cqsa_kernels.ssd.tiles import load_state, load_tokens, token_tile

MIN_SLICES_A_PROGRAM = 4


@triton.jit(do_not_specialize=["length", "chunks", "shares"])
def ssd_gradients(
    X: tl.tensor, x_strides: tl.tuple, B: tl.tensor, b_strides: tl.tuple, C: tl.tensor, c_strides: tl.tuple,
    DY: tl.tensor, dy_strides: tl.tuple, D: tl.tensor, Factors: tl.tensor, Documents: tl.tensor, States: tl.tensor,
    DStates: tl.tensor, DX: tl.tensor, dx_strides: tl.tuple, DB: tl.tensor, DC: tl.tensor, db_strides: tl.tuple,
    Partials: tl.tensor, length: int, chunks: int, shares: int, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr, CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    slices: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    groups: tl.constexpr = HEADS // GROUP
    program = tl.program_id(0)
    share, group = program % shares, program // shares % groups
    chunk, batch = program // shares // groups % chunks, program // shares // groups // chunks
    first, t, n = chunk * CHUNK, tl.arange(0, CHUNK), tl.arange(0, BLOCK_STATE)
    last = tl.minimum(length - first, CHUNK) - 1
    if Documents is not None:
        Documents += batch.to(tl.int64) * chunks * CHUNK

    b = load_tokens(B, b_strides, batch, first, group, n, length, STATE, CHUNK)
    c = load_tokens(C, c_strides, batch, first, group, n, length, STATE, CHUNK)
    overlap = dot(b, c.T)  # [s, t], as are all token pairs here
    d_overlap = tl.zeros((CHUNK, CHUNK), tl.float32)
    db, dc = tl.zeros((CHUNK, BLOCK_STATE), tl.float32), tl.zeros((CHUNK, BLOCK_STATE), tl.float32)
    mine = GROUP * slices
    for item in tl.range(share * mine // shares, (share + 1) * mine // shares, num_stages=STAGES):
        head, part = group * GROUP + item // slices, item % slices
        channels = part * CHANNELS + tl.arange(0, CHANNELS)
        sequence = tl.cast(batch * HEADS + head, tl.int64)
        Chunk = Factors + (sequence * chunks + chunk) * (FACTORS * CHUNK)
        dt, entering = tl.load(Chunk + STEP * CHUNK + t), tl.load(Chunk + ENTERING * CHUNK + t)
        leaving, chunk_decay = tl.load(Chunk + LEAVING * CHUNK + t), tl.load(Chunk + ENTERING * CHUNK + CHUNK - 1)
        x = load_tokens(X, x_strides, batch, first, head, channels, length, DIM, CHUNK)
        dy = load_tokens(DY, dy_strides, batch, first, head, channels, length, DIM, CHUNK)
        state = load_state(States, sequence * chunks + chunk, channels, DIM, STATE, BLOCK_STATE)
        dstate = load_state(DStates, sequence * chunks + chunk, channels, DIM, STATE, BLOCK_STATE)

        # 1. From the state before the chunk to the outputs, and to the state after it.
        dy_entering = dy * entering[:, None]
        dc = dot(dy_entering.to(dy.dtype), state, dc)
        d_elapsed = tl.sum(dot(c, state.T) * dy_entering, 1)
        passing = tl.sum(tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)) * chunk_decay

        # 2. From the tokens to the state after the chunk. Terms that span no decay are left out of d_elapsed: they
        #    would cancel only to rounding, and A would magnify the rest.
        db = dot((x * (leaving * dt)[:, None]).to(x.dtype), dstate, db)
        d_input = dot(b, dstate.T) * leaving[:, None]  # by dt * x
        written = tl.where(t < last, tl.sum(d_input * x, 1) * dt, 0.0)
        d_elapsed += tl.where(t == last, passing + tl.sum(written), 0.0) - written

        # 3. From token s to token t.
        decay = pair_decay(Chunk, Documents, first, CHUNK)
        d_pairs = dot(x, dy.T) * decay * dt[:, None]
        d_overlap += d_pairs
        spanning = tl.where(t[:, None] < t[None, :], d_pairs * overlap, 0.0)
        d_elapsed += tl.sum(spanning, 0) - tl.sum(spanning, 1)
        d_input = dot((overlap * decay).to(dy.dtype), dy, d_input)

        dx = d_input * dt[:, None]
        if D is not None:
            dx += dy * tl.load(D + head).to(tl.float32)
        pointers, inside = token_tile(DX, dx_strides, batch, first, head, channels, length, DIM, CHUNK)
        tl.store(pointers, dx, inside)
        Partial = Partials + ((sequence * slices + part) * chunks + chunk) * (3 * CHUNK) + t
        tl.store(Partial, d_elapsed)
        tl.store(Partial + CHUNK, tl.sum(d_input * x, 1))
        tl.store(Partial + 2 * CHUNK, tl.sum(dy.to(tl.float32) * x, 1))

    d_overlap = d_overlap.to(b.dtype)
    pointers, inside = token_tile(DB, db_strides, batch, first, group * shares + share, n, length, STATE, CHUNK)
    tl.store(pointers, dot(d_overlap, c, db), inside)
    pointers, inside = token_tile(DC, db_strides, batch, first, group * shares + share, n, length, STATE, CHUNK)
    tl.store(pointers, dot(d_overlap.T, b, dc), inside)


def chunk_gradients(
    x: Tensor, B: Tensor, C: Tensor, D: Tensor | None, dy: Tensor, factors: Tensor, documents: Tensor | None,
    states: Tensor, dstates: Tensor, dx: Tensor, dBC: Tensor, config: Config,
) -> Tensor:  # fmt: skip
    """Fill dx and dBC (dB and dC, stacked), and return the partials that `decay_gradients` finishes."""
    batch, length, heads, dim = x.shape
    chunks, (groups, state) = factors.shape[2], B.shape[2:]
    slices, programs = ceil_div(dim, config.channels), batch * chunks * groups
    wanted = 2 * hardware(x.device).processors // programs
    shares = max(1, min(wanted, heads // groups * slices // MIN_SLICES_A_PROGRAM))
    parts = dBC if shares == 1 else factors.new_empty(2, batch, length, groups * shares, state)
    partials = factors.new_empty(batch, heads, slices, chunks, 3, config.chunk)
    ssd_gradients[(programs * shares,)](
        x, x.stride(), B, B.stride(), C, C.stride(), dy, dy.stride(), D, factors, documents, states, dstates, dx,
        dx.stride(), parts[0], parts[1], parts.stride()[1:], partials, length, chunks, shares, heads, heads // groups,
        dim, state, block_width(state), config.channels, config.chunk, config.gradients.stages,
        num_warps=config.gradients.warps, num_stages=config.gradients.stages,
    )  # fmt: skip
    if shares > 1:
        dBC.copy_(parts.unflatten(3, (groups, shares)).sum(4))
    return partials

"""The gradients of one chunk, from the states on both sides of it. Tensors are [batch, heads, length, width] here.

A program takes several heads of one group, so that it sums their dB or dC in registers and needs no atomics. Each sum
takes many registers, so dC through the states, dB through the states and the rest each get their own programs.
"""

import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import dot, load_tokens, store_rows, store_tokens, token_pointers, token_source
from cqsa_kernels.dispatch import ceil_div, hardware
from cqsa_kernels.ssd import decay
from cqsa_kernels.ssd.configs import Config
from cqsa_kernels.ssd.decay import ENTERING, FACTORS, PATHS, STEP, WRITING, pair_decay

MIN_SLICES_A_PROGRAM = 4


@triton.jit
def _job(
    program: tl.tensor, chunks: int, shares: int, HEADS: tl.constexpr, GROUP: tl.constexpr, SLICES: tl.constexpr
) -> tuple:
    """The program's batch row, group, share and chunk, and its range of slices of heads, counted over all rows."""
    groups = HEADS // GROUP
    share, group = program % shares, program // shares % groups
    chunk, batch = program // shares // groups % chunks, program // shares // groups // chunks
    first = (batch * HEADS + group * GROUP) * SLICES
    start, stop = first + share * GROUP * SLICES // shares, first + (share + 1) * GROUP * SLICES // shares
    return batch, group, share, chunk, start, stop


@triton.jit
def _store_pair(Paths: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    """Two neighbouring entries for each token. One store needs half the synchronisation of two."""
    tl.store(Paths[:, None] + tl.arange(0, 2)[None, :], tl.join(first, second))


@triton.jit
def _through_states(
    X: tl.tensor, x_strides: tl.tuple, States: tl.tensor, state_strides: tl.tuple, Others: tl.tensor,
    other_strides: tl.tuple, B: tl.tensor, b_strides: tl.tuple, DB: tl.tensor, db_strides: tl.tuple, Factors: tl.tensor,
    Paths: tl.tensor, length: int, chunks: int, shares: int, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr, SLICES: tl.constexpr,
    CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """dB from x and the final state's gradient; or, given that gradient as Others, dC from dy and the initial state."""
    batch, group, share, chunk, start, stop = _job(tl.program_id(0) // 2, chunks, shares, HEADS, GROUP, SLICES)
    first, t, p = chunk * CHUNK, tl.arange(0, CHUNK), tl.arange(0, CHANNELS)
    b = load_tokens(B, b_strides, (batch, group, first, 0), length, STATE, CHUNK, BLOCK_STATE)
    db = tl.zeros((CHUNK, BLOCK_STATE), tl.float32)
    for item in tl.range(start, stop, num_stages=STAGES):
        sequence, column = item // SLICES, item % SLICES * CHANNELS
        Chunk = Factors + (tl.cast(sequence, tl.int64) * chunks + chunk) * (FACTORS * CHUNK)
        Token = Paths + (tl.cast(item, tl.int64) * chunks + chunk) * (PATHS * CHUNK) + t * PATHS
        weights = tl.load(Chunk + (WRITING if Others is None else ENTERING) * CHUNK + t)
        x = load_tokens(X, x_strides, (batch, sequence % HEADS, first, column), length, DIM, CHUNK, CHANNELS)
        state = load_tokens(States, state_strides, (sequence, chunk, column, 0), DIM, STATE, CHANNELS, BLOCK_STATE)
        db = dot((x * weights[:, None]).to(x.dtype), state, db)
        by_token = tl.sum(dot(b, state.T) * x, 1)
        if Others is None:
            tl.store(Token + decay.WRITTEN, by_token)
        else:
            other = load_tokens(Others, other_strides, (sequence, chunk, column, 0), DIM, STATE, CHANNELS, BLOCK_STATE)
            # A trace, so that neither state has to pass through registers.
            passing = tl.sum(tl.where(p[:, None] == p[None, :], dot(state, other.T), 0.0), 1)
            if CHANNELS != CHUNK:
                passing = tl.where(t == 0, tl.sum(passing), 0.0)
            _store_pair(Token + decay.CARRIED, by_token * weights, passing)
    store_tokens(DB, db_strides, (batch, group * shares + share, first, 0), length, STATE, db)


@triton.jit(do_not_specialize=["length", "chunks", "shares"])
def ssd_state_gradients(
    X: tl.tensor, x_strides: tl.tuple, DY: tl.tensor, dy_strides: tl.tuple, States: tl.tensor, state_strides: tl.tuple,
    DStates: tl.tensor, dstate_strides: tl.tuple, B: tl.tensor, b_strides: tl.tuple, C: tl.tensor, c_strides: tl.tuple,
    DB: tl.tensor, DC: tl.tensor, dc_strides: tl.tuple, Factors: tl.tensor, Paths: tl.tensor, length: int, chunks: int,
    shares: int, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr,
    BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr, SLICES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs read the same DStates, so the second finds them in the L2 cache.
    if tl.program_id(0) % 2 == 0:
        _through_states(
            DY, dy_strides, States, state_strides, DStates, dstate_strides, C, c_strides, DC, dc_strides, Factors,
            Paths, length, chunks, shares, HEADS, GROUP, DIM, STATE, BLOCK_STATE, CHANNELS, SLICES, CHUNK, STAGES,
        )  # fmt: skip
    else:
        _through_states(
            X, x_strides, DStates, dstate_strides, None, None, B, b_strides, DB, dc_strides, Factors, Paths, length,
            chunks, shares, HEADS, GROUP, DIM, STATE, BLOCK_STATE, CHANNELS, SLICES, CHUNK, STAGES,
        )  # fmt: skip


@triton.jit(do_not_specialize=["length", "chunks", "shares"])
def ssd_token_gradients(
    X: tl.tensor, x_strides: tl.tuple, DY: tl.tensor, dy_strides: tl.tuple, DX: tl.tensor, dx_strides: tl.tuple,
    DStates: tl.tensor, dstate_strides: tl.tuple, B: tl.tensor, b_strides: tl.tuple, C: tl.tensor, c_strides: tl.tuple,
    DB: tl.tensor, DC: tl.tensor, dc_strides: tl.tuple, D: tl.tensor, Documents: tl.tensor, Factors: tl.tensor,
    Paths: tl.tensor, length: int, chunks: int, shares: int, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr, SLICES: tl.constexpr,
    CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    batch, group, share, chunk, start, stop = _job(tl.program_id(0), chunks, shares, HEADS, GROUP, SLICES)
    first, t = chunk * CHUNK, tl.arange(0, CHUNK)
    if Documents is not None:
        Documents += batch.to(tl.int64) * chunks * CHUNK
    b = load_tokens(B, b_strides, (batch, group, first, 0), length, STATE, CHUNK, BLOCK_STATE)
    c = load_tokens(C, c_strides, (batch, group, first, 0), length, STATE, CHUNK, BLOCK_STATE)
    overlap = dot(b, c.T)  # [s, t], as are all token pairs here
    own_overlap = tl.sum(tl.where(t[:, None] == t[None, :], overlap, 0.0), 1)
    overlap = overlap.to(b.dtype)
    d_overlap = tl.zeros((CHUNK, CHUNK), tl.float32)
    for item in tl.range(start, stop, num_stages=STAGES):
        sequence, column = item // SLICES, item % SLICES * CHANNELS
        tokens = (batch, sequence % HEADS, first, column)
        Chunk = Factors + (tl.cast(sequence, tl.int64) * chunks + chunk) * (FACTORS * CHUNK)
        Token = Paths + (tl.cast(item, tl.int64) * chunks + chunk) * (PATHS * CHUNK) + t * PATHS
        dt, writing = tl.load(Chunk + STEP * CHUNK + t), tl.load(Chunk + WRITING * CHUNK + t)
        x = load_tokens(X, x_strides, tokens, length, DIM, CHUNK, CHANNELS)
        dy = load_tokens(DY, dy_strides, tokens, length, DIM, CHUNK, CHANNELS)
        dstate = load_tokens(DStates, dstate_strides, (sequence, chunk, column, 0), DIM, STATE, CHANNELS, BLOCK_STATE)
        skip = tl.sum(x.to(tl.float32) * dy.to(tl.float32), 1)
        _store_pair(Token + decay.SKIP, skip, skip * own_overlap)
        # 1. The gradient of x: through the state after the chunk, through D, and through later tokens.
        dx = dot(b, dstate.T) * writing[:, None]
        dx += dy * (0.0 if D is None else tl.load(D + sequence % HEADS).to(tl.float32))
        decays = pair_decay(Chunk, Documents, first, CHUNK)
        dx = dot((decays * overlap * dt[:, None]).to(dy.dtype), dy, dx)
        store_tokens(DX, dx_strides, tokens, length, DIM, dx.to(x.dtype))
        # 2. Everything else that lies on the paths from token s to token t.
        pairs, same = dot(x, dy.T) * decays, t[:, None] == t[None, :]
        d_overlap += pairs * dt[:, None]
        pairs = tl.where(same, 0.0, pairs * overlap)
        tl.store(Token + decay.SENT, tl.sum(pairs, 1))
        tl.store(Token + decay.RECEIVED, tl.sum(pairs * dt[:, None], 0))

    d_overlap, inside, place = d_overlap.to(b.dtype), first + t < length, group * shares + share
    c = load_tokens(C, c_strides, (batch, group, first, 0), length, STATE, CHUNK, BLOCK_STATE)
    DB, DC = (
        token_pointers(DB, dc_strides, batch, place, first + t),
        token_pointers(DC, dc_strides, batch, place, first + t),
    )
    store_rows(DB, inside, dc_strides[3], dot(d_overlap, c), STATE, ADD=True)
    store_rows(DC, inside, dc_strides[3], dot(d_overlap.T, b), STATE, ADD=True)


def chunk_gradients(
    x: Tensor, B: Tensor, C: Tensor, D: Tensor | None, dy: Tensor, factors: Tensor, documents: Tensor | None,
    states: Tensor, dstates: Tensor, dx: Tensor, dBC: Tensor, config: Config,
) -> Tensor:  # fmt: skip
    """Fill dx and dBC (dB and dC, stacked), and return the paths that `decay_gradients` finishes."""
    batch, heads, length, dim = x.shape
    chunks, groups, state = factors.shape[2], B.shape[1], B.shape[3]
    slices, programs = ceil_div(dim, config.channels), batch * chunks * groups
    wanted = 2 * hardware(x.device).processors // programs
    shares = max(1, min(wanted, heads // groups * slices // MIN_SLICES_A_PROGRAM))
    parts = dBC if shares == 1 else dBC.new_empty(2, batch, groups * shares, length, state)
    dB, dC = parts
    paths = factors.new_empty(batch, heads, slices, chunks, config.chunk, PATHS.value)
    x_, dy_, dx_ = (token_source(each, config.chunk, config.channels, config.descriptors) for each in (x, dy, dx))
    states_, dstates_ = (
        token_source(each, config.channels, config.state, config.descriptors) for each in (states, dstates)
    )
    sizes = (heads, heads // groups, dim, state, config.state, config.channels, slices, config.chunk)
    shared = (factors, paths, length, chunks, shares, *sizes)
    grouped = (B, B.stride(), C, C.stride(), dB, dC, dC.stride())
    warps, stages = config.launches.state_gradients
    ssd_state_gradients[(2 * programs * shares,)](
        *x_, *dy_, *states_, *dstates_, *grouped, *shared, stages, num_warps=warps, num_stages=stages
    )
    warps, stages = config.launches.token_gradients
    ssd_token_gradients[(programs * shares,)](
        *x_, *dy_, *dx_, *dstates_, *grouped, D, documents, *shared, stages, num_warps=warps, num_stages=stages
    )
    if shares > 1:
        dBC.copy_(parts.unflatten(2, (groups, shares)).sum(3))
    return paths

"""The gradients of one chunk, from the states on both sides of it. Tensors are [batch, heads, length, width] here.

A program takes several heads of one group, so that it sums their dB or dC in registers and needs no atomics. Each sum
takes many registers, so dC through the states, dB through the states and the rest each get their own programs. The
three are neighbours in one launch, so that what the first of them reads is in the L2 cache for the others.
"""

import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import dot, load_tokens, store_tokens, token_source
from cqsa_kernels.dispatch import FUSED, ceil_div, hardware
from cqsa_kernels.ssd import decay
from cqsa_kernels.ssd.configs import Config
from cqsa_kernels.ssd.decay import ENTERING, FACTORS, PATHS, STEP, WRITING, pair_decay

MIN_SLICES_A_PROGRAM = 4
ROLES = tl.constexpr(3)


@triton.jit
def _store_pair(Paths: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    """Two neighbouring kinds of path. One store needs half the synchronisation of two."""
    tl.store(Paths[:, None] + tl.arange(0, 2)[None, :] * first.shape[0], tl.join(first, second))


@triton.jit
def _through_states(
    X: tl.tensor, x_strides: tl.tuple, States: tl.tensor, state_strides: tl.tuple, Others: tl.tensor,
    other_strides: tl.tuple, b: tl.tensor, Factors: tl.tensor, Paths: tl.tensor, job: tl.tuple, length: int,
    chunks: int, HEADS: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr, CHANNELS: tl.constexpr,
    SLICES: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """dB from x and the final state's gradient; or, given that gradient as Others, dC from dy and the initial state."""
    CHUNK: tl.constexpr = b.shape[0]
    BLOCK_STATE: tl.constexpr = b.shape[1]
    batch, chunk, start, stop = job
    first, t, p = chunk * CHUNK, tl.arange(0, CHUNK), tl.arange(0, CHANNELS)
    db = tl.zeros((CHUNK, BLOCK_STATE), tl.float32)
    for item in tl.range(start, stop, num_stages=STAGES):
        sequence, column = item // SLICES, item % SLICES * CHANNELS
        Chunk = Factors + (tl.cast(sequence, tl.int64) * chunks + chunk) * (FACTORS * CHUNK)
        Token = Paths + (tl.cast(item, tl.int64) * chunks + chunk) * (PATHS * CHUNK) + t
        weights = tl.load(Chunk + (WRITING if Others is None else ENTERING) * CHUNK + t)
        x = load_tokens(X, x_strides, (batch, sequence % HEADS, first, column), length, DIM, CHUNK, CHANNELS)
        state = load_tokens(States, state_strides, (sequence, chunk, column, 0), DIM, STATE, CHANNELS, BLOCK_STATE)
        db = dot((x * weights[:, None]).to(x.dtype), state, db)
        by_token = tl.sum(dot(b, state.T) * x, 1)
        if Others is None:
            tl.store(Token + decay.WRITTEN * CHUNK, by_token)
        else:
            other = load_tokens(Others, other_strides, (sequence, chunk, column, 0), DIM, STATE, CHANNELS, BLOCK_STATE)
            # A trace, so that neither state has to pass through registers.
            passing = tl.sum(tl.where(p[:, None] == p[None, :], dot(state, other.T), 0.0), 1)
            if CHANNELS != CHUNK:
                passing = tl.where(t == 0, tl.sum(passing), 0.0)
            _store_pair(Token + decay.CARRIED * CHUNK, by_token * weights, passing)
    return db


@triton.jit
def _between_tokens(
    X: tl.tensor, x_strides: tl.tuple, DY: tl.tensor, dy_strides: tl.tuple, DX: tl.tensor, dx_strides: tl.tuple,
    DStates: tl.tensor, dstate_strides: tl.tuple, b: tl.tensor, c: tl.tensor, D: tl.tensor, Documents: tl.tensor,
    Factors: tl.tensor, Paths: tl.tensor, job: tl.tuple, length: int, chunks: int, HEADS: tl.constexpr,
    DIM: tl.constexpr, STATE: tl.constexpr, CHANNELS: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores dx, and returns the gradient of B C^T. All pairs of tokens are [s, t] here."""
    CHUNK: tl.constexpr = b.shape[0]
    BLOCK_STATE: tl.constexpr = b.shape[1]
    batch, chunk, start, stop = job
    first, t = chunk * CHUNK, tl.arange(0, CHUNK)
    if Documents is not None:
        Documents += batch.to(tl.int64) * chunks * CHUNK
    overlap = dot(b, c.T)
    own_overlap = tl.sum(tl.where(t[:, None] == t[None, :], overlap, 0.0), 1)
    overlap = overlap.to(b.dtype)
    d_overlap = tl.zeros((CHUNK, CHUNK), tl.float32)
    for item in tl.range(start, stop, num_stages=STAGES):
        sequence, column = item // SLICES, item % SLICES * CHANNELS
        tokens = (batch, sequence % HEADS, first, column)
        Chunk = Factors + (tl.cast(sequence, tl.int64) * chunks + chunk) * (FACTORS * CHUNK)
        Token = Paths + (tl.cast(item, tl.int64) * chunks + chunk) * (PATHS * CHUNK) + t
        dt, writing = tl.load(Chunk + STEP * CHUNK + t), tl.load(Chunk + WRITING * CHUNK + t)
        x = load_tokens(X, x_strides, tokens, length, DIM, CHUNK, CHANNELS)
        dy = load_tokens(DY, dy_strides, tokens, length, DIM, CHUNK, CHANNELS)
        dstate = load_tokens(DStates, dstate_strides, (sequence, chunk, column, 0), DIM, STATE, CHANNELS, BLOCK_STATE)
        skip = tl.sum(x.to(tl.float32) * dy.to(tl.float32), 1)
        _store_pair(Token + decay.SKIP * CHUNK, skip, skip * own_overlap)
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
        tl.store(Token + decay.SENT * CHUNK, tl.sum(pairs, 1))
        tl.store(Token + decay.RECEIVED * CHUNK, tl.sum(pairs * dt[:, None], 0))
    return d_overlap.to(b.dtype)


@triton.jit(do_not_specialize=["length", "chunks", "shares"])
def ssd_chunk_gradients(
    X: tl.tensor, x_strides: tl.tuple, DY: tl.tensor, dy_strides: tl.tuple, DX: tl.tensor, dx_strides: tl.tuple,
    States: tl.tensor, state_strides: tl.tuple, DStates: tl.tensor, dstate_strides: tl.tuple, B: tl.tensor,
    b_strides: tl.tuple, C: tl.tensor, c_strides: tl.tuple, DB: tl.tensor, DC: tl.tensor, dc_strides: tl.tuple,
    D: tl.tensor, Documents: tl.tensor, Factors: tl.tensor, Paths: tl.tensor, length: int, chunks: int, shares: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr, BLOCK_STATE: tl.constexpr,
    CHANNELS: tl.constexpr, SLICES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    role, program, groups = tl.program_id(0) % ROLES, tl.program_id(0) // ROLES, HEADS // GROUP
    share, group = program % shares, program // shares % groups
    chunk, batch = program // shares // groups % chunks, program // shares // groups // chunks
    # The program's slices of heads, counted over all rows.
    first = (batch * HEADS + group * GROUP) * SLICES
    job = (batch, chunk, first + share * GROUP * SLICES // shares, first + (share + 1) * GROUP * SLICES // shares)
    grouped = (batch, group, chunk * CHUNK, 0)
    part = (batch, 2 * (group * shares + share) + tl.minimum(role, 1), chunk * CHUNK, 0)
    if role == 0:
        b = load_tokens(B, b_strides, grouped, length, STATE, CHUNK, BLOCK_STATE)
        c = load_tokens(C, c_strides, grouped, length, STATE, CHUNK, BLOCK_STATE)
        d_overlap = _between_tokens(
            X, x_strides, DY, dy_strides, DX, dx_strides, DStates, dstate_strides, b, c, D, Documents, Factors, Paths,
            job, length, chunks, HEADS, DIM, STATE, CHANNELS, SLICES, STAGES,
        )  # fmt: skip
        # Loading it again leaves its shared memory to the loop.
        c = load_tokens(C, c_strides, grouped, length, STATE, CHUNK, BLOCK_STATE)
        store_tokens(DB, dc_strides, part, length, STATE, dot(d_overlap, c))
        store_tokens(DC, dc_strides, part, length, STATE, dot(d_overlap.T, b))
    elif role == 1:
        c = load_tokens(C, c_strides, grouped, length, STATE, CHUNK, BLOCK_STATE)
        # A third stage of two states would leave no shared memory for a second program.
        dc = _through_states(
            DY, dy_strides, States, state_strides, DStates, dstate_strides, c, Factors, Paths, job, length, chunks,
            HEADS, DIM, STATE, CHANNELS, SLICES, min(STAGES, 2),
        )  # fmt: skip
        store_tokens(DC, dc_strides, part, length, STATE, dc)
    else:
        b = load_tokens(B, b_strides, grouped, length, STATE, CHUNK, BLOCK_STATE)
        db = _through_states(
            X, x_strides, DStates, dstate_strides, None, None, b, Factors, Paths, job, length, chunks, HEADS, DIM,
            STATE, CHANNELS, SLICES, STAGES,
        )  # fmt: skip
        store_tokens(DB, dc_strides, part, length, STATE, db)


@triton.jit(do_not_specialize=["length", "chunks", "count"])
def ssd_sum_parts(
    Parts: tl.tensor, part_strides: tl.tuple, Sums: tl.tensor, sum_strides: tl.tuple, length: int, chunks: int,
    count: int, GROUPS: tl.constexpr, STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Both tensors have dB and dC on a leading axis. Each group has `count` parts."""
    side, program = (tl.program_id(0) % 2).to(tl.int64), tl.program_id(0) // 2
    group, first, batch = program % GROUPS, program // GROUPS % chunks * CHUNK, program // GROUPS // chunks
    Parts += side * part_strides[0]
    total = tl.zeros((CHUNK, BLOCK_STATE), tl.float32)
    for part in range(group * count, (group + 1) * count):
        total += load_tokens(Parts, part_strides[1:], (batch, part, first, 0), length, STATE, CHUNK, BLOCK_STATE)
    store_tokens(Sums + side * sum_strides[0], sum_strides[1:], (batch, group, first, 0), length, STATE, total)


def chunk_gradients(
    x: Tensor, B: Tensor, C: Tensor, D: Tensor | None, dy: Tensor, factors: Tensor, documents: Tensor | None,
    states: Tensor, dstates: Tensor, dx: Tensor, dBC: Tensor, config: Config,
) -> Tensor:  # fmt: skip
    """Fill dx and dBC (dB and dC, stacked), and return the paths that `decay_gradients` finishes."""
    batch, heads, length, dim = x.shape
    chunks, groups, state = factors.shape[2], B.shape[1], B.shape[3]
    slices, programs = ceil_div(dim, config.channels), batch * chunks * groups
    wanted = hardware(x.device).processors // programs
    shares = max(1, min(wanted, heads // groups * slices // MIN_SLICES_A_PROGRAM))
    parts = dBC.new_empty(2, batch, groups * shares * 2, length, state)
    dB, dC = parts
    paths = factors.new_empty(batch, heads, slices, chunks, PATHS.value, config.chunk)
    tokens, boundaries = (config.chunk, config.channels), (config.channels, config.state)
    blocks = ((x, tokens), (dy, tokens), (dx, tokens), (states, boundaries), (dstates, boundaries))
    sources = [part for each, block in blocks for part in token_source(each, *block, config.descriptors)]
    warps, stages = config.launches.gradients
    ssd_chunk_gradients[(ROLES.value * programs * shares,)](
        *sources, B, B.stride(), C, C.stride(), dB, dC, dC.stride(), D, documents, factors, paths, length, chunks,
        shares, heads, heads // groups, dim, state, config.state, config.channels, slices, config.chunk, stages,
        num_warps=warps, num_stages=stages, **FUSED,
    )  # fmt: skip
    ssd_sum_parts[(2 * programs,)](
        parts, parts.stride(), dBC, dBC.stride(), length, chunks, 2 * shares, groups, state, config.state, config.chunk,
        **FUSED,
    )  # fmt: skip
    return paths

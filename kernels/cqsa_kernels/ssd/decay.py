"""Everything that follows from dt and A, computed once a token so that the other kernels scan nothing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import LOG2_E, offset
from cqsa_kernels.dispatch import FUSED, ceil_div

# `factors` is fp32 [batch, heads, chunks, FACTORS, chunk]. With a the log-decay dt * A, a token's entries are:
ELAPSED = tl.constexpr(0)  # the sum of a from the chunk's start to the token, in base 2
STEP = tl.constexpr(1)  # dt
ENTERING = tl.constexpr(2)  # the decay of the chunk's initial state up to the token
LEAVING = tl.constexpr(3)  # the decay from the token to the chunk's end
WRITING = tl.constexpr(4)  # LEAVING * STEP
FACTORS = tl.constexpr(5)
# `paths` is fp32 [batch, heads, slices, chunks, PATHS, chunk]: how much the loss depends on each path through a chunk,
# summed by token. Those that start at the token leave out its dt.
CARRIED = tl.constexpr(0)  # from the initial state to the token's output
PASSING = tl.constexpr(1)  # from the initial to the final state, without the decay; only its sum counts
SENT = tl.constexpr(2)  # from the token to later outputs
WRITTEN = tl.constexpr(3)  # from the token to the final state, without the decay
SKIP = tl.constexpr(4)  # from the token to its own output through D, without D
OWN = tl.constexpr(5)  # the same through the state
RECEIVED = tl.constexpr(6)  # from earlier tokens to the token's output
PATHS = tl.constexpr(7)
# Any lower log-decay is zero in fp32 as well; the floor keeps differences of ELAPSED accurate.
FLOOR = tl.constexpr(-150.0)
HEADS = 8


class Rates(NamedTuple):
    """dt and A. With a `bias` they are a mixer's parameters: the scan uses softplus(dt + bias) and -exp(A)."""

    dt: Tensor
    A: Tensor
    bias: Tensor | None = None
    real: Tensor | None = None  # contiguous [batch, length]; padding has a step of zero


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + e) would round a small e away; the quotient restores it.
    e = tl.exp(-tl.abs(x))
    rounded = (1 + e) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, e, tl.log(1 + e) * (e / tl.where(rounded == 0, 1.0, rounded)))


@triton.jit
def _coordinates(heads: int, chunks: int, CHUNK: tl.constexpr, HEADS: tl.constexpr) -> tuple:
    head_blocks = tl.cdiv(heads, HEADS)
    head = tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS)[:, None]
    chunk = tl.program_id(0) // head_blocks % chunks
    batch = tl.program_id(0) // head_blocks // chunks
    return batch.to(tl.int64), head, chunk, tl.arange(0, CHUNK)[None, :]


@triton.jit
def _load_rates(
    Dt: tl.tensor, strides: tl.tuple, A: tl.tensor, Bias: tl.tensor, Real: tl.tensor, batch: tl.tensor, head: tl.tensor,
    tokens: tl.tensor, heads: int, length: int,
) -> tuple:  # fmt: skip
    """The step and A that the scan uses, and the step's derivative by the stored dt."""
    counts = tokens < length
    if Real is not None:
        counts &= tl.load(Real + batch * length + tokens, counts, other=0) != 0
    Dt += offset(strides, batch, tokens) + head.to(tl.int64) * strides[2]
    dt = tl.load(Dt, (head < heads) & counts, other=0.0).to(tl.float32)
    a, slope = tl.load(A + head, head < heads, other=0.0).to(tl.float32), 1.0
    if Bias is not None:
        dt += tl.load(Bias + head, head < heads, other=0.0).to(tl.float32)
        dt, a, slope = softplus(dt), -tl.exp(a), tl.sigmoid(dt)
    return tl.where(counts, dt, 0.0), a, tl.where(counts, slope, 0.0)


@triton.jit(do_not_specialize=["dt_batch", "length", "chunks"], do_not_specialize_on_alignment=["Dt"])
def ssd_decay(
    Dt: tl.tensor, A: tl.tensor, Bias: tl.tensor, Real: tl.tensor, dt_batch: int, dt_token: int, dt_head: int,
    SeqIdx: tl.tensor, Factors: tl.tensor, Documents: tl.tensor, heads: int, length: int, chunks: int,
    CHUNK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, chunk, t = _coordinates(heads, chunks, CHUNK, HEADS)
    tokens = chunk * CHUNK + t
    dt, a, _ = _load_rates(Dt, (dt_batch, dt_token, dt_head), A, Bias, Real, batch, head, tokens, heads, length)
    log_decay = dt * a * LOG2_E
    elapsed = tl.cumsum(tl.where(log_decay < FLOOR, FLOOR, log_decay), 1)
    total = tl.sum(tl.where(t == CHUNK - 1, elapsed, 0.0), 1, keep_dims=True)
    entering, leaving = tl.exp2(elapsed), tl.exp2(total - elapsed)
    if SeqIdx is not None:
        SeqIdx += batch * length + tokens
        inside = (tokens > 0) & (tokens < length)
        starts = (tl.load(SeqIdx, inside, other=0) != tl.load(SeqIdx - 1, inside, other=0)).to(tl.int32)
        document = tl.cumsum(starts, 1)
        entering = tl.where(document == 0, entering, 0.0)
        leaving = tl.where(document == tl.sum(starts), leaving, 0.0)
        if tl.min(head) == 0:
            tl.store(Documents + batch * chunks * CHUNK + tokens, document)
    Factors += ((batch * heads + head) * chunks + chunk) * FACTORS * CHUNK + t
    tl.store(Factors + ELAPSED * CHUNK, elapsed, head < heads)
    tl.store(Factors + STEP * CHUNK, dt, head < heads)
    tl.store(Factors + ENTERING * CHUNK, entering, head < heads)
    tl.store(Factors + LEAVING * CHUNK, leaving, head < heads)
    tl.store(Factors + WRITING * CHUNK, leaving * dt, head < heads)


@triton.jit
def pair_decay(Factors: tl.tensor, Documents: tl.tensor, first: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """[s, t]: the decay from token s to token t of the chunk at `first`; zero unless t sees s."""
    t = tl.arange(0, CHUNK)
    elapsed = tl.load(Factors + ELAPSED * CHUNK + t)
    sees = t[:, None] <= t[None, :]
    if Documents is not None:
        document = tl.load(Documents + first + t)
        sees &= document[:, None] == document[None, :]
    return tl.exp2(tl.where(sees, elapsed[None, :] - elapsed[:, None], -float("inf")))


@triton.jit
def _load_paths(Paths: tl.tensor, slice_stride: tl.tensor, valid: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    total = tl.load(Paths, valid, other=0.0)
    for part in tl.static_range(1, SLICES):
        total += tl.load(Paths + part * slice_stride, valid, other=0.0)
    return total


@triton.jit(do_not_specialize=["dt_batch", "length", "chunks"], do_not_specialize_on_alignment=["Dt"])
def ssd_decay_backward(
    Dt: tl.tensor, A: tl.tensor, Bias: tl.tensor, Real: tl.tensor, dt_batch: int, dt_token: int, dt_head: int,
    Factors: tl.tensor, Paths: tl.tensor, DDt: tl.tensor, HeadSums: tl.tensor, heads: int, length: int, chunks: int,
    SLICES: tl.constexpr, CHUNK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, chunk, t = _coordinates(heads, chunks, CHUNK, HEADS)
    tokens = chunk * CHUNK + t
    Paths += ((batch * heads + head) * SLICES * chunks + chunk) * (PATHS * CHUNK) + t
    paths: tl.tuple = ()
    for kind in tl.static_range(PATHS):
        paths += (_load_paths(Paths + kind * CHUNK, tl.cast(chunks, tl.int64) * (PATHS * CHUNK), head < heads, SLICES),)
    carried, passing, sent, written, skip, own, received = paths
    dt, a, slope = _load_rates(Dt, (dt_batch, dt_token, dt_head), A, Bias, Real, batch, head, tokens, heads, length)
    Factors += ((batch * heads + head) * chunks + chunk) * FACTORS * CHUNK
    written *= tl.load(Factors + LEAVING * CHUNK + t, head < heads, other=0.0)
    passing *= tl.load(Factors + ENTERING * CHUNK + CHUNK - 1, head < heads, other=0.0)
    # A token's decay scales the paths that start before it and end at or after it. Paths that span no decay are
    # left out, not cancelled: A would magnify the rounding.
    last = tl.minimum(length - chunk * CHUNK, CHUNK) - 1
    decayed = tl.where(t < last, written * dt, 0.0)
    at_the_end = tl.where(t == last, tl.sum(decayed + passing, 1, keep_dims=True), 0.0)
    d_elapsed = carried + received + at_the_end - sent * dt - decayed
    d_log_decay = tl.where(dt * a * LOG2_E < FLOOR, 0.0, tl.cumsum(d_elapsed, 1, reverse=True))
    ddt = (own + sent + written + a * d_log_decay) * slope
    tl.store(DDt + (batch * length + tokens) * heads + head, ddt, (head < heads) & (tokens < length))
    da = tl.sum(d_log_decay * dt, 1, keep_dims=True)
    HeadSums += (batch * chunks + chunk) * 3 * heads + head
    tl.store(HeadSums, da if Bias is None else da * a, head < heads)
    tl.store(HeadSums + heads, tl.sum(skip, 1, keep_dims=True), head < heads)
    tl.store(HeadSums + 2 * heads, tl.sum(ddt, 1, keep_dims=True), head < heads)


def decay_factors(rates: Rates, seq_idx: Tensor | None, chunk: int) -> tuple[Tensor, Tensor | None]:
    """The factors, and each token's document counted from its chunk's start."""
    batch, length, heads = rates.dt.shape
    chunks = ceil_div(length, chunk)
    factors = rates.dt.new_empty(batch, heads, chunks, FACTORS.value, chunk, dtype=torch.float32)
    documents = None if seq_idx is None else factors.new_empty(batch, chunks * chunk, dtype=torch.int32)
    ssd_decay[(batch * chunks * ceil_div(heads, HEADS),)](
        *rates, *rates.dt.stride(), seq_idx, factors, documents, heads, length, chunks, chunk, HEADS, **FUSED
    )
    return factors, documents


def decay_gradients(rates: Rates, factors: Tensor, paths: Tensor, ddt: Tensor) -> Tensor:
    """Fills the contiguous ddt, and returns the gradients of A, D and the bias as [3, heads]."""
    batch, heads, slices, chunks, _, chunk = paths.shape
    head_sums = paths.new_empty(batch * chunks, 3, heads)
    ssd_decay_backward[(batch * chunks * ceil_div(heads, HEADS),)](
        *rates, *rates.dt.stride(), factors, paths, ddt, head_sums, heads, ddt.shape[1], chunks, slices,
        chunk, HEADS, **FUSED,
    )  # fmt: skip
    return head_sums.sum(0)

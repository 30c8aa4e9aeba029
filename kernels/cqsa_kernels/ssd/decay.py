"""Everything that follows from dt and A, computed once a token so that the other kernels scan nothing.

`factors` is fp32 [batch, heads, chunks, FACTORS, chunk]. With a the log-decay dt * A, a token's entries are:
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import LOG2_E, offset
from cqsa_kernels.dispatch import ceil_div

ELAPSED = tl.constexpr(0)  # the sum of a from the chunk's start to the token, in base 2
STEP = tl.constexpr(1)  # dt
ENTERING = tl.constexpr(2)  # the decay of the chunk's initial state up to the token
LEAVING = tl.constexpr(3)  # the decay from the token to the chunk's end
FACTORS = tl.constexpr(4)
# Any lower log-decay is zero in fp32 as well; the floor keeps differences of ELAPSED accurate.
FLOOR = tl.constexpr(-150.0)
HEADS = 16


@triton.jit
def _coordinates(heads: int, chunks: int, CHUNK: tl.constexpr, HEADS: tl.constexpr) -> tuple:
    head_blocks = tl.cdiv(heads, HEADS)
    head = tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS)[:, None]
    chunk = tl.program_id(0) // head_blocks % chunks
    batch = tl.program_id(0) // head_blocks // chunks
    return batch.to(tl.int64), head, chunk, tl.arange(0, CHUNK)[None, :]


@triton.jit(do_not_specialize=["dt_batch", "length", "chunks"], do_not_specialize_on_alignment=["Dt"])
def ssd_decay(
    Dt: tl.tensor, dt_batch: int, dt_token: int, dt_head: int, A: tl.tensor, SeqIdx: tl.tensor, Factors: tl.tensor,
    Documents: tl.tensor, heads: int, length: int, chunks: int, CHUNK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, chunk, t = _coordinates(heads, chunks, CHUNK, HEADS)
    tokens = chunk * CHUNK + t
    Dt += offset((dt_batch, dt_head), batch, head) + tokens.to(tl.int64) * dt_token
    dt = tl.load(Dt, (head < heads) & (tokens < length), other=0.0).to(tl.float32)
    log_decay = dt * tl.load(A + head, head < heads, other=0.0).to(tl.float32) * LOG2_E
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


@triton.jit
def pair_decay(Factors: tl.tensor, Documents: tl.tensor, first: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """[s, t]: the decay from token s to token t of the chunk that starts at `first`; zero where t does not see s."""
    t = tl.arange(0, CHUNK)
    elapsed = tl.load(Factors + ELAPSED * CHUNK + t)
    sees = t[:, None] <= t[None, :]
    if Documents is not None:
        document = tl.load(Documents + first + t)
        sees &= document[:, None] == document[None, :]
    return tl.exp2(tl.where(sees, elapsed[None, :] - elapsed[:, None], -float("inf")))


@triton.jit(do_not_specialize=["length", "chunks"])
def ssd_decay_backward(
    Partials: tl.tensor, Factors: tl.tensor, A: tl.tensor, DDt: tl.tensor, HeadSums: tl.tensor, heads: int, length: int,
    chunks: int, SLICES: tl.constexpr, CHUNK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, chunk, t = _coordinates(heads, chunks, CHUNK, HEADS)
    d_elapsed, d_step, d_skip = tl.zeros((HEADS, CHUNK), tl.float32), 0.0, 0.0
    for part in tl.static_range(SLICES):
        Part = Partials + (((batch * heads + head) * SLICES + part) * chunks + chunk) * 3 * CHUNK + t
        d_elapsed += tl.load(Part, head < heads, other=0.0)
        d_step += tl.load(Part + CHUNK, head < heads, other=0.0)
        d_skip += tl.load(Part + 2 * CHUNK, head < heads, other=0.0)
    Factors += ((batch * heads + head) * chunks + chunk) * FACTORS * CHUNK + t
    dt = tl.load(Factors + STEP * CHUNK, head < heads, other=0.0)
    a = tl.load(A + head, head < heads, other=0.0).to(tl.float32)
    d_log_decay = tl.where(dt * a * LOG2_E < FLOOR, 0.0, tl.cumsum(d_elapsed, 1, reverse=True))
    tokens = chunk * CHUNK + t
    tl.store(
        DDt + (batch * length + tokens) * heads + head, d_step + a * d_log_decay, (head < heads) & (tokens < length)
    )
    HeadSums += (batch * chunks + chunk) * 2 * heads + head
    tl.store(HeadSums, tl.sum(d_log_decay * dt, 1, keep_dims=True), head < heads)
    tl.store(HeadSums + heads, tl.sum(d_skip, 1, keep_dims=True), head < heads)


def decay_factors(dt: Tensor, A: Tensor, seq_idx: Tensor | None, chunk: int) -> tuple[Tensor, Tensor | None]:
    """The factors, and each token's document counted from its chunk's start."""
    batch, length, heads = dt.shape
    chunks = ceil_div(length, chunk)
    factors = dt.new_empty(batch, heads, chunks, FACTORS.value, chunk, dtype=torch.float32)
    documents = None if seq_idx is None else dt.new_empty(batch, chunks * chunk, dtype=torch.int32)
    ssd_decay[(batch * chunks * ceil_div(heads, HEADS),)](
        dt, *dt.stride(), A, seq_idx, factors, documents, heads, length, chunks, chunk, HEADS
    )
    return factors, documents


def decay_gradients(partials: Tensor, factors: Tensor, A: Tensor, ddt: Tensor) -> Tensor:
    """Fills ddt, and returns dA and dD as [2, heads].

    `partials` [batch, heads, slices, chunks, 3, chunk] holds the gradients of ELAPSED (in base e), STEP and D.
    """
    batch, heads, slices, chunks, _, chunk = partials.shape
    head_sums = partials.new_empty(batch * chunks, 2, heads)
    ssd_decay_backward[(batch * chunks * ceil_div(heads, HEADS),)](
        partials, factors, A, ddt, head_sums, heads, ddt.shape[1], chunks, slices, chunk, HEADS
    )
    return head_sums.sum(0)

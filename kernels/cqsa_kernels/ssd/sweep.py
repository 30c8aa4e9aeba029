"""The sweep: a program walks the chunks of one head with the state in registers.

Run forwards it gives the outputs, or the state before each chunk. Run in reverse on (dy, C) in place of (x, B), the
same recurrence gives the gradient of the state after each chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import dot
from cqsa_kernels.dispatch import block_width, ceil_div
from cqsa_kernels.ssd.configs import Config, segment_chunks
from cqsa_kernels.ssd.decay import ENTERING, FACTORS, LEAVING, STEP, pair_decay
from cqsa_kernels.ssd.tiles import load_state, load_tokens, store_state, token_tile


@triton.jit(do_not_specialize=["length", "chunks", "span", "segments"])
def ssd_sweep(
    X: tl.tensor, x_strides: tl.tuple, B: tl.tensor, b_strides: tl.tuple, C: tl.tensor, c_strides: tl.tuple,
    Y: tl.tensor, y_strides: tl.tuple, D: tl.tensor, Factors: tl.tensor, Documents: tl.tensor, Initial: tl.tensor,
    Final: tl.tensor, States: tl.tensor, Summaries: tl.tensor, SummaryDecays: tl.tensor, length: int, chunks: int,
    span: int, segments: int, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr,
    BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr, REVERSE: tl.constexpr,
    SUMMARISE: tl.constexpr,
) -> None:  # fmt: skip
    slices: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    program = tl.program_id(0)
    channels = program % slices * CHANNELS + tl.arange(0, CHANNELS)
    head = program // slices % HEADS
    # The last segment's summary is of use to no one.
    launched = segments - 1 if SUMMARISE else segments
    segment, batch = program // slices // HEADS % launched, program // slices // HEADS // launched
    sequence = tl.cast(batch * HEADS + head, tl.int64)
    t, n = tl.arange(0, CHUNK), tl.arange(0, BLOCK_STATE)
    if Documents is not None:
        Documents += batch.to(tl.int64) * chunks * CHUNK

    state = tl.zeros((CHANNELS, BLOCK_STATE), tl.float32)
    if not SUMMARISE:
        if Initial is not None:
            state = load_state(Initial, sequence, channels, DIM, STATE, BLOCK_STATE)
        for earlier in range(segment):
            index = sequence * segments + earlier
            state *= tl.load(SummaryDecays + index)
            state += load_state(Summaries, index, channels, DIM, STATE, BLOCK_STATE)
    segment_decay = 1.0
    for walked in tl.range(segment * span, tl.minimum((segment + 1) * span, chunks), num_stages=STAGES):
        chunk = chunks - 1 - walked if REVERSE else walked
        first = chunk * CHUNK
        Chunk = Factors + (sequence * chunks + chunk) * (FACTORS * CHUNK)
        x = load_tokens(X, x_strides, batch, first, head, channels, length, DIM, CHUNK).T  # [channels, s]
        b = load_tokens(B, b_strides, batch, first, head // GROUP, n, length, STATE, CHUNK)  # [s, state]
        entering, dt = tl.load(Chunk + ENTERING * CHUNK + t), tl.load(Chunk + STEP * CHUNK + t)
        if States is not None:
            store_state(States, sequence * chunks + chunk, channels, state, DIM, STATE)
        if Y is not None:
            # y is built as [channels, t], so that the state enters its product straight from registers.
            c = load_tokens(C, c_strides, batch, first, head // GROUP, n, length, STATE, CHUNK).T
            mixing = dot(b, c) * (pair_decay(Chunk, Documents, first, CHUNK) * dt[:, None])
            y = dot(state.to(c.dtype), c) * entering[None, :]
            if D is not None:
                y += x.to(tl.float32) * tl.load(D + head).to(tl.float32)
            y = dot(x, mixing.to(x.dtype), y)
            pointers, inside = token_tile(Y, y_strides, batch, first, head, channels, length, DIM, CHUNK)
            tl.store(pointers, y.to(x.dtype).T, inside)
        weights = entering if REVERSE else tl.load(Chunk + LEAVING * CHUNK + t) * dt
        chunk_decay = tl.load(Chunk + ENTERING * CHUNK + CHUNK - 1)
        state = dot((x * weights[None, :]).to(b.dtype), b, state * chunk_decay)
        segment_decay *= chunk_decay

    if SUMMARISE:
        store_state(Summaries, sequence * segments + segment, channels, state, DIM, STATE)
        tl.store(SummaryDecays + sequence * segments + segment, segment_decay)
    elif Final is not None and segment == segments - 1:
        store_state(Final, sequence, channels, state, DIM, STATE)


def sweep(
    x: Tensor, B: Tensor, factors: Tensor, config: Config, initial: Tensor | None, final: Tensor | None, *,
    states: Tensor | None = None, reverse: bool = False, y: Tensor | None = None, C: Tensor | None = None,
    D: Tensor | None = None, documents: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill whichever of `final`, `states` [batch, heads, chunks, head_dim, state] and `y` are given."""
    batch, length, heads, dim = x.shape
    chunks, state = factors.shape[2], B.shape[3]
    programs = batch * heads * ceil_div(dim, config.channels)
    span = segment_chunks(x.device, programs, chunks, config.chunk)
    segments = ceil_div(chunks, span)
    # Where heads are few, segments run side by side: each first sums up what it does to a zero state.
    summaries = summary_decays = factors
    if segments > 1:
        summaries = factors.new_empty(batch, heads, segments, dim, state)
        summary_decays = factors.new_empty(batch, heads, segments)

    def launch(count: int, *tensors: object, summarise: bool) -> None:
        ssd_sweep[(programs * count,)](
            x, x.stride(), B, B.stride(), *tensors, summaries, summary_decays, length, chunks, span, segments, heads,
            heads // B.shape[2], dim, state, block_width(state), config.channels, config.chunk, config.sweep.stages,
            reverse, summarise, num_warps=config.sweep.warps, num_stages=config.sweep.stages,
        )  # fmt: skip

    if segments > 1:
        launch(segments - 1, *[None] * 5, factors, *[None] * 4, summarise=True)
    outputs = (None,) * 4 if y is None or C is None else (C, C.stride(), y, y.stride())
    launch(segments, *outputs, D, factors, documents, initial, final, states, summarise=False)


def empty_state(x: Tensor, B: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], *x.shape[2:], B.shape[3], dtype=torch.float32)

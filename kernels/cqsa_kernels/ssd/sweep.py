"""The sweep: a program walks the chunks of one head with the state in registers.

Run forwards it gives the outputs and the state before each chunk. Run in reverse on (dy, C) in place of (x, B), the
same recurrence gives the gradient of the state after each chunk. Tensors are [batch, heads, length, width] here.
"""

import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.blocks import dot, load_tokens, store_tokens, token_source
from cqsa_kernels.dispatch import FUSED, ceil_div, hardware
from cqsa_kernels.ssd.configs import Config, Launch, has_few_heads, segment_chunks
from cqsa_kernels.ssd.decay import ENTERING, FACTORS, STEP, WRITING, pair_decay
from cqsa_kernels.ssd.states import load_state, store_state


@triton.jit(do_not_specialize=["length", "chunks", "span", "segments"])
def ssd_sweep(
    X: tl.tensor, x_strides: tl.tuple, B: tl.tensor, b_strides: tl.tuple, C: tl.tensor, c_strides: tl.tuple,
    Y: tl.tensor, y_strides: tl.tuple, States: tl.tensor, state_strides: tl.tuple, D: tl.tensor, Documents: tl.tensor,
    Initial: tl.tensor, Final: tl.tensor, Factors: tl.tensor, Summaries: tl.tensor, SummaryDecays: tl.tensor,
    length: int, chunks: int, span: int, segments: int, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, CHANNELS: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
    REVERSE: tl.constexpr, SUMMARISE: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    slices: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    column, head = program % slices * CHANNELS, program // slices % HEADS
    # The last segment's summary is of use to no one.
    launched = segments - 1 if SUMMARISE else segments
    segment, batch = program // slices // HEADS % launched, program // slices // HEADS // launched
    sequence = batch * HEADS + head
    t, channels = tl.arange(0, CHUNK), column + tl.arange(0, CHANNELS)
    summary = sequence * segments + segment
    Factors += sequence.to(tl.int64) * chunks * (FACTORS * CHUNK)
    if Documents is not None:
        Documents += batch.to(tl.int64) * chunks * CHUNK
    if D is not None:
        skip = tl.load(D + head).to(tl.float32)

    state = tl.zeros((CHANNELS, BLOCK_STATE), tl.float32)
    if not SUMMARISE:
        if Initial is not None:
            state = load_state(Initial, sequence, channels, DIM, STATE, BLOCK_STATE)
        for earlier in range(summary - segment, summary):
            state *= tl.load(SummaryDecays + earlier)
            state += load_state(Summaries, earlier, channels, DIM, STATE, BLOCK_STATE)
    segment_decay = 1.0
    for walked in tl.range(segment * span, tl.minimum((segment + 1) * span, chunks), num_stages=STAGES):
        chunk = chunks - 1 - walked if REVERSE else walked
        first, Chunk = chunk * CHUNK, Factors + chunk.to(tl.int64) * (FACTORS * CHUNK)
        x = load_tokens(X, x_strides, (batch, head, first, column), length, DIM, CHUNK, CHANNELS).T  # [channels, s]
        b = load_tokens(B, b_strides, (batch, head // GROUP, first, 0), length, STATE, CHUNK, BLOCK_STATE)
        if States is not None:
            store_tokens(States, state_strides, (sequence, chunk, column, 0), DIM, STATE, state.to(x.dtype))
        if Y is not None:
            # y is built as [channels, t], so that the state enters its product straight from registers.
            c = load_tokens(C, c_strides, (batch, head // GROUP, first, 0), length, STATE, CHUNK, BLOCK_STATE).T
            entering, dt = tl.load(Chunk + ENTERING * CHUNK + t), tl.load(Chunk + STEP * CHUNK + t)
            mixing = dot(b, c) * (pair_decay(Chunk, Documents, first, CHUNK) * dt[:, None])
            if D is not None:
                mixing += tl.where(t[:, None] == t[None, :], skip, 0.0)
            mixing = mixing.to(x.dtype)
            y = dot(x, mixing, dot(state.to(c.dtype), c) * entering[None, :])
            store_tokens(Y, y_strides, (batch, head, first, column), length, DIM, y.to(x.dtype).T)
        weights = tl.load(Chunk + (ENTERING if REVERSE else WRITING) * CHUNK + t)
        chunk_decay = tl.load(Chunk + ENTERING * CHUNK + CHUNK - 1)
        state = dot((x * weights[None, :]).to(b.dtype), b, state * chunk_decay)
        segment_decay *= chunk_decay

    if SUMMARISE:
        store_state(Summaries, summary, channels, state, DIM, STATE)
        tl.store(SummaryDecays + summary, segment_decay)
    elif segment == segments - 1:
        store_state(Final, sequence, channels, state, DIM, STATE)


_summarised = set[tuple]()


def _is_first(strides: tuple, *kind: object) -> bool:
    """The first call of a kind launches its summary even on an empty grid, so that no later length has to compile."""
    kind += tuple(each and tuple(stride % 16 for stride in each) for each in strides)  # Triton specialises on these
    first = kind not in _summarised
    _summarised.add(kind)
    return first


def sweep(
    x: Tensor, B: Tensor, factors: Tensor, config: Config, initial: Tensor | None, final: Tensor, states: Tensor | None,
    *, y: Tensor | None = None, C: Tensor | None = None, D: Tensor | None = None, documents: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `final`, and `states` [batch * heads, chunks, head_dim, state] if given. Without `y` it runs in reverse."""
    batch, heads, length, dim = x.shape
    chunks, state, launches = factors.shape[2], B.shape[3], config.launches
    programs = batch * heads * ceil_div(dim, config.channels)
    few = has_few_heads(x.device, programs)
    span = segment_chunks(x.device, programs, chunks, config.chunk) if few else chunks
    segments = ceil_div(chunks, span)
    summaries = summary_decays = factors
    if segments > 1:
        summaries = factors.new_empty(batch, heads, segments, dim, state)
        summary_decays = factors.new_empty(batch, heads, segments)

    def source(tensor: Tensor | None, tokens: int, columns: int) -> tuple:
        # A second store through a descriptor would wait for the first, so the states go through pointers.
        descriptor = config.descriptors and tensor is not states
        return (None, None) if tensor is None else token_source(tensor, tokens, columns, descriptor)

    inputs = (*source(x, config.chunk, config.channels), *source(B, config.chunk, config.state))

    def launch(count: int, how: Launch, *tensors: object, summarise: bool) -> None:
        ssd_sweep[(programs * count,)](
            *inputs, *tensors, factors, summaries, summary_decays, length, chunks, span, segments, heads,
            heads // B.shape[1], dim, state, config.state, config.channels, config.chunk, how.stages, y is None,
            summarise, num_warps=how.warps, num_stages=how.stages, **FUSED,
        )  # fmt: skip

    # Segments run side by side, so each first sums up what it does to a zero state.
    if few and (segments > 1 or _is_first(inputs[1::2], x.device, x.dtype, heads, dim, B.shape[1], state, y is None)):
        launch(segments - 1, launches.states, *[None] * 10, summarise=True)
    crowded = few or programs > hardware(x.device).processors
    how = launches.states if y is None else launches.crowded_outputs if crowded else launches.outputs
    launch(
        segments, how, *source(C, config.chunk, config.state), *source(y, config.chunk, config.channels),
        *source(states, config.channels, config.state), D, documents, initial, final, summarise=False,
    )  # fmt: skip

"""Device code that applies a ScoreRule, shared by the forward and backward kernels.

`queries` and `keys` are index vectors already shaped to broadcast, so one function serves [queries, keys] blocks
and transposed ones.
"""

import triton
import triton.language as tl

from cqsa_kernels.attention import rule as host
from cqsa_kernels.blocks import LOG2_E, offset

MASKING_BIAS = tl.constexpr(host.MASKING_BIAS)
BATCH_STEP = tl.constexpr(host.BATCH_STEP)
HEAD_STEP = tl.constexpr(host.HEAD_STEP)
FIRST_MULTIPLIER = tl.constexpr(host.HASH_MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(host.HASH_MULTIPLIERS[1])
HASH_BITS = tl.constexpr(host.HASH_BITS)


@triton.jit
def heaviest_first(program: tl.tensor, blocks: tl.tensor, sequences: tl.tensor, section: tl.tensor) -> tuple:
    """A program's sequence, and the rank of its block.

    The `section` sequences whose operands fit the L2 cache together take their blocks rank by rank, so that under a
    causal mask the launch ends with short programs only.
    """
    first = program // (blocks * section) * section
    size, within = tl.minimum(section, sequences - first), program - first * blocks
    return first + within % size, within // size


@triton.jit
def row_spans(
    Spans: tl.tensor, batches: tl.tensor, batch: tl.tensor, band: tl.tensor, rows: tl.tensor, n_rows: tl.tensor,
    n_columns: tl.tensor, lower: tl.tensor, upper: tl.tensor, BANDS: tl.constexpr,
) -> tuple:  # fmt: skip
    """The columns [start, stop) that each row sees in one band."""
    start = tl.maximum(rows + lower, 0)
    stop = tl.minimum(rows + upper + 1, n_columns)
    if Spans is not None:
        Starts = Spans + tl.cast(batch * BANDS + band, tl.int64) * n_rows + rows
        start = tl.maximum(start, tl.load(Starts))
        stop = tl.minimum(stop, tl.load(Starts + tl.cast(batches * BANDS, tl.int64) * n_rows))
    return start, stop


@triton.jit
def block_ranges(start: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Column blocks [first, last) meet some row's span; of those, [inner_first, inner_last) lie inside every span."""
    last = tl.cdiv(tl.max(tl.where(start < stop, stop, 0)), BLOCK)
    first = tl.min(tl.where(start < stop, start // BLOCK, last))
    inner_first = tl.minimum(tl.maximum(tl.cdiv(tl.max(start), BLOCK), first), last)
    inner_last = tl.minimum(tl.maximum(tl.min(stop) // BLOCK, inner_first), last)
    return first, inner_first, inner_last, last


@triton.jit
def block_count(ranges: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    """How many blocks need the span test (EDGE), or how many do not."""
    first, inner_first, inner_last, last = ranges
    return last - first - (inner_last - inner_first) if EDGE else inner_last - inner_first


@triton.jit
def nth_block(ranges: tl.tuple, n: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    first, inner_first, inner_last, _ = ranges
    return first + n + tl.where(first + n < inner_first, 0, inner_last - inner_first) if EDGE else inner_first + n


@triton.jit
def _load_pairs(
    mask: tl.tuple, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor, n_queries: tl.tensor,
    n_keys: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A block of a dense mask. One that is the same for every query is loaded as a vector."""
    pointers = mask[0] + offset((mask[1], mask[2]), batch, head) + keys.to(tl.int64) * mask[3]
    valid = keys < n_keys
    if len(mask) == 5:
        pointers += queries.to(tl.int64) * mask[4]
        valid &= queries < n_queries
    pointers, valid = tl.broadcast(pointers, valid)
    return tl.load(pointers, valid, other=0)


@triton.jit
def load_bias(
    allowed: tl.tuple, additive: tl.tuple, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    n_queries: tl.tensor, n_keys: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The boolean and the additive mask as one term to add to the scores."""
    bias = tl.zeros((1, 1), tl.float32)
    if additive is not None:
        bias = _load_pairs(additive, batch, head, queries, keys, n_queries, n_keys).to(tl.float32)
        bias = tl.where(bias < MASKING_BIAS, -float("inf"), bias)
    if allowed is not None:
        bias = tl.where(_load_pairs(allowed, batch, head, queries, keys, n_queries, n_keys) != 0, bias, -float("inf"))
    return bias


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where the series is exact to fp32.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def score(products: tl.tensor, bias: tl.tensor, rule: tl.tuple, RAW: tl.constexpr) -> tuple:
    """Scores, and their derivative by scale * q.k. RAW leaves the scale for `exp_shifted` to fold in."""
    slope = 1.0
    if not RAW:
        products *= rule.scale
        if rule.softcap is not None:
            capped = _tanh(products / rule.softcap)
            products, slope = capped * rule.softcap, 1 - capped * capped
        products = tl.where(bias == -float("inf"), bias, products + bias)
    return products, slope


@triton.jit
def exp_shifted(scores: tl.tensor, shift: tl.tensor, rule: tl.tuple, RAW: tl.constexpr) -> tl.tensor:
    """exp(score - shift). RAW has its shift in base 2, for one multiply-add; a bias can be too large for that."""
    return tl.exp2(scores * (rule.scale * LOG2_E) - shift) if RAW else tl.exp2((scores - shift) * LOG2_E)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 15)) * FIRST_MULTIPLIER
    return (x ^ (x >> 15)) * SECOND_MULTIPLIER


@triton.jit
def dropout_factors(
    rule: tl.tuple, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    row = tl.load(rule.seeds) + tl.cast(batch, tl.int64) * BATCH_STEP + tl.cast(head, tl.int64) * HEAD_STEP + queries
    bits = _hash(_hash(row) ^ _hash(tl.load(rule.seeds + 1) + keys)) >> (32 - HASH_BITS)
    return tl.where(bits.to(tl.int32) >= rule.drop_threshold, rule.keep_scale, 0.0)

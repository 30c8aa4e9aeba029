"""The chunk kernel's backward pass. One kernel owns queries and one owns keys, so neither needs atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.attention import configs
from cqsa_kernels.attention.launch import shared_arguments
from cqsa_kernels.attention.rule import ScoreRule, TileGradients
from cqsa_kernels.attention.scoring import (
    block_count,
    block_ranges,
    dropout_factors,
    exp_shifted,
    heaviest_first,
    load_bias,
    nth_block,
    row_spans,
    score,
)
from cqsa_kernels.blocks import LOG2_E, dot, load_tokens, offset, store_rows, token_pointers, token_source
from cqsa_kernels.dispatch import FUSED, ceil_div, launching_on

SIZES = ["batches", "heads", "n_queries", "n_keys", "lower", "upper", "section"]


@triton.jit(do_not_specialize=["lse_batch", "lse_head", *SIZES], do_not_specialize_on_alignment=["Lse"])
def attention_backward_queries(
    Q: tl.tensor, q_strides: tl.tuple, K: tl.tensor, k_strides: tl.tuple, V: tl.tensor, v_strides: tl.tuple,
    DOut: tl.tensor, dout_strides: tl.tuple, Out: tl.tensor, out_strides: tl.tuple, Lse: tl.tensor, lse_batch: int,
    lse_head: int, Shift: tl.tensor, Delta: tl.tensor, DQ: tl.tensor, dq_strides: tl.tuple, DScores: tl.tensor,
    Spans: tl.tensor, rule: tl.tuple, allowed: tl.tuple, additive: tl.tuple, batches: int, heads: int, n_queries: int,
    n_keys: int, lower: int, upper: int, section: int, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_VALUE: tl.constexpr, BANDS: tl.constexpr, RAW: tl.constexpr, SKIP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PADDING: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    row_blocks = tl.cdiv(n_queries, ROWS)
    sequence, rank = heaviest_first(tl.program_id(0), row_blocks, batches * heads, section * GROUP)
    first_query = (row_blocks - 1 - rank) * ROWS
    batch, head = sequence // heads, sequence % heads
    queries = first_query + tl.arange(0, ROWS)
    valid = queries < n_queries

    q = load_tokens(Q, q_strides, (batch, head, first_query, 0), n_queries, DIM, ROWS, BLOCK_DIM)
    dout = load_tokens(DOut, dout_strides, (batch, head, first_query, 0), n_queries, VALUE_DIM, ROWS, BLOCK_VALUE)
    out = load_tokens(Out, out_strides, (batch, head, first_query, 0), n_queries, VALUE_DIM, ROWS, BLOCK_VALUE)
    lse = tl.load(Lse + offset((lse_batch, lse_head), batch, head) + queries, valid, other=-float("inf"))
    shift = tl.where(lse == -float("inf"), float("inf"), lse * (LOG2_E if RAW else 1.0))
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    # The key kernel reads both in whole, aligned blocks.
    padded = tl.cdiv(n_queries, PADDING) * PADDING
    tl.store(Shift + sequence.to(tl.int64) * padded + queries, shift)
    tl.store(Delta + sequence.to(tl.int64) * padded + queries, delta)

    dq = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    for band in range(BANDS):
        last_queries = tl.minimum(queries, n_queries - 1)
        start, stop = row_spans(Spans, batches, batch, band, last_queries, n_queries, n_keys, lower, upper, BANDS)
        ranges = block_ranges(start, stop, COLUMNS)
        for EDGE in tl.static_range(2):
            for n in range(block_count(ranges, EDGE)):
                first = nth_block(ranges, n, EDGE) * COLUMNS
                keys = first + tl.arange(0, COLUMNS)[None, :]
                bias = load_bias(allowed, additive, batch, head, queries[:, None], keys, n_queries, n_keys)
                if not SKIP or tl.max((bias != -float("inf")).to(tl.int32)) > 0:
                    k = load_tokens(K, k_strides, (batch, head // GROUP, first, 0), n_keys, DIM, COLUMNS, BLOCK_DIM)
                    v = load_tokens(
                        V, v_strides, (batch, head // GROUP, first, 0), n_keys, VALUE_DIM, COLUMNS, BLOCK_VALUE
                    )
                    products, dweights = dot(q, k.T), dot(dout, v.T)
                    scores, slope = score(products, bias, rule, RAW)
                    visible = (keys >= start[:, None]) & (keys < stop[:, None])
                    if EDGE:
                        scores = tl.where(visible, scores, -float("inf"))
                    if rule.seeds is not None:
                        dweights *= dropout_factors(rule, batch, head, queries[:, None], keys)
                    dscores = exp_shifted(scores, shift[:, None], rule, RAW) * (dweights - delta[:, None])
                    if DScores is not None:
                        pairs = (sequence.to(tl.int64) * n_queries + queries[:, None]) * n_keys + keys
                        tl.store(DScores + pairs, dscores, valid[:, None] & visible)
                    dq = dot((dscores * slope).to(k.dtype), k, dq)
    store_rows(token_pointers(DQ, dq_strides, batch, head, queries), valid, dq_strides[3], dq * rule.scale, DIM, ADD)


@triton.jit(do_not_specialize=SIZES)
def attention_backward_keys(
    Q: tl.tensor, q_strides: tl.tuple, K: tl.tensor, k_strides: tl.tuple, V: tl.tensor, v_strides: tl.tuple,
    DOut: tl.tensor, dout_strides: tl.tuple, Shift: tl.tensor, Delta: tl.tensor, DK: tl.tensor, dk_strides: tl.tuple,
    DV: tl.tensor, dv_strides: tl.tuple, Spans: tl.tensor, rule: tl.tuple, allowed: tl.tuple, additive: tl.tuple,
    batches: int, heads: int, n_queries: int, n_keys: int, lower: int, upper: int, section: int, GROUP: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_VALUE: tl.constexpr, BANDS: tl.constexpr,
    RAW: tl.constexpr, SKIP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PADDING: tl.constexpr,
    ADD: tl.constexpr,
) -> None:  # fmt: skip
    # Blocks are [keys, queries] here, so that no product is transposed before it is multiplied again.
    kv_heads = heads // GROUP
    sequence, rank = heaviest_first(tl.program_id(0), tl.cdiv(n_keys, ROWS), batches * kv_heads, section)
    first_key, kv_head, batch = rank * ROWS, sequence % kv_heads, sequence // kv_heads
    keys = first_key + tl.arange(0, ROWS)
    padded = tl.cdiv(n_queries, PADDING) * PADDING

    k = load_tokens(K, k_strides, (batch, kv_head, first_key, 0), n_keys, DIM, ROWS, BLOCK_DIM)
    v = load_tokens(V, v_strides, (batch, kv_head, first_key, 0), n_keys, VALUE_DIM, ROWS, BLOCK_VALUE)
    dk = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    dv = tl.zeros((ROWS, BLOCK_VALUE), tl.float32)
    for walk in range(BANDS * GROUP):
        band, head = walk // GROUP, kv_head * GROUP + walk % GROUP
        statistics = tl.cast(batch * heads + head, tl.int64) * padded
        last_keys = tl.minimum(keys, n_keys - 1)
        start, stop = row_spans(Spans, batches, batch, band, last_keys, n_keys, n_queries, -upper, -lower, BANDS)
        ranges = block_ranges(start, stop, COLUMNS)
        for EDGE in tl.static_range(2):
            for n in range(block_count(ranges, EDGE)):
                first = nth_block(ranges, n, EDGE) * COLUMNS
                columns = first + tl.arange(0, COLUMNS)
                queries = columns[None, :]
                bias = load_bias(allowed, additive, batch, head, queries, keys[:, None], n_queries, n_keys)
                if not SKIP or tl.max((bias != -float("inf")).to(tl.int32)) > 0:
                    q = load_tokens(Q, q_strides, (batch, head, first, 0), n_queries, DIM, COLUMNS, BLOCK_DIM)
                    dout = load_tokens(
                        DOut, dout_strides, (batch, head, first, 0), n_queries, VALUE_DIM, COLUMNS, BLOCK_VALUE
                    )
                    shift, delta = tl.load(Shift + statistics + columns), tl.load(Delta + statistics + columns)
                    products, dweights = dot(k, q.T), dot(v, dout.T)
                    scores, slope = score(products, bias, rule, RAW)
                    if EDGE:
                        visible = (queries >= start[:, None]) & (queries < stop[:, None])
                        scores = tl.where(visible, scores, -float("inf"))
                    weights = exp_shifted(scores, shift[None, :], rule, RAW)
                    kept = weights
                    if rule.seeds is not None:
                        factors = dropout_factors(rule, batch, head, queries, keys[:, None])
                        kept, dweights = weights * factors, dweights * factors
                    dv = dot(kept.to(dout.dtype), dout, dv)
                    dk = dot((weights * (dweights - delta[None, :]) * slope).to(q.dtype), q, dk)
    valid = keys < n_keys
    store_rows(token_pointers(DK, dk_strides, batch, kv_head, keys), valid, dk_strides[3], dk * rule.scale, DIM, ADD)
    store_rows(token_pointers(DV, dv_strides, batch, kv_head, keys), valid, dv_strides[3], dv, VALUE_DIM, ADD)


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, rule: ScoreRule, grads: TileGradients
) -> Tensor:
    """See `twin.backward`."""
    batch, heads, n_queries, _ = q.shape
    arguments = shared_arguments(q, k, v, rule)
    _, for_queries, for_keys = configs.choose(q, v, arguments["RAW"])
    padding = for_queries.rows
    assert padding % for_keys.columns == 0
    shift, delta = lse.new_empty(2, batch, heads, ceil_div(n_queries, padding) * padding)

    def sources(queries: int, keys: int, wanted: bool) -> list:
        descriptors = wanted and configs.wants_descriptors(q, k)
        dim, value = arguments["BLOCK_DIM"], arguments["BLOCK_VALUE"]
        blocks = ((q, queries, dim), (k, keys, dim), (v, keys, value), (dout, queries, value))
        return [part for block in blocks for part in token_source(*block, descriptors)]

    with launching_on(q.device):
        attention_backward_queries[(ceil_div(n_queries, for_queries.rows) * heads * batch,)](
            *sources(for_queries.rows, for_queries.columns, for_queries.descriptors),
            out, out.stride(), lse, *lse.stride()[:2], shift, delta,
            grads.q, grads.q.stride(), grads.scores, rule.spans, **arguments, ROWS=for_queries.rows,
            COLUMNS=for_queries.columns, PADDING=padding, ADD=grads.add,
            num_warps=for_queries.warps, num_stages=for_queries.stages, **FUSED,
        )  # fmt: skip
        attention_backward_keys[(ceil_div(k.shape[2], for_keys.rows) * k.shape[1] * batch,)](
            *sources(for_keys.columns, for_keys.rows, for_keys.descriptors),
            shift, delta, grads.k, grads.k.stride(), grads.v,
            grads.v.stride(), _transposed(rule.spans, k.shape[2]), **arguments, ROWS=for_keys.rows,
            COLUMNS=for_keys.columns, PADDING=padding, ADD=grads.add,
            num_warps=for_keys.warps, num_stages=for_keys.stages, **FUSED,
        )  # fmt: skip
    return delta[..., :n_queries]


def _transposed(spans: Tensor | None, n_keys: int) -> Tensor | None:
    """The queries that see each key: from the first whose span ends after it to the first that starts after it."""
    if spans is None:
        return None
    keys = torch.arange(n_keys, dtype=torch.int32, device=spans.device).repeat(*spans.shape[:3], 1)
    return torch.searchsorted(spans.flip(0), keys, right=True, out_int32=True)

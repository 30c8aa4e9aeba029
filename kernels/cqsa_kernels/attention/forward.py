"""The chunk kernel's forward pass: an online softmax over the key blocks that a block of queries can see."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cqsa_kernels.attention import configs
from cqsa_kernels.attention.launch import shared_arguments
from cqsa_kernels.attention.merge import merge, store_result
from cqsa_kernels.attention.rule import ScoreRule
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
from cqsa_kernels.blocks import LOG2_E, dot, load_rows, load_tokens, offset, token_pointers, token_source
from cqsa_kernels.dispatch import FUSED, block_width, ceil_div, launching_on

LARGEST_TOTAL = tl.constexpr(2.0**48)


@triton.jit
def _follow_peak(
    scores: tl.tensor, peak: tl.tensor, total: tl.tensor, acc: tl.tensor, rule: tl.tuple, RAW: tl.constexpr
) -> tuple:
    """Each row's new peak, the shift that stands for it, and the running sums rescaled to that shift."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (rule.scale * LOG2_E if RAW else 1.0))
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    decay = tl.exp2((peak - shift) * (1.0 if RAW else LOG2_E))
    return new_peak, shift, total * decay, acc * decay[:, None]


@triton.jit(
    do_not_specialize=[
        "lse_batch",
        "lse_head",
        "splits",
        "batches",
        "heads",
        "n_queries",
        "n_keys",
        "lower",
        "upper",
        "section",
    ],
    do_not_specialize_on_alignment=["Lse"],
)
def attention_forward(
    Q: tl.tensor, q_strides: tl.tuple, K: tl.tensor, k_strides: tl.tuple, V: tl.tensor, v_strides: tl.tuple,
    Out: tl.tensor, out_strides: tl.tuple, Lse: tl.tensor, lse_batch: int, lse_head: int, Spans: tl.tensor, splits: int,
    rule: tl.tuple, allowed: tl.tuple, additive: tl.tuple, batches: int, heads: int, n_queries: int, n_keys: int,
    lower: int, upper: int, section: int, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_VALUE: tl.constexpr, BANDS: tl.constexpr, RAW: tl.constexpr, SKIP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, RESUME: tl.constexpr, FREEZE: tl.constexpr,
) -> None:  # fmt: skip
    # A row is one query of one of the PACK heads. Late rows see most under a causal mask, so they start first.
    row_blocks = tl.cdiv(n_queries * PACK, ROWS)
    packs = heads // PACK
    sequence, rank = heaviest_first(
        tl.program_id(0), row_blocks, batches * packs * splits, section * (GROUP // PACK) * splits
    )
    rows = (row_blocks - 1 - rank) * ROWS + tl.arange(0, ROWS)
    split, first_head, batch = sequence % splits, sequence // splits % packs * PACK, sequence // splits // packs
    head = first_head if PACK == 1 else first_head + rows % PACK
    pair_head = first_head if PACK == 1 else head[:, None]
    queries = rows // PACK
    valid = queries < n_queries

    q = load_rows(token_pointers(Q, q_strides, batch, head, queries), valid, q_strides[3], DIM, BLOCK_DIM)
    Out = token_pointers(Out, out_strides, batch * splits + split, head, queries)
    Lse += offset((lse_batch, lse_head), batch * splits + split, head) + queries
    peak, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, BLOCK_VALUE), tl.float32)
    # With FREEZE, the first attempt stops following the peak after a few blocks, which saves a third of the softmax's
    # work. Any shift gives the same softmax until the weights overflow, and then a second attempt follows it.
    attempt = 0
    while attempt < 2:
        peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        acc = tl.zeros((ROWS, BLOCK_VALUE), tl.float32)
        for band in range(BANDS):
            last_queries = tl.minimum(queries, n_queries - 1)
            start, stop = row_spans(Spans, batches, batch, band, last_queries, n_queries, n_keys, lower, upper, BANDS)
            ranges = block_ranges(start, stop, COLUMNS)
            if splits > 1:
                # Share out the visible keys, not the buffer: most of a static cache may be unused.
                share = tl.cdiv(ranges[3] - ranges[0], splits)
                start = tl.maximum(start, (ranges[0] + split * share) * COLUMNS)
                stop = tl.minimum(stop, (ranges[0] + (split + 1) * share) * COLUMNS)
                ranges = block_ranges(start, stop, COLUMNS)
            if FREEZE:
                # One block that every row sees counts as an edge, so that every row has a peak to freeze.
                frozen = tl.where(attempt == 0, tl.minimum(ranges[1] + 1, ranges[2]), ranges[2])
                ranges = (ranges[0], frozen, ranges[2], ranges[3])
            for INNER in tl.static_range(2):
                for n in range(block_count(ranges, EDGE=not INNER)):
                    first = nth_block(ranges, n, EDGE=not INNER) * COLUMNS
                    keys, corner = first + tl.arange(0, COLUMNS)[None, :], (batch, first_head // GROUP, first, 0)
                    bias = load_bias(allowed, additive, batch, pair_head, queries[:, None], keys, n_queries, n_keys)
                    if not SKIP or tl.max((bias != -float("inf")).to(tl.int32)) > 0:
                        k = load_tokens(K, k_strides, corner, n_keys, DIM, COLUMNS, BLOCK_DIM)
                        scores = score(dot(q, k.T), bias, rule, RAW)[0]
                        if not INNER:
                            scores = tl.where((keys >= start[:, None]) & (keys < stop[:, None]), scores, -float("inf"))
                        shift = peak
                        if not (FREEZE and INNER):
                            peak, shift, total, acc = _follow_peak(scores, peak, total, acc, rule, RAW)
                        weights = exp_shifted(scores, shift[:, None], rule, RAW)
                        total += tl.sum(weights, 1)
                        if rule.seeds is not None:
                            weights *= dropout_factors(rule, batch, pair_head, queries[:, None], keys)
                        v = load_tokens(V, v_strides, corner, n_keys, VALUE_DIM, COLUMNS, BLOCK_VALUE)
                        acc = dot(weights.to(v.dtype), v, acc)
        attempt += tl.where(tl.max(total) > LARGEST_TOTAL, 1, 2) if FREEZE else 2

    peak *= 1 / LOG2_E if RAW else 1.0
    store_result(Out, out_strides[3], Lse, valid, peak, total, acc, VALUE_DIM, RESUME)


def forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rule: ScoreRule, resume: bool, splits: int = 1
) -> None:
    """See `twin.forward`."""
    batch, heads, n_queries, _ = q.shape
    arguments = shared_arguments(q, k, v, rule)
    config = configs.choose(q, v, arguments["RAW"]).forward
    pack, rows = 1, config.rows
    if n_queries <= configs.PACKED_QUERIES:
        pack = arguments["GROUP"]
        rows = 16 if block_width(n_queries * pack) == 16 else rows
    parts, part_lses = out, lse
    if splits > 1:
        parts = torch.empty(batch * splits, *out.shape[1:], dtype=torch.float32, device=q.device)
        part_lses = parts.new_empty(parts.shape[:3])
    descriptors = configs.wants_descriptors(q, k)
    blocks = (k, arguments["BLOCK_DIM"]), (v, arguments["BLOCK_VALUE"])
    sources = [part for x, width in blocks for part in token_source(x, config.columns, width, descriptors)]
    # Weights above 1 need an exponent range that fp16 lacks.
    freeze = arguments["RAW"] and q.dtype != torch.float16 and n_queries > configs.PACKED_QUERIES
    grid = ceil_div(n_queries * pack, rows) * splits * (heads // pack) * batch
    with launching_on(q.device):
        attention_forward[(grid,)](
            q, q.stride(), *sources,
            parts, parts.stride(), part_lses, *part_lses.stride()[:2], rule.spans, splits, **arguments,
            ROWS=rows, COLUMNS=config.columns, PACK=pack, RESUME=resume and splits == 1, FREEZE=freeze,
            num_warps=config.warps, num_stages=config.stages, maxnreg=config.registers, **FUSED,
        )  # fmt: skip
    if splits > 1:
        merge(parts.view(batch, splits, *out.shape[1:]), part_lses.view(batch, splits, heads, -1), out, lse, resume)

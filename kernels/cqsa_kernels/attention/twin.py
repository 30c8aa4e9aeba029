"""The attention tile and the merge in plain PyTorch, a block of queries at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cqsa_kernels.attention.rule import (
    BATCH_STEP,
    HASH_BITS,
    HASH_MULTIPLIERS,
    HEAD_STEP,
    MASKING_BIAS,
    ScoreRule,
    TileGradients,
)
from cqsa_kernels.dispatch import accumulation_dtype

BLOCK_QUERIES = 128


def merge(parts: Tensor, part_lses: Tensor, out: Tensor, lse: Tensor, resume: bool) -> None:
    """Combine results over disjoint keys, stacked on axis 1, into `out` and `lse` (and with them, if `resume`)."""
    peak = torch.maximum(part_lses.amax(1), lse) if resume else part_lses.amax(1)
    shift = peak.masked_fill(peak == -torch.inf, 0)
    weights = (part_lses - shift[:, None]).exp_()
    merged, total = (parts * weights[..., None]).sum(1), weights.sum(1)
    if resume:
        weight = (lse - shift).exp_()
        merged.addcmul_(out, weight[..., None])
        total += weight
    out.copy_(merged.div_(total.masked_fill(total == 0, 1)[..., None]))
    lse.copy_(peak + total.log())


def forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rule: ScoreRule, resume: bool, splits: int = 1
) -> None:
    """Attend into `out` and `lse`. With `resume` they hold the result over earlier keys.

    `splits` only spreads the kernel's work over more programs.
    """
    dtype = accumulation_dtype(q.dtype)
    k, v = k.to(dtype), v.to(dtype)
    for rows in _query_blocks(q):
        q_rows, lse_rows = q[:, :, rows].to(dtype), lse[:, :, rows]
        out_rows = out[:, :, rows].to(dtype)
        if not resume:
            out_rows.zero_()
            lse_rows.fill_(-torch.inf)
        for keys, hidden in _visible_keys(rule, rows, k):
            # 1. Scores, shifted by each row's peak.
            scores = _masked(_products(q_rows, k[:, :, keys], rule), rule, rows, keys, hidden)
            peak = scores.amax(-1, keepdim=True)
            weights = scores.sub_(peak.masked_fill_(peak == -torch.inf, 0)).exp_()
            total = weights.sum(-1, keepdim=True)
            # 2. The softmax over these keys alone.
            if rule.seeds is not None:
                weights *= _dropout_factors(rule, rule.seeds, weights, rows, keys)
            part = _by_query(weights, v[:, :, keys]).div_(total.masked_fill(total == 0, 1))
            # 3. Merged with the keys before.
            merge(part[:, None], (peak + total.log())[:, None, ..., 0], out_rows, lse_rows, resume=True)
            del scores, weights
        out[:, :, rows] = out_rows


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, rule: ScoreRule, grads: TileGradients
) -> Tensor:
    """This tile's share of the gradients, given `out` and `lse` over all keys. Returns rowsum(dout * out)."""
    dtype = accumulation_dtype(q.dtype)
    k, v = k.to(dtype), v.to(dtype)
    dk, dv = (grad.to(dtype) if grads.add else grad.zero_().to(dtype) for grad in (grads.k, grads.v))
    delta = torch.empty_like(lse)
    for rows in _query_blocks(q):
        q_rows, dout_rows = q[:, :, rows].to(dtype), dout[:, :, rows].to(dtype)
        dq_rows = grads.q[:, :, rows].to(dtype) if grads.add else torch.zeros_like(q_rows)
        delta[:, :, rows] = (dout_rows * out[:, :, rows]).sum(-1)
        shift = lse[:, :, rows, None].nan_to_num(nan=torch.nan, neginf=0)
        for keys, hidden in _visible_keys(rule, rows, k):
            # 1. The probabilities again, from the global log-sum-exp.
            scores = _products(q_rows, k[:, :, keys], rule)
            slope = None if rule.softcap is None else (scores / rule.softcap).square_().neg_().add_(1)
            weights = _masked(scores, rule, rows, keys, hidden).sub_(shift).exp_()
            # 2. Back through the values, dropout and the softmax.
            dscores = _by_query(dout_rows, v[:, :, keys].mT)
            kept = weights
            if rule.seeds is not None:
                kept = _dropout_factors(rule, rule.seeds, weights, rows, keys)
                dscores *= kept
                kept *= weights
            dv[:, :, keys] += _by_key(kept, dout_rows, k.shape[1])
            dscores.sub_(delta[:, :, rows, None]).mul_(weights)
            if grads.scores is not None:
                grads.scores[:, :, rows, keys] += dscores
            # 3. Back through the soft cap and the product.
            if slope is not None:
                dscores *= slope
            dq_rows.add_(_by_query(dscores, k[:, :, keys]), alpha=rule.scale)
            dk[:, :, keys].add_(_by_key(dscores, q_rows, k.shape[1]), alpha=rule.scale)
            del scores, slope, weights, kept, dscores
        grads.q[:, :, rows] = dq_rows
    grads.k.copy_(dk)
    grads.v.copy_(dv)
    return delta


def _query_blocks(q: Tensor) -> Iterator[slice]:
    for start in range(0, q.shape[2], BLOCK_QUERIES):
        yield slice(start, min(start + BLOCK_QUERIES, q.shape[2]))


def key_bounds(rule: ScoreRule, rows: slice, k: Tensor) -> tuple[Tensor, Tensor]:
    """Where the keys that `rows` may see start and stop, as [batch or 1, bands, rows]."""
    n_keys = k.shape[2]
    queries = torch.arange(rows.start, rows.stop, device=k.device)
    starts = (queries + rule.lower).clamp(min=0)[None, None]
    stops = (queries + rule.upper + 1).clamp(max=n_keys)[None, None]
    if rule.spans is not None:
        starts, stops = starts.maximum(rule.spans[0, ..., rows]), stops.minimum(rule.spans[1, ..., rows])
    return starts, stops


def _visible_keys(rule: ScoreRule, rows: slice, k: Tensor) -> Iterator[tuple[slice, Tensor | None]]:
    """For each band, the run of keys that some of `rows` sees, and which of its pairs are hidden."""
    n_keys, (starts, stops) = k.shape[2], key_bounds(rule, rows, k)
    for start, stop in zip(starts.unbind(1), stops.unbind(1), strict=True):  # [batch, rows]
        empty = start >= stop
        keys = slice(int(start.masked_fill(empty, n_keys).min()), int(stop.masked_fill(empty, 0).max()))
        if keys.start >= keys.stop or (rule.allowed is not None and not _block(rule.allowed, rows, keys).any()):
            continue
        if start.max() <= keys.start and stop.min() >= keys.stop:
            yield keys, None
        else:
            index = torch.arange(keys.start, keys.stop, device=k.device)
            yield keys, (index < start[:, None, :, None]).logical_or_(index >= stop[:, None, :, None])


def _block(dense: Tensor, rows: slice, keys: slice) -> Tensor:
    return dense[:, :, rows if dense.shape[2] > 1 else slice(None), keys if dense.shape[3] > 1 else slice(None)]


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """Stack the rows of the query heads that share a KV head, so that K and V are never repeated."""
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[-1])


def _by_query(x: Tensor, shared: Tensor) -> Tensor:
    return (_grouped(x, shared.shape[1]) @ shared).view(*x.shape[:3], -1)


def _by_key(pairs: Tensor, x: Tensor, kv_heads: int) -> Tensor:
    return _grouped(pairs, kv_heads).mT @ _grouped(x, kv_heads)


def _products(q: Tensor, k: Tensor, rule: ScoreRule) -> Tensor:
    scores = _by_query(q, k.mT).mul_(rule.scale)
    return scores if rule.softcap is None else scores.div_(rule.softcap).tanh_().mul_(rule.softcap)


def _masked(scores: Tensor, rule: ScoreRule, rows: slice, keys: slice, hidden: Tensor | None) -> Tensor:
    if rule.bias is not None:
        bias = _block(rule.bias, rows, keys).to(scores.dtype)
        scores.add_(bias).masked_fill_(bias < MASKING_BIAS, -torch.inf)
    if rule.allowed is not None:
        scores.masked_fill_(~_block(rule.allowed, rows, keys), -torch.inf)
    return scores if hidden is None else scores.masked_fill_(hidden, -torch.inf)


def _hash(x: Tensor) -> Tensor:
    """Mixes the low 32 bits of int64 values, in place."""
    x &= 0xFFFFFFFF
    for multiplier in HASH_MULTIPLIERS:
        x ^= x >> 15
        x *= multiplier
        x &= 0xFFFFFFFF
    return x


def _dropout_factors(rule: ScoreRule, seeds: Tensor, like: Tensor, rows: slice, keys: slice) -> Tensor:
    def index(start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=like.device)

    heads = index(0, like.shape[0])[:, None] * BATCH_STEP + index(0, like.shape[1]) * HEAD_STEP
    row_hash = _hash(seeds[0] + heads[..., None] + index(rows.start, rows.stop))
    bits = _hash(row_hash[..., None] ^ _hash(seeds[1] + index(keys.start, keys.stop)))
    bits >>= 32 - HASH_BITS
    return (bits >= rule.drop_threshold).to(like.dtype).mul_(rule.keep_scale)

"""Turns tensors and a ScoreRule into kernel arguments."""

from typing import Any, NamedTuple

from torch import Tensor

from cqsa_kernels.attention.configs import block_widths, cached_heads
from cqsa_kernels.attention.rule import ScoreRule


class DeviceRule(NamedTuple):
    """The part of a ScoreRule that device code reads. What is None is compiled out."""

    scale: float
    softcap: float | None
    seeds: Tensor | None
    drop_threshold: int
    keep_scale: float


def shared_arguments(q: Tensor, k: Tensor, v: Tensor, rule: ScoreRule) -> dict[str, Any]:
    """The arguments that the forward and both backward kernels take."""
    batches, heads, n_queries, dim = q.shape
    n_keys, (block_dim, block_value) = k.shape[2], block_widths(q, v)
    dense = [mask for mask in (rule.allowed, rule.bias) if mask is not None]
    return {
        "rule": DeviceRule(float(rule.scale), rule.softcap, rule.seeds, rule.drop_threshold, rule.keep_scale),
        "allowed": _dense(rule.allowed),
        "additive": _dense(rule.bias),
        "batches": batches,
        "heads": heads,
        "n_queries": n_queries,
        "n_keys": n_keys,
        "lower": min(max(rule.lower, -n_queries), n_keys),
        "upper": min(max(rule.upper, -n_queries), n_keys),
        "section": cached_heads(k, v),
        "GROUP": heads // k.shape[1],
        "DIM": dim,
        "VALUE_DIM": v.shape[3],
        "BLOCK_DIM": block_dim,
        "BLOCK_VALUE": block_value,
        "BANDS": 1 if rule.spans is None else rule.spans.shape[2],
        "RAW": not dense and rule.softcap is None and rule.scale > 0,
        "SKIP": any(mask.shape[2] > 1 for mask in dense),
    }


def _dense(mask: Tensor | None) -> tuple | None:
    """A mask with its batch, head and key strides, and its query stride only if it has one."""
    if mask is None:
        return None
    batch, head, query, key = (
        stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.stride(), strict=True)
    )
    return (mask, batch, head, key, query) if query else (mask, batch, head, key)

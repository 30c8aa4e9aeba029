"""Turns tensors and a ScoreRule into kernel arguments."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cqsa_kernels.attention.rule import ScoreRule
from cqsa_kernels.dispatch import block_width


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
    n_keys = k.shape[2]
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
        "GROUP": heads // k.shape[1],
        "DIM": dim,
        "VALUE_DIM": v.shape[3],
        "BLOCK_DIM": block_width(dim),
        "BLOCK_VALUE": block_width(v.shape[3]),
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


def token_source(x: Tensor, tokens: int, descriptor: bool) -> tuple[Any, tuple[int, ...] | None]:
    """What `load_tokens` reads `x` through: a descriptor if one is wanted and can express x, else x and its strides."""
    *outer, inner = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in outer)
    if descriptor and inner == 1 and aligned:
        return TensorDescriptor.from_tensor(x, [1, 1, tokens, block_width(x.shape[3])]), None
    return x, x.stride()

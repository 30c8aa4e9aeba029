"""On a CPU, PyTorch's fused attention with the whole mask beats the twin, where that mask is small."""

import math
from functools import partial, reduce

import torch
from torch import Tensor

from cqsa_kernels.attention.rule import MASKING_BIAS, ScoreRule
from cqsa_kernels.attention.twin import key_bounds
from hf_cqsa.attention import native
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.mask import BuiltMasks

# Masks are counted in elements. The largest takes 64 MiB in fp32, which is what the planner grants the twin.
LARGEST, ALWAYS_BUILT = 2**24, 2**18
# The twin skips hidden keys, which makes up for its speed where less than this share is seen.
SEEN_SHARE = 1 / 4
# For each element: the booleans that come and go, beside two masks in the inputs' dtype.
SPARE_BYTES = 4


def attend(call: Call, built: BuiltMasks | None) -> Tensor | None:
    """The result, or None for a call that the planner should take."""
    q, k, v, rule = call[:4]
    odd_bias = rule.bias is not None and (call.bias_needs_grad or rule.bias.dtype != q.dtype)
    if rule.softcap is not None or rule.seeds is not None or rule.scale <= 0 or odd_bias:
        return None
    (batch, _, n_queries, _), n_keys = q.shape, k.shape[2]
    bounded = rule.spans is not None or _cuts_diagonally(rule, n_queries, n_keys)
    shapes: list[tuple[int, ...]] = [dense.shape for dense in (rule.allowed, rule.bias) if dense is not None]
    if bounded:
        shapes.append((1 if rule.spans is None else batch, 1, n_queries, n_keys))
    size = math.prod(map(max, zip(*shapes, strict=True)))
    built = built if bounded and rule.bias is None else None
    # A mask that a layer makes for itself, and keeps for the backward pass, must not outgrow the other activations.
    piles_up = bounded and call.differentiable and built is None
    if size > (min(LARGEST, max(ALWAYS_BUILT, 4 * q.numel())) if piles_up else LARGEST):
        return None
    if bounded and size > ALWAYS_BUILT and _seen_share(rule, n_queries, k) < SEEN_SHARE:
        return None
    budget = None if call.limits.budget is None else call.limits.budget - size * (2 * q.element_size() + SPARE_BYTES)
    mask = partial(_mask, rule, n_queries, k, bounded) if built is None else partial(_shared, call, built)
    out = native.attend_directly(q, k, v, False, rule.scale, budget, mask)
    # SDPA also reads the keys beyond the bounds, and the unused end of a cache may hold anything.
    return None if out is None or (bounded and not math.isfinite(out.detach().sum())) else out


def attend_as_given(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor | None:
    """For a call that has not been checked, and whose only option is a mask. None leaves it to the checks."""
    if not (q.is_cpu and isinstance(allowed, Tensor) and allowed.is_cpu and allowed.dtype == torch.bool):
        return None
    if allowed.dim() != 4 or allowed.numel() > ALWAYS_BUILT:
        return None
    (rows, heads, queries, keys), shape = allowed.shape, q.shape
    fits = rows in (1, shape[0]) and heads in (1, shape[1]) and queries in (1, shape[2]) and keys == k.shape[2]
    return native.attend_directly(q, k, v, False, None, None, lambda: allowed) if fits else None


def _shared(call: Call, built: BuiltMasks) -> Tensor:
    """As a bias: SDPA would make one of booleans, and keep a copy for each layer."""
    q = call.q
    key = q.shape[0], q.dtype, call.differentiable  # what inference mode made cannot be kept for a backward pass
    if key not in built:
        seen = _mask(call.rule, q.shape[2], call.k, bounded=True)
        built[key] = torch.where(seen, q.new_zeros(()), -torch.inf)
    return built[key]


def _cuts_diagonally(rule: ScoreRule, n_queries: int, n_keys: int) -> bool:
    return rule.lower > 1 - n_queries or rule.upper < n_keys - 1


def _seen_share(rule: ScoreRule, n_queries: int, k: Tensor) -> float:
    starts, stops = key_bounds(rule, slice(0, n_queries), k)
    return float((stops - starts).clamp(min=0).sum(1).double().mean()) / k.shape[2]


def _mask(rule: ScoreRule, n_queries: int, k: Tensor, bounded: bool) -> Tensor:
    parts = [] if rule.allowed is None else [rule.allowed]
    if bounded:
        if rule.spans is None or _cuts_diagonally(rule, n_queries, k.shape[2]):
            starts, stops = key_bounds(rule, slice(0, n_queries), k)
        else:  # a decoded token, in whose time every operation shows
            starts, stops = rule.spans.unbind()
        keys = torch.arange(k.shape[2], dtype=starts.dtype, device=k.device)
        bands = (keys >= starts.unsqueeze(3)).logical_and_(keys < stops.unsqueeze(3))
        parts.append(bands if bands.shape[1] == 1 else reduce(torch.logical_or, bands.split(1, 1)))
    if rule.bias is None:
        return reduce(torch.logical_and, parts)
    # A row that is all the dtype's minimum must give zeros, not the mean of the values.
    bias = rule.bias.detach()
    bias = bias if bias.dtype == torch.float16 else torch.threshold(bias, MASKING_BIAS, -torch.inf)
    return torch.where(reduce(torch.logical_and, parts), bias, -torch.inf) if parts else bias

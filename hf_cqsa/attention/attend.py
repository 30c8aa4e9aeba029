"""The road that every call takes, from the public function and from a model, to the way of running it."""

import torch
from torch import Tensor

from cqsa_kernels.attention.rule import ScoreRule
from cqsa_kernels.dispatch import needs_gradients
from hf_cqsa.attention import compiled, engine, native, small_mask
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.mask import BuiltMasks, Mask
from hf_cqsa.attention.planner import Limits

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def make_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    limits: Limits,
    device: torch.device,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    token_major: bool = True,
) -> Call:
    """`bias` has four axes and `sinks` three; both broadcast."""
    kind = q.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must share one of the dtypes {DTYPES}; got {q.dtype}, {k.dtype} and {v.dtype}.")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must lie between 0 and 1; got {dropout_p}.")
    if softcap is not None and not 0 < softcap < torch.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap; got {softcap}.")
    seeds = torch.randint(2**31, (2,), device=q.device) if dropout_p else None
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    softcap = None if softcap is None else float(softcap)
    rule = ScoreRule(scale, mask.lower, mask.upper, mask.spans, mask.allowed, bias, softcap, float(dropout_p), seeds)
    bias_needs_grad, differentiable = needs_gradients(bias), needs_gradients(q, k, v, bias, sinks)
    return Call(q, k, v, rule, sinks, mask.blocks, limits, device, differentiable, bias_needs_grad, token_major)


def attend(call: Call, out: Tensor | None = None, built: BuiltMasks | None = None) -> Tensor:
    if call.q.numel() == 0 or call.v.numel() == 0:
        # No scores exist; the empty product gives zeros of the right shape, and a graph.
        shared = call.q.shape[1] // call.k.shape[1]
        zeros = call.q @ (call.k.mT @ call.v).repeat_interleave(shared, 1)
        return zeros if out is None else out.copy_(zeros)
    if not torch.compiler.is_compiling():
        return _attend_eagerly(call, out, built)
    if call.blocks is None and out is None:
        return compiled.attend(call)
    return torch.compiler.disable(_attend_eagerly)(call, out, None)


def _attend_eagerly(call: Call, out: Tensor | None, built: BuiltMasks | None) -> Tensor:
    q, k, v, rule, sinks, blocks, limits = call[:7]
    if out is None and sinks is None and blocks is None and limits.schedule is None and q.device == call.device:
        causal = native.plain_causality(rule, q.shape[2], k.shape[2])
        if causal is not None:
            result = native.attend_directly(q, k, v, causal, rule.scale, limits.budget)
        else:
            result = small_mask.attend(call, built) if q.is_cpu else None
        if result is not None:
            return result
    if call.differentiable:
        return engine.Attention.apply(q, k, v, rule.bias, sinks, call)
    return engine.forward(call, out)[0]

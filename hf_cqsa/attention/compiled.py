"""The engine as a pair of opaque operators, for torch.compile."""

from typing import Any

import torch
from torch import Tensor

from cqsa_kernels.attention.rule import ScoreRule
from cqsa_kernels.dispatch import accumulation_dtype
from hf_cqsa.attention import engine, planner
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.layout import empty_gradient, empty_result, is_token_major, laid_out
from hf_cqsa.attention.planner import Limits

# An operator takes a Call apart into these arguments.
TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? spans, Tensor? allowed, Tensor? seeds"
SETTINGS = (
    "float scale, SymInt lower, SymInt upper, float? softcap, float dropout_p, SymInt? budget, str? schedule, "
    "SymInt? quorum_size, SymInt? depth, Device device, bool differentiable, bool bias_needs_grad, bool token_major"
)
N_TENSORS = TENSORS.count("Tensor")


def attend(call: Call) -> Tensor:
    rule = call.rule
    return torch.ops.hf_cqsa.attention(
        call.q,
        call.k,
        call.v,
        rule.bias,
        call.sinks,
        rule.spans,
        rule.allowed,
        rule.seeds,
        rule.scale,
        rule.lower,
        rule.upper,
        rule.softcap,
        rule.dropout_p,
        *call.limits,
        call.device,
        call.differentiable,
        call.bias_needs_grad,
        call.token_major,
    )[0]


def _call(*arguments: Any) -> Call:
    q, k, v, bias, sinks, spans, allowed, seeds, scale, lower, upper, softcap, dropout_p, *rest = arguments
    rule = ScoreRule(scale, lower, upper, spans, allowed, bias, softcap, dropout_p, seeds)
    return Call(q, k, v, rule, sinks, None, Limits(*rest[:4]), *rest[4:])


def _empty_lse(call: Call) -> Tensor:
    return call.q.new_empty(call.q.shape[:3] if call.differentiable else (0,), dtype=accumulation_dtype(call.q.dtype))


@torch.library.custom_op("hf_cqsa::attention", mutates_args=(), schema=f"({TENSORS}, {SETTINGS}) -> (Tensor, Tensor)")
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call(*arguments)
    if not call.differentiable:
        return laid_out(engine.forward(call)[0], call.token_major), _empty_lse(call)
    # The compiler has been told that the log-sum-exp lives with the output, so a budget must hold it there.
    planner.plan_pass(call.workload()._replace(backward=True), call.limits)
    out, lse = engine.forward(call)
    assert lse is not None
    return laid_out(out, call.token_major), lse.to(out.device)


@_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call(*arguments)
    return empty_result(call.q, call.v.shape[3], call.token_major), _empty_lse(call)


@torch.library.custom_op(
    "hf_cqsa::attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor dout, {TENSORS}, {SETTINGS}) -> Tensor[]",
)
def _backward(out: Tensor, lse: Tensor, dout: Tensor, *arguments: Any) -> list[Tensor]:
    grads = engine.backward(_call(*arguments), out, lse, dout)
    extras = [grad for grad in grads[3:] if grad is not None]
    return [laid_out(grad, is_token_major(x)) for grad, x in zip(grads[:3], arguments[:3], strict=True)] + extras


@_backward.register_fake
def _(out: Tensor, lse: Tensor, dout: Tensor, *arguments: Any) -> list[Tensor]:
    call = _call(*arguments)
    extras = [torch.empty_like(x, dtype=lse.dtype) for x in call.trained_extras() if x is not None]
    return [empty_gradient(x) for x in call[:3]] + extras


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:N_TENSORS])
    ctx.settings = inputs[N_TENSORS:]


def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    arguments = (*tensors, *ctx.settings)
    dq, dk, dv, *extras = torch.ops.hf_cqsa.attention_backward(out, lse, dout, *arguments)
    dbias, dsinks = (None if x is None else extras.pop(0).to(x.dtype) for x in _call(*arguments).trained_extras())
    return dq, dk, dv, dbias, dsinks, *[None] * (len(arguments) - 5)


_forward.register_autograd(_differentiate, setup_context=_save)

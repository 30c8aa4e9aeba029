"""Plans and runs a checked call, as one autograd node, and plans again if memory runs out."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hf_cqsa.attention import executor, planner, sharing
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.planner import PassPlan

logger = logging.getLogger("hf_cqsa")
Result = TypeVar("Result")


def forward(call: Call, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    plan = planner.plan_forward(call.workload(), call.limits)
    if call.group is None:
        return _persevere(call, plan, lambda plan: executor.forward(call, plan, out))
    plan, (result, lse) = _persevere(call, plan, lambda plan: sharing.forward(call, plan, out))
    assert lse is not None
    sharing.merge(call, plan, result, lse)
    return result, lse


def backward(call: Call, out: Tensor, lse: Tensor, dout: Tensor) -> executor.Gradients:
    work = call.workload()._replace(backward=True, lse_on_host=lse.device.type != call.device.type)
    plan = planner.plan_pass(work, call.limits)
    if call.group is None:
        return _persevere(call, plan, lambda plan: executor.backward(call, plan, out, lse, dout))
    sharing.check_gradient(call, dout)
    return sharing.add_up(call, *_persevere(call, plan, lambda plan: sharing.backward(call, plan, out, lse, dout)))


def _persevere(call: Call, plan: PassPlan, run: Callable[[PassPlan], Result]) -> Result:
    while True:
        logger.debug("%s", plan)
        try:
            if not torch.is_autocast_enabled(call.device.type):
                return run(plan)
            # The twin's fp32 products must stay fp32.
            with torch.autocast(call.device.type, enabled=False):
                return run(plan)
        except torch.OutOfMemoryError:
            smaller = planner.plan_smaller(plan, call.limits)
            if smaller is None:
                raise
        logger.info("Attention ran out of memory; planning again in %s bytes.", smaller.peak_device_bytes)
        plan = smaller


class Attention(torch.autograd.Function):
    """The tensors come as arguments of their own, so that autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, call: Call
    ) -> Tensor:
        out, lse = forward(call)
        rule = call.rule
        ctx.save_for_backward(q, k, v, bias, sinks, rule.spans, rule.allowed, rule.seeds, out, lse)
        # Tensors that stayed on ctx would escape activation checkpointing.
        ctx.rule = rule._replace(spans=None, allowed=None, bias=None, seeds=None)
        ctx.settings = call.settings
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sinks, spans, allowed, seeds, out, lse = ctx.saved_tensors
        rule = ctx.rule._replace(spans=spans, allowed=allowed, bias=bias, seeds=seeds)
        return *backward(Call(q, k, v, rule, sinks, *ctx.settings), out, lse, dout), None

"""The mixer's kernels as one autograd node, which assembles the projection's gradient in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cqsa_kernels.dispatch import launching_on, needs_gradients
from cqsa_kernels.mixer import conv, norm
from cqsa_kernels.mixer.decode import decode
from cqsa_kernels.mixer.parameters import Parameters, Shape
from cqsa_kernels.opaque import opaque
from cqsa_kernels.ssd import passes
from cqsa_kernels.ssd.decay import Rates


def _shape(sizes: Sequence[int], eps: float) -> Shape:
    heads, head_dim, groups, state = sizes
    return Shape(heads, head_dim, groups, state, eps)


def _empty_state(projected: Tensor, shape: Shape) -> Tensor:
    return projected.new_empty(len(projected), shape.heads, shape.head_dim, shape.state, dtype=torch.float32)


def _forward_results(
    training: bool, projected: Tensor, _: Any, sizes: Sequence[int], eps: float, *__: Any
) -> tuple[Tensor, ...]:
    """The output and the final state, then what the backward pass reads: the scan's input, output and states."""
    shape, rows = _shape(sizes, eps), projected.shape[:2]
    out, convolved, y = (projected.new_empty(*rows, width) for width in (shape.inner, shape.channels, shape.inner))
    x, B, _ = shape.scan_inputs(convolved)
    return out, _empty_state(projected, shape), convolved, y, passes.empty_chunk_states(x, B, training)


@opaque("mixer", _forward_results)
def _forward(
    training: bool,
    projected: Tensor,
    tensors: list[Tensor],
    sizes: Sequence[int],
    eps: float,
    history: Tensor | None,
    initial: Tensor | None,
    documents: Tensor | None,
    real: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    p, shape = Parameters(*tensors), _shape(sizes, eps)
    out, final, convolved, y, states = _forward_results(training, projected, tensors, sizes, eps)
    gate, unmixed, dt = shape.split(projected)
    x, B, C = shape.scan_inputs(convolved)
    with launching_on(projected.device):
        conv.forward(unmixed, p.conv_weight, p.conv_bias, history, documents, convolved)
        passes.forward(
            x, B, C, Rates(dt, p.A_log, p.dt_bias, real), p.D, initial, documents, y.view(x.shape), final, states
        )
        norm.forward(y, gate, p.norm_weight, shape, out)
    return out, final, convolved, y, states


def _backward_results(projected: Tensor, tensors: list[Tensor], sizes: Sequence[int], eps: float, *_: Any) -> tuple:
    shape, width = _shape(sizes, eps), tensors[0].shape[-1]
    dhistory = projected.new_empty(len(projected), width - 1, shape.channels)
    sums = [
        projected.new_empty(size, dtype=torch.float32)
        for size in ((width + 1, shape.channels), (3, shape.heads), shape.inner)
    ]
    return torch.empty_like(projected), dhistory, _empty_state(projected, shape), *sums


@opaque("mixer_backward", _backward_results)
def _backward(
    projected: Tensor,
    tensors: list[Tensor],
    sizes: Sequence[int],
    eps: float,
    history: Tensor | None,
    documents: Tensor | None,
    real: Tensor | None,
    convolved: Tensor,
    y: Tensor,
    states: Tensor,
    dout: Tensor,
    dfinal: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    p, shape = Parameters(*tensors), _shape(sizes, eps)
    (gate, unmixed, dt), dout = shape.split(projected), dout.contiguous()
    dconvolved, ddt, dinitial = torch.empty_like(convolved), dt.new_empty(dt.shape), _empty_state(projected, shape)
    dx = shape.scan_inputs(dconvolved)[0]
    dBC = dconvolved[..., shape.inner :].unflatten(2, (2, shape.groups, shape.state)).movedim(2, 0)
    with launching_on(projected.device):
        dy, dnorm = norm.backward(y, gate, p.norm_weight, shape, dout)
        head_sums = passes.backward(
            *shape.scan_inputs(convolved), Rates(dt, p.A_log, p.dt_bias, real), p.D, states, documents,
            dy.view(dx.shape), dfinal.contiguous(), (dx, dBC, ddt, dinitial),
        )  # fmt: skip
        # The largest gradient is allocated only now, after the scan's peak. That costs the norm a second pass.
        del dy
        dprojected, dhistory, *_ = _backward_results(projected, tensors, sizes, eps)
        dgate, dunmixed, ddt_place = shape.split(dprojected)
        ddt_place.copy_(ddt)
        if projected.shape[-1] > shape.projected:
            dprojected[..., shape.projected :] = 0
        norm.gate_backward(y, gate, p.norm_weight, shape, dout, dgate)
        dconv = conv.backward(unmixed, p.conv_weight, p.conv_bias, history, documents, dconvolved, dunmixed, dhistory)
    return dprojected, dhistory, dinitial, dconv, head_sums, dnorm


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        shape: Shape,
        projected: Tensor,
        history: Tensor | None,
        initial: Tensor | None,
        documents: Tensor | None,
        real: Tensor | None,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        context = (history, initial, documents, real)
        out, final, *saved = _forward(True, projected, list(parameters), shape[:4], shape.eps, *context)
        ctx.save_for_backward(projected, history, documents, real, *saved, *parameters)
        ctx.sizes, ctx.eps, ctx.has_initial = shape[:4], shape.eps, initial is not None
        return out, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        projected, history, documents, real, convolved, y, states, *parameters = ctx.saved_tensors
        dprojected, dhistory, dinitial, dconv, head_sums, dnorm = _backward(
            projected, parameters, ctx.sizes, ctx.eps, history, documents, real, convolved, y, states, dout, dfinal
        )
        dA_log, dD, ddt_bias = head_sums
        dparameters = Parameters(dconv[:-1].T[:, None], dconv[-1], ddt_bias, dA_log, dD, dnorm)
        dpast = (None if history is None else dhistory, dinitial if ctx.has_initial else None)
        return None, dprojected, *dpast, None, None, *dparameters


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _rows(projected: Tensor) -> Tensor:
    """With the strides of a new tensor. An axis of size 1 counts as contiguous whatever its stride."""
    return projected.contiguous().view(-1).view(projected.shape)


def mix(
    projected: Tensor,
    parameters: Parameters,
    shape: Shape,
    history: Tensor | None,
    initial: Tensor | None,
    documents: Tensor | None,
    real: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """See `cqsa_kernels.mixer.mix`."""
    context = (_dense(history), _dense(initial), _dense(documents), _dense(real))
    projected, tensors = _rows(projected), [each.contiguous() for each in parameters]
    if needs_gradients(projected, history, initial, *tensors):
        return Mix.apply(shape, projected, *context, *tensors)
    return _forward(False, projected, tensors, shape[:4], shape.eps, *context)[:2]


def _step_result(projected: Tensor, tensors: list[Tensor], *_: Any) -> Tensor:
    return projected.new_empty(len(projected), 1, len(tensors[-1]))


@opaque("mixer_step", _step_result, mutates=("history", "state"))
def _step(
    projected: Tensor,
    tensors: list[Tensor],
    sizes: Sequence[int],
    eps: float,
    history: Tensor,
    state: Tensor,
    real: Tensor | None,
) -> Tensor:
    with launching_on(projected.device):
        return decode(projected, Parameters(*tensors), _shape(sizes, eps), history, state, real)


def step(
    projected: Tensor, parameters: Parameters, shape: Shape, history: Tensor, state: Tensor, real: Tensor | None
) -> Tensor:
    """See `cqsa_kernels.mixer.step`."""
    assert history.is_contiguous() and state.is_contiguous() and projected.shape[-1] == shape.projected
    tensors = [each.contiguous() for each in parameters]
    return _step(projected.contiguous(), tensors, shape[:4], shape.eps, history, state, _dense(real))

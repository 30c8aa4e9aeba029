"""Mamba-2's scan (state space duality)."""

import torch
from torch import Tensor

from cqsa_kernels.dispatch import HAS_TRITON, accumulation_dtype, uses_triton
from cqsa_kernels.ssd import twin

if HAS_TRITON:
    from cqsa_kernels.ssd import function


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The scan h_t = exp(dt_t A) h_(t-1) + dt_t x_t B_t^T, y_t = h_t C_t + D x_t, differentiable in every input.

    Args:
        x: [batch, length, heads, head_dim].
        dt: [batch, length, heads], already positive. A token whose dt is zero leaves the state as it is.
        A: [heads], negative.
        B: [batch, length, groups, state], in x's dtype. Consecutive heads share a group.
        C: Like B.
        D: [heads].
        initial_state: [batch, heads, head_dim, state]. It belongs to each row's first document.
        seq_idx: [batch, length]. The state starts from zero wherever this changes from one token to the next.

    Returns:
        y, like x, and the final state in fp32 (fp64 for fp64 inputs).
    """
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x, B, C = (each.to(torch.get_autocast_dtype(x.device.type)) for each in (x, B, C))
    state_shape = _check(x, dt, A, B, C, D, initial_state, seq_idx)
    if x.numel() == 0:
        state = x.new_zeros(state_shape) if initial_state is None else initial_state.clone()
        return x.clone(), state.to(accumulation_dtype(x.dtype))
    scan = function.scan if uses_triton(x.device, x.dtype, B.shape[3]) else twin.scan
    return scan(x, dt, A, B, C, D, initial_state, seq_idx)


def _check(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[int, ...]:
    """Returns the state's shape."""
    if x.dim() != 4 or B.dim() != 4 or 0 in B.shape[2:] or x.shape[2] % B.shape[2]:
        raise ValueError(
            "x must be [batch, length, heads, head_dim] and B [batch, length, groups, state], with groups dividing "
            f"heads; got {tuple(x.shape)} and {tuple(B.shape)}."
        )
    if not (x.is_floating_point() and x.dtype == B.dtype == C.dtype):
        raise TypeError(f"x, B and C must share a floating-point dtype; got {x.dtype}, {B.dtype} and {C.dtype}.")
    batch, length, heads, head_dim = x.shape
    grouped, state_shape = (batch, length, *B.shape[2:]), (batch, heads, head_dim, B.shape[3])
    for name, tensor, shape in (
        ("dt", dt, (batch, length, heads)),
        ("A", A, (heads,)),
        ("B", B, grouped),
        ("C", C, grouped),
        ("D", D, (heads,)),
        ("initial_state", initial_state, state_shape),
        ("seq_idx", seq_idx, (batch, length)),
    ):
        if tensor is not None and (tensor.shape != shape or tensor.device != x.device):
            raise ValueError(
                f"To match x, {name} must have shape {shape} on {x.device}; "
                f"got {tuple(tensor.shape)} on {tensor.device}."
            )
    return state_shape

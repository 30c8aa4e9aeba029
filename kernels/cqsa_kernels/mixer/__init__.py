"""What a Mamba-2 mixer does between its two projections: convolution, scan, gate and norm."""

from torch import Tensor

from cqsa_kernels.dispatch import HAS_TRITON, uses_triton
from cqsa_kernels.mixer import twin
from cqsa_kernels.mixer.parameters import Parameters, Shape

if HAS_TRITON:
    from cqsa_kernels.mixer import function


def mix(
    projected: Tensor,
    parameters: Parameters,
    shape: Shape,
    history: Tensor | None = None,
    initial: Tensor | None = None,
    documents: Tensor | None = None,
    real: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The input of `out_proj` [batch, length, inner], and the scan's final state.

    Args:
        projected: The output of `in_proj`: [batch, length, gate + x + B + C + dt]. Further columns are ignored.
        history: The convolution's inputs before these, [batch, width - 1, channels].
        initial: The scan's state before these tokens, [batch, heads, head_dim, state] in fp32.
        documents: [batch, length], never decreasing. A token sees nothing of an earlier document.
        real: [batch, length]. Where it is False, which must be at a row's end, the state stays as it is.
    """
    run = function.mix if uses_triton(projected.device, projected.dtype, shape.state) else twin.mix
    return run(projected, parameters, shape, history, initial, documents, real)


def log_decay(projected: Tensor, parameters: Parameters, shape: Shape, real: Tensor | None = None) -> Tensor:
    """[batch, heads]: the logarithm of how much of its initial state `mix` leaves, within one document."""
    dt, A = twin.rates(shape.split(projected)[2], parameters, real)
    return dt.sum(1) * A


def step(
    projected: Tensor, parameters: Parameters, shape: Shape, history: Tensor, state: Tensor, real: Tensor | None = None
) -> Tensor:
    """`mix` for one token, without gradients or padding. It updates `history` and `state`, both contiguous."""
    run = function.step if uses_triton(projected.device, projected.dtype, shape.state) else twin.step
    return run(projected, parameters, shape, history, state, real)

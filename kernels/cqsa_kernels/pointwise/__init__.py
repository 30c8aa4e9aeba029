"""The chains of elementwise operations in a decoder layer, each as one pass over memory."""

import torch
from torch import Tensor

from cqsa_kernels.dispatch import HAS_TRITON, uses_triton
from cqsa_kernels.pointwise import twin

if HAS_TRITON:
    from cqsa_kernels.pointwise import gating, rotation


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for two tensors of one shape."""
    return (gating.swiglu if _on_kernel(gate, up) else twin.swiglu)(gate, up)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Llama's RoPE on the first `width` channels of [batch, length, heads, dim].

    cos and sin are [batch or 1, length, width], with equal halves.
    """
    return (rotation.rotate if _on_kernel(q, k) else twin.rotate)(q, k, cos, sin)


def _on_kernel(x: Tensor, other: Tensor) -> bool:
    # The compiler fuses a twin with its neighbours, which is better still.
    return not torch.compiler.is_compiling() and x.dtype == other.dtype and uses_triton(x.device, x.dtype)

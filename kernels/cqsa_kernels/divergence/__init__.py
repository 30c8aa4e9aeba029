"""The KL divergence between two models' predictions, and its gradient, in two passes over their logits."""

from torch import Tensor

from cqsa_kernels.dispatch import HAS_TRITON, uses_triton
from cqsa_kernels.divergence import twin

if HAS_TRITON:
    from cqsa_kernels.divergence import kernel


def divergence(logits: Tensor, target_logits: Tensor, leave_gradient: bool = False) -> Tensor:
    """KL(target || prediction) for each row of two finite [rows, vocabulary] tensors, in fp32 at least.

    Autograd does not follow it. With `leave_gradient`, each row of `logits` is overwritten with its gradient.
    """
    on_kernel = uses_triton(logits.device, logits.dtype) and logits.is_contiguous() and target_logits.is_contiguous()
    return (kernel if on_kernel else twin).divergence(logits.detach(), target_logits.detach(), leave_gradient)

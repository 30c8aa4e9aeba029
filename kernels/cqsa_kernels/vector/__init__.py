"""One token's products and norms, for CUDA graphs: quicker than PyTorch's on the device, but slower to launch.

PyTorch's `linear` and `rms_norm` are the twins. Neither function gives gradients.
"""

from torch import Tensor
from torch.nn import functional

from cqsa_kernels.dispatch import HAS_TRITON, uses_triton

if HAS_TRITON:
    from cqsa_kernels.vector import kernels


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() == 2 and x.numel() == x.shape[-1] == weight.shape[1] and _on_kernel(x, weight, bias):
        return kernels.linear(x, weight, bias)
    return functional.linear(x, weight, bias)


def rms_norm(x: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if weight is not None and eps is not None and weight.shape == x.shape[-1:] and _on_kernel(x, weight):
        return kernels.rms_norm(x, weight, eps)
    return functional.rms_norm(x, normalized_shape, weight, eps)


def _on_kernel(x: Tensor, *others: Tensor | None) -> bool:
    alike = all(each is None or (each.dtype == x.dtype and each.is_contiguous()) for each in (x, *others))
    return alike and uses_triton(x.device, x.dtype)

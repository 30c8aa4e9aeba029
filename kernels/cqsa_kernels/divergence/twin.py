"""The divergence in plain PyTorch."""

from torch import Tensor

from cqsa_kernels.dispatch import accumulation_dtype


def divergence(logits: Tensor, target_logits: Tensor, leave_gradient: bool) -> Tensor:
    predicted, target = (x.log_softmax(-1, dtype=accumulation_dtype(x.dtype)) for x in (logits, target_logits))
    shares = target.exp()
    if leave_gradient:
        logits.copy_(predicted.exp() - shares)
    return target.sub_(predicted).mul_(shares).sum(-1)

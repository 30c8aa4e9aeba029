"""Llama's norm on PyTorch's fused kernel."""

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_cqsa.hybrid.config import CQSAHybridConfig


class RMSNorm(LlamaRMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """The kernel wants one dtype."""
        return nn.functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.variance_epsilon)


class NarrowingRMSNorm(RMSNorm):
    """Hands an fp32 residual stream to layers of a narrower dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


def residual_norm(config: CQSAHybridConfig) -> RMSNorm:
    return (NarrowingRMSNorm if config.residual_in_fp32 else RMSNorm)(config.hidden_size, eps=config.rms_norm_eps)

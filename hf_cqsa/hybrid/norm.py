"""Llama's norm on PyTorch's fused kernel."""

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class RMSNorm(LlamaRMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """The kernel wants one dtype."""
        return nn.functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.variance_epsilon)

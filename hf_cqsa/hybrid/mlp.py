"""The feed-forward half of a layer: Llama's MLP, or Jamba's sparse experts."""

import torch
from torch import Tensor, nn
from transformers.models.jamba.modeling_jamba import JambaExperts
from transformers.models.llama.modeling_llama import LlamaMLP

from cqsa_kernels.pointwise import swiglu
from hf_cqsa.hybrid.config import CQSAHybridConfig


class MLP(LlamaMLP):
    def forward(self, x: Tensor) -> Tensor:
        if self.config.hidden_act != "silu":
            return super().forward(x)
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class Router(nn.Module):
    """It is no nn.Linear, so that quantisation and LoRA's "all-linear" leave the routing alone."""

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight)


class SparseExperts(nn.Module):
    """As in Jamba, the chosen experts keep their shares of the softmax over all experts."""

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__()
        self.top_k, self.router, self.experts = config.num_experts_per_tok, Router(config), JambaExperts(config)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).softmax(-1, dtype=torch.float32).topk(self.top_k)
        return self.experts(tokens, chosen, shares.to(x.dtype)).view_as(x)

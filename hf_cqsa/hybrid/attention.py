"""The full attention of a hybrid: Llama's, with fused RoPE and a gap for CUDA graphs."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding, eager_attention_forward

from cqsa_kernels.pointwise import rotate
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.norm import RMSNorm

if TYPE_CHECKING:
    from hf_cqsa.hybrid.replay.recording import Recording


class RotaryEmbedding(LlamaRotaryEmbedding):
    """Llama's own honours `partial_rotary_factor` only for the scaled kinds of RoPE."""

    compute_default_rope_parameters = staticmethod(GPTNeoXRotaryEmbedding.compute_default_rope_parameters)


class ProjectedAttention(LlamaAttention):
    """The weights that full attention and the local window have in common."""

    def __init__(self, config: CQSAHybridConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if config.use_qk_norm:
            self.q_norm, self.k_norm = (RMSNorm(self.head_dim, eps=config.rms_norm_eps) for _ in range(2))

    def project(self, x: Tensor, rotation: tuple[Tensor, ...] | None) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [batch, length, heads, dim]."""
        q, k, v = (each(x).unflatten(-1, (-1, self.head_dim)) for each in (self.q_proj, self.k_proj, self.v_proj))
        if self.config.use_qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return (q, k, v) if rotation is None else (*rotate(q, k, *rotation), v)


class FullAttention(ProjectedAttention):
    def forward(
        self,
        hidden_states: Tensor,
        rotation: tuple[Tensor, Tensor] | None,
        recording: "Recording | None" = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = self.project(hidden_states, rotation)
        attend = functools.partial(self._attend, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        if recording is None:
            out, weights = attend(attention_mask, **kwargs)
        else:
            out, weights = recording.gap(attend, torch.empty_like(q))[0], None
        return self.o_proj(out.flatten(2)), weights

    def remember(self, hidden_states: Tensor, rotation: tuple[Tensor, Tensor] | None, past: Cache) -> None:
        """Fill the cache, for tokens whose results no one will read."""
        _, k, v = self.project(hidden_states, rotation)
        past.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None = None,
        past: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if past is not None:
            k, v = past.update(k, v, self.layer_idx)
        function = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        function = kwargs.pop("attention_function", function)  # a split sequence brings its own
        dropout = self.attention_dropout if self.training else 0.0
        return function(self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs)

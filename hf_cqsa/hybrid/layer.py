"""One decoder layer of either kind."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from hf_cqsa.compat import CACHE
from hf_cqsa.hybrid.config import ATTENTION, CQSAHybridConfig
from hf_cqsa.hybrid.mixer import Mamba2Mixer
from hf_cqsa.hybrid.state import LayerState
from hf_cqsa.hybrid.tokens import Piece
from hf_cqsa.hybrid.window import LocalWindow


class CQSAHybridLayer(GradientCheckpointingLayer):
    """Llama's layer, in which a Mamba-2 mixer and the optional window can stand in for attention."""

    def __init__(self, config: CQSAHybridConfig, layer_idx: int) -> None:
        super().__init__()
        assert config.layer_types is not None
        self.layer_idx = layer_idx
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        if config.layer_types[layer_idx] == ATTENTION:
            self.self_attn, self.mamba = LlamaAttention(config, layer_idx), None
        else:
            self.self_attn, self.mamba = LocalWindow(config) if config.local_window else None, Mamba2Mixer(config)
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], pieces: list[Piece], **kwargs: Any
    ) -> Tensor:
        normed = self.input_layernorm(hidden_states)
        if self.mamba is None:
            mixed = self.self_attn(hidden_states=normed, position_embeddings=position_embeddings, **kwargs)[0]
        else:
            parts = [self._recur(normed, position_embeddings, piece, kwargs[CACHE]) for piece in pieces]
            mixed = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        hidden_states = hidden_states + mixed
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))

    def _recur(self, normed: Tensor, rotation: tuple[Tensor, Tensor], piece: Piece, cache: Cache | None) -> Tensor:
        assert self.mamba is not None
        state = None if cache is None else LayerState(cache, self.layer_idx)
        if state is not None:
            state.count(piece.running_total)
        normed = piece.gather(normed)
        mixed = self.mamba(normed, piece, state)
        if self.self_attn is not None:
            mixed = mixed + self.self_attn(normed, rotation, piece, state)
        return piece.scatter(mixed)

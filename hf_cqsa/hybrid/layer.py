"""One decoder layer of either kind."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_cqsa.hybrid.attention import FullAttention
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.mixer import Mamba2Mixer
from hf_cqsa.hybrid.mlp import MLP, SparseExperts
from hf_cqsa.hybrid.norm import residual_norm
from hf_cqsa.hybrid.state import CarriedState, LayerState, State
from hf_cqsa.hybrid.tokens import Piece
from hf_cqsa.hybrid.window import LocalWindow
from hf_cqsa.kinds import ATTENTION
from hf_cqsa.modules import adapters_left_to_autocast
from hf_cqsa.streaming.segment import Segment

if TYPE_CHECKING:
    from hf_cqsa.hybrid.replay.recording import Recording


class CQSAHybridLayer(GradientCheckpointingLayer):
    """Llama's layer, in which a Mamba-2 mixer and the optional window can stand in for attention."""

    def __init__(self, config: CQSAHybridConfig, layer_idx: int) -> None:
        super().__init__()
        assert config.layer_types is not None
        self.layer_idx = layer_idx
        self.input_layernorm = residual_norm(config)
        self.self_attn: nn.Module | None
        if config.layer_types[layer_idx] == ATTENTION:
            self.self_attn, self.mamba = FullAttention(config, layer_idx), None
        else:
            self.self_attn = LocalWindow(config, layer_idx) if config.local_window else None
            self.mamba = Mamba2Mixer(config)
        self.mlp: nn.Module | None
        if not config.intermediate_size:
            self.mlp = None
            return
        self.post_attention_layernorm = residual_norm(config)
        self.mlp = SparseExperts(config) if config.has_experts(layer_idx) else MLP(config)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        rotation: tuple[Tensor, Tensor] | None,
        pieces: list[Piece],
        past: Cache | None = None,
        recording: "Recording | None" = None,
        unread: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """With `unread`, the layer only fills the cache, and returns no tokens.

        The cache comes as `past`: under its usual name, a checkpointed layer would drop it without gradients too.
        """
        if unread:
            normed = self.input_layernorm(hidden_states)
            if isinstance(self.self_attn, FullAttention):
                self.self_attn.remember(normed, rotation, past)
            else:
                self._mix(normed, rotation, pieces, past, None, kwargs)
            return hidden_states[:, :0]
        trains = self.training and not torch.compiler.is_compiling()
        with adapters_left_to_autocast(self, hidden_states.device) if trains else nullcontext():
            hidden_states = hidden_states + self._mix(
                self.input_layernorm(hidden_states), rotation, pieces, past, recording, kwargs
            )
            if self.mlp is None:
                return hidden_states
            return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))

    def _mix(
        self,
        normed: Tensor,
        rotation: tuple[Tensor, Tensor] | None,
        pieces: list[Piece],
        past: Cache | None,
        recording: "Recording | None",
        kwargs: dict[str, Any],
    ) -> Tensor:
        if self.mamba is None:
            assert self.self_attn is not None
            # By position: accelerate's hooks for context parallelism drop a mask that comes by keyword.
            mask = kwargs.pop("attention_mask", None)
            return self.self_attn(normed, rotation, recording, mask, past=past, **kwargs)[0]
        parts = []
        for piece in pieces:
            state = self._state(piece, past, kwargs.get("cqsa_segment"))
            x = piece.gather(normed)
            if self.self_attn is None:
                mixed = self.mamba(x, piece, state)
            else:
                scan, window = partial(self.mamba, x, piece, state), partial(self.self_attn, x, rotation, piece, state)
                mixed = torch.add(*((scan(), window()) if recording is None else recording.side_by_side(scan, window)))
            parts.append(piece.scatter(mixed))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _state(self, piece: Piece, past: Cache | None, segment: Segment | None) -> State | None:
        if segment is not None:
            return CarriedState(segment, self.layer_idx, piece.continues)
        if past is None:
            return None
        state = LayerState(past, self.layer_idx)
        if piece.running_total is not None:
            state.count(piece.running_total)
        return state

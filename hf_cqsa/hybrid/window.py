"""Attention to the latest tokens and to a document's first ones, in a state of fixed size."""

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from hf_cqsa.attention.attend import attend, make_call
from hf_cqsa.attention.interface import limits_of
from hf_cqsa.attention.mask import Mask
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.state import LayerState, Slot
from hf_cqsa.hybrid.tokens import Piece


class LocalWindow(nn.Module):
    """Has Llama's attention weights. It runs on the chunk kernel whatever the model's `attn_implementation`."""

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__()
        self.config, self.head_dim = config, config.head_dim
        self.sinks, self.recent = config.local_sinks, config.local_window - 1
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=config.attention_bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=config.attention_bias)

    def forward(
        self, hidden_states: Tensor, rotation: tuple[Tensor, Tensor], piece: Piece, state: LayerState | None
    ) -> Tensor:
        q, k, v = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = apply_rotary_pos_emb(q, k, *map(piece.gather, rotation), unsqueeze_dim=2)
        if state is not None:
            keys_values = self._with_past(torch.cat([k.to(v.dtype), v], 2).flatten(2), piece, state)
            k, v = keys_values.unflatten(-1, (2, -1, self.head_dim)).unbind(2)
        call = make_call(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            Mask(spans=piece.window_spans),
            limits_of(self.config),
            q.device,
            dropout_p=self.config.attention_dropout if self.training else 0.0,
        )
        return self.o_proj(attend(call).transpose(1, 2).flatten(2))

    def _with_past(self, new: Tensor, piece: Piece, state: LayerState) -> Tensor:
        """Update the state with `new` [batch, length, width], and return the keys that the piece's spans count."""
        places = torch.arange(self.sinks, device=new.device)[None, :, None]
        stored = None if piece.seen is None else state.read(Slot.WINDOW)
        if piece.seen is None or stored is None:
            recent, sinks, keys = None, new.take_along_dim(places.clamp(max=new.shape[1] - 1), 1), new
        else:
            # A sink that is still missing takes any token for now: no span reaches it before its own arrives.
            places = places - piece.seen[..., None]
            arriving = new.take_along_dim(places.clamp(0, new.shape[1] - 1), 1)
            recent, sinks = stored[:, self.sinks :], torch.where(places < 0, stored[:, : self.sinks], arriving)
            keys = torch.cat([sinks, recent, new], 1)
        state.write(Slot.WINDOW, torch.cat([sinks, piece.latest(recent, new, self.recent)], 1))
        return keys

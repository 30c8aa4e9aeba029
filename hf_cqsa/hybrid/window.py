"""Attention to the latest tokens and to a document's first ones, in a state of fixed size."""

import torch
from torch import Tensor

from hf_cqsa.attention.attend import attend, make_call
from hf_cqsa.attention.interface import limits_of
from hf_cqsa.attention.mask import Mask
from hf_cqsa.hybrid.attention import ProjectedAttention
from hf_cqsa.hybrid.ring import Ring
from hf_cqsa.hybrid.state import Slot, State
from hf_cqsa.hybrid.tokens import Piece


class LocalWindow(ProjectedAttention):
    """It runs on the chunk kernel whatever the model's `attn_implementation`."""

    def forward(
        self, hidden_states: Tensor, rotation: tuple[Tensor, Tensor] | None, piece: Piece, state: State | None
    ) -> Tensor:
        assert piece.ring is not None
        q, k, v = self.project(hidden_states, None if rotation is None else tuple(map(piece.gather, rotation)))
        if state is not None or piece.past is not None:
            keys_values = _with_past(torch.cat([k, v], 2).flatten(2), piece, state)
            k, v = keys_values.unflatten(-1, (2, -1, self.head_dim)).unbind(2)
        call = make_call(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            Mask(spans=piece.ring.spans),
            limits_of(self.config),
            q.device,
            dropout_p=self.attention_dropout if self.training else 0.0,
        )
        return self.o_proj(attend(call).transpose(1, 2).flatten(2))


def _with_past(new: Tensor, piece: Piece, state: State | None) -> Tensor:
    """Put `new` [batch, length, width] into the ring, and return the keys that its spans count."""
    ring = piece.ring
    assert ring is not None
    if piece.past is not None:
        return _advanced(new, ring, piece.past.window(new, piece))[0]
    assert state is not None
    stored = state.read(Slot.WINDOW) if ring.has_past else None
    if stored is not None and ring.recent is None and state.writable_in_place():
        return torch.where(ring.renewed, new, stored, out=stored)
    keys, updated = _advanced(new, ring, stored)
    state.write(Slot.WINDOW, updated)
    return keys


def _advanced(new: Tensor, ring: Ring, stored: Tensor | None) -> tuple[Tensor, Tensor]:
    """Those keys, and the state after `new`."""
    arriving = new if new.shape[1] == 1 else new.gather(1, ring.sources.expand(len(new), -1, new.shape[2]))
    updated = torch.where(ring.renewed, arriving, 0.0 if stored is None else stored)
    keys = new if stored is None else updated
    if stored is not None and ring.recent is not None and ring.late_sinks is not None:
        # A sink that is still missing takes any token for now: no span reaches it before its own arrives.
        late = new.take_along_dim(ring.late_sinks.clamp(0, new.shape[1] - 1), 1)
        sinks = torch.where(ring.late_sinks < 0, stored[:, : late.shape[1]], late)
        keys = torch.cat([sinks, stored.take_along_dim(ring.recent, 1), new], 1)
    return keys, updated

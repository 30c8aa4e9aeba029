"""Where the local window's keys lie, worked out once for all layers.

The state has a slot for each sink, then `window` slots that the later tokens take in turn. The filled slots are thus
exactly what the latest token sees, and decoding attends to the state as it is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_cqsa.attention.mask import make_spans


class Ring(NamedTuple):
    has_past: bool
    # Over the piece; with a past, over the slots for one token, else over the sinks, `recent` and the piece.
    spans: Tensor
    renewed: Tensor  # [batch, slots, 1]: whether the piece brings a token for the slot
    sources: Tensor  # [batch, slots, 1]: which one
    recent: Tensor | None  # [batch, window - 1, 1]: the slots of the tokens before the piece, oldest first
    late_sinks: Tensor | None  # [batch, sinks, 1]: the places of the first document's sinks; negative if stored


def slot_positions(slots: Tensor, total: Tensor, window: int, sinks: int) -> Tensor:
    """Which of a document's first `total` tokens each slot holds. Slots from `total` on are empty."""
    return torch.where(slots < sinks, slots, total - 1 - (total - 1 - slots) % window)


def make_ring(places: Tensor, shift: Tensor, n_real: Tensor, has_past: bool, window: int, sinks: int) -> Ring:
    """`places` [batch, length] numbers the piece's tokens, and `shift` turns that into positions in their documents."""
    length, slots = places.shape[1], torch.arange(sinks + window, device=places.device)
    # The state is left to the piece's last document.
    before = shift[:, -1:]
    total = n_real + before
    sources = slot_positions(slots, total, window, sinks) - before
    renewed, recent, late_sinks = (slots < total) & (sources >= 0), None, None
    if has_past and length == 1:
        bands = [(places, total.clamp(max=sinks + window))]
    else:
        stored, oldest = (sinks + window - 1) * has_past, (places + shift - window + 1).clamp(min=0)
        first = torch.where(shift >= 0, 0, stored - shift)
        bands = [(oldest - shift + stored, places + 1 + stored), (first, first + oldest.clamp(max=sinks))]
        if has_past:
            earlier = (shift[:, :1] - window + 1 + slots[: window - 1]).clamp(min=0)
            recent = torch.where(earlier < sinks, earlier, sinks + (earlier - sinks) % window)[..., None]
            late_sinks = (slots[:sinks] - shift[:, :1])[..., None]
    spans = make_spans(bands if sinks else bands[:1], *places.shape)
    return Ring(has_past, spans, renewed[..., None], sources.clamp(0, length - 1)[..., None], recent, late_sinks)

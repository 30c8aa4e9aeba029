"""Where the local window's keys lie, worked out once for all layers.

The state has a slot for each sink, then `window` slots that the later tokens take in turn. The filled slots are thus
exactly what the latest token sees, and decoding attends to the state as it is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_cqsa.attention.mask import document_bounds, make_spans


class Ring(NamedTuple):
    sinks: int
    has_past: bool
    # Over the piece; with a past, over the slots for one token, else over the sinks, `recent` and the piece.
    spans: Tensor
    renewed: Tensor  # [batch, slots, 1]: whether the piece brings a token for the slot
    sources: Tensor  # [batch, slots, 1]: which one
    recent: Tensor | None  # [batch, window - 1, 1]: the slots of the tokens before the piece, oldest first


def make_ring(
    places: Tensor, total: Tensor, documents: Tensor | None, seen: Tensor | None, window: int, sinks: int
) -> Ring:
    """`places` [batch, length] numbers the piece's tokens; `seen` and `total` [batch, 1] count the real ones."""
    length, before = places.shape[1], 0 if seen is None else seen
    slots = torch.arange(sinks + window, device=places.device)
    holds = torch.where(slots < sinks, slots, total - 1 - (total - 1 - slots) % window)
    renewed = (slots < total) & (holds >= before)
    sources, recent = (holds - before).clamp(0, length - 1), None
    if seen is None:
        first = places * 0 if documents is None else document_bounds(documents)[0]
        oldest = (places - window + 1).maximum(first)
        bands = [(oldest, places + 1), (first, (first + sinks).minimum(oldest))]
    elif length == 1:
        bands = [(places, total.clamp(max=sinks + window))]
    else:
        oldest, stored = (places + seen - window + 1).clamp(min=0), sinks + window - 1
        bands = [(oldest - seen + stored, places + 1 + stored), (places * 0, oldest.clamp(max=sinks))]
        earlier = (seen - window + 1 + slots[: window - 1]).clamp(min=0)
        recent = torch.where(earlier < sinks, earlier, sinks + (earlier - sinks) % window)[..., None]
    spans = make_spans(bands if sinks else bands[:1], *places.shape)
    return Ring(sinks, seen is not None, spans, renewed[..., None], sources[..., None], recent)

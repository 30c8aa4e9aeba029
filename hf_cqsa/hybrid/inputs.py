"""From a call's masks, positions and cache to what the layers take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask, packed_sequence_mask_function
from transformers.utils import is_tracing

from hf_cqsa.compat import rollback_depth
from hf_cqsa.hybrid.config import ATTENTION, RECURRENT, CQSAHybridConfig
from hf_cqsa.hybrid.state import LayerState, Slot
from hf_cqsa.hybrid.tokens import Piece, find_documents, make_piece

# The ways in which collators describe packed documents. They end here, as every layer gets its own description.
PACKING_KEYWORDS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class LayerInputs(NamedTuple):
    cache: Cache | None
    position_ids: Tensor
    attention_mask: Tensor | None
    pieces: list[Piece]


def masks_by_layer_type(
    config: CQSAHybridConfig, embeds: Tensor, mask: Tensor | None, cache: Cache | None, documents: Tensor | None = None
) -> dict[str, Tensor | None]:
    """The attention layers' mask, and which of the call's tokens are real."""
    layer_types, masks = config.layer_types or [], dict.fromkeys([ATTENTION, RECURRENT])
    if ATTENTION in layer_types:
        same_document = None if documents is None else packed_sequence_mask_function(documents)
        masks[ATTENTION] = create_causal_mask(
            config, embeds, mask, cache, and_mask_function=same_document, layer_idx=layer_types.index(ATTENTION)
        )
    masks[RECURRENT] = _real_tokens(config, embeds, mask)
    return masks


def prepare(
    config: CQSAHybridConfig,
    embeds: Tensor,
    mask: Tensor | dict | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    use_cache: bool,
    packing: dict[str, Any],
) -> LayerInputs:
    length = embeds.shape[1]
    if length == 0:
        raise ValueError("The input has no tokens. Pass at least one.")
    recurrent = next((index for index, kind in enumerate(config.layer_types or []) if kind == RECURRENT), None)
    real = mask[RECURRENT] if isinstance(mask, dict) else _real_tokens(config, embeds, mask)
    if real is not None and not is_tracing(real) and real.all():
        real = None
    documents = _documents(embeds, real, position_ids, cache, packing) if length > 1 else None
    # A cache has one past for each row, so a packed call makes none.
    if cache is None and use_cache and (documents is None or is_tracing(documents)):
        cache = DynamicCache(config=config)
    seen = None if cache is None or recurrent is None else _state(cache, recurrent).tokens_seen()
    if position_ids is None:
        position_ids = _positions(embeds, mask, seen, cache if recurrent is None else None)
    masks = mask if isinstance(mask, dict) else masks_by_layer_type(config, embeds, mask, cache, documents)
    pieces = []
    if recurrent is not None:
        # The cache can return to the state after any piece, so the tokens that may be taken back go one by one.
        single = min(rollback_depth(cache, recurrent), length - 1)
        stops = [length - single + step for step in range(single + 1)]
        for start, stop in zip([0, *stops], stops, strict=False):
            tokens = slice(start, stop)
            pieces.append(make_piece(tokens, embeds, real, documents, seen, config.local_window, config.local_sinks))
            seen = pieces[-1].running_total[:, -1:]
    return LayerInputs(cache, position_ids, masks[ATTENTION], pieces)


def _real_tokens(config: CQSAHybridConfig, embeds: Tensor, mask: Tensor | None) -> Tensor | None:
    if mask is None or (mask.dim() != 2 and RECURRENT not in (config.layer_types or [])):
        return None
    batch, length = embeds.shape[:2]
    if mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] < length:
        raise ValueError(
            f"Recurrent layers need an attention_mask of [{batch}, cached tokens + {length}]; got "
            f"{tuple(mask.shape)}. Mark padding there, and packed documents with position_ids or seq_idx."
        )
    return mask[:, -length:].to(embeds.device, torch.bool)


def _documents(
    embeds: Tensor, real: Tensor | None, position_ids: Tensor | None, cache: Cache | None, packing: dict[str, Any]
) -> Tensor | None:
    documents = find_documents(embeds.shape[:2], real, position_ids, packing["seq_idx"], packing["cu_seq_lens_q"])
    if documents is None or is_tracing(documents):
        return documents if cache is None else None
    if not documents[:, -1].any():
        return None
    if cache is not None:
        raise ValueError("Packed documents cannot go into a cache. Pass no cache, or give each document its own row.")
    return documents


def _state(cache: Cache, layer: int) -> LayerState:
    if layer >= len(cache.layers) or getattr(cache.layers[layer], "number_of_states", 0) != len(Slot):
        raise ValueError("This cache has no room for recurrent states. Create it as DynamicCache(config=model.config).")
    return LayerState(cache, layer)


def _positions(embeds: Tensor, mask: Tensor | dict | None, seen: Tensor | None, cache: Cache | None) -> Tensor:
    """Padding takes no position, as in `generate`."""
    length = embeds.shape[1]
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return (mask.to(embeds.device, torch.bool).cumsum(1)[:, -length:] - 1).clamp(min=0)
    past = seen if seen is not None else 0 if cache is None else cache.get_seq_length()
    return torch.arange(length, device=embeds.device)[None] + past

"""From a call's masks, positions and cache to what the layers take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask, packed_sequence_mask_function
from transformers.utils import is_tracing

from hf_cqsa.compat import cached_tokens, rollback_depth
from hf_cqsa.hybrid.config import ATTENTION, RECURRENT, CQSAHybridConfig
from hf_cqsa.hybrid.state import LayerState, Slot
from hf_cqsa.hybrid.tokens import Piece, find_documents, make_piece

# The ways in which collators describe packed documents. They end here, as every layer gets its own description.
PACKING_KEYWORDS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
PACKED_INTO_CACHE = "Packed documents cannot go into a cache. Pass no cache, or give each document its own row."


class LayerInputs(NamedTuple):
    cache: Cache | None
    position_ids: Tensor
    attention_mask: Tensor | None
    pieces: list[Piece]


def masks_by_layer_type(
    config: CQSAHybridConfig, embeds: Tensor, mask: Tensor | None, cache: Cache | None
) -> dict[str, Tensor | None]:
    """The attention layers' mask, and which of the call's tokens are real."""
    return {
        ATTENTION: _attention_mask(config, embeds, mask, cache, None),
        RECURRENT: _real_tokens(config, embeds, mask, cache),
    }


def _attention_mask(
    config: CQSAHybridConfig, embeds: Tensor, mask: Tensor | None, cache: Cache | None, documents: Tensor | None
) -> Tensor | None:
    layer_types = config.layer_types or []
    if ATTENTION not in layer_types:
        return None
    same_document = None if documents is None else packed_sequence_mask_function(documents)
    return create_causal_mask(
        config, embeds, mask, cache, and_mask_function=same_document, layer_idx=layer_types.index(ATTENTION)
    )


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
    seen = None if cache is None or recurrent is None else _state(cache, recurrent).tokens_seen()
    real = mask[RECURRENT] if isinstance(mask, dict) else _real_tokens(config, embeds, mask, cache)
    if real is not None and not is_tracing(real) and real.all():
        real = None
    documents = _documents(embeds, real, position_ids, cache, packing) if length > 1 else None
    # A cache has one past for each row, so a packed call makes none.
    if cache is None and use_cache and (documents is None or is_tracing(documents)):
        cache = DynamicCache(config=config)
    if position_ids is None:
        position_ids = _positions(config, embeds, mask, seen, cache)
    mask = mask[ATTENTION] if isinstance(mask, dict) else _attention_mask(config, embeds, mask, cache, documents)
    pieces = []
    if recurrent is not None:
        # The cache can return to the state after any piece, so the tokens that may be taken back go one by one.
        single = min(rollback_depth(cache, recurrent), length - 1)
        stops = [length - single + step for step in range(single + 1)]
        for start, stop in zip([0, *stops], stops, strict=False):
            tokens = slice(start, stop)
            pieces.append(make_piece(tokens, embeds, real, documents, seen, config.local_window, config.local_sinks))
            seen = pieces[-1].running_total[:, -1:]
    return LayerInputs(cache, position_ids, mask, pieces)


def _columns(config: CQSAHybridConfig, embeds: Tensor, mask: Tensor, cache: Cache | None) -> Tensor | slice:
    """Where the call's tokens lie in a 2D mask. For a static cache the mask may go on beyond them."""
    batch, length = embeds.shape[:2]
    past = cached_tokens(cache, ATTENTION in (config.layer_types or []))
    if isinstance(past, Tensor) and is_tracing(past):
        return torch.arange(length, device=mask.device) + past
    past = max(mask.shape[-1] - length, 0) if past is None else int(past)
    if mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] < past + length:
        raise ValueError(
            f"Recurrent layers need an attention_mask of [{batch}, {past} cached + {length} new tokens]; got "
            f"{tuple(mask.shape)}. Mark padding there, and packed documents with position_ids or seq_idx."
        )
    return slice(past, past + length)


def _real_tokens(config: CQSAHybridConfig, embeds: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor | None:
    if mask is None or (mask.dim() != 2 and RECURRENT not in (config.layer_types or [])):
        return None
    return mask[:, _columns(config, embeds, mask, cache)].to(embeds.device, torch.bool)


def _documents(
    embeds: Tensor, real: Tensor | None, position_ids: Tensor | None, cache: Cache | None, packing: dict[str, Any]
) -> Tensor | None:
    documents = find_documents(embeds.shape[:2], real, position_ids, packing["seq_idx"], packing["cu_seq_lens_q"])
    if documents is None:
        return None
    if is_tracing(documents):
        if cache is not None:
            torch._assert_async(~documents[:, -1].any(), PACKED_INTO_CACHE)
        return documents if cache is None else None
    if not documents[:, -1].any():
        return None
    if cache is not None:
        raise ValueError(PACKED_INTO_CACHE)
    return documents


def _state(cache: Cache, layer: int) -> LayerState:
    if layer >= len(cache.layers) or getattr(cache.layers[layer], "number_of_states", 0) != len(Slot):
        raise ValueError("This cache has no room for recurrent states. Create it as DynamicCache(config=model.config).")
    return LayerState(cache, layer)


def _positions(
    config: CQSAHybridConfig, embeds: Tensor, mask: Tensor | dict | None, seen: Tensor | None, cache: Cache | None
) -> Tensor:
    """Padding takes no position, as in `generate`."""
    if isinstance(mask, Tensor) and mask.dim() == 2:
        counts = mask.bool().cumsum(1)[:, _columns(config, embeds, mask, cache)]
        return (counts - 1).clamp(min=0).to(embeds.device)
    past = seen if seen is not None else 0 if RECURRENT in (config.layer_types or []) else cached_tokens(cache, True)
    return torch.arange(embeds.shape[1], device=embeds.device)[None] + past

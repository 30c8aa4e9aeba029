"""From a call's masks, positions and cache to what the layers take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask, packed_sequence_mask_function
from transformers.utils import is_tracing

from hf_cqsa.arguments import require_tokens
from hf_cqsa.attention.mask import document_bounds
from hf_cqsa.compat import make_countable, rollback_depth
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.state import LayerState, Slot
from hf_cqsa.hybrid.tokens import Piece, find_documents, make_piece
from hf_cqsa.kinds import ATTENTION, RECURRENT
from hf_cqsa.streaming.cache import growing_layers
from hf_cqsa.streaming.whole import Whole

# The ways in which collators describe packed documents. They end here, as every layer gets its own description.
PACKING_KEYWORDS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
PACKED_INTO_CACHE = "Packed documents cannot go into a cache. Pass no cache, or give each document its own row."


class Inputs(NamedTuple):
    """A call's inputs, checked and with their defaults filled in."""

    cache: Cache | None
    position_ids: Tensor
    mask: Tensor | dict | None  # as given, but None for a 2D mask that hides nothing
    real: Tensor | None  # [batch, length]; None without padding
    documents: Tensor | None  # [batch, length]; None without packing
    seen: Tensor | None  # [batch, 1]: real tokens in the cache; None without a recurrent past
    rollback: int  # how many of the last tokens may be taken back from the cache

    @property
    def length(self) -> int:
        return self.position_ids.shape[-1]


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


def resolve(
    config: CQSAHybridConfig,
    tokens: Tensor,
    mask: Tensor | dict | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    use_cache: bool,
    kwargs: dict[str, Any],
) -> Inputs:
    """`tokens` are the ids or the embeddings. The keywords that describe packing are taken out of `kwargs`."""
    packing = {name: kwargs.pop(name, None) for name in PACKING_KEYWORDS}
    length = tokens.shape[1]
    require_tokens(tokens)
    if position_ids is not None and position_ids.shape not in (tokens.shape[:2], (1, length)):
        raise ValueError(f"position_ids must be [{len(tokens)} or 1, {length}]; got {tuple(position_ids.shape)}.")
    make_countable(cache)
    seen = _tokens_seen(config, cache)
    real = mask[RECURRENT] if isinstance(mask, dict) else _real_tokens(config, tokens, mask, cache)
    if real is not None and not is_tracing(real):
        if isinstance(mask, Tensor) and mask.all():
            mask = real = None
        elif real.all():
            real = None
    documents = _documents(tokens, real, position_ids, cache, packing) if length > 1 else None
    # A cache has one past for each row, so a packed call makes none.
    if cache is None and use_cache and (documents is None or is_tracing(documents)):
        cache = DynamicCache(config=config)
        make_countable(cache)
    growing_layers(cache)
    if position_ids is None:
        position_ids = _positions(config, tokens, mask, seen, cache)
    recurrent = _first_recurrent(config)
    rollback = 0 if recurrent is None else rollback_depth(cache, recurrent)
    return Inputs(cache, position_ids, mask, real, documents, seen, rollback)


def describe_whole(
    config: CQSAHybridConfig, tokens: Tensor, dtype: torch.dtype, call: Inputs, shared: dict[str, Any]
) -> Whole:
    """For streaming. Each segment with a cache is a call like any other; one without gets its piece from here."""
    if call.cache is not None:
        return Whole(call.cache, call.mask, call.position_ids, lambda span, unread: shared | {"unread": unread})
    like = torch.empty(*tokens.shape[:2], 0, dtype=dtype, device=tokens.device)
    counts = real_tokens_so_far(like, call)

    def keywords(span: range, unread: bool) -> dict[str, Any]:
        seen = counts[:, span.start - 1, None] if span.start else None
        piece = _piece(config, like, call, slice(span.start, span.stop), seen)
        return shared | {"pieces": [piece._replace(start=0, stop=len(span))]}

    return Whole(None, attention_mask(config, like, call), call.position_ids, keywords)


def real_tokens_so_far(like: Tensor, call: Inputs) -> Tensor:
    """[batch, length]: of each token's document, itself included."""
    real = like.new_ones(like.shape[:2], dtype=torch.bool) if call.real is None else call.real
    counts = real.cumsum(1)
    if call.documents is None:
        return counts
    return counts - pad(counts, (1, 0)).gather(1, document_bounds(call.documents)[0].long())


def attention_mask(config: CQSAHybridConfig, embeds: Tensor, call: Inputs) -> Tensor | None:
    if isinstance(call.mask, dict):
        return call.mask[ATTENTION]
    if call.mask is None and call.length == 1 and type(call.cache) is DynamicCache:
        return None
    return _attention_mask(config, embeds, call.mask, call.cache, call.documents)


def pieces(config: CQSAHybridConfig, embeds: Tensor, call: Inputs) -> list[Piece]:
    if _first_recurrent(config) is None:
        return []
    # The cache can return to the state after any piece, so the tokens that may be taken back go one by one.
    stops = range(max(call.length - call.rollback, 1), call.length + 1)
    made: list[Piece] = []
    for start, stop in zip([0, *stops], stops, strict=False):
        seen = made[-1].running_total[:, -1:] if made else call.seen  # type: ignore[index]
        made.append(_piece(config, embeds, call, slice(start, stop), seen))
    return made


def _piece(config: CQSAHybridConfig, like: Tensor, call: Inputs, tokens: slice, seen: Tensor | None) -> Piece:
    return make_piece(tokens, like, call.real, call.documents, seen, config.local_window, config.local_sinks)


def _first_recurrent(config: CQSAHybridConfig) -> int | None:
    return config.layer_types.index(RECURRENT) if config.layer_types and RECURRENT in config.layer_types else None


def _tokens_seen(config: CQSAHybridConfig, cache: Cache | None) -> Tensor | None:
    if cache is None or (layer := _first_recurrent(config)) is None:
        return None
    if layer >= len(cache.layers) or getattr(cache.layers[layer], "number_of_states", 0) != len(Slot):
        raise ValueError("This cache has no room for recurrent states. Create it as DynamicCache(config=model.config).")
    return LayerState(cache, layer).tokens_seen()


def _columns(tokens: Tensor, mask: Tensor, cache: Cache | None) -> Tensor | slice:
    """Where the call's tokens lie in a 2D mask. For a static cache the mask may go on beyond them."""
    batch, length = tokens.shape[:2]
    past = 0 if cache is None else cache.get_seq_length()
    if isinstance(past, Tensor) and is_tracing(past):
        return torch.arange(length, device=mask.device) + past
    past = int(past)
    if mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] < past + length:
        raise ValueError(
            f"Recurrent layers need an attention_mask of [{batch}, {past} cached + {length} new tokens]; got "
            f"{tuple(mask.shape)}. Mark padding there, and packed documents with position_ids or seq_idx."
        )
    return slice(past, past + length)


def _real_tokens(config: CQSAHybridConfig, tokens: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor | None:
    if mask is None or (mask.dim() != 2 and _first_recurrent(config) is None):
        return None
    return mask[:, _columns(tokens, mask, cache)].to(tokens.device, torch.bool)


def _documents(
    tokens: Tensor, real: Tensor | None, position_ids: Tensor | None, cache: Cache | None, packing: dict[str, Any]
) -> Tensor | None:
    documents = find_documents(tokens.shape[:2], real, position_ids, packing["seq_idx"], packing["cu_seq_lens_q"])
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


def _positions(
    config: CQSAHybridConfig, tokens: Tensor, mask: Tensor | dict | None, seen: Tensor | None, cache: Cache | None
) -> Tensor:
    """Padding takes no position, as in `generate`."""
    if isinstance(mask, Tensor) and mask.dim() == 2:
        counts = mask.bool().cumsum(1)[:, _columns(tokens, mask, cache)]
        return (counts - 1).clamp(min=0).to(tokens.device)
    past = 0 if seen is None else seen
    if cache is not None and _first_recurrent(config) is None:
        past = cache.get_seq_length()
    return torch.arange(tokens.shape[1], device=tokens.device)[None] + past

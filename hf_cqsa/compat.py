"""What differs between the supported releases of Transformers."""

import dataclasses
from typing import Any

from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

# Later releases call the cache argument and output field `cache`.
CACHE_NAMES = ["cache", "past_key_values"]
CACHE = next(field.name for field in dataclasses.fields(CausalLMOutputWithPast) if field.name in CACHE_NAMES)


def cached_tokens(cache: Cache | None, has_attention: bool) -> Any:
    """A cache's length, padding included, as an int or a tensor; None if this release cannot tell."""
    if cache is None:
        return 0
    return cache.get_seq_length() if has_attention or hasattr(cache.layers[0], "get_seq_length") else None


def rollback_depth(cache: Cache | None, layer: int) -> int:
    """How many of the latest tokens assisted decoding may take back from a recurrent layer's cache."""
    if cache is None or not cache.layers[layer].record_past:
        return 0
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        raise NotImplementedError(
            "This release of Transformers cannot roll back a recurrent state, which assisted decoding needs. "
            "Upgrade Transformers, or generate without an assistant."
        )
    return int(cache.get_recurrent_states_to_keep(layer))

"""A backbone's call, described once for all of its segments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_masks_for_generate

from hf_cqsa.compat import CACHE


class Whole(NamedTuple):
    cache: Cache | None
    # With a cache, the 2D mask. Without one, the attention layers' masks over the whole call.
    mask: Any
    position_ids: Tensor
    # More keywords for the segment with these tokens, given whether anyone reads its results.
    keywords: Callable[[range, bool], dict[str, Any]]


def describe_stock(
    backbone: PreTrainedModel,
    tokens: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    use_cache: bool,
    kwargs: dict[str, Any],
) -> Whole:
    """What a Llama-like backbone would work out from the whole input. The hybrid has a method of this signature."""
    batch, length = tokens.shape[:2]
    if cache is None and use_cache and kwargs.get("cu_seq_lens_q") is None:
        cache = DynamicCache(config=backbone.config)
    if position_ids is None:
        past = 0 if cache is None else cache.get_seq_length()
        position_ids = torch.arange(length, device=tokens.device)[None] + past
    if cache is None:
        like = torch.empty(batch, length, 0, dtype=backbone.dtype, device=tokens.device)
        inputs = {"inputs_embeds": like, "attention_mask": mask, "position_ids": position_ids, CACHE: None}
        mask = create_masks_for_generate(backbone.config, **inputs)
    return Whole(cache, mask, position_ids, lambda tokens, unread: {})

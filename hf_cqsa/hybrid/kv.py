"""Appends keys and values to Transformers' dynamic cache without copying those that it holds."""

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

# Room for this many more tokens, so that decoding copies the cache once in as many steps.
SPARE_TOKENS = 256


def append(cache: Cache, index: int, k: Tensor, v: Tensor, coming: int) -> tuple[Tensor, Tensor]:
    """`cache.update`, told how many more tokens this call will bring."""
    plain = type(cache) is DynamicCache and not cache.offloading and index < len(cache.layers)
    if not plain or type(layer := cache.layers[index]) is not DynamicLayer:
        return cache.update(k, v, index)
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return cache.update(k, v, index)
    if not layer.is_initialized:
        layer.lazy_initialization(k, v)
    layer.keys = _extended(layer.keys, k, coming)
    layer.values = _extended(layer.values, v, coming)
    return layer.keys, layer.values


def _extended(old: Tensor, new: Tensor, coming: int) -> Tensor:
    """A view of a longer buffer. Only the newest view owns the rest of it, so no other holder sees a change."""
    held = old.shape[2] if old.numel() else 0
    if held and (old.shape[:2] != new.shape[:2] or old.dtype != new.dtype):
        return torch.cat([old, new], 2)
    total, buffer = held + new.shape[2], vars(old).pop("buffer", None)
    frozen = buffer is not None and buffer.is_inference() and not torch.is_inference_mode_enabled()
    if buffer is None or frozen or buffer.shape[2] < total + coming:
        buffer = new.new_empty(*new.shape[:2], total + coming + SPARE_TOKENS, new.shape[3])
        # Saving a cache writes whole buffers, which must not hold what that memory was used for before.
        buffer[:, :, total + coming :] = 0
        if held:
            buffer[:, :, :held] = old
    buffer[:, :, held:total] = new
    extended = buffer[:, :, :total]
    vars(extended)["buffer"] = buffer
    return extended

"""What differs between the supported releases of Transformers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

# Later releases call the cache argument and output field `cache`.
CACHE_NAMES = ["cache", "past_key_values"]
CACHE = next(field.name for field in dataclasses.fields(CausalLMOutputWithPast) if field.name in CACHE_NAMES)


class CountingLayer(LinearAttentionLayer):
    """A recurrent layer's cache that knows its length. Release 5.17 asks only attention layers for it."""

    def __init__(self, number_of_states: int) -> None:
        super().__init__(number_of_states)
        self.cumulative_length_linear = torch.tensor(0)  # as later releases keep it

    def update_conv_state(self, conv_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.cumulative_length_linear += conv_states.shape[-1]
        return super().update_conv_state(conv_states, *args, **kwargs)

    def get_seq_length(self) -> Tensor:
        return self.cumulative_length_linear

    def reset(self) -> None:
        self.cumulative_length_linear.zero_()
        super().reset()


CacheLayerMixin.register(CountingLayer)


def enable_checkpointing(model: PreTrainedModel) -> None:
    """Later releases warn about the earlier name."""
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()


def is_checkpointing(model: PreTrainedModel) -> bool:
    """Later releases warn about the earlier name."""
    later = getattr(model, "is_activation_checkpointing", None)
    return model.is_gradient_checkpointing if later is None else later


def make_countable(cache: Cache | None) -> None:
    """Let a new cache of recurrent layers alone answer `get_seq_length`."""
    if cache is not None and cache.layers and not any(hasattr(layer, "get_seq_length") for layer in cache.layers):
        cache.layers[0] = CountingLayer(cache.layers[0].number_of_states)


def length_counters(layers: list[LinearAttentionLayer]) -> list[Tensor]:
    """The tensors in which recurrent layers count their tokens, padding included."""
    return [layer.cumulative_length_linear for layer in layers if hasattr(layer, "cumulative_length_linear")]


def records_past(cache: Cache) -> bool:
    """Whether the cache keeps what assisted decoding needs to take tokens back."""
    return any(getattr(layer, "record_past", False) for layer in cache.layers)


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

"""A recurrent layer's past, kept in Transformers' own caches or carried from segment to segment."""

from enum import IntEnum

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from hf_cqsa.compat import length_counters
from hf_cqsa.hybrid.fence import fenced, needs_fence
from hf_cqsa.streaming.segment import Segment


class Slot(IntEnum):
    """The layer's recurrent states. Zeros mean an empty past in each."""

    SCAN = 0  # fp32 [batch, heads, head_dim, state]
    CONV = 1  # [batch, width - 1, channels]: the convolution's latest real inputs
    WINDOW = 2  # [batch, sinks + window, 2 * kv_heads * head_dim]: keys and values, as ring.py lays them out


class LayerState:
    """One layer's view of a cache.

    Transformers' convolution state keeps a call's last columns, padding or not. So the convolution's history sits in
    a recurrent slot, and that state counts each row's real tokens instead.
    """

    def __init__(self, cache: Cache, layer: int) -> None:
        self.cache, self.layer = cache, layer

    def tokens_seen(self) -> Tensor | None:
        """[batch, 1], or None before the first call."""
        if not self.cache.has_previous_state(self.layer, 0):
            return None
        return self.cache.layers[self.layer].conv_states[0][:, 0, -1:].clone()

    def count(self, running_total: Tensor) -> None:
        """Record the real tokens so far, as [batch, length]. The cache takes its own length from this call."""
        if not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled()):
            self._leave_inference_mode()
        self.cache.update_conv_state(fenced(running_total[:, None]), self.layer, conv_kernel_size=1)

    def _leave_inference_mode(self) -> None:
        """What was stored under `torch.inference_mode` cannot be updated in place outside it."""
        layer = self.cache.layers[self.layer]
        stored = (*layer.conv_states.values(), *layer.recurrent_states.values())
        if any(state is not None and state.is_inference() for state in stored):
            for store in (layer.conv_states, layer.recurrent_states, vars(layer)):
                store.update({key: value.clone() for key, value in store.items() if isinstance(value, Tensor)})

    def read(self, slot: Slot) -> Tensor | None:
        state = self.cache.layers[self.layer].recurrent_states[int(slot)]
        # The cache overwrites its states in place, and a backward pass would need the old values.
        return state.clone() if state is not None and torch.is_grad_enabled() else state

    def writable_in_place(self) -> bool:
        """Whether `read` gives the cache's own tensors, and nothing will want their old values."""
        layer = self.cache.layers[self.layer]
        return not (torch.is_grad_enabled() or layer.record_past or needs_fence(layer.conv_states[0]))

    def write(self, slot: Slot, state: Tensor) -> None:
        self.cache.update_recurrent_state(fenced(state.contiguous()), self.layer, int(slot))


class CarriedState:
    """One layer's view of a streamed segment. Nothing is overwritten, so the layer can run again."""

    def __init__(self, segment: Segment, layer: int, continues: Tensor | None) -> None:
        self.segment, self.layer, self.continues = segment, layer, continues

    def read(self, slot: Slot) -> Tensor | None:
        state = self.segment.entering.get((self.layer, slot))
        return None if state is None else continued(state, self.continues)

    def writable_in_place(self) -> bool:
        return False

    def write(self, slot: Slot, state: Tensor) -> None:
        if self.segment.leaving is not None:
            self.segment.leaving[self.layer, slot] = state.contiguous()


State = LayerState | CarriedState


def continued(state: Tensor, continues: Tensor | None) -> Tensor:
    """`state`, emptied in the rows that start with a new document."""
    return state if continues is None else torch.where(continues.view(-1, *[1] * (state.dim() - 1)), state, 0.0)


def state_stores(cache: Cache) -> list[tuple[dict[int, Tensor], int]]:
    """The dictionary and the key of every recurrent state that the cache holds."""
    stores = (getattr(layer, "recurrent_states", {}) for layer in cache.layers)
    return [(store, slot) for store in stores for slot, state in store.items() if state is not None]


def count_one_token(cache: Cache) -> None:
    """`LayerState.count` for one real token, in every layer at once."""
    if layers := [layer for layer in cache.layers if hasattr(layer, "conv_states")]:
        torch._foreach_add_([layer.conv_states[0] for layer in layers] + length_counters(layers), 1)

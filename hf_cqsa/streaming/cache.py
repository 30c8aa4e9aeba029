"""A layer of Transformers' dynamic cache that grows without copying itself, and can go on in host memory."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from hf_cqsa.attention.call import Call
from hf_cqsa.streaming import blocks
from hf_cqsa.streaming.blocks import Block
from hf_cqsa.streaming.host import Host

# Room for up to this many more tokens, so that decoding copies the keys once in as many steps.
SPARE_TOKENS = 256


class GrowingLayer(DynamicLayer):
    """`keys` and `values` hold every token, up to `resident_tokens` of them.

    Beyond that they hold only the latest. The first stay on the device as one block, and the rest go to the host.
    """

    keys: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.closed: list[Block] = []
        self.resident_tokens, self.block_tokens = sys.maxsize, 0
        self.expected_tokens = 0  # the length that the running call will reach
        self.reserved_tokens = 0  # the final length, if a caller knows it
        self.host: Host | None = None
        # For the keys and the values: the view that was handed out, and the longer buffer that only this layer fills.
        self.buffers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def closed_tokens(self) -> int:
        return self.closed[-1].tokens.stop if self.closed else 0

    def get_seq_length(self) -> int:
        return self.closed_tokens + super().get_seq_length()

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        if torch.is_grad_enabled() and self.closed:
            raise ValueError("A cache that has gone on in host memory carries no gradients. Use torch.no_grad().")
        if torch.is_grad_enabled() or (torch.compiler.is_compiling() and not self.closed):
            self.buffers.clear()
            return super().update(k, v, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(k, v)
        held = super().get_seq_length()
        if held and held + k.shape[2] > self._open_tokens():
            self._close()
        wanted = min(self.expected_tokens - self.closed_tokens, self._open_tokens())
        # One after the other, so that the old keys are freed before the values grow.
        self.keys = self._extended(0, self.keys, k, wanted)
        self.values = self._extended(1, self.values, v, wanted)
        return KeysInBlocks(self) if self.closed else self.keys, self.values

    def extent(self, n_queries: int) -> tuple[int, int]:
        return n_queries, self.get_seq_length()

    def attend(self, layer: int, call: Call) -> Tensor:
        own = Block(range(self.closed_tokens, self.get_seq_length()), [call.k, call.v])
        return blocks.forward(call, range(call.q.shape[2]), [own, *self.closed], self._host())[0]

    def crop(self, tokens_to_remove: int) -> None:
        while self.closed and -tokens_to_remove >= (held := super().get_seq_length()):
            block, tokens_to_remove = self.closed.pop(), tokens_to_remove + held
            self.keys, self.values = self._on_device(block)
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        self.__dict__.update(vars(GrowingLayer()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda x: x.index_select(0, beam_idx.to(x.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda x: x.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda x: x[indices])

    def __getstate__(self) -> dict[str, Any]:
        if self.host is not None and self.host.on_gpu:
            torch.cuda.synchronize(self.host.device)
        return vars(self) | {"host": None, "buffers": {}, "closed": list(self.closed)}

    def _extended(self, side: int, old: Tensor, new: Tensor, wanted: int) -> Tensor:
        held, (view, buffer) = old.shape[2] if old.numel() else 0, self.buffers.pop(side, (None, None))
        if held and (old.shape[:2] != new.shape[:2] or old.dtype != new.dtype):
            return torch.cat([old, new], 2)
        total, size = held + new.shape[2], max(held + new.shape[2], wanted)
        writable = buffer is not None and (torch.is_inference_mode_enabled() or not buffer.is_inference())
        if buffer is None or view is not old or not writable or buffer.shape[2] < size:
            room = max(size + min(size // 4, SPARE_TOKENS), min(self.reserved_tokens, self._open_tokens()))
            # Zeros, because saving a cache writes whole buffers.
            buffer = new.new_zeros(*new.shape[:2], room, new.shape[3])
            if held:
                buffer[:, :, :held] = old
        buffer[:, :, held:total] = new
        self.buffers[side] = buffer[:, :, :total], buffer
        return self.buffers[side][0]

    def _open_tokens(self) -> int:
        return self.block_tokens if self.closed else max(self.resident_tokens, self.block_tokens)

    def _close(self) -> None:
        kv, on_host = [self.keys, self.values], bool(self.closed) or not self.resident_tokens
        tokens = range(self.closed_tokens, self.get_seq_length())
        self.closed.append(Block(tokens, self._host().park(kv) if on_host else kv, on_host))
        self._host().settle()
        self.keys = self.values = self.keys.new_empty(0)
        self.buffers.clear()

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        if not self.get_seq_length():
            return
        self.buffers.clear()
        self.keys = function(self.keys)
        self.values = function(self.values)
        for index, block in enumerate(self.closed):
            kv = list(map(function, self._on_device(block)))
            self.closed[index] = Block(block.tokens, self._host().park(kv) if block.on_host else kv, block.on_host)
            self._host().settle()

    def _on_device(self, block: Block) -> list[Tensor]:
        return self._host().fetch(block.kv)() if block.on_host else block.kv

    def _host(self) -> Host:
        self.host = self.host or Host(self.keys.device)
        return self.host


class KeysInBlocks:
    """Takes the keys' place on their way to the attention function. Any other would see only the latest of them."""

    def __init__(self, layer: GrowingLayer) -> None:
        self.cqsa_past = layer

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError('This cache has gone on in host memory, where only attn_implementation="cqsa" reaches it.')


def tokens_on_host(cache: Cache | None) -> int:
    layers = () if cache is None else cache.layers
    closed = next((layer.closed for layer in layers if isinstance(layer, GrowingLayer)), [])
    return sum(len(block.tokens) for block in closed if block.on_host)


def is_plain_cache(cache: Cache | None) -> TypeGuard[DynamicCache]:
    """Whether the cache only appends, so that its layers may be reached directly."""
    return cache is not None and type(cache) is DynamicCache and not cache.offloading


def growing_layers(cache: Cache | None) -> list[GrowingLayer]:
    """Turn the plain layers of a dynamic cache into growing ones, and list those."""
    if not is_plain_cache(cache) or torch.compiler.is_compiling():
        return []
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[index] = GrowingLayer()
            vars(cache.layers[index]).update(vars(layer))
    return [layer for layer in cache.layers if isinstance(layer, GrowingLayer)]

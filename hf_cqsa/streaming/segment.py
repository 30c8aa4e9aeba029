"""What one run of one segment reads from the past and leaves for the future. Running a layer again changes nothing."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hf_cqsa.attention.call import Call
from hf_cqsa.streaming import blocks
from hf_cqsa.streaming.blocks import Block
from hf_cqsa.streaming.host import Host


class Store:
    """The keys and values of one call, by layer and segment."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.length, self.host = length, Host(device)
        self.blocks: dict[int, list[Block]] = defaultdict(list)
        self.seeds: dict[int, Tensor | None] = {}


class Segment:
    def __init__(self, store: Store, index: int, tokens: range, on_host: bool) -> None:
        self.store, self.index, self.tokens, self.on_host = store, index, tokens, on_host
        # Recurrent states before and after the segment. The latter are collected only while it first runs.
        self.entering: dict[Hashable, Tensor] = {}
        self.leaving: dict[Hashable, Tensor] | None = None
        # Each attention layer's output and log-sum-exp, kept so that a later run need not attend again.
        self.results: dict[int, list[Tensor]] = {}
        self.parked_results: dict[int, list[Tensor]] | None = None
        self.has_graph = False

    def extent(self, n_queries: int) -> tuple[int, int]:
        """The queries and keys that the attention mask covers: the whole call's."""
        return self.store.length, self.store.length

    def attend(self, layer: int, call: Call) -> Tensor:
        # One pair of seeds for all segments drops the weights that the whole call would.
        rule = call.rule._replace(seeds=self.store.seeds.setdefault(layer, call.rule.seeds))
        return _Attention.apply(call.q, call.k, call.v, call.sinks, call._replace(rule=rule), self, layer)

    def result(self, layer: int, call: Call) -> list[Tensor]:
        host, earlier = self.store.host, self.store.blocks[layer]
        if self.parked_results is not None and layer in self.parked_results:
            out, lse = host.fetch(self.parked_results.pop(layer))()
            self.results[layer] = [out.transpose(1, 2), lse]
        if layer in self.results:
            return self.results[layer]
        kv = [call.k.detach().contiguous(), call.v.detach().contiguous()]
        if len(earlier) == self.index and self.tokens.stop < self.store.length:
            earlier.append(Block(self.tokens, host.park(kv) if self.on_host else kv, self.on_host))
        out, lse = blocks.forward(call, self.tokens, [Block(self.tokens, kv), *earlier[: self.index]], host)
        if self.has_graph:
            self.results[layer] = [out, lse]
        elif self.parked_results is not None:
            self.parked_results[layer] = host.park([out.transpose(1, 2), lse])
        return [out, lse]

    def gradients(self, layer: int, call: Call, saved: tuple[Tensor, ...], for_keys: bool) -> tuple[Tensor | None, ...]:
        host, earlier = self.store.host, self.store.blocks[layer]
        own = Block(self.tokens, [call.k.contiguous(), call.v.contiguous()])
        if len(earlier) > self.index:
            own.sums = host.fetch(earlier[self.index].sums)() if self.on_host else earlier[self.index].sums
        del earlier[self.index :], self.results[layer]
        out, lse, dout = saved
        dq, dsinks = blocks.backward(call, self.tokens, [own, *earlier], host, out, lse, dout, for_keys)
        dk, dv = (each.to(dq.dtype) for each in own.sums) if for_keys else (None, None)
        return dq, dk, dv, dsinks


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call, segment: Segment, layer: int
    ) -> Tensor:
        out, lse = segment.result(layer, call)
        out = out.detach()
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.rule, ctx.settings, ctx.segment, ctx.layer = call.rule, call.settings, segment, layer
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        call, for_keys = Call(q, k, v, ctx.rule, sinks, *ctx.settings), any(ctx.needs_input_grad[1:3])
        return *ctx.segment.gradients(ctx.layer, call, (out, lse, dout), for_keys), None, None, None

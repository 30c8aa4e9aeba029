"""Attention in a split sequence: a rank's queries meet the keys of all ranks, which it keeps only while it attends."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hf_cqsa.attention.call import Call
from hf_cqsa.distributed.stretches import Stretches
from hf_cqsa.streaming import blocks
from hf_cqsa.streaming.blocks import Block
from hf_cqsa.streaming.host import Host


class SplitKeys:
    """Stands where a streamed segment does in the "cqsa" attention function."""

    def __init__(self, stretches: Stretches) -> None:
        self.stretches = stretches

    def extent(self, n_queries: int) -> tuple[int, int]:
        """The queries and keys that the attention mask covers: the whole sequence's."""
        return (n_queries * self.stretches.group.size(),) * 2

    def attend(self, layer: int, call: Call) -> Tensor:
        return _Attention.apply(call.q, call.k, call.v, call, self.stretches)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: Call, stretches: Stretches) -> Tensor:
        outs, lses = [], []
        for part, seen in _parts(call, stretches, _blocks(call, stretches)):
            out, lse = blocks.forward(part, seen[0].tokens, seen, Host(q.device))
            outs.append(out.transpose(1, 2))
            lses.append(lse)
        out = torch.cat(outs, 1).transpose(1, 2)
        ctx.save_for_backward(q, k, v, out, *lses)
        ctx.rule, ctx.settings, ctx.stretches = call.rule, call.settings, stretches
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, *lses), stretches = ctx.saved_tensors, ctx.stretches
        call, for_keys = Call(q, k, v, ctx.rule, None, *ctx.settings), any(ctx.needs_input_grad[1:3])
        every = _blocks(call, stretches)
        sums = lses[0].new_zeros(stretches.count, 2 * for_keys, *every[0].kv[0].shape)
        for block, place in zip(every, stretches.places, strict=True):
            block.sums = list(sums[place])
        saved = zip(out.chunk(len(lses), 2), lses, dout.chunk(len(lses), 2), strict=True)
        dq = [
            blocks.backward(part, seen[0].tokens, seen, Host(q.device), *results, for_keys)[0]
            for (part, seen), results in zip(_parts(call, stretches, every), saved, strict=True)
        ]
        dk, dv = torch.cat(list(stretches.deliver(sums).to(k.dtype)), 3) if for_keys else (None, None)
        return torch.cat(dq, 2), dk, dv, None, None


def _blocks(call: Call, stretches: Stretches) -> list[Block]:
    """A block for each stretch, so that all tiles have one shape."""
    own = torch.stack([call.k, call.v]).unflatten(3, (stretches.per_rank, -1)).movedim(3, 0)
    collected, length = stretches.collect(own), own.shape[4]
    return [
        Block(range(stretch * length, (stretch + 1) * length), list(collected[place]))
        for stretch, place in enumerate(stretches.places)
    ]


def _parts(call: Call, stretches: Stretches, every: list[Block]) -> Iterator[tuple[Call, list[Block]]]:
    """For each own stretch: its call, and its own block followed by the earlier ones."""
    for stretch, q in zip(stretches.own, call.q.chunk(stretches.per_rank, 2), strict=True):
        yield call._replace(q=q), [every[stretch], *every[:stretch]]

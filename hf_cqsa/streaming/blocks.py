"""Attention over keys that lie in blocks, some of them on the host. Each block is one call of the engine."""

import contextlib
import itertools
from collections.abc import Generator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cqsa_kernels.attention import tile_ops
from cqsa_kernels.dispatch import accumulation_dtype
from hf_cqsa.attention import engine
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.layout import empty_result
from hf_cqsa.attention.mask import tile_rule, without_hidden_tiles
from hf_cqsa.attention.schedule import Tile
from hf_cqsa.streaming.host import Host


@dataclass(eq=False)
class Block:
    tokens: range
    kv: list[Tensor]
    on_host: bool = False
    # The gradients of k and v that later segments have left, in fp32; they wait where the block does.
    sums: list[Tensor] = field(default_factory=list)


def forward(call: Call, queries: range, blocks: list[Block], host: Host) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. `queries` and the blocks' tokens are counted as in the call's mask.

    The first block holds the call's own keys.
    """
    q, dtype = call.q, accumulation_dtype(call.q.dtype)
    out = empty_result(q.new_empty((), dtype=dtype).expand(q.shape), call.v.shape[3], token_major=True).zero_()
    lse = out.new_full(q.shape[:3], -torch.inf)
    with contextlib.closing(_visits(call, queries, blocks, host, with_sums=False)) as visits:
        for _, part, _ in visits:
            part_out, part_lse = engine.forward(part)
            assert part_lse is not None
            tile_ops(q, call.v).merge(part_out[:, None], part_lse.to(q.device)[:, None], out, lse, True)
    return out.to(q.dtype), lse


def backward(
    call: Call, queries: range, blocks: list[Block], host: Host, out: Tensor, lse: Tensor, dout: Tensor, for_keys: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of q and the sinks. With `for_keys`, those of k and v are added to each block's sums."""
    dq, dsinks = torch.zeros_like(call.q, dtype=lse.dtype), None
    with contextlib.closing(_visits(call, queries, blocks, host, for_keys)) as visits:
        for block, part, sums in visits:
            gradients = engine.backward(part, out, lse, dout)
            dq += gradients.q
            dsinks = dsinks if gradients.sinks is None else gradients.sinks
            if not for_keys:
                continue
            if sums:
                torch._foreach_add_(sums, [gradients.k, gradients.v])
            else:
                sums = [each.to(lse.dtype, memory_format=torch.contiguous_format) for each in gradients[1:3]]
            if not block.on_host:
                block.sums = sums
            elif block.sums:
                host.write(sums, block.sums)
            else:
                block.sums = host.park(sums)
    return dq.to(call.q.dtype), dsinks


def _visits(
    call: Call, queries: range, blocks: list[Block], host: Host, with_sums: bool
) -> Generator[tuple[Block, Call, list[Tensor]]]:
    """Each block that the mask leaves visible, with its call and sums on the device. The next is then on its way."""
    rule, groups = call.rule, (range(len(call.q)), range(call.q.shape[1]), range(call.k.shape[1]))
    first_key = queries.start + rule.lower
    tasks = [[Tile(*groups, queries, block.tokens)] for block in blocks[1:]]
    keys = {task[0].keys for task in without_hidden_tiles(tasks, rule.spans)}
    seen = [each for each in blocks[1:] if each.tokens in keys and each.tokens[-1] >= first_key]

    def operands(block: Block) -> list[Tensor]:
        return block.kv + block.sums if with_sums else block.kv

    def visit(block: Block, k: Tensor, v: Tensor, *sums: Tensor) -> tuple[Block, Call, list[Tensor]]:
        cut = tile_rule(rule, None, Tile(*groups, queries, block.tokens), call.device)
        sinks = call.sinks if block is blocks[0] else None
        return block, call._replace(k=k, v=v, rule=cut, sinks=sinks, differentiable=True), list(sums)

    far = [block for block in seen if block.on_host]
    coming = host.fetch(operands(far[0]) if far else ())
    try:
        for block in [blocks[0], *(block for block in seen if not block.on_host)]:
            yield visit(block, *operands(block))
        for block, following in itertools.zip_longest(far, far[1:]):
            tensors, coming = coming(), host.fetch(operands(following) if following else ())
            yield visit(block, *tensors)
    finally:
        coming()
        host.settle()

"""Runs a planned pass: every schedule is a list of tiles, and every tile goes through the same two functions."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cqsa_kernels.attention import tile_ops
from cqsa_kernels.attention.configs import key_splits
from cqsa_kernels.attention.rule import ScoreRule, TileGradients
from cqsa_kernels.dispatch import accumulation_dtype
from hf_cqsa.attention import native
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.layout import empty_gradient, empty_result
from hf_cqsa.attention.mask import tile_rule, without_hidden_tiles
from hf_cqsa.attention.planner import PassPlan
from hf_cqsa.attention.schedule import Task, Tile, regions
from hf_cqsa.attention.staging import Lane, Sum, cut, run_tasks
from hf_cqsa.attention.transfer import Link

PROGRESS_SECONDS = 5


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None


def forward(
    call: Call, plan: PassPlan, out: Tensor | None = None, share: list[Task] | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if it is needed later. `share` are the tasks to run; all by default."""
    work, q, k, v = plan.work, call.q, call.k, call.v
    whole = _runs_whole(call, plan)
    if whole and out is None and (causal := _cudnn_causality(plan, q, k, v, call.rule)) is not None:
        return native.cudnn_forward(q, k, v, causal, call.rule.scale)
    out = empty_result(q, work.value_dim, call.token_major) if out is None else out
    sum_dtype, lse = accumulation_dtype(work.dtype), None
    if whole or work.differentiable:
        lse = torch.empty(q.shape[:3], dtype=sum_dtype, device="cpu" if work.lse_on_host else call.device)
    if whole and lse is not None:
        if call.sinks is not None:
            out.zero_()
            lse.copy_(call.sinks)
        _kernel_forward(plan, q, k, v, out, lse, call.rule, resume=call.sinks is not None)
        return out, lse

    def compute(tile: Tile, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor) -> None:
        rule = tile_rule(call.rule, call.blocks, tile, call.device)
        if (causal := _cudnn_causality(plan, q, k, v, rule)) is None:
            _kernel_forward(plan, q, k, v, out, lse, rule, resume=True)
        else:
            part, part_lse = native.cudnn_forward(q, k, v, causal, rule.scale)
            tile_ops(q, v).merge(part[:, None], part_lse[:, None], out, lse, True)

    # A sink is a key with a zero value, so it is simply where the merge starts.
    lse_sum = Sum(lse, sum_dtype, (), -torch.inf if call.sinks is None else call.sinks)
    _run(call, plan, share, compute, ([q], [_sum_into(out, plan.split.chunks(work)[1]), lse_sum]), ([k, v], []))
    return out, lse


def backward(
    call: Call,
    plan: PassPlan,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    share: list[Task] | None = None,
    earlier: Sequence[Task] = (),
) -> Gradients:
    """The `earlier` tasks run on other ranks, and give the sinks' gradient for their queries."""
    work, q, k, v = plan.work, call.q, call.k, call.v
    whole = _runs_whole(call, plan)
    if whole and (causal := _cudnn_causality(plan, q, k, v, call.rule)) is not None:
        return Gradients(*native.cudnn_backward(q, k, v, out, lse, dout, causal, call.rule.scale))
    dq, dk, dv = map(empty_gradient, (q, k, v))
    dbias, dsinks = (None if x is None else torch.zeros_like(x, dtype=lse.dtype) for x in call.trained_extras())
    seen_by_sinks = {(tile.batch, tile.heads, tile.queries) for task in earlier for tile in task}

    def compute(tile: Tile, *operands: Tensor) -> None:
        q, out, lse, dout, dq, k, v, dk, dv = operands
        rule = call.rule if whole else tile_rule(call.rule, call.blocks, tile, call.device)
        if (causal := _cudnn_causality(plan, q, k, v, rule)) is not None:
            parts = native.cudnn_backward(q, k, v, out, lse, dout, causal, rule.scale)
            for total, part in zip((dq, dk, dv), parts, strict=True):
                total += part
            return
        dscores = None if dbias is None else lse.new_zeros(*lse.shape, k.shape[2])
        grads = TileGradients(dq, dk, dv, add=not whole, scores=dscores)
        delta = tile_ops(q, v).backward(q, k, v, out, lse, dout, rule, grads)
        rows = (tile.batch, tile.heads, tile.queries)
        if dbias is not None and dscores is not None:
            _add_broadcast(cut(dbias, (*rows, tile.keys)), dscores)
        if dsinks is not None and call.sinks is not None and rows not in seen_by_sinks:
            seen_by_sinks.add(rows)
            shift = lse.nan_to_num(nan=torch.nan, neginf=0)
            _add_broadcast(cut(dsinks, rows), (cut(call.sinks, rows).to(lse) - shift).exp_().mul_(delta).neg_())

    if whole:
        everything = Tile(*map(range, (work.batch, work.heads, work.kv_heads, work.n_queries, work.n_keys)))
        compute(everything, q, out, lse, dout, dq, k, v, dk, dv)
    else:
        query_chunks, key_chunks = plan.split.chunks(work)
        key_sums = [_sum_into(dk, query_chunks), _sum_into(dv, query_chunks)]
        _run(call, plan, share, compute, ([q, out, lse, dout], [_sum_into(dq, key_chunks)]), ([k, v], key_sums))
    return Gradients(dq, dk, dv, dbias, dsinks)


def _runs_whole(call: Call, plan: PassPlan) -> bool:
    """A mask function is evaluated tile by tile, even where there is only one."""
    return plan.split.is_whole(plan.work) and call.blocks is None


def _kernel_forward(
    plan: PassPlan, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rule: ScoreRule, resume: bool
) -> None:
    # Counted for a full tile, as the planner did: a smaller one must not take more workspace.
    split, splits = plan.split, 1
    if split.accelerated:
        splits = key_splits(q.device, split.rows * split.kv_heads, split.query_chunk, split.key_chunk)
    tile_ops(q, v).forward(q, k, v, out, lse, rule, resume, splits)


def _cudnn_causality(plan: PassPlan, q: Tensor, k: Tensor, v: Tensor, rule: ScoreRule) -> bool | None:
    """cuDNN's `is_causal` for this tile, or None if the tile is for the chunk kernel."""
    if not (plan.split.accelerated and plan.work.on_kernel and native.takes_tiles(plan.work, q.shape[2], k.shape[2])):
        return None
    causal = native.plain_causality(rule, q.shape[2], k.shape[2])
    return causal if causal is not None and native.cudnn_accepts(q, k, v, causal) else None


def _sum_into(result: Tensor, visits: int) -> Sum:
    """Rounding after every tile would let the error grow with their number, so several are summed in fp32."""
    return Sum(result, accumulation_dtype(result.dtype) if visits > 1 else result.dtype, tuple(result.shape[3:]))


def _add_broadcast(total: Tensor, part: Tensor) -> None:
    total += part.sum_to_size(total.shape).to(total.device)


def _run(
    call: Call,
    plan: PassPlan,
    share: list[Task] | None,
    compute: Callable[..., None],
    queries: tuple[list[Tensor], list[Sum]],
    keys: tuple[list[Tensor], list[Sum]],
) -> None:
    work, split = plan.work, plan.split
    tasks = without_hidden_tiles(list(plan.tasks()), call.rule.spans) if share is None else share
    lanes = (
        Lane(lambda tile: (tile.batch, tile.heads, tile.queries), *queries, call.device),
        Lane(lambda tile: (tile.batch, tile.kv_heads, tile.keys), *keys, call.device),
    )
    for lane, everywhere in zip(lanes, regions(work, split), strict=True):
        for region in set(everywhere).difference(map(lane.region_of, itertools.chain.from_iterable(tasks))):
            lane.fill(region)
    link = Link(call.device) if split.crosses_link(work) else None
    # Long calls leave `disable` alone, so that TQDM_DISABLE still has its say.
    quiet: dict[str, Any] = {"disable": True} if plan.estimated_seconds < PROGRESS_SECONDS / 5 else {}
    name = "attention backward" if work.backward else "attention"
    with tqdm(total=len(tasks), desc=name, unit="task", leave=False, delay=PROGRESS_SECONDS, **quiet) as progress:
        try:
            run_tasks(tasks, lanes, compute, link, split.spills, progress.update)
        finally:
            if link is not None:
                link.drain()

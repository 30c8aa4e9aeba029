"""`attention` and `plan`: the checked public calls."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from cqsa_kernels.attention.rule import UNBOUNDED
from hf_cqsa.attention import native, planner, sharing, small_mask
from hf_cqsa.attention.attend import DTYPES, attend, make_call
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.layout import is_token_major
from hf_cqsa.attention.mask import Mask, as_broadcastable, document_bounds, make_spans, split_dense_mask, window_bounds
from hf_cqsa.attention.planner import Limits, Plan
from hf_cqsa.attention.quorums import DIFFERENCE_SETS
from hf_cqsa.ranks.agreement import device_of
from hf_cqsa.sizes import parse_size

SCHEDULES = ("cqs", "rectangles")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    memory_budget: int | str | None = None,
    query_offset: int = 0,
    window: int | None = None,
    seq_idx: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    device: torch.device | str | None = None,
    schedule: str | None = None,
    quorum_size: int | None = None,
    depth: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Exact attention within a memory budget, with the layout and meaning of `scaled_dot_product_attention`.

    Args:
        q: [batch, heads, queries, dim]. The batch and head axes may be left out of all three inputs.
        k: [batch, kv_heads, keys, dim].
        v: [batch, kv_heads, keys, value_dim].
        attn_mask: Broadcasts to [batch, heads, queries, keys]. Boolean (True attends) or added to the scores.
        dropout_p: The share of attention weights to drop.
        is_causal: Query i sees the keys up to i + query_offset. It combines with every other mask.
        scale: Multiplies q.k; 1 / sqrt(dim) by default.
        enable_gqa: Lets groups of heads share a KV head.
        memory_budget: The most that the call may allocate on the computing device beyond its inputs and results,
            in bytes or as a string such as "2GiB". By default it follows from the free memory.
        query_offset: The first query's position among the keys: keys - queries for queries at the end of a cache.
        window: A query sees only keys fewer than this many positions away.
        seq_idx: [batch, tokens] for self-attention. Each run of equal values is a document that sees only itself.
        softcap: Scores become softcap * tanh(score / softcap), before `attn_mask` is added.
        sinks: [heads] logits that join every softmax and contribute no value.
        out: Receives the result, for instance in a memory-mapped file. Not for calls that need gradients.
        device: Where to compute. For inputs on the host, the default is the current GPU if there is one.
        schedule: "cqs" or "rectangles", to pin how the sequence is cut.
        quorum_size: Pins CQS with this many chunks: 3, 7, 13, 21, 31, 57, 73, 91 or 133.
        depth: Pins CQS with this many levels of division.
        group: Ranks that share the tasks. Each passes the same inputs, and gets the whole result and gradients.

    Returns:
        [batch, heads, queries, value_dim], where the inputs live. A query that sees no key gets zeros.
    """
    # Describing a short call takes as long as running it, so one with no options tries PyTorch's kernels first.
    bare = memory_budget is window is seq_idx is softcap is sinks is out is device is None
    bare = bare and schedule is quorum_size is depth is scale is group is None and not (dropout_p or query_offset)
    if bare and _runs_as_given(q, k, v, enable_gqa):
        if attn_mask is None:
            result = native.attend_directly(q, k, v, bool(is_causal), None, None)
        else:
            result = None if is_causal else small_mask.attend_as_given(q, k, v, attn_mask)
        if result is not None:
            return result
    describe = functools.partial(
        _runnable_call,
        q,
        k,
        v,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        memory_budget=memory_budget,
        query_offset=query_offset,
        window=window,
        seq_idx=seq_idx,
        softcap=softcap,
        sinks=sinks,
        out=out,
        device=device,
        schedule=schedule,
        quorum_size=quorum_size,
        depth=depth,
        group=group,
    )
    target = None if out is None else _four_axes(out)
    if group is None:
        result = attend(describe(), target)
    else:
        result = torch.compiler.disable(_attend_together)(
            group, describe, target, device_of([q]) if device is None else torch.device(device)
        )
    if out is not None:
        return out
    return result if q.dim() == 4 else result.view(*q.shape[:-1], v.shape[-1])


def plan(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Plan:
    """What `attention` would do with the same arguments. It runs nothing.

    Meta tensors stand for inputs in host memory. `device="cuda"` plans for an H100 on a machine without a GPU.
    `group` may be a number of ranks.
    """
    # Describing a call draws its dropout seeds.
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        call = _checked_call(q, k, v, *args, **kwargs)
    if call.q.numel() == 0 or call.v.numel() == 0:
        raise ValueError(f"There is nothing to plan: q has shape {tuple(q.shape)} and v {tuple(v.shape)}.")
    forward = planner.plan_forward(call.workload(), call.limits)
    backward = planner.plan_pass(forward.work._replace(backward=True), call.limits) if call.differentiable else None
    return Plan(forward, backward)


def _attend_together(
    group: ProcessGroup, describe: Callable[[], Call], out: Tensor | None, device: torch.device
) -> Tensor:
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"group must be a process group that this rank belongs to, such as torch.distributed.group.WORLD or "
            f"mesh.get_group(name); got {group!r}. Only `plan` takes a number."
        )
    return attend(sharing.agreed_call(group, describe, device), out)


def _runnable_call(q: Tensor, *args: Any, **kwargs: Any) -> Call:
    call = _checked_call(q, *args, **kwargs)
    if q.is_meta or (call.device.type == "cuda" and not q.is_cuda and not torch.cuda.is_available()):
        raise ValueError(f"Cannot compute on {call.device} from tensors on {q.device} here; `plan` takes such a call.")
    return call


def _checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    memory_budget: int | str | None = None,
    query_offset: int = 0,
    window: int | None = None,
    seq_idx: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    device: torch.device | str | None = None,
    schedule: str | None = None,
    quorum_size: int | None = None,
    depth: int | None = None,
    group: ProcessGroup | int | None = None,
) -> Call:
    result_shape = (*q.shape[:-1], v.shape[-1])
    q, k, v = _checked_inputs(q, k, v, enable_gqa)
    allowed, bias = split_dense_mask(attn_mask, q, k)
    _check_numbers(scale, query_offset, window, depth, quorum_size)
    lower, upper = window_bounds(query_offset, window)
    mask = Mask(
        lower,
        query_offset if is_causal else upper,
        None if seq_idx is None else _document_spans(seq_idx, q, k),
        allowed,
    )
    if sinks is not None:
        sinks = as_broadcastable("sinks", sinks[..., None], q.shape[:3], q.device)
    limits = Limits(parse_size("memory_budget", memory_budget))
    if schedule is not None or quorum_size is not None or depth is not None:
        limits = _pinned(limits, schedule, quorum_size, depth, q.shape[2], k.shape[2])
    elif group is not None:
        limits = limits._replace(schedule="cqs" if q.shape[2] == k.shape[2] else "rectangles")
    call = make_call(
        q,
        k,
        v,
        mask,
        limits,
        _computing_device(q, device),
        scale=scale,
        bias=bias,
        sinks=sinks,
        softcap=softcap,
        dropout_p=dropout_p,
        token_major=is_token_major(q),
    )
    if out is not None:
        _check_out(out, result_shape, call)
    if group is not None and not (isinstance(group, ProcessGroup) or (isinstance(group, int) and group > 0)):
        raise ValueError(f"group must be a process group, or for `plan` a positive number of ranks; got {group!r}.")
    return call if group is None else call._replace(group=group)


def _runs_as_given(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled() or not q.dim() == k.dim() == 4:
        return False
    if not q.is_cuda:
        # With a GPU, inputs on the host go there. On a CPU, SDPA would raise its own errors for what ours explain.
        if torch.cuda.is_available() or torch.is_autocast_enabled("cpu") or not (q.is_cpu and k.is_cpu and v.is_cpu):
            return False
        heads, kv_heads = q.shape[1], k.shape[1]
        grouped = heads == kv_heads or (enable_gqa and kv_heads > 0 and heads % kv_heads == 0)
        return grouped and q.dtype == k.dtype == v.dtype and q.dtype in DTYPES
    return q.get_device() == k.get_device() == v.get_device() and (enable_gqa or q.shape[1] == k.shape[1])


def _four_axes(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]


def _checked_inputs(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    def refuse(rule: str) -> ValueError:
        return ValueError(f"{rule}; got q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}.")

    if not 2 <= q.dim() == k.dim() == v.dim() <= 4:
        raise refuse("q, k and v must all be [batch, heads, tokens, dim], or all lack the same leading axes")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device; got {q.device}, {k.device} and {v.device}.")
    inputs = _four_axes(q), _four_axes(k), _four_axes(v)
    (batch, heads, _, dim), (kv_batch, kv_heads, _, key_dim) = inputs[0].shape, inputs[1].shape
    if k.shape[:-1] != v.shape[:-1] or batch != kv_batch or dim != key_dim or not (dim and kv_heads):
        raise refuse("q and k must agree in batch and dim, and k and v in batch, heads and tokens")
    if heads != kv_heads and kv_heads != 1 and not (enable_gqa and heads % kv_heads == 0):
        raise refuse("With fewer KV heads than heads, pass enable_gqa=True and make the one divide the other")
    return inputs


def _check_numbers(
    scale: float | None, query_offset: int, window: int | None, depth: int | None, quorum_size: int | None
) -> None:
    counts = {"query_offset": query_offset, "window": window, "depth": depth, "quorum_size": quorum_size}
    for name, count in counts.items():
        if isinstance(count, (bool, float, str)):
            raise TypeError(f"{name} must be an integer; got {count!r}.")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None for no window; got {window}.")
    if abs(query_offset) >= UNBOUNDED:
        raise ValueError(f"query_offset must be a position among the keys, such as keys - queries; got {query_offset}.")
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise TypeError("scale gets no gradient. Multiply q by it instead, and pass scale=1.")
    if scale is not None and (isinstance(scale, str) or not -math.inf < scale < math.inf):
        raise ValueError(f"scale must be a finite number, or None for 1 / sqrt(dim); got {scale!r}.")


def _document_spans(seq_idx: Tensor, q: Tensor, k: Tensor) -> Tensor:
    batch, _, tokens, _ = q.shape
    if seq_idx.shape != (batch, tokens) or k.shape[2] != tokens:
        raise ValueError(
            f"seq_idx must be [batch, tokens], with as many keys as queries; got {tuple(seq_idx.shape)} "
            f"for {batch} row(s) of {tokens} queries and {k.shape[2]} keys."
        )
    return make_spans([document_bounds(seq_idx.to(q.device))], batch, tokens)


def _pinned(
    limits: Limits, schedule: str | None, quorum_size: int | None, depth: int | None, n_queries: int, n_keys: int
) -> Limits:
    if schedule is not None and schedule not in SCHEDULES:
        raise ValueError(f"schedule must be one of {SCHEDULES} or None; got {schedule!r}.")
    if quorum_size is not None and quorum_size not in DIFFERENCE_SETS:
        raise ValueError(f"quorum_size must be one of {tuple(DIFFERENCE_SETS)}; got {quorum_size}.")
    if depth is not None and not 1 <= depth <= planner.MAX_DEPTH:
        raise ValueError(f"depth must lie between 1 and {planner.MAX_DEPTH}; got {depth}.")
    if schedule == "rectangles" and (quorum_size or depth):
        raise ValueError('quorum_size and depth belong to CQS; leave them out with schedule="rectangles".')
    if schedule != "rectangles" and n_queries != n_keys:
        raise ValueError(
            f"CQS needs as many keys as queries; got {n_keys} and {n_queries}. Leave the schedule to the planner."
        )
    return Limits(limits.budget, schedule or "cqs", quorum_size, depth)


def _computing_device(q: Tensor, device: torch.device | str | None) -> torch.device:
    on_host = q.is_cpu or q.is_meta
    if device is None and not on_host:
        return q.device
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = q.device if q.is_cuda else torch.device("cuda", torch.cuda.current_device())
    if device != q.device and not (on_host and device.type in ("cpu", "cuda")):
        raise ValueError(
            f"Inputs on {q.device} cannot be computed on {device}. Move them there, or leave `device` out."
        )
    return device


def _check_out(out: Tensor, shape: tuple[int, ...], call: Call) -> None:
    def extent(x: Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())

    q = call.q
    if call.differentiable or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out= cannot carry gradients. Leave it out, or call under torch.no_grad().")
    if (out.shape, out.dtype, out.device) != (shape, q.dtype, q.device):
        raise ValueError(
            f"out must have shape {shape} and dtype {q.dtype} on {q.device}; "
            f"got {tuple(out.shape)} and {out.dtype} on {out.device}."
        )
    if out.is_meta or out.numel() == 0:
        return
    written = extent(out)
    shared = any(max(written.start, read.start) < min(written.stop, read.stop) for read in map(extent, call[:3]))
    if shared or any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out overlaps q, k, v or itself, so results would overwrite data. Give it memory of its own.")

"""Decides whether a long call is streamed, and sends it through the cache or through the sweep."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import MoeModelOutputWithPast

from hf_cqsa.arguments import require_tokens
from hf_cqsa.compat import CACHE, is_checkpointing
from hf_cqsa.ranks.agreement import require_same, together
from hf_cqsa.streaming import room
from hf_cqsa.streaming.cache import growing_layers
from hf_cqsa.streaming.head import chunked_loss
from hf_cqsa.streaming.planner import GIB, Job, Mode, StreamPlan, plan_stream
from hf_cqsa.streaming.prefill import prefill, prefill_segments
from hf_cqsa.streaming.recompute import without_checkpointing
from hf_cqsa.streaming.request import Request
from hf_cqsa.streaming.segment import Segment
from hf_cqsa.streaming.settings import Settings, settings_of
from hf_cqsa.streaming.shards import Shards
from hf_cqsa.streaming.sweep import sweep
from hf_cqsa.streaming.timetable import Rounds
from hf_cqsa.streaming.whole import Whole, describe_stock

logger = logging.getLogger("hf_cqsa")
# Unless streaming was asked for, a call that needs less is not worth a look at the free memory.
SURELY_FITS = 2**28
# And one that cannot be planned is still tried whole, unless its estimate is this many times the room.
ESTIMATE_ERROR = 2


class Route(NamedTuple):
    whole: Whole
    plan: StreamPlan
    keywords: dict[str, Any]  # the same for all segments
    keeps_logits: bool
    capped: bool


def stream(request: Request, forward: Callable[..., Any]) -> MoeModelOutputWithPast | None:
    """The backbone's output, or None if the call is to run whole."""
    route, shards = (_route(request), None) if request.mesh is None else _common_route(request)
    if route is None:
        return None
    forward = functools.partial(forward, return_dict=True, **route.keywords)
    output = (_without_cache if route.whole.cache is None else _through_cache)(request, forward, route, shards)
    if shards is not None:
        output.last_hidden_state = output.last_hidden_state.to(shards.lead_up_to_the_head())
    return output


def _common_route(request: Request) -> tuple[Route | None, Shards | None]:
    """Ranks that share their weights all stream if one has to."""
    assert request.mesh is not None
    groups = request.mesh.get_all_groups()
    with together("the choice to stream", *groups, device=request.tokens.device) as streams:
        route = _route(request)
        streams.append(route is not None)
    if not any(streams):
        return None, None
    with together("the plan of a streamed call", *groups, device=request.tokens.device) as offers:
        route = route or _route(request, forced=True)
        assert route is not None
        plan, job = route.plan, route.plan.job
        segments = plan.segments() if route.whole.cache is None else prefill_segments(plan, request.keep)
        offers.append((len(segments), plan.kept_segments, {"training": job.mode is Mode.TRAIN, "labels": job.loss}))
    counts, kept, kinds = zip(*offers, strict=True)
    require_same(kinds, "Ranks that share their weights must make the same kind of call.")
    model = request.model if job.loss else request.backbone
    return route, Shards(model, request.backbone, Rounds(max(counts), min(kept)), request.tokens.device)


def _route(request: Request, forced: bool = False) -> Route | None:
    require_tokens(request.tokens)
    backbone, tokens, job = request.backbone, request.tokens, request.job()
    asked = settings_of(backbone)
    whole_bytes = job.whole_bytes(backbone.training and is_checkpointing(backbone))
    if asked is None and whole_bytes < SURELY_FITS:
        return None
    cap, segment_tokens = asked or Settings()
    free = room.device_room(request.model, tokens.device, cap)
    fits = not forced and whole_bytes <= free and job.length <= (segment_tokens or job.length)
    if fits and not _cuts_unnoticed(request, job):
        return None
    if _is_blocked(request.obstacle(job.mode), refuse=asked is not None and not fits):
        return None
    keywords = request.shared_keywords()
    describe = getattr(backbone, "describe_whole", None) or functools.partial(describe_stock, backbone)
    mask, position_ids = request.kwargs.get("attention_mask"), request.kwargs.get("position_ids")
    whole = describe(tokens, mask, position_ids, request.cache, job.mode is Mode.CACHE, keywords)
    if job.mode is Mode.CACHE and whole.cache is None:  # packed documents
        job = job._replace(mode=Mode.SCORE)
        if fits or _is_blocked(request.obstacle(job.mode), refuse=asked is not None):
            return None
    # An evaluation keeps its logits if there is ample room for them and for their copy in fp32.
    logits = request.output_bytes(job.mode, size=2 + 4)
    keeps_logits = job.loss and job.mode is Mode.SCORE and logits <= free // 2
    try:
        plan = _plan(request, job._replace(result_bytes=job.result_bytes + keeps_logits * logits), free, segment_tokens)
    except MemoryError:
        if fits or (asked is None and whole_bytes <= ESTIMATE_ERROR * free):
            return None
        raise
    return Route(whole, plan, keywords, keeps_logits, capped=cap is not None)


def _cuts_unnoticed(request: Request, job: Job) -> bool:
    """A prompt that fits is cut too, which costs nothing and saves memory, unless hooks or autograd would see it."""
    if job.mode is not Mode.CACHE or torch.is_grad_enabled():
        return False
    if request.mesh is not None:
        # Each segment gathers the weights again, so it is worth it only for a cache that has to learn of the cap.
        return (
            not job.past
            and (settings_of(request.backbone) or Settings()).device_memory is not None
            and not request.is_watched()
        )
    return job.length == 1 or not request.is_watched()


def _is_blocked(obstacle: str | None, refuse: bool) -> bool:
    if obstacle and refuse:
        raise ValueError(f"This call has to be streamed, and cannot be: {obstacle}.")
    return obstacle is not None


def _plan(request: Request, job: Job, free: int, segment_tokens: int | None) -> StreamPlan:
    if job.result_bytes > max(free, 0):
        raise MemoryError(
            f"The {'hidden states' if request.head is None else 'logits'} of {job.batch} x {job.length:,} tokens "
            f"take {job.result_bytes / GIB:.2f} GiB, and {max(free, 0) / GIB:.2f} GiB are left. "
            "Give the language model labels, for the loss alone, or logits_to_keep."
        )
    plan = plan_stream(job, free, room.host_room(), segment_tokens)
    logger.debug("Streaming: %s", plan)
    return plan


def _through_cache(
    request: Request, forward: Callable[..., Any], route: Route, shards: Shards | None
) -> MoeModelOutputWithPast:
    whole, plan = route.whole, route.plan
    backbone, cache, obstacle = request.backbone, whole.cache, request.obstacle_to_blocks()
    assert cache is not None
    if cache.layer_class_to_replicate is not None:
        cache.layers += [cache.layer_class_to_replicate() for _ in backbone.layers[len(cache.layers) :]]
    layers = growing_layers(cache)
    if not (layers or cache.offloading):
        obstacle = "only a DynamicCache can go on in host memory"
    _is_blocked(obstacle, refuse=route.capped and plan.host_bytes > 0)
    for layer in layers:
        layer.block_tokens = plan.segment_tokens
        layer.resident_tokens = layer.resident_tokens if obstacle else plan.resident_tokens
    with without_checkpointing(backbone), contextlib.nullcontext() if shards is None else shards.sweeping():
        hidden_states = prefill(forward, request.tokens_keyword, request.tokens, whole, plan, request.keep)
    return MoeModelOutputWithPast(last_hidden_state=hidden_states, **{CACHE: whole.cache})


def _without_cache(
    request: Request, forward: Callable[..., Any], route: Route, shards: Shards | None
) -> MoeModelOutputWithPast:
    whole, plan, keeps_logits = route.whole, route.plan, route.keeps_logits
    backbone, head, name = request.backbone, request.head if plan.job.loss else None, request.tokens_keyword
    loss_of = None if head is None else chunked_loss(head, plan.loss_tokens, request.kwargs)
    returns_hidden = head is None or keeps_logits

    def run(segment: Segment, tokens: Tensor) -> list[Tensor]:
        span = segment.tokens
        inputs = {
            name: tokens,
            "attention_mask": whole.mask,
            "position_ids": whole.position_ids[:, span.start : span.stop],
        }
        output = forward(**inputs, use_cache=False, cqsa_segment=segment, **whole.keywords(span, False))
        routing = [each.unflatten(0, tokens.shape[:2]) for each in getattr(output, "router_logits", None) or ()]
        losses = [] if loss_of is None else [loss_of(output.last_hidden_state, span)]
        return [*losses, *[output.last_hidden_state] * returns_hidden, *routing]

    results = sweep(backbone if head is None else head.model, backbone.layers, run, request.tokens, plan, shards)
    if head is not None:
        head.deliver(results.pop(0), keeps_logits)
    size = (plan.job.batch, 1, backbone.config.hidden_size)
    hidden_states = results.pop(0) if returns_hidden else request.tokens.new_zeros(size, dtype=backbone.dtype)
    routing = tuple(each.flatten(0, 1) for each in results)
    return MoeModelOutputWithPast(last_hidden_state=hidden_states, router_logits=routing or None)

"""A long prompt, segment by segment through the cache."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_cqsa.compat import CACHE
from hf_cqsa.streaming.cache import growing_layers
from hf_cqsa.streaming.planner import MIN_SEGMENT, StreamPlan
from hf_cqsa.streaming.progress import with_progress
from hf_cqsa.streaming.whole import Whole

# The last segment does work that the others can skip, so it is cut to this share of theirs.
LAST_SEGMENT_SHARE = 8


def prefill_segments(plan: StreamPlan, keep: int) -> list[range]:
    length, segments = plan.job.length, plan.segments()
    last = max(plan.segment_tokens // LAST_SEGMENT_SHARE, MIN_SEGMENT, keep)
    if keep and len(segments) > 1 and len(segments[-1]) >= 2 * last:
        segments[-1:] = itertools.starmap(range, itertools.pairwise((segments[-1].start, length - last, length)))
    return segments


@torch.no_grad()
def prefill(
    forward: Callable[..., Any], name: str, tokens: Tensor, whole: Whole, plan: StreamPlan, keep: int
) -> Tensor:
    """The hidden states of at least the last `keep` tokens, or of all for 0. `name` is the keyword for `tokens`."""
    length, segments, kept = plan.job.length, prefill_segments(plan, keep), None
    for layer in growing_layers(whole.cache):
        layer.expected_tokens = layer.get_seq_length() + length
    for segment in with_progress(segments, "prompt"):
        unread, part = 0 < keep <= length - segment.stop, slice(segment.start, segment.stop)
        mask = None if whole.mask is None else whole.mask[:, : whole.mask.shape[1] - length + segment.stop]
        inputs = {name: tokens[:, part], "attention_mask": mask, "position_ids": whole.position_ids[:, part]}
        output = forward(**inputs, **{CACHE: whole.cache}, use_cache=True, **whole.keywords(segment, unread))
        if not unread:
            result = output.last_hidden_state
            if kept is None:
                kept, first = result.new_empty(len(result), length - segment.start, result.shape[2]), segment.start
            kept[:, segment.start - first : segment.stop - first] = result
        del output
    assert kept is not None
    return kept

"""Chooses the segments of a call, and what waits where. It touches no tensor."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from cqsa_kernels.dispatch import ceil_div
from hf_cqsa.streaming.footprint import LOSS_BYTES, SCORING_BYTES, Footprint

GIB = 2**30
MIN_SEGMENT = 256
# Longer training segments, counted over the batch, are no faster; nor are forward passes that take more memory.
LONGEST_SEGMENT, FORWARD_BYTES = 2**15, 5 * GIB // 2
LOSS_CHUNK_BYTES = GIB
# The allocator's fragments, and the workspaces of libraries.
USABLE_SHARE, WORKSPACE_BYTES = 0.9, 2**27
# Before this many keys, attending again costs less than pinning memory for the result.
PARKED_RESULT_KEYS = 2**16
# On an H100, in FLOP/s and bytes/s. Training's dense rate allows for what PEFT adds.
DENSE_RATE, DENSE_TRAINING_RATE, ATTENTION_RATE, LINK_RATE = 6e14, 4.2e14, 5e14, 4.5e10


class Mode(Enum):
    TRAIN = "a training step"
    SCORE = "a forward pass"
    CACHE = "a prompt"


class Job(NamedTuple):
    footprint: Footprint
    mode: Mode
    batch: int
    length: int
    past: int = 0  # tokens already in the cache
    loss: bool = False
    result_bytes: int = 0  # what the call returns, and in training its gradient
    gradient_bytes: int = 0  # the trained parameters' sums and one segment's gradients

    def whole_bytes(self, checkpointed: bool) -> int:
        """What the call would allocate without streaming."""
        f, tokens = self.footprint, self.batch * self.length
        if self.mode is Mode.TRAIN:
            kept = f.layers * (f.hidden if checkpointed else f.saved)
            return (
                tokens * (kept + max(f.differentiating, self.loss * f.vocab * (LOSS_BYTES - 2)))
                + self.result_bytes
                + self.gradient_bytes // 3
            )
        cached = f.growing_layers * f.kv * (self.mode is Mode.CACHE)
        return tokens * (cached + max(f.running, self.loss * f.vocab * SCORING_BYTES)) + self.result_bytes


@dataclass(frozen=True)
class StreamPlan:
    """Memory is counted beyond what the device held before the call."""

    job: Job
    segment_tokens: int
    loss_tokens: int  # of each row, in one chunk of logits
    resident_tokens: int  # the first ones, whose keys and values stay on the device
    kept_segments: int  # the last ones, whose graphs are kept from the forward pass
    parked_segments: int  # the ones before those, whose attention results wait on the host
    device_bytes: int
    host_bytes: int

    def segments(self) -> list[range]:
        bounds = [*range(0, self.job.length, self.segment_tokens), self.job.length]
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    @property
    def estimated_seconds(self) -> float:
        """A rough figure for an H100."""
        job, segments, total = self.job, self.segments(), 0.0
        f, training = job.footprint, job.mode is Mode.TRAIN
        for remaining, tokens in zip(range(len(segments), 0, -1), segments, strict=True):
            keys = min(job.past + tokens.start + len(tokens) / 2, f.window or float("inf"))
            scores = f.attention_layers * len(tokens) * keys * f.score_flops / ATTENTION_RATE
            far = f.attention_layers * max(keys - len(tokens) / 2 - self.resident_tokens, 0) / LINK_RATE
            dense, attention = len(tokens) * f.dense_flops, max(scores, far * f.kv)
            if training:
                again = remaining > self.kept_segments
                total += dense * (3 + again) / DENSE_TRAINING_RATE + max(2.5 * scores, far * (f.kv + f.kv_sums))
                total += attention * (1 + (remaining > self.kept_segments + self.parked_segments))
            else:
                total += dense / DENSE_RATE + attention
        return job.batch * total


def plan_stream(job: Job, room: int, host_room: int, segment_tokens: int | None = None) -> StreamPlan:
    """`room` and `host_room` are the bytes that the call may add on the device and on the host."""
    f, training = job.footprint, job.mode is Mode.TRAIN
    usable = int(room * USABLE_SHARE) - job.result_bytes - job.gradient_bytes - min(WORKSPACE_BYTES, room // 16)
    loss_tokens = max(min(LOSS_CHUNK_BYTES, usable // 8) // (job.batch * f.vocab * LOSS_BYTES), 1)
    caching = job.mode is Mode.CACHE
    stored = job.batch * (f.growing_layers if caching else f.attention_layers) * (f.kv + f.kv_sums * training)

    def working(size: int) -> int:
        logits = job.loss * min(loss_tokens, size) * f.vocab * LOSS_BYTES
        # One block in use, one arriving and one leaving.
        blocks = 3 * size * (f.kv + f.kv_sums * training)
        if training:
            graph = size * (f.layers * f.hidden + f.attention_layers * f.attended)
            return job.batch * (graph + max(size * f.differentiating, logits) + blocks + 4 * f.states)
        latest = size * f.attention_layers * f.kv * caching
        return job.batch * (max(size * f.running, logits) + blocks + latest + f.states * (2 - caching))

    size = segment_tokens or _segment_tokens(job, usable, working)
    size = size if caching else min(size, job.length)
    if working(size) > usable:
        needed = room + (working(size) - usable) / USABLE_SHARE
        raise MemoryError(
            f"Segments of {size:,} tokens need about {needed / GIB:.2f} GiB beside the weights, and "
            f"{max(room, 0) / GIB:.2f} GiB are left. Raise device_memory, or lower the batch size or segment_tokens."
        )
    spare, count = usable - working(size), ceil_div(job.length, size)
    states = job.batch * f.states * (count - 1) * training
    if caching:
        # Growing copies one layer's keys, or its values.
        resident = (spare + job.past * stored) // (stored + job.batch * f.kv // 2)
        resident *= resident >= size
        held, total = max(min(job.past + job.length, resident) - job.past, 0) * stored, job.length * stored
    else:
        resident = min(spare // max(stored * size, 1), count - 1) * size
        held, total = resident * stored, (count - 1) * size * stored
    host_bytes, kept, parked = total - held + states, 0, 0
    if host_bytes > host_room:
        raise MemoryError(
            f"{job.mode.value.capitalize()} of {job.batch} x {job.length:,} tokens keeps {host_bytes / GIB:.1f} GiB "
            f"on the host, where {host_room / GIB:.1f} GiB are free. Shorten the input, or raise device_memory."
        )
    if training:
        graph = job.batch * size * (f.layers * f.hidden + f.attention_layers * f.attended)
        kept = min(1 + (spare - held) // graph, count)
        held += (kept - 1) * graph
        results = job.batch * size * f.attention_layers * f.attended
        worthwhile = 0 if f.window or not results else count - kept - ceil_div(PARKED_RESULT_KEYS, size)
        # They only save time, so they take at most half of what the host has left.
        parked = max(min(worthwhile, (host_room - host_bytes) // 2 // max(results, 1)), 0)
        host_bytes += parked * results
    device_bytes = working(size) + held + job.result_bytes + job.gradient_bytes
    return StreamPlan(job, size, loss_tokens, resident, kept, parked, device_bytes, host_bytes)


def _segment_tokens(job: Job, usable: int, working: Callable[[int], int]) -> int:
    """A power of two, so that few shapes occur. It leaves a third of the memory to the keys, if it can."""
    size = MIN_SEGMENT
    while working(2 * size) <= usable * 2 // 3:
        tokens = 2 * size * job.batch
        if tokens > LONGEST_SEGMENT if job.mode is Mode.TRAIN else tokens * job.footprint.running > FORWARD_BYTES:
            break
        size *= 2
    return size

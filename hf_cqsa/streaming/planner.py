"""Chooses the segments of a call, and what waits where. It touches no tensor."""

import itertools
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from cqsa_kernels.dispatch import ceil_div
from hf_cqsa.streaming.footprint import LOSS_BYTES, SCORING_BYTES, Footprint

GIB = 2**30
# Segments are this long at least, unless memory forces them down towards the second figure.
MIN_SEGMENT, FORCED_SEGMENT = 256, 16
# Longer training segments, counted over the batch, are no faster; nor are forward passes that take more memory.
LONGEST_SEGMENT, FORWARD_BYTES = 2**15, 5 * GIB // 2
LOSS_CHUNK_BYTES = GIB
# Left for the allocator's fragments and the workspaces of libraries: this share of the room, up to this much.
MARGIN_SHARE, LARGEST_MARGIN = 0.12, 4 * GIB
# Before this many keys, attending again costs less than pinning memory for the result.
PARKED_RESULT_KEYS = 2**16
# On an H100, in FLOP/s and bytes/s. Training's dense rate allows for what PEFT adds.
DENSE_RATE, DENSE_TRAINING_RATE, ATTENTION_RATE, LINK_RATE, PINNING_RATE = 6e14, 4.2e14, 5e14, 4.5e10, 2e9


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
    fixed_bytes: int = 0  # whatever the segments: the parameters' gradients, and autocast's copy of the head
    past_on_host: int = 0

    @property
    def stored_bytes(self) -> int:
        """What each token leaves for later ones, over all rows."""
        f = self.footprint
        return self.batch * (f.growing_layers if self.mode is Mode.CACHE else f.attention_layers) * self._block_bytes

    @property
    def graph_bytes(self) -> int:
        """What a checkpointed segment's layers keep for each token, over all rows."""
        f = self.footprint
        return self.batch * (f.layers * f.hidden + f.attention_layers * f.attended)

    @property
    def _block_bytes(self) -> int:
        return self.footprint.kv + self.footprint.kv_sums * (self.mode is Mode.TRAIN)

    def working_bytes(self, size: int, loss_tokens: int) -> int:
        """The peak of one segment of `size` tokens."""
        f, logits = self.footprint, self.loss * min(loss_tokens, size) * self.footprint.vocab * LOSS_BYTES
        # One block in use, one arriving and one leaving.
        row = 3 * size * self._block_bytes
        if self.mode is Mode.TRAIN:
            peak = max(size * f.differentiating, size * f.outside + logits)
            return size * self.graph_bytes + self.batch * (row + peak + 4 * f.states)
        latest = size * f.attention_layers * f.kv if self.mode is Mode.CACHE else f.states
        return self.batch * (row + max(size * f.running, logits) + latest + f.states)

    def whole_bytes(self, checkpointed: bool) -> int:
        """What the call would allocate without streaming."""
        f, tokens = self.footprint, self.batch * self.length
        if self.mode is Mode.TRAIN:
            kept = f.layers * (f.hidden if checkpointed else f.saved)
            return (
                tokens * (kept + max(f.differentiating, self.loss * f.vocab * (LOSS_BYTES - 2)))
                + self.result_bytes
                + self.fixed_bytes // 3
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
    f, caching, fixed = job.footprint, job.mode is Mode.CACHE, job.result_bytes + job.fixed_bytes
    usable = room - min(int(max(room, 0) * MARGIN_SHARE), LARGEST_MARGIN) - fixed
    loss_tokens = max(min(LOSS_CHUNK_BYTES, usable // 8) // (job.batch * f.vocab * LOSS_BYTES), 1)
    size = segment_tokens or _segment_tokens(job, usable, loss_tokens)
    # A cache keeps its segment size for the blocks that decoding adds.
    size = size if caching else min(size, job.length)
    spare, count = usable - job.working_bytes(size, loss_tokens), ceil_div(job.length, size)
    if spare < 0:
        raise MemoryError(
            f"Even segments of {size:,} tokens need {-spare / GIB:.2g} GiB more than the device has left. "
            "Raise device_memory, or lower the batch size or segment_tokens."
        )
    resident, near, far = _place_cache(job, size, spare) if caching else _place_blocks(job, size, spare)
    held, host_bytes, kept, parked = near * job.stored_bytes, far * job.stored_bytes, 0, 0
    if job.mode is Mode.TRAIN:
        graph = size * job.graph_bytes + job.batch * (size * f.outside + f.states)
        kept = min(1 + (spare - held) // graph, count)
        graphs = (kept - 1) * graph
        # The keys' gradients come into being while the last segment's graph is freed.
        held += graphs - min(graphs, graph, near * job.batch * f.attention_layers * f.kv_sums)
        host_bytes += (count - kept) * job.batch * f.states
        results = job.batch * size * f.attention_layers * f.attended
        if results and not f.window:
            # They only save time, so they take at most half of what the host has left.
            worthwhile = count - kept - ceil_div(PARKED_RESULT_KEYS, size)
            parked = max(min(worthwhile, (host_room - host_bytes) // 2 // results), 0)
            host_bytes += parked * results
    if host_bytes > host_room:
        raise MemoryError(
            f"{job.mode.value.capitalize()} of {job.batch} x {job.length:,} tokens keeps {host_bytes / GIB:.1f} GiB "
            f"on the host, where {host_room / GIB:.1f} GiB are free. Shorten the input, or raise device_memory."
        )
    device_bytes = job.working_bytes(min(size, job.length), loss_tokens) + held + fixed
    return StreamPlan(job, size, loss_tokens, resident, kept, parked, device_bytes, host_bytes)


def _segment_tokens(job: Job, usable: int, loss_tokens: int) -> int:
    """A power of two, so that few shapes occur. It leaves a third of the memory to the keys, if it can."""

    def worthwhile(size: int) -> bool:
        tokens = size * job.batch
        fast = tokens <= LONGEST_SEGMENT if job.mode is Mode.TRAIN else tokens * job.footprint.running <= FORWARD_BYTES
        return fast and job.working_bytes(size, loss_tokens) <= usable * 2 // 3

    size = MIN_SEGMENT
    while worthwhile(2 * size):
        size *= 2
    while size > FORCED_SEGMENT and job.working_bytes(size, loss_tokens) > usable:
        size //= 2
    return size


def _place_cache(job: Job, size: int, spare: int) -> tuple[int, int, int]:
    """How many tokens may stay on the device, and how many of the call's go there and to the host."""
    resident = job.past - job.past_on_host
    if not job.past_on_host:
        # Growing copies one layer's keys, or its values.
        resident = (spare + job.past * job.stored_bytes) // (job.stored_bytes + job.batch * job.footprint.kv // 2)
    resident *= resident >= size
    near = max(min(job.past + job.length, resident) - job.past, 0)
    return resident, near, job.length - near


def _place_blocks(job: Job, size: int, spare: int) -> tuple[int, int, int]:
    """The same without a cache, where nothing comes after the last segment."""
    stored = (ceil_div(job.length, size) - 1) * size
    resident = min(spare // max(job.stored_bytes * size, 1) * size, stored)
    return resident, resident, stored - resident

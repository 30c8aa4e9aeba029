"""A rough model of a pass's duration, on an H100 or a small CPU. It ranks plans; it promises nothing."""

import torch

from hf_cqsa.attention import memory, native
from hf_cqsa.attention.schedule import Split, count_tasks, count_tiles
from hf_cqsa.attention.workload import Workload

# FLOP/s, of a forward pass.
CUDNN_RATE, KERNEL_RATE, FP32_KERNEL_RATE, GPU_TWIN_RATE, CPU_RATE = 5.8e14, 5.3e14, 4e13, 1e13, 6e10
HOST_LINK = 2e10  # bytes/s through the pinned ring
# Assumed for GPUs of one node: bytes/s of a collective, and the time that one takes to start.
RANK_LINK, COLLECTIVE_SECONDS = 3e11, 5e-5
TILE_SECONDS, STAGED_TASK_SECONDS = 1.5e-4, 5e-4
BACKWARD_COST = 3.2
QUERIES_PER_WAVE = 2 * 132 * 128


def seconds(work: Workload, split: Split) -> float:
    if not work.ranks:
        return _seconds_alone(work, split)
    merged = merged_bytes(work)
    merging = merged / RANK_LINK + work.on_host * merged / HOST_LINK
    merging += 2 * split.groups(work) * sum(split.chunks(work)) * COLLECTIVE_SECONDS
    return _seconds_alone(work, split) / work.ranks + merging


def merged_bytes(work: Workload) -> float:
    """What each rank sends in the merge: the results go out once as parts, and once merged."""
    queries, keys = work.heads * work.n_queries, work.kv_heads * work.n_keys
    results = queries * (work.value_dim * work.dtype.itemsize + work.sum_bytes)
    if work.backward:
        results = (queries * work.dim + keys * (work.dim + work.value_dim)) * work.sum_bytes
    return 2 * work.batch * results * (work.ranks - 1) / work.ranks


def _seconds_alone(work: Workload, split: Split) -> float:
    groups, tiles = split.groups(work), count_tiles(work, split)
    flops = work.visible_scores() * 2 * (work.dim + work.value_dim) * (BACKWARD_COST if work.backward else 1)
    compute = flops / _rate(work, split) + groups * tiles * TILE_SECONDS
    if not (work.on_host or split.spills):
        return compute
    traffic = exposed = 0.0
    for side, stationary in zip(memory.sides(work, split), (True, False), strict=True):
        loads = side.chunks * side.held if split.quorum_size else side.chunks if stationary else tiles
        spilled = 2 * max(loads - side.chunks, 0) * sum(side.sums) if split.spills else 0
        results = sum(side.casts or side.sums)
        traffic += groups * (loads * sum(side.reads) + spilled + side.chunks * results)
        exposed += side.held * (sum(side.reads) + results)  # the first task's inputs and the last task's results
    hidden = (traffic - exposed) / HOST_LINK + count_tasks(work, split) * STAGED_TASK_SECONDS
    return max(compute, hidden) + exposed / HOST_LINK


def _rate(work: Workload, split: Split) -> float:
    if work.device.type != "cuda":
        return CPU_RATE
    if not work.on_kernel:
        return GPU_TWIN_RATE
    rate = FP32_KERNEL_RATE if work.dtype == torch.float32 else KERNEL_RATE
    if split.accelerated and native.takes_tiles(work, split.query_chunk, split.key_chunk):
        rate = CUDNN_RATE
    # A tile's last wave of programs leaves half of the device idle, on average.
    waves = split.query_heads(work) * split.query_chunk / QUERIES_PER_WAVE
    return rate * waves / (waves + 0.5)

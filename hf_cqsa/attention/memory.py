"""An upper bound on what a pass allocates beyond its inputs and results. Tests hold it against measured peaks."""

from typing import NamedTuple

from cqsa_kernels.attention.configs import HOPPER, key_splits
from cqsa_kernels.attention.twin import BLOCK_QUERIES
from cqsa_kernels.dispatch import ceil_div
from hf_cqsa.attention import native
from hf_cqsa.attention.quorums import chunks_held
from hf_cqsa.attention.schedule import Split
from hf_cqsa.attention.transfer import RING_BYTES
from hf_cqsa.attention.workload import Workload

MIB = 2**20
STATISTICS_PADDING = max(configs.queries.rows for configs in HOPPER.values())
# PyTorch allocates the workspaces of its matrix libraries on their first use by a thread.
MATMUL_WORKSPACE = 66 * MIB
# What one rank tells the others about its call. NCCL sends it through the device.
NOTES_BYTES = 2**15


class Side(NamedTuple):
    """The tensors that are cut along queries, or along keys, as bytes in one chunk of one group."""

    reads: list[int]  # inputs that are copied to the device
    sums: list[int]  # buffers in which results are summed
    casts: list[int]  # finished sums in the result's dtype, on their way to the host
    chunks: int
    held: int  # chunks that one task uses
    revisited: bool  # a chunk comes back after other tasks, so its sums must wait somewhere


def sides(work: Workload, split: Split) -> tuple[Side, Side]:
    query_chunks, key_chunks = split.chunks(work)
    held = chunks_held(split.quorum_size, split.depth) if split.quorum_size else 1
    key_rows = split.rows * split.kv_heads * split.key_chunk
    query_rows = split.query_heads(work) * split.query_chunk
    size, widths = work.dtype.itemsize, [work.dim, work.value_dim]

    def side(rows: int, reads: list[int], results: list[int], chunks: int, visits: int, revisited: bool) -> Side:
        widened = visits > 1 and size < work.sum_bytes
        return Side(
            [rows * width * size for width in reads if work.on_host],
            [rows * width * (work.sum_bytes if widened else size) for width in results if work.on_host or widened],
            [rows * width * size for width in results if work.on_host and widened],
            chunks,
            min(held, chunks),
            revisited,
        )

    query_reads, query_results = ([*widths, work.value_dim], widths[:1]) if work.backward else (widths[:1], widths[1:])
    queries = side(query_rows, query_reads, query_results, query_chunks, key_chunks, split.quorum_size is not None)
    if work.lse_on_host or not work.differentiable:
        (queries.reads if work.backward else queries.sums).append(query_rows * work.sum_bytes)
    keys = side(key_rows, widths, widths if work.backward else [], key_chunks, query_chunks, query_chunks > 1)
    return queries, keys


def device_bytes(work: Workload, split: Split) -> int:
    def allocated(*sizes: int) -> int:
        if work.device.type != "cuda":
            return sum(sizes)
        # CUDA blocks come in multiples of 512 bytes, and a large one may carry a MiB that was not split off.
        return sum(ceil_div(size, 512) * 512 + (MIB if size > MIB else 0) for size in sizes)

    total = allocated(*_call_tensors(work), *_tile_tensors(work, split))
    # While one task runs, the one before it leaves or the one after it arrives.
    overlapped = split.crosses_link(work) and not split.is_one_tile(work)
    for side in sides(work, split):
        live = side.held * (2 if overlapped else 1)
        waiting = side.chunks - side.held if side.revisited and not split.spills else 0
        total += live * allocated(*side.reads, *side.sums, *side.casts) + waiting * allocated(*side.sums)
    return max(total, allocated(*_call_tensors(work), *_merge_tensors(work, split))) if work.ranks else total


def merged_elements(work: Workload, split: Split) -> int:
    """The most that ranks merge at once: a chunk of one result, with rows that divide between them."""
    rows = split.query_heads(work) * split.query_chunk + work.ranks
    key_rows = split.rows * split.kv_heads * split.key_chunk if work.backward else 0
    return max(rows, key_rows) * (max(work.dim, work.value_dim) + 4)


def host_bytes(work: Workload, split: Split) -> int:
    """Host memory that a pass on a GPU takes beyond its inputs and results."""
    if not split.crosses_link(work):
        return 0
    spilled = sum(side.chunks * sum(side.sums) for side in sides(work, split) if side.revisited and split.spills)
    return RING_BYTES + spilled + (work.lse_bytes if work.lse_on_host else 0)


def _call_tensors(work: Workload) -> list[int]:
    """What lives through the whole pass."""
    sizes = [0 if work.lse_on_host else work.lse_bytes]
    sizes += [16] * 4 * work.dropout  # the seeds, and a tile's shifted copy
    sizes += [4 * work.batch * work.bands * work.n_queries] * 6 * (not work.on_host)  # the spans, while they are built
    sizes += [work.sinks_numel * work.sum_bytes] * 2
    if work.backward and work.dtype.itemsize < work.sum_bytes and not work.on_host:
        sizes.append(work.bias_grad_numel * work.sum_bytes)
    return sizes


def _merge_tensors(work: Workload, split: Split) -> list[int]:
    """What ranks send and receive, and the sums of the twin's merge or of the gradients."""
    elements = merged_elements(work, split)
    notes = (work.ranks + 1) * NOTES_BYTES * (work.device.type == "cuda")
    return [elements * work.dtype.itemsize] * 3 + [elements * work.sum_bytes] * 3 + [notes]


def _tile_tensors(work: Workload, split: Split) -> list[int]:
    """What one tile allocates while it runs."""
    kv_heads = split.rows * split.kv_heads
    heads = split.query_heads(work)
    queries, keys = split.query_chunk, split.key_chunk
    pairs, size = queries * keys, work.sum_bytes
    sizes = [split.rows * pairs * work.mask_bytes, heads * pairs * work.head_mask_bytes]
    sizes += [8 * split.rows * work.bands * queries] * 3
    if work.backward:
        sizes += [heads * pairs * size] * 2 * bool(work.bias_grad_numel)
        sizes += [heads * queries * size] * 3 * bool(work.sinks_numel)
    if not work.on_kernel:
        return sizes + _twin_tensors(work, heads, kv_heads, queries, keys)
    if work.backward:
        sizes.append(2 * heads * (queries + STATISTICS_PADDING) * size)
        sizes += [8 * split.rows * work.bands * keys] * 3
    if split.accelerated and native.takes_tiles(work, queries, keys):
        sizes += native.cudnn_tensors(work, heads, kv_heads, queries, keys, split.is_whole(work))
    elif split.accelerated and not work.backward and (splits := key_splits(work.device, kv_heads, queries, keys)) > 1:
        sizes += [splits * heads * queries * size * width for width in (work.value_dim, 1)]
    return sizes


def _twin_tensors(work: Workload, heads: int, kv_heads: int, queries: int, keys: int) -> list[int]:
    size, width = work.sum_bytes, max(work.dim, work.value_dim)
    rows = min(queries, BLOCK_QUERIES)
    # Counted in buffers: blocks of scores with their masks, then per-query and per-key vectors.
    score_blocks = (5 if work.backward else 3) + 5 * work.dropout
    query_blocks = 7 if work.backward else 6
    key_blocks = (2 if work.backward else 1) * (1 + 2 * (work.dtype.itemsize < size))
    return [
        *[heads * rows * keys * size] * score_blocks,
        *[heads * rows * (width + 4) * size] * query_blocks,
        *[kv_heads * keys * (width + 4) * size] * key_blocks,
        heads * queries * size,
        MATMUL_WORKSPACE if work.device.type == "cuda" else 0,
    ]

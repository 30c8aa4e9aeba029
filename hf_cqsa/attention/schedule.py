"""Schedules: the tasks into which a call is cut, and the tiles that each task owns. They touch no tensor."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cqsa_kernels.attention import configs
from cqsa_kernels.dispatch import ceil_div
from hf_cqsa.attention.quorums import ChunkPair, quorum_tasks
from hf_cqsa.attention.workload import Workload


class Tile(NamedTuple):
    """A block of queries against a block of keys, for some batch rows and heads."""

    batch: range
    heads: range
    kv_heads: range
    queries: range
    keys: range


Task = list[Tile]
Region = tuple[range, range, range]  # batch rows, heads, tokens


@dataclass(frozen=True)
class Split:
    """How one pass is cut. Batch rows and KV heads form groups, and every group runs the same schedule."""

    rows: int
    kv_heads: int
    query_chunk: int
    key_chunk: int
    quorum_size: int | None = None  # None: rectangles, one tile a task, a query chunk after another
    depth: int = 1
    accelerated: bool = True  # spend workspace on cuDNN tiles and split-KV decode
    spills: bool = False  # unfinished sums wait on the host between tasks

    @classmethod
    def whole(cls, work: Workload, accelerated: bool = True) -> "Split":
        return cls(work.batch, work.kv_heads, work.n_queries, work.n_keys, accelerated=accelerated)

    def groups(self, work: Workload) -> int:
        return ceil_div(work.batch, self.rows) * ceil_div(work.kv_heads, self.kv_heads)

    def query_heads(self, work: Workload) -> int:
        """In a group, over all its batch rows."""
        return self.rows * self.kv_heads * (work.heads // work.kv_heads)

    def chunks(self, work: Workload) -> tuple[int, int]:
        return ceil_div(work.n_queries, self.query_chunk), ceil_div(work.n_keys, self.key_chunk)

    def is_one_tile(self, work: Workload) -> bool:
        return self.groups(work) == 1 and self.chunks(work) == (1, 1)

    def is_whole(self, work: Workload) -> bool:
        """Whether a single tile runs on the caller's tensors, with nothing staged."""
        return self.is_one_tile(work) and not (work.on_host or work.lse_on_host or work.ranks)

    def is_accurate(self, work: Workload) -> bool:
        """Whether every sum that the tensor cores keep is short enough."""
        if work.dtype.itemsize > 2 or not work.on_kernel:
            return True
        if work.backward:
            return max(self.key_chunk, self.query_chunk * work.heads // work.kv_heads) <= configs.LONGEST_SUM
        split_by_kernel = self.accelerated and self.query_chunk <= configs.PACKED_QUERIES
        return split_by_kernel or self.key_chunk <= configs.LONGEST_SUM

    def crosses_link(self, work: Workload) -> bool:
        """Whether the pass copies anything between host and device."""
        return work.on_host or work.lse_on_host or self.spills


def tasks(work: Workload, split: Split) -> Iterator[Task]:
    """Lazily, every task that has a tile within the mask's diagonal bounds."""
    for group in _groups(work, split):
        for pairs in _chunk_pairs(work, split):
            tiles = (
                Tile(*group, _run(query, split.query_chunk, work.n_queries), _run(key, split.key_chunk, work.n_keys))
                for query, key in pairs
            )
            if task := [tile for tile in tiles if _within_bounds(tile, work)]:
                yield task


def deal(tasks: Iterable[Task], work: Workload) -> list[list[Task]]:
    """For each rank, a run of tasks with an equal share of the scores, give or take a tile.

    A task at the end of a run is divided between the two ranks.
    """
    tiles = [(number, tile, scores_of(tile, work)) for number, task in enumerate(tasks) for tile in task]
    total, done = sum(scores for *_, scores in tiles), 0
    shares: list[list[tuple[int, Tile]]] = [[] for _ in range(max(work.ranks, 1))]
    for number, tile, scores in tiles:
        shares[(2 * done + scores) * len(shares) // (2 * total + 1)].append((number, tile))
        done += scores
    runs = (itertools.groupby(share, key=lambda each: each[0]) for share in shares)
    return [[[tile for _, tile in task] for _, task in run] for run in runs]


def scores_of(tile: Tile, work: Workload) -> int:
    return len(tile.batch) * len(tile.heads) * work.visible_pairs(tile.queries, tile.keys)


def imbalance(work: Workload, split: Split) -> float:
    """A bound on how far a rank's scores are from the mean, relative to it."""
    if work.ranks < 2:
        return 0.0
    heads = split.query_heads(work)
    tile = heads * split.query_chunk * min(split.key_chunk, work.upper - work.lower + 1)
    return tile * work.ranks / max(work.visible_scores(), 1)


def regions(work: Workload, split: Split) -> tuple[list[Region], list[Region]]:
    """Every chunk of queries and every chunk of keys, whether or not a tile reaches it."""
    groups = list(_groups(work, split))
    return (
        [(batch, heads, run) for batch, heads, _ in groups for run in _runs(work.n_queries, split.query_chunk)],
        [(batch, kv_heads, run) for batch, _, kv_heads in groups for run in _runs(work.n_keys, split.key_chunk)],
    )


def count_tasks(work: Workload, split: Split) -> int:
    """How many tasks the schedule has. Those of a quorum count even where the mask leaves them empty."""
    if split.quorum_size:
        return split.groups(work) * split.quorum_size**split.depth
    return split.groups(work) * count_tiles(work, split)


def count_tiles(work: Workload, split: Split) -> int:
    """The tiles of one group within the diagonal bounds, from a sample of rows where there are thousands."""
    query_chunks = split.chunks(work)[0]
    sample = range(0, query_chunks, ceil_div(query_chunks, 1024))
    return sum(len(_key_chunks(work, split, query)) for query in sample) * query_chunks // len(sample)


def _groups(work: Workload, split: Split) -> Iterator[tuple[range, range, range]]:
    shared = work.heads // work.kv_heads
    for batch in _runs(work.batch, split.rows):
        for kv_heads in _runs(work.kv_heads, split.kv_heads):
            yield batch, range(kv_heads.start * shared, kv_heads.stop * shared), kv_heads


def _chunk_pairs(work: Workload, split: Split) -> Iterator[list[ChunkPair]]:
    if split.quorum_size:
        return quorum_tasks(split.quorum_size, split.depth, split.chunks(work)[0])
    return ([(query, key)] for query in range(split.chunks(work)[0]) for key in _key_chunks(work, split, query))


def _key_chunks(work: Workload, split: Split, query_chunk: int) -> range:
    keys = work.reach(_run(query_chunk, split.query_chunk, work.n_queries))
    return range(keys.start // split.key_chunk, ceil_div(keys.stop, split.key_chunk)) if keys else range(0)


def _within_bounds(tile: Tile, work: Workload) -> bool:
    reach = work.reach(tile.queries)
    return max(reach.start, tile.keys.start) < min(reach.stop, tile.keys.stop)


def _run(index: int, size: int, length: int) -> range:
    return range(index * size, min((index + 1) * size, length))


def _runs(length: int, size: int) -> Iterator[range]:
    return (_run(index, size, length) for index in range(ceil_div(length, size)))

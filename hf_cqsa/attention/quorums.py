"""Cyclic quorum sets: tasks that between them own every pair of chunks exactly once."""

import itertools
from collections.abc import Iterator

from cqsa_kernels.dispatch import ceil_div

# Perfect difference sets: modulo the key, every non-zero residue is the difference of exactly one pair of members.
DIFFERENCE_SETS = {
    3: (0, 1),
    7: (0, 1, 3),
    13: (0, 1, 3, 9),
    21: (0, 1, 4, 14, 16),
    31: (0, 1, 3, 8, 12, 18),
    57: (0, 1, 3, 13, 32, 36, 43, 52),
    73: (0, 1, 3, 7, 15, 31, 36, 54, 63),
    91: (0, 1, 3, 9, 27, 49, 56, 61, 77, 81),
    133: (0, 1, 3, 12, 20, 34, 38, 81, 88, 94, 104, 109),
}

ChunkPair = tuple[int, int]  # a query chunk and a key chunk


def owned_pairs(size: int, task: int) -> list[ChunkPair]:
    """Every pair of different chunks in the task's quorum, and the task's own diagonal."""
    quorum = [(task + step) % size for step in DIFFERENCE_SETS[size]]
    return [(task, task), *itertools.permutations(quorum, 2)]


def quorum_tasks(size: int, depth: int, chunks: int) -> Iterator[list[ChunkPair]]:
    """The size**depth tasks over size**depth chunks, one at a time. Only the first `chunks` hold tokens.

    Each further level cuts every chunk into `size` again, and divides each task's pairs by the same quorums.
    """
    if depth == 0:
        yield [(0, 0)]
        return
    owned = [owned_pairs(size, task) for task in range(size)]
    for outer in quorum_tasks(size, depth - 1, ceil_div(chunks, size)):
        for inner in owned:
            pairs = ((query * size + i, key * size + j) for query, key in outer for i, j in inner)
            if task := [pair for pair in pairs if max(pair) < chunks]:
                yield task


def chunks_held(size: int, depth: int) -> int:
    return len(DIFFERENCE_SETS[size]) ** depth

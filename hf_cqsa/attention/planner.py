"""Chooses how to cut a pass so that it fits its budget."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cqsa_kernels.attention.configs import LONGEST_SUM
from cqsa_kernels.dispatch import ceil_div
from hf_cqsa.attention import memory, schedule, timing
from hf_cqsa.attention.quorums import DIFFERENCE_SETS
from hf_cqsa.attention.schedule import Split, Task
from hf_cqsa.attention.workload import Workload

MIN_CHUNK = 16
CHUNK_ALIGNMENT = 128
MAX_DEPTH = 4
# With every rank this close to the mean, no two differ by a tenth.
MAX_IMBALANCE = 0.045
# Without a budget, tiles that store their scores get this much: larger ones are no faster.
CPU_SCORE_BYTES, GPU_SCORE_BYTES = 64 * memory.MIB, 1024 * memory.MIB

Cut = tuple[int, int, int | None, int]  # query chunk, key chunk, quorum size, depth


class Limits(NamedTuple):
    """What the caller asks of a plan. None leaves the choice to the planner."""

    budget: int | None = None
    schedule: str | None = None
    quorum_size: int | None = None
    depth: int | None = None


@dataclass(frozen=True)
class PassPlan:
    """The plan of a forward or a backward pass."""

    work: Workload
    split: Split

    @functools.cached_property
    def num_tasks(self) -> int:
        return schedule.count_tasks(self.work, self.split)

    @functools.cached_property
    def peak_device_bytes(self) -> int:
        return memory.device_bytes(self.work, self.split)

    @functools.cached_property
    def host_bytes(self) -> int:
        return memory.host_bytes(self.work, self.split)

    @functools.cached_property
    def estimated_seconds(self) -> float:
        return timing.seconds(self.work, self.split)

    def tasks(self) -> Iterator[Task]:
        return schedule.tasks(self.work, self.split)

    def shares(self) -> list[list[Task]]:
        return schedule.deal(self.tasks(), self.work)

    def __str__(self) -> str:
        work, split = self.work, self.split
        kind = "one tile" if split.chunks(work) == (1, 1) else "rectangles"
        if split.quorum_size:
            kind = f"CQS of size {split.quorum_size} and depth {split.depth}"
        where = f"{work.ranks} rank(s) of {work.device.type}" if work.ranks else work.device
        return (
            f"{'backward' if work.backward else 'forward'} on {where}: {self.num_tasks:,} task(s), "
            f"{kind} for each of {split.groups(work):,} group(s) of batch rows and heads\n"
            f"  tiles of {split.query_chunk:,} queries x {split.key_chunk:,} keys\n"
            f"  {self.peak_device_bytes / memory.MIB:,.2f} MiB of working memory, "
            f"{self.host_bytes / memory.MIB:,.2f} MiB more on the host, about {self.estimated_seconds:.3g} s"
        )


@dataclass(frozen=True)
class Plan:
    """What `attention` would do. The figures cover the backward pass too, if the inputs require gradients.

    With a group, memory and time are those of each rank.
    """

    forward: PassPlan
    backward: PassPlan | None

    @property
    def num_tasks(self) -> int:
        """Tasks of the forward pass."""
        return self.forward.num_tasks

    @property
    def peak_device_bytes(self) -> int:
        return max(each.peak_device_bytes for each in self._passes())

    @property
    def host_bytes(self) -> int:
        return max(each.host_bytes for each in self._passes())

    @property
    def estimated_seconds(self) -> float:
        return sum(each.estimated_seconds for each in self._passes())

    def tasks(self) -> Iterator[Task]:
        """The forward pass's tasks, lazily; each is a list of tiles."""
        return self.forward.tasks()

    def shares(self) -> list[list[Task]]:
        """Those tasks, as they are dealt to the ranks of a group."""
        return self.forward.shares()

    def _passes(self) -> list[PassPlan]:
        return [self.forward] if self.backward is None else [self.forward, self.backward]

    def __repr__(self) -> str:
        return "\n".join(map(str, self._passes()))


class BudgetTooSmallError(ValueError):
    def __init__(self, budget: int, minimum: int) -> None:
        super().__init__(budget, minimum)  # so that it can be pickled
        self.budget, self.minimum = budget, minimum

    def __str__(self) -> str:
        return (
            f"A memory budget of {self.budget:,} bytes holds no tile of this attention call. "
            f"Raise it to the minimum of {self.minimum} bytes, or more."
        )


def plan_forward(work: Workload, limits: Limits) -> PassPlan:
    """Also settles where the log-sum-exp waits, and refuses a budget that the backward pass could not keep."""
    if work.differentiable and limits.budget is not None:
        work = _place_lse(work, limits)
    return plan_pass(work, limits)


def plan_pass(work: Workload, limits: Limits) -> PassPlan:
    if limits.budget is not None:
        return _plan(work, limits)
    if work.stores_scores:
        room = GPU_SCORE_BYTES if work.device.type == "cuda" else CPU_SCORE_BYTES
        whole = Split.whole(work)
        if memory.device_bytes(work, whole) > room or limits != Limits():
            room += _minimum(work, limits)
    elif not work.on_host and limits == Limits() and Split.whole(work).is_accurate(work):
        # The kernel needs next to nothing here. Asking the driver what is free would cost more than a short call.
        return PassPlan(work, Split.whole(work))
    else:
        room = max(free_budget(work.device), _minimum(work, limits))
    return _plan(work, limits._replace(budget=room))


def plan_smaller(plan: PassPlan, limits: Limits) -> PassPlan | None:
    """A plan for half the memory of one that ran out, or None if there is no smaller one."""
    minimum = _minimum(plan.work, limits)
    if plan.peak_device_bytes <= minimum:
        return None
    return _plan(plan.work, limits._replace(budget=max(plan.peak_device_bytes // 2, minimum)))


def free_budget(device: torch.device) -> int:
    """Up to half of the free memory, as a power of two so that plans repeat."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 32 * 1024 * memory.MIB
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return 1 << max(free.bit_length() - 2, 0)


@functools.lru_cache(maxsize=256)
def _place_lse(work: Workload, limits: Limits) -> Workload:
    assert limits.budget is not None
    if memory.device_bytes(work._replace(backward=True), Split.whole(work, False)) <= limits.budget:
        return work
    lean = work._replace(lse_on_host=work.device.type == "cuda")
    minimum = max(_minimum(lean._replace(backward=backward), limits) for backward in (False, True))
    if limits.budget < minimum:
        raise BudgetTooSmallError(limits.budget, minimum)
    return work if 2 * work.lse_bytes <= limits.budget - minimum else lean


@functools.lru_cache(maxsize=256)
def _minimum(work: Workload, limits: Limits) -> int:
    # Memory grows with the group, so the smallest one has the minimum.
    splits = list(itertools.chain.from_iterable(_families(work, limits, [(1, 1)])))
    if not splits:
        raise ValueError(
            f"This quorum_size and depth leave chunks too long to sum accurately in {work.dtype}: a chunk may have "
            f"{LONGEST_SUM:,} tokens, and with gradients that many over the {work.heads // work.kv_heads} head(s) "
            "that share a KV head. Raise one of the two, or leave them to the planner."
        )
    return min(memory.device_bytes(work, split) for split in splits)


@functools.lru_cache(maxsize=256)
def _plan(work: Workload, limits: Limits) -> PassPlan:
    assert limits.budget is not None
    groups = [(rows, work.kv_heads) for rows in _halvings(work.batch, 1)]
    groups += [(1, kv_heads) for kv_heads in _halvings(work.kv_heads, 1)[1:]]
    families = _families(work, limits, groups)
    if work.on_host or work.ranks:
        # It takes several tasks to hide copies behind compute, or to occupy ranks, so even what fits must compete.
        families = [itertools.chain.from_iterable(families)]

    def cost(split: Split) -> tuple[float, float]:
        return max(schedule.imbalance(work, split), MAX_IMBALANCE), timing.seconds(work, split)

    for family in families:
        fitting = [split for split in family if memory.device_bytes(work, split) <= limits.budget]
        if fitting:
            return PassPlan(work, min(fitting, key=cost))
    raise BudgetTooSmallError(limits.budget, _minimum(work, limits))


def _families(work: Workload, limits: Limits, groups: list[tuple[int, int]]) -> list[Iterator[Split]]:
    """The splits that the caller allows, most wanted first: whole heads cost no extra traffic; then quorums."""
    on_gpu = work.device.type == "cuda"
    accelerations = (True, False) if work.on_kernel else (False,)

    def splits(cuts: list[Cut], may_spill: bool) -> Iterator[Split]:
        options = itertools.product(groups, cuts, accelerations, (False, True) if may_spill else (False,))
        every = (Split(rows, heads, *cut, fast, spills) for (rows, heads), cut, fast, spills in options)
        return (split for split in every if split.is_accurate(work))

    heads = splits([(work.n_queries, work.n_keys, None, 1)], may_spill=False)
    quorums = splits(_quorum_cuts(work, limits), on_gpu)
    rectangles = splits(_rectangle_cuts(work), on_gpu and work.backward)
    if limits.schedule == "cqs":
        return [quorums]
    return [heads, rectangles] if limits.schedule == "rectangles" else [heads, quorums, rectangles]


def _quorum_cuts(work: Workload, limits: Limits) -> list[Cut]:
    if work.n_queries != work.n_keys:
        return []
    sizes = [limits.quorum_size] if limits.quorum_size else list(DIFFERENCE_SETS)
    depths = [limits.depth] if limits.depth else list(range(1, MAX_DEPTH + 1))
    cuts: list[Cut] = []
    for size, depth in itertools.product(sizes, depths):
        chunk = _aligned(ceil_div(work.n_queries, size**depth))
        # What the caller pinned runs however small its chunks are.
        if chunk >= MIN_CHUNK or (limits.schedule == "cqs" and not cuts):
            cuts.append((chunk, chunk, size, depth))
    return cuts


def _rectangle_cuts(work: Workload) -> list[Cut]:
    """Squares, which keep a causal diagonal plain, and strips that span all queries or all keys."""
    cuts: dict[Cut, None] = {}
    for side in map(_aligned, _halvings(max(work.n_queries, work.n_keys), MIN_CHUNK)):
        queries, keys = min(side, work.n_queries), min(side, work.n_keys)
        for shape in ((queries, keys), (queries, work.n_keys), (work.n_queries, keys)):
            cuts[*shape, None, 1] = None
    return list(cuts)


def _aligned(chunk: int) -> int:
    return ceil_div(chunk, CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT if chunk > 8 * CHUNK_ALIGNMENT else chunk


def _halvings(size: int, floor: int) -> list[int]:
    sizes = [size]
    while sizes[-1] > floor:
        sizes.append(max(ceil_div(sizes[-1], 2), floor))
    return sizes

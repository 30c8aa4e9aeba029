"""Brings the chunks that a task needs to the computing device, and its results back, while other tasks compute."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cqsa.attention.schedule import Region, Task, Tile
from hf_cqsa.attention.transfer import Link


def cut(tensor: Tensor, region: Iterable[range]) -> Tensor:
    """The part of `tensor` in `region`. Axes of size 1 broadcast, and stay whole."""
    parts = zip(region, tensor.shape, strict=False)
    return tensor[tuple(slice(part.start, part.stop) if size > 1 else slice(None) for part, size in parts)]


class Sum(NamedTuple):
    """A result to which tiles add."""

    result: Tensor | None  # None if it is needed only while its chunk is being summed
    dtype: torch.dtype  # to sum in
    width: tuple[int, ...]  # its shape beyond the token axis
    initial: Tensor | float = 0.0

    def reset(self, buffer: Tensor, region: Region) -> Tensor:
        if isinstance(self.initial, Tensor):
            return buffer.copy_(cut(self.initial, region))
        return buffer.fill_(self.initial)


class Departure(NamedTuple):
    copies: list[tuple[Tensor, Tensor]]  # from the device to the host
    # Uploads belong to another stream's pool, so they are held until the work that reads them is done.
    held: list[Tensor]


class Lane:
    """The inputs and results that are cut along one side, queries or keys."""

    def __init__(
        self, region_of: Callable[[Tile], Region], reads: list[Tensor], sums: list[Sum], device: torch.device
    ) -> None:
        self.region_of, self.reads, self.sums, self.device = region_of, reads, sums, device
        self.inputs: dict[Region, list[Tensor]] = {}
        self.running: dict[Region, list[Tensor]] = {}
        self.spilled: dict[Region, list[Tensor]] = {}

    def regions(self, task: Task) -> dict[Region, None]:
        return dict.fromkeys(map(self.region_of, task))

    def arrive(self, region: Region, link: Link | None) -> None:
        def near(tensor: Tensor) -> Tensor:
            return tensor if link is None or tensor.device == self.device else link.upload(tensor)

        if region not in self.inputs:
            self.inputs[region] = [near(cut(tensor, region)) for tensor in self.reads]
        if region in self.spilled:
            self.running[region] = [near(tensor) for tensor in self.spilled.pop(region)]

    def operands(self, tile: Tile) -> list[Tensor]:
        region = self.region_of(tile)
        if region not in self.running:
            self.running[region] = [each.reset(self._buffer(each, region), region) for each in self.sums]
        return self.inputs[region] + self.running[region]

    def leave(self, region: Region, finished: bool, spill: bool, departure: Departure) -> None:
        departure.held.extend(self.inputs.pop(region))
        if not (finished or spill):
            return
        buffers = self.running.pop(region)
        departure.held.extend(buffers)
        if not finished:
            self.spilled[region] = []
        for each, buffer in zip(self.sums, buffers, strict=True):
            if not finished:
                waiting = buffer if self._in_place(each) else torch.empty_like(buffer, device="cpu")
                self.spilled[region].append(waiting)
                if waiting is not buffer:
                    departure.copies.append((buffer, waiting))
            elif each.result is not None and each.result.device != self.device:
                departure.copies.append((buffer.to(each.result.dtype), cut(each.result, region)))
            elif each.result is not None and not self._in_place(each):
                cut(each.result, region).copy_(buffer)

    def fill(self, region: Region) -> None:
        """Write the results of a chunk that the mask hides from every tile."""
        for each in self.sums:
            if each.result is not None:
                each.reset(cut(each.result, region), region)

    def _in_place(self, each: Sum) -> bool:
        return each.result is not None and each.result.device == self.device and each.result.dtype == each.dtype

    def _buffer(self, each: Sum, region: Region) -> Tensor:
        if each.result is not None and self._in_place(each):
            return cut(each.result, region)
        return torch.empty(*map(len, region), *each.width, dtype=each.dtype, device=self.device)


def run_tasks(
    tasks: list[Task],
    lanes: tuple[Lane, Lane],
    compute: Callable[..., None],
    link: Link | None,
    spill: bool,
    advance: Callable[[], object],
) -> None:
    """Call `compute(tile, *query operands, *key operands)` for every tile.

    Once a task is queued, the host unloads the task before it and loads the task after it.
    """
    last_use = [{region: index for index, task in enumerate(tasks) for region in lane.regions(task)} for lane in lanes]

    def arrive(task: Task) -> None:
        for lane in lanes:
            for region in lane.regions(task):
                lane.arrive(region, link)

    def leave(index: int, task: Task, following: Task) -> Departure:
        departure = Departure([], [])
        for lane, last in zip(lanes, last_use, strict=True):
            staying = lane.regions(following)
            for region in itertools.filterfalse(staying.__contains__, lane.regions(task)):
                lane.leave(region, last[region] == index, spill, departure)
        return departure

    leaving: list[tuple[torch.cuda.Event, Departure]] = []

    def unload() -> None:
        assert link is not None
        done, departure = leaving.pop(0)
        done.synchronize()
        link.download(departure.copies)

    arrive(tasks[0] if tasks else [])
    for index, (task, following) in enumerate(itertools.pairwise([*tasks, []])):
        if link is not None:
            link.await_uploads()
        for tile in task:
            compute(tile, *lanes[0].operands(tile), *lanes[1].operands(tile))
        departure = leave(index, task, following)
        if link is not None:
            leaving.append((link.mark(), departure))
        del departure
        if len(leaving) > 1:
            unload()
        arrive(following)
        advance()
    if leaving:
        unload()

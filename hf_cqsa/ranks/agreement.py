"""Lets ranks compare notes before they exchange tensors, so that a mistake on one is an error on all."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from cqsa_kernels.dispatch import launching_on


class RankError(RuntimeError):
    """Another rank has failed, or is not making the same call."""


class _Report(NamedTuple):
    rank: int
    step: str
    offers: list[Any]
    failure: str | None = None
    out_of_memory: bool = False


def device_of(values: Iterable[Any]) -> torch.device:
    """That of the first tensor on a GPU, if there is one. The values need not have been checked."""
    return next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), torch.device("cpu"))


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@contextlib.contextmanager
def together(step: str, *groups: ProcessGroup, device: torch.device) -> Iterator[list[Any]]:
    """All ranks leave this block, or all raise. The list then holds what every rank has put into it.

    Several groups are the axes of a mesh. If every failure is an OutOfMemoryError, that is what all ranks raise.
    `device` is that of this rank's tensors.
    """
    offers: list[Any] = []
    try:
        yield offers
    except Exception as error:
        out_of_memory = isinstance(error, torch.OutOfMemoryError)
        reports = _gathered(_Report(dist.get_rank(), step, [], repr(error), out_of_memory), groups, device)
        if out_of_memory:
            _raise_for([report for report in reports if not report.out_of_memory], step)
        raise
    reports = _gathered(_Report(dist.get_rank(), step, offers), groups, device)
    _raise_for(reports, step)
    offers[:] = [offer for report in reports for offer in report.offers]


def require_same(
    descriptions: Sequence[dict[str, Any]], remedy: str, same: Callable[[Any, Any], bool] = lambda a, b: a == b
) -> None:
    """`descriptions` has one entry for each rank."""
    for rank, description in enumerate(descriptions):
        for name, first in descriptions[0].items():
            if not same(first, value := description.get(name)):
                values = "" if isinstance(value, torch.Tensor) else f" ({first} and {value})"
                raise ValueError(f"Ranks 0 and {rank} of the group disagree on {name}{values}. {remedy}")


def _gathered(report: _Report, groups: Sequence[ProcessGroup], device: torch.device) -> list[_Report]:
    reports = [report]
    for group in groups:
        lists: list[Any] = [None] * group.size()
        with launching_on(device):  # NCCL sends objects through the current device
            dist.all_gather_object(lists, reports, group)
        reports = [each for part in lists for each in part]
    return reports


def _raise_for(reports: list[_Report], step: str) -> None:
    for report in sorted(reports, key=lambda report: report.out_of_memory):
        if report.step != step:
            raise RankError(
                f"This rank is at {step} and rank {report.rank} at {report.step}. All must make the same calls."
            )
        if report.failure is not None:
            kind = torch.OutOfMemoryError if report.out_of_memory else RankError
            raise kind(f"Rank {report.rank} failed in {step}: {report.failure}")

"""Which stretches of a sequence each rank holds, and the two exchanges between ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class Stretches:
    """A sequence in stretches of equal length.

    If `paired`, rank r holds the r-th from the start and the r-th from the end, which evens out causal attention.
    """

    def __init__(self, group: ProcessGroup, paired: bool = True, tokens: int | None = None) -> None:
        self.group, self.per_rank = group, 1 + paired
        self.tokens = tokens  # of one rank, if known
        self.count = self.per_rank * group.size()
        held = [[rank, self.count - 1 - rank][: self.per_rank] for rank in range(group.size())]
        self.own = held[group.rank()]
        self.order = [stretch for each in held for stretch in each]  # as `collect` stacks them
        self.places = sorted(range(self.count), key=self.order.__getitem__)  # the inverse

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of [batch, tokens, ...]."""
        stretches = whole.chunk(self.count, 1)
        return torch.cat([stretches[each] for each in self.own], 1)

    def join(self, part: Tensor) -> Tensor:
        """The inverse of `cut`, from all ranks' parts."""
        collected = self.collect(self.stacked(part)).unbind()
        return torch.cat([collected[place] for place in self.places], 1)

    def stacked(self, part: Tensor) -> Tensor:
        """[batch, tokens, ...] as [own stretches, batch, length, ...]."""
        return part.unflatten(1, (self.per_rank, -1)).transpose(0, 1)

    def collect(self, own: Tensor) -> Tensor:
        """[own stretches, ...] from each rank, as [all stretches, ...] on every rank."""
        return _Exchange.apply(own, self._all_gather, self._reduce_scatter)

    def deliver(self, each: Tensor) -> Tensor:
        """[all stretches, ...] from each rank, summed into [own stretches, ...] on the rank that holds them."""
        return _Exchange.apply(each, self._reduce_scatter, self._all_gather)

    def _all_gather(self, own: Tensor) -> Tensor:
        collected = own.new_empty(self.count, *own.shape[1:])
        dist.all_gather(list(collected.split(self.per_rank)), own.contiguous(), self.group)
        return collected

    def _reduce_scatter(self, each: Tensor) -> Tensor:
        own = each.new_empty(self.per_rank, *each.shape[1:])
        dist.reduce_scatter(own, list(each.contiguous().split(self.per_rank)), group=self.group)
        return own


class _Exchange(torch.autograd.Function):
    """Each of the two collectives is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None

"""Keeps ranks with different numbers of segments in step over the weights that they share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from hf_cqsa.streaming.shards import ShardedWeights


class Rounds(NamedTuple):
    """What covers every rank's plan."""

    segments: int
    kept: int  # the last ones, which no rank runs again


class Timetable:
    """A sweep's collectives, in the one order in which all ranks make them.

    Each rank needs only some of them. It takes part in the others too, on its way to the next that it needs.
    """

    def __init__(self, layers: list["ShardedWeights"], rounds: Rounds, backward: bool) -> None:
        self.entries = _entries(layers, rounds, backward)

    def gather(self, layer: "ShardedWeights") -> list[Tensor]:
        self._serve_until((layer, False))
        return layer.gather()

    def reduce(self, layer: "ShardedWeights", gradients: tuple[Tensor, ...]) -> None:
        self._serve_until((layer, True))
        layer.reduce(gradients)

    def finish(self) -> None:
        self._serve_until(None)

    @torch.no_grad()
    def _serve_until(self, wanted: tuple["ShardedWeights", bool] | None) -> None:
        for layer, reduces in self.entries:
            if (layer, reduces) == wanted:
                return
            if reduces:
                layer.reduce(None)
            else:
                layer.gather()
        if wanted is not None:
            raise RuntimeError("A sharded layer ran out of turn in a streamed call. Run each layer once, in order.")


def _entries(layers: list["ShardedWeights"], rounds: Rounds, backward: bool) -> Iterator[tuple["ShardedWeights", bool]]:
    """Each is a layer, and whether its gradients are reduced or its weights gathered."""
    for index in range(rounds.segments):
        if not backward or index >= rounds.kept:
            yield from ((layer, False) for layer in layers)
        if backward:
            yield from ((layer, reduces) for layer in reversed(layers) for reduces in (False, True))

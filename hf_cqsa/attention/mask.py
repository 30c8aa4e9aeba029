"""Masks described in O(tokens) memory, and the part of one that a tile sees."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cqsa_kernels.attention.rule import BATCH_STEP, HEAD_STEP, UNBOUNDED, ScoreRule
from hf_cqsa.attention.schedule import Task, Tile
from hf_cqsa.attention.staging import cut

# Gives the boolean block [rows, 1, queries, keys] of a mask that has no shorter description.
BlockFunction = Callable[[range, range, range], Tensor]
# The masks that have been built whole from one description. The layers of a forward pass share them.
BuiltMasks = dict[tuple, Tensor]


class Mask(NamedTuple):
    """The conditions of a ScoreRule that a whole call shares, and a function for whatever they cannot say."""

    lower: int = -UNBOUNDED
    upper: int = UNBOUNDED
    spans: Tensor | None = None
    allowed: Tensor | None = None
    blocks: BlockFunction | None = None


def window_bounds(offset: int, window: int | None) -> tuple[int, int]:
    """`lower` and `upper` for keys nearer than `window`, if the first query lies at key `offset`."""
    if window is None:
        return -UNBOUNDED, UNBOUNDED
    return max(offset - window + 1, -UNBOUNDED), min(offset + window - 1, UNBOUNDED)


def make_spans(bands: list[tuple[Tensor, Tensor]], batch: int, n_queries: int) -> Tensor:
    """A ScoreRule's spans, from each band's starts and stops, which broadcast to [batch, queries]."""
    # Not `stack`: on a GPU, torch 2.11's compiler fails to fuse one with clamped positions.
    spans = bands[0][0].new_empty(2, batch, len(bands), n_queries, dtype=torch.int32)
    for index, (starts, stops) in enumerate(bands):
        spans[0, :, index], spans[1, :, index] = starts, stops
    return spans


def document_bounds(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of [batch, tokens], where its run of equal ids starts and stops."""
    runs = torch.nn.functional.pad(ids[:, 1:] != ids[:, :-1], (1, 0)).cumsum(1, dtype=torch.int32)
    return torch.searchsorted(runs, runs, out_int32=True), torch.searchsorted(runs, runs, right=True, out_int32=True)


def tile_rule(rule: ScoreRule, blocks: BlockFunction | None, tile: Tile, device: torch.device) -> ScoreRule:
    """The call's rule in the tile's own coordinates, on the computing device."""
    region = (tile.batch, tile.heads, tile.queries, tile.keys)
    allowed, bias = (None if dense is None else cut(dense, region).to(device) for dense in (rule.allowed, rule.bias))
    if blocks is not None:
        block = blocks(tile.batch, tile.queries, tile.keys).to(device)
        allowed = block if allowed is None else block & allowed
    spans, seeds = rule.spans, rule.seeds
    if spans is not None:
        spans = spans[:, tile.batch.start : tile.batch.stop, :, tile.queries.start : tile.queries.stop]
        spans = (spans.to(device) - tile.keys.start).contiguous()
    if seeds is not None:
        first_row = tile.batch.start * BATCH_STEP + tile.heads.start * HEAD_STEP + tile.queries.start
        seeds = seeds.to(device) + torch.tensor([first_row, tile.keys.start], device=device)
    shift = tile.queries.start - tile.keys.start
    return rule._replace(
        lower=rule.lower + shift, upper=rule.upper + shift, spans=spans, allowed=allowed, bias=bias, seeds=seeds
    )


def without_hidden_tiles(tasks: list[Task], spans: Tensor | None) -> list[Task]:
    """Drop the tiles that no span reaches, so that their chunks are never loaded."""
    if spans is None or all(len(task[0].queries) == spans.shape[3] and len(task) == 1 for task in tasks):
        return tasks
    bounds = spans.cpu()
    reaches: dict[tuple[range, range], list[tuple[int, int]]] = {}

    def visible(tile: Tile) -> bool:
        if (tile.batch, tile.queries) not in reaches:
            # Spans never move backwards, so a chunk's first and last queries bound them.
            rows = bounds[:, tile.batch.start : tile.batch.stop]
            starts, stops = rows[0, ..., tile.queries[0]].flatten(), rows[1, ..., tile.queries[-1]].flatten()
            reaches[tile.batch, tile.queries] = list(zip(starts.tolist(), stops.tolist(), strict=True))
        reach = reaches[tile.batch, tile.queries]
        return any(max(start, tile.keys.start) < min(stop, tile.keys.stop) for start, stop in reach)

    return [kept for task in tasks if (kept := list(filter(visible, task)))]


def as_broadcastable(name: str, x: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """`x` with as many axes as `shape`, to which it must broadcast."""
    padded = x if x.dim() == len(shape) else x[(None,) * (len(shape) - x.dim())]
    if padded.dim() != len(shape) or any(size not in (1, full) for size, full in zip(padded.shape, shape, strict=True)):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}; got shape {tuple(x.shape)}.")
    if x.device != device:
        raise ValueError(f"{name} must be on {device} with q, k and v; got {x.device}.")
    return padded


def split_dense_mask(dense: Tensor | None, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A caller's mask as a ScoreRule's `allowed` or as its `bias`."""
    if dense is None:
        return None, None
    if dense.dtype != torch.bool and not dense.is_floating_point():
        raise TypeError(f"An attention mask must be boolean or floating point; got {dense.dtype}. Use mask.bool().")
    dense = as_broadcastable("The attention mask", dense, (*q.shape[:3], k.shape[2]), q.device)
    if 0 in dense.stride() and not dense.requires_grad:
        # An expanded mask would be copied, and counted, at its full size.
        dense = dense[tuple(slice(None) if stride else slice(1) for stride in dense.stride())]
    return (dense, None) if dense.dtype == torch.bool else (None, dense)

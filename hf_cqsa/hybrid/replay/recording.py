"""CUDA graphs with gaps, in which work whose shapes change from step to step runs as usual."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


@functools.cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    # cuBLAS keeps a workspace for every stream that it has seen, so all recordings share these two.
    # The second carries the longer branch, so it goes first.
    return torch.cuda.Stream(device), torch.cuda.Stream(device, priority=-1)


class Recording:
    """Capturing runs nothing. A replay reads and writes the very tensors that the capture saw."""

    def __init__(self, device: torch.device, pool: Any = None) -> None:
        self.device, self.nbytes, self.pool = device, 0, pool or torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.gaps: list[tuple[Callable[..., tuple], tuple[Tensor, ...]]] = []

    def capture(self, function: Callable[[], Result]) -> Result:
        """One at a time; within `generate`, under `others_paused`."""
        with torch.cuda.stream(_streams(self.device)[0]), _uncached_casts(), _no_collection():
            # Nothing can be freed during a capture, and the pools of dropped graphs are freed only by this.
            torch.cuda.empty_cache()
            _anchor_workspaces(self.device)
            reserved = torch.cuda.memory_reserved(self.device)
            self._begin()
            try:
                return function()
            finally:
                self.graphs[-1].capture_end()
                self.nbytes = max(torch.cuda.memory_reserved(self.device) - reserved, 0)

    def gap(self, function: Callable[..., tuple], *results: Tensor) -> tuple[Tensor, ...]:
        """Call `function` at this point of each replay, with the replay's keywords, and put its results in these."""
        self.graphs[-1].capture_end()
        self.gaps.append((function, results))
        self._begin()
        return results

    def side_by_side(self, first: Callable[[], Tensor], second: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """Two independent branches, so that the small kernels of one hide behind the products of the other."""
        main, side = _streams(self.device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                result = second()
            return first(), result
        finally:
            main.wait_stream(side)

    def replay(self, **keywords: Any) -> None:
        for graph, (function, results) in zip(self.graphs, self.gaps, strict=False):
            graph.replay()
            for result, value in zip(results, function(**keywords), strict=False):
                result.copy_(value)
        self.graphs[-1].replay()

    def _begin(self) -> None:
        # It claims the generator's state to its end, and threads that do not pause could not sample. It gets a copy.
        generator = torch.cuda.default_generators[self.device.index]
        shared = generator.graphsafe_get_state()
        self.graphs.append(torch.cuda.CUDAGraph())
        generator.graphsafe_set_state(generator.clone_state())
        try:
            self.graphs[-1].capture_begin(self.pool, capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(shared)


@functools.cache
def _anchor(device: torch.device) -> torch.cuda.MemPool:
    with torch.cuda.device(device):
        return torch.cuda.MemPool()


def _anchor_workspaces(device: torch.device) -> None:
    """Have cuBLAS take its workspaces from a pool that is never freed.

    Graphs keep their addresses, while PyTorch drops them whenever it destroys a graph or compiles one.
    """
    for stream in _streams(device):
        with torch.cuda.stream(stream), torch.autocast("cuda", enabled=False):
            x, out = torch.zeros(2, 16, 16, dtype=torch.float16, device=device)
            with torch.cuda.use_mem_pool(_anchor(device), device):
                torch.mm(x, x, out=out)
                torch.addmm(x[0], x, x, out=out)


def _uncached_casts() -> torch.autocast:
    """Autocast frees its cached weights when its block ends, and a graph may outlive that."""
    return torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

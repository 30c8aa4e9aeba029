"""Copies between host and device on side streams, through a small ring of pinned buffers."""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

SLOT_BYTES = 2**24  # a power of two, which is what the pinned allocator rounds up to
SLOTS = 4
RING_BYTES = SLOTS * SLOT_BYTES

_streams: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.Stream]] = {}


def copy_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """For uploads and downloads. Every stream has its own pool of cached memory, so all calls share these two."""
    # functools.cache could give two first callers different pairs, and one would then wait on the wrong stream.
    return _streams.get(device) or _streams.setdefault(device, (torch.cuda.Stream(device), torch.cuda.Stream(device)))


class Link:
    """The copies of one pass. They block the calling thread, never the stream that computes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.compute = torch.cuda.current_stream(device)
        self.uploads, self.downloads = copy_streams(device)
        self.ring: deque[tuple[Tensor, torch.cuda.Event]] = deque()
        # The caller may still be filling pinned inputs from this stream.
        self.compute.synchronize()

    def upload(self, source: Tensor) -> Tensor:
        """A contiguous device copy, valid after `await_uploads`. Keep it until the work that reads it is done."""
        with torch.cuda.stream(self.uploads):
            target = torch.empty(source.shape, dtype=source.dtype, device=self.device)
            direct = source.is_pinned() and source[0, 0].is_contiguous()
            for near, far in _pieces(target, source, direct):
                if direct:
                    near.copy_(far, non_blocking=True)
                else:
                    slot, idle = self._next_slot(near)
                    near.copy_(slot.copy_(far), non_blocking=True)
                    idle.record(self.uploads)
        return target

    def await_uploads(self) -> None:
        self.compute.wait_stream(self.uploads)

    def mark(self) -> torch.cuda.Event:
        """An event for all the work queued on the computing stream so far."""
        return self.compute.record_event()

    def download(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        """Copy finished, contiguous device tensors into host tensors."""
        arriving: deque[tuple[Tensor, torch.cuda.Event, Tensor]] = deque()

        def unload() -> None:
            slot, filled, far = arriving.popleft()
            filled.synchronize()
            far.copy_(slot)

        with torch.cuda.stream(self.downloads):
            for source, target in copies:
                for near, far in _pieces(source, target, direct=False):
                    if len(arriving) == SLOTS:
                        unload()
                    slot, filled = self._next_slot(near)
                    slot.copy_(near, non_blocking=True)
                    filled.record(self.downloads)
                    arriving.append((slot, filled, far))
        while arriving:
            unload()

    def drain(self) -> None:
        for stream in (self.uploads, self.compute, self.downloads):
            stream.synchronize()

    def _next_slot(self, like: Tensor) -> tuple[Tensor, torch.cuda.Event]:
        if len(self.ring) < SLOTS:
            self.ring.append((torch.empty(SLOT_BYTES, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()))
        else:
            self.ring.rotate(-1)
        buffer, idle = self.ring[-1]
        idle.synchronize()
        return buffer[: like.nbytes].view(like.dtype).view(like.shape), idle


def _pieces(near: Tensor, far: Tensor, direct: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching parts, cut on leading axes until the host part is contiguous (`direct`) or fits a slot."""
    if far.is_contiguous() if direct else near.nbytes <= SLOT_BYTES:
        yield near, far
    elif len(near) == 1:
        yield from _pieces(near[0], far[0], direct)
    else:
        step = 1 if direct else max(1, SLOT_BYTES // near[0].nbytes)
        for parts in zip(near.split(step), far.split(step), strict=True):
            yield from _pieces(*parts, direct)

"""Tensors that wait in host memory, and the copies that bring them back while the device computes."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cqsa_kernels.dispatch import ceil_div
from hf_cqsa.attention.transfer import copy_streams

# The pinned allocator rounds up to a power of two, so tensors are cut from slabs of such a size.
TENSORS_A_SLAB, LARGEST_SLAB, ALIGNMENT = 8, 2**30, 512


class _PinnedSlabs:
    """PyTorch keeps freed pinned memory for reuse, and its own figure for that is unreliable."""

    def __init__(self) -> None:
        self.live = self.peak = 0

    def track(self, slab: Tensor) -> None:
        self._add(slab.nbytes)
        weakref.finalize(slab.untyped_storage(), self._add, -slab.nbytes)

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


_pinned = _PinnedSlabs()


def reusable_bytes() -> int:
    """Pinned memory that earlier calls have finished with."""
    return _pinned.peak - _pinned.live


class Host:
    """No copy blocks the calling thread: each waits for the computing stream, which waits for it in turn.

    Device buffers thus stay in that stream's pool, and the host cannot fill the device by running ahead of it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.slab = torch.empty(0, dtype=torch.uint8)
        self.leaving: Sequence[Tensor] = ()

    def park(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Host copies, which `fetch` may be asked for after the next `settle`."""
        parked = [self._empty_like(tensor) for tensor in tensors]
        self.write(tensors, parked)
        return parked

    def write(self, tensors: Sequence[Tensor], parked: Sequence[Tensor]) -> None:
        self.settle()
        self.leaving = [tensor.contiguous() for tensor in tensors]
        self._copy(parked, self.leaving, stream=1)

    def settle(self) -> None:
        """Order later work after the last write, and let go of what it read."""
        if self.leaving and self.on_gpu:
            torch.cuda.current_stream(self.device).wait_stream(copy_streams(self.device)[1])
        self.leaving = ()

    def fetch(self, parked: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start copying to the device. The result must be called, and gives the copies."""
        tensors = [torch.empty_like(each, device=self.device) for each in parked]
        done = self._copy(tensors, parked, stream=0)

        def arrived() -> list[Tensor]:
            if done is not None:
                torch.cuda.current_stream(self.device).wait_event(done)
            return tensors

        return arrived

    def __del__(self) -> None:
        self.settle()

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], stream: int) -> torch.cuda.Event | None:
        side = copy_streams(self.device)[stream] if self.on_gpu else None
        if side is not None:
            side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return None if side is None else side.record_event()

    def _empty_like(self, tensor: Tensor) -> Tensor:
        size = ceil_div(tensor.nbytes, ALIGNMENT) * ALIGNMENT
        if len(self.slab) < size:
            wanted = max(size, min(TENSORS_A_SLAB * size, LARGEST_SLAB))
            with torch.inference_mode(False):
                self.slab = torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, pin_memory=self.on_gpu)
            if self.on_gpu:
                _pinned.track(self.slab)
        place, self.slab = self.slab[: tensor.nbytes], self.slab[size:]
        return place.view(tensor.dtype).view(tensor.shape)

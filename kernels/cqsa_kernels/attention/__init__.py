"""The attention tile: a block of queries against a block of keys."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from cqsa_kernels.attention import twin
from cqsa_kernels.dispatch import HAS_TRITON, uses_triton


class TileOps(NamedTuple):
    forward: Callable[..., None]
    backward: Callable[..., Tensor]
    merge: Callable[..., None]


TWIN = KERNEL = TileOps(twin.forward, twin.backward, twin.merge)
if HAS_TRITON:
    from cqsa_kernels.attention import backward, forward, merge

    KERNEL = TileOps(forward.forward, backward.backward, merge.merge)


def tile_ops(q: Tensor, v: Tensor) -> TileOps:
    return KERNEL if uses_triton(q.device, q.dtype, max(q.shape[3], v.shape[3])) else TWIN

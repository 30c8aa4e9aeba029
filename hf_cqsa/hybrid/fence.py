"""Keeps a compiled call from overwriting a cached state before it has read it.

Before torch 2.13, Inductor's CPU backend forgets that order when it fuses the write with what computes the new state.
"""

import torch
from torch import Tensor

_FORGETS_ORDER = torch.__version__ < "2.13"


def needs_fence(x: Tensor) -> bool:
    return _FORGETS_ORDER and torch.compiler.is_compiling() and x.device.type == "cpu"


def fenced(x: Tensor) -> Tensor:
    return _fence(x) if needs_fence(x) else x


@torch.library.custom_op("hf_cqsa::fence", mutates_args=())
def _fence(x: Tensor) -> Tensor:
    return x.clone()


_fence.register_fake(lambda x: torch.empty_like(x))
_fence.register_autograd(lambda _, gradient: gradient)

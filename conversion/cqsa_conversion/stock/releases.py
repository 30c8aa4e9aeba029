"""The faults of older releases of Transformers.

They normalise a mixer's whole width, where Mamba-2 normalises each group, and so give wrong logits without a word.
Before 5.25, they also call the CUDA kernels of `mamba_ssm` and `causal_conv1d` on a CPU, if those are installed.
"""

import inspect
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

REPLACED_BY_CUDA = {"causal_conv1d_fn", "mamba2_chunk_scan"}


class _NormByGroup(nn.Module):
    def __init__(self, stock: Any, groups: int) -> None:
        super().__init__()
        self.weight, self.eps, self.groups = stock.weight, stock.variance_epsilon, groups

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        gated = (y * nn.functional.silu(gate)).unflatten(-1, (self.groups, -1))
        return nn.functional.rms_norm(gated, gated.shape[-1:], eps=self.eps).flatten(-2) * self.weight


def normalise_by_group(mixer: Any) -> None:
    """Make one stock mixer compute what later releases do, so that it can serve as a reference."""
    if mixer.n_groups > 1 and not hasattr(mixer.norm, "group_size"):
        mixer.norm = _NormByGroup(mixer.norm, mixer.n_groups)


def keep_to_pytorch(mixer: Any) -> None:
    """Give one stock mixer a `forward` that finds the plain functions. Other models in the process keep theirs."""
    forward = inspect.unwrap(type(mixer).forward)
    names = forward.__globals__
    plain = {name: _plain(names[name]) for name in REPLACED_BY_CUDA & names.keys()}
    rebound = FunctionType(forward.__code__, names | plain, argdefs=forward.__defaults__, closure=forward.__closure__)
    mixer.forward = MethodType(rebound, mixer)


def _plain(function: Any) -> Any:
    """If the `kernels` package is installed, it has wrapped the function in a module."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)

"""Launchers as `torch.library` operators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Launcher = TypeVar("Launcher", bound=Callable[..., Any])


def opaque(name: str, results: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Launcher], Launcher]:
    """Register a launcher as `cqsa_kernels::name`. `results` takes the same arguments and allocates what it returns.

    Eager calls skip the operator, whose dispatch costs as much as a launch.
    """

    def register(launcher: Launcher) -> Launcher:
        operator = torch.library.custom_op(f"cqsa_kernels::{name}", launcher, mutates_args=mutates)
        operator.register_fake(results)

        @functools.wraps(launcher)
        def call(*arguments: Any) -> Any:
            return operator(*arguments) if torch.compiler.is_compiling() else launcher(*arguments)

        return cast(Launcher, call)

    return register

"""What the package needs of FSDP2. Its private names live here."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from hf_cqsa.modules import is_fsdp_hook, swapped

Tree = TypeVar("Tree")


def is_managed(module: nn.Module) -> bool:
    """By either version of FSDP."""
    return vars(module).get("_is_fsdp_managed_module", False)


def is_unit(module: nn.Module) -> bool:
    """Whether it is an FSDPModule, which builds of PyTorch without torch.distributed cannot import."""
    return hasattr(type(module), "_get_fsdp_state")


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """The ranks over which FSDP2 has sharded the model's weights, if it has."""
    groups = (_parameter_group(module) for module in model.modules() if is_unit(module))
    return next((group.mesh_info.mesh for group in groups if group is not None), None)


def gradient_divisor(unit: nn.Module) -> float | None:
    """What `set_gradient_divide_factor` has set."""
    return getattr(_parameter_group(unit), "gradient_divide_factor", None)


def unwrapped(layer: nn.Module) -> nn.Module:
    """The layer inside the wrappers of FSDP's activation checkpointing."""
    while "_checkpoint_wrapped_module" in layer._modules:
        layer = layer.get_submodule("_checkpoint_wrapped_module")
    return layer


@contextlib.contextmanager
def only_casting(unit: Any) -> Iterator[None]:
    """The unit neither gathers nor reduces. Its mixed precision still applies to its inputs and outputs."""
    policy = unit._get_fsdp_state()._mp_policy
    with contextlib.ExitStack() as stack:
        for hooks, cast in ((unit._forward_pre_hooks, _cast_inputs), (unit._forward_hooks, _cast_output)):
            casts = {key: partial(cast, policy) for key, hook in hooks.items() if is_fsdp_hook(hook)}
            stack.enter_context(swapped(hooks, casts))
        yield


def _parameter_group(unit: Any) -> Any:
    return unit._get_fsdp_state()._fsdp_param_group


def _cast_inputs(policy: Any, module: nn.Module, *inputs: Any) -> tuple:
    return _cast(inputs, policy.param_dtype if policy.cast_forward_inputs else None)


def _cast_output(policy: Any, module: nn.Module, args: tuple, output: Tree) -> Tree:
    return _cast(output, policy.output_dtype)


def _cast(tree: Tree, dtype: Any) -> Tree:
    return tree if dtype is None else tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)

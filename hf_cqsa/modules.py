"""What users attach to a model's modules: adapters and hooks. And what stands in for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.utils import output_capturing

TRANSFORMERS_HOOKS = (output_capturing.__name__, modeling_utils.__name__)


def has_users_hooks(module: nn.Module, but_fsdps: bool = False) -> bool:
    """Transformers' own do not count: they record outputs when asked to, or make embeddings require gradients."""
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    after = (hook for hook in module._forward_hooks.values() if _origin(hook) not in TRANSFORMERS_HOOKS)
    return not all(but_fsdps and is_fsdp_hook(hook) for hook in (*module._forward_pre_hooks.values(), *after))


def is_bare_linear(module: nn.Module) -> bool:
    """Whether calling it does nothing but multiply by its weight."""
    if type(module) is not nn.Linear or module.bias is not None or type(module.weight) not in (nn.Parameter, Tensor):
        return False
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return not (any(own) or "forward" in vars(module) or nn.modules.module._has_any_global_hook())


def is_fsdp_hook(hook: Callable) -> bool:
    return _origin(hook).startswith("torch.distributed.fsdp")


def _origin(hook: Callable) -> str:
    return getattr(hook, "__module__", None) or ""


def overridden(owner: object, **attributes: Any) -> contextlib.AbstractContextManager:
    return swapped(vars(owner), attributes)


@contextlib.contextmanager
def swapped(store: dict, entries: dict) -> Iterator[None]:
    """Keys keep their order."""
    before = {key: store[key] for key in entries if key in store}
    store.update(entries)
    try:
        yield
    finally:
        for key in entries.keys() - before.keys():
            del store[key]
        store.update(before)


def is_sharded(weight: Tensor) -> bool:
    """Builds of PyTorch without torch.distributed cannot import DTensor."""
    return hasattr(weight, "placements")


def held_elements(weight: Any) -> int:
    """On this rank."""
    return (weight.to_local() if is_sharded(weight) else weight).numel()


def has_activated_lora(model: nn.Module) -> bool:
    """Such an adapter counts tokens from the end of its input, which must therefore be the whole row, in order."""
    variants = (
        variant for each in model.modules() if isinstance(each, LoraLayer) for variant in each.lora_variant.values()
    )
    return any(type(variant).__name__.startswith("ALora") for variant in variants)


class _UnlessAutocast(NamedTuple):
    """A flag that follows the thread that reads it: one without autocast still needs PEFT's casts."""

    device_type: str

    def __bool__(self) -> bool:
        return not torch.is_autocast_enabled(self.device_type)


@contextlib.contextmanager
def adapters_left_to_autocast(layer: nn.Module, device: torch.device) -> Iterator[None]:
    """PEFT would widen each LoRA input to fp32, only for autocast to narrow it again: a tenth of a training step."""
    adapters = _adapters(layer) if torch.is_autocast_enabled(device.type) else ()
    casting, flag = [vars(each) for each in adapters if each.cast_input_dtype_enabled], _UnlessAutocast(device.type)
    try:
        for attributes in casting:
            attributes["cast_input_dtype_enabled"] = flag
        yield
    finally:
        for attributes in casting:
            attributes["cast_input_dtype_enabled"] = True


def _adapters(module: nn.Module) -> Iterator[LoraLayer]:
    """`modules()` would name every part of each adapter, which a short step notices."""
    for child in module._modules.values():
        if isinstance(child, LoraLayer):
            yield child
        elif child is not None and child._modules:
            yield from _adapters(child)

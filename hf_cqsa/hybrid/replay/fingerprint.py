"""Tells whether a recorded step still does what calling the modules would."""

import itertools
from collections.abc import Iterable

import torch
from peft.tuners import lora
from torch import nn
from torch.nn.modules import module as module_hooks
from transformers import PreTrainedConfig, activations
from transformers.models.jamba.modeling_jamba import JambaExperts
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hf_cqsa.kinds import DYNAMIC_ROPE
from hf_cqsa.modules import has_users_hooks

# A replay runs no Python, so a module of any other kind, ours aside, keeps decoding on the usual path.
PURE_MODULES = {
    *(nn.Linear, nn.Identity, nn.Dropout, nn.SiLU, nn.ReLU, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
    *(lora.Linear, JambaExperts, LlamaRotaryEmbedding),
}
PURE_SOURCES = ("hf_cqsa.hybrid.", activations.__name__)
COMMON_ATTRIBUTES = {*vars(nn.Module()), "config"} - {"training"}


def fingerprint(roots: Iterable[nn.Module], config: PreTrainedConfig, device: torch.device) -> list | None:
    """Every setting and address that a step through `roots` depends on, or None if it cannot be recorded."""
    if module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks:
        return None
    marks: list = [
        repr(vars(config)),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.backends.cuda.matmul.fp32_precision,
    ]
    for module in itertools.chain.from_iterable(root.modules() for root in roots):
        if not _is_pure(module):
            return None
        if isinstance(module, LlamaRotaryEmbedding) and module.rope_type in DYNAMIC_ROPE:
            marks.append(id(module))  # it changes with the length, and runs in a gap
            continue
        attributes = vars(module).copy()  # a streamed call in another thread adds and removes some
        marks += id(module), repr([value for name, value in attributes.items() if name not in COMMON_ATTRIBUTES])
        for tensor in itertools.chain(module._parameters.values(), module._buffers.values()):
            if tensor is not None:
                if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.device != device:
                    return None
                marks += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return marks


def _is_pure(module: nn.Module) -> bool:
    kind, own = type(module), vars(module)
    if not (kind in PURE_MODULES or kind.__module__.startswith(PURE_SOURCES)):
        return False
    if "forward" in own or own.get("_compiled_call_impl") or own.get("lora_variant"):
        return False
    if module.training and (own.get("p") or own.get("attention_dropout")):
        return False
    # The other implementations read the routing on the host. `generate` switches to this one while it decodes.
    if kind is JambaExperts and own["config"]._experts_implementation != "batched_mm":
        return False
    return not has_users_hooks(module)


class Watch:
    """Notices what a callback of `generate` is likely to change between two steps: hooks, and adapters' settings."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.watched: list[dict] = []
        for module in itertools.chain.from_iterable(root.modules() for root in roots):
            self.watched += module._forward_hooks, module._forward_pre_hooks
            if isinstance(module, lora.Linear):
                self.watched += vars(module), module.scaling
        self.copies = [each.copy() for each in self.watched]

    def sees_a_change(self) -> bool:
        return self.watched != self.copies

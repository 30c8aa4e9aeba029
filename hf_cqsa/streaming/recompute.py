"""The conditions under which a segment runs, so that running it again gives the same numbers."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states
from transformers import PreTrainedModel

from hf_cqsa.modules import adapters_left_to_autocast, is_sharded, overridden
from hf_cqsa.streaming.turns import turn

# What a user may switch between a forward and its backward pass: the mode, and PEFT's adapters.
SETTINGS = ("training", "_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def recomputed(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Non-reentrant `checkpoint`. In PyTorch 2.11, an exception that passes through it leaves its hooks in force."""
    failures: list[BaseException] = []
    first_run = True

    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if not first_run:
                raise
            failures.append(error)

    result = checkpoint(guarded, *args, use_reentrant=False, **kwargs)
    first_run = False
    if failures:
        raise failures.pop()
    return result


@contextlib.contextmanager
def checkpointed(layers: nn.ModuleList) -> Iterator[None]:
    """Transformers' own checkpointing would do nothing in eval mode, and may be of the reentrant kind."""

    def run(layer: nn.Module, forward: Callable, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        with overridden(layer, gradient_checkpointing=False), adapters_left_to_autocast(layer, hidden_states.device):
            return forward(hidden_states, *args, **kwargs)

    def for_this_thread(ours: Callable, usual: Callable, *args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else usual)(*args, **kwargs)

    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:
        for layer in layers:
            forward = partial(run, layer, layer.forward)
            if torch.is_grad_enabled():
                forward = partial(recomputed, forward)
            forward = partial(for_this_thread, forward, layer.forward)
            stack.enter_context(overridden(layer, forward=forward, gradient_checkpointing=False))
        yield


@contextlib.contextmanager
def without_checkpointing(backbone: PreTrainedModel) -> Iterator[None]:
    """In Transformers 5.17 a checkpointed layer drops its cache even when there are no gradients."""
    with contextlib.ExitStack() as stack:
        if backbone.training:
            stack.enter_context(turn(backbone.layers))
            for module in backbone.modules():
                if getattr(module, "gradient_checkpointing", False):
                    stack.enter_context(overridden(module, gradient_checkpointing=False))
        yield


class RandomState:
    def __init__(self, like: Tensor) -> None:
        self.kind, self.cpu = like.device.type, torch.get_rng_state()
        self.devices, self.states = get_device_states(like)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        with torch.random.fork_rng(self.devices):
            torch.set_rng_state(self.cpu)
            if self.devices:
                set_device_states(self.devices, self.states, device_type=self.kind)
            yield


class StandIns(nn.Module):
    """Runs functions on a model as it is set now. Aliases replace its trained parameters, whose hooks stay silent."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        trained = ((name, weight) for name, weight in self.named_parameters() if weight.requires_grad)
        self.trained = {name: weight for name, weight in trained if not is_sharded(weight)}  # see shards.py
        self.aliases = {name: weight.detach().requires_grad_() for name, weight in self.trained.items()}
        self.settings = [(module, _settings(module)) for module in model.modules()]

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()

    def run(self, function: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            for module, then in self.settings:
                if (now := _settings(module)) != then:
                    if now.get("merged_adapters") != then.get("merged_adapters"):
                        raise RuntimeError(
                            "Adapters were merged or unmerged before the backward pass of a streamed call."
                        )
                    stack.enter_context(overridden(module, **then))
            return torch.func.functional_call(self, self.aliases, (function,))


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: copy.copy(value) for name, value in vars(module).items() if name in SETTINGS}

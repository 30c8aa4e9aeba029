"""One decode step of a backbone, recorded for one batch size. It serves every length and every cache."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache

from cqsa_kernels import vector
from hf_cqsa.hybrid.inputs import Inputs
from hf_cqsa.hybrid.replay.pauses import others_paused
from hf_cqsa.hybrid.replay.recording import Recording
from hf_cqsa.hybrid.state import count_one_token, state_stores
from hf_cqsa.hybrid.tokens import make_piece

if TYPE_CHECKING:
    from hf_cqsa.hybrid.backbone import CQSAHybridModel

logger = logging.getLogger("hf_cqsa")
VECTOR_KERNELS: dict[Callable, Callable] = {functional.linear: vector.linear, functional.rms_norm: vector.rms_norm}


class _OnVectorKernels(TorchFunctionMode):
    """Modules are still called as they are, adapters included; only the kernels beneath them change."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        chosen = func if torch.is_autocast_enabled() else VECTOR_KERNELS.get(func, func)
        return chosen(*args, **(kwargs or {}))


class RecordedStep:
    """The graphs own the recurrent states, and lend them to the cache that is being decoded.

    Keys and values stay with the cache: attention over them runs in the gaps between the graphs.
    """

    def __init__(self, embeds: Tensor, call: Inputs, key: list) -> None:
        self.key, self.compiled, self.failed = key, False, False
        self.embeds, self.positions = torch.empty_like(embeds), torch.empty_like(call.position_ids)
        self.seen = None if call.seen is None else torch.empty_like(call.seen)
        self.states = [_own(store, slot) for store, slot in state_stores(call.cache)]
        self.recording: Recording | None = None
        self.result = self.embeds  # until the recording gives its own

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states) + (0 if self.recording is None else self.recording.nbytes)

    def run(self, model: "CQSAHybridModel", embeds: Tensor, call: Inputs, **attention: Any) -> Tensor:
        for (store, slot), state in zip(state_stores(call.cache), self.states, strict=True):
            # A new cache brings its own tensors, and beam search makes new ones at every step.
            if store[slot] is not state:
                store[slot] = state.copy_(store[slot])
        self.embeds.copy_(embeds)
        self.positions.copy_(call.position_ids)
        if self.seen is not None and call.seen is not None and model.config.local_window:
            self.seen.copy_(call.seen)
        # The first step runs directly, which compiles its kernels.
        if self.compiled and self.recording is None and not self.failed:
            self.failed = not self._record(model, call.cache)
        if self.recording is None:
            hidden_states, self.compiled = self._through_layers(model, past=call.cache, **attention), True
        else:
            self.recording.replay(past=call.cache, **attention)
            hidden_states = self.result.clone()
        count_one_token(call.cache)
        return hidden_states

    @torch.no_grad()
    def detach_from(self, cache: Cache) -> None:
        """Give the cache states of its own, so that the next one to be decoded leaves it alone."""
        for (store, slot), state in zip(state_stores(cache), self.states, strict=True):
            if store[slot] is state:
                store[slot] = state.clone()

    def _record(self, model: "CQSAHybridModel", cache: Cache) -> bool:
        with others_paused() as paused:
            if not paused:
                logger.warning("Another thread's generate did not pause, so this call decodes without CUDA graphs.")
                return False
            recording = Recording(self.embeds.device)
            try:
                self.result = recording.capture(lambda: self._through_layers(model, past=cache, recording=recording))
            except torch.OutOfMemoryError:
                logger.warning("No memory is left for CUDA graphs, so this call decodes without them.")
                return False
        self.recording = recording
        return True

    def _through_layers(self, model: "CQSAHybridModel", **kwargs: Any) -> Tensor:
        window = model.config.local_window, model.config.local_sinks
        piece = make_piece(slice(0, 1), self.embeds, None, None, self.seen, *window)._replace(running_total=None)
        with _OnVectorKernels():
            return model.run_layers(self.embeds, self.positions, pieces=[piece], **kwargs)


def _own(store: dict[int, Tensor], slot: int) -> Tensor:
    """A copy, in the cache's place: its own tensor may carry a graph, or belong to another mode."""
    store[slot] = store[slot].detach().clone()
    return store[slot]

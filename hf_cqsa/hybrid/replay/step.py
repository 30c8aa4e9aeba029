"""One decode step of a backbone, recorded for one batch size. It serves every length and every cache."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hf_cqsa.hybrid.inputs import Call
from hf_cqsa.hybrid.replay.recording import Recording
from hf_cqsa.hybrid.state import count_one_token, state_stores
from hf_cqsa.hybrid.tokens import make_piece

if TYPE_CHECKING:
    from transformers.cache_utils import Cache

    from hf_cqsa.hybrid.backbone import CQSAHybridModel


class RecordedStep:
    """The graphs own the recurrent states, and lend them to the cache that is being decoded.

    Keys and values stay with the cache: attention over them runs in the gaps between the graphs.
    """

    def __init__(self, model: "CQSAHybridModel", embeds: Tensor, call: Call, key: list) -> None:
        self.key, self.recording = key, Recording(embeds.device)
        self.embeds, self.positions = torch.empty_like(embeds), call.position_ids.clone()
        self.seen = call.seen.clone() if call.seen is not None and model.config.local_window else None
        self.states = [store[slot] for store, slot in state_stores(call.cache)]

        def step() -> Tensor:
            window, sinks = model.config.local_window, model.config.local_sinks
            piece = make_piece(slice(0, 1), self.embeds, None, None, self.seen, window, sinks)
            arguments: dict[str, Any] = {"pieces": [piece._replace(running_total=None)], "past": call.cache}
            return model.run_layers(self.embeds, self.positions, recording=self.recording, **arguments)

        self.hidden_states = self.recording.capture(step)
        self.nbytes = self.recording.nbytes + sum(state.nbytes for state in self.states)

    def run(self, embeds: Tensor, call: Call, **attention: Any) -> Tensor:
        for (store, slot), state in zip(state_stores(call.cache), self.states, strict=True):
            # A new cache brings its own tensors, and beam search makes new ones at every step.
            if store[slot] is not state:
                store[slot] = state.copy_(store[slot])
        self.embeds.copy_(embeds)
        self.positions.copy_(call.position_ids)
        if self.seen is not None and call.seen is not None:
            self.seen.copy_(call.seen)
        self.recording.replay(past=call.cache, **attention)
        count_one_token(call.cache)
        return self.hidden_states.clone()

    def detach_from(self, cache: "Cache") -> None:
        """Give the cache states of its own, so that the next one to be decoded leaves it alone."""
        for (store, slot), state in zip(state_stores(cache), self.states, strict=True):
            if store[slot] is state:
                store[slot] = state.clone()

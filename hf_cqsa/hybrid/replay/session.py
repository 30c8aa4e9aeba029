"""Decides which calls of a `generate` are replayed, and keeps recorded steps for the next one.

Only `generate` replays, because there one close look at the model, and a glance at each step, cover the whole call.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from cqsa_kernels.dispatch import INTERPRETED, uses_triton
from hf_cqsa.compat import records_past
from hf_cqsa.hybrid.inputs import Inputs
from hf_cqsa.hybrid.replay.fingerprint import Watch, fingerprint
from hf_cqsa.hybrid.replay.pauses import generating
from hf_cqsa.hybrid.replay.step import RecordedStep
from hf_cqsa.hybrid.state import state_stores
from hf_cqsa.streaming.cache import is_plain_cache

if TYPE_CHECKING:
    from hf_cqsa.hybrid.backbone import CQSAHybridModel

# What a model keeps between calls. A larger step is recorded anew each time, which a large batch hardly notices.
KEPT_STEPS, KEPT_BYTES = 4, 2**29

_current: ContextVar["Session | None"] = ContextVar("hf_cqsa_session", default=None)
_kept: "weakref.WeakKeyDictionary[CQSAHybridModel, list[RecordedStep]]" = weakref.WeakKeyDictionary()
_kept_lock = threading.Lock()


@contextlib.contextmanager
def replaying(model: "CQSAHybridModel | None") -> Iterator[None]:
    """For the length of one `generate`. With None, nothing is replayed."""
    session = None if model is None else Session(model)
    token = _current.set(session)
    try:
        with generating():
            yield
    finally:
        _current.reset(token)
        if session is not None:
            session.close()


def replayed(model: "CQSAHybridModel", embeds: Tensor, call: Inputs, **attention: Any) -> Tensor | None:
    """The call's last hidden states, or None if it has to run as usual."""
    session = None if torch.compiler.is_compiling() else _current.get()
    if session is None or session.model is not model:
        return None
    step = session.step_for(embeds, call, in_prompt="unread" in attention)
    return None if step is None else step.run(model, embeds, call, **attention)


def forget(model: "CQSAHybridModel") -> None:
    with _kept_lock:
        _kept.pop(model, None)


def can_replay_on(embeds: Tensor, head_dim: int) -> bool:
    # The window's twin reads its spans on the host.
    if INTERPRETED or not uses_triton(embeds.device, embeds.dtype, head_dim):
        return False
    # Recordings share cuBLAS workspaces, so their replays must not overlap.
    return torch.cuda.current_stream(embeds.device) == torch.cuda.default_stream(embeds.device)


class Session:
    def __init__(self, model: "CQSAHybridModel") -> None:
        self.model = model
        self.cache: Cache | None = None
        self.shapes: tuple | None = None
        self.step: RecordedStep | None = None
        self.watch: Watch | None = None

    def step_for(self, embeds: Tensor, call: Inputs, in_prompt: bool) -> RecordedStep | None:
        """A prompt's segment may be a single token too, and `generate` changes settings once it decodes."""
        if self.cache is None:
            self.cache = call.cache
            return None
        if in_prompt or call.cache is not self.cache or not _is_plain_step(embeds, call):
            return None
        shapes = embeds.shape, embeds.dtype, call.position_ids.shape, call.position_ids.dtype
        if self.shapes is None:
            self.shapes, self.step = shapes, _take_step(self.model, embeds, call, shapes)
            self.watch = None if self.step is None else Watch(_recorded_modules(self.model))
        if self.watch is not None and self.watch.sees_a_change():
            self.step = self.watch = None
        return self.step if shapes == self.shapes else None

    def close(self) -> None:
        if self.step is None or self.step.failed or self.step.nbytes > KEPT_BYTES:
            return
        self.step.detach_from(self.cache)
        with _kept_lock:
            steps = _kept.setdefault(self.model, [])
            steps.append(self.step)
            while len(steps) > KEPT_STEPS or sum(step.nbytes for step in steps) > KEPT_BYTES:
                del steps[0]


def _recorded_modules(model: "CQSAHybridModel") -> list[nn.Module]:
    return [model.layers, model.norm, model.rotary_emb]


def _take_step(model: "CQSAHybridModel", embeds: Tensor, call: Inputs, shapes: tuple) -> RecordedStep | None:
    """A kept step is taken out while in use, so that another thread records its own."""
    if not can_replay_on(embeds, model.config.head_dim):
        return None
    marks = fingerprint(_recorded_modules(model), model.config, embeds.device)
    if marks is None:
        return None
    key = [shapes, [store[slot].dtype for store, slot in state_stores(call.cache)], marks]
    with _kept_lock:
        steps = _kept.get(model, [])
        for index, step in enumerate(steps):
            if step.key == key:
                return steps.pop(index)
    return RecordedStep(embeds, call, key)


def _is_plain_step(embeds: Tensor, call: Inputs) -> bool:
    if embeds.shape[1] != 1 or call.real is not None or torch.is_grad_enabled():
        return False
    return is_plain_cache(call.cache) and not records_past(call.cache)

"""Stands in front of a head's and a backbone's forward, and lets short calls pass."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.masking_utils import find_packed_sequence_indices
from transformers.modeling_outputs import MoeModelOutputWithPast

from hf_cqsa.arguments import STRETCHES, by_keyword, given_tokens, kept_count
from hf_cqsa.modules import overridden
from hf_cqsa.ranks import fsdp
from hf_cqsa.streaming.cache import GrowingLayer
from hf_cqsa.streaming.head import Head, LogitsNotKept
from hf_cqsa.streaming.planner import FORCED_SEGMENT, MIN_SEGMENT
from hf_cqsa.streaming.request import Request
from hf_cqsa.streaming.routes import stream
from hf_cqsa.streaming.settings import settings_of
from hf_cqsa.streaming.turns import turn


def call_head(model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The model's forward runs as usual. Its backbone learns what it will be asked for, and may return less."""
    kwargs = by_keyword(type(model), args, kwargs)
    if kwargs.get("labels") is None and not torch.is_grad_enabled():
        return _call_head(model, forward, kwargs)
    with turn(model.base_model.layers):
        return _call_head(model, forward, kwargs)


def _call_head(model: PreTrainedModel, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    if not (length := _length_if_long(model.base_model, kwargs)):
        return forward(**kwargs)
    keep, delivered = kwargs.get("logits_to_keep", 0), []
    n_logits, counts = kept_count(keep, length), isinstance(keep, int)
    labels = kwargs.get("labels") if counts and n_logits == length and model.loss_function is ForCausalLMLoss else None
    with contextlib.ExitStack() as stack:

        def deliver(loss: Tensor, with_logits: bool) -> None:
            # The model then adds its other terms, some of them in place.
            stack.enter_context(overridden(model, _loss_function=lambda *_, **__: loss.clone()))
            delivered.append(with_logits)

        head = Head(model, forward, keep if counts else 0, n_logits, labels, deliver)
        output = forward(**kwargs | {"cqsa_head": head, "return_dict": True})
    if not all(delivered):
        output["logits"] = LogitsNotKept()
    return _as_asked(output, model, kwargs)


def call_backbone(backbone: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (given := kwargs.get("cqsa_hidden_states")) is not None:
        return MoeModelOutputWithPast(last_hidden_state=given)
    kwargs = by_keyword(type(backbone), args, kwargs)
    if not torch.is_grad_enabled():
        return _call_backbone(backbone, forward, kwargs)
    with turn(backbone.layers):
        return _call_backbone(backbone, forward, kwargs)


def _call_backbone(backbone: PreTrainedModel, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    request = Request(backbone, kwargs.pop("cqsa_head", None), kwargs, _mesh(backbone))
    if settings_of(backbone) is not None and _cache_would_join_documents(request):
        kwargs["use_cache"] = False
    if _length_if_long(backbone, kwargs) or _starts_a_capped_cache(request):
        output = (torch.compiler.disable(stream) if torch.compiler.is_compiling() else stream)(request, forward)
        if output is not None:
            return _as_asked(output, backbone, kwargs)
    return forward(**kwargs)


def streamed(call: Callable[..., Any]) -> Callable[[Callable], Callable]:
    """Put `call_head` or `call_backbone` in front of a class's forward."""

    def decorate(forward: Callable) -> Callable:
        @functools.wraps(forward)
        def wrapper(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
            # DataParallel's replicas have no parameters of their own.
            replica = getattr(self, "_is_replica", False)
            if (replica or torch.compiler.is_compiling()) and settings_of(self.base_model) is None:
                return forward(self, *args, **kwargs)
            if replica:
                raise ValueError("Streaming does not work under DataParallel. Use one GPU, or one process for each.")
            return call(self, functools.partial(forward, self), *args, **kwargs)

        return wrapper

    return decorate


def _length_if_long(backbone: PreTrainedModel, kwargs: dict[str, Any]) -> int:
    """The call's length, or 0 if it is too short to cut. So is one that is split, or that the model will refuse."""
    given = given_tokens(kwargs)
    if len(given) != 1 or given[0].dim() < 2 or STRETCHES in kwargs:
        return 0
    (batch, length), settings = given[0].shape[:2], settings_of(backbone)
    if settings is None:
        return length if length > MIN_SEGMENT else 0
    if _mesh(backbone) is not None:
        return length  # another rank's may be long
    many_rows = length > FORCED_SEGMENT and batch * length > MIN_SEGMENT
    return length if many_rows or length > (settings.segment_tokens or MIN_SEGMENT) else 0


def _cache_would_join_documents(request: Request) -> bool:
    """A stock model overlooks packing once it makes a cache. A streamed step makes none, and a whole one must agree."""
    kwargs = request.kwargs
    if kwargs.get("position_ids") is None or kwargs.get("attention_mask") is not None or request.cache is not None:
        return False
    if kwargs.get("use_cache") and not torch.is_grad_enabled():
        return False
    return find_packed_sequence_indices(kwargs["position_ids"]) is not None


def _mesh(backbone: PreTrainedModel) -> DeviceMesh | None:
    return fsdp.mesh_of(backbone) if fsdp.is_managed(backbone) and settings_of(backbone) is not None else None


def _starts_a_capped_cache(request: Request) -> bool:
    """Decoding can take a short prompt's cache beyond the cap, so the cache must learn of it."""
    if settings_of(request.backbone) is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    cache = request.cache
    if request.kwargs.get(request.tokens_keyword) is None or not (cache is not None or request.option("use_cache")):
        return False
    if cache is None or not cache.layers:
        return True
    return any(
        type(layer) in (DynamicLayer, GrowingLayer) and not getattr(layer, "block_tokens", 0) for layer in cache.layers
    )


def _as_asked(output: Any, model: PreTrainedModel, kwargs: dict[str, Any]) -> Any:
    return_dict = kwargs.get("return_dict")
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

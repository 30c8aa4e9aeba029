"""Stands in front of a hybrid's forward, and turns one rank's part of a sequence into what the layers take."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import and_masks, causal_mask_function, packed_sequence_mask_function

from hf_cqsa.arguments import IGNORED, STRETCHES, by_keyword, given_tokens, targets_of
from hf_cqsa.attention.interface import cqsa_attention
from hf_cqsa.attention.lazy_mask import LazyMask, describe_mask
from hf_cqsa.compat import CACHE_NAMES
from hf_cqsa.distributed.keys import SplitKeys
from hf_cqsa.distributed.recurrence import split_piece
from hf_cqsa.distributed.stretches import Stretches
from hf_cqsa.distributed.torch_context import active_stretches
from hf_cqsa.hybrid.inputs import Inputs
from hf_cqsa.modules import has_activated_lora
from hf_cqsa.ranks.agreement import device_of, require_same, together
from hf_cqsa.streaming.settings import settings_of

Keywords = dict[str, Any]
SAME_PARTS = "Give every rank an equal part of one batch: pad its length to a multiple of twice the number of ranks."


def splittable(prepare: Callable[[PreTrainedModel, Stretches, Keywords], Keywords]) -> Callable[[Callable], Callable]:
    """Let `prepare` rewrite the keywords of a class's forward whenever a call is one rank's part of a sequence."""

    def decorate(forward: Callable) -> Callable:
        def split(self: PreTrainedModel, stretches: Stretches, args: tuple, kwargs: Keywords) -> Any:
            kwargs = by_keyword(type(self), args, kwargs) | {STRETCHES: stretches}
            return forward(self, **prepare(self, stretches, kwargs))

        @functools.wraps(forward)
        def wrapper(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
            if (stretches := kwargs.get(STRETCHES) or active_stretches()) is None:
                return forward(self, *args, **kwargs)
            return torch.compiler.disable(split)(self, stretches, args, kwargs)

        return wrapper

    return decorate


def prepare_head(model: PreTrainedModel, stretches: Stretches, kwargs: Keywords) -> Keywords:
    """A stretch's last token predicts the next stretch's first, and the loss is a mean over all ranks' targets."""
    _agree(model, stretches, kwargs)
    if kwargs.get("labels") is None:
        return kwargs
    ignored = kwargs.get("ignore_index", IGNORED)
    if kwargs.get("shift_labels") is None:
        kwargs["shift_labels"] = stretches.cut(targets_of(stretches.join(kwargs["labels"]), ignored))
    if kwargs.get("num_items_in_batch") is None:
        count = (kwargs["shift_labels"] != ignored).sum()
        dist.all_reduce(count, group=stretches.group)
        kwargs["num_items_in_batch"] = count / stretches.group.size()
    return kwargs


def prepare_backbone(backbone: PreTrainedModel, stretches: Stretches, kwargs: Keywords) -> Keywords:
    """Every rank describes the whole sequence, which takes a few integers a token."""
    _agree(backbone, stretches, kwargs)
    tokens = _tokens(kwargs)
    batch, length = tokens.shape[:2]

    def whole(x: Tensor | None) -> Tensor | None:
        return x if x is None or x.shape[1] != length else stretches.join(x)

    like = torch.empty(batch, length * stretches.group.size(), 0, device=tokens.device)
    mask, position_ids = whole(kwargs.get("attention_mask")), whole(kwargs.get("position_ids"))
    kwargs["seq_idx"] = whole(kwargs.get("seq_idx"))  # Trainer leaves it whole
    call = backbone._resolve(like, mask, position_ids, None, False, kwargs)
    return (kwargs | backbone.pinned_rotary(call)) | {
        "position_ids": stretches.cut(call.position_ids).expand(batch, length),
        "attention_mask": _attention_mask(call, like),
        "pieces": [split_piece(backbone.config, stretches, like, call)],
        "attention_function": functools.partial(cqsa_attention, cqsa_segment=SplitKeys(stretches)),
    }


def refuse_classifier(model: PreTrainedModel, stretches: Stretches, kwargs: Keywords) -> Keywords:
    raise ValueError("A classifier reads the last token, which only one rank has. Stream it instead of splitting it.")


def _tokens(kwargs: Keywords) -> Tensor:
    given = given_tokens(kwargs)
    if len(given) != 1:
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    return given[0]


def _agree(model: PreTrainedModel, stretches: Stretches, kwargs: Keywords) -> None:
    with together(
        f"the forward pass of {type(model).__name__}", stretches.group, device=device_of(kwargs.values())
    ) as offers:
        if obstacle := _obstacle(model, stretches, kwargs):
            raise ValueError(f"This call is split between ranks, and cannot be: {obstacle}.")
        shapes = {name: tuple(x.shape) for name, x in kwargs.items() if isinstance(x, Tensor)}
        given = sorted(name for name, value in kwargs.items() if value is not None)
        offers.append({"the keywords": given, "training": (model.training, torch.is_grad_enabled())} | shapes)
    require_same(offers, SAME_PARTS)


def _obstacle(model: PreTrainedModel, stretches: Stretches, kwargs: Keywords) -> str | None:
    mask, keep = kwargs.get("attention_mask"), kwargs.get("logits_to_keep", 0)
    if any(kwargs.get(name) is not None for name in CACHE_NAMES) or kwargs.get("use_cache"):
        return "no rank has all keys for a cache. Leave out the cache and use_cache"
    if settings_of(model.base_model) is not None:
        return "streaming is enabled, and the two do not combine. Use one of them"
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        return "only a 2D attention_mask can be split. Mark packed documents with position_ids"
    if not isinstance(keep, int) or keep:
        return "logits_to_keep would count within each rank's part. Leave it out"
    if has_activated_lora(model):
        return "activated LoRA needs whole rows. Use plain LoRA"
    length = _tokens(kwargs).shape[1]
    if stretches.tokens not in (None, length):
        return f"its {stretches.tokens} tokens have become {length}, as prompt tuning makes them. Use LoRA"
    return None


def _attention_mask(call: Inputs, like: Tensor) -> LazyMask:
    """Described whatever the model's `attn_implementation`: Trainer insists on "sdpa", which would build it."""
    function = causal_mask_function
    if call.documents is not None:
        function = and_masks(function, packed_sequence_mask_function(call.documents))
    lengths = {"batch_size": len(like), "q_length": call.length, "kv_length": call.length}
    return describe_mask(**lengths, mask_function=function, attention_mask=call.real, device=like.device)

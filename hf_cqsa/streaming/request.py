"""A backbone's call, as streaming reads it: its size, and what stands in the way of cutting it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from hf_cqsa.compat import CACHE_NAMES, records_past
from hf_cqsa.modules import has_activated_lora
from hf_cqsa.streaming.footprint import Footprint
from hf_cqsa.streaming.head import Head
from hf_cqsa.streaming.planner import Job, Mode

# The keywords that each segment gets anew.
PER_SEGMENT = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict", *CACHE_NAMES)


class Request(NamedTuple):
    backbone: PreTrainedModel
    head: Head | None
    kwargs: dict[str, Any]

    @property
    def model(self) -> PreTrainedModel:
        return self.backbone if self.head is None else self.head.model

    @property
    def tokens_keyword(self) -> str:
        return "input_ids" if self.kwargs.get("inputs_embeds") is None else "inputs_embeds"

    @property
    def tokens(self) -> Tensor:
        return self.kwargs[self.tokens_keyword]

    @property
    def cache(self) -> Cache | None:
        return next((self.kwargs[name] for name in CACHE_NAMES if self.kwargs.get(name) is not None), None)

    def option(self, name: str) -> Any:
        given = self.kwargs.get(name)
        return getattr(self.backbone.config, name, None) if given is None else given

    def shared_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.kwargs.items() if name not in PER_SEGMENT}

    def job(self) -> Job:
        head, tokens, cache, config = self.head, self.tokens, self.cache, self.backbone.config
        (batch, length), kind = tokens.shape[:2], tokens.device.type
        weight_size = self.backbone.dtype.itemsize
        size = torch.get_autocast_dtype(kind).itemsize if torch.is_autocast_enabled(kind) else weight_size
        trained = (
            [weight for weight in self.model.parameters() if weight.requires_grad] if torch.is_grad_enabled() else []
        )
        trains = bool(trained) or (tokens.requires_grad and torch.is_grad_enabled())
        loss = head is not None and head.labels is not None and cache is None
        caches = cache is not None or (self.option("use_cache") and not loss)
        mode = Mode.TRAIN if trains else Mode.CACHE if caches else Mode.SCORE
        hidden_tokens = min(head.keep or length, length) if head is not None and mode is Mode.CACHE else length
        logits = 0 if head is None else head.n_logits * config.vocab_size * size
        results = 0 if loss else batch * (hidden_tokens * config.hidden_size * weight_size + logits) * (1 + trains)
        gradients = sum(weight.numel() * (4 + weight.itemsize) for weight in trained)
        gradients += tokens.nbytes * (trains and tokens.requires_grad)
        past = int(cache.get_seq_length()) if cache is not None and mode is Mode.CACHE else 0
        return Job(Footprint.of(config, weight_size, size), mode, batch, length, past, loss, results, gradients)

    def obstacle(self, mode: Mode) -> str | None:
        """Why the call cannot go in segments, with the remedy."""
        mask, cache = self.kwargs.get("attention_mask"), self.cache
        flags = ["output_hidden_states", "output_attentions", *["output_router_logits"] * (mode is Mode.CACHE)]
        if asked := next(filter(self.option, flags), None):
            return f"{asked} asks for every layer's tensors at once. Leave it out"
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            return "only a 2D attention_mask can be cut into segments, and a static cache makes others"
        if cache is not None and (mode is Mode.TRAIN or records_past(cache)):
            return "a cache cannot be combined with gradients or with assisted decoding here. Leave one of them out"
        if has_activated_lora(self.backbone):
            return "activated LoRA needs whole rows"
        return None if mode is Mode.CACHE else self.obstacle_to_blocks()

    def obstacle_to_blocks(self) -> str | None:
        """Why attention cannot reach keys that lie in blocks."""
        if self.backbone.config._attn_implementation != "cqsa":
            return 'it needs attn_implementation="cqsa"'
        weights = list(self.model.parameters())
        sharded = any(map(_is_sharded, self.model.modules())) or any(hasattr(weight, "ds_id") for weight in weights)
        if sharded or any(weight.device != self.tokens.device or hasattr(weight, "placements") for weight in weights):
            return "it needs all weights whole, on the device of the input"
        return None


def _is_sharded(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)

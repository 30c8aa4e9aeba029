"""A backbone's call, as streaming reads it: its size, and what stands in the way of cutting it."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from hf_cqsa.compat import CACHE_NAMES, records_past
from hf_cqsa.modules import has_activated_lora, has_users_hooks, held_elements, is_sharded
from hf_cqsa.ranks import fsdp
from hf_cqsa.streaming.cache import tokens_on_host
from hf_cqsa.streaming.footprint import Footprint
from hf_cqsa.streaming.head import Head
from hf_cqsa.streaming.planner import Job, Mode

# The keywords that each segment gets anew.
PER_SEGMENT = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict", *CACHE_NAMES)


class Request(NamedTuple):
    backbone: PreTrainedModel
    head: Head | None
    kwargs: dict[str, Any]
    mesh: DeviceMesh | None = None  # the ranks that stream together, because FSDP2 has sharded the weights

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

    @property
    def keep(self) -> int:
        """How many last tokens need logits; 0 for all."""
        return 0 if self.head is None else self.head.keep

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
        footprint, gradients = Footprint.of(config, weight_size, size), self._gradient_bytes()
        wants_cache = cache is not None or (self.kwargs.get("use_cache") and not gradients)
        loss = head is not None and head.labels is not None and not wants_cache
        mode = Mode.CACHE if wants_cache or (self.option("use_cache") and not loss) else Mode.SCORE
        mode = Mode.TRAIN if gradients else mode
        results = batch * length * footprint.routing if self.option("output_router_logits") else 0
        results += 0 if loss else self.output_bytes(mode, size) * (1 + bool(gradients))
        # Autocast's copy of the head, and its gradient from one chunk of the loss.
        head_weight = None if head is None else head.model.get_output_embeddings().weight
        copies = 0 if head_weight is None else (size < weight_size) + (head_weight.requires_grad and bool(gradients))
        fixed = (
            gradients + copies * config.vocab_size * config.hidden_size * size + self._gathered_bytes(bool(gradients))
        )
        past = int(cache.get_seq_length()) if cache is not None and mode is Mode.CACHE else 0
        return Job(footprint, mode, batch, length, past, loss, results, fixed, tokens_on_host(cache))

    def output_bytes(self, mode: Mode, size: int) -> int:
        """Of the hidden states that the backbone returns, and of logits of this element size."""
        head, config, (batch, length) = self.head, self.backbone.config, self.tokens.shape[:2]
        kept = min(head.keep or length, length) if head is not None and mode is Mode.CACHE else length
        logits = 0 if head is None else head.n_logits * config.vocab_size * size
        return batch * (kept * config.hidden_size * self.backbone.dtype.itemsize + logits)

    def _gradient_bytes(self) -> int:
        """An fp32 sum and one segment's part, for everything that is trained; 0 if nothing is."""
        if not torch.is_grad_enabled():
            return 0
        cached = [] if self.cache is None else [getattr(layer, "keys", None) for layer in self.cache.layers]
        tensors = (each for each in (*self.model.parameters(), self.tokens, *cached) if each is not None)
        return sum(held_elements(each) * (4 + each.itemsize) for each in tensors if each.requires_grad)

    def _gathered_bytes(self, training: bool) -> int:
        """Sharded weights while they are whole: one layer and all outside the layers, twice, and their gradients."""
        if self.mesh is None:
            return 0

        def size(module: torch.nn.Module) -> int:
            trained = sum(each.numel() * (8 + each.itemsize) for each in module.parameters() if each.requires_grad)
            return sum(2 * each.numel() * each.itemsize for each in module.parameters()) + training * trained

        layers = list(map(size, self.backbone.layers))
        return size(self.model) - sum(layers) + max(layers)

    def is_watched(self) -> bool:
        modules = itertools.islice(self.backbone.modules(), 1, None)
        return any(has_users_hooks(module, but_fsdps=self.mesh is not None) for module in modules)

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
        if self.kwargs.get("is_causal") is False:
            return "it attends in both directions"
        if self.mesh is None and fsdp.is_managed(self.backbone):
            return "of sharded weights it takes only FSDP2's, layer by layer and after enable_streaming on every rank"
        if self.mesh is not None and not fsdp.is_managed(self.model):
            return "FSDP2 would not see the loss. Apply fully_shard to the model with its head too"
        if mode is Mode.TRAIN and self.is_watched():
            return "hooks on the model's modules would see segments, and their own tensors get no gradient. Remove them"
        return None if mode is Mode.CACHE else self.obstacle_to_blocks()

    def obstacle_to_blocks(self) -> str | None:
        """Why attention cannot reach keys that lie in blocks."""
        if self.backbone.config._attn_implementation != "cqsa":
            return 'it needs attn_implementation="cqsa"'
        if self.mesh is not None:
            return None
        weights = list(self.model.parameters())
        sharded = any(map(fsdp.is_managed, self.model.modules())) or any(hasattr(weight, "ds_id") for weight in weights)
        if sharded or any(weight.device != self.tokens.device or is_sharded(weight) for weight in weights):
            return "it needs all weights whole, on the device of the input"
        return None

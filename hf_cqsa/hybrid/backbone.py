"""The hybrid's backbone, and the base of its Transformers classes."""

import copy
import os
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.cache_utils import Cache
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.models.jamba.modeling_jamba import JambaExperts
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from cqsa_kernels.dispatch import accumulation_dtype
from hf_cqsa.checkpoints import check_complete, check_files
from hf_cqsa.compat import CACHE, CACHE_NAMES
from hf_cqsa.distributed.calls import prepare_backbone, splittable
from hf_cqsa.hybrid import inputs
from hf_cqsa.hybrid.attention import FullAttention, RotaryEmbedding
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.hub import InstalledCode
from hf_cqsa.hybrid.layer import CQSAHybridLayer
from hf_cqsa.hybrid.mixer import CausalConv, Mamba2Mixer, random_a_log, random_dt_bias
from hf_cqsa.hybrid.mlp import Router
from hf_cqsa.hybrid.norm import residual_norm
from hf_cqsa.hybrid.replay.pauses import pause_for_captures
from hf_cqsa.hybrid.replay.recording import Recording
from hf_cqsa.hybrid.replay.session import forget, replayed
from hf_cqsa.kinds import DYNAMIC_ROPE
from hf_cqsa.modules import has_activated_lora
from hf_cqsa.streaming.calls import call_backbone, streamed
from hf_cqsa.streaming.whole import Whole

OUTPUT_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")


class CQSAHybridPreTrainedModel(InstalledCode, PreTrainedModel):
    config: CQSAHybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["CQSAHybridLayer"]
    _skip_keys_device_placement = CACHE_NAMES
    _keep_in_fp32_modules_strict: ClassVar = ["mamba.dt_bias", "mamba.A_log", "mamba.D"]
    _can_record_outputs: ClassVar = {
        "hidden_states": CQSAHybridLayer,
        "attentions": FullAttention,
        "router_logits": Router,
    }
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _is_stateful = True

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike | None, *args: Any, **kwargs: Any) -> Any:
        """Names a damaged file, and refuses missing tensors unless their list is asked for."""
        source = pretrained_model_name_or_path
        if source is not None and not kwargs.get("variant"):
            check_files(os.path.join(source, kwargs.get("subfolder") or ""))
        model, report = super().from_pretrained(source, *args, **kwargs | {"output_loading_info": True})
        missing_in_base = vars(model).pop("_missing_in_base", ())
        if kwargs.get("output_loading_info"):
            return model, report
        if source is not None:
            check_complete(model, model.name_or_path, missing_in_base)
            check_complete(model, source, report["missing_keys"])
        return model

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        """From an adapter's folder, `from_pretrained` reports on the adapter alone."""
        super()._adjust_missing_and_unexpected_keys(loading_info)
        if not self._hf_peft_config_loaded:
            self._missing_in_base = set(loading_info.missing_keys)

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        return super().get_correct_attn_implementation(requested_attention or "cqsa", is_init_check)

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """Transformers would look for its decorator in this file; the experts are Jamba's, which have it."""
        return True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Mamba2Mixer):
            init.copy_(module.dt_bias, random_dt_bias(module.dt_bias))
            init.copy_(module.A_log, random_a_log(module.A_log))
            init.ones_(module.D)
        elif isinstance(module, CausalConv):
            bound = module.weight.shape[-1] ** -0.5
            init.uniform_(module.weight, -bound, bound)
            init.zeros_(module.bias)
        elif isinstance(module, Router | JambaExperts) or "initial_scale" in vars(module):
            for weight in module.parameters(recurse=False):
                init.normal_(weight, 0.0, self.config.initializer_range * vars(module).get("initial_scale", 1))


class CQSAHybridModel(CQSAHybridPreTrainedModel):
    """The backbone. It handles padding and packing itself, because some trainers call it directly."""

    # Until `enable_streaming`. Every decode step asks, and a module is slow to deny an attribute.
    cqsa_streaming = None

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(CQSAHybridLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = residual_norm(config)
        self.rotary_emb = RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    @splittable(prepare_backbone)
    @streamed(call_backbone)
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | dict | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """`cache` and `past_key_values` are two names for one argument."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        embeds = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if "pieces" in kwargs:  # prepared already: a streamed segment, or one rank's part of a sequence
            assert position_ids is not None
            hidden_states = self.run_layers(embeds, position_ids, attention_mask=attention_mask, **kwargs)
            return MoeModelOutputWithPast(last_hidden_state=hidden_states)
        cache = past_key_values if cache is None else cache
        call = self._resolve(embeds, attention_mask, position_ids, cache, bool(use_cache), kwargs)
        kwargs["attention_mask"] = inputs.attention_mask(self.config, embeds, call)
        pause_for_captures()
        observed = any(kwargs.get(flag, getattr(self.config, flag)) for flag in OUTPUT_FLAGS)
        if observed or (result := replayed(self, embeds, call, **kwargs)) is None:
            pieces = inputs.pieces(self.config, embeds, call)
            result = self.run_layers(embeds, call.position_ids, pieces=pieces, past=call.cache, **kwargs)
        return MoeModelOutputWithPast(last_hidden_state=result, **{CACHE: call.cache})

    def describe_whole(self, tokens: Tensor, *arguments: Any) -> Whole:
        """See `describe_stock`."""
        call = self._resolve(tokens, *arguments)
        return inputs.describe_whole(self.config, tokens, self.dtype, call, self.pinned_rotary(call))

    def pinned_rotary(self, call: inputs.Inputs) -> dict[str, Any]:
        """Keywords for `run_layers` on a part of `call`."""
        shared = {}
        if self.rotary_emb.rope_type in DYNAMIC_ROPE:
            # Every run of every segment must use the frequencies that the whole call would choose.
            self.rotary_emb(torch.empty(0, device=call.position_ids.device), call.position_ids.max().view(1, 1))
            pinned = shared["rotary"] = copy.copy(self.rotary_emb)
            pinned.rope_type, pinned._buffers = "default", dict(pinned._buffers)
        return shared

    def run_layers(
        self,
        hidden_states: Tensor,
        position_ids: Tensor,
        rotary: LlamaRotaryEmbedding | None = None,
        recording: Recording | None = None,
        unread: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        rotation = self._rotation(hidden_states, position_ids, rotary, recording)
        if self.config.residual_in_fp32:
            hidden_states = hidden_states.to(accumulation_dtype(hidden_states.dtype))
        for number, layer in enumerate(self.layers, 1):
            last_unread = unread and number == len(self.layers)
            hidden_states = layer(hidden_states, rotation=rotation, recording=recording, unread=last_unread, **kwargs)
        return hidden_states if unread else self.norm(hidden_states)

    def _apply(self, *args: Any, **kwargs: Any) -> "CQSAHybridModel":
        """Moving or casting the weights makes the recorded steps useless, and their memory must go with them."""
        forget(self)
        return super()._apply(*args, **kwargs)

    def _resolve(
        self,
        tokens: Tensor,
        mask: Tensor | dict | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        use_cache: bool,
        kwargs: dict[str, Any],
    ) -> inputs.Inputs:
        if kwargs.get("is_causal") is False:
            raise ValueError("Recurrent layers are causal, so is_causal=False cannot be honoured. Leave it out.")
        if cache is not None and self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            raise ValueError("Gradient checkpointing would write to the cache twice. Pass no cache, or turn it off.")
        call = inputs.resolve(self.config, tokens, mask, position_ids, cache, use_cache, kwargs)
        if call.real is not None and not torch.compiler.is_compiling() and has_activated_lora(self):
            raise ValueError("Activated LoRA miscounts padded rows in recurrent layers. Pass one row at a time.")
        return call

    def _rotation(
        self, like: Tensor, position_ids: Tensor, pinned: LlamaRotaryEmbedding | None, recording: Recording | None
    ) -> tuple[Tensor, ...] | None:
        if self.config.position_embedding_type != "rope":
            return None
        if pinned is not None:
            return LlamaRotaryEmbedding.forward(pinned, like, position_ids)
        if recording is not None and self.rotary_emb.rope_type in DYNAMIC_ROPE:
            rotary = self.rotary_emb
            results = like.new_zeros(2, *position_ids.shape, 2 * len(rotary.inv_freq))
            return recording.gap(lambda **_: rotary(like, position_ids), *results)
        return self.rotary_emb(like, position_ids)

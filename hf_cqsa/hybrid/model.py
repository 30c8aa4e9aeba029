"""The hybrid's Transformers classes."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.cache_utils import Cache
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from hf_cqsa.compat import CACHE, CACHE_NAMES
from hf_cqsa.hybrid import inputs
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.hub import InstalledCode
from hf_cqsa.hybrid.layer import CQSAHybridLayer
from hf_cqsa.hybrid.mixer import CausalConv, Mamba2Mixer, random_a_log, random_dt_bias


class CQSAHybridPreTrainedModel(InstalledCode, PreTrainedModel):
    config: CQSAHybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["CQSAHybridLayer"]
    _skip_keys_device_placement = CACHE_NAMES
    _keep_in_fp32_modules_strict: ClassVar = ["mamba.dt_bias", "mamba.A_log", "mamba.D"]
    _can_record_outputs: ClassVar = {"hidden_states": CQSAHybridLayer, "attentions": LlamaAttention}
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _is_stateful = True

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        return super().get_correct_attn_implementation(requested_attention or "cqsa", is_init_check)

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


class CQSAHybridModel(CQSAHybridPreTrainedModel):
    """The backbone. It handles padding and packing itself, because some trainers call it directly."""

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(CQSAHybridLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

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
    ) -> BaseModelOutputWithPast:
        """`cache` and `past_key_values` are two names for one argument."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if kwargs.get("is_causal") is False:
            raise ValueError("Recurrent layers are causal, so is_causal=False cannot be honoured. Leave it out.")
        hidden_states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        packing = {name: kwargs.pop(name, None) for name in inputs.PACKING_KEYWORDS}
        cache, position_ids, mask, pieces = inputs.prepare(
            self.config,
            hidden_states,
            attention_mask,
            position_ids,
            past_key_values if cache is None else cache,
            bool(use_cache),
            packing,
        )
        # At position zero, RoPE turns nothing.
        rotated = position_ids if self.config.position_embedding_type == "rope" else torch.zeros_like(position_ids)
        rotation = self.rotary_emb(hidden_states, rotated)
        for layer in self.layers:
            hidden_states = layer(
                hidden_states,
                position_embeddings=rotation,
                pieces=pieces,
                attention_mask=mask,
                **{CACHE: cache},
                **kwargs,
            )
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden_states), **{CACHE: cache})


class CQSAHybridForCausalLM(CQSAHybridPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__(config)
        self.model = CQSAHybridModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.loss_type = "ForCausalLM"
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | dict | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **{CACHE: past_key_values if cache is None else cache},
            **kwargs,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(outputs.last_hidden_state[:, kept]), None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **{CACHE: getattr(outputs, CACHE)},
        )

    def create_masks_for_generate(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, **kwargs: Any
    ) -> dict[str, Tensor | None]:
        """For static caches. Transformers' version forgets that a single token can be padding."""
        return inputs.masks_by_layer_type(self.config, inputs_embeds, attention_mask, kwargs[CACHE])


class CQSAHybridForSequenceClassification(GenericForSequenceClassification, CQSAHybridPreTrainedModel):
    """Classifies by the last token that is not padding."""

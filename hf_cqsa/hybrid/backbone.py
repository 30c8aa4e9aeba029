"""The hybrid's backbone, and the base of its Transformers classes."""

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

from hf_cqsa.compat import CACHE, CACHE_NAMES
from hf_cqsa.hybrid import inputs
from hf_cqsa.hybrid.attention import FullAttention
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.hub import InstalledCode
from hf_cqsa.hybrid.layer import CQSAHybridLayer, RMSNorm
from hf_cqsa.hybrid.mixer import CausalConv, Mamba2Mixer, random_a_log, random_dt_bias
from hf_cqsa.hybrid.mlp import Router
from hf_cqsa.hybrid.replay.fingerprint import DYNAMIC_ROPE
from hf_cqsa.hybrid.replay.recording import Recording
from hf_cqsa.hybrid.replay.session import forget, replayed
from hf_cqsa.modules import has_activated_lora

# A prompt goes through the model in segments whose activations take about this much.
SEGMENT_BYTES = 2**31
MIN_SEGMENT_TOKENS = 256
# The device idles while a step's first graph is launched, so the first ones are short.
CUTS = (1, 3)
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

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(CQSAHybridLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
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
        tokens_to_keep: int = 0,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """`cache` and `past_key_values` are two names for one argument.

        With `tokens_to_keep`, `last_hidden_state` need only cover that many last tokens.
        """
        tokens, cache = (
            input_ids if inputs_embeds is None else inputs_embeds,
            past_key_values if cache is None else cache,
        )
        if tokens is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if kwargs.get("is_causal") is False:
            raise ValueError("Recurrent layers are causal, so is_causal=False cannot be honoured. Leave it out.")
        if cache is not None and self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            raise ValueError("Gradient checkpointing would write to the cache twice. Pass no cache, or turn it off.")
        packing = {name: kwargs.pop(name, None) for name in inputs.PACKING_KEYWORDS}
        call = inputs.resolve(self.config, tokens, attention_mask, position_ids, cache, bool(use_cache), packing)
        if call.real is not None and not torch.compiler.is_compiling() and has_activated_lora(self):
            raise ValueError("Activated LoRA miscounts padded rows in recurrent layers. Pass one row at a time.")
        observed = any(kwargs.get(flag, getattr(self.config, flag)) for flag in OUTPUT_FLAGS)
        size = call.length if observed else self._segment_tokens(len(tokens), call)
        if size >= call.length:
            hidden_states = self._run(tokens, inputs_embeds is not None, call, not observed, kwargs)
        else:
            kept = []
            for start in range(0, call.length, size):
                stop = min(start + size, call.length)
                unread = 0 < tokens_to_keep <= call.length - stop
                context = {"coming": call.length - stop, "last_position": call.position_ids.max(), "unread": unread}
                part = inputs.segment(self.config, call, start, stop)
                result = self._run(tokens[:, start:stop], inputs_embeds is not None, part, False, kwargs | context)
                kept += [] if unread else [result]
            hidden_states = torch.cat(kept, 1)
        return MoeModelOutputWithPast(last_hidden_state=hidden_states, **{CACHE: call.cache})

    def run_layers(
        self,
        hidden_states: Tensor,
        position_ids: Tensor,
        last_position: Tensor | None = None,
        recording: Recording | None = None,
        unread: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        rotation = self._rotation(hidden_states, position_ids, last_position, recording)
        for number, layer in enumerate(self.layers, 1):
            last_unread = unread and number == len(self.layers)
            hidden_states = layer(hidden_states, rotation=rotation, recording=recording, unread=last_unread, **kwargs)
            if recording is not None and number in CUTS:
                recording.cut()
        return hidden_states if unread else self.norm(hidden_states)

    def _apply(self, *args: Any, **kwargs: Any) -> "CQSAHybridModel":
        """Moving or casting the weights makes the recorded steps useless, and their memory must go with them."""
        forget(self)
        return super()._apply(*args, **kwargs)

    def _run(self, tokens: Tensor, embedded: bool, call: inputs.Call, may_replay: bool, kwargs: dict) -> Tensor:
        embeds = tokens if embedded else self.embed_tokens(tokens)
        kwargs = kwargs | {"attention_mask": inputs.attention_mask(self.config, embeds, call)}
        if may_replay and (hidden_states := replayed(self, embeds, call, **kwargs)) is not None:
            return hidden_states
        pieces = inputs.pieces(self.config, embeds, call)
        return self.run_layers(embeds, call.position_ids, pieces=pieces, past=call.cache, **kwargs)

    def _segment_tokens(self, batch: int, call: inputs.Call) -> int:
        """Only a cache can carry the past from one segment to the next."""
        if call.length <= MIN_SEGMENT_TOKENS or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return call.length
        cuttable = call.mask is None or (isinstance(call.mask, Tensor) and call.mask.dim() == 2)
        if call.cache is None or call.rollback or not cuttable:
            return call.length
        config = self.config
        experts = config.num_experts_per_tok if config.num_experts > 1 else 1
        token_bytes = (3 * experts * config.intermediate_size + 4 * config.hidden_size) * self.dtype.itemsize
        return max(SEGMENT_BYTES // (batch * token_bytes * MIN_SEGMENT_TOKENS), 1) * MIN_SEGMENT_TOKENS

    def _rotation(
        self, like: Tensor, position_ids: Tensor, last_position: Tensor | None, recording: Recording | None
    ) -> tuple[Tensor, ...] | None:
        if self.config.position_embedding_type != "rope":
            return None
        # A segment must give dynamic RoPE the last position of the whole call.
        if last_position is not None:
            extended = torch.cat([position_ids, last_position.expand(len(position_ids), 1)], 1)
            return tuple(x[:, :-1].contiguous() for x in self.rotary_emb(like, extended))
        if recording is not None and self.rotary_emb.rope_type in DYNAMIC_ROPE:
            rotary, results = self.rotary_emb, like.new_zeros(2, *position_ids.shape, self.config.head_dim)
            return recording.gap(lambda **_: rotary(like, position_ids), *results)
        return self.rotary_emb(like, position_ids)

"""The hybrid's configuration."""

import os
from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict
from transformers import LlamaConfig

from hf_cqsa.compat import CACHE_NAMES
from hf_cqsa.hybrid import hub
from hf_cqsa.hybrid.state import Slot
from hf_cqsa.kinds import ATTENTION, HYBRID, RECURRENT
from hf_cqsa.ranges import check_ranges

FORMAT_VERSION = 1
POSITION_EMBEDDINGS = ("rope", "nope")


def _check_format(version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format_version {version!r}, and this release of hf-cqsa reads {FORMAT_VERSION}. "
            "Upgrade hf-cqsa."
        )


@strict
class CQSAHybridConfig(hub.InstalledCode, LlamaConfig):
    """Llama's fields, and:

    Args:
        intermediate_size: As in Llama; 0 gives layers without an MLP, as in Mamba-2.
        rope_parameters: As in Llama; a "partial_rotary_factor" in it turns only that share of each head, as in Bamba.
        layer_types: "full_attention" or "linear_attention" (Mamba-2) for each layer.
        attn_layer_period: Without `layer_types`, one layer in this many has attention.
        attn_layer_offset: Which layer of each period that is; the last by default.
        mamba_n_heads: Heads of a Mamba-2 mixer; `num_attention_heads` by default.
        mamba_d_head: Channels of such a head; `head_dim` by default.
        mamba_d_state: State size of each channel.
        mamba_n_groups: Groups of heads that share B, C and a norm.
        mamba_d_conv: Width of the causal convolution.
        local_window: If positive, Mamba-2 layers also attend to this many latest tokens, the current one included.
        local_sinks: Such layers also attend to this many first tokens of the document.
        position_embedding_type: "rope", or "nope" for attention without positions, as in Jamba.
        use_qk_norm: Normalise each head's queries and keys before RoPE, as Qwen3 does.
        residual_in_fp32: Sum the layers' results in fp32 whatever the model's dtype, as Mamba-2 does.
        num_experts: Experts in each sparse MLP; 1 keeps every MLP dense.
        num_experts_per_tok: How many of them the router picks for a token.
        expert_layer_period: One layer in this many has experts.
        expert_layer_offset: Which layer of each period that is; the last by default.
        router_aux_loss_coef: The weight of the balancing loss; 0.001 with experts, else 0.
        output_router_logits: Return the routers' logits and add the balancing loss outside training too.
        format_version: The checkpoint format.
    """

    model_type = HYBRID
    keys_to_ignore_at_inference = CACHE_NAMES
    attribute_map: ClassVar = {"num_local_experts": "num_experts"}
    base_model_tp_plan = None
    base_model_pp_plan = None
    # Transformers' caches give each recurrent layer this many slots.
    number_of_conv_states = len(Slot)

    layer_types: list[str] | None = None
    attn_layer_period: int = 8
    attn_layer_offset: int | None = None
    mamba_n_heads: int | None = None
    mamba_d_head: int | None = None
    mamba_d_state: int = 128
    mamba_n_groups: int = 1
    mamba_d_conv: int = 4
    local_window: int = 0
    local_sinks: int = 4
    position_embedding_type: str = "rope"
    use_qk_norm: bool = False
    residual_in_fp32: bool = False
    num_experts: int = 1
    num_experts_per_tok: int = 2
    expert_layer_period: int = 2
    expert_layer_offset: int | None = None
    router_aux_loss_coef: float | int | None = None
    output_router_logits: bool = False
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        _check_format(self.format_version)
        check_ranges(vars(self))  # before anything counts or divides by them
        if self.layer_types is None:
            attends = (self._falls_on("attn_layer", layer) for layer in range(self.num_hidden_layers))
            self.layer_types = [ATTENTION if each else RECURRENT for each in attends]
        if self.router_aux_loss_coef is None:
            self.router_aux_loss_coef = 0.001 if self.num_experts > 1 else 0.0
        super().__post_init__(**kwargs)
        if self.mamba_n_heads is None:
            self.mamba_n_heads = self.num_attention_heads
        if self.mamba_d_head is None:
            self.mamba_d_head = self.head_dim
        self.auto_map = hub.auto_map()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Another format may give fields other types, and the complaint about those would hide the cause."""
        _check_format(config_dict.get("format_version", FORMAT_VERSION))
        return super().from_dict(config_dict, **kwargs)

    @property
    def rotary_share(self) -> float:
        return self.rope_parameters.get("partial_rotary_factor", 1.0)

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 1 and self._falls_on("expert_layer", layer)

    def _falls_on(self, pattern: str, layer: int) -> bool:
        period, offset = getattr(self, f"{pattern}_period"), getattr(self, f"{pattern}_offset")
        offset = period - 1 if offset is None else offset
        if not 0 <= offset < period:
            raise ValueError(f"{pattern}_offset ({offset}) must be at least 0 and below {pattern}_period ({period}).")
        return layer % period == offset

    def validate_hybrid(self) -> None:
        """Run by `strict`, on creation and before every save."""
        check_ranges(vars(self))
        if unknown := set(self.layer_types or ()) - {ATTENTION, RECURRENT}:
            raise ValueError(f"layer_types may hold only {ATTENTION!r} and {RECURRENT!r}; got {sorted(unknown)}.")
        for groups, heads in (("mamba_n_groups", "mamba_n_heads"), ("num_key_value_heads", "num_attention_heads")):
            if getattr(self, heads) % getattr(self, groups):
                raise ValueError(f"{groups} ({getattr(self, groups)}) must divide {heads} ({getattr(self, heads)}).")
        if self.position_embedding_type not in POSITION_EMBEDDINGS:
            raise ValueError(
                f"position_embedding_type must be one of {POSITION_EMBEDDINGS}; got {self.position_embedding_type!r}."
            )
        if self.position_embedding_type == "rope" and self.head_dim % 2:
            raise ValueError(
                f'RoPE needs an even head_dim; got {self.head_dim}. Or set position_embedding_type="nope".'
            )
        if self.position_embedding_type == "rope" and not 2 <= self.rotary_share * self.head_dim <= self.head_dim:
            raise ValueError(f"partial_rotary_factor must be between 2 / head_dim and 1; got {self.rotary_share}.")

    def validate_experts(self) -> None:
        if self.num_experts <= 1:
            return
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) must be at most num_experts ({self.num_experts})."
            )
        if not any(map(self.has_experts, range(self.num_hidden_layers))):
            raise ValueError("expert_layer_period and expert_layer_offset give no layer experts. Lower one of them.")
        if not self.intermediate_size:
            raise ValueError("Experts are MLPs, so they need an intermediate_size above 0. Or set num_experts=1.")
        if self.mlp_bias:
            raise ValueError("Experts have no biases. Set mlp_bias=False, or num_experts=1.")

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        hub.write_loader(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

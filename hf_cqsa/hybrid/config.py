"""The hybrid's configuration."""

import os
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import LlamaConfig

from hf_cqsa.compat import CACHE_NAMES
from hf_cqsa.hybrid import hub
from hf_cqsa.hybrid.state import Slot

FORMAT_VERSION = 1
ATTENTION, RECURRENT = "full_attention", "linear_attention"
POSITION_EMBEDDINGS = ("rope", "nope")
LOWEST_VALUES = {
    "num_hidden_layers": 1,
    "mamba_n_heads": 1,
    "mamba_d_head": 1,
    "mamba_d_state": 1,
    "mamba_n_groups": 1,
    "mamba_d_conv": 2,
    "local_window": 0,
    "local_sinks": 0,
}


@strict
class CQSAHybridConfig(hub.InstalledCode, LlamaConfig):
    """Llama's fields, and:

    Args:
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
        num_experts: Only 1, a dense MLP, is supported.
        format_version: The checkpoint format.
    """

    model_type = "cqsa_hybrid"
    keys_to_ignore_at_inference = CACHE_NAMES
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
    num_experts: int = 1
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version != FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format_version {self.format_version}, and this release of hf-cqsa reads "
                f"{FORMAT_VERSION}. Upgrade hf-cqsa."
            )
        if self.layer_types is None:
            self.layer_types = self._periodic_layers()
        super().__post_init__(**kwargs)
        if self.mamba_n_heads is None:
            self.mamba_n_heads = self.num_attention_heads
        if self.mamba_d_head is None:
            self.mamba_d_head = self.head_dim
        self.auto_map = hub.auto_map()

    def _periodic_layers(self) -> list[str]:
        period = self.attn_layer_period
        offset = period - 1 if self.attn_layer_offset is None else self.attn_layer_offset
        if not 0 <= offset < period:
            raise ValueError(f"attn_layer_offset ({offset}) must be at least 0 and below attn_layer_period ({period}).")
        return [ATTENTION if layer % period == offset else RECURRENT for layer in range(self.num_hidden_layers)]

    def validate_hybrid(self) -> None:
        """Run by `strict`, on creation and before every save."""
        for field, lowest in LOWEST_VALUES.items():
            if getattr(self, field) < lowest:
                raise ValueError(f"{field} must be at least {lowest}; got {getattr(self, field)}.")
        if unknown := set(self.layer_types or ()) - {ATTENTION, RECURRENT}:
            raise ValueError(f"layer_types may hold only {ATTENTION!r} and {RECURRENT!r}; got {sorted(unknown)}.")
        for groups, heads in (("mamba_n_groups", "mamba_n_heads"), ("num_key_value_heads", "num_attention_heads")):
            if getattr(self, heads) % getattr(self, groups):
                raise ValueError(f"{groups} ({getattr(self, groups)}) must divide {heads} ({getattr(self, heads)}).")
        if self.position_embedding_type not in POSITION_EMBEDDINGS:
            raise ValueError(
                f"position_embedding_type must be one of {POSITION_EMBEDDINGS}; got {self.position_embedding_type!r}."
            )
        if self.num_experts != 1:
            raise ValueError(f"num_experts must be 1, as this release has only dense MLPs; got {self.num_experts}.")

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        hub.write_loader(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

"""`enable_streaming`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_cqsa.kinds import DYNAMIC_ROPE, HYBRID
from hf_cqsa.ranks.agreement import world_size
from hf_cqsa.sizes import parse_size
from hf_cqsa.streaming.calls import call_backbone, call_head
from hf_cqsa.streaming.settings import Settings

# In these, tokens meet only in the attention interface, and positions come only from position_ids.
STOCK_FAMILIES = (
    *("gemma", "gemma2", "gemma3_text", "gpt_oss", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
)
Model = TypeVar("Model", bound=nn.Module)


def enable_streaming(model: Model, device_memory: int | str | None = None, segment_tokens: int | None = None) -> Model:
    """Make calls that would not fit run segment by segment, with the same loss, gradients and tokens.

    Args:
        model: A hybrid or a supported stock decoder, bare or wrapped by PEFT. It is changed in place, and returned.
        device_memory: The most that this process may hold on the device, weights included, in bytes or as a string
            such as "24GiB". By default, whatever is free.
        segment_tokens: Pins the length of a segment, and streams every call that is longer.
    """
    if segment_tokens is not None and (type(segment_tokens) is not int or segment_tokens < 1):
        raise ValueError(f"segment_tokens must be a positive integer, or None; got {segment_tokens!r}.")
    settings = Settings(parse_size("device_memory", device_memory), segment_tokens)
    root = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if root is None:
        raise TypeError(f"enable_streaming needs a Transformers model; got {type(model).__name__}.")
    backbone, weights = root.base_model, sum(weight.nbytes for weight in root.parameters())
    check_streamable(root.config)
    if not type(backbone).__module__.startswith(("transformers.", "hf_cqsa.")):
        raise ValueError(
            f"{type(backbone).__name__} is custom code, which may not stream exactly. Load the stock class."
        )
    weights //= world_size()  # FSDP may yet shard them
    if settings.device_memory is not None and settings.device_memory <= weights:
        raise ValueError(f"device_memory includes the weights, which take {weights:,} bytes; got {device_memory!r}.")
    root.set_attn_implementation("cqsa")
    if root.config.model_type != HYBRID:
        _install(backbone, call_backbone)
        if root.get_output_embeddings() is not None and _has_own_forward(root):
            _install(root, call_head)
    backbone.cqsa_streaming = settings
    return model


def check_streamable(config: PreTrainedConfig) -> None:
    if config.model_type == HYBRID:
        return
    if config.model_type not in STOCK_FAMILIES:
        raise ValueError(
            f"Models of type {config.model_type!r} are not known to stream exactly. "
            f"Use a hybrid, or one of: {', '.join(STOCK_FAMILIES)}."
        )
    ropes = [config.rope_parameters, *filter(lambda value: isinstance(value, dict), config.rope_parameters.values())]
    if dynamic := {rope.get("rope_type") for rope in ropes}.intersection(DYNAMIC_ROPE):
        raise ValueError(
            f"RoPE of type {dynamic.pop()!r} depends on a call's length, which segments would change. "
            'Use a fixed kind, such as "yarn".'
        )
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise ValueError("This model attends in both directions, and only causal ones can be streamed.")


def _has_own_forward(model: PreTrainedModel) -> bool:
    """Beneath accelerate's wrappers. A trainer that has put in its own, as TRL's do, computes the loss itself."""
    forward = vars(model).get("_original_forward") or vars(model).get("_old_forward") or model.forward
    return getattr(forward, "__func__", None) is type(model).forward


def _install(module: PreTrainedModel, call: Callable[..., Any]) -> None:
    """On the instance, as accelerate does with its hooks. The class stays as it is."""
    if not vars(module).get("cqsa_wrapped"):
        module.forward = functools.update_wrapper(functools.partial(call, module, module.forward), module.forward)
        module.cqsa_wrapped = True

"""The attention function that Transformers calls under `attn_implementation="cqsa"`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedConfig

from hf_cqsa.attention.attend import attend, make_call
from hf_cqsa.attention.lazy_mask import LazyMask, intersect
from hf_cqsa.attention.mask import Mask, as_broadcastable, split_dense_mask, window_bounds
from hf_cqsa.attention.planner import Limits
from hf_cqsa.sizes import parse_size

# Keywords that would change the result or ask for more of it, and that no tile can honour.
UNSUPPORTED = {
    "indices": "sparse attention by token indices",
    "block_indices": "sparse attention by block indices",
    "head_mask": "a head mask",
    "output_attentions": "attention weights, which are never built",
}


def limits_of(config: Any) -> Limits:
    return Limits(parse_size("cqsa_memory_budget", getattr(config, "cqsa_memory_budget", None)))


def set_memory_budget(model: nn.Module, size: int | str | None) -> None:
    """Set `cqsa_memory_budget` on every config in `model`. Multimodal models and T5 have several."""
    parse_size("size", size)
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config.cqsa_memory_budget = size


def cqsa_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, tokens, dim] in, [batch, tokens, heads, value_dim] out."""
    for name, meaning in UNSUPPORTED.items():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise NotImplementedError(f'"cqsa" cannot serve `{name}`: {meaning}. Use attn_implementation="eager".')
    # Under streaming, `key` holds only the latest keys. `past` knows the others, and how many the mask covers.
    past = kwargs.get("cqsa_segment")
    if not isinstance(key, Tensor):
        past, key = key.cqsa_past, key.cqsa_past.keys
    lengths = (query.shape[2], key.shape[2]) if past is None else past.extent(query.shape[2])
    mask, bias = _mask(
        module, query, key, lengths, attention_mask, kwargs.get("is_causal"), kwargs.get("sliding_window")
    )
    built = attention_mask.built if isinstance(attention_mask, LazyMask) else None
    if kwargs.get("cu_seq_lens_q") is not None:
        built = None
        mask = _within_sequences(mask, query, lengths, kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k"))
    if position_bias is not None:
        position_bias = as_broadcastable("position_bias", position_bias, (*query.shape[:3], key.shape[2]), query.device)
        bias = position_bias if bias is None else bias + position_bias
    if s_aux is not None or sinks is not None:
        logits = s_aux.reshape(-1, 1) if s_aux is not None else sinks[..., 0]  # type: ignore[index]
        sinks = as_broadcastable("The sinks", logits, query.shape[:3], query.device)
    call = make_call(
        query,
        key,
        value,
        mask,
        limits_of(getattr(module, "config", None)),
        query.device,
        scale=scaling,
        bias=bias,
        sinks=sinks,
        softcap=softcap,
        dropout_p=dropout,
    )
    if past is not None and (bias is not None or mask.blocks is not None):
        raise NotImplementedError("Streaming serves no attention bias and no custom mask function.")
    out = attend(call, built=built) if past is None else past.attend(module.layer_idx, call)
    return out.transpose(1, 2).contiguous(), None


def _mask(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    lengths: tuple[int, int],
    given: Tensor | None,
    is_causal: bool | None,
    window: int | None,
) -> tuple[Mask, Tensor | None]:
    """The mask and the bias. A given mask already says what `is_causal` and `window` say."""
    batch, (n_queries, n_keys) = query.shape[0], lengths
    if isinstance(given, LazyMask):
        mask = given.description
        if given.lengths != (n_queries, n_keys):
            raise NotImplementedError(
                f"This model made a mask for {given.lengths} queries and keys, then attends with {n_queries, n_keys}. "
                'Load it with attn_implementation="sdpa" or "eager".'
            )
        if mask.spans is None and (mask.allowed is None or mask.allowed.device == query.device):
            return mask, None
        spans, allowed = (None if x is None else x.to(query.device) for x in (mask.spans, mask.allowed))
        if spans is not None and spans.shape[1] != batch:
            spans = spans.expand(-1, batch, -1, -1).contiguous()
        return Mask(mask.lower, mask.upper, spans, allowed, mask.blocks), None
    if given is not None:
        allowed, bias = split_dense_mask(given, query, key)
        return Mask(allowed=allowed), bias
    past = n_keys - n_queries
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    lower, upper = window_bounds(past, window)
    return Mask(lower, past if causal else upper), None


def _within_sequences(
    mask: Mask, query: Tensor, lengths: tuple[int, int], ends: Tensor, key_ends: Tensor | None
) -> Mask:
    """Keep attention inside the sequences of a flattened batch, whose cumulative lengths are `ends`."""
    batch, (tokens, n_keys) = len(query), lengths
    alike = key_ends is None or key_ends is ends or torch.compiler.is_compiling() or torch.equal(key_ends, ends)
    if batch != 1 or n_keys != tokens or not alike:
        raise NotImplementedError(
            f"cu_seq_lens_q needs one row whose keys are its queries; got {batch} row(s) of {tokens} queries and "
            f"{n_keys} keys. Flatten the batch, pass no cache, and make cu_seq_lens_k the same."
        )
    # The first and the last bound may be left out.
    ends = pad(pad(ends.to(query.device).flatten(), (1, 0)), (0, 1), value=tokens)
    sequence = torch.searchsorted(ends, torch.arange(tokens, device=query.device), right=True)
    bounds = [(ends[sequence - 1], ends[sequence])]
    if mask.spans is not None:
        bounds.append((mask.spans[0, :, 0], mask.spans[1, :, 0]))
    return mask._replace(spans=intersect(bounds, 1, tokens, tokens))

"""Compares a hybrid's logits with a stock model's.

Half precision's noise would hide a real fault, so both run in fp32, widened one layer at a time.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from cqsa_conversion import ConversionError
from cqsa_conversion.stock.releases import keep_to_pytorch, normalise_by_group

# Positions are spread out, so that RoPE's slow frequencies count too.
TOKENS, REACH = 80, 8192
# The stock scan's temporaries grow with the square of its chunk: gigabytes at the usual 256.
CHUNK = 16
TOLERANCE = 1e-3


def logit_difference(hybrid: PreTrainedModel, stock: PreTrainedModel) -> float:
    """The RMS difference over the RMS logit. Raises if it is more than rounding explains."""
    for module in list(stock.modules()):
        if hasattr(module, "A_log"):
            module.chunk_size = CHUNK
            normalise_by_group(module)
            keep_to_pytorch(module)
    config = hybrid.config
    ids = torch.randint(config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(TOKENS)[None] * max(min(config.max_position_embeddings, REACH) // TOKENS, 1)
    ours, theirs = (_logits(model, ids, positions, stock.dtype) for model in (hybrid, stock))
    if not ours.isfinite().all():
        raise ConversionError("The model's logits are not finite, so nothing was written. Check its weights.")
    difference = float((ours - theirs).norm() / ours.norm())
    if not difference <= TOLERANCE:
        raise ConversionError(
            f"The logits of {type(stock).__name__} differ from the hybrid's by {difference:.2g} of their size, so "
            "nothing was written. One of them has a setting that the other ignores: keep the model as it is."
        )
    return difference


@torch.no_grad()
def _logits(model: PreTrainedModel, ids: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """Weights pass through `dtype`, because the stock classes round even the mixers' fp32 vectors to it."""
    stored: dict[nn.Parameter, Tensor] = {}

    def widen(block: nn.Module, _: object) -> None:
        for weight in block.parameters():
            stored[weight], weight.data = weight.data, weight.data.to(dtype).float()

    def restore(*_: object) -> None:
        for weight, data in stored.items():
            weight.data = data
        stored.clear()

    backbone = model.base_model
    blocks = {*backbone.children(), *backbone.layers, model.lm_head} - {backbone.layers}
    hooks = [block.register_forward_pre_hook(widen) for block in blocks]
    hooks += [block.register_forward_hook(restore) for block in blocks]
    # Without a mask, the stock classes would take each jump in the positions for a new document.
    inputs = {
        "attention_mask": torch.ones_like(ids),
        "position_ids": positions,
        "use_cache": False,
        "return_dict": True,
    }
    # Mamba-2's own forward would narrow the head's input to the stored dtype.
    logits = model.lm_head(backbone(ids, **inputs).last_hidden_state)
    for hook in hooks:
        hook.remove()
    return logits

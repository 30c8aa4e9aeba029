"""The language-model head of a streamed call. The loss takes the logits a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_cqsa.arguments import IGNORED, targets_of
from hf_cqsa.streaming.recompute import recomputed


class Head(NamedTuple):
    """What the head's call tells its backbone."""

    model: PreTrainedModel
    forward: Callable[..., Any]  # the model's own
    keep: int  # how many last tokens need logits; 0 for all
    n_logits: int  # of each row
    labels: Tensor | None
    # Takes the loss if the backbone has worked it out, and whether it also returns every token's hidden state.
    deliver: Callable[[Tensor, bool], None]


def chunked_loss(head: Head, chunk_tokens: int, kwargs: dict[str, Any]) -> Callable[[Tensor, range], Tensor]:
    """A function from a segment's hidden states and tokens to its share of the loss."""
    assert head.labels is not None
    forward, ignored, vocab = head.forward, kwargs.get("ignore_index", IGNORED), head.model.config.vocab_size
    targets, count = kwargs.get("shift_labels"), kwargs.get("num_items_in_batch")
    targets = targets_of(head.labels, ignored) if targets is None else targets
    if targets.dim() == 1 and len(targets) % head.n_logits == 0:  # the stock loss flattens them in any case
        targets = targets.view(-1, head.n_logits)
    if targets.dim() == 1 or targets.shape[1] != head.n_logits:
        raise ValueError(f"labels must have one entry for each of the {head.n_logits} tokens; got {targets.shape[-1]}.")
    count = (targets != ignored).sum() if count is None else count

    def of_chunk(hidden_states: Tensor, targets: Tensor) -> Tensor:
        # Through the model's own forward, which knows of any cap or scale on its logits.
        logits = forward(cqsa_hidden_states=hidden_states, output_router_logits=False, return_dict=True).logits
        return ForCausalLMLoss(logits, None, vocab, count, ignored, targets.contiguous())

    def of_segment(hidden_states: Tensor, tokens: range) -> Tensor:
        chunks = (x.split(chunk_tokens, 1) for x in (hidden_states, targets[:, tokens.start : tokens.stop]))
        losses = [recomputed(of_chunk, *chunk) for chunk in zip(*chunks, strict=True)]
        return torch.stack(losses).sum()

    return of_segment


class LogitsError(AttributeError):
    """An AttributeError, so that code which only looks for tensors passes the placeholder by."""


class LogitsNotKept:
    """Stands in for the logits of a streamed call with labels."""

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise LogitsError(
            "This call was streamed, and its loss never held all logits. "
            "For logits, call the model without labels, and with logits_to_keep if they do not fit."
        )

    __getattr__ = __getitem__ = __truediv__ = __mul__ = __torch_function__ = _refuse

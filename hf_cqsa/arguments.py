"""Reads the arguments of a model's forward, as Transformers defines them."""

import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

IGNORED = -100
# The keyword by which a model learns that its call is one rank's part.
STRETCHES = "cqsa_stretches"


def by_keyword(kind: type, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(_parameters(kind)[: len(args)], args, strict=True)), **kwargs) if args else kwargs


@functools.cache
def _parameters(kind: Any) -> list[str]:
    parameters = inspect.signature(kind.forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]


def given_tokens(kwargs: dict[str, Any]) -> list[Tensor]:
    """The ids or the embeddings. A valid call has exactly one."""
    return [kwargs[name] for name in ("input_ids", "inputs_embeds") if kwargs.get(name) is not None]


def require_tokens(tokens: Tensor) -> None:
    if 0 in tokens.shape[:2]:
        raise ValueError(f"The input has no tokens: its shape is {tuple(tokens.shape)}. Pass at least one.")


def targets_of(labels: Tensor, ignored: int) -> Tensor:
    return pad(labels[..., 1:], (0, 1), value=ignored)


def kept_states(hidden_states: Tensor, keep: int | Tensor) -> Tensor:
    """`keep` is `logits_to_keep`: a count of last tokens, or positions or a mask, for all rows or for each."""
    if isinstance(keep, int):
        return hidden_states[:, -keep:]
    if keep.dim() != 2:
        return hidden_states[:, keep]
    return hidden_states[keep] if keep.dtype == torch.bool else hidden_states.take_along_dim(keep[..., None], 1)


def kept_count(keep: int | Tensor, length: int) -> int:
    """How many tokens that leaves of a row, on average."""
    if isinstance(keep, int):
        return min(keep or length, length)
    return math.ceil(keep.sum() / len(torch.atleast_2d(keep))) if keep.dtype == torch.bool else keep.shape[-1]

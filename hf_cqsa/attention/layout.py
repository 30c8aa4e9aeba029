"""The memory layout of [batch, heads, tokens, width] results."""

from torch import Tensor


def is_token_major(x: Tensor) -> bool:
    """Whether tokens lie outside heads in memory, as they do in Transformers."""
    return x.stride(1) < x.stride(2)


def empty_result(like: Tensor, width: int, token_major: bool) -> Tensor:
    batch, heads, tokens, _ = like.shape
    if token_major:
        return like.new_empty(batch, tokens, heads, width).transpose(1, 2)
    return like.new_empty(batch, heads, tokens, width)


def empty_gradient(x: Tensor) -> Tensor:
    return empty_result(x, x.shape[3], is_token_major(x))


def laid_out(x: Tensor, token_major: bool) -> Tensor:
    """`x` with the strides that `empty_result` gives; a copy only if it has others."""
    return x.transpose(1, 2).contiguous().transpose(1, 2) if token_major else x.contiguous()

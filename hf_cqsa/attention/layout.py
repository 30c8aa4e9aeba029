"""The memory layout of results."""

from torch import Tensor


def empty_result(like: Tensor, width: int) -> Tensor:
    """[batch, heads, tokens, width], with tokens outermost in memory if they are in `like`, as in Transformers."""
    batch, heads, tokens, _ = like.shape
    if like.stride(1) < like.stride(2):
        return like.new_empty(batch, tokens, heads, width).transpose(1, 2)
    return like.new_empty(batch, heads, tokens, width)


def laid_out_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` with the strides that `empty_result` gives; a copy only if it has others."""
    dense = x.transpose(1, 2) if like.stride(1) < like.stride(2) else x
    return x if dense.is_contiguous() else empty_result(like, x.shape[3]).copy_(x)

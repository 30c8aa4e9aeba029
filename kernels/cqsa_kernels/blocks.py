"""Device helpers that every kernel shares: block loads, stores and products."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)


def token_source(x: Tensor, tokens: int, columns: int, descriptor: bool) -> tuple[Any, tuple[int, ...] | None]:
    """The two arguments through which a kernel reaches blocks of x [batch, heads, tokens, width].

    They are a descriptor and None, if one is wanted and can express x; else x and its strides.
    """
    strides = x.stride()
    if descriptor and strides[3] == 1 and x.data_ptr() % 16 == 0:
        aligned = all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in strides[:3])
        if aligned:
            return TensorDescriptor(x, x.shape, strides, [1, 1, tokens, columns]), None
    return x, strides


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """a @ b + acc in fp32. Triton's default would round fp32 operands to 10 bits."""
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    """Two hardware approximations, each good to about 2^-22, in place of an exponential and a division."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def offset(strides: tl.tuple, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The 64-bit offset of an index into a tensor's two leading axes."""
    return tl.cast(first, tl.int64) * strides[0] + tl.cast(second, tl.int64) * strides[1]


@triton.jit
def token_pointers(X: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return X + offset(strides, batch, head) + tl.cast(tokens, tl.int64) * strides[2]


@triton.jit
def load_rows(
    Rows: tl.tensor, valid: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK] from one pointer per row; zero in invalid rows and beyond WIDTH."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(Rows[:, None] + columns.to(tl.int64) * stride, valid[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def store_rows(
    Rows: tl.tensor, valid: tl.tensor, stride: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, ADD: tl.constexpr
) -> None:
    if ADD:
        block += load_rows(Rows, valid, stride, WIDTH, block.shape[1])
    columns = tl.arange(0, block.shape[1])[None, :]
    tl.store(Rows[:, None] + columns.to(tl.int64) * stride, block, valid[:, None] & (columns < WIDTH))


@triton.jit
def _token_block(
    X: tl.tensor, strides: tl.tuple, corner: tl.tuple, length: tl.tensor, WIDTH: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:  # fmt: skip
    batch, head, first, column = corner
    tokens, columns = tl.arange(0, TOKENS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = tokens < length - first
    if tl.constexpr(WIDTH) % COLUMNS != 0:
        inside &= column + columns < WIDTH
    X = token_pointers(X, strides, batch, head, first) + tl.cast(column, tl.int64) * strides[3]
    return X + (tokens.to(tl.int64) * strides[2] + columns.to(tl.int64) * strides[3]), inside


@triton.jit
def load_tokens(
    X: tl.tensor, strides: tl.tuple, corner: tl.tuple, length: tl.tensor, WIDTH: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TOKENS, COLUMNS] of a `token_source` from `corner` (batch, head, token, column); zero beyond the tensor."""
    if strides is None:
        block = X.load([corner[0], corner[1], corner[2], corner[3]]).reshape(TOKENS, COLUMNS)
    else:
        pointers, inside = _token_block(X, strides, corner, length, WIDTH, TOKENS, COLUMNS)
        block = tl.load(pointers, inside, other=0.0)
    return block


@triton.jit
def store_tokens(
    X: tl.tensor, strides: tl.tuple, corner: tl.tuple, length: tl.tensor, WIDTH: tl.constexpr, block: tl.tensor
) -> None:
    if strides is None:
        X.store([corner[0], corner[1], corner[2], corner[3]], block.reshape(1, 1, block.shape[0], block.shape[1]))
    else:
        pointers, inside = _token_block(X, strides, corner, length, WIDTH, block.shape[0], block.shape[1])
        tl.store(pointers, block, inside)

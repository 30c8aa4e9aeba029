"""Device helpers that every kernel shares: block loads, stores and products."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """a @ b + acc in fp32. Triton's default would round fp32 operands to 10 bits."""
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def offset(strides: tl.tuple, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The 64-bit offset of an index into a tensor's two leading axes."""
    return tl.cast(first, tl.int64) * strides[0] + tl.cast(second, tl.int64) * strides[1]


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

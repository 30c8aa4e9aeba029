"""A mixer's sizes, and its parameters other than the two projections."""

from typing import NamedTuple

from torch import Tensor


class Parameters(NamedTuple):
    conv_weight: Tensor  # [channels, 1, width]
    conv_bias: Tensor  # [channels]
    dt_bias: Tensor  # [heads], as are A_log and D
    A_log: Tensor
    D: Tensor
    norm_weight: Tensor  # [inner]


class Shape(NamedTuple):
    heads: int
    head_dim: int
    groups: int
    state: int
    eps: float

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Of the convolution: x, B and C."""
        return self.inner + 2 * self.groups * self.state

    @property
    def projected(self) -> int:
        return self.inner + self.channels + self.heads

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """The gate, the convolution's input and dt, without any padding after them."""
        sizes = [self.inner, self.channels, self.heads, projected.shape[-1] - self.projected]
        return projected.split_with_sizes(sizes, -1)[:3]

    def scan_inputs(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x, B and C, with their heads and groups on an axis of their own."""
        x, B, C = convolved.split_with_sizes([self.inner, self.groups * self.state, self.groups * self.state], -1)
        rows = convolved.shape[:2]
        return x.view(*rows, self.heads, -1), B.view(*rows, self.groups, -1), C.view(*rows, self.groups, -1)

"""A pass of an attention call, reduced to what planning needs."""

from typing import NamedTuple

import torch

from cqsa_kernels.dispatch import accumulation_dtype, uses_triton


class Workload(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    n_queries: int
    n_keys: int
    dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device  # where tiles are computed
    on_host: bool  # the inputs and results live elsewhere
    lower: int  # lower <= key - query <= upper
    upper: int
    plain: bool  # nothing but those bounds changes the scores
    bands: int  # of per-query spans; 0 without any
    mask_bytes: int  # allocated for each query-key pair of a tile's batch row
    head_mask_bytes: int  # the same, for each head
    bias_grad_numel: int  # elements of a bias that needs its gradient
    sinks_numel: int
    dropout: bool
    differentiable: bool  # the log-sum-exp is kept for a backward pass
    backward: bool = False
    lse_on_host: bool = False
    ranks: int = 0  # that share the tasks; 0 without a group

    @property
    def on_kernel(self) -> bool:
        return uses_triton(self.device, self.dtype, max(self.dim, self.value_dim))

    @property
    def sum_bytes(self) -> int:
        """Size of an element of the running sums and the log-sum-exp."""
        return accumulation_dtype(self.dtype).itemsize

    @property
    def lse_bytes(self) -> int:
        """What the log-sum-exp takes while it waits for the backward pass."""
        return self.batch * self.heads * self.n_queries * self.sum_bytes if self.differentiable else 0

    @property
    def stores_scores(self) -> bool:
        """Whether a tile's memory grows with queries x keys."""
        return bool(not self.on_kernel or self.mask_bytes or self.head_mask_bytes or self.bias_grad_numel)

    def reach(self, queries: range) -> range:
        """The keys that the diagonal bounds let some of these queries see."""
        return range(max(queries.start + self.lower, 0), min(queries.stop + self.upper, self.n_keys))

    def visible_scores(self) -> float:
        """Query-key pairs within the diagonal bounds, over all heads."""
        return float(self.batch * self.heads * self.visible_pairs(range(self.n_queries), range(self.n_keys)))

    def visible_pairs(self, queries: range, keys: range) -> int:
        """The same for a block of one head."""
        n_queries, n_keys, shift = len(queries), len(keys), queries.start - keys.start

        def up_to(diagonal: int) -> int:
            """Pairs with key - query <= diagonal, as a difference of triangles."""
            side = min(diagonal + shift, n_keys) + n_queries
            corners = (side, side - n_queries, side - n_keys, side - n_queries - n_keys)
            full, left, right, both = (n * (n + 1) // 2 if n > 0 else 0 for n in corners)
            return full - left - right + both

        return max(up_to(self.upper) - up_to(self.lower - 1), 0)

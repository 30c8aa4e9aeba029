"""What turns a tile's query-key products into attention scores.

Shapes throughout this package: q [batch, heads, queries, dim]; k [batch, kv_heads, keys, dim];
v [batch, kv_heads, keys, value_dim]; out [batch, heads, queries, value_dim]; lse [batch, heads, queries].
"""

from typing import NamedTuple

from torch import Tensor

UNBOUNDED = 2**62
# A bias below this masks its key. Transformers masks with a dtype's minimum, which would swallow the log-sum-exp.
MASKING_BIAS = -1e38

# Dropout hashes each score's position, so that its pattern does not depend on the tiling.
BATCH_STEP, HEAD_STEP = 0x2545F491, 0x1B873593
HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
HASH_BITS = 24


class ScoreRule(NamedTuple):
    """score = softcap(scale * q.k) + bias, for the keys that every given condition lets through.

    A query that sees no key gets a zero output and a log-sum-exp of minus infinity.
    """

    scale: float
    # lower <= key - query <= upper, with both counted from the start of the tile.
    lower: int = -UNBOUNDED
    upper: int = UNBOUNDED
    # int32 [2, batch, bands, queries]: a query sees keys spans[0] <= key < spans[1] of each band.
    # Bands are disjoint, and neither bound decreases from one query to the next.
    spans: Tensor | None = None
    # Both have four axes and broadcast to [batch, heads, queries, keys].
    allowed: Tensor | None = None
    bias: Tensor | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    # int64 [2]: added to the row's and to the key's position before hashing.
    seeds: Tensor | None = None

    @property
    def drop_threshold(self) -> int:
        return round(self.dropout_p * 2**HASH_BITS)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0


class TileGradients(NamedTuple):
    """Where a tile's backward pass writes."""

    q: Tensor
    k: Tensor
    v: Tensor
    add: bool = False  # to what the three already hold
    # Zero-filled and contiguous [batch, heads, queries, keys], to receive the gradient of the bias.
    scores: Tensor | None = None

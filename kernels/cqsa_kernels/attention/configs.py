"""Launch configurations of the attention kernels. They are fixed, so a first call compiles and never tunes."""

from typing import NamedTuple

import torch

from cqsa_kernels.dispatch import block_width, ceil_div, hardware

# Up to this many queries a head, the heads that share K and V are packed into one program.
PACKED_QUERIES = 64
MIN_KEYS_PER_SPLIT = 512
MAX_SPLITS = 64
# Tensor cores truncate, so a sum over this many tokens in one accumulator shrinks by 0.13%, half a bf16 rounding.
LONGEST_SUM = 2**20
L2_BYTES = 2**24
# Descriptors cost host time on every launch, which tiles with fewer scores than this do not win back.
DESCRIPTOR_SCORES = 2**26
# From this many half-precision elements on, all blocks are laid out alike in shared memory.
SWIZZLED_WIDTH = 64


class Config(NamedTuple):
    """A program owns `rows` tokens and walks the other side `columns` at a time."""

    rows: int
    columns: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets two programs share a processor
    descriptors: bool = True  # False where they make the kernel spill


class Configs(NamedTuple):
    forward: Config
    queries: Config  # the backward kernel for dq
    keys: Config  # the backward kernel for dk and dv


# Both tables are keyed by the bytes in a token's widest vector, rounded up to a block.
HOPPER = {
    128: Configs(Config(128, 64, 8, 3, 128), Config(128, 64, 4, 4), Config(64, 64, 4, 3)),
    256: Configs(Config(128, 64, 8, 2, 128), Config(128, 64, 8, 4), Config(128, 64, 8, 3, descriptors=False)),
    512: Configs(Config(128, 64, 8, 2), Config(128, 32, 8, 2), Config(64, 32, 8, 2)),
}
# Under 99 KiB of shared memory, with room for dense masks.
COMPACT = {
    128: Configs(Config(64, 64, 4, 2), Config(64, 64, 4, 2), Config(64, 64, 4, 2)),
    256: Configs(Config(64, 32, 4, 2), Config(64, 32, 4, 2), Config(64, 32, 4, 2)),
    512: Configs(Config(32, 32, 4, 1), Config(32, 32, 4, 1), Config(32, 32, 4, 1)),
    1024: Configs(Config(16, 16, 4, 1), Config(16, 16, 4, 1), Config(16, 16, 4, 1)),
}


def choose(q: torch.Tensor, v: torch.Tensor, raw: bool) -> Configs:
    """`raw` says that the scores are bare products, which leaves registers for the large blocks."""
    width = max(128, block_width(max(q.shape[3], v.shape[3])) * q.element_size())
    roomy = raw and q.element_size() == 2 and hardware(q.device).is_hopper and q.shape[2] > PACKED_QUERIES
    return (HOPPER if roomy else COMPACT)[width]


def block_widths(q: torch.Tensor, v: torch.Tensor) -> tuple[int, int]:
    """For queries and keys, and for values and outputs. They are equal, or both at least SWIZZLED_WIDTH.

    Triton 3.6's ptxas silently builds a wrong wgmma descriptor for differently swizzled blocks at one shared address.
    """
    keys, values = block_width(q.shape[3]), block_width(v.shape[3])
    least = min(max(keys, values), SWIZZLED_WIDTH)
    return max(keys, least), max(values, least)


def wants_descriptors(q: torch.Tensor, k: torch.Tensor) -> bool:
    scores = q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2]
    return scores >= DESCRIPTOR_SCORES and q.element_size() == 2 and hardware(q.device).is_hopper


def cached_heads(k: torch.Tensor, v: torch.Tensor) -> int:
    """How many KV heads fit the L2 cache together."""
    return min(max(1, L2_BYTES // (k.shape[2] * (k.shape[3] + v.shape[3]) * k.element_size())), k.shape[0] * k.shape[1])


def key_splits(device: torch.device, sequences: int, n_queries: int, n_keys: int) -> int:
    """Into how many runs to cut the keys, so that a few queries in `sequences` (batch x KV heads) fill the device."""
    if n_queries > PACKED_QUERIES:
        return 1
    wanted = ceil_div(4 * hardware(device).processors, sequences)
    return max(ceil_div(n_keys, LONGEST_SUM), min(wanted, n_keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS))

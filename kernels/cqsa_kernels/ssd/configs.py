"""Launch configurations of the SSD kernels. They are fixed, so a first call compiles and never tunes."""

from typing import NamedTuple

import torch

from cqsa_kernels.dispatch import block_width, ceil_div, hardware

# A segment shorter than this saves less than its extra pass and launch cost.
MIN_SEGMENT_TOKENS = 1024
MAX_SEGMENTS = 64
STEP_ELEMENTS = 2048


class Launch(NamedTuple):
    warps: int
    stages: int


class Launches(NamedTuple):
    outputs: Launch  # the sweep that gives y
    crowded_outputs: Launch  # the same with more programs than processors, when two should share one
    states: Launch  # the sweeps that give only states or their gradients
    gradients: Launch


class Config(NamedTuple):
    chunk: int  # tokens
    channels: int  # of a head, in one program; wider heads are independent slices
    state: int  # the state size, rounded up to a block
    descriptors: bool
    launches: Launches


# Both tables give the chunk, the channels and the launches, by the bytes in a token's block of B.
HOPPER = {
    128: (64, 64, Launches(Launch(4, 3), Launch(4, 3), Launch(4, 4), Launch(4, 3))),
    256: (64, 64, Launches(Launch(4, 3), Launch(4, 2), Launch(4, 4), Launch(4, 3))),
    512: (64, 64, Launches(*[Launch(8, 2)] * 4)),
}
# Under 99 KiB of shared memory.
COMPACT = {
    128: (32, 64, Launches(*[Launch(4, 2)] * 4)),
    256: (32, 32, Launches(*[Launch(4, 2)] * 4)),
    512: (32, 32, Launches(*[Launch(4, 1)] * 4)),
    1024: (16, 16, Launches(*[Launch(4, 1)] * 4)),
}


def choose(x: torch.Tensor, B: torch.Tensor) -> Config:
    state = block_width(B.shape[3])
    roomy = x.element_size() == 2 and hardware(x.device).is_hopper
    chunk, channels, launches = (HOPPER if roomy else COMPACT)[max(128, state * x.element_size())]
    return Config(chunk, min(channels, block_width(x.shape[3])), state, roomy, launches)


def step_channels(head_dim: int, state: int) -> int:
    """The channels of a head that one program takes in a one-token step."""
    return min(block_width(head_dim), STEP_ELEMENTS // block_width(state))


def has_few_heads(device: torch.device, programs: int) -> bool:
    """Whether one program for each slice of a head would leave most of the device idle."""
    return 2 * programs <= hardware(device).processors


def segment_chunks(device: torch.device, programs: int, chunks: int, chunk: int) -> int:
    """The chunks that one program walks where heads are few."""
    processors = hardware(device).processors
    segments = min(2 * processors // programs, chunks * chunk // MIN_SEGMENT_TOKENS, MAX_SEGMENTS)
    return ceil_div(chunks, segments) if segments > 2 else chunks

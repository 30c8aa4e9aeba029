"""Decides between a kernel and its twin, and describes the device to launchers. Imports without Triton."""

import contextlib
import functools
import importlib.util
import os
from typing import NamedTuple

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# The widest head or state that one program holds on chip.
MAX_WIDTH = 256
# For every launch. Without it Triton 3.9 warns, and later releases will stop fusing products with sums.
FUSED = {"enable_fp_fusion": True}


class Hardware(NamedTuple):
    generation: int  # major compute capability
    processors: int

    @property
    def is_hopper(self) -> bool:
        """Hopper gets the large launch configurations; every other card gets those that fit in 99 KiB."""
        return self.generation == 9


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda" or not torch.cuda.is_available():
        # The interpreter, and plans made without a GPU, stand in for an H100.
        return Hardware(generation=9, processors=132)
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.major, properties.multi_processor_count)


def uses_triton(device: torch.device, dtype: torch.dtype, width: int = 0) -> bool:
    """Whether tensors of this kind, at most `width` wide, run on the kernels rather than the twins."""
    if not HAS_TRITON or dtype not in KERNEL_DTYPES or width > MAX_WIDTH:
        return False
    if INTERPRETED:
        return dtype != torch.bfloat16  # the interpreter's bf16 products are wrong
    return device.type == "cuda" and hardware(device).generation >= 8


def launching_on(device: torch.device) -> contextlib.AbstractContextManager:
    """Triton launches on the current device, whatever device its arguments are on."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def block_width(size: int) -> int:
    """The smallest block that holds `size` elements and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

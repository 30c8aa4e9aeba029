"""Where the work runs, and in which precision."""

import contextlib
from collections.abc import Iterator

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from cqsa_conversion import ConversionError

# Larger models keep their stored dtype, unless that would mean training in fp16.
FP32_PARAMETERS = 2e9
CPU_WORKING_BYTES = 4 * 2**30


def choose_device(name: torch.device | str | None, accelerator: Accelerator | None = None) -> torch.device:
    if accelerator is not None and accelerator.num_processes > 1:
        if name is not None and str(name) != accelerator.device.type:
            raise ConversionError(f"accelerate has put this process on {accelerator.device}. Leave out --device.")
        name = accelerator.device
    try:
        trial = torch.zeros((), device=name or ("cuda" if torch.cuda.is_available() else "cpu"))
        trial.item()  # "meta" makes tensors, and has no values
        return trial.device
    except (RuntimeError, AssertionError) as error:
        raise ConversionError(f"The device {name} cannot be used; name another, such as cpu: {error}") from None


@contextlib.contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConversionError(f"The GPU ran out of memory. {remedy}\n{error}") from None


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def widest_dtype(model: PreTrainedModel) -> torch.dtype:
    return torch.float32 if model.num_parameters() < FP32_PARAMETERS else model.dtype


def working_dtype(model: PreTrainedModel, device: torch.device, trains: bool) -> torch.dtype:
    """Untrained layers are compared on one row, where they differ by less than half precision's noise."""
    if trains and has_bf16(device):
        return torch.bfloat16
    # Small gradients vanish in fp16.
    return torch.float32 if trains and model.dtype == torch.float16 else widest_dtype(model)


def working_bytes(device: torch.device, held: int) -> int:
    """The room for batches beside `held` bytes. What is free now would make a resumed run round differently."""
    if device.type != "cuda":
        return CPU_WORKING_BYTES
    total = torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)
    return max(int(total) - held, 0) * 2 // 3

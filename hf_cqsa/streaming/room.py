"""How much memory a call may take."""

import os
from pathlib import Path

import psutil
import torch
from torch import nn

from hf_cqsa.modules import held_elements
from hf_cqsa.ranks.agreement import world_size
from hf_cqsa.streaming.host import TENSORS_A_SLAB, reusable_bytes

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def device_room(model: nn.Module, device: torch.device, cap: int | None) -> int:
    """What is free on the device, and within `cap` together with what this process already holds there."""
    if device.type != "cuda":
        # The host's share of a streamed call comes from the same memory.
        free = psutil.virtual_memory().available // 2
        weights = (held_elements(weight) * weight.itemsize for weight in model.parameters())
        return free if cap is None else min(free, cap - sum(weights))
    free, total = torch.cuda.mem_get_info(device)
    limits = (free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return int(min(*limits, total if cap is None else cap)) - torch.cuda.memory_allocated(device)


def host_room() -> int:
    """The ranks of one machine plan at the same moment, so each takes an equal part."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) if world_size() > 1 else 1
    free = psutil.virtual_memory().available
    # A container is killed at its own limit, which psutil does not see.
    if CONTAINER_LIMIT.exists() and (limit := CONTAINER_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit) - ranks * psutil.Process().memory_info().rss)
    return usable_on_host(free // ranks + reusable_bytes())


def usable_on_host(free: int) -> int:
    """A slab's end is lost if the next tensor does not fit there."""
    return free * (TENSORS_A_SLAB - 1) // TENSORS_A_SLAB

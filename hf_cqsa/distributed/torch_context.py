"""Recognises PyTorch's `context_parallel`, under which accelerate and Trainer run a model on a part of its input.

It tells the model nothing, and only replaces SDPA while it is active. Its private names live here.
"""

import inspect

import torch
from torch.nn import functional

from hf_cqsa.distributed.stretches import Stretches

STOCK_SDPA = torch._C._nn.scaled_dot_product_attention


def is_recognisable() -> bool:
    """False if PyTorch has changed its means, so that accelerate refuses the model instead of training it wrongly."""
    try:
        from torch.distributed.tensor.experimental._context_parallel import _attention
    except ImportError:
        return False
    return hasattr(_attention, "_distribute_function")


def active_stretches() -> Stretches | None:
    sdpa = functional.scaled_dot_product_attention
    if sdpa is STOCK_SDPA or not getattr(sdpa, "__module__", "").startswith("torch.distributed"):
        return None
    from torch.distributed.tensor.experimental._context_parallel._attention import _cp_options

    mesh = inspect.getclosurevars(sdpa).nonlocals["device_mesh"]
    return Stretches(mesh.get_group(), paired=_cp_options.enable_load_balance)

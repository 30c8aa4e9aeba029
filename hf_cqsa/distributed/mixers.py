"""`shard_mixers`."""

import dataclasses
from typing import Any, TypeVar

from torch import nn
from transformers.modeling_utils import is_fsdp_enabled

from hf_cqsa.hybrid.mixer import Mamba2Mixer
from hf_cqsa.ranks.fsdp import is_managed

Model = TypeVar("Model", bound=nn.Module)


def shard_mixers(model: Model, **options: Any) -> Model:
    """Shard a hybrid's mixers with FSDP2, so that `dt_bias`, `A_log` and `D` stay in fp32 beside other dtypes.

    FSDP wants one dtype in each unit, so those three get a unit of their own. Call this before FSDP is applied to the
    rest of the model, by `fully_shard` or by Trainer, and before an optimizer is made.

    Args:
        model: A hybrid, bare or wrapped by PEFT. It is changed in place, and returned.
        options: Keywords of `fully_shard`, such as `mesh` and `mp_policy`. Give the rest of the model the same.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # not in every build of PyTorch

    mixers = [module for module in model.modules() if isinstance(module, Mamba2Mixer)]
    if not mixers:
        raise ValueError(f"This {type(model).__name__} has no Mamba-2 mixers. FSDP takes it as it is.")
    if any(map(is_managed, mixers)):
        raise ValueError("The mixers are sharded already. Call shard_mixers once, before FSDP is applied to the rest.")
    if is_fsdp_enabled():
        raise ValueError(
            "With cpu_ram_efficient_loading only the first rank holds the weights, and accelerate cannot fill shards "
            "that exist already. Turn it off, or leave out shard_mixers and train with mixed precision."
        )
    policy = options.get("mp_policy", MixedPrecisionPolicy())
    unrounded = dataclasses.replace(policy, param_dtype=None, reduce_dtype=None)
    for mixer in mixers:
        fully_shard(list(mixer.children()), **options | {"mp_policy": dataclasses.replace(policy, output_dtype=None)})
        fully_shard(mixer, **options | {"mp_policy": unrounded})
    return model

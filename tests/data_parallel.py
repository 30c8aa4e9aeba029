"""Models under DDP and FSDP2, and the one process that they are compared with."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def whole(x):
    return x.detach().to(x.device_mesh.device_type).full_tensor() if isinstance(x, DTensor) else x.detach()


def world_mesh(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def sharded(model, mesh, tail=True, **options):
    """With `tail`, in accelerate's units: the head shares one with the last norm, and with tied embeddings."""
    backbone = model.get_decoder()
    for layer in backbone.layers:
        fully_shard(layer, mesh=mesh, **options)
    if tail:
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        tied = [embeddings] * (embeddings.weight is head.weight)
        if not tied:
            fully_shard(embeddings, mesh=mesh, **options)
        fully_shard([backbone.norm, *tied, head], mesh=mesh, **options | {"reshard_after_forward": False})
    return fully_shard(model, mesh=mesh, **options)


def gradients(model):
    """By name, whatever wraps the model and its layers."""
    named = getattr(model, "module", model).named_parameters()
    return {name.replace("._checkpoint_wrapped_module", ""): whole(x.grad) for name, x in named if x.requires_grad}


def batches_of(lengths, device):
    generator = torch.Generator().manual_seed(sum(lengths))
    rows = (torch.randint(1, 97, (2, length), generator=generator).to(device) for length in lengths)
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def step_of_one_process(model, batches):
    """The loss of this rank's batch, and the mean of all batches' gradients."""
    model.zero_grad()
    losses = [model(**batch).loss for batch in batches]
    torch.stack(losses).mean().backward()
    return losses[dist.get_rank()].detach(), gradients(model)


def step_of_this_rank(model, batches):
    model.zero_grad()
    loss = model(**batches[dist.get_rank()]).loss
    loss.backward()
    return loss.detach(), gradients(model)


def stay_on_the_cpu(state):
    state.device = torch.device("cpu")


@contextlib.contextmanager
def accelerate_on(device, **environment):
    """accelerate offers FSDP and context parallelism only to GPUs, so CPU ranks are made to pass for them."""
    AcceleratorState._reset_state(reset_partial_state=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", **environment))
        if device == "cpu":
            backend = ("gloo", DistributedType.MULTI_GPU)
            stack.enter_context(mock.patch.object(PartialState, "_prepare_backend", return_value=backend))
            stack.enter_context(mock.patch.object(PartialState, "default_device", torch.device("cpu")))
            stack.enter_context(mock.patch.object(PartialState, "set_device", stay_on_the_cpu))
        yield

"""A rank that fails stops the others, long before the group's timeout."""

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hf_cqsa
import ranks
from attention_cases import qkv
from data_parallel import batches_of, sharded, step_of_this_rank, world_mesh
from hf_cqsa.attention import executor
from hf_cqsa.hybrid.mlp import MLP
from streaming_cases import build, pair


def raise_an_error(*_):
    raise ZeroDivisionError("this rank is broken")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def failing(owner, name, failure):
    return mock.patch.object(owner, name, failure if dist.get_rank() == 1 else getattr(owner, name))


def attention(failure, direction="backward"):
    inputs = {name: x.requires_grad_() for name, x in qkv("cpu", torch.float32, heads=2).items()}
    with failing(executor, direction, failure):
        hf_cqsa.attention(**inputs, group=dist.group.WORLD).sum().backward()


def split_sequence(failure):
    model = build("window")
    with failing(MLP, "forward", failure):
        model(**hf_cqsa.split_sequence(model, batches_of([24], "cpu")[0])).loss.backward()


def streaming(failure):
    model = sharded(pair(build("hybrid").train())[0], world_mesh("cpu"))
    with failing(MLP, "forward", failure):
        step_of_this_rank(model, batches_of((20, 30, 4), "cpu"))


@pytest.mark.parametrize("failure", [raise_an_error, die])
@pytest.mark.parametrize("work", [attention, split_sequence, streaming])
def test_the_other_ranks_raise(work, failure):
    first, broken, last = ranks.outcomes(3, work, failure)
    assert broken is None if failure is die else broken.kind is ZeroDivisionError
    for other in (first, last):
        assert issubclass(other.kind, RuntimeError) and f"in {work.__name__}\n" in other.trace


def surviving():
    for direction in ("forward", "backward"):
        with pytest.raises(ZeroDivisionError if dist.get_rank() == 1 else RuntimeError, match="this rank is broken"):
            attention(raise_an_error, direction)


def test_attention_passes_an_error_on_and_leaves_the_group_usable():
    ranks.run(3, surviving)

"""Streaming under DDP and FSDP2, with rows of different lengths on the ranks."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import hf_cqsa
import ranks
from data_parallel import batches_of, gradients, sharded, step_of_one_process, step_of_this_rank, world_mesh
from oracles import GRADIENT_FACTOR, assert_accurate
from streaming_cases import build, force, pair
from tiny import assert_same

# With segments of 8: different numbers of them, then one rank that need not stream, then none that does.
LENGTHS = [(20, 35, 9, 17), (3, 18, 8, 2), (5, 7, 2, 8)]


def assert_same_steps(parallel, plain, device, steps=LENGTHS):
    fired = Counter()
    trained = [weight for weight in parallel.parameters() if weight.requires_grad]
    for weight in trained:
        weight.register_post_accumulate_grad_hook(lambda weight: fired.update([id(weight)]))
    for number, lengths in enumerate(steps, 1):
        with ranks.noting(lengths):
            batches = batches_of(lengths[: dist.get_world_size()], device)
            assert_same(step_of_this_rank(parallel, batches), step_of_one_process(plain, batches))
            assert fired == dict.fromkeys(map(id, trained), number)


def under_ddp(device):
    for family, looks_for_unused in (("window", False), ("experts", True), ("llama", True)):
        with ranks.noting(family):
            streamed, plain = pair(build(family, device).train())
            parallel = DistributedDataParallel(streamed, find_unused_parameters=looks_for_unused)
            assert_same_steps(parallel, plain, device)


def under_fsdp(device):
    mesh = world_mesh(device)
    for family, tail in (("window", True), ("experts", False), ("llama", True)):
        with ranks.noting(family):
            streamed, plain = pair(build(family, device).train())
            assert_same_steps(sharded(streamed, mesh, tail), plain, device, [*LENGTHS, LENGTHS[0]][: 3 + tail])


def with_placements_that_differ(device):
    """One rank keeps its graphs, and the other runs its segments again. The first layer has nothing to train."""
    lora = LoraConfig(target_modules=["q_proj", "in_proj"], layers_to_transform=[1, 2], init_lora_weights=False)
    streamed, plain = pair(get_peft_model(build("hybrid", device), lora).train())
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 0:
            force(patch, resident_tokens=8, kept_segments=1, parked_segments=1, loss_tokens=3)
        assert_same_steps(sharded(streamed, world_mesh(device), tail=False), plain, device, [(30, 20), (12, 30)])


def with_fsdps_options(device):
    mesh, (streamed, plain) = world_mesh(device), pair(build("gemma2", device, use_cache=False).train())
    layers = streamed.model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    assert_same_steps(sharded(streamed, mesh, reshard_after_forward=False), plain, device, LENGTHS[::-1])
    # Gradients accumulate over streamed and whole calls, whether or not FSDP reduces after each.
    streamed.zero_grad()
    steps = [batches_of(lengths[: mesh.size()], device) for lengths in (LENGTHS[2], LENGTHS[0], LENGTHS[1])]
    for batches in steps:
        streamed.set_requires_gradient_sync(batches is steps[-1])
        (streamed(**batches[dist.get_rank()]).loss / len(steps)).backward()
    assert_same(gradients(streamed), step_of_one_process(plain, sum(steps, []))[1])  # noqa: RUF017


def with_a_unit_for_the_backbone(device):
    mesh, (streamed, plain) = world_mesh(device), pair(build("hybrid", device, layers="ma").train())
    for unit in (*streamed.model.layers, streamed.model, streamed):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    assert_same_steps(streamed, plain, device, LENGTHS[:2])


def without_labels(device):
    streamed, plain = pair(build("window", device, tie_word_embeddings=True))
    sharded(streamed, world_mesh(device))
    batches = batches_of(LENGTHS[0][: dist.get_world_size()], device)
    ids = batches[dist.get_rank()]["input_ids"]
    with torch.no_grad():
        assert_same(streamed(ids, labels=ids).loss, plain(ids, labels=ids).loss)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(streamed.generate(ids, **options), plain.generate(ids, **options))
    streamed(ids).logits.square().mean().backward()
    torch.stack([plain(each["input_ids"]).logits.square().mean() for each in batches]).mean().backward()
    assert_same(gradients(streamed), gradients(plain))


def weights_stay_sharded(device):
    """While one layer runs, no other is whole."""
    streamed, whole_layers = pair(build("hybrid", device).train())[0], []
    layers = sharded(streamed, world_mesh(device)).model.layers
    for layer in layers:

        def forward(x, inner=layer.mlp.forward):
            whole_layers.append(sum(not isinstance(each.mlp.up_proj.weight, DTensor) for each in layers))
            return inner(x)

        layer.mlp.forward = forward
    step_of_this_rank(streamed, batches_of((20, 12), device))
    assert set(whole_layers) == {1} and all(isinstance(weight, DTensor) for weight in streamed.parameters())


def in_half_precision(device):
    """Weights in bf16 beside the three in fp32, and then fp32 weights that FSDP narrows, except for those three."""
    mesh, exact = world_mesh(device), build("window", device).train()
    half = copy.deepcopy(exact)
    for name, weight in half.named_parameters():
        weight.data = weight.data if name.endswith(("dt_bias", "A_log", ".D")) else weight.data.bfloat16()
    exact.load_state_dict(half.state_dict())
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
    for source, options in ((half, {}), (exact, {"mp_policy": policy})):
        model = pair(source)[0]
        model.gradient_checkpointing_enable()
        sharded(hf_cqsa.shard_mixers(model, mesh=mesh, **options), mesh, **options)
        mixer, dtypes = model.model.layers[0].mamba, set()
        norm = mixer.norm.forward
        mixer.norm.forward = lambda m=mixer, f=norm, seen=dtypes: (seen.add((m.A_log.dtype, f().dtype)), f())[1]
        for lengths in LENGTHS[::-2]:
            batches = batches_of(lengths[: mesh.size()], device)
            steps = step_of_this_rank(model, batches), *(step_of_one_process(m, batches) for m in (half, exact))
            flat = (torch.cat([x.flatten().float() for x in step[1].values()]) for step in steps)
            assert_accurate(*flat, torch.bfloat16, GRADIENT_FACTOR)
        assert dtypes == {(torch.float32, torch.bfloat16)} and mixer.A_log.grad.dtype == torch.float32
    with pytest.raises(ValueError, match="sharded already"):
        hf_cqsa.shard_mixers(model)


def an_obstacle_on_one_rank(device):
    model = sharded(pair(build("hybrid", device).train())[0], world_mesh(device))
    batch, short = batches_of((20, 4), device)[dist.get_rank()], dist.get_rank() == 1
    with pytest.raises(ValueError if short else RuntimeError, match="output_hidden_states asks for every layer"):
        model(**batch, output_hidden_states=short)
    headless = pair(build("hybrid", device).train())[0]
    fully_shard(headless.model, mesh=world_mesh(device))
    with pytest.raises(ValueError, match="with its head too"):
        headless(**batches_of([20], device)[0])


CHECKS = [
    under_ddp,
    under_fsdp,
    with_placements_that_differ,
    with_fsdps_options,
    with_a_unit_for_the_backbone,
    without_labels,
    weights_stay_sharded,
    in_half_precision,
]


@pytest.mark.parametrize("check", [*CHECKS, an_obstacle_on_one_rank])
def test_on_two_ranks(check):
    ranks.run(2, check, "cpu")


def replicated_and_sharded():
    streamed, plain = pair(build("hybrid", layers="ma").train())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_same_steps(sharded(streamed, mesh), plain, "cpu", LENGTHS[1:2])


def test_on_a_mesh_of_two_axes():
    ranks.run(4, replicated_and_sharded)


def test_shard_mixers_refuses_what_it_cannot_shard(monkeypatch):
    with pytest.raises(ValueError, match="no Mamba-2 mixers"):
        hf_cqsa.shard_mixers(build("llama"))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    with pytest.raises(ValueError, match="cpu_ram_efficient_loading"):
        hf_cqsa.shard_mixers(build("hybrid"))


def on_nccl():
    for check in CHECKS:
        with ranks.noting(check.__name__):
            check("cuda")
    streamed, plain = pair(build("hybrid", "cuda").train())
    assert_same_steps(sharded(streamed, world_mesh("cuda"), offload_policy=CPUOffloadPolicy()), plain, "cuda")


@pytest.mark.gpu
def test_on_nccl():
    ranks.run_on_gpu(on_nccl)

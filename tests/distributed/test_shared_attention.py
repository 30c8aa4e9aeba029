"""One attention call whose tasks are shared between ranks."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hf_cqsa
import ranks
from attention_cases import OPTIONS, case, qkv
from hf_cqsa.attention import executor, planner
from hf_cqsa.attention.schedule import scores_of
from oracles import assert_matches, differentiate, naive_attention
from probes import peak_bytes

pytestmark = pytest.mark.slow


def shared(device, **options):
    return partial(hf_cqsa.attention, enable_gqa=True, group=dist.group.WORLD, device=device, **options)


def every_option(device, dtype, names=OPTIONS):
    for name in names:
        with ranks.noting(name):
            assert_matches(shared(device), naive_attention, case(name, device, dtype, kv_heads=1), dtype)
    for queries, keys in ((1, 3), (2, 2), (1, 130), (37, 130)):
        with ranks.noting((queries, keys)):
            inputs = qkv(device, dtype, 1, queries=queries, keys=keys, value_dim=8)
            inputs |= {"is_causal": True, "query_offset": keys - queries}
            assert_matches(shared(device), naive_attention, inputs, dtype)


@pytest.mark.parametrize(("size", "dtype"), [(2, torch.bfloat16), (3, torch.float32)], ids=str)
def test_every_option_keeps_its_meaning(size, dtype):
    ranks.run(size, every_option, "cpu", dtype)


def on_nccl():
    every_option("cuda", torch.bfloat16, ["causal", "packed", "sinks"])
    long = qkv("cuda", torch.bfloat16, 1, 2, 1, 13_000, dim=128) | {"is_causal": True}  # tiles for cuDNN
    assert_matches(shared("cuda", quorum_size=3), naive_attention, long, torch.bfloat16)
    assert_matches(shared("cuda"), naive_attention, case("sinks", "cpu", torch.float32), torch.float32)
    dropout_and_results("cuda")
    budgets("cuda")


@pytest.mark.gpu
def test_on_nccl():
    ranks.run_on_gpu(on_nccl)


def dropout_and_results(device):
    inputs = case("causal", device, torch.float32, batch=1) | {"dropout_p": 0.3}
    torch.manual_seed(5)
    alone = differentiate(partial(hf_cqsa.attention, enable_gqa=True), inputs)
    torch.manual_seed(5 + dist.get_rank())
    together = differentiate(shared(device), inputs)
    torch.testing.assert_close(together, alone)
    q, k, v = (inputs[name][0, 0] for name in "qkv")
    out = torch.full_like(q, torch.nan)
    assert shared(device)(q, k, v, out=out) is out
    torch.testing.assert_close(out, hf_cqsa.attention(q, k, v))
    return [x.detach().cpu().numpy().tobytes() for x in (*together[0], *together[1].values())]


def test_dropout_is_the_first_ranks_and_all_get_the_same_bits():
    first, *others = ranks.run(4, dropout_and_results, "cpu")
    assert others == [first] * 3


def budgets(device):
    for name, dtype in (("sinks", torch.bfloat16), ("bias", torch.float32)):
        inputs = case(name, device, dtype, tokens=120, kv_heads=1) | {"enable_gqa": True, "group": dist.group.WORLD}
        trained = [x.requires_grad_() for x in inputs.values() if torch.is_tensor(x) and x.is_floating_point()]
        with pytest.raises(ValueError, match="minimum") as refusal:
            hf_cqsa.attention(**inputs, memory_budget=1)
        budget, dout = refusal.value.minimum * 5 // 4, torch.randn_like(inputs["q"])

        def both_passes(inputs=inputs, trained=trained, budget=budget, dout=dout):
            out = hf_cqsa.attention(**inputs, memory_budget=budget)
            return out, *torch.autograd.grad(out, trained, dout)

        # The profiler misses what gloo's threads happen to free, which only ever adds to the peak that it sees.
        tries = [peak_bytes(both_passes, inputs["q"].device) for _ in range(1 if device == "cuda" else 8)]
        peak, results = min(tries, key=lambda each: each[0])
        assert peak - sum(x.nbytes + 511 * x.is_cuda for x in results) <= budget


def test_each_rank_keeps_the_budget():
    ranks.run(2, budgets, "cpu")


def tiles_between_exchanges():
    """What this rank does in a forward pass, in order."""
    inputs, events = case("causal", "cpu", torch.float32, batch=1, tokens=400), []

    def logged(owner, name, entry):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (events.append(entry(*a)), real(*a, **k))[1])

    with (
        logged(executor, "tile_rule", lambda rule, blocks, tile, device: tile),
        logged(dist, "all_gather_object", lambda *_: "notes"),
        logged(dist, "all_to_all_single", lambda *_: "tensors"),
    ):
        shared("cpu")(**inputs)
    share = hf_cqsa.plan(**inputs, enable_gqa=True, group=dist.group.WORLD).shares()[dist.get_rank()]
    expected = ["notes", "notes", *(tile for task in share for tile in task), "notes", "tensors"]
    assert share and events[: len(expected)] == expected


def test_ranks_run_the_planned_tiles_and_exchange_nothing_until_the_merge():
    ranks.run(2, tiles_between_exchanges)


def short_of_memory():
    inputs = case("causal", "cpu", torch.float32, tokens=300, batch=1)
    forward, sizes = executor.forward, []

    def failing_once(call, plan, *arguments):
        sizes.append(plan.peak_device_bytes)
        if len(sizes) == 1 and dist.get_rank() == 1:
            raise torch.OutOfMemoryError
        return forward(call, plan, *arguments)

    with mock.patch.object(executor, "forward", failing_once):
        assert_matches(shared("cpu"), naive_attention, inputs, torch.float32)
    with mock.patch.object(planner, "CPU_SCORE_BYTES", 2**26 * dist.get_rank()):
        assert_matches(shared("cpu"), naive_attention, inputs, torch.float32)
    return sizes


def test_a_rank_that_is_short_of_memory_makes_all_plan_for_less():
    first, second = ranks.run(2, short_of_memory)
    assert first == second and first[1] < first[0]


def disagreements():
    inputs, odd = qkv("cpu", torch.float32, queries=20), dist.get_rank() == 1
    differences = {
        "shape of q": {"q": inputs["q"][:, :, 1:]},
        "values of k": {"k": inputs["k"].flip(2)},
        "dtype": {name: x.double() for name, x in inputs.items()},
        "is_causal": {"is_causal": True},
        "seq_idx": {"seq_idx": torch.arange(20).expand(2, 20) // 7},
        "attn_mask": {"attn_mask": torch.eye(20, dtype=torch.bool)},
        "scale": {"scale": 1.0},
        "dropout_p": {"dropout_p": 0.1},
        "memory_budget": {"memory_budget": "1GiB"},
        "gradients": {"v": inputs["v"].detach().requires_grad_()},
    }
    for name, difference in differences.items():
        with pytest.raises(ValueError, match=f"Ranks 0 and 1 .* disagree on .*{name}"):
            shared("cpu")(**inputs | (difference if odd else {}))
    large = torch.randn(2, 4, 256, 16)
    large[0, 1:] *= -1 if odd else 1
    with pytest.raises(ValueError, match="values of q"):
        shared("cpu")(q=large, k=large, v=large)
    with pytest.raises(ValueError if odd else RuntimeError, match="window must be at least 1"):
        shared("cpu")(**inputs, window=0 if odd else 1)
    out = shared("cpu")(**inputs | {"q": inputs["q"].requires_grad_()})
    with pytest.raises(ValueError, match="gradient of the output"):
        out.chunk(2, 2)[odd].sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="All must make the same calls"):
        out.sum().backward() if odd else shared("cpu")(**inputs)


def test_ranks_that_disagree_all_get_an_error():
    ranks.run(2, disagreements)


def test_a_number_of_ranks_is_only_for_plans():
    inputs = qkv("cpu", torch.float32, heads=2)
    assert "on 8 rank(s) of cpu" in repr(hf_cqsa.plan(**inputs, group=8))
    with pytest.raises(TypeError, match="Only `plan` takes a number"):
        hf_cqsa.attention(**inputs, group=8)
    with pytest.raises(ValueError, match="positive number of ranks"):
        hf_cqsa.plan(**inputs, group=0)


@pytest.mark.parametrize("size", [*range(2, 18), 24, 31, 32, 48, 57, 64, 100, 128, 256])
def test_causal_work_is_balanced_and_every_score_has_one_owner(size):
    draw = random.Random(size)
    tokens, (heads, kv_heads) = draw.randrange(2**14, 2**21), draw.choice([(1, 1), (9, 3), (32, 8)])
    q, k = (torch.empty(1, n, tokens, 128, device="meta", dtype=torch.bfloat16) for n in (heads, kv_heads))
    plan = hf_cqsa.plan(q.requires_grad_(), k, k, is_causal=True, enable_gqa=True, device="cuda", group=size)
    for each in (plan.forward, plan.backward):
        tiles = [[tile for task in share for tile in task] for share in each.shares()]
        work = [sum(scores_of(tile, each.work) for tile in share) for share in tiles]
        assert each.split.quorum_size and len(work) == size and max(work) <= 1.1 * min(work)
        assert sum(work) == heads * tokens * (tokens + 1) // 2
        assert len(set().union(*tiles)) == sum(map(len, tiles))

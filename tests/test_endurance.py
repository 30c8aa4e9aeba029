"""Many calls, and calls beside a greedy neighbour. On a CPU the same code runs at a small size."""

import contextlib
import gc
import math
import random
import subprocess
import sys
from functools import partial

import pytest
import torch

import hf_cqsa
from attention_cases import documents, qkv
from hf_cqsa.streaming import host
from oracles import assert_matches, naive_attention
from streaming_cases import build, force, loss_and_gradients, pair
from tiny import assert_same, token_ids

# The dtype, the head size and the heads for each KV head. Each costs seconds of compilation, so they are few.
HEADS = [(torch.bfloat16, 64, 2), (torch.float32, 24, 1)]
MOST_TILES = 200
LEFT_FREE = 2**28
# It answers a line once it has taken the memory, which it holds until its input ends.
RIVAL = f"""
import sys
if sys.argv[1] == "cuda":
    import torch
    torch.zeros(1, device="cuda")
input()
held = []
while sys.argv[1] == "cuda" and (spare := torch.cuda.mem_get_info()[0] - {LEFT_FREE}) > 2**25:
    held.append(torch.empty(spare // 2, dtype=torch.uint8, device="cuda"))
print("taken", flush=True)
sys.stdin.read()
"""


def random_call(rng, device, longest):
    def length():
        return int(4 * (longest / 4) ** rng.random())

    (dtype, dim, group), batch, kv_heads, queries = rng.choice(HEADS), rng.randint(1, 3), rng.randint(2, 3), length()
    keys, home = rng.choice([queries, length()]), rng.choice([device, device, "cpu"])
    inputs = qkv(home, dtype, batch, kv_heads * group, kv_heads, queries, keys, dim)
    inputs |= {"is_causal": rng.random() < 0.6, "window": rng.choice([None, length()])}
    inputs["query_offset"] = rng.choice([0, keys - queries])
    if (kind := rng.random()) < 0.3:
        inputs["attn_mask"] = (torch.rand(batch, 1, 1, keys) < 0.8).to(home)
    elif kind < 0.7 and queries == keys > 16:  # documents of one token alone would make dq exactly 0
        inputs["seq_idx"] = documents(batch, queries).to(home)
    return inputs


def random_budget(rng, inputs, device):
    """From the smallest that works to what the whole call takes, raised until its tiles are few enough to be quick."""

    def tiles(each):
        return each.split.groups(each.work) * math.prod(each.split.chunks(each.work))

    trained = inputs | {name: inputs[name].detach().requires_grad_() for name in "qkv"}
    plan = partial(hf_cqsa.plan, **trained, enable_gqa=True, device=device)
    with pytest.raises(ValueError, match="minimum") as refusal:
        plan(memory_budget=1)
    least = refusal.value.minimum
    budget = int(least * max(plan().peak_device_bytes / least, 2) ** rng.random())
    for _ in range(20):
        planned = plan(memory_budget=budget)
        if max(tiles(planned.forward), tiles(planned.backward)) <= MOST_TILES:
            break
        budget += budget // 2
    return budget


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        *(("cpu", seed) for seed in range(8)),
        *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(200)),
    ],
    indirect=["device"],
)
@pytest.mark.usefixtures("poisoned")
def test_random_shapes_masks_and_budgets(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs = random_call(rng, device, 1200 if device.type == "cuda" else 150)
    budget = random_budget(rng, inputs, device)
    attention = partial(hf_cqsa.attention, enable_gqa=True, device=device, memory_budget=budget)
    assert_matches(attention, naive_attention, inputs, inputs["q"].dtype)


@pytest.mark.usefixtures("whole_gpu")
def test_another_process_takes_the_memory_in_the_middle_of_a_call(device):
    def squeezing(x):
        del mlp.forward
        torch.cuda.empty_cache()
        print(file=rival.stdin, flush=True)
        assert rival.stdout.readline() == "taken\n"
        if not on_gpu:
            raise torch.OutOfMemoryError  # the host's memory is not ours to exhaust
        assert torch.cuda.mem_get_info()[0] < 2 * LEFT_FREE
        return mlp.forward(x)

    def step():
        loss, gradients = loss_and_gradients(model, input_ids=ids, labels=ids)
        return loss.detach(), gradients

    def generation():
        return model.generate(ids, max_new_tokens=4, return_dict_in_generate=True, output_logits=True).logits

    on_gpu = device.type == "cuda"
    model, ids = build("window", device), token_ids(device, *((16, 2**14) if on_gpu else (2, 40)))
    inputs = qkv("cpu", torch.bfloat16, 1, 8, 8, 2**17 if on_gpu else 99, dim=64) | {"is_causal": True, "window": 999}
    attention, mlp = partial(hf_cqsa.attention, **inputs, device=device), model.model.layers[1].mlp
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RIVAL, device.type], **pipes) as rival:
        expected, attended = {call: call() for call in (step, generation)}, attention()
        mlp.forward = squeezing
        for call in (step, step, generation):
            with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
                assert_same(call(), expected[call])
        # Inputs on the host always have a plan that fits. Two tilings may differ by a rounding.
        torch.testing.assert_close(attention(), attended, atol=2**-7, rtol=2**-7)
    assert rival.returncode == 0
    for call, result in expected.items():
        assert_same(call(), result)


def held_bytes(device):
    """What is in use, and what the allocators keep."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    used = {"tensors": sum(each.nbytes for each in tensors), "pinned": host._pinned.live}
    if device.type != "cuda":
        return used, {}
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    return used | {"device": torch.cuda.memory_allocated()}, {"device": torch.cuda.memory_reserved(), "pinned": pinned}


def test_a_thousand_generations_take_no_more_memory(device, monkeypatch):
    def generate(calls):
        for call in range(calls):
            # Every tenth cache goes on in host memory.
            model, longest = (whole, 250) if call % 10 else (streamed, 40)
            model.generate(token_ids(device, 1 + call % 3, rng.randint(2, longest)), max_new_tokens=3)

    force(monkeypatch, resident_tokens=8)
    (streamed, whole), rng = pair(build("window", device)), random.Random(0)
    first, rest = (100, 900) if device.type == "cuda" else (4, 11)
    generate(first)
    used, kept = held_bytes(device)
    generate(rest)
    used_now, kept_now = held_bytes(device)
    assert all(used_now[name] <= used[name] for name in used), (used, used_now)
    # A new length may open one more of an allocator's 2 MiB segments.
    assert all(kept_now[name] <= kept[name] + 2**21 for name in kept), (kept, kept_now)

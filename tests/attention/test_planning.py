import itertools
import pickle
import random
import sys
from collections import Counter

import pytest
import torch

import hf_cqsa
from attention_cases import qkv
from hf_cqsa.attention.quorums import DIFFERENCE_SETS, chunks_held, quorum_tasks
from hf_cqsa.attention.workload import Workload
from hf_cqsa.sizes import parse_size


def meta(tokens, heads=8, batch=1, **options):
    return torch.empty(batch, heads, tokens, 64, dtype=torch.bfloat16, device="meta", **options)


@pytest.mark.parametrize(("size", "depth"), [*((size, 1) for size in DIFFERENCE_SETS), (3, 4), (7, 3), (13, 2)])
def test_each_pair_of_chunks_is_owned_once(size, depth):
    tasks = list(quorum_tasks(size, depth, size**depth))
    assert len(tasks) == size**depth
    assert sorted(itertools.chain.from_iterable(tasks)) == list(itertools.product(range(size**depth), repeat=2))
    assert {len(set(itertools.chain.from_iterable(task))) for task in tasks} == {chunks_held(size, depth)}


@pytest.mark.parametrize("seed", range(30))
def test_each_visible_pair_of_tokens_is_covered_once(seed):
    rng = random.Random(seed)
    tokens, causal, window = rng.randint(1, 150), rng.random() < 0.5, rng.choice([None, rng.randint(1, 40)])
    pins = rng.choice(
        [
            {"quorum_size": rng.choice(list(DIFFERENCE_SETS))},
            {"quorum_size": rng.choice([3, 7]), "depth": 2},
            {"schedule": "rectangles", "memory_budget": "200KiB"},
        ]
    )
    q = meta(tokens, heads=3, batch=2)
    covered = torch.zeros(2, 3, tokens, tokens)
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    visible = ((distance >= 0) | (not causal)) & (distance.abs() < (window or tokens))
    plan = hf_cqsa.plan(q, q, q, is_causal=causal, window=window, device="cpu", **pins)
    for tile in itertools.chain.from_iterable(plan.tasks()):
        index = tuple(slice(run.start, run.stop) for run in (tile.batch, tile.heads, tile.queries, tile.keys))
        covered[index] += 1
        assert visible[index[2:]].any(), "a fully masked tile is skipped"
    assert (covered[:, :, visible] == 1).all()
    assert plan.forward.work.visible_scores() == 6 * visible.sum()


def test_what_fits_is_one_tile():
    assert hf_cqsa.plan(**qkv("cpu", torch.float32), enable_gqa=True, device="cpu").num_tasks == 1


def test_heads_are_split_before_tokens_and_quorums_come_before_rectangles():
    inputs = qkv("cpu", torch.float32, queries=1000) | {"enable_gqa": True, "device": "cpu"}
    whole = hf_cqsa.plan(**inputs).peak_device_bytes
    by_heads, by_tokens = (hf_cqsa.plan(**inputs, memory_budget=whole // n).forward.split for n in (3, 8))
    assert (by_heads.query_chunk, by_heads.key_chunk, by_heads.rows, by_heads.kv_heads) == (1000, 1000, 1, 1)
    assert by_tokens.quorum_size is not None


def test_the_passes_plan_separately():
    q = meta(2**20, requires_grad=True)
    plan = hf_cqsa.plan(q, q, q, is_causal=True, memory_budget="1GiB", device="cuda")
    assert plan.backward.split != plan.forward.split
    assert plan.peak_device_bytes <= 2**30
    assert plan.estimated_seconds > 3 * plan.forward.estimated_seconds
    assert "backward on cuda" in str(plan)


@pytest.mark.parametrize("pins", [{}, {"schedule": "cqs"}])
def test_a_billion_tokens_are_listed_lazily(pins):
    q = meta(2**30)
    plan = hf_cqsa.plan(q, q, q, is_causal=True, memory_budget="24GiB", device="cuda", **pins)
    assert plan.peak_device_bytes <= 24 * 2**30
    assert plan.num_tasks > 1000
    assert next(plan.tasks())[0].queries.start == 0


def test_no_tile_is_too_long_for_the_tensor_cores(monkeypatch):
    monkeypatch.setattr(Workload, "on_kernel", True)
    q, k = meta(2**25, requires_grad=True), meta(2**25, heads=1)
    plan = hf_cqsa.plan(q, k, k, memory_budget="1000GiB", device="cuda")
    assert max(plan.forward.split.key_chunk, 8 * plan.backward.split.query_chunk) <= 2**20
    with pytest.raises(ValueError, match="too long to sum"):
        hf_cqsa.plan(q, k, k, quorum_size=3, depth=1, device="cuda")


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_refusal_names_the_smallest_budget_that_works(grad, where):
    q = meta(5000, requires_grad=grad)
    with pytest.raises(ValueError, match=r"minimum of \d+ bytes") as refusal:
        hf_cqsa.plan(q, q, q, memory_budget=100, device=where)
    minimum = pickle.loads(pickle.dumps(refusal.value)).minimum
    assert hf_cqsa.plan(q, q, q, memory_budget=minimum, device=where).peak_device_bytes == minimum
    with pytest.raises(ValueError, match=str(minimum)):
        hf_cqsa.plan(q, q, q, memory_budget=minimum - 1, device=where)


def test_planning_leaves_the_random_state_alone():
    q, before = torch.ones(1, 1, 9, 8), torch.get_rng_state()
    hf_cqsa.plan(q, q, q, dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), before)


def test_tiles_outside_every_document_are_skipped(monkeypatch):
    from cqsa_kernels.attention import twin

    calls = Counter()
    monkeypatch.setattr(twin, "_query_blocks", lambda q: calls.update(tiles=1) or ())
    q, seq_idx = torch.ones(1, 1, 70, 8, dtype=torch.float64), torch.arange(70)[None] // 10
    hf_cqsa.attention(q, q, q, seq_idx=seq_idx, quorum_size=7, device="cpu")
    assert calls["tiles"] == 7


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GiB", 24 * 2**30), ("500 MB", 5 * 10**8), (" 0.75gib ", 3 * 2**28), ("2gb", 2 * 10**9), (1e3, 1000)],
)
def test_sizes(text, size):
    assert parse_size("budget", text) == size


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("memory_budget", {"memory_budget": "lots"}),
        ("memory_budget", {"memory_budget": -1}),
        ("minimum", {"memory_budget": 0}),
        ("quorum_size", {"quorum_size": 43}),
        ("depth", {"depth": 0}),
        ("schedule", {"schedule": "ring"}),
        ("belong to CQS", {"schedule": "rectangles", "depth": 1}),
        ("as many keys", {"quorum_size": 7, "q": torch.ones(2, 4, 5, 24)}),
        ("enable_gqa", {"enable_gqa": False}),
        ("dtypes", {"q": torch.ones(2, 4, 83, 24).half()}),
        ("agree", {"q": torch.ones(2, 4, 83, 16)}),
        ("broadcast", {"attn_mask": torch.ones(83, 80, dtype=torch.bool)}),
        ("boolean or floating", {"attn_mask": torch.ones(83, 83, dtype=torch.long)}),
        ("dropout_p", {"dropout_p": 1.5}),
        ("window", {"window": 0}),
        *(("window", {"window": value}) for value in (torch.nan, 2.5, True, "lots")),
        *(("query_offset", {"query_offset": value}) for value in (torch.nan, 1.5, -(10**30))),
        *(("scale", {"scale": value}) for value in (torch.nan, torch.inf, "lots")),
        *(("softcap", {"softcap": value}) for value in (0, torch.nan, torch.inf)),
        ("depth", {"depth": 1.5}),
        ("quorum_size", {"quorum_size": 7.0}),
        ("scale gets no gradient", {"scale": torch.ones((), requires_grad=True)}),
        ("sinks", {"sinks": torch.ones(3)}),
        ("seq_idx", {"seq_idx": torch.ones(83)}),
        ("out must have", {"out": torch.ones(2, 4, 83, 23)}),
        ("gradients", {"out": torch.ones(2, 4, 83, 24), "sinks": torch.ones(4, requires_grad=True)}),
    ],
)
def test_a_bad_argument_is_named(message, arguments):
    with pytest.raises((ValueError, TypeError), match=message):
        hf_cqsa.attention(**qkv("cpu", torch.float32) | {"enable_gqa": True} | arguments)


@pytest.mark.parametrize("window", [2**62, sys.maxsize, 10**30])
def test_an_endless_window_hides_nothing(window, device):
    inputs = qkv(device, torch.float32) | {"enable_gqa": True, "softcap": 30.0}
    assert torch.equal(hf_cqsa.attention(**inputs, window=window), hf_cqsa.attention(**inputs))


def test_out_may_not_overwrite_an_input():
    q, k, v, out = torch.randn(4, 1, 2, 30, 8)
    assert hf_cqsa.attention(q, k, v, out=out) is out
    with pytest.raises(ValueError, match="overlaps"):
        hf_cqsa.attention(q, k, v, out=k)

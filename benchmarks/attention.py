"""`hf_cqsa.attention` beside PyTorch's SDPA and stream-cqsa, in bf16."""

import time
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import hf_cqsa
from cqsa_kernels.attention import KERNEL
from cqsa_kernels.attention.rule import ScoreRule, TileGradients
from harness import (
    command_line,
    device_ms,
    in_turns,
    later_medians,
    report,
    seconds,
    seconds_and_gib,
    wall_us,
    with_backward,
)

sdpa = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
cqsa = partial(hf_cqsa.attention, is_causal=True, enable_gqa=True)


def qkv(tokens, heads, kv_heads, dim):
    return [torch.randn(1, n, tokens, dim, device="cuda", dtype=torch.bfloat16) for n in (heads, kv_heads, kv_heads)]


def trained(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def pinned(tensors):
    return [torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) for x in tensors]


def compare(work, target, function, baseline):
    first, (again, gib) = seconds(function), seconds_and_gib(function)
    report(work, target, seconds=again, ratio=again / baseline, gib=gib, first_call=first, resident_sdpa=baseline)


def host():
    for tokens, budget, target in ((2**17, None, "1.5x"), (2**20, "0.75GiB", "1.0x in 0.75 GiB")):
        resident = qkv(tokens, 8, 8, 64)
        inputs = pinned(resident)
        sdpa(*resident)
        baseline = seconds(partial(sdpa, *resident))
        compare(f"{tokens} tokens, pinned", target, partial(cqsa, *inputs, memory_budget=budget), baseline)
    for schedule in ("cqs", "rectangles"):
        compare(f"same, {schedule}", "none", partial(cqsa, *inputs, memory_budget=budget, schedule=schedule), baseline)
    compare("same, pageable", "1.15x", partial(cqsa, *[x.cpu() for x in resident], memory_budget=budget), baseline)


def host_backward():
    resident = qkv(2**20, 8, 8, 64)
    *inputs, dout = pinned([*resident, resident[0]])
    baseline = seconds(with_backward(sdpa, trained(resident), resident[0]))
    run = with_backward(partial(cqsa, memory_budget="2GiB"), trained(inputs), dout)
    compare("1M tokens, pinned, with backward", "1.15x in 2 GiB", run, baseline)


def peer():
    import stream_cqsa

    # It streams fastest with tokens outermost in memory.
    inputs = [x.transpose(1, 2) for x in pinned(x.transpose(1, 2).contiguous() for x in qkv(2**20, 8, 8, 64))]
    run = partial(stream_cqsa.attention, is_causal=True, kernel="triton", verbose=False)
    run(*(x[:, :, : 2**17].contiguous() for x in inputs))
    for name, options in (("default", {}), ("1 GiB", {"hardware": {"cuda:0": "1GiB", "host": "100GiB"}})):
        took, gib = seconds_and_gib(partial(run, *inputs, **options))
        report(f"stream-cqsa, 1M tokens, pinned, {name}", "peer", seconds=took, gib=gib)


def sixteen_million():
    tokens = 2**24
    resident = qkv(tokens, 1, 1, 64)
    inputs, results = [x.cpu() for x in resident], []
    took, gib = seconds_and_gib(lambda: results.append(cqsa(*inputs, memory_budget="1GiB")))
    q, k, v = (x[0, 0].double() for x in resident)
    errors = []
    for row in [0, 1, tokens - 1, *torch.randint(tokens, (29,)).tolist()]:
        exact = (k[: row + 1] @ q[row] / 8).softmax(0) @ v[: row + 1]
        errors.append(float((results[0][0, 0, row].to(exact) - exact).norm() / exact.norm()))
    tflops = 2 * tokens**2 * 64 / took / 1e12
    report(
        "16M tokens, pageable", "400 TFLOP/s in 1 GiB", tflops=tflops, seconds=took, gib=gib, worst_error=max(errors)
    )


def resident():
    for tokens in (4096, 5000, 16384, 50_000, 131_072):
        inputs = qkv(tokens, 32, 8, 128)
        figures = {}
        for name, wrap in (
            ("forward", lambda f, x: partial(f, *x)),
            ("both", lambda f, x: with_backward(f, trained(x), x[0])),
        ):
            clock = device_ms if tokens < 20_000 else seconds
            timers = [partial(clock, wrap(function, inputs)) for function in (sdpa, cqsa)]
            *_, figures[name] = later_medians(*in_turns(timers, least_seconds=0))
        report(f"{tokens} tokens resident, speed over SDPA's", "0.95x", **figures)


def short():
    for tokens in (16, 100, 512, 1000, 2048, 3000, 4000):
        inputs = qkv(tokens, 32, 8, 128)
        theirs, ours = (wall_us(partial(function, *inputs)) for function in (sdpa, cqsa))
        both = [wall_us(with_backward(function, trained(inputs), inputs[0])) for function in (sdpa, cqsa)]
        unseen = [x[:, :, 1:] for x in inputs]
        first = [seconds(partial(function, *unseen)) * 1e6 for function in (sdpa, cqsa)]
        report(
            f"{tokens} tokens resident, microseconds added",
            "30",
            forward=ours - theirs,
            both=both[1] - both[0],
            new_length=first[1] - first[0],
            sdpa_forward=theirs,
            sdpa_both=both[0],
        )


def kernel():
    for dim, tokens, causal in ((128, 16384, False), (128, 32768, True), (64, 16384, False)):
        q, k, v = qkv(tokens, 32, 8, dim)
        out, lse, grads = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32), qkv(tokens, 32, 8, dim)
        rule = ScoreRule(dim**-0.5, upper=0) if causal else ScoreRule(dim**-0.5)
        forward = device_ms(partial(KERNEL.forward, q, k, v, out, lse, rule, False))
        backward = device_ms(partial(KERNEL.backward, q, k, v, out, lse, q, rule, TileGradients(*grads)))
        cudnn = device_ms(partial(sdpa, q, k, v, is_causal=causal))
        work = 4 * 32 * tokens**2 * dim / (1 + causal) / 1e9
        report(
            f"chunk kernel, {tokens} tokens, head size {dim}, {'causal' if causal else 'full'}, TFLOP/s",
            "540 and 400" if dim == 128 else "none",
            forward=work / forward,
            backward=2.5 * work / backward,
            sdpa_forward=work / cudnn,
        )


def planning():
    q = torch.empty(1, 8, 2**30, 64, dtype=torch.bfloat16, device="meta")
    start = time.perf_counter()
    plan = hf_cqsa.plan(q, q, q, is_causal=True, memory_budget="24GiB")
    next(plan.tasks())
    report("planning 2^30 tokens in 24 GiB", "1 s", seconds=time.perf_counter() - start, tasks=plan.num_tasks)


def billion():
    """A projection: the plan for 2^30 tokens, at the speed of a few of its tasks run from host memory."""
    tokens, samples, q = 2**30, 2, torch.empty(1, 8, 2**30, 64, dtype=torch.bfloat16, device="meta")
    split = hf_cqsa.plan(q, q, q, is_causal=True, memory_budget="24GiB").forward.split
    heads, keys = split.kv_heads, samples * split.key_chunk
    inputs = qkv(split.query_chunk, heads, heads, 64)[0].cpu(), *(x.cpu() for x in qkv(keys, heads, heads, 64)[1:])
    took = seconds(partial(cqsa, *inputs, is_causal=False, memory_budget="24GiB"))
    days = took * (8 * tokens**2 / 2) / (heads * split.query_chunk * keys) / 86400
    report("2^30 tokens, projected", "none", days=days, sample_seconds=took, tile=(split.query_chunk, split.key_chunk))


def error():
    def run(function, inputs, dout):
        inputs = trained(inputs)
        out = function(*inputs)
        return [x.double() for x in (out.detach(), *torch.autograd.grad(out, inputs, dout))]

    inputs = qkv(16384, 1, 1, 64)
    dout = torch.randn_like(inputs[0])
    exact = run(sdpa, [x.double() for x in inputs], dout.double())
    baseline = run(sdpa, inputs, dout)
    for size, depth in ((3, 1), (7, 1), (7, 2), (7, 3)):
        results = run(partial(cqsa, quorum_size=size, depth=depth), inputs, dout)
        ratios = [float((a - c).norm() / (b - c).norm()) for a, b, c in zip(results, baseline, exact, strict=True)]
        report(
            f"error over one SDPA call's, {size**depth} tasks", "2x and 3x", output=ratios[0], gradients=max(ratios[1:])
        )


if __name__ == "__main__":
    command_line(host, host_backward, sixteen_million, resident, short, kernel, planning, billion, error, peer)

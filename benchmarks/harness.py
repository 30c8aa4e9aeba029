"""Timing and reporting that the benchmarks share."""

import json
import statistics
import time
from pathlib import Path

import torch
import transformers
import triton
import typer
from triton.testing import do_bench

GIB = 2**30
ROWS = []


def device_ms(function):
    """The median device time of a short call, with a cold L2."""
    return do_bench(function, warmup=10, rep=60, return_mode="median")


def seconds(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def wall_us(function, calls=50):
    """The time a call takes in a loop, host overhead included."""

    def loop():
        for _ in range(calls):
            function()

    function()
    return statistics.median(seconds(loop) for _ in range(5)) / calls * 1e6


def seconds_and_gib(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return seconds(function), (torch.cuda.max_memory_allocated() - before) / GIB


def with_backward(function, inputs, dout):
    def run():
        torch.autograd.grad(function(*inputs), inputs, dout)

    return run


def report(work, target, **figures):
    ROWS.append({"work": work, "target": target} | figures)
    shown = ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
    )
    print(f"{work} [target: {target}]: {shown}", flush=True)


def command_line(*sections):
    by_name = {section.__name__: section for section in sections}

    def main(names: list[str] = typer.Argument(None, help=" ".join(by_name)), save: Path | None = None):  # noqa: B008
        versions = {module.__name__: module.__version__ for module in (torch, triton, transformers)}
        setup = {"gpu": torch.cuda.get_device_name()} | versions
        print(setup)
        for name in names or by_name:
            torch.manual_seed(0)
            by_name[name]()
            torch.cuda.empty_cache()
        if save:
            save.write_text(json.dumps(setup | {"results": ROWS}, indent=1))

    typer.run(main)

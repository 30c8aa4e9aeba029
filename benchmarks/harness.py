"""Timing and reporting that the benchmarks share."""

import gc
import inspect
import json
import os
import statistics
import subprocess
import sys
import tempfile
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


def now():
    """The time once the device has finished its work."""
    (torch.cuda if torch.cuda.is_available() else torch.cpu).synchronize()
    return time.perf_counter()


def seconds(function):
    start = now()
    function()
    return now() - start


def wall_us(function, calls=50):
    """The time a call takes in a loop, host overhead included."""

    def loop():
        for _ in range(calls):
            function()

    function()
    return statistics.median(seconds(loop) for _ in range(5)) / calls * 1e6


def in_turns(timers, least_seconds):
    """Each timer's seconds: a first call's, then at least five more. In turns, a busy host slows all of them alike."""
    rounds, total = [[timer() for timer in timers]], 0.0
    while len(rounds) <= 5 or total < least_seconds:
        rounds.append([timer() for timer in timers])
        total += sum(rounds[-1])
    return list(zip(*rounds, strict=True))


def later_medians(first, second):
    """Of two timers' seconds after the first call: each one's median, and their median ratio."""
    ratios = [a / b for a, b in zip(first, second, strict=True)]
    return [statistics.median(each[1:]) for each in (first, second, ratios)]


def seconds_and_gib(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return seconds(function), (torch.cuda.max_memory_allocated() - before) / GIB


def peak_gib():
    return torch.cuda.max_memory_allocated() / GIB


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


def in_new_process(section):
    """True in a process with an empty Triton cache. Anywhere else, this runs `section` in one and returns False."""
    if "EMPTY_TRITON_CACHE" in os.environ:
        return True
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as empty:
        results = Path(empty, "results.json")
        environment = os.environ | {"EMPTY_TRITON_CACHE": "1", "TRITON_CACHE_DIR": empty}
        command = [sys.executable, inspect.getfile(section), section.__name__, "--save", results]
        subprocess.run(command, env=environment, check=True)
        ROWS.extend(json.loads(results.read_text())["results"])
    return False


def command_line(*sections):
    by_name = {section.__name__: section for section in sections}

    def main(names: list[str] = typer.Argument(None, help=" ".join(by_name)), save: Path | None = None):  # noqa: B008
        if unknown := set(names or ()) - by_name.keys():
            raise typer.BadParameter(f"There is no section {unknown}. Choose from {', '.join(by_name)}.")
        versions = {module.__name__: module.__version__ for module in (torch, triton, transformers)}
        setup = {"gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None} | versions
        print(setup)
        for name in names or by_name:
            torch.manual_seed(0)
            try:
                by_name[name]()
            finally:
                if save:
                    save.write_text(json.dumps(setup | {"results": ROWS}, indent=1))
            gc.collect()
            torch.cuda.empty_cache()

    typer.run(main)

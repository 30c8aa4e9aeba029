"""Start-up, and speed and growth on a CPU, in fp32. The times are process CPU time, on one thread."""

import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, LlamaConfig

import hf_cqsa
from cqsa_conversion.cli import app
from cqsa_conversion.text.writing import EachToken
from harness import command_line, in_turns, later_medians, report, with_backward
from random_models import KEPT_LAYERS, SOURCE

peak_bytes = runpy.run_path(str(Path(__file__).parents[1] / "tests/probes.py"))["peak_bytes"]

COMMAND = [sys.executable, "-m", "cqsa_conversion.cli"]
COMMON = {"vocab_size": 1000, "num_hidden_layers": 2, "eos_token_id": None, "pad_token_id": 0}
NARROW = COMMON | {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
# The layers of SmolLM2-135M.
WIDE = COMMON | {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
TIMED_IMPORT = """
import time
from transformers import LlamaForCausalLM
start = time.process_time()
import hf_cqsa
print(time.process_time() - start)
"""


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def paired(*functions):
    """The median milliseconds of two functions, and their median ratio."""
    first, second, ratio = later_medians(*in_turns([partial(cpu_seconds, each) for each in functions], 4))
    return first * 1e3, second * 1e3, ratio


def against_sdpa(work, sdpa, cqsa):
    theirs, ours, speedup = paired(sdpa, cqsa)
    report(f"{work}, ms", "0.9x", sdpa=theirs, cqsa=ours, speedup=speedup)


def padding(batch, tokens):
    """A quarter of the last row, on the left."""
    real = torch.ones(batch, tokens, dtype=torch.bool)
    real[-1, : tokens // 4] = False
    return real


def start():
    added = [float(subprocess.check_output([sys.executable, "-c", TIMED_IMPORT])) for _ in range(3)]
    report("import hf_cqsa after a model class, s", "1", seconds=statistics.median(added))
    for words in ([], *([each.callback.__name__] for each in app.registered_commands)):
        before = os.times()
        subprocess.check_output([*COMMAND, *words, "--help"])
        report(" ".join(["hf-cqsa", *words, "--help, s"]), "1", seconds=sum(os.times()[2:4]) - sum(before[2:4]))


def attention():
    for queries, keys in ((1, 128), (1, 4096), (32, 32), (256, 256), (2048, 2048)):
        inputs = [torch.randn(2, 8, tokens, 64, requires_grad=True) for tokens in (queries, keys, keys)]
        real = padding(2, keys)[:, None, None]
        dense = real & torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        for name, options in (("plain", {"is_causal": queries > 1}), ("padded", {"attn_mask": dense})):
            functions = {"sdpa": scaled_dot_product_attention, "cqsa": hf_cqsa.attention}
            functions = {key: partial(function, **options) for key, function in functions.items()}
            work = f"2 x 8 heads x 64, {queries} x {keys}, {name}"
            with torch.no_grad():
                against_sdpa(work, **{key: partial(function, *inputs) for key, function in functions.items()})
            if queries > 1:
                steps = {key: with_backward(function, inputs, inputs[0]) for key, function in functions.items()}
                against_sdpa(f"{work}, with backward", **steps)


@torch.no_grad()
def forward(model, ids, **inputs):
    model(ids, use_cache=False, **inputs)


def backward(model, ids, **inputs):
    model(ids, labels=ids, use_cache=False, **inputs).loss.backward()
    model.zero_grad()


def generate(model, ids, **inputs):
    model.generate(ids, min_new_tokens=32, max_new_tokens=32, do_sample=False, **inputs)


def models():
    for sizes, tokens in itertools.product((NARROW, WIDE), (32, 1024)):
        built = {
            name: AutoModelForCausalLM.from_config(LlamaConfig(**sizes), attn_implementation=name).eval()
            for name in ("sdpa", "cqsa")
        }
        ids = torch.randint(1, 1000, (2, tokens))
        for job, mask in itertools.product((forward, backward, generate), (None, padding(2, tokens).long())):
            kind = "plain" if mask is None else "padded"
            against_sdpa(
                f"Llama {sizes['hidden_size']} wide, 2 x {tokens}, {kind}, {job.__name__}",
                **{name: partial(job, model, ids, attention_mask=mask) for name, model in built.items()},
            )


def token_ms(model, ids):
    marks = []
    generate(model, ids, stopping_criteria=[EachToken(lambda _: marks.append(time.process_time()))])
    return [(later - earlier) * 1e3 for earlier, later in itertools.pairwise(marks)]


def decode():
    with tempfile.TemporaryDirectory() as folder:
        options = ["--tokens", "0", "--trials", "0", "--attention-layers", ",".join(map(str, KEPT_LAYERS))]
        subprocess.run([*COMMAND, "convert", SOURCE, folder, *options], check=True, capture_output=True)
        loaded = [AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (SOURCE, folder)]
    for tokens in (32, 512, 2048):
        ids = torch.randint(1, 1000, (1, tokens))
        times = [token_ms(model, ids) for model in loaded * 2]
        teacher, hybrid = (statistics.median(times[index] + times[index + 2]) for index in (0, 1))
        work = f"SmolLM2-135M after {tokens} tokens, ms a token"
        report(work, "1x", teacher=teacher, hybrid=hybrid, speedup=teacher / hybrid)


def growth():
    """What is measured at ten times the length, as a multiple of what is measured at the first."""

    def budgeted(tokens):
        q, k, v = torch.randn(3, 1, 2, tokens, 64)
        return partial(hf_cqsa.attention, q, k, v, is_causal=True, out=torch.empty_like(q), memory_budget="2MiB")

    def scan(tokens):
        x, (B, C) = torch.randn(1, tokens, 8, 64), torch.randn(2, 1, tokens, 1, 64)
        return partial(hf_cqsa.ssd, x, torch.rand(1, tokens, 8) / 10, -torch.rand(8), B, C)

    def hybrid(job, tokens, kinds=("linear_attention", "linear_attention"), **streaming):
        mixers = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "local_window": 64}
        config = hf_cqsa.CQSAHybridConfig(**NARROW, **mixers, layer_types=list(kinds), max_position_embeddings=tokens)
        model = hf_cqsa.CQSAHybridForCausalLM(config)
        model = hf_cqsa.enable_streaming(model, **streaming) if streaming else model
        return partial(job, model, torch.randint(1, 1000, (1, tokens)))

    # Without a cap, every segment keeps its graph.
    mixed, segments = {"kinds": ("linear_attention", "full_attention")}, {"segment_tokens": 512}
    for work, target, make in (
        ("attention under a budget", "time 100x, memory within 2 MiB", budgeted),
        ("ssd", "time 10x, memory 10x", scan),
        ("forward, mixers and windows", "time 10x, memory 10x", partial(hybrid, forward)),
        ("forward, with full attention", "time 100x, memory 10x", partial(hybrid, forward, **mixed)),
        ("streamed step, mixers and windows", "time 10x, memory 10x", partial(hybrid, backward, **segments)),
        ("streamed step, with full attention", "time 100x, memory 10x", partial(hybrid, backward, **mixed, **segments)),
    ):
        short, long = make(2048), make(20480)
        long_ms, _, slowdown = paired(long, short)
        small, large = (peak_bytes(run, torch.device("cpu"))[0] / 2**20 for run in (short, long))
        figures = {"time": slowdown, "memory": large / small, "long_ms": long_ms, "long_mib": large}
        report(f"2,048 to 20,480 tokens, {work}", target, **figures)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that it starts
    torch.set_num_threads(1)
    command_line(start, attention, models, decode, growth)

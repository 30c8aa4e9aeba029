"""Every interface beside its stock counterpart, first call included, at sizes that nothing was tuned for.

It runs on the GPU if there is one. The models have SmolLM2-360M's shape and random weights; on a CPU, a quarter of its
layers.
"""

import subprocess
import sys
import tempfile
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoTokenizer, LlamaConfig, Trainer, TrainerCallback, TrainingArguments, pipeline
from transformers.models.bamba.modeling_bamba import mamba2_chunk_scan

import hf_cqsa
from cqsa_conversion.weights import hybrid_config
from harness import command_line, in_turns, later_medians, now, report, seconds, with_backward
from random_models import DEVICE, DTYPE, SMOLLM2_360M, SOURCE, build, prompt, with_lora

ON_GPU = DEVICE == "cuda"
# Rows and tokens.
SIZES = [(3, 77), (1, 23_456 if ON_GPU else 1_234)]
NEW_TOKENS, LEAST_SECONDS = 45, 1.5


def compare(work, size, timers):
    """Each timer makes one call and gives its seconds. The first is the peer's."""
    (peer, theirs), *others = zip(timers, in_turns(timers.values(), LEAST_SECONDS), strict=True)
    for name, ours in others:
        peer_later, later, speedup = later_medians(theirs, ours)
        figures = {"seconds": later, "first_s": ours[0], "peer_s": peer_later, "peer_first_s": theirs[0]}
        report(f"{work}, {size[0]} x {size[1]}: {name}", f"1x {peer}", speedup=speedup, **figures)


def timer(function, *args, **kwargs):
    return partial(seconds, partial(function, *args, **kwargs))


def compare_functions(work, size, inputs, **functions):
    compare(work, size, {name: timer(function, *inputs) for name, function in functions.items()})
    trained = [x.detach().requires_grad_() for x in inputs]
    timers = {name: timer(with_backward(function, trained, inputs[0])) for name, function in functions.items()}
    compare(f"{work} with backward", size, timers)


def attention():
    for rows, tokens in SIZES:
        inputs = [torch.randn(rows, heads, tokens, 96, device=DEVICE, dtype=DTYPE) for heads in (12, 4, 4)]
        sdpa, cqsa = (
            partial(function, is_causal=True, enable_gqa=True)
            for function in (scaled_dot_product_attention, hf_cqsa.attention)
        )
        compare_functions("attention", (rows, tokens), inputs, sdpa=sdpa, cqsa=cqsa)


def ssd():
    """Transformers' scan is mamba_ssm's if that is installed, and plain PyTorch otherwise."""
    for size in SIZES:
        x, B, C = (torch.randn(*size, heads, 64, device=DEVICE, dtype=DTYPE) for heads in (15, 5, 5))
        inputs = x, torch.rand(*size, 15, device=DEVICE) / 10, -torch.rand(15, device=DEVICE), B, C
        stock = partial(mamba2_chunk_scan, chunk_size=256)
        compare_functions("ssd", size, inputs, stock=stock, ours=lambda *inputs: hf_cqsa.ssd(*inputs)[0])


def compare_models(work, measure, sizes=SIZES):
    """`measure` takes a model and token ids, and gives a timer."""
    shape = SMOLLM2_360M | ({} if ON_GPU else {"num_hidden_layers": 8})
    configs = {name: LlamaConfig(**shape, attn_implementation=name) for name in ("sdpa", "cqsa")}
    configs["hybrid"] = hybrid_config(configs["sdpa"], range(3, shape["num_hidden_layers"], 4), 64)
    for size in sizes:
        ids = prompt(size[1], size[0])
        compare(work, size, {name: measure(build(config), ids) for name, config in configs.items()})


@torch.no_grad()
def forward():
    compare_models("forward", lambda model, ids: timer(model, ids, logits_to_keep=1))


@torch.no_grad()
def compiled_forward():
    """Short calls as CUDA graphs, the peer's too."""

    def measure(model, ids):
        compiled = torch.compile(model, mode="reduce-overhead")
        return timer(compiled, ids, logits_to_keep=1, use_cache=False)

    compare_models("compiled forward", measure, SIZES[:1])


def generate():
    compare_models("generate", lambda model, ids: timer(model.generate, ids, max_new_tokens=NEW_TOKENS))


def text_pipeline():
    tokenizer = AutoTokenizer.from_pretrained(SOURCE, padding_side="left", pad_token="<|endoftext|>")

    def measure(model, ids):
        texts = [" word" * (ids.shape[1] - 9 * row) for row in range(len(ids))]
        run = pipeline("text-generation", model, tokenizer=tokenizer, batch_size=len(ids))
        return timer(run, texts, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)

    compare_models("pipeline", measure)


class StepTimes(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.start = now()

    def on_step_end(self, *_, **__):
        self.seconds.append(now() - self.start)


def step_seconds(trainer):
    """The very first step, and then the last step of each further run."""
    times = StepTimes()
    trainer.add_callback(times)
    trainer.train()
    yield times.seconds[0]
    while True:
        trainer.train()
        yield times.seconds[-1]


def compare_trainers(work, make_trainer):
    def measure(model, ids):
        options = {"output_dir": folder, "max_steps": 2, "per_device_train_batch_size": len(ids)}
        options |= {"bf16": ON_GPU, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        return partial(next, step_seconds(make_trainer(with_lora(model), ids.tolist(), options)))

    with tempfile.TemporaryDirectory() as folder:
        compare_models(work, measure)


def trainer():
    def make(model, rows, options):
        data = [{"input_ids": row, "labels": row} for row in rows]
        return Trainer(model, TrainingArguments(**options), train_dataset=data)

    compare_trainers("Trainer step", make)


def sft_trainer():
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    def make(model, rows, options):
        data, tokenizer = Dataset.from_dict({"input_ids": rows}), AutoTokenizer.from_pretrained(SOURCE)
        return SFTTrainer(model, SFTConfig(max_length=None, **options), train_dataset=data, processing_class=tokenizer)

    compare_trainers("SFTTrainer step", make)


def commands():
    """Each in a process of its own, on the real SmolLM2-135M. conversion.py times the default training."""
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in {
            "--help": ["--help"],
            "plan": ["plan", SOURCE, "--tokens", "3000000", "--train", "--host-memory", "1000GiB"],
            "convert, untrained": ["convert", SOURCE, f"{folder}/hybrid", "--tokens", "0", "--window", "0"],
            "evaluate": ["evaluate", f"{folder}/hybrid", "--teacher", SOURCE],
            "export": ["export", f"{folder}/hybrid", f"{folder}/stock"],
            "convert, importing": ["convert", f"{folder}/stock", f"{folder}/imported"],
        }.items():
            command = [sys.executable, "-m", "cqsa_conversion.cli", *arguments]
            took = seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))
            report(f"hf-cqsa {name}", "1 s" if name == "--help" else "none", seconds=took)


if __name__ == "__main__":
    command_line(attention, ssd, forward, compiled_forward, generate, text_pipeline, trainer, sft_trainer, commands)

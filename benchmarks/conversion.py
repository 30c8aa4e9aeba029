"""Conversions beside their teacher and their controls.

TEXT names the file to measure on. SOURCE and CHAT_SOURCE name other teachers.
"""

import os
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cqsa_conversion import choice, stages
from cqsa_conversion.convert import convert
from cqsa_conversion.recipe import DEFAULT_TOKENS
from cqsa_conversion.training import rates
from harness import command_line, peak_gib, report
from hf_cqsa.hybrid.mixer import random_a_log, random_dt_bias
from random_models import CONFIGS, SOURCE, build

CHAT_SOURCE = os.environ.get("CHAT_SOURCE", "HuggingFaceTB/SmolLM2-360M-Instruct")
QUESTIONS = ("What is the capital of France?", "Give me three tips for sleeping better.", "Write a haiku about rain.")


def converted(name, target, source=SOURCE, then=None, **options):
    if "TEXT" not in os.environ:
        sys.exit("Set TEXT to the file to measure on.")
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = convert(source, Path(folder, "hybrid"), eval_data=[os.environ["TEXT"]], **options)
        seconds, model, teacher = time.perf_counter() - start, result.evaluation.model, result.evaluation.teacher
        recall = {
            ours.label: f"{sum(ours.found)}/{sum(theirs.found)}"
            for ours, theirs in zip(model.recall, teacher.recall, strict=True)
        }
        figures = {
            "seconds": seconds,
            "tokens": result.tokens,
            "layers": result.attention_layers,
            "parameters": model.parameters / teacher.parameters,
            "perplexity": model.perplexity / teacher.perplexity,
            "kl": model.divergence,
        }
        report(name, target, **figures, **recall, gib=peak_gib())
        if then:
            then(Path(folder, "hybrid"))


def default():
    converted("default", "480 s; perplexity 1.03; of the teacher's recall, 0.97 for one key and 0.9 for four")


def untrained():
    converted("untrained", "perplexity 1.10", tokens=0)


def four_layers():
    converted("4 of 30", "perplexity 1.07; recall 0.95 and 0.75", attention_ratio=Fraction(4, 30))


def no_window():
    converted("no window", "perplexity 1.20; recall 0.9 for one key at 4K", window=0)


def window_only():
    """The mixers are silent and frozen."""
    frozen = {name: getattr(rates, name)._replace(mixer=0.0) for name in ("ALIGNMENT", "DISTILLATION")}
    with patch.object(stages, "calibrate", lambda *_: None), patch.multiple(rates, **frozen):
        converted("window only", "worse than the default")


def usual_recipe():
    """Copied projections with Mamba-2's own initialisation around them, evenly spaced attention, and no alignment.

    The text, its drills and the rates are ours.
    """

    def initialise(probe, index, floor):
        mixer = probe.student.layers[index].mamba
        mixer.in_proj.weight[: mixer.shape.inner].normal_(0, mixer.in_proj.in_features**-0.5)
        mixer.A_log.copy_(random_a_log(mixer.A_log))
        mixer.dt_bias.copy_(random_dt_bias(mixer.dt_bias))
        mixer.conv1d.weight.uniform_(-0.5, 0.5)
        mixer.conv1d.bias.zero_()
        mixer.D.fill_(1)
        mixer.norm.weight.fill_(1)

    with patch.multiple(stages, calibrate=initialise, ALIGNMENT_SHARE=0):
        converted("usual recipe", "control", window=0, attention_layers=range(3, 30, 4))


def half_the_tokens():
    converted("no window, half the tokens", "the usual recipe's quality", window=0, tokens=DEFAULT_TOKENS // 2)


def chat():
    def talk(folder):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder).cuda(), AutoTokenizer.from_pretrained(folder)
        for question in QUESTIONS:
            turn = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt").to("cuda")
            answer = model.generate(**prompt, max_new_tokens=200, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            report(question, "an answer that ends", answer=tokenizer.decode(answer))

    converted("chat model", "the same defaults", CHAT_SOURCE, talk)


def eight_billion():
    """Random weights, for two full-size steps of each stage and a few trials. It needs 80 GiB in TMPDIR."""
    with (
        tempfile.TemporaryDirectory() as source,
        patch("cqsa_conversion.text.curriculum.FEWEST_STEPS", 1),
        patch.multiple(choice, FULL_ROUNDS=0, SHORTLIST=2),
        patch.multiple(stages, swap_layers=lambda _, kept: kept, ALIGNMENT_SHARE=0.5),
    ):
        build(CONFIGS["llama"]()).save_pretrained(source)
        AutoTokenizer.from_pretrained(SOURCE).save_pretrained(source)
        converted("8B", "fits in 80 GB", source, tokens=4 * 2**15, trials=1)


if __name__ == "__main__":
    command_line(
        default, untrained, four_layers, no_window, window_only, usual_recipe, half_the_tokens, chat, eight_billion
    )

"""Converts a model without training, and measures its perplexity and recall beside the teacher's."""

import tempfile
import time
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from cqsa_conversion.convert import convert
from cqsa_conversion.evaluation import perplexity, recall

PERPLEXITY_TARGET, RECALL_TARGET = 1.10, 0.9


def main(text: Path, source: str = "HuggingFaceTB/SmolLM2-135M", trials: int = 100, recall_tokens: int = 4096):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text.read_text(encoding="utf-8-sig"), add_special_tokens=False, verbose=False).input_ids
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        report = convert(source, folder)
        print(f"Converted on {device} in {time.perf_counter() - start:.0f} s: {report}")
        teacher, hybrid = (AutoModelForCausalLM.from_pretrained(path).to(device) for path in (source, folder))

    def measure(name, model, baseline=None):
        value = perplexity(model, ids)
        found = [recall(model, tokenizer, ids, recall_tokens, trials, asks=asks) for asks in (False, True)]
        print(f"{name:12} perplexity {value:.2f} ({value / (baseline or value):.3f}x), recall {found} of {trials}")
        return value

    print(f"Targets: {PERPLEXITY_TARGET}x, and {RECALL_TARGET:.0%} at {recall_tokens} tokens (cued, and asked)")
    print(f"Parameters: {hybrid.num_parameters() / teacher.num_parameters():.3f}x the teacher's")
    baseline = measure("teacher", teacher)
    measure("hybrid", hybrid, baseline)
    for layer in hybrid.model.layers:
        if layer.mamba is not None:
            layer.mamba.norm.weight.data.zero_()
    measure("window only", hybrid, baseline)


if __name__ == "__main__":
    typer.run(main)

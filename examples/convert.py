"""Does from Python what `hf-cqsa convert SOURCE OUT` does, then lets the hybrid write."""

from pathlib import Path

import typer
from transformers import pipeline

import hf_cqsa  # noqa: F401 (registers the hybrid)
from cqsa_conversion.convert import convert


def main(source: str, out: Path, tokens: int | None = None, prompt: str = "The capital of France is"):
    # Without `tokens`, it trains on a GPU and not on a CPU. Run it again to resume.
    report = convert(source, out, attention_ratio=1 / 4, tokens=tokens)
    if report.evaluation is None:  # under a launcher, all but the main process
        return
    print(report.evaluation.markdown())
    print(f"Attention stays in layers {report.attention_layers} of {report.layers}.")
    print(pipeline("text-generation", str(out))(prompt, max_new_tokens=12)[0]["generated_text"])


if __name__ == "__main__":
    typer.run(main)

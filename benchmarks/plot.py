"""Draws peak memory and time against length, from the results of `streaming.py --save`."""

import json
from collections import defaultdict
from pathlib import Path

import typer
from matplotlib import pyplot

MODELS = {"llama": "Llama-8B", "hybrid": "8B hybrid"}
WORK = {
    "checkpointed LoRA step": "stock checkpointing",
    "streamed LoRA step, cap 24": "streamed under 24 GiB",
    "streamed LoRA step, cap None": "streamed, no cap",
}


def main(results: list[Path], out: Path = Path("streaming.png")):
    lines = defaultdict(list)
    for path in results:
        for row in json.loads(path.read_text())["results"]:
            if row["work"] in WORK:
                lines[f"{MODELS[row['model']]}, {WORK[row['work']]}"].append(row)
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for panel, (field, label) in zip(
        panels, {"gib": "Peak device memory, GiB", "seconds": "Seconds for one LoRA step"}.items(), strict=True
    ):
        for name, rows in lines.items():
            panel.plot(*zip(*sorted((row["tokens"], row[field]) for row in rows), strict=True), marker="o", label=name)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter(lambda tokens, _: f"{tokens / 1024:.0f}K")
        panel.set(xlabel="Tokens", ylabel=label)
    panels[0].set_ylim(0)
    panels[1].set_yscale("log")
    panels[1].legend()
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    typer.run(main)

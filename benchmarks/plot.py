"""Draws the plots for a folder of saved results."""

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


def by_length(steps):
    lines = defaultdict(list)
    for row in steps:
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
    return figure


def beside_peers(rows):
    figure, panel = pyplot.subplots(figsize=(9, 1 + len(rows) / 5), layout="constrained")
    names = [row["work"] for row in rows]
    panel.plot([row["speedup"] for row in rows], names, "o", label="Later calls")
    panel.plot([row["peer_first_s"] / row["first_s"] for row in rows], names, "x", label="First call")
    panel.axvline(1, color="black", linewidth=1)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:.3g}x")
    panel.set(xlabel="Speed over the stock counterpart's", ylim=(len(rows), -1))
    panel.grid(alpha=0.3)
    panel.legend()
    return figure


def draw(folder: Path):
    rows = [row for path in sorted(folder.glob("*.json")) for row in json.loads(path.read_text())["results"]]
    if steps := [row for row in rows if row["work"] in WORK]:
        by_length(steps).savefig(folder / "streaming.png", dpi=90)
    if compared := [row for row in rows if "peer_first_s" in row]:
        beside_peers(compared).savefig(folder / "interfaces.png", dpi=90)


if __name__ == "__main__":
    typer.run(draw)

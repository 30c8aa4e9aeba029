"""Draws peak memory and time against length, from the results of `streaming.py by_length --save`. Needs matplotlib."""

import json
from collections import defaultdict
from pathlib import Path

import typer
from matplotlib import pyplot


def main(results: list[Path], out: Path = Path("streaming.svg")):
    lines = defaultdict(list)
    for path in results:
        for row in json.loads(path.read_text())["results"]:
            if "model" in row:
                lines[f"{row['model']}: {row['work']}"].append(row)
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for panel, (field, label) in zip(
        panels, {"gib": "Peak device memory, GiB", "seconds": "Seconds"}.items(), strict=True
    ):
        for name, rows in lines.items():
            panel.plot(*zip(*sorted((row["tokens"], row[field]) for row in rows), strict=True), marker="o", label=name)
        panel.set_xscale("log", base=2)
        panel.set(xlabel="Tokens", ylabel=label)
    panels[0].set_ylim(0)
    panels[1].set_yscale("log")
    panels[1].legend()
    figure.savefig(out)


if __name__ == "__main__":
    typer.run(main)

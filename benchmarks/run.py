"""Runs benchmark scripts, each in its own process, and writes their results and the plots to one folder."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from plot import draw

ANYWHERE = ["interfaces", "cpu"]
ON_GPU = ["attention", "ssd", "models", "hybrid", "streaming", "conversion"]
HELP = "Scripts, or sections of one as in ssd:headline,decode.  [default: all that this machine can run]"


def main(out: Path, scripts: Annotated[list[str] | None, typer.Argument(help=HELP)] = None):
    out.mkdir(parents=True, exist_ok=True)
    failed = []
    for script in scripts or ANYWHERE + ON_GPU * torch.cuda.is_available():
        name, *sections = script.replace(":", ",").split(",")
        saved = out / f"{'-'.join([name, *sections])}.json"
        if subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py"), *sections, "--save", saved]):
            failed.append(script)
    draw(out)
    if failed:
        sys.exit(f"These did not finish: {', '.join(failed)}. What came before each failure is saved.")


if __name__ == "__main__":
    typer.run(main)

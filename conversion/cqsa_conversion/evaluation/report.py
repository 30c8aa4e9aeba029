"""An evaluation's figures, as Markdown, JSON and a heat map."""

import dataclasses
import html
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

FIGURES_FILE, HEAT_MAP_FILE = "evaluation.json", "recall.png"


@dataclass
class Cell:
    """Recall at one length, with a count for each depth from the start of the text to its end."""

    tokens: int
    keys: int
    found: list[int]
    tried: list[int]

    @property
    def label(self) -> str:
        return f"{self.keys} {'key' if self.keys == 1 else 'keys'} in {self.tokens:,} tokens"


@dataclass
class Figures:
    parameters: int
    perplexity: float
    divergence: float  # KL from the teacher, in nats a token
    agreement: float  # how often the likeliest token is the teacher's
    cache_bytes: int
    prompt_seconds: float
    token_seconds: float
    recall: list[Cell]


@dataclass
class Evaluation:
    text: str
    text_tokens: int
    row_tokens: int
    prompt_tokens: int  # for the cache and the times
    hardware: str
    model: Figures
    teacher: Figures | None = None

    @property
    def columns(self) -> dict[str, Figures]:
        return {"Model": self.model} | ({} if self.teacher is None else {"Teacher": self.teacher})

    def markdown(self) -> str:
        def row(name: str, read: Callable[[Figures], float], form: str) -> list[str]:
            values = list(map(read, self.columns.values()))
            ratio = [f"{values[0] / values[1]:.3f}" if values[1] else ""] if self.teacher else []
            return [name, *map(form.format, values), *ratio]

        prompt = f"{self.prompt_tokens:,} tokens"
        rows = [row("Parameters", lambda x: x.parameters, "{:,}"), row("Perplexity", lambda x: x.perplexity, "{:.2f}")]
        if self.teacher:
            rows.append(["KL from the teacher, nats", f"{self.model.divergence:.4f}", "", ""])
            rows.append(["Top-1 agreement", f"{self.model.agreement:.1%}", "", ""])
        for index, cell in enumerate(self.model.recall):
            form = f"{{}} of {sum(cell.tried)}"
            rows.append(row(f"Recall, {cell.label}", lambda x, at=index: sum(x.recall[at].found), form))  # type: ignore[misc]
        rows += [
            row(f"Cache after {prompt}", lambda x: x.cache_bytes / 2**20, "{:.1f} MiB"),
            row(f"Prompt of {prompt}", lambda x: x.prompt_seconds * 1e3, "{:,.0f} ms"),
            row("Each token after it", lambda x: x.token_seconds * 1e3, "{:.1f} ms"),
        ]
        method = (
            f"Measured on {self.text_tokens:,} tokens of {as_text(self.text)}, in rows of {self.row_tokens:,}; "
            f"{self.hardware}."
        )
        method += " A recall trial plants five-digit codes in that text and asks for one." * bool(self.model.recall)
        return f"{table(['', *self.columns, *['Ratio'] * bool(self.teacher)], rows)}\n\n{method}"

    def depth_table(self) -> str:
        rows = [
            [
                f"{name}, {cell.label}",
                *(f"{found}/{tried}" for found, tried in zip(cell.found, cell.tried, strict=True)),
            ]
            for name, figures in self.columns.items()
            for cell in figures.recall
        ]
        return table(["Recall by depth", *self._depths()], rows) if rows else ""

    def save(self, folder: Path) -> None:
        (folder / FIGURES_FILE).write_text(json.dumps(dataclasses.asdict(self), indent=2), encoding="utf-8")
        if self.model.recall:
            self._draw(folder / HEAT_MAP_FILE)

    def _depths(self) -> list[str]:
        parts = len(self.model.recall[0].tried)
        return [f"{100 * part // parts}-{100 * (part + 1) // parts}%" for part in range(parts)]

    def _draw(self, path: Path) -> None:
        from matplotlib.figure import Figure  # takes a second

        cells = sorted(range(len(self.model.recall)), key=lambda index: self.model.recall[index].keys)
        figure = Figure((2 + 4 * len(self.columns), 1.3 + 0.4 * len(cells)), layout="constrained")
        panels = figure.subplots(1, len(self.columns), sharey=True, squeeze=False)[0]
        for panel, (name, figures) in zip(panels, self.columns.items(), strict=True):
            counts = [list(zip(figures.recall[at].found, figures.recall[at].tried, strict=True)) for at in cells]
            shares = [[found / tried if tried else float("nan") for found, tried in row] for row in counts]
            image = panel.imshow(shares, cmap="RdYlBu", vmin=0, vmax=1, aspect="auto", alpha=0.7)
            for y, row in enumerate(counts):
                for x, (found, tried) in enumerate(row):
                    panel.text(x, y, f"{found}/{tried}", ha="center", va="center")
            panel.set(title=name, xlabel="Depth of the code in the text")
            panel.set_xticks(range(len(counts[0])), self._depths())
            panel.set_yticks(range(len(cells)), [figures.recall[at].label for at in cells])
        figure.colorbar(image, ax=panels, label="Share found")
        figure.savefig(path, dpi=110)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Markdown whose columns line up in a terminal too."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def as_text(name: str) -> str:
    """A user's words, which Markdown must not read as markup."""
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(" ".join(name.split()), quote=False))

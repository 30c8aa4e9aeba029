"""The `hf-cqsa` command."""

import contextlib
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from cqsa_conversion import ConversionError
from cqsa_conversion.output import new_folder
from cqsa_conversion.recipe import DEFAULT_RATIO, DEFAULT_TOKENS, DEFAULT_WINDOW

DATA = "a text, JSON Lines, CSV or Parquet file, or a Hub data set. Repeat it for several."
Column = Annotated[str | None, typer.Option(help="The data's column.  [default: text or messages]")]
Trials = Annotated[int | None, typer.Option(help="Recall trials for each figure.  [default: 100; on a CPU 5]")]
Device = Annotated[str | None, typer.Option(help="Where to work.  [default: a GPU if there is one]")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let a tokenizer or an imported model run its own code.")
]

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Long contexts for Hugging Face Transformers."""


def _ratio(text: str) -> Fraction:
    try:
        return Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ConversionError(f"--attention-ratio takes a share such as 1/4 or 0.25; got {text!r}.") from None


def _numbers(option: str, text: str | None, example: str) -> list[int] | None:
    try:
        return None if text is None else [int(number) for number in text.split(",")]
    except ValueError:
        raise ConversionError(f"{option} takes whole numbers such as {example}; got {text!r}.") from None


@contextlib.contextmanager
def _reported(refusal: type[Exception] = ConversionError) -> Iterator[None]:
    """The user's own mistakes get a line, not a traceback."""
    try:
        yield
    except (refusal, OSError, MemoryError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@app.command()
def convert(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(help="A Llama, Mistral, Qwen, Bamba or Mamba-2 checkpoint: a folder, or on the Hub.")
    ],
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the hybrid.")],
    attention_ratio: Annotated[
        str | None,
        typer.Option(
            help=f"The share of layers that keep attention, chosen by measurement.  [default: {DEFAULT_RATIO}]"
        ),
    ] = None,
    attention_layers: Annotated[
        str | None, typer.Option(help="Keep attention in exactly these layers, counted from 0, such as 3,7.")
    ] = None,
    window: Annotated[
        int, typer.Option(help="The local window of the other layers; 0 for pure Mamba-2.")
    ] = DEFAULT_WINDOW,
    tokens: Annotated[
        int | None, typer.Option(help=f"Tokens to train on.  [default: {DEFAULT_TOKENS} on a GPU, else 0]")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help=f"Train on this: {DATA}  [default: the teacher writes]")
    ] = None,
    eval_data: Annotated[list[str] | None, typer.Option(help="Measure the result on this, given like --data.")] = None,
    column: Column = None,
    trials: Trials = None,
    seed: Annotated[int, typer.Option(help="For the training text and its order.")] = 0,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Turn a checkpoint into a hybrid of Mamba-2 and attention layers. Run it again to resume."""
    with _reported():
        if attention_ratio is not None and attention_layers is not None:
            raise ConversionError("Give --attention-ratio or --attention-layers, not both.")
        ratio = DEFAULT_RATIO if attention_ratio is None else _ratio(attention_ratio)
        layers = _numbers("--attention-layers", attention_layers, "3,7")

        # Importing torch takes seconds, which --help and a mistyped option should not wait for.
        from cqsa_conversion import convert as conversion
        from cqsa_conversion.loading import load_config
        from cqsa_conversion.stock import IMPORTABLE_TYPES
        from cqsa_conversion.weights import FAMILIES

        if load_config(source, [*FAMILIES, *IMPORTABLE_TYPES]).model_type in IMPORTABLE_TYPES:
            return _import(context, source, out, trust_remote_code)
        report = conversion.convert(
            source,
            out,
            attention_ratio=ratio,
            attention_layers=layers,
            window=window,
            tokens=tokens,
            data=data or (),
            eval_data=eval_data or (),
            column=column,
            trials=trials,
            seed=seed,
            device=device,
            trust_remote_code=trust_remote_code,
        )
    if report.evaluation is None:
        return
    kept = report.attention_layers
    typer.echo(f"{report.evaluation.markdown()}\n")
    typer.echo(f"Wrote {out}, with attention in {len(kept)} of {report.layers} layers: {kept}.")
    if window == 0 and not report.tokens and len(kept) < report.layers:
        typer.echo("Without a window, the new layers are only a starting point: train the model before you use it.")


def _import(context: typer.Context, source: str, out: Path, trust_remote_code: bool) -> None:
    from cqsa_conversion.stock import import_stock

    options = (each for each in context.command.params if each.name not in ("source", "out", "trust_remote_code"))
    if given := [each.opts[0] for each in options if context.params[each.name or ""] not in (each.default, ())]:
        raise ConversionError(f"{source} is a hybrid already, and is taken as it is. Leave out {', '.join(given)}.")
    if os.environ.get("RANK", "0") != "0":  # under a launcher, one process is enough
        return
    report = import_stock(source, out, trust_remote_code=trust_remote_code)
    typer.echo(f"Wrote {out}, with the same weights. Its logits differ by {report.logit_difference:.1e} of their size.")


@app.command()
def export(
    model: Annotated[str, typer.Argument(help="A hybrid without a local window: a folder, or a model on the Hub.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    architecture: Annotated[
        str | None, typer.Option(help="bamba, granitemoehybrid or mamba2.  [default: the first that can hold it]")
    ] = None,
) -> None:
    """Write a hybrid as a stock checkpoint, which loads without this package."""
    with _reported():
        from cqsa_conversion import stock

        report = stock.export(model, out, architecture=architecture)
    typer.echo(
        f"Wrote {out} as {report.model_class}. Its logits differ by {report.logit_difference:.1e} of their size."
    )
    for note in report.notes:
        typer.echo(note)


@app.command()
def evaluate(
    model: Annotated[str, typer.Argument(help="A folder or a model on the Hub.")],
    teacher: Annotated[str | None, typer.Option(help="The model to compare with.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help=f"Measure on this: {DATA}  [default: the teacher writes]")
    ] = None,
    column: Column = None,
    tokens: Annotated[
        int | None, typer.Option(help="At most this much text.  [default: 262144; on a CPU 2048]")
    ] = None,
    lengths: Annotated[
        str | None, typer.Option(help="Of recall trials.  [default: 1024,4096,8192; on a CPU 1024]")
    ] = None,
    trials: Trials = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the figures as JSON, and the heat map.")] = None,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure perplexity, KL, agreement, recall, cache size and speed, beside the teacher's."""
    with _reported(), contextlib.nullcontext() if out is None else new_folder(out) as folder:
        sizes = _numbers("--lengths", lengths, "1024,4096")

        from cqsa_conversion.evaluation import run

        evaluation = run.evaluate(
            model,
            teacher,
            data=data or (),
            column=column,
            tokens=tokens,
            lengths=sizes,
            trials=trials,
            device=device,
            trust_remote_code=trust_remote_code,
        )
        typer.echo(f"{evaluation.markdown()}\n\n{evaluation.depth_table()}".rstrip())
        if folder is not None:
            evaluation.save(folder)


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A folder or a model on the Hub. Only its config is read.")],
    tokens: Annotated[int, typer.Option(min=1, help="The length of each row.")],
    train: Annotated[bool, typer.Option("--train", help="Plan a training step, not a prompt.")] = False,
    device_memory: Annotated[str, typer.Option(help="The cap on the device, weights included.")] = "78GiB",
    host_memory: Annotated[str | None, typer.Option(help="Free host memory.  [default: this machine's]")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Rows in one call.")] = 1,
    lora_rank: Annotated[int, typer.Option(min=0, help="With --train; 0 trains all weights.")] = 16,
) -> None:
    """Predict the memory and the time of a streamed call, in bf16 on an H100."""
    from cqsa_conversion.forecast import forecast
    from cqsa_conversion.loading import load_config
    from hf_cqsa.kinds import HYBRID
    from hf_cqsa.sizes import parse_size
    from hf_cqsa.streaming.api import STOCK_FAMILIES
    from hf_cqsa.streaming.planner import PINNING_RATE
    from hf_cqsa.streaming.room import host_room, usable_on_host

    with _reported(ValueError):
        device, host = parse_size("--device-memory", device_memory), parse_size("--host-memory", host_memory)
        assert device is not None
        config = load_config(model, [HYBRID, *STOCK_FAMILIES])
        host = host_room() if host is None else usable_on_host(host)
        result = forecast(config, tokens, device, host, batch=batch, train=train, lora_rank=lora_rank)
    size = tokens if result.plan is None else min(result.plan.segment_tokens, tokens)
    typer.echo(f"Segments:      {-(-tokens // size):,} of up to {size:,} tokens")
    typer.echo(
        f"Device memory: {result.device_bytes / 2**30:.1f} GiB, {result.weight_bytes / 2**30:.1f} of it before the call"
    )
    typer.echo(f"Host memory:   {result.host_bytes / 2**30:.1f} GiB")
    typer.echo(f"Time:          about {result.seconds:.3g} s, or {batch * tokens / result.seconds:,.0f} tokens/s")
    if result.host_bytes:
        typer.echo(f"First call:    about {result.host_bytes / PINNING_RATE:.2g} s more, to pin the host memory")


if __name__ == "__main__":
    app()

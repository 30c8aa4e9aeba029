"""The `hf-cqsa` command."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from cqsa_conversion import ConversionError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Long contexts for Hugging Face Transformers."""


def _ratio(text: str) -> Fraction:
    try:
        return Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ConversionError(f"--attention-ratio takes a share such as 1/4 or 0.25; got {text!r}.") from None


def _layers(text: str) -> list[int]:
    try:
        return [int(layer) for layer in text.split(",")]
    except ValueError:
        raise ConversionError(f"--attention-layers takes layer numbers such as 3,7; got {text!r}.") from None


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="A Llama checkpoint: a folder, or a model on the Hub.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the hybrid.")],
    attention_ratio: Annotated[
        str | None, typer.Option(help="The share of layers that keep attention, chosen by measurement.  [default: 1/4]")
    ] = None,
    attention_layers: Annotated[
        str | None, typer.Option(help="Keep attention in exactly these layers, counted from 0, such as 3,7.")
    ] = None,
    window: Annotated[int, typer.Option(help="The local window of the other layers; 0 for pure Mamba-2.")] = 64,
    tokens: Annotated[int, typer.Option(help="Tokens to train on. This release takes only 0.")] = 0,
    device: Annotated[str | None, typer.Option(help="Where to measure.  [default: a GPU if there is one]")] = None,
) -> None:
    """Turn a Llama checkpoint into a hybrid of Mamba-2 and attention layers."""
    try:
        if attention_ratio is not None and attention_layers is not None:
            raise ConversionError("Give --attention-ratio or --attention-layers, not both.")
        if tokens != 0:
            raise ConversionError("This release converts without training. Pass --tokens 0, then fine-tune the result.")
        ratio = _ratio("1/4" if attention_ratio is None else attention_ratio)
        layers = None if attention_layers is None else _layers(attention_layers)

        # Importing torch takes seconds, which --help and a mistyped option should not wait for.
        from cqsa_conversion import convert as conversion

        report = conversion.convert(
            source, out, attention_ratio=ratio, attention_layers=layers, window=window, device=device
        )
    except (ConversionError, OSError) as error:
        raise _exit_with(error) from None
    kept = report.attention_layers
    typer.echo(f"Wrote {out}, with attention in {len(kept)} of {report.layers} layers: {kept}.")
    typer.echo(f"KL divergence from the teacher on the calibration text: {report.divergence:.3f} nats a token.")
    if window == 0 and len(kept) < report.layers:
        typer.echo("Without a window, the new layers are only a starting point: train the model before you use it.")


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
    import psutil
    from transformers import AutoConfig

    from cqsa_conversion.forecast import forecast
    from hf_cqsa.sizes import parse_size

    try:
        device, host = parse_size("--device-memory", device_memory), parse_size("--host-memory", host_memory)
        assert device is not None
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        host = psutil.virtual_memory().available if host is None else host
        result = forecast(config, tokens, device, host, batch=batch, train=train, lora_rank=lora_rank)
    except (ValueError, MemoryError, OSError) as error:
        raise _exit_with(error) from None
    size = tokens if result.plan is None else min(result.plan.segment_tokens, tokens)
    typer.echo(f"Segments:      {-(-tokens // size):,} of up to {size:,} tokens")
    typer.echo(
        f"Device memory: {result.device_bytes / 2**30:.1f} GiB, {result.weight_bytes / 2**30:.1f} of it before the call"
    )
    typer.echo(f"Host memory:   {result.host_bytes / 2**30:.1f} GiB")
    typer.echo(f"Time:          about {result.seconds:.3g} s, or {batch * tokens / result.seconds:,.0f} tokens/s")


def _exit_with(error: Exception) -> typer.Exit:
    typer.echo(f"Error: {error}", err=True)
    return typer.Exit(1)


if __name__ == "__main__":
    app()

"""Turns a Llama checkpoint into a hybrid. Nothing is imported here, so that `hf-cqsa --help` starts quickly."""


class ConversionError(ValueError):
    """A request that cannot be met. The message names the cause and the remedy."""

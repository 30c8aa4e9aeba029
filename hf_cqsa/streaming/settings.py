"""What `enable_streaming` leaves on a backbone."""

from typing import NamedTuple

from transformers import PreTrainedModel


class Settings(NamedTuple):
    device_memory: int | None = None
    segment_tokens: int | None = None


def settings_of(backbone: PreTrainedModel) -> Settings | None:
    """What `enable_streaming` has set. A hybrid streams without it too, and then tries whole what it cannot stream."""
    return getattr(backbone, "cqsa_streaming", None)

"""The progress bar of a long call."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm.auto import tqdm

from hf_cqsa.attention.executor import PROGRESS_SECONDS

Item = TypeVar("Item")


def with_progress(segments: Sequence[Item], name: str) -> Iterable[Item]:
    return tqdm(segments, name, unit="segment", leave=False, delay=PROGRESS_SECONDS)

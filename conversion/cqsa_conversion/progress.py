"""What a run says while it works. Of several processes, only the first speaks."""

import sys
from typing import Any

from torch import distributed
from tqdm.auto import tqdm


def bar(stage: str, unit: str, **options: Any) -> tqdm:
    if not _speaks():
        options["disable"] = True
    return tqdm(desc=stage, unit=unit, **options)


def say(message: str) -> None:
    if _speaks():
        tqdm.write(message, file=sys.stderr)


def _speaks() -> bool:
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0

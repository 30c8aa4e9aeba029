"""The output folder, which appears whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cqsa_conversion import ConversionError


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a hidden folder beside `out`, which takes its name if the block ends without an error."""
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConversionError(f"{out} already holds something, and is never overwritten. Name a new or empty folder.")
    if out == Path.cwd() or out.is_mount():
        raise ConversionError(f"{out} is in use as a working directory or mount point. Name a new folder inside it.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent) as scratch:
        # The temporary folder is private to its owner; one made inside it gets the usual permissions.
        staged = Path(scratch, out.name)
        staged.mkdir()
        yield staged
        if out.exists():
            out.rmdir()
        staged.rename(out)

"""Files and folders that appear whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from cqsa_conversion import ConversionError

PARTIAL = ".partial"


def check_unused(out: Path) -> None:
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConversionError(f"{out} already holds something, and is never overwritten. Name a new or empty folder.")
    if out == Path.cwd() or out.is_mount():
        raise ConversionError(f"{out} is in use as a working directory or mount point. Name a new folder inside it.")


@contextlib.contextmanager
def new_folder(out: Path, scratch_in: Path | None = None) -> Iterator[Path]:
    """Yields a hidden folder, beside `out` by default, which takes its name if the block ends without an error."""
    check_unused(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, f".{out.name}.", scratch_in or out.parent) as scratch:
        # The temporary folder is private to its owner; one made inside it gets the usual permissions.
        staged = Path(scratch, out.name)
        staged.mkdir()
        yield staged
        for path in filter(Path.is_file, staged.rglob("*")):
            # safetensors leaves its files private, and a server often runs as another user.
            path.chmod(staged.stat().st_mode & 0o666)
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if out.exists():
            out.rmdir()
        staged.rename(out)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What `path` held stays until the new content is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

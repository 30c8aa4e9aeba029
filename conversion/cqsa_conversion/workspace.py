"""The folder beside the output in which a conversion keeps its progress."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import filelock
import torch
from accelerate import Accelerator
from safetensors import SafetensorError

from cqsa_conversion import ConversionError
from cqsa_conversion.output import PARTIAL, replacing
from cqsa_conversion.progress import say

FORMAT_VERSION = 1
IDENTITY, LOCK, RESULT = "identity.json", "lock", ".pt"


def folder_for(out: Path) -> Path:
    return out.resolve().with_name(f"{out.resolve().name}.unfinished")


class Workspace:
    """Every result is read back from its file, so a resumed run goes on from the same bits as an unbroken one."""

    def __init__(self, folder: Path, accelerator: Accelerator) -> None:
        self.folder, self.accelerator = folder, accelerator

    def result(self, name: str, make: Callable[[], Any]) -> Any:
        return self.results({name: make})[0]

    def results(self, makers: dict[str, Callable[[], Any]]) -> list[Any]:
        """The processes share out those that are missing."""
        for name in list(makers)[self.accelerator.process_index :: self.accelerator.num_processes]:
            if not self.has(name):
                self._write(name, makers[name]())
        self.accelerator.wait_for_everyone()
        return [self.read(name) for name in makers]

    def joint_result(self, name: str, make: Callable[[str], Any]) -> Any:
        """One that all processes make together. `make` gets the name under which to keep a checkpoint."""
        checkpoint = f"{name}-checkpoint"
        if not self.has(name):
            self.write(name, make(checkpoint))
        self.accelerator.wait_for_everyone()
        self._path(checkpoint).unlink(missing_ok=True)
        return self.read(name)

    def check_space(self, needed: int) -> None:
        held = sum(path.stat().st_size for path in self.folder.glob(f"*{RESULT}"))
        if (free := shutil.disk_usage(self.folder).free + held) < needed:
            raise ConversionError(
                f"The conversion needs {needed / 2**30:.2f} GiB in {self.folder}, and {free / 2**30:.2f} GiB are free. "
                "Free some space, or name another output."
            )

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def read(self, name: str) -> Any:
        try:
            return torch.load(self._path(name), map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, UnpicklingError) as error:
            raise ConversionError(f"{self._path(name)} is damaged. Delete it, and run again: {error}") from None

    def write(self, name: str, value: Any) -> None:
        """The main process's value counts."""
        if self.accelerator.is_main_process:
            self._write(name, value)

    def _write(self, name: str, value: Any) -> None:
        with self.writing(), replacing(self._path(name)) as file:
            torch.save(value, file)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Libraries report a full disk each in their own way."""
        try:
            yield
        except (OSError, RuntimeError, SafetensorError) as error:
            raise ConversionError(
                f"Writing to {self.folder} failed: {error.__context__ or error}. "
                "Free some space there, then run the same command to go on."
            ) from None

    def _path(self, name: str) -> Path:
        return self.folder / (name + RESULT)


@contextlib.contextmanager
def open_workspace(out: Path, identity: dict[str, Any], accelerator: Accelerator) -> Iterator[Workspace]:
    """`identity` is all that the result depends on. The folder outlives the block only if it failed after progress."""
    folder = folder_for(out)
    with (
        _owned(folder, {"format_version": FORMAT_VERSION} | identity)
        if accelerator.is_main_process
        else contextlib.nullcontext()
    ):
        accelerator.wait_for_everyone()
        yield Workspace(folder, accelerator)


def check_is_ours(folder: Path) -> None:
    if not folder.exists() or (folder / IDENTITY).exists():
        return
    if not folder.is_dir() or {path.name for path in folder.iterdir()} - {LOCK, IDENTITY + PARTIAL}:
        raise ConversionError(f"{folder} is needed for the progress, and holds something else. Name another output.")


@contextlib.contextmanager
def _owned(folder: Path, identity: dict[str, Any]) -> Iterator[None]:
    check_is_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ConversionError(f"Another conversion is using {folder}. Wait for it, or name another output.") from None
    with lock:
        _claim(folder, identity)
        try:
            yield
        except BaseException:
            if _has_progress(folder):
                say(f"The progress is kept in {folder}.")
            else:
                discard(folder)
            raise
        discard(folder)


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    if _has_progress(folder):
        stored = json.loads((folder / IDENTITY).read_bytes())
        if stored.get("format_version") != FORMAT_VERSION:
            raise ConversionError(f"{folder} was written by another release. Upgrade hf-cqsa, or name another output.")
        if changed := {name: stored.get(name) for name in identity if stored.get(name) != identity[name]}:
            raise ConversionError(
                f"{folder} holds an unfinished conversion that differs from this one; it has {changed}. "
                "Repeat its command to finish it, delete that folder, or name another output."
            )
        say(f"Resuming from {folder}.")
    else:
        with replacing(folder / IDENTITY) as file:
            file.write(json.dumps(identity, indent=2).encode())
    for staged in filter(Path.is_dir, folder.glob(f".*{PARTIAL}")):
        shutil.rmtree(staged)


def _has_progress(folder: Path) -> bool:
    return any(folder.glob(f"*{RESULT}"))


def discard(folder: Path) -> None:
    """The identity goes last: without it, what a killed run leaves would pass for someone else's files."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == IDENTITY):
        if path.suffix in (RESULT, PARTIAL) or path.name in (LOCK, IDENTITY):
            path.unlink()
    with contextlib.suppress(OSError):  # the user has put a file there
        folder.rmdir()

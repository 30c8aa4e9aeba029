"""A capture claims the device's random generator as it begins, so other threads' `generate` calls wait for it."""

import contextlib
import threading
from collections.abc import Iterator

import torch

# Another thread may be held up in its user's callback, even by this one.
PATIENCE_SECONDS = 5.0

_capturing, _changed = threading.Lock(), threading.Condition()
_running = set[int]()  # the threads that may sample before they next pause


@contextlib.contextmanager
def generating() -> Iterator[None]:
    nested = threading.get_ident() in _running
    _resume()
    try:
        yield
    finally:
        if not nested:
            _halt()


def pause_for_captures() -> None:
    if not torch.compiler.is_compiling() and _capturing.locked() and threading.get_ident() in _running:
        _halt()
        _resume()


@contextlib.contextmanager
def others_paused() -> Iterator[bool]:
    """Within `generating`. Gives whether all did pause."""
    _halt()
    try:
        with _capturing:
            with _changed:
                paused = _changed.wait_for(lambda: not _running, PATIENCE_SECONDS)
            yield paused
    finally:
        _resume()


def _halt() -> None:
    with _changed:
        _running.discard(threading.get_ident())
        _changed.notify_all()


def _resume() -> None:
    with _capturing, _changed:
        _running.add(threading.get_ident())

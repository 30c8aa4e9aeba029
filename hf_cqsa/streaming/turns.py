"""A streamed call stands in for a model's parameters, layers and loss while it runs, so threads take turns."""

import contextlib
import threading
import weakref

import torch
from torch import nn

# Not on the model, which must stay fit to copy and to pickle.
_locks: "weakref.WeakKeyDictionary[nn.Module, threading.RLock]" = weakref.WeakKeyDictionary()


def turn(layers: nn.Module) -> contextlib.AbstractContextManager:
    """For the model with these layers. Calls with neither gradients nor labels use no stand-in, and need none."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _locks.setdefault(layers, threading.RLock())

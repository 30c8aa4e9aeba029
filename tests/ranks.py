"""Runs a function on several processes. They are forked from one server, which imports the libraries once."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

# Longer than any test may take, so that a rank which merely times out fails its test.
GROUP_TIMEOUT, TEST_SECONDS = datetime.timedelta(minutes=10), 400
PRELOADED = ["pytest", "tiny", "streaming_cases", "ranks", "torch.distributed.tensor.experimental"]


def environment():
    """For ranks on the CPU."""
    return {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }


def outcomes(size, function, *args, backend="gloo"):
    """For each rank: what `function` returned, or the error that it raised, or None if the process died."""
    context = multiprocessing.get_context("forkserver" if backend == "gloo" else "spawn")  # CUDA survives no fork
    if backend == "gloo":
        context.set_forkserver_preload(PRELOADED)
        with mock.patch.dict(os.environ, environment()):
            multiprocessing.forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_main, args=(rank, size, backend, folder, function, args)) for rank in range(size)
        ]
        deadline = time.monotonic() + TEST_SECONDS
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            assert not any(process.is_alive() for process in processes), "a rank hangs"
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def run(size, function, *args, backend="gloo"):
    """Fails unless `function` returns on every rank."""
    results = outcomes(size, function, *args, backend=backend)
    failures = [str(result or "died") for result in results if not isinstance(result, Returned)]
    assert not failures, "\n".join(dict.fromkeys(failures))
    return [result.value for result in results]


def run_on_gpu(function, *args):
    return run(1, function, *args, backend="nccl")


class Returned:
    def __init__(self, value):
        self.value = value


class Raised:
    def __init__(self, error):
        self.kind, self.message, self.trace = type(error), str(error), traceback.format_exc()

    def __str__(self):
        return self.trace


@contextlib.contextmanager
def noting(case):
    """Names the case in a failure. One group of processes runs many, since starting it takes longer than they do."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"rank {dist.get_rank()}, case {case}")
        raise


def _main(rank, size, backend, folder, function, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{folder}/store", GROUP_TIMEOUT, size, rank)
    torch.manual_seed(0)
    try:
        dist.barrier()
        result = Returned(function(*args))
        dist.barrier()
    except BaseException as error:
        result = Raised(error)
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))

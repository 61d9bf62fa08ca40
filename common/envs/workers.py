"""Steps environments in worker processes."""

import faulthandler
import gc
import itertools
import math
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import torch
from gymnasium.vector.utils import CloudpickleWrapper

from ..errors import UsageError
from ..processes import (
    IS_POSIX,
    block_stop_signals,
    describe_exit,
    initialize_worker,
    join_workers,
    report_errors,
)
from ..runtime import seed_everything
from .adapter import EnvAdapter
from .vector import EnvGroup

POLL_SECONDS = 0.5


def run_env_worker(factories: Any, pipe: Any, parent_pipe: Any) -> None:
    """Answers each (method, arguments) with a list of results or an exception, until None."""
    initialize_worker()
    parent_pipe.close()  # so that `pipe` ends when the parent dies
    faulthandler.enable(file=2, all_threads=False)  # the traceback of a crash in native code
    if IS_POSIX:
        faulthandler.register(signal.SIGUSR1, file=2, all_threads=False)
    torch.set_num_threads(1)  # the parent's OpenMP threads do not exist after a fork
    gc.freeze()  # or a collection would copy every page of the parent's objects
    with report_errors(pipe), EnvGroup(factories.fn) as group:
        while message := pipe.recv():
            name, arguments = message
            if name == "reset" and arguments[0][0] is not None:
                seed_everything(arguments[0][0])  # forked workers share one random state
            pipe.send(group.call_method(name, arguments))


def stop_env_workers(pipes: list[Any], workers: list[Any]) -> None:
    for pipe in pipes:
        with suppress(OSError), pipe:
            pipe.send(None)
    join_workers(workers)


class WorkerGroup:
    """EnvGroup's interface, with the environments divided among `worker_count` processes."""

    def __init__(
        self,
        factories: Sequence[Callable[[], EnvAdapter]],
        worker_count: int,
        timeout_seconds: float,
    ) -> None:
        # A fork starts in milliseconds; the other methods import torch again in each worker.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        bounds = [math.ceil(i * len(factories) / worker_count) for i in range(worker_count + 1)]
        self.slices = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self.timeout_seconds = timeout_seconds
        self.pipes: list[Any] = []
        self.workers: list[Any] = []
        # Also runs on garbage collection, and at exit before multiprocessing joins the workers.
        self.close = Finalize(self, stop_env_workers, (self.pipes, self.workers), exitpriority=1)
        for index, rows in enumerate(self.slices):
            pipe, worker_pipe = context.Pipe()
            inputs = CloudpickleWrapper(factories[rows]), worker_pipe, pipe  # type: ignore[arg-type]
            worker = context.Process(target=run_env_worker, args=inputs, name=f"env worker {index}")
            with block_stop_signals(), warnings.catch_warnings(action="ignore"), worker_pipe:
                worker.start()
            self.pipes.append(pipe)
            self.workers.append(worker)

    def call_method(self, name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        batches = [arguments[rows] for rows in self.slices if arguments[rows]]
        for pipe, batch in zip(self.pipes, batches, strict=False):
            with suppress(ConnectionError):  # the worker may have sent an exception and exited
                pipe.send((name, batch))
        results, deadline = [], time.monotonic() + self.timeout_seconds
        for pipe, worker, _ in zip(self.pipes, self.workers, batches, strict=False):
            while not pipe.poll(min(max(0, deadline - time.monotonic()), POLL_SECONDS)):
                # A process that the worker forked keeps the pipe open after the worker exits.
                if not worker.is_alive() and not pipe.poll():
                    raise UsageError(describe_exit(worker))
                if time.monotonic() >= deadline:
                    if IS_POSIX:
                        os.kill(worker.pid, signal.SIGUSR1)  # it prints its traceback
                    raise UsageError(
                        f"{worker.name} did not finish {name}() within --env-timeout "
                        f"{self.timeout_seconds:g} seconds; fix the hang shown above, or raise it"
                    )
            try:
                reply = pipe.recv()
            except (EOFError, ConnectionError):
                raise UsageError(describe_exit(worker)) from None
            if isinstance(reply, Exception):
                raise reply
            results += reply
        return results

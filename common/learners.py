"""Processes that each train a shared model on their own environments, and report to the run."""

import copy
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from gymnasium.vector.utils import CloudpickleWrapper

from .envs import make_envs
from .errors import DivergenceError, UsageError, require
from .processes import (
    block_stop_signals,
    describe_exit,
    initialize_worker,
    join_workers,
    report_errors,
)
from .run import Run
from .runtime import configure_runtime, derive_seed, tune_allocator
from .startup import select_worker_count

REPORT_INTERVAL_SECONDS = 0.5


class Learner:
    """A worker's view of the run."""

    def __init__(self, rank: int, step_counts: torch.Tensor, parent: Connection, args: Any) -> None:
        self.rank, self.step_counts, self.parent, self.args = rank, step_counts, parent, args
        self.reported_at = time.monotonic()

    @property
    def step(self) -> int:
        return int(self.step_counts.sum())

    @property
    def remaining_fraction(self) -> float:
        return max(0, 1 - self.step / self.args.total_timesteps)

    def should_continue(self) -> bool:
        # The parent sends nothing, so the pipe is readable only once the parent has closed it.
        return self.remaining_fraction > 0 and not self.parent.poll()

    def report_update(
        self, step_count: int, episodes: list[Any], losses: dict[str, Any], learning_rate: float
    ) -> None:
        self.step_counts[self.rank] += step_count  # each worker has its own entry, so no lock
        is_due = time.monotonic() > self.reported_at + REPORT_INTERVAL_SECONDS
        if episodes or is_due or not self.should_continue():
            losses = {name: torch.as_tensor(loss).item() for name, loss in losses.items()}
            self.parent.send((episodes, losses, learning_rate))
            self.reported_at = time.monotonic()


def run_learner(learner: Learner, env_factory: Any, function: Any, *shared: Any) -> None:
    initialize_worker()
    tune_allocator()
    args = learner.args
    args.env_factory = env_factory.fn
    with (
        report_errors(learner.parent),
        configure_runtime(args),
        make_envs(args, args.num_envs) as envs,
    ):
        function(learner, envs, *shared, args)


class LearnerPool(ExitStack):
    """Calls function(learner, envs, *shared, args) in each process; by default, one per core."""

    def __init__(
        self, run: Run, worker_count: int | None, function: Callable[..., None], *shared: Any
    ) -> None:
        super().__init__()
        require(
            run.envs is run.envs.unwrapped,
            "a wrapper around `envs` would not reach the workers; wrap their own in run_worker",
        )
        worker_count, args = select_worker_count(worker_count), copy.copy(run.args)
        # A fork would deadlock the emulator's threads, and Windows has none.
        context = torch.multiprocessing.get_context("spawn")
        self.run, args.env_factory = run, None
        self.step_counts = torch.zeros(worker_count, dtype=torch.int64).share_memory_()
        self.step_counts[0] = run.step
        self.workers: dict[Any, Any] = {}
        self.callback(self.stop_workers)
        for rank in range(worker_count):
            (pipe, worker_pipe), args.seed = context.Pipe(), derive_seed(run.seed, rank)
            learner = Learner(rank, self.step_counts, worker_pipe, args)
            inputs = learner, CloudpickleWrapper(run.args.env_factory), function, *shared
            worker = context.Process(None, run_learner, f"worker {rank}", inputs)
            with block_stop_signals(), worker_pipe:
                worker.start()
            self.workers[pipe] = worker

    def receive_reports(self, timeout_seconds: float = 0) -> None:
        run = self.run
        # Checked before reading, so that the last report of a worker that has exited is not lost.
        exited = [pipe for pipe, worker in self.workers.items() if not worker.is_alive()]
        ready: list[Any] = wait(list(self.workers), timeout_seconds)
        for pipe in ready:
            with suppress(EOFError, ConnectionError):
                while pipe.poll():
                    if isinstance(report := pipe.recv(), Exception):
                        self.save_and_raise(report)
                    episodes, losses, learning_rate = report
                    run.record_steps(int(self.step_counts.sum()) - run.step, episodes)
                    run.log_losses(losses, learning_rate)
        for pipe in exited:
            if self.workers[pipe].exitcode or self.step_counts.sum() < run.args.total_timesteps:
                cause = describe_exit(self.workers[pipe])
                self.save_and_raise(UsageError(f"{cause}; --resume continues the run"))
            del self.workers[pipe]

    def save_and_raise(self, error: Exception) -> None:
        """Unless it has diverged, the shared model is not affected by a worker's failure."""
        if not isinstance(error, DivergenceError):
            self.run.save_checkpoint_if_due()
            self.run.save_checkpoint()
        raise error

    def stop_workers(self) -> None:
        for pipe in self.workers:
            pipe.close()
        join_workers(self.workers.values())

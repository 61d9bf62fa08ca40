"""Worker processes that ignore stop signals, and never outlive their parent."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any

from .errors import UsageError
from .signals import STOP_SIGNALS

IS_POSIX = os.name == "posix"
SHUTDOWN_TIMEOUT_SECONDS = 5


class WorkerError(Exception):
    """An exception in a worker process. The message holds its traceback."""


@contextmanager
def report_errors(pipe: Any) -> Iterator[None]:
    """Sends an exception to the parent for it to raise, unless the parent has closed the pipe."""
    with suppress(ConnectionError):
        try:
            yield
        except UsageError as error:
            pipe.send(error)
        except Exception:
            pipe.send(WorkerError(f"in a worker process:\n{traceback.format_exc()}"))


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """A process that is started in this block inherits the signal mask."""
    if IS_POSIX and sys.version_info < (3, 13):
        resource_tracker.ensure_running()  # starting it would unblock the signals
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if IS_POSIX else set()
    try:
        yield
    finally:
        if IS_POSIX:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def initialize_worker() -> None:
    """The parent stops its workers once it has saved. If it is killed, they kill themselves."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a simulator does not inherit it
    if IS_POSIX:
        os.setpgrp()  # so that the worker and its simulators can be killed together
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def exit_with_parent(parent: Any) -> None:
        while parent.is_alive() and os.getppid() == parent.pid:
            time.sleep(0.5)
        time.sleep(SHUTDOWN_TIMEOUT_SECONDS)  # the main thread exits cleanly unless it hangs
        kill_process_group(os.getpid())

    parent = multiprocessing.parent_process()
    threading.Thread(target=exit_with_parent, args=[parent], daemon=True).start()


def kill_process_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL) if IS_POSIX else os.kill(pid, signal.SIGTERM)


def join_workers(workers: Collection[Any]) -> None:
    """Waits for workers that have been told to exit, then kills whatever is left of them."""
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        kill_process_group(worker.pid)
        worker.kill()
        worker.join()


def describe_exit(worker: Any) -> str:
    worker.join(1)
    code = worker.exitcode or 0
    cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    return f"{worker.name} died of {cause}"

"""Exceptions, and their conversion to exit statuses on the command line."""

import errno
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

EXIT_TIMEOUT_SECONDS = 10.0
EXTRA_BY_MODULE = {
    "box2d": "box2d",
    "mujoco": "mujoco",
    "imageio": "mujoco",
    "stable_retro": "retro",
    "pandas": "retro",
    "vizdoom": "doom",
    "gym_anytrading": "trading",
    "envpool": "envpool",
    "onnx": "export",
    "onnxruntime": "export",
    "onnxscript": "export",
    "fastapi": "serve",
    "uvicorn": "serve",
    "wandb": "track",
    "optuna": "tune",
    "matplotlib": "plot",
    "scipy": "plot",
    "submitit": "slurm",
    "sb3_contrib": "bench",
    "sbx": "bench",
}


class UsageError(Exception):
    """Invalid input. The message is one line that names the cause and the fix."""


class DivergenceError(UsageError):
    """A loss, weight or action became NaN or infinite, so the agent must not be saved."""


class Interrupted(KeyboardInterrupt):
    """SIGINT, SIGTERM or SIGHUP stopped the call or, with no signal, the user closed its window."""

    def __init__(self, signal_number: int | None = None) -> None:
        self.exit_status = 128 + signal_number if signal_number else 0


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def format_install_hint(module: str) -> str:
    command = f"pip install '.[{EXTRA_BY_MODULE[module]}]'"
    if module == "box2d" and sys.version_info >= (3, 14):  # it is compiled, and needs swig for that
        command = (
            f"pip install setuptools swig && pip install --no-build-isolation box2d-py && {command}"
        )
    return f"{module} is not installed; in PlainRL's directory, run: {command}"


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise UsageError(format_install_hint(module)) from None


def limit_shutdown_time(exit_status: int) -> None:
    """At exit Python joins all threads, even before atexit runs, and a simulator's may hang."""

    def exit_after_timeout() -> None:
        is_exiting.wait()
        time.sleep(EXIT_TIMEOUT_SECONDS)
        os._exit(exit_status)

    is_exiting = threading.Event()
    # Python has no public hook that runs before the threads are joined.
    threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]
    threading.Thread(target=exit_after_timeout, daemon=True).start()


@contextmanager
def exit_on_error() -> Iterator[None]:
    """For entry points. Any exception that is not handled here keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        status = getattr(interrupt, "exit_status", 128 + signal.SIGINT)
        limit_shutdown_time(status)
        sys.exit(status)
    except UsageError as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"error: cannot write: {error.strerror}; correct that, then use --resume")

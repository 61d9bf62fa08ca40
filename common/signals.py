"""Graceful shutdown on SIGINT, SIGTERM and SIGHUP, also when a simulator hangs."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from .errors import Interrupted

STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
GRACE_SECONDS = 10.0

if hasattr(os, "register_at_fork"):  # a child's signal must not wake the parent's watchdog
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class StopSignals(ExitStack):
    """Records a stop signal in `number`, for the block to act on. Inactive off the main thread.

    After `grace_seconds`, Interrupted is raised in the block as soon as `can_abort()` is true. If
    that has no effect for GRACE_SECONDS, as in native code that never returns, a watchdog thread
    calls `save()` and, except after SIGINT, exits the process.
    """

    def __init__(
        self,
        can_abort: Callable[[], bool] = lambda: True,
        save: Callable[[], None] = lambda: None,
        grace_seconds: float = 0,
    ) -> None:
        super().__init__()
        self.can_abort, self.save, self.grace_seconds = can_abort, save, grace_seconds
        self.number, self.received_at, self.has_aborted = 0, 0.0, False
        self.is_closed = threading.Event()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    previous = signal.signal(number, self.handle_signal) or signal.SIG_DFL
                    self.callback(signal.signal, number, previous)
            receiver, sender = socket.socketpair()
            sender.setblocking(False)
            watchdog = threading.Thread(target=self.run_watchdog, args=[receiver], daemon=True)
            watchdog.start()
            for cleanup in (receiver.close, watchdog.join, sender.close, self.is_closed.set):
                self.callback(cleanup)
            self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
        return self

    def handle_signal(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number, self.received_at = number, time.monotonic()
        elapsed = time.monotonic() - self.received_at
        is_second_ctrl_c = number == signal.SIGINT and elapsed > 1
        if is_second_ctrl_c or (elapsed >= self.grace_seconds and self.can_abort()):
            self.has_aborted = True
            raise Interrupted(self.number)

    def run_watchdog(self, receiver: socket.socket) -> None:
        while (data := receiver.recv(1)) and data[0] not in STOP_SIGNALS:
            pass
        self.is_closed.wait(self.grace_seconds)
        blocked_seconds = 0.0
        while not self.is_closed.wait(0.1):
            blocked_seconds = blocked_seconds + 0.1 if self.can_abort() else 0
            if blocked_seconds > GRACE_SECONDS:
                self.save()
                if data[0] == signal.SIGINT:
                    return  # this may be a notebook, which Ctrl-C must not kill
                os._exit(128 + data[0])
            if blocked_seconds and not self.has_aborted and hasattr(signal, "pthread_kill"):
                signal.pthread_kill(threading.main_thread().ident or 0, data[0])

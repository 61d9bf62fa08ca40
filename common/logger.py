"""Writes episodes.csv, the TensorBoard events and the progress bar."""

import codecs
import csv
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from .checkpoint import open_atomic_writer
from .envs.vector import Episode
from .episodes import COLUMNS, read_episodes

PRINT_INTERVAL_SECONDS = 10
MAX_EVENTS_PER_STEP = 16  # more episodes get one event with their means, since events are slow


class ProgressBar(tqdm):
    # The default lock would fix multiprocessing's start method, and the monitor thread never exits.
    _lock, monitor_interval = threading.RLock(), 0


def format_row(step: float, seconds: float, score: float, length: float, *metrics: float) -> bytes:
    cells = "".join("," if math.isnan(value) else f",{value}" for value in metrics)
    return f"{step:.0f},{seconds:.3f},{score},{length:.0f}{cells}\n".encode()


class Logger(ExitStack):
    """Drops any rows and events after `step`, since the checkpoint does not include them.

    For a damaged episodes.csv, it raises UsageError before it writes anything.
    """

    def __init__(
        self, directory: Path, step: int, total_steps: int, info_keys: Iterable[str]
    ) -> None:
        super().__init__()
        self.track_scalars: Callable[[dict[str, float], int], None] | None = None  # for --track
        self.csv_path = directory / "episodes.csv"
        self.columns = list(COLUMNS)
        self.missing_keys = [key for key in info_keys if key != "is_success"]
        self.rewrite_csv(self.missing_keys, step)
        self.callback(lambda: self.csv.close())
        # SummaryWriter would write from a thread, where a full disk cannot be reported cleanly.
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.events = RecordWriter(self.enter_context((directory / name).open("xb", buffering=0)))
        self.write_event(step, file_version="brain.Event:2")
        if step:
            self.write_event(step + 1, session_log=SessionLog(status=SessionLog.START))
        self.total_steps, self.printed_at = total_steps, time.monotonic()
        self.bar = self.enter_context(
            ProgressBar(total=total_steps, initial=step, unit="step", unit_scale=True, disable=None)
        )

    def write_event(self, step: int, **content: Any) -> None:
        self.events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.write_event(step, summary=Summary(value=values))
        if self.track_scalars:
            self.track_scalars(scalars, step)

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self.write_event(step, summary=Summary(value=[value]))

    def rewrite_csv(self, new_columns: Sequence[str], last_step: int) -> None:
        path = self.csv_path
        table = read_episodes(path, [*self.columns, *new_columns]) if path.exists() else {}
        self.columns = list(dict.fromkeys([*COLUMNS, *table, *new_columns]))
        padding = [0.0 if x == "success_rate" else math.nan for x in self.columns[len(table) :]]
        rows = [row for row in zip(*table.values(), strict=True) if row[0] <= last_step]
        with open_atomic_writer(path) as file:
            csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n").writerow(self.columns)
            file.write(b"".join(format_row(*row, *padding) for row in rows))
        self.csv = self.csv_path.open("ab", buffering=0)

    def log_episodes(self, episodes: list[Episode], step: int, seconds: float) -> None:
        if "success_rate" not in self.columns and any(
            "success_rate" in episode.metrics for episode in episodes
        ):
            self.csv.close()
            self.rewrite_csv(["success_rate"], step)
        while self.missing_keys:  # a misspelt key is reported once
            if (key := self.missing_keys.pop()) not in episodes[0].metrics:
                self.bar.write(f"--info-keys: the first episode ended without {key!r} in its info")
        # Some environments report only their successes.
        defaults = {"success_rate": 0.0} if "success_rate" in self.columns else {}
        rows, events = [], []
        for _, score, length, metrics in episodes:
            events.append(
                defaults | metrics | {"episodic_return": score, "episodic_length": length}
            )
            values = [events[-1].get(name, math.nan) for name in self.columns[len(COLUMNS) :]]
            rows.append(format_row(step, seconds, score, length, *values))
        self.csv.write(b"".join(rows))
        if len(events) > MAX_EVENTS_PER_STEP:
            names = dict.fromkeys(name for event in events for name in event)
            events = [{name: fmean(x[name] for x in events if name in x) for name in names}]
        for event in events:
            self.log_scalars({f"charts/{name}": value for name, value in event.items()}, step)

    def show_progress(self, step: int, steps_per_second: float, mean_return: float) -> None:
        """Updates the bar on a terminal, and otherwise prints a line at intervals."""
        status = "no episode has ended" if math.isnan(mean_return) else f"return {mean_return:.1f}"
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() - self.printed_at >= PRINT_INTERVAL_SECONDS:
            self.printed_at = time.monotonic()
            left = tqdm.format_interval(
                max(self.total_steps - step, 0) / max(steps_per_second, 1e-9)
            )
            speed = f"{steps_per_second:,.0f} steps/s, {left} left"
            print(f"step {step:,} of {self.total_steps:,}, {status}, {speed}", flush=True)

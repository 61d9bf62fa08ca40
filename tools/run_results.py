"""Reads run directories, and groups the runs that differ only in their seed."""

import json
import math
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from common.episodes import COLUMNS, read_episodes
from common.errors import UsageError, require
from common.flags import PixelArgs, Scope, get_flag_names

SCORE_WINDOW = 20  # episodes
DIGEST_LABEL_LENGTH = 8
# Keys of args.json that do not separate groups: they control execution, logging or evaluation.
IGNORED_KEYS = {*get_flag_names(PixelArgs, Scope.EXECUTION), "graphs", "versions", "git_commit"}

Settings = dict[str, Any]


class RunResult(NamedTuple):
    settings: Settings
    steps: np.ndarray  # (episode_count,), at the end of each episode
    minutes: np.ndarray  # (episode_count,)
    curve: np.ndarray  # (episode_count,), one column's moving average; NaN where it has no value
    # `return` and each extra column of episodes.csv, averaged over the last SCORE_WINDOW episodes,
    # then `eval/return` and `eval/KEY` from eval.json.
    metrics: dict[str, float]
    finished: bool
    seed: int | None
    step_count: float  # includes the steps after the last episode, if the run has finished


class RunGroup(NamedTuple):
    settings: Settings
    label_keys: list[str]  # the settings that distinguish it from the other groups
    runs: list[RunResult]

    @property
    def label(self) -> str:
        return format_label(self.settings, self.label_keys)


def compute_moving_average(values: np.ndarray) -> np.ndarray:
    """The mean of the finite values among each element and the SCORE_WINDOW - 1 before it."""
    is_finite = np.isfinite(values)
    totals = np.array([np.where(is_finite, values, 0), is_finite]).cumsum(1)
    totals[:, SCORE_WINDOW:] = totals[:, SCORE_WINDOW:] - totals[:, :-SCORE_WINDOW]
    sums, counts = totals
    return sums / np.where(counts, counts, np.nan)


def read_settings(saved_args: Settings) -> Settings:
    settings = {key: value for key, value in saved_args.items() if key not in IGNORED_KEYS}
    # --action-masks has no effect on an environment without masks, so what separates groups is
    # whether masks were applied. That is None until a run finishes, and absent from older runs.
    is_enabled = settings.pop("action_masks", False)
    has_applied_masks = settings.pop("has_applied_masks", False) if is_enabled else False
    settings.pop("has_applied_masks", None)
    return settings if has_applied_masks is None else settings | {"action_masks": has_applied_masks}


def get_evaluation_metrics(evaluation: dict[str, Any]) -> dict[str, float]:
    metrics = {"eval/return": float(evaluation["mean"])}
    for key, value in evaluation.items():
        if type(value) in (int, float) and key not in ("mean", "std", "step"):
            metrics[f"eval/{key}"] = float(value)
    return metrics


def read_checkpoint_step(run_directory: Path) -> int:
    """Returns 0 if the checkpoint has been deleted or is damaged."""
    if not (run_directory / "checkpoint.pt").exists():
        return 0
    from common.checkpoint import read_checkpoint  # deferred, because it imports torch

    try:
        return read_checkpoint(run_directory)["step"]
    except UsageError:
        return 0


def read_run(run_directory: Path, curve_column: str = "return") -> RunResult:
    saved_args = {**json.loads((run_directory / "args.json").read_bytes())}
    for key in ("env_id", "script"):
        if not isinstance(saved_args.get(key), str) or not saved_args[key]:
            raise ValueError(f"args.json has no {key}")
    table = read_episodes(run_directory / "episodes.csv", saved_args.get("info_keys") or ())
    steps, minutes = table["step"], table["seconds"] / 60
    columns = {k: values for k, values in table.items() if k == "return" or k not in COLUMNS}
    last_values = {name: values[-SCORE_WINDOW:] for name, values in columns.items()}
    metrics = {
        name: fmean(finite_values)
        for name, values in last_values.items()
        if (finite_values := values[np.isfinite(values)].tolist())
    }
    evaluation = {}
    if has_evaluation := (run_directory / "eval.json").exists():
        evaluation = json.loads((run_directory / "eval.json").read_bytes())
        metrics |= get_evaluation_metrics(evaluation)
    metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}

    finished = saved_args.pop("finished", has_evaluation)
    final_step = (evaluation.get("step") or read_checkpoint_step(run_directory)) if finished else 0
    step_count = float(steps.max(initial=final_step))
    curve = compute_moving_average(columns.get(curve_column, np.full(len(steps), np.nan)))
    settings, seed = read_settings(saved_args), saved_args.get("seed")
    return RunResult(settings, steps, minutes, curve, metrics, finished, seed, step_count)


def read_runs_by_env(
    search_paths: list[Path], curve_column: str = "return"
) -> dict[str, list[RunResult]]:
    for path in search_paths:
        require(path.exists(), f"the directory {path} does not exist")
    entries = (entry for path in search_paths for entry in os.walk(path, followlinks=True))
    run_directories = {
        Path(root).resolve() for root, _, files in entries if "episodes.csv" in files
    }
    runs_by_env = defaultdict(list)
    for run_directory in sorted(run_directories):
        try:
            run = read_run(run_directory, curve_column)
            runs_by_env[run.settings["env_id"]].append(run)
        except (OSError, ValueError, KeyError, TypeError, UsageError) as error:
            cause = str(error) if isinstance(error, UsageError) else repr(error)
            print(f"skipped the invalid run {run_directory}: {cause}", file=sys.stderr)
    return runs_by_env


def has_conflict(first: Settings, second: Settings, key: str) -> bool:
    """A missing key conflicts with no value: another version of the script wrote that run."""
    return key in first and key in second and first[key] != second[key]


def freeze_value(value: Any) -> Any:
    """Returns a hashable form of a JSON value."""
    return (json.dumps(value, sort_keys=True),) if isinstance(value, list | dict) else value


def group_runs(runs: list[RunResult]) -> list[RunGroup]:
    """Groups the runs that are compatible with the same set of runs.

    Compatibility is not transitive. A run without `key` is compatible with both key=1 and key=2,
    and forms a third group, because its value is unknown.
    """
    variants = list({json.dumps(run.settings): run.settings for run in runs}.values())
    # Sets of variants, as the bits of an integer: those with each key, and with each value.
    with_key: dict[str, int] = defaultdict(int)
    with_value: dict[tuple[str, Any], int] = defaultdict(int)
    for index, variant in enumerate(variants):
        for key, value in variant.items():
            with_key[key] |= 1 << index
            with_value[key, freeze_value(value)] |= 1 << index
    runs_by_compatibility = defaultdict(list)
    for run in runs:
        compatible = 2 ** len(variants) - 1
        for key, value in run.settings.items():
            compatible &= ~with_key[key] | with_value[key, freeze_value(value)]
        runs_by_compatibility[compatible].append(run)
    groups = list(runs_by_compatibility.values())
    merged = [{k: v for run in group for k, v in run.settings.items()} for group in groups]
    results, label_keys = [], {}
    for settings, group in zip(merged, groups, strict=True):
        kind = settings["script"], freeze_value(settings.get("preset")), *settings
        if kind not in label_keys:  # the keys depend on nothing else
            label_keys[kind] = select_label_keys(settings, merged)
        results.append(RunGroup(settings, label_keys[kind], group))
    return results


def select_label_keys(settings: Settings, all_settings: list[Settings]) -> list[str]:
    """Returns the keys whose values vary among the groups of the same script."""
    same_script = [other for other in all_settings if other["script"] == settings["script"]]
    # Values that differ only between presets are implied by the preset's name.
    same_preset = [other for other in same_script if not has_conflict(settings, other, "preset")]
    keys = []
    for key in dict.fromkeys(["preset", *settings, *(k for other in same_preset for k in other)]):
        candidates = same_script if key == "preset" else same_preset
        values = [other[key] for other in candidates if key in other]
        if any(value != values[0] for value in values):
            keys.append(key)
    return keys


def format_label(settings: Settings, keys: list[str]) -> str:
    if isinstance(digest := settings.get("env_digest"), str):
        settings = settings | {"env_digest": digest[:DIGEST_LABEL_LENGTH]}
    values = [f"{key}={settings.get(key, '?')}" for key in keys]
    return " ".join([settings["script"].removesuffix(".py"), *values])

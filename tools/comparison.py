"""Matches run groups across tasks, normalises their scores, and compares them as methods."""

import itertools
import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from common.errors import UsageError, require

from . import atari_scores
from .estimators import (
    Estimate,
    compute_improvement_probability,
    compute_iqm,
    compute_profile,
    estimate_with_interval,
)
from .run_results import RunGroup, RunResult, format_label

RETURN_METRICS = ("return", "eval/return")
THRESHOLD_COUNT = 201
MAX_METHODS_FOR_ALL_PAIRS = 8  # with more, only the best method is compared with each other one

ScoreTable = dict[str, dict[str, np.ndarray]]  # method label -> env id -> (seed_count,)
References = dict[str, tuple[float, float]]  # env id -> the values that are normalised to 0 and 1


class MethodResult(NamedTuple):
    label: str
    seed_counts: list[int]  # per task
    iqm: Estimate
    profile: Estimate


class Improvement(NamedTuple):
    label: str
    baseline_label: str
    probability: Estimate


class TaskResult(NamedTuple):
    env_id: str
    label: str
    seed_count: int
    iqm: Estimate  # not normalised


class Comparison(NamedTuple):
    title: str
    notes: list[str]
    thresholds: np.ndarray  # of the performance profiles
    methods: list[MethodResult]  # by descending IQM
    improvements: list[Improvement]
    task_results: list[TaskResult]


def read_reference_scores(path: Path | None) -> References:
    if path is None:
        return {}
    try:
        items = json.loads(path.read_bytes()).items()
        references = {env_id: (low + 0.0, high + 0.0) for env_id, (low, high) in items}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            f'--reference-scores {path} must hold JSON like {{"CartPole-v1": [22, 500]}} ({error})'
        ) from None
    require(references, f"--reference-scores {path} lists no environment")
    for env_id, (low, high) in references.items():
        require(
            0 < high - low < math.inf,
            f"--reference-scores needs finite values with low < high; {env_id} has {low}, {high}",
        )
    return references


def get_seed_scores(runs: list[RunResult], metric: str) -> np.ndarray:
    """One value per seed of the finished runs: repeats of a seed are not independent samples."""
    values_by_seed = defaultdict(list)
    for index, run in enumerate(runs):
        if run.finished and metric in run.metrics:
            key = index if run.seed is None else f"seed {run.seed}"
            values_by_seed[key].append(run.metrics[metric])
    return np.sort([fmean(values) for values in values_by_seed.values()])


def collect_scores(groups_by_env: dict[str, list[RunGroup]], metric: str) -> ScoreTable:
    """A method is a script and the settings that distinguish its groups within any one task.

    A setting that varies only between tasks, such as the step budget, does not split a method.
    """
    keys_by_script: dict[str, dict[str, None]] = defaultdict(dict)
    for group in itertools.chain(*groups_by_env.values()):
        keys_by_script[group.settings["script"]] |= dict.fromkeys(group.label_keys)
    table: ScoreTable = defaultdict(dict)
    for env_id, groups in groups_by_env.items():
        for group in groups:
            label = format_label(group.settings, list(keys_by_script[group.settings["script"]]))
            while env_id in table.get(label, {}):  # such as the settings 1 and "1"
                label += "'"
            if (scores := get_seed_scores(group.runs, metric)).size:
                table[label][env_id] = scores
    return table


def select_common_tasks(table: ScoreTable) -> tuple[list[str], list[str]]:
    """Returns methods and tasks such that each of those methods has run on all of those tasks.

    It prefers two or more methods, and then the largest number of (method, task) pairs.
    """
    task_sets = list(dict.fromkeys(frozenset(scores) for scores in table.values()))
    candidates = [*task_sets, frozenset.intersection(*task_sets)]
    candidates += [first & second for first, second in itertools.combinations(task_sets, 2)]
    blocks = [
        ([label for label in table if tasks <= table[label].keys()], sorted(tasks))
        for tasks in candidates
        if tasks
    ]
    return max(blocks, key=lambda block: (len(block[0]) > 1, len(block[0]) * len(block[1])))


def select_references(
    table: ScoreTable, env_ids: list[str], metric: str, user_references: References
) -> tuple[References, str, str]:
    """Returns each task's references, the name of the normalisation, and its explanation."""
    references = {}
    for env_id in env_ids:
        atari = atari_scores.get_atari_reference(env_id) if metric in RETURN_METRICS else None
        if reference := user_references.get(env_id, atari):
            references[env_id] = reference
    if user_references:
        missing = [env_id for env_id in env_ids if env_id not in references]
        require(not missing, f"--reference-scores has no entry for {', '.join(missing)}")
        return references, "normalised", "0 and 1 are the values in --reference-scores."
    if len(references) == len(env_ids):
        note = f"0 is a random policy and 1 a human tester, as given in {atari_scores.SOURCE}."
        return references, "human-normalised", note
    if len(env_ids) == 1 or metric.removeprefix("eval/") == "success_rate":
        return dict.fromkeys(env_ids, (0.0, 1.0)), "", ""
    for env_id in env_ids:
        runs = np.concatenate([scores[env_id] for scores in table.values()])
        low, high = runs.min(), runs.max()
        references[env_id] = (low, high) if low < high else (low - 0.5, low + 0.5)
    note = (
        "On each task, 0 and 1 are the lowest and the highest run in this comparison. For values "
        "that are comparable between reports, pass --reference-scores."
    )
    return references, "min-max normalised", note


def select_thresholds(runs: np.ndarray) -> np.ndarray:
    """Spans the scores, without the extreme outliers that would compress the rest of the plot."""
    first_quartile, third_quartile = np.quantile(runs, [0.25, 0.75])
    max_distance = 5 * (third_quartile - first_quartile) or math.inf
    low = max(runs.min(), first_quartile - max_distance)
    high = min(runs.max(), third_quartile + max_distance)
    margin = 0.02 * (high - low) or 0.5
    return np.linspace(low - margin, high + margin, THRESHOLD_COUNT)


def compare_methods(
    groups_by_env: dict[str, list[RunGroup]], metric: str, user_references: References
) -> Comparison:
    table = collect_scores(groups_by_env, metric)
    if not table:
        return Comparison(metric, ["No finished run has this metric."], np.empty(0), [], [], [])
    labels, env_ids = select_common_tasks(table)
    compared = {label: table[label] for label in labels}
    references, scale_name, note = select_references(compared, env_ids, metric, user_references)
    notes = [note] if note else []
    if omitted := [label for label in table if label not in labels]:
        notes.append(f"Methods omitted, since they lack some of these tasks: {'; '.join(omitted)}.")
    if omitted := [env_id for env_id in groups_by_env if env_id not in env_ids]:
        notes.append(f"Tasks omitted, since some of these methods lack them: {'; '.join(omitted)}.")

    normalized = {
        label: [(scores[env_id] - low) / (high - low) for env_id, (low, high) in references.items()]
        for label, scores in compared.items()
    }
    thresholds = select_thresholds(np.concatenate(list(itertools.chain(*normalized.values()))))
    methods = [
        MethodResult(
            label,
            list(map(len, scores)),
            estimate_with_interval(compute_iqm, scores),
            estimate_with_interval(partial(compute_profile, thresholds=thresholds), scores),
        )
        for label, scores in normalized.items()
    ]
    methods.sort(key=lambda method: -method.iqm.value)

    pairs = list(itertools.combinations([method.label for method in methods], 2))
    if len(methods) > MAX_METHODS_FOR_ALL_PAIRS:
        pairs = pairs[: len(methods) - 1]
    estimate_probability = partial(estimate_with_interval, compute_improvement_probability)
    improvements = [
        Improvement(first, second, estimate_probability(normalized[first], normalized[second]))
        for first, second in pairs
    ]
    task_results = [
        TaskResult(env_id, label, len(scores), estimate_with_interval(compute_iqm, [scores]))
        for env_id in groups_by_env
        for label in table
        if (scores := table[label].get(env_id)) is not None
    ]
    task_names = env_ids[0] if len(env_ids) == 1 else f"{len(env_ids)} tasks"
    title = f"{scale_name} {metric} on {task_names}".strip()
    return Comparison(title, notes, thresholds, methods, improvements, task_results)

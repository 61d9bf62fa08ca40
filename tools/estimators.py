"""Aggregate statistics over tasks and seeds, with stratified bootstrap confidence intervals.

Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
A method's scores are one array per task, of shape (..., seed_count). The leading axes index
bootstrap resamples. Tasks have equal weight, even if their seed counts differ.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 2000
# Below these counts there are too few distinct resamples for an interval.
MIN_SEEDS_PER_TASK = 3
MIN_TOTAL_RUNS = 5

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: Any  # a float, or an array for a performance profile
    low: Any = None  # None if there are too few seeds for an interval
    high: Any = None


def get_run_weights(scores: Scores) -> np.ndarray:
    """One weight per run, in the order of concatenation. They sum to 1."""
    seed_counts = np.array([task_scores.shape[-1] for task_scores in scores])
    return np.repeat(1 / seed_counts / len(scores), seed_counts)


def compute_iqm(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs. With equal seed counts, trim_mean(runs, 0.25)."""
    runs, weights = np.concatenate(scores, axis=-1), get_run_weights(scores)
    trimmed_count = len(weights) // 4  # at each end
    if np.ptp(weights) == 0:
        return np.sort(runs)[..., trimmed_count : len(weights) - trimmed_count].mean(-1)
    order, trimmed_weight = runs.argsort(), trimmed_count / len(weights)
    cumulative_weights = weights[order].cumsum(-1).clip(trimmed_weight, 1 - trimmed_weight)
    kept_weights = np.diff(cumulative_weights, prepend=trimmed_weight)
    return np.average(np.take_along_axis(runs, order, -1), -1, kept_weights)


def compute_improvement_probability(first: Scores, second: Scores) -> np.ndarray:
    """P(a run of `first` exceeds a run of `second`) on a random task. A tie counts as a half."""
    from scipy.stats import rankdata

    probabilities = []
    for x, y in zip(first, second, strict=True):
        # The Mann-Whitney statistic counts the wins among all pairs without building them.
        x_count, y_count = x.shape[-1], y.shape[-1]
        rank_sum = rankdata(np.concatenate([x, y], axis=-1), axis=-1)[..., :x_count].sum(-1)
        probabilities.append((rank_sum - x_count * (x_count + 1) / 2) / (x_count * y_count))
    return np.mean(probabilities, axis=0)


def compute_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The fraction of runs strictly above each of the sorted thresholds: (threshold_count, ...)."""
    runs, bin_count = np.concatenate(scores, axis=-1), len(thresholds) + 1
    # A histogram per resample avoids comparing every run with every threshold.
    bins = np.searchsorted(thresholds, np.atleast_2d(runs))
    bins += bin_count * np.arange(len(bins))[:, None]
    weights = np.tile(get_run_weights(scores), len(bins))
    histogram = np.bincount(bins.ravel(), weights, len(bins) * bin_count)
    histogram = histogram.reshape(*runs.shape[:-1], bin_count)
    return histogram[..., :0:-1].cumsum(-1)[..., ::-1].T


def has_enough_seeds(scores: Scores) -> bool:
    seed_counts = list(map(len, scores))
    return min(seed_counts) >= MIN_SEEDS_PER_TASK and sum(seed_counts) >= MIN_TOTAL_RUNS


def estimate_with_interval(statistic: Callable[..., np.ndarray], *methods: Scores) -> Estimate:
    """Returns statistic(*methods) and its percentile interval, which is the same on every call."""
    from scipy.stats import bootstrap

    value = statistic(*methods)
    if not all(map(has_enough_seeds, methods)):
        return Estimate(value.tolist())
    task_count = len(methods[0])

    def compute_statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        return statistic(*(samples[i : i + task_count] for i in range(0, len(samples), task_count)))

    # SciPy resamples each sample independently, so one sample per task is the stratification.
    result = bootstrap(
        [task_scores for scores in methods for task_scores in scores],
        compute_statistic,
        n_resamples=RESAMPLE_COUNT,
        vectorized=True,
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value.tolist(), *(bound.tolist() for bound in result.confidence_interval))

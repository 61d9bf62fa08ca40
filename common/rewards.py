"""Measures the scale of an environment's returns, so that its units do not matter."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

OUTLIER_RATIO = 50  # an outlier is this many times larger than every later reward
OUTLIER_TIMEOUT_STEPS = 1000  # per environment


@dataclass
class ReturnStatistics:
    """Of each environment's running discounted sum of rewards."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    min_return: float = 0.0
    max_return: float = 0.0
    max_reward: float = 0.0  # in magnitude

    def __post_init__(self) -> None:
        self.last_return: Any = 0.0

    def add_rewards(self, reward: np.ndarray, done: np.ndarray, gamma: float) -> None:
        """Both arrays are (T, N). The moments are pooled by Chan et al.'s parallel update."""
        returns = np.empty(reward.shape)
        for t in range(len(reward)):
            returns[t] = gamma * self.last_return + reward[t]
            self.last_return = returns[t] * ~done[t]
        self.count += returns.size
        weight, shift = returns.size / self.count, float(returns.sum()) / returns.size - self.mean
        squared_deviation = float(np.square(returns - self.mean).sum()) / returns.size
        self.variance += weight * (squared_deviation - self.variance) - (weight * shift) ** 2
        self.mean += weight * shift
        self.min_return = min(self.min_return, float(returns.min()))
        self.max_return = max(self.max_return, float(returns.max()))
        self.max_reward = max(self.max_reward, float(np.abs(reward).max()))


class RewardScaler:
    """Keeps `statistics` of all returns so far, except those that an outlier has distorted.

    A rare, large reward may be the goal of a sparse task, so it counts at once. If nothing of its
    size recurs within `timeout` steps, the statistics restart from the steps after it. That makes
    the timeout 8 times longer, so a reward that does recur is kept.
    """

    loads_with_init_from = True  # the critic was trained at this scale

    def __init__(self, num_envs: int, gamma: float, discards_outliers: bool = True) -> None:
        self.num_envs, self.gamma, self.discards_outliers = num_envs, gamma, discards_outliers
        self.timeout = OUTLIER_TIMEOUT_STEPS
        self.statistics, self.recent_statistics = ReturnStatistics(), ReturnStatistics()

    def update_statistics(self, reward: np.ndarray, done: np.ndarray) -> None:
        """Both arrays are (N,) or (T, N). The sum restarts after each step that is `done`."""
        reward, done = reward.reshape(-1, self.num_envs), done.reshape(-1, self.num_envs)
        self.statistics.add_rewards(reward, done, self.gamma)
        if OUTLIER_RATIO * float(np.abs(reward).max()) >= self.statistics.max_reward:
            self.recent_statistics = ReturnStatistics()
        elif self.discards_outliers:
            recent = self.recent_statistics
            recent.add_rewards(reward, done, self.gamma)
            if recent.count >= self.timeout * self.num_envs and recent.max_reward:
                self.statistics, self.recent_statistics = recent, ReturnStatistics()
                self.timeout *= 8

    def normalize_reward(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Updates the statistics, and divides by the returns' standard deviation."""
        self.update_statistics(reward, done)
        # The mean bounds the result when the returns barely vary.
        scale = math.sqrt(self.statistics.variance + (self.statistics.mean / 10) ** 2)
        if self.discards_outliers:  # the first sparse reward would be in the hundreds
            scale = max(scale, self.statistics.max_reward / 10)
        return reward / (scale or 1)

    @property
    def max_abs_return(self) -> float:
        """The largest magnitude of a return, or 1 before the first reward."""
        return max(self.statistics.max_return, -self.statistics.min_return) or 1.0

    @property
    def max_reward(self) -> float:
        """The same for a single reward."""
        return self.statistics.max_reward or 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"statistics": asdict(self.statistics), "timeout": self.timeout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.statistics = ReturnStatistics(**state["statistics"])
        self.timeout = state.get("timeout", self.timeout)

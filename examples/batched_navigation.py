"""A batched simulator in NumPy: each environment steers a point mass to the origin.

    python ppo_control.py --env-id examples/batched_navigation.py:BatchedNavigation \\
        --num-envs 1024 --num-steps 16 --update-epochs 4 --total-timesteps 300000

`Navigation` is the same task as a single environment, for comparison.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

TIME_STEP, STEP_COST, GOAL_RADIUS, MAX_EPISODE_STEPS = 0.05, 0.005, 0.05, 200


def sample_states(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """A state (4,) is a position and a velocity. Episodes start at rest."""
    return rng.uniform(-1, 1, (*shape, 4)) * [1, 1, 0, 0]


def advance_states(state: np.ndarray, force: np.ndarray) -> tuple[np.ndarray, Any, Any]:
    """From (..., 4) and (..., 2) to the next state, the reward, and whether it is at the goal."""
    velocity = 0.9 * state[..., 2:] + TIME_STEP * force
    position = (state[..., :2] + TIME_STEP * velocity).clip(-1, 1)
    distance = np.linalg.norm(position, axis=-1)
    progress = np.linalg.norm(state[..., :2], axis=-1) - distance
    is_at_goal = distance < GOAL_RADIUS
    reward = progress + is_at_goal - STEP_COST
    return np.concatenate([position, velocity], axis=-1), reward, is_at_goal


class BatchedNavigation(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.single_observation_space = Box(-np.inf, np.inf, (4,), np.float64)
        self.single_action_space = Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.states = sample_states(self.np_random, self.num_envs)
        self.step_counts = np.zeros(self.num_envs, int)
        return self.states, {}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict]:
        self.states, rewards, terminated = advance_states(self.states, actions)
        self.step_counts += 1
        truncated = self.step_counts == MAX_EPISODE_STEPS
        # Same-step autoreset: a finished environment returns the start of its next episode.
        info = {"final_obs": self.states.copy(), "is_success": terminated}
        is_done = terminated | truncated
        self.states[is_done] = sample_states(self.np_random, is_done.sum())
        self.step_counts[is_done] = 0
        return self.states, rewards, terminated, truncated, info


class Navigation(gym.Env):
    def __init__(self) -> None:
        self.observation_space = Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.step_count = sample_states(self.np_random), 0
        return self.state, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state, reward, terminated = advance_states(self.state, action)
        self.step_count += 1
        truncated = self.step_count == MAX_EPISODE_STEPS
        return self.state, float(reward), bool(terminated), truncated, {"is_success": terminated}

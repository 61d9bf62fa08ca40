"""The vector env that scripts see."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from common.envs.adapter import ACTION_MASK, RESET_INFO, EnvAdapter, Step
from common.envs.spaces import ActionDecoder, serialize_space
from common.errors import UsageError, require


class Episode(NamedTuple):
    env_index: int
    score: float  # the environment's own return, for the whole game
    length: int
    metrics: dict[str, float] = {}  # --info-keys and success_rate, from the last step's info


class AgentVectorEnv(VectorEnv):
    """An episode that ends is reset within the same step. Backends implement the `*_envs` methods.

    Observations are float64 (N, D), or uint8 (N, H, W, C) with the stacked frames along C, oldest
    first. The info of each step holds:
      final_obs  what each action led to: equal to obs, except where a reset replaced it
      was_reset  (N,) where obs is the first of a new episode
      score      (N,) the reward as the environment gave it
      episodes   the episodes that ended on this step
      final_action_mask  the mask of final_obs

    `action_mask` is the bool (N, options) mask of the latest obs, or (N, 0) if there are no masks.
    """

    description = ""  # the preprocessing, for the first line of output
    frame_skip = 1
    closed = False
    clips_rewards = False
    max_mean_reward = 0.1  # an estimate of the learner's reward per step under a good policy
    env_observation_space: Any = None  # the encoder's input; None for an emulator's screen
    native_observation_space: Any = None  # the simulator's own, if the backend converts from it

    def __init__(
        self, num_envs: int, obs_space: gym.Space, action_space: gym.Space, fps: float, args: Any
    ) -> None:
        self.num_envs, self.fps, self.info_keys = num_envs, fps, args.info_keys
        self.action_mask = self.final_action_mask = np.ones((num_envs, 0), bool)
        self.is_busy = False  # true inside a call to the simulator, and after one has raised
        self.decoder = args.make_decoder(action_space) or ActionDecoder(action_space, args.env_hint)
        self.single_observation_space = obs_space
        self.single_action_space = self.decoder.agent_space
        self.observation_space = batch_space(obs_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.obs_shape: tuple[int, ...] = obs_space.shape or ()
        self.num_actions = gym.spaces.flatdim(self.single_action_space)  # choices, or controls

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        """Environment i gets `seed` + i."""
        self.is_busy = True
        obs, info = self.reset_envs(seed)
        self.require_finite(obs)
        self.scores, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self.is_busy = False
        return obs, info

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = self.decoder.decode_actions(actions)
        self.is_busy = True
        step = self.step_envs(actions)
        self.require_finite(step.obs)
        require(np.isfinite(step.score).all(), "the environment returned a NaN or infinite reward")
        self.scores += step.score
        self.lengths += 1
        episodes = []
        for index in step.was_reset.nonzero()[0].tolist():
            score, length = float(self.scores[index]), int(self.lengths[index])
            episodes.append(Episode(index, score, length, self.get_metrics(step.info, index)))
            self.scores[index] = self.lengths[index] = 0
        if episodes:
            self.require_finite(step.final_obs)
        self.is_busy = False
        info = dict(step.info, score=step.score, was_reset=step.was_reset, episodes=episodes)
        info.update(final_obs=step.final_obs, final_action_mask=self.final_action_mask)
        return step.obs, step.reward.astype(np.float32), step.terminated, step.truncated, info

    def serialize_interface(self) -> dict[str, Any]:
        """What common.policy needs to build the agent without the environment."""
        return {
            "observation_space": serialize_space(self.env_observation_space),
            "native_observation_space": serialize_space(self.native_observation_space),
            "action_space": serialize_space(self.decoder.space),
            "max_mean_reward": self.max_mean_reward,
            "clips_rewards": self.clips_rewards,
            "frame_skip": self.frame_skip,
            "has_masks": False,  # known after the first reset
        }

    def get_metrics(self, info: dict[str, Any], index: int) -> dict[str, float]:
        env_info, metrics = info["env_infos"][index] if "env_infos" in info else {}, {}
        for key in ("is_success", *self.info_keys):
            if (value := env_info.get(key)) is not None:
                try:
                    metrics["success_rate" if key == "is_success" else key] = float(
                        np.asarray(value).item()
                    )
                except (TypeError, ValueError):
                    raise UsageError(f"info[{key!r}] must be one number, not {value!r}") from None
        return metrics

    @staticmethod
    def require_finite(obs: Any) -> None:
        for array in obs.values() if isinstance(obs, dict) else [obs]:
            is_finite = array.dtype.kind != "f" or np.isfinite(array).all()
            require(is_finite, "the environment returned a NaN or infinite observation")

    def limit_to_envs(self, is_running: np.ndarray) -> None:
        """Until the next reset, the results of the other environments are unused."""

    def reset_envs(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        raise NotImplementedError

    def step_envs(self, actions: np.ndarray) -> Step:
        raise NotImplementedError

    def close_envs(self) -> None:
        raise NotImplementedError

    def render_frame(self) -> np.ndarray:
        """The first environment in RGB, at full resolution."""
        raise NotImplementedError

    def close(self, **_: Any) -> None:
        if not self.closed:
            self.closed = self.is_busy = True
            self.close_envs()
            self.is_busy = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class EnvGroup(ExitStack):
    """Environments in this process."""

    def __init__(self, factories: Sequence[Callable[[], EnvAdapter]]) -> None:
        super().__init__()
        self.adapters = []
        with ExitStack() as stack:
            for factory in factories:
                self.adapters.append(factory())
                stack.callback(self.adapters[-1].close)
            self.push(stack.pop_all())

    def call_method(self, name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls the method on the first len(arguments) adapters, each with its own arguments."""
        pairs = zip(self.adapters, arguments, strict=False)
        return [getattr(adapter, name)(*values) for adapter, values in pairs]


def stack_observations(observations: Sequence[Any]) -> Any:
    if isinstance(observations[0], dict):
        return {key: np.array([obs[key] for obs in observations]) for key in observations[0]}
    return np.array(observations)


class GymVectorEnv(AgentVectorEnv):
    """Batches an EnvGroup or a WorkerGroup. info["env_infos"] lists each env's selected keys."""

    def __init__(self, group: Any, num_envs: int, args: Any) -> None:
        self.group = group
        try:
            interface = group.call_method("get_interface", [()])[0]
            self.env_observation_space, obs_space, action_space, fps = interface
            super().__init__(num_envs, obs_space, action_space, fps, args)
        except BaseException:
            group.close()
            raise

    def reset_envs(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        seeds = [(None if seed is None else seed + index,) for index in range(self.num_envs)]
        obs, infos = zip(*self.group.call_method("reset", seeds), strict=True)
        if ACTION_MASK in infos[0]:
            self.action_mask = np.array([info[ACTION_MASK] for info in infos])
        return stack_observations(obs), {"env_infos": infos}

    def step_envs(self, actions: np.ndarray) -> Step:
        steps = self.group.call_method("step", [(action,) for action in actions])
        observations, final_observations, *scalars, infos = zip(*steps, strict=True)
        obs = stack_observations(observations)
        final_obs = stack_observations(final_observations) if any(scalars[-1]) else obs
        if self.action_mask.size:
            self.final_action_mask = np.array([info[ACTION_MASK] for info in infos])
            self.action_mask = np.array([info.get(RESET_INFO, info)[ACTION_MASK] for info in infos])
        return Step._make([obs, final_obs, *map(np.array, scalars), {"env_infos": infos}])

    def close_envs(self) -> None:
        self.group.close()

    def render_frame(self) -> np.ndarray:
        return self.group.call_method("render", [()])[0]

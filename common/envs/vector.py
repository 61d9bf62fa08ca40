"""The vector env that scripts see."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..env_config import EnvConfig
from ..errors import UsageError, require
from .adapter import ACTION_MASK, RESET_INFO, EnvAdapter, Step
from .spaces import make_decoder, serialize_space


class Episode(NamedTuple):
    env_index: int
    score: float  # the environment's own return, for the whole game
    length: int
    metrics: dict[str, float] = {}  # --info-keys and success_rate, from the last step's info


class AgentVectorEnv(VectorEnv):
    """An episode that ends is reset within the same step. Backends implement the `*_envs` methods.

    Observations are float64 (N, D), or uint8 (N, H, W, C) with the stacked frames along C, oldest
    first. The info of `reset` holds the first of these keys, and that of `step` all:
      action_mask  bool (N, options) for obs, or (N, 0) if there are no masks
      final_obs    what each action led to: equal to obs, except where a reset replaced it
      was_reset    (N,) where obs is the first of a new episode
      score        (N,) the reward as the environment gave it
      episodes     the episodes that ended on this step
      final_action_mask  the mask of final_obs
    """

    description = ""  # the preprocessing, for the first line of output
    closed = False
    is_in_env_call = has_env_error = False
    env_observation_space: Any = None  # the encoder's input; None for an emulator's screen
    native_observation_space: Any = None  # the simulator's own, if the backend converts from it
    source_files: Sequence[str] = ()  # those that define a user's environment

    def __init__(
        self, num_envs: int, obs_space: Any, action_space: gym.Space, fps: float, config: EnvConfig
    ) -> None:
        self.num_envs, self.info_keys = num_envs, config.info_keys
        self.action_mask = self.final_action_mask = np.ones((num_envs, 0), bool)
        self.decoder = make_decoder(config, action_space)
        self.single_observation_space = obs_space
        self.single_action_space = self.decoder.agent_space
        self.observation_space = batch_space(obs_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.obs_shape: tuple[int, ...] = obs_space.shape or ()
        self.num_actions = gym.spaces.flatdim(self.single_action_space)  # choices, or controls
        self.metadata = dict(
            autoreset_mode=AutoresetMode.SAME_STEP,
            render_fps=fps,  # agent steps per second
            frame_skip=config.frame_skip or 1,
            clips_rewards=False,
            max_mean_reward=0.1,  # an estimate of the learner's reward per step under a good policy
            is_one_hot=len(self.obs_shape) == 1 and obs_space.bounded_above,  # for each feature
        )

    def call_simulator(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Records when the simulator is running or has failed: the weights can be saved then."""
        self.is_in_env_call = self.has_env_error = True
        try:
            result = function(*inputs)
            self.has_env_error = False
            return result
        finally:
            self.is_in_env_call = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        """Environment i gets `seed` + i."""
        obs, info = self.call_simulator(self.reset_envs, seed)
        self.call_simulator(self.require_finite, obs)
        self.scores, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return obs, dict(info, action_mask=self.action_mask)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self.call_simulator(self.step_and_record, self.decoder.decode_actions(actions))

    def step_and_record(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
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
        info = dict(step.info, score=step.score, was_reset=step.was_reset, episodes=episodes)
        info.update(final_obs=step.final_obs, final_action_mask=self.final_action_mask)
        info["action_mask"] = self.action_mask
        return step.obs, step.reward.astype(np.float32), step.terminated, step.truncated, info

    def call(self, name: str, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """As in Gymnasium: calls each environment's method, or returns its attribute."""
        return self.call_simulator(self.call_envs, [(name, inputs, keywords)] * self.num_envs)

    def set_attr(self, name: str, values: Any) -> None:
        """As in Gymnasium: `values` is one for all environments, or a list with one for each."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        require(len(values) == self.num_envs, f"set_attr needs {self.num_envs} values, or one")
        self.call_simulator(self.call_envs, [("set_wrapper_attr", (name, x), {}) for x in values])

    def serialize_interface(self) -> dict[str, Any]:
        """What load_policy needs to build the agent without the environment."""
        return {
            "observation_space": serialize_space(self.env_observation_space),
            "native_observation_space": serialize_space(self.native_observation_space),
            "action_space": serialize_space(self.decoder.space),
            **{k: self.metadata[k] for k in ("max_mean_reward", "clips_rewards", "frame_skip")},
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

    def call_envs(self, calls: list[tuple[Any, ...]]) -> tuple[Any, ...]:
        raise UsageError("call and set_attr need Gymnasium environments; this backend has none")

    def close_envs(self) -> None:
        raise NotImplementedError

    def render_frame(self) -> np.ndarray:
        """The first environment in RGB, at full resolution."""
        raise NotImplementedError

    def close(self, **_: Any) -> None:
        if not self.closed:
            self.closed = True
            self.call_simulator(self.close_envs)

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

    def __init__(self, group: Any, num_envs: int, config: EnvConfig) -> None:
        self.group = group
        try:
            interface = group.call_method("get_interface", [()])[0]
            self.env_observation_space, obs_space, action_space, fps, self.source_files = interface
            super().__init__(num_envs, obs_space, action_space, fps, config)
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

    def call_envs(self, calls: list[tuple[Any, ...]]) -> tuple[Any, ...]:
        return tuple(self.group.call_method("call_attribute", calls))

    def close_envs(self) -> None:
        self.group.close()

    def render_frame(self) -> np.ndarray:
        return self.group.call_method("render", [()])[0]

"""Adapts one Gymnasium environment: validates and encodes its outputs, and resets it when done."""

import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..env_config import EnvConfig
from ..errors import UsageError, require
from .spaces import convert_to_rgb

# Keys in a backend's info, for what the learner sees where that differs from the score.
LEARNER_REWARD, LIFE_LOST = "plainrl/reward", "plainrl/life_lost"
ACTION_MASK, RESET_INFO = "plainrl/action_mask", "plainrl/reset_info"
PACKAGE_PREFIX = __name__.removesuffix("envs.adapter")
LIBRARY_PREFIXES = (PACKAGE_PREFIX, "gymnasium.", "importlib.", "_frozen_importlib.", "ale_py.")
API_MISMATCH = re.compile(r"values to unpack|cannot unpack|reset\(\) got an unexpected keyword")
API_MESSAGE = (
    "the environment does not follow the Gymnasium API: reset(self, *, seed=None, options=None) "
    "must return (obs, info), and step(action) (obs, reward, terminated, truncated, info)"
)


class Step(NamedTuple):
    """The result of one step, of one environment or of all of them as arrays."""

    obs: Any  # after a reset, the first of the next episode
    final_obs: Any  # what the action led to, before any reset
    reward: Any  # for the learner
    score: Any  # the environment's own reward
    terminated: Any  # for the learner; also true at a lost life
    truncated: Any
    was_reset: Any
    info: Any


def iterate_wrappers(env: Any) -> Iterator[Any]:
    """Yields `env` and everything that it wraps."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from iterate_wrappers(env.env)


def refuse_running_statistics(env: Any) -> None:
    for layer in iterate_wrappers(env):
        has_statistics = any(type(x).__name__ == "RunningMeanStd" for x in vars(layer).values())
        require(
            not (has_statistics and getattr(layer, "update_running_mean", True)),
            f"the wrapper {type(layer).__name__} keeps running statistics that would restart "
            "in every evaluation; remove it, since the scripts normalise their inputs",
        )


def is_raised_by_user_code(error: BaseException | None) -> bool:
    """False if all frames of the exception and its causes are in Gymnasium or this package."""
    if error is None:
        return False
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    is_foreign = any(not f"{module}.".startswith(LIBRARY_PREFIXES) for module in modules)
    return is_foreign or is_raised_by_user_code(error.__cause__ or error.__context__)


class EnvAdapter:
    source_files: Sequence[str] = ()

    def __init__(
        self,
        env: gym.Env,
        encoder: Any,
        config: EnvConfig,
        frame_skip: int = 1,
        info_keys: tuple[str, ...] = (),
    ) -> None:
        self.env, self.encoder, self.frame_skip = env, encoder, frame_skip
        self.info_keys = {*info_keys, *config.info_keys, "is_success", ACTION_MASK}
        refuse_running_statistics(env)

    def get_interface(self) -> tuple[Any, ...]:
        """Both observation spaces, the action space, steps per second, and the source files."""
        fps = (self.env.metadata.get("render_fps") or 30) / self.frame_skip
        space = getattr(self.encoder, "input_space", self.env.observation_space)
        env_space = None if type(space) is gym.Space else space  # an emulator declares none
        return env_space, self.encoder.agent_space, self.env.action_space, fps, self.source_files

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # an environment may sample from its spaces
            for layer in iterate_wrappers(self.env):
                layer.observation_space.seed(seed + 2**31)
                layer.action_space.seed(seed + 2**32)
        try:
            result = self.env.reset(seed=seed)
        except (TypeError, ValueError) as error:
            raise self.explain_error(error) from error.__cause__
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        require(is_pair and isinstance(result[1], dict), API_MESSAGE)
        require(
            self.frame_skip == 1 or ACTION_MASK not in result[1],
            "--frame-skip would repeat an action after it is masked; drop it, or add "
            "--no-action-masks",
        )
        self.obs = self.encoder.encode_observation(result[0])
        return self.obs, self.select_info(result[1])

    def step(self, action: Any) -> Step:
        score = 0.0
        try:
            for _ in range(self.frame_skip):
                obs, reward, terminated, truncated, info = self.env.step(action)
                score += reward if type(reward) is float else self.convert_reward(reward)
                if terminated or truncated:
                    break
        except (TypeError, ValueError) as error:
            raise self.explain_error(error) from error.__cause__
        # Encoding copies, so the reset cannot overwrite an array that the environment reuses.
        final_obs = self.obs = self.encoder.encode_observation(obs, self.obs)
        reward, is_life_lost = info.get(LEARNER_REWARD, score), info.get(LIFE_LOST, False)
        ends = bool(terminated or is_life_lost), bool(truncated), bool(terminated or truncated)
        info = self.select_info(info)
        if terminated or truncated:
            info[RESET_INFO] = self.reset()[1]
        return Step(self.obs, final_obs, reward, score, *ends, info)

    def select_info(self, info: dict[str, Any]) -> dict[str, Any]:
        return {key: info[key] for key in self.info_keys if key in info}

    @staticmethod
    def convert_reward(reward: Any) -> float:
        try:
            return float(
                reward if isinstance(reward, int | np.number) else np.asarray(reward).item()
            )
        except (TypeError, ValueError):
            message = f"the environment returned the reward {reward!r}; return one number"
            raise UsageError(message) from None

    @staticmethod
    def explain_error(error: Exception) -> Exception:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_caller = frame.f_globals.get("__name__", "").startswith(("gymnasium.", PACKAGE_PREFIX))
        if is_caller and API_MISMATCH.search(str(error)):
            return UsageError(f"{API_MESSAGE} ({error})")
        return error

    def call_attribute(self, name: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        attribute = self.env.get_wrapper_attr(name)
        return attribute(*inputs, **keywords) if callable(attribute) else attribute

    def render(self) -> Any:
        return convert_to_rgb(self.env.render())

    def close(self) -> None:
        self.env.close()

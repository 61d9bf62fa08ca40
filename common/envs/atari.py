"""The Atari backend: the ALE's C++ vector environment, under the DQN protocol."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import batched
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv as AleVectorEnv
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from ..env_config import EnvConfig
from ..errors import UsageError, require
from ..runtime import require_memory
from . import refuse_flags
from .adapter import Step
from .vector import AgentVectorEnv

EMULATOR_BYTES = 2**22
KWARG_RANGES = {  # the ALE does not check these
    "repeat_action_probability": (0, 1),
    "full_action_space": (False, True),
    "max_num_frames_per_episode": (100, 10**9),
    "noop_max": (0, 1000),
}

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def move_stack_to_channels(obs: np.ndarray) -> np.ndarray:
    """From (N, stack, H, W) or (N, stack, H, W, 3) to (N, H, W, C)."""
    return np.stack([np.atleast_3d(cv2.merge(list(frames))) for frames in obs])


@cache
def get_screen_space(game: str, grayscale: bool) -> Box:
    """The screen before resizing. Its height depends on the game."""
    ale = ale_py.ALEInterface()
    ale.loadROM(str(ale_py.roms.get_rom_path(game)))
    return Box(0, 255, ale.getScreenDims() + (() if grayscale else (3,)), np.uint8)


class SeparateAles:
    """Acts like one ALE vector env, but skips the emulators that are not in `active_indices`.

    The ALE steps all of its environments, so in evaluation one long episode would keep all busy.
    """

    def __init__(self, ales: list[Any], thread_count: int) -> None:
        self.ales, self.thread_count, self.num_envs = ales, thread_count, len(ales)
        self.ale, self.single_action_space = ales[0].ale, ales[0].single_action_space

    def reset(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        seeds = [None if seed is None else seed + index for index in range(self.num_envs)]
        with ThreadPoolExecutor(self.thread_count) as pool:
            results = list(pool.map(lambda ale, seed: ale.reset(seed=seed), self.ales, seeds))
        self.obs = np.concatenate([obs for obs, _ in results])
        self.lives = np.concatenate([info["lives"] for _, info in results])
        self.active_indices: Sequence[int] = range(self.num_envs)
        return self.obs.copy(), {"lives": self.lives.copy()}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        score, final_obs = np.zeros(self.num_envs, np.int32), np.empty_like(self.obs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        for indices in batched(self.active_indices, self.thread_count):
            for index in indices:
                self.ales[index].send(actions[index : index + 1])
            for index in indices:
                row = slice(index, index + 1)
                *arrays, info = self.ales[index].recv()
                self.obs[row], score[row], terminated[row], truncated[row] = arrays
                self.lives[row], final_obs[row] = info["lives"], info.get("final_obs", 0)
        info = {"lives": self.lives.copy(), "final_obs": final_obs}
        return self.obs.copy(), score, terminated, truncated, info


class AtariVectorEnv(AgentVectorEnv):
    """The learner sees clipped rewards, and a lost life as a termination.

    The ALE's own options for both would hide the score, and restart the game at the first lost
    life. The first action of each life is replaced by FIRE, or Breakout could wait indefinitely for
    a serve. The ALE presses it only at the start of a game, where a sticky action can override it.
    """

    def __init__(self, ale: Any, render_ale: Any, config: EnvConfig, frame_skip: int) -> None:
        shape = (config.screen_size, config.screen_size, config.obs_bytes // config.screen_size**2)
        obs_space = Box(0, 255, shape, np.uint8)
        super().__init__(ale.num_envs, obs_space, ale.single_action_space, 60 / frame_skip, config)
        # The vector env cannot render, so a full-colour copy of env 0 takes the same actions.
        self.ale, self.render_ale = ale, render_ale
        self.metadata.update(frame_skip=frame_skip, clips_rewards=True)
        names = [action.name for action in ale.ale.get_action_set()]
        self.fire_action = names.index("FIRE") if "FIRE" in names else None

    def reset_envs(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.ale.reset(seed=seed)
        self.lives, self.is_new_life = info["lives"], np.ones(self.num_envs, bool)
        if self.render_ale:
            self.screen = self.render_ale.reset(seed=seed)[0]
        return move_stack_to_channels(obs), info

    def step_envs(self, actions: np.ndarray) -> Step:
        # The ALE deadlocks on an out-of-range action.
        require(0 <= actions.min() <= actions.max() < self.num_actions, "action out of range")
        if self.fire_action is not None:
            actions = np.where(self.is_new_life, self.fire_action, actions)
        frames, score, terminated, truncated, info = self.ale.step(actions)
        if self.render_ale:
            self.screen = self.render_ale.step(actions[:1])[0]
        was_reset = terminated | truncated
        obs = final_obs = move_stack_to_channels(frames)
        if was_reset.any():  # the other rows of info["final_obs"] are uninitialised
            final_obs = obs.copy()
            final_obs[was_reset] = move_stack_to_channels(info["final_obs"][was_reset])
        is_life_lost = (info["lives"] < self.lives) & (info["lives"] > 0) & ~was_reset
        self.lives, self.is_new_life = info["lives"], is_life_lost | was_reset
        terminated = terminated | is_life_lost
        return Step(obs, final_obs, np.sign(score), score, terminated, truncated, was_reset, info)

    def limit_to_envs(self, is_running: np.ndarray) -> None:
        if isinstance(self.ale, SeparateAles):
            self.ale.active_indices = is_running.nonzero()[0].tolist()

    def close_envs(self) -> None:
        self.ale = self.render_ale = None  # the ALE's threads end on deletion, not on close()

    def render_frame(self) -> np.ndarray:
        return self.screen[0, 0]


def make_backend_envs(
    config: EnvConfig, num_envs: int, render: bool, is_separate: bool = False
) -> AtariVectorEnv:
    kwargs, spec = (
        dict(config.env_kwargs),
        gym.registry[config.env_id.removeprefix("ale_py:")].kwargs,
    )
    for name, value in kwargs.items():
        require(name in KWARG_RANGES, f"Atari's --env-kwargs are {', '.join(KWARG_RANGES)}")
        low, high = KWARG_RANGES[name]
        is_valid = isinstance(value, int | float) and low <= value <= high
        require(is_valid, f"{name} must be between {low} and {high}, not {value!r}")
    refuse_flags(config, "env_wrappers", "env_workers", "from_pixels", "info_keys")
    require_memory(num_envs, EMULATOR_BYTES + 8 * config.obs_bytes, "--num-envs")
    # The id gives the game and the sticky actions. Its frame skip would multiply with ours.
    kwargs = {"repeat_action_probability": spec["repeat_action_probability"]} | kwargs
    frame_skip = config.frame_skip or 4
    make_ale: Any = partial(
        AleVectorEnv, spec["game"], frameskip=frame_skip, reward_clipping=False, **kwargs
    )
    size, grayscale = config.screen_size, config.grayscale
    options: dict[str, Any] = dict(img_height=size, img_width=size, grayscale=grayscale)
    options |= dict(stack_num=config.frame_stack, autoreset_mode=AutoresetMode.SAME_STEP)
    thread_count = min(num_envs, config.num_threads or 1)
    try:
        if is_separate:
            ales = [make_ale(1, num_threads=1, **options) for _ in range(num_envs)]
            ale = SeparateAles(ales, thread_count)
        else:
            ale = make_ale(num_envs, num_threads=thread_count, **options)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"the ALE refuses {json.dumps(config.env_kwargs)}; check --env-kwargs"
        ) from None
    render_ale = None
    if render:
        render_ale = make_ale(1, img_height=210, img_width=160, stack_num=1, grayscale=False)
    envs = AtariVectorEnv(ale, render_ale, config, frame_skip)
    envs.native_observation_space = get_screen_space(spec["game"], config.grayscale)
    envs.description = f"sticky actions {kwargs['repeat_action_probability']:g}"
    return envs


make_evaluation_envs = partial(make_backend_envs, is_separate=True)

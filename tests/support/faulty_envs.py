"""Unusual and faulty environments, and the smallest settings that train each script on them.

Their ids are support.faulty_envs:<class>-v0. MatchCue and its subclasses have 10 steps and an
optimal return of 10. With discrete actions, a random policy scores 3.3.
"""

import ctypes
import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text

from common import errors, signals
from support.helpers import TIMEOUT_SECONDS, launch_script, wait_until


class MatchCue(gym.Env):
    """The reward is 1 when the action equals the observed cue in {0, 1, 2}."""

    def __init__(self, pixels=False, continuous=False, horizon=10):
        self.pixels, self.continuous, self.horizon = pixels, continuous, horizon
        self.observation_space = Box(0, 255, (24, 24, 3), np.uint8) if pixels else Box(0, 1, (3,))
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(3)

    def get_observation(self):
        if not self.pixels:
            return np.eye(3, dtype=np.float32)[self.cue]
        frame = np.zeros((24, 24, 3), np.uint8)
        frame[:, 8 * self.cue : 8 * self.cue + 8] = 255
        return frame

    def compute_reward(self, action):
        if self.continuous:
            return 1 - abs(float(action[0]) - (self.cue - 1) / 2)
        return float(action == self.cue)

    def get_info(self):
        return {}

    def sample_cue(self):
        return int(self.np_random.integers(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.cue = 0, self.sample_cue()
        return self.get_observation(), self.get_info()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        reward = self.compute_reward(action)
        self.step_count, self.cue = self.step_count + 1, self.sample_cue()
        terminated = self.step_count == self.horizon
        return self.get_observation(), reward, terminated, False, self.get_info()


class ReusedObservation(MatchCue):
    """With `reuse`, step and reset overwrite and return one array. Episodes are truncated."""

    def __init__(self, reuse, **kwargs):
        super().__init__(horizon=3, **kwargs)
        self.reuse = reuse
        self.buffer = np.zeros(self.observation_space.shape, self.observation_space.dtype)

    def get_observation(self):
        self.buffer[:] = super().get_observation()
        return self.buffer if self.reuse else self.buffer.copy()

    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, False, terminated, info


class ScaledObservation(MatchCue):
    """The float64 observation is [offset + scale * cue, offset]."""

    def __init__(self, scale=1.0, offset=0.0, **kwargs):
        super().__init__(**kwargs)
        self.scale, self.offset = scale, offset
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64)

    def get_observation(self):
        return np.array([self.offset + self.scale * self.cue, self.offset])


class WrongDtype(MatchCue):
    """Declares an integer Box, but returns float64 values in [0, 0.9]."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        if not self.pixels:
            self.observation_space = Box(0, 1, (3,), np.int32)

    def get_observation(self):
        return 0.9 * (super().get_observation() > 0)


class ExtremeBounds(MatchCue):
    """The action bounds are the largest finite values of `dtype` or, with `is_infinite`, inf."""

    def __init__(self, dtype="float32", is_infinite=False, **_):
        super().__init__(continuous=True)
        bound = np.inf if is_infinite else float(np.finfo(dtype).max)
        self.action_space = Box(-bound, bound, (1,), np.dtype(dtype).type)


class CategoryGrid(gym.Env):
    """One step. As in MiniGrid, one channel of one cell holds the correct action."""

    def __init__(self, size=7, high=255, **_):
        self.observation_space = Box(0, high, (size, size, 3), np.uint8)
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.label = int(self.np_random.integers(2))
        self.grid = np.ones(self.observation_space.shape, np.uint8)
        self.grid[3, 3] = (4, 0, self.label)
        return self.grid, {}

    def step(self, action):
        return self.grid, float(action == self.label), True, False, {}


class GlobalRandom(MatchCue):
    """Ignores its own generator, and samples from np.random or from one of its spaces."""

    def __init__(self, source, **kwargs):
        super().__init__(**kwargs)
        self.source = source

    def sample_cue(self):
        if self.source == "numpy":
            return int(np.random.randint(3))
        return int(1000 * float(np.sum(getattr(self, self.source).sample()))) % 3


class ScaledReward(MatchCue):
    """The reward is offset + scale * match. The scale is 1 before `first_step` of an instance."""

    def __init__(self, scale=1.0, offset=0.0, first_step=0, **kwargs):
        super().__init__(**kwargs)
        self.scale, self.offset, self.first_step = scale, offset, first_step
        self.total_step_count = 0

    def compute_reward(self, action):
        self.total_step_count += 1
        scale = self.scale if self.total_step_count >= self.first_step else 1
        return self.offset + scale * super().compute_reward(action)


class Survival(MatchCue):
    """Every step is rewarded with 1. A wrong action terminates; otherwise step 100 truncates."""

    def step(self, action):
        obs, match, _, _, info = super().step(action)
        return obs, 1.0, not match, self.step_count == 100, info


class Faulty(MatchCue):
    """From step `fault_step` of an instance on, it raises, returns a wrong shape, or hangs.

    With `only_in_evaluation`, the instances that are created before the first step work. A hang
    creates the file `hanging` in the working directory, and shortens the grace period.
    """

    has_stepped = False

    def __init__(self, fault, fault_step=40, only_in_evaluation=False, **kwargs):
        super().__init__(**kwargs)
        self.fault = fault if Faulty.has_stepped or not only_in_evaluation else None
        self.fault_step, self.total_step_count = fault_step, 0
        if "hang" in fault:
            signals.GRACE_SECONDS = errors.EXIT_TIMEOUT_SECONDS = 0.5

    def step(self, action):
        obs, *rest = super().step(action)
        Faulty.has_stepped = True
        self.total_step_count += 1
        fault = self.fault if self.total_step_count >= self.fault_step else None
        if fault == "raise":
            raise RuntimeError("simulator failure")
        if fault in ("hang", "native_hang", "thread_hang"):
            Path("hanging").touch()
            if fault == "thread_hang":
                ThreadPoolExecutor().submit(time.sleep, 1000).result()
            time.sleep(1000) if fault == "hang" else deadlock_in_native_code()
        return obs[..., :2] if fault == "wrong_shape" else obs, *rest


def deadlock_in_native_code():
    """Locks a mutex twice. Unlike sleep(), pthread_mutex_lock() does not return at a signal."""
    library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    library.pthread_mutex_init(mutex, None)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


class LimitedInstances(MatchCue):
    """At most `limit` instances can be open in one process."""

    open_count = 0

    def __init__(self, limit, **kwargs):
        super().__init__(**kwargs)
        if LimitedInstances.open_count >= limit:
            raise RuntimeError(f"all {limit} licenses are in use")
        LimitedInstances.open_count += 1

    def close(self):
        LimitedInstances.open_count -= 1


class UnusualOutput(MatchCue):
    """A valid environment whose info or reward has an unusual form."""

    def __init__(self, kind, **kwargs):
        super().__init__(**kwargs)
        self.kind = kind

    def get_info(self):
        infos = {
            "info_shape": {"legal_actions": np.arange(self.cue + 2)},
            "info_none": {"winner": self.cue or None},
            "info_keys": {f"event_{self.cue}": 1, "score": "text", "episodes": 3, "final_obs": 0},
        }
        return infos.get(self.kind, {})

    def compute_reward(self, action):
        converters = {
            "reward_array": np.atleast_1d,
            "reward_tensor": torch.tensor,
            "reward_float32": np.float32,
            "reward_bool": np.bool_,
        }
        return converters.get(self.kind, float)(super().compute_reward(action))


class ResetWithoutSeed(MatchCue):
    def reset(self):
        return super().reset()


class ResetWithoutInfo(MatchCue):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class FourValueStep(MatchCue):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, info


class VectorReward(MatchCue):
    def compute_reward(self, action):
        return np.ones(2)


class NoneReward(MatchCue):
    def compute_reward(self, action):
        return None


class TextObservation(MatchCue):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = Dict(state=self.observation_space, mission=Text(20))

    def get_observation(self):
        return {"state": super().get_observation(), "mission": "match"}


class CameraRobot(MatchCue):
    """Observes an image and a vector, and takes Box actions."""

    def __init__(self, **_):
        super().__init__(continuous=True)
        camera_space = Box(0, 255, (64, 64, 3), np.uint8)
        self.observation_space = Dict(camera=camera_space, joints=self.observation_space)

    def get_observation(self):
        return {"camera": np.zeros((64, 64, 3), np.uint8), "joints": super().get_observation()}


class ConstructorBug(MatchCue):
    def __init__(self, error="KeyError", **_):
        self.read_configuration(error)

    def read_configuration(self, error):
        if error == "AttributeError":
            return self.mujoco  # the name of an optional dependency
        if error == "ModuleNotFoundError":
            return __import__("missing_simulator_module")
        return len(5) if error == "TypeError" else {}["mass"]


class ConstantFeature(MatchCue):
    """Also observes `mass`, which has no effect."""

    def __init__(self, mass=1.0, **kwargs):
        super().__init__(**kwargs)
        self.mass, self.observation_space = mass, Box(-np.inf, np.inf, (4,))

    def get_observation(self):
        return np.append(super().get_observation(), np.float32(self.mass))


class GivenSpaces(gym.Env):
    """Three steps with random observations and a reward of 1, for use in an env_factory."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.step_count += 1
        return self.observation_space.sample(), 1.0, self.step_count == 3, False, {}


def make_normalized_env(wrapper="NormalizeObservation", **kwargs):
    return gym.wrappers.TimeLimit(getattr(gym.wrappers, wrapper)(MatchCue(**kwargs)), 100)


ENTRY_POINTS = {cls.__name__: cls for cls in (MatchCue, CategoryGrid, *MatchCue.__subclasses__())}
ENTRY_POINTS["Normalized"] = make_normalized_env
for name, entry_point in ENTRY_POINTS.items():
    gym.register(f"{name}-v0", entry_point)

COMMON_SETTINGS = dict(device="cpu", num_threads=1, num_envs=2, total_timesteps=128)
COMMON_SETTINGS |= dict(eval_episodes=2, eval_max_steps=20)
PIXEL_SETTINGS = dict(screen_size=18, frame_stack=2, precision="float32")
PPO_SETTINGS = dict(num_steps=8, num_minibatches=2, update_epochs=1)
REPLAY_SETTINGS = dict(learning_starts=32, batch_size=8, train_frequency=8, buffer_size=512)
TINY_SETTINGS = {
    "actor_critic_cartpole": dict(num_steps=8),
    "ppo_control": PPO_SETTINGS,
    "ddpg_continuous": REPLAY_SETTINGS | dict(hidden_sizes=(16, 16), precision="float32"),
    "sac_continuous": REPLAY_SETTINGS | dict(hidden_sizes=(16, 16), precision="float32"),
    "ppo_atari": PIXEL_SETTINGS | PPO_SETTINGS,
    "ppo_retro": PIXEL_SETTINGS | PPO_SETTINGS,
    "ppo_multimodal": PIXEL_SETTINGS | PPO_SETTINGS | dict(hidden_size=16),
    "curious_gan": PIXEL_SETTINGS | PPO_SETTINGS,
    "dqn_rainbow": PIXEL_SETTINGS | REPLAY_SETTINGS,
    "a3c_shared": PIXEL_SETTINGS | dict(num_workers=1, num_steps=8, subtract_background=False),
}


def get_tiny_settings(script, **overrides):
    """The fields of script.Args for a run of a few updates."""
    return COMMON_SETTINGS | TINY_SETTINGS[script.Args.algorithm] | overrides


def get_vector_settings(script, **overrides):
    """get_tiny_settings for an environment without images, where pixel flags are refused."""
    settings = get_tiny_settings(script, **overrides)
    return {k: v for k, v in settings.items() if k not in ("screen_size", "frame_stack")}


def get_space_kwargs(script):
    """The arguments of MatchCue that select the spaces which `script` supports."""
    is_continuous = script.Args.algorithm.endswith("_continuous")
    return dict(pixels=hasattr(script.Args, "screen_size"), continuous=is_continuous)


def get_env_settings(script, name="MatchCue", **env_kwargs):
    env_kwargs = json.dumps(get_space_kwargs(script) | env_kwargs)
    return dict(env_id=f"support.faulty_envs:{name}-v0", env_kwargs=env_kwargs)


def train_tiny(script, run_directory, name="MatchCue", env_kwargs=None, **overrides):
    """Returns the Result of a run in this process."""
    settings = get_tiny_settings(script, run_dir=str(run_directory), **overrides)
    if script.Args.algorithm == "ppo_retro":  # its --env-id accepts only console games
        factory = partial(ENTRY_POINTS[name], **get_space_kwargs(script) | (env_kwargs or {}))
        return script.train(script.Args(**settings), env_factory=factory)
    return script.train(
        script.Args(**settings, **get_env_settings(script, name, **env_kwargs or {}))
    )


def format_flags(settings):
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join(words)


@contextmanager
def start_process(script, flags, cwd):
    """Yields the process. Afterwards, kills it and any descendant that is still running."""
    with launch_script(script, flags, cwd) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_processes(psutil.Process(process.pid).children(recursive=True))
                process.kill()


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_while_running(process, condition):
    """Waits for `condition`, and fails at once with the output if `process` exits first."""
    wait_until(lambda: condition() or process.poll() is not None)
    assert condition(), process.communicate(timeout=TIMEOUT_SECONDS)[0]


def run_process(script, flags, cwd):
    """Returns the exit status, and stdout merged with stderr."""
    with start_process(script, flags, cwd) as process:
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    return process.returncode, output

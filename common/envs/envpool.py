"""The backend for envpool:Name. Each environment of a pool is presented as a Gymnasium env, so
masks, wrappers, encoders and resets are those of the registry backend."""

import difflib
import itertools
import json
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import TransformObservation

from ..env_config import EnvConfig
from ..errors import UsageError, import_extra, require
from . import registry
from .adapter import EnvAdapter
from .procgen import validate_procgen_kwargs
from .spaces import MIN_IMAGE_SIDE
from .vector import EnvGroup, GymVectorEnv

RESERVED_KWARGS = {"num_envs", "batch_size", "num_threads", "seed", "env_seed", "render_mode"}
MISSION_SIZE = 128


def select_row(batch: Any, index: int) -> Any:
    if isinstance(batch, dict):
        return {key: select_row(value, index) for key, value in batch.items()}
    return batch[index]


def stack_rows(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: stack_rows([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


class Pool:
    """Builds the native pool on demand, because EnvPool takes its seeds at construction."""

    def __init__(self, config: EnvConfig, size: int, render: bool) -> None:
        self.envpool, self.name = import_extra("envpool"), config.env_id.removeprefix("envpool:")
        if self.name not in (names := self.envpool.list_all_envs()):
            similar = ", ".join(difflib.get_close_matches(self.name, names))
            hint = f"try {similar}" if similar else "see envpool.list_all_envs()"
            raise UsageError(f"EnvPool has no task {self.name!r}; {hint}")
        kwargs = dict(config.env_kwargs)
        validate_procgen_kwargs(config.env_id, kwargs)
        reserved = sorted(RESERVED_KWARGS & kwargs.keys())
        require(not reserved, f"the script sets {', '.join(reserved)}; drop it from --env-kwargs")
        if render:
            kwargs["render_mode"] = "rgb_array"
        self.kwargs = kwargs | dict(num_envs=size, num_threads=min(size, config.num_threads or 1))
        try:
            spec = self.envpool.make_spec(self.name, **self.kwargs)
            if (config.encoding != "vector" or config.drops_mask_entry) and hasattr(
                spec.config, "stack_num"
            ):
                self.kwargs.setdefault("stack_num", 1)  # or it would multiply with --frame-stack
                spec = self.envpool.make_spec(self.name, **self.kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                f"EnvPool refuses --env-kwargs {json.dumps(config.env_kwargs)} ({cause})"
            ) from None
        require(spec.config.max_num_players == 1, f"{config.env_id} has more than one player")
        with warnings.catch_warnings(action="ignore"):  # float64 bounds of a float32 Box
            self.spaces = spec.gymnasium_observation_space, spec.gymnasium_action_space
        self.task_config = spec.config._asdict()
        self.native: Any = None

    def build_native(self, seed: int) -> None:
        """Environment i gets `seed` + i."""
        self.native = None  # its threads end on deletion
        seeds = [(seed + index) % 2**31 for index in range(self.kwargs["num_envs"])]
        with warnings.catch_warnings(action="ignore"):
            self.native = self.envpool.make_gymnasium(self.name, seed=seeds, **self.kwargs)
            self.native.observation_space  # noqa: B018 (cached, and warns when it is created)


class PoolEnv(gym.Env):
    """Environment `index` of a pool.

    EnvPool resets on the step after an episode's end, and ignores that step's action. An explicit
    reset takes the place of that step, so no transition spans a reset.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, pool: Pool, index: int) -> None:
        self.pool, self.index, self.env_ids = pool, index, np.array([index], np.int32)
        self.observation_space, self.action_space = pool.spaces
        self.task_config = pool.task_config  # EnvPool's options, for wrappers
        self.render_mode = pool.kwargs.get("render_mode")
        self.pending_result: Any = None  # set by PoolGroup, which steps the whole pool at once

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        # A seeded reset always covers all environments of the pool, in order.
        if self.pool.native is None or (seed is not None and self.index == 0):
            self.pool.build_native(seed or 0)
        return tuple(select_row(batch, 0) for batch in self.pool.native.reset(self.env_ids))

    def step(self, action: Any) -> Any:
        result, self.pending_result = self.pending_result, None
        if result is None:
            batches = self.pool.native.step(stack_rows([action]), self.env_ids)
            result = [select_row(batch, 0) for batch in batches]
        return tuple(result)

    def render(self) -> Any:
        try:
            return self.pool.native.render(self.env_ids)[0]
        except RuntimeError as error:
            raise UsageError(f"EnvPool cannot render {self.pool.name} ({error})") from None

    def close(self) -> None:
        self.pool.native = None


class PoolGroup(EnvGroup):
    """Steps all environments in one native call, on --num-threads threads."""

    def __init__(self, factories: Sequence[Callable[[], EnvAdapter]]) -> None:
        super().__init__(factories)
        self.envs = [adapter.env.unwrapped for adapter in self.adapters]

    def call_method(self, name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if name == "step":
            batches = self.envs[0].pool.native.step(stack_rows([row[0] for row in arguments]))
            for env in self.envs:
                env.pending_result = [select_row(batch, env.index) for batch in batches]
        return super().call_method(name, arguments)


@lru_cache(4096)
def encode_mission(text: bytes) -> np.ndarray:
    """Hashes the words and word pairs to 0/1 features. Character codes are not magnitudes."""
    words, features = text.rstrip(b"\0").split(), np.zeros(MISSION_SIZE, np.float32)
    for token in [*words, *map(b" ".join, itertools.pairwise(words))]:
        features[zlib.crc32(token) % MISSION_SIZE] = 1
    return features


def get_conversion(space: Any) -> tuple[Callable[[Any], Any], gym.Space] | None:
    """Converts a channel-first image to channel-last, and MiniGrid's mission to features."""
    if isinstance(space, Dict) and "mission" in space.spaces:
        return (
            lambda obs: obs | {"mission": encode_mission(obs["mission"].tobytes())},
            Dict({**space.spaces, "mission": Box(0, 1, (MISSION_SIZE,), np.float32)}),
        )
    if space.dtype == np.uint8 and len(space.shape) == 3:
        channels, height, width = space.shape
        if channels < MIN_IMAGE_SIDE <= min(height, width):
            image_space = Box(0, 255, (height, width, channels), np.uint8)
            return lambda obs: obs.transpose(1, 2, 0), image_space
    return None


def make_pool_env(pool: Pool, index: int) -> gym.Env:
    env, conversion = PoolEnv(pool, index), get_conversion(pool.spaces[0])
    return TransformObservation(env, *conversion) if conversion else env


def make_backend_envs(config: EnvConfig, num_envs: int, render: bool) -> GymVectorEnv:
    has_frames = render or config.from_pixels
    pool = Pool(config, num_envs, has_frames)
    # A wrapper may change the action, and a worker cannot share a pool: each env gets its own.
    if config.env_wrappers or config.env_workers:
        builders = [lambda: make_pool_env(Pool(config, 1, has_frames), 0)] * num_envs
        envs = registry.make_vector_env(config, builders)
    else:
        builders = [partial(make_pool_env, pool, index) for index in range(num_envs)]
        envs = registry.make_vector_env(config, builders, PoolGroup)
    has_native_obs = not (config.env_wrappers or config.from_pixels)
    if has_native_obs and get_conversion(pool.spaces[0]):
        envs.native_observation_space = pool.spaces[0]
    return envs

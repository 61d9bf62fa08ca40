"""The backend for a user's gymnasium.vector.VectorEnv, which is stepped as one batch."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ..env_config import EnvConfig
from ..errors import UsageError, require
from . import registry
from .adapter import API_MESSAGE, EnvAdapter, Step, iterate_wrappers, refuse_running_statistics
from .masks import flatten_mask, get_choice_sizes
from .spaces import VectorEncoder, convert_to_array, convert_to_rgb, iterate_leaves
from .vector import AgentVectorEnv

SAME_STEP_FIX = (
    "reset a finished environment within the same step, return its last observation in "
    "info['final_obs'], and set metadata['autoreset_mode'] = AutoresetMode.SAME_STEP; for "
    "Gymnasium's own vector envs, pass autoreset_mode='SameStep'"
)


def encode_batch(space: Any, batch: Any, row_count: int, rows: Any = slice(None)) -> np.ndarray:
    """VectorEncoder for the `rows` of a batch. The result is a copy; other rows are not read."""
    parts = []
    for leaf, value in iterate_leaves(space, batch):
        array = np.asarray(value)
        require(
            array.shape[:1] == (row_count,),
            f"the simulator returned observations of shape {array.shape}; expected one row for "
            f"each of its {row_count} environments",
        )
        array = array[rows]
        layout = SimpleNamespace(shape=(len(array), *leaf.shape), dtype=leaf.dtype)
        array = convert_to_array(layout, array).reshape(len(array), -1)
        if not isinstance(leaf, Box | MultiBinary):
            sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).astype(int)
            indices = array.astype(int) - np.ravel(leaf.start)
            if ((indices < 0) | (indices >= sizes)).any():
                raise UsageError(f"an observation is outside its space {leaf}")
            array = np.zeros((len(array), sizes.sum()))
            np.put_along_axis(array, sizes.cumsum() - sizes + indices, 1, axis=1)
        parts.append(array)
    return np.concatenate(parts, axis=1, dtype=np.float64)


def is_object_array(value: Any) -> bool:
    """Gymnasium batches `final_obs`, and any value that is not a number or an array, in one."""
    return isinstance(value, np.ndarray) and value.dtype == object


class InfoRows:
    """Presents a batched info as the sequence info["env_infos"]. A row is built when it is read."""

    def __init__(self, info: dict[str, Any], keys: tuple[str, ...], is_done: np.ndarray) -> None:
        self.is_done = is_done
        # Beside `final_info`, the other entries describe the new episode of a finished environment.
        self.columns = [self.copy_columns(x, keys) for x in (info, info.get("final_info", info))]

    def copy_columns(self, info: Any, keys: tuple[str, ...]) -> dict[str, Any]:
        require(isinstance(info, dict), "info['final_info'] must be a dict of batches, like info")
        columns = {key: np.array(info[key]) for key in keys if key in info}
        for key, values in columns.items():
            if values.shape[:1] != self.is_done.shape:
                raise UsageError(f"info[{key!r}] must have one value for each environment")
        is_present = np.ones_like(self.is_done)
        return {key: (x, np.array(info.get(f"_{key}", is_present))) for key, x in columns.items()}

    def __getitem__(self, index: int) -> dict[str, Any]:
        columns = self.columns[int(self.is_done[index])].items()
        return {key: values[index] for key, (values, is_present) in columns if is_present[index]}


class BatchedVectorEnv(AgentVectorEnv):
    """Validates, encodes and copies the outputs of `env`, which may reuse its arrays."""

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.config, self.resources = env, config, ExitStack()
        self.env_observation_space = env.single_observation_space
        self.encoder = VectorEncoder(env.single_observation_space, config.hint)
        fps = env.metadata.get("render_fps") or 30
        action_space = env.single_action_space
        super().__init__(env.num_envs, self.encoder.agent_space, action_space, fps, config)
        self.source_files = registry.find_source_files(env, config)
        self.choice_sizes = get_choice_sizes(action_space)
        self.metric_keys = ("is_success", *config.info_keys)
        self.has_mask_methods = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and all(
            env.unwrapped.call("has_wrapper_attr", "action_masks")
        )

    def find_attribute(self, name: str) -> Any:
        """Returns None if there is none. Vector wrappers do not forward attributes."""
        layers = iterate_wrappers(self.env)
        return next((getattr(layer, name) for layer in layers if hasattr(layer, name)), None)

    def get_method_masks(self) -> Any:
        """The result of action_masks(): the simulator's own, or that of each of its envs."""
        if self.has_mask_methods:
            return np.fromiter(self.env.unwrapped.call("action_masks"), object)
        masks = self.find_attribute("action_masks")
        return masks() if callable(masks) else masks

    def encode_observations(self, batch: Any, rows: Any = slice(None)) -> np.ndarray:
        if is_object_array(batch):
            return np.array(list(map(self.encoder.encode_observation, batch[rows])))
        return encode_batch(self.encoder.space, batch, self.num_envs, rows)

    def convert_masks(self, masks: Any) -> np.ndarray:
        """Returns bool (N, options). A row that an object array lacks allows every action."""
        space, shape = self.decoder.space, (self.num_envs, sum(self.choice_sizes))
        if is_object_array(masks):
            masks = np.array([flatten_mask(space, row) for row in masks])
        elif isinstance(masks, list | tuple) and np.ndim(masks[0]) == 2:  # (N, options) per choice
            masks = np.concatenate(masks, axis=1)
        masks = np.atleast_1d(masks)
        if len(masks) != shape[0] or masks.size != shape[0] * shape[1]:
            raise UsageError(
                f"the action masks have the shape {masks.shape}, but {shape[0]} environments with "
                f"{space} need {shape}; or add --no-action-masks"
            )
        return flatten_mask(space, masks).reshape(shape)

    def has_options(self, masks: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *self.choice_sizes[:-1]])
        return np.logical_or.reduceat(masks, starts, axis=1).all(axis=1)

    def update_masks(self, obs: Any, info: dict[str, Any], is_reset: bool = False) -> None:
        if not self.config.action_masks:
            return
        masks = find_masks(obs, info)
        masks = self.get_method_masks() if masks is None else masks
        if is_reset and masks is not None:
            require(
                self.config.supports_action_masks and self.choice_sizes,
                "the simulator returns action masks, which this script cannot apply to its "
                f"actions; add --no-action-masks to ignore them, or: {self.config.hint}",
            )
        else:
            require(
                (masks is not None) == bool(self.action_mask.size),
                "the simulator must return action masks from reset() and every step(), or never",
            )
        if masks is not None:
            self.action_mask = self.final_action_mask = self.convert_masks(masks)
            require(
                self.has_options(self.action_mask).all(),
                "an action mask allows no action, but its episode has not ended; return "
                "terminated=True in that state, or allow a no-op action",
            )

    def update_final_masks(self, info: dict[str, Any], is_done: Any, terminated: Any) -> None:
        """Only a truncation bootstraps from its mask. If it has none, every action is allowed."""
        self.final_action_mask = self.action_mask | is_done[:, None]
        final_obs, is_truncated = info["final_obs"], is_done & ~terminated
        if not is_truncated.any():
            return
        masks = find_masks(final_obs, info.get("final_info", {}))
        if masks is None and is_object_array(final_obs):
            masks = np.fromiter((find_masks(obs, {}) for obs in final_obs), object)
        if masks is not None:
            if isinstance(masks, np.ndarray) and masks.dtype != object:
                masks = np.where(is_truncated, masks.T, 0).T  # other rows may be uninitialised
            masks = self.convert_masks(masks)
            rows = is_truncated & self.has_options(masks)
            self.final_action_mask[rows] = masks[rows]

    def convert_column(self, name: str, values: Any, dtype: type) -> np.ndarray:
        array = np.asarray(values)
        if array.size != self.num_envs or array.dtype.kind not in "biuf":
            raise UsageError(
                f"the simulator returned {name} as {array.dtype} {array.shape}; expected one "
                f"number for each of its {self.num_envs} environments"
            )
        return array.astype(dtype).ravel()

    def reset_envs(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:  # a simulator may sample from its spaces
            for prefix in ("", "single_"):
                for offset, name in ((2**31, "observation_space"), (2**32, "action_space")):
                    if (space := getattr(self.env, prefix + name, None)) is not None:
                        space.seed(seed + offset)
        try:
            result = self.env.reset(seed=seed)
        except (TypeError, ValueError) as error:
            raise EnvAdapter.explain_error(error) from error.__cause__
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        require(is_pair and isinstance(result[1], dict), API_MESSAGE)
        obs, info = result
        self.update_masks(obs, info, is_reset=True)
        infos = InfoRows(info, self.metric_keys, np.zeros(self.num_envs, bool))
        return self.encode_observations(obs), {"env_infos": infos}

    def step_envs(self, actions: np.ndarray) -> Step:
        result = self.env.step(actions)
        require(len(result) == 5 and isinstance(result[4], dict), API_MESSAGE)
        batch, reward, terminated, truncated, info = result
        reward = self.convert_column("rewards", reward, float)
        terminated = self.convert_column("terminated", terminated, bool)
        truncated = self.convert_column("truncated", truncated, bool)
        obs = final_obs = self.encode_observations(batch)
        self.update_masks(batch, info)
        if (is_done := terminated | truncated).any():
            final_batch = info.get("final_obs")
            require(
                final_batch is not None
                and not has_shared_memory(self.encoder.space, final_batch, batch),
                "an episode ended, but info['final_obs'] is missing or is the array that the "
                f"reset overwrote, so a transition would span the reset; {SAME_STEP_FIX}",
            )
            final_obs = obs.copy()
            final_obs[is_done] = self.encode_observations(final_batch, is_done)
            if self.action_mask.size:
                self.update_final_masks(info, is_done, terminated)
        infos = {"env_infos": InfoRows(info, self.metric_keys, is_done)}
        return Step(obs, final_obs, reward, reward, terminated, truncated, is_done, infos)

    def get_method(self, name: str) -> Any:
        method = self.find_attribute(name)
        require(method, f"{self.config.env_id} has no method {name}; define it as in SyncVectorEnv")
        return method

    def call(self, name: str, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        return self.call_simulator(partial(self.get_method("call"), name, *inputs, **keywords))

    def set_attr(self, name: str, values: Any) -> None:
        self.call_simulator(self.get_method("set_attr"), name, values)

    def close_envs(self) -> None:
        self.resources.close()

    def render_frame(self) -> np.ndarray:
        frames = self.env.render()
        is_batch = isinstance(frames, list | tuple) or np.ndim(frames) == 4
        return convert_to_rgb(frames[0] if is_batch else frames)


def find_masks(obs: Any, info: dict[str, Any]) -> Any:
    masks = info.get("action_mask")
    return obs.get("action_mask") if masks is None and isinstance(obs, dict) else masks


def has_shared_memory(space: Any, first: Any, second: Any) -> bool:
    """True only if every entry does, since a constant entry of a Dict may be shared."""
    if is_object_array(first):
        return False
    pairs = zip(iterate_leaves(space, first), iterate_leaves(space, second), strict=True)
    return all(np.shares_memory(a, b) for (_, a), (_, b) in pairs)


def make_backend_envs(config: EnvConfig, num_envs: int, render: bool) -> BatchedVectorEnv:
    name = config.env_id
    require(
        config.encoding == "vector",
        f"{name} is a batched simulator, which only the scripts for vectors take; use "
        "ppo_control.py, or give a single gymnasium.Env",
    )
    require(not config.from_pixels, f"--from-pixels does not apply to the batched {name}; drop it")
    require(config.frame_skip in (None, 1), f"--frame-skip does not apply to the batched {name}")
    require("num_envs" not in config.env_kwargs, "drop num_envs from --env-kwargs; use --num-envs")
    with ExitStack() as stack:
        build_env = partial(registry.make_env, config, render, num_envs)
        env = registry.open_env(config, build_env, stack, VectorEnv)
        actual_count = getattr(env, "num_envs", None)
        require(
            actual_count == num_envs,
            f"{name} was called with num_envs={num_envs}, but its num_envs is {actual_count}",
        )
        mode = env.metadata.get("autoreset_mode")
        require(
            mode in (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value),
            f"{name} declares the autoreset mode {getattr(mode, 'value', mode)}, in which a "
            f"transition could span a reset or an episode never restart; {SAME_STEP_FIX}",
        )
        refuse_running_statistics(env)
        registry.refuse_images(env.single_observation_space, config)
        envs = BatchedVectorEnv(env, config)
        envs.resources = stack.pop_all()
    return envs

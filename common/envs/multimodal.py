"""Splits any observation into images, grids and one vector, and assembles composite actions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ..env_config import EnvConfig
from ..errors import UsageError, require
from .spaces import ARRAY_SPACES, MIN_IMAGE_SIDE, ActionDecoder, VectorEncoder, convert_to_array

MAX_CATEGORY_COUNT = 4096  # integers with a larger range are magnitudes

Path = tuple[Any, ...]  # the keys and indices that lead to a part of a Dict or Tuple


def iterate_paths(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each innermost space with its path, in Gymnasium's flattening order."""
    if not isinstance(space, Dict | Tuple):
        yield path, space
        return
    for key in space.keys() if isinstance(space, Dict) else range(len(space)):
        yield from iterate_paths(space[key], (*path, key))


def format_path(path: Path) -> str:
    """The name that flags use: "camera", "arm.joints", "0", or "obs" for the whole observation."""
    return ".".join(map(str, path)) or "obs"


def get_entry(obs: Any, path: Path) -> Any:
    try:
        for key in path:
            obs = obs[key]
    except (LookupError, TypeError):
        message = f"the observation lacks the entry {format_path(path)!r} of its space"
        raise UsageError(message) from None
    return obs


def select_leaves(leaves: dict[Path, Any], keys: Sequence[str], flag: str) -> dict[Path, Any]:
    """Returns the leaves that `keys` name. A key also selects everything nested in it."""
    names = {path: {format_path(path[: i + 1]) for i in range(len(path) or 1)} for path in leaves}
    if unknown := set(keys).difference(*names.values()):
        available = ", ".join(map(format_path, leaves))
        raise UsageError(f"{flag} names {sorted(unknown)}, but the keys are: {available}")
    return {path: leaf for path, leaf in leaves.items() if names[path].intersection(keys)}


def find_height_axis(shape: tuple[int, ...]) -> int:
    """Height and width are the adjacent axes that are image-sized, else equal, else the largest."""

    def rank_axis(axis: int) -> tuple[bool, bool, int]:
        side = min(shape[axis : axis + 2])
        return side >= MIN_IMAGE_SIDE, 1 < shape[axis] == shape[axis + 1], side

    return max(range(len(shape) - 1), key=rank_axis, default=0)


def move_channels_last(array: np.ndarray, height_axis: int) -> np.ndarray:
    """Returns (H, W, C). All other axes become channels, and a vector becomes one row."""
    array = np.moveaxis(np.atleast_2d(array), (height_axis, height_axis + 1), (0, 1))
    return array.reshape(*array.shape[:2], -1)


def get_bounds(space: Any) -> tuple[float, float]:
    if isinstance(space, Box):
        return float(space.low.min()), float(space.high.max())
    if isinstance(space, MultiBinary):
        return 0, 1
    sizes = space.n if isinstance(space, Discrete) else space.nvec
    return float(np.min(space.start)), float(np.max(space.start + sizes - 1))


def count_categories(space: Any) -> float:
    low, high = get_bounds(space)
    return high - low + 1


def classify_space(space: Any, allows_grid: bool) -> str:
    """Returns "grid", "image" or "vector"."""
    if len(space.shape) < 2:
        return "vector"
    sides = space.shape[(axis := find_height_axis(space.shape)) : axis + 2]
    is_categorical = space.dtype.kind != "f" and count_categories(space) <= MAX_CATEGORY_COUNT
    if allows_grid and is_categorical and max(sides) < MIN_IMAGE_SIDE:
        return "grid"
    if isinstance(space, MultiDiscrete):
        return "grid" if allows_grid and is_categorical else "vector"
    # The columns of a narrow matrix, such as a window of prices, each have their own units.
    return "image" if len(space.shape) > 2 or min(sides) >= MIN_IMAGE_SIDE else "vector"


def classify_entries(space: gym.Space, config: EnvConfig) -> dict[Path, str]:
    """Maps each observed path to a result of classify_space."""
    leaves = dict(iterate_paths(space))
    if keys := [*config.state_keys, *["pixels"] * config.from_pixels]:
        leaves = select_leaves(leaves, keys, "--state-keys")
    else:  # a mask that is shaped like the board would otherwise take its position head
        leaves = {p: leaves[p] for p in leaves if p[:1] != ("action_mask",)} or leaves
    for path, leaf in leaves.items():
        require(
            isinstance(leaf, ARRAY_SPACES),
            f"the observation's {format_path(path)!r} is a {type(leaf).__name__} space, not an "
            "array; list the other keys in --state-keys, or encode it in a wrapper",
        )
    kinds = {p: classify_space(leaves[p], config.categorical_keys is None) for p in leaves}
    if config.from_pixels:  # even a frame that is as small as a grid
        kinds["pixels",] = "image"
    for path in select_leaves(leaves, config.categorical_keys or (), "--categorical-keys"):
        kinds[path] = "grid"
    return kinds


class ImageEncoder:
    """Returns (H, W, C): uint8 for 8-bit pixels, and otherwise floats in their own units."""

    def __init__(self, space: Any, max_side: int, grayscale: bool) -> None:
        self.space, self.height_axis = space, find_height_axis(space.shape)
        height, width, channels = move_channels_last(np.empty(space.shape), self.height_axis).shape
        scale = min(1, max_side / max(height, width))
        self.size = max(1, round(width * scale)), max(1, round(height * scale))
        self.is_resized, self.is_grayscale = scale < 1, grayscale and channels == 3
        shape = (*self.size[::-1], 1 if self.is_grayscale else channels)
        if space.dtype == np.uint8 and get_bounds(space)[1] >= 128:
            self.agent_space = Box(0, 255, shape, np.uint8)
        else:
            self.agent_space = Box(-np.inf, np.inf, shape, np.result_type(space.dtype, np.float32))

    def encode_observation(self, obs: Any) -> np.ndarray:
        frame = move_channels_last(convert_to_array(self.space, obs), self.height_axis)
        frame = frame.astype(self.agent_space.dtype, order="C")  # a copy: envs reuse their arrays
        if self.is_grayscale:
            frame = cv2.transform(frame, np.array([[0.299, 0.587, 0.114]])).reshape(
                *frame.shape[:2], 1
            )
        if self.is_resized:  # INTER_AREA takes at most four channels
            parts = (frame[..., first : first + 4] for first in range(0, frame.shape[2], 4))
            frame = np.dstack(
                [cv2.resize(x, self.size, interpolation=cv2.INTER_AREA) for x in parts]
            )
        return frame


class GridEncoder:
    """Returns int16 (H, W, C), with the categories counted from 0."""

    def __init__(self, space: Any, name: str) -> None:
        require(
            count_categories(space) <= MAX_CATEGORY_COUNT,
            f"the grid {name!r} needs bounds that span at most {MAX_CATEGORY_COUNT} "
            f"categories, but its space is {space}",
        )
        self.space, self.name, self.height_axis = space, name, find_height_axis(space.shape)
        self.low, self.high = map(int, get_bounds(space))
        shape = move_channels_last(np.empty(space.shape), self.height_axis).shape
        self.agent_space = Box(0, self.high - self.low, shape, np.int16)

    def encode_observation(self, obs: Any) -> np.ndarray:
        grid = move_channels_last(convert_to_array(self.space, obs), self.height_axis)
        is_integral = grid.dtype.kind != "f" or (grid == grid.round()).all()
        if not (is_integral and self.low <= grid.min() and grid.max() <= self.high):
            raise UsageError(
                f"the categories of {self.name!r} must be integers from {self.low} to {self.high}, "
                f"but range from {grid.min()} to {grid.max()}; correct its space"
            )
        return (grid.astype(np.int64) - self.low).astype(np.int16, order="C")


class MultimodalEncoder:
    """Returns a dict of "image.KEY" and "grid.KEY" entries, and all other keys as one "vector".

    Stacked frames lie along the last axis, oldest first.
    """

    def __init__(self, space: gym.Space, config: EnvConfig) -> None:
        kinds = classify_entries(space, config)
        require(kinds, f"the observation space {space} is empty")
        leaves = dict(iterate_paths(space))
        self.parts: dict[str, tuple[Path, Any]] = {}
        self.vector_paths = []
        for path, kind in kinds.items():
            name, leaf = format_path(path), leaves[path]
            if kind == "vector":
                self.vector_paths.append(path)
            elif kind == "grid":
                self.parts[f"grid.{name}"] = path, GridEncoder(leaf, name)
            else:
                encoder = ImageEncoder(leaf, config.screen_size, config.grayscale)
                self.parts[f"image.{name}"] = path, encoder
        frame_spaces = {name: encoder.agent_space for name, (_, encoder) in self.parts.items()}
        if self.vector_paths:
            self.vector_encoder = VectorEncoder(Tuple([leaves[p] for p in self.vector_paths]))
            frame_spaces["vector"] = self.vector_encoder.agent_space

        self.stack_sizes, stacked_spaces = {}, []
        for name, box in frame_spaces.items():
            count = config.frame_stack if config.stack_state or name.startswith("image.") else 1
            self.stack_sizes[name] = count
            stacked_box = Box(np.tile(box.low, count), np.tile(box.high, count), dtype=box.dtype)
            stacked_spaces.append((name, stacked_box))
        self.agent_space = Dict(stacked_spaces)
        self.input_space = hide_unused_entries(space, set(kinds))

    def encode_observation(self, obs: Any, previous: Any = None) -> dict[str, np.ndarray]:
        """`previous` is the last result, or None at the start of an episode."""
        frames = {
            name: encoder.encode_observation(get_entry(obs, path))
            for name, (path, encoder) in self.parts.items()
        }
        if self.vector_paths:
            entries = [get_entry(obs, path) for path in self.vector_paths]
            frames["vector"] = self.vector_encoder.encode_observation(entries)
        for name, count in self.stack_sizes.items():
            if count > 1 and previous is None:  # zeros would distort the normalisation statistics
                frames[name] = np.tile(frames[name], count)
            elif count > 1:
                older_frames = previous[name][..., frames[name].shape[-1] :]
                frames[name] = np.concatenate([older_frames, frames[name]], axis=-1)
        return frames


def hide_unused_entries(space: gym.Space, used_paths: set[Path], path: Path = ()) -> gym.Space:
    """Replaces each unused part with a bare Space, which a deployed policy does not ask for."""
    if not any(used[: len(path)] == path for used in used_paths):
        return gym.Space()
    if isinstance(space, Dict):
        return Dict([(k, hide_unused_entries(space[k], used_paths, (*path, k))) for k in space])
    if isinstance(space, Tuple):
        return Tuple([hide_unused_entries(x, used_paths, (*path, i)) for i, x in enumerate(space)])
    return space


class CompositeDecoder:
    """For Dict and Tuple actions. The agent outputs floats: all choices, and then all controls."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.decoders = {path: ActionDecoder(leaf) for path, leaf in iterate_paths(space)}
        require(self.decoders, f"the action space {space} is empty")
        self.columns, start = {}, 0
        for path in sorted(self.decoders, key=lambda p: isinstance(self.decoders[p].space, Box)):
            size = math.prod(self.decoders[path].agent_space.shape)
            self.columns[path], start = slice(start, start + size), start + size
        self.agent_space = Tuple([decoder.agent_space for decoder in self.decoders.values()])

    def decode_actions(self, actions: np.ndarray) -> list[Any]:
        """Maps the agent's actions (N, A) to N actions that env.step accepts."""
        parts = {}
        for path, decoder in self.decoders.items():
            columns = actions[:, self.columns[path]]
            is_control = isinstance(decoder.space, Box)
            parts[path] = decoder.decode_actions(columns if is_control else columns.astype(int))

        def assemble_action(space: gym.Space, path: Path, row: int) -> Any:
            if isinstance(space, Dict):
                return {key: assemble_action(space[key], (*path, key), row) for key in space}
            if isinstance(space, Tuple):
                return tuple(assemble_action(x, (*path, i), row) for i, x in enumerate(space))
            return parts[path][row]

        return [assemble_action(self.space, (), row) for row in range(len(actions))]

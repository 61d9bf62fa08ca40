"""Converts observations to the agent's form, and actions from it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ..env_config import EnvConfig
from ..errors import DivergenceError, UsageError, require

MIN_IMAGE_SIDE = 20  # a smaller integer array is a grid of categories
MAX_FLAT_IMAGE_SIZE = 4096  # a larger image needs a convolutional network
ARRAY_SPACES = Box | Discrete | MultiBinary | MultiDiscrete
ARRAY_PARAMETERS: dict[Any, tuple[str, ...]] = {Box: ("low", "high"), Discrete: ("n", "start")}
ARRAY_PARAMETERS |= {MultiDiscrete: ("nvec", "start"), MultiBinary: ()}


def iterate_leaves(space: gym.Space, value: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yields each innermost space with its part of `value`, in Gymnasium's flattening order."""
    if not isinstance(space, Dict | Tuple):
        yield space, value
        return
    for key in space.keys() if isinstance(space, Dict) else range(len(space)):
        try:
            part = None if value is None else value[key]
        except (LookupError, TypeError):
            raise UsageError(f"the observation lacks the entry {key!r} of its space") from None
        yield from iterate_leaves(space[key], part)


def serialize_space(space: Any) -> dict[str, Any] | None:
    """Returns plain values for a checkpoint. policy.deserialize_space is the inverse."""
    if isinstance(space, Dict):
        keys = [key if type(key) is int else str(key) for key in space]
        return {"type": "Dict", "keys": keys, "spaces": list(map(serialize_space, space.values()))}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": list(map(serialize_space, space))}
    for cls, names in ARRAY_PARAMETERS.items():
        if isinstance(space, cls):
            content = {"type": cls.__name__, "shape": space.shape, "dtype": space.dtype.name}
            for name in names:  # an image's bounds are stored as one number each
                array = np.asarray(getattr(space, name))
                content[name] = (array.min() if len(np.unique(array)) == 1 else array).tolist()
            return content
    return None if space is None else {"type": "Space"}


def summarize_space(content: dict[str, Any], ignored: tuple[str, ...], is_resized: bool) -> str:
    """What a serialised space must keep for the weights to mean the same."""
    if "spaces" in content:
        parts = zip(content.get("keys", itertools.count()), content["spaces"], strict=False)
        entries = [
            f"{key!r}: {summarize_space(part, ignored, is_resized)}"
            for key, part in parts
            if part["type"] != "Space"
        ]
        return f"{{{', '.join(entries)}}}"
    shape = content.get("shape", ())
    is_frame = content.get("dtype") == "uint8" and len(shape) > 1 and max(shape) >= MIN_IMAGE_SIDE
    if is_resized and is_frame:
        return "image"
    names = sorted(content.keys() - {*ignored, "dtype", "type"})
    return f"{content['type']}({', '.join(f'{name}={content[name]}' for name in names)})"


def require_same_spaces(checkpoint: dict[str, Any], envs: Any, is_init_from: bool = False) -> None:
    """Gymnasium's == ignores the order of keys. Format 1 and emulators record no space."""
    bounds, interface = ("low", "high"), envs.serialize_interface()
    is_resized = len(envs.obs_shape) != 1  # the scripts for vectors flatten an image
    for name, ignored in ("observation_space", bounds), ("action_space", bounds * is_init_from):
        if (saved := checkpoint.get("interface", {}).get(name)) and interface[name]:
            saved, current = (
                summarize_space(x, ignored, is_resized) for x in (saved, interface[name])
            )
            require(
                saved == current,
                f"the saved weights do not fit the environment: they need the {name} {saved}, in "
                f"that order, not {current}; use the same one",
            )


def require_actions(space: gym.Space, kind: type[Box] | type[Discrete]) -> None:
    """Refuses another kind of action space, an unbounded Box, and a Discrete with an offset."""
    is_valid = isinstance(space, kind) and (not isinstance(space, Box) or space.is_bounded())
    name = "a Box with finite bounds" if kind is Box else "Discrete"
    require(is_valid, f"these actions are not {name}; use ppo_control.py")
    require(getattr(space, "start", 0) == 0, f"{space} must start at 0; use make_envs or a wrapper")


def is_image(space: gym.Space) -> bool:
    """True for uint8 (H, W), (H, W, 1) and (H, W, 3)."""
    if not isinstance(space, Box) or space.dtype != np.uint8:
        return False
    return len(space.shape) >= 2 and space.shape[2:] in [(), (1,), (3,)]


def is_category_grid(space: Box) -> bool:
    return max(space.shape[:2]) < MIN_IMAGE_SIDE or space.high.max() < 128


def convert_to_array(space: Any, value: Any) -> np.ndarray:
    """Raises if `value` has another size than `space`, or would lose information in its dtype."""
    array = np.asarray(value)
    if array.shape != space.shape:
        if array.size != math.prod(space.shape) or array.squeeze().ndim > 1 < len(space.shape):
            raise UsageError(
                f"the environment returned an observation of shape {array.shape}, but its "
                f"observation_space declares {space.shape}; make them agree"
            )
        array = array.reshape(space.shape)
    if array.dtype != space.dtype:
        is_numeric = array.dtype.kind in "biuf"
        if not is_numeric or (
            space.dtype.kind != "f" and (array.astype(space.dtype) != array).any()
        ):
            raise UsageError(
                f"the environment returned {array.dtype} values that do not fit the {space.dtype} "
                "of its observation_space; declare the dtype that it returns"
            )
    return array


def convert_to_rgb(frame: Any) -> np.ndarray:
    """Returns uint8 (H, W, 3) for a rendered frame, which may be grey, RGBA or floats in [0, 1]."""
    shape = getattr(frame, "shape", ())
    if len(shape) < 2 or shape[2:] not in [(), (1,), (3,), (4,)]:
        raise UsageError(f"render() returned {shape or type(frame).__name__}, not (H, W, 3) pixels")
    frame = np.atleast_3d(frame)[..., :3]
    if frame.dtype != np.uint8:
        scale = 255 if frame.dtype.kind in "bf" and frame.max() <= 1 else 1
        frame = np.rint(scale * frame).clip(0, 255).astype(np.uint8)
    return frame if frame.shape[2] == 3 else frame.repeat(3, axis=2)


class VectorEncoder:
    """Flattens an observation to float64 (D,), with one-hot codes for discrete parts."""

    def __init__(self, space: gym.Space, hint: str = "") -> None:
        for leaf, _ in iterate_leaves(space):
            require(
                isinstance(leaf, ARRAY_SPACES),
                f"the observation contains a {type(leaf).__name__} space, which is not an array of "
                f"fixed size; remove or encode it in a wrapper{hint and ', or: '}{hint}",
            )
        self.space = space
        leaves = [leaf for leaf, _ in iterate_leaves(space)]
        limits = [np.inf if isinstance(leaf, Box | MultiBinary) else 1.0 for leaf in leaves]
        limit = np.repeat(limits, list(map(gym.spaces.flatdim, leaves)))
        self.agent_space = Box(-limit, limit, dtype=np.float64)  # only one-hot codes are bounded

    def encode_observation(self, obs: Any, previous: np.ndarray | None = None) -> np.ndarray:
        if type(self.space) is Box:  # the usual case, in a fifth of the time
            return convert_to_array(self.space, obs).astype(np.float64).ravel()
        parts = [self.encode_leaf(leaf, value) for leaf, value in iterate_leaves(self.space, obs)]
        return np.concatenate(parts, axis=None, dtype=np.float64)

    @staticmethod
    def encode_leaf(space: Any, value: Any) -> np.ndarray:
        array = convert_to_array(space, value)
        if isinstance(space, Box | MultiBinary):
            return array
        if isinstance(space, Discrete) and 0 <= (index := int(array) - space.start) < space.n:
            one_hot = np.zeros(space.n)  # the usual case, in a fifth of the time
            one_hot[index] = 1
            return one_hot
        sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
        indices = np.ravel(array - space.start).astype(int)
        if ((indices < 0) | (indices >= sizes)).any():
            raise UsageError(f"the observation {value} is outside its space {space}")
        one_hot = np.zeros(sizes.sum())
        one_hot[sizes.cumsum() - sizes + indices] = 1
        return one_hot


class FrameEncoder:
    """Resizes a frame, and stacks it behind the previous ones: uint8 (H, W, C), oldest first."""

    def __init__(
        self, space: gym.Space | None, size: int, frame_stack: int, grayscale: bool
    ) -> None:
        """Frames are validated against `space`, if there is one."""
        self.space, self.size, self.channels = space, size, 1 if grayscale else 3
        self.agent_space = Box(0, 255, (size, size, frame_stack * self.channels), np.uint8)

    def encode_observation(self, obs: Any, previous: np.ndarray | None = None) -> np.ndarray:
        """`previous` is the last result, or None at the start of an episode."""
        if self.space is not None:
            obs = convert_to_array(self.space, obs).astype(np.uint8, copy=False)
        frame = np.atleast_3d(obs)
        # pygame's frames are transposed views. OpenCV would copy them, which takes 4 times as long.
        axes = (1, 0) if 0 < frame.strides[0] < frame.strides[1] else (0, 1)
        frame = frame.transpose(*axes, 2)
        if frame.shape[2] != self.channels:
            code = cv2.COLOR_RGB2GRAY if self.channels == 1 else cv2.COLOR_GRAY2RGB
            frame = cv2.cvtColor(frame, code)
        frame = cv2.resize(frame, (self.size, self.size), interpolation=cv2.INTER_AREA)
        stack = np.zeros(self.agent_space.shape, np.uint8)
        if previous is not None:  # one contiguous copy shifts all channels by a frame
            stack.ravel()[: -self.channels] = previous.ravel()[self.channels :]
        stack[..., -self.channels :] = np.atleast_3d(frame).transpose(*axes, 2)
        return stack


class ActionDecoder:
    """Agents output flat arrays: choices counted from 0, and bounded controls within [-1, 1]."""

    agent_space: gym.Space

    def __init__(self, space: gym.Space, hint: str = "") -> None:
        self.space = space
        if isinstance(space, Box) and space.dtype.kind == "f":
            # The largest float is a common way to write infinity.
            infinity = min(float(np.finfo(space.dtype).max), 1e15)
            low, high = space.low.ravel(), space.high.ravel()
            has_low, has_high = low > -infinity, high < infinity
            # A missing bound is set 2 away from the other, so that 0 is still a valid action.
            low = np.where(has_low, low, np.where(has_high, high - 2, -1))
            high = np.where(has_high, high, low + 2)
            self.offset, self.scale = high / 2 + low / 2, high / 2 - low / 2
            limit = np.where(has_low & has_high, 1, np.inf).astype(np.float32)
            self.agent_space = Box(-limit, limit)
        elif isinstance(space, Discrete):
            self.offset, self.agent_space = space.start, Discrete(space.n)
        elif isinstance(space, MultiDiscrete):
            self.offset, self.agent_space = space.start.ravel(), MultiDiscrete(space.nvec.ravel())
        elif isinstance(space, MultiBinary):
            self.offset, self.agent_space = 0, MultiDiscrete(np.full(space.shape, 2).ravel())
        else:
            hint = hint if isinstance(space, Dict | Tuple) else "convert them in a wrapper"
            raise UsageError(f"this script does not support the actions {space}; {hint}")

    def decode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Maps the agent's actions (N, ...) to those that env.step accepts."""
        space = self.space
        if isinstance(space, Box):
            if not np.isfinite(actions).all():
                raise DivergenceError("an action is NaN; try a lower --learning-rate")
            actions = (actions * self.scale + self.offset).reshape(-1, *space.shape)
            actions = actions.clip(space.low, space.high)
        else:
            actions = (actions + self.offset).reshape(-1, *(space.shape or ()))
        return actions.astype(space.dtype)


def make_encoder(config: EnvConfig, space: Any) -> Any:
    """`space` is None for an emulator's screen, which may have any size."""
    if space is None or config.encoding == "pixels":
        return FrameEncoder(space, config.screen_size, config.frame_stack, config.grayscale)
    if config.encoding == "vector":
        return VectorEncoder(space, config.hint)
    from .multimodal import MultimodalEncoder

    return MultimodalEncoder(space, config)


def make_decoder(config: EnvConfig, space: gym.Space) -> Any:
    if config.encoding != "multimodal" or not isinstance(space, Dict | Tuple):
        return ActionDecoder(space, config.hint)
    from .multimodal import CompositeDecoder

    return CompositeDecoder(space)

"""Reads an environment's action mask, in any of the three usual conventions."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from ..errors import UsageError, require
from .adapter import ACTION_MASK


def get_choice_sizes(space: Any) -> list[int]:
    """The number of options in each discrete choice of an action space, in flattening order."""
    if isinstance(space, Dict | Tuple):
        parts = space.values() if isinstance(space, Dict) else space
        return [size for part in parts for size in get_choice_sizes(part)]
    if isinstance(space, Box):
        return []
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2).ravel().tolist()
    return np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()


def flatten_mask(space: Any, mask: Any) -> np.ndarray:
    """`mask` is flat, or nested like `space`. A part that is missing or None is unmasked."""
    if mask is None:
        return np.ones(sum(get_choice_sizes(space)), bool)
    if isinstance(space, Dict) and isinstance(mask, dict):
        require(mask.keys() <= space.keys(), f"the action mask's keys must be in {[*space.keys()]}")
        mask = [mask.get(key) for key in space]
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        if isinstance(space, Dict | Tuple):
            parts = list(space.values() if isinstance(space, Dict) else space)
        else:
            parts = list(map(Discrete, get_choice_sizes(space)))
        is_per_part = len(parts) == len(mask)
        masks = list(map(flatten_mask, parts if is_per_part else [space] * len(mask), mask))
        sizes, expected = list(map(len, masks)), [sum(get_choice_sizes(part)) for part in parts]
        if is_per_part and sizes != expected:
            raise UsageError(f"the action mask's parts have {sizes} entries; expected {expected}")
        mask = np.concatenate(masks)
    mask = np.asarray(mask)
    if mask.dtype != bool and not ((mask == 0) | (mask == 1)).all():  # 0 and -inf mean the opposite
        raise UsageError("action_mask must be booleans, not offsets for the logits")
    return mask.astype(bool).ravel()


class ActionMaskWrapper(gym.Wrapper):
    """Puts the mask into the info as one flat bool array, with an entry per option per choice."""

    def __init__(self, env: gym.Env, is_supported: bool, hint: str) -> None:
        super().__init__(env)
        self.is_supported, self.hint = is_supported, hint
        self.has_method = env.has_wrapper_attr("action_masks")
        self.has_masks: bool | None = None  # determined by the first reset

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return result  # EnvAdapter reports it
        return result[0], self.add_mask(*result, is_truncated=False)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self.has_masks:  # nothing uses this mask, and action_masks() may raise
            info = info | {ACTION_MASK: np.ones(sum(self.sizes), bool)}
        elif not terminated:
            info = self.add_mask(obs, info, is_truncated=truncated)
        return obs, reward, terminated, truncated, info

    def add_mask(self, obs: Any, info: dict[str, Any], is_truncated: bool) -> dict[str, Any]:
        mask = info.get("action_mask")
        if mask is None and isinstance(obs, dict):
            mask = obs.get("action_mask")
        if mask is None and self.has_method:
            mask = self.env.get_wrapper_attr("action_masks")
            mask = mask() if callable(mask) else mask
        if self.has_masks is None:
            self.has_masks = mask is not None
            self.sizes = get_choice_sizes(self.action_space) if self.has_masks else []
            self.starts = np.cumsum([0, *self.sizes[:-1]])
            require(
                not self.has_masks or (self.is_supported and self.sizes),
                "the environment returns an action mask, which this script cannot apply to its "
                f"actions; add --no-action-masks to ignore it, or: {self.hint}",
            )
        if not self.has_masks:
            require(mask is None, "step() returns an action mask; return one from reset() too")
            return info
        require(
            mask is not None or is_truncated,
            "the environment has stopped returning its action mask; return one at every step",
        )
        mask = flatten_mask(self.action_space, mask)
        if len(mask) != sum(self.sizes):
            raise UsageError(
                f"the action mask has {len(mask)} entries, but {self.action_space} needs "
                f"{sum(self.sizes)}: one for each option of each choice; or add --no-action-masks"
            )
        if not np.logical_or.reduceat(mask, self.starts).all():
            require(
                is_truncated,
                "the action mask allows no action, but the episode has not ended; return "
                "terminated=True in that state, or allow a no-op action",
            )
            mask[:] = True
        return info | {ACTION_MASK: mask}

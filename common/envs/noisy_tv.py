"""The noisy TV of Burda et al. (2018), arxiv.org/abs/1808.04355."""

from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from ..errors import require

TILE_COUNT = 4  # per side; independent pixels would average to grey when the frame is resized


class NoisyTV(gym.Wrapper):
    """Adds a last action, which takes action 0 and replaces the next RGB frame with a random one.

    No image repeats, so the error of a deterministic prediction never falls.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        shape = env.observation_space.shape  # an emulator declares none
        require(
            isinstance(env.action_space, gym.spaces.Discrete) and (not shape or shape[2:] == (3,)),
            "NoisyTV needs Discrete actions and RGB observations of shape (H, W, 3)",
        )
        self.tv_action = int(env.action_space.n)
        self.action_space = gym.spaces.Discrete(self.tv_action + 1)
        self.image: np.ndarray | None = None

    def reset(self, **options: Any) -> Any:
        self.image = None
        return self.env.reset(**options)

    def step(self, action: int) -> Any:
        is_on, self.image = action == self.tv_action, None
        frame, *results = self.env.step(0 if is_on else action)
        if is_on:
            tiles = self.np_random.integers(256, size=(TILE_COUNT, TILE_COUNT, 3), dtype=np.uint8)
            frame = cv2.resize(tiles, frame.shape[1::-1], interpolation=cv2.INTER_NEAREST)
            self.image = frame
        return frame, *results

    def render(self) -> Any:
        return self.env.render() if self.image is None else self.image

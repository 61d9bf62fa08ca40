"""Nine rooms with no reward, to compare intrinsic rewards in seconds.

    python curious_gan.py --env-id examples/grid_rooms.py:make_env --noisy-tv --screen-size 25 \\
        --total-timesteps 80000 --info-keys cells_visited
"""

from typing import Any

import gymnasium as gym
import numpy as np

from common.envs.noisy_tv import NoisyTV

ROOM_COUNT, ROOM_SIZE = 3, 6  # per side; a room's size includes one wall
VIEW_RADIUS, TILE_PIXELS = 2, 5
EPISODE_STEPS = 128
MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


class GridRooms(gym.Env):
    """The agent starts in a corner and sees the 5x5 tiles around it. Each room has its own hue."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        side = (2 * VIEW_RADIUS + 1) * TILE_PIXELS
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(len(MOVES))

        size, rng = ROOM_COUNT * ROOM_SIZE, np.random.default_rng(0)  # one map for every seed
        row, column = np.indices((size, size))
        is_door = (row % ROOM_SIZE == 2) | (column % ROOM_SIZE == 2)
        is_wall = (row % ROOM_SIZE == ROOM_SIZE - 1) | (column % ROOM_SIZE == ROOM_SIZE - 1)
        is_floor = (~is_wall | is_door) & (np.maximum(row, column) < size - 1)
        hues = rng.integers(160, size=(ROOM_COUNT, ROOM_COUNT, 3))
        tiles = hues[row // ROOM_SIZE, column // ROOM_SIZE] + rng.integers(96, size=(size, size, 3))
        self.is_floor = np.pad(is_floor, VIEW_RADIUS)
        tiles = np.pad(tiles * is_floor[..., None], [(VIEW_RADIUS, VIEW_RADIUS)] * 2 + [(0, 0)])
        self.pixels = tiles.astype(np.uint8).repeat(TILE_PIXELS, 0).repeat(TILE_PIXELS, 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self.step_count = (VIEW_RADIUS, VIEW_RADIUS), 0
        self.visited = {self.position}
        return self.render(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        position = tuple(self.position + MOVES[action])
        if self.is_floor[position]:
            self.position = position
        self.visited.add(self.position)
        self.step_count += 1
        truncated = self.step_count == EPISODE_STEPS
        return self.render(), 0.0, False, truncated, {"cells_visited": len(self.visited)}

    def render(self) -> np.ndarray:
        top, left = (TILE_PIXELS * (index - VIEW_RADIUS) for index in self.position)
        side = (2 * VIEW_RADIUS + 1) * TILE_PIXELS
        return self.pixels[top : top + side, left : left + side]


def make_env(noisy_tv: bool = False, render_mode: str | None = None) -> gym.Env:
    env = GridRooms(render_mode)
    return NoisyTV(env) if noisy_tv else env

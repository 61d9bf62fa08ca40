"""Counts and draws the map cells that a Doom agent visits. No network or reward uses them."""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from ..checkpoint import open_atomic_writer
from ..env_config import DOOM_ID
from ..run import Run

CELL_SIZE = 32  # map units; the width of the player
DRAW_INTERVAL_STEPS = 50_000


class VisitMap(nn.Module):
    counts: Tensor  # of the episodes that entered each cell

    def __init__(self, envs: Any) -> None:
        super().__init__()
        self.walls = np.array(envs.unwrapped.group.adapters[0].env.unwrapped.read_walls())
        self.origin = self.walls.min((0, 1)) // CELL_SIZE * CELL_SIZE
        width, height = ((self.walls.max((0, 1)) - self.origin) // CELL_SIZE + 1).astype(int)
        self.register_buffer("counts", torch.zeros(height, width, dtype=torch.int64))
        self.episode_cells: list[set[tuple[int, int]]] = [set() for _ in range(envs.num_envs)]

    def record_step(self, info: dict[str, Any], run: Run) -> None:
        positions = np.array([(env_info["x"], env_info["y"]) for env_info in info["env_infos"]])
        indices = ((positions - self.origin) // CELL_SIZE).astype(int)
        indices = indices.clip(0, np.array(self.counts.shape[::-1]) - 1)
        for cells, (x, y) in zip(self.episode_cells, indices.tolist(), strict=True):
            cells.add((y, x))
        for episode in info["episodes"]:
            cells = self.episode_cells[episode.env_index]
            run.logger.log_scalars({"charts/cells_visited": len(cells)}, run.step)
            self.counts[tuple(zip(*cells, strict=True))] += 1
            cells.clear()
        if run.step % DRAW_INTERVAL_STEPS < len(self.episode_cells):  # this step reached a multiple
            self.save_image(run)

    def save_image(self, run: Run) -> None:
        """Brighter cells were entered in more episodes, on a logarithmic scale."""
        heat = self.counts.log1p() / self.counts.max().log1p().clamp(min=1)
        zoom = max(1, 512 // max(heat.shape))
        image = cv2.applyColorMap((255 * heat).byte().numpy(), cv2.COLORMAP_INFERNO)
        image = image.repeat(zoom, axis=0).repeat(zoom, axis=1)
        lines = ((self.walls - self.origin) / CELL_SIZE * zoom).astype(np.int32)
        image = cv2.polylines(image, list(lines), False, (255, 255, 255))[::-1]  # north is up
        png = cv2.imencode(".png", image)[1].tobytes()
        with open_atomic_writer(run.directory / "visits.png") as file:
            file.write(png)
        run.logger.log_image("visits", png, run.step)


def make_visit_map(envs: Any, env_id: str) -> VisitMap | None:
    """Only Doom reports positions."""
    return VisitMap(envs) if DOOM_ID.fullmatch(env_id) else None

"""Sends rendered frames to a video file, a window, or both."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from .envs import is_user_env, make_envs
from .envs.adapter import is_raised_by_user_code
from .errors import Interrupted, UsageError, require
from .flags import RunArgs


class Viewer(ExitStack):
    """Opens the file or the window at its first frame, and closes both at the end of the block."""

    writer: Any = None
    window: Any = None

    def write_frame(self, frame: np.ndarray, video_path: Path, fps: float) -> None:
        if self.writer is None:
            path, codec = str(video_path.absolute()), cv2.VideoWriter.fourcc(*"VP80")
            self.writer = cv2.VideoWriter(path, codec, fps, frame.shape[1::-1])
            require(self.writer.isOpened(), f"cannot write {video_path}; try another --run-dir")
            self.callback(self.writer.release)
        self.writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def show_frame(self, frame: np.ndarray, fps: float) -> None:
        import pygame

        surface = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        surface = pygame.transform.scale_by(surface, max(1, 640 // len(frame)))
        if self.window is None:
            if pygame.display.get_surface() is None:  # otherwise the window is the environment's
                self.callback(pygame.display.init)  # an environment may initialise it only once
                self.callback(pygame.display.quit)
            self.window = pygame.display.set_mode(surface.get_size())
            self.clock = pygame.time.Clock()
            pygame.display.set_caption("PlainRL")
            has_display = pygame.display.get_driver() != "offscreen"
            require(has_display, "--render needs a display; use --capture-video")
        self.window.blit(surface, (0, 0))
        pygame.display.flip()
        self.clock.tick(fps)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise Interrupted


def check_rendering(args: RunArgs) -> None:
    """Fails before training, not after it, if --render or --capture-video cannot work."""
    try:
        with warnings.catch_warnings(action="ignore"), make_envs(args, 1, render=True) as envs:
            envs.reset(seed=0)
            frame = envs.render_frame()
    except Exception as error:
        is_bug = not isinstance(error, UsageError) and is_raised_by_user_code(error)
        if is_bug and is_user_env(args.get_env_config()):
            raise
        raise UsageError(
            f"{args.env_id} cannot render to rgb_array; set its render_mode, or drop --render and "
            f"--capture-video ({str(error) or type(error).__name__})"
        ) from None
    if args.render:
        with Viewer() as viewer:
            viewer.show_frame(frame, envs.metadata["render_fps"])

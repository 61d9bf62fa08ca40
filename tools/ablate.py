"""Evaluates a pixel agent with a region of the screen set to 0, and prints a table of scores.

    python tools/ablate.py RUN --regions top bottom --eval-episodes 16

Every region gets the same seeds. Other flags, such as --eval-episodes, --greedy, --capture-video
and --run-dir, are passed to the run's script, as with --evaluate.
"""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import tyro
from gymnasium.spaces import Dict
from plainrl.tools.scripts import find_script
from torch import Tensor, nn

from common.args import parse_args
from common.checkpoint import save_json
from common.directories import format_path_argument
from common.envs import make_envs
from common.errors import exit_on_error, require
from common.evaluation import evaluate_policy, load_agent, open_evaluation_directory
from common.runtime import configure_runtime

# The masked pixels, by position in the playfield: y runs down and x right, from 0 to 1.
REGIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda y, x: y < 0,
    "top": lambda y, x: y < 0.5,
    "bottom": lambda y, x: y >= 0.5,
    "left": lambda y, x: x < 0.5,
    "right": lambda y, x: x >= 0.5,
    "center_row": lambda y, x: (y >= 0.25) & (y < 0.75),
    "center_column": lambda y, x: (x >= 0.25) & (x < 0.75),
    "stripe_row": lambda y, x: (16 * y).floor() % 2 == 1,
    "stripe_column": lambda y, x: (16 * x).floor() % 2 == 1,
    "barrier": lambda y, x: (y >= 0.75) & (y < 0.875),
    "agent": lambda y, x: y >= 0.875,
}
INVADERS_REGIONS = ("barrier", "agent")  # objects that only SpaceInvaders has


@dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run directory or a .pt file
    regions: tuple[str, ...] = ("all",)  # to mask, one at a time: all, none, top, left, ...
    first_life: bool = False  # end each episode at the first lost life
    script: Path | None = None  # the run's script, if it is not one of PlainRL's


@cache
def make_region_mask(region: str, height: int, width: int, is_invaders: bool) -> Tensor:
    """(height, width). The playfield is the screen or, in SpaceInvaders, its rows 35 to 195."""
    top, bottom = (35, 195) if is_invaders else (0, 210)
    y = (torch.arange(210)[:, None] + 0.5 - top) / (bottom - top)
    x = (torch.arange(160)[None, :] + 0.5) / 160
    screen = (REGIONS[region](y, x) & (y >= 0) & (y < 1)).expand(210, 160)
    coverage = cv2.resize(screen.float().numpy(), (width, height), interpolation=cv2.INTER_AREA)
    # A region that hides an object includes partly covered pixels.
    return torch.as_tensor(coverage > (0.01 if region in INVADERS_REGIONS else 0.5))


class AblatedAgent(nn.Module):
    """Sets a region of each image (B, H, W, C) to 0 before `agent` acts."""

    def __init__(self, agent: Any, region: str, is_invaders: bool) -> None:
        super().__init__()
        self.agent, self.region, self.is_invaders = agent, region, is_invaders
        self.memory: Tensor | None = None

    def mask_image(self, image: Tensor) -> Tensor:
        mask = make_region_mask(self.region, *image.shape[1:3], self.is_invaders)
        return image.masked_fill(mask[..., None].to(image.device), 0)

    def act(self, obs: Any, *action_mask: Tensor) -> Tensor:
        if isinstance(obs, dict):
            obs = obs | {key: self.mask_image(obs[key]) for key in select_image_keys(obs)}
        else:
            obs = self.mask_image(obs)
        self.agent.memory = self.memory
        action = self.agent.act(obs, *action_mask)
        self.memory = self.agent.memory
        return action


def select_image_keys(entries: Any) -> list[str]:
    return [key for key in entries if key.startswith("image.")]


def main(options: Options, script_flags: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the content of ablation.json."""
    script = find_script(options.run, options.script)
    argv = [*script_flags, "--evaluate", format_path_argument(options.run)]
    args = parse_args(script.Args, getattr(script, "PRESETS", None), argv)
    is_invaders = "SpaceInvaders" in args.env_id
    known = [region for region in REGIONS if is_invaders or region not in INVADERS_REGIONS]
    require(
        options.regions and {*options.regions} <= {"all", *known},
        f"for {args.env_id}, --regions takes one or more of: all {' '.join(known)}",
    )
    with configure_runtime(args), make_envs(args, 1) as envs:
        space = envs.single_observation_space
    has_images = select_image_keys(space) if isinstance(space, Dict) else len(space.shape) == 3
    require(has_images, f"the agent of {options.run} observes no image, so none can be masked")
    agent, _ = load_agent(args, script.Agent)
    evaluate = getattr(script, "evaluate_levels", evaluate_policy)  # ppo_retro's, for each level

    results: dict[str, Any] = {}
    content = dict(checkpoint=args.evaluate, greedy=getattr(args, "greedy", True))
    content |= dict(first_life=options.first_life, regions=results)
    with open_evaluation_directory(args) as directory:
        print("| Blanked | Score | Clipped score |\n|---|---|---|")
        for region in known if "all" in options.regions else options.regions:
            ablated_agent = AblatedAgent(agent, region, is_invaders)
            with redirect_stdout(io.StringIO()):  # the table of levels would split this one
                result = results[region] = evaluate(
                    ablated_agent, args, directory / f"{region}.webm", first_life=options.first_life
                )
            levels = result["levels"].values() if "levels" in result else [result]
            scores = result["returns"], [x for level in levels for x in level["clipped_returns"]]
            cells = [f"{np.mean(x):.1f} +/- {np.std(x):.1f}" for x in scores]
            print(f"| {region} | {' | '.join(cells)} |", flush=True)
            save_json(content, directory / "ablation.json")
        print(f"saved in {directory}")
    return content


def run_cli() -> None:
    with exit_on_error():
        main(*tyro.cli(Options, description=__doc__, return_unknown_args=True))


if __name__ == "__main__":
    run_cli()

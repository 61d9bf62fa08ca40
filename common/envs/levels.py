"""Training and test levels of console games and Procgen: their selection, logs and evaluation."""

import copy
import json
from collections import defaultdict, deque
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from torch import nn

from ..checkpoint import read_checkpoint
from ..env_config import FACTORY_ID, PROCGEN_ID, RETRO_ID
from ..errors import require
from ..evaluation import evaluate_policy
from ..run import Run
from . import make_envs
from .procgen import get_held_out_kwargs, get_level_range, validate_procgen_kwargs
from .retro import Level, find_levels

Args = Any  # with the flag --test-levels


def is_procgen(env_id: str) -> bool:
    return bool(PROCGEN_ID.fullmatch(env_id))


def select_levels(args: Args, env_id: str, kwargs: dict[str, Any]) -> Args:
    args = copy.copy(args)
    args.env_id, args.env_kwargs, args.env_factory = env_id, json.dumps(kwargs), None
    return args


def get_levels(args: Args) -> list[Level]:
    """The console levels. An env_factory has none, and Procgen too many to treat one by one."""
    if FACTORY_ID.fullmatch(args.env_id) or is_procgen(args.env_id):
        return []
    require(
        RETRO_ID.fullmatch(args.env_id),
        f"{args.env_id} is no stable-retro game, such as Airstriker-Genesis, no Procgen game, such "
        "as envpool:StarpilotEasy-v0, no .csv file and not contest-train or contest-test; use "
        f"ppo_atari.py for plain images, or {args.get_env_config().hint}",
    )
    return find_levels(args.env_id, json.loads(args.env_kwargs))


class LevelLogger:
    """Logs the returns of each console level."""

    def __init__(self, args: Args) -> None:
        self.levels = get_levels(args)
        self.returns: dict[Level, deque[float]] = defaultdict(lambda: deque(maxlen=20))

    def log_episodes(self, info: dict[str, Any], run: Run) -> None:
        for episode in info["episodes"] if self.levels else []:
            level = self.levels[info["env_infos"][episode.env_index]["level"]]
            self.returns[level].append(episode.score)
            scalars = {f"levels/{level}": episode.score}
            if len(self.returns) == len(self.levels):
                # Short episodes dominate charts/episodic_return. Here each level has equal weight.
                scalars["charts/mean_over_levels"] = fmean(map(fmean, self.returns.values()))
            run.logger.log_scalars(scalars, run.step)


def has_replaced_levels(args: Args) -> bool:
    """True if levels were typed with a saved run, so that its --test-levels no longer apply."""
    if args.is_explicit("test_levels") or args.resume:
        return False
    if is_procgen(args.env_id) and args.is_explicit("env_kwargs"):
        return True
    return bool(args.evaluate) and args.is_explicit("env_id")


def get_test_args(args: Args) -> Args:
    """The settings for evaluation: on --test-levels, if there are any."""
    if not args.test_levels:
        return args
    kwargs = {k: v for k, v in json.loads(args.env_kwargs).items() if k != "state"}
    if is_procgen(args.test_levels):
        kwargs = get_held_out_kwargs(kwargs)
    return select_levels(args, args.test_levels, kwargs)


def print_level_table(results: dict[str, Any]) -> None:
    print("| Level | Score | Steps |\n|---|---|---|")
    for name, result in results.items():
        score = f"{result['mean']:.1f} +/- {result['std']:.1f}"
        print("|", name.replace("|", "\\|"), f"| {score} | {fmean(result['lengths']):.0f} |")


def evaluate_levels(
    agent: nn.Module, args: Args, video_path: Path | None = None, **options: Any
) -> dict[str, Any]:
    """Evaluates on the test levels. A periodic evaluation has no `video_path`, and no table."""
    test_args = get_test_args(args)
    if get_levels(test_args):
        return evaluate_console_levels(agent, test_args, video_path, **options)
    result = evaluate_policy(agent, test_args, video_path, **options)
    if video_path and test_args is not args:  # the gap between the two measures memorisation
        training_result = evaluate_policy(agent, args, **options)
        print_level_table({"training levels": training_result, "test levels": result})
        result |= {"env_id": test_args.env_id, "training_levels": training_result}
    return result


def evaluate_console_levels(
    agent: nn.Module, args: Args, video_path: Path | None, **options: Any
) -> dict[str, Any]:
    """Runs --eval-episodes episodes on each level. The video shows the first."""
    results = {}
    for index, level in enumerate(get_levels(args)):
        kwargs = json.loads(args.env_kwargs) | {"state": level.state}
        level_args = select_levels(args, level.game, kwargs)
        level_args.capture_video &= index == 0
        if not (result := evaluate_policy(agent, level_args, video_path, **options)):
            return {}
        results[str(level)] = result
    returns = [score for result in results.values() for score in result["returns"]]
    lengths = [length for result in results.values() for length in result["lengths"]]
    overall = dict(returns=returns, lengths=lengths, mean=fmean(returns), std=pstdev(returns))
    if video_path:
        print_level_table(results | {"mean": overall})
    return overall | {"env_id": args.env_id, "levels": results}


def validate_test_levels(args: Args) -> None:
    """Raises before training if the agent could not be evaluated on --test-levels."""
    require(args.eval_episodes or not args.test_levels, "--test-levels needs --eval-episodes")
    if args.test_levels and has_replaced_levels(args):
        print("evaluation uses the levels of --env-id and --env-kwargs, not --test-levels")
        args.test_levels = None
    if not args.test_levels:
        return
    test_args = get_test_args(args)
    require(
        FACTORY_ID.fullmatch(args.env_id)
        or is_procgen(args.env_id) == is_procgen(test_args.env_id),
        "--env-id and --test-levels must both be Procgen ids, such as envpool:StarpilotEasy-v0, "
        "or both console levels",
    )
    if levels := get_levels(args):
        require(
            levels[0].rules.buttons == get_levels(test_args)[0].rules.buttons,
            "--test-levels have other buttons than --env-id; set buttons in --env-kwargs",
        )
    elif is_procgen(test_args.env_id):
        level_range = get_level_range(json.loads(args.env_kwargs))
        if args.evaluate:  # typed levels would be reported as the training levels
            saved = read_checkpoint(args.evaluate)["args"]
            saved_range = get_level_range(json.loads(saved["env_kwargs"]))
            require(
                (args.env_id, level_range) == (saved["env_id"], saved_range),
                f"the run was trained on {saved['env_id']} with --env-kwargs "
                f"{saved['env_kwargs']}; to evaluate other levels, drop --test-levels",
            )
        for env_id in (args.env_id, test_args.env_id):
            validate_procgen_kwargs(env_id, json.loads(test_args.env_kwargs))
        make_envs(test_args, 1).close()
        require(
            level_range or test_args.env_id != args.env_id,
            "training uses every level, so none is left for --test-levels; train with "
            """--env-kwargs '{"num_levels": 200}'""",
        )

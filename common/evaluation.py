"""Evaluates a trained agent."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .args import resolve_args
from .checkpoint import get_checkpoint_path, load_checkpoint, load_weights, save_json
from .directories import create_output_directory
from .envs import is_user_env, make_envs
from .envs.spaces import require_same_spaces
from .errors import UsageError
from .flags import RunArgs
from .runtime import configure_runtime, derive_seed, seed_everything
from .signals import StopSignals

MAX_BATCH_SIZE = 16  # parallel evaluation episodes

AgentClass = Callable[[Any, Any], nn.Module]


class Result(NamedTuple):
    """What train(args) and main(args) return."""

    agent: Any
    run_directory: Path
    evaluation: dict[str, Any] | None  # the content of eval.json; None with --eval-episodes 0


def convert_to_tensors(arrays: Any, device: torch.device) -> Any:
    if isinstance(arrays, dict):
        return {key: convert_to_tensors(array, device) for key, array in arrays.items()}
    return torch.as_tensor(arrays, device=device)


@torch.no_grad()
def evaluate_policy(
    agent: nn.Module,
    args: RunArgs,
    video_path: Path | None = None,  # if given, --capture-video and --render apply
    should_stop: Callable[[], bool] = lambda: False,  # polled each step; True gives an empty result
    max_user_envs: int | None = None,  # instances of a user's env at once; None: --num-envs
    first_life: bool = False,
) -> dict[str, Any]:
    """Runs --eval-episodes episodes, the same ones for the same seed.

    Each environment runs one episode per batch: taking the first to finish would favour short ones.
    """
    has_window = bool(video_path and args.render)
    video_path = video_path if args.capture_video else None
    is_counted = is_user_env(args.get_env_config())
    max_envs = (max_user_envs or args.num_envs) if is_counted else MAX_BATCH_SIZE
    batch_size = 1 if has_window else min(max_envs, MAX_BATCH_SIZE, args.eval_episodes)
    totals = np.zeros((3, args.eval_episodes + batch_size))  # the last batch may be partial
    metrics: list[dict[str, float]] = []
    seed, render = derive_seed(args.seed), bool(has_window or video_path)
    if render:
        from .video import Viewer
    with (
        configure_runtime(args, seed) as device,
        make_envs(args, batch_size, render, is_evaluation=True) as envs,
        Viewer() if render else nullcontext() as viewer,
    ):
        fps = envs.metadata["render_fps"]
        for first in range(0, args.eval_episodes, batch_size):
            returns, clipped_returns, lengths = totals[:, first : first + batch_size]
            is_running = first + np.arange(batch_size) < args.eval_episodes
            policy: Any = copy.deepcopy(agent).to(device).eval()
            policy.memory = None
            seed_everything(seed + first, args.device)
            obs, info = envs.reset(seed=seed + first)
            for step in range(1, args.eval_max_steps + 1):
                if viewer and video_path and first == 0 and is_running[0]:
                    viewer.write_frame(envs.render_frame(), video_path, fps)
                if viewer and has_window:
                    viewer.show_frame(envs.render_frame(), fps)
                inputs = [obs, info["action_mask"]] if info["action_mask"].size else [obs]
                action = policy.act(*(convert_to_tensors(x, device) for x in inputs))
                envs.limit_to_envs(is_running)
                obs, _, terminated, _, info = envs.step(action.cpu().numpy())
                returns += info["score"] * is_running
                clipped_returns += np.sign(info["score"]) * is_running
                lengths += is_running
                is_done = info["was_reset"] | (terminated & first_life)
                is_done |= step == args.eval_max_steps
                metrics += [envs.get_metrics(info, i) for i in (is_running & is_done).nonzero()[0]]
                is_running &= ~is_done
                if should_stop():
                    return {}
                if not is_running.any():
                    break
    returns, clipped_returns, lengths = totals[:, : args.eval_episodes]
    return {
        "returns": returns.tolist(),
        "clipped_returns": clipped_returns.tolist(),
        "lengths": lengths.astype(int).tolist(),
        "mean": float(returns.mean()),
        "std": float(returns.std()),
    } | average_metrics(metrics)


def average_metrics(metrics: list[dict[str, float]]) -> dict[str, float]:
    """An episode without is_success counts as a failure. Other missing values are left out."""
    keys = dict.fromkeys(key for episode in metrics for key in episode)
    metrics = [{"success_rate": 0.0} | episode for episode in metrics]
    return {key: fmean(episode[key] for episode in metrics if key in episode) for key in keys}


def check_extra_instance(args: RunArgs) -> None:
    """Fails at start-up if --eval-every cannot open an instance beside the training envs."""
    if is_user_env(args.get_env_config()):
        try:
            with configure_runtime(args):
                make_envs(args, 1).close()
        except Exception as error:
            raise UsageError(
                f"--eval-every needs one more instance of {args.env_id} than --num-envs; "
                f"drop it, or lower --num-envs ({error!r})"
            ) from None


def save_evaluation(
    result: dict[str, Any], args: RunArgs, directory: Path, checkpoint_path: Path, step: int
) -> dict[str, Any]:
    """Writes eval.json, prints a summary, and returns the file's content."""
    result = {"checkpoint": str(checkpoint_path), "step": step, "env_id": args.env_id, **result}
    result["greedy"] = getattr(args, "greedy", True)  # without that flag, `act` is deterministic
    save_json(result, directory / "eval.json")
    policy = "greedy" if result["greedy"] else "sampled"
    truncated_count = result["lengths"].count(args.eval_max_steps)
    print(
        f"evaluation: {result['mean']:.2f} +/- {result['std']:.2f} over "
        + f"{len(result['returns'])} episodes with {policy} actions"
        + "".join(
            f", {key} {result[key]:.3g}"
            for key in ("success_rate", *args.info_keys)
            if key in result
        )
        + (f" ({truncated_count} cut at {args.eval_max_steps:,} steps)" if truncated_count else "")
        + (
            f", video in {directory}/video.webm"
            if args.capture_video
            else f", saved in {directory}"
        )
    )
    return result


def load_agent(args: RunArgs, agent_class: AgentClass) -> tuple[Any, int]:
    """Returns the agent that args.evaluate names, and the step at which it was saved."""
    args = resolve_args(args)
    with configure_runtime(args) as device, make_envs(args, 1) as envs:
        agent = agent_class(envs, args)
    checkpoint = load_checkpoint(str(args.evaluate), type(args))
    require_same_spaces(checkpoint, envs)
    load_weights(agent, checkpoint["agent"])
    return agent.to(device).eval(), checkpoint["step"]


@contextmanager
def open_evaluation_directory(args: RunArgs) -> Iterator[Path]:
    """The output directory of --evaluate. It is removed again if nothing was written."""
    stem = get_checkpoint_path(str(args.evaluate)).parent / "eval"
    directory = create_output_directory(args.run_dir, stem)
    try:
        with StopSignals():
            yield directory
    finally:
        if not any(directory.iterdir()):
            directory.rmdir()


def evaluate_checkpoint(
    args: RunArgs, agent_class: AgentClass, evaluate: Callable[..., Any] = evaluate_policy
) -> Result:
    """Implements --evaluate."""
    agent, step = load_agent(args, agent_class)
    path = get_checkpoint_path(str(args.evaluate))
    with open_evaluation_directory(args) as directory:
        print(f"evaluating {path} (step {step:,}) on {args.env_id}", flush=True)
        result = evaluate(agent, args, directory / "video.webm")
        return Result(agent, directory, save_evaluation(result, args, directory, path, step))

"""Times PlainRL and Stable-Baselines3 (SB3) to an evaluation score. Run it in the checkout.

    python tools/benchmark_learning.py --tasks taxi rainbow-cartpole --seeds 101 102 103

Each side has its default settings, or for SB3's DQN those of rl-baselines3-zoo. Both are evaluated
at the same interval on the same number of episodes. SB3's evaluation is deterministic. PlainRL's
is too on camera-robot, and elsewhere samples, which is its default.

The time is the CPU time of training on one thread, without start-up and evaluation. A side that
misses the score counts its whole budget.
"""

import contextlib
import importlib
import io
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import torch
import tyro

from common.envs.registry import import_source
from common.errors import exit_on_error, import_extra, require


class Task(NamedTuple):
    script: str
    env_id: str
    target: float  # a return to exceed or, with `info_key`, a value to get below
    eval_every: int
    eval_episodes: int
    peer: str
    peer_steps: int
    peer_kwargs: dict[str, Any] = {}
    info_key: str | None = None

    def is_solved(self, score: float) -> bool:
        return score < self.target if self.info_key else score > self.target


ZOO_DQN = dict(policy_kwargs=dict(net_arch=[256, 256]), gamma=0.99)
ZOO_CARTPOLE = ZOO_DQN | dict(learning_rate=2.3e-3, batch_size=64, buffer_size=100_000)
ZOO_CARTPOLE |= dict(learning_starts=1000, target_update_interval=10, train_freq=256)
ZOO_CARTPOLE |= dict(gradient_steps=128, exploration_fraction=0.16, exploration_final_eps=0.04)
ZOO_LANDER = ZOO_DQN | dict(learning_rate=6.3e-4, batch_size=128, buffer_size=50_000)
ZOO_LANDER |= dict(learning_starts=0, target_update_interval=250, train_freq=4)
ZOO_LANDER |= dict(gradient_steps=-1, exploration_fraction=0.12, exploration_final_eps=0.1)
ROBOT_ID = "examples/camera_robot.py:CameraRobot"
TASKS = {
    "taxi": Task("ppo_control", "Taxi-v4", 7, 10_240, 100, "MaskablePPO", 200_000),
    "camera-robot": Task("ppo_multimodal", ROBOT_ID, 0.1, 4096, 32, "PPO", 24_576, {}, "distance"),
    "rainbow-cartpole": Task(
        "dqn_rainbow", "CartPole-v1", 475, 2048, 20, "DQN", 50_000, ZOO_CARTPOLE
    ),
    "rainbow-lander": Task(
        "dqn_rainbow", "LunarLander-v3", 200, 10_000, 20, "DQN", 100_000, ZOO_LANDER
    ),
}


@dataclass
class Options:
    tasks: tuple[str, ...] = tuple(TASKS)  # which comparisons to run
    seeds: tuple[int, ...] = (101, 102, 103)  # one pair of runs for each


class Result(NamedTuple):
    steps: int
    seconds: float
    score: float


def train_plainrl(task: Task, seed: int) -> Result:
    script: Any = importlib.import_module(task.script)
    key, scores = task.info_key or "mean", []

    def record_evaluation(evaluation: dict[str, Any]) -> bool:
        scores.append(evaluation[key])
        return task.is_solved(scores[-1])

    with (
        tempfile.TemporaryDirectory() as run_directory,
        contextlib.redirect_stdout(io.StringIO()),
        patch("time.perf_counter", time.process_time),
    ):
        args = script.Args(env_id=task.env_id, seed=seed, device="cpu", num_threads=1)
        args.eval_every, args.eval_episodes = task.eval_every, task.eval_episodes
        args.run_dir = run_directory
        if task.info_key:
            args.info_keys, args.greedy = (key,), True
        result = script.train(args, on_evaluation=record_evaluation)
        checkpoint = torch.load(result.run_directory / "checkpoint.pt")
    return Result(checkpoint["step"], checkpoint["seconds"], scores[-1])


class ExposeActionMask(gym.Wrapper):
    """MaskablePPO reads the mask from a method, and Taxi returns it in the info."""

    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s)


def make_peer_env(task: Task) -> gym.Env:
    if ":" in task.env_id:
        path, name = task.env_id.split(":")
        return getattr(import_source(path), name)()
    env = gym.make(task.env_id)
    return ExposeActionMask(env) if task.peer == "MaskablePPO" else env


def evaluate_peer(model: Any, task: Task) -> float:
    scores, env = [], make_peer_env(task)
    for seed in range(task.eval_episodes):
        (obs, info), episode_return, is_done = env.reset(seed=seed), 0.0, False
        while not is_done:
            masks = {"action_masks": info["action_mask"]} if "action_mask" in info else {}
            action = model.predict(obs, deterministic=True, **masks)[0]
            obs, reward, terminated, truncated, info = env.step(action[()])
            episode_return, is_done = episode_return + reward, terminated or truncated
        scores.append(info[task.info_key] if task.info_key else episode_return)
    return fmean(scores)


def train_peer(task: Task, seed: int) -> Result:
    library = import_extra("sb3_contrib" if task.peer == "MaskablePPO" else "stable_baselines3")
    env = make_peer_env(task)
    policy = (
        "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    )
    make_model = partial(getattr(library, task.peer), policy, env, seed=seed, device="cpu")
    model, start_time = make_model(**task.peer_kwargs), time.process_time()

    def evaluate_model() -> Result:
        nonlocal start_time
        seconds = time.process_time() - start_time
        result = Result(model.num_timesteps, seconds, evaluate_peer(model, task))
        start_time = time.process_time() - seconds
        return result

    results: list[Result] = []

    def evaluate_if_due(*_: Any) -> bool:
        # A callback precedes the update that its step completes, so this waits one more step.
        if model.num_timesteps > 1 and model.num_timesteps % task.eval_every == 1:
            results.append(evaluate_model())
        return not (results and task.is_solved(results[-1].score))

    model.learn(task.peer_steps, callback=evaluate_if_due)
    return results[-1] if results and task.is_solved(results[-1].score) else evaluate_model()


def main(options: Options) -> None:
    require(set(options.tasks) <= set(TASKS), f"--tasks must be among: {' '.join(TASKS)}")
    import_extra("sb3_contrib")
    torch.set_num_threads(1)
    print("| Task | Seed | PlainRL: steps, seconds, score | SB3 | Ratio |\n" + "|---" * 5 + "|")
    for name in options.tasks:
        for seed in options.seeds:
            results = train_plainrl(TASKS[name], seed), train_peer(TASKS[name], seed)
            cells = [f"{r.steps / 1000:.0f}k, {r.seconds:.1f}, {r.score:.3g}" for r in results]
            ratio = results[1].seconds / results[0].seconds
            print(f"| {name} | {seed} | {' | '.join(cells)} | {ratio:.1f} |", flush=True)


def run_cli() -> None:
    with exit_on_error():
        main(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    run_cli()

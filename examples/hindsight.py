"""Hindsight experience replay (HER) on top of sac_continuous.py, for goals with sparse rewards.

An episode that misses its goal is a successful demonstration for the states that it did reach. So
most sampled transitions get a new goal, one that was achieved later in the same episode, and the
environment recomputes their rewards. The observation must be a Dict with `achieved_goal` and
`desired_goal`, and the environment needs compute_reward(achieved_goal, desired_goal, info).

Andrychowicz et al. (2017), "Hindsight Experience Replay", arxiv.org/abs/1707.01495.

This is their `future` strategy. Departures: the learner is SAC instead of DDPG, and goals are
relabelled when a transition is sampled instead of when it is stored. The networks see the goal as
an offset from the achieved one.

    python examples/hindsight.py --env-id envpool:FetchReach-v4
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor

import sac_continuous as sac
from common import (
    Count,
    Fraction,
    Natural,
    Normalizer,
    Positive,
    Result,
    RewardScaler,
    Run,
    Size,
    evaluate_checkpoint,
    parse_args,
    prepare_run,
    require,
    run_command,
)

MAX_SEGMENT_LENGTH = 1_000  # a longer episode is stored in segments, so that updates can start


@dataclass
class Args(sac.Args):
    algorithm = "hindsight"
    presets = {}

    preset: Literal["fast"] = "fast"  # the only set of defaults
    env_id: str = "envpool:FetchReach-v4"  # an id with goals, module:Name or file.py:Name
    total_timesteps: Count = 50_000  # agent steps, summed over all environments
    relabel_fraction: Fraction = 0.8  # of each batch gets an achieved goal; 0 is plain SAC
    num_envs: Size = 8  # parallel environments
    learning_starts: Natural = 2_000  # random steps; by default at most 10% of the budget
    train_frequency: Count = 16  # steps per update of the critics, whatever --num-envs is
    anneal_lr: bool = False  # decay the learning rate linearly to 0
    gamma: Fraction = 0.9  # the discount factor; raise it if a goal is over 10 steps away
    tau: Fraction = 0.05  # how far the target critics move after each update
    alpha: Positive = 0.003  # the initial temperature: the weight of the entropy
    anneal_entropy: bool = False  # the target starts at 0, and reaches --target-entropy at the end

    def get_env_config(self) -> Any:
        config = super().get_env_config()
        if not self.env_id.startswith("envpool:"):
            return config
        return replace(config, env_wrappers=(f"{__file__}:EnvPoolReward", *self.env_wrappers))


class GoalNormalizer(Normalizer):
    """Replaces the desired goal by its offset from the achieved goal, and then standardises.

    The offset then has a scale of its own, and the networks need not learn an exact subtraction.
    """

    transform: Tensor  # (D, D); saved with the weights, since load_policy has no environment

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("transform", torch.eye(size, dtype=torch.float64))

    def set_goal_slices(self, achieved: slice, desired: slice) -> None:
        self.transform[achieved, desired].fill_diagonal_(-1)

    def update_statistics(self, batch: Tensor) -> None:
        super().update_statistics(batch @ self.transform)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x @ self.transform)


class Agent(sac.Agent):
    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__(envs, args)
        if args.normalize_obs:
            self.normalizer = GoalNormalizer(flatdim(envs.single_observation_space))


def copy_z_angle(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The quaternions (..., 4) with the x and y Euler angles of `target`, and the z of `source`."""
    w, x, y, z = np.moveaxis(target, -1, 0)
    x_angle = np.arctan2(2 * (w * x - y * z), 1 - 2 * (x * x + y * y))
    y_angle = np.arcsin(np.clip(2 * (x * z + w * y), -1, 1))
    w, x, y, z = np.moveaxis(source, -1, 0)
    z_angle = np.arctan2(2 * (w * z - x * y), 1 - 2 * (y * y + z * z))
    half_angles = np.array([x_angle, y_angle, z_angle]) / 2
    (cx, cy, cz), (sx, sy, sz) = np.cos(half_angles), np.sin(half_angles)
    w, x = cx * cy * cz - sx * sy * sz, sx * cy * cz + cx * sy * sz
    y, z = cx * sy * cz - sx * cy * sz, cx * cy * sz + sx * sy * cz
    return np.stack([w, x, y, z], axis=-1)


class EnvPoolReward(gym.Wrapper):
    """Adds compute_reward to EnvPool's Fetch and hand tasks, as Gymnasium-Robotics defines it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.task = env.get_wrapper_attr("task_config")
        require("distance_threshold" in self.task, "of EnvPool's tasks, use a Fetch or Hand task")
        require(self.task["frame_stack"] == 1, "goals cannot be stacked; drop frame_stack")

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        """From goals (B, G) to (B,). An object's goal is a position (3) and a quaternion (4)."""
        task, offset = self.task, achieved - desired
        if task.get("hand_task") != "manipulate":
            cost = np.linalg.norm(offset, axis=-1)
            is_success = cost < task["distance_threshold"]
        else:
            distance = np.linalg.norm(offset[..., :3], axis=-1)
            distance *= task["target_position"] != "ignore"
            rotation, goal_rotation = achieved[..., 3:], desired[..., 3:]
            if task["ignore_z_target_rotation"]:  # of the pen, about its own axis
                rotation = copy_z_angle(rotation, goal_rotation)
            angle = 2 * np.arccos((rotation * goal_rotation).sum(-1).clip(-1, 1))
            angle *= task["target_rotation"] != "ignore"
            cost = 10 * distance + angle
            is_success = distance < task["distance_threshold"]
            is_success &= angle < task["rotation_threshold"]
        return is_success - 1.0 if task["reward_type"] == "sparse" else -cost


def find_goal_slices(space: Any) -> tuple[slice, slice]:
    """The indices of achieved_goal and of desired_goal in the flattened observation."""
    parts = space.spaces if isinstance(space, Dict) else {}
    goals: list[Any] = [parts.get("achieved_goal"), parts.get("desired_goal")]
    require(
        all(isinstance(goal, Box) for goal in goals) and len({goal.shape for goal in goals}) == 1,
        "the observation must be a Dict whose achieved_goal and desired_goal are Boxes of one "
        "shape; without goals, use sac_continuous.py",
    )
    ends = dict(zip(parts, np.cumsum([flatdim(part) for part in parts.values()]), strict=True))
    size = flatdim(goals[0])
    achieved_end, desired_end = ends["achieved_goal"], ends["desired_goal"]
    return slice(achieved_end - size, achieved_end), slice(desired_end - size, desired_end)


class HindsightBuffer(sac.ReplayBuffer):
    """Stores each episode in consecutive rows once it has ended.

    The oldest rows are overwritten first, so the rest of a row's episode is always stored.
    """

    def __init__(self, envs: Any, args: Args) -> None:
        sizes = flatdim(envs.single_observation_space), flatdim(envs.single_action_space)
        super().__init__(args.buffer_size, *sizes, args.total_timesteps + args.num_envs)
        self.columns.append(np.zeros(self.capacity, np.int32))  # later rows of the same episode
        self.envs, self.relabel_fraction = envs, args.relabel_fraction
        self.achieved, self.desired = find_goal_slices(envs.env_observation_space)
        self.goal_shape = envs.env_observation_space["desired_goal"].shape
        self.open_episodes: list[list[Any]] = [[] for _ in range(envs.num_envs)]

    def add_step(self, was_reset: np.ndarray, *step: np.ndarray) -> None:
        """`step` has one array (N, ...) for each field of sac.Batch."""
        for index, episode in enumerate(self.open_episodes):
            episode.append([values[index] for values in step])
            if was_reset[index] or len(episode) == min(MAX_SEGMENT_LENGTH, self.capacity):
                columns = map(np.array, zip(*episode, strict=True))
                self.add_transitions(*columns, np.arange(len(episode))[::-1])
                episode.clear()

    def sample_batch(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        rows = rng.integers(len(self), size=size)
        obs, action, reward, next_obs, terminated, later_counts = (x[rows] for x in self.columns)
        if count := round(size * self.relabel_fraction):
            offsets = rng.integers(later_counts[:count] + 1)  # 0: what this transition achieved
            goal = self.columns[3][(rows[:count] + offsets) % self.capacity, self.achieved]
            obs[:count, self.desired] = next_obs[:count, self.desired] = goal
            reward[:count] = self.compute_reward(next_obs[:count, self.achieved], goal)
        return [obs, action, reward, next_obs, terminated]

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        goals = [goal.reshape(-1, *self.goal_shape) for goal in (achieved, desired)]
        reward = self.envs.call("compute_reward", *goals, {})[0]
        require(
            np.shape(reward) == (len(desired),),
            f"compute_reward returned the shape {np.shape(reward)} for {len(desired)} goals; it "
            "must take a batch of goals, and return one reward for each",
        )
        return reward


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent = Agent(envs, args).to(args.device)
        target = copy.deepcopy(agent.critics)
        replay = HindsightBuffer(envs, args)
        require(
            envs.call("has_wrapper_attr", "compute_reward")[0],
            f"{args.env_id} has no method compute_reward(achieved_goal, desired_goal, info); add "
            "it, or a wrapper that has it",
        )
        if isinstance(agent.normalizer, GoalNormalizer):
            agent.normalizer.set_goal_slices(replay.achieved, replay.desired)
        critic_optimizer = sac.make_optimizer(agent.critics, args)
        actor_optimizer = sac.make_optimizer(agent.actor, args, agent.log_alpha)
        reward_scaler = RewardScaler(args.num_envs, args.gamma)
        stateful: dict[str, Any] = dict(target=target, reward_scaler=reward_scaler)
        stateful.update(critic_optimizer=critic_optimizer, actor_optimizer=actor_optimizer)

        with Run(args, envs, agent, on_evaluation, replay, **stateful) as run:
            if run.step == 0:  # --init-from has not loaded the target
                target.load_state_dict(agent.critics.state_dict())
            learning_starts = max(1, run.limit_warmup(args.learning_starts))
            rng = np.random.default_rng(run.seed)
            losses: dict[str, Tensor] = {}
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                if run.is_new_env and run.step < args.learning_starts:
                    action = rng.uniform(-1, 1, envs.action_space.shape)
                else:
                    with torch.no_grad():
                        inputs = torch.as_tensor(obs, device=args.device)
                        action = agent.sample_action(inputs).cpu().numpy()
                next_obs, reward, terminated, _, info = envs.step(action)
                step = obs, action, reward, info["final_obs"], terminated
                replay.add_step(info["was_reset"], *step)
                obs = next_obs
                reward_scaler.update_statistics(reward, terminated)
                run.record_steps(args.num_envs, info["episodes"])

                if len(replay) >= learning_starts:
                    entropy = sac.apply_schedules(run, [critic_optimizer, actor_optimizer], args)
                    max_return = reward_scaler.max_abs_return
                    scale = max_return / sac.SCALED_MAX_RETURN if args.distributional else 1
                    for update_index in run.get_crossed_intervals(args.train_frequency):
                        arrays = replay.sample_batch(args.batch_size, rng)
                        batch = sac.Batch(*(torch.as_tensor(x, device=args.device) for x in arrays))
                        batch = batch._replace(reward=batch.reward / scale)
                        losses |= sac.update_critics(agent, target, critic_optimizer, batch, args)
                        if update_index % args.policy_frequency == 0:
                            losses |= sac.update_actor(agent, actor_optimizer, batch.obs, entropy)
                            losses["q_values"] *= scale  # in the environment's units
                        run.log_losses(losses, critic_optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

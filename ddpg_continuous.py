"""Deep Deterministic Policy Gradient (DDPG), with TD3's three changes as switches.

A critic learns the value Q(obs, action) from a replay buffer of past transitions. The critic is
differentiable, so the actor is trained by gradient ascent on it. The actor is deterministic, so
noise is added for exploration. Moving averages of both networks supply the critic's targets.

Lillicrap et al. (2016), "Continuous control with deep reinforcement learning",
arxiv.org/abs/1509.02971. The actor exploits the critic's errors, which Fujimoto et al. (2018),
arxiv.org/abs/1802.09477, counter with --twin-critics, --policy-noise and --policy-frequency (TD3).

`paper` is DDPG with the layer sizes, learning rates and noise of Lillicrap et al., section 7.
Departures: no batch normalisation or weight decay, the action enters the critic's first layer,
output biases start at 0, the first actions are random, and --precision auto may use bfloat16.
`fast` takes only --policy-noise from TD3. It stabilises one small critic with LayerNorm and
standardised observations, scales the rewards, penalises a saturated tanh, and takes few, large
steps with the Muon optimiser. To switch on all of TD3:

    python ddpg_continuous.py --twin-critics --policy-noise 0.2 --policy-frequency 2
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from common import (
    ActionScaler,
    Count,
    Fraction,
    Muon,
    Natural,
    NonNegative,
    Normalizer,
    Positive,
    Precision,
    Result,
    RewardScaler,
    Run,
    RunArgs,
    Size,
    ToFloat32,
    compile_if_enabled,
    evaluate_checkpoint,
    parse_args,
    prepare_run,
    require_actions,
    require_memory,
    run_command,
)


@dataclass
class Args(RunArgs):
    algorithm = "ddpg_continuous"
    network_flags = (
        "hidden_sizes",
        "twin_critics",
        "layer_norm",
        "normalize_obs",
        "normalize_reward",
    )
    resume_flags = (*RunArgs.resume_flags, "optimizer")

    preset: Literal["fast", "paper"] = "fast"  # a set of defaults; those shown here are fast's
    env_id: str = "Pendulum-v1"  # an id with bounded Box actions, module:Name or file.py:Name
    total_timesteps: Count = 20_000  # agent steps, summed over all environments
    precision: Precision = "auto"  # of the hidden layers; auto selects bfloat16 where it is faster
    hidden_sizes: tuple[Size, Size] = (128, 128)  # units in the two hidden layers
    normalize_obs: bool = True  # rescale observations to mean 0 and variance 1
    normalize_reward: bool = True  # rescale rewards so that the largest is between 1 and 10
    layer_norm: bool = True  # normalise each network's first hidden layer
    num_envs: Size = 4  # parallel environments
    buffer_size: Count = 1_000_000  # the capacity of the replay buffer, in transitions
    learning_starts: Natural = 1_000  # random steps; by default at most 10% of the budget
    train_frequency: Count = 8  # steps per update of the critic, whatever --num-envs is
    batch_size: Count = 256  # transitions per update
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the hidden layers; the rest get Adam
    learning_rate: Positive = 2e-3  # the critic's learning rate
    actor_learning_rate: Positive = 2e-3  # the actor's learning rate
    gamma: Fraction = 0.99  # the discount factor
    tau: Fraction = 0.2  # how far the target networks move after each update of the actor
    noise: Literal["gaussian", "ou"] = "gaussian"  # ou: Ornstein-Uhlenbeck, correlated in time
    exploration_noise: NonNegative = 0.2  # its standard deviation, in half action ranges
    saturation_coef: NonNegative = 0.1  # the weight of the penalty on a saturated actor
    twin_critics: bool = False  # TD3: learn two critics, and use their minimum
    policy_noise: NonNegative = 0.1  # TD3: noise that smooths the target's action; 0 is off
    noise_clip: NonNegative = 0.5  # TD3: the most that --policy-noise may add
    policy_frequency: Count = 1  # TD3: updates of the critic per update of the actor; 1 is off
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    def validate_args(self) -> None:
        self.reject_inactive_flags(self.policy_noise, "--policy-noise", "noise_clip")


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        total_timesteps=1_000_000,
        hidden_sizes=(400, 300),
        normalize_obs=False,
        normalize_reward=False,
        layer_norm=False,
        num_envs=1,
        train_frequency=1,
        batch_size=64,
        optimizer="adam",
        learning_rate=1e-3,
        actor_learning_rate=1e-4,
        gamma=0.99,
        tau=0.001,
        noise="ou",
        exploration_noise=0.2,
        saturation_coef=0.0,
        twin_critics=False,
        policy_noise=0.0,
        policy_frequency=1,
    )
}
Args.presets = PRESETS


class Network(nn.Module):
    """Two hidden layers. The product between them is most of the work; only it is bfloat16."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        first, second = args.hidden_sizes
        self.use_bfloat16 = args.precision == "bfloat16"
        self.first = nn.Linear(inputs, first)
        self.norm = nn.LayerNorm(first) if args.layer_norm else nn.Identity()
        self.second = nn.Linear(first, second)
        self.head = nn.Linear(second, outputs)
        nn.init.uniform_(self.head.weight, -3e-3, 3e-3)  # start with outputs near 0
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.norm(self.first(inputs)).relu_()
        with torch.autocast(inputs.device.type, torch.bfloat16, self.use_bfloat16):
            hidden = self.second(hidden).relu_()
        return self.head(hidden.float())


class Agent(nn.Module):
    """Actions lie in [-1, 1]; the vector env rescales them to the action space's bounds."""

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        require_actions(envs.single_action_space, Box)
        obs_size = flatdim(envs.single_observation_space)
        action_size = flatdim(envs.single_action_space)
        self.action_scaler = ActionScaler(envs.single_action_space)
        self.normalizer = Normalizer(obs_size) if args.normalize_obs else ToFloat32()
        self.actor = Network(obs_size, action_size, args)
        self.critics = nn.ModuleList(
            Network(obs_size + action_size, 1, args) for _ in range(2 if args.twin_critics else 1)
        )

    @compile_if_enabled
    def get_action(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalizer(obs)).tanh()

    def act(self, obs: Tensor) -> Tensor:
        """For evaluation."""
        return self.action_scaler(self.actor(self.normalizer(obs)).tanh())

    def get_q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        """(B, critics)"""
        inputs = torch.cat([self.normalizer(obs), action], dim=1)
        return torch.cat([critic(inputs) for critic in self.critics], dim=1)


class Batch(NamedTuple):
    obs: Tensor  # (B, D)
    action: Tensor  # (B, A)
    reward: Tensor  # (B,)
    next_obs: Tensor  # (B, D) what the action led to, before any reset
    terminated: Tensor  # (B,)


class ReplayBuffer:
    """The last `capacity` transitions, in one array for each field of Batch."""

    def __init__(self, capacity: int, obs_size: int, action_size: int, max_steps: int) -> None:
        self.layout: tuple[int, ...] = (capacity, obs_size, action_size)
        self.capacity = min(capacity, max_steps)  # a short run needs fewer rows
        require_memory(self.capacity, 16 * obs_size + 4 * action_size + 5, "--buffer-size")
        self.added = np.zeros(1, np.int64)
        self.columns: list[np.ndarray] = [
            np.zeros((self.capacity, obs_size), np.float64),
            np.zeros((self.capacity, action_size), np.float32),
            np.zeros(self.capacity, np.float32),
            np.zeros((self.capacity, obs_size), np.float64),
            np.zeros(self.capacity, bool),
        ]

    def __len__(self) -> int:
        return min(self.added.item(), self.capacity)

    def add_transitions(self, *step: np.ndarray) -> None:
        rows = (self.added + np.arange(len(step[0]))) % self.capacity
        for column, values in zip(self.columns, step, strict=True):
            column[rows] = values
        self.added += len(rows)

    def sample_batch(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        rows = rng.integers(len(self), size=size)
        return [column.take(rows, axis=0) for column in self.columns]

    def get_arrays(self) -> Iterator[np.ndarray]:
        """The arrays that an interrupted run saves and restores."""
        yield self.added
        for column in self.columns:
            yield column[: len(self)]


def sample_noise(noise: np.ndarray, rng: np.random.Generator, args: Args) -> np.ndarray:
    """Ornstein-Uhlenbeck noise keeps 85% of its last value (theta = 0.15); Gaussian keeps none."""
    correlation = 0.85 if args.noise == "ou" else 0.0
    return correlation * noise + args.exploration_noise * rng.standard_normal(noise.shape)


@torch.no_grad()
def compute_td_target(target: Agent, batch: Batch, args: Args) -> Tensor:
    """Fujimoto et al., algorithm 1. With one critic and no noise it is Lillicrap et al.'s."""
    next_action = target.get_action(batch.next_obs)
    if args.policy_noise:
        noise = args.policy_noise * torch.randn_like(next_action)
        next_action = (next_action + noise.clamp(-args.noise_clip, args.noise_clip)).clamp(-1, 1)
    next_value = target.get_q_values(batch.next_obs, next_action).amin(dim=1)
    # Truncation still bootstraps, so the batch does not record it.
    return batch.reward + args.gamma * next_value * ~batch.terminated


@compile_if_enabled
def compute_critic_loss(
    agent: Agent, target: Agent, batch: Batch, args: Args
) -> tuple[Tensor, Tensor]:
    """Also returns the mean Q-value."""
    q_values = agent.get_q_values(batch.obs, batch.action)
    loss = (q_values - compute_td_target(target, batch, args)[:, None]).square().mean()
    return loss, q_values.detach().mean()


@compile_if_enabled
def compute_actor_loss(agent: Agent, obs: Tensor, args: Args) -> Tensor:
    """Its gradient is the deterministic policy gradient: Lillicrap et al., equation 6."""
    obs = agent.normalizer(obs)
    unsquashed = agent.actor(obs)
    loss = -agent.critics[0](torch.cat([obs, unsquashed.tanh()], dim=1)).mean()
    # A saturated tanh has no gradient, so without this penalty the actor could not recover.
    return loss + args.saturation_coef * (unsquashed.abs() - 2).relu().square().mean()


def get_reward_scale(max_reward: float, args: Args) -> float:
    """The critics climb too slowly to larger values, and their noise hides smaller ones."""
    return max_reward / min(max(max_reward, 1), 10) if args.normalize_reward else 1


def update_critics(
    agent: Agent, target: Agent, optimizer: Optimizer, batch: Batch, scale: float, args: Args
) -> dict[str, Tensor]:
    """The critics predict returns in units of `scale`."""
    if args.normalize_reward:  # the clip affects only an outlier that `scale` has discarded
        batch = batch._replace(reward=(batch.reward / scale).clamp(-10, 10))
    agent.normalizer.update_statistics(batch.obs)
    loss, q_value = compute_critic_loss(agent, target, batch, args)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"critic_loss": loss.detach(), "q_values": scale * q_value}


def update_actor(
    agent: Agent, target: Agent, optimizer: Optimizer, obs: Tensor, args: Args
) -> dict[str, Tensor]:
    loss = compute_actor_loss(agent, obs, args)
    optimizer.zero_grad()
    # `inputs` skips the critic's unused gradients.
    loss.backward(inputs=[x for x in agent.actor.parameters() if x.requires_grad] or None)
    optimizer.step()
    # target += tau * (agent - target), for all weights in one call
    get_ema_multi_avg_fn(1 - args.tau)([*target.parameters()], [*agent.parameters()], None)
    return {"actor_loss": loss.detach()}


def make_optimizer(network: nn.Module, learning_rate: float, args: Args) -> Optimizer:
    if args.optimizer == "adam":
        return torch.optim.Adam(network.parameters(), learning_rate, fused=True)
    hidden = [weight for name, weight in network.named_parameters() if "head" not in name]
    return Muon(network.parameters(), hidden, learning_rate, 1e-8, 0, args.precision)


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent = Agent(envs, args).to(args.device)
        target = copy.deepcopy(agent)
        target.normalizer = agent.normalizer
        sizes = flatdim(envs.single_observation_space), flatdim(envs.single_action_space)
        replay = ReplayBuffer(args.buffer_size, *sizes, args.total_timesteps + args.num_envs)
        critic_optimizer = make_optimizer(agent.critics, args.learning_rate, args)
        actor_optimizer = make_optimizer(agent.actor, args.actor_learning_rate, args)
        reward_scaler = RewardScaler(args.num_envs, args.gamma)
        stateful: dict[str, Any] = dict(target=target, reward_scaler=reward_scaler)
        stateful.update(critic_optimizer=critic_optimizer, actor_optimizer=actor_optimizer)

        with Run(args, envs, agent, on_evaluation, replay, **stateful) as run:
            if run.step == 0:  # --init-from has not loaded the target
                target.load_state_dict(agent.state_dict())
            learning_starts = run.limit_warmup(args.learning_starts)
            rng = np.random.default_rng(run.seed)
            noise = np.zeros((args.num_envs, sizes[1]))
            losses: dict[str, Tensor] = {}
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                noise = sample_noise(noise, rng, args)
                if run.is_new_env and run.step < args.learning_starts:
                    action = rng.uniform(-1, 1, noise.shape)
                else:
                    with torch.no_grad():
                        greedy_action = agent.get_action(torch.as_tensor(obs, device=args.device))
                    action = np.clip(greedy_action.cpu().numpy() + noise, -1, 1)
                next_obs, reward, terminated, _, info = envs.step(action)
                replay.add_transitions(obs, action, reward, info["final_obs"], terminated)
                obs = next_obs
                noise[info["was_reset"]] = 0
                reward_scaler.update_statistics(reward, terminated)
                run.record_steps(args.num_envs, info["episodes"])

                if len(replay) >= learning_starts:
                    scale = get_reward_scale(reward_scaler.max_reward, args)
                    for update_index in run.get_crossed_intervals(args.train_frequency):
                        columns = replay.sample_batch(args.batch_size, rng)
                        batch = Batch(*(torch.as_tensor(x, device=args.device) for x in columns))
                        losses |= update_critics(
                            agent, target, critic_optimizer, batch, scale, args
                        )
                        if update_index % args.policy_frequency == 0:
                            losses |= update_actor(agent, target, actor_optimizer, batch.obs, args)
                        run.log_losses(losses, critic_optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

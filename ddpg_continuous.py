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
standardised observations, penalises a saturated tanh, and takes few, large steps with the Muon
optimiser. To switch on all of TD3:

    python ddpg_continuous.py --twin-critics --policy-noise 0.2 --policy-frequency 2
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.optim import Optimizer

from common.args import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Precision,
    RunArgs,
    Size,
    parse_args,
)
from common.envs import AgentVectorEnv, EnvFactory, make_envs
from common.errors import require
from common.evaluation import Result, evaluate_checkpoint
from common.graphs import GraphFunction
from common.layers import Normalizer, ToFloat32
from common.optim import make_optimizer, set_learning_rate
from common.run import EvaluationHook, Run, prepare_args
from common.runtime import configure_runtime, count_available_cores, require_memory, run_command


@dataclass
class Args(RunArgs):
    algorithm = "ddpg_continuous"
    env_hint = "use ppo_control.py for vectors, else ppo_atari.py or ppo_multimodal.py"
    network_flags = ("hidden_sizes", "twin_critics", "layer_norm", "normalize_obs")
    resume_flags = (*RunArgs.resume_flags, "optimizer")

    preset: Literal["fast", "paper"] = "fast"  # a set of defaults; those shown here are fast's
    env_id: str = (
        "Pendulum-v1"  # a Gymnasium id with bounded Box actions, module:Name or file.py:Name
    )
    total_timesteps: Count = 20_000  # agent steps, summed over all environments
    precision: Precision = "auto"  # of the hidden layers; auto selects bfloat16 where it is faster
    hidden_sizes: tuple[Size, Size] = (128, 128)  # units in the two hidden layers
    normalize_obs: bool = True  # rescale observations to mean 0 and variance 1
    layer_norm: bool = True  # normalise each network's first hidden layer
    num_envs: Size = 4  # parallel environments
    buffer_size: Count = 1_000_000  # the capacity of the replay buffer, in transitions
    learning_starts: Natural = 1_000  # steps with random actions before the first update
    train_frequency: Count = 4  # steps per update of the critic, whatever --num-envs is
    batch_size: Count = 256  # transitions per update
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the hidden layers; the rest get Adam
    learning_rate: Positive = 1e-3  # the critic's learning rate
    actor_learning_rate: Positive = 1e-3  # the actor's learning rate
    gamma: Fraction = 0.99  # the discount factor
    tau: Fraction = 0.05  # how far the target networks move after each update of the actor
    noise: Literal["gaussian", "ou"] = "gaussian"  # ou: Ornstein-Uhlenbeck, correlated in time
    exploration_noise: NonNegative = 0.2  # its standard deviation, in half action ranges
    saturation_coef: NonNegative = 0.1  # the weight of the penalty on a saturated actor
    twin_critics: bool = False  # TD3: learn two critics, and use their minimum
    policy_noise: NonNegative = 0.1  # TD3: noise that smooths the target's action; 0 is off
    noise_clip: NonNegative = 0.5  # TD3: the most that --policy-noise may add
    policy_frequency: Count = 1  # TD3: updates of the critic per update of the actor; 1 is off
    graphs: bool = True  # replay recorded tensor operations; --no-graphs is for debugging

    def get_default_threads(self) -> int:
        """Only large matrix products gain from more threads."""
        is_large = self.batch_size * math.prod(self.hidden_sizes) >= 2**23
        return min(count_available_cores(), 4) if is_large else 1

    def validate_args(self) -> None:
        self.require_switch(self.policy_noise, "--policy-noise", "noise_clip")
        require(
            self.learning_starts < min(self.total_timesteps, self.buffer_size),
            "no update would run; set --learning-starts below --total-timesteps and --buffer-size",
        )


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        total_timesteps=1_000_000,
        hidden_sizes=(400, 300),
        normalize_obs=False,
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

    def __init__(self, envs: AgentVectorEnv, args: Args) -> None:
        super().__init__()
        actions = envs.single_action_space
        require(
            isinstance(actions, Box) and actions.is_bounded(),
            "these actions are not a Box with finite bounds; use ppo_control.py",
        )
        self.normalizer = Normalizer(*envs.obs_shape) if args.normalize_obs else ToFloat32()
        self.actor = Network(envs.obs_shape[0], envs.num_actions, args)
        self.critics = nn.ModuleList(
            Network(envs.obs_shape[0] + envs.num_actions, 1, args)
            for _ in range(2 if args.twin_critics else 1)
        )

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalizer(obs)).tanh()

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

    FORMAT_1_DTYPES = ("int64", "float32", "float32", "float32", "float32", "bool")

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
    next_action = target.act(batch.next_obs)
    if args.policy_noise:
        noise = args.policy_noise * torch.randn_like(next_action)
        next_action = (next_action + noise.clamp(-args.noise_clip, args.noise_clip)).clamp(-1, 1)
    next_value = target.get_q_values(batch.next_obs, next_action).amin(dim=1)
    # Truncation still bootstraps, so the batch does not record it.
    return batch.reward + args.gamma * next_value * ~batch.terminated


def update_critics(
    agent: Agent, target: Agent, optimizer: Optimizer, args: Args, *columns: Tensor
) -> dict[str, Tensor]:
    batch = Batch(*columns)
    agent.normalizer.update_statistics(batch.obs)
    q_values = agent.get_q_values(batch.obs, batch.action)
    loss = (q_values - compute_td_target(target, batch, args)[:, None]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"critic_loss": loss.detach(), "q_values": q_values.detach().mean()}


def update_actor(
    agent: Agent, target: Agent, optimizer: Optimizer, args: Args, obs: Tensor
) -> dict[str, Tensor]:
    """The deterministic policy gradient (Lillicrap et al., equation 6), then a target update."""
    obs = agent.normalizer(obs)
    unsquashed = agent.actor(obs)
    loss = -agent.critics[0](torch.cat([obs, unsquashed.tanh()], dim=1)).mean()
    # A saturated tanh has no gradient, so without this penalty the actor could not recover.
    loss = loss + args.saturation_coef * (unsquashed.abs() - 2).relu().square().mean()
    optimizer.zero_grad()
    loss.backward(inputs=list(agent.actor.parameters()))  # skips the critic's unused gradients
    optimizer.step()
    with torch.no_grad():  # target += tau * (agent - target), for all weights in one call
        torch._foreach_lerp_(list(target.parameters()), list(agent.parameters()), args.tau)
    return {"actor_loss": loss.detach()}


def get_hidden_weights(network: nn.Module) -> list[Tensor]:
    return [weight for name, weight in network.named_parameters() if "head" not in name]


def train(
    args: Args, env_factory: EnvFactory | None = None, on_evaluation: EvaluationHook | None = None
) -> Result:
    args = prepare_args(args, env_factory)
    if args.evaluate:
        return evaluate_checkpoint(args, Agent)
    with configure_runtime(args) as device, make_envs(args, args.num_envs) as envs:
        agent = Agent(envs, args).to(device)
        target = copy.deepcopy(agent)
        target.normalizer = agent.normalizer
        max_steps = args.total_timesteps + args.num_envs
        replay = ReplayBuffer(args.buffer_size, envs.obs_shape[0], envs.num_actions, max_steps)
        require_memory(
            args.batch_size, 64 * envs.obs_shape[0] + 32 * sum(args.hidden_sizes), "--batch-size"
        )
        critic_optimizer = make_optimizer(agent.critics, get_hidden_weights(agent.critics), args)
        actor_optimizer = make_optimizer(agent.actor, get_hidden_weights(agent.actor), args)
        set_learning_rate(actor_optimizer, args.actor_learning_rate)
        act = GraphFunction(torch.no_grad()(agent.act), args, to_numpy=True)
        learn_critics = GraphFunction(
            partial(update_critics, agent, target, critic_optimizer, args), args
        )
        learn_actor = GraphFunction(
            partial(update_actor, agent, target, actor_optimizer, args), args
        )
        parts: dict[str, Any] = dict(
            critic_optimizer=critic_optimizer, actor_optimizer=actor_optimizer
        )

        with Run(args, envs, agent, on_evaluation, replay, target=target, **parts) as run:
            if run.step == 0:  # --init-from has loaded only the agent
                target.load_state_dict(agent.state_dict())
            learning_starts = run.limit_warmup(args.learning_starts)
            rng = np.random.default_rng(run.seed)
            noise, losses = np.zeros((args.num_envs, envs.num_actions)), {}
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                noise = sample_noise(noise, rng, args)
                if run.step < args.learning_starts and not run.init_from:
                    action = rng.uniform(-1, 1, noise.shape)
                else:
                    action = np.clip(act(obs) + noise, -1, 1)
                next_obs, reward, terminated, _, info = envs.step(action)
                replay.add_transitions(obs, action, reward, info["final_obs"], terminated)
                obs = next_obs
                noise[info["was_reset"]] = 0
                run.record_steps(args.num_envs, info["episodes"])

                if len(replay) >= learning_starts:
                    for update_index in run.get_crossed_intervals(args.train_frequency):
                        batch = replay.sample_batch(args.batch_size, rng)
                        losses.update(learn_critics(*batch))
                        if update_index % args.policy_frequency == 0:
                            losses.update(learn_actor(batch[0]))
                        run.log_losses(losses, args.learning_rate)
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

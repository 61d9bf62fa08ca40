"""Soft Actor-Critic (SAC).

As in ddpg_continuous.py, critics learn Q(obs, action) from a replay buffer, and the actor ascends
their gradient. But the actor is a Gaussian, squashed by tanh, and its entropy is added to the
reward. So it explores by itself, and most where the choice of action matters least. The entropy's
weight, the temperature alpha, is learned, so it need not be tuned to the reward's scale.

Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications", arxiv.org/abs/1812.05905.

`paper` has the settings of their table 1. Departures: the first actions are random, the
temperature's loss is linear in log(alpha), output layers start near 0, and --precision auto may use
bfloat16. `fast` follows SimBa (Lee et al. 2025, arxiv.org/abs/2410.09754) in its standardised
observations, LayerNorm, weight decay and higher target entropy, and FlashSAC
(github.com/Holiday-Robot/FlashSAC) in its distributional critics on scaled rewards and its delayed
actor. Its networks are far smaller than theirs, and take few, large steps with the Muon optimiser.

    python sac_continuous.py --env-id HalfCheetah-v5 --total-timesteps 300000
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
from torch.nn import functional as F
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
from common.optim import make_optimizer
from common.run import EvaluationHook, Run, prepare_args
from common.runtime import configure_runtime, count_available_cores, require_memory, run_command

LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
# The distributional critics' support is [-V_MAX, V_MAX]. Rewards are scaled so that the largest
# discounted sum so far is SCALED_MAX_RETURN, which leaves a margin for a better policy.
ATOM_COUNT, V_MAX, SCALED_MAX_RETURN = 51, 5.0, 4.0
RETURN_EPSILON = 1e-20  # avoids a division by 0 before the first reward


@dataclass
class Args(RunArgs):
    algorithm = "sac_continuous"
    env_hint = "use ppo_control.py for vectors, else ppo_atari.py or ppo_multimodal.py"
    network_flags = ("hidden_sizes", "layer_norm", "normalize_obs", "distributional", "alpha")
    resume_flags = (*RunArgs.resume_flags, "optimizer")

    preset: Literal["fast", "paper"] = "fast"  # a set of defaults; those shown here are fast's
    env_id: str = "Pendulum-v1"  # an id with bounded Box actions, module:Name or file.py:Name
    total_timesteps: Count = 20_000  # agent steps, summed over all environments
    precision: Precision = "auto"  # of the hidden layers; auto selects bfloat16 where it is faster
    hidden_sizes: tuple[Size, Size] = (128, 128)  # units in the two hidden layers
    normalize_obs: bool = True  # rescale observations to mean 0 and variance 1
    layer_norm: bool = True  # normalise the hidden layers
    distributional: bool = True  # the critics predict distributions of returns, on scaled rewards
    greedy: bool = True  # evaluate with the mean action instead of sampling
    num_envs: Size = 4  # parallel environments
    buffer_size: Count = 1_000_000  # the capacity of the replay buffer, in transitions
    learning_starts: Natural = 1_000  # steps with random actions before the first update
    train_frequency: Count = 4  # steps per update of the critics, whatever --num-envs is
    batch_size: Count = 256  # transitions per update
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the hidden layers; the rest get Adam
    learning_rate: Positive = 1e-3  # of the critics, the actor and the temperature
    weight_decay: NonNegative = 0.05  # with muon, of the hidden layers' matrices
    gamma: Fraction = 0.99  # the discount factor
    tau: Fraction = 0.05  # how far the target critics move after each update
    alpha: Positive = 0.01  # the initial temperature: the weight of the entropy
    target_entropy: float = -0.5  # per action dimension; the temperature is tuned to keep it
    policy_frequency: Count = 2  # updates of the critics per update of the actor
    graphs: bool = True  # replay recorded tensor operations; --no-graphs is for debugging

    def get_default_threads(self) -> int:
        """Only large matrix products gain from more threads."""
        is_large = self.batch_size * math.prod(self.hidden_sizes) >= 2**23
        return min(count_available_cores(), 4) if is_large else 1

    def validate_args(self) -> None:
        self.require_switch(self.optimizer == "muon", "--optimizer muon", "weight_decay")
        require(
            self.target_entropy < math.log(2),
            "--target-entropy must be below 0.69, the entropy of a uniform action in [-1, 1]",
        )
        require(
            self.learning_starts < min(self.total_timesteps, self.buffer_size),
            "no update would run; set --learning-starts below --total-timesteps and --buffer-size",
        )


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        total_timesteps=1_000_000,
        hidden_sizes=(256, 256),
        normalize_obs=False,
        layer_norm=False,
        distributional=False,
        num_envs=1,
        train_frequency=1,
        policy_frequency=1,
        optimizer="adam",
        learning_rate=3e-4,
        weight_decay=0.0,
        tau=0.005,
        alpha=1.0,
        target_entropy=-1.0,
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
        self.first_norm = nn.LayerNorm(first) if args.layer_norm else nn.Identity()
        self.second = nn.Linear(first, second)
        self.second_norm = nn.LayerNorm(second) if args.layer_norm else nn.Identity()
        self.head = nn.Linear(second, outputs)
        nn.init.uniform_(self.head.weight, -3e-3, 3e-3)  # start with outputs near 0
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first_norm(self.first(inputs)).relu_()
        with torch.autocast(inputs.device.type, torch.bfloat16, self.use_bfloat16):
            hidden = self.second(hidden)
        return self.head(self.second_norm(hidden.float()).relu_())


def squash_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """From (B, A) each to the action tanh(mean + std * noise), and its log-density (B,).

    Haarnoja et al., appendix C: tanh compresses the density by its derivative, 1 - tanh(u)^2.
    """
    unsquashed = mean + log_std.exp() * noise
    gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    # Equal to log(1 - tanh(u)^2), which itself would be -inf in float32 from |u| = 9.
    log_derivative = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
    return unsquashed.tanh(), (gaussian_log_prob - log_derivative).sum(dim=1)


class Agent(nn.Module):
    """Actions lie in [-1, 1]; the vector env rescales them to the action space's bounds.

    Log-densities are in those units too, so --target-entropy does not depend on the bounds.
    """

    support: Tensor  # the return that each atom stands for
    max_return: Tensor  # the largest absolute discounted sum of rewards so far

    def __init__(self, envs: AgentVectorEnv, args: Args) -> None:
        super().__init__()
        actions = envs.single_action_space
        require(
            isinstance(actions, Box) and actions.is_bounded(),
            "these actions are not a Box with finite bounds; use ppo_control.py",
        )
        self.greedy = args.greedy
        self.normalizer = Normalizer(*envs.obs_shape) if args.normalize_obs else ToFloat32()
        self.actor = Network(envs.obs_shape[0], 2 * envs.num_actions, args)
        sizes = envs.obs_shape[0] + envs.num_actions, ATOM_COUNT if args.distributional else 1
        self.critics = nn.ModuleList(Network(*sizes, args) for _ in range(2))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.register_buffer("support", torch.linspace(-V_MAX, V_MAX, ATOM_COUNT), persistent=False)
        self.register_buffer("max_return", torch.tensor(RETURN_EPSILON))

    def rsample_action(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """From normalised observations to an action that gradients flow through, and log_prob."""
        mean, log_std = self.actor(inputs).chunk(2, dim=1)
        log_std = log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
        return squash_gaussian(mean, log_std, torch.randn_like(mean))

    def get_q_values(self, outputs: Tensor) -> Tensor:
        """From the critics' outputs (2, B, atoms or 1) to (2, B)."""
        return outputs.softmax(2) @ self.support if outputs.shape[2] > 1 else outputs.squeeze(2)

    @torch.no_grad()
    def sample_action(self, obs: Tensor) -> Tensor:
        return self.rsample_action(self.normalizer(obs))[0]

    def act(self, obs: Tensor) -> Tensor:
        if not self.greedy:
            return self.sample_action(obs)
        return self.actor(self.normalizer(obs)).chunk(2, dim=1)[0].tanh()


def apply_critics(critics: nn.ModuleList, inputs: Tensor, action: Tensor) -> Tensor:
    """From normalised observations (B, D) and actions (B, A) to (2, B, atoms or 1)."""
    inputs = torch.cat([inputs, action], dim=1)
    return torch.stack([critic(inputs) for critic in critics])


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


def project_distribution(
    probs: Tensor, returns: Tensor, discount: Tensor, support: Tensor
) -> Tensor:
    """Bellemare et al. (2017), algorithm 1: shift each atom, and split it between neighbours."""
    moved = returns[:, None] + discount[:, None] * support  # (B, atoms)
    last = len(support) - 1
    position = ((moved - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    below = position.floor().clamp(max=last - 1)  # so that an exact hit also keeps its whole mass
    upper_share = probs * (position - below)
    projected = torch.zeros_like(probs).scatter_add_(1, below.long(), probs - upper_share)
    return projected.scatter_add_(1, below.long() + 1, upper_share)


@torch.no_grad()
def compute_td_target(agent: Agent, target: nn.ModuleList, batch: Batch, args: Args) -> Tensor:
    """Equations 3 and 5: the next state is worth the lower Q-value plus the policy's entropy.

    Returns (B,) or, with --distributional, probabilities (B, atoms).
    """
    next_inputs = agent.normalizer(batch.next_obs)
    next_action, log_prob = agent.rsample_action(next_inputs)
    outputs = apply_critics(target, next_inputs, next_action)
    q_values = agent.get_q_values(outputs)
    # Truncation still bootstraps, so the batch does not record it.
    discount = args.gamma * ~batch.terminated
    entropy_bonus = -discount * agent.log_alpha.exp() * log_prob
    if not args.distributional:
        return batch.reward + entropy_bonus + discount * q_values.amin(dim=0)
    reward = batch.reward / agent.max_return * SCALED_MAX_RETURN
    probs = torch.where((q_values[0] < q_values[1])[:, None], outputs[0], outputs[1]).softmax(1)
    return project_distribution(probs, reward + entropy_bonus, discount, agent.support)


def update_critics(
    agent: Agent, target: nn.ModuleList, optimizer: Optimizer, args: Args, *columns: Tensor
) -> dict[str, Tensor]:
    batch = Batch(*columns)
    agent.normalizer.update_statistics(batch.obs)
    outputs = apply_critics(agent.critics, agent.normalizer(batch.obs), batch.action)
    td_target = compute_td_target(agent, target, batch, args)
    if args.distributional:  # a cross-entropy
        loss = -(td_target * outputs.log_softmax(2)).sum(2).mean()
    else:
        loss = (outputs.squeeze(2) - td_target).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():  # target += tau * (critics - target), for all weights in one call
        torch._foreach_lerp_(list(target.parameters()), list(agent.critics.parameters()), args.tau)
    return {"critic_loss": loss.detach()}


def update_actor(agent: Agent, optimizer: Optimizer, args: Args, obs: Tensor) -> dict[str, Tensor]:
    """Equation 7 for the actor, and equation 18 for the temperature."""
    inputs, alpha = agent.normalizer(obs), agent.log_alpha.detach().exp()
    action, log_prob = agent.rsample_action(inputs)
    q_values = agent.get_q_values(apply_critics(agent.critics, inputs, action))
    loss = (alpha * log_prob - q_values.amin(dim=0)).mean()
    entropy = -log_prob.detach().mean()
    # The temperature falls while the entropy is above its target, and rises while it is below.
    alpha_loss = agent.log_alpha * (entropy - args.target_entropy * action.shape[1])
    optimizer.zero_grad()
    # `inputs` skips the critics' unused gradients.
    (loss + alpha_loss).backward(inputs=[*agent.actor.parameters(), agent.log_alpha])
    optimizer.step()
    scale = agent.max_return / SCALED_MAX_RETURN if args.distributional else 1
    diagnostics = {"q_values": scale * q_values.detach().mean(), "entropy": entropy, "alpha": alpha}
    return {"actor_loss": loss.detach()} | diagnostics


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
        target = copy.deepcopy(agent.critics)
        max_steps = args.total_timesteps + args.num_envs
        replay = ReplayBuffer(args.buffer_size, envs.obs_shape[0], envs.num_actions, max_steps)
        require_memory(
            args.batch_size, 64 * envs.obs_shape[0] + 32 * sum(args.hidden_sizes), "--batch-size"
        )
        critic_optimizer = make_optimizer(agent.critics, get_hidden_weights(agent.critics), args)
        actor_weights = nn.ParameterList([*agent.actor.parameters(), agent.log_alpha])
        actor_optimizer = make_optimizer(actor_weights, get_hidden_weights(agent.actor), args)
        act = GraphFunction(agent.sample_action, args, to_numpy=True)
        learn_critics = GraphFunction(
            partial(update_critics, agent, target, critic_optimizer, args), args
        )
        learn_actor = GraphFunction(partial(update_actor, agent, actor_optimizer, args), args)
        parts: dict[str, Any] = dict(
            critic_optimizer=critic_optimizer, actor_optimizer=actor_optimizer
        )

        with Run(args, envs, agent, on_evaluation, replay, target=target, **parts) as run:
            if run.step == 0:  # --init-from has loaded only the agent
                target.load_state_dict(agent.critics.state_dict())
                if run.is_new_env:  # its rewards may be far smaller
                    agent.max_return.fill_(RETURN_EPSILON)
            learning_starts = run.limit_warmup(args.learning_starts)
            rng, losses = np.random.default_rng(run.seed), {}
            running_return = np.zeros(args.num_envs)
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                if run.step < args.learning_starts and not run.init_from:
                    action = rng.uniform(-1, 1, (args.num_envs, envs.num_actions))
                else:
                    action = act(obs)
                next_obs, reward, terminated, _, info = envs.step(action)
                replay.add_transitions(obs, action, reward, info["final_obs"], terminated)
                obs = next_obs
                # The sum continues across a truncation, as the critics' targets do.
                running_return = args.gamma * running_return + reward
                agent.max_return.clamp_(min=np.abs(running_return).max())
                running_return *= ~terminated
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

"""Soft Actor-Critic (SAC).

As in ddpg_continuous.py, critics learn Q(obs, action) from a replay buffer, and the actor ascends
their gradient. But the actor is a Gaussian, squashed by tanh, and its entropy is added to the
reward. So it explores by itself, and most where the choice of action matters least. The entropy's
weight, the temperature alpha, is learned, so it need not be tuned to the reward's scale.

Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications", arxiv.org/abs/1812.05905.

`paper` has the settings of their table 1. Departures: the first actions are random, the
temperature's loss is linear in log(alpha), output layers start near 0, and --precision auto may use
bfloat16. `fast` follows SimBa (Lee et al. 2025, arxiv.org/abs/2410.09754) in its standardised
observations, LayerNorm and weight decay, and FlashSAC (github.com/Holiday-Robot/FlashSAC) in its
distributional critics on scaled rewards and its delayed actor. Its small networks take few, large
steps with the Muon optimiser. A long warm-up and a high initial entropy keep it from a poor gait.

    python sac_continuous.py --env-id HalfCheetah-v5 --total-timesteps 300000
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.nn import functional as F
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
    require,
    require_actions,
    require_memory,
    run_command,
)

LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
# The distributional critics' support is [-V_MAX, V_MAX]. Rewards are scaled so that the largest
# discounted sum so far is SCALED_MAX_RETURN, which leaves a margin for a better policy.
V_MAX, SCALED_MAX_RETURN = 5.0, 4.0
Losses = dict[str, Tensor]


@dataclass
class Args(RunArgs):
    algorithm = "sac_continuous"
    network_flags = (*RunArgs.network_flags, "hidden_sizes", "layer_norm", "normalize_obs")
    network_flags += ("distributional", "n_atoms", "alpha")
    resume_flags = (*RunArgs.resume_flags, "optimizer")

    preset: Literal["fast", "paper"] = "fast"  # a set of defaults; those shown here are fast's
    env_id: str = "Pendulum-v1"  # an id with bounded Box actions, module:Name or file.py:Name
    total_timesteps: Count = 20_000  # agent steps, summed over all environments
    precision: Precision = "auto"  # of the hidden layers; auto selects bfloat16 where it is faster
    hidden_sizes: tuple[Size, Size] = (128, 128)  # units in the two hidden layers
    normalize_obs: bool = True  # rescale observations to mean 0 and variance 1
    layer_norm: bool = True  # normalise the hidden layers
    distributional: bool = True  # the critics predict distributions of returns, on scaled rewards
    n_atoms: Size = 101  # the number of returns in their support
    greedy: bool = True  # evaluate with the mean action instead of sampling
    num_envs: Size = 4  # parallel environments
    buffer_size: Count = 1_000_000  # the capacity of the replay buffer, in transitions
    learning_starts: Natural = 10_000  # random steps; by default at most 10% of the budget
    train_frequency: Count = 4  # steps per update of the critics, whatever --num-envs is
    batch_size: Count = 256  # transitions per update
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the hidden layers; the rest get Adam
    learning_rate: Positive = 1e-3  # of the critics, the actor and the temperature
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    weight_decay: NonNegative = 0.05  # with muon, of the hidden layers' matrices
    gamma: Fraction = 0.99  # the discount factor
    tau: Fraction = 0.1  # how far the target critics move after each update
    alpha: Positive = 0.01  # the initial temperature: the weight of the entropy
    target_entropy: float = -1.0  # per action dimension; the temperature is tuned to keep it
    anneal_entropy: bool = True  # start the target at 0; --target-entropy makes the default False
    policy_frequency: Count = 2  # updates of the critics per update of the actor
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    def get_defaults(self) -> dict[str, Any]:
        return {"anneal_entropy": False} if self.is_explicit("target_entropy") else {}

    def validate_args(self) -> None:
        self.reject_inactive_flags(self.distributional, "--distributional", "n_atoms")
        require(self.n_atoms > 1, "--n-atoms must be 2 or more")
        self.reject_inactive_flags(self.optimizer == "muon", "--optimizer muon", "weight_decay")
        message = "--target-entropy must be below 0.69, the entropy of a uniform action in [-1, 1]"
        require(self.target_entropy < math.log(2), message)


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        total_timesteps=1_000_000,
        hidden_sizes=(256, 256),
        normalize_obs=False,
        layer_norm=False,
        distributional=False,
        num_envs=1,
        learning_starts=1_000,
        train_frequency=1,
        policy_frequency=1,
        optimizer="adam",
        learning_rate=3e-4,
        anneal_lr=False,
        weight_decay=0.0,
        tau=0.005,
        alpha=1.0,
        target_entropy=-1.0,
        anneal_entropy=False,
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
        if args.layer_norm:  # with a small bias, LayerNorm would discard the input's magnitude
            nn.init.uniform_(self.first.bias, -1, 1)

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

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        require_actions(envs.single_action_space, Box)
        obs_size = flatdim(envs.single_observation_space)
        action_size = flatdim(envs.single_action_space)
        self.action_scaler = ActionScaler(envs.single_action_space)
        self.greedy = args.greedy
        self.normalizer = Normalizer(obs_size) if args.normalize_obs else ToFloat32()
        self.actor = Network(obs_size, 2 * action_size, args)
        sizes = obs_size + action_size, args.n_atoms if args.distributional else 1
        self.critics = nn.ModuleList(Network(*sizes, args) for _ in range(2))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.register_buffer("support", torch.linspace(-V_MAX, V_MAX, sizes[1]), persistent=False)

    def rsample_action(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """From normalised observations to an action that gradients flow through, and log_prob."""
        mean, log_std = self.actor(inputs).chunk(2, dim=1)
        log_std = log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
        return squash_gaussian(mean, log_std, torch.randn_like(mean))

    def get_q_values(self, outputs: Tensor) -> Tensor:
        """From the critics' outputs (2, B, atoms or 1) to (2, B)."""
        return outputs.softmax(2) @ self.support if outputs.shape[2] > 1 else outputs.squeeze(2)

    @compile_if_enabled
    def sample_action(self, obs: Tensor) -> Tensor:
        return self.rsample_action(self.normalizer(obs))[0]

    def act(self, obs: Tensor) -> Tensor:
        """For evaluation."""
        inputs = self.normalizer(obs)
        if self.greedy:
            return self.action_scaler(self.actor(inputs).chunk(2, dim=1)[0].tanh())
        return self.action_scaler(self.rsample_action(inputs)[0])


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
    probs = torch.where((q_values[0] < q_values[1])[:, None], outputs[0], outputs[1]).softmax(1)
    return project_distribution(probs, batch.reward + entropy_bonus, discount, agent.support)


@compile_if_enabled
def compute_critic_loss(agent: Agent, target: nn.ModuleList, batch: Batch, args: Args) -> Tensor:
    outputs = apply_critics(agent.critics, agent.normalizer(batch.obs), batch.action)
    td_target = compute_td_target(agent, target, batch, args)
    if args.distributional:  # a cross-entropy
        return -(td_target * outputs.log_softmax(2)).sum(2).mean()
    return (outputs.squeeze(2) - td_target).square().mean()


@compile_if_enabled
def compute_actor_loss(agent: Agent, obs: Tensor, target_entropy: float) -> tuple[Tensor, Losses]:
    """Equation 7 for the actor plus equation 18 for the temperature, and diagnostics."""
    inputs, alpha = agent.normalizer(obs), agent.log_alpha.detach().exp()
    action, log_prob = agent.rsample_action(inputs)
    q_values = agent.get_q_values(apply_critics(agent.critics, inputs, action))
    loss = (alpha * log_prob - q_values.amin(dim=0)).mean()
    entropy = -log_prob.detach().mean()
    # The temperature falls while the entropy is above its target, and rises while it is below.
    alpha_loss = agent.log_alpha * (entropy - target_entropy * action.shape[1])
    diagnostics = {"q_values": q_values.detach().mean(), "entropy": entropy, "alpha": alpha}
    return loss + alpha_loss, diagnostics | {"actor_loss": loss.detach()}


def update_critics(
    agent: Agent, target: nn.ModuleList, optimizer: Optimizer, batch: Batch, args: Args
) -> Losses:
    agent.normalizer.update_statistics(batch.obs)
    loss = compute_critic_loss(agent, target, batch, args)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # target += tau * (critics - target), for all weights in one call
    get_ema_multi_avg_fn(1 - args.tau)([*target.parameters()], [*agent.critics.parameters()], None)
    return {"critic_loss": loss.detach()}


def update_actor(agent: Agent, optimizer: Optimizer, obs: Tensor, target_entropy: float) -> Losses:
    loss, diagnostics = compute_actor_loss(agent, obs, target_entropy)
    optimizer.zero_grad()
    # `inputs` skips the critics' unused gradients.
    weights = [x for x in (*agent.actor.parameters(), agent.log_alpha) if x.requires_grad]
    loss.backward(inputs=weights or None)
    optimizer.step()
    return diagnostics


def make_optimizer(network: nn.Module, args: Args, *other_weights: Tensor) -> Optimizer:
    weights = [*network.parameters(), *other_weights]
    if args.optimizer == "adam":
        return torch.optim.Adam(weights, args.learning_rate, fused=True)
    hidden = [weight for name, weight in network.named_parameters() if "head" not in name]
    return Muon(weights, hidden, args.learning_rate, 1e-8, args.weight_decay, args.precision)


def apply_schedules(run: Run, optimizers: list[Optimizer], args: Args) -> float:
    """Sets the learning rates, and returns the target entropy."""
    for optimizer in optimizers if args.anneal_lr else ():
        optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
    return args.target_entropy * (1 - run.remaining_fraction if args.anneal_entropy else 1)


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent = Agent(envs, args).to(args.device)
        target = copy.deepcopy(agent.critics)
        sizes = flatdim(envs.single_observation_space), flatdim(envs.single_action_space)
        replay = ReplayBuffer(args.buffer_size, *sizes, args.total_timesteps + args.num_envs)
        critic_optimizer = make_optimizer(agent.critics, args)
        actor_optimizer = make_optimizer(agent.actor, args, agent.log_alpha)
        reward_scaler = RewardScaler(args.num_envs, args.gamma)
        stateful: dict[str, Any] = dict(target=target, reward_scaler=reward_scaler)
        stateful.update(critic_optimizer=critic_optimizer, actor_optimizer=actor_optimizer)

        with Run(args, envs, agent, on_evaluation, replay, **stateful) as run:
            if run.step == 0:  # --init-from has not loaded the target
                target.load_state_dict(agent.critics.state_dict())
            learning_starts = run.limit_warmup(args.learning_starts)
            rng = np.random.default_rng(run.seed)
            losses: Losses = {}
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                if run.is_new_env and run.step < args.learning_starts:
                    action = rng.uniform(-1, 1, (args.num_envs, sizes[1]))
                else:
                    with torch.no_grad():
                        inputs = torch.as_tensor(obs, device=args.device)
                        action = agent.sample_action(inputs).cpu().numpy()
                next_obs, reward, terminated, _, info = envs.step(action)
                replay.add_transitions(obs, action, reward, info["final_obs"], terminated)
                obs = next_obs
                # The sum continues across a truncation, as the critics' targets do.
                reward_scaler.update_statistics(reward, terminated)
                run.record_steps(args.num_envs, info["episodes"])

                if len(replay) >= learning_starts:
                    entropy = apply_schedules(run, [critic_optimizer, actor_optimizer], args)
                    max_return = reward_scaler.max_abs_return
                    scale = max_return / SCALED_MAX_RETURN if args.distributional else 1
                    for update_index in run.get_crossed_intervals(args.train_frequency):
                        columns = replay.sample_batch(args.batch_size, rng)
                        batch = Batch(*(torch.as_tensor(x, device=args.device) for x in columns))
                        batch = batch._replace(reward=batch.reward / scale)
                        losses |= update_critics(agent, target, critic_optimizer, batch, args)
                        if update_index % args.policy_frequency == 0:
                            losses |= update_actor(agent, actor_optimizer, batch.obs, entropy)
                            losses["q_values"] *= scale  # in the environment's units
                        run.log_losses(losses, critic_optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

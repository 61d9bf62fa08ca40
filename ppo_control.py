"""Proximal Policy Optimization (PPO) on state vectors: any action space, optional memory.

The algorithm is that of ppo_atari.py, with three additions. State vectors come in any units, so
observations and rewards are rescaled by running statistics. Actions may be continuous, so the
policy may be a Gaussian or a Beta. And the state may be partially observed, so --memory adds a GRU,
trained by truncated backpropagation through time.

Schulman et al. (2017), "Proximal Policy Optimization Algorithms", arxiv.org/abs/1707.06347. The
Beta policy is from Chou et al. (2017), proceedings.mlr.press/v70/chou17a.

`paper` follows table 3 and section 6.1 of Schulman et al. From the authors' ppo2 (openai/baselines)
it adds observation and reward normalisation, orthogonal initialisation, per-minibatch advantage
normalisation, gradient clipping, learning rate annealing and Adam epsilon 1e-5. As in
Stable-Baselines3, the value loss is unclipped with weight 0.5 (ppo2: clipped, 0.25) and values are
bootstrapped at truncation. Unlike ppo2, normalisation statistics are updated once per rollout, and
rewards are divided by sqrt(variance + (mean / 10) ** 2) of the returns. `fast` has shorter
rollouts and less initial noise, and takes fewer, larger steps with ppo_atari.py's Muon optimiser.

    python ppo_control.py --env-id LunarLander-v3 --total-timesteps 1000000
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Space, flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.distributions import Beta, Distribution, Normal
from torch.optim import Optimizer

from common import (
    ActionScaler,
    Count,
    Fraction,
    Muon,
    NonNegative,
    Positive,
    Result,
    RewardScaler,
    Run,
    RunArgs,
    Size,
    ToFloat32,
    apply_action_mask,
    compile_if_enabled,
    evaluate_checkpoint,
    get_choice_sizes,
    init_orthogonal,
    make_normalizer,
    parse_args,
    prepare_run,
    require,
    require_even_minibatches,
    run_command,
    unroll_gru,
)


@dataclass
class Args(RunArgs):
    algorithm = "ppo_control"
    supports_action_masks = True
    network_flags = ("hidden_size", "distribution", "memory", "normalize_obs", "initial_std")
    resume_flags = (*RunArgs.resume_flags, "optimizer")

    preset: Literal["fast", "paper"] = "fast"  # a set of defaults; those shown here are fast's
    env_id: str = "Acrobot-v1"  # a Gymnasium id, module:Name or file.py:Name
    total_timesteps: Count = 200_000  # agent steps, summed over all environments
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    hidden_size: Size = 64  # units in each hidden layer, and in the memory
    distribution: Literal["gaussian", "beta"] = "gaussian"  # for Box actions; beta needs bounds
    initial_std: Positive | None = None  # of the Gaussian; None: 1 / sqrt(the number of controls)
    memory: bool = False  # add a GRU, for partially observed states
    bptt_steps: Count = 16  # with --memory, the sequence length for backpropagation
    normalize_obs: bool = True  # rescale observations to mean 0 and variance 1
    normalize_reward: bool = True  # rescale rewards so that returns have variance 1
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the hidden layers; the rest get Adam
    num_envs: Size = 16  # parallel environments
    num_steps: Count = 64  # steps per environment between updates
    num_minibatches: Count = 2  # gradient steps per epoch
    update_epochs: Count = 6  # epochs over each rollout
    learning_rate: Positive = 1.5e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    gamma: Fraction = 0.99  # the discount factor
    gae_lambda: Fraction = 0.95  # 0 gives one-step TD advantages, 1 Monte Carlo ones
    clip_coef: Positive = 0.3  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # also clip the change in the values
    ent_coef: NonNegative | None = None  # the entropy bonus's weight; None: 0 for a Box, else 0.01
    vf_coef: NonNegative = 0.5  # the weight of the squared value error; CleanRL's is halved
    max_grad_norm: Positive = 0.5  # the gradient's norm is clipped to this
    target_kl: Positive | None = 0.02  # skip an update's remaining epochs once the KL exceeds this
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    @property
    def sequence_length(self) -> int:
        return self.bptt_steps if self.memory else 1

    def validate_args(self) -> None:
        self.reject_inactive_flags(self.memory, "--memory", "bptt_steps")
        length = self.sequence_length
        require(self.num_steps % length == 0, "--num-steps must be a multiple of --bptt-steps")
        require_even_minibatches(self.num_envs * self.num_steps, self.num_minibatches, length)


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        total_timesteps=1_000_000,
        hidden_size=64,
        initial_std=1.0,
        optimizer="adam",
        num_envs=1,
        num_steps=2048,
        num_minibatches=32,
        update_epochs=10,
        learning_rate=3e-4,
        gamma=0.99,
        gae_lambda=0.95,
        clip_coef=0.2,
        ent_coef=0.0,
        target_kl=None,
    )
}
Args.presets = PRESETS


class FastCategorical:
    """torch's Categorical in a third of the tensor operations, whose overhead dominates here."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = logits.log_softmax(-1)

    @property
    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def sample(self) -> Tensor:
        """The Gumbel-max trick."""
        return (self.log_probs - torch.empty_like(self.log_probs).exponential_().log_()).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_probs.gather(-1, value.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


Policy = FastCategorical | Distribution


class CategoricalHead(nn.Module):
    """One choice for each entry of `counts`. A Discrete space has a single entry."""

    padding: Tensor
    mask_index: Tensor  # of each output in the action mask, which has no padding

    def __init__(self, counts: np.ndarray) -> None:
        super().__init__()
        # Choices with fewer options than the largest are padded with impossible ones.
        is_padding = torch.arange(counts.max()) >= torch.tensor(counts)[:, None]
        self.register_buffer("padding", -1e9 * is_padding)
        mask_index = (~is_padding).flatten().cumsum(0) - 1
        self.register_buffer("mask_index", mask_index, persistent=False)
        self.size = is_padding.numel()

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> FastCategorical:
        if action_mask is not None and action_mask.shape[-1]:
            outputs = apply_action_mask(outputs, action_mask[..., self.mask_index])
        return FastCategorical(
            outputs.view(*outputs.shape[:-1], *self.padding.shape) + self.padding
        )


class GaussianHead(nn.Module):
    """The network outputs the means. The standard deviations are state-independent parameters."""

    def __init__(self, actions: int, std: float | None = None) -> None:
        super().__init__()
        self.size = actions
        self.log_std = nn.Parameter(torch.full((actions,), std or actions**-0.5).float().log())

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Distribution:
        return Normal(outputs, self.log_std.exp())


class BetaHead(nn.Module):
    """Unlike a Gaussian, a Beta has no probability mass outside its support, [0, 1]."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.size = 2 * actions

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Distribution:
        alpha, beta = (1 + nn.functional.softplus(outputs)).chunk(2, dim=-1)  # above 1: unimodal
        return Beta(alpha, beta)


def make_head(actions: Space, args: Args) -> CategoricalHead | GaussianHead | BetaHead:
    is_gaussian = isinstance(actions, Box) and args.distribution == "gaussian"
    args.reject_inactive_flags(is_gaussian, "Box actions and a Gaussian", "initial_std")
    if args.distribution == "beta":
        bounded = isinstance(actions, Box) and actions.is_bounded()
        require(bounded, "--distribution beta needs Box actions with finite bounds; drop that flag")
        return BetaHead(flatdim(actions))
    if is_gaussian:
        return GaussianHead(flatdim(actions), args.initial_std)
    return CategoricalHead(np.array(get_choice_sizes(actions)))


def make_mlp(inputs: int, hidden: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain], strict=True):
        init_orthogonal(layer, gain)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    """An actor and a critic that share nothing but the memory, which both of them train."""

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        inputs = flatdim(envs.single_observation_space)
        self.greedy = args.greedy
        self.memory_size = args.hidden_size if args.memory else 0
        self.memory: Tensor | None = None  # the recurrent state of `act`
        self.normalizer = make_normalizer(envs) if args.normalize_obs else ToFloat32()
        self.gru = nn.GRUCell(inputs, self.memory_size) if args.memory else None
        self.head = make_head(envs.single_action_space, args)
        self.action_scaler = ActionScaler(envs.single_action_space)
        self.actor = make_mlp(inputs + self.memory_size, args.hidden_size, self.head.size, 0.01)
        self.critic = make_mlp(inputs + self.memory_size, args.hidden_size, 1, 1.0)

    def step_memory(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """From normalised obs (B, D) and memory (B, M) to features (B, D + M) and new memory."""
        if self.gru is None:
            return obs, memory
        memory = self.gru(obs, memory)
        return torch.cat([obs, memory], dim=1), memory

    def unroll_memory(self, obs: Tensor, memory: Tensor, was_reset: Tensor) -> Tensor:
        """The features (B, L, D + M) of sequences of obs (B, L, D), from their initial memory."""
        if self.gru is None:
            return obs
        return torch.cat([obs, unroll_gru(self.gru, obs, memory, was_reset)], dim=2)

    def get_policy(self, features: Tensor, action_mask: Tensor | None = None) -> Policy:
        """One independent distribution for each part of the action: sum their log-probabilities."""
        return self.head(self.actor(features), action_mask)

    def get_value(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(-1)

    def scale_action(self, action: Any) -> Any:
        """The envs take controls in [-1, 1]."""
        return 2 * action - 1 if isinstance(self.head, BetaHead) else action

    @compile_if_enabled
    def sample_action(
        self, obs: Tensor, memory: Tensor, action_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        features, memory = self.step_memory(self.normalizer(obs), memory)
        return self.get_policy(features, action_mask).sample(), memory

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """For evaluation. With --memory, set `self.memory = None` before each episode."""
        if self.memory is None:
            self.memory = torch.zeros(len(obs), self.memory_size, device=obs.device)
        features, self.memory = self.step_memory(self.normalizer(obs), self.memory)
        policy = self.get_policy(features, action_mask)
        action = policy.mode if self.greedy else policy.sample()
        return self.action_scaler(self.scale_action(action))


class Rollout(NamedTuple):
    """All fields are (T, N, ...)."""

    obs: Tensor
    memory: Tensor  # before obs
    action_mask: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # what the action led to, before any reset
    terminated: Tensor
    truncated: Tensor


class Batch(NamedTuple):
    """B sequences of L steps. Without memory, L is 1."""

    obs: Tensor  # (B, L, D) normalised
    memory: Tensor  # (B, M) before the sequence
    was_reset: Tensor  # (B, L) where the step ended an episode
    action_mask: Tensor  # (B, L, options) bool, or (B, L, 0) if the environment has no masks
    action: Tensor  # (B, L, A)
    log_prob: Tensor  # (B, L) under the policy that collected the rollout
    value: Tensor  # (B, L) as estimated before the update
    advantage: Tensor  # (B, L)


def compute_gae(
    reward: np.ndarray,  # (T, N), like all the others
    value: np.ndarray,
    next_value: np.ndarray,  # of the observation that the action led to, before any reset
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Generalised advantage estimation: equations 11 and 12 of the paper."""
    # Truncation stops the recursion but still bootstraps; only termination masks next_value.
    advantage = reward + gamma * next_value * ~terminated - value
    decay = gamma * gae_lambda * ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def compute_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Equation 7, negated: moving the ratio further than `clip` from 1 does not lower the loss."""
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped_ratio * advantage).mean()


def compute_value_loss(
    value: Tensor, old_value: Tensor, target: Tensor, clip: float | None
) -> Tensor:
    """The squared error of equation 9; with `clip`, the maximum of it and its clipped form."""
    error = (value - target).square()
    if clip is not None:
        clipped_value = old_value + (value - old_value).clamp(-clip, clip)
        error = torch.max(error, (clipped_value - target).square())
    return error.mean()


@compile_if_enabled
def compute_ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Equation 9, negated, and its diagnostics."""
    clip = args.clip_coef
    features = agent.unroll_memory(batch.obs, batch.memory, batch.was_reset)
    policy, value = agent.get_policy(features, batch.action_mask), agent.get_value(features)
    log_ratio = policy.log_prob(batch.action).sum(-1) - batch.log_prob
    ratio = log_ratio.exp()
    # Standardised, so that the reward scale does not set the step size.
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    target = batch.value + batch.advantage  # the lambda-return

    policy_loss = compute_policy_loss(ratio, advantage, clip)
    value_loss = compute_value_loss(value, batch.value, target, clip if args.clip_vloss else None)
    entropy = policy.entropy().sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss - (args.ent_coef or 0) * entropy
    return loss, {
        "policy_loss": policy_loss.detach(),
        "value_loss": value_loss.detach(),
        "entropy": entropy.detach(),
        "approx_kl": (ratio - 1 - log_ratio).mean().detach(),
        "clipfrac": ((ratio - 1).abs() > clip).float().mean(),
    }


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: VectorEnv, inputs: tuple[np.ndarray, ...], run: Run, args: Args
) -> tuple[Rollout, tuple[np.ndarray, ...]]:
    """Collects `num_steps` transitions per env. `inputs` are obs, memory and action_mask."""
    steps = []
    for _ in range(args.num_steps):
        tensors = (torch.as_tensor(array, device=args.device) for array in inputs)
        action, memory = (x.cpu().numpy() for x in agent.sample_action(*tensors))
        obs, reward, terminated, truncated, info = envs.step(agent.scale_action(action))
        steps.append((*inputs, action, reward, info["final_obs"], terminated, truncated))
        inputs = obs, memory * ~info["was_reset"][:, None], info["action_mask"]
        run.record_steps(args.num_envs, info["episodes"])
    columns = (torch.as_tensor(np.array(x), device=args.device) for x in zip(*steps, strict=True))
    return Rollout(*columns), inputs


@torch.no_grad()
def prepare_batch(agent: Agent, reward_scaler: RewardScaler, rollout: Rollout, args: Args) -> Batch:
    """Adds values, log-probabilities and advantages: cheaper in one batch than step by step."""
    shape = rollout.reward.shape
    was_reset = rollout.terminated | rollout.truncated
    obs = agent.normalizer(rollout.obs)
    features, memory = agent.step_memory(obs.flatten(0, 1), rollout.memory.flatten(0, 1))
    next_features, _ = agent.step_memory(agent.normalizer(rollout.next_obs).flatten(0, 1), memory)
    policy = agent.get_policy(features.unflatten(0, shape), rollout.action_mask)
    log_prob = policy.log_prob(rollout.action).sum(-1)
    value, next_value = (agent.get_value(x).view(shape) for x in (features, next_features))
    reward = rollout.reward.cpu().numpy()
    if args.normalize_reward:
        reward = reward_scaler.normalize_reward(reward, was_reset.cpu().numpy())
    values = value.cpu().numpy(), next_value.cpu().numpy()
    ends = rollout.terminated.cpu().numpy(), rollout.truncated.cpu().numpy()
    advantage = value.new_tensor(compute_gae(reward, *values, *ends, args.gamma, args.gae_lambda))

    length = args.sequence_length
    actions = rollout.action_mask, rollout.action
    columns = (obs, rollout.memory, was_reset, *actions, log_prob, value, advantage)
    # (T, N, ...) becomes (N * T / L, L, ...), so each sequence stays within one environment.
    batch = Batch(*(x.transpose(0, 1).flatten(0, 1).unflatten(0, (-1, length)) for x in columns))
    return batch._replace(memory=batch.memory[:, 0])


def update_agent(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, Any]:
    """Runs the epochs in shuffled minibatches. Returns the last epoch's mean diagnostics."""
    for _ in range(args.update_epochs):
        order, results = torch.randperm(len(batch.obs), device=args.device), []
        columns = (column.index_select(0, order).chunk(args.num_minibatches) for column in batch)
        for minibatch in zip(*columns, strict=True):
            loss, diagnostics = compute_ppo_loss(agent, Batch(*minibatch), args)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            results.append(diagnostics)
        means = {name: sum(r[name] for r in results) / len(results) for name in results[0]}
        if args.target_kl and means["approx_kl"] > args.target_kl:
            break
    target = batch.value + batch.advantage
    return means | {"explained_variance": 1 - batch.advantage.var() / (target.var() + 1e-8)}


def make_optimizer(agent: Agent, args: Args) -> Optimizer:
    if args.optimizer == "adam":
        return torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    hidden = [*agent.actor[:-1].parameters(), *agent.critic[:-1].parameters()]
    return Muon(agent.parameters(), hidden, args.learning_rate, eps=1e-5)


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        if args.ent_coef is None:  # entropy would raise log_std without changing clipped actions
            args.ent_coef = 0.0 if isinstance(envs.single_action_space, Box) else 0.01
        agent = Agent(envs, args).to(args.device)
        optimizer = make_optimizer(agent, args)
        reward_scaler = RewardScaler(args.num_envs, args.gamma, args.preset != "paper")
        stateful: dict[str, Any] = dict(optimizer=optimizer, reward_scaler=reward_scaler)

        with Run(args, envs, agent, on_evaluation, **stateful) as run:
            obs, info = envs.reset(seed=run.seed)
            memory = np.zeros((args.num_envs, agent.memory_size), np.float32)
            inputs: tuple[np.ndarray, ...] = obs, memory, info["action_mask"]
            while run.should_continue():
                if args.anneal_lr:
                    optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                rollout, inputs = collect_rollout(agent, envs, inputs, run, args)
                batch = prepare_batch(agent, reward_scaler, rollout, args)
                losses = update_agent(agent, optimizer, batch, args)
                run.log_losses(losses, optimizer.param_groups[0]["lr"])
                # After the update, so that it sees the same inputs as the rollout's policy did.
                agent.normalizer.update_statistics(rollout.obs.flatten(0, 1))
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

"""Proximal Policy Optimization (PPO) from pixels.

Collect a rollout from several environments, estimate by how much each action exceeded the critic's
prediction (its advantage), then run a few epochs of gradient steps that raise the probability of
the better actions. Clipping removes the incentive to move far from the policy that collected the
rollout, which makes it safe to reuse the same transitions.

Schulman et al. (2017), "Proximal Policy Optimization Algorithms", arxiv.org/abs/1707.06347.

On Atari, the envs repeat each action for 4 frames, and stack the last 4 resized, grey screens.

`paper` follows the Atari settings of Stable-Baselines3's zoo. Departures from table 5 and the text:
the network of Mnih et al. (2015), 4 epochs instead of 3, vf_coef 0.5 instead of 1, orthogonal
initialisation, per-minibatch advantage normalisation, gradient clipping, Adam epsilon 1e-5 and
bootstrapping at truncation. The authors' ppo2 (openai/baselines) clips the value loss, weights it
by 0.25, treats truncation as terminal, and clears the frame stack after a lost life; `paper` does
none of these. FIRE replaces the first action of each life, and --precision auto may use bfloat16.

`fast` departs further, to win at Pong in minutes: 42x42 frames with the mean frame subtracted, a
network a twentieth the size with LayerNorm, larger steps, and the Muon optimiser, which
orthogonalises each matrix's update (kellerjordan.github.io/posts/muon). `strong`, the default, adds
larger frames, max-pooling, weight decay and a critic that classifies the return (Farebrother et al.
2024, "Stop Regressing", arxiv.org/abs/2403.03950). Its learning rate and lambda are below `fast`'s.

    python ppo_atari.py --env-id BreakoutNoFrameskip-v4
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import Optimizer

from common import (
    Count,
    FlattenPixels,
    Fraction,
    Muon,
    NonNegative,
    PixelArgs,
    PixelScaler,
    Positive,
    Result,
    Run,
    ScreenSize,
    Size,
    accelerate_rollout,
    apply_action_mask,
    compile_if_enabled,
    count_features,
    evaluate_checkpoint,
    init_orthogonal,
    parse_args,
    prepare_run,
    require_even_minibatches,
    run_command,
)


@dataclass
class Args(PixelArgs):
    """Each field is a flag, as are the inherited ones, such as `frame_stack`: see --help.

    Count, Size, Positive and NonNegative are range-checked numbers. A Fraction is in [0, 1].
    """

    algorithm = "ppo_atari"  # marks this script's checkpoints
    supports_action_masks = True  # it obeys info["action_mask"], which marks the allowed actions
    # No saved run can change network_flags, and --resume cannot change resume_flags either.
    network_flags = (*PixelArgs.network_flags, "network", "distributional")
    resume_flags = (*PixelArgs.resume_flags, "optimizer")

    preset: Literal["strong", "fast", "paper"] = "strong"  # the defaults shown here are strong's
    env_id: str = "PongNoFrameskip-v4"  # an Atari id, or any Gymnasium id with image observations
    total_timesteps: Count = 1_000_000  # agent steps, summed over all environments
    screen_size: ScreenSize = 56  # frames are resized to a square of this side
    network: Literal["pooled", "small", "nature"] = "pooled"  # see NETWORKS
    distributional: bool = True  # the critic classifies the return, instead of regressing it
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the encoder; the heads get Adam
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    num_envs: Size = 16  # parallel environments
    num_steps: Count = 64  # steps per environment between updates
    num_minibatches: Count = 4  # gradient steps per epoch
    update_epochs: Count = 3  # epochs over each rollout
    learning_rate: Positive = 1e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    weight_decay: NonNegative = 0.1  # with muon, of the encoder's matrices
    gamma: Fraction = 0.99  # the discount factor
    gae_lambda: Fraction = 0.9  # 0 gives one-step TD advantages, 1 Monte Carlo ones
    clip_coef: Positive = 0.3  # how far the probability ratio may move from 1
    anneal_clip: bool = False  # decay --clip-coef linearly to 0
    clip_vloss: bool = False  # also clip the change in the values
    ent_coef: NonNegative = 0.01  # the weight of the entropy bonus
    vf_coef: NonNegative = 1.0  # the weight of the value loss; CleanRL halves it first
    max_grad_norm: Positive = 0.5  # the gradient's norm is clipped to this
    target_kl: Positive | None = None  # skip an update's remaining epochs once the KL exceeds this
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    def validate_args(self) -> None:
        # A flag that would do nothing is refused: (is it active, what would activate it, its name).
        self.reject_inactive_flags(not self.distributional, "--no-distributional", "clip_vloss")
        if self.weight_decay:
            self.reject_inactive_flags(self.optimizer == "muon", "--optimizer muon", "weight_decay")
        require_even_minibatches(self.num_envs * self.num_steps, self.num_minibatches)


SHARED_DEFAULTS = dict(distributional=False, weight_decay=0.0, gamma=0.99, gae_lambda=0.95)
PRESETS: dict[str, dict[str, Any]] = {
    "fast": dict(
        SHARED_DEFAULTS,
        total_timesteps=500_000,
        screen_size=42,
        network="small",
        learning_rate=3e-3,
    ),
    "paper": dict(
        SHARED_DEFAULTS,
        total_timesteps=10_000_000,
        screen_size=84,
        network="nature",
        optimizer="adam",
        num_envs=8,
        num_steps=128,
        num_minibatches=4,
        update_epochs=4,
        learning_rate=2.5e-4,
        clip_coef=0.1,
        anneal_clip=True,
        vf_coef=0.5,
    ),
}
Args.presets = PRESETS  # --preset replaces the defaults above with these

# Convolutions as (filters, kernel, stride), and the units in the hidden layer after them.
# All but nature add LayerNorm and subtract the mean frame.
NETWORKS = {
    "pooled": ([(16, 4, 2), (32, 3, 1), (32, 3, 1)], 128),  # each is padded and max-pooled
    "small": ([(16, 4, 2), (32, 4, 2), (32, 3, 2)], 128),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
}
# The distributional critic's bins are evenly spaced in asinh(return), up to returns of 4 million.
BIN_COUNT, BIN_LIMIT, LABEL_STD = 201, 16, 0.12


def make_encoder(input_shape: tuple[int, ...], network: str) -> nn.Module:
    """From frames (B, C, H, W) to features. Weights start orthogonal, with a gain of sqrt(2)."""
    (convolutions, hidden), channels = NETWORKS[network], input_shape[0]
    is_pooled = network == "pooled"
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        convolution = nn.Conv2d(channels, filters, kernel, stride, padding=int(is_pooled))
        layers += [init_orthogonal(convolution)]
        if is_pooled:  # what is learned about an object then also holds at nearby positions
            layers += [nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [nn.ReLU(inplace=True)]
        channels = filters
    feature_count = count_features(layers, input_shape)  # in the last convolution's output
    # FlattenPixels is nn.Flatten in the order of the memory layout below, which needs no copy.
    layers += [FlattenPixels(), init_orthogonal(nn.Linear(feature_count, hidden))]
    if network != "nature":
        layers += [nn.LayerNorm(hidden)]
    encoder: Any = nn.Sequential(*layers, nn.ReLU(inplace=True))
    return encoder.to(memory_format=torch.channels_last)  # the faster layout for convolutions


class Agent(nn.Module):
    """An actor and a critic on one shared encoder."""

    bins: Tensor
    support: Tensor  # the return that each bin stands for

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        self.greedy, self.is_distributional = args.greedy, args.distributional
        self.use_bfloat16 = args.precision == "bfloat16"
        # From uint8 to floats of order 1, without the mean frame once that has been fitted.
        self.scaler = PixelScaler(envs.single_observation_space.shape, args.precision)
        self.encoder = make_encoder(self.scaler.output_shape, args.network)
        _, hidden = NETWORKS[args.network]
        self.actor = init_orthogonal(
            nn.Linear(hidden, flatdim(envs.single_action_space)), gain=0.01
        )
        if args.distributional:
            bins = torch.linspace(-BIN_LIMIT, BIN_LIMIT, BIN_COUNT)
            # The labels' Gaussian raises the mean of sinh by this factor.
            support = bins.sinh() / math.exp(LABEL_STD**2 / 2)
            self.register_buffer("bins", bins, persistent=False)
            self.register_buffer("support", support, persistent=False)
            self.critic = init_orthogonal(nn.Linear(hidden, BIN_COUNT), gain=0.01)
            self.critic.bias.data = -4 * bins.abs()  # start with returns near 0
        else:
            self.critic = init_orthogonal(nn.Linear(hidden, 1), gain=1)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> tuple[Categorical, Tensor]:
        """From uint8 frames (B, H, W, C) to the policy, and logits (B, bins) or the value (B,)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.use_bfloat16):
            features = self.encoder(self.scaler(obs))
        features = features.float()  # the probability ratio needs more precision than bfloat16's
        logits = apply_action_mask(self.actor(features), action_mask)  # forbidden: probability 0
        return Categorical(logits=logits), self.critic(features).squeeze(1)

    @compile_if_enabled  # torch.compile with --graphs, and otherwise nothing
    def sample_action(self, obs: Tensor, action_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy, output = self(obs, action_mask)
        action = policy.sample()
        value = output.softmax(1) @ self.support if self.is_distributional else output
        return action, policy.log_prob(action), value

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """For evaluation."""
        policy, _ = self(obs, action_mask)
        return policy.mode if self.greedy else policy.sample()


class Batch(NamedTuple):
    obs: Tensor  # (B, H, W, C) uint8, a quarter of the memory of floats
    action_mask: Tensor  # (B, actions) bool, or (B, 0) if the environment has no masks
    action: Tensor  # (B,)
    log_prob: Tensor  # (B,) under the policy that collected the rollout
    value: Tensor  # (B,) as estimated during the rollout
    advantage: Tensor  # (B,)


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


def compute_histogram_loss(logits: Tensor, target: Tensor, bins: Tensor) -> Tensor:
    """The cross-entropy with a Gaussian around asinh(target): Farebrother et al., section 3.1.

    Its gradient is bounded at any reward scale, so the critic cannot dominate the shared encoder.
    """
    distance = (bins - target.asinh()[:, None]) / LABEL_STD  # (B, bins)
    return F.cross_entropy(logits, (-0.5 * distance.square()).softmax(1))


@compile_if_enabled
def compute_ppo_loss(
    agent: Agent, batch: Batch, clip: float, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """Equation 9, negated, and its diagnostics."""
    policy, critic_output = agent(batch.obs, batch.action_mask)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = log_ratio.exp()
    # Standardised, so that the reward scale does not set the step size.
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    target = batch.value + batch.advantage  # the lambda-return

    policy_loss = compute_policy_loss(ratio, advantage, clip)
    if args.distributional:
        value_loss = compute_histogram_loss(critic_output, target, agent.bins)
    else:
        value_clip = clip if args.clip_vloss else None
        value_loss = compute_value_loss(critic_output, batch.value, target, value_clip)
    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "policy_loss": policy_loss.detach(),
        "value_loss": value_loss.detach(),
        "entropy": entropy.detach(),
        "approx_kl": (ratio - 1 - log_ratio).mean().detach(),
        "clipfrac": ((ratio - 1).abs() > clip).float().mean(),
        "explained_variance": 1 - batch.advantage.var() / (target.var() + 1e-8),
    }


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: VectorEnv, obs: np.ndarray, info: dict[str, Any], run: Run, args: Args
) -> tuple[Batch, np.ndarray, dict[str, Any]]:
    """Collects T = `num_steps` transitions from N envs. Also returns the next obs and its info."""

    def sample_action(*arrays: np.ndarray) -> list[np.ndarray]:
        tensors = (torch.as_tensor(array, device=args.device) for array in arrays)
        return [x.cpu().numpy() for x in agent.sample_action(*tensors)]

    shape = (args.num_steps, args.num_envs)
    observations = np.empty((args.num_steps, *obs.shape), np.uint8)
    action_mask = np.empty((args.num_steps, *info["action_mask"].shape), bool)
    action = np.empty(shape, np.int64)
    log_prob, value, reward, final_value = np.zeros((4, *shape), np.float32)
    terminated, truncated = np.zeros((2, *shape), bool)
    with accelerate_rollout(args.device):  # changes only the speed
        for t in range(args.num_steps):
            observations[t], action_mask[t] = obs, info["action_mask"]
            action[t], log_prob[t], value[t] = sample_action(obs, info["action_mask"])
            # On Atari the reward is clipped to its sign, and a lost life counts as terminated.
            obs, reward[t], terminated[t], truncated[t], info = envs.step(action[t])
            run.record_steps(args.num_envs, info["episodes"])  # logs the episodes that have ended
            if truncated[t].any():  # obs starts the next episode; the value ignores the mask
                _, _, final_value[t] = sample_action(info["final_obs"], info["action_mask"])
        _, _, last_value = sample_action(obs, info["action_mask"])

    next_value = np.where(truncated, final_value, np.vstack([value[1:], last_value]))
    advantage = compute_gae(
        reward, value, next_value, terminated, truncated, args.gamma, args.gae_lambda
    )
    columns = (observations, action_mask, action, log_prob, value, advantage)
    rollout = Batch(*(torch.as_tensor(x, device=args.device).flatten(0, 1) for x in columns))
    return rollout, obs, info


def update_agent(
    agent: Agent, optimizer: Optimizer, rollout: Batch, clip: float, args: Args
) -> dict[str, Any]:
    """Runs the epochs in shuffled minibatches. Returns the last epoch's mean diagnostics."""
    for _ in range(args.update_epochs):
        order, results = torch.randperm(len(rollout.obs), device=args.device), []
        for rows in order.chunk(args.num_minibatches):
            batch = Batch(*(column.index_select(0, rows) for column in rollout))
            loss, diagnostics = compute_ppo_loss(agent, batch, clip, args)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            results.append(diagnostics)
        means = {name: sum(r[name] for r in results) / len(results) for name in results[0]}
        if args.target_kl and means["approx_kl"] > args.target_kl:
            break
    return means


def make_optimizer(agent: Agent, args: Args) -> Optimizer:
    weights, lr = agent.parameters(), args.learning_rate
    if args.optimizer == "adam":
        return torch.optim.Adam(weights, lr, eps=1e-5, fused=True)
    hidden = agent.encoder.parameters()  # Muon leaves the other weights to Adam
    return Muon(
        weights, hidden, lr, eps=1e-5, weight_decay=args.weight_decay, precision=args.precision
    )


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    """`env_factory` replaces --env-id, and `on_evaluation` receives each periodic evaluation."""
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent = Agent(envs, args).to(args.device)
        optimizer = make_optimizer(agent, args)

        # Owns the run directory, and saves the agent and each keyword argument in its checkpoints.
        with Run(args, envs, agent, on_evaluation, optimizer=optimizer) as run:
            obs, info = envs.reset(seed=run.seed)  # derived from --seed, and new after --resume
            while run.should_continue():  # until --total-timesteps, --target-return or Ctrl-C
                if args.anneal_lr:  # linearly to 0
                    optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                clip = run.anneal_value(args.clip_coef, args.anneal_clip)
                # Before the first update, one extra rollout gives the mean frame to subtract.
                if args.network != "nature" and run.is_new_env:
                    warmup, obs, info = collect_rollout(agent, envs, obs, info, run, args)
                    agent.scaler.fit_background(warmup.obs, args.frame_stack)
                rollout, obs, info = collect_rollout(agent, envs, obs, info, run, args)
                losses = update_agent(agent, optimizer, rollout, clip, args)
                run.log_losses(losses, optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)  # calls train(args), and prints a usage error as one line


if __name__ == "__main__":
    main(parse_args(Args))

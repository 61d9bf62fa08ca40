"""PPO across many levels of a game, to measure generalisation to unseen levels.

An agent that trains on one level can memorise it. Trained jointly on many, it has to learn the
game, and held-out levels measure how well it did. The algorithm is ppo_atari.py's; read that first.
This script adds statistics per level, and scales rewards by the standard deviation of the return,
since levels can differ widely in reward.

Nichol et al. (2018), "Gotta Learn Fast: A New Benchmark for Generalization in RL",
arxiv.org/abs/1804.03720; the equation numbers are from PPO's paper, arxiv.org/abs/1707.06347.

`paper` follows the contest's starter code, agents/ppo2_agent.py in openai/retro-baselines; it does
not reproduce the paper's PPO or joint PPO. Departures from that code: Sonic rewards only new
maximum progress (furthest_only), which it applies to Rainbow alone; values are bootstrapped at
truncation; each emulator cycles through all levels; training stops at 1M steps; the initial frame
stack is zero-padded; sticky actions can delay an episode's first action; and --precision auto may
use bfloat16. `fast` is ppo_atari.py's `fast` with fewer, longer rollouts and scaled rewards.

`procgen` is for Cobbe et al. (2020), arxiv.org/abs/1912.01588, whose games generate a level from
its number. Departures from their PPO: a max-pooled network of a seventh the size, on two frames
whose patches are whitened; Muon with weight decay; one epoch over short rollouts; a lower gamma and
lambda; and a higher entropy bonus.

    python ppo_retro.py --env-id envpool:StarpilotEasy-v0 --env-kwargs '{"num_levels": 200}' \\
        --test-levels envpool:StarpilotEasy-v0
    python ppo_retro.py --env-id contest-train --total-timesteps 20000000 --run-dir runs/sonic
    python ppo_retro.py --evaluate runs/sonic --env-id contest-test
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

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
    EpisodeCount,
    FlattenPixels,
    Fraction,
    LevelLogger,
    Muon,
    NonNegative,
    PixelArgs,
    PixelScaler,
    Positive,
    Result,
    RewardScaler,
    Run,
    Scope,
    ScreenSize,
    Size,
    accelerate_rollout,
    compile_if_enabled,
    count_features,
    evaluate_checkpoint,
    evaluate_levels,
    init_orthogonal,
    is_procgen,
    parse_args,
    prepare_run,
    require_even_minibatches,
    run_command,
    validate_test_levels,
)


@dataclass
class Args(PixelArgs):
    algorithm = "ppo_retro"
    network_flags = (*PixelArgs.network_flags, "network")
    resume_flags = (*PixelArgs.resume_flags, "optimizer")

    preset: Literal["fast", "procgen", "paper"] = "fast"  # Procgen's ids default to procgen
    env_id: str = "Airstriker-Genesis-v0"  # or a game,state CSV, contest-train or a Procgen id
    # held-out levels, named like --env-id, to evaluate on
    test_levels: Annotated[str | None, Scope.ENV | Scope.IMPORT | Scope.EVALUATION] = None
    eval_episodes: EpisodeCount = 4  # per console level, or in all for Procgen; 0 skips it
    total_timesteps: Count = 500_000  # agent steps, summed over all environments
    screen_size: ScreenSize = 42  # frames are resized to a square of this side
    network: Literal["small", "whitened", "nature"] = "small"  # see NETWORKS
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the encoder; the heads get Adam
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    normalize_reward: bool = True  # divide rewards by the standard deviation of the return
    num_envs: Size = 8  # parallel environments
    num_steps: Count = 128  # steps per environment between updates
    num_minibatches: Count = 4  # gradient steps per epoch
    update_epochs: Count = 3  # epochs over each rollout
    learning_rate: Positive = 3e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    weight_decay: NonNegative = 0.0  # with muon, of the encoder's matrices
    gamma: Fraction = 0.99  # the discount factor
    gae_lambda: Fraction = 0.95  # 0 gives one-step TD advantages, 1 Monte Carlo ones
    clip_coef: Positive = 0.3  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # also clip the change in the values
    ent_coef: NonNegative = 0.01  # the weight of the entropy bonus
    vf_coef: NonNegative = 1.0  # the weight of the squared value error; CleanRL's is halved
    max_grad_norm: Positive = 0.5  # the gradient's norm is clipped to this
    target_kl: Positive | None = None  # skip an update's remaining epochs once the KL exceeds this
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    def get_defaults(self) -> dict[str, Any]:
        return {"preset": "procgen"} if is_procgen(self.env_id) else {}

    def validate_args(self) -> None:
        self.reject_inactive_flags(self.optimizer == "muon", "--optimizer muon", "weight_decay")
        require_even_minibatches(self.num_envs * self.num_steps, self.num_minibatches)
        validate_test_levels(self)


PRESETS: dict[str, dict[str, Any]] = {
    "procgen": dict(
        eval_episodes=128,
        total_timesteps=2_000_000,
        screen_size=64,
        frame_stack=2,
        grayscale=False,
        network="whitened",
        num_envs=64,
        num_steps=32,
        num_minibatches=8,
        update_epochs=1,
        weight_decay=0.03,
        gae_lambda=0.9,
        ent_coef=0.02,
        vf_coef=2.0,
    ),
    "paper": dict(
        total_timesteps=1_000_000,
        screen_size=84,
        network="nature",
        optimizer="adam",
        num_envs=1,
        num_steps=4096,
        num_minibatches=8,
        update_epochs=3,
        learning_rate=2e-4,
        anneal_lr=False,
        clip_coef=0.1,
        normalize_reward=False,
        clip_vloss=True,
        vf_coef=0.25,
    ),
}
Args.presets = PRESETS

# Convolutions as (filters, kernel, stride), and the units in the hidden layer after them.
# All but nature add LayerNorm and subtract the mean frame.
NETWORKS = {
    "whitened": ([(16, 4, 2), (32, 3, 1), (32, 3, 1)], 128),  # each is padded and max-pooled
    "small": ([(16, 4, 2), (32, 4, 2), (32, 3, 2)], 128),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
}


class WhitenedConv2d(nn.Conv2d):
    """Convolves ZCA-whitened patches, in which small, moving sprites outweigh the background."""

    whitening: Tensor

    def __init__(self, *sizes: Any) -> None:
        super().__init__(*sizes)
        self.register_buffer("whitening", torch.eye(self.weight[0].numel()))

    def fit_whitening(self, frames: Tensor) -> None:
        """`frames` (B, C, H, W) have mean 0."""
        patches = F.unfold(frames.double(), self.kernel_size, stride=self.stride).mT.flatten(0, 1)
        variance, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        floor = 0.01 * variance.mean() + 1e-6  # or rounding noise would be amplified too
        self.whitening.copy_(0.5 * (axes * (variance + floor).rsqrt()) @ axes.T)

    def forward(self, frames: Tensor) -> Tensor:
        # Whitening the filters equals whitening each patch, and costs almost nothing.
        weight = (self.weight.flatten(1) @ self.whitening).view(self.weight.shape)
        return F.conv2d(frames, weight, self.bias, self.stride, self.padding)


def make_encoder(input_shape: tuple[int, ...], network: str) -> nn.Module:
    """From frames (B, C, H, W) to features. Each layer starts with orthogonal weights."""
    (convolutions, hidden), channels = NETWORKS[network], input_shape[0]
    is_pooled = network == "whitened"
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        convolution = WhitenedConv2d if is_pooled and not layers else nn.Conv2d
        layers += [init_orthogonal(convolution(channels, filters, kernel, stride, int(is_pooled)))]
        if is_pooled:  # what is learned about an object then also holds at nearby positions
            layers += [nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [nn.ReLU(inplace=True)]
        channels = filters
    linear = init_orthogonal(nn.Linear(count_features(layers, input_shape), hidden))
    layers += [FlattenPixels(), linear] + [nn.LayerNorm(hidden)] * (network != "nature")
    encoder: Any = nn.Sequential(*layers, nn.ReLU(inplace=True))
    return encoder.to(memory_format=torch.channels_last)  # the faster layout for convolutions


class Agent(nn.Module):
    """An actor and a critic on one shared encoder."""

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        self.greedy = args.greedy
        self.use_bfloat16 = args.precision == "bfloat16"
        # From uint8 to floats of order 1, without the mean frame once that has been fitted.
        self.scaler = PixelScaler(envs.single_observation_space.shape, args.precision)
        self.encoder = make_encoder(self.scaler.output_shape, args.network)
        _, hidden = NETWORKS[args.network]
        self.actor = init_orthogonal(
            nn.Linear(hidden, flatdim(envs.single_action_space)), gain=0.01
        )
        self.critic = init_orthogonal(nn.Linear(hidden, 1), gain=1)

    def fit_input_statistics(self, obs: Tensor, frame_stack: int) -> None:
        self.scaler.fit_background(obs, frame_stack)
        for layer in self.encoder.modules():
            if isinstance(layer, WhitenedConv2d):
                layer.fit_whitening(self.scaler(obs[torch.randperm(len(obs))[:256]]))

    def forward(self, obs: Tensor) -> tuple[Categorical, Tensor]:
        """From uint8 frames (B, H, W, C) to the policy and the value (B,)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.use_bfloat16):
            features = self.encoder(self.scaler(obs))
        features = features.float()  # the probability ratio needs more precision than bfloat16's
        return Categorical(logits=self.actor(features)), self.critic(features).squeeze(1)

    @compile_if_enabled
    def sample_action(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy, value = self(obs)
        action = policy.sample()
        return action, policy.log_prob(action), value

    def act(self, obs: Tensor) -> Tensor:
        policy, _ = self(obs)
        return policy.mode if self.greedy else policy.sample()


class Batch(NamedTuple):
    obs: Tensor  # (B, H, W, C) uint8, a quarter of the memory of floats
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
    """Generalised advantage estimation: PPO's equations 11 and 12."""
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
    policy, value = agent(batch.obs)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = log_ratio.exp()
    # Standardised, so that the reward scale does not set the step size.
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    target = batch.value + batch.advantage  # the lambda-return

    policy_loss = compute_policy_loss(ratio, advantage, clip)
    value_loss = compute_value_loss(value, batch.value, target, clip if args.clip_vloss else None)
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
    agent: Agent,
    envs: VectorEnv,
    reward_scaler: RewardScaler,
    levels: LevelLogger,
    obs: np.ndarray,
    run: Run,
    args: Args,
) -> tuple[Batch, np.ndarray]:
    """Collects `num_steps` transitions from each environment. Also returns the next observation."""

    def sample_action(obs: np.ndarray) -> list[np.ndarray]:
        results = agent.sample_action(torch.as_tensor(obs, device=args.device))
        return [x.cpu().numpy() for x in results]

    shape = (args.num_steps, args.num_envs)
    observations = np.empty((args.num_steps, *obs.shape), np.uint8)
    action = np.empty(shape, np.int64)
    log_prob, value, reward, final_value = np.zeros((4, *shape), np.float32)
    terminated, truncated = np.zeros((2, *shape), bool)
    with accelerate_rollout(args.device):
        for t in range(args.num_steps):
            observations[t] = obs
            action[t], log_prob[t], value[t] = sample_action(obs)
            # The game's rules shape the reward, and a lost life counts as terminated.
            obs, reward[t], terminated[t], truncated[t], info = envs.step(action[t])
            run.record_steps(args.num_envs, info["episodes"])
            levels.log_episodes(info, run)
            if truncated[t].any():  # obs is already the first of the next episode
                _, _, final_value[t] = sample_action(info["final_obs"])
        _, _, last_value = sample_action(obs)

    if args.normalize_reward:
        reward = reward_scaler.normalize_reward(reward, terminated | truncated)
    next_value = np.where(truncated, final_value, np.vstack([value[1:], last_value]))
    advantage = compute_gae(
        reward, value, next_value, terminated, truncated, args.gamma, args.gae_lambda
    )
    columns = (observations, action, log_prob, value, advantage)
    return Batch(*(torch.as_tensor(x, device=args.device).flatten(0, 1) for x in columns)), obs


def update_agent(agent: Agent, optimizer: Optimizer, rollout: Batch, args: Args) -> dict[str, Any]:
    """Runs the epochs in shuffled minibatches. Returns the last epoch's mean diagnostics."""
    for _ in range(args.update_epochs):
        order, results = torch.randperm(len(rollout.obs), device=args.device), []
        for rows in order.chunk(args.num_minibatches):
            batch = Batch(*(column.index_select(0, rows) for column in rollout))
            loss, diagnostics = compute_ppo_loss(agent, batch, args)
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
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent, evaluate_levels)
        levels = LevelLogger(args)
        agent = Agent(envs, args).to(args.device)
        optimizer = make_optimizer(agent, args)
        reward_scaler = RewardScaler(args.num_envs, args.gamma, args.preset != "paper")
        stateful: dict[str, Any] = dict(optimizer=optimizer, reward_scaler=reward_scaler)

        with Run(args, envs, agent, on_evaluation, evaluate=evaluate_levels, **stateful) as run:
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                if args.anneal_lr:
                    optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                # Fine-tuning on other levels keeps the statistics that the weights were trained on.
                if args.network != "nature" and run.is_new_env:
                    warmup, obs = collect_rollout(
                        agent, envs, reward_scaler, levels, obs, run, args
                    )
                    agent.fit_input_statistics(warmup.obs, args.frame_stack)
                rollout, obs = collect_rollout(agent, envs, reward_scaler, levels, obs, run, args)
                losses = update_agent(agent, optimizer, rollout, args)
                run.log_losses(losses, optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

"""Advantage actor-critic from pixels: asynchronous (A3C) or synchronous (A2C).

Each worker process copies one shared model, collects a short rollout from its own environments,
and applies its gradient directly to the shared model. There is no lock: a gradient may be stale or
race with another, and learning still works. The parent process only logs, saves and evaluates.

Mnih et al. (2016), "Asynchronous Methods for Deep Reinforcement Learning",
arxiv.org/abs/1602.01783. `paper` has its one environment per worker, LSTM, five-step rollouts and
shared RMSprop. Departures: up to 8 processes instead of 16 threads; a learning rate that is not
sampled; a smaller ELU network on single 42x42 frames, whose LSTM replaces the hidden layer; a loss
that is the mean over a rollout, not the sum; and torch's RMSprop, which adds epsilon outside the
root. `fast` also runs several environments per worker, stacks four frames instead of using the
LSTM, subtracts the mean frame, and uses LayerNorm, GAE, a lower gamma and shared Muon.

`a2c` has no workers: one process steps 16 environments as a batch, and waits for each update, so a
seed repeats its run (Wu et al. 2017, arxiv.org/abs/1708.05144). Its rollouts and loss are those of
Stable-Baselines3's zoo. Departures: `fast`'s frames and network, torch's RMSprop, and a learning
rate that decays.

    python a3c_shared.py --preset a2c --env-id BreakoutNoFrameskip-v4
    python a3c_shared.py --env-id SpaceInvadersNoFrameskip-v4
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from common import (
    Count,
    DivergenceError,
    FlattenPixels,
    Fraction,
    LearnerPool,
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
    count_features,
    derive_seed,
    evaluate_checkpoint,
    parse_args,
    prepare_run,
    run_command,
    share_optimizer_state,
)


@dataclass
class Args(PixelArgs):
    algorithm = "a3c_shared"
    network_flags = (*PixelArgs.network_flags, "memory", "hidden_size", "layer_norm")
    network_flags += ("subtract_background",)
    resume_flags = (*PixelArgs.resume_flags, "optimizer", "amsgrad", "synchronous")

    preset: Literal["fast", "a2c", "paper"] = "fast"  # the defaults shown here are fast's
    env_id: str = "PongNoFrameskip-v4"  # an Atari id, or any Gymnasium id with image observations
    total_timesteps: Count = 2_000_000  # agent steps, summed over all environments
    device: str = "cpu"  # where gradients are computed; a shared model is always on the CPU
    num_threads: Size | None = None  # CPU threads; None: 1 per worker, or if synchronous the cores
    eval_every: Count | None = 500_000  # steps between evaluations; workers do not pause
    screen_size: ScreenSize = 42  # frames are resized to a square of this side
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    memory: bool = False  # an LSTM instead of the hidden layer; it needs only --frame-stack 1
    hidden_size: Size = 128  # the latent size: units in the hidden layer or the LSTM
    layer_norm: bool = True  # standardise the latent state
    subtract_background: bool = True  # subtract the mean frame of a random rollout
    synchronous: bool = False  # A2C: this process acts and learns in turn, with no workers
    num_workers: Size | None = None  # worker processes; None: one for each core, at most 8
    num_envs: Size = 16  # environments per process
    num_steps: Count = 8  # steps per environment between updates
    optimizer: Literal["muon", "adam", "rmsprop"] = "muon"  # muon leaves the heads to Adam
    amsgrad: bool = False  # with adam, divide by the largest second moment so far
    learning_rate: Positive = 1e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    gamma: Fraction = 0.98  # the discount factor
    gae_lambda: Fraction = 0.95  # 1 gives the paper's n-step returns
    ent_coef: NonNegative = 0.005  # the weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # the weight of the value loss
    max_grad_norm: Positive = 0.5  # the gradient's norm is clipped to this

    def get_defaults(self) -> dict[str, Any]:
        return {} if self.synchronous else {"num_threads": 1}

    def validate_args(self) -> None:
        self.reject_inactive_flags(not self.synchronous, "--no-synchronous", "num_workers")
        self.reject_inactive_flags(self.optimizer == "adam", "--optimizer adam", "amsgrad")


PRESETS: dict[str, dict[str, Any]] = {
    "a2c": dict(
        total_timesteps=10_000_000,
        synchronous=True,
        num_envs=16,
        num_steps=5,
        optimizer="rmsprop",
        learning_rate=7e-4,
        gamma=0.99,
        gae_lambda=1.0,
        ent_coef=0.01,
        vf_coef=0.25,
    ),
    "paper": dict(
        total_timesteps=80_000_000,
        frame_stack=1,
        memory=True,
        layer_norm=False,
        subtract_background=False,
        num_envs=1,
        num_steps=5,
        optimizer="rmsprop",
        learning_rate=7e-4,
        gae_lambda=1.0,
        gamma=0.99,
        ent_coef=0.01,
        hidden_size=256,
        max_grad_norm=8.0,  # 40 for the sum over five steps
    ),
}
Args.presets = PRESETS


class Agent(nn.Module):
    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        self.greedy = args.greedy
        self.use_bfloat16 = args.precision == "bfloat16"
        self.memory_size = 2 * args.hidden_size if args.memory else 0  # the LSTM's output and cell
        self.memory: Tensor | None = None  # the recurrent state of `act`; None starts a new episode
        self.scaler = PixelScaler(envs.single_observation_space.shape, args.precision)
        channels = self.scaler.output_shape[0]
        layers: list[nn.Module] = []
        for filters in (16, 32, 32, 32):
            layers += [nn.Conv2d(channels, filters, 3, stride=2, padding=1), nn.ELU()]
            channels = filters
        feature_count = count_features(layers, self.scaler.output_shape)
        self.encoder = nn.Sequential(*layers, FlattenPixels())
        for layer in layers[::2]:
            nn.init.orthogonal_(layer.weight, 2**0.5)  # type: ignore[arg-type]
        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.core = (nn.LSTMCell if args.memory else nn.Linear)(feature_count, args.hidden_size)
        self.norm = nn.LayerNorm(args.hidden_size) if args.layer_norm else nn.Identity()
        self.actor = nn.Linear(args.hidden_size, flatdim(envs.single_action_space))
        self.critic = nn.Linear(args.hidden_size, 1)
        nn.init.orthogonal_(self.actor.weight, 0.01)
        nn.init.zeros_(self.actor.bias)

    def encode_frames(self, obs: Tensor) -> Tensor:
        with torch.autocast(obs.device.type, torch.bfloat16, self.use_bfloat16):
            return self.encoder(self.scaler(obs)).float()

    def step_memory(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """From features (N, F) and memory (N, M) to the latent state and the new memory."""
        if not self.memory_size:
            return self.norm(self.core(features)).relu(), memory
        output, cell = self.core(features, memory.chunk(2, dim=1))
        return self.norm(output), torch.cat([output, cell], dim=1)

    def unroll_memory(self, obs: Tensor, memory: Tensor, was_reset: Tensor) -> Tensor:
        """The latent states (T, N, ...) of a rollout's obs, from the memory before it."""
        features = self.encode_frames(obs.flatten(0, 1)).unflatten(0, was_reset.shape)
        if not self.memory_size:
            return self.step_memory(features, memory)[0]
        latents = []
        for step_features, reset in zip(features, was_reset, strict=True):
            latent, memory = self.step_memory(step_features, memory)
            latents.append(latent)
            memory = memory * ~reset[:, None]  # a new episode starts with zeros
        return torch.stack(latents)

    def apply_heads(self, latent: Tensor) -> tuple[Categorical, Tensor]:
        return Categorical(logits=self.actor(latent)), self.critic(latent).squeeze(-1)

    def forward(self, obs: Tensor, memory: Tensor) -> tuple[Categorical, Tensor, Tensor]:
        """One step: the policy, the value and the new memory."""
        latent, memory = self.step_memory(self.encode_frames(obs), memory)
        return *self.apply_heads(latent), memory

    def act(self, obs: Tensor) -> Tensor:
        if self.memory is None:
            self.memory = torch.zeros(len(obs), self.memory_size, device=obs.device)
        policy, _, self.memory = self(obs, self.memory)
        return policy.mode if self.greedy else policy.sample()


class Rollout(NamedTuple):
    obs: Tensor  # (T, N, H, W, C)
    action: Tensor  # (T, N), like the next two
    advantage: Tensor
    was_reset: Tensor
    memory: Tensor  # (N, M) before the first step


def compute_gae(
    reward: np.ndarray,  # (T, N), like all the others
    value: np.ndarray,
    next_value: np.ndarray,  # of the observation that the action led to, before any reset
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Generalised advantage estimation: Schulman et al. (2016), equation 16."""
    # Truncation stops the recursion but still bootstraps; only termination masks next_value.
    advantage = reward + gamma * next_value * ~terminated - value
    decay = gamma * gae_lambda * ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def compute_a3c_loss(
    agent: Agent, rollout: Rollout, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The paper's algorithm S3 with the entropy bonus of section 4, and its diagnostics."""
    policy, value = agent.apply_heads(
        agent.unroll_memory(rollout.obs, rollout.memory, rollout.was_reset)
    )
    advantage = rollout.advantage
    returns = value.detach() + advantage
    value_loss = (value - returns).square().mean()
    policy_loss = -(policy.log_prob(rollout.action) * advantage).mean()
    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def compute_gradients(agent: Agent, rollout: Rollout, args: Args) -> dict[str, Tensor]:
    """Sets the clipped .grad of each weight, and returns the diagnostics."""
    loss, diagnostics = compute_a3c_loss(agent, rollout, args)
    agent.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
    if not norm.isfinite():
        raise DivergenceError("a gradient became NaN; try a lower --learning-rate")
    return diagnostics


class RolloutCollector:
    """One process's environments, with their current observations and memory."""

    def __init__(self, agent: Agent, envs: VectorEnv, seed: int, args: Args) -> None:
        self.agent, self.envs, self.args = agent, envs, args
        self.obs = self.to_tensor(envs.reset(seed=seed)[0])
        self.memory = torch.zeros(envs.num_envs, agent.memory_size, device=args.device)
        self.episodes: list[Any] = []  # those that have ended since the last report

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.args.device)

    @torch.no_grad()
    def collect_rollout(self) -> Rollout:
        args, first_memory = self.args, self.memory
        shape = (args.num_steps, self.envs.num_envs)
        observations, actions = [], []
        value, reward, final_value = np.zeros((3, *shape), np.float32)
        terminated, truncated, was_reset = np.zeros((3, *shape), bool)
        for t in range(args.num_steps):
            policy, values, memory = self.agent(self.obs, self.memory)
            if not values.isfinite().all():
                raise DivergenceError("the model became NaN; try a lower --learning-rate")
            observations.append(self.obs)
            actions.append(policy.sample())
            obs, reward[t], terminated[t], truncated[t], info = self.envs.step(
                actions[t].cpu().numpy()
            )
            value[t], was_reset[t] = values.cpu().numpy(), info["was_reset"]
            if truncated[t].any():  # obs is already the first of the next episode
                final_value[t] = (
                    self.agent(self.to_tensor(info["final_obs"]), memory)[1].cpu().numpy()
                )
            self.obs, self.memory = (
                self.to_tensor(obs),
                memory * ~self.to_tensor(was_reset[t, :, None]),
            )
            self.episodes += info["episodes"]

        last_value = self.agent(self.obs, self.memory)[1].cpu().numpy()
        next_value = np.where(truncated, final_value, np.vstack([value[1:], last_value]))
        advantage = compute_gae(
            reward, value, next_value, terminated, truncated, args.gamma, args.gae_lambda
        )
        columns = torch.stack(observations), torch.stack(actions)
        return Rollout(*columns, self.to_tensor(advantage), self.to_tensor(was_reset), first_memory)


def apply_gradients(local: nn.Module, shared: nn.Module, optimizer: Optimizer) -> None:
    """The weights are shared but their .grad is not, so each process can assign its own."""
    for local_weight, shared_weight in zip(local.parameters(), shared.parameters(), strict=True):
        shared_weight.grad = None if local_weight.grad is None else local_weight.grad.cpu()
    optimizer.step()


def run_worker(
    worker: Any, envs: VectorEnv, shared: Agent, optimizer: Optimizer, args: Args
) -> None:
    """The loop of one process. It has its own `envs` and args.seed, and shares the step count."""
    local = copy.deepcopy(shared).to(args.device)
    collector = RolloutCollector(local, envs, args.seed, args)
    while worker.should_continue():
        with torch.no_grad():
            for weight, shared_weight in zip(local.parameters(), shared.parameters(), strict=True):
                weight.copy_(shared_weight)
        with accelerate_rollout(args.device):
            rollout = collector.collect_rollout()
        losses = compute_gradients(local, rollout, args)
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.learning_rate * worker.remaining_fraction
        apply_gradients(local, shared, optimizer)
        episodes, collector.episodes = collector.episodes, []
        step_count = args.num_steps * args.num_envs
        worker.report_update(step_count, episodes, losses, optimizer.param_groups[0]["lr"])


def train_asynchronously(agent: Agent, optimizer: Optimizer, run: Run, args: Args) -> None:
    with LearnerPool(run, args.num_workers, run_worker, agent, optimizer) as pool:
        # The workers exit at --total-timesteps, after reporting their last episodes.
        while pool.workers and not run.should_stop():
            pool.receive_reports(timeout_seconds=0.2)  # logs their episodes and losses
            run.save_checkpoint_if_due()
            if run.should_continue():
                run.evaluate_if_due(poll_workers=pool.receive_reports)


def train_synchronously(
    agent: Agent, envs: VectorEnv, optimizer: Optimizer, run: Run, args: Args
) -> None:
    collector = RolloutCollector(agent, envs, derive_seed(run.seed, 0), args)
    while run.should_continue():
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
        with accelerate_rollout(args.device):
            rollout = collector.collect_rollout()
        episodes, collector.episodes = collector.episodes, []
        run.record_steps(args.num_steps * args.num_envs, episodes)
        losses = compute_gradients(agent, rollout, args)
        optimizer.step()
        run.log_losses(losses, optimizer.param_groups[0]["lr"])
        run.save_checkpoint_if_due()
        run.evaluate_if_due()


def make_optimizer(agent: Agent, args: Args) -> Optimizer:
    weights, learning_rate = agent.parameters(), args.learning_rate
    if args.optimizer == "adam":
        return torch.optim.Adam(weights, learning_rate, amsgrad=args.amsgrad, fused=True)
    if args.optimizer == "rmsprop":
        return torch.optim.RMSprop(weights, learning_rate, eps=1e-5, foreach=True)
    return Muon(weights, [*agent.encoder.parameters(), *agent.core.parameters()], learning_rate)


def collect_random_frames(envs: VectorEnv, run: Run) -> Tensor:
    frames = [envs.reset(seed=run.seed)[0]]
    for _ in range(64):
        action = np.random.randint(flatdim(envs.single_action_space), size=envs.num_envs)
        obs, _, _, _, info = envs.step(action)
        run.record_steps(envs.num_envs, info["episodes"])
        frames.append(obs)
    return torch.as_tensor(np.concatenate(frames))


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent = Agent(envs, args).to(args.device if args.synchronous else "cpu")
        optimizer = make_optimizer(agent, args)
        if not args.synchronous:  # the optimiser's statistics too: Mnih et al., section 7
            agent.share_memory()
            share_optimizer_state(optimizer)

        with Run(args, envs, agent, on_evaluation, optimizer=optimizer) as run:
            if args.subtract_background and run.is_new_env and run.should_continue():
                agent.scaler.fit_background(collect_random_frames(envs, run), args.frame_stack)
            if args.synchronous:
                train_synchronously(agent, envs, optimizer, run, args)
            else:
                envs.close()  # the workers open their own
                train_asynchronously(agent, optimizer, run, args)
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

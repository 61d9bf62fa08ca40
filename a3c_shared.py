"""Advantage actor-critic from pixels: asynchronous (A3C) or synchronous (A2C), with ablations.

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
    python a3c_shared.py --env-id SpaceInvadersNoFrameskip-v4 --run-dir runs/invaders
    python a3c_shared.py --evaluate runs/invaders --ablate all
"""

import copy
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from common.args import (
    Count,
    Fraction,
    NonNegative,
    PixelArgs,
    Positive,
    ScreenSize,
    Size,
    parse_args,
)
from common.checkpoint import save_json
from common.envs import AgentVectorEnv, EnvFactory, make_envs
from common.envs.vector import Episode
from common.errors import UsageError, require
from common.evaluation import (
    Result,
    evaluate_checkpoint,
    evaluate_policy,
    load_agent,
    open_evaluation_directory,
)
from common.layers import FlattenPixels, PixelScaler
from common.optim import FusedAdam, Muon, set_learning_rate, share_optimizer_state
from common.processes import (
    block_stop_signals,
    describe_exit,
    initialize_worker,
    join_workers,
    report_errors,
)
from common.run import EvaluationHook, Run, prepare_args
from common.runtime import (
    configure_runtime,
    count_available_cores,
    derive_seed,
    require_memory,
    run_command,
    tune_allocator,
    use_threads,
)

WORKER_BYTES = 2**28  # a process with torch loaded
ACTIVATION_BYTES_PER_PIXEL = 64  # for each channel of an observation
# The pixels that --ablate masks, by playfield position: y runs down and x right, from 0 to 1.
REGIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda y, x: y < 0,
    "top": lambda y, x: y < 0.5,
    "bottom": lambda y, x: y >= 0.5,
    "left": lambda y, x: x < 0.5,
    "right": lambda y, x: x >= 0.5,
    "center_row": lambda y, x: (y >= 0.25) & (y < 0.75),
    "center_column": lambda y, x: (x >= 0.25) & (x < 0.75),
    "stripe_row": lambda y, x: (16 * y).floor() % 2 == 1,
    "stripe_column": lambda y, x: (16 * x).floor() % 2 == 1,
    "barrier": lambda y, x: (y >= 0.75) & (y < 0.875),
    "agent": lambda y, x: y >= 0.875,
}


@dataclass
class Args(PixelArgs):
    algorithm = "a3c_shared"
    env_hint = "use ppo_control.py for state vectors, and ppo_multimodal.py for anything else"
    network_flags = (*PixelArgs.network_flags, "memory", "hidden_size", "layer_norm")
    network_flags += ("subtract_background",)
    resume_flags = (*PixelArgs.resume_flags, "optimizer", "amsgrad", "synchronous")
    evaluation_flags = (*PixelArgs.evaluation_flags, "ablate", "first_life")

    preset: Literal["fast", "a2c", "paper"] = "fast"  # the defaults shown here are fast's
    env_id: str = "PongNoFrameskip-v4"  # an Atari id, or any Gymnasium id with image observations
    total_timesteps: Count = 2_000_000  # agent steps, summed over all environments
    device: str = "cpu"  # where gradients are computed; a shared model is always on the CPU
    num_threads: Size | None = None  # CPU threads; None: 1 per worker, or if synchronous the cores
    eval_every: Count | None = 500_000  # steps between evaluations; workers do not pause
    screen_size: ScreenSize = 42  # frames are resized to a square of this side
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    ablate: str | None = None  # with --evaluate, mask this region of the screen, or each with all
    first_life: bool = False  # with --ablate, end each episode at the first lost life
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

    def get_default_threads(self) -> int:
        return super().get_default_threads() if self.synchronous else 1

    def validate_args(self) -> None:
        self.require_switch(not self.synchronous, "--no-synchronous", "num_workers")
        self.require_switch(self.optimizer == "adam", "--optimizer adam", "amsgrad")
        self.require_switch(self.evaluate, "--evaluate", "ablate", "first_life")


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
    def __init__(self, envs: AgentVectorEnv, args: Args) -> None:
        super().__init__()
        size, _, channels = envs.obs_shape
        self.greedy = args.greedy
        self.use_bfloat16 = args.precision == "bfloat16"
        self.memory_size = 2 * args.hidden_size if args.memory else 0  # the LSTM's output and cell
        self.memory: Tensor | None = None  # the recurrent state of `act`; None starts a new episode
        self.pixel_mask: Tensor | None = None  # (H, W, 1) the pixels that `act` sets to 0
        self.scaler = PixelScaler(envs.obs_shape, args.precision)
        layers: list[nn.Module] = []
        for filters in (16, 32, 32, 32):
            layers += [nn.Conv2d(channels, filters, 3, stride=2, padding=1), nn.ELU()]
            channels, size = filters, (size + 1) // 2
        self.encoder = nn.Sequential(*layers, FlattenPixels())
        for layer in layers[::2]:
            nn.init.orthogonal_(layer.weight, 2**0.5)  # type: ignore[arg-type]
        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.core = (nn.LSTMCell if args.memory else nn.Linear)(
            channels * size**2, args.hidden_size
        )
        self.norm = nn.LayerNorm(args.hidden_size) if args.layer_norm else nn.Identity()
        self.actor = nn.Linear(args.hidden_size, envs.num_actions)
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
        if self.pixel_mask is not None:
            obs = obs.masked_fill(self.pixel_mask, 0)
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
    require(norm.isfinite(), "a gradient became NaN; try a lower --learning-rate")
    return diagnostics


class RolloutCollector:
    """One process's environments, with their current observations and memory."""

    def __init__(self, agent: Agent, envs: AgentVectorEnv, seed: int, args: Args) -> None:
        self.agent, self.envs, self.args = agent, envs, args
        self.obs = self.to_tensor(envs.reset(seed=seed)[0])
        self.memory = torch.zeros(envs.num_envs, agent.memory_size, device=args.device)
        self.episodes: list[Episode] = []

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.args.device)

    @use_threads(1)  # torch's idle threads would spin on the cores that the emulator needs
    @torch.no_grad()
    def collect_rollout(self) -> Rollout:
        args, first_memory = self.args, self.memory
        shape = (args.num_steps, self.envs.num_envs)
        observations, actions = [], []
        value, reward, final_value = np.zeros((3, *shape), np.float32)
        terminated, truncated, was_reset = np.zeros((3, *shape), bool)
        for t in range(args.num_steps):
            policy, values, memory = self.agent(self.obs, self.memory)
            require(values.isfinite().all(), "the model became NaN; try a lower --learning-rate")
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
        assert local_weight.grad is not None
        shared_weight.grad, local_weight.grad = local_weight.grad.cpu(), None
    optimizer.step()


def run_worker(
    rank: int,
    shared: Agent,
    optimizer: Optimizer,
    step_counts: Tensor,  # (workers,) shared; each worker writes its own entry, so there is no lock
    parent: Connection,
    args: Args,
    env_factory: CloudpickleWrapper,
) -> None:
    initialize_worker()
    tune_allocator()
    args = replace(args, seed=derive_seed(args.seed, rank), env_factory=env_factory.fn)

    def should_continue() -> bool:
        # The parent sends nothing, so the pipe is readable only once the parent has closed it.
        return int(step_counts.sum()) < args.total_timesteps and not parent.poll()

    with (
        report_errors(parent),
        configure_runtime(args) as device,
        make_envs(args, args.num_envs) as envs,
    ):
        local = copy.deepcopy(shared).to(device)
        collector = RolloutCollector(local, envs, args.seed, args)
        reported_at = time.monotonic()
        while should_continue():
            with torch.no_grad():
                torch._foreach_copy_(list(local.parameters()), list(shared.parameters()))
            diagnostics = compute_gradients(local, collector.collect_rollout(), args)
            remaining = max(0, 1 - int(step_counts.sum()) / args.total_timesteps)
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            set_learning_rate(optimizer, learning_rate)
            apply_gradients(local, shared, optimizer)
            step_counts[rank] += args.num_steps * args.num_envs

            if collector.episodes or not should_continue() or time.monotonic() > reported_at + 0.5:
                losses = {name: np.float32(value.item()) for name, value in diagnostics.items()}
                parent.send((collector.episodes, losses, learning_rate))
                collector.episodes, reported_at = [], time.monotonic()


class WorkerPool:
    """Starts the workers, and logs what they report."""

    def __init__(self, run: Run, optimizer: Optimizer, worker_count: int) -> None:
        # A fork would deadlock the emulator's threads, and Windows has none.
        context = torch.multiprocessing.get_context("spawn")
        self.run = run
        self.step_counts = torch.zeros(worker_count, dtype=torch.int64).share_memory_()
        self.step_counts[0] = run.step
        self.workers: dict[Any, Any] = {}
        args = replace(run.args, seed=run.seed, env_factory=None)
        for rank in range(worker_count):
            pipe, worker_pipe = context.Pipe()
            inputs = rank, run.agent, optimizer, self.step_counts, worker_pipe, args
            factory = CloudpickleWrapper(run.args.env_factory)
            worker = context.Process(None, run_worker, f"worker {rank}", (*inputs, factory))
            with block_stop_signals(), worker_pipe:
                worker.start()
            self.workers[pipe] = worker

    def receive_reports(self, timeout_seconds: float = 0) -> None:
        run = self.run
        # Checked before reading, so that the last report of a worker that has exited is not lost.
        exited = [pipe for pipe, worker in self.workers.items() if not worker.is_alive()]
        ready: list[Any] = wait(list(self.workers), timeout_seconds)
        for pipe in ready:
            with suppress(EOFError, ConnectionError):
                while pipe.poll():
                    if isinstance(report := pipe.recv(), Exception):
                        self.save_and_raise(report)
                    episodes, losses, learning_rate = report
                    run.record_steps(int(self.step_counts.sum()) - run.step, episodes)
                    run.log_losses(losses, learning_rate)
        for pipe in exited:
            if self.workers[pipe].exitcode or self.step_counts.sum() < run.args.total_timesteps:
                cause = describe_exit(self.workers[pipe])
                self.save_and_raise(UsageError(f"{cause}; --resume continues the run"))
            del self.workers[pipe]

    def save_and_raise(self, error: Exception) -> None:
        """Unless it has diverged, the shared model is not affected by a worker's failure."""
        if "--learning-rate" not in str(error):
            self.run.save_checkpoint_if_due()
            self.run.save_checkpoint()
        raise error

    def close(self) -> None:
        for pipe in self.workers:
            pipe.close()
        join_workers(self.workers.values())


def make_a3c_optimizer(agent: Agent, args: Args) -> Optimizer:
    if args.optimizer == "muon":
        hidden = [*agent.encoder.parameters(), *agent.core.parameters()]
        return Muon(agent, hidden, args.learning_rate)
    if args.optimizer == "adam":
        return FusedAdam(agent.parameters(), args.learning_rate, amsgrad=args.amsgrad)
    learning_rate = torch.tensor(args.learning_rate)
    return torch.optim.RMSprop(agent.parameters(), learning_rate, eps=1e-5, foreach=True)


def make_shared_optimizer(shared: Agent, args: Args) -> Optimizer:
    """Its statistics are shared between the workers: Mnih et al., section 7."""
    optimizer = make_a3c_optimizer(shared, args)
    share_optimizer_state(optimizer)
    return optimizer


def collect_random_frames(run: Run) -> Tensor:
    envs = run.envs
    frames = [envs.reset(seed=run.seed)[0]]
    for _ in range(64):
        obs, _, _, _, info = envs.step(np.random.randint(envs.num_actions, size=envs.num_envs))
        run.record_steps(envs.num_envs, info["episodes"])
        frames.append(obs)
    return torch.as_tensor(np.concatenate(frames))


def make_region_mask(region: str, size: int, is_invaders: bool) -> Tensor:
    """(size, size). The playfield is the screen or, in SpaceInvaders, its rows 35 to 195."""
    top, bottom = (35, 195) if is_invaders else (0, 210)
    y = (torch.arange(210)[:, None] + 0.5 - top) / (bottom - top)
    x = (torch.arange(160)[None, :] + 0.5) / 160
    screen = (REGIONS[region](y, x) & (y >= 0) & (y < 1)).expand(210, 160)
    coverage = cv2.resize(screen.float().numpy(), (size, size), interpolation=cv2.INTER_AREA)
    # The last two regions hide objects, so they include partly covered pixels.
    return torch.as_tensor(coverage > (0.01 if region in ("barrier", "agent") else 0.5))


def evaluate_ablations(args: Args) -> Result:
    """Evaluates the same seeds with each region masked, and prints a table."""
    is_invaders, choice = "SpaceInvaders" in args.env_id, args.ablate or "none"
    known = list(REGIONS) if is_invaders else list(REGIONS)[:-2]
    require(
        choice in [*known, "all"], f"for {args.env_id}, --ablate is one of: all {' '.join(known)}"
    )
    agent, _ = load_agent(args, Agent)
    results: dict[str, Any] = {}
    content = dict(
        checkpoint=args.evaluate, greedy=args.greedy, first_life=args.first_life, regions=results
    )
    with open_evaluation_directory(args) as directory:
        print("| Blanked | Score | Clipped score |\n|---|---|---|")
        for region in known if choice == "all" else [choice]:
            mask = make_region_mask(region, args.screen_size, is_invaders)
            agent.pixel_mask = mask[..., None].to(args.device)
            video_path = directory / f"{region}.webm"
            results[region] = evaluate_policy(agent, args, video_path, first_life=args.first_life)
            scores = results[region]["returns"], results[region]["clipped_returns"]
            cells = [f"{np.mean(x):.1f} +/- {np.std(x):.1f}" for x in scores]
            print(f"| {region} | {' | '.join(cells)} |", flush=True)
            save_json(content, directory / "ablation.json")
        print(f"saved in {directory}")
    agent.pixel_mask = None
    return Result(agent, directory, content)


def train_synchronously(args: Args, on_evaluation: EvaluationHook | None) -> Result:
    with configure_runtime(args) as device, make_envs(args, args.num_envs) as envs:
        agent = Agent(envs, args).to(device)
        optimizer = make_a3c_optimizer(agent, args)

        with Run(args, envs, agent, on_evaluation, optimizer=optimizer) as run:
            if args.subtract_background and run.step == 0 and run.is_new_env:
                agent.scaler.fit_background(collect_random_frames(run), args.frame_stack)
            collector = RolloutCollector(agent, envs, derive_seed(run.seed, 0), args)
            while run.should_continue():
                learning_rate = run.anneal_value(args.learning_rate, args.anneal_lr)
                set_learning_rate(optimizer, learning_rate)
                rollout = collector.collect_rollout()
                run.record_steps(args.num_steps * args.num_envs, collector.episodes)
                collector.episodes = []
                diagnostics = compute_gradients(agent, rollout, args)
                optimizer.step()
                run.log_losses(diagnostics, learning_rate)
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def train_asynchronously(args: Args, on_evaluation: EvaluationHook | None) -> Result:
    worker_count = args.num_workers or min(count_available_cores(), 8)
    rollout_bytes = args.num_steps * args.num_envs * ACTIVATION_BYTES_PER_PIXEL * args.obs_bytes
    require_memory(worker_count, WORKER_BYTES + rollout_bytes, "--num-workers")
    with configure_runtime(args):
        with make_envs(args, 1) as envs:  # only for its spaces; the workers have their own
            shared = Agent(envs, args).share_memory()
        envs.description += f", {worker_count} workers"
        optimizer = make_shared_optimizer(shared, args)

        with Run(args, envs, shared, on_evaluation, optimizer=optimizer) as run:
            if args.subtract_background and run.step == 0 and run.is_new_env:
                with make_envs(args, args.num_envs) as run.envs:
                    shared.scaler.fit_background(collect_random_frames(run), args.frame_stack)
            with closing(WorkerPool(run, optimizer, worker_count)) as pool:
                # The workers exit at --total-timesteps, after reporting their last episodes.
                while pool.workers and not run.should_stop():
                    pool.receive_reports(timeout_seconds=0.2)
                    run.save_checkpoint_if_due()
                    if run.should_continue():
                        run.evaluate_if_due(poll_workers=pool.receive_reports)
    return run.evaluate_and_summarize()


def train(
    args: Args, env_factory: EnvFactory | None = None, on_evaluation: EvaluationHook | None = None
) -> Result:
    args = prepare_args(args, env_factory)
    if args.ablate or args.first_life:
        return evaluate_ablations(args)
    if args.evaluate:
        return evaluate_checkpoint(args, Agent)
    step_bytes = args.num_envs * ACTIVATION_BYTES_PER_PIXEL * args.obs_bytes
    require_memory(args.num_steps, step_bytes, "--num-steps")
    return (train_synchronously if args.synchronous else train_asynchronously)(args, on_evaluation)


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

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

import copy
import json
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import Optimizer

from common.args import (
    Count,
    EpisodeCount,
    Fraction,
    NonNegative,
    PixelArgs,
    Positive,
    ScreenSize,
    Size,
    parse_args,
    require_even_minibatches,
)
from common.checkpoint import read_checkpoint, rename_keys
from common.env_ids import PROCGEN_ID, RETRO_ID
from common.envs import AgentVectorEnv, EnvFactory, make_envs
from common.envs.procgen import get_held_out_kwargs, get_level_range
from common.envs.retro import Level, find_levels
from common.errors import require
from common.evaluation import Result, evaluate_checkpoint, evaluate_policy
from common.graphs import GraphFunction
from common.layers import (
    FlattenPixels,
    PixelScaler,
    ReturnMoments,
    init_orthogonal,
    require_screen_size,
)
from common.optim import make_optimizer, set_learning_rate
from common.run import EvaluationHook, Run, prepare_args
from common.runtime import configure_runtime, require_memory, run_command, use_threads


@dataclass
class Args(PixelArgs):
    algorithm = "ppo_retro"
    env_hint = "use ppo_control.py for state vectors, and ppo_multimodal.py for anything else"
    network_flags = (*PixelArgs.network_flags, "network")
    resume_flags = (*PixelArgs.resume_flags, "optimizer")
    env_id_flags = (*PixelArgs.env_id_flags, "test_levels")
    env_flags = (*PixelArgs.env_flags, "test_levels")
    evaluation_flags = (*PixelArgs.evaluation_flags, "test_levels")

    preset: Literal["fast", "procgen", "paper"] = "fast"  # Procgen's ids default to procgen
    env_id: str = "Airstriker-Genesis-v0"  # or a game,state CSV, contest-train or a Procgen id
    test_levels: str | None = None  # held-out levels, named like --env-id, to evaluate on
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
    graphs: bool = True  # replay recorded tensor operations; --no-graphs is for debugging

    def select_preset(self) -> str | None:
        return "procgen" if PROCGEN_ID.fullmatch(self.env_id) else None

    def validate_args(self) -> None:
        self.require_switch(self.optimizer == "muon", "--optimizer muon", "weight_decay")
        require_even_minibatches(self.num_envs * self.num_steps, self.num_minibatches)
        require(self.eval_episodes or not self.test_levels, "--test-levels needs --eval-episodes")

    @staticmethod
    def migrate_format_1(checkpoint: dict) -> None:
        rename_keys(checkpoint.get("parts", {}), {"scaler": "reward_scaler"})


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


def make_encoder(obs_shape: tuple[int, ...], network: str) -> nn.Module:
    size, _, channels = obs_shape
    convolutions, hidden = NETWORKS[network]
    require_screen_size(size, convolutions)
    is_pooled = network == "whitened"
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        convolution = WhitenedConv2d if is_pooled and not layers else nn.Conv2d
        layers += [init_orthogonal(convolution(channels, filters, kernel, stride, int(is_pooled)))]
        channels, size = filters, (size + 2 * is_pooled - kernel) // stride + 1
        if is_pooled:  # what is learned about an object then also holds at nearby positions
            layers += [nn.MaxPool2d(3, stride=2, padding=1)]
            size = (size + 1) // 2
        layers += [nn.ReLU(inplace=True)]
    layers += [FlattenPixels(), init_orthogonal(nn.Linear(channels * size**2, hidden))]
    if network != "nature":
        layers += [nn.LayerNorm(hidden)]
    encoder: Any = nn.Sequential(*layers, nn.ReLU(inplace=True))
    return encoder.to(memory_format=torch.channels_last)


class Agent(nn.Module):
    """An actor and a critic on one shared encoder."""

    def __init__(self, envs: AgentVectorEnv, args: Args) -> None:
        super().__init__()
        self.greedy = args.greedy
        self.use_bfloat16 = args.precision == "bfloat16"
        self.scaler = PixelScaler(envs.obs_shape, args.precision)
        self.encoder = make_encoder(envs.obs_shape, args.network)
        _, hidden = NETWORKS[args.network]
        self.actor = init_orthogonal(nn.Linear(hidden, envs.num_actions), gain=0.01)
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

    @torch.no_grad()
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


class RewardScaler(ReturnMoments):
    """Divides rewards by the standard deviation of the discounted return, and clips outliers."""

    def forward(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:  # all (T, N)
        self.update_statistics(reward, done)
        return (reward / self.moments.std.item()).clip(-10, 10)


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


def compute_policy_loss(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """Equation 7, negated: moving the ratio further than `clip` from 1 does not lower the loss."""
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped_ratio * advantage).mean()


def compute_value_loss(
    value: Tensor, old_value: Tensor, target: Tensor, clip: Tensor | None
) -> Tensor:
    """The squared error of equation 9; with `clip`, the maximum of it and its clipped form."""
    error = (value - target).square()
    if clip is not None:
        clipped_value = old_value + (value - old_value).clamp(-clip, clip)
        error = torch.max(error, (clipped_value - target).square())
    return error.mean()


def compute_ppo_loss(
    agent: Agent, batch: Batch, clip: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """Equation 9, negated, and its diagnostics."""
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
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": ((ratio - 1).abs() > clip).float().mean(),
        "explained_variance": 1 - batch.advantage.var() / (target.var() + 1e-8),
    }


def take_gradient_step(
    agent: Agent, optimizer: Optimizer, args: Args, clip: Tensor, *batch: Tensor
) -> dict[str, Tensor]:
    loss, diagnostics = compute_ppo_loss(agent, Batch(*batch), clip, args)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
    optimizer.step()
    return {name: value.detach() for name, value in diagnostics.items()}


def get_levels(args: Args) -> list[Level]:
    """The console levels. An env_factory has none, and Procgen too many to treat one by one."""
    if args.env_factory or PROCGEN_ID.fullmatch(args.env_id):
        return []
    require(
        RETRO_ID.fullmatch(args.env_id),
        f"{args.env_id} is no stable-retro game, such as Airstriker-Genesis, no Procgen game, such "
        "as envpool:StarpilotEasy-v0, no .csv file and not contest-train or contest-test; use "
        f"ppo_atari.py for plain images, or {args.env_hint}",
    )
    return find_levels(args.env_id, args.get_env_kwargs())


class LevelLogger:
    """Logs the returns of each console level."""

    def __init__(self, args: Args) -> None:
        self.levels = get_levels(args)
        self.returns: dict[Level, deque[float]] = defaultdict(lambda: deque(maxlen=20))

    def log_episodes(self, info: dict[str, Any], run: Run) -> None:
        for episode in info["episodes"] if self.levels else []:
            level = self.levels[info["env_infos"][episode.env_index]["level"]]
            self.returns[level].append(episode.score)
            scalars = {f"levels/{level}": episode.score}
            if len(self.returns) == len(self.levels):
                # Short episodes dominate charts/episodic_return. Here each level has equal weight.
                scalars["charts/mean_over_levels"] = fmean(map(fmean, self.returns.values()))
            run.logger.log_scalars(scalars, run.step)


def has_replaced_levels(args: Args) -> bool:
    """True if levels were typed with a saved run, so that its --test-levels no longer apply."""
    if "test_levels" not in args.implicit or args.resume:
        return False
    if PROCGEN_ID.fullmatch(args.env_id) and "env_kwargs" not in args.implicit:
        return True
    return bool(args.evaluate) and "env_id" not in args.implicit


def get_test_args(args: Args) -> Args:
    """The settings for evaluation: on --test-levels, if there are any."""
    if not args.test_levels:
        return args
    kwargs = {k: v for k, v in args.get_env_kwargs().items() if k != "state"}
    if PROCGEN_ID.fullmatch(args.test_levels):
        kwargs = get_held_out_kwargs(kwargs)
    return replace(args, env_id=args.test_levels, env_kwargs=json.dumps(kwargs), env_factory=None)


def print_level_table(results: dict[str, Any]) -> None:
    print("| Level | Score | Steps |\n|---|---|---|")
    for name, result in results.items():
        score = f"{result['mean']:.1f} +/- {result['std']:.1f}"
        print("|", name.replace("|", "\\|"), f"| {score} | {fmean(result['lengths']):.0f} |")


def evaluate_levels(
    agent: nn.Module, args: Args, video_path: Path | None = None, **options: Any
) -> dict[str, Any]:
    """Evaluates on the test levels. A periodic evaluation has no `video_path`, and no table."""
    test_args = get_test_args(args)
    if get_levels(test_args):
        return evaluate_console_levels(agent, test_args, video_path, **options)
    result = evaluate_policy(agent, test_args, video_path, **options)
    if video_path and test_args is not args:  # the gap between the two measures memorisation
        training_result = evaluate_policy(agent, args, **options)
        print_level_table({"training levels": training_result, "test levels": result})
        result |= {"env_id": test_args.env_id, "training_levels": training_result}
    return result


def evaluate_console_levels(
    agent: nn.Module, args: Args, video_path: Path | None, **options: Any
) -> dict[str, Any]:
    """Runs --eval-episodes episodes on each level. The video shows the first."""
    results = {}
    for index, level in enumerate(get_levels(args)):
        kwargs = json.dumps(args.get_env_kwargs() | {"state": level.state})
        level_args = replace(args, env_id=level.game, env_kwargs=kwargs)
        level_args.capture_video &= index == 0
        if not (result := evaluate_policy(agent, level_args, video_path, **options)):
            return {}
        results[str(level)] = result
    returns = [score for result in results.values() for score in result["returns"]]
    lengths = [length for result in results.values() for length in result["lengths"]]
    overall = dict(returns=returns, lengths=lengths, mean=fmean(returns), std=pstdev(returns))
    if video_path:
        print_level_table(results | {"mean": overall})
    return overall | {"env_id": args.env_id, "levels": results}


def validate_test_levels(args: Args) -> None:
    """Raises before training if the agent could not be evaluated on --test-levels."""
    test_args = get_test_args(args)
    require(
        args.env_factory
        or bool(PROCGEN_ID.fullmatch(args.env_id)) == bool(PROCGEN_ID.fullmatch(test_args.env_id)),
        "--env-id and --test-levels must both be Procgen ids, such as envpool:StarpilotEasy-v0, "
        "or both console levels",
    )
    if levels := get_levels(args):
        require(
            levels[0].rules.buttons == get_levels(test_args)[0].rules.buttons,
            "--test-levels have other buttons than --env-id; set buttons in --env-kwargs",
        )
    elif PROCGEN_ID.fullmatch(test_args.env_id):
        level_range = get_level_range(args.get_env_kwargs())
        if args.evaluate:  # typed levels would be reported as the training levels
            saved = read_checkpoint(args.evaluate)["args"]
            saved_range = get_level_range(json.loads(saved["env_kwargs"]))
            require(
                (args.env_id, level_range) == (saved["env_id"], saved_range),
                f"the run was trained on {saved['env_id']} with --env-kwargs "
                f"{saved['env_kwargs']}; to evaluate other levels, drop --test-levels",
            )
        require(
            level_range or test_args.env_id != args.env_id,
            "training uses every level, so none is left for --test-levels; train with "
            """--env-kwargs '{"num_levels": 200}'""",
        )
        make_envs(test_args, 1).close()


@use_threads(1)  # torch's idle threads would spin on the cores that the emulator needs
def collect_rollout(
    sample: GraphFunction,
    reward_scaler: RewardScaler,
    levels: LevelLogger,
    obs: np.ndarray,
    run: Run,
    args: Args,
) -> tuple[Batch, np.ndarray]:
    """Collects `num_steps` transitions from each environment. Also returns the next observation."""
    envs, shape = run.envs, (args.num_steps, args.num_envs)
    observations = np.empty(shape + envs.obs_shape, np.uint8)
    action = np.empty(shape, np.int64)
    log_prob, value, reward, final_value = np.zeros((4, *shape), np.float32)
    terminated, truncated = np.zeros((2, *shape), bool)
    for t in range(args.num_steps):
        observations[t] = obs
        action[t], log_prob[t], value[t] = sample(obs)
        # The reward is shaped in common/envs/retro.py, and a lost life counts as terminated.
        obs, reward[t], terminated[t], truncated[t], info = envs.step(action[t])
        run.record_steps(args.num_envs, info["episodes"])
        levels.log_episodes(info, run)
        if truncated[t].any():  # obs is already the first of the next episode
            _, _, final_value[t] = sample(info["final_obs"])

    if args.normalize_reward:
        reward = reward_scaler(reward, terminated | truncated)
    _, _, last_value = sample(obs)
    next_value = np.where(truncated, final_value, np.vstack([value[1:], last_value]))
    advantage = compute_gae(
        reward, value, next_value, terminated, truncated, args.gamma, args.gae_lambda
    )
    columns = (observations, action, log_prob, value, advantage)
    return Batch(*(torch.as_tensor(x, device=args.device).flatten(0, 1) for x in columns)), obs


def update_agent(learn: GraphFunction, rollout: Batch, args: Args) -> dict[str, Tensor]:
    """Runs the epochs in shuffled minibatches. Returns the last epoch's mean diagnostics."""
    for _ in range(args.update_epochs):
        order = torch.randperm(len(rollout.obs), device=args.device)
        results = [
            learn(args.clip_coef, *(column.index_select(0, rows) for column in rollout))
            for rows in order.chunk(args.num_minibatches)
        ]
        means = {name: torch.stack([r[name] for r in results]).mean() for name in results[0]}
        if args.target_kl and means["approx_kl"] > args.target_kl:
            break
    return means


def train(
    args: Args, env_factory: EnvFactory | None = None, on_evaluation: EvaluationHook | None = None
) -> Result:
    args = prepare_args(args, env_factory)
    if args.test_levels and has_replaced_levels(args):
        print("evaluation uses the levels of --env-id and --env-kwargs, not --test-levels")
        args = replace(args, test_levels=None)
    if args.test_levels:
        validate_test_levels(args)
    if args.evaluate:
        return evaluate_checkpoint(args, Agent, evaluate_levels)
    levels = LevelLogger(args)
    require_memory(args.num_steps, 3 * args.num_envs * args.obs_bytes, "--num-steps")
    with configure_runtime(args) as device, make_envs(args, args.num_envs) as envs:
        agent = Agent(envs, args).to(device)
        optimizer = make_optimizer(agent, agent.encoder.parameters(), args, eps=1e-5)
        # A copy acts, so that the weights are cast to bfloat16 once per rollout, not once per step.
        rollout_agent = copy.deepcopy(agent)
        rollout_agent.encoder.to(getattr(torch, args.precision))
        sample = GraphFunction(rollout_agent.sample_action, args, to_numpy=True)
        learn = GraphFunction(partial(take_gradient_step, agent, optimizer, args), args)
        reward_scaler = RewardScaler(args.num_envs, args.gamma)
        parts: dict[str, Any] = dict(optimizer=optimizer, reward_scaler=reward_scaler)

        with Run(args, envs, agent, on_evaluation, evaluate=evaluate_levels, **parts) as run:
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                learning_rate = run.anneal_value(args.learning_rate, args.anneal_lr)
                set_learning_rate(optimizer, learning_rate)
                # Fine-tuning keeps the input statistics that the weights were trained with.
                if args.network != "nature" and run.step == 0 and not run.init_from:
                    rollout, obs = collect_rollout(sample, reward_scaler, levels, obs, run, args)
                    agent.fit_input_statistics(rollout.obs, args.frame_stack)
                rollout_agent.load_state_dict(agent.state_dict())
                rollout, obs = collect_rollout(sample, reward_scaler, levels, obs, run, args)
                run.log_losses(update_agent(learn, rollout, args), learning_rate)
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

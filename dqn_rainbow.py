"""Rainbow: deep Q-learning from pixels or vectors, with six switchable improvements.

DQN learns the value Q(obs, action) from a replay buffer of past transitions. Its target is the
reward plus the highest next value under a delayed copy of the network. Rainbow adds:

    double Q-learning    one network selects the next action, the other values it  --no-double
    dueling heads        Q is the state's value plus the action's advantage        --no-dueling
    prioritised replay   transitions with a high loss are sampled more often       --no-prioritized
    n-step returns       rewards propagate n steps per update                      --n-step 1
    distributions (C51)  predict the return's distribution, not its mean        --no-distributional
    noisy layers         explore by learned noise on the weights, not epsilon      --no-noisy

Hessel et al. (2018), "Rainbow: Combining Improvements in Deep Reinforcement Learning",
arxiv.org/abs/1710.02298. `data-efficient` is from van Hasselt et al. (2019),
arxiv.org/abs/1906.05243. Departures in both: several environments run in parallel, at the papers'
ratio of updates to steps; importance weights are scaled by the largest in the batch; gradients are
not clipped; actions are random until learning starts; evaluation is without noise, at epsilon
0.001; FIRE replaces the first action of each life; and --precision auto may use bfloat16. Outside
Atari, where rewards are not clipped, they are rescaled so that the returns fit the support.

`strong`, the default, departs further: ppo_atari.py's max-pooled network on 42x42 frames, its Muon
optimiser with weight decay, half the replay ratio, and an initial return distribution near 0.
`fast`, which is fitted to Pong, has no pooling or weight decay, a lower gamma, a larger n, and
reward rescaling on Atari too. `vector`, the default for observations other than images, has an MLP
on normalised inputs. It is epsilon-greedy, which makes its update cheaper. Action masks restrict
acting, exploration and the target's argmax.

    python dqn_rainbow.py --env-id BreakoutNoFrameskip-v4
    python dqn_rainbow.py --env-id CartPole-v1
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete, flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from common import (
    Count,
    FlattenPixels,
    Fraction,
    Muon,
    Natural,
    NonNegative,
    PixelArgs,
    PixelScaler,
    Positive,
    Result,
    RewardScaler,
    Run,
    ScreenSize,
    Size,
    apply_action_mask,
    compile_if_enabled,
    count_features,
    evaluate_checkpoint,
    has_images,
    make_normalizer,
    parse_args,
    prepare_run,
    require,
    require_actions,
    require_memory,
    run_command,
)


@dataclass
class Args(PixelArgs):
    algorithm = "dqn_rainbow"
    supports_action_masks = True
    network_flags = (*PixelArgs.network_flags, "network", "dueling", "noisy", "distributional")
    network_flags += ("n_atoms", "noise_std", "hidden_size")
    resume_flags = (*PixelArgs.resume_flags, "optimizer", "prioritized")

    # The defaults shown are strong's. Without this flag, observations other than images get vector.
    preset: Literal["strong", "fast", "paper", "data-efficient", "vector"] = "strong"
    env_id: str = "PongNoFrameskip-v4"  # an Atari id, or any environment with Discrete actions
    total_timesteps: Count = 1_000_000  # agent steps, summed over all environments
    screen_size: ScreenSize = 42  # frames are resized to a square of this side
    network: Literal["pooled", "small", "nature", "data-efficient"] = "pooled"  # see NETWORKS
    hidden_size: Size = 64  # with --preset vector, the units in each hidden layer
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the encoder; the heads get Adam
    greedy: bool = False  # evaluate at epsilon 0 instead of 0.001
    double: bool = True  # the online network selects the next action
    dueling: bool = True  # separate heads for the state's value and the actions' advantages
    prioritized: bool = True  # sample transitions by their last loss
    n_step: Count = 3  # rewards in each target
    distributional: bool = True  # predict a distribution over --n-atoms returns
    noisy: bool = True  # explore by noisy layers; without them, epsilon-greedy
    num_envs: Size = 8  # parallel environments
    buffer_size: Count = 500_000  # the capacity of the replay buffer, in transitions
    learning_starts: Natural = 10_000  # random steps; by default at most 10% of the budget
    train_frequency: Count = 32  # steps per update, whatever --num-envs is
    batch_size: Count = 128  # transitions per update
    target_network_frequency: Count = 2_000  # steps between copies to the target network
    learning_rate: Positive = 1e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    weight_decay: NonNegative = 0.1  # with muon, of the encoder's matrices
    adam_eps: Positive = 1e-7  # the epsilon in Adam's denominator
    gamma: Fraction = 0.99  # the discount factor
    n_atoms: Size = 51  # the number of returns in the distribution's support
    v_min: float | None = None  # the lowest atom; None: derived from the environment and --gamma
    v_max: float | None = None  # the highest atom; None: likewise
    priority_alpha: NonNegative = 0.5  # transitions are sampled in proportion to loss ** alpha
    priority_beta: Fraction = 0.2  # the initial importance-sampling exponent; it rises to 1
    noise_std: Positive = 0.1  # the initial standard deviation in the noisy layers
    anneal_noise: bool = True  # decay the noise to 0, since it limits the final score
    end_e: Fraction = 0.01  # with --no-noisy, the final epsilon
    exploration_fraction: Positive = 0.1  # with --no-noisy, epsilon decays over this fraction
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    @property
    def is_vector(self) -> bool:
        return self.preset == "vector"

    @property
    def is_small_network(self) -> bool:
        """These have LayerNorm, subtract the mean frame, and start with returns near 0."""
        return self.network in ("pooled", "small")

    def get_defaults(self) -> dict[str, Any]:
        has_preset = self.is_explicit("preset") or self.saved_run
        return {} if has_preset or has_images(self) else {"preset": "vector"}

    def get_env_config(self) -> Any:
        return replace(super().get_env_config(), encoding="vector" if self.is_vector else "pixels")

    def validate_args(self) -> None:
        pixel_flags = ("network", "screen_size", "grayscale", "from_pixels")
        self.reject_inactive_flags(not self.is_vector, "image observations", *pixel_flags)
        require(not self.is_vector or self.frame_stack == 1, "--frame-stack needs images; drop it")
        self.reject_inactive_flags(self.is_vector, "--preset vector", "hidden_size")
        self.reject_inactive_flags(
            self.distributional, "--distributional", "n_atoms", "v_min", "v_max"
        )
        self.reject_inactive_flags(
            self.prioritized, "--prioritized", "priority_alpha", "priority_beta"
        )
        if self.weight_decay:
            self.reject_inactive_flags(self.optimizer == "muon", "--optimizer muon", "weight_decay")
        self.reject_inactive_flags(self.noisy, "--noisy", "noise_std", "anneal_noise")
        self.reject_inactive_flags(not self.noisy, "--no-noisy", "end_e", "exploration_fraction")
        first_update = max(self.learning_starts, self.n_step * self.num_envs) + self.train_frequency
        require(
            first_update <= min(self.total_timesteps, self.buffer_size),
            f"learning begins at step {first_update:,}; lower --learning-starts, or raise "
            "--total-timesteps and --buffer-size to that",
        )


PAPER_DEFAULTS = dict(screen_size=84, optimizer="adam", anneal_lr=False, batch_size=32, num_envs=4)
PAPER_DEFAULTS |= dict(adam_eps=1.5e-4, gamma=0.99, priority_beta=0.4, anneal_noise=False)
PAPER_DEFAULTS |= dict(weight_decay=0.0)
SHORT_RUN_DEFAULTS = dict(network="small", buffer_size=200_000, weight_decay=0.0)
PRESETS: dict[str, dict[str, Any]] = {
    "fast": dict(SHORT_RUN_DEFAULTS, total_timesteps=400_000, n_step=5, gamma=0.97),
    "paper": dict(
        PAPER_DEFAULTS,
        total_timesteps=50_000_000,
        network="nature",
        n_step=3,
        buffer_size=1_000_000,
        learning_starts=20_000,
        train_frequency=4,
        target_network_frequency=8_000,
        learning_rate=6.25e-5,
        noise_std=0.5,
        exploration_fraction=0.00125,
    ),
    "data-efficient": dict(
        PAPER_DEFAULTS,
        total_timesteps=100_000,
        network="data-efficient",
        n_step=20,
        buffer_size=101_000,
        learning_starts=1_600,
        train_frequency=1,
        target_network_frequency=2_000,
        learning_rate=1e-4,
        noise_std=0.1,
    ),
    "vector": dict(
        SHORT_RUN_DEFAULTS,
        total_timesteps=150_000,
        frame_stack=1,
        precision="float32",
        n_step=8,
        noisy=False,
        exploration_fraction=0.05,
        num_envs=16,
        learning_starts=1_000,
        train_frequency=8,
        target_network_frequency=250,
        learning_rate=2e-3,
    ),
}
Args.presets = PRESETS

# Convolutions as (filters, kernel, stride), and the units in each head's hidden layer.
NETWORKS = {
    "pooled": ([(16, 4, 2), (32, 3, 1), (32, 3, 1)], 128),  # each is padded and max-pooled
    "small": ([(16, 4, 2), (32, 4, 2), (32, 3, 2)], 128),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
    "data-efficient": ([(32, 5, 5), (64, 5, 5)], 256),
}


class NoisyLinear(nn.Linear):
    """Fortunato et al. (2018), equations 9 to 11, with new noise at each training call."""

    noise_scale: Tensor

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("noise_scale", torch.ones(()))  # decayed by --anneal-noise
        self.weight_std = nn.Parameter(torch.full_like(self.weight, std / math.sqrt(inputs)))
        self.bias_std = nn.Parameter(torch.full_like(self.bias, std / math.sqrt(inputs)))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        noise = torch.randn(self.in_features + self.out_features, device=x.device)
        noise = (noise.sign() * (self.noise_scale * noise.abs()).sqrt()).to(self.weight.dtype)
        noise_in, noise_out = noise.split([self.in_features, self.out_features])
        weight = self.weight.addcmul(self.weight_std, noise_out.outer(noise_in))
        return F.linear(x, weight, self.bias.addcmul(self.bias_std, noise_out))


def get_support_range(envs: VectorEnv, args: Args) -> tuple[float, float]:
    """By default, the discounted sum of the env's max_mean_reward: 10 on Atari at gamma 0.99."""
    max_mean_reward = envs.metadata.get("max_mean_reward", 0.1)
    limit = round(max(max_mean_reward / max(1 - args.gamma, 1e-3), 5), 3)
    v_min = -limit if args.v_min is None else args.v_min
    v_max = limit if args.v_max is None else args.v_max
    require(args.n_atoms > 1 and v_min < v_max, "need --v-min < --v-max and 2 or more --n-atoms")
    return v_min, v_max


def make_encoder(input_shape: tuple[int, ...], args: Args) -> tuple[nn.Module, int]:
    """Returns the convolutions and the number of features that they output."""
    (convolutions, _), channels = NETWORKS[args.network], input_shape[0]
    is_pooled = args.network == "pooled"
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        layers += [nn.Conv2d(channels, filters, kernel, stride, padding=int(is_pooled))]
        layers += [nn.MaxPool2d(3, stride=2, padding=1)] * is_pooled + [nn.ReLU(inplace=True)]
        channels = filters
    features = count_features(layers, input_shape)
    norm = nn.LayerNorm(features) if args.is_small_network else nn.Identity()
    encoder: Any = nn.Sequential(*layers, FlattenPixels(), norm)
    return encoder.to(memory_format=torch.channels_last), features


class Agent(nn.Module):
    support: Tensor
    scaler: Any  # a PixelScaler or a Normalizer
    encoder: nn.Module

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        require_actions(envs.single_action_space, Discrete)
        self.num_actions = flatdim(envs.single_action_space)
        self.eval_epsilon = 0 if args.greedy else 0.001
        obs_shape: Any = envs.single_observation_space.shape
        self.use_bfloat16 = args.precision == "bfloat16"
        if len(obs_shape) == 1:
            features = hidden = args.hidden_size
            self.scaler = make_normalizer(envs)
            first_layer = nn.Linear(obs_shape[0], features)
            self.encoder = nn.Sequential(first_layer, nn.ReLU(), nn.LayerNorm(features))
        else:
            self.scaler = PixelScaler(obs_shape, args.precision)
            self.encoder, features = make_encoder(self.scaler.output_shape, args)
            hidden = NETWORKS[args.network][1]

        self.atoms = args.n_atoms if args.distributional else 1
        support = torch.linspace(*get_support_range(envs, args), self.atoms)
        self.register_buffer("support", support, persistent=False)
        linear: Any = partial(NoisyLinear, std=args.noise_std) if args.noisy else nn.Linear
        # The first head gives each action's advantage; the second, if dueling, the state's value.
        outputs = [self.num_actions, 1] if args.dueling else [self.num_actions]
        self.hidden = nn.ModuleList(linear(features, hidden) for _ in outputs)
        self.heads = nn.ModuleList(linear(hidden, count * self.atoms) for count in outputs)
        if args.distributional and args.is_small_network:
            # Start with returns near 0. A uniform distribution takes many updates to narrow.
            distance = self.support.abs() / self.support.abs().max()
            self.heads[-1].bias.data = -20 * distance.repeat(outputs[-1])

    def forward(self, obs: Tensor) -> Tensor:
        """(B, actions, atoms): logits over the support or, with a single atom, Q itself."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.use_bfloat16):
            features = self.encoder(self.scaler(obs))
            hidden = [layer(features).relu() for layer in self.hidden]
        advantage, *value = (
            head(x.float()).unflatten(1, (-1, self.atoms))
            for head, x in zip(self.heads, hidden, strict=True)
        )
        return value[0] + advantage - advantage.mean(1, keepdim=True) if value else advantage

    def get_q_values(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1) if self.atoms == 1 else outputs.softmax(-1) @ self.support

    @compile_if_enabled
    def select_greedy_action(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return apply_action_mask(self.get_q_values(self(obs)), action_mask).argmax(1)

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """For evaluation. A rare random action breaks deterministic loops."""
        action = apply_action_mask(self.get_q_values(self(obs)), action_mask).argmax(1)
        if not self.eval_epsilon:
            return action
        is_random = torch.rand(action.shape, device=obs.device) < self.eval_epsilon
        if action_mask is None or not action_mask.shape[1]:
            return torch.where(is_random, torch.randint_like(action, self.num_actions), action)
        keys = torch.rand(action_mask.shape, device=obs.device)
        return torch.where(is_random, apply_action_mask(keys, action_mask).argmax(1), action)


Mask = np.ndarray | None  # bool (N, actions); None or (N, 0) allows every action


class Batch(NamedTuple):
    obs: Tensor  # (B, H, W, C) or (B, D)
    action: Tensor  # (B,)
    returns: Tensor  # (B,) the discounted sum of up to n rewards
    discount: Tensor  # (B,) of the value that follows them; 0 after a termination
    next_obs: Tensor  # after those rewards
    weight: Tensor  # (B,) corrects the bias of sampling by priority
    next_action_mask: Tensor | None = None  # (B, actions), of next_obs


class SumTree:
    """Samples indices in proportion to their priority. It has one level of branches."""

    BRANCH_SIZE = 128

    def __init__(self, size: int) -> None:
        self.leaves = np.zeros((math.ceil(size / self.BRANCH_SIZE), self.BRANCH_SIZE), np.float32)
        self.sums = np.zeros(len(self.leaves))
        self.max_priority = np.ones(1, np.float32)

    def set_priorities(self, indices: np.ndarray, priority: np.ndarray | float) -> None:
        self.leaves.ravel()[indices] = priority
        branches = indices // self.BRANCH_SIZE
        self.sums[branches] = self.leaves[branches].sum(1)  # recomputed, so errors do not add up

    def sample_indices(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        # Both draws lie in (0, total] and take the first sum that reaches them: never an empty one.
        totals = self.sums.cumsum()
        strata = (np.arange(1, size + 1) - rng.random(size)) / size
        branches = totals.searchsorted(strata * totals[-1])
        within = self.leaves[branches].cumsum(1)
        leaves = (within < (1 - rng.random((size, 1))) * within[:, -1:]).sum(1)
        return branches * self.BRANCH_SIZE + leaves, self.leaves[branches, leaves]


class ReplayBuffer:
    """A ring of slots for each environment. Each frame is stored once; stacks are rebuilt.

    A slot holds an observation's newest frame and, once an action has been taken, that action
    and its outcome. The next slot holds the frame that followed. So the last frame of an episode
    has a slot of its own without an action, at which n-step windows stop. A vector counts as a
    frame in a stack of one.
    """

    def __init__(self, obs_shape: tuple[int, ...], args: Args, num_actions: int = 0) -> None:
        self.num_envs, self.stack, self.n_step = args.num_envs, args.frame_stack, args.n_step
        self.gamma = args.gamma
        self.length = args.buffer_size // args.num_envs
        min_size = 2 * (self.stack + self.n_step + 1) * self.num_envs
        require(args.buffer_size >= min_size, f"--buffer-size must be at least {min_size}")
        frame = (*obs_shape[:-1], obs_shape[-1] // self.stack)
        dtype = np.dtype(np.float64 if args.is_vector else np.uint8)
        slot_bytes = math.prod(frame) * dtype.itemsize + num_actions + 14
        require_memory(args.buffer_size, slot_bytes, "--buffer-size")
        self.layout: tuple[int, ...] = (self.length, self.num_envs, self.n_step)

        size = self.length * self.num_envs
        self.frames = np.zeros((size, *frame), dtype)
        self.age = np.zeros(size, np.int16)  # how many earlier frames of this episode the stack has
        self.has_action = np.zeros(size, bool)
        self.action = np.zeros(size, np.int16)
        self.reward = np.zeros(size, np.float32)
        self.terminated = np.zeros(size, bool)
        self.is_masked = np.zeros((size, num_actions), bool)  # stays zero without action masks
        self.priorities = SumTree(size)
        self.envs = np.arange(self.num_envs)
        self.written = np.zeros(self.num_envs, np.int64)  # slots so far, in each ring

    def __len__(self) -> int:
        return int(np.minimum(self.written, self.length).sum())

    def shift_slots(self, slots: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """The rings are interleaved: an environment's next slot lies num_envs further on."""
        return (slots + steps * self.num_envs) % len(self.frames)

    def write_frames(
        self, envs: np.ndarray, obs: np.ndarray, age: np.ndarray | int, action_mask: Mask = None
    ) -> None:
        slots = self.shift_slots(envs, self.written[envs])
        self.written[envs] += 1
        self.frames[slots] = obs[..., -self.frames.shape[-1] :]
        self.age[slots] = age
        self.has_action[slots] = False
        if action_mask is not None and action_mask.size:
            self.is_masked[slots] = ~action_mask[envs]
        # The oldest stack has just lost a frame, and the window n slots back is now complete.
        self.priorities.set_priorities(self.shift_slots(slots, self.stack - 1), 0)
        ready = self.shift_slots(slots, -self.n_step)
        self.priorities.set_priorities(ready, self.priorities.max_priority * self.has_action[ready])

    def add_first_obs(
        self, obs: np.ndarray, was_reset: np.ndarray, action_mask: Mask = None
    ) -> None:
        """Stores the first observation of each new episode."""
        if was_reset.any():
            self.write_frames(self.envs[was_reset], obs[was_reset], 0, action_mask)

    def add_transitions(
        self,
        action: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        next_obs: np.ndarray,
        next_action_mask: Mask = None,
    ) -> None:
        slots = self.shift_slots(self.envs, self.written - 1)
        self.has_action[slots] = True
        self.action[slots], self.reward[slots], self.terminated[slots] = action, reward, terminated
        age = np.minimum(self.age[slots] + 1, self.stack)
        self.write_frames(self.envs, next_obs, age, next_action_mask)

    def get_observations(self, slots: np.ndarray) -> Tensor:
        frames = []
        for back in reversed(range(self.stack)):
            frame = self.frames.take(self.shift_slots(slots, -back), axis=0)
            frame[self.age[slots] < back] = 0  # before the episode began
            frames.append(torch.from_numpy(frame))
        return torch.cat(frames, dim=-1)

    def get_windows(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the n slots that start at each of `slots`, and which belong to its episode."""
        window = self.shift_slots(slots[:, None], np.arange(self.n_step))  # (B, n)
        taken = self.has_action[window]
        taken[:, 1:] &= ~self.terminated[window[:, :-1]]
        return window, np.logical_and.accumulate(taken, axis=1)

    def get_transitions(self, slots: np.ndarray) -> tuple[Any, ...]:
        """The first five fields of Batch. The n-step return is the paper's equation 2."""
        window, taken = self.get_windows(slots)
        steps = taken.sum(1)
        returns = (self.reward[window] * taken) @ self.gamma ** np.arange(self.n_step)
        # Truncation shortens the window but still bootstraps; only termination masks the value.
        discount = self.gamma**steps * ~self.terminated[self.shift_slots(slots, steps - 1)]
        return (
            self.get_observations(slots),
            self.action[slots].astype(np.int64),
            returns.astype(np.float32),
            discount.astype(np.float32),
            self.get_observations(self.shift_slots(slots, steps)),
        )

    def sample_batch(
        self, size: int, beta: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, Batch]:
        """Schaul et al. (2016), algorithm 1."""
        slots, priority = self.priorities.sample_indices(size, rng)
        weight = (priority.min() / priority) ** beta
        next_slots = self.shift_slots(slots, self.get_windows(slots)[1].sum(1))
        next_action_mask = ~self.is_masked[next_slots]
        return slots, Batch._make([*self.get_transitions(slots), weight, next_action_mask])

    def update_priorities(self, slots: np.ndarray, priority: np.ndarray) -> None:
        self.priorities.set_priorities(slots, priority)
        self.priorities.max_priority[:] = max(self.priorities.max_priority[0], priority.max())

    def get_arrays(self) -> Iterator[np.ndarray]:
        """The arrays that an interrupted run saves and restores."""
        yield from (self.written, self.priorities.leaves, self.priorities.sums)
        yield self.priorities.max_priority
        columns = self.frames, self.age, self.has_action, self.action, self.reward, self.terminated
        for array in (*columns, self.is_masked):
            yield array[: self.written.max() * self.num_envs]


def get_reward_scale(reward_scaler: RewardScaler, v_min: float, v_max: float) -> float:
    """The power of 2 closest to 1 that brings the largest return within the support, above 1/8.

    The replay buffer holds unscaled rewards, so a new scale applies to all of them at once. It
    multiplies every Q-value alike, which leaves the greedy policy unchanged while they adjust.
    """
    low, high = reward_scaler.statistics.min_return, reward_scaler.statistics.max_return
    peak = max(low / v_min if v_min < 0 else 0, high / v_max if v_max > 0 else 0)
    exponent = math.ceil(math.log2(peak or 1))
    return 2.0 ** (exponent if exponent > 0 else min(exponent + 2, 0))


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


@compile_if_enabled
def compute_rainbow_loss(
    agent: Agent, target: Agent, batch: Batch, args: Args
) -> tuple[Tensor, ...]:
    """Returns each transition's loss, the error that sets its priority, and its Q-value."""
    rows = torch.arange(len(batch.action), device=batch.action.device)
    with torch.no_grad():
        next_outputs = target(batch.next_obs)
        selection_outputs = agent(batch.next_obs) if args.double else next_outputs
        next_q = apply_action_mask(agent.get_q_values(selection_outputs), batch.next_action_mask)
        next_output = next_outputs[rows, next_q.argmax(1)]  # (B, atoms)
    output = agent(batch.obs)[rows, batch.action]
    q_value = agent.get_q_values(output)
    if args.distributional:
        td_target = project_distribution(
            next_output.softmax(1), batch.returns, batch.discount, agent.support
        )
        loss = F.kl_div(output.log_softmax(1), td_target, reduction="none").sum(1)
        return loss, loss.detach().abs(), q_value.detach()  # rounding can leave it just below 0
    td_target = batch.returns + batch.discount * agent.get_q_values(next_output)
    loss = F.huber_loss(q_value, td_target, reduction="none")
    return loss, (q_value.detach() - td_target).abs(), q_value.detach()


def validate_reward_signs(reward: np.ndarray, v_min: float, v_max: float) -> None:
    """No scale makes a negative reward fit a non-negative support, or the reverse."""
    require(v_min < 0 or reward.min() >= 0, "a reward is negative; resume with --v-min below 0")
    require(v_max > 0 or reward.max() <= 0, "a reward is positive; resume with --v-max above 0")


def get_epsilon(step: int, args: Args) -> float:
    """The probability of a random action, after the warm-up."""
    if args.noisy:
        return 0.0
    return max(args.end_e, 1 - step / (args.exploration_fraction * args.total_timesteps))


def sample_random_actions(agent: Agent, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Uniform over the actions that `mask` (N, actions or 0) allows."""
    if mask.size:
        return (rng.random(mask.shape) + mask).argmax(1)
    return rng.integers(agent.num_actions, size=len(mask))


def update_agent(
    agent: Agent, target: Agent, optimizer: Optimizer, batch: Batch, scale: float, args: Args
) -> tuple[np.ndarray, dict[str, Tensor]]:
    """One gradient step, in units of `scale`. Returns the new priorities, and diagnostics."""
    batch = Batch._make(torch.as_tensor(column, device=args.device) for column in batch)
    limit = 2 * agent.support.abs().max()  # affects only an outlier that `scale` has discarded
    batch = batch._replace(returns=(batch.returns / scale).clamp(-limit, limit))
    losses, error, q_value = compute_rainbow_loss(agent, target, batch, args)
    loss = (batch.weight * losses).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    priority = (error + 1e-6) ** args.priority_alpha
    return priority.cpu().numpy(), {"td_loss": loss.detach(), "q_values": scale * q_value.mean()}


def make_optimizer(agent: Agent, args: Args) -> Optimizer:
    weights, lr = agent.parameters(), args.learning_rate
    if args.optimizer == "adam":
        return torch.optim.Adam(weights, lr, eps=args.adam_eps, fused=True)
    hidden = agent.encoder.parameters()  # Muon leaves the other weights to Adam
    return Muon(
        weights,
        hidden,
        lr,
        eps=args.adam_eps,
        weight_decay=args.weight_decay,
        precision=args.precision,
    )


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        # Saved with the run, so that a new --gamma cannot move them.
        args.v_min, args.v_max = v_min, v_max = get_support_range(envs, args)
        agent = Agent(envs, args).to(args.device)
        target = copy.deepcopy(agent)
        target.hidden.to(getattr(torch, args.precision))  # cast once per copy, not once per call
        replay = ReplayBuffer(envs.single_observation_space.shape, args, agent.num_actions)
        optimizer = make_optimizer(agent, args)
        is_paper = args.preset in ("paper", "data-efficient")
        reward_scaler = RewardScaler(args.num_envs, args.gamma, discards_outliers=not is_paper)
        has_fixed_scale = envs.metadata["clips_rewards"] and args.preset != "fast"
        stateful: Any = dict(target=target, optimizer=optimizer, reward_scaler=reward_scaler)

        with Run(args, envs, agent, on_evaluation, replay, **stateful) as run:
            if run.step == 0:  # --init-from has not loaded the target
                target.load_state_dict(agent.state_dict())
            learning_starts = min(run.limit_warmup(args.learning_starts), len(replay.frames))
            random_steps = args.learning_starts if run.is_new_env else 0
            rng = np.random.default_rng(run.seed)
            obs, info = envs.reset(seed=run.seed)
            replay.add_first_obs(obs, np.ones(args.num_envs, bool), info["action_mask"])
            while run.should_continue():
                epsilon = 1 if run.step < random_steps else get_epsilon(run.step, args)
                is_random, mask = rng.random(args.num_envs) < epsilon, info["action_mask"]
                inputs = [torch.as_tensor(x, device=args.device) for x in (obs, mask)]
                if args.is_vector:
                    agent.scaler.update_statistics(inputs[0])
                with torch.no_grad():
                    greedy_action = agent.select_greedy_action(*inputs).cpu().numpy()
                action = np.where(is_random, sample_random_actions(agent, mask, rng), greedy_action)
                obs, reward, terminated, _, info = envs.step(action)
                validate_reward_signs(reward, v_min, v_max)
                next_obs, next_action_mask = info["final_obs"], info["final_action_mask"]
                replay.add_transitions(action, reward, terminated, next_obs, next_action_mask)
                replay.add_first_obs(obs, info["was_reset"], info["action_mask"])
                run.record_steps(args.num_envs, info["episodes"])
                if not has_fixed_scale:  # the sum continues across a truncation, as the targets do
                    reward_scaler.update_statistics(reward, terminated)

                # The second condition waits for the first complete n-step window.
                if len(replay) >= learning_starts and replay.priorities.sums.any():
                    if run.is_new_env:  # before the first update
                        if args.is_small_network and not args.is_vector:
                            frames = replay.sample_batch(1024, 1, rng)[1].obs
                            agent.scaler.fit_background(frames, args.frame_stack)
                        target.load_state_dict(agent.state_dict())  # for the scaler's statistics
                    if args.anneal_lr:
                        optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                    if args.noisy and args.anneal_noise:
                        for layer in (*agent.hidden, *agent.heads):
                            layer.get_buffer("noise_scale").fill_(run.remaining_fraction**2)
                    scale = get_reward_scale(reward_scaler, v_min, v_max)
                    beta = 1 - (1 - args.priority_beta) * run.remaining_fraction
                    for _ in run.get_crossed_intervals(args.train_frequency):
                        slots, batch = replay.sample_batch(args.batch_size, beta, rng)
                        priority, losses = update_agent(
                            agent, target, optimizer, batch, scale, args
                        )
                        run.log_losses(losses, optimizer.param_groups[0]["lr"])
                        if args.prioritized:
                            replay.update_priorities(slots, priority)
                    if run.get_crossed_intervals(args.target_network_frequency):
                        target.load_state_dict(agent.state_dict())
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

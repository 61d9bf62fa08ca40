"""Proximal Policy Optimization (PPO) on images, grids and vectors, with composite actions.

The algorithm is that of ppo_atari.py. Each key of the observation has its own encoder: a CNN for an
image, an embedding and a CNN for a grid of categories, and a normalised layer for the vectors.
Their features are concatenated, and --memory adds a GRU. The policy is a product of independent
distributions: a categorical for each discrete choice, and a Gaussian for each continuous control.

Schulman et al. (2017), "Proximal Policy Optimization Algorithms", arxiv.org/abs/1707.06347.

A choice with one option per cell of a grid gets the fully convolutional position head of Vinyals et
al. (2017), arxiv.org/abs/1708.04782. They broadcast the other inputs over the grid; here those
inputs set the weights of the final 1x1 convolution. They also drop the arguments that the chosen
function ignores from the loss; here they stay, which adds variance but no bias. On a grid with few
categories, distance features replace their 5x5 convolution, which cannot see a distant target.

The other departures from Schulman et al. are those of ppo_atari.py's `fast` preset, with the reward
normalisation of ppo_control.py. Advantages are divided by their standard
deviation or 0.1, whichever is larger, and the entropy bonus covers only the discrete choices. The
Gaussian's log standard deviation is a learned part plus a linear schedule.

    python ppo_multimodal.py --env-id examples/starcraft_minigames.py:MoveToBeacon
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space, Tuple
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.optim import Optimizer

from common import (
    ActionScaler,
    Count,
    FlattenPixels,
    Fraction,
    Muon,
    NonNegative,
    Normalizer,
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
    evaluate_checkpoint,
    get_choice_sizes,
    init_orthogonal,
    iterate_leaves,
    parse_args,
    prepare_run,
    require,
    require_even_minibatches,
    run_command,
    unroll_gru,
)

MAP_CHANNELS = 16  # of a grid's embedding, and of the feature map at full resolution
INITIAL_LOG_STD, FINAL_LOG_STD = -0.5, -1.6  # of the controls, before the learned part
MEAN_LIMIT = 1.5  # of a bounded control, which the environment clips to [-1, 1]


@dataclass
class Args(PixelArgs):
    algorithm = "ppo_multimodal"
    supports_action_masks = True
    network_flags = (
        *(*PixelArgs.network_flags, "state_keys", "categorical_keys", "stack_state"),
        *("position_head", "hidden_size", "memory"),
    )
    resume_flags = (*PixelArgs.resume_flags, "optimizer")

    env_id: str = "CartPole-v1"  # a Gymnasium id, envpool:Name, module:Name or file.py:Name
    total_timesteps: Count = 200_000  # agent steps, summed over all environments
    state_keys: tuple[str, ...] = ()  # observe only these; default: all, or none with --from-pixels
    categorical_keys: tuple[str, ...] | None = None  # None: integer arrays with sides under 20
    screen_size: ScreenSize = 48  # larger images are shrunk until their longer side is this
    grayscale: bool = False  # convert RGB images to one channel
    stack_state: bool = False  # apply --frame-stack to grids and vectors, not only to images
    position_head: bool = True  # a choice with one option per cell gets convolutional logits
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    hidden_size: Size = 128  # units in each hidden layer, and in the memory
    memory: bool = False  # add a GRU, for partially observed states
    bptt_steps: Count = 16  # with --memory, the sequence length for backpropagation
    optimizer: Literal["muon", "adam"] = "muon"  # muon is for the hidden layers; the rest get Adam
    num_envs: Size = 16  # parallel environments
    num_steps: Count = 64  # steps per environment between updates
    num_minibatches: Count = 4  # gradient steps per epoch
    update_epochs: Count = 2  # epochs over each rollout
    learning_rate: Positive = 2e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    gamma: Fraction = 0.99  # the discount factor
    gae_lambda: Fraction = 0.9  # 0 gives one-step TD advantages, 1 Monte Carlo ones
    clip_coef: Positive = 0.3  # how far the probability ratio may move from 1
    ent_coef: NonNegative = 0.01  # the weight of the entropy bonus of the discrete choices
    vf_coef: NonNegative = 0.5  # the weight of the squared value error; CleanRL's is halved
    max_grad_norm: Positive = 0.5  # the gradient's norm is clipped to this
    target_kl: Positive | None = None  # skip an update's remaining epochs once the KL exceeds this
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    @property
    def sequence_length(self) -> int:
        return self.bptt_steps if self.memory else 1

    def validate_args(self) -> None:
        self.reject_inactive_flags(self.memory, "--memory", "bptt_steps")
        length = self.sequence_length
        require(self.num_steps % length == 0, "--num-steps must be a multiple of --bptt-steps")
        require_even_minibatches(self.num_envs * self.num_steps, self.num_minibatches, length)

    def get_env_config(self) -> Any:
        """The observation becomes a dict of images, grids and one vector."""
        return replace(super().get_env_config(), encoding="multimodal", drops_mask_entry=False)


def list_entries(obs: Any) -> list[Any]:
    """The arrays of an observation, or the parts of its space. Emulators return a single image."""
    return [obs[key] for key in sorted(obs.keys())] if isinstance(obs, dict | Dict) else [obs]


class GridEmbedding(nn.Module):
    """From categories (B, H, W, C) to the sum of one learned vector per channel, (B, H, W, E).

    With `has_positions`, each cell also embeds its distance to the nearest cell of each category.
    """

    offsets: Tensor

    def __init__(self, space: Box, has_positions: bool) -> None:
        super().__init__()
        channels, category_count = space.shape[2], int(space.high.max()) + 1
        self.register_buffer("offsets", category_count * torch.arange(channels))
        self.table = nn.Embedding(channels * category_count, MAP_CHANNELS)
        nn.init.normal_(self.table.weight, std=channels**-0.5)
        self.is_small = self.table.num_embeddings <= 64
        self.has_distances = has_positions and self.is_small
        if self.has_distances:
            self.distance_table = nn.Parameter(0.3 * torch.randn_like(self.table.weight))

    def forward(self, grid: Tensor) -> Tensor:
        indices = grid.long() + self.offsets
        if not self.is_small:
            return self.table(indices).sum(3)
        # With few categories, a one-hot product backpropagates several times faster than a lookup.
        one_hot = self.table.weight.new_zeros(*grid.shape[:3], self.table.num_embeddings)
        embedding = one_hot.scatter_(3, indices, 1) @ self.table.weight
        if not self.has_distances:
            return embedding
        return embedding + compute_distances(one_hot) / 4 @ self.distance_table


def compute_distances(one_hot: Tensor) -> Tensor:
    """(B, H, W, K): the soft minimum of the Manhattan distances to the cells where k is 1.

    The unit is a sixteenth of the longer side, and the mean over the cells is subtracted.
    """
    sizes = one_hot.shape[1:3]
    axes = [torch.arange(size, device=one_hot.device) * 16 / max(sizes) for size in sizes]
    rows, columns = ((axis[:, None] - axis).abs().neg().exp() for axis in axes)
    distances = -((rows @ one_hot.permute(0, 3, 1, 2) @ columns).float() + 1e-12).log()
    return (distances - distances.mean((2, 3), keepdim=True)).permute(0, 2, 3, 1)


def make_convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [init_orthogonal(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)), nn.ReLU(True)]


class SpatialEncoder(nn.Module):
    """A CNN for an image or a grid (B, H, W, C) of any size."""

    def __init__(self, space: Box, has_positions: bool, args: Args) -> None:
        super().__init__()
        height, width, channels = space.shape
        self.frame_stack = args.frame_stack
        self.scaler: nn.Module
        if space.dtype == np.uint8:
            self.scaler = PixelScaler(space.shape, args.precision, may_be_channels_first=False)
        elif space.dtype.kind == "f":
            self.scaler = Normalizer(channels)
        else:
            self.scaler = GridEmbedding(space, has_positions)
            channels = MAP_CHANNELS
        layers = []
        map_kernels = (3,) if getattr(self.scaler, "has_distances", False) else (5, 3)
        for kernel in map_kernels if has_positions else ():
            layers += make_convolution(channels, MAP_CHANNELS, kernel, stride=1)
            channels = MAP_CHANNELS
        self.map_layers, layers = nn.Sequential(*layers), []
        while max(height, width) > 6 or not layers:
            stride = 2 if max(height, width) > 7 or layers else 1
            filters = 32 if layers else 16
            layers += make_convolution(channels, filters, 3, stride)
            height, width, channels = -(-height // stride), -(-width // stride), filters
        linear = init_orthogonal(nn.Linear(height * width * channels, args.hidden_size))
        layers += [FlattenPixels(), linear, nn.LayerNorm(args.hidden_size), nn.ReLU(True)]
        self.layers = nn.Sequential(*layers)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def update_statistics(self, obs: Tensor, is_first: bool) -> None:
        if isinstance(self.scaler, Normalizer):
            self.scaler.update_statistics(obs[:: len(obs) // 64 + 1].flatten(0, 2))
        elif isinstance(self.scaler, PixelScaler) and is_first:
            self.scaler.fit_background(obs, self.frame_stack)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features (B, F), and the map (B, E, H, W) for the position head."""
        inputs = self.scaler(obs)
        is_channels_first = isinstance(self.scaler, PixelScaler)
        feature_map = self.map_layers(inputs if is_channels_first else inputs.permute(0, 3, 1, 2))
        return self.layers(feature_map), feature_map


class DenseEncoder(nn.Module):
    """For the vector (B, D), which may have any units."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        self.normalizer = Normalizer(*space.shape)
        # This gain gives a short vector's features the same scale as an image's.
        gain = max(1, args.hidden_size / space.shape[0]) ** 0.5
        self.linear = init_orthogonal(nn.Linear(space.shape[0], args.hidden_size), gain)

    def update_statistics(self, obs: Tensor, is_first: bool) -> None:
        self.normalizer.update_statistics(obs)

    def forward(self, obs: Tensor) -> tuple[Tensor, None]:
        with torch.autocast(obs.device.type, enabled=False):  # bfloat16 would round the state
            return self.linear(self.normalizer(obs)).relu(), None


class Policy(NamedTuple):
    """Independent distributions. An action (B, K + A) holds K choices and then A controls."""

    log_probs: Tensor  # (B, K, options)
    mean: Tensor  # (B, A)
    log_std: Tensor  # (A,)

    def select_action(self, greedy: bool = False) -> Tensor:
        scores, controls = self.log_probs, self.mean
        if not greedy:
            scores = scores - torch.empty_like(scores).exponential_().log_()  # the Gumbel-max trick
            controls = controls + self.log_std.exp() * torch.randn_like(controls)
        if not controls.shape[1]:
            return scores.argmax(2)
        return torch.cat([scores.argmax(2).float(), controls], 1) if scores.shape[1] else controls

    def compute_log_prob(self, action: Tensor) -> Tensor:
        choices, controls = action.split([self.log_probs.shape[1], self.mean.shape[1]], dim=1)
        z_score = (controls - self.mean) / self.log_std.exp()
        log_density = -z_score.square() / 2 - self.log_std - math.log(2 * math.pi) / 2
        return self.log_probs.gather(2, choices.long()[..., None]).sum((1, 2)) + log_density.sum(1)

    def compute_entropies(self) -> tuple[Tensor, Tensor]:
        """The mean entropy of the choices, and that of the controls."""
        choice_entropy = -(self.log_probs.exp() * self.log_probs).sum((1, 2)).mean()
        return choice_entropy, (self.log_std + math.log(2 * math.pi * math.e) / 2).sum()


class PolicyHead(nn.Module):
    is_padding: Tensor  # (K, options): choices with fewer options than the largest are padded
    option_index: Tensor  # (K, options) into the concatenated logits, which have no padding
    is_bounded: Tensor  # (A,)
    log_std_offset: Tensor  # annealed; a log_std that is learned faster collapses too early

    def __init__(self, actions: Space, map_indices: dict[int, int], hidden_size: int) -> None:
        """`map_indices` maps a number of options to the encoder whose map has that many cells."""
        super().__init__()
        sizes = get_choice_sizes(actions)
        boxes = [part for part, _ in iterate_leaves(actions) if isinstance(part, Box)]
        is_bounded = torch.tensor([bool(x) for box in boxes for x in box.bounded_above.flat]).bool()
        is_padding = torch.arange(max(sizes, default=1)) >= torch.tensor(sizes)[:, None]
        option_index = (~is_padding).flatten().cumsum(0).view_as(is_padding) - 1
        self.register_buffer("is_padding", is_padding)
        self.register_buffer("option_index", option_index)
        self.register_buffer("is_bounded", is_bounded)
        self.map_indices = [map_indices.get(size) for size in sizes]
        self.widths = [MAP_CHANNELS if size in map_indices else size for size in sizes]
        output_count = sum(self.widths) + len(is_bounded)
        self.linear = init_orthogonal(nn.Linear(hidden_size, output_count), gain=0.01)
        self.shared_kernels = nn.Parameter(torch.zeros(len(sizes), MAP_CHANNELS))
        self.log_std = nn.Parameter(torch.zeros(len(is_bounded)))
        self.register_buffer("log_std_offset", torch.tensor(INITIAL_LOG_STD))

    def forward(self, features: Tensor, maps: list[Any], action_mask: Tensor | None) -> Policy:
        *parts, mean = self.linear(features).split([*self.widths, len(self.log_std)], dim=1)
        for choice, index in enumerate(self.map_indices):
            if index is not None:  # a 1x1 convolution with a kernel per sample: a logit per cell
                cells = maps[index].permute(0, 2, 3, 1).flatten(1, 2).float()
                # Mostly shared, since a kernel that varies freely memorises the rollout's noise.
                kernel = 4 * self.shared_kernels[choice] + parts[choice] / 16
                parts[choice] = (cells @ kernel[..., None]).squeeze(2)
        logits = apply_action_mask(torch.cat(parts, dim=1) if parts else mean, action_mask)
        logits = logits[:, self.option_index].masked_fill(self.is_padding, -1e30)
        # Far outside the bounds, all samples would be clipped alike and give no gradient.
        mean = torch.where(self.is_bounded, MEAN_LIMIT * (mean / MEAN_LIMIT).tanh(), mean)
        return Policy(logits.log_softmax(2), mean, self.log_std + self.log_std_offset)


class Agent(nn.Module):
    """An actor and a critic that share the encoders and the memory."""

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        hidden, actions = args.hidden_size, envs.single_action_space
        self.greedy, self.use_bfloat16 = args.greedy, args.precision == "bfloat16"
        self.memory_size = hidden if args.memory else 0
        self.memory: Tensor | None = None  # the recurrent state of `act`
        self.encoder: Any = nn.ModuleList()
        map_indices: dict[int, int] = {}
        for index, space in enumerate(list_entries(envs.single_observation_space)):
            if len(space.shape) == 1:
                self.encoder.append(DenseEncoder(space, args))
                continue
            cell_count = space.shape[0] * space.shape[1]
            is_match = cell_count in get_choice_sizes(actions) and cell_count not in map_indices
            if has_positions := args.position_head and is_match and min(space.shape[:2]) > 1:
                map_indices[cell_count] = index
            self.encoder.append(SpatialEncoder(space, has_positions, args))
        inputs = hidden * len(self.encoder)
        self.gru = nn.GRUCell(inputs, hidden) if args.memory else None
        self.actor, self.critic = (
            nn.Sequential(init_orthogonal(nn.Linear(inputs + self.memory_size, hidden)), nn.ReLU())
            for _ in range(2)
        )
        self.policy_head = PolicyHead(actions, map_indices, hidden)
        self.action_scaler = nn.Identity() if isinstance(actions, Tuple) else ActionScaler(actions)
        self.value_head = init_orthogonal(nn.Linear(hidden, 1), gain=0)  # no reward, no advantage

    def get_hidden_weights(self) -> list[Tensor]:
        modules = (*self.encoder.modules(), self.actor[0], self.critic[0])
        return [module.weight for module in modules if isinstance(module, nn.Conv2d | nn.Linear)]

    def update_statistics(self, obs: list[Tensor], is_first: bool = False) -> None:
        for encoder, entry in zip(self.encoder, obs, strict=True):
            encoder.update_statistics(entry.flatten(0, 1), is_first)

    def forward(
        self,
        obs: list[Tensor],  # each (B * L, ...): B sequences of L steps
        memory: Tensor,  # (B, M) before the sequences
        action_mask: Tensor | None,  # (B * L, options)
        was_reset: Tensor | None = None,  # (B, L) where the step ended an episode; None: L is 1
    ) -> tuple[Policy, Tensor, Tensor]:
        """Returns the policy, the value (B * L,) and the memory after the sequences."""
        with torch.autocast(memory.device.type, torch.bfloat16, self.use_bfloat16):
            outputs = [encoder(entry) for encoder, entry in zip(self.encoder, obs, strict=True)]
        features = torch.cat([output[0].float() for output in outputs], dim=1)
        if self.gru is not None and was_reset is None:
            memory = self.gru(features, memory)
            features = torch.cat([features, memory], dim=1)
        elif self.gru is not None and was_reset is not None:
            sequences = features.unflatten(0, was_reset.shape)
            memories = unroll_gru(self.gru, sequences, memory, was_reset)
            features = torch.cat([features, memories.flatten(0, 1)], dim=1)
            memory = memories[:, -1] * ~was_reset[:, -1:]  # a new episode starts with zeros
        maps = [output[1] for output in outputs]
        policy = self.policy_head(self.actor(features), maps, action_mask)
        return policy, self.value_head(self.critic(features)).squeeze(1), memory

    @compile_if_enabled
    def sample_action(
        self, memory: Tensor, action_mask: Tensor, *obs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        policy, value, memory = self(obs, memory, action_mask)
        action = policy.select_action()
        return action, policy.compute_log_prob(action), value, memory

    def act(self, obs: dict[str, Tensor] | Tensor, action_mask: Tensor | None = None) -> Tensor:
        """For evaluation. With --memory, set `self.memory = None` before each episode."""
        entries = list_entries(obs)
        if self.memory is None or not self.memory_size:
            self.memory = entries[0].new_zeros(entries[0].shape[0], self.memory_size).float()
        policy, _, self.memory = self(entries, self.memory, action_mask)
        return self.action_scaler(policy.select_action(self.greedy))


class Batch(NamedTuple):
    """B sequences of L steps. Without memory, L is 1."""

    memory: Tensor  # (B, L, M) before each step
    action_mask: Tensor  # (B, L, options) bool, or (B, L, 0) if the environment has no masks
    was_reset: Tensor  # (B, L) where the step ended an episode
    action: Tensor  # (B, L, K + A)
    log_prob: Tensor  # (B, L) under the policy that collected the rollout
    value: Tensor  # (B, L) as estimated during the rollout
    advantage: Tensor  # (B, L)
    obs: list[Tensor]  # each (B, L, ...)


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


@compile_if_enabled
def compute_ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Equation 9, negated, and its diagnostics."""
    obs, action_mask = [x.flatten(0, 1) for x in batch.obs], batch.action_mask.flatten(0, 1)
    policy, value, _ = agent(obs, batch.memory[:, 0], action_mask, batch.was_reset)
    log_ratio = policy.compute_log_prob(batch.action.flatten(0, 1)) - batch.log_prob.flatten()
    ratio = log_ratio.exp()
    # Between sparse rewards, advantages are only the critic's noise: the minimum keeps it small.
    advantage = (batch.advantage - batch.advantage.mean()) / batch.advantage.std().clamp(min=0.1)
    target = (batch.value + batch.advantage).flatten()  # the lambda-return

    policy_loss = compute_policy_loss(ratio, advantage.flatten(), args.clip_coef)
    value_loss = (value - target).square().mean()
    # The controls' entropy would raise log_std without changing the clipped actions.
    choice_entropy, control_entropy = policy.compute_entropies()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * choice_entropy
    return loss, {
        "policy_loss": policy_loss.detach(),
        "value_loss": value_loss.detach(),
        "entropy": (choice_entropy + control_entropy).detach(),
        "approx_kl": (ratio - 1 - log_ratio).mean().detach(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
        "explained_variance": 1 - batch.advantage.var() / (target.var() + 1e-8),
    }


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: VectorEnv, reward_scaler: RewardScaler, inputs: Any, run: Run, args: Args
) -> tuple[Batch, Any]:
    """Collects `num_steps` transitions per env. `inputs` are memory, action_mask and obs."""

    def sample_action(memory: np.ndarray, mask: np.ndarray, obs: Any) -> list[np.ndarray]:
        arrays = memory, mask, *list_entries(obs)
        tensors = (torch.as_tensor(array, device=args.device) for array in arrays)
        return [x.cpu().numpy() for x in agent.sample_action(*tensors)]

    (memory, mask, obs), steps, shape = inputs, [], (args.num_steps, args.num_envs)
    reward, value, final_value = np.zeros((3, *shape), np.float32)
    terminated, truncated = np.zeros((2, *shape), bool)
    for t in range(args.num_steps):
        action, log_prob, value[t], next_memory = sample_action(memory, mask, obs)
        next_obs, reward[t], terminated[t], truncated[t], info = envs.step(action)
        run.record_steps(args.num_envs, info["episodes"])
        if truncated[t].any():  # next_obs is already the first of the next episode
            _, _, final_value[t], _ = sample_action(next_memory, mask, info["final_obs"])
        steps.append((memory, mask, info["was_reset"], action, log_prob, *list_entries(obs)))
        memory, mask, obs = next_memory * ~info["was_reset"][:, None], info["action_mask"], next_obs

    _, _, last_value, _ = sample_action(memory, mask, obs)
    next_value = np.where(truncated, final_value, np.vstack([value[1:], last_value]))
    reward = reward_scaler.normalize_reward(reward, terminated | truncated)
    advantage = compute_gae(
        reward, value, next_value, terminated, truncated, args.gamma, args.gae_lambda
    )

    def split_sequences(column: Any) -> Tensor:
        """From (T, N, ...) to (N * T / L, L, ...), so each sequence is from one environment."""
        tensor = torch.as_tensor(np.stack(column, axis=1), device=args.device)
        return tensor.flatten(0, 1).unflatten(0, (-1, args.sequence_length))

    columns = list(map(split_sequences, zip(*steps, strict=True)))
    estimates = map(split_sequences, (value, advantage))
    return Batch._make([*columns[:5], *estimates, columns[5:]]), (memory, mask, obs)


def update_agent(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, Any]:
    """Runs the epochs in shuffled minibatches. Returns the last epoch's mean diagnostics."""
    for _ in range(args.update_epochs):
        order, results = torch.randperm(len(batch.action), device=args.device), []
        for rows in order.chunk(args.num_minibatches):
            obs = [entry.index_select(0, rows) for entry in batch.obs]
            minibatch = Batch._make([*(x.index_select(0, rows) for x in batch[:-1]), obs])
            loss, diagnostics = compute_ppo_loss(agent, minibatch, args)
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
    hidden = agent.get_hidden_weights()  # Muon leaves the other weights to Adam
    return Muon(weights, hidden, lr, eps=1e-5, precision=args.precision)


def validate_inputs(envs: VectorEnv, args: Args) -> None:
    """Refuses flags that have no effect on this environment."""
    has_keys = isinstance(envs.single_observation_space, Dict)
    key_flags = ("state_keys", "categorical_keys", "stack_state")
    args.reject_inactive_flags(has_keys, "observation keys, which emulators lack", *key_flags)
    spaces = list_entries(envs.single_observation_space)
    has_image = any(len(x.shape) == 3 and x.dtype != np.int16 for x in spaces)
    args.reject_inactive_flags(has_image, "an image in the observation", "screen_size", "grayscale")
    is_stacked = args.frame_stack > 1 and args.is_explicit("frame_stack")
    require(
        has_image or args.stack_state or not is_stacked,
        "--frame-stack stacks images, and the observation has none; add --stack-state",
    )


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        validate_inputs(envs, args)
        agent = Agent(envs, args).to(args.device)
        optimizer = make_optimizer(agent, args)
        reward_scaler = RewardScaler(args.num_envs, args.gamma)
        stateful: dict[str, Any] = dict(optimizer=optimizer, reward_scaler=reward_scaler)

        with Run(args, envs, agent, on_evaluation, **stateful) as run:
            obs, info = envs.reset(seed=run.seed)
            memory = np.zeros((args.num_envs, agent.memory_size), np.float32)
            inputs = memory, info["action_mask"], obs
            while run.should_continue():
                if args.anneal_lr:
                    optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                log_std = FINAL_LOG_STD + (INITIAL_LOG_STD - FINAL_LOG_STD) * run.remaining_fraction
                agent.policy_head.log_std_offset.fill_(log_std)
                if run.is_new_env:  # a rollout only for the input statistics
                    batch, inputs = collect_rollout(agent, envs, reward_scaler, inputs, run, args)
                    agent.update_statistics(batch.obs, is_first=True)
                batch, inputs = collect_rollout(agent, envs, reward_scaler, inputs, run, args)
                losses = update_agent(agent, optimizer, batch, args)
                run.log_losses(losses, optimizer.param_groups[0]["lr"])
                # After the update, so that it sees the same inputs as the rollout's policy did.
                agent.update_statistics(batch.obs)
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

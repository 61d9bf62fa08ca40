"""Exploration without reward, driven by a GAN that models the environment's dynamics.

An encoder and an LSTM map the frames so far to a state. From that state, the action and noise, a
generator samples the next frame's features, and a discriminator learns to tell samples from real
features. The residual is the real features minus the generator's mean, in the discriminator's last
hidden layer. Some views, such as a wall at close range, have an irreducible residual, so their
reward would never decay. The intrinsic reward is therefore for a residual that is larger than the
last few (adaptation) and unlike the last few hundred (habituation). Random images (--noisy-tv) pass
both tests, so an action whose generated frames are unrelated to each other gets the lowest reward
(the noise filter). --curiosity selects the reward:

    gan                the residual, with the noise filter, adaptation and habituation
    filtered-error     the same in the encoder's features: `gan` without the discriminator
    habituated-error   that without the noise filter, from a deterministic generator
    error              the norm of the prediction error
    original           1 - D(predicted), which ignores the real next frame
    rnd                random network distillation, the standard baseline
    none               no intrinsic reward

In the maze, `filtered-error` explores more than `gan`: the gain is not the discriminator's.

Pathak et al. (2017), arxiv.org/abs/1705.05363, has the maze and its spawns, and Burda et al.
(2018), arxiv.org/abs/1808.04355, the random features and the TV. Habituation is the bonus of Henaff
et al. (2022), "Exploration via Elliptical Episodic Bonuses", under a square factor and on
residuals, not states. It decays instead of being reset with each episode, which would reward
termination. RND is from Burda et al. (2019), arxiv.org/abs/1810.12894. Here it has one critic,
episodic returns, 128 features, and no running normalisation of each pixel.

Departures from the original design, which is DDPG on one-hot actions with the reward `original`:
- The learner is ppo_atari.py's `fast` PPO, with its own network, no memory, and colour frames.
- The encoder is random and frozen, so it cannot shrink its features to lower its error. They are
  averaged over the screen, which makes them insensitive to position, and whitened.
- The generator's mean mostly minimises its squared error, and its noise's scale an energy score.
- The discriminator has spectral normalisation, so that its hidden layer cannot drift in scale.
- The intrinsic reward is standardised. With a positive mean it would reward survival, which leaks
  the game's objective, and would teach the agent to avoid the goal that ends the maze.

    python curious_gan.py --spawn very-sparse --extrinsic-coef 0 --noisy-tv
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm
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
    Run,
    Scope,
    ScreenSize,
    Size,
    StackSize,
    accelerate_rollout,
    compile_if_enabled,
    count_features,
    evaluate_checkpoint,
    init_orthogonal,
    make_visit_map,
    parse_args,
    prepare_run,
    require,
    require_even_minibatches,
    run_command,
    select_backend,
)

CONVOLUTIONS = [(16, 4, 2), (32, 4, 2), (32, 3, 2)]  # filters, kernel and stride
FEATURE_SIZE = 128  # of a frame, and of a residual
MEMORY_SIZE = 128  # units in the LSTM
HIDDEN_SIZE = 256  # of the generator and the discriminator
IntrinsicReward = Literal[
    "gan", "original", "error", "habituated-error", "filtered-error", "rnd", "none"
]
Losses = dict[str, Tensor]
ADVERSARIAL, FILTERED = ("gan", "original"), ("gan", "filtered-error")
HABITUATED = (*FILTERED, "habituated-error")
NOISE_THRESHOLD = 1.1  # see find_noise_steps


@dataclass
class Args(PixelArgs):
    algorithm = "curious_gan"
    resume_flags = (*PixelArgs.resume_flags, "spawn", "curiosity")
    network_flags = (*PixelArgs.network_flags, "noisy_tv")

    env_id: str = "VizdoomMyWayHome-v1"  # or any other id that ppo_atari.py takes
    total_timesteps: Count = 1_000_000  # agent steps, summed over all environments
    screen_size: ScreenSize = 42  # frames are resized to a square of this side
    frame_stack: StackSize = 2  # frames per observation
    grayscale: bool = False  # convert to one channel; the maze's rooms differ in colour
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    # where episodes start in MyWayHome; dense is anywhere
    spawn: Annotated[Literal["dense", "sparse", "very-sparse"], Scope.ENV | Scope.EVALUATION] = (
        "dense"
    )
    noisy_tv: bool = False  # in Doom or examples/grid_rooms.py, an action shows a random image
    curiosity: IntrinsicReward = "gan"  # the intrinsic reward; see the docstring
    habituation_steps: Count = 512  # the time constant of habituation's decay
    adaptation_steps: Natural = 8  # the time constant of adaptation; 0 is off
    intrinsic_coef: Positive = 0.02  # the standard deviation of the intrinsic reward
    extrinsic_coef: NonNegative = 1.0  # the weight of the environment's reward
    negative_rewards: bool = True  # keep the environment's negative rewards
    adversarial_coef: NonNegative = 0.003  # the weight of the generator's adversarial loss
    model_learning_rate: Positive = 1e-3  # of the generator and the discriminator
    num_envs: Size = 16  # parallel environments
    num_steps: Count = 64  # steps per environment between updates
    num_minibatches: Count = 4  # gradient steps per epoch, and the LSTM's sequences per rollout
    update_epochs: Count = 2  # the agent's epochs over each rollout; the GAN has one
    learning_rate: Positive = 1e-3  # the agent's initial learning rate
    anneal_lr: bool = True  # decay it linearly to 0
    gamma: Fraction = 0.99  # the discount factor
    gae_lambda: Fraction = 0.95  # 0 gives one-step TD advantages, 1 Monte Carlo ones
    clip_coef: Positive = 0.2  # how far the probability ratio may move from 1
    ent_coef: NonNegative = 0.03  # the weight of the entropy bonus
    vf_coef: NonNegative = 1.0  # the weight of the squared value error; CleanRL's is halved
    max_grad_norm: Positive = 0.5  # the gradient's norm is clipped to this
    graphs: bool = False  # torch.compile the acting and loss functions; needs a C++ compiler

    def get_env_config(self) -> Any:
        config, kwargs = super().get_env_config(), {"noisy_tv": True} if self.noisy_tv else {}
        is_maze = "MyWayHome" in self.env_id and not self.env_factory
        spawn = {"spawn": self.spawn} if is_maze else {}
        return replace(config, env_kwargs=config.env_kwargs | kwargs | spawn)

    def validate_args(self) -> None:
        kind, is_maze = self.curiosity, "MyWayHome" in self.env_id
        require_even_minibatches(self.num_envs * self.num_steps, self.num_minibatches)
        require(kind != "none" or self.extrinsic_coef, "there is no reward; raise --extrinsic-coef")
        has_spawn = "spawn" in super().get_env_config().env_kwargs
        require(not (is_maze and has_spawn), "in MyWayHome, choose the spawn with --spawn")
        can_have_tv = select_backend(self.get_env_config()) in ("doom", "registry")
        self.reject_inactive_flags(can_have_tv, "Doom or examples/grid_rooms.py", "noisy_tv")
        self.reject_inactive_flags(is_maze, "--env-id VizdoomMyWayHome-v1", "spawn")
        self.reject_inactive_flags(
            kind != "none", "a --curiosity", "intrinsic_coef", "model_learning_rate"
        )
        self.reject_inactive_flags(
            kind in ADVERSARIAL, "--curiosity gan or original", "adversarial_coef"
        )
        names = "habituation_steps", "adaptation_steps"
        self.reject_inactive_flags(
            kind in HABITUATED, "a habituated --curiosity, such as gan", *names
        )
        self.reject_inactive_flags(self.extrinsic_coef, "--extrinsic-coef", "negative_rewards")


def make_convolutions(channels: int, last_filters: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for filters, kernel, stride in [*CONVOLUTIONS[:-1], (last_filters, *CONVOLUTIONS[-1][1:])]:
        layers += [init_orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU(True)]
        channels = filters
    return layers


class Agent(nn.Module):
    """An actor and a critic on one shared encoder."""

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        self.greedy = args.greedy
        self.use_bfloat16 = args.precision == "bfloat16"
        self.scaler = PixelScaler(envs.single_observation_space.shape, args.precision)
        convolutions = make_convolutions(self.scaler.output_shape[0], 32)
        width = count_features(convolutions, self.scaler.output_shape)
        self.encoder = nn.Sequential(*convolutions, FlattenPixels())
        self.encoder.extend(
            [init_orthogonal(nn.Linear(width, 128)), nn.LayerNorm(128), nn.ReLU(True)]
        )
        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.actor = init_orthogonal(nn.Linear(128, flatdim(envs.single_action_space)), gain=0.01)
        self.critic = init_orthogonal(nn.Linear(128, 1), gain=0.1)

    def forward(self, obs: Tensor) -> tuple[Categorical, Tensor]:
        """From uint8 frames (B, H, W, C) to the policy and the value (B,)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.use_bfloat16):
            features = self.encoder(self.scaler(obs))
        features = features.float()
        return Categorical(logits=self.actor(features)), self.critic(features).squeeze(1)

    @compile_if_enabled
    def sample_action(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy, value = self(obs)
        action = policy.sample()
        return action, policy.log_prob(action), value

    def act(self, obs: Tensor) -> Tensor:
        policy, _ = self(obs)
        return policy.mode if self.greedy else policy.sample()


class Whitener(nn.Module):
    """Gives recent features unit variance in every direction, which amplifies rare views."""

    mean: Tensor
    covariance: Tensor
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(FEATURE_SIZE))
        self.register_buffer("covariance", torch.zeros(FEATURE_SIZE, FEATURE_SIZE))
        self.register_buffer("updates", torch.tensor(0))

    def forward(self, features: Tensor) -> Tensor:
        """Updates the statistics with `features` (B, FEATURE_SIZE), and whitens them."""
        self.updates += 1
        weight = (1 / self.updates).clamp(min=0.02)  # averages over about 50 rollouts
        self.mean.lerp_(features.mean(0), weight)
        centred = features - self.mean
        self.covariance.lerp_(centred.T @ centred / len(centred), weight)
        # In float32, eigh can fail to converge when many features are constant.
        variance, axes = (x.float() for x in torch.linalg.eigh(self.covariance.double()))
        floor = 1e-3 * variance.mean() + 1e-12  # or rounding noise would be amplified too
        return centred @ (axes * (variance.clamp(min=0) + floor).rsqrt()) @ axes.T


class WorldModel(nn.Module):
    """Generator and discriminator both get the context: the LSTM's state, features and action."""

    loads_with_init_from = True  # on the same environment

    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        self.channels = 1 if args.grayscale else 3
        self.num_actions = flatdim(envs.single_action_space)
        self.scaler = PixelScaler((args.screen_size, args.screen_size, self.channels), "float32")
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.encoder = nn.Sequential(*make_convolutions(self.channels, FEATURE_SIZE), *pool)
        self.encoder.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.whitener = Whitener()
        self.lstm = nn.LSTMCell(FEATURE_SIZE + self.num_actions, MEMORY_SIZE)
        context = MEMORY_SIZE + FEATURE_SIZE + self.num_actions
        self.generator = nn.Sequential(
            nn.Linear(context, HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, FEATURE_SIZE)
        )
        self.noise_weights = nn.Parameter(torch.zeros(self.num_actions, HIDDEN_SIZE))
        self.discriminator = nn.Sequential(
            spectral_norm(nn.Linear(context + FEATURE_SIZE, HIDDEN_SIZE)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Linear(HIDDEN_SIZE, FEATURE_SIZE)),
            nn.LeakyReLU(0.2),
        )
        self.discriminator_head = nn.Linear(FEATURE_SIZE, 1)

    def fit_scaler(self, obs: Tensor) -> None:
        """Fixes the pixel scale on the first frames, with the same offset for every position."""
        self.scaler.fit_background(obs[..., -self.channels :], frame_stack=1)
        self.scaler.background.fill_(self.scaler.background.mean())

    def scale_frames(self, obs: Tensor) -> Tensor:
        """The newest frame in each stack: from (T, N, H, W, C) to (T * N, channels, H, W)."""
        return self.scaler(obs.flatten(0, 1)[..., -self.channels :])

    def encode_frames(self, obs: Tensor) -> Tensor:
        """From (T, N, H, W, C) to (T, N, FEATURE_SIZE)."""
        features = self.encoder(self.scale_frames(obs))
        return self.whitener(features).unflatten(0, obs.shape[:2])

    def get_context(
        self, features: Tensor, action: Tensor, was_reset: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From (T, N, ...) and memory (N, M) to the context of each step, and the next memory."""
        inputs = torch.cat([features, F.one_hot(action, self.num_actions)], dim=-1)
        states = []
        for t in range(len(inputs)):
            state, cell = self.lstm(inputs[t], memory.chunk(2, dim=1))
            states.append(state)
            memory = torch.cat([state, cell], dim=1) * ~was_reset[t, :, None]
        return torch.cat([torch.stack(states), inputs], dim=-1), memory

    def generate_features(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean of the next features (T, N, F), and two deviations (2, T, N, F)."""
        hidden = self.generator[:-1](context)
        mean = self.generator[-1](hidden)
        # Each action has its own weights. As one input among hundreds, it is learned too slowly.
        scale = (context[..., -self.num_actions :] @ self.noise_weights * hidden).sum(-1, True)
        return mean, scale * torch.randn(2, *mean.shape, device=mean.device)

    def discriminate_features(self, context: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logit that the next `features` are real, and the last hidden layer."""
        context = context.detach().expand(*features.shape[:-1], -1)
        hidden = self.discriminator(torch.cat([context, features], dim=-1))
        return self.discriminator_head(hidden).squeeze(-1), hidden


def compute_energy_score(real: Tensor, fakes: Tensor, is_valid: Tensor) -> Tensor:
    """Lowest on average if `fakes` (2, T, N, F) have the distribution of `real` (T, N, F).

    In a discriminator's hidden layer, it is the loss of Bellemare et al. (2017), "The Cramer
    Distance as a Solution to Biased Wasserstein Gradients". Here it is divided by the mean
    distance, so that its weight is the same in any feature space.
    """
    distance = (real.detach() - fakes).norm(dim=-1).mean(0)
    spread = (fakes[0] - fakes[1]).norm(dim=-1)
    mean_distance = compute_masked_mean(distance, is_valid).detach().clamp(min=1e-12)
    return (2 * distance - spread) / mean_distance


class Prediction(NamedTuple):
    """In the discriminator's last hidden layer or, without one, in the encoder's features."""

    residual: Tensor  # (T, N, F) the real next frame minus the generator's mean
    sample_distance: Tensor  # (T, N) the squared distance between two generated frames
    unrelated_distance: Tensor  # (T, N) the squared distance from those to an unrelated real frame


def compute_model_losses(
    model: WorldModel, context: Tensor, real: Tensor, is_valid: Tensor, args: Args
) -> tuple[Prediction, Losses]:
    """The losses are per step. The GAN's are Goodfellow et al.'s (2014), non-saturating."""
    mean, deviations = model.generate_features(context)
    error = (real - mean).square().mean(-1)
    losses = {"generator": error, "prediction_error": error}
    fakes = mean.detach() + deviations  # their losses reach the generator through the scale
    unrelated = real.roll(len(real) // 2, dims=0).roll(1, dims=1)  # another time and environment
    # Without a discriminator, frames are compared by their features.
    real_hidden, mean_hidden, fake_hidden, unrelated_hidden = real, mean, fakes, unrelated
    if args.curiosity in ADVERSARIAL:
        real_logit, real_hidden = model.discriminate_features(context, real)
        mean_logit, mean_hidden = model.discriminate_features(context, mean)
        if args.curiosity == "gan":
            (fake_logit, _), fake_hidden = model.discriminate_features(context, fakes)
            _, unrelated_hidden = model.discriminate_features(context, unrelated)
        else:  # the generator of `original` is deterministic
            fake_logit = mean_logit
        losses["generator"] = error + args.adversarial_coef * F.softplus(-mean_logit)
        losses["discriminator"] = F.softplus(-real_logit) + F.softplus(fake_logit)
    if args.curiosity in FILTERED:
        energy_score = compute_energy_score(real_hidden, fake_hidden, is_valid)
        losses["generator"] = losses["generator"] + energy_score

    residual = real_hidden - mean_hidden
    if args.curiosity == "original":
        residual = 1 - mean_logit.sigmoid()[..., None]
    sample_distance = (fake_hidden[0] - fake_hidden[1]).square().sum(-1)
    unrelated_distance = (fake_hidden - unrelated_hidden).square().sum(-1).mean(0)
    return Prediction(
        *(x.detach() for x in (residual, sample_distance, unrelated_distance))
    ), losses


def find_noise_steps(prediction: Prediction, action: Tensor, num_actions: int) -> Tensor:
    """(T, N), true for the steps into and out of a frame that the generator has learned is noise.

    An action shows noise if two frames generated for it differ more from each other than from an
    unrelated frame. For an action that is merely hard to predict, that ratio is at most about 1.
    It is pooled over the rollout, since per step it would also select rare views.
    """
    one_hot = F.one_hot(action.flatten(), num_actions).float()
    sample_distance, unrelated_distance = (x.flatten() @ one_hot for x in prediction[1:])
    is_noise = (sample_distance > NOISE_THRESHOLD * unrelated_distance)[action]
    # The frame before the rollout's first step is not known to be noise.
    return is_noise | F.pad(is_noise[:-1], (0, 0, 1, 0))


class Adaptation:
    """Divides a residual s by a moving average of its norm. At each step:

        level += (|s| - level) / steps,  then  s /= max(level, floor)

    High-contrast rooms have larger residuals than others; after adaptation their rewards are equal.
    The floor, the rollout's tenth percentile of |s|, keeps the reward for standing still low,
    unless the agent does so in over a tenth of its steps.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.level: Tensor | None = None  # (N, 1)

    def __call__(self, residual: Tensor) -> Tensor:
        """(T, N, FEATURE_SIZE), with 0 where the step crossed a reset."""
        lengths, levels = residual.norm(dim=-1, keepdim=True), []
        level = lengths.mean(0) if self.level is None else self.level
        for length in lengths:
            level = self.level = level.lerp(length, (length > 0) / self.steps)
            levels.append(level)
        floor = lengths.where(lengths > 0, torch.nan).nanquantile(0.1).nan_to_num(1)
        return residual / torch.stack(levels).clamp(min=floor)


class Habituation(nn.Module):
    """Lowers the reward for a residual s that resembles the environment's recent ones. Per step:

        bonus = sqrt(s^T C^-1 s),  then  C += s s^T

    For one-hot residuals, that is about 1 / sqrt(count). C decays between blocks of steps.
    """

    PRIOR = 10.0  # C is this times the identity, plus `covariance`
    covariance: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.steps = args.habituation_steps
        self.block = min(64, math.ceil(self.steps / 8))  # short relative to the decay
        self.register_buffer("covariance", torch.zeros(args.num_envs, FEATURE_SIZE, FEATURE_SIZE))

    def load_state_dict(self, state: Any) -> None:  # type: ignore[override]
        """--resume may change --num-envs."""
        saved = state["covariance"]
        self.covariance.copy_(saved[torch.arange(len(self.covariance)) % len(saved)])

    def forward(self, residual: Tensor) -> Tensor:
        """From (T, N, FEATURE_SIZE) to (T, N)."""
        residual = residual / residual.square().mean().sqrt().clamp(min=1e-12)
        blocks = residual.permute(1, 2, 0).split(self.block, dim=2)
        return torch.cat([self.process_block(block).T for block in blocks])

    def process_block(self, residual: Tensor) -> Tensor:
        """From (N, FEATURE_SIZE, T) to (N, T), with no loop over T."""

        def compute_cholesky(matrix: Tensor, ridge: float) -> Tensor:
            identity = torch.eye(matrix.shape[-1], device=matrix.device)
            return torch.linalg.cholesky_ex(matrix + ridge * identity).L

        # First in coordinates where C, as it stood before this block, is the identity.
        factor = compute_cholesky(self.covariance, self.PRIOR)
        whitened = torch.linalg.solve_triangular(factor, residual, upper=False)
        decay = math.exp(-residual.shape[-1] / self.steps)
        self.covariance = self.covariance * decay + residual @ residual.mT
        # Then each step against the block's earlier ones: this diagonal is sqrt(1 + bonus^2).
        diagonal = compute_cholesky(whitened.mT @ whitened, 1).diagonal(dim1=1, dim2=2)
        return (diagonal.square() - 1).clamp(min=0).sqrt()


class Curiosity:
    """Computes the intrinsic reward of each step before the world model is trained on it."""

    def __init__(self, model: WorldModel, args: Args) -> None:
        self.model, self.args = model, args
        generator = [*model.lstm.parameters(), *model.generator.parameters()]
        discriminator = [*model.discriminator.parameters(), *model.discriminator_head.parameters()]
        noise = [model.noise_weights]
        self.weights = {"generator": generator + noise, "discriminator": discriminator}
        weights = generator + discriminator + noise
        self.optimizer = torch.optim.Adam(weights, args.model_learning_rate, fused=True)
        self.memory = torch.zeros(args.num_envs, 2 * MEMORY_SIZE, device=args.device)
        self.adaptation = Adaptation(args.adaptation_steps)
        self.habituation = Habituation(args).to(args.device)

    def update_model(
        self, features: Tensor, action: Tensor, was_reset: Tensor
    ) -> tuple[Prediction, Losses]:
        """One gradient step. Returns the prediction from before it, and the losses."""
        model, is_valid = self.model, ~was_reset  # the frame after a reset is not predictable
        context, memory = model.get_context(features[:-1], action, was_reset, self.memory)
        self.memory = memory.detach()
        prediction, losses = compute_model_losses(model, context, features[1:], is_valid, self.args)
        means = {name: compute_masked_mean(loss, is_valid) for name, loss in losses.items()}
        self.optimizer.zero_grad()
        for name, weights in self.weights.items():
            weights = [weight for weight in weights if weight.requires_grad]
            if name in means and weights:  # each network's loss updates only its own weights
                means[name].backward(inputs=weights, retain_graph=True)
        self.optimizer.step()
        residual, *distances = prediction
        return Prediction(residual * is_valid[..., None], *(x * is_valid for x in distances)), means

    def compute_bonus(
        self, obs: Tensor, action: Tensor, was_reset: Tensor
    ) -> tuple[Tensor, Losses]:
        """From obs (T + 1, N, ...) and the others (T, N) to the bonus (T, N), and diagnostics."""
        features, predictions = self.model.encode_frames(obs), []
        for rows in torch.arange(len(action)).chunk(self.args.num_minibatches):
            sequence = features[rows[0] : rows[-1] + 2]
            prediction, losses = self.update_model(sequence, action[rows], was_reset[rows])
            predictions.append(prediction)
        prediction = Prediction(*map(torch.cat, zip(*predictions, strict=True)))
        residual = prediction.residual
        bonus = residual.norm(dim=-1)
        losses["surprise"] = compute_masked_mean(bonus, ~was_reset)
        if self.args.curiosity in FILTERED:
            is_noise = find_noise_steps(prediction, action, self.model.num_actions)
            residual = residual * ~is_noise[..., None]
            losses["noise_share"] = is_noise.float().mean()
        if self.args.curiosity in HABITUATED:
            residual = self.adaptation(residual) if self.args.adaptation_steps else residual
            bonus = self.habituation(residual)
        return bonus, losses


class RandomDistillation(nn.Module):
    """RND: the reward is the error of a network that learns to imitate a frozen, random one."""

    loads_with_init_from = True

    def __init__(self, model: WorldModel, args: Args) -> None:
        super().__init__()
        self.args, self.scale_frames = args, model.scale_frames

        def make_network(*head: nn.Module) -> Any:
            convolutions = make_convolutions(model.channels, 32)
            width = count_features(convolutions, model.scaler.output_shape)
            linear = init_orthogonal(nn.Linear(width, FEATURE_SIZE))
            layers = nn.Sequential(*convolutions, FlattenPixels(), linear, *head)
            return layers.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.target = make_network().requires_grad_(False)
        head = init_orthogonal(nn.Linear(FEATURE_SIZE, FEATURE_SIZE))
        self.predictor = make_network(nn.ReLU(), head)
        weights = self.predictor.parameters()
        self.optimizer = torch.optim.Adam(weights, args.model_learning_rate, fused=True)

    def compute_bonus(
        self, obs: Tensor, action: Tensor, was_reset: Tensor
    ) -> tuple[Tensor, Losses]:
        """As Curiosity.compute_bonus, but only the next frame counts."""
        errors = []
        for frames in self.scale_frames(obs[1:]).chunk(self.args.num_minibatches):
            error = (self.predictor(frames) - self.target(frames)).square().mean(1)
            self.optimizer.zero_grad()
            error.mean().backward()
            self.optimizer.step()
            errors.append(error.detach())
        bonus = torch.cat(errors).view(action.shape)
        return bonus, {"prediction_error": bonus.mean()}


def compute_masked_mean(values: Tensor, is_valid: Tensor) -> Tensor:
    return (values * is_valid).sum() / is_valid.sum().clamp(min=1)


def standardize_reward(bonus: Tensor, is_valid: Tensor) -> Tensor:
    """Mean 0 and standard deviation 1 over the valid steps, and 0 on the others."""
    centred = (bonus - compute_masked_mean(bonus, is_valid)) * is_valid
    return centred / compute_masked_mean(centred.square(), is_valid).sqrt().clamp(min=1e-12)


class Rollout(NamedTuple):
    obs: np.ndarray  # (T + 1, N, H, W, C); the last starts the next rollout
    action: np.ndarray  # (T, N), like all the others
    log_prob: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    reward: np.ndarray  # the environment's
    terminated: np.ndarray
    truncated: np.ndarray
    was_reset: np.ndarray


class Batch(NamedTuple):
    obs: Tensor  # (B, H, W, C)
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
    """Generalised advantage estimation: Schulman et al. (2016), equation 16."""
    # Truncation stops the recursion but still bootstraps; only termination masks next_value.
    advantage = reward + gamma * next_value * ~terminated - value
    decay = gamma * gae_lambda * ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def compute_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Schulman et al. (2017), equation 7, negated."""
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped_ratio * advantage).mean()


@compile_if_enabled
def compute_ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, Losses]:
    """Their equation 9, negated, and its diagnostics."""
    policy, value = agent(batch.obs)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = log_ratio.exp()
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    target = batch.value + batch.advantage  # the lambda-return

    policy_loss = compute_policy_loss(ratio, advantage, args.clip_coef)
    value_loss = (value - target).square().mean()
    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "policy_loss": policy_loss.detach(),
        "value_loss": value_loss.detach(),
        "entropy": entropy.detach(),
        "approx_kl": (ratio - 1 - log_ratio).mean().detach(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
        "explained_variance": 1 - batch.advantage.var() / (target.var() + 1e-8),
    }


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: VectorEnv, obs: np.ndarray, visits: Any, run: Run, args: Args
) -> Rollout:
    def sample_action(obs: np.ndarray) -> list[np.ndarray]:
        results = agent.sample_action(torch.as_tensor(obs, device=args.device))
        return [x.cpu().numpy() for x in results]

    shape = (args.num_steps, args.num_envs)
    observations = np.empty((args.num_steps + 1, *obs.shape), np.uint8)
    observations[0] = obs
    action = np.empty(shape, np.int64)
    log_prob, value, reward, final_value = np.zeros((4, *shape), np.float32)
    terminated, truncated, was_reset = np.zeros((3, *shape), bool)
    with accelerate_rollout(args.device):
        for t in range(args.num_steps):
            action[t], log_prob[t], value[t] = sample_action(obs)
            obs, reward[t], terminated[t], truncated[t], info = envs.step(action[t])
            observations[t + 1], was_reset[t] = obs, info["was_reset"]
            run.record_steps(args.num_envs, info["episodes"])
            if visits:
                visits.record_step(info, run)
            if truncated[t].any():  # obs is already the first of the next episode
                _, _, final_value[t] = sample_action(info["final_obs"])
        _, _, last_value = sample_action(obs)
    if args.get_env_config().env_kwargs.get("noisy_tv"):  # the TV is the last action
        tv_share = (action == flatdim(envs.single_action_space) - 1).mean()
        run.logger.log_scalars({"charts/tv_share": tv_share}, run.step)
    next_value = np.where(truncated, final_value, np.vstack([value[1:], last_value]))
    ends = terminated, truncated, was_reset
    return Rollout(observations, action, log_prob, value, next_value, reward, *ends)


def prepare_batch(
    rollout: Rollout, curiosity: Curiosity | RandomDistillation, args: Args
) -> tuple[Batch, Losses]:
    """Adds the intrinsic reward to the extrinsic one, and computes the advantages."""
    tensor = partial(torch.as_tensor, device=args.device)
    obs, action, log_prob, value, next_value, reward, terminated, truncated, was_reset = rollout
    frames = tensor(obs)
    reward = args.extrinsic_coef * (reward if args.negative_rewards else reward.clip(min=0))
    losses: Losses = {}
    if args.curiosity != "none":
        bonus, losses = curiosity.compute_bonus(frames, tensor(action), tensor(was_reset))
        losses["curiosity_reward"] = compute_masked_mean(bonus, tensor(~was_reset))
        reward += args.intrinsic_coef * standardize_reward(bonus, tensor(~was_reset)).cpu().numpy()
    ends = terminated, truncated
    advantage = compute_gae(reward, value, next_value, *ends, args.gamma, args.gae_lambda)
    columns = (frames[:-1], action, log_prob, value, advantage)
    return Batch(*(tensor(x).flatten(0, 1) for x in columns)), losses


def update_agent(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, Any]:
    """Runs the epochs in shuffled minibatches. Returns the last epoch's mean diagnostics."""
    for _ in range(args.update_epochs):
        order, results = torch.randperm(len(batch.obs), device=args.device), []
        for rows in order.chunk(args.num_minibatches):
            minibatch = Batch(*(column.index_select(0, rows) for column in batch))
            loss, diagnostics = compute_ppo_loss(agent, minibatch, args)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            results.append(diagnostics)
    return {name: sum(r[name] for r in results) / len(results) for name in results[0]}


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent, model = Agent(envs, args).to(args.device), WorldModel(envs, args).to(args.device)
        weights = agent.parameters(), agent.encoder.parameters()
        optimizer = Muon(*weights, args.learning_rate, eps=1e-5, precision=args.precision)
        curiosity = (RandomDistillation if args.curiosity == "rnd" else Curiosity)(model, args)
        visits = make_visit_map(envs, args.env_id)  # None outside Doom
        stateful: dict[str, Any] = dict(
            model=model, model_optimizer=curiosity.optimizer, visits=visits
        )
        if isinstance(curiosity, RandomDistillation):
            stateful["distillation"] = curiosity
        else:
            stateful["habituation"] = curiosity.habituation

        with Run(args, envs, agent, on_evaluation, optimizer=optimizer, **stateful) as run:
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                if args.anneal_lr:
                    optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                # One rollout only for its frames, unless --init-from has loaded a fitted model.
                if run.is_new_env or (run.step == 0 and not model.scaler.background.any()):
                    frames = collect_rollout(agent, envs, obs, visits, run, args).obs
                    obs, pixels = frames[-1], torch.as_tensor(frames, device=args.device)
                    model.fit_scaler(pixels.flatten(0, 1))
                    if run.is_new_env:
                        agent.scaler.fit_background(pixels.flatten(0, 1), args.frame_stack)
                rollout = collect_rollout(agent, envs, obs, visits, run, args)
                obs = rollout.obs[-1]
                batch, losses = prepare_batch(rollout, curiosity, args)
                losses |= update_agent(agent, optimizer, batch, args)
                run.log_losses(losses, optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
            if visits:
                visits.save_image(run)
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))

"""Layers that bring observations and actions into the scale and layout that they need."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from .envs.spaces import ActionDecoder
from .errors import UsageError


class Normalizer(nn.Module):
    """Standardises its input by a running mean and variance, and clips it to [-10, 10].

    The statistics are saved with the agent, and change only in `update_statistics`. They are
    float64, so that a small variation around a large mean, as in a timestamp, is preserved.
    """

    is_adaptive: Tensor
    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int, is_adaptive: Any = True) -> None:
        """Features for which `is_adaptive` (*shape) is false keep their statistics."""
        super().__init__()
        self.register_buffer("is_adaptive", torch.tensor(is_adaptive), persistent=False)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update_statistics(self, batch: Tensor) -> None:
        """Pools the moments with those of `batch` (B, *shape): Chan et al.'s parallel update."""
        deviations = batch.double() - batch[0]  # exactly 0 for a constant feature
        mean_deviation = deviations.mean(0)
        variance = (deviations - mean_deviation).square_().mean(0)
        self.count += len(batch)
        weight = self.is_adaptive * len(batch) / self.count.double()
        shift = batch[0] + mean_deviation - self.mean
        self.mean += weight * shift
        self.variance.lerp_(variance, weight)
        self.variance += weight * (1 - weight) * shift.square()

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-60).sqrt()  # a larger epsilon would hide small units

    def forward(self, x: Tensor) -> Tensor:
        # A feature that has never varied has no scale, and no weight has learned from it.
        return ((x - self.mean) / self.std).clamp_(-10, 10).mul_(self.variance.sign()).float()


def make_normalizer(envs: Any) -> Normalizer:
    """Skips one-hot codes, since a rare state's would be scaled to 10."""
    is_adaptive = np.logical_not(envs.metadata.get("is_one_hot", False))
    return Normalizer(*envs.single_observation_space.shape, is_adaptive=is_adaptive)


class ToFloat32(nn.Module):
    """Takes the place of a Normalizer that is switched off."""

    def update_statistics(self, batch: Tensor) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class ActionScaler(nn.Module):
    """Maps controls in [-1, 1], or choices counted from 0, to a batch of actions of `space`.

    It changes nothing for the envs of make_envs, which take those units.
    """

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.shape, decoder = space.shape, ActionDecoder(space)
        bounds = (space.low, space.high) if isinstance(space, Box) else (None, None)
        values = getattr(decoder, "scale", 1), decoder.offset, *bounds
        for name, value in zip(("scale", "offset", "low", "high"), values, strict=True):
            tensor = None if value is None else torch.as_tensor(value).flatten()
            self.register_buffer(name, tensor, persistent=False)

    def forward(self: Any, action: Tensor) -> Tensor:
        action = action * self.scale + self.offset
        action = action if self.low is None else action.clamp(self.low, self.high)
        return action.reshape(-1, *self.shape)


class PixelScaler(nn.Module):
    """Maps uint8 frames (B, H, W, C) to floats (B, C, H, W). Until fitted, it divides by 255.

    It also takes (B, C, H, W), as Gymnasium's FrameStackObservation returns, if the shape shows it.
    """

    background: Tensor
    gain: Tensor

    def __init__(self, shape: Any, precision: str, may_be_channels_first: bool = True) -> None:
        super().__init__()
        self.is_channels_first = may_be_channels_first and shape[1] != shape[0] < shape[2]
        height, width, channels = (*shape[1:], shape[0]) if self.is_channels_first else shape
        self.output_shape = channels, height, width
        self.dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.register_buffer("background", torch.zeros(height, width, channels))
        self.register_buffer("gain", torch.tensor(1 / 255))

    def fit_background(self, obs: Tensor, frame_stack: int) -> None:
        """Subtracts the mean frame of `obs` from now on, which makes small objects stand out."""
        obs = obs.permute(0, 2, 3, 1) if self.is_channels_first else obs
        newest = obs.chunk(frame_stack, dim=-1)[-1].float()  # older frames may be padding
        mean = newest.mean(0).round()
        self.background.copy_(mean.repeat(1, 1, frame_stack))
        self.gain.copy_(1 / (4 * (newest - mean).std()).clamp(min=16))

    def forward(self, obs: Tensor) -> Tensor:
        obs = obs.permute(0, 2, 3, 1) if self.is_channels_first else obs
        pixels = obs.to(self.dtype, copy=True).sub_(self.background.to(self.dtype)).mul_(self.gain)
        return pixels.permute(0, 3, 1, 2)  # the memory layout stays channels-last, the faster one


class FlattenPixels(nn.Module):
    """nn.Flatten in channels-last order, which needs no copy."""

    def forward(self, features: Tensor) -> Tensor:
        return features.permute(0, 2, 3, 1).flatten(1)


def apply_action_mask(values: Tensor, action_mask: Tensor | None) -> Tensor:
    """Gives masked logits probability 0, and masked Q-values no chance of being the maximum."""
    if action_mask is None or not action_mask.shape[-1]:
        return values
    return values.masked_fill(~action_mask, -1e30)  # with -inf, the entropy would be NaN


def count_features(layers: list[nn.Module], input_shape: tuple[int, ...]) -> int:
    """The size of the layers' output for one input (C, H, W)."""
    try:
        return nn.Sequential(*layers)(torch.zeros(1, *input_shape)).numel()
    except RuntimeError as error:
        message = (
            f"--screen-size {input_shape[1]} is too small for this network; raise it ({error})"
        )
        raise UsageError(message) from None


def init_orthogonal[Layer: (nn.Conv2d, nn.Linear)](layer: Layer, gain: float = 2**0.5) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer

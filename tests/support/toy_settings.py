"""The settings with which each script solves the toy tasks."""

from typing import NamedTuple

import gymnasium as gym
import pytest

import a3c_shared
import actor_critic_cartpole
import curious_gan
import ddpg_continuous
import dqn_rainbow
import ppo_atari
import ppo_control
import ppo_multimodal
import ppo_retro
import sac_continuous
from support.helpers import get_toy_flags, parse_flags


class ToySettings(NamedTuple):
    env_kwargs: dict  # selects the observation and action spaces that the script supports
    flags: str
    total_timesteps: int


PIXEL_PPO_FLAGS = "--num-envs 8 --num-steps 16 --frame-stack 1"
TOY_SETTINGS = {
    ppo_atari: ToySettings({"pixels": True}, f"--preset fast {PIXEL_PPO_FLAGS}", 2048),
    actor_critic_cartpole: ToySettings({}, "--num-steps 4 --gamma 0.9", 6144),
    ppo_control: ToySettings({}, "--num-steps 8 --num-minibatches 2 --learning-rate 3e-3", 2048),
    ddpg_continuous: ToySettings(
        {"continuous": True},
        "--learning-starts 128 --hidden-sizes 32 32 --batch-size 32 --tau 0.1 "
        "--exploration-noise 1",
        2048,
    ),
    dqn_rainbow: ToySettings(
        {"pixels": True},
        "--learning-starts 128 --batch-size 16 --train-frequency 16 --buffer-size 4096 "
        "--target-network-frequency 64 --learning-rate 2e-3 --frame-stack 1",
        2048,
    ),
    a3c_shared: ToySettings(
        {"pixels": True}, "--num-workers 1 --num-envs 8 --num-steps 2 --frame-stack 1", 3072
    ),
    curious_gan: ToySettings({"pixels": True}, f"{PIXEL_PPO_FLAGS} --learning-rate 3e-3", 2048),
    ppo_retro: ToySettings({"pixels": True}, PIXEL_PPO_FLAGS, 2048),
    ppo_multimodal: ToySettings(
        {"pixels": True},
        f"{PIXEL_PPO_FLAGS} --screen-size 12 --hidden-size 32 --learning-rate 1e-2 "
        "--gamma 0.9 --num-minibatches 2 --update-epochs 3 --ent-coef 0.05",
        2048,
    ),
    sac_continuous: ToySettings(
        {"continuous": True},
        "--learning-starts 128 --hidden-sizes 32 32 --batch-size 32 --tau 0.1 --gamma 0.9",
        2048,
    ),
}
ALL_SCRIPTS = list(TOY_SETTINGS)
# ppo_retro's --env-id accepts only console games, so it needs train_on_toy.
ENV_ID_SCRIPTS = [script for script in ALL_SCRIPTS if script is not ppo_retro]
# Each A3C run takes seconds to start its worker.
SINGLE_PROCESS_SCRIPTS = [script for script in ALL_SCRIPTS if script is not a3c_shared]
# These accept observations without images.
STATE_SCRIPTS = [
    actor_critic_cartpole,
    ppo_control,
    ddpg_continuous,
    sac_continuous,
    dqn_rainbow,
    ppo_multimodal,
]
FORMAT_1_SCRIPTS = [
    script for script in ALL_SCRIPTS if script not in (ppo_multimodal, sac_continuous)
]


def parametrize_scripts(scripts=ALL_SCRIPTS):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def get_script_toy_flags(script, name="Cue", **env_kwargs):
    """The complete flags that train `script` on a class of support.toy_envs."""
    settings = TOY_SETTINGS[script]
    env_flags = get_toy_flags(name, **settings.env_kwargs | env_kwargs)
    return f"{env_flags} {settings.flags} --total-timesteps {settings.total_timesteps}"


def train_on_toy(script, flags="", name="Cue", **env_kwargs):
    """Returns the Result of any script on a toy task. `flags` override the toy settings."""
    if script is not ppo_retro:
        flags = f"{get_script_toy_flags(script, name, **env_kwargs)} {flags}"
        return script.train(parse_flags(script, flags))
    settings = TOY_SETTINGS[script]

    def make_env(**kwargs):
        return gym.make(f"support.toy_envs:{name}-v0", **settings.env_kwargs | env_kwargs | kwargs)

    flags = f"{settings.flags} --total-timesteps {settings.total_timesteps} {flags}"
    return script.train(parse_flags(script, flags), env_factory=make_env)

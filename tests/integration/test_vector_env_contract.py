"""An Agent needs only Gymnasium's VectorEnv, and ours has Gymnasium's `call` and `set_attr`."""

from contextlib import closing, suppress
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from support.faulty_envs import GivenSpaces, MatchCue
from support.toy_settings import parametrize_scripts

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
from common import UsageError, make_envs

CHOICE_SCRIPTS = [actor_critic_cartpole, ppo_control, dqn_rainbow, ppo_multimodal]
CONTROL_SCRIPTS = [ppo_control, ddpg_continuous, sac_continuous, ppo_multimodal]
PIXEL_SCRIPTS = [ppo_atari, ppo_retro, dqn_rainbow, a3c_shared, curious_gan]
NARROW_BOX = Box(np.float32([5, -0.01]), np.float32([6, 0.01]))


def get_test_id(value):
    return getattr(value, "__name__", str(value))


def make_space_envs(observation_space, action_space):
    return gym.vector.SyncVectorEnv([partial(GivenSpaces, observation_space, action_space)] * 3)


def assert_valid_actions(agent, envs):
    with closing(envs), torch.no_grad():
        obs, _ = envs.reset(seed=0)
        for _ in range(5):
            action = agent.act(torch.as_tensor(obs)).numpy()
            assert len(action) == envs.num_envs
            assert all(map(envs.single_action_space.contains, action)), action
            obs, *_ = envs.step(action)


@pytest.mark.parametrize(
    ("script", "env_id"),
    [
        *((script, "CartPole-v1") for script in CHOICE_SCRIPTS),
        *((script, "Pendulum-v1") for script in CONTROL_SCRIPTS),
    ],
    ids=get_test_id,
)
def test_agent_acts_on_make_vec(script, env_id):
    envs = gym.make_vec(env_id, 3)
    assert_valid_actions(script.Agent(envs, script.Args()), envs)


@pytest.mark.parametrize(
    ("script", "action_space"),
    [
        *((script, NARROW_BOX) for script in CONTROL_SCRIPTS),
        *((script, Box(2, 3, (2, 2), np.float64)) for script in CONTROL_SCRIPTS),
        (ppo_control, MultiDiscrete([2, 3], start=[-7, 7])),
        (ppo_control, MultiBinary(3)),
    ],
    ids=get_test_id,
)
def test_actions_are_in_the_units_of_the_space(script, action_space):
    envs = make_space_envs(Box(-1, 1, (4,)), action_space)
    assert_valid_actions(script.Agent(envs, script.Args()), envs)


@parametrize_scripts(CHOICE_SCRIPTS)
def test_choices_that_do_not_start_at_zero_are_valid_or_refused(script):
    envs = make_space_envs(Box(-1, 1, (4,)), Discrete(3, start=5))
    with suppress(UsageError):
        assert_valid_actions(script.Agent(envs, script.Args()), envs)


@parametrize_scripts([*PIXEL_SCRIPTS, ppo_multimodal])
@pytest.mark.parametrize("shape", [(84, 84, 4), (64, 48, 3)], ids=str)
def test_pixel_agent_acts_on_channel_last_frames(script, shape):
    envs = make_space_envs(Box(0, 255, shape, np.uint8), Discrete(3))
    assert_valid_actions(script.Agent(envs, script.Args()), envs)


@parametrize_scripts(PIXEL_SCRIPTS)
def test_pixel_agent_reads_gymnasiums_frame_stack_like_a_channel_last_one(script):
    def make_env():
        env = gym.wrappers.GrayscaleObservation(MatchCue(pixels=True))
        return gym.wrappers.FrameStackObservation(gym.wrappers.ResizeObservation(env, (84, 84)), 4)

    envs = gym.vector.SyncVectorEnv([make_env] * 3)
    agent, outputs = script.Agent(envs, script.Args()), []
    reference_envs = make_space_envs(Box(0, 255, (84, 84, 4), np.uint8), Discrete(3))
    reference = script.Agent(reference_envs, script.Args())
    for weight, source in zip(reference.parameters(), agent.parameters(), strict=True):
        weight.data.copy_(source)
    obs = torch.randint(256, (3, 4, 84, 84), dtype=torch.uint8)
    for network, frames in (agent, obs), (reference, obs.permute(0, 2, 3, 1)):
        with network.encoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
            network.act(frames)
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert_valid_actions(agent, envs)


class ScaledHorizon(MatchCue):
    def scale_horizon(self, factor, offset=0):
        return factor * self.horizon + offset


@pytest.mark.parametrize("env_workers", [0, 2])
def test_call_and_set_attr_match_gymnasiums(env_workers):
    def make_env():
        return gym.wrappers.TimeLimit(ScaledHorizon(), 100)

    args = ppo_control.Args(env_factory=make_env, env_workers=env_workers)
    with make_envs(args, 3) as ours, closing(gym.vector.SyncVectorEnv([make_env] * 3)) as theirs:
        for envs in (ours, theirs):
            assert envs.call("horizon") == (10, 10, 10)
            envs.set_attr("horizon", 4)
            assert envs.call("scale_horizon", 2, offset=1) == (9, 9, 9)
            envs.set_attr("horizon", [1, 2, 1])
            assert envs.call("horizon") == (1, 2, 1)
            envs.reset(seed=0)
            assert envs.step(np.zeros(3, int))[2].tolist() == [True, False, True]
        with pytest.raises(UsageError, match="needs 3 values"):
            ours.set_attr("horizon", [1, 2])
        with pytest.raises(Exception, match="missing_attribute"):
            ours.call("missing_attribute")

"""The ids that ViZDoom registers can be used."""

import re

import gymnasium as gym
import numpy as np
import pytest
from support.faulty_envs import get_tiny_settings

import ppo_atari
from common.envs import make_envs
from common.errors import UsageError

pytestmark = pytest.mark.slow

pytest.importorskip("vizdoom.gymnasium_wrapper")


def make_doom_envs(env_id):
    return make_envs(ppo_atari.Args(**get_tiny_settings(ppo_atari, env_id=env_id)), 1)


def test_every_scenario_and_a_sample_of_levels_have_discrete_actions():
    env_ids = [env_id for env_id in gym.registry if env_id.startswith("Vizdoom")]
    scenario_ids = [env_id for env_id in env_ids if not re.search(r"-S\d-", env_id)]
    level_ids = [env_id for env_id in env_ids if env_id.startswith("VizdoomFreedoom")]
    assert scenario_ids and level_ids
    for env_id in scenario_ids + level_ids[::23]:
        with make_doom_envs(env_id) as envs:
            assert 1 < envs.num_actions < 64, env_id


@pytest.mark.parametrize(
    "env_id",
    [
        "VizdoomDeathmatch-v2",
        "VizdoomBasicAudio-v1",
        "VizdoomBasicNotifications-v1",
        "VizdoomFreedoom1E1M1-S1-v0",
        "VizdoomFreedoom2MAP02-S3-v0",
    ],
)
def test_every_action_can_be_taken(env_id):
    with make_doom_envs(env_id) as envs:
        envs.reset(seed=0)
        for action in range(envs.num_actions):
            obs, *_ = envs.step(np.array([action]))
    assert obs.any()


def test_level_of_a_commercial_game_names_the_missing_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="there is no doom2.wad"):
        make_doom_envs("VizdoomDoom2MAP01-S1-v0")

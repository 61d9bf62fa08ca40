import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete, Tuple
from support.helpers import build_agent, get_toy_flags, parse_flags

import ppo_atari
import ppo_control
from common.envs import make_envs
from common.envs.masks import flatten_mask
from common.errors import UsageError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "sticky"),
    [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0), ("SpaceInvaders-v0", 0.25)],
)
def test_atari_ids_skip_frames_once_and_keep_their_sticky_actions(env_id, sticky):
    _, envs, _ = build_agent(ppo_atari, f"--env-id {env_id}")
    start = envs.reset(seed=0)[1]["episode_frame_number"]
    for _ in range(100):
        info = envs.step(np.zeros(1, int))[4]
    assert info["episode_frame_number"] - start == 400
    assert envs.description.endswith(f"sticky actions {sticky}")


@pytest.mark.slow
def test_sticky_actions_reach_the_emulator():
    def collect_frames(env_id):
        _, envs, _ = build_agent(ppo_atari, f"--env-id {env_id}")
        envs.reset(seed=0)
        return np.array([envs.step(np.array([2 + t % 2]))[0] for t in range(50)])

    assert np.array_equal(collect_frames("Pong-v4"), collect_frames("PongNoFrameskip-v4"))
    assert not np.array_equal(collect_frames("ALE/Pong-v5"), collect_frames("PongNoFrameskip-v4"))


@pytest.mark.slow
@pytest.mark.parametrize("env", ["", get_toy_flags("Cue", pixels=True)])
@pytest.mark.parametrize(("colour", "channels"), [("--grayscale", 1), ("--no-grayscale", 3)])
def test_frames_stack_oldest_first_after_zeros(env, colour, channels):
    _, envs, _ = build_agent(
        ppo_atari, f"{env} {colour} --frame-stack 3 --screen-size 40", num_envs=2
    )
    first, _ = envs.reset(seed=0)
    second = envs.step(np.zeros(2, int))[0]
    assert first.shape == (2, 40, 40, 3 * channels)
    assert first[..., -channels:].any() and not first[..., :-channels].any()
    assert np.array_equal(second[..., :-channels], first[..., channels:])


@pytest.mark.slow
def test_rendered_atari_frame_matches_the_observation():
    args = parse_flags(ppo_atari, "--env-id ALE/Breakout-v5")
    envs = make_envs(args, 2, render=True)
    envs.reset(seed=3)
    rng = np.random.default_rng(0)
    for _ in range(100):
        obs = envs.step(rng.integers(4, size=2))[0]
        grey = cv2.cvtColor(envs.render_frame(), cv2.COLOR_RGB2GRAY)
        small = cv2.resize(grey, obs.shape[1:3], interpolation=cv2.INTER_AREA)
        assert np.abs(small.astype(int) - obs[0, ..., -1]).max() < 12


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    def make(*args, **kwargs):
        raise gym.error.DependencyNotInstalled() from ModuleNotFoundError(name="Box2D")

    monkeypatch.setattr(gym, "make", make)
    with pytest.raises(UsageError, match=r"pip install '\.\[box2d\]'"):
        build_agent(ppo_control, "--env-id LunarLander-v3")


def test_vector_script_refuses_images():
    with pytest.raises(UsageError, match="ppo_atari.py"):
        build_agent(ppo_control, "--env-id ALE/Pong-v5")


@pytest.mark.parametrize("space", [MultiDiscrete([2, 3]), Tuple([Discrete(2), Discrete(3)])])
def test_mask_parts_must_match_their_choices(space):
    assert flatten_mask(space, ([1, 0], [0, 1, 1])).tolist() == [True, False, False, True, True]
    with pytest.raises(UsageError, match=r"\[3, 2\] entries; expected \[2, 3\]"):
        flatten_mask(space, ([1, 0, 0], [1, 1]))


@pytest.mark.slow
def test_evaluation_envs_equal_training_envs_and_skip_finished_ones():
    args = ppo_atari.Args(env_id="ALE/Breakout-v5", num_threads=2, device="cpu")
    is_running, rng = np.array([True, False, True]), np.random.default_rng(0)
    with make_envs(args, 3) as expected, make_envs(args, 3, is_evaluation=True) as actual:
        first_obs, _ = actual.reset(seed=5)
        np.testing.assert_array_equal(first_obs, expected.reset(seed=5)[0])
        actual.limit_to_envs(is_running)
        reset_count = 0
        for actions in rng.integers(4, size=(300, 3)):
            steps = [envs.step(actions) for envs in (actual, expected)]
            fields = [[*step[:4], step[4]["final_obs"], step[4]["was_reset"]] for step in steps]
            np.testing.assert_equal(*([x[is_running] for x in field] for field in fields))
            reset_count += len(steps[0][4]["episodes"])
        assert reset_count > 0
        np.testing.assert_array_equal(steps[0][0][1], first_obs[1])

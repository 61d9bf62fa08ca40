import numpy as np
import pytest
from support.helpers import build_agent, get_toy_flags

import ppo_atari
import ppo_control
from common.errors import UsageError


def test_no_transition_spans_a_reset():
    _, envs, _ = build_agent(ppo_control, get_toy_flags("Counter"))
    obs, _ = envs.reset(seed=0)
    pairs = []
    for _ in range(6):
        new_obs, _, _, _, info = envs.step(np.zeros(1, int))
        pairs.append((obs.item(), info["final_obs"].item()))
        obs = new_obs
    assert pairs == [(0, 1), (1, 2), (2, 3)] * 2


@pytest.mark.slow
def test_score_covers_the_whole_game_and_the_learner_gets_clipped_rewards():
    _, envs, _ = build_agent(ppo_atari, "--env-id SpaceInvadersNoFrameskip-v4")
    envs.reset(seed=0)
    raw_step, raw, clipped, termination_count = envs.ale.step, [], [], 0

    def record_step(actions):
        result = raw_step(actions)
        raw.append(result[1].item())
        return result

    envs.ale.step = record_step
    info = {"episodes": []}
    while not info["episodes"]:
        _, reward, terminated, _, info = envs.step(np.ones(1, int))
        clipped.append(reward.item())
        termination_count += terminated.item()
    assert termination_count == 3
    assert [episode[:3] for episode in info["episodes"]] == [(0, sum(raw), len(raw))]
    assert sum(raw) > sum(clipped) == np.count_nonzero(raw)


@pytest.mark.slow
def test_breakout_continues_and_fires_after_a_lost_life():
    _, envs, _ = build_agent(ppo_atari, "--env-id BreakoutNoFrameskip-v4")
    envs.reset(seed=0)
    ends = []
    for _ in range(1000):
        _, _, terminated, _, info = envs.step(np.zeros(1, int))
        if terminated:
            ends.append((info["lives"].item(), info["was_reset"].item()))
    assert ends[:5] == [(4, False), (3, False), (2, False), (1, False), (5, True)]


def test_atari_truncation_keeps_the_final_frames():
    _, envs, _ = build_agent(ppo_atari, """--env-kwargs '{"max_num_frames_per_episode": 200}'""")
    obs, _ = envs.reset(seed=0)
    for _ in range(60):
        new_obs, _, terminated, truncated, info = envs.step(np.zeros(1, int))
        assert np.array_equal(info["final_obs"][..., :-1], obs[..., 1:])
        if truncated:
            break
        obs = new_obs
    assert truncated and not terminated and not new_obs[..., :-1].any()


def test_out_of_range_action_raises_instead_of_deadlocking():
    _, envs, _ = build_agent(ppo_atari)
    envs.reset(seed=0)
    with pytest.raises(UsageError, match="out of range"):
        envs.step(np.array([6]))


def test_action_bounds_need_not_be_symmetric():
    _, envs, _ = build_agent(ppo_control, get_toy_flags("Odd", actions="box"), num_envs=5)
    envs.reset(seed=0)
    envs.step(np.array([[0, 0], [-1, -1], [1, 1], [0.1, 0.1], [9, -9]]))
    received = np.array([adapter.env.unwrapped.action for adapter in envs.group.adapters])
    assert received == pytest.approx(np.array([[5, 1], [0, -1], [10, 3], [5.5, 1.2], [10, -1]]))


def test_unsupported_action_space_is_refused():
    with pytest.raises(UsageError, match="does not support the actions"):
        build_agent(ppo_control, get_toy_flags("Odd", actions="tuple"))


def test_zero_action_is_inside_a_half_bounded_range():
    _, envs, _ = build_agent(ppo_control, get_toy_flags("Odd", actions="unbounded"))
    envs.reset(seed=0)
    envs.step(np.zeros((1, 2)))
    assert envs.group.adapters[0].env.unwrapped.action.tolist() == [6, 0]

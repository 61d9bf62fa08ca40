"""The reward scale: its statistics, and that one outlier does not set it."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import parse_flags, read_checkpoint
from support.toy_settings import TOY_SETTINGS, parametrize_scripts

import actor_critic_cartpole
import ddpg_continuous
import dqn_rainbow
import ppo_control
import ppo_multimodal
import ppo_retro
import sac_continuous
from common import RewardScaler, rewards

TIMEOUT = rewards.OUTLIER_TIMEOUT_STEPS


def add_rewards(scaler, values):
    for value in values:
        scaler.update_statistics(np.full(scaler.num_envs, value), np.ones(scaler.num_envs, bool))


def test_running_return_is_taken_over_time():
    scaler = RewardScaler(2, 0.5)
    scaler.update_statistics(np.array([[1.0, 0]] * 3), np.zeros((3, 2), bool))
    returns = [1, 1.5, 1.75, 0, 0, 0]
    assert scaler.statistics.mean == pytest.approx(np.mean(returns))
    assert scaler.statistics.variance == pytest.approx(np.var(returns))
    assert scaler.max_abs_return == 1.75


@given(st.integers(0, 1000), st.integers(1, 8), st.sampled_from([1e-7, 1, 1e7]))
def test_statistics_match_a_naive_reference(seed, chunk_count, unit):
    rng, scaler = np.random.default_rng(seed), RewardScaler(3, 0.9)
    reward, done = unit * rng.normal(2, 1, (16, 3)), rng.random((16, 3)) < 0.2
    for rows in np.array_split(np.arange(16), chunk_count):
        scaled = scaler.normalize_reward(reward[rows], done[rows])
    returns = []
    for env in range(3):
        total = 0
        for t in range(16):
            returns.append(total := 0.9 * total + reward[t, env])
            total *= not done[t, env]
    scale = np.hypot(np.std(returns), np.mean(returns) / 10)
    np.testing.assert_allclose(scaled, reward[rows] / scale)
    assert scaler.max_abs_return == pytest.approx(np.abs(returns).max())


@pytest.mark.parametrize("outlier", [-1e6, 1e3])
@pytest.mark.parametrize("first_step", [0, 100])
def test_an_outlier_counts_until_its_timeout(outlier, first_step):
    scaler = RewardScaler(4, 0.99)
    add_rewards(scaler, [1] * first_step + [outlier] + [1] * (TIMEOUT - 1))
    assert scaler.max_abs_return == abs(outlier)
    add_rewards(scaler, [1])
    assert scaler.max_abs_return == 1 and scaler.statistics.mean == 1


def test_the_only_reward_of_a_sparse_task_keeps_the_scale():
    scaler = RewardScaler(1, 0.99)
    add_rewards(scaler, [100] + [0] * 3 * TIMEOUT)
    assert scaler.max_abs_return == 100


def test_a_rare_reward_that_recurs_is_kept():
    scaler = RewardScaler(1, 0.99)
    add_rewards(scaler, ([100] + [-0.01] * 3 * TIMEOUT) * 3)
    assert scaler.max_abs_return == 100


def test_rare_rewards_are_bounded_and_keep_their_ratio():
    reward = np.zeros((4000, 2))
    reward[-1] = 1, 0.7
    scaled = RewardScaler(2, 0.99).normalize_reward(reward, reward > 0)
    assert scaled[-1] == pytest.approx([10, 7])


def test_paper_presets_discard_nothing():
    scaler = RewardScaler(1, 0.99, discards_outliers=False)
    add_rewards(scaler, [1e6] + [1] * 2 * TIMEOUT)
    assert scaler.max_abs_return == 1e6


def test_state_survives_saving():
    scaler, restored = RewardScaler(1, 0.99), RewardScaler(2, 0.99)
    add_rewards(scaler, [1e6] + [1, 2] * TIMEOUT)
    restored.load_state_dict(scaler.state_dict())
    assert (restored.statistics, restored.timeout) == (scaler.statistics, 8 * TIMEOUT)


class DistortReward(gym.Wrapper):
    """Scales the rewards, and adds `outlier` to the tenth. info["score"] is the original return."""

    def __init__(self, env, unit, outlier):
        super().__init__(env)
        self.unit, self.outlier, self.step_count, self.score = unit, outlier, 0, 0

    def reset(self, **options):
        self.score = 0
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, *ends, info = self.env.step(action)
        self.step_count, self.score = self.step_count + 1, self.score + reward
        reward = self.unit * reward + self.outlier * (self.step_count == 10)
        return obs, reward, *ends, info | {"score": self.score}


def train_on_distorted_rewards(script, run_directory, unit=1, outlier=0):
    settings = TOY_SETTINGS[script]
    flags = (
        f"{settings.flags} --total-timesteps {settings.total_timesteps + 1024} --info-keys score"
    )
    flags += f" --eval-episodes 32 --run-dir {run_directory}"

    def make_env():
        env = gym.make("support.toy_envs:Cue-v0", **settings.env_kwargs)
        return DistortReward(env, unit, outlier)

    return script.train(parse_flags(script, flags), make_env).evaluation["score"]


VECTOR_SCRIPTS = [actor_critic_cartpole, ppo_control, ddpg_continuous, sac_continuous]


@pytest.mark.slow
@parametrize_scripts([*VECTOR_SCRIPTS, dqn_rainbow, ppo_multimodal, ppo_retro])
def test_script_learns_after_an_outlier(script, tmp_path, monkeypatch):
    monkeypatch.setattr(rewards, "OUTLIER_TIMEOUT_STEPS", 32)
    assert train_on_distorted_rewards(script, tmp_path, outlier=-1e6) > 0.9
    statistics = read_checkpoint(tmp_path)["parts"]["reward_scaler"]["statistics"]
    assert statistics["max_reward"] == 1 and statistics["min_return"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_ddpg_learns_at_any_reward_scale(unit, tmp_path):
    assert train_on_distorted_rewards(ddpg_continuous, tmp_path, unit) > 0.9

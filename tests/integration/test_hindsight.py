"""examples/hindsight.py: relabelling, EnvPool's rewards, and the run's life cycle."""

import json
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from support.helpers import parse_flags, run_script

from common import UsageError, load_policy, make_envs
from common.args import resolve_args
from common.errors import Interrupted
from examples import hindsight

SMALL_FLAGS = "--hidden-sizes 32 32 --batch-size 64 --optimizer adam --precision float32"


class PointGoal(gym.Env):
    """A point in a plane must come within 0.1 of its goal. The keys are not in sorted order."""

    action_space = Box(-1, 1, (2,))
    observation_space = Dict(
        [(key, Box(-9, 9, (2,), float)) for key in ("desired_goal", "observation", "achieved_goal")]
    )

    def get_observation(self):
        return dict(desired_goal=self.goal, observation=self.position, achieved_goal=self.position)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.position, self.goal), self.step_count = self.np_random.uniform(-1, 1, (2, 2)), 0
        return self.get_observation(), {}

    def step(self, action):
        self.position, self.step_count = self.position + 0.2 * action, self.step_count + 1
        reward = self.compute_reward(self.position, self.goal, {})
        info = {"is_success": reward == 0}
        return self.get_observation(), reward, False, self.step_count == 15, info


class EpisodeCounter(PointGoal):
    """The achieved goal is (a number that identifies the episode, the step). Lengths are random."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.np_random.integers(1, 6)
        self.position, self.goal = np.array([self.np_random.random(), 0]), np.array([-1.0, 0])
        self.goal[1] = self.length
        return self.get_observation(), {}

    def step(self, action):
        self.position = self.position + [0, 1]
        is_done = self.position[1] == self.length
        obs = self.get_observation() | {"observation": np.array([0, self.length])}
        return obs, -1.0, is_done and self.length % 2, is_done and not self.length % 2, {}


def fill_buffer(flags, step_count=40):
    args = resolve_args(parse_flags(hindsight, f"--learning-starts 0 {flags}"), EpisodeCounter)
    envs = make_envs(args, 3)
    replay, (obs, _) = hindsight.HindsightBuffer(envs, args), envs.reset(seed=0)
    for _ in range(step_count):
        next_obs, reward, terminated, _, info = envs.step(action := np.zeros((3, 2)))
        replay.add_step(info["was_reset"], obs, action, reward, info["final_obs"], terminated)
        obs = next_obs
    return replay.sample_batch(4000, np.random.default_rng(0))


def train_agent(flags, factory=PointGoal, **keywords):
    return hindsight.train(parse_flags(hindsight, flags), factory, **keywords)


@pytest.mark.parametrize("capacity", [1000, 23, 3])
def test_relabelled_goals_come_from_the_rest_of_the_same_episode(capacity):
    obs, _, reward, next_obs, _ = fill_buffer(f"--buffer-size {capacity} --relabel-fraction 1")
    goal_episode, goal_step, _, length, episode, step = next_obs.T
    assert (obs[:, :2] == next_obs[:, :2]).all() and (obs[:, 4:] + [0, 1] == next_obs[:, 4:]).all()
    assert (goal_episode == episode).all()
    assert ((step <= goal_step) & (goal_step <= length)).all()
    assert (reward == (goal_step == step) - 1).all()
    if capacity == 1000:
        frequencies = np.bincount(goal_step[(step == 2) & (length == 4)].astype(int))[2:]
        np.testing.assert_allclose(frequencies / frequencies.sum(), [1 / 3] * 3, atol=0.1)


@pytest.mark.parametrize("fraction", [0, 0.8])
def test_the_other_rows_keep_their_goal_and_reward(fraction):
    obs, _, reward, _, _ = fill_buffer(f"--relabel-fraction {fraction}")
    is_original = obs[:, 0] == -1
    assert is_original.mean() == pytest.approx(1 - fraction)
    assert (reward[is_original] == -1).all()


def test_the_normalizer_standardises_the_offset_between_the_goals():
    normalizer = hindsight.GoalNormalizer(3)
    normalizer.set_goal_slices(achieved=slice(2, 3), desired=slice(0, 1))
    obs = torch.tensor([[101.0, 5, 100], [3, 7, 0]], dtype=torch.float64)
    normalizer.update_statistics(obs)
    assert normalizer.mean.tolist() == [2, 6, 50]
    assert normalizer(obs).tolist() == [[-1, -1, 1], [1, 1, -1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "thresholds"),
    [
        ("FetchReach{}-v4", {"distance_threshold": 0.15}),
        ("FetchPush{}-v4", {"distance_threshold": 0.15}),
        ("HandReach{}-v3", {"distance_threshold": 0.1}),
        ("HandManipulateBlockRotateZ{}-v1", {"rotation_threshold": 2.0}),
        ("HandManipulateEggFull{}-v1", {"distance_threshold": 0.06, "rotation_threshold": 3.5}),
        ("HandManipulatePenRotate{}-v1", {"rotation_threshold": 2.0}),
    ],
)
@pytest.mark.parametrize("variant", ["", "Dense"])
def test_compute_reward_equals_envpools_reward(task, thresholds, variant):
    """The thresholds are wide, so that random actions both reach and miss the goals."""
    pytest.importorskip("envpool")
    kwargs = json.dumps(thresholds | {"max_episode_steps": 4})
    flags = f"--env-id envpool:{task.format(variant)} --env-kwargs '{kwargs}'"
    rng, rows = np.random.default_rng(0), []
    with make_envs(parse_flags(hindsight, flags), 1) as envs:
        envs.reset(seed=0)
        for _ in range(40):
            info = envs.step(rng.uniform(-1, 1, envs.action_space.shape))[4]
            rows.append((info["final_obs"][0], info["score"][0]))
        obs, expected = map(np.array, zip(*rows, strict=True))
        goals = (obs[:, x] for x in hindsight.find_goal_slices(envs.env_observation_space))
        np.testing.assert_allclose(envs.call("compute_reward", *goals, {})[0], expected, atol=1e-4)
    assert len(set(expected)) > 1


@pytest.mark.slow
def test_it_learns_from_sparse_rewards_then_evaluates_and_predicts(tmp_path):
    flags = f"{SMALL_FLAGS} --total-timesteps 4000 --learning-starts 500 --train-frequency 4"
    result = train_agent(f"{flags} --learning-rate 5e-3 --eval-episodes 16 --run-dir {tmp_path}")
    assert result.evaluation["success_rate"] >= 0.8
    evaluation = train_agent(f"--evaluate {tmp_path} --eval-episodes 16").evaluation
    assert evaluation["returns"] == result.evaluation["returns"]

    policy, env = load_policy(tmp_path, hindsight.Agent), PointGoal()
    obs, _ = env.reset(seed=0)
    flat_obs = torch.from_numpy(gym.spaces.flatten(env.observation_space, obs))
    expected = result.agent.cpu().act(flat_obs[None])[0].detach()
    np.testing.assert_allclose(policy.predict(obs)[0], expected, atol=1e-6)


@pytest.mark.slow
def test_an_interrupted_run_resumes_with_its_replay_buffer(tmp_path, monkeypatch):
    buffers, buffer_class = [], hindsight.HindsightBuffer
    monkeypatch.setattr(
        hindsight, "HindsightBuffer", lambda *x: buffers.append(buffer_class(*x)) or buffers[-1]
    )
    flags = f"{SMALL_FLAGS} --total-timesteps 200 --learning-starts 30 --num-envs 2"
    with pytest.raises(Interrupted):
        train_agent(
            f"{flags} --eval-every 100 --eval-episodes 1 --run-dir {tmp_path}",
            on_evaluation=lambda _: os.kill(os.getpid(), signal.SIGINT),
        )
    assert train_agent(f"--resume {tmp_path} --num-envs 5").evaluation["step"] == 200
    assert list(map(len, buffers)) == [90, 165]  # only whole episodes of 15 steps
    for saved, restored in zip(*(replay.columns for replay in buffers), strict=True):
        np.testing.assert_array_equal(saved[:90], restored[:90])


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--env-workers 1"])
def test_the_default_task_runs(flags, tmp_path):
    pytest.importorskip("envpool")
    flags += f" {SMALL_FLAGS} --num-envs 1 --total-timesteps 70 --learning-starts 0"
    result = run_script(hindsight, f"{flags} --eval-episodes 1 --run-dir {tmp_path}")
    assert result.agent.normalizer.count > 0 and "success_rate" in result.evaluation


class NoRewardFunction(gym.Env):
    observation_space, action_space = PointGoal.observation_space, PointGoal.action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class ScalarReward(PointGoal):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (partial(gym.make, "Pendulum-v1"), "without goals, use sac_continuous.py"),
        (NoRewardFunction, "no method compute_reward"),
        (ScalarReward, "must take a batch"),
    ],
)
def test_unsuitable_environments_are_refused(factory, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train_agent(f"--learning-starts 0 --run-dir {tmp_path}", factory)

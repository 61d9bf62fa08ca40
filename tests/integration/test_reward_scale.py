"""Rainbow learns at any reward scale, and `paper` keeps the paper's support on Atari."""

import pytest
import torch
from support.faulty_envs import MatchCue, get_tiny_settings, train_tiny
from support.helpers import read_checkpoint

import dqn_rainbow
from common.envs import make_envs

pytestmark = pytest.mark.slow

LEARNING_SETTINGS = dict(num_envs=8, frame_stack=1, total_timesteps=4000, buffer_size=4096)
LEARNING_SETTINGS |= dict(learning_starts=128, batch_size=32, train_frequency=16, n_step=1)
LEARNING_SETTINGS |= dict(target_network_frequency=128, learning_rate=2e-3, greedy=True)


def read_max_return(run_directory):
    return read_checkpoint(run_directory)["parts"]["reward_scaler"]["statistics"]["max_return"]


def measure_accuracy(agent):
    """Returns the fraction of correct actions on MatchCue."""
    args = dqn_rainbow.Args(**get_tiny_settings(dqn_rainbow, frame_stack=1))
    args.env_factory = lambda: MatchCue(pixels=True)
    with make_envs(args, 32) as envs:
        obs, _ = envs.reset(seed=0)
        return envs.step(agent.act(torch.as_tensor(obs)).numpy())[1].mean()


@pytest.mark.parametrize("distributional", [True, False], ids=["distributional", "scalar"])
@pytest.mark.parametrize(
    ("name", "env_kwargs"),
    [
        ("ScaledReward", dict(scale=0.01)),
        ("Survival", {}),
        ("ScaledReward", dict(scale=1000)),
        ("ScaledReward", dict(scale=1000, offset=-1000)),
        ("ScaledReward", dict(scale=100, first_step=100)),
    ],
    ids=["small", "dense", "large", "negative", "jump"],
)
def test_rainbow_learns_at_any_reward_scale(name, env_kwargs, distributional, tmp_path):
    settings = LEARNING_SETTINGS | dict(distributional=distributional)
    if name == "Survival":  # the actions differ only in the bootstrapped value
        settings |= dict(target_network_frequency=64)
    result = train_tiny(dqn_rainbow, tmp_path, name, env_kwargs, **settings)
    assert measure_accuracy(result.agent) == 1


def test_resume_keeps_the_reward_scale_and_accepts_a_new_support(tmp_path):
    train_tiny(dqn_rainbow, tmp_path, "ScaledReward", dict(scale=1000))
    max_return = read_max_return(tmp_path)
    args = dqn_rainbow.Args(resume=tmp_path, total_timesteps=130, v_min=-20, v_max=20)
    result = dqn_rainbow.train(args)
    assert read_max_return(tmp_path) >= max_return > 1000
    assert result.agent.support[[0, -1]].tolist() == [-20, 20]


@pytest.mark.parametrize("preset", ["paper", "data-efficient"])
def test_paper_presets_keep_their_support_and_scale_on_atari(preset, tmp_path, monkeypatch):
    scales, update_agent = set(), dqn_rainbow.update_agent

    def record_scale(agent, target, optimizer, batch, scale, args):
        scales.add(scale)
        return update_agent(agent, target, optimizer, batch, scale, args)

    monkeypatch.setattr(dqn_rainbow, "update_agent", record_scale)
    settings = dict(preset=preset, env_id="MsPacmanNoFrameskip-v4", screen_size=42, num_envs=1)
    settings |= dict(total_timesteps=400, learning_starts=360, run_dir=tmp_path, eval_episodes=0)
    result = dqn_rainbow.train(dqn_rainbow.Args(**get_tiny_settings(dqn_rainbow, **settings)))
    assert torch.equal(result.agent.support, torch.linspace(-10, 10, 51))
    assert scales == {1}
    assert read_max_return(tmp_path) == 0

import math
from dataclasses import asdict

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.helpers import ROOT, build_agent, run_script

import a3c_shared
import ppo_control
import ppo_multimodal
from common.checkpoint import save_checkpoint
from common.errors import UsageError
from common.evaluation import load_agent
from tools import inspect_memory
from tools.linear_probe import compute_probe_r2

pytest.importorskip("matplotlib")

ENV_ID = "examples.hidden_velocity:BlindCartPole-v0"
SMALL_PPO = "--num-envs 4 --num-steps 64 --update-epochs 1 --total-timesteps 256 --eval-episodes 0"
EPISODES = np.arange(800) // 100


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    run_script(ppo_control, f"--env-id {ENV_ID} --memory {SMALL_PPO} --run-dir {directory}")
    return directory


def test_probe_r2_is_the_fraction_of_variance_that_is_linear_in_the_features():
    rng = np.random.default_rng(0)
    features, noise = rng.normal(size=(800, 3)) * [1, 100, 0], rng.normal(size=800)
    signal = features[:, 1] / 100 + 7
    assert compute_probe_r2(features, signal, EPISODES) == pytest.approx(1)
    assert compute_probe_r2(features, signal + noise, EPISODES) == pytest.approx(0.5, abs=0.05)
    assert math.isnan(compute_probe_r2(features, np.ones(800), EPISODES))


def test_probe_gets_no_credit_for_memorising_episodes():
    target = np.random.default_rng(0).normal(size=8)[EPISODES]
    assert compute_probe_r2(np.eye(8)[EPISODES], target, EPISODES) < 0


def test_delay_does_not_cross_an_episode_boundary():
    delayed = inspect_memory.delay_values(np.arange(5.0), np.array([0, 1, 2, 0, 1]), 1)
    np.testing.assert_array_equal(delayed, [np.nan, 0, 1, np.nan, 3])


def test_principal_components_are_ordered_by_variance():
    states = np.array([[1, 3], [1, -3], [-1, 3], [-1, -3]]) + 10
    components, fractions = inspect_memory.compute_principal_components(states)
    assert fractions == pytest.approx([0.9, 0.1, 0])
    assert np.allclose(abs(components), [3, 1, 0])


@pytest.mark.slow
def test_hidden_state_holds_the_velocities_that_the_observation_lacks(run_directory, tmp_path):
    options = inspect_memory.Options(run_directory, episodes=40, out=tmp_path)
    scores = inspect_memory.main(options)
    assert scores["state[2]", 0]["Observation"] > 0.9999  # the rows are aligned in time
    for name in ("state[1]", "state[3]"):
        assert scores[name, 1]["Trained"] > 0.9 > scores[name, 1]["Observation"]
    assert (tmp_path / "components.png").exists() and (tmp_path / "probes.csv").exists()

    recording = np.load(tmp_path / "recording.npz")
    assert not np.allclose(recording["hidden_state"], recording["untrained_hidden_state"])
    agent, _ = load_agent(ppo_control.Args(evaluate=str(run_directory)), ppo_control.Agent)
    is_first = recording["step"] == 0
    obs = agent.normalizer(torch.tensor(recording["observation"][is_first]))
    features, memory = agent.step_memory(obs, torch.zeros(40, agent.memory_size))
    assert np.allclose(recording["hidden_state"][is_first], memory.detach(), atol=1e-5)
    assert np.allclose(recording["value"][is_first], agent.get_value(features).detach(), atol=1e-5)


class CueEnv(gym.Env):
    """Shows a cue at the first step only. The action mask allows only the last choice."""

    def __init__(self):
        self.observation_space = gym.spaces.Dict(
            cue=gym.spaces.Box(-1, 1, (1,)), image=gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)
        )
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.info = {"cue": self.np_random.uniform(-1, 1), "action_mask": np.arange(3) == 2}
        return self.create_observation(self.info["cue"]), self.info

    def step(self, action):
        return self.create_observation(0), 1.0, False, False, self.info

    def create_observation(self, cue):
        return {"cue": np.float32([cue]), "image": np.zeros((36, 36, 3), np.uint8)}


def save_untrained_agent(script, flags, directory):
    args, envs, agent = build_agent(script, f"--memory --hidden-size 8 {flags}")
    envs.close()
    content = dict(algorithm=args.algorithm, args=asdict(args), agent=agent.state_dict(), step=0)
    save_checkpoint(content, directory / "checkpoint.pt")


@pytest.mark.slow
def test_multimodal_agent_is_probed_for_an_info_key(tmp_path):
    save_untrained_agent(ppo_multimodal, f"--env-id {__file__}:CueEnv", tmp_path)
    options = inspect_memory.Options(tmp_path, ("cue", "return"), max_steps=3, out=tmp_path)
    assert inspect_memory.main(options)["cue", 0]["Observation"] < 0.5
    recording = np.load(tmp_path / "recording.npz")
    assert (recording["action"] == 2).all() and recording["hidden_state"].shape == (60, 8)
    assert np.allclose(recording["quantities/cue"], recording["observation"][::3].repeat(3))
    assert np.array_equal(recording["quantities/return"], recording["step"])


@pytest.mark.slow
def test_a3c_agent_is_recorded_on_atari(tmp_path):
    save_untrained_agent(a3c_shared, "", tmp_path)
    options = inspect_memory.Options(tmp_path, ("lives", "step"), episodes=4, max_steps=3)
    recording = inspect_memory.record_run(options, [])
    assert len(np.unique(recording.hidden_state[:3], axis=0)) == 3
    assert list(recording.quantities) == ["lives", "step"]
    assert recording.observation.shape == (12, 0)


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"probe": ("speed",)}, [], "neither a key of the info nor an attribute"),
        ({"probe": ("metadata",)}, [], "must be a number or an array, not dict"),
        ({"episodes": 3}, [], "--episodes must be 4 or more"),
        ({"delays": (-1,)}, [], "--delays"),
        ({}, ["--render"], "--render has no effect"),
        ({"run": ROOT / "tests/fixtures/format1/actor_critic_cartpole"}, [], "with --memory"),
    ],
)
def test_invalid_input_is_rejected(run_directory, tmp_path, settings, flags, message):
    defaults = dict(run=run_directory, episodes=4, max_steps=2, out=tmp_path)
    with pytest.raises(UsageError, match=message):
        inspect_memory.main(inspect_memory.Options(**defaults | settings), flags)


@pytest.mark.slow
def test_foreign_run_needs_its_env_id_typed(run_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))  # another user's signing key
    options = inspect_memory.Options(run_directory, episodes=4, max_steps=2)
    with pytest.raises(UsageError, match=f"add: --env-id {ENV_ID}"):
        inspect_memory.record_run(options, [])
    assert len(inspect_memory.record_run(options, ["--env-id", ENV_ID]).step) == 8

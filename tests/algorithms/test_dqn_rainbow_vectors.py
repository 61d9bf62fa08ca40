"""Rainbow on vector observations, and with action masks."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import dqn_rainbow
from common.args import parse_args, resolve_args
from common.envs import make_envs
from common.envs.vector import AgentVectorEnv
from common.errors import UsageError
from dqn_rainbow import Agent, Args, Batch, ReplayBuffer

SMALL_SETTINGS = dict(hidden_size=32, batch_size=32, learning_starts=64, buffer_size=2048)
SMALL_SETTINGS |= dict(num_envs=8, train_frequency=8, device="cpu", greedy=True, eval_episodes=8)


class SpaceEnv(gym.Env):
    """Samples its observations, and counts its open instances."""

    open_count = max_open_count = 0

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or Discrete(2)
        SpaceEnv.open_count += 1
        SpaceEnv.max_open_count = max(SpaceEnv.max_open_count, SpaceEnv.open_count)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, True, False, {}

    def close(self):
        SpaceEnv.open_count -= 1


class ScaledCueEnv(gym.Env):
    """The reward is 1 if the action equals the cue, which is observed as offset + scale * cue."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,), np.float64), Discrete(3)

    def __init__(self, scale=1.0, offset=0.0):
        self.scale, self.offset = scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(3)
        return np.array([self.offset + self.scale * self.cue, 1e6]), {}

    def step(self, action):
        return np.array([self.offset, 1e6]), float(action == self.cue), True, False, {}


class SchedulingEnv(gym.Env):
    """Each of 5 jobs must be selected once. A masked action raises."""

    def __init__(self, convention):
        self.convention, self.action_space = convention, Discrete(5)
        self.observation_space = Box(0, 1, (5,), np.float32)
        if convention == "dict":
            self.observation_space = Dict(jobs=self.observation_space, action_mask=MultiBinary(5))
        if convention == "method":
            self.action_masks = lambda: self.pending.copy()

    def get_outputs(self):
        obs, masks = self.pending.astype(np.float32), {"action_mask": self.pending.astype(np.int8)}
        obs = {"jobs": obs, **masks} if self.convention == "dict" else obs
        return obs, masks if self.convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.pending = np.ones(5, bool)
        return self.get_outputs()

    def step(self, action):
        assert self.pending[action], f"action {action} is masked"
        self.pending[action] = False
        obs, info = self.get_outputs()
        return obs, 1.0, not self.pending.any(), False, info


def train_small(run_directory, env_factory, **settings):
    args = Args(**SMALL_SETTINGS | dict(total_timesteps=120, run_dir=run_directory) | settings)
    return dqn_rainbow.train(args, env_factory)


def make_agent(**settings):
    args = resolve_args(Args(device="cpu", **settings), lambda: SchedulingEnv("info"))
    with make_envs(args, 1) as envs:
        return Agent(envs, args).eval(), args


def test_vector_preset_is_selected_before_validation_and_typed_flags_win():
    flags = "--env-id CartPole-v1 --gamma 0.97 --hidden-size 8"  # `strong` refuses the last flag
    args = parse_args(Args, argv=flags.split())
    assert (args.preset, args.num_threads, args.gamma) == ("vector", 1, 0.97)
    assert args.learning_starts == dqn_rainbow.PRESETS["vector"]["learning_starts"]


def test_vector_preset_is_selected_for_envpool():
    pytest.importorskip("envpool")
    assert resolve_args(Args(env_id="envpool:CartPole-v1")).preset == "vector"


@pytest.mark.parametrize(
    "env_id", ["PongNoFrameskip-v4", "VizdoomBasic-v1", "Airstriker-Genesis-v0"]
)
def test_preset_selection_opens_no_emulator(env_id, monkeypatch):
    monkeypatch.delattr(AgentVectorEnv, "__init__")
    assert resolve_args(Args(env_id=env_id)).preset == "strong"


def test_images_keep_the_strong_preset():
    assert (
        resolve_args(Args(), lambda: SpaceEnv(Box(0, 255, (24, 24), np.uint8))).preset == "strong"
    )


def test_env_factory_selects_the_preset_of_parsed_args():
    assert resolve_args(parse_args(Args, argv=[]), ScaledCueEnv).preset == "vector"


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [
        Discrete(4, start=2),
        Box(0, 255, (7, 7, 3), np.uint8),
        Box(0, 10, (25, 25), np.uint8),
        Dict(position=Box(-1, 1, (2, 2)), parts=Tuple([MultiDiscrete([2, 3]), MultiBinary(2)])),
    ],
    ids=["discrete", "small_grid", "large_grid", "nested"],
)
def test_flattened_space_trains_with_one_open_instance(space, tmp_path):
    SpaceEnv.open_count = SpaceEnv.max_open_count = 0
    result = train_small(tmp_path, lambda: SpaceEnv(space), num_envs=1)
    assert result.agent.scaler.mean.shape == (gym.spaces.flatdim(space),)
    assert (SpaceEnv.open_count, SpaceEnv.max_open_count) == (0, 1)


@pytest.mark.parametrize(
    "flags", ["--screen-size 64", "--frame-stack 4", "--no-grayscale", "--network nature"]
)
def test_pixel_flag_is_refused_on_vectors(flags):
    with pytest.raises(UsageError, match=flags.split()[0].removeprefix("--").removeprefix("no-")):
        parse_args(Args, argv=["--env-id", "CartPole-v1", *flags.split()])


@pytest.mark.parametrize(
    ("settings", "spaces", "message"),
    [
        ({}, [Box(0, 1, (2,)), Box(-1, 1, (1,))], "not Discrete.*ppo_control.py"),
        ({}, [Box(0, 1, (2,)), MultiDiscrete([2, 2])], "not Discrete.*ppo_control.py"),
        ({}, [Box(0, 1, (2,)), Tuple([Discrete(2)])], "ppo_multimodal.py"),
        ({}, [Dict(camera=Box(0, 255, (64, 64, 3), np.uint8))], "ppo_multimodal.py"),
        ({"preset": "fast"}, [Box(0, 1, (2,))], "drop --preset"),
        ({"preset": "vector"}, [Box(0, 255, (72, 72), np.uint8)], "drop --preset"),
        ({"hidden_size": 40}, [Box(0, 255, (48, 48), np.uint8)], "--hidden-size does nothing"),
    ],
)
def test_refusal_names_the_fix(settings, spaces, message, tmp_path):
    args = Args(run_dir=tmp_path, learning_starts=0, total_timesteps=256, **settings)
    with pytest.raises(UsageError, match=message):
        dqn_rainbow.train(args, lambda: SpaceEnv(*spaces))


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e12)])
def test_agent_learns_in_any_units(scale, offset, tmp_path):
    settings = dict(total_timesteps=800, learning_rate=3e-3, eval_episodes=24)
    result = train_small(tmp_path, lambda: ScaledCueEnv(scale, offset), **settings)
    assert result.evaluation["mean"] == 1


@pytest.mark.parametrize(
    ("convention", "noisy"), [("info", True), ("method", False), ("dict", False)]
)
def test_masked_action_is_never_taken(convention, noisy, tmp_path):
    result = train_small(tmp_path, lambda: SchedulingEnv(convention), noisy=noisy)
    assert result.evaluation["mean"] == 5


def test_random_evaluation_actions_cover_only_the_allowed_ones():
    agent, _ = make_agent()
    agent.eval_epsilon = 1
    action_mask = torch.tensor([False, True, False, True, False]).repeat(200, 1)
    assert agent.act(torch.zeros(200, 5), action_mask).unique().tolist() == [1, 3]


@pytest.mark.parametrize("double", [True, False])
def test_target_maximises_over_the_allowed_actions(double):
    agent, args = make_agent(distributional=False, dueling=False, noisy=False, double=double)
    agent.heads[0].weight.data.zero_()
    agent.heads[0].bias.data = torch.tensor([0.0, 2, 9, 4, 1])
    obs, ones = torch.zeros(2, 5), torch.ones(2)
    action_mask = torch.tensor([[1, 1, 0, 1, 1], [1, 1, 0, 0, 0]]).bool()
    batch = Batch(obs, torch.zeros(2, dtype=torch.long), ones, ones / 2, obs, ones, action_mask)
    _, error, _ = dqn_rainbow.compute_rainbow_loss(agent, agent, batch, args)
    assert error.tolist() == [1 + 4 / 2, 1 + 2 / 2]


def test_resumed_replay_pairs_each_next_obs_with_its_mask(tmp_path, monkeypatch, capsys):
    """SchedulingEnv observes its mask. The buffer wraps, and episodes are truncated."""
    batches, sample_batch = [], ReplayBuffer.sample_batch

    def make_env():
        return gym.wrappers.TimeLimit(SchedulingEnv("info"), 4)

    def raise_error(*arguments, **keywords):
        raise RuntimeError("evaluation failure")  # the run saves its replay buffer

    def record_batch(*arguments):
        slots, batch = sample_batch(*arguments)
        batches.append(batch)
        return slots, batch

    settings = dict(total_timesteps=184, eval_every=160, buffer_size=128, n_step=2)
    monkeypatch.setattr(Agent, "act", raise_error)
    with pytest.raises(RuntimeError, match="evaluation failure"):
        train_small(tmp_path, make_env, **settings)
    monkeypatch.undo()
    monkeypatch.setattr(ReplayBuffer, "sample_batch", record_batch)
    dqn_rainbow.train(Args(resume=tmp_path, device="cpu"), make_env)

    assert "continues with the replay buffer" in capsys.readouterr().out
    assert batches
    for batch in batches:
        np.testing.assert_array_equal(batch.next_action_mask, batch.next_obs.numpy() == 1)


@pytest.mark.slow
def test_greedy_act_is_exportable_and_deterministic():
    agent, _ = make_agent(greedy=True)
    inputs = torch.rand(3, 5, dtype=torch.float64), torch.eye(5, dtype=torch.bool)[:3]

    class Actor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.agent = agent

        def forward(self, obs, action_mask):
            return self.agent.act(obs, action_mask)

    program = torch.export.export(Actor(), inputs)
    assert "aten.rand" not in str(program.graph)
    assert program.module()(*inputs).tolist() == [0, 1, 2]

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.helpers import (
    build_agent,
    get_toy_flags,
    have_equal_tensors,
    parse_flags,
    read_checkpoint,
    run_script,
    train_and_score,
)
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import sac_continuous as script
from common.envs import make_envs
from common.errors import UsageError
from common.policy import load_policy
from common.run import Run

SMALL_FLAGS = "--hidden-sizes 32 32 --batch-size 32 --learning-starts 100"


class Bandit(gym.Env):
    """One step, with asymmetric action bounds. The reward peaks at `best`."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, best=(8, 0), scale=1.0, low=(0, -1), high=(10, 3)):
        self.action_space = gym.spaces.Box(np.float32(low), np.float32(high))
        self.best, self.scale, self.actions = best, scale, []

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        error = (action - self.best) / (self.action_space.high - self.action_space.low)
        return np.zeros(1, np.float32), -self.scale * np.square(error).sum(), True, False, {}


def train_bandit(run_directory, flags="", **kwargs):
    flags = f"{SMALL_FLAGS} --total-timesteps 2000 {flags} --run-dir {run_directory}"
    return script.train(parse_flags(script, flags), env_factory=lambda: Bandit(**kwargs))


def set_constant_outputs(network, outputs):
    torch.nn.init.zeros_(network.head.weight)
    network.head.bias.data = torch.as_tensor(outputs, dtype=torch.float32)


def test_log_prob_matches_torchs_transformed_distribution():
    torch.manual_seed(0)
    mean, log_std, noise = torch.randn(3, 200, 4, dtype=torch.float64) / 2
    action, log_prob = script.squash_gaussian(mean, log_std, noise)
    reference = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    assert torch.allclose(log_prob, reference.log_prob(action).sum(1), atol=1e-6)


def test_density_is_the_derivative_of_the_cumulative_probability():
    noise = torch.linspace(-4, 4, 20_001, dtype=torch.float64)[:, None]
    action, log_prob = script.squash_gaussian(noise * 0 + 0.7, noise * 0 - 0.3, noise)
    cumulative = [(1 + math.erf(z / math.sqrt(2))) / 2 for z in noise.flatten().tolist()]
    expected = np.gradient(cumulative, action.flatten().numpy())
    assert log_prob.exp().numpy()[1:-1] == pytest.approx(expected[1:-1], rel=1e-4)


def test_log_prob_and_its_gradient_are_finite_when_tanh_saturates():
    mean = torch.tensor([[30.0], [-30]], requires_grad=True)
    _, log_prob = script.squash_gaussian(mean, torch.zeros(2, 1), torch.zeros(2, 1))
    log_prob.sum().backward()
    # 1 - tanh(u)^2 tends to 4 exp(-2 |u|).
    assert log_prob.tolist() == pytest.approx([60 - math.log(4 * math.sqrt(2 * math.pi))] * 2)
    assert mean.grad.flatten().tolist() == [2, -2]


@pytest.mark.slow
def test_samples_within_asymmetric_bounds_have_the_stated_density():
    args = parse_flags(script, "--device cpu")
    args.env_factory = Bandit
    with make_envs(args, 1) as envs:
        agent = script.Agent(envs, args)
    set_constant_outputs(agent.actor, [0, 0, 0, -0.5])
    centre = envs.decoder.decode_actions(agent.act(torch.zeros(1, 1)).detach().numpy())
    assert centre.tolist() == [[5, 1]]

    torch.manual_seed(0)
    set_constant_outputs(agent.actor, [0.4, -0.3, -0.3, -0.5])
    with torch.no_grad():
        action, log_prob = agent.rsample_action(torch.zeros(200_000, 1))
    x, y = envs.decoder.decode_actions(action.numpy()).T
    assert (
        0 <= x.min() < 0.5 and 9.5 < x.max() <= 10 and -1 <= y.min() < -0.8 and 2.8 < y.max() <= 3
    )
    # Over a region, the mean of 1 / density is its area. The half ranges 5 and 2 scale the density.
    is_inside = (x > 4) & (x < 9) & (y > -0.5) & (y < 1.5)
    assert np.mean(is_inside / (log_prob.exp().numpy() / (5 * 2))) == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("values", [(3, -1), (-1, 3)])
@pytest.mark.parametrize("distributional", [False, True])
def test_td_target_adds_entropy_to_the_lower_critic(distributional, values, monkeypatch):
    flags = "--gamma 0.5 --alpha 0.2" + " --no-distributional" * (not distributional)
    args, _, agent = build_agent(script, flags)
    target = copy.deepcopy(agent.critics)
    for critic, value in zip(target, values, strict=True):
        logits = -1e4 * (agent.support - value).abs()
        set_constant_outputs(critic, logits if distributional else [value])
    monkeypatch.setattr(
        agent, "rsample_action", lambda _: (torch.zeros(2, 1), torch.full((2,), -2))
    )
    batch = script.Batch(
        None, None, torch.tensor([1.0, 2]), torch.ones(2, 3), torch.tensor([0, 1]) > 0
    )
    td_target = script.compute_td_target(agent, target, batch, args)
    td_target = td_target @ agent.support if distributional else td_target
    # 1 + 0.5 * (-1 + 0.2 * 2), and no bootstrap
    assert td_target.tolist() == pytest.approx([0.7, 2], abs=1e-5)


def test_critic_update_trains_both_critics_and_moves_the_target_by_tau():
    args, _, agent = build_agent(script, "--tau 0.25")
    before, target = copy.deepcopy(agent), copy.deepcopy(agent.critics)
    obs = torch.randn(4, 3)
    batch = script.Batch(obs, torch.zeros(4, 1), torch.ones(4), obs, torch.zeros(4) > 0)
    script.update_critics(agent, target, torch.optim.Adam(agent.parameters()), batch, args)
    assert have_equal_tensors(before.actor.state_dict(), agent.actor.state_dict())
    for old, new, slow in zip(before.critics, agent.critics, target, strict=True):
        change = new.head.bias - old.head.bias
        assert change.all() and torch.allclose(slow.head.bias - old.head.bias, change / 4)


@pytest.mark.parametrize(("log_std", "sign"), [(0, -1), (-5, 1)])
def test_temperature_rises_only_while_the_entropy_is_below_its_target(log_std, sign):
    _, _, agent = build_agent(script)
    set_constant_outputs(agent.actor, [0, log_std])
    before = copy.deepcopy(agent)
    script.update_actor(agent, torch.optim.Adam(agent.parameters()), torch.ones(256, 3), -0.5)
    assert (agent.log_alpha - before.log_alpha).sign() == sign
    assert have_equal_tensors(before.critics.state_dict(), agent.critics.state_dict())


def test_actor_loss_uses_the_lower_critic():
    _, _, agent = build_agent(script, "--no-distributional --alpha 0.5")
    for critic, value in zip(agent.critics, (7, 2), strict=True):
        set_constant_outputs(critic, [value])
    losses = script.update_actor(
        agent, torch.optim.Adam(agent.parameters()), torch.ones(8, 3), -0.5
    )
    assert losses["actor_loss"] == pytest.approx(-2 - 0.5 * losses["entropy"])


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_finds_the_best_action_within_asymmetric_bounds_at_any_reward_scale(scale, tmp_path):
    train_bandit(tmp_path, "--total-timesteps 4000", scale=scale)
    policy, obs = load_policy(tmp_path, script.Agent), np.zeros(1, np.float32)
    assert (abs(policy.predict(obs)[0] - [8, 0]) < [1, 0.4]).all()
    samples, _ = policy.predict_batch([obs] * 200, deterministic=False)
    assert (samples.std(0) > 0.05).all()


@pytest.mark.slow
def test_evaluation_samples_only_with_no_greedy(tmp_path):
    assert train_bandit(tmp_path, "--total-timesteps 200").evaluation["std"] < 1e-6
    args = script.Args(evaluate=tmp_path, greedy=False, device="cpu")
    assert script.train(args, env_factory=Bandit).evaluation["std"] > 0.01


@pytest.mark.slow
def test_paper_preset_learns(tmp_path):
    flags = f"--preset paper {SMALL_FLAGS} --learning-rate 3e-3 --tau 0.05 --total-timesteps 1500"
    env_flags = get_toy_flags("Cue", continuous=True)
    assert train_and_score(script, f"{env_flags} {flags}", tmp_path) == 1


def test_no_stored_transition_spans_a_reset(tmp_path, monkeypatch):
    replay = script.ReplayBuffer(25, obs_size=1, action_size=1, max_steps=10**6)
    monkeypatch.setattr(script, "ReplayBuffer", lambda *sizes: replay)
    flags = f"{get_toy_flags('Counter', continuous=True)} {SMALL_FLAGS} --learning-starts 20"
    run_script(script, f"{flags} --total-timesteps 110 --run-dir {tmp_path}")
    obs, _, _, next_obs, terminated = replay.columns
    assert set(zip(obs.ravel(), next_obs.ravel(), strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert not terminated.any()


@pytest.mark.slow
def test_target_temperature_and_reward_scale_are_restored(tmp_path, monkeypatch):
    flags = f"{SMALL_FLAGS} --total-timesteps 200 --eval-episodes 0"
    run_script(script, f"{flags} --run-dir {tmp_path}")
    saved, runs = read_checkpoint(tmp_path), []
    reward_scale = saved["parts"]["reward_scaler"]
    assert reward_scale["statistics"]["min_return"] < -50
    assert saved["agent"]["log_alpha"] != math.log(0.01)
    monkeypatch.setattr(Run, "should_continue", lambda run: runs.append(run))
    run_script(script, f"--resume {tmp_path} --total-timesteps 999")
    assert have_equal_tensors(
        runs[0].stateful_objects["target"].state_dict(), saved["parts"]["target"]
    )
    run_script(script, f"--init-from {tmp_path} --run-dir {tmp_path}/new")
    with pytest.raises(UsageError, match="--alpha is 0.01 in that run"):
        parse_flags(script, f"--init-from {tmp_path} --alpha 5")
    critics = runs[1].agent.critics
    assert have_equal_tensors(runs[1].stateful_objects["target"].state_dict(), critics.state_dict())
    assert all(have_equal_tensors(run.agent.state_dict(), saved["agent"]) for run in runs)
    assert all(run.stateful_objects["reward_scaler"].state_dict() == reward_scale for run in runs)


def test_unreachable_target_entropy_is_refused():
    with pytest.raises(UsageError, match="below 0.69"):
        parse_flags(script, "--target-entropy 1")

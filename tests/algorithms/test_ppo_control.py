import gymnasium as gym
import numpy as np
import pytest
import torch
from support.helpers import (
    build_agent,
    get_toy_flags,
    parse_flags,
    read_checkpoint,
    read_episodes,
    run_script,
    train_and_score,
)

import ppo_control as script
from common.errors import UsageError
from common.evaluation import load_agent
from common.layers import Normalizer
from common.run import Run

SMALL_FLAGS = "--num-steps 16 --num-minibatches 2 --learning-rate 3e-3 --hidden-size 32"


def test_normalizer_matches_the_moments_of_all_batches():
    data = torch.randn(100, 3, dtype=torch.float64) * 5 + 1000
    normalizer = Normalizer(3)
    for part in data.split([1, 60, 39]):
        normalizer.update_statistics(part)
    assert torch.allclose(normalizer.mean, data.mean(0))
    assert torch.allclose(normalizer.variance, data.var(0, correction=0), rtol=1e-3)


def test_normalisation_is_saved_and_stays_frozen(tmp_path):
    args, envs, agent = build_agent(
        script, f"{get_toy_flags('Counter')} --eval-episodes 0 --run-dir {tmp_path}"
    )
    with Run(args, envs, agent):
        agent.normalizer.update_statistics(torch.tensor([[90.0], [110.0]]))
    loaded, _ = load_agent(parse_flags(script, f"--evaluate {tmp_path} --device cpu"), script.Agent)
    assert loaded.normalizer(torch.tensor([110.0])).item() == pytest.approx(1)
    for _ in range(1000):
        loaded.act(torch.zeros(1, 1))
    assert loaded.normalizer(torch.tensor([110.0])).item() == pytest.approx(1)


def test_running_returns_accumulate_over_time_and_reset_with_the_episode():
    scaler = script.RewardScaler(2, gamma=0.5)
    reward, was_reset = np.float32([[1, 0]] * 3), np.array([[False] * 2] * 2 + [[True] * 2])
    for _ in range(2):
        scaler.update_statistics(reward, was_reset)
        returns, statistics = [1, 1.5, 1.75, 0, 0, 0], scaler.statistics
        assert statistics.max_return == 1.75
        assert (statistics.mean, statistics.variance) == pytest.approx(
            (np.mean(returns), np.var(returns))
        )


def test_memory_does_not_cross_episodes_in_the_update():
    _, _, agent = build_agent(script, f"{get_toy_flags('Recall')} --memory")
    obs = torch.randn(2, 5, 2)
    obs[1, 2:] = obs[0, 2:]
    was_reset = torch.tensor([[False, True, False, False, False]] * 2)
    features = agent.unroll_memory(obs, torch.randn(2, agent.memory_size), was_reset)
    assert torch.allclose(features[0, 2:], features[1, 2:], atol=1e-6)


def test_update_uses_the_memory_of_the_rollout(tmp_path):
    flags = f"{get_toy_flags('Recall')} --memory --num-envs 3 --num-steps 12 --bptt-steps 6"
    flags += " --num-minibatches 2"
    args, envs, agent = build_agent(
        script, f"{flags} --eval-episodes 0 --run-dir {tmp_path}", num_envs=3
    )
    torch.nn.init.normal_(agent.actor[-1].weight)
    memory = np.zeros((3, agent.memory_size), np.float32)
    with Run(args, envs, agent) as run:
        obs, info = envs.reset(seed=0)
        inputs = obs, memory, info["action_mask"]
        rollout, _ = script.collect_rollout(agent, envs, inputs, run, args)
    assert rollout.memory.any(dim=(1, 2)).tolist() == [False, True, True, True] * 3
    batch = script.prepare_batch(agent, script.RewardScaler(3, 0.99), rollout, args)
    features = agent.unroll_memory(batch.obs, batch.memory, batch.was_reset)
    assert torch.allclose(
        agent.get_policy(features).log_prob(batch.action)[..., 0], batch.log_prob, atol=1e-4
    )


@pytest.mark.slow
def test_recall_task_is_solved_only_with_memory(tmp_path):
    flags = f"{get_toy_flags('Recall')} {SMALL_FLAGS} --total-timesteps 5000"
    flags += " --eval-episodes 64 --greedy"
    assert train_and_score(script, f"{flags} --memory --bptt-steps 8", tmp_path / "with") == 1
    assert train_and_score(script, flags, tmp_path / "without") < 0.75


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["gaussian", "beta"])
def test_continuous_policies_learn(distribution, tmp_path):
    flags = f"{get_toy_flags('Cue', continuous=True)} {SMALL_FLAGS}"
    flags += f" --distribution {distribution} --clip-vloss"
    assert train_and_score(script, f"{flags} --total-timesteps 3000", tmp_path) > 0.9


@pytest.mark.parametrize("actions", ["discrete", "multi", "binary", "box", "matrix", "unbounded"])
def test_unusual_spaces_train(actions, tmp_path):
    run_script(
        script,
        f"{get_toy_flags('Odd', actions=actions)} {SMALL_FLAGS} --total-timesteps 1"
        f" --run-dir {tmp_path}",
    )
    assert read_episodes(tmp_path)


def test_padding_adds_no_entropy():
    policy = script.CategoricalHead(np.array([2, 5]))(torch.zeros(1, 10))
    assert policy.entropy()[0].tolist() == pytest.approx(np.log([2, 5]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (get_toy_flags("Odd", actions="unbounded") + " --distribution beta", "finite bounds"),
        ("--memory --num-steps 20", "--bptt-steps"),
        ("--num-envs 1 --num-steps 129 --num-minibatches 4", "--num-minibatches"),
    ],
)
def test_invalid_flags_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        run_script(script, flags)


def test_large_nearly_constant_rewards_remain_distinct():
    reward = np.array([[100.0, 101.0]])
    low, high = script.RewardScaler(2, 0.99).normalize_reward(reward, np.ones((1, 2), bool))[0]
    assert low < high < 11


def test_fast_categorical_matches_torch():
    torch.manual_seed(0)
    logits = torch.tensor([0.0, 1, -1]).expand(20_000, 3)
    actual, expected = (
        script.FastCategorical(logits),
        torch.distributions.Categorical(logits=logits),
    )
    action = actual.sample()
    assert torch.allclose(action.bincount() / 20_000, expected.probs[0], atol=0.01)
    assert torch.allclose(actual.log_prob(action), expected.log_prob(action))
    assert torch.allclose(actual.entropy(), expected.entropy())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", 0.01), ("--env-id Pendulum-v1", 0), ("--ent-coef 0", 0), ("--preset paper", 0)],
)
def test_default_entropy_bonus_applies_to_discrete_actions(flags, expected, tmp_path):
    flags += " --num-steps 64 --update-epochs 1 --total-timesteps 1 --eval-episodes 0"
    run_script(script, f"{flags} --run-dir {tmp_path}")
    assert read_checkpoint(tmp_path)["args"]["ent_coef"] == expected


@pytest.mark.parametrize(
    ("control_count", "settings", "expected"),
    [(1, {}, 1), (4, {}, 0.5), (4, {"initial_std": 2}, 2), (4, {"preset": "paper"}, 1)],
)
def test_initial_std_shrinks_with_the_control_count(control_count, settings, expected):
    head = script.make_head(gym.spaces.Box(-1, 1, (control_count,)), script.Args(**settings))
    assert head.log_std.exp().tolist() == pytest.approx([expected] * control_count)


@pytest.mark.parametrize("flags", ["", "--env-id Pendulum-v1 --distribution beta"])
def test_initial_std_is_refused_without_a_gaussian(flags):
    with pytest.raises(UsageError, match="--initial-std does nothing"):
        build_agent(script, f"--initial-std 0.1 {flags}")

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    build_agent,
    get_toy_flags,
    have_equal_tensors,
    parse_flags,
    read_checkpoint,
    read_episodes,
    run_script,
    train_and_score,
)
from support.toy_envs import Counter

import ddpg_continuous as script
from common.errors import UsageError
from common.replay_files import load_replay, save_replay
from common.run import Run

SMALL_FLAGS = "--hidden-sizes 32 32 --batch-size 32 --learning-starts 100"


def make_replay(capacity):
    return script.ReplayBuffer(capacity, obs_size=1, action_size=1, max_steps=10**6)


def fill_replay(replay, count, envs):
    for first in range(0, count * envs, envs):
        ids = np.arange(first, first + envs)
        replay.add_transitions(ids[:, None], -ids[:, None], 2 * ids, ids[:, None] + 1, ids % 2)


@pytest.mark.slow
@given(capacity=st.integers(4, 20), count=st.integers(1, 30), envs=st.integers(1, 4))
def test_replay_matches_a_list_of_the_newest_transitions(capacity, count, envs):
    replay = make_replay(capacity)
    fill_replay(replay, count, envs)
    columns = replay.sample_batch(1000, np.random.default_rng(0))
    rows = set(zip(*(column.ravel().tolist() for column in columns), strict=True))
    assert rows == {(i, -i, 2 * i, i + 1, i % 2) for i in list(range(count * envs))[-capacity:]}


def test_saved_replay_loads_completely_or_not_at_all(tmp_path):
    replay, restored, path = make_replay(50), make_replay(50), tmp_path / "replay.bin"
    fill_replay(replay, 10, 2)
    save_replay(replay, 20, path)
    assert load_replay(restored, path, script.Args.algorithm)
    assert len(restored) == 20 and all(map(np.array_equal, replay.columns, restored.columns))
    assert not load_replay(make_replay(60), path, script.Args.algorithm)
    path.write_bytes(path.read_bytes()[:-1])
    assert (
        not load_replay(empty := make_replay(50), path, script.Args.algorithm) and len(empty) == 0
    )


def test_no_stored_transition_spans_a_reset(tmp_path, monkeypatch):
    replay = make_replay(25)
    monkeypatch.setattr(script, "ReplayBuffer", lambda *sizes: replay)
    env = get_toy_flags("Counter", continuous=True)
    run_script(
        script,
        f"{env} {SMALL_FLAGS} --learning-starts 20 --total-timesteps 110 --run-dir {tmp_path}",
    )
    obs, _, _, next_obs, terminated = replay.columns
    assert set(zip(obs.ravel(), next_obs.ravel(), strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert not terminated.any()


def test_td_target_uses_the_minimum_critic_and_masks_termination():
    target = SimpleNamespace(
        get_action=lambda obs: torch.zeros(2, 1),
        get_q_values=lambda *_: torch.tensor([[5.0, 3], [7, 9]]),
    )
    batch = script.Batch(None, None, torch.tensor([1.0, 2]), None, torch.tensor([False, True]))
    assert script.compute_td_target(target, batch, parse_flags(script, "--gamma 0.5")).tolist() == [
        2.5,
        2,
    ]


def test_smoothing_noise_is_clipped_twice():
    target = SimpleNamespace(
        get_action=lambda obs: torch.full((999, 1), 0.75), get_q_values=lambda _, a: a
    )
    batch = script.Batch(None, None, 0, None, torch.tensor(False))
    actions = script.compute_td_target(
        target, batch, parse_flags(script, "--gamma 1 --policy-noise 1")
    )
    assert (actions.min(), actions.max()) == (0.25, 1)


def test_actor_update_keeps_the_critics_and_moves_the_target_by_tau():
    args, _, agent = build_agent(script, "--tau 0.25")
    target, critics = copy.deepcopy(agent), copy.deepcopy(agent.critics.state_dict())
    old = agent.actor.head.bias.item()
    script.update_actor(agent, target, torch.optim.Adam(agent.parameters()), torch.ones(4, 3), args)
    assert have_equal_tensors(critics, agent.critics.state_dict())
    change = agent.actor.head.bias.item() - old
    assert change != 0 and target.actor.head.bias.item() - old == pytest.approx(change / 4)


@pytest.mark.parametrize(("kind", "correlation"), [("gaussian", 0), ("ou", 0.85)])
def test_noise_has_the_expected_mean_and_std(kind, correlation):
    args = parse_flags(script, f"--noise {kind} --exploration-noise 0.1")
    noise = script.sample_noise(np.ones(100_000), np.random.default_rng(0), args)
    assert (noise.mean(), noise.std()) == pytest.approx((correlation, 0.1), abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [1, 4, 20])
def test_update_ratio_is_independent_of_num_envs(num_envs, tmp_path):
    flags = f"--num-envs {num_envs} --total-timesteps 400 --train-frequency 2 --policy-frequency 3"
    run_script(script, f"{SMALL_FLAGS} {flags} --eval-episodes 0 --run-dir {tmp_path}")
    parts = read_checkpoint(tmp_path)["parts"]
    critic, actor = (
        parts[f"{x}_optimizer"]["state"][1]["step"].item() for x in ("critic", "actor")
    )
    assert critic == pytest.approx(150, abs=num_envs / 2 + 1)
    assert actor == pytest.approx(critic / 3, abs=1)


@pytest.mark.slow
def test_without_its_replay_a_resumed_run_refills_before_learning(tmp_path, capsys):
    run_script(
        script, f"{SMALL_FLAGS} --total-timesteps 200 --eval-episodes 0 --run-dir {tmp_path}"
    )
    before = read_checkpoint(tmp_path)
    run_script(script, f"--resume {tmp_path} --total-timesteps 440")
    assert "refills" in capsys.readouterr().out
    steps = [
        c["parts"]["critic_optimizer"]["state"][1]["step"]
        for c in (before, read_checkpoint(tmp_path))
    ]
    assert steps[1] - steps[0] == pytest.approx(140 / script.Args.train_frequency, abs=2)


def test_the_target_is_restored_or_starts_as_the_agent(tmp_path, monkeypatch):
    run_script(
        script, f"{SMALL_FLAGS} --total-timesteps 120 --eval-episodes 0 --run-dir {tmp_path}"
    )
    saved, targets = read_checkpoint(tmp_path), []

    def record_target_and_stop(run):
        targets.append(run.stateful_objects["target"].state_dict())
        return False

    monkeypatch.setattr(Run, "should_continue", record_target_and_stop)
    for flags, expected in [
        (f"--init-from {tmp_path} --run-dir {tmp_path}/new", saved["agent"]),
        (f"--resume {tmp_path} --total-timesteps 999", saved["parts"]["target"]),
    ]:
        run_script(script, flags)
        assert have_equal_tensors(targets.pop(), expected)


@pytest.mark.slow
def test_plain_ddpg_learns(tmp_path):
    flags = f"--preset paper {SMALL_FLAGS} --tau 0.05 --exploration-noise 1 --total-timesteps 1500"
    assert (
        train_and_score(script, f"{get_toy_flags('Cue', continuous=True)} {flags}", tmp_path) == 1
    )


@pytest.mark.parametrize("actions", ["box", "matrix"])
def test_unusual_spaces_train(actions, tmp_path):
    run_script(
        script,
        f"{get_toy_flags('Odd', actions=actions)} {SMALL_FLAGS} --total-timesteps 120"
        f" --run-dir {tmp_path}",
    )
    assert read_episodes(tmp_path)


@pytest.mark.parametrize("actions", ["discrete", "unbounded"])
def test_unsupported_actions_name_the_right_script(actions):
    with pytest.raises(UsageError, match="ppo_control.py"):
        run_script(script, get_toy_flags("Odd", actions=actions))


@pytest.mark.slow
def test_a_resume_near_the_end_refills_for_half_of_the_remaining_steps(tmp_path):
    run_script(
        script, f"{SMALL_FLAGS} --total-timesteps 200 --eval-episodes 0 --run-dir {tmp_path}"
    )
    before = count_critic_updates(tmp_path)
    run_script(script, f"--resume {tmp_path} --total-timesteps 280")
    assert count_critic_updates(tmp_path) - before == pytest.approx(
        40 / script.Args.train_frequency, abs=1
    )


def count_critic_updates(run_directory):
    return read_checkpoint(run_directory)["parts"]["critic_optimizer"]["state"][1]["step"].item()


def test_exploration_noise_is_added_in_training_but_not_in_evaluation(tmp_path):
    actions = []

    class RecordActions(Counter):
        def step(self, action):
            actions.append(action.item())
            return super().step(action)

    flags = "--num-envs 1 --learning-starts 0 --total-timesteps 300 --eval-episodes 2"
    # No update is due, so the actor is the same in training and in evaluation.
    flags += " --train-frequency 1000 --exploration-noise 0.3 --precision float32 --device cpu"
    args = parse_flags(script, f"{flags} --run-dir {tmp_path}")
    agent = script.train(args, env_factory=lambda: RecordActions(continuous=True)).agent
    obs = torch.tensor([[0.0], [1], [2]], dtype=torch.float64)
    expected = agent.actor(agent.normalizer(obs)).tanh().flatten().tolist()
    assert np.std(np.reshape(actions[:300], (-1, 3)) - expected) == pytest.approx(0.3, abs=0.05)
    assert actions[300:] == pytest.approx(2 * expected, abs=1e-6)


@pytest.mark.parametrize(
    ("flag", "biases", "td_target"),
    [("", [5], 3.5), ("--twin-critics", [5, 3], 2.5), ("--twin-critics", [3, 5], 2.5)],
)
def test_every_critic_regresses_on_the_minimum_of_the_target_critics(flag, biases, td_target):
    args, _, agent = build_agent(script, f"{flag} --gamma 0.5")
    for critic, bias in zip(agent.critics, biases, strict=True):  # Q is constant
        torch.nn.init.zeros_(critic.head.weight)
        torch.nn.init.constant_(critic.head.bias, bias)
    obs, terminated = torch.randn(4, 3), torch.zeros(4, dtype=torch.bool)
    batch = script.Batch(obs, torch.zeros(4, 1), torch.ones(4), obs, terminated)
    # At this learning rate, one step on the mean squared error moves each bias to the TD target.
    optimizer = torch.optim.SGD([critic.head.bias for critic in agent.critics], len(biases) / 2)
    script.update_critics(agent, copy.deepcopy(agent), optimizer, batch, 1, args)
    assert [critic.head.bias.item() for critic in agent.critics] == [td_target] * len(biases)


def test_twin_critics_are_initialized_independently_and_both_trained(tmp_path):
    flags = "--twin-critics --total-timesteps 120 --keep-checkpoints --eval-episodes 0"
    run_script(script, f"{SMALL_FLAGS} {flags} --run-dir {tmp_path}")
    initial = read_checkpoint(tmp_path, "checkpoint_000000000.pt")["agent"]
    final = read_checkpoint(tmp_path)["agent"]
    names = ["critics.0.second.weight", "critics.1.second.weight"]
    assert not torch.equal(*(initial[name] for name in names))
    assert not any(torch.equal(initial[name], final[name]) for name in names)

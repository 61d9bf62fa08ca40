import pytest
import torch
from support.helpers import (
    get_toy_flags,
    read_checkpoint,
    read_episodes,
    run_script,
    train_and_score,
)

import actor_critic_cartpole as script
from common.errors import UsageError


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(False, True, [10, 10, 4.6]), (True, False, [1.9, 1, 4.6]), (True, True, [1.9, 1, 4.6])],
)
def test_returns_bootstrap_at_truncation_but_not_at_termination(terminated, truncated, expected):
    ends = [torch.tensor([[False], [flag], [False]]) for flag in (terminated, truncated)]
    returns = script.compute_n_step_returns(
        torch.ones(3, 1), torch.tensor([[2.0], [10], [4]]), *ends, 0.9
    )
    assert returns[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("num_steps", "update_count"), [(1, 1000), (500, 500)], ids=["TD", "MC"])
def test_td_updates_each_step_and_monte_carlo_each_episode(num_steps, update_count, tmp_path):
    flags = f"{get_toy_flags('Cue')} --num-envs 1 --num-steps {num_steps} --total-timesteps 1000"
    assert train_and_score(script, f"{flags} --learning-rate 1e-3 --greedy", tmp_path) == 1
    assert read_checkpoint(tmp_path)["parts"]["optimizer"]["state"][0]["step"] == update_count


@pytest.mark.parametrize(("flag", "fraction"), [("", 0.5), ("--no-anneal-lr", 1)])
def test_learning_rate_decays_unless_disabled(flag, fraction, tmp_path):
    run_script(script, f"{flag} --total-timesteps 512 --eval-episodes 0 --run-dir {tmp_path}")
    (group,) = read_checkpoint(tmp_path)["parts"]["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(3e-3 * fraction)


def test_dict_observations_and_offset_actions(tmp_path):
    run_script(
        script,
        f"{get_toy_flags('Odd', actions='discrete')} --total-timesteps 200 --run-dir {tmp_path}",
    )
    assert read_episodes(tmp_path)


@pytest.mark.parametrize("actions", ["box", "multi"])
def test_unsupported_actions_name_the_right_script(actions):
    with pytest.raises(UsageError, match="ppo_control.py"):
        run_script(script, get_toy_flags("Odd", actions=actions))

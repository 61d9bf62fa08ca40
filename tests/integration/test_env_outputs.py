"""Unusual environments train to the right result, or are refused with the cause."""

import traceback
from functools import partial

import gymnasium as gym
import pytest
import torch
from support.faulty_envs import (
    ConstantFeature,
    LimitedInstances,
    MatchCue,
    get_env_settings,
    get_space_kwargs,
    get_tiny_settings,
    get_vector_settings,
    train_tiny,
)
from support.helpers import have_equal_tensors, read_checkpoint, read_episodes
from support.toy_settings import (
    ALL_SCRIPTS,
    SINGLE_PROCESS_SCRIPTS,
    STATE_SCRIPTS,
    parametrize_scripts,
)

import a3c_shared
import actor_critic_cartpole
import ddpg_continuous
import dqn_rainbow
import ppo_atari
import ppo_control
import ppo_multimodal
import sac_continuous
from common.envs import make_envs
from common.errors import UsageError

VECTOR_SCRIPTS = [actor_critic_cartpole, ppo_control, ddpg_continuous, sac_continuous]
PIXEL_SCRIPTS = [script for script in ALL_SCRIPTS if script not in VECTOR_SCRIPTS]
LEARNING_SETTINGS = {
    actor_critic_cartpole: dict(num_envs=16, num_steps=2, gamma=0.3, total_timesteps=6000),
    ppo_control: dict(
        num_envs=16, update_epochs=4, gamma=0.3, learning_rate=5e-3, total_timesteps=3000
    ),
    ddpg_continuous: dict(
        num_envs=4, batch_size=32, gamma=0.3, actor_learning_rate=3e-3, total_timesteps=2400
    ),
    sac_continuous: dict(num_envs=4, batch_size=32, gamma=0.3, total_timesteps=2400),
}


def train_to_convergence(script, run_directory, name, env_kwargs):
    """Returns the mean return of the greedy policy."""
    settings = LEARNING_SETTINGS[script] | dict(eval_episodes=16)
    settings |= dict(greedy=True) if hasattr(script.Args, "greedy") else {}
    return train_tiny(script, run_directory, name, env_kwargs, **settings).evaluation["mean"]


def assert_identical_results(first, second):
    assert have_equal_tensors(first.agent.state_dict(), second.agent.state_dict())
    assert first.evaluation["returns"] == second.evaluation["returns"]


@pytest.mark.slow
@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_reused_observation_array_does_not_change_the_run(script, tmp_path):
    assert_identical_results(
        train_tiny(script, tmp_path / "reused", "ReusedObservation", dict(reuse=True)),
        train_tiny(script, tmp_path / "copied", "ReusedObservation", dict(reuse=False)),
    )


@pytest.mark.slow
@parametrize_scripts(VECTOR_SCRIPTS)
@pytest.mark.parametrize("units", [dict(scale=1e-7), dict(offset=1.7e9), dict(scale=1e12)], ids=str)
def test_observations_may_have_any_units(script, units, tmp_path):
    assert train_to_convergence(script, tmp_path, "ScaledObservation", units) > 8.5


@parametrize_scripts(STATE_SCRIPTS)
@pytest.mark.parametrize("mass", [1.0, 0.1, 0.0])
def test_feature_that_never_varied_does_not_change_the_outputs(script, mass, tmp_path):
    is_continuous = get_space_kwargs(script)["continuous"]
    factory = partial(ConstantFeature, mass, continuous=is_continuous)
    args = script.Args(**get_vector_settings(script, run_dir=tmp_path))
    agent, outputs = script.train(args, factory).agent, []
    for layer in agent.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: outputs[-1].append(output.clone()))
    for value in (mass, mass + 0.001):
        outputs.append([])
        torch.manual_seed(0)
        agent.act(torch.tensor([[1, 0, 0, value]]).double())
    assert outputs[0]
    torch.testing.assert_close(*outputs, rtol=0, atol=0.01)


@parametrize_scripts()
@pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped"])
def test_instance_that_is_already_open_is_refused(script, is_wrapped, tmp_path):
    env = MatchCue(**get_space_kwargs(script))
    args = script.Args(**get_tiny_settings(script, run_dir=tmp_path))
    with pytest.raises(UsageError, match="already open"):
        script.train(args, lambda: gym.wrappers.TimeLimit(env, 10) if is_wrapped else env)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_one_instance_serves_training_and_then_evaluation(script, tmp_path):
    env = MatchCue(**get_space_kwargs(script))
    settings = get_tiny_settings(script, run_dir=tmp_path, num_envs=1, total_timesteps=64)
    with pytest.raises(UsageError, match="--eval-every .*already open"):
        script.train(script.Args(**settings, eval_every=32), lambda: env)
    assert script.train(script.Args(**settings), lambda: env).evaluation["lengths"] == [10, 10]
    args = script.Args(evaluate=tmp_path, eval_episodes=3, num_threads=1)
    assert script.train(args, lambda: env).evaluation["lengths"] == [10, 10, 10]
    args.num_envs = 2
    with pytest.raises(UsageError, match="already open"):
        script.train(args, lambda: env)


@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_lossy_dtype_is_refused_with_both_dtypes(script, tmp_path):
    declared = "int32" if script in VECTOR_SCRIPTS else "uint8"
    with pytest.raises(UsageError, match=f"float64 .* {declared}"):
        train_tiny(script, tmp_path, "WrongDtype")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_largest_finite_action_bounds_are_treated_as_infinite(dtype, tmp_path):
    assert_identical_results(
        train_tiny(ppo_control, tmp_path / "finite", "ExtremeBounds", dict(dtype=dtype)),
        train_tiny(
            ppo_control, tmp_path / "inf", "ExtremeBounds", dict(dtype=dtype, is_infinite=True)
        ),
    )


@pytest.mark.parametrize(
    ("script", "settings"),
    [(ddpg_continuous, {}), (sac_continuous, {}), (ppo_control, dict(distribution="beta"))],
)
def test_bounded_policies_refuse_the_largest_finite_bounds(script, settings, tmp_path):
    with pytest.raises(UsageError, match="finite bounds"):
        train_tiny(script, tmp_path, "ExtremeBounds", **settings)


@parametrize_scripts()
@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_wrapper_with_running_statistics_is_refused_at_the_start(script, wrapper, tmp_path):
    if script in PIXEL_SCRIPTS and wrapper == "NormalizeObservation":
        wrapper = "NormalizeReward"  # normalised frames are floats, which is refused earlier
    with pytest.raises(UsageError, match=f"{wrapper} keeps running statistics"):
        train_tiny(script, tmp_path, "Normalized", dict(wrapper=wrapper))
    assert not read_episodes(tmp_path)


@parametrize_scripts([s for s in PIXEL_SCRIPTS if s not in (dqn_rainbow, ppo_multimodal)])
@pytest.mark.parametrize("grid", [dict(size=7), dict(size=25, high=10)], ids=str)
def test_pixel_script_refuses_a_category_grid(script, grid, tmp_path):
    with pytest.raises(UsageError, match="use ppo_control.py"):
        train_tiny(script, tmp_path, "CategoryGrid", grid)


@pytest.mark.slow
def test_ppo_control_solves_a_category_grid(tmp_path):
    assert train_to_convergence(ppo_control, tmp_path, "CategoryGrid", {}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "source"),
    [
        *((script, "observation_space") for script in SINGLE_PROCESS_SCRIPTS),
        (ppo_control, "action_space"),
        (ppo_control, "numpy"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_seed_covers_the_spaces_and_the_global_generator(script, source, tmp_path):
    assert_identical_results(
        train_tiny(script, tmp_path / "first", "GlobalRandom", dict(source=source)),
        train_tiny(script, tmp_path / "second", "GlobalRandom", dict(source=source)),
    )


def test_spaces_of_different_envs_have_different_seeds():
    settings = get_env_settings(ppo_control, "GlobalRandom", source="observation_space")
    with make_envs(ppo_control.Args(**settings), 16) as envs:
        obs, _ = envs.reset(seed=0)
    assert len(set(obs.argmax(1))) > 1


@pytest.mark.slow
@parametrize_scripts()
def test_run_holds_at_most_num_envs_instances(script, tmp_path):
    settings = dict(num_envs=1, eval_episodes=3)
    settings |= dict(subtract_background=True) if script is a3c_shared else {}
    result = train_tiny(script, tmp_path, "LimitedInstances", dict(limit=1), **settings)
    assert len(result.evaluation["returns"]) == 3
    assert LimitedInstances.open_count == 0


@pytest.mark.slow
@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_eval_every_needs_one_more_instance_and_checks_at_the_start(script, tmp_path):
    settings = dict(num_envs=2, eval_every=64, eval_episodes=3)
    with pytest.raises(UsageError, match="--eval-every needs one more instance"):
        train_tiny(script, tmp_path, "LimitedInstances", dict(limit=2), **settings)
    assert not read_episodes(tmp_path) and LimitedInstances.open_count == 0
    train_tiny(script, tmp_path, "LimitedInstances", dict(limit=3), **settings)


@pytest.mark.slow
@parametrize_scripts([ppo_control, ppo_atari])
def test_unusual_infos_and_reward_types_do_not_change_the_run(script, tmp_path):
    expected = train_tiny(script, tmp_path / "expected")
    for kind in (
        *("info_shape", "info_none", "info_keys"),
        *("reward_array", "reward_tensor", "reward_float32", "reward_bool"),
    ):
        result = train_tiny(script, tmp_path / kind, "UnusualOutput", dict(kind=kind))
        assert_identical_results(result, expected)


@parametrize_scripts([ppo_control, ddpg_continuous, ppo_atari])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ResetWithoutSeed", r"reset\(self, \*, seed=None"),
        ("ResetWithoutInfo", r"must return \(obs, info\)"),
        ("FourValueStep", "terminated, truncated"),
        ("VectorReward", "return one number"),
        ("NoneReward", "return one number"),
        ("TextObservation", "Text space|needs uint8"),
    ],
)
def test_api_violation_is_reported_in_one_line(script, name, message, tmp_path):
    with pytest.raises(UsageError, match=message) as raised:
        train_tiny(script, tmp_path, name)
    assert "\n" not in str(raised.value)


@pytest.mark.slow
def test_api_violation_in_an_a3c_worker_is_reported_in_one_line(tmp_path):
    with pytest.raises(UsageError, match="terminated, truncated"):
        train_tiny(a3c_shared, tmp_path, "FourValueStep")


@parametrize_scripts([ppo_control, ppo_atari, a3c_shared])
@pytest.mark.parametrize(
    "error", ["KeyError", "TypeError", "AttributeError", "ModuleNotFoundError"]
)
def test_constructor_exception_keeps_its_traceback(script, error, tmp_path):
    with pytest.raises(Exception) as raised:  # noqa: B017
        train_tiny(script, tmp_path, "ConstructorBug", dict(error=error))
    assert raised.typename == error
    assert "in read_configuration" in "".join(traceback.format_exception(raised.value))


def test_unknown_constructor_argument_is_reported_in_one_line(tmp_path):
    with pytest.raises(UsageError, match="--env-kwargs .*horizons"):
        train_tiny(ppo_control, tmp_path, env_kwargs=dict(horizons=5))


@pytest.mark.slow
@parametrize_scripts()
def test_env_exception_saves_the_last_finished_update(script, tmp_path):
    with pytest.raises(Exception, match="simulator failure"):
        train_tiny(script, tmp_path, "Faulty", dict(fault="raise", fault_step=43))
    checkpoint = read_checkpoint(tmp_path)
    assert 2 * (42 - 8) < checkpoint["step"] <= 2 * 42  # 2 envs, and rollouts of up to 8 steps
    assert not (tmp_path / "eval.json").exists()


@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_wrong_shape_saves_and_names_both_shapes(script, tmp_path):
    shapes = r"\(2,\).*\(3,\)" if script in VECTOR_SCRIPTS else r"\(24, 24, 2\).*\(24, 24, 3\)"
    with pytest.raises(UsageError, match=shapes):
        train_tiny(script, tmp_path, "Faulty", dict(fault="wrong_shape", fault_step=43))
    assert 2 * (42 - 8) < read_checkpoint(tmp_path)["step"] <= 2 * 42


def test_weights_saved_after_an_exception_are_those_of_the_last_update(tmp_path):
    with pytest.raises(RuntimeError, match="simulator failure"):
        fault = dict(fault="raise", fault_step=43)
        train_tiny(ppo_control, tmp_path / "failed", "Faulty", fault, anneal_lr=False)
    expected = train_tiny(ppo_control, tmp_path / "expected", total_timesteps=80, anneal_lr=False)
    saved_weights = read_checkpoint(tmp_path / "failed")["agent"]
    assert have_equal_tensors(saved_weights, expected.agent.state_dict())

import re
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
import tyro
from support.helpers import get_toy_flags, parse_flags, run_script

import actor_critic_cartpole
import ddpg_continuous
import dqn_rainbow
import ppo_atari
import sac_continuous
from common.args import parse_args, resolve_args
from common.errors import UsageError
from common.flags import Scope, get_flag_names


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    flags = "--preset paper --num-steps 2 --gamma 0.5 --total-timesteps 16 --precision float32"
    run_script(
        ppo_atari,
        f"{get_toy_flags('Cue', pixels=True)} {flags} --eval-episodes 0 --run-dir {directory}",
    )
    return directory


def test_explicit_flag_overrides_the_preset_even_when_it_equals_the_default():
    args = parse_flags(ppo_atari, f"--preset paper --num-envs {ppo_atari.Args.num_envs}")
    assert (args.num_envs, args.num_steps) == (ppo_atari.Args.num_envs, 128)


@pytest.mark.slow
def test_explicit_overrides_saved_and_saved_overrides_preset(saved_run, monkeypatch):
    monkeypatch.setattr("common.args.select_precision", lambda device: "bfloat16")
    args = parse_flags(ppo_atari, f"--resume {saved_run} --gamma 0.7")
    assert (args.gamma, args.num_steps, args.screen_size) == (0.7, 2, 84)
    assert (args.precision, args.run_dir) == ("bfloat16", None)


def test_evaluate_does_not_inherit_zero_eval_episodes(saved_run):
    assert parse_flags(ppo_atari, f"--evaluate {saved_run}").eval_episodes == 10


@pytest.mark.parametrize(
    "flag", ["--env-id ALE/Pong-v5", "--screen-size 42", "--preset fast", "--frame-skip 2"]
)
def test_resuming_refuses_another_network_or_environment(saved_run, flag):
    with pytest.raises(UsageError, match=flag.split()[0]):
        parse_flags(ppo_atari, f"--resume {saved_run} {flag}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-envs 0", "--num-envs must be between 1 and"),
        ("--total-timesteps -5", "--total-timesteps must be 1 or more"),
        ("--eval-every 0", "--eval-every must be 1 or more"),
        ("--seed -1", "--seed must be between"),
        ("--gamma 1.5", "--gamma must be between 0 and 1"),
        ("--learning-rate 0", "--learning-rate must be above 0"),
        ("--learning-rate nan", "--learning-rate must be finite"),
        ("--env-kwargs [1]", "JSON object"),
        ("--env-kwargs {a:1}", "JSON object"),
        ("""--env-kwargs '{"lives": 1}'""", "noop_max"),
        ("--resume a --evaluate b", "only one"),
        ("--resume nowhere", "no checkpoint at nowhere"),
        ("--capture-video --eval-episodes 0", "--eval-episodes 1 or more"),
        ("--env-id ALE/Pnog-v5", "Pong"),
        ("--env-id no_such_module:Env-v0", "no_such_module"),
        ("--env-id CartPole-v1", "ppo_control.py"),
        ("--env-id ALE/Pong", "ALE/Pong-v5"),
        ("""--env-kwargs '{"repeat_action_probability": 7}'""", "between 0 and 1"),
        ("--num-steps 1000000000", "GB is available"),
        ("--run-dir a --exp-name b", "not both"),
        ("--device cuda:99", "no device"),
        ("--device abacus", "no device"),
        ("--preset fast --screen-size 8", "--screen-size"),
        ("--num-envs 1 --num-steps 129 --num-minibatches 4", "--num-minibatches"),
        ("--num-envs 1 --num-steps 4 --num-minibatches 4", "--num-minibatches"),
    ],
)
def test_invalid_input_raises_one_line_and_creates_no_directory(
    flags, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message) as error:
        run_script(ppo_atari, flags)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_evaluate_refuses_training_flags(saved_run):
    with pytest.raises(UsageError, match="--learning-rate"):
        parse_flags(ppo_atari, f"--evaluate {saved_run} --learning-rate 5")


def test_another_environment_does_not_inherit_env_kwargs(saved_run):
    assert (
        parse_flags(ppo_atari, f"--init-from {saved_run} --env-id ALE/Pong-v5").env_kwargs == "{}"
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(info_keys="energy"), "--info-keys must be tuple[str, ...], not 'energy'"),
        (dict(env_wrappers=[print]), "--env-wrappers must be tuple[str, ...]"),
        (dict(anneal_lr="false"), "--anneal-lr must be bool, not 'false'"),
        (dict(learning_rate="3e-4"), "--learning-rate must be float, not '3e-4'"),
        (dict(eval_episodes=2.5), "--eval-episodes must be int, not 2.5"),
        (dict(seed=None), "--seed must be int, not None"),
        (dict(eval_every="never"), "--eval-every must be "),
        (dict(preset="slow"), "--preset must be Literal['strong', 'fast', 'paper'], not 'slow'"),
    ],
)
def test_value_of_a_wrong_type_is_refused(settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        resolve_args(ppo_atari.Args(**settings))


@pytest.mark.parametrize("sizes", [16, (16,), (16, 16, 16)])
def test_tuple_of_a_wrong_length_is_refused(sizes):
    with pytest.raises(UsageError, match=re.escape("--hidden-sizes must be tuple[int, int]")):
        resolve_args(ddpg_continuous.Args(hidden_sizes=sizes))


def test_python_values_are_converted_to_those_of_the_command_line():
    settings = dict(total_timesteps=1e6, hidden_sizes=np.array([8, 8]), device=torch.device("cpu"))
    args = resolve_args(ddpg_continuous.Args(**settings))
    assert repr([getattr(args, name) for name in settings]) == "[1000000, (8, 8), 'cpu']"


@dataclass
class ExtendedArgs(actor_critic_cartpole.Args):
    coef: Annotated[float, tyro.conf.arg(aliases=["-c"])] = 1.0
    level: "Annotated[int, Scope.EVALUATION]" = 1  # as under `from __future__ import annotations`
    batch_size: int | None = None
    encoding: str = "fourier"
    synchronous: bool = False


def test_alias_sets_its_field():
    args = parse_args(ExtendedArgs, argv=["-c", "5"])
    assert args.coef == 5 and args.is_explicit("coef") and not args.is_explicit("level")


def test_scope_in_a_string_annotation_is_found():
    assert "level" in get_flag_names(ExtendedArgs, Scope.EVALUATION)


def test_fields_with_names_that_common_reads_do_not_prevent_training(tmp_path):
    args = ExtendedArgs(total_timesteps=8, eval_episodes=1, run_dir=tmp_path)
    assert actor_critic_cartpole.train(args).evaluation["step"] >= 8


@pytest.mark.parametrize("script", [ddpg_continuous, dqn_rainbow, sac_continuous])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--total-timesteps 900", 90),
        ("--buffer-size 700", 70),
        ("--total-timesteps 900 --learning-starts 500", 500),
    ],
)
def test_default_warmup_is_at_most_a_tenth_of_the_budget(script, flags, expected):
    assert parse_flags(script, flags).learning_starts == expected


def test_long_budget_keeps_the_whole_warmup():
    assert parse_flags(sac_continuous, "--total-timesteps 500000").learning_starts == 10_000


@pytest.mark.slow
def test_saved_warmup_is_bounded_by_init_from_and_kept_by_resume(tmp_path):
    flags = "--total-timesteps 208 --learning-starts 200 --hidden-sizes 8 8 --eval-episodes 0"
    run_script(sac_continuous, f"{flags} --run-dir {tmp_path}")
    new_args = parse_flags(sac_continuous, f"--init-from {tmp_path} --total-timesteps 150")
    resumed_args = parse_flags(sac_continuous, f"--resume {tmp_path} --total-timesteps 300")
    assert (new_args.learning_starts, resumed_args.learning_starts) == (15, 200)
    assert parse_flags(sac_continuous, f"--init-from {tmp_path}").learning_starts == 200


@pytest.mark.parametrize("script", [ppo_atari, dqn_rainbow])
def test_weight_decay_without_muon_is_refused_unless_it_is_zero(script):
    with pytest.raises(UsageError, match="--weight-decay does nothing"):
        parse_flags(script, "--preset paper --weight-decay 0.1")
    assert parse_flags(script, "--optimizer adam --weight-decay 0").weight_decay == 0

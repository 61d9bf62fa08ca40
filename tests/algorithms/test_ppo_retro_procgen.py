import json

import pytest
from support.helpers import parse_flags, read_checkpoint, read_evaluation, run_script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_retro as script
from common.env_config import PROCGEN_ID
from common.envs.levels import get_test_args
from common.errors import UsageError

envpool = pytest.importorskip("envpool")
GAME = "envpool:StarpilotEasy-v0"
SMALL_FLAGS = "--num-envs 16 --screen-size 24 --eval-episodes 2 --info-keys level_seed"


def get_level_flags(start_level, num_levels):
    kwargs = dict(start_level=start_level, num_levels=num_levels)
    return f"--env-kwargs '{json.dumps(kwargs)}'"


def test_the_id_pattern_matches_exactly_the_procgen_tasks():
    specs = envpool.registration.registry.specs
    expected = {name for name, spec in specs.items() if spec[0] == "envpool.procgen"}
    assert {name for name in specs if PROCGEN_ID.fullmatch(f"envpool:{name}")} == expected


@pytest.mark.slow
def test_joint_training_then_held_out_levels_then_fine_tuning(tmp_path, capsys):
    joint = tmp_path / "joint"
    flags = f"--env-id {GAME} {get_level_flags(5, 3)} --test-levels {GAME} {SMALL_FLAGS}"
    run_script(script, f"{flags} --total-timesteps 2048 --eval-every 1024 --run-dir {joint}")
    assert read_checkpoint(joint)["args"]["preset"] == "procgen"
    events = EventAccumulator(str(joint)).Reload()
    assert {event.value for event in events.Scalars("charts/level_seed")} == {5, 6, 7}
    assert min(event.value for event in events.Scalars("eval/level_seed")) >= 1_000_000
    evaluation = read_evaluation(joint)
    assert evaluation["level_seed"] >= 1_000_000
    assert 5 <= evaluation["training_levels"]["level_seed"] <= 7
    assert f"| test levels | {evaluation['mean']:.1f} +/-" in capsys.readouterr().out

    def evaluate_level(flags):
        return run_script(script, f"{flags} --eval-episodes 2").evaluation["level_seed"]

    assert evaluate_level(f"--evaluate {joint}") == evaluation["level_seed"]
    assert 5 <= evaluate_level(f"--evaluate {joint} --env-id {GAME}") <= 7
    assert evaluate_level(f"--evaluate {joint} {get_level_flags(99, 1)}") == 99
    with pytest.raises(UsageError, match="drop --test-levels"):  # 99 is not a training level
        evaluate_level(f"--evaluate {joint} {get_level_flags(99, 1)} --test-levels {GAME}")
    flags = f"--init-from {joint} {get_level_flags(99, 1)} --total-timesteps 16"
    assert evaluate_level(f"{flags} --run-dir {tmp_path}/tuned") == 99
    assert evaluate_level(f"--resume {tmp_path}/tuned --total-timesteps 1024") == 99


def test_test_levels_follow_training_levels_beyond_the_first_test_level():
    args = parse_flags(
        script, f"--env-id {GAME} --test-levels {GAME} {get_level_flags(999_990, 20)}"
    )
    assert get_test_args(args).get_env_config().env_kwargs["start_level"] == 1_000_010


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--env-id {GAME} --test-levels {GAME}", "num_levels"),
        (f"--env-id {GAME} --test-levels contest-test", "both be Procgen"),
        (f"--test-levels {GAME}", "both be Procgen"),
        (f"--env-id {GAME} --test-levels envpool:StarpilotMemory-v0", "no task"),
        (f"--env-id {GAME} --test-levels {GAME} {get_level_flags(0, 'ten')}", "--env-kwargs"),
        (f"--env-id {GAME} {get_level_flags(0, -5)}", "num_levels"),
        (f"--env-id {GAME} {get_level_flags(2**31 - 2, 5)}", "start_level"),
        ("--env-id envpool:CartPole-v1", "images and Discrete actions.*ppo_control.py"),
    ],
)
def test_invalid_levels_are_refused_before_training(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_script(script, f"{flags} --run-dir {tmp_path}/run")
    assert not list(tmp_path.iterdir())

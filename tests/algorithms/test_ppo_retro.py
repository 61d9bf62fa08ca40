import json

import numpy as np
import pytest
from support.helpers import build_agent, read_checkpoint, read_episodes, read_evaluation, run_script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_retro as script
from common.errors import UsageError

pytest.importorskip("stable_retro")
SMALL_FLAGS = "--num-envs 2 --num-steps 16 --eval-episodes 1"


def test_running_return_accumulates_over_time_and_resets_with_the_episode():
    scaler = script.RewardScaler(2, gamma=0.5)
    reward, ended = np.array([[1.0, 0]] * 4), np.zeros((4, 2), bool)
    ended[2] = True
    returns = [1, 1.5, 1.75, 1, 0, 0, 0, 0]
    scale = np.hypot(np.std(returns), np.mean(returns) / 10)
    assert scaler.normalize_reward(reward, ended) == pytest.approx(reward / scale)


@pytest.mark.slow
def test_joint_training_then_held_out_levels_then_fine_tuning(levels, tmp_path, capsys):
    joint, kwargs = tmp_path / "joint", json.dumps({"max_steps": 8, "buttons": ["LEFT", "B"]})
    flags = (
        f"--env-id {levels} --env-kwargs '{kwargs}' --test-levels Airstriker-Genesis {SMALL_FLAGS}"
    )
    run_script(script, f"{flags} --total-timesteps 96 --run-dir {joint}")
    events = EventAccumulator(str(joint)).Reload()
    assert [len(events.Scalars(f"levels/Airstriker-Genesis {name}")) for name in "abc"] == [4, 4, 4]
    assert events.Scalars("charts/mean_over_levels")
    assert list(read_evaluation(joint)["levels"]) == ["Airstriker-Genesis"]

    run_script(script, f"--resume {joint} --total-timesteps 128")
    assert len(read_episodes(joint)) == 16
    assert read_checkpoint(joint)["parts"]["reward_scaler"]["statistics"]["count"] == 128

    capsys.readouterr()
    flags = f"--test-levels {levels} --eval-episodes 2 --capture-video --run-dir {tmp_path}/e"
    run_script(script, f"--evaluate {joint} {flags}")
    table = capsys.readouterr().out
    assert "| Airstriker-Genesis c | 0.0 +/- 0.0 | 8 |\n| mean | 0.0 +/- 0.0 | 8 |" in table
    assert len(read_evaluation(tmp_path / "e")["returns"]) == 6
    assert (tmp_path / "e/video.webm").stat().st_size > 1000

    run_script(
        script, f"--evaluate {joint} --env-id {levels} --eval-episodes 1 --run-dir {tmp_path}/f"
    )
    assert len(read_evaluation(tmp_path / "f")["levels"]) == 3  # and not the saved --test-levels

    level = """--env-id Airstriker-Genesis --env-kwargs '{"state": "Level1"}'"""
    run_script(
        script, f"--init-from {joint} {level} --total-timesteps 32 --run-dir {tmp_path}/tuned"
    )
    before, after = read_checkpoint(joint), read_checkpoint(tmp_path / "tuned")
    assert json.loads(after["args"]["env_kwargs"])["buttons"] == ["LEFT", "B"]
    assert after["args"]["test_levels"] is None
    change = (before["agent"]["encoder.0.weight"] - after["agent"]["encoder.0.weight"]).abs()
    assert 0 < change.mean() < 0.05


@pytest.mark.slow
def test_envs_start_on_different_levels(levels):
    _, envs, _ = build_agent(script, f"--env-id {levels}", num_envs=3)
    with envs:
        assert sorted(info["level"] for info in envs.reset(seed=7)[1]["env_infos"]) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [("--env-id ALE/Pong-v5", "ppo_atari.py"), ("--test-levels contest-test", "ROM")],
)
def test_invalid_levels_are_refused_before_training(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_script(script, f"{flags} --run-dir {tmp_path}/run")
    assert not list(tmp_path.iterdir())

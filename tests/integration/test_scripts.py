"""The behaviour that all scripts have in common."""

import json
import os
import shutil
import signal

import pytest
import torch
from support.helpers import (
    ROOT,
    TIMEOUT_SECONDS,
    have_equal_tensors,
    launch_script,
    read_checkpoint,
    read_episodes,
    read_evaluation,
    run_script,
    wait_until,
)
from support.toy_settings import (
    ALL_SCRIPTS,
    ENV_ID_SCRIPTS,
    get_script_toy_flags,
    parametrize_scripts,
    train_on_toy,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import a3c_shared
import curious_gan
import dqn_rainbow
import ppo_control
import ppo_retro
from common.errors import UsageError

pytestmark = pytest.mark.slow

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@parametrize_scripts()
def test_learns_from_delayed_reward(script, tmp_path):
    flags = f"--eval-episodes 32 --run-dir {tmp_path}"
    result = train_on_toy(script, flags, shift=500)  # vector observations are far from 0
    assert result.evaluation["mean"] > 0.9


@parametrize_scripts()
def test_bootstraps_at_truncation_but_not_at_termination(script, tmp_path):
    result = train_on_toy(script, f"--eval-episodes 32 --run-dir {tmp_path}", "Quit")
    assert 0.5 <= result.evaluation["mean"] < 0.6


@parametrize_scripts(ENV_ID_SCRIPTS)  # test_ppo_retro.py does this on its levels
def test_real_environment_trains_resumes_and_evaluates(script, tmp_path, capsys):
    if script is curious_gan:
        pytest.importorskip("vizdoom")
    warmup_flags = "--learning-starts 2000" if hasattr(script.Args, "learning_starts") else ""
    run_script(
        script, f"--total-timesteps 2048 {warmup_flags} --eval-max-steps 20 --run-dir {tmp_path}"
    )
    before = read_checkpoint(tmp_path)
    run_script(script, f"--resume {tmp_path} --total-timesteps 4096")
    after = read_checkpoint(tmp_path)
    assert 2048 <= before["step"] < 4096 <= after["step"]
    assert after["seconds"] > before["seconds"]
    assert not have_equal_tensors(before["agent"], after["agent"])
    assert f"resumed at step {before['step']:,}, learning rate" in capsys.readouterr().out

    run_script(script, f"--evaluate {tmp_path} --eval-episodes 2 --capture-video")
    (directory,) = tmp_path.glob("eval__*")
    assert len(read_evaluation(directory)["returns"]) == 2
    assert (directory / "video.webm").stat().st_size > 1000
    assert json.loads((tmp_path / "args.json").read_text())["script"] == f"{script.__name__}.py"
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
    assert {"charts/SPS", "charts/learning_rate"} <= set(tags)
    assert {"losses/entropy", "losses/q_values"} & set(tags)


@parametrize_scripts()
def test_weights_depend_only_on_the_seed(script, tmp_path):
    flags = "--total-timesteps 384 --device cpu --eval-episodes 2"
    train_on_toy(script, f"{flags} --run-dir {tmp_path}/a")
    train_on_toy(script, f"{flags} --run-dir {tmp_path}/b --capture-video --eval-every 128")
    train_on_toy(script, f"{flags} --run-dir {tmp_path}/c --seed 2")
    a, b, c = (read_checkpoint(tmp_path / name)["agent"] for name in "abc")
    assert have_equal_tensors(a, b)
    assert not have_equal_tensors(a, c)


@pytest.mark.parametrize("script", [ppo_control, dqn_rainbow, a3c_shared])
def test_run_interrupted_in_its_final_evaluation_can_finish(script, tmp_path):
    run_script(script, f"{get_script_toy_flags(script)} --total-timesteps 256 --run-dir {tmp_path}")
    before, file = read_checkpoint(tmp_path), tmp_path / "args.json"
    file.write_text(json.dumps({"finished": False, "init_from": "parent"}))
    (tmp_path / "eval.json").unlink()
    run_script(script, f"--resume {tmp_path}")
    assert have_equal_tensors(before["agent"], read_checkpoint(tmp_path)["agent"])
    assert read_evaluation(tmp_path)["step"] == before["step"]
    assert json.loads(file.read_text())["init_from"] == "parent"
    with pytest.raises(UsageError, match="raise --total-timesteps"):
        run_script(script, f"--resume {tmp_path}")


@parametrize_scripts()
def test_tiny_budget_trains_once_or_is_refused(script, tmp_path):
    flags = f"--total-timesteps 1 --keep-checkpoints --run-dir {tmp_path}"
    if hasattr(script.Args, "learning_starts"):
        with pytest.raises(UsageError, match="--learning-starts"):
            train_on_toy(script, flags)
    else:
        train_on_toy(script, flags)
        assert read_checkpoint(tmp_path)["parts"]["optimizer"]["state"]


@parametrize_scripts()
def test_a_renamed_copy_saves_on_a_signal_resumes_and_evaluates(script, tmp_path):
    shutil.copy(script.__file__, tmp_path / "mine.py")
    shutil.copytree(ROOT / "common", tmp_path / "common")
    signal_number = STOP_SIGNALS[ALL_SCRIPTS.index(script) % len(STOP_SIGNALS)]
    directory = tmp_path / "run"
    if script is ppo_retro:
        pytest.importorskip("stable_retro")
        flags = """--env-kwargs '{"max_steps": 1}' --num-envs 2 --num-steps 16"""
    else:
        flags = get_script_toy_flags(script)
    flags += " --total-timesteps 100000000 --num-threads 1 --eval-episodes 0 --run-dir run"
    process = launch_script("mine.py", flags, cwd=tmp_path)
    try:
        wait_until(lambda: len(read_episodes(directory)) > 300)
        os.killpg(process.pid, signal_number)
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == 128 + signal_number
    assert "Traceback" not in output
    assert "python mine.py --resume run" in output
    saved = read_checkpoint(directory)
    assert saved["step"] >= int(read_episodes(directory)[-1]["step"])
    assert (directory / "replay.bin").exists() == hasattr(script, "ReplayBuffer")

    def run_copy(flags):
        process = launch_script("mine.py", f"{flags} --num-threads 1", cwd=tmp_path)
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == 0, output
        return output

    assert "refills" not in run_copy(f"--resume run --total-timesteps {saved['step'] + 100}")
    assert not torch.equal(
        *(list(c["agent"].values())[-1] for c in (saved, read_checkpoint(directory)))
    )
    assert not (directory / "replay.bin").exists()
    run_copy("--evaluate run --eval-episodes 2 --run-dir evaluated")
    assert len(read_evaluation(tmp_path / "evaluated")["returns"]) == 2

"""Stop signals save the run, also when a simulator hangs, and no process outlives a run."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support.faulty_envs import (
    format_flags,
    get_env_settings,
    get_tiny_settings,
    kill_processes,
    run_process,
    start_process,
    wait_while_running,
)
from support.helpers import ROOT, has_exited, read_checkpoint, read_episodes, wait_until

import a3c_shared
import actor_critic_cartpole
import curious_gan
import ddpg_continuous
import dqn_rainbow
import ppo_atari
import ppo_control
import ppo_retro

pytestmark = pytest.mark.slow

DOOM_SETTINGS = dict(env_id="VizdoomBasic-v1", env_kwargs='{"episode_timeout": 20}')
RETRO_SETTINGS = dict(env_id="Airstriker-Genesis", env_kwargs='{"max_steps": 5}')
EXIT_TIMEOUT_SECONDS = 60  # a hang lasts much longer


def get_test_id(value):
    return getattr(value, "__name__", None) or getattr(value, "name", None)


def get_flags(script, **settings):
    """Without a signal, the run would last for hours."""
    settings = dict(run_dir="run", total_timesteps=10**9) | settings
    return format_flags(get_tiny_settings(script, **settings))


def stop_hung_run(script, flags, number, tmp_path):
    """Sends the signal once the env hangs, and returns the saved step."""
    with start_process(script, flags, tmp_path) as process:
        wait_while_running(process, (tmp_path / "hanging").exists)
        process.send_signal(number)
        output, _ = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
    assert process.returncode == 128 + number and "Traceback" not in output, output
    return read_checkpoint(tmp_path / "run")["step"]


@pytest.mark.parametrize(
    ("script", "fault", "number"),
    [
        (actor_critic_cartpole, "hang", signal.SIGINT),
        (ppo_atari, "thread_hang", signal.SIGTERM),
        (ddpg_continuous, "hang", signal.SIGHUP),
        (curious_gan, "native_hang", signal.SIGHUP),
        (dqn_rainbow, "native_hang", signal.SIGTERM),
        (a3c_shared, "native_hang", signal.SIGTERM),
    ],
    ids=get_test_id,
)
def test_signal_saves_the_last_update_when_a_step_hangs(script, fault, number, tmp_path):
    flags = get_flags(script, **get_env_settings(script, "Faulty", fault=fault, fault_step=43))
    step = stop_hung_run(script, flags, number, tmp_path)
    assert 2 * (42 - 8) < step <= 2 * 42  # 2 envs, and rollouts of up to 8 steps
    assert (tmp_path / "run/replay.bin").exists() == hasattr(script, "ReplayBuffer")


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ("hang", dict(eval_every=64)),
        ("native_hang", dict(eval_every=64)),
        ("native_hang", dict(total_timesteps=64)),
    ],
    ids=["periodic", "periodic-native", "final-native"],
)
def test_signal_saves_when_an_evaluation_hangs(fault, settings, tmp_path):
    env = get_env_settings(
        ppo_control, "Faulty", fault=fault, fault_step=3, only_in_evaluation=True
    )
    flags = get_flags(ppo_control, **env, **settings)
    assert stop_hung_run(ppo_control, flags, signal.SIGTERM, tmp_path) == 64


def test_sighup_saves_although_the_output_is_closed(tmp_path):
    flags = get_flags(ppo_control, **get_env_settings(ppo_control))
    with start_process(ppo_control, flags, tmp_path) as process:
        wait_while_running(process, lambda: len(read_episodes(tmp_path / "run")) > 4)
        process.stdout.close()
        os.killpg(process.pid, signal.SIGHUP)
        process.wait(EXIT_TIMEOUT_SECONDS)
    assert read_checkpoint(tmp_path / "run")["step"] >= 40
    assert process.returncode != 0


def kill_and_check_cleanup(process):
    """Sends SIGKILL to `process` alone. Its descendants and their shared memory must disappear."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    paths = {Path(region.path) for child in descendants for region in child.memory_maps()}
    shared_files = [path for path in paths if path.is_relative_to("/dev/shm")]
    process.kill()
    try:
        assert descendants
        wait_until(lambda: all(map(has_exited, descendants)), EXIT_TIMEOUT_SECONDS)
        assert not [path for path in shared_files if path.exists()]
    finally:
        kill_processes(descendants)


@pytest.mark.parametrize(
    ("script", "module", "settings"),
    [
        (ppo_atari, "vizdoom", DOOM_SETTINGS),
        (a3c_shared, "vizdoom", DOOM_SETTINGS),
        (ppo_retro, "stable_retro", RETRO_SETTINGS),
    ],
    ids=["doom", "a3c-doom", "console"],
)
def test_sigkill_leaves_no_simulator_process(script, module, settings, tmp_path, monkeypatch):
    pytest.importorskip(module)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    with start_process(script, get_flags(script, **settings), tmp_path) as process:
        wait_while_running(process, lambda: len(read_episodes(tmp_path / "run")) > 2)
        kill_and_check_cleanup(process)
    assert not list((tmp_path / "temporary").glob("*/_vizdoom"))


def test_sigkill_leaves_no_hung_a3c_worker(tmp_path):
    flags = get_flags(a3c_shared, **get_env_settings(a3c_shared, "Faulty", fault="native_hang"))
    with start_process(a3c_shared, flags, tmp_path) as process:
        wait_while_running(process, (tmp_path / "hanging").exists)
        kill_and_check_cleanup(process)


@pytest.mark.parametrize(
    ("script", "module"),
    [(a3c_shared, "ale_py"), (curious_gan, "vizdoom"), (ppo_retro, "stable_retro")],
    ids=["atari", "doom", "console"],
)
def test_finished_run_prints_nothing_after_its_commands(script, module, tmp_path):
    pytest.importorskip(module)
    status, output = run_process(script, get_flags(script, total_timesteps=64), tmp_path)
    assert status == 0 and output.splitlines()[-1].startswith("resume:"), output
    assert "leaked" not in output and "Warning" not in output, output


def test_console_workers_do_not_import_the_main_module_again(tmp_path):
    """So a program needs no main guard, and its workers do not import torch."""
    pytest.importorskip("stable_retro")
    settings = get_tiny_settings(ppo_retro, run_dir="run", total_timesteps=32, **RETRO_SETTINGS)
    lines = [
        f"import sys; sys.path.append({str(ROOT)!r})",
        "print('main module executed', flush=True)",
        "import ppo_retro",
        f"ppo_retro.train(ppo_retro.Args(**{settings}))",
    ]
    (tmp_path / "program.py").write_text("\n".join(lines))
    status, output = run_process("program.py", "", tmp_path)
    assert status == 0 and output.count("main module executed") == 1, output

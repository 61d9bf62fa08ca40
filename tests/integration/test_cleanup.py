"""Doom and stable-retro run in other processes, which must exit when the run ends."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    has_exited,
    launch_script,
    read_checkpoint,
    read_episodes,
    wait_until,
)

import a3c_shared
import dqn_rainbow
import ppo_atari
import ppo_retro

pytestmark = pytest.mark.slow

DOOM = ("vizdoom", """--env-id VizdoomBasic-v1 --env-kwargs '{"episode_timeout": 20}'""")
RETRO = ("stable_retro", """--env-id Airstriker-Genesis --env-kwargs '{"max_steps": 5}'""")


@pytest.mark.parametrize(
    ("script", "backend", "flags", "signal_number"),
    [
        (ppo_atari, DOOM, "", signal.SIGINT),
        (a3c_shared, DOOM, "--num-workers 1", signal.SIGTERM),
        (dqn_rainbow, DOOM, "--learning-starts 100 --target-return -1000 --capture-video", 0),
        (ppo_retro, RETRO, "", signal.SIGINT),
        (a3c_shared, RETRO, "--num-workers 1", signal.SIGTERM),
    ],
    ids=["ppo-doom", "a3c-doom", "rainbow-doom", "ppo-retro", "a3c-retro"],
)
def test_no_process_or_temporary_file_remains(
    script, backend, flags, signal_number, tmp_path, monkeypatch
):
    pytest.importorskip(backend[0])
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    flags = f"{backend[1]} {flags} --num-envs 2 --num-threads 1 --eval-episodes 1 --run-dir run"
    process, children, shared_paths = launch_script(script, flags, cwd=tmp_path), set(), set()

    def has_logged_episodes():
        for child in psutil.Process(process.pid).children(recursive=True):
            children.add(child)
        return len(read_episodes(tmp_path / "run")) > 2

    try:
        wait_until(has_logged_episodes)
        for child in children - {child for child in children if has_exited(child)}:
            with suppress(psutil.NoSuchProcess):
                shared_paths |= {
                    m.path for m in child.memory_maps() if m.path.startswith("/dev/shm")
                }
        if signal_number:
            os.killpg(process.pid, signal_number)
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == (signal_number and 128 + signal_number), output
    assert "Traceback" not in output and read_checkpoint(tmp_path / "run")["step"] > 0
    assert children
    wait_until(lambda: all(map(has_exited, children)), 30)
    assert not any(Path(path).exists() for path in shared_paths)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "temp"]
    assert all("torchinductor" in path.name for path in (tmp_path / "temp").iterdir())
